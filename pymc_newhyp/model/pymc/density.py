"""One model's log densities, as array functions of parameter points and rows."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_newhyp.data.rows import Block, Rows, chunks
from pymc_newhyp.errors import NewhypError, evaluating
from pymc_newhyp.model.backend.program import Program
from pymc_newhyp.model.backend.stability import stabilise, with_gamma_ratios
from pymc_newhyp.model.backend.templates import stable_program
from pymc_newhyp.model.layout import Factoring
from pymc_newhyp.model.pymc.hierarchy import Hierarchy
from pymc_newhyp.model.pymc.labels import Labels, SortedPrior, component_log_densities
from pymc_newhyp.model.pymc.marginal import Marginal
from pymc_newhyp.model.pymc.prior import Prior
from pymc_newhyp.model.pymc.structure import Structure

# Draws times rows evaluated at once: small enough for the processor's cache.
CHUNK = 2**16
ROWS_AT_ONCE = 2**10


class Density:
    """The log prior and the log likelihood, with gradients, at `points` of shape (draws, size).

    With `labels`, the prior is folded onto the one labelling of a mixture that is in order.
    """

    def __init__(self, structure: Structure, factoring: Factoring, labels: Labels | None) -> None:
        self.structure, self.factoring, self.labels = structure, factoring, labels
        prior = Prior(structure.parameters, structure.potentials, structure.comes_again)
        self.prior = SortedPrior(prior, labels) if labels else prior
        self._marginals: dict[bytes, Marginal] = {}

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

    def parts(self, rows: Rows, draws: int, values: int) -> Iterator[tuple[slice, Rows]]:
        """The rows in parts of about this many `values` for all `draws`, if they can be parted."""
        whole = self.factoring is not Factoring.INDEPENDENT or rows.count * draws <= values
        if whole and rows.count:
            return iter([(slice(None), rows)])
        return ((across, rows.take(across)) for across in chunks(rows.count, draws, values))

    def block(self, rows: Rows, start: int, stop: int) -> Block:
        """Some of the `rows`, given those before them."""
        if (start, stop) == (0, rows.count):
            return Block(rows)
        if self.factoring is Factoring.INDEPENDENT or start == stop:
            return Block(rows.take(slice(start, stop)))
        places = np.arange(rows.count)
        return Block(rows, 1.0 * ((start <= places) & (places < stop)))

    def _chunks(self, draws: int, rows: Rows) -> Iterator[tuple[slice, slice, Rows]]:
        for across, part in self.parts(rows, min(draws, CHUNK // ROWS_AT_ONCE), CHUNK):
            for down in chunks(draws, part.count, CHUNK):
                yield down, across, part

    @cached_property
    def _plain_graph(self) -> list[Variable]:
        graph = with_gamma_ratios(self.structure.log_likelihood, self.prior.values)
        return self.prior.on_free([graph])

    @cached_property
    def _graph(self) -> Variable:
        return stabilise(self._plain_graph)[0]

    @cached_property
    def row_program(self) -> Program:
        if self.structure.comes_again:
            return stable_program(self._plain_graph, self.prior.free, self.structure.arguments)
        return self.program([self._graph])

    @cached_property
    def components(self) -> Program | None:
        """For a mixture, the weighted log density of each row under each component."""
        graph = component_log_densities(self.structure)
        return None if graph is None else self.program(stabilise([graph]))

    @property
    def has_raised(self) -> bool:
        """Whether its graph has raised at some point, where the density then counted as zero."""
        return self.row_program.has_failed

    def raise_at(self, point: np.ndarray, rows: Rows) -> None:
        """Let out the graph's error at one point, if it has one."""
        self.run(self.row_program, point[None], rows)

    def pointwise(self, points: np.ndarray, rows: Rows, where: Any = None) -> np.ndarray:
        """The log likelihood of each row, or of those `where`, of shape (draws, rows)."""
        if where is not None:
            if self.factoring is Factoring.INDEPENDENT:
                return self.pointwise(points, rows.take(where))
            return self.pointwise(points, rows)[:, where]
        result = np.empty((len(points), rows.count))
        for down, across, part in self._chunks(len(points), rows):
            result[down, across] = self.run_where_defined(self.row_program, points[down], part)
        result[np.isnan(result)] = -np.inf
        return result

    def log_likelihood(self, points: np.ndarray, block: Block) -> np.ndarray:
        """The block's log likelihood at each point; minus infinity where it is undefined."""
        if block.unknown:
            total = block.power * self._marginal(block).value(points)
            return np.where(np.isfinite(total), total, -np.inf)
        total, weights = np.zeros(len(points)), block.row_weights
        with np.errstate(all="ignore"):
            for down, across, part in self._chunks(len(points), block.rows):
                values = self.run_where_defined(self.row_program, points[down], part)
                if self.factoring is not Factoring.INDEPENDENT:
                    # A row of no weight must not rule a point out.
                    values = np.where(weights > 0, values, 0)
                total[down] += values @ weights[across]
        if np.count_nonzero(infinite := total == np.inf) > len(total) / 10:
            self._refuse_pole(points[infinite][:4], block.rows)
        return np.where(np.isfinite(total), total, -np.inf)

    def _marginal(self, block: Block) -> Marginal:
        assert block.unknown and block.weights is not None
        # By its values, since a worker is sent a new copy of the block with each batch.
        key = block.weights.tobytes() + block.unknown.features.tobytes()
        if key not in self._marginals:
            self._marginals[key] = Marginal(self.structure, self.prior, self._graph, block, CHUNK)
        return self._marginals[key]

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
            terms = weights * self._graph
            if self.factoring is not Factoring.INDEPENDENT:
                terms = pt.switch(weights > 0, terms, 0)
            of_rows = differentiate(terms.sum(), arguments)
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
                if block.unknown:
                    value, slope = self._marginal(block).gradient(points)
                    total += block.power * value
                    slopes += block.power * slope
                    continue
                weights = block.row_weights
                for down, across, part in self._chunks(len(points), block.rows):
                    add(of_rows, down, [*self.structure.values(part), weights[across]])
        return np.where(np.isfinite(total), total, -np.inf), slopes
