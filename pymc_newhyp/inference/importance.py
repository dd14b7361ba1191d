"""Importance sampling from one Student-t: the fast route, for posteriors that are near normal."""

from dataclasses import replace

import numpy as np

from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.inference.modes import Peak
from pymc_newhyp.inference.proposals import Proposal, from_moments
from pymc_newhyp.inference.target import Target

DRAWS = 1024
MAX_VALUES = 2**24
ADAPTATIONS = 3
MANY_ROWS = 20_000
HEADROOM = 0.6
# Shares of effective draws. Below the second, a tail or a funnel may be missing from them unseen.
NEAR_NORMAL, MIN_EFFICIENCY = 0.75, 0.35
MAX_PARETO_K = 0.5


def weigh(target: Target, proposal: Proposal, count: int, rng: np.random.Generator) -> Fit:
    points = proposal.draw_evenly(count, rng)
    fit = Fit(points, target.log_density(points) - proposal.log_density(points))
    return replace(fit, fresh_size=fit.effective_size)


def laplace(peak: Peak) -> Proposal:
    return Proposal.single(peak.point, peak.factor, _max_df(len(peak.point)))


def _max_df(size: int) -> float:
    """Tails heavier than a normal's cover what the next batches will ask for, at a small cost."""
    return max(14.0, 5.0 * size)


def adapted(fit: Fit, peak: Peak | None) -> Proposal | None:
    """The better of the Laplace approximation and the draws' moments, judged on the draws."""
    size = fit.points.shape[1]
    options = [(laplace(peak), 0.0)] if peak else []
    if fit.effective_size < 4 * size + 10:
        return options[0][0] if options else None
    fitted = from_moments(fit.points, fit.weights)
    fitted = fitted.with_fitted_tails(fit.points, fit.weights, _max_df(size))
    options.append((fitted, size * (size + 3) / 2 / fit.effective_size))
    return max(options, key=lambda o: fit.weights @ o[0].log_density(fit.points) - o[1])[0]


def sample(
    target: Target,
    proposal: Proposal,
    peak: Peak | None,
    tolerance: float,
    rng: np.random.Generator,
) -> tuple[Fit, bool]:
    """Adapt the proposal and draw from it. Returns the last draws, and whether to trust them."""
    count = DRAWS // 2 if target.rows > MANY_ROWS else DRAWS
    fit = weigh(target, proposal, count, rng)
    for _ in range(ADAPTATIONS):
        if _efficiency(fit) >= NEAR_NORMAL or not (better := adapted(fit, peak)):
            break
        proposal = better
        if _efficiency(fit) >= NEAR_NORMAL / 2:
            break
        if peak and np.array_equal(better.means[0], peak.point):
            break
        count = max(count, min(2 * count, _power_of_two(4 * target.size**2), 4 * DRAWS))
        fit = weigh(target, proposal, count, rng)
    if _efficiency(fit) < NEAR_NORMAL:
        if _efficiency(fit) < MIN_EFFICIENCY or target.density.hierarchy.centred:
            return fit, False
        # The posterior is not quite normal, so look for mass that those draws did not reach.
        proposal = replace(proposal, df=min(proposal.df, max(4.0, target.size / 2)))
        count = max(count, 4 * DRAWS)
        fit = weigh(target, proposal, count, rng)
    while _efficiency(fit) >= MIN_EFFICIENCY and _tail_is_light(fit):
        # Headroom, so that the next batch can be taken in by reweighting.
        excess = fit.error / (HEADROOM * tolerance)
        if excess <= 1 or 2 * count * target.size > MAX_VALUES:
            return fit, fit.error <= tolerance
        count = min(count * _power_of_two(excess**2), _power_of_two(MAX_VALUES / target.size / 2))
        fit = weigh(target, proposal, count, rng)
    return fit, False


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
