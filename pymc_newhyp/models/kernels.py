"""A NumPy function for each PyTensor operation.

PyTensor's Python linker runs some operations one element or one draw at a time, and its Numba
linker takes seconds to compile. These kernels run whole arrays and need no compiling. Operations
that are not listed fall back on their own `perform`.
"""

import math
from collections.abc import Callable
from functools import reduce, singledispatch
from typing import Any

import numpy as np
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, FunctionGraph, Op
from pytensor.link.utils import fgraph_to_python
from pytensor.scalar import basic as scalar
from pytensor.scalar.math import Log1mexp, Softplus
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.subtensor import AdvancedIncSubtensor
from pytensor.tensor.utils import import_func_from_string

Kernel = Callable[..., Any]
SHORT_AXIS = 8


def link(graph: FunctionGraph) -> Kernel:
    """A function from the graph's inputs to the tuple of its outputs."""
    return fgraph_to_python(graph, lambda op, node, **_: kernel(op, node), fgraph_name="program")


@singledispatch
def kernel(op: Op, node: Apply) -> Kernel:
    return _performed(op, node)


def _performed(op: Op, node: Apply) -> Kernel:
    op.prepare_node(node, None, None, "py")

    def perform(*inputs: Any) -> Any:
        # `perform` copies a generator instead of advancing it, so each call needs a new one.
        arguments = [x.spawn(1)[0] if isinstance(x, np.random.Generator) else x for x in inputs]
        results: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, arguments, results)
        return results[0][0] if len(results) == 1 else [result[0] for result in results]

    return perform


@kernel.register(OpFromGraph)
def _inner_graph(op: OpFromGraph, node: Apply) -> Kernel:
    inner = link(op.fgraph)
    return inner if len(node.outputs) > 1 else lambda *inputs: inner(*inputs)[0]


@kernel.register(RandomVariable)
def _random(op: RandomVariable, node: Apply) -> Kernel:
    def draw(rng: np.random.Generator, size: Any, *parameters: Any) -> Any:
        shape = None if size is None else tuple(size)
        return rng, np.asarray(op.rng_fn(rng, *parameters, shape), node.outputs[1].dtype)

    return draw


@kernel.register(DimShuffle)
def _shuffle(op: DimShuffle, node: Apply) -> Kernel:
    order = [*op.shuffle, *op.drop]
    index = (*(None if axis == "x" else slice(None) for axis in op.new_order), *[0] * len(op.drop))
    return lambda x: np.asarray(x).transpose(order)[(*index, ...)]


def _switch(condition: Any, first: Any, second: Any) -> Any:
    # Most conditions check a parameter or an outcome, and hold throughout.
    held = np.count_nonzero(condition)
    if held in (0, np.size(condition)):
        chosen = first if held else second
        if np.shape(chosen) == np.broadcast(condition, first, second).shape:
            return chosen
    return np.where(condition, first, second)


def _softplus(x: Any) -> Any:
    return np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))


def _log1mexp(x: Any) -> Any:
    return np.where(x < -math.log(2), np.log1p(-np.exp(x)), np.log(-np.expm1(x)))


def _chained(ufunc: np.ufunc) -> Kernel:
    # Small operands first, so that few operations run at full size.
    return lambda *operands: reduce(ufunc, sorted(operands, key=np.size))


SCALAR_KERNELS: dict[type, Kernel] = {
    scalar.Add: _chained(np.add),
    scalar.Mul: _chained(np.multiply),
    scalar.Switch: _switch,
    scalar.Clip: np.clip,
    scalar.Cast: np.asarray,
    scalar.Identity: np.asarray,
    scalar.Second: lambda shape, value: np.broadcast_arrays(shape, value)[1],
    Softplus: _softplus,
    Log1mexp: _log1mexp,
}


def _array_function(op: scalar.ScalarOp) -> Kernel | None:
    if type(op) in SCALAR_KERNELS or not getattr(op, "nfunc_spec", None):
        return SCALAR_KERNELS.get(type(op))
    return import_func_from_string(op.nfunc_spec[0])


@kernel.register(Elemwise)
def _elementwise(op: Elemwise, node: Apply) -> Kernel:
    function = _array_function(op.scalar_op)
    if function is None:
        return _performed(op, node)
    dtype = node.outputs[0].dtype
    if dtype.startswith("float") and not isinstance(op.scalar_op, scalar.Switch):
        # NumPy would take the log of an int8 constant in half precision.
        if any(x.dtype != dtype for x in node.inputs):
            return lambda *inputs: np.asarray(function(*[np.asarray(x, dtype) for x in inputs]))
    return lambda *inputs: np.asarray(function(*inputs), dtype)


@kernel.register(CAReduce)
def _reduction(op: CAReduce, node: Apply) -> Kernel:
    general = _performed(op, node)
    if op.axis != (node.inputs[0].ndim - 1,) or node.inputs[0].dtype != node.outputs[0].dtype:
        return general
    combine = _array_function(op.scalar_op)

    def over_last_axis(x: np.ndarray) -> np.ndarray:
        # NumPy is slow along a short last axis, where mixture components and categories sit.
        if combine is None or not 0 < x.shape[-1] <= SHORT_AXIS:
            return general(x)
        return reduce(combine, [x[..., position] for position in range(x.shape[-1])])

    return over_last_axis


def _matmul(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    # One large product is much faster than a small one for each draw.
    if left.ndim == 3 and len(right) == 1:
        return np.tensordot(left, right[0], 1)
    if left.ndim == 3 and len(left) == 1:
        return np.tensordot(right.swapaxes(1, 2), left[0].T, 1).swapaxes(1, 2)
    return left @ right


@kernel.register(Blockwise)
def _blockwise(op: Blockwise, node: Apply) -> Kernel:
    core = op.core_op
    if isinstance(core, Dot) and [len(core_dims) for core_dims in op.inputs_sig] == [2, 2]:
        return _matmul
    if isinstance(core, SolveTriangular) and not core.unit_diagonal:
        return lambda matrix, values: _substitute(matrix, values, core.lower, core.b_ndim == 1)
    core_node = op._create_dummy_core_node(node.inputs)
    dtypes = [output.dtype for output in node.outputs]
    return np.vectorize(kernel(core, core_node), otypes=dtypes, signature=op.signature)


def _substitute(matrix: np.ndarray, values: np.ndarray, lower: bool, vector: bool) -> np.ndarray:
    """Solve triangular systems for all draws at once."""
    values = values[..., None] if vector else values
    size = matrix.shape[-1]
    solved: dict[int, np.ndarray] = {}
    for row in range(size) if lower else reversed(range(size)):
        known = sum(matrix[..., row, column, None] * x for column, x in solved.items())
        solved[row] = (values[..., row, :] - known) / matrix[..., row, row, None]
    solution = np.stack([solved[row] for row in range(size)], axis=-2)
    return solution[..., 0] if vector else solution


@kernel.register(AdvancedIncSubtensor)
def _scatter(op: AdvancedIncSubtensor, node: Apply) -> Kernel:
    """Sums by group, the gradient of indexing, as a sparse product instead of `np.add.at`."""
    from scipy.sparse import csc_array

    by_group = (
        tuple(op.idx_list[:2]) == (slice(None), 0)
        and all(entry == slice(None) for entry in op.idx_list[2:])
        and node.inputs[2].ndim == 1
        and node.inputs[2].dtype != "bool"
        and node.inputs[1].ndim == node.inputs[0].ndim
    )
    if op.set_instead_of_inc or op.ignore_duplicates or not by_group:
        return _performed(op, node)

    def add_by_group(base: np.ndarray, values: np.ndarray, groups: np.ndarray) -> np.ndarray:
        rows, levels = len(groups), base.shape[1]
        values = np.broadcast_to(values, (len(base), rows, *base.shape[2:])).swapaxes(0, 1)
        members = csc_array((np.ones(rows), groups % levels, np.arange(rows + 1)), (levels, rows))
        sums = members @ values.reshape(rows, -1)
        return base + sums.reshape(levels, *values.shape[1:]).swapaxes(0, 1)

    return add_by_group
