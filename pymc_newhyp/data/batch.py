"""Rows as a user passes them: any kind of table, read by name and label."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any

import narwhals as nw
import numpy as np
import pandas as pd

from pymc_newhyp.data.columns import ColumnType, read_column
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import NewhypError


class MissingColumn(NewhypError):
    """A batch lacks a column that a model reads."""


class Batch:
    """A DataFrame or a mapping of arrays. Each column is converted once, whoever reads it.

    Attributes
    ----------
    index
        The rows' labels, if they have any.
    known_levels
        The levels that each categorical column has had in earlier rows.
    """

    def __init__(self, source: Any, known_levels: Mapping[str, pd.Index] | None = None) -> None:
        self.known_levels = known_levels or {}
        self._read: dict[Any, Any] = {}
        self._unaligned: list[str] = []
        if isinstance(source, pd.Series | Mapping):
            # A Series is one row. Lists become arrays, on which `prepare` can do arithmetic.
            self.source: Any = {name: _as_column(values) for name, values in source.items()}
            self.index = self._align()
        else:
            self.source = source if isinstance(source, pd.DataFrame) else _as_pandas(source)
            self.index = self.source.index

    def _align(self) -> pd.Index | None:
        """Put a mapping's Series in one order. A fresh 0, 1, 2, ... beside other labels is none."""
        labelled = {n: x for n, x in self.source.items() if isinstance(x, pd.Series | pd.DataFrame)}
        indexes = [x.index for x in labelled.values()]
        if indexes and is_fresh(first := indexes[0]):
            indexes.sort(key=lambda index: is_fresh(index) or index.isin(first).all())
        for name, values in labelled.items():
            own, index = values.index, indexes[0]
            if own.equals(index) or len(own) != len(index):
                continue
            matches = own.is_unique and index.is_unique and own.isin(index).all()
            # Plain arrays could be in the order of either.
            plain = any(len(x) == len(own) for n, x in self.source.items() if n not in labelled)
            if matches and not plain:
                self.source[name] = values.reindex(index)
            elif matches or not is_fresh(own):
                self._unaligned.append(name)
        return indexes[0] if indexes and len(indexes[0]) == self.count else None

    @property
    def count(self) -> int:
        """The number of rows; for a mapping, the length of its longest column."""
        if isinstance(self.source, pd.DataFrame):
            return len(self.source)
        return max(map(len, self.source.values()), default=0)

    def __contains__(self, name: Any) -> bool:
        return name in self._names

    @cached_property
    def _names(self) -> frozenset[Any]:
        return frozenset(
            self.source.columns.tolist() if isinstance(self.source, pd.DataFrame) else self.source
        )

    def __getitem__(self, name: str) -> Any:
        if name not in self._read:
            self.check_aligned([name])
            self._read[name] = self.source[name]
        return self._read[name]

    def check_aligned(self, names: Iterable[str]) -> None:
        if strays := [name for name in self._unaligned if name in names]:
            raise NewhypError(
                f"column {strays[0]!r} has another index than the other Series, so it is not clear "
                "which rows go together. Pass one DataFrame, or plain arrays in one order."
            )

    def take(self, rows: slice | list[int]) -> Any:
        """A copy of some rows, in the form they were given in."""
        if isinstance(self.source, pd.DataFrame):
            return self.source.iloc[rows].copy()
        return {
            name: getattr(x, "iloc", x)[rows if len(x) == self.count else slice(None)].copy()
            for name, x in self.source.items()
        }

    def without(self, names: Collection[str]) -> Batch:
        if isinstance(self.source, pd.DataFrame):
            return Batch(self.source.drop(columns=list(names)))
        return Batch({name: x for name, x in self.source.items() if name not in names})

    def as_frame(self, names: Iterable[str]) -> pd.DataFrame:
        """Those of the columns `names` that it has."""
        if isinstance(self.source, pd.DataFrame):
            return self.source
        columns = {name: self[name] for name in names if name in self}
        arrays = {name: getattr(values, "array", values) for name, values in columns.items()}
        return pd.DataFrame(arrays, index=range(self.as_rows(columns).count))

    def find(self, names: Iterable[str]) -> str | None:
        """The first of `names` that is a column, with or without a nested model's prefix."""
        for name in names:
            if name in self or (name := name.rpartition("::")[2]) in self:
                return name
        return None

    def is_blank(self, name: str) -> bool:
        """Whether a column has missing values."""
        return bool(np.any(pd.isna(self.source[name])))

    def column(self, name: str, spec: ColumnType, labels: Sequence[Sequence] = ()) -> np.ndarray:
        """A column's numbers. A matrix's own columns go in the order of `labels` that fit them."""
        if (key := (name, spec, labels)) not in self._read:
            values = self[name]
            if isinstance(self.source, pd.DataFrame) and values.ndim > 1 and not spec.row_shape:
                raise NewhypError(f"the rows have two columns named {name!r}. Drop one.")
            if isinstance(values, pd.DataFrame) and spec.row_shape:
                values = _in_order(name, values, labels)
            self._read[key] = read_column(name, values, spec, self.index)
        return self._read[key]

    def as_rows(self, columns: Mapping[str, np.ndarray]) -> Rows:
        """Columns that were read from it, as rows, if they are equally long."""
        # A model that reads no column counts the rows of all of them.
        lengths = {name: len(values) for name, values in (columns or self.source).items()}
        if len(set(lengths.values())) > 1:
            raise NewhypError(
                f"the columns have unequal lengths: {lengths}. Give each one entry for each row."
            )
        return Rows(columns, next(iter(lengths.values())) if lengths else self.count)


def is_fresh(index: pd.Index) -> bool:
    """Whether an index only counts from zero."""
    return isinstance(index, pd.RangeIndex) and index.start == 0 and index.step == 1


def _as_pandas(source: Any) -> pd.DataFrame:
    try:
        frame = nw.from_native(source, eager_only=True)
    except TypeError:
        raise NewhypError(
            "Rows must be a DataFrame of pandas, Polars or Arrow, or a mapping of arrays, not a "
            f"{type(source).__name__}. Collect a lazy table, and make Arrow's batches a Table. For "
            "one column, pass {'name': values}."
        ) from None
    # Column by column, as Polars needs PyArrow to make a whole pandas table.
    arrays = {column.name: column.to_numpy() for column in frame.iter_columns()}
    return pd.DataFrame({name: list(x) if x.ndim > 1 else x for name, x in arrays.items()})


def _as_column(values: Any) -> Any:
    if isinstance(values, pd.Series | pd.DataFrame | pd.api.extensions.ExtensionArray):
        return values
    if isinstance(values, np.ndarray):
        return np.atleast_1d(values)
    if nw.dependencies.is_into_dataframe(values):
        return _as_pandas(values)
    if getattr(values, "indexes", None) and values.ndim <= 2:
        # An xarray with labels.
        return values.to_pandas()
    if hasattr(values, "__array__"):
        return np.atleast_1d(values)
    # Objects first, or one piece of text would turn the numbers beside it into text.
    objects = np.atleast_1d(np.array(values, dtype=object))
    return pd.Series(objects.ravel()).infer_objects().to_numpy().reshape(objects.shape)


def _in_order(name: str, matrix: pd.DataFrame, options: Sequence[Sequence]) -> pd.DataFrame:
    if not options or is_fresh(matrix.columns):
        return matrix
    fitting = {tuple(labels) for labels in options if set(labels) <= set(matrix.columns)}
    if len(fitting) == 1:
        return matrix[list(*fitting)]
    if all(set(labels).isdisjoint(matrix.columns) for labels in options):
        return matrix
    raise NewhypError(
        f"the matrix {name!r} has the columns {list(matrix.columns)}, but the model's coords are "
        f"{' or '.join(str(list(labels)) for labels in options)}. Give it those columns, and its "
        "container `dims`."
    )
