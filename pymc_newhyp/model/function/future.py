"""Rows that a function has not seen yet: their dates, and stand-ins for their outcomes."""

from contextlib import suppress

import numpy as np
import pandas as pd

from pymc_newhyp.data.batch import Batch, MissingColumn
from pymc_newhyp.data.stored import as_stored
from pymc_newhyp.data.table import Table
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.function.arrays import Role
from pymc_newhyp.model.function.builds import Build
from pymc_newhyp.model.function.placed_model import PlacedModel
from pymc_newhyp.model.function.recipe import Recipe
from pymc_newhyp.model.interface import Model


def check_dates(
    recipe: Recipe, model: Model, table: Table, index: pd.Index | None, without_gaps: bool
) -> None:
    """A series takes each row as its next step, so dates must not say otherwise."""
    count = table.count
    is_series = recipe.counts_rows or (isinstance(model, PlacedModel) and model.is_series)
    if not isinstance(index, pd.DatetimeIndex) or not is_series or not len(index):
        return
    seen = table.labels(max(0, count - 64), count)
    if not isinstance(seen, pd.DatetimeIndex) or not seen.is_monotonic_increasing:
        return
    dates, keeps_order = as_stored(index), recipe.keeps_order
    dates = dates if keeps_order else np.sort(dates)
    steps = np.diff(np.r_[as_stored(seen)[-1], dates]).astype(float)
    backward = (steps <= 0 if seen.is_unique else steps < 0) & (keeps_order or without_gaps)
    if seen.freq and without_gaps:
        regular = pd.date_range(seen[-1], periods=len(dates) + 1, freq=seen.freq)
        backward |= dates != as_stored(regular[1:])
    if backward.any():
        raise NewhypError(
            f"it takes each row as the next step of a series, which has reached {seen[-1]}, "
            f"but the rows' dates do not go on from there, at row {backward.argmax()}. Pass "
            "each later date in turn, or an index without dates. For the rows seen, use "
            "`.idata`."
        )


def with_stand_ins(recipe: Recipe, build: Build, model: Model, batch: Batch) -> Batch:
    """With outcomes like those seen, and not censored."""
    if recipe.sums_trials:
        if not all(name in batch for name in recipe.outcomes):
            raise MissingColumn(
                "it takes each row's number of trials from its outcomes, which these rows "
                "lack. Pass any outcomes of the right total, or give the total a column."
            )
        return batch
    rows, rng = batch.take(slice(None)), np.random.default_rng(0)
    for name, column in _uncensored(recipe, build, model).items():
        values = column.to_numpy()
        if name in recipe.outcomes and values.dtype.kind == "f" and np.any(values % 1):
            # Distinct, so that they can be told apart.
            low, high = np.quantile(values, [0.25, 0.75])
            rows[name] = low + rng.random(batch.count) * (high - low)
        else:
            # The least, which any number of trials allows.
            rows[name] = np.full(batch.count, column.sort_values().iloc[0])
    return Batch(rows)


def _uncensored(recipe: Recipe, build: Build, model: Model) -> pd.DataFrame:
    """The outcomes of the rows that are not censored, and any column that marks those."""
    outcomes = recipe.outcomes
    call, seen = build.call, build.call.frame.iloc[build.placement.skipped :]
    censored = np.isin(np.arange(build.count), build.placement.masked)
    for column in outcomes if build.arrays(Role.BOUND) and build.made else ():
        censored |= not model.columns[column].whole and model.is_mass(column, model.held)
    if censored.all() or not censored.any():
        return seen[list(outcomes)]
    plain, marks = seen[~censored], []
    for name in (name for name in seen if name not in outcomes and plain[name].nunique() == 1):
        with suppress(NewhypError):
            other = recipe.call(call.frame.assign(**{name: plain[name].iloc[0]}))
            keys = [key for key in build.made if key not in build.lags]
            marks += [name] * call.differs_from(other, keys)
    return plain[[*outcomes, *marks]]
