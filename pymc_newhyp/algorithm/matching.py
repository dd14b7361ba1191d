"""Match the rows that hypotheses hold with the ensemble's table."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pymc_newhyp.algorithm.state import State
from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.columns import first_difference
from pymc_newhyp.data.rows import Column
from pymc_newhyp.data.stored import as_stored
from pymc_newhyp.data.table import Table
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.layout import Outcome
from pymc_newhyp.model.reader import Reader


def name_outcomes(
    outcomes: Sequence[Outcome], names: Sequence[str], table: Table, needed: bool
) -> tuple[Outcome, ...]:
    """The outcomes with their columns: among the user's `names`, or else by their values.

    A choice among equal columns is `needed` if some model has no other way to its outcomes.
    """
    if names and len(names) != len(outcomes):
        raise NewhypError(
            f"`outcome` must name one column for each of {[o.name for o in outcomes]}."
        )
    if table.handed and (absent := [name for name in names if name not in table.handed]):
        raise NewhypError(f"`outcome` names {absent[0]!r}, but `data` has no such column.")
    named = []
    for position, outcome in enumerate(outcomes):
        equal = [name for name in _columns_with(outcome, table) if name in names or not names]
        choices = [name for name in (outcome.column, outcome.name) if name in (names or equal)]
        choices += equal if len(equal) == 1 else names[position : position + 1]
        if equal and needed and not choices:
            raise NewhypError(
                f"The columns {equal} of `data` all have the values of {outcome.name!r}. Say which "
                "is the outcome with `outcome=`."
            )
        named.append(replace(outcome, column=choices[0], named=True) if choices else outcome)
    return tuple(named)


def _columns_with(outcome: Outcome, table: Table) -> list[str]:
    values = table.outcomes.rows.columns[outcome.name]
    columns = {
        name: table.columns[name].column.values
        for name in sorted(table.handed)
        if table.covers(name, 0)
    }
    return [n for n, x in columns.items() if not (pd.isna(x).any() or first_difference(x, values))]


def with_outcome_columns(state: State, reader: Reader) -> Reader:
    """An outcome takes the ensemble's column, unless `data=` has its values under its own name."""
    sources, containers = {}, reader.model.outcome_columns(state.outcomes)
    for outcome in (o for o in state.outcomes if o.named):
        own = containers[outcome.name]
        sources[own] = own if own in _columns_with(outcome, state.table) else outcome.column
    return replace(reader, sources=sources)


def compared(state: State, reader: Reader, data: Batch | None, first: int = 0) -> Reader:
    """A hypothesis that holds the table's rows from `first` on, with what those show about it.

    Columns that came out of other models can show a mismatch, and confirm nothing. A `prepare` may
    read anything of a table, so it is run only on the user's own `data`, and never on our copy.
    """
    if reader.function:
        return reader
    model, table, sources = reader.model, state.table, dict(reader.sources)
    known = table.batch(np.arange(first, min(first + model.held.count, table.count)))
    for name in () if reader.formula else model.containers:
        labels = [x for x in reader.matrix_labels.get(name, ()) if table.handed >= set(x)]
        if name not in known and len(labels) == 1:
            sources[name] = list(labels[0])
    # For each container or column that it holds: the table's name, its values and the table's.
    pairs: dict[str, tuple[str, Any, Any]] = {}
    kept, part = reader.kept_as(state.outcomes), slice(known.count)
    for name, values in reader.built_on.items():
        if column := known.find([kept.get(name, name)]):
            pairs[name] = column, as_stored(values)[part], as_stored(known[column])
            sources |= {name: column} if column != name and column in table.handed else {}
    reader = replace(reader, sources=sources)
    made: Mapping[str, np.ndarray] = {}
    # It may need a column that only later batches have, or that has gaps.
    with suppress(NewhypError):
        if reader.prepare and data is not None:
            rows = Batch(data.take(slice(first, first + known.count)))
            made = reader.unguarded(rows, state.outcomes).columns
        elif reader.is_plain and any(isinstance(x, list) for x in sources.values()):
            made = reader.unguarded(known, state.outcomes).columns
    pairs = {name: (name, model.held.columns[name][part], x) for name, x in made.items()} | pairs
    for name, (column, own, theirs) in pairs.items():
        if where := first_difference(own, theirs):
            other = "another hypothesis" if column in table.assumed else "the table"
            other = "what its `prepare` makes of the table" if reader.prepare else other
            return replace(
                reader,
                mismatch=f"its {name!r} holds other values than {other} has for the same rows: "
                f"{where}. If it was centred, rescaled or recoded before the model was built, give "
                "the model as a function of the rows, or do that in `Hypothesis(model, "
                "prepare=...)`. If it means something else, rename it.",
            )
    shown = {name for name, (column, _, _) in pairs.items() if column not in table.assumed}
    return replace(reader, confirmed=reader.confirmed | shown)


def with_columns_of(state: State, reader: Reader) -> State:
    """A hypothesis that holds all the rows seen fills in the columns that the table lacks."""
    kept, table = reader.kept_as(state.outcomes), state.table
    columns = {
        kept.get(name, name): getattr(values, "iloc", values)[: table.count]
        for name, values in reader.built_on.items()
        if not (reader.mismatch or isinstance(reader.sources.get(name), list))
    }
    return replace(state, table=table.filled(columns))


def rematched(state: State) -> State:
    """After a removal: the columns that came out of models, anew from those that are left."""
    if not (assumed := state.table.assumed):
        return state
    columns = {name: x for name, x in state.table.columns.items() if name not in assumed}
    state = replace(state, table=replace(state.table, columns=columns, assumed=frozenset()))
    members = list(state.members)
    for position, member in enumerate(members):
        holds_all = member.origin != "added" and member.model.held.count == state.table.count
        if holds_all and not member.reader.prepare:
            reader = compared(state, replace(member.reader, mismatch=""), None)
            members[position] = replace(member, reader=reader)
            state = with_columns_of(state, reader)
    return replace(state, members=tuple(members))


def columns_to_share(
    table: Table, reader: Reader, outcomes: Sequence[Outcome]
) -> dict[str, Column]:
    """For each container, the table's column that is likely to have the same values."""
    kept, observed = reader.kept_as(outcomes), reader.model.outcome_columns(outcomes)
    columns = {name: table.columns[x].column for name, x in kept.items() if x in table.columns}
    return columns | {container: table.outcomes.columns[o] for o, container in observed.items()}
