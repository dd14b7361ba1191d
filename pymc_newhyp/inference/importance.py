"""Importance sampling from one Student-t: the fast route, for posteriors that are near normal."""

from dataclasses import replace

import numpy as np

from pymc_newhyp.inference import minor_modes
from pymc_newhyp.inference.climbing import Peak
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.inference.proposals import Proposal, from_moments
from pymc_newhyp.inference.target import Target

DRAWS = 1024
MAX_DRAWN_VALUES = 2**24
ADAPTATIONS = 3
MANY_ROWS = 20_000
HEADROOM = 0.6
LOOSE = 0.1
# Shares of effective draws. Below the second, a tail or a funnel may be missing from them unseen.
NEAR_NORMAL, MIN_EFFICIENCY = 0.75, 0.45
MAX_PARETO_K = 0.5
# A multiple of the mean weight, and a share of the posterior.
OUT_OF_REACH, SOME_MASS = 20.0, 0.002


def weigh(target: Target, proposal: Proposal, count: int, rng: np.random.Generator) -> Fit:
    points = proposal.draw_evenly(count, rng)
    fit = Fit(points, target.log_density(points) - proposal.log_density(points))
    return replace(fit, fresh_size=fit.effective_size)


def laplace(peak: Peak) -> Proposal:
    return Proposal.single(peak.point, peak.factor, _max_df(len(peak.point)))


def _max_df(size: int) -> float:
    """Tails heavier than a normal's cover what the next batches will ask for, at a small cost."""
    return max(14.0, 5.0 * size)


def with_heavy_tails(proposal: Proposal) -> Proposal:
    return replace(proposal, df=min(proposal.df, max(4.0, proposal.size / 2)))


def adapted(fit: Fit, peak: Peak | None) -> Proposal | None:
    """The likeliest proposal on the draws, after a charge for each number fitted to them."""
    size, effective = fit.points.shape[1], fit.effective_size
    options = [(laplace(peak), 0.0)] if peak else []
    if peak and effective > 15:
        # With many coefficients the mode has too small a noise, and so too small a spread.
        mean = fit.weights @ fit.points
        white = np.linalg.solve(peak.factor, (fit.points - mean).T)
        scale = np.sqrt(fit.weights @ (white**2).mean(axis=0))
        options.append((Proposal.single(mean, scale * peak.factor, 30.0), size + 1.0))
    if effective > 4 * size + 10:
        options.append((from_moments(fit.points, fit.weights), size * (size + 3) / 2))
    if len(options) < 2 and peak:
        return options[0][0]
    tailed = [
        (option.with_fitted_tails(fit.points, fit.weights, _max_df(size)) if cost else option, cost)
        for option, cost in options
    ]
    scores = [fit.weights @ x.log_density(fit.points) - cost / effective for x, cost in tailed]
    return tailed[np.argmax(scores)][0] if tailed else None


def sample(
    target: Target,
    proposal: Proposal,
    peak: Peak | None,
    landmarks: np.ndarray,
    tolerance: float,
    rng: np.random.Generator,
) -> tuple[Fit, bool]:
    """Adapt the proposal and draw from it. Returns the last draws, and whether to trust them.

    Draws cannot vouch for places that they do not reach, so `landmarks` must show no mass there.
    """
    count = DRAWS // 2 if target.rows > MANY_ROWS else DRAWS
    if tolerance > LOOSE:
        count = min(count, _power_of_two(max(DRAWS / 4, 32 * target.size)))
    least = count
    fit = weigh(target, proposal, count, rng)
    for _ in range(ADAPTATIONS):
        if _efficiency(fit) >= NEAR_NORMAL or not (better := adapted(fit, peak)):
            break
        gain = fit.weights @ (better.log_density(fit.points) - proposal.log_density(fit.points))
        proposal = better
        if gain < 0.1:
            break
        count = max(count, min(2 * count, _power_of_two(4 * target.size**2), 4 * DRAWS))
        fit = weigh(target, proposal, count, rng)
    if _efficiency(fit) < NEAR_NORMAL:
        if _efficiency(fit) < MIN_EFFICIENCY or target.model.hierarchy.funnel:
            return fit, False
        # The posterior is not quite normal, so look for mass that those draws did not reach.
        proposal = with_heavy_tails(proposal)
        count = max(count, 4 * least)
        fit = weigh(target, proposal, count, rng)
    while _efficiency(fit) >= MIN_EFFICIENCY and _tail_is_light(fit):
        # Headroom, so that the next batch can be taken in by reweighting.
        excess = fit.error / (HEADROOM * tolerance)
        if excess <= 1 or 2 * count * target.size > MAX_DRAWN_VALUES:
            outside = np.vstack([landmarks, minor_modes.along_axes(fit, rng)])
            return fit, fit.error <= tolerance and not _misses(target, proposal, fit, outside)
        count = min(
            count * _power_of_two(excess**2), _power_of_two(MAX_DRAWN_VALUES / target.size / 2)
        )
        fit = weigh(target, proposal, count, rng)
    return fit, False


def _misses(target: Target, proposal: Proposal, fit: Fit, points: np.ndarray) -> bool:
    """Whether any of `points` is out of the proposal's reach, and may stand for some mass."""
    heights = target.log_density(points) - fit.log_evidence
    points, heights = points[heights > -np.inf], heights[heights > -np.inf]
    factor = proposal.factors[0]
    white = np.linalg.solve(factor, (points - proposal.means).T)
    # A point far out stands for a region about as wide as it is far.
    volumes = np.log(np.abs(white).clip(np.sqrt(2 * np.pi))).sum(axis=0)
    masses = heights + volumes + np.linalg.slogdet(factor)[1]
    unreached = heights - proposal.log_density(points) > np.log(OUT_OF_REACH)
    return bool(np.any(unreached & (masses > np.log(SOME_MASS))))


def _efficiency(fit: Fit) -> float:
    return fit.effective_size / len(fit.points)


def _power_of_two(least: float) -> int:
    return 2 ** int(np.ceil(np.log2(least)))


def _tail_is_light(fit: Fit) -> bool:
    # Where no draw has much weight, the shape of their tail says nothing.
    if fit.weights.max() < 12 / len(fit.points):
        return True
    from arviz_stats.base import array_stats

    return bool(array_stats.psislw(-fit.log_weights[fit.weights > 0])[1] < MAX_PARETO_K)
