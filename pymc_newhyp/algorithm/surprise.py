"""Section 4.1: whether a batch says that every hypothesis is bad, and something else is needed."""

from functools import partial
from typing import Any

import numpy as np

from pymc_newhyp.algorithm.predict import read_ahead
from pymc_newhyp.algorithm.rebuilding import Rebuilding
from pymc_newhyp.algorithm.state import State
from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import about
from pymc_newhyp.forecast import Forecaster, mixture_draws
from pymc_newhyp.inference.fit import log_mean_exp
from pymc_newhyp.model.function.placed_model import PlacedModel
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Factoring
from pymc_newhyp.streams import Stream

# Evaluations of a row's likelihood that one call may spend: about a second.
BUDGET = 3e7
JUDGE_DRAWS = 16
MIN_REPLICATES, USUAL_REPLICATES, MAX_REPLICATES = 1000, 2000, 2**18
ENOUGH_AS_LOW = 100


def surprise(state: State, batch: Batch) -> float:
    """The share of replicates of the batch whose summed row log scores are as low as its own."""
    if not batch.count and any(member.reader.function for member in state.live):
        return 1.0
    steps, batches, outcomes = read_ahead(state, batch)
    if not outcomes.count:
        return 1.0
    rng, weights = state.settings.rng(state.step, Stream.SURPRISE), np.exp(state.live_log_weights)
    # Any fixed statistic gives a valid p-value, so a few draws of the mixture serve for it.
    draws = np.ceil(weights.round(6) * np.clip(20_000 // outcomes.count, 4, JUDGE_DRAWS)).astype(
        int
    )
    judges, forecasters = [], []
    for member, log_weight, count in zip(state.live, state.live_log_weights, draws, strict=True):
        fitted, rows = member.posterior, batches[member.name]
        judge = partial(_replicate_scores, rows)
        with about(member.name):
            if ahead := steps.get(member.name):
                forecasters.append(ahead.forecaster(member.name, state.settings.tolerance, rng))
                fitted = forecasters[-1].posterior
                fitted = ahead.carried(rng) if fitted is member.posterior else fitted
            else:
                forecasters.append(Forecaster(member.name, fitted, rows))
        if ahead and isinstance(fitted.model, PlacedModel):
            judge = partial(_one_step_scores, ahead)
        if count:
            columns = fitted.model.outcome_columns(state.outcomes)
            judges.append(
                (partial(judge, fitted.model, fitted.resampled(count, rng)), columns, log_weight)
            )

    def summed_scores(replicates: dict[str, np.ndarray]) -> np.ndarray:
        terms = [
            log_weight + judge({columns[name]: x for name, x in replicates.items()})
            for judge, columns, log_weight in judges
        ]
        return log_mean_exp(np.array(terms)).sum(axis=1)

    (own,) = summed_scores({name: values[None] for name, values in outcomes.columns.items()})
    cost = draws.sum() * max(outcomes.count, *(forecaster.width for forecaster in forecasters))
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
    rows: Rows, model: Model, points: np.ndarray, replicates: dict[str, np.ndarray]
) -> np.ndarray:
    """One hypothesis's log density of each row of each replicate, of shape (replicates, rows)."""
    count = len(next(iter(replicates.values())))
    versions = [
        rows.with_columns({name: values[i] for name, values in replicates.items()})
        for i in range(count * (model.factoring is not Factoring.INDEPENDENT))
    ] or [
        rows.repeated(count).with_columns(
            {n: x.reshape(-1, *x.shape[2:]) for n, x in replicates.items()}
        )
    ]
    scores = [log_mean_exp(model.pointwise(points, version)) for version in versions]
    return np.concatenate(scores).reshape(count, rows.count)


def _one_step_scores(
    ahead: Rebuilding, model: Any, points: np.ndarray, replicates: dict[str, np.ndarray]
) -> np.ndarray:
    """The same, for each row given those before it."""
    first = model.held.count - ahead.added
    paths = {
        name: np.hstack([np.tile(x[:first], (len(replicates[name]), 1)), replicates[name]])
        for name, x in model.held.columns.items()
    }
    lags = ahead.lagger(paths)
    terms = np.array([model.terms_of(point, paths, lags)[:, first:] for point in points])
    with np.errstate(invalid="ignore"):
        scores = np.diff(log_mean_exp(terms.cumsum(axis=2)), prepend=0)
    return np.where(np.isnan(scores), -np.inf, scores)
