"""Leave-one-out and one-step-ahead scores in ArviZ's form, without ever holding draws by rows."""

from typing import Any

import numpy as np
import xarray as xr

from pymc_newhyp.algorithm.one_step import last_scores
from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.errors import OR_AS_FUNCTION, NewhypError, about
from pymc_newhyp.inference.fit import log_mean_exp
from pymc_newhyp.model.layout import Factoring
from pymc_newhyp.parallel import one_thread
from pymc_newhyp.reporting.variables import affordable_points
from pymc_newhyp.streams import Stream

VALUES_AT_ONCE = 2**17
# Importance ratios below this multiple of their mean have no tail to smooth.
EVEN = 3.0
# A latent value for each row takes a new fit every few rows.
MAX_ROWS_IF_LATENT = 24


def common_rows(state: State) -> int:
    """How many rows every live member has taken in."""
    dependent = any(member.is_dependent for member in state.live)
    counts = [m.posterior.rows_scored if dependent else m.posterior.store.count for m in state.live]
    newest, count = state.live[int(np.argmin(counts))], min(counts)
    if not count:
        raise NewhypError(
            f"Hypothesis {newest.name!r} has not been scored on any row, so there is none to "
            "compare on. `update` with new rows first, or `add` it with `replay=True` to score it "
            "on the rows seen."
        )
    for member in state.live:
        if member.model.factoring is Factoring.JOINT:
            raise NewhypError(
                f"Hypothesis {member.name!r}: its likelihood does not split into rows, so no row "
                "can be left out. Use `summary`, which compares by evidence."
                + f" {OR_AS_FUNCTION}"
                * (not member.reader.function)
            )
    latent = any(
        m.is_dependent and 2 * m.model.prior.size >= m.model.held.count for m in state.live
    )
    return min(count, MAX_ROWS_IF_LATENT) if latent else count


def one_step_ahead(state: State, member: Member, count: int) -> Any:
    """The last `count` rows, each given those before it, as `az.loo` would return them."""
    with one_thread(), about(member.name):
        rng = state.settings.rng(state.step, Stream.ONE_STEP)
        scores = last_scores(member.posterior, count, state.settings.tolerance, rng)
    return _as_elpd(scores, np.nan, np.zeros(count), state.settings.draws)


def leave_one_out(state: State, member: Member, count: int) -> Any:
    """PSIS-LOO of the last `count` rows, as `az.loo` returns it."""
    posterior, model = member.posterior, member.model
    points = affordable_points(state, member)
    parts = model.parts(posterior.store.rows.take(slice(-count, None)), len(points), VALUES_AT_ONCE)
    with one_thread():
        found = [_pointwise(model.pointwise(points, rows)) for _, rows in parts]
    scores, fitted, shapes = np.hstack(found)
    return _as_elpd(scores, (fitted - scores).sum(), shapes, len(points))


def _as_elpd(scores: np.ndarray, parameters: float, shapes: np.ndarray, draws: int) -> Any:
    from arviz_stats.utils import ELPDDataLOO

    count, good_k = len(scores), min(1 - 1 / np.log10(draws), 0.7)
    return ELPDDataLOO(
        elpd=scores.sum(),
        se=np.sqrt(count * scores.var(ddof=1)) if count > 1 else 0.0,
        p=parameters,
        n_samples=draws,
        n_data_points=count,
        scale="log",
        warning=bool(np.any(shapes > good_k)),
        good_k=good_k,
        elpd_i=xr.DataArray(scores, dims="row"),
        pareto_k=xr.DataArray(shapes, dims="row"),
    )


def _pointwise(log_likelihood: np.ndarray) -> np.ndarray:
    """For each row: its score when left out, its score when kept in, and its Pareto k."""
    from arviz_stats.base import array_stats

    scores, shapes = -log_mean_exp(-log_likelihood), np.zeros(log_likelihood.shape[1])
    lowest = log_likelihood.min(axis=0)
    for row in np.flatnonzero(scores - lowest > np.log(EVEN)):
        values = log_likelihood[:, row]
        # With discrete parameters the largest ratio is common, and ArviZ refuses a flat tail.
        if np.count_nonzero(values == lowest[row]) < np.sqrt(len(values)):
            log_weights, shapes[row] = array_stats.psislw(values.copy())
            scores[row] = log_mean_exp(log_weights + values) - log_mean_exp(log_weights)
    return np.array([scores, log_mean_exp(log_likelihood), shapes])
