"""Checks that hypotheses speak of the same outcomes. Scores of different things do not compare."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from pymc_newhyp.data import guard
from pymc_newhyp.data.columns import first_difference
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Factoring, Outcome
from pymc_newhyp.model.reader import Reader

ONE_SCALE = (
    "To compare a model of log(y) with one of y, give it as a function of the rows, or observe y "
    "in both, with pm.LogNormal or with a pm.CustomDist that applies the transform."
)
SAME_CODES = "Code labels alike in all; in Bambi, `answer[yes] ~ x` chooses the one that is 1."


def difference(first: Rows, second: Rows) -> str:
    """Where two sets of outcomes first differ; else empty."""
    if first.count != second.count:
        return f"{first.count} rows against {second.count}"
    for name, values in first.columns.items():
        if values.shape != (other := second.columns[name]).shape:
            return f"{name!r} has shape {values.shape} against {other.shape}"
        if where := first_difference(values, other):
            return f"{name!r} is {where}"
    return ""


def common_outcomes(rows_of: Mapping[str, tuple[Model, Rows]], outcomes: Sequence[Outcome]) -> Rows:
    """The outcomes in each hypothesis's rows, if they are the same and are scored the same way."""
    found = {}
    for name, (model, rows) in rows_of.items():
        with about(name):
            found[name] = model.outcomes_in(rows, outcomes)
    (first, reference), *others = found.items()
    for name, values in others:
        if where := difference(values, reference):
            fix = SAME_CODES if all(outcome.discrete for outcome in outcomes) else ONE_SCALE
            raise NewhypError(
                f"Hypotheses {name!r} and {first!r} have different outcomes: {where}. All must "
                f"have the same outcomes, in the same order. {fix}"
            )
    check_measures(rows_of, outcomes)
    return reference


def held_outcomes(readers: Mapping[str, Reader], outcomes: Sequence[Outcome]) -> Rows:
    """The outcomes of starting hypotheses, some of which may be functions that drop rows."""
    dropped = {
        n: x.function.build.placement.skipped if x.function else 0 for n, x in readers.items()
    }
    rest = {
        name: (
            reader.model,
            reader.model.held.take(slice(max(dropped.values()) - dropped[name], None)),
        )
        for name, reader in readers.items()
    }
    common_outcomes(rest, outcomes)
    reader = readers[min(dropped, key=dropped.__getitem__)]
    rows = reader.function.all_outcomes if reader.function else reader.model.held
    return reader.model.outcomes_in(rows, outcomes)


def check_measures(
    rows_of: Mapping[str, tuple[Model, Rows | None]], outcomes: Sequence[Outcome]
) -> None:
    """Refuse a probability against a density: their ratio depends on the outcome's units."""
    for outcome in outcomes if len(rows_of) > 1 else ():
        masses = {}
        for name, (model, rows) in rows_of.items():
            # A Potential does not say whether its outcome is a count.
            if model.outcomes or not outcome.discrete:
                with about(name):
                    column = model.outcome_columns(outcomes)[outcome.name]
                    masses[name] = model.is_mass(column, rows)
        if any(model.factoring is Factoring.JOINT for model, _ in rows_of.values()):
            masses = {name: bool(np.any(mass)) for name, mass in masses.items()}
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


def check_not_transformed(
    model: Model, first: int, rows: Rows, outcomes: Sequence[Outcome]
) -> None:
    """Refuse a model whose rows from `first` on are these `rows`, with a column transformed."""
    held = model.held.take(slice(first, first + rows.count))
    if not held.count:
        return
    observed, given = model.outcome_columns(outcomes).values(), rows.take(slice(held.count))
    if name := guard.transformed_column(held.columns, given.columns, observed):
        fix = (
            ONE_SCALE
            if name in observed
            else "Give it as a function of the rows, or use `Hypothesis(model, prepare=...)`."
        )
        raise NewhypError(
            f"it was built on these rows, but holds a transform of {name!r} in place of the values "
            f"that the ensemble gets. {fix}"
        )


def position(held: Rows, seen: Rows) -> int | None:
    """The row of the outcomes `seen` at which those `held` start, if they do so just once.

    A model may also hold all the rows seen, and more that have yet to come.
    """
    if not (held.count and seen.count and held.columns):
        return None
    if not difference(held.take(slice(seen.count)), seen):
        return 0
    own, every = (next(iter(x.columns.values())).reshape(x.count, -1)[:, 0] for x in (held, seen))
    starts = np.arange((seen.count - held.count + 1) * guard.is_distinctive(own))
    for offset, value in enumerate(own[:200]):
        starts = starts[np.isclose(every[starts + offset], value, rtol=2e-7, atol=0)]
    if len(starts) != 1 or difference(held, seen.take(slice(starts[0], starts[0] + held.count))):
        return None
    return int(starts[0])
