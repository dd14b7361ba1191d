"""A model's parameters as one point of R^d, and their prior density there.

Constrained variables go through PyMC's transforms. A discrete value `k` owns the interval
`[k - 0.5, k + 0.5)`, which turns its sum into an integral of the same value.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.limits import MAX_PARAMETERS
from pymc_newhyp.model.backend.drawing import Drawer
from pymc_newhyp.model.backend.graphs import op_of, reads, rebuild
from pymc_newhyp.model.backend.program import Program
from pymc_newhyp.model.backend.stability import stabilise
from pymc_newhyp.model.backend.templates import stable_program
from pymc_newhyp.model.pymc.parameters import Parameter
from pymc_newhyp.model.pymc.point_masses import FLATTENING

DEGENERATE_DRAWS = 512


class Prior:
    """The prior over `parameters`, times the exponential of `potentials`."""

    def __init__(
        self, parameters: Sequence[Parameter], potentials: Sequence[Variable], comes_again: bool
    ) -> None:
        self.comes_again = comes_again
        self.parameters, self.potentials = list(parameters), list(potentials)
        self.values = [parameter.value for parameter in parameters]
        ends = np.cumsum([0, *(math.prod(parameter.free_shape) for parameter in parameters)])
        self.slices = [slice(int(a), int(b)) for a, b in zip(ends, ends[1:], strict=False)]
        self.size = int(ends[-1])
        if self.size > MAX_PARAMETERS:
            raise NewhypError(
                f"it has {self.size:,} parameters, and the limit is {MAX_PARAMETERS:,}. "
                "Integrate some out, or merge groups."
            )
        self.free = [pt.tensor(dtype="float64", shape=p.free_shape) for p in parameters]
        self.discrete = any(parameter.discrete for parameter in parameters)
        touched = reads(potentials)
        self.improper = [p.name for p in parameters if p.flat and p.value not in touched]
        self.normalised = not potentials and not any(
            p.cuts_support or p.flat or p.lacks_constant for p in parameters
        )

    @cached_property
    def _coordinates(self) -> dict[Parameter, np.ndarray]:
        pairs = zip(self.parameters, self.slices, strict=True)
        return {parameter: np.arange(self.size)[where] for parameter, where in pairs}

    @cached_property
    def discrete_coordinates(self) -> np.ndarray:
        return np.concatenate(
            [np.empty(0, int), *(x for p, x in self._coordinates.items() if p.discrete)]
        )

    @cached_property
    def indicators(self) -> list[np.ndarray]:
        """For each array of zeros and ones, its entries' coordinates and those of like arrays."""
        found = []
        for flags, own in self._coordinates.items():
            if not flags.discrete or len(own) < 2:
                continue
            alike = [
                x
                for p, x in self._coordinates.items()
                if not p.discrete and p.free_shape == flags.shape
            ]
            if alike and np.all(np.abs(self.draw(64, np.random.default_rng(0))[:, own] - 0.5) <= 1):
                found.append(np.column_stack([own, *alike]))
        return found

    @cached_property
    def _constrained(self) -> tuple[dict[Variable, Variable], list[Variable]]:
        """Each value as a graph of the free coordinates, and the terms of the log Jacobian."""
        values: dict[Variable, Variable] = {}
        jacobians = []
        for parameter, free in zip(self.parameters, self.free, strict=True):
            value = pt.floor(free + 0.5) if parameter.discrete else free
            if parameter.kind == "formula":
                (value,) = rebuild([parameter.distribution], values)
            elif parameter.transform is not None:
                parts = (parameter.transformed(x, free) for x in ("backward", "log_jac_det"))
                value, jacobian = rebuild(list(parts), values)
                jacobians.append(jacobian.sum())
            values[parameter.value] = pt.cast(value, parameter.value.dtype)
        return values, jacobians

    def on_free(self, outputs: Sequence[Variable]) -> list[Variable]:
        """Graphs of the parameters' values, as graphs of the free coordinates."""
        return rebuild(outputs, self._constrained[0])

    @cached_property
    def natural_log_density(self) -> Variable:
        terms = [*(p.log_prior for p in self.parameters), *(x.sum() for x in self.potentials)]
        return sum(terms, pt.constant(0.0))

    @cached_property
    def _plain_graph(self) -> list[Variable]:
        (density,) = self.on_free([self.natural_log_density])
        return [sum(self._constrained[1], density)]

    @cached_property
    def log_density_graph(self) -> Variable:
        return stabilise(self._plain_graph)[0]

    def split(self, points: np.ndarray) -> list[np.ndarray]:
        """The free coordinates of each parameter, with draws on the first axis."""
        return [
            points[:, where].reshape(len(points), *parameter.free_shape)
            for parameter, where in zip(self.parameters, self.slices, strict=True)
        ]

    @staticmethod
    def flatten(parts: Sequence[np.ndarray], draws: int) -> np.ndarray:
        return np.hstack(
            [np.empty((draws, 0)), *(x.reshape(draws, math.prod(x.shape[1:])) for x in parts)]
        )

    @cached_property
    def _log_density(self) -> Program:
        if self.comes_again:
            return stable_program(self._plain_graph, self.free, [])
        return Program([self.log_density_graph], self.free, [])

    def log_density(self, points: np.ndarray) -> np.ndarray:
        if not len(points):
            return np.empty(0)
        (values,) = self._log_density.where_defined(len(points), self.split(points), [], [()])
        # A constant or a discrete prior may come in single precision.
        return np.where(np.isfinite(values), values, -np.inf).astype(float, copy=False)

    def supported(self, points: np.ndarray) -> np.ndarray:
        """Those of the points that have any density."""
        return points[self.log_density(points) > -np.inf]

    @cached_property
    def _to_natural(self) -> Program:
        return Program(self.on_free(self.values), self.free, [])

    def to_natural(self, points: np.ndarray) -> list[np.ndarray]:
        return self._to_natural(len(points), self.split(points))

    @cached_property
    def _to_points(self) -> Program:
        return Program([parameter.unconstrained for parameter in self.parameters], self.values, [])

    def to_points(
        self, values: Sequence[np.ndarray], draws: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Points for draws on the natural scale. Draws outside the support come out not finite."""
        points = self.flatten(self._to_points(draws, values), draws)
        for parameter, where in zip(self.parameters, self.slices, strict=True):
            if parameter.discrete:
                points[:, where] += rng.uniform(-0.5, 0.5, points[:, where].shape)
        return points

    @cached_property
    def _drawers(self) -> list[Drawer | None]:
        return [
            None if parameter.kind == "joint" else Drawer(parameter.distribution, self.values[:end])
            for end, parameter in enumerate(self.parameters)
        ]

    def draw_natural(self, draws: int, rng: np.random.Generator) -> list[np.ndarray]:
        values: list[np.ndarray] = []
        for parameter, drawer in zip(self.parameters, self._drawers, strict=True):
            shape, value = (draws, *parameter.shape), None
            with suppress(NotImplementedError):
                value = drawer(shape, values, [], rng) if drawer else None
            if value is None:
                # No random method: any spread of starting values will do.
                value = rng.normal(0, 2, shape).astype(parameter.value.dtype)
            values.append(np.sort(value) if parameter.ordered else value)
        return values

    def draw(self, draws: int, rng: np.random.Generator) -> np.ndarray:
        """Points in the support: exact draws if the prior is `normalised`, else starting points."""
        values = self.draw_natural(draws, rng)
        points = self.to_points(values, draws, rng)
        for side in (np.inf, -np.inf):
            if (lost := ~np.isfinite(points)).any():
                # A draw that has been rounded onto a bound goes just inside it.
                inside = [np.nextafter(x, side) if x.dtype.kind == "f" else x for x in values]
                points[lost] = self.to_points(inside, draws, rng)[lost]
        lost = ~np.isfinite(points)
        points[lost] = rng.normal(0, 2, lost.sum())
        if self.potentials and not self.normalised:
            outside = self.log_density(points) == -np.inf
            for trials in self._repairs(values, points, rng) if outside.mean() > 0.9 else ():
                mended = outside & (self.log_density(trials) > -np.inf)
                points[mended], outside = trials[mended], outside & ~mended
        return points

    def _repairs(
        self, values: list[np.ndarray], points: np.ndarray, rng: np.random.Generator
    ) -> Iterator[np.ndarray]:
        """Draws changed to meet a usual constraint: in order, of one sign, or at `initval`."""

        def rising(x: np.ndarray) -> np.ndarray:
            return np.sort(x) if x.ndim > 1 else x

        for change in (rising, lambda x: -rising(-x), np.abs, lambda x: -np.abs(x)):
            for chosen in range(len(values)):
                changed = [change(x) if i == chosen else x for i, x in enumerate(values)]
                yield self.to_points(changed, len(points), rng)
        given = [
            x if p.initial is None else np.broadcast_to(p.initial, x.shape).astype(x.dtype)
            for p, x in zip(self.parameters, values, strict=True)
        ]
        centre = self.to_points(given, len(points), rng)
        for spread in (1, 0.1, 0.01, 1e-4):
            yield centre + spread * rng.standard_normal(points.shape)

    def _may_be_degenerate(self, parameter: Parameter) -> bool:
        """Whether its distribution reads a quantity that can have a point mass."""
        graph = reads([parameter.distribution])
        parents = [p for p in self.parameters if p.value in graph]
        flattens = any(
            isinstance(op_of(x), FLATTENING) and reads([x]) & {*self.values} for x in graph
        )
        return flattens or any(p.discrete or p.kind == "formula" for p in parents)

    def refuse_degenerate_draws(self) -> None:
        """A scale that is exactly zero with some probability leaves its variable no density."""
        children = [
            (position, parameter)
            for position, parameter in enumerate(self.parameters)
            if parameter.kind in ("plain", "hidden") and self._may_be_degenerate(parameter)
        ]
        if not (children and self.normalised):
            return
        values = self.draw_natural(DEGENERATE_DRAWS, np.random.default_rng(0))
        moderate = (np.abs(self.flatten(values, DEGENERATE_DRAWS)) < 1e100).all(axis=1)
        for position, parameter in children:
            term = Program(stabilise([parameter.log_prior]), self.values, [])
            valid = np.isfinite(term(DEGENERATE_DRAWS, values)[0])
            # A draw that is only rounded onto a bound has parents under which others are valid.
            others = [*values]
            others[position] = np.broadcast_to(
                values[position][valid.argmax()], values[position].shape
            )
            valid = valid | np.isfinite(term(DEGENERATE_DRAWS, others)[0])
            if np.mean(moderate & ~valid) > 0.01:
                raise NewhypError(
                    f"{parameter.name!r} has no density at some draws of the variables that it "
                    "reads, as when its scale can be exactly zero. Write it as that scale times a "
                    "variable of scale one."
                )
