"""A function's model of a table, and how it lines up with its model of fewer rows."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.function.arrays import Key, Role, are_equal
from pymc_newhyp.model.function.calls import Call
from pymc_newhyp.model.function.tracing import fitted_line
from pymc_newhyp.model.layout import Placement


@dataclass(frozen=True, eq=False)
class Build:
    """A call, with the `changed` values that some of its arrays are to have.

    `made` are the arrays that the function makes from outcomes, row by row. It `looks_back` if
    those are of earlier rows in the table's order, and not only in its own.
    """

    call: Call
    placement: Placement
    changed: Mapping[Key, np.ndarray] = field(default_factory=dict)
    made: frozenset[Key] = frozenset()
    looks_back: bool = True

    @cached_property
    def values(self) -> dict[Key, np.ndarray]:
        return {key: x.value for key, x in self.call.arrays.items()} | dict(self.changed)

    @property
    def count(self) -> int:
        return self.placement.outcomes.count

    def arrays(self, *roles: Role) -> list[Key]:
        """Those that matter to its density, or that have one of the `roles`."""
        wanted = roles or [role for role in Role if role is not Role.SHOWN]
        return [key for key, x in self.call.arrays.items() if x.role in wanted]

    @cached_property
    def lags(self) -> list[Key]:
        return [key for key in self.arrays(Role.LIKELIHOOD) if key in self.made]

    def is_size(self, key: Key) -> bool:
        """Whether an array is a length or a shape, and not an index for each row or group."""
        return self.call.arrays[key].sizing and self.values[key].size <= 2

    def with_values(self, changed: Mapping[Key, np.ndarray]) -> Build:
        return replace(self, changed={**self.changed, **changed})

    def describe(self, key: Key) -> str:
        array = self.call.arrays[key]
        own = f" {array.variable.name!r}" if array.variable.name else ""
        kind = f"array{own} of shape {array.value.shape}" if array.value.ndim else f"number{own}"
        return f"the {kind} that {key[0]!r} reads"


class Alignment:
    """Where each entry of an `old` build is in a `new` one, whose table starts with the same rows.

    An axis is known by its two lengths. It may run over rows, over labels, over the codes of an
    index or over the columns of a matrix; any other is taken to grow at its end. That is a guess,
    and whoever relies on it compares the densities.
    """

    def __init__(self, old: Build, new: Build) -> None:
        self.old, self.new = old, new
        self.shared = [key for key in new.values if key in old.values]
        self._places: dict[tuple[int, int], np.ndarray] = {}
        for name in (name for name in old.placement.cells if name in new.placement.cells):
            self._note(*(build.placement.rows_of(name) for build in (old, new)))
        coords = new.call.model.coords
        for dim, labels in old.call.model.coords.items():
            if (
                labels is not None
                and coords.get(dim) is not None
                and len(labels) < len(coords[dim])
            ):
                self._note(labels, coords[dim])
        for key in self.shared:
            self._note_levels(key)

    def _note(self, old: Any, new: Any) -> None:
        if (lengths := (len(old), len(new))) not in self._places:
            labels, wanted = (pd.Index(x, tupleize_cols=False) for x in (new, old))
            if labels.is_unique and np.all((places := labels.get_indexer(wanted)) >= 0):
                self._places[lengths] = places

    def _note_levels(self, key: Key) -> None:
        old, new = self.old.values[key], self.new.values[key]
        if old.ndim != new.ndim or not old.size or old.shape == new.shape:
            return
        if old.ndim == 1 and old.dtype.kind in "iu" and self.old.call.arrays[key].sizing:
            codes = self.recoding(key)
            if codes is not None and codes.min() >= 0 and len(codes) <= new.max():
                self._note(codes, np.arange(new.max() + 1))
        elif old.ndim == 2 and np.all(np.less(old.shape, new.shape)):
            old, new = (old, new) if len(new) >= new.shape[1] else (old.T, new.T)
            new = new[self.places(len(old), len(new))]
            self._note(_column_labels(old), _column_labels(new))

    def recoding(self, key: Key) -> np.ndarray | None:
        """The new code of each old one, or -1 if it has no row, if an array holds codes."""
        old, new = self.old.values[key], self.old_entries(key)
        if new is None or old.dtype.kind not in "iu" or not 0 <= old.min() <= old.max() < 10**6:
            return None
        codes = np.full(old.max() + 1, -1)
        codes[old] = new
        used = codes[codes >= 0]
        return codes if np.array_equal(codes[old], new) and len(set(used)) == len(used) else None

    def places(self, old: int, new: int) -> np.ndarray:
        return self._places.get((old, new), np.arange(old))

    def index(self, old: tuple[int, ...], new: tuple[int, ...]) -> tuple[np.ndarray, ...] | None:
        """Picks the entries of an array of shape `old` out of one of shape `new`."""
        if len(old) != len(new) or any(a > b for a, b in zip(old, new, strict=True)):
            return None
        return np.ix_(*map(self.places, old, new))

    def old_entries(self, key: Key) -> np.ndarray | None:
        values = self.new.values[key]
        if not self.old.values[key].ndim and values.size and np.all(values == values.flat[0]):
            # One number, which now serves several levels.
            return np.asarray(values.flat[0])
        index = self.index(self.old.values[key].shape, values.shape)
        return None if index is None else np.asarray(values[index])

    def has_moved(self, key: Key) -> bool:
        if key not in self.old.values:
            return True
        entries = None if self.new.is_size(key) else self.old_entries(key)
        return not self.new.is_size(key) and (
            entries is None or not are_equal(self.old.values[key], entries)
        )

    def moved_back(self, key: Key, columns: np.ndarray | None = None) -> np.ndarray | None:
        """An array with its old entries as they were, if an affine map of each column does that.

        `columns` says which of them to move.
        """
        old, new, entries = self.old.values[key], self.new.values[key], self.old_entries(key)
        if entries is None:
            return None
        if old.shape == new.shape and columns is None:
            return old
        growth = np.subtract(new.shape, old.shape)
        axis = int(np.argmax(np.multiply(growth > 0, new.shape)))
        index = [self.places(*lengths) for lengths in zip(old.shape, new.shape, strict=True)]
        index[axis] = np.arange(new.shape[axis])
        if (values := restored(old, entries, new[np.ix_(*index)], axis, columns)) is None:
            return None
        result = new.copy()
        if columns is None and new.ndim == 2 and new.dtype.kind == "f":
            # The dummy of a new level was zero in the old rows, until it was centred.
            early = new.take(self.places(old.shape[axis], new.shape[axis]), axis)
            centred = np.abs(new.mean(axis)) <= 1e-12 * np.ptp(new, axis)
            result -= early.take([0], axis) * np.expand_dims(
                centred & (np.ptp(early, axis) == 0), axis
            )
        result[np.ix_(*index)] = values
        return result

    def anchored(self) -> tuple[Build, list[Key]]:
        """The new build, in which old rows have their old numbers; and the arrays that forbid it.

        Codes that have shifted stay as they are.
        """
        changed, stuck = {}, []
        for key in self.shared:
            array = self.new.call.arrays[key]
            if not self.has_moved(key) or (key in self.new.made and not array.value.ndim):
                continue
            if array.sizing and self.recoding(key) is not None:
                continue
            if (values := self.as_before(key)) is not None:
                changed[key] = values
            elif array.role is not Role.SHOWN:
                stuck.append(key)
        return self.new.with_values(changed), stuck

    def as_before(self, key: Key) -> np.ndarray | None:
        """An array with its old entries as they were, and the new ones to match."""
        if self.new.call.arrays[key].sealed or self.old_entries(key) is None:
            return None
        ways = self.moved_back, self._by_all_columns, self._by_formula, self._overwritten
        return next((x for x in (way(key) for way in ways) if x is not None), None)

    def _by_all_columns(self, key: Key) -> np.ndarray | None:
        """By an affine map of all the inputs together, as a centred square or product needs."""
        then, now, count = self.old.values[key], self.new.values, self.new.count
        if count not in now[key].shape or now[key].dtype.kind != "f" or key in self.new.made:
            return None
        axis, rows = now[key].shape.index(count), self.places(self.old.count, count)
        inputs = [
            by_column(x, x.shape.index(count))
            for x in (now[k] for k in self.new.arrays(Role.LIKELIHOOD) if k not in self.new.made)
            if count in x.shape and np.isfinite(x).all()
        ]
        terms, old = np.vstack([np.ones((1, count)), *inputs]).T, by_column(then, axis).T
        terms /= np.abs(terms).max(axis=0).clip(1e-300)
        if len(old) != len(rows) or old.size * count != now[key].size * len(rows):
            return None
        weights, _, rank, _ = np.linalg.lstsq(terms[rows], old, rcond=1e-10)
        values = terms @ weights
        # The old rows must settle the map, with some to spare for checking it.
        settled = rank + 3 <= len(rows) and rank == np.linalg.matrix_rank(terms, rtol=1e-10)
        if not (settled and np.allclose(values[rows], old, 0, 1e-8 * np.abs(old).max())):
            return None
        values[rows] = old
        return np.moveaxis(values.reshape(np.moveaxis(now[key], axis, 0).shape), 0, axis)

    def _by_formula(self, key: Key) -> np.ndarray | None:
        """A Bambi model knows how to code other rows as it coded its own."""
        formula, array = self.old.call.formula, self.new.call.arrays[key]
        with suppress(NewhypError):
            values = (
                formula.prepare(self.new.call.frame).get(array.variable.name) if formula else None
            )
            if values is not None and values.shape == array.value.shape:
                return values if are_equal(self.old.values[key], values[: self.old.count]) else None
        return None

    def _overwritten(self, key: Key) -> np.ndarray | None:
        """A prior's numbers for each coefficient, which have no rows to agree on."""
        old, new = self.old.values[key], self.new.values[key].copy()
        if self.new.call.arrays[key].role is not Role.PRIOR or self.new.count in new.shape:
            return None
        new[self.index(old.shape, new.shape)] = old
        return new


def _column_labels(matrix: np.ndarray) -> list[tuple[bytes, int]]:
    """Its values but for a shift and a rescaling, and how many such columns come before it."""
    shifted = matrix - 1.0 * matrix[0]
    shapes = (shifted / np.abs(shifted).max(axis=0).clip(1e-300)).round(8) + 0.0
    columns = [column.tobytes() for column in shapes.T]
    return [(column, columns[:position].count(column)) for position, column in enumerate(columns)]


def by_column(values: np.ndarray, axis: int) -> np.ndarray:
    """Of shape (columns, entries along `axis`)."""
    others = int(np.prod(np.delete(values.shape, axis)))
    return np.moveaxis(values, axis, -1).reshape(others, values.shape[axis])


def restored(
    old: np.ndarray, entries: np.ndarray, new: np.ndarray, axis: int, columns: np.ndarray | None
) -> np.ndarray | None:
    """`new`, by the affine map of each column that takes its `entries` to the `old` ones."""
    result = by_column(new, axis).astype(float)
    pairs = zip(by_column(old, axis), by_column(entries, axis), strict=True)
    for position, (then, now) in enumerate(pairs):
        if (columns is not None and not columns[position]) or are_equal(then, now):
            continue
        # The bounds of rows that are not censored are infinite.
        finite = np.isfinite(then)
        if not (line := fitted_line(now[finite], then[finite])):
            return None
        result[position] = line[0] * result[position] + line[1]
    result = np.moveaxis(result.reshape(np.moveaxis(new, axis, -1).shape), -1, axis)
    if new.dtype.kind == "f":
        return result
    return result.round().astype(new.dtype) if np.allclose(result, result.round()) else None
