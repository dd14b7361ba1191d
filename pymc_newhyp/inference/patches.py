"""Proposal components that fit a density around given points, peak or not.

Curvature alone is wrong at a kink, at an edge and on a plateau. So it gives only the axes, and the
length of each is how far one can go along it before the density falls by a nat.
"""

import numpy as np

from pymc_newhyp.inference.curvature import FEW_COORDINATES, derivatives
from pymc_newhyp.inference.target import LogDensity

TURNS = 2
BISECTIONS = 8
# The logs of the shortest and the longest reach, as multiples of an axis.
LOG_RANGE = 14.0


def around(target: LogDensity, points: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each point, a mean and a factor that cover it, and about the log mass that they hold."""
    count, size = points.shape
    heights, factors = target.log_density(points), np.tile(np.eye(size), (count, 1, 1))
    for turn in range(1 + TURNS * (size <= FEW_COORDINATES or target.smooth)):
        if turn:
            factors = factors @ np.linalg.eigh(derivatives(target, points, factors, heights)[1])[1]
        ahead, behind = _reaches(target, points, factors, heights)
        means = points + (factors @ (ahead - behind)[..., None])[..., 0] / 2
        # A normal falls by a nat at the square root of two.
        factors = factors * ((ahead + behind) / np.sqrt(8))[:, None]
    with np.errstate(invalid="ignore"):
        # Where a model fits exactly, rounding makes a spike that has no mass.
        rounded = np.abs(target.log_density(points * (1 + 1e-14)) - heights) > 0.1
    heights = np.where(rounded, -np.inf, heights)
    return means, factors, heights + np.linalg.slogdet(np.sqrt(2 * np.pi) * factors)[1]


def _reaches(
    target: LogDensity, points: np.ndarray, factors: np.ndarray, heights: np.ndarray
) -> list[np.ndarray]:
    """How many times each axis fits, forward and then backward, before the fall."""
    axes = factors.swapaxes(1, 2)
    axes = np.concatenate([axes, -axes], axis=1)
    logs = np.zeros(axes.shape[:2])
    for step in LOG_RANGE / 2 ** np.arange(1, BISECTIONS + 1):
        ends = np.concatenate(points[:, None] + np.exp(logs)[..., None] * axes)
        within = target.log_density(ends).reshape(logs.shape) > heights[:, None] - 1
        logs += np.where(within, step, -step)
    return np.split(np.exp(logs), 2, axis=1)
