"""Check new rows for a Bambi model and turn them into the values of its containers."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from numbers import Number

import numpy as np
import pandas as pd
from pandas.api.types import is_bool_dtype, is_integer_dtype, is_numeric_dtype

from pymc_newhyp.data.batch import MissingColumn
from pymc_newhyp.errors import OR_AS_FUNCTION, NewhypError
from pymc_newhyp.model.bambi.terms import Reading, is_whole


@dataclass(frozen=True)
class Container:
    """How one ``pm.Data`` is filled: `combine` takes its readings, side by side."""

    readings: Sequence[Reading]
    combine: Callable[[np.ndarray], np.ndarray]
    without_outcome: float | None = None  # stands in for a value that the outcome decides

    def fill(self, values: Iterable[np.ndarray], rows: int) -> np.ndarray:
        return self.combine(np.hstack([np.empty((rows, 0)), *values]))


class RowCoder:
    """Maps a DataFrame to container values, exactly as the model's own rows were coded."""

    def __init__(
        self,
        table: pd.DataFrame,
        containers: dict[str, Container],
        response: Reading,
        outcome_columns: Iterable[str],
    ) -> None:
        self._containers = containers
        self._response = response
        self._readings = list(dict.fromkeys(r for c in containers.values() for r in c.readings))
        self.columns = _columns(self._readings, table)
        self.outcome_columns = sorted(set(outcome_columns).intersection(table.columns))
        self._table = table[self.columns].reset_index(drop=True)
        self._anchors = _anchor_rows(self._readings)
        self._verified = False

    def __call__(self, rows: pd.DataFrame) -> dict[str, np.ndarray]:
        if not self._verified:
            self._verify()
            self._verified = True
        observed = set(self.outcome_columns).issubset(rows.columns)
        readings = [r for r in self._readings if observed or r is not self._response]
        values = self._read(readings, rows)
        filled = {}
        for name, container in self._containers.items():
            if all(reading in values for reading in container.readings):
                filled[name] = container.fill(
                    map(values.__getitem__, container.readings), len(rows)
                )
            elif container.without_outcome is not None:
                filled[name] = np.full(len(rows), container.without_outcome)
        return filled

    def _read(self, readings: list[Reading], rows: pd.DataFrame) -> dict[Reading, np.ndarray]:
        """Evaluate the rows behind the anchors, whose values they must leave as they were."""
        names = _columns(readings, self._table)
        lead = len(self._anchors)
        frame = pd.DataFrame(
            {name: _conform(self._table[name], self._anchors, rows) for name in names},
            index=range(lead + len(rows)),
        )
        values = {}
        for reading in readings:
            result = _evaluate(reading, frame, lead)
            check_values(reading, result[lead:], "the batch")
            _require_unchanged(reading, result[:lead], self._anchors)
            values[reading] = result[lead:]
        return values

    def _verify(self) -> None:
        """Code the model's own rows again, in other company and order."""
        everything = np.arange(len(self._table))
        for positions in (everything[-1:], everything[::-2], everything):
            values = self._read(self._readings, self._table.iloc[positions])
            for reading, result in values.items():
                _require_unchanged(reading, result, positions)


def check_values(reading: Reading, values: np.ndarray, where: str) -> None:
    """Refuse the first row on which a reading has a value that the model cannot take."""
    invalid = np.argwhere(~reading.valid(values))
    if len(invalid):
        row, column = invalid[0]
        raise NewhypError(
            f"{reading.name!r} is {values[row, column]:g} in row {row} of {where}. "
            f"{reading.expected}"
        )


def _columns(readings: Iterable[Reading], table: pd.DataFrame) -> list[str]:
    # A formula also names things that are no columns, such as a list of knots.
    return sorted({name for r in readings for name in r.columns}.intersection(table.columns))


def _anchor_rows(readings: Iterable[Reading]) -> np.ndarray:
    """The first row, and one of each level for calls that fail on a batch lacking a level."""
    anchors = {0}
    for component in (part for reading in readings for part in reading.components):
        if hasattr(component, "call") and (
            component.kind == "categoric" or component.call.callee in ("B", "binary")
        ):
            anchors.update(np.unique(component.value, axis=0, return_index=True)[1].tolist())
    return np.array(sorted(anchors))


def _conform(original: pd.Series, anchors: np.ndarray, rows: pd.DataFrame) -> pd.Series:
    """A column's anchor rows, then the batch's, in a type that computes as the original did."""
    name = original.name
    copies = list(rows.columns).count(name)
    if copies == 0:
        raise MissingColumn(f"The batch has no column {name!r}, which the formula reads. Add it.")
    if copies > 1:
        raise NewhypError(f"The batch has {copies} columns named {name!r}. Keep one.")
    column = rows[name]
    if column.isna().any():
        raise NewhypError(
            f"Column {name!r} has a missing value in row {column.isna().argmax()} of the batch. "
            "Fill it in or drop the row."
        )
    values = original.iloc[anchors].tolist() + column.tolist()

    if isinstance(original.dtype, pd.CategoricalDtype):
        known = {level: level for level in original.dtype.categories}
        if all(value in known for value in values):
            return pd.Series([known[value] for value in values], dtype=original.dtype)
    if not is_numeric_dtype(original):
        return pd.Series(values)

    if not is_numeric_dtype(column):
        for row, value in enumerate(column):
            if not isinstance(value, Number | np.bool_):
                raise NewhypError(
                    f"Column {name!r} held numbers when the model was built, but row {row} of "
                    f"the batch has {value!r}. Convert the column with pd.to_numeric."
                )
    numbers = pd.Series(values, dtype=float)
    if is_bool_dtype(original) and numbers.isin([0, 1]).all():
        return numbers.astype(bool)
    if is_integer_dtype(original) and is_whole(numbers.to_numpy()).all():
        return pd.Series([int(value) for value in values])
    return numbers.astype(np.float32) if original.dtype == np.float32 else numbers


def _evaluate(reading: Reading, frame: pd.DataFrame, lead: int) -> np.ndarray:
    def attempt(stop: int) -> np.ndarray:
        rows = frame.iloc[:stop]
        with np.errstate(all="ignore"):
            _check_levels(reading, rows, lead)
            return reading.evaluate(rows)

    def fails(stop: int) -> bool:
        try:
            attempt(stop)
        except Exception:
            return True
        return False

    try:
        return attempt(len(frame))
    except NewhypError:
        raise
    except Exception as error:  # a formula can call any function
        good = bisect_left(range(lead, len(frame)), True, key=fails)
        if good == 0:
            raise _depends_on_batch(reading) from error
        raise NewhypError(
            f"{reading.name!r} cannot be evaluated on row {good - 1} of the batch ({error}). "
            "Correct or drop the row."
        ) from error


def _check_levels(reading: Reading, rows: pd.DataFrame, lead: int) -> None:
    for factor in reading.factors:
        (unseen,) = np.nonzero(factor.codes(rows)[lead:] < 0)
        if len(unseen):
            row = unseen[0]
            known = ", ".join(map(repr, factor.levels[:5])) + (", ..." * (len(factor.levels) > 5))
            raise NewhypError(
                f"Row {row} of the batch has {factor.labels(rows)[lead + row]!r} for "
                f"{factor.component.name!r}, whose levels in the model are {known}. {factor.fix}"
            )


def _require_unchanged(reading: Reading, values: np.ndarray, positions: np.ndarray) -> None:
    held = reading.held[positions]
    # Wide enough for a table that Bambi computed in single precision.
    slack = 1e-6 * np.abs(reading.held).max(axis=0, where=np.isfinite(reading.held), initial=0)
    if values.shape != held.shape and reading.factors:
        raise NewhypError(
            f"Bambi codes {reading.name!r} differently on new rows, as happens when a shorthand "
            "puts one factor in several terms. Write the terms out: a + a:b for a/b. "
            + OR_AS_FUNCTION
        )
    if values.shape != held.shape or not np.isclose(values, held, rtol=0, atol=slack).all():
        raise _depends_on_batch(reading)


def _depends_on_batch(reading: Reading) -> NewhypError:
    return NewhypError(
        f"{reading.name!r} does not give the model's own rows the same values again, so new rows "
        "cannot be coded like them. It depends on which rows share a batch, or on a variable "
        "outside the table. Use center() or scale(), which remember their constants, or compute "
        f"it as a column of the table. {OR_AS_FUNCTION}"
    )
