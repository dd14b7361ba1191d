"""The general route: MCMC, and then the evidence by the adaptive mixture or by bridge sampling.

The chains run in rounds, each in a metric fitted to the draws of the last, until they mix.
"""

from dataclasses import dataclass, replace

import numpy as np

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.inference import adaptive_mixture, bridge
from pymc_newhyp.inference.adaptive_mixture import Guides
from pymc_newhyp.inference.chains import (
    Chains,
    discrete_stickiness,
    fit_proposal_with_tails,
    stickiness,
)
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.inference.noncentring import NonCentring
from pymc_newhyp.inference.route import MAX_MIXTURE_SIZE, MAX_RIDGE_SIZE
from pymc_newhyp.inference.target import Target

CHAINS = 128
WARM_UP, SWEEPS = 6, 16
ROUNDS = 9
MAX_STICKINESS = 0.35
MAX_CHAIN_VALUES = 2**25
KEPT = 4096


@dataclass(frozen=True, eq=False)
class Round:
    """How to run chains: from `starts`, in coordinates and a metric fitted to `points`."""

    points: np.ndarray
    starts: np.ndarray
    multimodal: bool
    clustered: bool
    step: float | None = None

    def warm_up(self, target: Target, rng: np.random.Generator) -> tuple[NonCentring, Chains]:
        centring = NonCentring.fitted(target.model.hierarchy, self.points)
        moved, starts = centring.of(target), centring.forward(self.starts)
        proposal = fit_proposal_with_tails(
            moved, centring.forward(self.points), self.clustered, rng
        )
        chains = Chains(moved, starts, proposal, self.multimodal, self.step, rng)
        for _ in range(WARM_UP):
            chains.sweep(adapt=True)
        return centring, chains


def fit(
    target: Target,
    points: np.ndarray,
    guides: Guides,
    multimodal: bool,
    tolerance: float,
    rng: np.random.Generator,
    least: float = -np.inf,
) -> Fit:
    """From `points`, which need only be near the posterior, work until the evidence is sure.

    The log evidence is known to be `least` or more.
    """
    size = target.size
    largest = MAX_RIDGE_SIZE if any(block.unknown for block in target.blocks) else MAX_MIXTURE_SIZE
    count = CHAINS * (4 if multimodal and size <= 30 else 1)
    starts = points[rng.choice(len(points), count, replace=len(points) < count)]
    plan = Round(points, starts, multimodal, clustered=multimodal)
    most_sweeps = max(SWEEPS, MAX_CHAIN_VALUES // (count * max(size, 64)))
    sweeps, reach, error = SWEEPS, 1.0, np.inf
    for attempt in range(ROUNDS):
        centring, chains = plan.warm_up(target, rng)
        draws, values = chains.run(sweeps, reach)
        pooled = np.concatenate(draws)
        plain = centring.backward(pooled).reshape(draws.shape)
        stuck = discrete_stickiness(plain[..., target.model.prior.discrete_coordinates])
        if attempt < 2 and size <= largest and stuck < MAX_STICKINESS:
            moved = guides.mapped(centring.forward)
            found, shown = adaptive_mixture.refine(chains.target, pooled, moved, tolerance, rng)
            least = max(least, shown)
            if found and found.log_evidence + 4 * found.error >= least:
                return replace(found, points=centring.backward(found.points))
        elif attempt or len(points) >= max(8 * size, 1000):
            error, sticky = np.inf, max(stickiness(draws, values), stuck)
            if sticky < MAX_STICKINESS:
                value, error = bridge.estimate(chains.target, draws, values, plan.clustered, rng)
                # Slow chains remember the start they shared, so they differ less than they err.
                error *= 1 + 2 * sticky
                if value + 4 * error < least:
                    # Importance sampling has found mass that the chains do not reach.
                    raise _failure(np.inf)
                if error <= 0.9 * tolerance:
                    return _thinned(plain, value, error)
                sweeps *= 4 if error > 2 * tolerance and attempt > 1 else 2
            elif attempt > 1:
                # A better metric has not helped, so move further, and then for longer.
                reach, sweeps = min(2 * reach, 4), min(sweeps * min(attempt - 1, 2), 8 * SWEEPS)
        sweeps, clustered = min(sweeps, most_sweeps), multimodal or (attempt > 0 and size <= 20)
        plan = Round(np.concatenate(plain), plain[:, -1], multimodal, clustered, chains.step)
    raise _failure(error)


def _thinned(draws: np.ndarray, log_evidence: float, error: float) -> Fit:
    chains, sweeps, _ = draws.shape
    kept = np.concatenate(draws[:, :: max(1, chains * sweeps // KEPT)])
    return Fit(kept, np.full(len(kept), log_evidence), chains, error, len(kept))


def _failure(error: float) -> NewhypError:
    if error == np.inf:
        return NewhypError(
            "chains on its posterior do not mix, so its evidence cannot be trusted. Look for "
            "parameters that neither the data nor the prior pin down, and narrow their priors."
        )
    return NewhypError(
        f"its log evidence has a standard error of {error:.2g}, and more draws do not bring it "
        "within the tolerance. Raise `tolerance`, or simplify the model."
    )
