"""The forecast `f`: draws of the outcomes at some design rows."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.hypothesis import Bound
from pymc_newhyp.inference.fit import resample
from pymc_newhyp.limits import allocate
from pymc_newhyp.models.structure import Outcome
from pymc_newhyp.posterior import Posterior
from pymc_newhyp.rows import Rows

VALUES_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class Forecast:
    """Draws of the outcomes at some design rows.

    Get one from `Ensemble.forecast`, or from any outside forecaster with `from_draws`.

    Attributes
    ----------
    draws : dict of str to numpy.ndarray
        For each outcome, an array of shape (draws, rows).
    design : pandas.DataFrame or mapping or None
        The rows that were forecast. None means the rows that the tilted model holds.
    outcomes : tuple
        What is known of the outcomes beyond their names; empty for an outside forecaster.
    """

    draws: Mapping[str, np.ndarray]
    design: Any = None
    outcomes: tuple[Outcome, ...] = ()

    @staticmethod
    def from_draws(draws: Mapping[str, Any]) -> Forecast:
        """A forecast from draws of each outcome, of shape (draws, rows).

        Examples
        --------
        >>> Forecast.from_draws({"y": np.zeros((1000, 3))}).draws["y"].shape
        (1000, 3)
        """
        if not isinstance(draws, Mapping) or not draws:
            raise NewhypError("Pass a mapping from each outcome's name to its draws.")
        try:
            arrays = {name: np.array(values) for name, values in draws.items()}
        except ValueError as error:
            raise NewhypError("Every draw of an outcome must have one value a row.") from error
        shape = next(iter(arrays.values())).shape[:2]
        for name, values in arrays.items():
            if values.ndim < 2 or not values.size or values.shape[:2] != shape:
                raise NewhypError(
                    f"The draws of {name!r} have shape {values.shape}. Give every outcome the "
                    "same shape (draws, rows)."
                )
            if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
                raise NewhypError(f"The draws of {name!r} must all be finite numbers.")
        return Forecast(arrays)


@dataclass(frozen=True, eq=False)
class Forecaster:
    """A hypothesis, ready to forecast at its own `rows` of a design."""

    name: str
    bound: Bound
    posterior: Posterior
    rows: Rows


def mixture_draws(
    forecasters: Sequence[Forecaster],
    weights: np.ndarray,
    outcomes: Sequence[Outcome],
    count: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Draws of each outcome, of shape (count, rows). Each is from one hypothesis and one point."""
    first, rows = forecasters[0].bound, forecasters[0].rows.count
    specs = {
        name: first.compiled.structure.columns[column]
        for name, column in first.outcome_columns(outcomes).items()
    }
    draws = {
        n: allocate((count, rows, *s.row_shape), "The forecast", s.dtype) for n, s in specs.items()
    }
    sources = rng.permutation(resample(weights, count, rng))
    step = max(1, VALUES_AT_ONCE // max(rows, 1))
    for position in np.unique(sources):
        forecaster, slots = forecasters[position], np.flatnonzero(sources == position)
        compiled, points = (
            forecaster.bound.compiled,
            forecaster.posterior.resampled(len(slots), rng),
        )
        for start in range(0, len(slots), step):
            with about(forecaster.name):
                drawn = compiled.predict(points[start : start + step], forecaster.rows, rng)
            for name, column in forecaster.bound.outcome_columns(outcomes).items():
                draws[name][slots[start : start + step]] = drawn[column]
    return draws


def even_draws(
    forecasters: Sequence[Forecaster],
    weights: np.ndarray,
    outcomes: Sequence[Outcome],
    count: int,
    thinning: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """`count` draws of one number a row, with the accuracy of `thinning` times as many.

    They are evenly spaced in the order of those many, so the rows of one draw do not go together.
    """
    draws = mixture_draws(forecasters, weights, outcomes, count * thinning, rng)
    if thinning == 1:
        return draws
    ((name, values),) = draws.items()
    ordered = np.sort(np.ascontiguousarray(values.T)).reshape(-1, count, thinning)
    # The place within each stretch is random, or the tails would be too light.
    places = rng.integers(thinning, size=(*ordered.shape[:2], 1))
    return {
        name: np.take_along_axis(ordered, places, axis=2)[..., 0].T.reshape(
            count, *values.shape[1:]
        )
    }
