"""Read a model's free variables as parameters that have a density.

Most are read as they stand. Three kinds are not:

- One with point masses, such as a spike and slab, has no density. It becomes a formula of the
  variables that it is drawn from, which are hidden parameters.
- One whose density PyMC gives only jointly with an outcome's gets a stand-in prior, which the
  likelihood divides out again.
- An imputed value that nothing reads integrates to one, and is left out.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Number
from typing import Any, Literal

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.custom import CustomDistRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.multivariate import CARRV, ICARRV
from pymc.distributions.transforms import Interval, Ordered
from pymc.logprob.transforms import ChainedTransform, CircularTransform, LogTransform
from pymc.pytensorf import constant_fold
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorType
from pytensor.tensor.random.op import RandomVariable, RNGConsumerOp
from pytensor.tensor.shape import Shape
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.backend.graphs import (
    held_values,
    is_foreign,
    log_density,
    op_of,
    reads,
    rebuild,
)
from pymc_newhyp.model.backend.private import default_transform, is_lkj_cholesky
from pymc_newhyp.model.pymc.point_masses import has_point_masses, refuse_written_point_mass

# PyMC leaves the normalising constant out of these densities.
UNNORMALISED = CARRV | ICARRV


@dataclass(frozen=True, eq=False)
class Parameter:
    """A free variable: `value` stands for it in graphs, and `distribution` reads its parents'.

    For a `formula`, `distribution` is that formula, and it has no coordinates of its own.
    """

    name: str
    value: Variable
    distribution: Variable
    transform: Any
    cuts_support: bool
    kind: Literal["plain", "formula", "hidden", "joint"] = "plain"
    initial: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.value.type.shape)

    @property
    def discrete(self) -> bool:
        return not self.value.dtype.startswith("float") and self.kind != "formula"

    @property
    def flat(self) -> bool:
        graph = reads([self.distribution])
        return any(isinstance(op_of(x), pm.Flat | pm.HalfFlat) for x in graph)

    @property
    def lacks_constant(self) -> bool:
        """Whether its density may not integrate to one, as any that a user has written may not."""
        if is_lkj_cholesky(op_of(self.distribution)):
            # The transform cuts off whatever `sd_dist` has below zero.
            spread = self.distribution.owner.inputs[-1]
            return not isinstance(default_transform(spread), LogTransform)
        return self.kind != "joint" and any(
            isinstance(op, UNNORMALISED | CustomDistRV)
            or (isinstance(op, RNGConsumerOp) and is_foreign(op))
            for op in map(op_of, reads([self.distribution]))
        )

    @property
    def ordered(self) -> bool:
        chain = getattr(self.transform, "transform_list", [self.transform])
        return any(isinstance(transform, Ordered) for transform in chain)

    def sorted(self) -> Parameter:
        chain = [Ordered()] if self.transform is None else [self.transform, Ordered()]
        return replace(self, transform=ChainedTransform(chain))

    @cached_property
    def unconstrained(self) -> Variable:
        if self.kind == "formula":
            return pt.constant(np.empty(0))
        if self.transform is None:
            return pt.cast(self.value, "float64")
        return self.transformed("forward", self.value)

    def transformed(self, method: str, variable: Variable) -> Variable:
        graph = getattr(self.transform, method)(variable, *self.distribution.owner.inputs)
        # A transform may keep a size that it took from one of the model's containers.
        return rebuild([graph], held_values([graph]))[0]

    @cached_property
    def free_shape(self) -> tuple[int, ...]:
        return static_shape(self.unconstrained)

    @cached_property
    def log_prior(self) -> Variable:
        if self.kind == "formula":
            return pt.constant(0.0)
        if self.kind != "joint":
            density = log_density(self.distribution, self.value).sum()
            return _within_tables(density, self.value) if self.discrete else density
        # A Cauchy on the unconstrained scale, or on the integers.
        free, total = self.unconstrained, np.pi / np.tanh(np.pi) if self.discrete else np.pi
        stand_in = -(pt.log1p(free**2) + np.log(total)).sum()
        if self.transform is None:
            return stand_in
        return stand_in - self.transformed("log_jac_det", free).sum()


def _within_tables(density: Variable, value: Variable) -> Variable:
    """Rule out values that `density` looks up beyond a table's ends. NumPy would wrap around."""
    swaps, inside = dict[Variable, Variable](), pt.constant(np.array(True))
    for node in toposort([density]):
        if not isinstance(node.op, AdvancedSubtensor):
            continue
        table, *indices = rebuild(node.inputs, swaps)
        for axis, entry in enumerate(node.op.idx_list):
            if not isinstance(entry, slice) and value in reads([index := indices[entry]]):
                indices[entry] = pt.clip(index, 0, table.shape[axis] - 1).astype(index.dtype)
                inside &= pt.eq(indices[entry], index).all()
        swaps[node.outputs[0]] = node.op(table, *indices)
    return pt.switch(inside, rebuild([density], swaps)[0], -np.inf)


def static_shape(variable: Variable) -> tuple[int, ...]:
    if None not in variable.type.shape:
        return tuple(variable.type.shape)
    lengths = constant_fold(tuple(variable.shape))
    return tuple(int(length) for length in lengths)


def is_imputed(variable: Variable, model: pm.Model) -> bool:
    stem = variable.name.removesuffix("_unobserved")
    return stem != variable.name and f"{stem}_observed" in model.named_vars


def idle_variables(model: pm.Model) -> list[Variable]:
    """The imputed values that no density depends on."""
    others = [x for rv in model.basic_RVs for x in rv.owner.inputs]
    read = reads([*others, *model.potentials], model.basic_RVs)
    return [
        rv
        for rv in model.free_RVs
        if is_imputed(rv, model) and rv not in read and not _tied_to_its_siblings(rv, model)
    ]


def _tied_to_its_siblings(variable: Variable, model: pm.Model) -> bool:
    """Whether it shares one density with other variables, as part of a vector outcome does."""
    siblings = {*variable.owner.outputs} & {*model.basic_RVs} - {variable}
    by_entry = is_imputed(variable, model) and not getattr(variable.owner.op, "ndim_supp", 0)
    return bool(siblings) and not by_entry


def read_parameters(
    model: pm.Model, constants: Mapping[Variable, Variable], outcomes: Mapping[Variable, Variable]
) -> list[Parameter]:
    """The model's free variables that are not among `constants`, parents first."""
    swaps, parameters = {**constants, **outcomes}, list[Parameter]()
    for variable in model.free_RVs:
        if variable in constants:
            continue
        after_outcome = bool(reads(variable.owner.inputs, model.basic_RVs) & set(outcomes))
        if after_outcome and not is_imputed(variable, model):
            raise NewhypError(
                f"the free variable {variable.name!r} depends on an outcome. If it only holds "
                "predictions, leave it out and use `predict`."
            )
        if isinstance(variable.owner.op, ICARRV) and reads(variable.owner.inputs) & set(
            model.free_RVs
        ):
            raise NewhypError(
                f"PyMC's density of {variable.name!r} lacks a factor for its `sigma`, which would "
                "bias the evidence. Write it as `sigma * pm.ICAR(name, W=W)`."
            )
        siblings = set(variable.owner.outputs)
        (distribution,) = rebuild([variable], {x: v for x, v in swaps.items() if x not in siblings})
        parameter = _parameter(variable.name, distribution, model.rvs_to_transforms[variable])
        if after_outcome or siblings & {*model.basic_RVs} - {variable}:
            parameter = replace(parameter, kind="joint", cuts_support=False)
        elif has_point_masses(distribution):
            formula = _Unfolding(variable.name, parameters).of(distribution)
            parameter = Parameter(variable.name, parameter.value, formula, None, False, "formula")
        elif isinstance(op_of(distribution), CustomDistRV):
            refuse_written_point_mass(variable.name, distribution, parameter.value)
        initial = model.rvs_to_initial_values.get(variable)
        if isinstance(initial, np.ndarray | Sequence | Number) and not isinstance(initial, str):
            parameter = replace(parameter, initial=np.asarray(initial))
        parameters.append(parameter)
        swaps[variable] = parameter.value
    return parameters


def _parameter(name: str, distribution: Variable, transform: Any) -> Parameter:
    value = pt.tensor(dtype=distribution.dtype, shape=static_shape(distribution))
    default = default_transform(distribution)
    transform = transform or default
    cuts_support = _signature(transform) != _signature(default)
    if isinstance(transform, CircularTransform):
        transform = Interval(-np.pi, np.pi)
    return Parameter(name, value, distribution, transform, cuts_support)


def _signature(transform: Any) -> tuple[Any, ...]:
    bounds = getattr(transform, "args_fn", None)
    return type(transform), getattr(bounds, "__code__", None)


class _Unfolding:
    """Writes a random graph as a formula of hidden parameters, and appends those to a list."""

    def __init__(self, name: str, parameters: list[Parameter]) -> None:
        self.name, self.parameters = name, parameters
        self.done: dict[Variable, Variable] = {}

    def of(self, variable: Variable) -> Variable:
        if variable not in self.done:
            self.done[variable] = self._unfolded(variable)
        return self.done[variable]

    def _unfolded(self, variable: Variable) -> Variable:
        node, op = variable.owner, variable.owner and variable.owner.op
        if node is None or not isinstance(variable.type, TensorType):
            return variable
        if isinstance(op, Shape):
            return pt.constant(np.array(static_shape(node.inputs[0]), "int64"))
        if isinstance(op, OpFromGraph) and has_point_masses(variable):
            inputs = dict(zip(op.inner_inputs, node.inputs, strict=True))
            return self.of(rebuild(op.inner_outputs, inputs)[variable.index])
        if not isinstance(op, SymbolicRandomVariable):
            # The inputs of a symbolic one may be its components, which are not drawn apart.
            (variable,) = rebuild([variable], {x: self.of(x) for x in node.inputs})
        if not isinstance(op, RandomVariable | SymbolicRandomVariable):
            return variable
        hidden = _parameter(f"{self.name}::{len(self.parameters)}", variable, None)
        self.parameters.append(replace(hidden, kind="hidden"))
        return hidden.value
