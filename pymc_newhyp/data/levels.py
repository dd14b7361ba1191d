"""Find the rows that a model cannot take because of a level, such as a group that it lacks."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from pymc_newhyp.errors import NewhypError

MAX_LEVELS_TRIED = 300


def takeable(
    count: int, keys: Iterable[np.ndarray], attempt: Callable[[np.ndarray], Any]
) -> np.ndarray:
    """Whether each row has, in all the columns `keys`, levels on which `attempt` does not raise."""

    def passes(rows: np.ndarray) -> bool:
        with suppress(NewhypError):
            attempt(rows)
            return True
        return False

    taken = np.ones(count, bool)
    if not count or passes(np.arange(count)):
        return taken
    for key in keys:
        codes = pd.factorize(key)[0] if key.ndim == 1 else np.zeros(0, int)
        if 0 < codes.max(initial=0) < MAX_LEVELS_TRIED:
            for code in np.unique(codes[taken]):
                # Another column may be to blame for one row.
                rows = np.flatnonzero(taken & (codes == code))
                if not any(passes(rows[[place]]) for place in {0, len(rows) // 2, len(rows) - 1}):
                    taken[rows] = False
    # If no row passes, the trouble is not one of levels.
    return taken if taken.any() else ~taken
