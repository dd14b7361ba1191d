"""Small tools for reading and rebuilding PyTensor graphs."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.utils import CheckParameterValue
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.ops import FromFunctionOp
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor import TensorType
from pytensor.tensor.basic import MakeVector, ScalarFromTensor
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import All


def op_of(variable: Variable) -> Any:
    """The operation that makes a variable: for an elementwise one, its scalar operation."""
    op = variable.owner.op if variable.owner else None
    return op.scalar_op if isinstance(op, Elemwise) else op


def is_foreign(op: Any) -> bool:
    """Whether an operation runs a user's code, or another library's."""
    return isinstance(op, FromFunctionOp) or not op.__module__.startswith(("pymc.", "pytensor."))


def reads(outputs: Sequence[Variable], stop: Sequence[Variable] = ()) -> set[Variable]:
    """Every variable that `outputs` are computed from, not looking behind those in `stop`."""
    return set(ancestors(outputs, blockers=stop))


def rebuild(
    outputs: Sequence[Variable], swaps: Mapping[Variable, Variable], *, inline: bool = False
) -> list[Variable]:
    """`graph_replace` for replacements that may have another dtype or static shape."""
    new = dict(swaps)
    for node in toposort(outputs, blockers=list(swaps)):
        inputs = [new.get(x, x) for x in node.inputs]
        unbatched = inline and isinstance(node.op, Blockwise) and not node.op.batch_ndim(node)
        op = node.op.core_op if unbatched else node.op
        if isinstance(op, OpFromGraph) and (inline or _is_retyped(node, inputs)):
            inner = dict(zip(op.inner_inputs, inputs, strict=True))
            results = rebuild(op.inner_outputs, inner, inline=True)
        elif inputs != list(node.inputs) or not isinstance(node, Apply):
            # The nodes of an inner graph are frozen, and cannot be shared with another graph.
            results = node.op.make_node(*inputs).outputs
        else:
            continue
        for old, result in zip(node.outputs, results, strict=True):
            new.setdefault(old, result)
    return [new.get(output, output) for output in outputs]


def held_values(graphs: Sequence[Variable]) -> dict[Variable, Variable]:
    """A constant for each container that `graphs` read."""
    return {
        x: pt.constant(x.get_value(), name=x.name)
        for x in reads(graphs)
        if isinstance(x, SharedVariable) and isinstance(x.type, TensorType)
    }


def _is_retyped(node: Apply, inputs: Sequence[Variable]) -> bool:
    """An inner graph takes only the dtypes that it was built for."""
    pairs = zip(node.inputs, inputs, strict=True)
    return any(getattr(old, "dtype", None) != getattr(new, "dtype", None) for old, new in pairs)


def log_density(distribution: Variable, value: Variable) -> Variable:
    """`pm.logp`, which gives a NaN gradient unless it sees an infinite bound as a constant."""
    constants = {
        x: pt.constant(x.owner.inputs[0].data.reshape(x.type.shape))
        for x in distribution.owner.inputs
        if isinstance(op_of(x), DimShuffle)
        and isinstance(x.owner.inputs[0], Constant)
        and x.owner.inputs[0].data.size == 1
    }
    return pm.logp(*rebuild([distribution], constants), value, warn_rvs=False)


def checked_by_row(terms: Sequence[Variable], per_row: Collection[Variable]) -> list[Variable]:
    """Log densities in which a parameter that is invalid at one row rules out only that row."""
    swaps: dict[Variable, Variable] = {}
    for node in toposort(terms):
        if not isinstance(node.op, CheckParameterValue) or not node.op.can_be_replaced_by_ninf:
            continue
        density, *conditions = rebuild(node.inputs, swaps)
        conditions = [part for condition in conditions for part in _conjuncts(condition)]
        varying = [x for x in conditions if x.ndim and not reads([x]).isdisjoint(per_row)]
        if varying and density.ndim:
            for condition in conditions:
                held = condition.all(tuple(range(condition in varying, condition.ndim)))
                density = pt.switch(
                    pt.shape_padright(held, density.ndim - held.ndim), density, -np.inf
                )
            swaps[node.outputs[0]] = density
    return rebuild(terms, swaps)


def _conjuncts(condition: Variable) -> list[Variable]:
    op = op_of(condition)
    if isinstance(op, ScalarFromTensor | MakeVector) or (
        isinstance(op, All) and not condition.ndim
    ):
        return [part for x in condition.owner.inputs for part in _conjuncts(x)]
    return [pt.as_tensor(condition)]
