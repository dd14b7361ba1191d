"""Each row's log score given all the rows before it.

A batch's fit gives only their sum. So the draws are reweighted row by row, and made afresh
wherever that would be too rough.
"""

import numpy as np

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.inference import posterior
from pymc_newhyp.inference.fit import log_mean_exp
from pymc_newhyp.inference.posterior import Posterior
from pymc_newhyp.model.layout import Factoring

VALUES_AT_ONCE = 2**20
# The error allowed in the score up to one row, in tolerances. The weights take an average of many.
LEEWAY = 2.0


def running_scores(
    start: Posterior,
    tolerance: float,
    rng: np.random.Generator,
    end: Posterior | None = None,
    skipped: int = 0,
) -> np.ndarray:
    """The log score and its error, before and after each pending row but the first `skipped`.

    `end` has taken them all in, if that has been done.
    """
    if start.model.factoring is Factoring.JOINT and start.pending > 1:
        raise NewhypError(
            f"its rows cannot be scored one by one, because {start.model.own_rows_reason}"
        )

    def after(current: Posterior, count: int) -> Posterior:
        if end and count == current.pending:
            return end
        return posterior.learn(current, tolerance, rng, count)[0]

    current = posterior.refitted(start, tolerance, rng) if start.is_stale else start
    current = after(current, skipped) if skipped else current
    path = [np.array([[current.log_score], [current.fit_se]])]
    while current.pending:
        if not any(current.fits):
            return np.hstack([*path, np.tile([[-np.inf], [0.0]], current.pending)])
        ahead = _by_reweighting(current, LEEWAY * tolerance)
        reached = after(current, max(1, ahead.shape[1]))
        # A mode that has risen on the way is seen only by the fit, so go back and find where.
        while ahead.shape[1] > 1 and not _agree(reached, ahead[:, -1], tolerance):
            ahead = ahead[:, : ahead.shape[1] // 2]
            reached = after(current, ahead.shape[1])
        path += [ahead[:, :-1], np.array([[reached.log_score], [reached.fit_se]])]
        current = reached
    return np.hstack(path)


def last_scores(
    fitted: Posterior, count: int, tolerance: float, rng: np.random.Generator
) -> np.ndarray:
    """Of the last `count` rows that it has taken in."""
    start = posterior.rewound(fitted, count, tolerance, rng)
    return np.diff(running_scores(start, tolerance, rng, fitted)[0])


def _agree(fitted: Posterior, reweighted: np.ndarray, tolerance: float) -> bool:
    log_score, error = reweighted
    return abs(fitted.log_score - log_score) <= tolerance + 4 * np.hypot(fitted.fit_se, error)


def _by_reweighting(current: Posterior, allowed: float) -> np.ndarray:
    """The log score and its error after each of the next rows, for as long as that is `allowed`."""
    if current.pending == 1:
        return np.empty((2, 0))
    first, (points, weights) = current.count, current.particles()
    points, weights = points[weights > 0], weights[weights > 0, None]
    # The draws seldom last for more rows than they were made on.
    span = min(VALUES_AT_ONCE // len(points), 16 + first) if points.size else current.pending
    values = current.model.pointwise(points, current.store.rows, slice(first, first + max(span, 1)))
    terms = np.cumsum(values, axis=1) + np.log(weights)
    gains = log_mean_exp(terms) + np.log(len(points))
    with np.errstate(invalid="ignore"):
        errors = np.linalg.norm(np.exp(terms - gains) - weights, axis=0)
    end = np.argmin(np.r_[errors <= allowed, False])
    return np.array([current.log_score + gains, np.hypot(current.fit_se, errors)])[:, :end]
