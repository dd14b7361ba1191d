"""One model's log densities, as array functions of parameter points and rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import product
from typing import Any, Self

import cloudpickle
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_newhyp.errors import NewhypError, evaluating
from pymc_newhyp.models.hierarchy import Hierarchy
from pymc_newhyp.models.labels import Labels, SortedPrior, component_log_densities
from pymc_newhyp.models.prior import Prior
from pymc_newhyp.models.program import Program
from pymc_newhyp.models.stability import stabilise, with_gamma_ratios
from pymc_newhyp.models.structure import Structure
from pymc_newhyp.rows import Block, Rows

# Draws times rows evaluated at once: small enough for the processor's cache.
CHUNK = 2**16
ROWS_AT_ONCE = 2**10


class Density:
    """The log prior and the log likelihood, with gradients, at `points` of shape (draws, size).

    Unless it is `separable`, the model is only ever evaluated on as many rows as it holds.
    """

    def __init__(self, structure: Structure, separable: bool, labels: Labels | None = None) -> None:
        self.structure, self.separable, self.labels = structure, separable, labels
        prior = Prior(structure.parameters, structure.potentials)
        self.prior = SortedPrior(prior, labels) if labels else prior

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (self._pickled,)

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    @cached_property
    def _pickled(self) -> bytes:
        return cloudpickle.dumps((self.structure, self.separable, self.labels))

    @cached_property
    def hierarchy(self) -> Hierarchy:
        return Hierarchy(self.prior, self.structure.log_likelihood)

    def program(self, graphs: Sequence[Variable]) -> Program:
        """Graphs of the parameters' values and of the rows, as a program for `run`."""
        return Program(self.prior.on_free(graphs), self.prior.free, self.structure.arguments)

    def run(self, program: Program, points: np.ndarray, rows: Rows) -> list[np.ndarray]:
        return program(len(points), self.prior.split(points), self.structure.values(rows))

    def run_where_defined(self, program: Program, points: np.ndarray, rows: Rows) -> np.ndarray:
        """The one output of a program, which has an entry for each row."""
        inputs = self.prior.split(points), self.structure.values(rows)
        return program.where_defined(len(points), *inputs, [(rows.count,)])[0]

    def _chunks(self, draws: int, rows: Rows) -> Iterator[tuple[slice, slice, Rows]]:
        width = max(ROWS_AT_ONCE, CHUNK // max(draws, 1)) if self.separable else rows.count
        width = max(1, min(width, rows.count))
        height = max(1, CHUNK // width)
        for start in range(0, rows.count, width):
            across = slice(start, start + width)
            part = rows if width == rows.count else rows.take(across)
            for first in range(0, draws, height):
                yield slice(first, first + height), across, part

    @cached_property
    def _graph(self) -> Variable:
        graph = with_gamma_ratios(self.structure.log_likelihood, self.prior.values)
        return stabilise(self.prior.on_free([graph]))[0]

    @cached_property
    def row_program(self) -> Program:
        return self.program([self._graph])

    @cached_property
    def components(self) -> Program | None:
        """For a mixture, the weighted log density of each row under each component."""
        graph = component_log_densities(self.structure)
        return None if graph is None else self.program(stabilise([graph]))

    def pointwise(self, points: np.ndarray, rows: Rows) -> np.ndarray:
        """The log likelihood of each row at each point, of shape (draws, rows)."""
        result = np.empty((len(points), rows.count))
        for down, across, part in self._chunks(len(points), rows):
            result[down, across] = self.run_where_defined(self.row_program, points[down], part)
        result[np.isnan(result)] = -np.inf
        return result

    def log_likelihood(self, points: np.ndarray, block: Block) -> np.ndarray:
        """The block's log likelihood at each point; minus infinity where it is undefined."""
        total, weights = np.zeros(len(points)), block.row_weights
        with np.errstate(all="ignore"):
            for down, across, part in self._chunks(len(points), block.rows):
                values = self.run_where_defined(self.row_program, points[down], part)
                total[down] += values @ weights[across]
        if np.count_nonzero(infinite := total == np.inf) > len(total) / 10:
            self._refuse_pole(points[infinite][:4], block.rows)
        return np.where(np.isfinite(total), total, -np.inf)

    def _refuse_pole(self, points: np.ndarray, rows: Rows) -> None:
        """Beside a pole the density is finite. Where a term has only overflowed, it is not."""
        infinite = self.pointwise(points, rows) == np.inf
        for outcome, step in product(self.structure.outcomes, (1e-9, -1e-9)):
            if outcome.discrete:
                continue
            beside = rows.with_columns({outcome.column: rows.columns[outcome.column] + step})
            if np.isfinite(self.pointwise(points, beside)[infinite]).any():
                raise NewhypError(
                    "its density is infinite at one of the outcomes, such as a zero under a Gamma "
                    "or a Beta. Model such values with a hurdle or with censoring."
                )

    @cached_property
    def _gradients(self) -> tuple[Program, Program] | None:
        if self.prior.discrete or not self.prior.size:
            return None
        free, weights = self.prior.free, pt.dvector("weights")

        def differentiate(total: Variable, fixed: Sequence[Variable]) -> Program:
            slopes = pytensor.grad(total, free, disconnected_inputs="ignore")
            return Program(stabilise([total, *slopes]), free, fixed)

        # Any operation may lack a gradient, or have one that we cannot run.
        with suppress(NewhypError), evaluating("differentiating its graph"):
            arguments = [*self.structure.arguments, weights]
            of_rows = differentiate((weights * self._graph).sum(), arguments)
            of_prior = differentiate(self.prior.log_density_graph, [])
            points = self.prior.split(np.random.default_rng(0).normal(0, 0.3, (1, self.prior.size)))
            of_prior(1, points)
            held = self.structure.held
            if held.count:
                of_rows(1, points, [*self.structure.values(held), np.ones(held.count)])
            return of_prior, of_rows
        return None

    @property
    def smooth(self) -> bool:
        """Whether there is a gradient."""
        return self._gradients is not None

    def gradient(
        self, points: np.ndarray, blocks: Sequence[Block]
    ) -> tuple[np.ndarray, np.ndarray]:
        """The log prior plus the log likelihood of `blocks`, and its gradient."""
        assert self._gradients is not None
        of_prior, of_rows = self._gradients
        total, slopes = np.zeros(len(points)), np.zeros(points.shape)
        shapes = [(), *(parameter.free_shape for parameter in self.prior.parameters)]

        def add(program: Program, chosen: Any, fixed: list[Any]) -> None:
            some = points[chosen]
            value, *parts = program.where_defined(len(some), self.prior.split(some), fixed, shapes)
            total[chosen] += value
            slopes[chosen] += self.prior.flatten(parts, len(some))

        with np.errstate(all="ignore"):
            add(of_prior, slice(None), [])
            for block in blocks:
                weights = block.row_weights
                for down, across, part in self._chunks(len(points), block.rows):
                    add(of_rows, down, [*self.structure.values(part), weights[across]])
        return np.where(np.isfinite(total), total, -np.inf), slopes


@lru_cache(maxsize=1024)
def _unpickle(pickled: bytes) -> Density:
    """Cached, so that a worker compiles a model once, however many batches it is sent."""
    return Density(*cloudpickle.loads(pickled))
