"""Rows as arrays, and columns that grow without being copied."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

type Rule = Literal["normal", "three points", "zoom"]
NEXT_TO_NONE = 0.05


@dataclass(frozen=True, eq=False)
class Rows:
    """Columns with rows on their first axis. The count stands apart, as there may be no columns."""

    columns: Mapping[str, np.ndarray]
    count: int

    def take(self, index: slice | np.ndarray) -> Rows:
        count = len(range(self.count)[index]) if isinstance(index, slice) else len(index)
        return Rows({name: values[index] for name, values in self.columns.items()}, count)

    @property
    def complete(self) -> np.ndarray:
        """Whether each row is free of NaN."""
        gaps = [np.isnan(x).any(axis=tuple(range(1, x.ndim))) for x in self.columns.values()]
        return ~np.any([np.zeros(self.count, bool), *gaps], axis=0)

    def sample(self, most: int, rng: np.random.Generator) -> Rows:
        """At `most` so many of the rows, in their order."""
        return self.take(np.sort(rng.permutation(self.count)[:most]))

    def repeated(self, times: int) -> Rows:
        return self.take(np.tile(np.arange(self.count), times))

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
class Unknown:
    """How the inputs that some rows lack are distributed, given those that they have.

    The rows stand once for each of the `levels` of the unknown codes, level by level, weighted by
    its probability, and with the unknown numbers at their means.

    Attributes
    ----------
    loadings
        For each container, what each of some independent standard normals adds to a row.
    bounds
        For each container that the model cannot take everywhere, its least and greatest values.
    features, ratios
        The error of those means and probabilities at each row is `features` times standard
        normals. `ratios` has each feature's sum of squares over the rows.
    df
        The degrees of freedom with which the loadings are known.
    rule
        How to integrate, which depends on the outcome: normal, binary or any other.
    """

    levels: int
    loadings: Mapping[str, np.ndarray]
    bounds: Mapping[str, np.ndarray]
    features: np.ndarray
    ratios: np.ndarray
    df: float
    rule: Rule = "zoom"

    @property
    def size(self) -> int:
        """The number of standard normals."""
        return max(map(len, self.loadings.values()), default=0)

    @property
    def cost(self) -> int:
        """How many evaluations of the likelihood one row takes."""
        sides = 2 * self.size * (self.size > 1)
        nodes = {"normal": 3 * (sides or 3), "three points": sides + 6, "zoom": sides + 24}
        return self.levels * (nodes[self.rule] if self.size else 1 + 2 * (self.rule == "normal"))

    def at_means(self) -> Unknown:
        """With next to no spread about the means, whose error stays as it is."""
        loadings = {name: NEXT_TO_NONE * x for name, x in self.loadings.items()}
        features, ratios = self.features / NEXT_TO_NONE, self.ratios / NEXT_TO_NONE**2
        return Unknown(
            self.levels, loadings, self.bounds, features, ratios, self.df, "three points"
        )

    def moved(self, rows: Rows, normals: np.ndarray) -> Rows:
        """With these values of the standard normals, of shape (rows, size) or (size,)."""
        columns = {
            n: rows.columns[n] + np.tensordot(normals, x, 1) for n, x in self.loadings.items()
        }
        return rows.with_columns(columns | {n: columns[n].clip(*x) for n, x in self.bounds.items()})


@dataclass(frozen=True, eq=False)
class Block:
    """A term of a log likelihood: `power` times the sum over `rows`, each with its weight.

    With `unknown`, it is their likelihood with some inputs integrated out.
    """

    rows: Rows
    weights: np.ndarray | None = None
    power: float = 1.0
    unknown: Unknown | None = None

    def raised(self, power: float) -> Block:
        return replace(self, power=self.power * power)

    def tempered(self, share: float) -> Block:
        """As if there were only this share of its rows, whose unknown inputs are known as well."""
        assert self.unknown and self.weights is not None
        unknown = replace(self.unknown, ratios=share * self.unknown.ratios)
        return replace(self, weights=share * self.weights, unknown=unknown)

    @property
    def information(self) -> float:
        """How many rows it counts for."""
        return self.power * float(self.rows.count if self.weights is None else self.weights.sum())

    @property
    def row_weights(self) -> np.ndarray:
        if self.weights is None:
            return np.full(self.rows.count, self.power)
        return self.power * self.weights


def chunks(count: int, width: int, values: int) -> Iterator[slice]:
    """Slices of `count` items, each of `width` numbers, that hold about this many `values`."""
    step = max(1, values // max(width, 1))
    return (slice(start, start + step) for start in range(0, count, step))


class _Buffer:
    """Values that are only ever added to, so that each stretch of them is immutable."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, self.filled = values, len(values)
        # Copies of an ensemble share their buffers, and may be updated in different threads.
        self.lock = threading.Lock()

    def takes(self, start: int, new: np.ndarray) -> bool:
        """Put `new` at `start`, unless other values are there."""
        stop = start + len(new)
        with self.lock:
            # Another reader of the column, or a call that failed, may have been here first.
            if self.filled > start:
                return stop <= self.filled and bool((self.values[start:stop] == new).all())
            if stop > len(self.values):
                grown = np.empty((stop + stop // 2, *new.shape[1:]), self.values.dtype)
                grown[:start] = self.values[:start]
                self.values = grown
            self.values[start:stop], self.filled = new, stop
        return True


@dataclass(frozen=True, eq=False)
class Column:
    """A stretch of a buffer, to which values are added in time proportional to their number."""

    buffer: _Buffer
    start: int
    stop: int

    @staticmethod
    def of(values: np.ndarray, like: Column | None = None) -> Column:
        """In the memory of the column `like`, if that ends with the same values."""
        if like and like.values.dtype == values.dtype and len(values):
            tail = Column(like.buffer, max(like.start, like.stop - len(values)), like.stop)
            if np.array_equal(tail.values, values):
                return tail
        return Column(_Buffer(values), 0, len(values))

    @property
    def values(self) -> np.ndarray:
        return self.buffer.values[self.start : self.stop]

    def extended(self, new: np.ndarray) -> Column:
        own = self.buffer.values.dtype
        if np.promote_types(own, new.dtype) == own and self.buffer.takes(self.stop, new):
            return Column(self.buffer, self.start, self.stop + len(new))
        return Column.of(np.concatenate([self.values, new]))

    def __reduce__(self) -> tuple[Any, ...]:
        return Column.of, (self.values,)


@dataclass(frozen=True, eq=False)
class Store:
    """Immutable rows that can be extended cheaply."""

    columns: Mapping[str, Column] = field(default_factory=dict)
    count: int = 0

    def extended(self, rows: Rows, like: Mapping[str, Column] | None = None) -> Store:
        """The first rows share the memory of those columns of `like` that end with them."""
        columns = {
            name: self.columns[name].extended(values)
            if self.count
            else Column.of(values, (like or {}).get(name))
            for name, values in rows.columns.items()
        }
        return Store(columns, self.count + rows.count)

    def head(self, count: int) -> Store:
        """The first `count` rows, in the same memory."""
        heads = {
            name: Column(x.buffer, x.start, x.start + count) for name, x in self.columns.items()
        }
        return Store(heads, count)

    @cached_property
    def rows(self) -> Rows:
        return Rows({name: column.values for name, column in self.columns.items()}, self.count)

    def __reduce__(self) -> tuple[Any, ...]:
        return Store, (self.columns, self.count)
