"""The design: the rows at which the old hypotheses forecast for a newcomer."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

from pymc_newhyp.algorithm.old_rows import OldRows
from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.data.batch import Batch, MissingColumn
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.inheritance import filled_in
from pymc_newhyp.model.layout import Factoring
from pymc_newhyp.model.reader import Reader

MAX_ROWS = 10_000
STORED_ROWS = 100
FEW_ROWS = 32


@dataclass(frozen=True, eq=False)
class Design:
    """The same rows as each hypothesis takes them, by name.

    `borrowed` lists prepared containers of the newcomer that the others have taken as they are.
    `copies` says how many times the rows have been repeated.
    """

    rows: Mapping[str, Rows]
    borrowed: tuple[str, ...] = ()
    copies: int = 1


def among_those_able(state: State, choose_in: Callable[[State], Design]) -> Design:
    """A newcomer that has not been scored adds little to a forecast, and need not hold one up."""
    try:
        return choose_in(state)
    except MissingColumn:
        scored = tuple(member for member in state.live if not member.by_rule)
        if not 0 < len(scored) < len(state.live):
            raise
        return choose_in(replace(state, members=scored))


def choose(
    state: State,
    name: str,
    reader: Reader,
    first: int | None,
    given: Batch | None,
    old: Callable[[], OldRows],
    inherits: bool,
) -> Design:
    """The design that the user has `given`, or else the newcomer's rows and some of the table's.

    It needs none of the table's if it `inherits` them.
    """
    # The design is part of the newcomer's prior, so it must not vary with the user's seed.
    rng, held = np.random.default_rng(0), reader.model.held
    independent = _are_independent(state, reader)
    if given is not None:
        with about(name):
            own = reader.inputs(given)
        return at(state, name, reader, own, given)
    enough = held.count and (inherits or (first == 0 and held.count >= state.table.count))
    exact = partial(_from_table, state, reader)
    more = _sample_of_table(state, name, exact, rng) if independent and not enough else {}
    try:
        design = _held_rows(state, name, reader, first, more)
    except MissingColumn:
        # A newcomer that leaves out a covariate has no rows at which the others can forecast.
        for own_at in (exact, partial(_with_held_inputs, reader, old)):
            more = more or _sample_of_table(state, name, own_at, np.random.default_rng(0))
        if not more:
            raise
        design = Design(more)
    return _sized(design, name, independent, rng)


def at(state: State, name: str, reader: Reader, own: Rows, rows: Batch) -> Design:
    """Given `rows`, which the newcomer has read as its `own`."""
    design = Design({name: own} | {member.name: member.inputs(rows) for member in state.live})
    return _sized(design, name, _are_independent(state, reader), np.random.default_rng(0))


def _are_independent(state: State, reader: Reader) -> bool:
    models = [reader.model, *(member.model for member in state.live)]
    return all(model.factoring is Factoring.INDEPENDENT for model in models)


def _sized(design: Design, name: str, independent: bool, rng: np.random.Generator) -> Design:
    if not (count := design.rows[name].count):
        raise NewhypError(
            f"Hypothesis {name!r} has no rows for the others to forecast at. "
            "Pass some as `design=`."
        )
    if not independent or FEW_ROWS <= count <= MAX_ROWS:
        return design
    if count > MAX_ROWS:
        sample = rng.choice(count, MAX_ROWS, replace=False)
        return Design({n: rows.take(sample) for n, rows in design.rows.items()}, design.borrowed)
    # Copies of a few rows are the cheapest way to more draws of them.
    copies = -(-FEW_ROWS // count)
    return Design(
        {n: rows.repeated(copies) for n, rows in design.rows.items()}, design.borrowed, copies
    )


def _held_rows(
    state: State, name: str, reader: Reader, first: int | None, more: Mapping[str, Rows]
) -> Design:
    """The rows that the newcomer holds, and then `more`."""
    held = reader.model.held
    rows, borrowed = {name: held.only(reader.model.inputs)}, set()
    seen = first is not None and first + held.count <= state.table.count
    for member in state.live:
        try:
            if seen or not held.count:
                with suppress(MissingColumn):
                    where = (first or 0) + np.arange(held.count)
                    rows[member.name] = _from_table(state, member.reader, where)
                    continue
            rows[member.name] = _from_containers(member, reader)
        except NewhypError as error:
            raise MissingColumn(
                f"Hypothesis {member.name!r} cannot forecast at the rows that {name!r} holds. "
                f"Pass rows with the inputs of all as `design=`.\n{error}"
            ) from error
        if reader.prepare and not reader.formula:
            borrowed |= set(member.model.inputs) & set(reader.model.inputs)
    rows = {n: Rows.join([own, more[n]]) if more else own for n, own in rows.items()}
    if not any(some.columns or some.count for some in rows.values()):
        rows = dict.fromkeys(rows, Rows({}, 1))
    return Design(rows, tuple(sorted(borrowed)))


def _from_containers(member: Member, reader: Reader) -> Rows:
    """An old hypothesis's inputs at the rows that the newcomer holds."""
    if reader.formula:
        return member.inputs(Batch(reader.formula.table))
    # Containers that the newcomer holds and does not read serve as well as those it reads.
    held, old = reader.model.held, member.reader
    unread = {n: x for n, x in reader.model.unread.items() if x.shape[:1] == (held.count,)}
    columns = unread | dict(held.only(reader.model.inputs).columns)
    if reader.prepare and old.prepare and not old.formula:
        # Its containers are prepared already, and must not go through a `prepare` again.
        if set(old.model.inputs) <= set(columns):
            return old.as_prepared(Rows(columns, held.count))
        columns = unread
    elif old.model.factoring is not Factoring.INDEPENDENT and not old.function:
        columns |= held.columns
    flat = all(values.ndim == 1 for values in columns.values())
    return member.inputs(Batch(pd.DataFrame(columns, range(held.count)) if flat else columns))


def _from_table(state: State, reader: Reader, where: np.ndarray) -> Rows:
    """A hypothesis's inputs at some rows seen: as one that prepares alike has them, or anew."""
    model = reader.model
    if reader.function:
        return reader.inputs(state.table.batch(where))
    if not len(where):
        return model.held.take(where).only(model.inputs)
    for member in state.live:
        stored, own = member.posterior.store.rows, member.reader is reader
        alike = own or (reader.prepare and member.reader.prepare is reader.prepare)
        back = where - (state.table.count - stored.count)
        if alike and back.min() >= 0 and set(model.inputs) <= set(stored.columns):
            rows = stored.only(model.inputs).take(back)
            if own:
                return rows
            if not reader.formula:
                return reader.as_prepared(rows)
    if reader.prepare:
        # It may read what the table does not keep as it was, such as lists or the columns' order.
        raise MissingColumn("its `prepare` has not seen those rows.")
    return reader.inputs(state.table.batch(where))


def _with_held_inputs(reader: Reader, old: Callable[[], OldRows], where: np.ndarray) -> Rows:
    """A newcomer's inputs at some rows seen, with what those lack taken from the rows it holds."""
    model, known = reader.model, old()
    if not (model.held.count and np.isin(where, known.places).all()):
        raise MissingColumn("it cannot take those rows.")
    rows = known.rows.take(np.searchsorted(known.places, where)).only(model.inputs)
    model.check(rows := filled_in(model, rows, model.held, np.random.default_rng(0)))
    return rows


def _sample_of_table(
    state: State, name: str, own_at: Callable[[np.ndarray], Rows], rng: np.random.Generator
) -> dict[str, Rows]:
    """Some of the latest rows, from as far back as every hypothesis's inputs are known."""
    count = state.table.count
    starts = {span.first for span in state.table.columns.values()}
    starts |= {0, *(count - member.posterior.store.count for member in state.live)}
    for start in sorted(starts - {count}):
        where = start + rng.choice(count - start, min(count - start, STORED_ROWS), replace=False)
        # Rows that the newcomer cannot take, such as those of a group it lacks, stay out.
        with suppress(NewhypError):
            others = {
                member.name: _from_table(state, member.reader, where) for member in state.live
            }
            return {name: own_at(where)} | others
    return {}
