"""The slope and curvature of a log density at several points, by finite differences."""

import numpy as np

from pymc_newhyp.inference.target import LogDensity

# Up to this size, differences of values cost less than building a gradient does.
FEW_COORDINATES = 11
NUDGE = 1e-4

Derivatives = tuple[np.ndarray, np.ndarray]


def derivatives(
    target: LogDensity, points: np.ndarray, bases: np.ndarray, heights: np.ndarray
) -> Derivatives:
    """Gradients and negative Hessians along the columns of `bases`, at values `heights`."""
    with np.errstate(all="ignore"):
        if points.shape[1] <= FEW_COORDINATES:
            parts = _from_values(target, points, bases, heights)
        else:
            parts = _from_gradients(target, points, bases)
    slopes, bends = (np.where(np.abs(x) < 1e150, x, 0.0) for x in parts)
    # Where a nudge has overflowed or left the support, a large curvature makes the next smaller.
    lost = ~(np.abs(parts[1].diagonal(axis1=1, axis2=2)) < 1e150)
    bends += 1e4 * lost[..., None] * np.eye(points.shape[1])
    return slopes, (bends + bends.swapaxes(1, 2)) / 2


def _from_gradients(target: LogDensity, points: np.ndarray, bases: np.ndarray) -> Derivatives:
    around = points[:, None] + NUDGE * np.pad(bases.swapaxes(1, 2), [(0, 0), (1, 0), (0, 0)])
    slopes = target.gradient(np.concatenate(around))[1].reshape(around.shape) @ bases
    return slopes[:, 0], (slopes[:, :1] - slopes[:, 1:]) / NUDGE


def _from_values(
    target: LogDensity, points: np.ndarray, bases: np.ndarray, heights: np.ndarray
) -> Derivatives:
    count, size = points.shape
    axes, (first, second) = np.eye(size), np.triu_indices(size, 1)
    directions = np.vstack([axes, -axes, axes[first] + axes[second]])
    # Wide enough for second differences to stand clear of the values' rounding.
    nudges = 1e-5 * np.sqrt(np.clip(np.abs(heights), 1e4, 1e200))[:, None]
    around = points[:, None] + nudges[..., None] * (directions @ bases.swapaxes(1, 2))
    rises = target.log_density(np.concatenate(around)).reshape(count, -1) - heights[:, None]
    up, down, across = np.split(rises / nudges**2, [size, 2 * size], axis=1)
    bends = -(up + down)[..., None] * axes
    bends[:, first, second] = bends[:, second, first] = up[:, first] + up[:, second] - across
    return (up - down) * nudges / 2, bends
