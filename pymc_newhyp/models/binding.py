"""Turn a user's table into the checked arrays that a model's containers take."""

from collections.abc import Iterable, Mapping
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
        self.source: Any = source.to_dict() if isinstance(source, pd.Series) else source
        self._columns: dict[tuple[str, Column], np.ndarray] = {}

    @property
    def count(self) -> int:
        """The number of rows; for a mapping, the length of its longest column."""
        if isinstance(self.source, pd.DataFrame):
            return len(self.source)
        return max((len(x) if np.iterable(x) else 1 for x in self.source.values()), default=0)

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
        values = values.astype(float).filled(np.nan)
    raw = np.atleast_1d(np.asarray(values, dtype=object if isinstance(values, list) else None))
    if raw.dtype == object and raw.ndim == 1 and spec.row_shape and len(raw):
        raw = np.array(raw.tolist(), dtype=object)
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
    return numbers.astype(spec.dtype, copy=False)


def read_held(structure: Structure) -> Rows:
    """The rows that a model holds, checked like any others."""
    held = structure.held
    columns = {n: read_column(n, held.columns[n], spec) for n, spec in structure.columns.items()}
    return Rows(columns, held.count)


def assemble(columns: Mapping[str, np.ndarray], table: Table) -> Rows:
    """Columns as rows, if they are equally long."""
    lengths = {name: len(values) for name, values in columns.items()}
    if len(set(lengths.values())) > 1:
        raise NewhypError(
            f"the columns have unequal lengths: {lengths}. Give each one entry for each row."
        )
    return Rows(columns, next(iter(lengths.values())) if lengths else table.count)
