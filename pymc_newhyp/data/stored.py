"""Columns as numbers, dates or text, which is all that a file can hold without code."""

import datetime
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from pymc_newhyp.data.columns import NUMERIC

# The objects that come back from their text, by the names of their types.
PARSERS: dict[str, Callable[[str], Any]] = {
    "bool": "True".__eq__,
    "int": int,
    "float": float,
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "Timestamp": pd.Timestamp,
}


def as_stored(values: Any) -> np.ndarray:
    """Always a copy."""
    dtype = getattr(values, "dtype", None)
    if isinstance(dtype, np.dtype) and dtype.kind in "biuf":
        return np.array(getattr(values, "values", values))
    if isinstance(dtype, pd.DatetimeTZDtype):
        values = pd.DatetimeIndex(values).tz_convert(None)
    elif isinstance(dtype, pd.PeriodDtype):
        values = pd.PeriodIndex(values).to_timestamp()
    array = np.array(values.to_numpy() if hasattr(values, "to_numpy") else values)
    if array.dtype.kind in "biufMm":
        return array
    missing = pd.isna(array)
    if pd.api.types.infer_dtype(array.ravel()) in NUMERIC:
        return np.where(missing, np.nan, array).astype(float)
    return as_text(array)


def as_text(values: np.ndarray) -> np.ndarray:
    return np.where(pd.isna(values), np.array(None), np.frompyfunc(str, 1, 1)(values))


def kinds_of(values: Any) -> frozenset[str]:
    """The types of its objects, other than text. NumPy's count as Python's."""
    objects = np.asarray(values, dtype=object).ravel()
    types = set(map(type, objects[~pd.isna(objects)]))
    return frozenset(x.__name__.rstrip("0123456789_") for x in types) - {"str"}


def from_text(values: np.ndarray, kinds: frozenset[str]) -> np.ndarray:
    """With each text that spells an object of one of these `kinds` as that object."""
    if not (parsers := [parse for kind, parse in PARSERS.items() if kind in kinds]):
        return values

    def parsed(text: str) -> Any:
        for parse in parsers:
            with suppress(ValueError):
                if str(value := parse(text)) == text:
                    return value
        return text

    codes, texts = pd.factorize(values.ravel())
    return np.array([*map(parsed, texts), None], dtype=object)[codes].reshape(values.shape)
