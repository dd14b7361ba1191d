"""Small tools for reading and rebuilding PyTensor graphs."""

from collections.abc import Mapping, Sequence
from typing import Any

import pymc as pm
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import DimShuffle, Elemwise


def op_of(variable: Variable) -> Any:
    """The operation that makes a variable: for an elementwise one, its scalar operation."""
    op = variable.owner.op if variable.owner else None
    return op.scalar_op if isinstance(op, Elemwise) else op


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
        if inline and isinstance(node.op, OpFromGraph):
            inner = dict(zip(node.op.inner_inputs, inputs, strict=True))
            results = rebuild(node.op.inner_outputs, inner, inline=True)
        elif inputs != list(node.inputs) or not isinstance(node, Apply):
            # The nodes of an inner graph are frozen, and cannot be shared with another graph.
            results = node.op.make_node(*inputs).outputs
        else:
            continue
        for old, result in zip(node.outputs, results, strict=True):
            new.setdefault(old, result)
    return [new.get(output, output) for output in outputs]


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
