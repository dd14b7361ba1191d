"""Notice a column that reaches a model on another scale than the model was built on.

A transform done before `pm.Data` leaves no trace in the graph. Where the user has handed over the
table, containers are simply compared with it, and nothing here is needed. Otherwise two things can
give it away: a container with a mean of exactly zero or the like, and rows that come twice.
"""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd
from scipy import special

from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.columns import first_difference
from pymc_newhyp.errors import NewhypError

# Rows that have passed, after which a column may drift.
ENOUGH_PASSED = 100
# The chance of refusing rows like the first ones, for each column and batch until then.
FALSE_ALARM = 1e-4
# A multiple of the largest value so far.
FAR_OFF = 5.0
ROUNDING = 1e-7


def _by_column(values: np.ndarray) -> np.ndarray:
    return values.reshape(len(values), -1).T.astype(float)


def rescaling(values: np.ndarray) -> str:
    """What one column of numbers seems to have had done to it, by its own statistics."""
    if len(values) < 4 or not np.abs(values).max() < 1e150 or not (spread := values.std()):
        return ""
    spreads = np.array([spread, values.std(ddof=1)])
    varied = len(np.unique(values[:1000])) >= 8
    scaled = varied and np.isclose(spreads[:, None], [1, 0.5], rtol=ROUNDING, atol=0).any()
    if abs(values.mean()) < ROUNDING * spread:
        return "standardised" if scaled else "centred"
    return "scaled" if scaled or (varied and np.abs(values).max() == 1) else ""


def looks_rescaled(values: np.ndarray) -> bool:
    numbers = values.dtype.kind == "f" and len(values) > 0
    return numbers and any(map(rescaling, _by_column(values)))


def check_constants(constants: Mapping[str, np.ndarray], batch: Batch) -> None:
    """Refuse a column that a container of one number would ignore."""
    for name, value in constants.items():
        if name in batch and value.size == 1 and np.any(batch[name] != value.item()):
            raise NewhypError(
                f"its container {name!r} holds one value for all its rows, so it cannot take the "
                "column of that name. Give it one value for each row, or rename it if it means "
                "something else."
            )


def check_scale(
    name: str, held: np.ndarray, passed: np.ndarray, count: int, new: np.ndarray
) -> None:
    """Refuse `new` values for a container that `looks_rescaled`, unless they are on its scale.

    It was built on `held`, and has since taken `count` rows, whose values `passed` has if known.
    """
    if not len(new) or pd.isna(new).any():
        return
    passed, settled = passed[-ENOUGH_PASSED:], count >= ENOUGH_PASSED
    later = _by_column(np.concatenate([passed.reshape(-1, *new.shape[1:]), new]))
    for own, since, values in zip(_by_column(held), later, _by_column(new), strict=True):
        if not (how := rescaling(own)) or np.isin(values, own).all():
            continue
        reach = np.abs(np.r_[own, since[: len(passed)]]).max()
        far = np.median(np.abs(values)) > FAR_OFF * reach and (len(passed) or not settled)
        if far or not (settled or _continues(own, since, values)):
            raise NewhypError(
                f"its {name!r} seems to have been {how} on the rows it holds, and these rows do "
                "not look as if they were, by the same numbers. If they are raw, give the model as "
                "a function of the rows, or transform them in `Hypothesis(model, prepare=...)`. If "
                "they are on its scale, say so by passing the rows it holds as `data=`, or by a "
                "`prepare` that returns the column as it is."
            )


def _continues(held: np.ndarray, since: np.ndarray, new: np.ndarray) -> bool:
    """Whether values look like more of those held."""
    top = np.abs(held).max()
    if _is_symmetric(held):
        # A design, or a centred count of time, whose raw values would lie on one side.
        return bool(new.min() < 0 or new.max() <= 1.5 * top)
    if top == 1 or _is_symmetric(new):
        return True
    if rescaling(new) in ("centred", "standardised") or _have_fewer_decimals(new, held):
        return False
    spread = held.std(ddof=1)
    shift = abs(since.mean() - held.mean()) / spread / np.sqrt(1 / len(held) + 1 / len(since))
    # Heavy tails move a spread by far more than chance would under a normal.
    alike = min(len(held), len(since)) < 20 or 1 / 3 < since.std() / spread < 3
    return bool(alike and 2 * special.stdtr(len(held) - 1, -shift) > FALSE_ALARM)


def _is_symmetric(values: np.ndarray) -> bool:
    ordered = np.sort(values)
    return bool(np.all(np.abs(ordered + ordered[::-1]) <= ROUNDING * np.abs(values).max()))


def _have_fewer_decimals(new: np.ndarray, held: np.ndarray) -> bool:
    """Measurements have few decimals, and their rescaled values have more."""
    for decimals in range(6):
        short, own = (np.abs(x - x.round(decimals)) <= 1e-12 * np.abs(x) for x in (new, held))
        if short.all():
            return not own.any()
    return False


def transformed_column(
    held: Mapping[str, np.ndarray], given: Mapping[str, np.ndarray], outcomes: Collection[str]
) -> str | None:
    """A column that differs between two sets of rows which are otherwise plainly the same."""
    shared = [name for name in held if name in given]
    changed = [name for name in shared if first_difference(held[name], given[name])]
    same = [name for name in shared if name not in changed]
    if changed and set(outcomes) <= set(same) and any(is_distinctive(held[n]) for n in outcomes):
        return changed[0]
    # A time rises in every batch, and a design comes again, so their order proves nothing.
    anchored = any(_is_shuffled(held[name]) for name in same)
    for name in changed:
        values, shuffled = held[name], _is_shuffled(held[name])
        telling = (anchored or shuffled) if name in outcomes else (shuffled and _is_untied(values))
        if telling and _same_order(values, given[name]):
            return name
    return None


def is_distinctive(values: np.ndarray) -> bool:
    """Whether other rows are unlikely to have the same outcomes."""
    levels, changes = len(np.unique(values)), np.count_nonzero(np.diff(values, axis=0))
    return bool(levels > 2 and np.any(values % 1) or changes and changes * np.log2(levels) >= 20)


def _same_order(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether one column is a strictly monotone function of the other."""
    if first.ndim != 1 or len(first) < 12 or first.min() == first.max():
        return False
    ranks = pd.Series(first).rank().to_numpy()
    return any(np.array_equal(ranks, pd.Series(x).rank()) for x in (second * 1.0, second * -1.0))


def _is_shuffled(values: np.ndarray) -> bool:
    signs = np.sign(np.diff(_by_column(values)[0].clip(-1e300, 1e300)))
    return bool(np.count_nonzero(np.diff(signs[signs != 0])) >= (6 if _is_untied(values) else 15))


def _is_untied(values: np.ndarray) -> bool:
    return len(np.unique(values)) > 0.9 * len(values)
