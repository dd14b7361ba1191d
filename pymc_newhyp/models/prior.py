"""A model's parameters as one point of R^d, and their prior density there.

Constrained variables go through PyMC's transforms. A discrete value `k` owns the interval
`[k - 0.5, k + 0.5)`, which turns its sum into an integral of the same value.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.multivariate import CARRV, ICARRV, _LKJCholeskyCovRV
from pymc.distributions.transforms import Interval, Ordered, _default_transform
from pymc.logprob.transforms import ChainedTransform, CircularTransform, LogTransform
from pymc.pytensorf import constant_fold
from pytensor.graph import Variable
from pytensor.tensor.random.op import RNGConsumerOp

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.limits import MAX_PARAMETERS
from pymc_newhyp.models.drawing import Drawer
from pymc_newhyp.models.graphs import log_density, op_of, reads, rebuild
from pymc_newhyp.models.program import Program
from pymc_newhyp.models.stability import stabilise

# PyMC leaves the normalising constant out of these densities.
UNNORMALISED = CARRV | ICARRV


@dataclass(frozen=True, eq=False)
class Parameter:
    """A free variable: `value` stands for it in graphs, and `distribution` reads its parents'."""

    name: str
    value: Variable
    distribution: Variable
    transform: Any
    cuts_support: bool

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.type.shape)

    @property
    def discrete(self) -> bool:
        return not self.value.dtype.startswith("float")

    @property
    def flat(self) -> bool:
        graph = reads([self.distribution])
        return any(isinstance(op_of(x), pm.Flat | pm.HalfFlat) for x in graph)

    @property
    def lacks_constant(self) -> bool:
        """Whether its density may not integrate to one, as any that a user has written may not."""
        if isinstance(op_of(self.distribution), _LKJCholeskyCovRV):
            # The transform cuts off whatever `sd_dist` has below zero.
            spread = self.distribution.owner.inputs[-1]
            return not isinstance(_default_transform(spread.owner.op, spread), LogTransform)
        return any(
            isinstance(op, UNNORMALISED | CustomDistRV)
            or (
                isinstance(op, RNGConsumerOp)
                and not op.__module__.startswith(("pymc.", "pytensor."))
            )
            for op in map(op_of, reads([self.distribution]))
        )

    @property
    def ordered(self) -> bool:
        chain = getattr(self.transform, "transform_list", [self.transform])
        return any(isinstance(transform, Ordered) for transform in chain)

    def sorted(self) -> "Parameter":
        chain = [Ordered()] if self.transform is None else [self.transform, Ordered()]
        return replace(self, transform=ChainedTransform(chain))

    @cached_property
    def unconstrained(self) -> Variable:
        if self.transform is None:
            return pt.cast(self.value, "float64")
        return self.transform.forward(self.value, *self.distribution.owner.inputs)

    @cached_property
    def free_shape(self) -> tuple[int, ...]:
        return static_shape(self.unconstrained)


def static_shape(variable: Variable) -> tuple[int, ...]:
    if None not in variable.type.shape:
        return tuple(variable.type.shape)
    return tuple(int(length) for length in constant_fold(tuple(variable.shape)))


def read_parameters(model: pm.Model, frozen: Mapping[Variable, Variable]) -> list[Parameter]:
    """The model's free variables, parents first, with its containers `frozen` as constants."""
    swaps, parameters = dict(frozen), []
    for variable in model.free_RVs:
        if reads(variable.owner.inputs, model.basic_RVs) & set(model.observed_RVs):
            raise NewhypError(
                f"the free variable {variable.name!r} depends on an outcome. If it only holds "
                "predictions, leave it out and use `predict`."
            )
        if isinstance(variable.owner.op, CensoredRV):
            raise NewhypError(
                f"the prior of {variable.name!r} is censored, so it has no density. Use "
                "pm.Truncated, or clip an uncensored variable in a pm.Deterministic."
            )
        if isinstance(variable.owner.op, ICARRV) and reads(variable.owner.inputs) & set(
            model.free_RVs
        ):
            raise NewhypError(
                f"PyMC's density of {variable.name!r} lacks a factor for its `sigma`, which would "
                "bias the evidence. Write it as `sigma * pm.ICAR(name, W=W)`."
            )
        (distribution,) = rebuild([variable], swaps)
        value = pt.tensor(dtype=variable.dtype, shape=static_shape(distribution))
        default = _default_transform(variable.owner.op, variable)
        transform = model.rvs_to_transforms[variable] or default
        cuts_support = _signature(transform) != _signature(default)
        if isinstance(transform, CircularTransform):
            transform = Interval(-np.pi, np.pi)
        parameters.append(Parameter(variable.name, value, distribution, transform, cuts_support))
        swaps[variable] = value
    return parameters


def _signature(transform: Any) -> tuple[Any, ...]:
    bounds = getattr(transform, "args_fn", None)
    return type(transform), getattr(bounds, "__code__", None)


class Prior:
    """The prior over `parameters`, times the exponential of `potentials`."""

    def __init__(self, parameters: Sequence[Parameter], potentials: Sequence[Variable]) -> None:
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
    def _constrained(self) -> tuple[dict[Variable, Variable], list[Variable]]:
        """Each value as a graph of the free coordinates, and the terms of the log Jacobian."""
        values: dict[Variable, Variable] = {}
        jacobians = []
        for parameter, free in zip(self.parameters, self.free, strict=True):
            value = pt.floor(free + 0.5) if parameter.discrete else free
            if parameter.transform is not None:
                inputs = parameter.distribution.owner.inputs
                value, jacobian = rebuild(
                    [
                        parameter.transform.backward(free, *inputs),
                        parameter.transform.log_jac_det(free, *inputs).sum(),
                    ],
                    values,
                )
                jacobians.append(jacobian)
            values[parameter.value] = pt.cast(value, parameter.value.dtype)
        return values, jacobians

    def on_free(self, outputs: Sequence[Variable]) -> list[Variable]:
        """Graphs of the parameters' values, as graphs of the free coordinates."""
        return rebuild(outputs, self._constrained[0])

    @cached_property
    def natural_log_density(self) -> Variable:
        terms = [log_density(p.distribution, p.value) for p in self.parameters]
        return sum((term.sum() for term in [*terms, *self.potentials]), pt.constant(0.0))

    @cached_property
    def log_density_graph(self) -> Variable:
        (density,) = self.on_free([self.natural_log_density])
        return stabilise([sum(self._constrained[1], density)])[0]

    def split(self, points: np.ndarray) -> list[np.ndarray]:
        """The free coordinates of each parameter, with draws on the first axis."""
        return [
            points[:, where].reshape(len(points), *parameter.free_shape)
            for parameter, where in zip(self.parameters, self.slices, strict=True)
        ]

    @staticmethod
    def flatten(parts: Sequence[np.ndarray], draws: int) -> np.ndarray:
        return np.hstack([np.empty((draws, 0)), *(part.reshape(draws, -1) for part in parts)])

    @cached_property
    def _log_density(self) -> Program:
        return Program([self.log_density_graph], self.free, [])

    def log_density(self, points: np.ndarray) -> np.ndarray:
        if not len(points):
            return np.empty(0)
        (values,) = self._log_density(len(points), self.split(points))
        # A constant or a discrete prior may come in single precision.
        return np.where(np.isfinite(values), values, -np.inf).astype(float, copy=False)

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
    def _drawers(self) -> list[Drawer]:
        return [
            Drawer(parameter.distribution, self.values[:position])
            for position, parameter in enumerate(self.parameters)
        ]

    def draw_natural(self, draws: int, rng: np.random.Generator) -> list[np.ndarray]:
        values: list[np.ndarray] = []
        for parameter, drawer in zip(self.parameters, self._drawers, strict=True):
            shape = (draws, *parameter.shape)
            try:
                value = drawer(shape, values, [], rng)
            except NotImplementedError:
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
        return points
