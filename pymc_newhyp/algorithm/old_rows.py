"""The rows seen, in a newcomer's containers, with NaN wherever they lack one of its inputs."""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd

from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.data.batch import Batch, MissingColumn
from pymc_newhyp.data.columns import first_difference
from pymc_newhyp.data.levels import takeable
from pymc_newhyp.data.preparing import looked_up
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.data.stored import as_stored
from pymc_newhyp.data.table import Table
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.layout import Factoring
from pymc_newhyp.model.reader import Reader

# What a `prepare` is given for a column that the rows lack, to see what depends on it.
NUMBERS = (1, 2, 0, 50, 0.25)

type Columns = dict[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class OldRows:
    """The `rows` that a newcomer can take, and their `places` in the table.

    `copied` has the columns of the table's copy that its `prepare` was run on.
    """

    rows: Rows
    places: np.ndarray
    copied: tuple[str, ...] = ()


def gather(
    state: State, reader: Reader, first: int | None, data: Batch | None, design: Batch | None
) -> OldRows:
    """If the newcomer holds rows of the table, they start at `first`."""
    model, table, count = reader.model, state.table, state.table.count
    if model.factoring is not Factoring.INDEPENDENT:
        held = count if first == 0 and model.held.count == count else 0
        return OldRows(model.held.take(slice(held)), np.arange(held))
    columns = {n: np.full((count, *model.columns[n].row_shape), np.nan) for n in model.inputs}
    usable, copied = np.ones(count, bool), set[str]()

    def fill(places: np.ndarray, found: Mapping[str, np.ndarray]) -> None:
        for name in columns.keys() & found.keys():
            known = columns[name][places]
            if found[name].size == known.size:
                new = found[name].reshape(known.shape)
                columns[name][places] = np.where(np.isfinite(known), known, new)

    def wanting() -> np.ndarray:
        return ~Rows(columns, count).complete

    if first is not None:
        places = np.arange(first, min(first + model.held.count, count))
        fill(places, model.held.take(slice(len(places))).columns)
    for member in state.live:
        stored = member.posterior.store.rows
        fill(np.arange(count - stored.count, count), _read_alike(member, reader))
    if reader.prepare and data is not None and wanting().any():
        with suppress(NewhypError):
            fill(np.arange(count), reader.unguarded_inputs(data).columns)
    for places in _stretches(table, wanting()):
        batch = table.batch(places)
        if reader.is_plain:
            fill(places, _as_they_stand(state, reader, batch))
            continue
        for some, found in _prepared(reader, batch, design):
            if found is None:
                usable[places[some]] = False
            else:
                fill(places[some], found)
                copied |= {*batch.source, *(design.source if design else ())}
    for outcome, name in model.outcome_columns(state.outcomes).items():
        columns[name] = table.outcomes.rows.columns[outcome].astype(model.columns[name].dtype)
    places = np.flatnonzero(usable)
    names = sorted(name for name in copied if reader.prepare and isinstance(name, str))
    return OldRows(Rows(columns, count).take(places), places, tuple(names))


def columns_lacking(state: State, reader: Reader, containers: tuple[str, ...]) -> tuple[str, ...]:
    """The user's names for what some old rows lack. A Bambi model's containers are our own."""
    if not (reader.formula and containers):
        return containers
    table = state.table
    known = [name for name in reader.formula.columns if table.covers(name, 0)]
    known = [name for name in known if not pd.isna(table.columns[name].column.values).any()]
    return tuple(name for name in reader.formula.columns if name not in known) or containers


def _read_alike(member: Member, reader: Reader) -> Columns:
    """The containers of another hypothesis that a batch fills just as it does the newcomer's."""
    other = member.reader
    if (
        other.formula
        or other.function
        or reader.formula
        or other.mismatch
        or other.prepare is not reader.prepare
    ):
        return {}
    return {
        name: values
        for name, values in member.posterior.store.rows.columns.items()
        if other.matrix_labels.get(name) == reader.matrix_labels.get(name)
        and other.sources.get(name, name) == reader.sources.get(name, name)
    }


def _stretches(table: Table, wanted: np.ndarray) -> Iterator[np.ndarray]:
    """The `wanted` rows, in runs within which the table has the same columns."""
    ends = {end for span in table.columns.values() for end in (span.first, span.stop)}
    for start, stop in pairwise(sorted({0, table.count, *ends})):
        if wanted[start:stop].any():
            yield start + np.flatnonzero(wanted[start:stop])


def _as_they_stand(state: State, reader: Reader, batch: Batch) -> Columns:
    found = {}
    for name in reader.model.inputs:
        source = reader.sources.get(name, name)
        if isinstance(source, list) and all(column in batch for column in source):
            found[name] = as_stored(batch.as_frame(source)[source])
        # The table does not keep the labels of a matrix that another hypothesis reads.
        elif (column := batch.find([str(source), name])) and not (
            reader.matrix_labels.get(name) and any(name in m.model.columns for m in state.live)
        ):
            found[name] = as_stored(batch[column])
    return {name: x.astype(float) for name, x in found.items() if x.dtype.kind in "biuf"}


def _prepared(
    reader: Reader, batch: Batch, design: Batch | None
) -> Iterator[tuple[np.ndarray, Columns | None]]:
    """Sets of the batch's rows, and what is known of their containers; None if it refuses them."""
    read = reader.formula.columns if reader.formula and not reader.prepare else batch.source
    gaps = {
        n: pd.isna(np.asarray(batch[n])).reshape(batch.count, -1).any(axis=1)
        for n in read
        if n in batch
    }
    gappy = np.any([np.zeros(batch.count, bool), *gaps.values()], axis=0)
    for some in (np.flatnonzero(~gappy), np.flatnonzero(gappy)):
        if not len(some):
            continue
        rows = Batch(batch.take(some.tolist()))
        with suppress(NewhypError):
            yield some, dict(reader.unguarded_inputs(rows).columns)
            continue
        rows = rows.without([name for name, gap in gaps.items() if gap[some].any()])

        def attempt(chosen: np.ndarray, rows: Batch = rows) -> Columns:
            return known_inputs(reader, Batch(rows.take(chosen.tolist())), design)

        try:
            yield some, attempt(np.arange(len(some)))
        except NewhypError:
            keys = [np.asarray(rows[name]) for name in gaps if name in rows]
            taken = takeable(len(some), keys, attempt)
            yield some[~taken], None
            with suppress(NewhypError):
                yield some[taken], attempt(np.flatnonzero(taken)) if taken.any() else {}


def known_inputs(reader: Reader, batch: Batch, design: Batch | None) -> Columns:
    """The containers, with NaN in each entry that depends on a column that the batch lacks."""
    examples = Batch(reader.formula.table) if reader.formula and not design else design
    absent = _absent_columns(reader, batch, examples)
    if not absent:
        return dict(reader.unguarded_inputs(batch).columns)
    trials, error = [], None
    for position in range(len(NUMBERS)):
        try:
            rows = _with_stand_ins(batch, absent, examples, position)
            trials.append(reader.unguarded_inputs(rows).columns)
        except NewhypError as failure:
            error = failure
    if error and len(trials) < 2:
        raise error
    # Stand-ins that are all alike, or made up, may leave a container constant that depends on them.
    telling = examples and all(
        n in examples and len(pd.unique(np.ravel(examples[n]))) > 1 for n in absent
    )
    found, held = {}, reader.model.held.columns
    for name, values in trials[0].items():
        moved = np.any([other[name] != values for other in trials], axis=(0, 1))
        constant = np.all(values == values[0], axis=0)
        if not telling:
            moved |= constant & (bool(examples) | np.any(held[name] != values[0], axis=0))
        found[name] = np.where(moved, np.nan, values)
    return found


def _absent_columns(reader: Reader, batch: Batch, examples: Batch | None) -> list[str]:
    if reader.formula and not reader.prepare:
        return [name for name in reader.formula.columns if name not in batch]
    absent: list[str] = []
    few = Batch(batch.take(slice(2)))
    while True:
        try:
            reader.unguarded_inputs(_with_stand_ins(few, absent, examples, 0))
            return absent
        except MissingColumn as error:
            # Pandas names the columns that a list lacks only in its message.
            key = str(looked_up(error.__cause__ or error) or error)
            names = [
                n for n in re.findall(r"'([^']+)'", key) or [key] if n not in [*absent, *few.source]
            ]
            if not names:
                raise
            absent += names[: None if error.__cause__ else 1]


def _with_stand_ins(batch: Batch, absent: list[str], examples: Batch | None, trial: int) -> Batch:
    rows, rng = batch.take(slice(None)), np.random.default_rng(trial)
    for name in absent:
        if examples and name in examples and examples.count:
            values = getattr(examples[name], "array", examples[name])
            firsts = np.asarray(values).reshape(len(values), -1)[:, 0]
            order = pd.factorize(firsts, sort=True)[0].argsort()
            # The least, the greatest, and then any.
            chosen = rng.choice(order, batch.count) if trial > 1 else order[[-trial] * batch.count]
            rows[name] = values[chosen]
        else:
            rows[name] = np.full(batch.count, NUMBERS[trial])
    return Batch(rows)


def check_copy(member: Member, table: Table, own: Rows) -> None:
    """Refuse a newcomer whose `prepare` makes something else of our copy of its first batch."""
    copy = table.batch(np.arange(table.count - own.count, table.count))
    copy = copy.without([name for name in copy.source if name not in member.copied])
    with suppress(NewhypError):
        found = known_inputs(member.reader, copy, None)
        differing = [n for n, x in found.items() if first_difference(x, own.columns[n])]
        if not differing:
            return
    raise NewhypError(
        f"Hypothesis {member.name!r} inherited the old rows as its `prepare` made them from the "
        "ensemble's table, but that does not give what it makes of this batch. Remove it, and add "
        "it again with the rows seen as `data=`, or some rows with all its columns as `design=`."
    )
