"""A random stream for each purpose, so that no call changes the result of another."""

from enum import IntEnum

Stream = IntEnum(
    "Stream",
    "FIT TILTED_PRIOR TILT_FORECAST QUADRATURE TILT_ERROR FORECAST PREDICT REFIT SURPRISE "
    "FORGETTING IDATA REPLICATES AVERAGE FEWER_DRAWS FINGERPRINT PLOT CHECK PILOT MIGRATION "
    "REBUILD ONE_STEP",
    start=0,
)
