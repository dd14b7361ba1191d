"""The evidence from Markov chains, by bridge sampling (Meng and Wong, 1996)."""

import numpy as np
from scipy.special import expit

from pymc_newhyp.inference.chains import fit_proposal_with_tails
from pymc_newhyp.inference.proposals import Proposal
from pymc_newhyp.inference.target import LogDensity


def estimate(
    target: LogDensity,
    draws: np.ndarray,
    values: np.ndarray,
    clustered: bool,
    rng: np.random.Generator,
) -> tuple[float, float]:
    """The log evidence and its standard error, from `draws` of shape (chains, sweeps, size).

    Each half of the chains is bridged to a proposal fitted to the other: its own would overfit.
    """
    even, odd = slice(0, None, 2), slice(1, None, 2)
    results = []
    for own, other in [(even, odd), (odd, even)]:
        proposal = fit_proposal_with_tails(target, np.concatenate(draws[other]), clustered, rng)
        results.append(_bridge(target, proposal, draws[own], values[own], rng))
    estimates, errors = np.transpose(results)
    return float(estimates.mean()), float(np.hypot(*errors) / 2)


def _bridge(
    target: LogDensity,
    proposal: Proposal,
    draws: np.ndarray,
    values: np.ndarray,
    rng: np.random.Generator,
) -> tuple[float, float]:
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
