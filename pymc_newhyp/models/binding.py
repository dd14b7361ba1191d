"""Turn a user's table into the checked arrays that a model's containers take."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.models.containers import Column
from pymc_newhyp.models.structure import Structure
from pymc_newhyp.rows import Rows

NUMERIC = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


class MissingColumn(NewhypError):
    """A table lacks a column that a model reads."""


class Table:
    """A DataFrame or a mapping of arrays. Each column is converted once, whoever reads it."""

    def __init__(self, source: Any) -> None:
        if not isinstance(source, pd.DataFrame | pd.Series | Mapping):
            raise NewhypError(
                f"Rows must be a pandas DataFrame or a mapping of arrays, not a "
                f"{type(source).__name__}. For one column, pass {{'name': values}}."
            )
        self.source: Any = source
        if not isinstance(source, pd.DataFrame):
            # A Series is one row. Lists become arrays, on which `prepare` can do arithmetic.
            self.source = {name: _as_column(values) for name, values in source.items()}
        self._columns: dict[tuple[str, Column], np.ndarray] = {}

    @property
    def count(self) -> int:
        """The number of rows; for a mapping, the length of its longest column."""
        if isinstance(self.source, pd.DataFrame):
            return len(self.source)
        return max(map(len, self.source.values()), default=0)

    def take(self, rows: slice) -> Any:
        """A copy of some rows, in the form they were given in."""
        if isinstance(self.source, pd.DataFrame):
            return self.source.iloc[rows].copy()
        return {name: getattr(x, "iloc", x)[rows].copy() for name, x in self.source.items()}

    def without(self, names: Collection[str]) -> Table:
        if isinstance(self.source, pd.DataFrame):
            return Table(self.source.drop(columns=list(names)))
        return Table({name: x for name, x in self.source.items() if name not in names})

    def filled(self, name: str, value: float) -> Table:
        """With one more column, of one value."""
        source = self.take(slice(None))
        source[name] = np.full(self.count, value)
        return Table(source)

    def as_frame(self, names: Iterable[str]) -> pd.DataFrame:
        """Those of the columns `names` that it has, matched by position."""
        if isinstance(self.source, pd.DataFrame):
            return self.source
        columns = {name: self.source[name] for name in names if name in self.source}
        count = assemble(columns, self).count
        arrays = {name: getattr(values, "array", values) for name, values in columns.items()}
        return pd.DataFrame(arrays, index=range(count))

    @property
    def index(self) -> pd.Index | None:
        return self.source.index if isinstance(self.source, pd.DataFrame) else None

    def find(self, names: Iterable[str]) -> str | None:
        """The first of `names` that is a column, with or without a nested model's prefix."""
        forms = (form for name in names for form in (name, name.rpartition("::")[2]))
        return next((form for form in forms if form in self.source), None)

    def is_blank(self, name: str) -> bool:
        """Whether a column has missing values."""
        return bool(np.any(pd.isna(self.source[name])))

    def column(self, name: str, spec: Column) -> np.ndarray:
        if (name, spec) not in self._columns:
            values = self.source[name]
            if isinstance(self.source, pd.DataFrame) and values.ndim > 1 and not spec.row_shape:
                raise NewhypError(f"the rows have two columns named {name!r}. Drop one.")
            self._columns[name, spec] = read_column(name, values, spec, self.index)
        return self._columns[name, spec]


def _as_column(values: Any) -> Any:
    if isinstance(values, pd.Series | pd.DataFrame | pd.api.extensions.ExtensionArray):
        return values
    if hasattr(values, "__array__"):
        return np.atleast_1d(values)
    # Objects first, or one piece of text would turn the numbers beside it into text.
    objects = np.atleast_1d(np.array(values, dtype=object))
    return pd.Series(objects.ravel()).infer_objects().to_numpy().reshape(objects.shape)


def read_column(name: str, values: Any, spec: Column, labels: pd.Index | None = None) -> np.ndarray:
    """A copy of `values` in the container's dtype, if they fit it."""

    def refuse(bad: np.ndarray, shown: np.ndarray, fix: str) -> None:
        if bad.any():
            where = tuple(np.argwhere(bad)[0])
            label = "" if labels is None else f" (index {labels[where[0]]})"
            value = shown[where]
            text = repr(str(value)) if isinstance(value, str) else str(value)
            raise NewhypError(f"column {name!r} has {text} in row {where[0]}{label}. {fix}")

    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    raw = np.atleast_1d(np.asarray(values))
    if raw.dtype == object and raw.ndim == 1 and spec.row_shape and len(raw):
        raw = np.array(raw.tolist(), dtype=object)
    if {raw.shape[1:], spec.row_shape} == {(), (1,)} or raw.shape == (0,):
        raw = raw.reshape(len(raw), *spec.row_shape)
    if raw.shape[1:] != spec.row_shape:
        raise NewhypError(
            f"column {name!r} has shape {raw.shape}, but the model takes "
            f"{('rows', *spec.row_shape)}. Pass a mapping of arrays of that shape, or build the "
            "array in `Hypothesis(model, prepare=...)`."
        )
    missing = "Drop such rows, or fill them in."
    if raw.dtype.kind not in "biuf":
        refuse(pd.isna(raw), raw, missing)
        kinds = [pd.api.types.infer_dtype([x]) for x in raw.flat]
        refuse(
            ~np.isin(kinds, list(NUMERIC)).reshape(raw.shape),
            raw,
            "It must hold numbers: convert it, or code it in `Hypothesis(model, prepare=...)`.",
        )
    numbers = raw.astype(float)
    refuse(np.isnan(numbers) if spec.may_be_infinite else ~np.isfinite(numbers), numbers, missing)
    if spec.whole:
        fraction = (numbers != np.round(numbers)) | (np.abs(numbers) > 2**62)
        refuse(fraction, numbers, "The model takes it as a count or a code: give whole numbers.")
    if spec.dtype == "bool":
        refuse(~np.isin(numbers, [0, 1]), numbers, "The model takes it as a flag: give 0 or 1.")
    return numbers.astype(spec.dtype, copy=False)


def read_held(structure: Structure) -> Rows:
    """The rows that a model holds, checked like any others."""
    held = structure.held
    columns = {n: read_column(n, held.columns[n], spec) for n, spec in structure.columns.items()}
    return Rows(columns, held.count)


def assemble(columns: Mapping[str, np.ndarray], table: Table) -> Rows:
    """Columns as rows, if they are equally long."""
    # A model that reads no column counts the rows of all of them.
    lengths = {name: len(values) for name, values in (columns or table.source).items()}
    if len(set(lengths.values())) > 1:
        raise NewhypError(
            f"the columns have unequal lengths: {lengths}. Give each one entry for each row."
        )
    return Rows(columns, next(iter(lengths.values())) if lengths else table.count)
