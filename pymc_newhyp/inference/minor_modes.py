"""Watch minor modes and other far points between searches, in case new rows favour them.

No region can gain on the posterior unless its parameters predict the new rows better than the
posterior did. The watched points sample such parameters, at all distances. Each keeps the sum of
its gains, never below zero (Page's CUSUM), and one that gains enough calls for a search for modes.
Under a true model, a point gains `MARGIN` nats with a chance of about `exp(-MARGIN)`.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.inference.target import Target

MARGIN = 7.0
# A point far below the posterior must make up this share of its deficit, if that is more.
DEFICIT_SHARE = 0.1
FROM_PRIOR, ALONG_AXES = 32, 96
# In standard deviations of the posterior.
DISTANCES = 2.0 ** np.arange(2, 10)


def along_axes(fit: Fit, rng: np.random.Generator) -> np.ndarray:
    """Draws of the posterior, each with one coordinate moved far out."""
    size, mean = fit.points.shape[1], fit.weights @ fit.points
    spread = np.sqrt(fit.weights @ (fit.points - mean) ** 2)
    steps = np.r_[DISTANCES, -DISTANCES]
    axes, which = np.divmod(rng.permutation(size * len(steps))[:ALONG_AXES], len(steps))
    points = fit.resampled(len(axes), rng)
    points[np.arange(len(axes)), axes] = mean[axes] + steps[which] * spread[axes]
    return points


def watch(
    fit: Fit, target: Target, outposts: Sequence[np.ndarray], rng: np.random.Generator
) -> Fit:
    """The fit with new points to watch, among them the `outposts`."""
    points = np.vstack([*outposts, target.model.prior.draw(FROM_PRIOR, rng), along_axes(fit, rng)])
    typical = target.log_density(fit.resampled(16, rng)).mean()
    deficits = typical - target.log_density(points)
    possible = deficits < np.inf
    margins = np.maximum(MARGIN, DEFICIT_SHARE * deficits[possible])
    return replace(fit, watched=points[possible], watch_gaps=margins, watch_margins=margins)


def after(fit: Fit, gains: np.ndarray) -> Fit:
    """The fit after its watched points have beaten its score on a batch by `gains`."""
    # A point that the batch rules out stays out.
    gaps = np.where(gains > -np.inf, np.minimum(fit.watch_gaps - gains, fit.watch_margins), np.inf)
    return fit.noting(watch_gaps=np.where(fit.watch_gaps < np.inf, gaps, np.inf))


def have_caught_up(fit: Fit) -> bool:
    """Also true of a fit that watches none."""
    return not len(fit.watch_margins) or bool(np.any(fit.watch_gaps < 0))


def leaders(fit: Fit, count: int) -> np.ndarray:
    """The watched points that have gained the most."""
    if not len(fit.watch_margins):
        return fit.points[:0]
    return fit.watched[np.argsort(fit.watch_gaps - fit.watch_margins)[:count]]
