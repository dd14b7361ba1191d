"""Limits of size, and checks of the numbers that users pass."""

import math
from numbers import Integral, Real
from typing import Any

import numpy as np

from pymc_newhyp.errors import NewhypError

MAX_DRAWS = 1_000_000
MAX_HYPOTHESES = 2000
MAX_PARAMETERS = 3000
# Numbers in one array that a call returns or keeps: 4 GB.
MAX_VALUES = 500_000_000


def check_count(value: Any, name: str, low: int, high: int) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        raise NewhypError(f"`{name}` must be a whole number from {low} to {high:,}, not {value!r}.")
    return int(value)


def check_number(value: Any, name: str, low: float, high: float) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        raise NewhypError(f"`{name}` must be a number from {low:g} to {high:g}, not {value!r}.")
    return float(value)


def allocate(shape: tuple[int, ...], what: str, dtype: Any = float) -> np.ndarray:
    """An empty array, unless it is too large."""
    size = math.prod(shape)
    message = (
        f"{what} would hold {size:,} numbers, which is more than memory or the limit of "
        f"{MAX_VALUES:,} allows. Ask for fewer draws or fewer rows."
    )
    if size > MAX_VALUES:
        raise NewhypError(message)
    try:
        return np.empty(shape, dtype)
    except MemoryError:
        raise NewhypError(message) from None


def read_seed(random_seed: Any) -> int:
    """A whole number from None, a whole number or a NumPy generator."""
    if isinstance(random_seed, Integral) and int(random_seed) >= 0:
        return int(random_seed)
    if random_seed is None or isinstance(random_seed, np.random.Generator):
        return int(np.random.default_rng(random_seed).integers(2**63))
    raise NewhypError(
        f"`random_seed` must be a whole number that is not negative, or a NumPy Generator, not "
        f"{random_seed!r}."
    )
