"""A NumPy function for each PyTensor operation.

PyTensor's Python linker runs some operations one element or one draw at a time, and its Numba
linker takes seconds to compile. These kernels run whole arrays and need no compiling. Operations
that are not listed fall back on their own `perform`.
"""

import math
from functools import partial, reduce, singledispatch
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import Apply, Constant, FunctionGraph, Op
from pytensor.scalar import basic as scalar
from pytensor.scalar.math import Log1mexp, Softplus
from pytensor.tensor import TensorType
from pytensor.tensor.basic import Alloc
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random.basic import BernoulliRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.utils import import_func_from_string

from pymc_newhyp.model.backend.batched import Kernel, over_draws
from pymc_newhyp.model.backend.graphs import rebuild
from pymc_newhyp.model.backend.private import core_node

SHORT_AXIS = 8
# Its module differs between the versions of PyTensor that we support.
IfElse: Any = type(pytensor.ifelse(pt.iscalar(), pt.dscalar(), pt.dscalar()).owner.op)


def link(graph: FunctionGraph) -> Kernel:
    """A function from the graph's inputs to the list of its outputs."""
    nodes = graph.toposort()
    variables = dict.fromkeys([*graph.inputs, *graph.variables, *graph.outputs])
    slots = {variable: slot for slot, variable in enumerate(variables)}
    constants = [x.data if isinstance(x, Constant) else None for x in variables]
    last_use = {x: node for node in nodes for x in node.inputs if x not in graph.outputs}
    steps = [
        (
            kernel(node.op, node),
            [slots[x] for x in node.inputs],
            [slots[x] for x in node.outputs],
            [slots[x] for x in node.inputs if last_use.get(x) is node],
        )
        for node in nodes
    ]
    results = [slots[x] for x in graph.outputs]

    def run(*inputs: Any) -> list[Any]:
        values = [*inputs, *constants[len(inputs) :]]
        for function, sources, targets, finished in steps:
            result = function(*[values[slot] for slot in sources])
            if len(targets) == 1:
                values[targets[0]] = result
            else:
                for slot, value in zip(targets, result, strict=True):
                    values[slot] = value
            # Memory that is freed at once is reused while it is still in the cache.
            for slot in finished:
                values[slot] = None
        return [values[slot] for slot in results]

    return run


@singledispatch
def kernel(op: Op, node: Apply) -> Kernel:
    return performed(op, node)


def _converter(kind: Any) -> Kernel:
    if isinstance(kind, RandomType):
        # `perform` copies a generator instead of advancing it, so each call needs a new one.
        return lambda rng: rng.spawn(1)[0]
    return np.asarray if isinstance(kind, TensorType) else lambda x: x


def performed(op: Op, node: Apply) -> Kernel:
    op.prepare_node(node, None, None, "py")
    converters = [_converter(x.type) for x in node.inputs]

    def perform(*inputs: Any) -> Any:
        arguments = [convert(x) for convert, x in zip(converters, inputs, strict=True)]
        results: list[list[Any]] = [[None] for _ in node.outputs]
        op.perform(node, arguments, results)
        return results[0][0] if len(results) == 1 else tuple(result[0] for result in results)

    return perform


@kernel.register(OpFromGraph)
def _inner_graph(op: OpFromGraph, node: Apply) -> Kernel:
    inputs = [x.type() for x in op.inner_inputs]
    outputs = rebuild(op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True)))
    inner = link(FunctionGraph(inputs, outputs, clone=True))
    if len(node.outputs) > 1:
        return lambda *inputs: tuple(inner(*inputs))
    return lambda *inputs: inner(*inputs)[0]


@kernel.register(Alloc)
def _alloc(op: Alloc, node: Apply) -> Kernel:
    # Its own refuses an axis of draws that happens to have length one.
    return lambda x, *shape: np.broadcast_to(x, tuple(map(int, shape)))


@kernel.register(IfElse)
def _branch(op: Any, node: Apply) -> Kernel:
    def choose(condition: Any, *branches: Any) -> Any:
        chosen = branches[: op.n_outs] if condition else branches[op.n_outs :]
        return chosen if op.n_outs > 1 else chosen[0]

    return choose


def draw_from(op: RandomVariable, rng: np.random.Generator, parameters: Any, size: Any) -> Any:
    if isinstance(op, BernoulliRV) and size and np.all((parameters[0] >= 0) & (parameters[0] <= 1)):
        # SciPy's takes several times as long.
        return rng.random(size) < parameters[0]
    try:
        return op.rng_fn(rng, *parameters, size)
    except TypeError:
        # PyMC lets a number of trials be a float, and NumPy does not.
        whole = [x if np.any(np.mod(x, 1)) else np.asarray(x, "int64") for x in parameters]
        return op.rng_fn(rng, *whole, size)


@kernel.register(RandomVariable)
def _random(op: RandomVariable, node: Apply) -> Kernel:
    def draw(rng: np.random.Generator, size: Any, *parameters: Any) -> Any:
        shape = None if size is None else tuple(size)
        return rng, np.asarray(draw_from(op, rng, parameters, shape), node.outputs[1].dtype)

    return draw


@kernel.register(DimShuffle)
def _shuffle(op: DimShuffle, node: Apply) -> Kernel:
    order = [*op.shuffle, *op.drop]
    index = (*(None if axis == "x" else slice(None) for axis in op.new_order), *[0] * len(op.drop))
    if len(op.new_order) > 2 and "x" in op.new_order[1:-1]:
        # (draws, 1, components): with draws adjacent in memory, NumPy's inner loops stay long.
        return lambda x: np.asarray(x, order="F").transpose(order)[(*index, ...)]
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
    # Within these bounds the plain formula keeps ten digits, in under half the time.
    if np.size(x) > 1000 and x.min() > -12 and x.max() < 700:
        result = np.exp(x)
        return np.log(np.add(result, 1, out=result), out=result)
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
    # Where the bounds cross, as in one-sided censoring, `np.clip` would let the upper one win.
    scalar.Clip: lambda x, low, high: np.where(x < low, low, np.minimum(x, high)),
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
        return performed(op, node)
    dtype = node.outputs[0].dtype
    if isinstance(op.scalar_op, scalar.Add | scalar.Mul) and len(node.inputs) == 2:
        function = np.add if isinstance(op.scalar_op, scalar.Add) else np.multiply
    mixed = any(x.dtype != dtype for x in node.inputs)
    if mixed and "float" in dtype and not isinstance(op.scalar_op, scalar.Switch):
        # NumPy would take the log of an int8 constant in half precision.
        return lambda *inputs: np.asarray(function(*[np.asarray(x, dtype) for x in inputs]))
    if isinstance(function, np.ufunc) and (dtype == "bool" or (dtype == "float64" and not mixed)):
        return function
    return lambda *inputs: np.asarray(function(*inputs), dtype)


@kernel.register(CAReduce)
def _reduction(op: CAReduce, node: Apply) -> Kernel:
    spec = getattr(op.scalar_op, "nfunc_spec", None)
    combine = spec and import_func_from_string(spec[0])
    if not isinstance(combine, np.ufunc) or node.inputs[0].dtype != node.outputs[0].dtype:
        return performed(op, node)
    general = partial(combine.reduce, axis=op.axis)
    if op.axis != (node.inputs[0].ndim - 1,):
        return general

    def over_last_axis(x: np.ndarray) -> np.ndarray:
        # NumPy is slow along a short last axis, where mixture components and categories sit.
        if not 0 < x.shape[-1] <= SHORT_AXIS:
            return general(x)
        return reduce(combine, [x[..., position] for position in range(x.shape[-1])])

    return over_last_axis


@kernel.register(Blockwise)
def _blockwise(op: Blockwise, node: Apply) -> Kernel:
    if isinstance(op.core_op, Dot) and op.batch_ndim(node) > 1:
        return np.matmul
    if op.batch_ndim(node) and (at_once := over_draws(op.core_op, node)):
        return at_once
    core = kernel(op.core_op, core_node(op, node.inputs))
    dtypes = [output.dtype for output in node.outputs]
    return np.vectorize(core, dtypes, signature=op.signature) if op.batch_ndim(node) else core
