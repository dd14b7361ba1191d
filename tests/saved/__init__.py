"""One saved ensemble for each version of the file format. Later versions must open them all."""

from pathlib import Path

import numpy as np
import pandas as pd

import pymc_newhyp as nh
from pymc_newhyp.storage import FORMAT_VERSION
from tests.regressions import fixed, regression

FOLDER = Path(__file__).parent
ROWS = pd.DataFrame({"y": 0.4 + np.sin(np.arange(60) ** 2).round(3)})


def models():
    first = ROWS[:10]
    return {
        "zero": fixed(first, mu=0.0),
        "gone": fixed(first, mu=1.0),
        "free": regression(ROWS[10:20], []),
    }


def write():
    """Call this once, when `FORMAT_VERSION` rises."""
    *starting, newcomer = models().items()
    ensemble = nh.Ensemble(dict(starting), random_seed=1).remove("gone")
    ensemble.add(*newcomer, strength=8).update(ROWS[10:20])
    ensemble.save(FOLDER / f"format_{FORMAT_VERSION}.nc")
