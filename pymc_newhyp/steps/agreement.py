"""Checks that hypotheses speak of the same rows. Scores of different things cannot be compared."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.hypothesis import Bound
from pymc_newhyp.models.structure import Outcome
from pymc_newhyp.rows import Rows, is_standardised, same_values

ONE_SCALE = (
    "To compare a model of log(y) with one of y, observe y in both, with pm.LogNormal or with a "
    "pm.CustomDist that applies the transform."
)


def difference(first: Rows, second: Rows) -> str | None:
    """Where two sets of outcomes first differ, if they do."""
    if first.count != second.count:
        return f"{first.count} rows against {second.count}"
    for name, values in first.columns.items():
        others = second.columns[name]
        if values.shape != others.shape:
            return f"{name!r} has shape {values.shape} against {others.shape}"
        if not same_values(values, others):
            row = np.argwhere(~np.isclose(values, others, rtol=2e-7, atol=0))[0, 0]
            return f"row {row} of {name!r} is {values[row]} against {others[row]}"
    return None


def common_outcomes(
    bound_rows: Mapping[str, tuple[Bound, Rows]], outcomes: Sequence[Outcome]
) -> Rows:
    """The outcomes in each hypothesis's rows, if they are the same and are scored the same way."""
    found = {}
    for name, (bound, rows) in bound_rows.items():
        with about(name):
            found[name] = bound.outcomes_in(rows, outcomes)
    (first, reference), *others = found.items()
    for name, values in others:
        if where := difference(values, reference):
            raise NewhypError(
                f"Hypotheses {name!r} and {first!r} have different outcomes: {where}. All must "
                f"have the same outcomes, in the same order. {ONE_SCALE}"
            )
    check_measures(bound_rows, outcomes)
    return reference


def check_measures(
    bound_rows: Mapping[str, tuple[Bound, Rows | None]], outcomes: Sequence[Outcome]
) -> None:
    """Refuse a probability against a density: their ratio depends on the outcome's units."""
    for outcome in outcomes if len(bound_rows) > 1 else ():
        masses, joint = {}, False
        for name, (bound, rows) in bound_rows.items():
            # A Potential does not say whether its outcome is a count.
            if bound.compiled.outcomes or not outcome.discrete:
                with about(name):
                    column = bound.outcome_columns(outcomes)[outcome.name]
                    masses[name] = bound.compiled.is_mass(column, rows)
                joint |= bool(bound.compiled.structure.joint)
        masses = {name: bool(np.any(mass)) if joint else mass for name, mass in masses.items()}
        for (first, reference), (name, mass) in pairwise(masses.items()):
            if mass is not reference and np.any(differs := np.not_equal(mass, reference)):
                where = f" in row {np.argwhere(differs)[0, 0]}" if differs.ndim else ""
                raise NewhypError(
                    f"Of hypotheses {name!r} and {first!r}, one gives {outcome.name!r} a "
                    f"probability mass{where} and the other a density, which cannot be compared. "
                    "Make both discrete, both continuous, or give both the same point masses and "
                    "censoring. A discrete pm.CustomDist needs dtype='int64', or a `dist=` that "
                    "returns integers."
                )


def clash(bound: Bound, rows: Rows, others: Mapping[str, tuple[Bound, Rows]]) -> str:
    """Why a model cannot share batches with `others`, which hold the same rows; else empty."""
    for name, (other, theirs) in others.items():
        if bound.prepare or other.prepare:
            continue
        for column in bound.compiled.inputs:
            if column in theirs.columns and not same_values(
                rows.columns[column], theirs.columns[column]
            ):
                return (
                    f"its container {column!r} holds other values than that of {name!r} for the "
                    "same rows, so one column cannot feed both. Rename one container, or compute "
                    "it in `Hypothesis(model, prepare=...)`."
                )
    return ""


def check_same_meaning(bound: Bound, rows: Rows, outcomes: Sequence[Outcome]) -> None:
    """Refuse `rows` that are the ones a model holds, but with a column on another scale.

    `rows` has the outcomes, and those of the model's inputs that are known for them.
    """
    if rows.count != bound.held.count:
        return
    held = {name: x for name, x in bound.held.columns.items() if name in rows.columns}
    observed = set(bound.outcome_columns(outcomes).values())
    changed = {name for name, x in held.items() if not same_values(x, rows.columns[name])}
    recoded = [
        name for name in held if name in changed and _is_recoding(held[name], rows.columns[name])
    ]
    # A time rises in every batch, and a design comes again, so it takes more to tie the rows.
    tied = any(_is_shuffled(x) and name not in changed for name, x in held.items())
    same_outcomes = observed.isdisjoint(changed) and any(
        np.ptp(held[n]) for n in observed if recoded
    )
    for name in recoded:
        if name in observed:
            same_rows, fix = tied or _is_shuffled(held[name]), ONE_SCALE
        else:
            same_rows = same_outcomes or (_is_shuffled(held[name]) and _is_untied(held[name]))
            fix = "Transform it in `Hypothesis(model, prepare=...)`."
        if same_rows:
            raise NewhypError(
                f"it was built on these rows, but holds a transform of {name!r} in place of the "
                f"values that the other hypotheses get. {fix}"
            )


def check_same_scale(bound: Bound, rows: Rows, earlier: Rows) -> None:
    """Refuse a column that the model holds standardised, and that now comes on another scale."""
    for name in bound.standardised:
        held, values = bound.held.columns[name], rows.columns[name]
        afresh = is_standardised(values) and not same_values(np.sort(values), np.sort(held))
        reach = max(
            np.abs(held).max(), np.abs(earlier.columns.get(name, held)[-100:]).max(initial=0)
        )
        if afresh or (rows.count and np.median(np.abs(values)) > 5 * reach):
            how = "by their own mean and spread" if afresh else "not at all, it seems"
            raise NewhypError(
                f"its container {name!r} was standardised on the rows it holds, and these rows "
                f"{how}. Scale every batch by the same two numbers, or do so in "
                "`Hypothesis(model, prepare=...)`."
            )


def _is_recoding(first: np.ndarray, second: np.ndarray) -> bool:
    """Whether one column is a strictly monotone function of the other."""
    if first.ndim != 1 or len(first) < 12 or first.min() == first.max():
        return False
    ranks = pd.Series(first).rank().to_numpy()
    return any(np.array_equal(ranks, pd.Series(x).rank()) for x in (second * 1.0, second * -1.0))


def _is_shuffled(values: np.ndarray) -> bool:
    """Whether a column is in no order that another batch would share by design."""
    if values.ndim != 1:
        return False
    signs = np.sign(np.diff(np.nan_to_num(values.astype(float)).clip(-1e300, 1e300)))
    turns = np.count_nonzero(np.diff(signs[signs != 0]))
    return int(turns) >= (6 if _is_untied(values) else 15)


def _is_untied(values: np.ndarray) -> bool:
    return len(np.unique(values)) > 0.9 * len(values)
