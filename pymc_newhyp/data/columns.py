"""Turn one column into the checked array that a model's container takes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_newhyp.errors import OR_AS_FUNCTION, NewhypError

NUMERIC = {"integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty"}


@dataclass(frozen=True)
class ColumnType:
    """What one per-row array must look like."""

    row_shape: tuple[int, ...]
    dtype: str
    whole: bool = False
    may_be_infinite: bool = False


def read_column(
    name: str, values: Any, spec: ColumnType, labels: pd.Index | None = None
) -> np.ndarray:
    """A copy of `values` in the container's dtype, if they fit it."""

    def refuse(bad: np.ndarray, shown: np.ndarray, fix: str) -> None:
        if bad.any():
            where = tuple(np.argwhere(bad)[0])
            label = "" if labels is None else f" (index {labels[where[0]]})"
            text = _shown(shown[where])
            raise NewhypError(f"column {name!r} has {text} in row {where[0]}{label}. {fix}")

    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(float), np.nan)
    raw = np.atleast_1d(values.to_numpy() if isinstance(values, pd.Series) else values)
    if raw.dtype == object and raw.ndim == 1 and spec.row_shape and len(raw):
        raw = np.array(raw.tolist(), dtype=object)
    if {raw.shape[1:], spec.row_shape} == {(), (1,)} or raw.shape == (0,):
        raw = raw.reshape(len(raw), *spec.row_shape)
    if raw.shape[1:] != spec.row_shape:
        raise NewhypError(
            f"column {name!r} has shape {raw.shape}, but the model takes "
            f"{('rows', *spec.row_shape)}. Pass a mapping of arrays of that shape, or build the "
            f"array in `Hypothesis(model, prepare=...)`. {OR_AS_FUNCTION}"
        )
    missing = "Drop such rows, or fill them in."
    if raw.dtype.kind not in "biuf":
        refuse(pd.isna(raw), raw, missing)
        kinds = [pd.api.types.infer_dtype([x]) for x in raw.flat]
        refuse(
            ~np.isin(kinds, list(NUMERIC)).reshape(raw.shape),
            raw,
            "It must hold numbers: convert it, or code it in `Hypothesis(model, prepare=...)`. "
            + OR_AS_FUNCTION,
        )
    numbers = raw.astype(float)
    refuse(np.isnan(numbers) if spec.may_be_infinite else ~np.isfinite(numbers), numbers, missing)
    if spec.whole:
        fraction = (numbers != np.round(numbers)) | (np.abs(numbers) > 2**62)
        refuse(fraction, numbers, "The model takes it as a count or a code: give whole numbers.")
    if spec.dtype == "bool":
        refuse(~np.isin(numbers, [0, 1]), numbers, "The model takes it as a flag: give 0 or 1.")
    return numbers.astype(spec.dtype, copy=False)


def first_difference(first: np.ndarray, second: np.ndarray) -> str:
    """Where two columns differ, beyond a round trip through single precision; else empty.

    A missing value differs from nothing.
    """
    if first.shape != second.shape and not first.size == second.size == len(first) == len(second):
        return f"shape {first.shape} against {second.shape}"
    second = second.reshape(first.shape)
    if np.array_equal(first, second):
        return ""
    numbers = first.dtype.kind in "biuf" and second.dtype.kind in "biuf"
    same = np.isclose(first, second, rtol=2e-7, atol=0) if numbers else first == second
    rows = np.argwhere(~(same | pd.isna(first) | pd.isna(second)))[:1, 0]
    return "".join(
        f"{_shown(first[row])} against {_shown(second[row])} in row {row}" for row in rows
    )


def _shown(value: Any) -> str:
    return repr(str(value)) if isinstance(value, str) else str(value)
