"""Operations that PyTensor would run in a loop over draws, as one NumPy call for all.

Every input has draws on its first axis, which has length one if the input is the same for all.
"""

import math
from collections.abc import Callable
from contextlib import suppress
from functools import singledispatch
from typing import Any

import numpy as np
from pytensor.compile.ops import ViewOp
from pytensor.graph import Apply, Op
from pytensor.tensor.basic import Alloc, AllocEmpty, Join, MakeVector, Split
from pytensor.tensor.linalg.constructors import BlockDiagonal
from pytensor.tensor.linalg.decomposition.cholesky import Cholesky
from pytensor.tensor.linalg.solvers.general import Solve
from pytensor.tensor.linalg.solvers.psd import CholeskySolve
from pytensor.tensor.linalg.solvers.triangular import SolveTriangular
from pytensor.tensor.math import Dot
from pytensor.tensor.shape import Reshape
from pytensor.tensor.subtensor import BaseSubtensor, unflatten_index_variables

Kernel = Callable[..., Any]
# Up to this size, a loop over a matrix's entries beats a call for each draw.
SMALL_MATRIX = 4


def over_draws(op: Op, node: Apply) -> Kernel | None:
    """A kernel for `node`, which applies `op` to each draw, if there is one."""
    any_depth = isinstance(op, SolveTriangular | CholeskySolve | Solve | Cholesky)
    return by_operation(op, node) if any_depth or node.op.batch_ndim(node) == 1 else None


@singledispatch
def by_operation(op: Op, node: Apply) -> Kernel | None:
    return None


def _same_for_all(node: Apply, first: int) -> bool:
    """Whether the inputs from `first` on, which are indices or shapes, do not vary by draw."""
    return all(x.type.shape[0] == 1 for x in node.inputs[first:])


def _spread(values: np.ndarray, draws: int, shape: tuple[int, ...]) -> np.ndarray:
    padding = [1] * (len(shape) + 1 - values.ndim)
    return np.broadcast_to(
        values.reshape(len(values), *padding, *values.shape[1:]), (draws, *shape)
    )


def _flat(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), math.prod(values.shape[1:]))


@by_operation.register(ViewOp)
def _view(op: Op, node: Apply) -> Kernel:
    return lambda x: x


@by_operation.register(Alloc)
def _alloc(op: Op, node: Apply) -> Kernel | None:
    if not _same_for_all(node, 1):
        return None
    return lambda x, *shape: _spread(x, len(x), tuple(length[0] for length in shape))


@by_operation.register(AllocEmpty)
def _empty(op: Op, node: Apply) -> Kernel:
    return lambda *shape: np.zeros((1, *(length[0] for length in shape)), op.dtype)


@by_operation.register(Reshape)
def _reshape(op: Op, node: Apply) -> Kernel:
    return lambda x, shape: x.reshape(len(x), *shape[0])


@by_operation.register(MakeVector)
def _stack(op: Op, node: Apply) -> Kernel:
    return lambda *parts: np.stack(np.broadcast_arrays(*parts), axis=1).astype(op.dtype)


@by_operation.register(Join)
def _join(op: Op, node: Apply) -> Kernel:
    def join(*parts: np.ndarray) -> np.ndarray:
        draws = max(map(len, parts))
        return np.concatenate([_spread(x, draws, x.shape[1:]) for x in parts], op.axis + 1)

    return join


@by_operation.register(Split)
def _split(op: Op, node: Apply) -> Kernel | None:
    if len(node.outputs) == 1:
        return None
    return lambda x, sizes: np.split(x, np.cumsum(sizes[0])[:-1], op.axis + 1)


@by_operation.register(BaseSubtensor)
def _index(op: Any, node: Apply) -> Kernel | None:
    """Any indexing, by way of the flat positions that it picks."""
    writes = hasattr(op, "set_instead_of_inc")
    if not writes and not _same_for_all(node, 1):
        return _gather(op, node)
    if not _same_for_all(node, 1 + writes) or getattr(op, "ignore_duplicates", False):
        return None

    def pick(shape: tuple[int, ...], indices: tuple[np.ndarray, ...]) -> np.ndarray:
        index = unflatten_index_variables([x[0] for x in indices], op.idx_list)
        return np.asarray(np.arange(math.prod(shape)).reshape(shape)[index])

    def read(x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        return _flat(x).take(pick(x.shape[1:], indices), axis=1)

    def write(x: np.ndarray, values: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        draws, shape, positions = max(len(x), len(values)), x.shape[1:], pick(x.shape[1:], indices)
        result = _flat(_spread(x, draws, shape).copy())
        values, positions = _flat(_spread(values, draws, positions.shape)), positions.ravel()
        if op.set_instead_of_inc:
            result[:, positions] = values
        else:
            # Sums by group, the gradient of indexing; `np.add.at` is many times slower.
            cells = np.arange(draws)[:, None] * result.shape[1] + positions
            sums = np.bincount(cells.ravel(), values.ravel(), result.size)
            result += sums.reshape(result.shape).astype(result.dtype, copy=False)
        return result.reshape(draws, *shape)

    return write if writes else read


def _gather(op: Any, node: Apply) -> Kernel | None:
    """Whole-number indices on the leading axes that differ by draw, as discrete parameters give."""
    if tuple(op.idx_list) != tuple(range(len(node.inputs) - 1)) or not all(
        "int" in x.dtype for x in node.inputs[1:]
    ):
        return None

    def gather(x: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        depth = max(index.ndim for index in indices)
        padded = [
            np.expand_dims(index, tuple(range(1, 1 + depth - index.ndim)))
            for index in (np.arange(len(x)), *indices)
        ]
        beyond = [(i < -n) | (i >= n) for i, n in zip(padded, x.shape, strict=False)]
        if x.dtype.kind != "f" or not any(map(np.any, beyond)):
            return x[tuple(padded)]
        # One draw outside a discrete prior's support must not stop the others.
        picked = x[tuple(np.where(out, 0, i) for i, out in zip(padded, beyond, strict=True))]
        picked[np.any(np.broadcast_arrays(*beyond), axis=0)] = np.nan
        return picked

    return gather


@by_operation.register(Dot)
def _product(op: Op, node: Apply) -> Kernel | None:
    def product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
        # One large product is much faster than a small one for each draw.
        if len(right) == 1:
            stacked = left.reshape(math.prod(left.shape[:2]), left.shape[2])
            return (stacked @ right[0]).reshape(*left.shape[:2], right.shape[2])
        if len(left) == 1:
            return product(right.swapaxes(1, 2), left.swapaxes(1, 2)).swapaxes(1, 2)
        return left @ right

    return product if all(x.ndim == 3 for x in node.inputs) else None


def _substituted(matrix: np.ndarray, values: np.ndarray, lower: bool) -> np.ndarray:
    size, batch = matrix.shape[-1], np.broadcast_shapes(matrix.shape[:-2], values.shape[:-2])
    solution = np.empty((*batch, *values.shape[-2:]))
    for row in range(size) if lower else reversed(range(size)):
        done = slice(row) if lower else slice(row + 1, size)
        if size > SMALL_MATRIX:
            known = (matrix[..., row, None, done] @ solution[..., done, :])[..., 0, :]
        else:
            known = sum(matrix[..., row, j, None] * solution[..., j, :] for j in range(size)[done])
        solution[..., row, :] = (values[..., row, :] - known) / matrix[..., row, row, None]
    return solution


@by_operation.register(SolveTriangular | CholeskySolve | Solve)
def _solve(op: Any, node: Apply) -> Kernel | None:
    def solve(matrix: np.ndarray, values: np.ndarray) -> np.ndarray:
        values = values[..., None] if op.b_ndim == 1 else values
        if isinstance(op, Solve):
            values = np.linalg.solve(matrix, values)
        elif isinstance(op, CholeskySolve):
            lower = matrix if op.lower else matrix.mT
            values = _substituted(lower.mT, _substituted(lower, values, True), False)
        else:
            values = _substituted(matrix, values, op.lower)
        return values[..., 0] if op.b_ndim == 1 else values

    special = getattr(op, "assume_a", "gen") not in ("gen", "general")
    return None if special or getattr(op, "unit_diagonal", False) else solve


@by_operation.register(BlockDiagonal)
def _block_diagonal(op: Any, node: Apply) -> Kernel:
    def join(*blocks: np.ndarray) -> np.ndarray:
        ends = np.cumsum([(0, 0), *(x.shape[1:] for x in blocks)], axis=0)
        whole = np.zeros((max(map(len, blocks)), *ends[-1]), node.outputs[0].dtype)
        for block, start, stop in zip(blocks, ends, ends[1:], strict=False):
            whole[:, *map(slice, start, stop)] = block
        return whole

    return join


@by_operation.register(Cholesky)
def _cholesky(op: Any, node: Apply) -> Kernel | None:
    def factorise(matrix: np.ndarray) -> np.ndarray:
        if matrix.shape[-1] > SMALL_MATRIX:
            with suppress(np.linalg.LinAlgError):
                return np.linalg.cholesky(matrix)
        # NumPy's raises for all draws if one of them is not positive definite.
        factor = np.zeros(matrix.shape)
        for j in range(matrix.shape[-1]):
            rest = matrix[..., j:, j] - (factor[..., j:, :j] * factor[..., j, None, :j]).sum(-1)
            factor[..., j:, j] = rest / np.sqrt(rest[..., :1])
        return factor

    return factorise if op.lower else None
