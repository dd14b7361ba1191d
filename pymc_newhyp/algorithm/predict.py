"""What an ensemble says about rows that it has not taken in. Nothing here changes it."""

from dataclasses import replace

import numpy as np

from pymc_newhyp.algorithm import one_step
from pymc_newhyp.algorithm.rebuilding import Rebuilding
from pymc_newhyp.algorithm.state import State
from pymc_newhyp.algorithm.update import read_batch
from pymc_newhyp.data.batch import Batch, MissingColumn
from pymc_newhyp.data.rows import Rows, Store
from pymc_newhyp.errors import about
from pymc_newhyp.forecast import mixture_draws
from pymc_newhyp.inference import posterior
from pymc_newhyp.inference.posterior import Posterior
from pymc_newhyp.model.function.placed_model import PlacedModel
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Factoring
from pymc_newhyp.streams import Stream

VALUES_AT_ONCE = 2**17
# No density rises this many nats above another hypothesis's at the same row.
OUT_OF_REACH = 100.0
# More rows than this are first scored with a few draws, which suffice after many rows seen.
MANY_ROWS = 2000
PILOT_DRAWS = 64


def predictive_draws(
    state: State, batch: Batch, count: int, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Draws of each outcome from the weighted mixture, of shape (count, rows)."""
    forecasters = [member.forecaster(batch, state.settings) for member in state.live]
    return mixture_draws(forecasters, np.exp(state.live_log_weights), state.outcomes, count, rng)


def observed_outcomes(state: State, batch: Batch) -> Rows | None:
    """The batch's outcomes, if it has them all."""
    member = min(state.live, key=lambda member: bool(member.reader.function))
    names = [batch.find([outcome.column, outcome.name]) for outcome in state.outcomes]
    if any(name and batch.is_blank(name) for name in names):
        return None
    if member.reader.function:
        columns = member.model.outcome_columns(state.outcomes).values()
        if not all(name in batch and not batch.is_blank(name) for name in columns):
            return None
        return member.model.outcomes_in(member.looking_ahead(batch, True).new_rows, state.outcomes)
    try:
        return member.model.outcomes_in(member.rows(batch, state.outcomes), state.outcomes)
    except MissingColumn:
        return None


def read_ahead(state: State, batch: Batch) -> tuple[dict[str, Rebuilding], dict[str, Rows], Rows]:
    """Each function's way to the batch, each live hypothesis's rows of it, and their outcomes."""
    steps = {m.name: m.looking_ahead(batch, True) for m in state.live if m.reader.function}
    built = {name: (step.new.reading.model, step.new_rows) for name, step in steps.items()}
    return steps, *read_batch(state, batch, built)


def score(state: State, batch: Batch) -> np.ndarray:
    """The log density of each row under the weighted mixture."""
    if not batch.count and any(member.reader.function for member in state.live):
        return np.empty(0)
    steps, batches, outcomes = read_ahead(state, batch)
    total, tolerance = np.full(outcomes.count, -np.inf), state.settings.tolerance
    for position in np.argsort(-state.live_log_weights):
        member, log_weight = state.live[position], state.live_log_weights[position]
        if log_weight < total.min(initial=np.inf) - OUT_OF_REACH:
            break
        fitted, rng = member.posterior, state.settings.rng(state.step, Stream.ONE_STEP)
        with about(member.name):
            if (step := steps.get(member.name)) and not step.only_appends:
                fitted = step.at_old_rows(tolerance, rng)
            if isinstance(fitted.model, PlacedModel):
                scores = np.diff(one_step.running_scores(fitted, tolerance / 2, rng)[0])
            else:
                fitted = replace(fitted, store=fitted.store.head(fitted.count), pending=0)
                scores = _scores_alone(state, fitted, batches[member.name], log_weight - total)
        total = np.logaddexp(total, log_weight + np.nan_to_num(scores, nan=-np.inf, neginf=-np.inf))
    return total


def _scores_alone(state: State, fitted: Posterior, rows: Rows, leads: np.ndarray) -> np.ndarray:
    """Of each row given the rows seen. A score counts if it and its `lead` come near zero."""
    scores, errors = _scores_by_reweighting(state, fitted, rows)
    with np.errstate(invalid="ignore"):
        # Draws that miss a row understate its score, by a margin that grows with the error.
        share = np.exp(np.minimum(0, leads + scores + 20 * errors))
    doubtful = ~(share * errors <= state.settings.tolerance)
    for row in np.flatnonzero(doubtful) if fitted.model.factoring is Factoring.INDEPENDENT else ():
        scores[row] = _refitted_score(state, fitted, rows.take(slice(row, row + 1)))
    return scores


def _scores_by_reweighting(
    state: State, fitted: Posterior, rows: Rows
) -> tuple[np.ndarray, np.ndarray]:
    """`_row_scores`, with all the working draws only at the rows that need them."""
    model = fitted.model
    # A few draws could miss a light mode, and show no error.
    modes = model.prior.discrete or any(fit and fit.multimodal for fit in fitted.fits)
    if (
        rows.count <= MANY_ROWS
        or modes
        or not model.prior.size
        or model.factoring is not Factoring.INDEPENDENT
    ):
        return _row_scores(model, rows, *fitted.particles())
    points = fitted.resampled(PILOT_DRAWS, state.settings.rng(state.step, Stream.PILOT))
    scores, errors = _row_scores(model, rows, points, np.full(PILOT_DRAWS, 1 / PILOT_DRAWS))
    again = np.flatnonzero(~(errors <= state.settings.tolerance / 10))
    scores[again], errors[again] = _row_scores(model, rows.take(again), *fitted.particles())
    return scores, errors


def _row_scores(
    model: Model, rows: Rows, points: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's log predictive density under one hypothesis, and its standard error."""
    points, weights = points[weights > 0], weights[weights > 0]
    scores, errors = np.empty(rows.count), np.empty(rows.count)
    for part, some in model.parts(rows, len(points), VALUES_AT_ONCE):
        values = model.pointwise(points, some)
        top = values.max(axis=0)
        with np.errstate(invalid="ignore", divide="ignore"):
            values = np.exp(values - np.where(np.isfinite(top), top, 0), out=values)
            means = weights @ values
            scores[part] = top + np.log(means)
            errors[part] = np.sqrt(weights**2 @ np.square(values - means, out=values)) / means
    return scores, errors


def _refitted_score(state: State, old: Posterior, row: Rows) -> float:
    """The score of a row too far out for the present draws, as an update would find it."""
    store = Store().extended(Rows.join([old.store.rows, row]) if old.store.count else row)
    rng = state.settings.rng(state.step, Stream.REFIT)
    new, _ = posterior.learn(replace(old, store=store, pending=1), state.settings.tolerance, rng)
    return new.log_score - old.log_score
