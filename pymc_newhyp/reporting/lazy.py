"""Arrays of draws by rows that are computed only when, and as far as, they are read."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from xarray.backends import BackendArray
from xarray.core import indexing

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.parallel import one_thread

VALUES_AT_ONCE = 2**18
# ArviZ makes several copies of what it reads.
MAX_READ = 100_000_000

# From a run of draws and some positions on the next axis, to the values there.
Compute = Callable[[slice, np.ndarray], np.ndarray]


def lazy_draws(name: str, shape: tuple[int, ...], dtype: Any, compute: Compute) -> Any:
    """Data for an xarray variable of `shape`: chain, draw and at least one more axis.

    `compute` is always asked for the same runs of draws, so it may seed a generator from them.
    """
    array: Any = indexing.LazilyIndexedArray(_Draws(name, shape, np.dtype(dtype), compute))
    return indexing.MemoryCachedArray(indexing.CopyOnWriteArray(array))


class _Draws(BackendArray):
    def __init__(
        self, name: str, shape: tuple[int, ...], dtype: np.dtype, compute: Compute
    ) -> None:
        self.name, self.shape, self.dtype, self.compute = name, shape, dtype, compute

    def __getitem__(self, key: indexing.ExplicitIndexer) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read)

    def _read(self, key: tuple[Any, ...]) -> np.ndarray:
        picks = [np.arange(length)[part] for length, part in zip(self.shape, key, strict=True)]
        chains, draws, rows, *others = (np.atleast_1d(pick) for pick in picks)
        shape = [length for pick in picks for length in pick.shape]
        if math.prod(shape) > MAX_READ:
            raise NewhypError(
                f"Reading that much of {self.name!r} would take {math.prod(shape):,} numbers, and "
                f"the limit is {MAX_READ:,}. Select fewer rows or draws first, as in "
                "`idata.isel(draw=slice(100), missing_dims='ignore')`."
            )
        wanted = np.add.outer(chains * self.shape[1], draws).ravel()
        values = np.empty((len(wanted), len(rows), *map(len, others)), self.dtype)
        step = max(1, VALUES_AT_ONCE // max(1, math.prod(self.shape[2:])))
        with one_thread():
            for start in np.unique(wanted // step) * step if values.size else ():
                slots = np.flatnonzero((start <= wanted) & (wanted < start + step))
                part = self.compute(slice(start, start + step), rows)[wanted[slots] - start]
                for axis, pick in enumerate(others, 2):
                    part = part.take(pick, axis)
                values[slots] = part
        return values.reshape(shape)

    def __deepcopy__(self, memo: Any) -> "_Draws":
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickled tree holds numbers, and no model."""
        return indexing.NumpyIndexingAdapter, (self._read((slice(None),) * len(self.shape)),)
