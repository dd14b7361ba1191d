"""What an ensemble says about rows that it has not taken in. Nothing here changes it."""

from dataclasses import replace

import numpy as np

from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.algorithm.update import read_batch
from pymc_newhyp.data.batch import Batch, MissingColumn
from pymc_newhyp.data.rows import Rows, Store
from pymc_newhyp.errors import about
from pymc_newhyp.forecast import mixture_draws
from pymc_newhyp.inference import posterior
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
    forecasters = [member.forecaster(member.inputs(batch)) for member in state.live]
    return mixture_draws(forecasters, np.exp(state.live_log_weights), state.outcomes, count, rng)


def observed_outcomes(state: State, batch: Batch) -> Rows | None:
    """The batch's outcomes, if it has them all."""
    member = state.live[0]
    names = [batch.find([outcome.column, outcome.name]) for outcome in state.outcomes]
    if any(name and batch.is_blank(name) for name in names):
        return None
    try:
        return member.model.outcomes_in(member.rows(batch, state.outcomes), state.outcomes)
    except MissingColumn:
        return None


def score(state: State, batch: Batch) -> np.ndarray:
    """The log density of each row under the weighted mixture."""
    batches, outcomes = read_batch(state, batch)
    total = np.full(outcomes.count, -np.inf)
    for position in np.argsort(-state.live_log_weights):
        member, log_weight = state.live[position], state.live_log_weights[position]
        if log_weight < total.min(initial=np.inf) - OUT_OF_REACH:
            break
        rows = batches[member.name]
        scores, errors = _scores_by_reweighting(state, member, rows)
        with np.errstate(invalid="ignore"):
            # Draws that miss a row understate its score, by a margin that grows with the error.
            share = np.exp(np.minimum(0, log_weight + scores + 20 * errors - total))
        independent = member.model.factoring is Factoring.INDEPENDENT
        doubtful = ~(share * errors <= state.settings.tolerance)
        for row in np.flatnonzero(doubtful) if independent else ():
            scores[row] = _refitted_score(state, member, rows.take(slice(row, row + 1)))
        total = np.logaddexp(total, log_weight + scores)
    return total


def _scores_by_reweighting(
    state: State, member: Member, rows: Rows
) -> tuple[np.ndarray, np.ndarray]:
    """`_row_scores`, with all the working draws only at the rows that need them."""
    fitted, model = member.posterior, member.model
    # A few draws could miss a light mode, and show no error.
    modes = model.prior.discrete or any(fit and fit.multimodal for fit in fitted.fits)
    if (
        rows.count <= MANY_ROWS
        or modes
        or not model.prior.size
        or model.factoring is not Factoring.INDEPENDENT
    ):
        return _row_scores(member, rows, *fitted.particles())
    points = fitted.resampled(PILOT_DRAWS, state.settings.rng(state.step, Stream.PILOT))
    scores, errors = _row_scores(member, rows, points, np.full(PILOT_DRAWS, 1 / PILOT_DRAWS))
    again = np.flatnonzero(~(errors <= state.settings.tolerance / 10))
    scores[again], errors[again] = _row_scores(member, rows.take(again), *fitted.particles())
    return scores, errors


def _row_scores(
    member: Member, rows: Rows, points: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each row's log predictive density under one hypothesis, and its standard error."""
    model = member.model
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


def _refitted_score(state: State, member: Member, row: Rows) -> float:
    """The score of a row too far out for the present draws, as an update would find it."""
    old, settings = member.posterior, state.settings
    store = Store().extended(Rows.join([old.store.rows, row]) if old.store.count else row)
    with about(member.name):
        fits, _ = posterior.learn(
            old, row, store, settings.tolerance, settings.rng(state.step, Stream.REFIT)
        )
    return replace(old, store=store, fits=fits).log_score - old.log_score
