"""The design: the rows at which the old hypotheses forecast for a newcomer."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.hypothesis import Bound
from pymc_newhyp.models.binding import MissingColumn, Table
from pymc_newhyp.rows import Rows
from pymc_newhyp.state import Member, State
from pymc_newhyp.steps import agreement

MAX_ROWS = 10_000
STORED_ROWS = 100


@dataclass(frozen=True, eq=False)
class Design:
    """The same rows as each hypothesis takes them, by name.

    `borrowed` lists prepared containers of the newcomer that the others have taken as they are.
    """

    rows: Mapping[str, Rows]
    borrowed: tuple[str, ...] = ()


def choose(state: State, name: str, bound: Bound, given: object) -> Design:
    """The design that the user has `given`, or else the newcomer's rows and some stored ones."""
    # The design is part of the newcomer's prior, so it must not vary with the user's seed.
    rng = np.random.default_rng(0)
    if given is None:
        design = _default(state, name, bound, rng)
    else:
        table = Table(given)
        with about(name):
            own = bound.bind_inputs(table)
        design = Design({name: own} | {m.name: m.bind(table, None) for m in state.live})
    count = design.rows[name].count
    if not count:
        raise NewhypError(
            f"Hypothesis {name!r} has no rows for the others to forecast at. "
            "Pass some as `design=`."
        )
    if count > MAX_ROWS and all(
        b.density.separable for b in [bound, *(m.bound for m in state.live)]
    ):
        sample = rng.choice(count, MAX_ROWS, replace=False)
        return Design({n: rows.take(sample) for n, rows in design.rows.items()}, design.borrowed)
    return design


def stored_rows_held(state: State, bound: Bound) -> dict[str, tuple[Bound, Rows]]:
    """If the model holds a stretch of the rows seen, that stretch of each store that has it."""
    held = bound.outcomes_in(bound.held, state.outcomes)
    start = _position(state.seen.rows, held)
    found = {} if start is None else stored_rows_at(state, start, held.count)
    # A few coin flips can equal those seen by chance, and then the inputs tell.
    by_chance = not any(map(_is_distinctive, held.columns.values()))
    return {} if by_chance and agreement.clash(bound, bound.held, found) else found


def stored_rows_at(state: State, start: int, count: int) -> dict[str, tuple[Bound, Rows]]:
    """A stretch of the rows seen, from each store that has it."""
    found = {}
    for member in state.live:
        store = member.posterior.store
        first = start - (state.seen.count - store.count)
        if first >= 0 and store.count:
            found[member.name] = member.bound, store.rows.take(slice(first, first + count))
    return found


def _is_distinctive(values: np.ndarray) -> bool:
    """Whether other rows are unlikely to have the same outcomes."""
    if values.dtype.kind == "f" and len(np.unique(values)) > 2:
        return True
    changes = np.count_nonzero(np.diff(values, axis=0))
    return bool(changes and changes * np.log2(len(np.unique(values))) >= 20)


def _position(seen: Rows, held: Rows) -> int | None:
    """Where `held` stands in `seen`, if it does so once and not by chance."""
    if not 0 < held.count <= seen.count or not held.columns:
        return None
    if not agreement.difference(held, seen):
        return 0
    name, values = next(iter(held.columns.items()))
    own, every = (
        values.reshape(len(values), -1)[:, 0],
        seen.columns[name].reshape(seen.count, -1)[:, 0],
    )
    if not _is_distinctive(own):
        return None
    starts = np.arange(seen.count - held.count + 1)
    for offset, value in enumerate(own[:200]):
        starts = starts[np.isclose(every[starts + offset], value, rtol=2e-7, atol=0)]
    if len(starts) != 1 or agreement.difference(
        held, seen.take(slice(starts[0], starts[0] + held.count))
    ):
        return None
    return int(starts[0])


def _default(state: State, name: str, bound: Bound, rng: np.random.Generator) -> Design:
    stored, more = stored_rows_held(state, bound), {}
    if not (stored and bound.held.count == state.seen.count):
        more = _sample_of_stored(state, name, bound, rng)
    try:
        design = _held_by_newcomer(state, name, bound, stored)
    except MissingColumn:
        # A newcomer that leaves out a covariate has no rows at which the others can forecast.
        if more := more or _sample_of_stored(state, name, bound, rng):
            return Design(more)
        raise
    rows = {n: Rows.join([own, more[n]]) if more else own for n, own in design.rows.items()}
    if not any(some.columns or some.count for some in rows.values()):
        rows = dict.fromkeys(rows, Rows({}, 1))
    return Design(rows, design.borrowed)


def _held_by_newcomer(
    state: State, name: str, bound: Bound, stored: Mapping[str, tuple[Bound, Rows]]
) -> Design:
    rows, borrowed = {name: bound.held.only(bound.compiled.inputs)}, set()
    for member in state.live:
        inputs = member.bound.compiled.inputs
        if member.name in stored:
            rows[member.name] = stored[member.name][1].only(inputs)
        elif not bound.held.count:
            rows[member.name] = member.bound.held.take(slice(0)).only(inputs)
        else:
            try:
                rows[member.name] = _from_containers(member, bound)
            except NewhypError as error:
                raise MissingColumn(
                    f"Hypothesis {member.name!r} cannot forecast at the rows that {name!r} holds. "
                    f"Pass rows with the inputs of all as `design=`.\n{error}"
                ) from error
            if bound.prepare and bound.raw is None:
                borrowed |= set(inputs) & set(bound.compiled.inputs)
    return Design(rows, tuple(sorted(borrowed)))


def _from_containers(member: Member, bound: Bound) -> Rows:
    """An old hypothesis's inputs at the rows that the newcomer holds."""
    if bound.raw is not None:
        return member.bind(Table(bound.raw), None)
    # Containers that the newcomer holds and does not read serve as well as those it reads.
    held, old = bound.held, member.bound
    unread = {
        n: x for n, x in bound.compiled.structure.unread.items() if x.shape[:1] == (held.count,)
    }
    columns = unread | dict(held.only(bound.compiled.inputs).columns)
    if bound.prepare and old.prepare and old.raw is None:
        # Its containers are prepared already, and must not go through a `prepare` again.
        if set(old.compiled.inputs) <= set(columns):
            return _as_inputs(old, columns, held.count)
        columns = unread
    elif old.compiled.own_rows_only:
        columns |= held.columns
    flat = all(values.ndim == 1 for values in columns.values())
    return member.bind(Table(pd.DataFrame(columns, range(held.count)) if flat else columns), None)


def _as_inputs(bound: Bound, columns: Mapping[str, np.ndarray], count: int) -> Rows:
    specs, table = bound.compiled.structure.columns, Table(columns)
    rows = Rows({name: table.column(name, specs[name]) for name in bound.compiled.inputs}, count)
    bound.compiled.check(rows)
    return rows


def _sample_of_stored(
    state: State, name: str, bound: Bound, rng: np.random.Generator
) -> dict[str, Rows]:
    """Some of the latest stored rows for which every hypothesis's inputs are known."""
    bounds = {name: bound} | {member.name: member.bound for member in state.live}
    separable = all(each.density.separable for each in bounds.values())
    if not separable or any(member.clash for member in state.live):
        return {}
    # Containers of one name mean the same if they are prepared in the same way, or not at all.
    pool: dict[tuple[object, str], np.ndarray] = {}
    for member in sorted(state.live, key=lambda member: member.posterior.store.count):
        columns = member.posterior.store.rows.columns
        pool |= {(member.bound.prepare, column): values for column, values in columns.items()}
    inputs = {
        n: {c: pool.get((each.prepare, c), np.empty(0)) for c in each.compiled.inputs}
        for n, each in bounds.items()
    }
    count = min(
        [state.seen.count, *(len(x) for columns in inputs.values() for x in columns.values())]
    )
    if not count:
        return {}
    sample = rng.choice(count, min(count, STORED_ROWS), replace=False) - count
    try:
        return {
            n: _as_inputs(bounds[n], {c: x[sample] for c, x in columns.items()}, len(sample))
            for n, columns in inputs.items()
        }
    except NewhypError:
        # Rows that the newcomer cannot take, such as those of a group it lacks, stay out.
        return {}
