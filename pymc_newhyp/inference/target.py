"""The density to be integrated: a prior times the likelihood of some blocks of rows."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import numpy as np

from pymc_newhyp.data.rows import Block, Rows
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Factoring

# Up to this many rows, one call on a copy of them is cheaper than a call for each block.
JOIN_BELOW = 5000


class LogDensity(Protocol):
    """A log density at points of shape (draws, size); minus infinity where it is undefined."""

    @property
    def smooth(self) -> bool: ...

    @property
    def indicators(self) -> list[np.ndarray]: ...

    def log_density(self, points: np.ndarray) -> np.ndarray: ...

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]: ...


class Target:
    """An unnormalised posterior, whose integral is the evidence."""

    def __init__(self, model: Model, blocks: Sequence[Block] = ()) -> None:
        self.model, self.size = model, model.prior.size
        self.blocks = [block for block in blocks if block.power and block.rows.count]

    def times(self, blocks: Sequence[Block], power: float = 1.0) -> Target:
        return Target(self.model, [*self.blocks, *(block.raised(power) for block in blocks)])

    @property
    def smooth(self) -> bool:
        return self.model.smooth

    @property
    def indicators(self) -> list[np.ndarray]:
        return self.model.prior.indicators

    @property
    def rows(self) -> int:
        """How many rows an evaluation reads."""
        return sum(block.rows.count for block in self.blocks)

    @property
    def information(self) -> float:
        """How many rows the likelihood counts for."""
        return sum(block.information for block in self.blocks)

    @cached_property
    def _joined(self) -> list[Block]:
        plain = [block for block in self.blocks if not block.unknown]
        if (
            len(plain) < 2
            or self.rows > JOIN_BELOW
            or self.model.factoring is not Factoring.INDEPENDENT
        ):
            return self.blocks
        shared = set.intersection(*(set(block.rows.columns) for block in plain))
        rows = Rows.join([block.rows.only(shared) for block in plain])
        joined = Block(rows, np.concatenate([block.row_weights for block in plain]))
        return [joined, *(block for block in self.blocks if block.unknown)]

    def thinned(self, rows: int, rng: np.random.Generator) -> Target:
        """A cheaper target of about the same shape, from a sample of the rows."""
        if self.rows <= 1.5 * rows or self.model.factoring is not Factoring.INDEPENDENT:
            return self
        blocks = []
        for block in self.blocks:
            if block.weights is None and block.rows.count > rows:
                sample = block.rows.take(rng.choice(block.rows.count, rows, replace=False))
                block = Block(sample, power=block.power * block.rows.count / rows)
            blocks.append(block)
        return Target(self.model, blocks)

    def log_likelihood(self, points: np.ndarray) -> np.ndarray:
        terms = (self.model.log_likelihood(points, block) for block in self._joined)
        return sum(terms, np.zeros(len(points)))

    def log_density(self, points: np.ndarray) -> np.ndarray:
        values = self.model.prior.log_density(points)
        # Outside the prior's support, a discrete parameter could index out of range.
        inside = values > -np.inf
        with np.errstate(over="ignore"):
            values[inside] += self.log_likelihood(points if inside.all() else points[inside])
        return values

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.model.gradient(points, self._joined)
