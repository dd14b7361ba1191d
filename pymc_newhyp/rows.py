"""Rows of data as arrays, and a store that grows without copying them."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Rows:
    """Columns with rows on their first axis. The count stands apart, as there may be no columns."""

    columns: Mapping[str, np.ndarray]
    count: int

    def take(self, index: slice | np.ndarray) -> Rows:
        count = len(range(self.count)[index]) if isinstance(index, slice) else len(index)
        return Rows({name: values[index] for name, values in self.columns.items()}, count)

    def only(self, names: Iterable[str]) -> Rows:
        return Rows({name: self.columns[name] for name in names}, self.count)

    def with_columns(self, columns: Mapping[str, np.ndarray]) -> Rows:
        return Rows({**self.columns, **columns}, self.count)

    @staticmethod
    def join(parts: Sequence[Rows]) -> Rows:
        if len(parts) == 1:
            return parts[0]
        return Rows(
            {name: np.concatenate([p.columns[name] for p in parts]) for name in parts[0].columns},
            sum(part.count for part in parts),
        )


@dataclass(frozen=True, eq=False)
class Block:
    """A term of a log likelihood: `power` times the sum over `rows`, each with its weight."""

    rows: Rows
    weights: np.ndarray | None = None
    power: float = 1.0

    def raised(self, power: float) -> Block:
        return Block(self.rows, self.weights, self.power * power)

    @property
    def row_weights(self) -> np.ndarray:
        if self.weights is None:
            return np.full(self.rows.count, self.power)
        return self.power * self.weights


def same_values(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether two columns are equal, up to a round trip through single precision."""
    return first.shape == second.shape and (
        np.array_equal(first, second) or np.allclose(first, second, rtol=2e-7, atol=0)
    )


def is_standardised(values: np.ndarray) -> bool:
    """Whether a column of many values has been given mean zero and variance one exactly."""
    if values.ndim != 1 or len(values) < 8 or not abs(values.mean()) < 1e-9:
        return False
    variances = np.array([values.var(), values.var(ddof=1)])
    return bool(np.any(np.abs(variances - 1) < 1e-9)) and len(np.unique(values)) >= 8


class _Buffer:
    """Values that are only ever added to, so that each of its prefixes is immutable."""

    def __init__(self, values: np.ndarray) -> None:
        self.values = values
        self.filled = len(values)
        # Copies of an ensemble share their buffers, and may be updated in different threads.
        self.lock = threading.Lock()

    def extended(self, length: int, new: np.ndarray) -> _Buffer:
        """A buffer that starts with the first `length` values of this one, and then `new`."""
        end = length + len(new)
        if self.filled > length:
            # Another hypothesis, or a call that failed, has been here first.
            if np.array_equal(self.values[length : min(end, self.filled)], new):
                return self
            return _Buffer(np.concatenate([self.values[:length], new]))
        if end > len(self.values):
            grown = np.empty((end + end // 2, *new.shape[1:]), self.values.dtype)
            grown[:length] = self.values[:length]
            self.values = grown
        self.values[length:end] = new
        self.filled = end
        return self


@dataclass(frozen=True, eq=False)
class Store:
    """Immutable rows to which a batch is added in time proportional to the batch."""

    buffers: Mapping[str, tuple[_Buffer, int]] = field(default_factory=dict)
    count: int = 0

    @staticmethod
    def of(rows: Rows, share: Iterable[Store] = ()) -> Store:
        """Store `rows`, in the same memory as the equal columns of other stores."""
        known = {name: column for store in share for name, column in store.buffers.items()}
        buffers = {}
        for name, values in rows.columns.items():
            buffer, length = known.get(name, (_Buffer(values), len(values)))
            if buffer.values.dtype != values.dtype or not np.array_equal(
                buffer.values[:length], values
            ):
                buffer = _Buffer(values)
            buffers[name] = buffer, len(values)
        return Store(buffers, rows.count)

    def extended(self, rows: Rows) -> Store:
        buffers = {}
        for name, values in rows.columns.items():
            if self.count:
                buffer, length = self.buffers[name]
                with buffer.lock:
                    buffers[name] = buffer.extended(length, values), length + len(values)
            else:
                buffers[name] = _Buffer(values), len(values)
        return Store(buffers, self.count + rows.count)

    def head(self, count: int) -> Store:
        """The first `count` rows, in the same memory."""
        return Store({name: (buffer, count) for name, (buffer, _) in self.buffers.items()}, count)

    @cached_property
    def rows(self) -> Rows:
        columns = {name: buffer.values[:length] for name, (buffer, length) in self.buffers.items()}
        return Rows(columns, self.count)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store.of, (self.rows,)
