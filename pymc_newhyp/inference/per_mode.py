"""A few modes in many dimensions, each fitted by itself.

No chain crosses between such modes, so chains cannot weigh them. Their evidences can, and add up.
"""

from itertools import combinations

import numpy as np
from scipy.special import logsumexp

from pymc_newhyp.inference import importance, mcmc, modes
from pymc_newhyp.inference.adaptive_mixture import Guides
from pymc_newhyp.inference.climbing import Peak
from pymc_newhyp.inference.fit import Fit, resample
from pymc_newhyp.inference.modes import Landscape
from pymc_newhyp.inference.target import Target

MAX_MODES = 8
STARTS = 256


def fit(
    target: Target, landscape: Landscape, tolerance: float, rng: np.random.Generator
) -> Fit | None:
    """The sum over modes, if a second search finds no more of them and their draws stay apart."""
    peaks = _that_matter(landscape)
    if not 2 <= len(peaks) <= MAX_MODES:
        return None
    again = _that_matter(modes.survey(target, np.array([peak.point for peak in peaks]), rng))
    found = np.array([peak.point for peak in again])
    if not again or not np.any([peak.distances(found) < 2 for peak in peaks], axis=0).all():
        return None
    fits = [_basin(target, peak, tolerance, rng) for peak in peaks]
    if not all(_apart(first, second) for first, second in combinations(fits, 2)):
        return None
    evidences = np.array([each.log_evidence for each in fits])
    shares = np.exp(evidences - logsumexp(evidences))
    weights = np.concatenate([share * f.weights for share, f in zip(shares, fits, strict=True)])
    points = np.vstack([each.points for each in fits])[resample(weights, mcmc.KEPT, rng)]
    error = float(np.linalg.norm(shares * [each.error for each in fits]))
    log_weights = np.full(len(points), logsumexp(evidences))
    return Fit(points, log_weights, mcmc.CHAINS, error, len(points))


def _that_matter(landscape: Landscape) -> list[Peak]:
    """No peaks, unless all are smooth ones, whose masses can be told."""
    if not landscape.peaks or not all(peak.converged for peak in landscape.peaks):
        return []
    floor = max(peak.log_mass for peak in landscape.peaks) - modes.NEGLIGIBLE
    return [peak for peak in landscape.peaks if peak.log_mass > floor]


def _basin(target: Target, peak: Peak, tolerance: float, rng: np.random.Generator) -> Fit:
    proposal, nothing = importance.laplace(peak), np.empty((0, target.size))
    found, trusted = importance.sample(target, proposal, peak, nothing, tolerance, rng)
    if trusted:
        return found
    starts = proposal.draw(STARTS, rng)
    starts = starts[target.log_density(starts) > -np.inf]
    return mcmc.fit(target, starts, Guides(nothing), False, tolerance, rng)


def _apart(first: Fit, second: Fit) -> bool:
    """Whether a plane divides the draws of two fits, so that no mass is counted twice."""
    means = [each.weights @ each.points for each in (first, second)]
    variances = sum(
        each.weights @ (each.points - mean) ** 2
        for each, mean in zip((first, second), means, strict=True)
    )
    normal = (means[1] - means[0]) / variances
    middle = normal @ (means[0] + means[1]) / 2
    strays = first.weights @ (first.points @ normal > middle)
    return bool(strays + second.weights @ (second.points @ normal < middle) < 0.002)
