"""Log scores in which each row counts `forgetting` times as much as the one after it.

That takes each row's own score, given all before it, and a batch's fit gives only their sum. So
the draws are reweighted row by row, and made afresh wherever that would be too rough.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_newhyp.data.rows import Store
from pymc_newhyp.inference import posterior
from pymc_newhyp.inference.fit import log_mean_exp
from pymc_newhyp.inference.posterior import Posterior

VALUES_AT_ONCE = 2**20
# Rows that count for less than this are scored together.
FORGOTTEN = 1e-8
# The error allowed in the score up to one row, in tolerances. The weights take an average of many.
LEEWAY = 2.0


class Discounted(NamedTuple):
    """The discounted log score of some rows, and the error that the scores on the way add."""

    log_score: float
    error: float


def from_prior(
    fitted: Posterior, forgetting: float, tolerance: float, rng: np.random.Generator
) -> Discounted:
    """The score of all the rows of a starting hypothesis."""
    prior = posterior.enter(fitted.model, fitted.tilt, tolerance, rng)
    return discount(prior, fitted, forgetting, tolerance, rng)


def discount(
    old: Posterior, new: Posterior, forgetting: float, tolerance: float, rng: np.random.Generator
) -> Discounted:
    """The score of the rows that `new` has taken in since `old`."""
    if forgetting == 1 or not any(new.fits):
        return Discounted(new.log_score - old.log_score, 0.0)
    count = new.store.count - old.store.count
    skipped = max(0, count - int(np.log(FORGOTTEN) / np.log(forgetting)) - 1)
    scores, errors = _running_scores(old, new, skipped, tolerance, rng)
    discounts = forgetting ** np.arange(len(scores) - 1)[::-1]
    error = (1 - forgetting) * discounts @ errors[:-1]
    return Discounted(float(discounts @ np.diff(scores)), float(error))


def _running_scores(
    old: Posterior, new: Posterior, skipped: int, tolerance: float, rng: np.random.Generator
) -> np.ndarray:
    """The log score and its error after each row, from `skipped` rows past `old` up to `new`."""

    def after(current: Posterior, count: int) -> Posterior:
        end = current.store.count + count
        if end == new.store.count:
            return new
        store = new.store.head(end)
        fits, _ = posterior.learn(
            current, store.rows.take(slice(-count, None)), store, tolerance, rng
        )
        return replace(current, store=store, fits=fits)

    current = after(old, skipped) if skipped else old
    path = [np.array([[current.log_score], [current.fit_se]])]
    while current.store.count < new.store.count:
        ahead = _by_reweighting(current, new.store, LEEWAY * tolerance)
        reached = after(current, max(1, ahead.shape[1]))
        # A mode that has risen on the way is seen only by the fit, so go back and find where.
        while ahead.shape[1] > 1 and not _agree(reached, ahead[:, -1], tolerance):
            ahead = ahead[:, : ahead.shape[1] // 2]
            reached = after(current, ahead.shape[1])
        path += [ahead[:, :-1], np.array([[reached.log_score], [reached.fit_se]])]
        current = reached
    return np.hstack(path)


def _agree(fitted: Posterior, reweighted: np.ndarray, tolerance: float) -> bool:
    log_score, error = reweighted
    return abs(fitted.log_score - log_score) <= tolerance + 4 * np.hypot(fitted.fit_se, error)


def _by_reweighting(current: Posterior, store: Store, allowed: float) -> np.ndarray:
    """The log score and its error after each of the next rows, for as long as that is `allowed`."""
    first = current.store.count
    if store.count - first == 1:
        return np.empty((2, 0))
    points, weights = current.particles()
    points, weights = points[weights > 0], weights[weights > 0, None]
    # The draws seldom last for more rows than they were made on.
    span = min(VALUES_AT_ONCE // len(points), 16 + first) if points.size else store.count
    rows = store.rows.take(slice(first, first + max(span, 1)))
    terms = np.cumsum(current.model.pointwise(points, rows), axis=1) + np.log(weights)
    gains = log_mean_exp(terms) + np.log(len(points))
    with np.errstate(invalid="ignore"):
        errors = np.linalg.norm(np.exp(terms - gains) - weights, axis=0)
    end = np.argmin(np.r_[errors <= allowed, False])
    return np.array([current.log_score + gains, np.hypot(current.fit_se, errors)])[:, :end]
