"""What the engine knows about one posterior: weighted draws and the evidence."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np


def log_mean_exp(values: np.ndarray) -> np.ndarray:
    """Over the first axis. SciPy's `logsumexp` costs more than a whole single-row update."""
    top = np.max(values, axis=0)
    top = np.where(np.isfinite(top), top, 0.0)
    with np.errstate(divide="ignore"):
        return top + np.log(np.exp(values - top).mean(axis=0))


def to_weights(log_weights: np.ndarray) -> np.ndarray:
    """Weights that sum to one, or zeros if every one is impossible."""
    if log_weights.max() == -np.inf:
        return np.zeros(len(log_weights))
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def effective_size(weights: np.ndarray) -> float:
    return 1 / float(weights @ weights) if weights.any() else 0.0


def resample(weights: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Systematic resampling: `count` indices, in order."""
    ends = np.cumsum(weights)
    return np.searchsorted(ends, (np.arange(count) + rng.random()) / count * ends[-1], side="right")


@dataclass(frozen=True, eq=False)
class Fit:
    """Draws whose mean weight is the evidence.

    Attributes
    ----------
    points, log_weights
        The draws, of shape (draws, size), and their unnormalised log weights.
    chains
        If not zero, the draws come from this many Markov chains, one chain after another.
    base_error
        The part of the log evidence's standard error that the weights do not show.
    fresh_size
        The effective size that the draws had when they were made.
    route, reason, drawn_by
        The `Route` of the last step and why it was chosen, and the route that made the draws.
    searched_at
        How many rows the likelihood counted for at the last search for modes; zero if none.
    multimodal
        Whether that search found several modes that matter, or could not rule them out.
    modes
        How many smooth peaks it found, however minor.
    watched, watch_margins, watch_gaps
        Points far from the draws, the nats that each must gain on them to call for another search,
        and how many of those it has still to gain.
    """

    points: np.ndarray
    log_weights: np.ndarray
    chains: int = 0
    base_error: float = 0.0
    fresh_size: float = 0.0
    route: str = ""
    reason: str = ""
    drawn_by: str = ""
    searched_at: float = 0.0
    multimodal: bool = False
    watched: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    watch_gaps: np.ndarray = field(default_factory=lambda: np.empty(0))
    watch_margins: np.ndarray = field(default_factory=lambda: np.empty(0))
    modes: int = 1

    @cached_property
    def log_evidence(self) -> float:
        return float(log_mean_exp(self.log_weights))

    @cached_property
    def weights(self) -> np.ndarray:
        return to_weights(self.log_weights)

    @cached_property
    def effective_size(self) -> float:
        return effective_size(self.weights)

    @cached_property
    def error(self) -> float:
        """The standard error of the log evidence."""
        return float(np.hypot(self.base_error, self.error_of(self.weights - 1 / len(self.points))))

    def noting(self, **facts: Any) -> Fit:
        """`replace`, for fields other than the draws, which keeps what was computed from those."""
        fit = copy.copy(self)
        vars(fit).update(facts)
        return fit

    def resampled(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Equally weighted draws, which may repeat."""
        return self.points[resample(self.weights, count, rng)]

    def half(self, which: int) -> Fit:
        """One of two fits with independent errors, whose draws together are these."""
        count = len(self.points)
        sides = np.arange(count) * (self.chains or 2) // count % 2
        chosen = (sides == which) | (count < 2)
        if not self.weights[chosen].any():
            return self
        return Fit(self.points[chosen], self.log_weights[chosen])

    def error_of(self, terms: np.ndarray) -> float:
        """The standard error of a sum with one zero-mean term for each draw."""
        independent = terms.reshape(self.chains, -1).sum(axis=1) if self.chains else terms
        return float(np.sqrt(independent @ independent))
