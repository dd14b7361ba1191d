"""The ensemble's table: the rows seen, kept once, in order, with their index.

It has the columns that a hypothesis reads or that the user handed over as `data=`, and no others.
A column that starts late is absent before. Hypotheses share its memory where they take a column
as it stands.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_newhyp.data.batch import Batch, is_fresh
from pymc_newhyp.data.columns import first_difference
from pymc_newhyp.data.rows import Column, Rows, Store
from pymc_newhyp.data.stored import as_stored, as_text, from_text, kinds_of
from pymc_newhyp.errors import NewhypError


class Span(NamedTuple):
    """A column from row `first` on. `dtype` is pandas's, if it has categories or a time zone.

    `kinds` names the types of the objects that it keeps as text.
    """

    first: int
    column: Column
    dtype: Any = None
    kinds: frozenset[str] = frozenset()

    @property
    def stop(self) -> int:
        return self.first + self.column.stop - self.column.start

    def at(self, rows: np.ndarray) -> Any:
        values = self.column.values[rows - self.first]
        if isinstance(self.dtype, pd.DatetimeTZDtype):
            return pd.DatetimeIndex(values, tz="UTC").tz_convert(self.dtype.tz).array
        if self.dtype is None:
            return from_text(values, self.kinds)
        return pd.Categorical(values, dtype=self.dtype)


@dataclass(frozen=True, eq=False)
class Table:
    """Immutable, and extended in time proportional to the batch.

    Attributes
    ----------
    outcomes
        Each row's outcomes as they were scored, which may be codes of a column of text.
    handed
        The columns of `data=`, which are kept whether or not a hypothesis reads them.
    assumed
        The columns that came out of a model, and that no table of the user's has shown yet.
    """

    outcomes: Store = field(default_factory=Store)
    columns: Mapping[str, Span] = field(default_factory=dict)
    index: Span | None = None
    handed: frozenset[str] = frozenset()
    assumed: frozenset[str] = frozenset()
    index_name: str | None = None

    @staticmethod
    def of(data: Batch) -> Table:
        """With no outcomes."""
        return Table(Store({}, data.count)).with_data(data)

    @property
    def count(self) -> int:
        return self.outcomes.count

    @property
    def levels(self) -> dict[str, pd.Index]:
        dtypes = {name: span.dtype for name, span in self.columns.items()}
        return {name: x.categories for name, x in dtypes.items() if hasattr(x, "categories")}

    def extended(self, outcomes: Rows, batch: Batch, read: Mapping[str, str]) -> Table:
        """With a batch's rows. `read` gives the batch's name for each column that a model read."""
        kept = {name: name for name in sorted(self.handed) if name in batch} | dict(read)
        columns, index = dict(self.columns), self.index
        for name, source in kept.items():
            if len(values := batch[source]) == outcomes.count:
                columns[name] = _appended(columns.get(name), self.count, values)
        if batch.index is not None and len(batch.index) == outcomes.count:
            index = _appended(index, self.count, batch.index)
        assumed = self.assumed.difference(kept)
        stored = self._with_outcomes(outcomes, columns)
        return Table(stored, columns, index, self.handed, assumed, self._index_name(batch))

    def followed_by(self, batch: Batch) -> Table:
        """With a batch's values of all the columns that this has, and with no outcomes."""
        names = [name for name in [*self.columns, *self.handed] if name in batch]
        if isinstance(batch.source, pd.DataFrame) and (
            twice := [n for n in names if batch[n].ndim > 1]
        ):
            raise NewhypError(f"the rows have two columns named {twice[0]!r}. Drop one.")
        count = batch.as_rows({name: batch[name] for name in names}).count
        return self.extended(Rows({}, count), batch, {name: name for name in names})

    def head(self, count: int) -> Table:
        """As it counted when it had so many rows. Its columns may go on."""
        return replace(self, outcomes=self.outcomes.head(count))

    def _index_name(self, batch: Batch) -> str | None:
        name = getattr(batch.index, "name", None)
        return self.index_name or (name if isinstance(name, str) else None)

    def _with_outcomes(self, outcomes: Rows, columns: Mapping[str, Span]) -> Store:
        like = {
            name: span.column
            for name, values in ({} if self.count else outcomes.columns).items()
            for span in columns.values()
            if np.array_equal(span.column.values, values)
        }
        return self.outcomes.extended(outcomes, like)

    def filled(self, columns: Mapping[str, Any]) -> Table:
        """With those `columns` out of a model, each for all the rows, that it lacks in part."""
        new = {n: _appended(None, 0, x) for n, x in columns.items() if not self.covers(n, 0)}
        return replace(
            self, columns={**self.columns, **new}, assumed=self.assumed.union(new)
        )._shared()

    def in_order(self, data: Batch) -> Batch:
        """The user's own table of all its rows, in their order if both indexes show that."""
        if data.count != self.count:
            raise NewhypError(
                f"`data` has {data.count:,} rows, but must be the {self.count:,} that the ensemble "
                "has seen or starts with. Drop the same rows from it as from the models."
            )
        if data.index is None or is_fresh(data.index) or not self._has_whole_index:
            return data
        labels, own = pd.Index(as_stored(data.index)), pd.Index(self.last_labels(self.count))
        if labels.is_unique and own.is_unique and own.isin(labels).all():
            return Batch(data.take(labels.get_indexer(own).tolist()))
        return data

    @property
    def _has_whole_index(self) -> bool:
        return bool(self.index and (self.index.first, self.index.stop) == (0, self.count))

    def with_data(self, data: Batch) -> Table:
        """With the columns of a table that is `in_order`, and must agree with what this has."""
        keep = data.index is None or self._has_whole_index
        index = self.index if keep else _appended(None, 0, data.index)
        names = (n for n in data.source if isinstance(n, str) and len(data[n]) == self.count)
        new = {name: self._column_of(data, name) for name in names}
        columns, assumed = {**self.columns, **new}, self.assumed.difference(new)
        handed, name = self.handed.union(new), self._index_name(data)
        return Table(self.outcomes, columns, index, handed, assumed, name)._shared()

    def _column_of(self, data: Batch, name: str) -> Span:
        given, old = data[name], self.columns.get(name)
        if isinstance(data.source, pd.DataFrame) and given.ndim > 1:
            raise NewhypError(f"`data` must have one column {name!r}, and has several. Keep one.")
        new = _appended(None, 0, given)
        if old is None or not self.count:
            return new
        known, part = old.column.values, new.column.values[old.first : old.stop]
        # What has been kept as text may be spelt otherwise now.
        if object in (part.dtype, known.dtype):
            return new
        if where := first_difference(part, known):
            raise NewhypError(
                f"`data` must be the rows seen, in their order, but its column {name!r} has {where}"
                f"{f', counting from row {old.first}' * bool(old.first)}. If a starting model "
                "holds that column transformed, start anew with `data=` and a `prepare`."
            )
        if (gaps := pd.isna(part)).any():
            part[gaps] = known.reshape(part.shape)[gaps]
        same = part.dtype == known.dtype and np.array_equal(new.column.values, known)
        return new._replace(column=old.column) if same else new

    def _shared(self) -> Table:
        """With its outcomes in the memory of the columns that have them."""
        return replace(self, outcomes=Table()._with_outcomes(self.outcomes.rows, self.columns))

    def covers(self, name: str, first: int, stop: int | None = None) -> bool:
        span, stop = self.columns.get(name), self.count if stop is None else stop
        return span is not None and span.first <= first and span.stop >= stop

    @property
    def numbers(self) -> list[str]:
        """The columns of numbers that all the rows have, other than the outcomes."""
        outcomes = [x[:64] for x in self.outcomes.rows.columns.values()]
        whole = {n: x.column.values for n, x in self.columns.items() if self.covers(n, 0)}
        return [
            name
            for name, x in whole.items()
            if x.dtype.kind in "biuf" and not any(np.array_equal(x[:64], y) for y in outcomes)
        ]

    def with_numbers(self, names: Sequence[str], first: int = 0) -> Rows:
        """The outcomes from row `first` on, with some columns under names that no outcome has."""
        columns = {f"{n}/": self.columns[n].column.values[first : self.count] for n in names}
        return self.outcomes.rows.take(slice(first, None)).with_columns(columns)

    def batch(self, rows: np.ndarray) -> Batch:
        """Some rows, with the columns that all of them have."""
        first, stop = rows.min(initial=self.count), rows.max(initial=-1) + 1
        columns = {n: x.at(rows) for n, x in self.columns.items() if self.covers(n, first, stop)}
        flat = all(values.ndim == 1 for values in columns.values())
        return Batch(pd.DataFrame(columns, range(len(rows))) if flat else columns)

    def frame(
        self,
        names: Collection[str] | None = None,
        first: int = 0,
        stop: int | None = None,
        gaps: bool = False,
    ) -> pd.DataFrame:
        """Some rows, with their index. With `gaps`, also columns that only some of them have."""
        rows, columns = np.arange(first, stop := self.count if stop is None else stop), {}
        for name, span in self.columns.items():
            if (names is None or name in names) and (gaps or self.covers(name, first, stop)):
                own = rows[(span.first <= rows) & (rows < span.stop)]
                values = span.at(own)
                values = list(values) if values.ndim > 1 else values
                whole = len(own) == len(rows)
                columns[name] = values if whole else pd.Series(values, own).reindex(rows).array
        return pd.DataFrame(columns, self.labels(first, stop))

    def labels(self, first: int, stop: int) -> pd.Index:
        """The index of some rows, or their positions if that has gaps or numbers that repeat."""
        span = self.index
        if span and span.first <= first and stop <= span.stop:
            index = pd.Index(span.at(np.arange(first, stop)), name=self.index_name)
            if isinstance(index, pd.DatetimeIndex):
                return pd.DatetimeIndex(index, freq="infer")
            if index.is_unique or index.dtype.kind not in "iuf":
                return index
        return pd.RangeIndex(first, stop)

    def rival_labels(self) -> pd.Index | None:
        """Another reading of the index, if `labels` does not give it as it came."""
        if not (self.index and self._has_whole_index):
            return None
        if "tuple" in self.index.kinds:
            return pd.RangeIndex(self.count)
        given = pd.Index(self.index.column.values)
        return given if given.dtype.kind in "iuf" and not given.is_unique else None

    def dates(self, rows: np.ndarray) -> pd.DatetimeIndex | None:
        """Of some rows, if the index has dates. A row that came without one has NaT."""
        if not (span := self.index) or span.column.values.dtype.kind != "M":
            return None
        known = (span.first <= rows) & (rows < span.stop)
        return pd.DatetimeIndex(span.at(np.where(known, rows, span.first))).where(known)

    def last_labels(self, count: int) -> np.ndarray:
        """The index of the last rows. Rows that came inside a model are labelled by position."""
        if self.index is None:
            return np.arange(max(0, self.count - count), self.count)
        return self.index.column.values[-count:] if self.index.stop == self.count else np.empty(0)


def _appended(span: Span | None, first: int, given: Any) -> Span:
    """A span with values from row `first` on. Rows that it has skipped are missing."""
    values, dtype = as_stored(given), getattr(given, "dtype", None)
    if isinstance(dtype, pd.CategoricalDtype):
        dtype = pd.CategoricalDtype(pd.unique(as_stored(dtype.categories)), dtype.ordered)
    elif not isinstance(dtype, pd.DatetimeTZDtype):
        dtype = None
    is_text = values.dtype == object
    if span is None or span.stop == span.first or span.column.values.shape[1:] != values.shape[1:]:
        return Span(first, Column.of(values), dtype, kinds_of(given) if is_text else frozenset())
    column, kinds = span.column, {span.column.values.dtype.kind, values.dtype.kind}
    if len(kinds) > 1 and pd.isna(values).all():
        return span
    if len(kinds) > 1 and not kinds <= set("biuf"):
        if column.values.dtype != object:
            span = span._replace(kinds=kinds_of(column.values))
            column = Column.of(as_text(column.values))
        values, span = as_text(values), span._replace(dtype=None)
    if values.dtype == object:
        span = span._replace(kinds=span.kinds | kinds_of(given))
    elif column.values.dtype.kind in "iu" and values.dtype.kind == "f":
        # One row of a table, as a Series, has had its codes turned into floats.
        whole = np.all(np.abs(values) < 2**53) and not np.any(values % 1)
        values = values.astype(np.int64) if whole else values
    if first > span.stop:
        blank = {"O": None, "M": np.datetime64("NaT", "s"), "m": np.timedelta64("NaT", "s")}
        shape = (first - span.stop, *values.shape[1:])
        column = column.extended(np.full(shape, blank.get(values.dtype.kind, np.nan)))
    if isinstance(span.dtype, pd.CategoricalDtype) and dtype != span.dtype:
        levels = span.dtype.categories.append(pd.Index(values).dropna()).unique()
        span = span._replace(dtype=pd.CategoricalDtype(levels, span.dtype.ordered))
    return span._replace(column=column.extended(values))
