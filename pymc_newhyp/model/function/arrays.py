"""The numbers that a function has put into its model, and copies of the model with others.

Each array is known by its way down from a variable of the model, so that it can be found again in
the model of another table.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

import numpy as np
import pymc as pm
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import ViewOp
from pytensor.graph import Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as scalar
from pytensor.scan.op import Scan
from pytensor.tensor import TensorType
from pytensor.tensor.basic import Join
from pytensor.tensor.elemwise import CAReduce, DimShuffle
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape

from pymc_newhyp.model.backend.graphs import held_values, is_foreign, op_of, reads, rebuild
from pymc_newhyp.model.backend.program import evaluate
from pymc_newhyp.model.pymc.series import FILTERS

type Key = tuple[str, int]

# Whether these are there can depend on the values and shapes alone.
TRANSPARENT = scalar.Cast | scalar.Identity | DimShuffle | SpecifyShape | ViewOp | CheckAndRaise
COUNTS = pm.Binomial, pm.BetaBinomial, pm.Multinomial, pm.DirichletMultinomial
RANDOM = RandomVariable | SymbolicRandomVariable


class Role(Enum):
    """The first of these that reads an array."""

    PRIOR = "a free variable, or an observed input"
    LIKELIHOOD = "an observed variable"
    TRIALS = "the number of trials of one, which counts as an input"
    BOUND = "the censoring of one"
    POTENTIAL = "a Potential"
    SHOWN = "a Deterministic"


@dataclass(frozen=True, eq=False)
class Array:
    """One that is `sizing` gives a shape or an index. A `sealed` one cannot be replaced."""

    variable: Variable
    value: np.ndarray
    role: Role
    sizing: bool
    sealed: bool


def are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    """Up to the rounding of sums in another order."""
    if first.shape != second.shape:
        return False
    if np.array_equal(first, second):
        return True
    if "f" not in (first.dtype.kind, second.dtype.kind):
        return False
    size = np.abs(first).max(where=np.isfinite(first), initial=0)
    return bool(np.allclose(first, second, 1e-10, 1e-12 * size, equal_nan=True))


def value_of(variable: Variable) -> np.ndarray:
    """Of a graph that reads only constants and containers."""
    if isinstance(variable, Constant):
        return np.asarray(variable.data)
    if isinstance(variable, SharedVariable):
        return np.asarray(variable.get_value())
    if isinstance(op_of(variable), scalar.Cast):
        return value_of(variable.owner.inputs[0]).astype(variable.dtype)
    return evaluate(rebuild([variable], held_values([variable])))[0]


class Arrays(dict[Key, Array]):
    """Those of a model. If it is `opaque`, code that we cannot see into may hold more."""

    def __init__(self, model: pm.Model) -> None:
        self.opaque, self._seen = False, set[Variable](model.basic_RVs)
        self._later: list[tuple[Variable, Key, Role]] = []
        self._lengths = set(model.dim_lengths.values())
        self._reduces = any(
            isinstance(op_of(x), CAReduce) for x in reads([*model.basic_RVs, *model.potentials])
        )
        for role, roots in ((Role.PRIOR, model.free_RVs), (Role.LIKELIHOOD, model.observed_RVs)):
            for root in roots:
                self._seen.remove(root)
                self._descend(root, (root.name, 0), role)
        for root, key, role in self._later:
            self._descend(root, key, role)
        for role, roots in ((Role.POTENTIAL, model.potentials), (Role.SHOWN, model.deterministics)):
            for root in roots:
                self._descend(root, (root.name, 0), role)

    def _descend(self, root: Variable, key: Key, role: Role) -> None:
        stack = [(root, key, False, False)]
        while stack:
            variable, key, sizing, sealed = stack.pop()
            if variable in self._seen or not hasattr(variable.type, "dtype"):
                continue
            self._seen.add(variable)
            sizing = (sizing or variable in self._lengths) and "float" not in variable.dtype
            held = isinstance(variable, Constant | SharedVariable)
            if held or (self._reduces and _is_statistic(variable)):
                self[key] = Array(variable, value_of(variable), role, sizing, sealed)
            elif variable.owner:
                below = self._inputs(variable, key, role)
                stack += [(x, k, sizing or size, sealed or shut) for x, k, size, shut in below]

    def _inputs(
        self, variable: Variable, key: Key, role: Role
    ) -> Iterator[tuple[Variable, Key, bool, bool]]:
        """Each input with its key, whether it gives a size, and whether it is sealed in."""
        op, node = op_of(variable), variable.owner
        if isinstance(op, TRANSPARENT):
            yield node.inputs[0], key, False, False
        if isinstance(op, TRANSPARENT | Shape | Shape_i):
            return
        own = type(op).__name__
        opaque = own == "DifferentialEquation" or (is_foreign(op) and own not in FILTERS)
        self.opaque |= opaque
        name = own if opaque or isinstance(op, OpFromGraph | RandomVariable | Scan) else str(op)
        size, inner = _size_of(node), _inner_graphs(variable)
        takes_values = isinstance(op, scalar.ScalarOp | CAReduce | Join | RandomVariable)
        special = {}
        if role is Role.LIKELIHOOD and isinstance(op, CensoredRV):
            special = dict.fromkeys(node.inputs[-2:], Role.BOUND)
        elif role is Role.LIKELIHOOD and isinstance(op, COUNTS):
            special = {op.dist_params(node)[0]: Role.TRIALS}
        for position, x in enumerate([*node.inputs, *inner]):
            below = key[0], hash((key[1], name, position))
            if x in special:
                self._later.append((x, below, special[x]))
            # An observed variable's own size follows its values.
            elif x is not size or role is Role.PRIOR:
                sizing = x is size or not takes_values
                yield x, below, sizing and "int" in getattr(x, "dtype", ""), x in inner


def _size_of(node: Any) -> Variable | None:
    signed = isinstance(node.op, RandomVariable) or getattr(node.op, "extended_signature", None)
    return node.op.size_param(node) if isinstance(node.op, RANDOM) and signed else None


def _inner_graphs(variable: Variable) -> list[Variable]:
    """Where a user's function may have closed over the table."""
    op = variable.owner.op
    if isinstance(op, Scan | CustomSymbolicDistRV):
        return list(op.inner_outputs)
    if isinstance(op, CustomDistRV):
        bare = op.make_node(*(x.type() for x in variable.owner.inputs)).outputs[variable.index]
        return [pm.logp(bare, bare.type(), warn_rvs=False)]
    return []


def _is_statistic(variable: Variable) -> bool:
    """Whether the graph itself sums up some arrays here, as in `x.mean()` of a container."""
    if "float" not in variable.dtype or not isinstance(variable.type, TensorType):
        return False
    graph = reads([variable])
    sources = [x for x in graph if not x.owner]
    if not any(isinstance(op_of(x), CAReduce) for x in graph) or not all(
        isinstance(x, Constant | SharedVariable) and hasattr(x.type, "dtype") for x in sources
    ):
        return False
    longest = max(max(value_of(x).shape, default=1) for x in sources)
    return max(value_of(variable).shape, default=1) < longest


def swapped(
    model: pm.Model, swaps: Mapping[Variable, Variable], observed: Mapping[str, Variable]
) -> pm.Model:
    """A model with other arrays and `observed` values. Each new container is one of its own."""
    named = dict(model.named_vars)
    new = dict(zip(named.values(), rebuild([*named.values()], swaps), strict=True))
    sources = [x for old, x in swaps.items() if x is not old and old not in model.basic_RVs]
    held = {x.name: x for x in reads([*sources, *observed.values()]) if _is_container(x)}
    for old, variable in new.items():
        if old not in swaps:
            variable.name = old.name
    copy = object.__new__(type(model))
    vars(copy).update(vars(model))
    for kind in ("free_RVs", "observed_RVs", "potentials", "deterministics"):
        setattr(copy, kind, [new[x] for x in getattr(model, kind)])
    for kind in ("values", "transforms", "initial_values"):
        by_variable = getattr(model, f"rvs_to_{kind}")
        setattr(copy, f"rvs_to_{kind}", {new[x]: value for x, value in by_variable.items()})
    copy.rvs_to_values |= {new[model[name]]: value for name, value in observed.items()}
    copy.values_to_rvs = {value: rv for rv, value in copy.rvs_to_values.items()}
    kept = [x for x in model.data_vars if x not in swaps and x.name not in held]
    copy.data_vars = [*kept, *held.values()]
    gone = {x.name for x in model.data_vars if x not in kept and named[x.name] is x}
    copy.named_vars = held | {n: new[x] for n, x in named.items() if n not in gone}
    copy.named_vars_to_dims = {n: x for n, x in model.named_vars_to_dims.items() if n not in gone}
    return copy


def _is_container(variable: Variable) -> bool:
    return isinstance(variable, SharedVariable) and isinstance(variable.type, TensorType)
