"""Read what comes with a new hypothesis, whether it is then added or replayed."""

from dataclasses import replace
from typing import Any

import numpy as np

from pymc_newhyp import hypothesis
from pymc_newhyp.algorithm import comparable, matching
from pymc_newhyp.algorithm.start import check_names
from pymc_newhyp.algorithm.state import State
from pymc_newhyp.data.batch import Batch
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.model.reader import Reader
from pymc_newhyp.weights import read_log_guess


def with_data(state: State, given: Any) -> tuple[State, Batch | None]:
    """The state with the user's own table of the rows seen, and that table in their order."""
    if given is None:
        return state, None
    data, members = state.table.in_order(Batch(given)), list(state.members)
    state = replace(state, table=state.table.with_data(data))
    for position, member in enumerate(members):
        if member.origin != "added" and not member.reader.mismatch:
            if (reader := matching.compared(state, member.reader, data)).mismatch:
                raise NewhypError(
                    f"`data` must be the rows seen, in their order, but it does not agree with "
                    f"hypothesis {member.name!r}: {reader.mismatch}"
                )
            members[position] = replace(member, reader=reader)
    return replace(state, members=tuple(members)), data


def read_guess(state: State, name: str, guess: Any) -> np.ndarray:
    check_names([*state.names, name])
    log_guess = read_log_guess(guess, [*state.names, name], state.log_weights)
    if log_guess[-1] == -np.inf:
        raise NewhypError(
            f"`guess` gives {name!r} zero, which Bayes' rule never lifts. Give it more."
        )
    return log_guess


def read_model(state: State, name: str, model: Any) -> Reader:
    with about(name):
        reader = hypothesis.read(model)
    # An outcome that is called as another hypothesis calls it has the same column.
    known = {n: x for member in state.live for n, x in member.reader.sources.items()}
    sources = {o.column: known[o.column] for o in reader.model.outcomes if o.column in known}
    return replace(reader, sources=sources)


def check_function(state: State, name: str, reader: Reader) -> None:
    """Refuse a function that codes or scores the outcomes seen otherwise than the others do."""
    model, seen = reader.model, state.table.outcomes.rows
    with about(name):
        own = model.outcomes_in(model.held, state.outcomes)
        if where := comparable.difference(own, seen.take(slice(-own.count, None))):
            raise NewhypError(
                f"its outcomes are not those that the others were scored on: {where}. Observe the "
                "same column, and code its labels as they do."
            )
    old = max(state.live, key=lambda member: member.posterior.store.count)
    last = slice(-min(own.count, old.posterior.store.count) or own.count, None)
    theirs = old.posterior.store.rows.take(last) if old.posterior.store.count else None
    rows_of = {old.name: (old.model, theirs), name: (model, theirs and model.held.take(last))}
    comparable.check_measures(rows_of, state.outcomes)
