"""The forecast `f`: draws of the outcomes at some design rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_newhyp.data.rows import Rows, chunks
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.inference.fit import resample
from pymc_newhyp.inference.posterior import Posterior
from pymc_newhyp.limits import allocate
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Outcome

VALUES_AT_ONCE = 2**20
# A tilt's error goes as the root of its strength over the outcomes drawn, at all rows together.
DRAWS_PER_STRENGTH, FORECAST_VALUES = 8000, (500_000, 8_000_000)
# Draws that a tilt keeps for each row, and in all.
MIN_DRAWS, EVEN_DRAWS, MAX_DRAWS, KEPT_VALUES = 100, 1000, 4000, 1_000_000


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
    """A hypothesis, ready to forecast at its own `rows` of a design.

    If its model cannot take those as it stands, `draw` goes from its points to the outcomes, by
    way of arrays that are `width` long.
    """

    name: str
    posterior: Posterior
    rows: Rows
    draw: Callable[[np.ndarray, np.random.Generator], dict[str, np.ndarray]] | None = None
    width: int = 0

    def at(self, points: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
        with about(self.name):
            return (
                self.draw(points, rng) if self.draw else self.model.predict(points, self.rows, rng)
            )

    @property
    def model(self) -> Model:
        return self.posterior.model


def mixture_draws(
    forecasters: Sequence[Forecaster],
    weights: np.ndarray,
    outcomes: Sequence[Outcome],
    count: int,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Draws of each outcome, of shape (count, rows). Each is from one hypothesis and one point."""
    first, rows = forecasters[0].model, forecasters[0].rows.count
    specs = {
        name: first.columns[column] for name, column in first.outcome_columns(outcomes).items()
    }
    draws = {
        n: allocate((count, rows, *s.row_shape), "The forecast", s.dtype) for n, s in specs.items()
    }
    sources = rng.permutation(resample(weights, count, rng))
    for position in np.unique(sources):
        forecaster, slots = forecasters[position], np.flatnonzero(sources == position)
        points = forecaster.posterior.resampled(len(slots), rng)
        for part in chunks(len(slots), max(rows, forecaster.width), VALUES_AT_ONCE):
            drawn = forecaster.at(points[part], rng)
            for name, column in forecaster.model.outcome_columns(outcomes).items():
                draws[name][slots[part]] = drawn[column]
    return draws


def even_draws(
    forecasters: Sequence[Forecaster],
    weights: np.ndarray,
    outcomes: Sequence[Outcome],
    strength: float,
    rng: np.random.Generator,
) -> dict[str, np.ndarray]:
    """Half of the draws that a tilt of this `strength` needs.

    Single numbers are spaced evenly in the order of many more, whose accuracy they then have. So
    the rows of one draw do not go together.
    """
    model, rows = forecasters[0].model, forecasters[0].rows.count
    specs = [model.columns[column] for column in model.outcome_columns(outcomes).values()]
    single = sum(math.prod(spec.row_shape) for spec in specs) == 1
    wanted = np.clip(DRAWS_PER_STRENGTH * strength, *FORECAST_VALUES) / rows
    most = min(EVEN_DRAWS if single else MAX_DRAWS, KEPT_VALUES // rows)
    count = int(max(min(wanted, most), MIN_DRAWS)) // 2
    thinning = max(1, int(wanted / 2 / count)) if single else 1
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
