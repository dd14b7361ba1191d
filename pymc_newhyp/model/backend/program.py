"""Turn a PyTensor graph about one parameter value into a NumPy function of many."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import (
    Apply,
    FunctionGraph,
    Op,
    Variable,
    node_rewriter,
    vectorize_graph,
)
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import graph_inputs
from pytensor.raise_op import CheckAndRaise
from pytensor.scalar import basic as scalar
from pytensor.scalar.math import Sigmoid
from pytensor.scan.op import Scan
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import Shape, Shape_i

from pymc_newhyp.errors import EvaluationError, NewhypError, evaluating
from pymc_newhyp.model.backend.batched import Kernel, by_operation
from pymc_newhyp.model.backend.graphs import op_of, rebuild
from pymc_newhyp.model.backend.kernels import kernel, link, performed
from pymc_newhyp.model.backend.loops import is_plain_loop, loop
from pymc_newhyp.model.backend.private import vectorise_as_it_is


@node_rewriter([Elemwise])
def _negation(graph: FunctionGraph, node: Any) -> list[Variable] | None:
    """-1 * x -> -x, so that branches which are both negated can be seen to be."""
    if not isinstance(node.op.scalar_op, scalar.Mul) or len(node.inputs) != 2:
        return None
    if not np.all(getattr(node.inputs[0], "data", 0) == -1) or node.inputs[1].dtype == "bool":
        return None
    result = -node.inputs[1]
    return [result] if result.type == node.outputs[0].type else None


@node_rewriter([Elemwise])
def _share_branches(graph: FunctionGraph, node: Any) -> list[Variable] | None:
    """switch(c, f(a), f(b)) -> f(switch(c, a, b)), which halves the cost of a Bernoulli."""
    if not isinstance(node.op.scalar_op, scalar.Switch):
        return None
    condition, first, second = node.inputs
    function = op_of(first)
    if isinstance(function, scalar.Neg) and first.owner.inputs[0] is second:
        # A sign for each row costs less than a choice for each draw and row.
        signed = second * pt.switch(condition, -1, 1).astype(second.dtype)
        return [signed] if signed.type == node.outputs[0].type else None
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


@node_rewriter([Elemwise])
def _square(graph: FunctionGraph, node: Any) -> list[Variable] | None:
    if isinstance(node.op.scalar_op, scalar.Pow) and np.all(
        getattr(node.inputs[1], "data", 0) == 2
    ):
        result = pt.square(node.inputs[0])
        return [result] if result.type == node.outputs[0].type else None
    return None


@node_rewriter([CheckAndRaise])
def _drop_assertions(graph: FunctionGraph, node: Any) -> list[Variable] | None:
    """One bad draw must not stop the others. Where it matters, the density is NaN there."""
    return [node.inputs[0]]


class _CoreShape(Op):
    """The shape of one draw's value. PyTensor's own would vary by draw, and force loops."""

    __props__ = ("ndim",)

    def __init__(self, ndim: int) -> None:
        self.ndim = ndim

    def make_node(self, x: Variable) -> Apply:
        return Apply(self, [x], [pt.tensor(dtype="int64", shape=(self.ndim,))])

    def perform(self, node: Apply, inputs: Any, outputs: Any) -> None:
        shape = np.shape(inputs[0])
        outputs[0][0] = np.array(shape[len(shape) - self.ndim :], "int64")


@node_rewriter([Shape, Shape_i])
def _share_shapes(graph: FunctionGraph, node: Any) -> list[Variable]:
    (x,) = node.inputs
    while isinstance(op_of(x), scalar.UnaryScalarOp):
        (x,) = x.owner.inputs
    vectorise_as_it_is(_CoreShape)
    shape = _CoreShape(x.ndim)(x)
    return [shape[node.op.i] if isinstance(node.op, Shape_i) else shape]


class Program:
    """`outputs` as a function of `batched` inputs, which gain a first axis, and `fixed` ones."""

    def __init__(
        self, outputs: Sequence[Variable], batched: Sequence[Variable], fixed: Sequence[Variable]
    ) -> None:
        outputs = rebuild(outputs, {}, inline=True)
        if any(isinstance(x.type, RandomType) for x in graph_inputs(outputs)):
            raise NewhypError(
                "its density is random, because it reads a `.dist()` or another random draw that "
                "is not a variable of the model. Give that draw a name, as a free variable."
            )
        with evaluating("reading its graph"):
            graph = FunctionGraph([*batched, *fixed], outputs, clone=True)
            in2out(
                _negation,
                _share_branches,
                _skip_sure_checks,
                _square,
                _drop_assertions,
                _share_shapes,
            ).rewrite(graph)
            single, fixed = graph.inputs[: len(batched)], graph.inputs[len(batched) :]
            many = [pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in single]
            results = vectorize_graph(graph.outputs, dict(zip(single, many, strict=True)))
            self._run = link(FunctionGraph([*many, *fixed], results, clone=True))
        self._core_ndims = [output.ndim for output in outputs]
        self.has_failed = False

    def __call__(
        self, draws: int, batched: Sequence[np.ndarray], fixed: Sequence[np.ndarray] = ()
    ) -> list[np.ndarray]:
        """Each output, with `draws` entries on its first axis."""
        with np.errstate(all="ignore"), evaluating("evaluating its graph"):
            # With larger buffers NumPy copies broadcast operands. `errstate` restores the size.
            np.setbufsize(512)
            results = self._run(*batched, *fixed)
        return [
            result
            if np.ndim(result) > ndim and len(result) == draws
            else np.broadcast_to(result, (draws, *np.shape(result)[np.ndim(result) - ndim :]))
            for result, ndim in zip(results, self._core_ndims, strict=True)
        ]

    def given(self, last: Sequence[np.ndarray]) -> "Program":
        """With these values for its last inputs."""
        program = copy.copy(self)
        program._run = lambda *inputs: self._run(*inputs, *last)
        return program

    def where_defined(
        self,
        draws: int,
        batched: Sequence[np.ndarray],
        fixed: Sequence[np.ndarray],
        shapes: Sequence[tuple[int, ...]],
    ) -> list[np.ndarray]:
        """The outputs, of these `shapes` for each draw, with NaN at a draw where the graph raises.

        A search visits extreme values, where a matrix is singular or an index out of range.
        """
        try:
            return self(draws, batched, fixed)
        except EvaluationError:
            self.has_failed = True
        if draws <= 1:
            return [np.full((draws, *shape), np.nan) for shape in shapes]
        parts = [
            self.where_defined(len(part), [x[part] for x in batched], fixed, shapes)
            for part in np.array_split(np.arange(draws), min(draws, 8))
        ]
        return [np.concatenate(outputs) for outputs in zip(*parts, strict=True)]


def evaluate(outputs: Sequence[Variable]) -> list[np.ndarray]:
    """The values of graphs that have no inputs."""
    return [np.array(result[0]) for result in Program(outputs, [], [])(1, [])]


@by_operation.register(Scan)
def _loop_over_draws(op: Scan, node: Apply) -> Kernel | None:
    varies = [x.type.shape[0] != 1 for x in node.inputs]
    return loop(op, varies, Program) if is_plain_loop(op) and not varies[0] else None


@kernel.register(Scan)
def _loop(op: Scan, node: Apply) -> Kernel:
    if not is_plain_loop(op):
        return performed(op, node)
    run = loop(op, [False] * len(node.inputs), Program)

    def once(*inputs: Any) -> Any:
        results = run(*(np.asarray(x)[None] for x in inputs))
        return tuple(x[0] for x in results) if isinstance(results, tuple) else results[0]

    return once
