"""Section 4.1: whether a batch says that every hypothesis is bad, and something else is needed."""

import numpy as np

from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.algorithm.update import read_batch
from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.forecast import mixture_draws
from pymc_newhyp.inference.fit import log_mean_exp
from pymc_newhyp.model.layout import Factoring
from pymc_newhyp.streams import Stream

# Evaluations of a row's likelihood that one call may spend: about a second.
BUDGET = 3e7
JUDGE_DRAWS = 16
MIN_REPLICATES, USUAL_REPLICATES, MAX_REPLICATES = 1000, 2000, 2**18
ENOUGH_AS_LOW = 100


def surprise(state: State, batch: Batch) -> float:
    """The share of replicates of the batch whose summed row log scores are as low as its own."""
    batches, outcomes = read_batch(state, batch)
    if not outcomes.count:
        return 1.0
    rng, weights = state.settings.rng(state.step, Stream.SURPRISE), np.exp(state.live_log_weights)
    # Any fixed statistic gives a valid p-value, so a few draws of the mixture serve for it.
    draws = np.ceil(weights.round(6) * np.clip(20_000 // outcomes.count, 4, JUDGE_DRAWS)).astype(
        int
    )
    judges = [
        (member, weight, member.posterior.resampled(count, rng))
        for member, weight, count in zip(state.live, state.live_log_weights, draws, strict=True)
        if count
    ]

    def summed_scores(replicates: dict[str, np.ndarray]) -> np.ndarray:
        terms = [
            log_weight + _replicate_scores(state, member, batches[member.name], points, replicates)
            for member, log_weight, points in judges
        ]
        return log_mean_exp(np.array(terms)).sum(axis=1)

    (own,) = summed_scores({name: values[None] for name, values in outcomes.columns.items()})
    forecasters = [member.forecaster(batches[member.name]) for member in state.live]
    cost = draws.sum() * outcomes.count
    limit = np.clip(BUDGET // cost, MIN_REPLICATES, MAX_REPLICATES)
    step = int(np.clip(2**22 // cost, 1, USUAL_REPLICATES))
    made = as_low = 0
    # Small chances need many replicates, and large ones few.
    while made < limit and (made < USUAL_REPLICATES or as_low < ENOUGH_AS_LOW):
        scores = summed_scores(mixture_draws(forecasters, weights, state.outcomes, step, rng))
        tied = np.isclose(scores, own, rtol=1e-10, atol=1e-10)
        as_low += int(np.count_nonzero((scores <= own) | tied))
        made += step
    return float((as_low + 1) / (made + 1))


def _replicate_scores(
    state: State, member: Member, rows: Rows, points: np.ndarray, replicates: dict[str, np.ndarray]
) -> np.ndarray:
    """One hypothesis's log density of each row of each replicate, of shape (replicates, rows)."""
    model, columns = member.model, member.model.outcome_columns(state.outcomes)
    count = len(next(iter(replicates.values())))
    versions = [
        rows.with_columns({columns[name]: values[i] for name, values in replicates.items()})
        for i in range(count * (model.factoring is not Factoring.INDEPENDENT))
    ] or [
        rows.repeated(count).with_columns(
            {columns[name]: x.reshape(-1, *x.shape[2:]) for name, x in replicates.items()}
        )
    ]
    scores = [log_mean_exp(model.pointwise(points, version)) for version in versions]
    return np.concatenate(scores).reshape(count, rows.count)
