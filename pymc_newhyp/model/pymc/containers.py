"""Find the containers that hold a model's rows, and what their values must look like."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np
import pymc as pm
from pymc.distributions.censored import CensoredRV
from pymc.distributions.truncated import TruncatedRV
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import basic as scalar
from pytensor.tensor.basic import Alloc
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.op import RNGConsumerOp
from pytensor.tensor.shape import Shape, Shape_i, SpecifyShape
from pytensor.tensor.subtensor import BaseSubtensor

from pymc_newhyp.data.columns import ColumnType
from pymc_newhyp.model.backend.graphs import op_of, reads

BITWISE = scalar.UnaryBitOp | scalar.BinaryBitOp


def row_dim(model: pm.Model) -> str | None:
    """The name of the outcomes' first dimension, if they or their containers give one."""
    for rv in model.observed_RVs:
        for variable in [rv, *reads([model.rvs_to_values[rv]])]:
            if dims := model.named_vars_to_dims.get(variable.name):
                return dims[0]
    return None


def count_rows(
    model: pm.Model, outcomes: Sequence[np.ndarray], data: Mapping[Variable, np.ndarray]
) -> int:
    if outcomes:
        return len(np.atleast_1d(outcomes[0]))
    read = reads(model.potentials, model.free_RVs)
    lengths = Counter(len(values) for x, values in data.items() if x in read and values.ndim)
    return max(lengths, key=lambda length: (lengths[length], length), default=1)


def row_containers(
    model: pm.Model, data: Mapping[Variable, np.ndarray], count: int, fixed: Collection[str]
) -> list[Variable]:
    """The containers with as many entries as there are rows, except those of a parameter's dims."""
    dims = model.named_vars_to_dims
    of_parameters = {dim for rv in model.free_RVs for dim in dims.get(rv.name, ())}
    of_parameters -= {None, row_dim(model)}
    return [
        container
        for container, values in data.items()
        if values.shape[:1] == (count,)
        and container.name not in fixed
        and dims.get(container.name, [None])[0] not in of_parameters
    ]


def describe(
    model: pm.Model, container: Variable, values: np.ndarray, likelihood: Sequence[Variable]
) -> ColumnType:
    """Integers stay integers only where they index or count: an age of 35 may be 35.5 next time."""
    exact, whole, bound = {container}, False, False
    for node in toposort(likelihood, blockers=model.free_RVs):
        output, op = node.outputs[-1], op_of(node.outputs[-1])
        if isinstance(op, CensoredRV | TruncatedRV):
            bound |= container in reads(node.inputs[-2:], model.free_RVs)
        if exact.isdisjoint(node.inputs) or isinstance(op, Shape | Shape_i):
            continue
        integer = "int" in getattr(output, "dtype", "")
        whole |= (
            isinstance(op, BITWISE)
            or (isinstance(op, BaseSubtensor) and not exact.isdisjoint(node.inputs[1:]))
            or (integer and isinstance(op, scalar.Cast | RNGConsumerOp))
        )
        if integer or isinstance(op, DimShuffle | SpecifyShape | Alloc):
            exact.add(output)
    whole = whole and bool(np.all(values == np.round(values.astype(float))))
    dtype = {"b": "bool", "i": "int64", "u": "int64"}.get(values.dtype.kind) if whole else None
    return ColumnType(values.shape[1:], dtype or "float64", whole, bound)


def plain_container(observed: Variable) -> Variable:
    """What is observed, without the casts that PyMC puts around it."""
    while isinstance(op_of(observed), scalar.Cast | SpecifyShape):
        observed = observed.owner.inputs[0]
    return observed
