"""Where to climb from, once a first peak is known.

Climbs from a vague prior all arrive from afar, and may all take the same way in. Those from a
tight one never leave it.
"""

import numpy as np

from pymc_newhyp.data.rows import Block
from pymc_newhyp.inference.climbing import Peak, climb
from pymc_newhyp.inference.curvature import FEW_COORDINATES
from pymc_newhyp.inference.target import LogDensity, Target
from pymc_newhyp.model.layout import Factoring

# Lines from a peak, and distances along them in its standard deviations.
RAYS, RADII = 32, 2.0 ** np.arange(1, 8)
# Points that are only evaluated, and how many of the best are then climbed from.
TRIALS, BEST = 2048, 6
# The power of the likelihood at which it drowns the prior.
LOUDER = 1e4
BANDS = 5


def beyond_bends(target: LogDensity, peak: Peak, rng: np.random.Generator) -> np.ndarray:
    """Starts around a peak, unless the density falls ever faster on every line from it."""
    directions = rng.standard_normal((RAYS, len(peak.point)))
    directions /= np.abs(directions).max(axis=1, keepdims=True)
    points = peak.point + RADII[:, None, None] * (directions @ peak.factor.T)
    heights = target.log_density(np.concatenate(points)).reshape(len(RADII), RAYS)
    with np.errstate(invalid="ignore"):
        slopes = np.diff(heights, axis=0, prepend=peak.value) / np.diff(RADII, prepend=0)[:, None]
        if not np.any(np.diff(slopes, axis=0) > 0.01):
            return points[0, :0]
    # The highest at each distance, and those to which the ground rises most or falls least.
    highest = points[np.arange(len(RADII)), heights.argmax(axis=1)]
    rising = np.argsort(-np.nan_to_num(slopes, nan=-np.inf), axis=None)[:BEST]
    return np.vstack([highest[1:], np.concatenate(points)[rising]])


def likeliest_afield(
    louder: LogDensity, peak: Peak, draws: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """The points that fit the rows best, of many out to far beyond the prior's `draws`.

    A mixture's likelihood can be flat all over the prior, and have its peak outside.
    """
    centre = np.median(draws, axis=0)
    reach = np.median(np.abs(draws - centre), axis=0) * 10 ** rng.uniform(-3, 3, (TRIALS, 1))
    points = _some_of(centre + reach * rng.standard_normal(reach.shape), peak.point, rng)
    return points[np.argsort(-louder.log_density(points))[:BEST]]


def where_rows_lead(louder: LogDensity, peak: Peak, afield: np.ndarray) -> np.ndarray:
    """Starts for the modes that rows in conflict with the prior make where it has no draws."""
    size, factor = len(peak.point), peak.factor / np.sqrt(LOUDER)
    iterations = 60 if size <= FEW_COORDINATES else 8
    ends = climb(louder, np.vstack([peak.point, afield]), factor, iterations, slack=LOUDER / 10)
    points = np.unique(np.reshape([end.point for end in ends], (-1, size)), axis=0)
    return points[~(peak.distances(points) < 2)]


def from_bands(target: Target, peaks: list[Peak]) -> np.ndarray:
    """Starts that fit a band of the rows alone: rows of like outcomes, or the first or the last.

    A mixture can write off any rows as another component's, so each cluster of them may be a mode.
    """
    model, starts = target.model, np.array([peak.point for peak in peaks[:3]])
    whole = [block for block in target.blocks if block.weights is None]
    if not whole or whole[-1].rows.count < BANDS or model.factoring is not Factoring.INDEPENDENT:
        return starts[:0]
    rows = whole[-1].rows
    bands = np.array_split(np.arange(rows.count), 3)[::2]
    for outcome in model.outcomes[:1]:
        values = rows.columns[outcome.column].reshape(rows.count, -1)[:, 0]
        bands += np.array_split(np.argsort(values), BANDS)
    ends = []
    for band in bands:
        alone = Target(model, [Block(rows.take(band), power=target.information / len(band))])
        ends += climb(alone, starts, iterations=15, slack=1.0)[:1]
    return np.reshape([end.point for end in ends], (-1, starts.shape[1]))


def hops(target: LogDensity, peaks: list[Peak], count: int, rng: np.random.Generator) -> np.ndarray:
    """Starts at all distances from the best `peaks`, for a density that has several."""
    known, size = np.array([peak.point for peak in peaks]), len(peaks[0].point)
    which = rng.choice(min(len(peaks), 4), TRIALS) * (rng.random(TRIALS) < 0.6)
    least = 2 * np.array([np.linalg.norm(peak.factor, axis=1) for peak in peaks[:4]])[which]
    most = np.maximum(2 * np.ptp(known, axis=0), RADII[-1] * least)
    reach = least * (most / least) ** rng.random((TRIALS, 1))
    points = _some_of(known[which] + reach * rng.standard_normal(reach.shape), known[which], rng)
    # Two coordinates that trade places give a mixture's other labellings.
    traded = np.tile(known[0], (count // 3, 1))
    for point in traded:
        pair = rng.choice(size, 2, replace=size < 2)
        point[pair] = point[pair[::-1]]
    unknown = np.all([~(peak.distances(points) < 6) for peak in peaks[:32]], axis=0)
    points = points[unknown]
    highest = np.argsort(-target.log_density(points))[: count // 3]
    return np.unique(np.vstack([traded, points[highest], points[: count // 3]]), axis=0)


def _some_of(moved: np.ndarray, fixed: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Half of the points have every coordinate moved, and half only one or two."""
    shares = rng.choice([1, 1.2 / moved.shape[1]], (len(moved), 1))
    return np.where(rng.random(moved.shape) < shares, moved, fixed)
