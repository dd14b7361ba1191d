"""The evidence from Markov chains, by bridge sampling (Meng and Wong, 1996): the general route."""

from dataclasses import replace

import numpy as np
from scipy.special import expit

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.inference import population
from pymc_newhyp.inference.chains import Chains, fit_proposal, stickiness
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.inference.proposals import Proposal
from pymc_newhyp.inference.target import LogDensity, Target
from pymc_newhyp.inference.warp import Warp

CHAINS = 128
SWEEPS = 16
ROUNDS = 9
MAX_STICKINESS = 0.35
MAX_VALUES = 2**25
KEPT_SWEEPS = 32


def _stand_in(
    target: LogDensity, points: np.ndarray, clustered: bool, rng: np.random.Generator
) -> Proposal:
    proposal = fit_proposal(target, points, clustered, rng)
    if len(points) < 2 * points.shape[1]:
        return proposal
    return proposal.with_fitted_tails(points, np.ones(len(points)), np.inf)


def start_chains(
    target: Target,
    points: np.ndarray,
    starts: np.ndarray,
    rough: bool,
    clustered: bool,
    step: float | None,
    rng: np.random.Generator,
) -> tuple[Warp, Chains]:
    """Chains from `starts`, warmed up, in coordinates and a metric fitted to `points`."""
    warp = Warp.fitted(target.density.hierarchy, points)
    warped, fitted_on = warp.of(target), warp.forward(points)
    proposal = _stand_in(warped, fitted_on, clustered, rng)
    chains = Chains(warped, warp.forward(starts), proposal, rough, step, rng)
    for _ in range(6):
        chains.sweep(adapt=True)
    return warp, chains


def settle(
    target: Target, points: np.ndarray, rough: bool, tolerance: float, rng: np.random.Generator
) -> Fit:
    """From `points`, which need only be near the posterior, work until the evidence is sure."""
    count = CHAINS * (4 if rough and target.size <= 30 else 1)
    starts = points[rng.choice(len(points), count, replace=len(points) < count)]
    sweeps, reach, step, error = SWEEPS, 1.0, None, np.inf
    for attempt in range(ROUNDS):
        clustered = rough or (attempt > 1 and target.size <= 20)
        warp, chains = start_chains(target, points, starts, rough, clustered, step, rng)
        draws, values = chains.run(sweeps, reach)
        well_fitted = len(points) >= max(8 * target.size, 1000) or attempt > 0
        points, step = warp.backward(np.concatenate(draws)), chains.step
        starts = points[sweeps - 1 :: sweeps]
        few = attempt < 2 and target.size <= population.MAX_SIZE
        if few and (fit := population.refine(chains.target, np.concatenate(draws), tolerance, rng)):
            return replace(fit, points=warp.backward(fit.points))
        if few or not well_fitted:
            continue
        if not (sticky := stickiness(draws, values)) < MAX_STICKINESS:
            error, reach = np.inf, min(2 * reach, 4) if attempt > 1 else reach
            wanted = min(2 * sweeps, 8 * SWEEPS) if attempt > 2 else sweeps
        else:
            log_evidence, error = _cross_bridge(chains.target, draws, values, clustered, rng)
            # Slow chains remember the start they shared, so they differ less than they err.
            error *= 1 + 2 * sticky
            if error <= 0.9 * tolerance:
                kept = points.reshape(draws.shape)[
                    :, :: max(1, sweeps * count // (KEPT_SWEEPS * CHAINS))
                ]
                total = kept.shape[0] * kept.shape[1]
                return Fit(np.concatenate(kept), np.full(total, log_evidence), count, error, total)
            wanted = sweeps * (4 if error > 2 * tolerance and attempt > 1 else 2)
        while sweeps < wanted and 2 * sweeps * count * max(target.size, 64) <= MAX_VALUES:
            sweeps *= 2
    if error == np.inf:
        raise NewhypError(
            "chains on its posterior do not mix, so its evidence cannot be trusted. Look for "
            "parameters that neither the data nor the prior pin down, and narrow their priors."
        )
    raise NewhypError(
        f"its log evidence has a standard error of {error:.2g}, and more draws do not bring it "
        "within the tolerance. Raise `tolerance`, or simplify the model."
    )


def _cross_bridge(
    target: LogDensity,
    draws: np.ndarray,
    values: np.ndarray,
    clustered: bool,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """Bridge each half of the chains to a proposal fitted to the other: its own would overfit."""
    halves = [slice(0, None, 2), slice(1, None, 2)]
    proposals = [
        _stand_in(target, np.concatenate(draws[half]), clustered, rng) for half in halves[::-1]
    ]
    estimates, errors = zip(
        *(
            _bridge(target, p, draws[h], values[h], rng)
            for p, h in zip(proposals, halves, strict=True)
        ),
        strict=True,
    )
    return float(np.mean(estimates)), float(np.hypot(*errors) / 2)


def _bridge(
    target: LogDensity,
    proposal: Proposal,
    draws: np.ndarray,
    values: np.ndarray,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """The log evidence and its standard error."""
    from scipy.optimize import brentq

    at_draws = values - np.array([proposal.log_density(chain) for chain in draws])
    fresh = (proposal.draw(values.size // 4, rng) for _ in range(8))
    at_fresh = np.concatenate([target.log_density(x) - proposal.log_density(x) for x in fresh])
    # A chain's draws count for about half as many independent ones.
    balance = np.log(values.size / 2 / len(at_fresh))

    def overlaps(log_evidence: float) -> tuple[np.ndarray, np.ndarray]:
        by_chain = expit(log_evidence - at_draws - balance).mean(axis=1)
        return expit(at_fresh - log_evidence + balance), by_chain * np.exp(balance)

    def imbalance(log_evidence: float) -> float:
        of_fresh, of_chains = overlaps(log_evidence)
        return float(of_fresh.mean() - of_chains.mean())

    low, high = np.median(at_draws) + np.array([-500, 500])
    if not imbalance(low) > 0 > imbalance(high):
        return np.nan, 1e3
    log_evidence = brentq(imbalance, low, high)
    variance = sum(x.var(ddof=1) / len(x) / x.mean() ** 2 for x in overlaps(log_evidence))
    return log_evidence, float(np.sqrt(variance))
