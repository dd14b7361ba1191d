"""Turn a PyTensor graph about one parameter value into a NumPy function of many."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import FunctionGraph, Variable, node_rewriter, rewrite_graph, vectorize_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as scalar
from pytensor.scalar.math import Sigmoid
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.math import Dot

from pymc_newhyp.models.kernels import link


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
        elif inputs != list(node.inputs):
            results = node.op.make_node(*inputs).outputs
        else:
            continue
        for old, result in zip(node.outputs, results, strict=True):
            new.setdefault(old, result)
    return [new.get(output, output) for output in outputs]


def _simplify(outputs: Sequence[Variable], *stages: str) -> list[Variable]:
    # On a copy that keeps the inputs, because other programs share these graphs.
    graph = FunctionGraph(outputs=list(outputs), clone=True, copy_inputs=False, copy_orphans=False)
    return list(rewrite_graph(graph, include=stages).outputs)


def stabilise(outputs: Sequence[Variable]) -> list[Variable]:
    """Make a log density numerically safe, and minus infinity where a parameter is invalid."""
    return _simplify(outputs, "local_check_parameter_to_ninf_switch", "canonicalize", "stabilize")


@node_rewriter([Elemwise])
def _share_branches(graph: FunctionGraph, node: Any) -> list[Variable] | None:
    """switch(c, f(a), f(b)) -> f(switch(c, a, b)), which halves the cost of a Bernoulli."""
    if not isinstance(node.op.scalar_op, scalar.Switch):
        return None
    condition, first, second = node.inputs
    function = op_of(first)
    if not (isinstance(function, scalar.UnaryScalarOp) and function == op_of(second)):
        return None
    inner = pt.switch(condition, *first.owner.inputs, *second.owner.inputs)
    shared = (_share_branches.transform(graph, inner.owner) or [inner])[0]
    result = first.owner.op(shared)
    return [result] if result.type == node.outputs[0].type else None


@node_rewriter([Elemwise])
def _skip_sure_checks(graph: FunctionGraph, node: Any) -> list[Variable] | None:
    """A sigmoid is within [0, 1], so checking it need not compute it."""
    if not (len(node.inputs) == 2 and isinstance(op_of(node.inputs[0]), Sigmoid)):
        return None
    bound = {scalar.LE: 1, scalar.GE: 0}.get(type(node.op.scalar_op))
    if bound is None or not np.all(getattr(node.inputs[1], "data", np.nan) == bound):
        return None
    logit = node.inputs[0].owner.inputs[0]
    result = pt.eq(logit, logit)
    return [result] if result.type == node.outputs[0].type else None


@node_rewriter([CheckAndRaise])
def _drop_assertions(graph: FunctionGraph, node: Any) -> list[Variable] | None:
    """One bad draw must not stop the others. Where it matters, the density is NaN there."""
    return [node.inputs[0]]


class Program:
    """`outputs` as a function of `batched` inputs, which gain a first axis, and `fixed` ones."""

    def __init__(
        self, outputs: Sequence[Variable], batched: Sequence[Variable], fixed: Sequence[Variable]
    ) -> None:
        outputs = rebuild(outputs, {}, inline=True)
        graph = FunctionGraph([*batched, *fixed], outputs, clone=True)
        in2out(_share_branches, _skip_sure_checks, _drop_assertions).rewrite(graph)
        single, fixed = graph.inputs[: len(batched)], graph.inputs[len(batched) :]
        many = [pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in single]
        results = vectorize_graph(graph.outputs, dict(zip(single, many, strict=True)))
        if any(_loops_over_draws(node.op) for node in toposort(results)):
            results = _simplify(results, "canonicalize", "specialize")
        self._core_ndims = [output.ndim for output in outputs]
        self._run = link(FunctionGraph([*many, *fixed], results, clone=True))

    def __call__(
        self, draws: int, batched: Sequence[np.ndarray], fixed: Sequence[np.ndarray] = ()
    ) -> list[np.ndarray]:
        """Each output, with `draws` entries on its first axis."""
        with np.errstate(all="ignore"):
            results = self._run(*batched, *fixed)
        return [
            result
            if np.ndim(result) > ndim and len(result) == draws
            else np.broadcast_to(result, (draws, *np.shape(result)[np.ndim(result) - ndim :]))
            for result, ndim in zip(results, self._core_ndims, strict=True)
        ]


def _loops_over_draws(op: Any) -> bool:
    return isinstance(op, Blockwise) and not isinstance(op.core_op, Dot)


def evaluate(outputs: Sequence[Variable]) -> list[np.ndarray]:
    """The values of graphs that have no inputs."""
    return [np.array(result[0]) for result in Program(outputs, [], [])(1, [])]
