"""How a model's rows, outcomes and parameters are laid out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from itertools import product
from typing import Any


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
