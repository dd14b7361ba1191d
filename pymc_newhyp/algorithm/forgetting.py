"""Log scores in which each row counts `forgetting` times as much as the one after it."""

from typing import NamedTuple

import numpy as np

from pymc_newhyp.algorithm.one_step import running_scores
from pymc_newhyp.inference import posterior
from pymc_newhyp.inference.posterior import Posterior

# Rows that count for less than this are scored together.
FORGOTTEN = 1e-8


class Discounted(NamedTuple):
    """The discounted log score of some rows, and the error that the scores on the way add."""

    log_score: float
    error: float


def from_prior(
    fitted: Posterior, forgetting: float, tolerance: float, rng: np.random.Generator
) -> Discounted:
    """The score of all the rows of a starting hypothesis."""
    prior = posterior.rewound(fitted, fitted.rows_scored, tolerance, rng)
    return discount(0.0, prior, fitted, forgetting, tolerance, rng)


def discount(
    before: float,
    old: Posterior,
    new: Posterior,
    forgetting: float,
    tolerance: float,
    rng: np.random.Generator,
) -> Discounted:
    """The score of the rows that are pending in `old`, whose log score was `before`."""
    if forgetting == 1 or not any(new.fits):
        return Discounted(new.log_score - before, 0.0)
    skipped = max(0, old.pending - int(np.log(FORGOTTEN) / np.log(forgetting)) - 1)
    scores, errors = running_scores(old, tolerance, rng, new, skipped)
    # What a function has changed for the old rows goes to the first new one.
    scores[0] = scores[0] if skipped else before
    discounts = forgetting ** np.arange(len(scores) - 1)[::-1]
    error = (1 - forgetting) * discounts @ errors[:-1]
    return Discounted(float(discounts @ np.diff(scores)), float(error))
