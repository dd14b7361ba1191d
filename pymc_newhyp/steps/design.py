"""The design: the rows at which the old hypotheses forecast for a newcomer."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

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


def choose(
    state: State, name: str, bound: Bound, given: object, rng: np.random.Generator
) -> Design:
    """The design that the user has `given`, or else the newcomer's rows and some stored ones."""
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
            f"Hypothesis {name!r} has no rows for the others to forecast at. Pass some as `design=`."
        )
    if count > MAX_ROWS and all(
        b.density.separable for b in [bound, *(m.bound for m in state.live)]
    ):
        sample = rng.choice(count, MAX_ROWS, replace=False)
        return Design({n: rows.take(sample) for n, rows in design.rows.items()}, design.borrowed)
    return design


def stored_rows_held(state: State, bound: Bound) -> dict[str, tuple[Bound, Rows]]:
    """If the model holds a stretch of the rows seen, that stretch of each store that has it."""
    start = _position(state.seen.rows, bound.outcomes_in(bound.held, state.outcomes))
    found = {}
    for member in state.live if start is not None else ():
        store = member.posterior.store
        first = start - (state.seen.count - store.count)
        if first >= 0 and store.count:
            whole = store.count == bound.held.count
            rows = store.rows if whole else store.rows.take(slice(first, first + bound.held.count))
            found[member.name] = member.bound, rows
    return found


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
    if np.count_nonzero(np.diff(own)) * np.log2(len(np.unique(own))) < 20:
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
    inputs = bound.compiled.inputs
    rows, borrowed = {name: bound.held.only(inputs)}, set()
    stored = stored_rows_held(state, bound)
    for member in state.live:
        if member.name in stored:
            rows[member.name] = stored[member.name][1].only(member.bound.compiled.inputs)
        elif not bound.held.count:
            rows[member.name] = member.bound.held.take(slice(0)).only(member.bound.compiled.inputs)
        else:
            rows[member.name] = _from_containers(member, name, bound)
            if bound.prepare and bound.raw is None:
                borrowed |= set(inputs) & set(member.bound.compiled.inputs)
    if not (stored and bound.held.count == state.seen.count):
        bounds = {name: bound} | {member.name: member.bound for member in state.live}
        if more := _sample_of_stored(state, bounds, rng):
            rows = {n: Rows.join([own, more[n]]) for n, own in rows.items()}
    if not any(some.columns or some.count for some in rows.values()):
        rows = dict.fromkeys(rows, Rows({}, 1))
    return Design(rows, tuple(sorted(borrowed)))


def _from_containers(member: Member, name: str, bound: Bound) -> Rows:
    """An old hypothesis's inputs at the rows that the newcomer holds."""
    inputs, held = member.bound.compiled.inputs, bound.held
    if bound.prepare and bound.prepare is member.bound.prepare and set(inputs) <= set(held.columns):
        return held.only(inputs)
    # Containers that the newcomer holds and does not read serve as well as those it reads.
    unread = {
        n: x for n, x in bound.compiled.structure.unread.items() if x.shape[:1] == (held.count,)
    }
    try:
        return member.bind(
            Table({**unread, **held.columns} if bound.raw is None else bound.raw), None
        )
    except MissingColumn as error:
        raise NewhypError(
            f"Hypothesis {member.name!r} cannot forecast at the rows that {name!r} holds, which "
            f"lack some of its inputs {inputs}. Pass rows with the inputs of all as `design=`."
        ) from error


def _sample_of_stored(
    state: State, bounds: Mapping[str, Bound], rng: np.random.Generator
) -> dict[str, Rows]:
    """Some of the latest stored rows for which every hypothesis's inputs are known."""
    if not all(bound.density.separable for bound in bounds.values()):
        return {}
    # Containers of one name mean the same if they are prepared in the same way, or not at all.
    pool: dict[tuple[object, str], np.ndarray] = {}
    for member in sorted(state.live, key=lambda member: member.posterior.store.count):
        columns = member.posterior.store.rows.columns
        pool |= {(member.bound.prepare, column): values for column, values in columns.items()}
    inputs = {
        name: {c: pool.get((bound.prepare, c), np.empty(0)) for c in bound.compiled.inputs}
        for name, bound in bounds.items()
    }
    count = min(
        [state.seen.count, *(len(x) for columns in inputs.values() for x in columns.values())]
    )
    if not count:
        return {}
    sample = rng.choice(count, min(count, STORED_ROWS), replace=False) - count
    sampled = {}
    for name, columns in inputs.items():
        values = {column: x[sample] for column, x in columns.items()}
        specs, table = bounds[name].compiled.structure.columns, Table(values)
        try:
            sampled[name] = Rows({c: table.column(c, specs[c]) for c in columns}, len(sample))
            bounds[name].compiled.check(sampled[name])
        except NewhypError:
            # Rows that the newcomer cannot take, such as those of a group it lacks, stay out.
            return {}
    return sampled
