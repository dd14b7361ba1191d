"""How a model's rows, outcomes and parameters are laid out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np

from pymc_newhyp.data.columns import ColumnType, read_column
from pymc_newhyp.data.rows import Rows


class Factoring(Enum):
    """How a likelihood falls into factors."""

    INDEPENDENT = "one for each row, of any rows in any company"
    OWN_ROWS = "one for each row, but only of the rows that the model holds"
    JOINT = "one for all the rows that the model holds"


@dataclass(frozen=True)
class Outcome:
    """An observed variable, and the column that holds its values.

    An ensemble's outcome is `named` if the user has shown its column, by `outcome=` or `data=`.
    """

    name: str
    column: str
    discrete: bool
    named: bool = False


@dataclass(frozen=True)
class Scale:
    """A model observes `slope * y + shift`, or the same of `log(y)`."""

    slope: float = 1.0
    shift: float = 0.0
    log: bool = False

    def forward(self, outcomes: Any, log: Callable[[Any], Any] = np.log) -> Any:
        values = log(outcomes) if self.log else outcomes
        plain = (self.slope, self.shift) == (1, 0)
        return values if plain else np.float64(self.slope) * values + np.float64(self.shift)

    def backward(self, observed: np.ndarray) -> np.ndarray:
        if self == Scale():
            return observed
        values = (observed - self.shift) / self.slope
        if observed.dtype.kind != "f":
            return values.round().astype(observed.dtype)
        with np.errstate(over="ignore"):
            return np.exp(values) if self.log else values

    def log_slope(self, outcomes: Any, log: Callable[[Any], Any]) -> Any:
        """The log Jacobian."""
        return np.log(abs(self.slope)) - (log(outcomes) if self.log else 0)

    def is_like(self, other: "Scale") -> bool:
        numbers = [(x.slope, x.shift, x.log) for x in (self, other)]
        return bool(np.allclose(numbers[0], numbers[1], 1e-9, 1e-9))


@dataclass(frozen=True, eq=False)
class Placement:
    """Where the values that a function's model observes come from in its table.

    Attributes
    ----------
    whole, skipped
        The outcome columns as numbers, and how many of the first rows the function drops.
    cells
        For each observed variable, each entry's place in those columns, put end to end.
    scales, levels
        For each column, how it is observed; and the label of each code, if it is text.
    """

    whole: Rows
    skipped: int
    cells: Mapping[str, np.ndarray]
    scales: Mapping[str, Scale]
    levels: Mapping[str, list[Any]]

    @cached_property
    def outcomes(self) -> Rows:
        """Of the rows that it keeps, which are those that `cells` counts."""
        return self.whole.take(slice(self.skipped, None))

    @cached_property
    def masked(self) -> np.ndarray:
        """The rows that no variable observes."""
        unseen = np.ones(self.outcomes.count, bool)
        for cells in self.cells.values():
            unseen[cells % len(unseen)] = False
        return np.flatnonzero(unseen)

    def rows_of(self, name: str) -> np.ndarray:
        """The row of each entry along an observed variable's first axis."""
        cells = np.atleast_1d(self.cells[name])
        return cells.reshape(len(cells), math.prod(cells.shape[1:]))[:, 0] % self.outcomes.count

    @cached_property
    def order(self) -> np.ndarray:
        """The observed rows, in the model's order."""
        rows = np.concatenate([x.ravel() for x in self.cells.values()]) % self.outcomes.count
        return rows[np.sort(np.unique(rows, return_index=True)[1])]

    @cached_property
    def in_order(self) -> bool:
        """Whether each observed variable has all the rows, in the table's order."""
        every = np.arange(self.outcomes.count)
        return all(np.array_equal(self.rows_of(name), every) for name in self.cells)

    def observers(self, column: str) -> list[str]:
        position, count = list(self.outcomes.columns).index(column), self.outcomes.count
        return [name for name, cells in self.cells.items() if np.any(cells // count == position)]

    def name_of(self, column: str) -> str:
        """The observed variable's name, if that variable is just this column."""
        name, *others = self.observers(column)
        same = self.scales[column] == Scale() and self.cells[name].size <= self.outcomes.count
        return name if same and not others else column

    def typed(self, columns: Mapping[str, ColumnType]) -> Rows:
        found = {n: read_column(n, x, columns[n]) for n, x in self.outcomes.columns.items()}
        return Rows(found, self.outcomes.count)

    def observed(self, name: str, outcomes: Mapping[str, np.ndarray]) -> np.ndarray:
        """A variable's values, for these `outcomes`, which may have draws on a first axis."""
        with np.errstate(all="ignore"):
            scaled = [self.scales[n].forward(outcomes[n]) for n in self.outcomes.columns]
        return np.concatenate(scaled, axis=-1)[..., self.cells[name]]

    def put(
        self, name: str, drawn: np.ndarray, wanted: np.ndarray, outcomes: Mapping[str, np.ndarray]
    ) -> None:
        """Write the `wanted` entries of a variable's draws into the `outcomes`."""
        columns, rows = np.divmod(self.cells[name], self.outcomes.count)
        for position, column in enumerate(self.outcomes.columns):
            own = wanted & (columns == position)
            outcomes[column][:, rows[own]] = self.scales[column].backward(drawn[:, own])


@dataclass(frozen=True)
class Layout:
    """Where each free variable lies in a point of R^d, by name, and its labels along each axis.

    An axis that has no coords, or that a transform shortens, is labelled by position.
    """

    slices: Mapping[str, slice]
    labels: Mapping[str, Sequence[Sequence[Any]]]

    @property
    def coordinates(self) -> list[str]:
        """A name for each coordinate of a point, such as `level[Ash]`."""
        return [
            f"{name}[{', '.join(map(str, entry))}]" if entry else name
            for name, axes in self.labels.items()
            for entry in product(*axes)
        ]
