"""Algorithm 1 (b) and (c): a new hypothesis gets its weight and its prior."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pymc_newhyp import hypothesis, inheritance, tilt
from pymc_newhyp.algorithm import arrival, comparable, design, joining, matching, old_rows
from pymc_newhyp.algorithm.old_rows import OldRows
from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.guard import is_distinctive
from pymc_newhyp.data.rows import Rows, Store
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.inference import posterior
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.inference.posterior import Past, Posterior, Tilt
from pymc_newhyp.model.reader import Reader
from pymc_newhyp.weights import extend_log_weights


def add(
    state: State,
    name: str,
    model: Any,
    data: Any,
    given_design: Any,
    strength: Any,
    self_forecast: Any,
    guess: Any,
) -> State:
    """The state with a newcomer, which is scored from the next row on."""
    if self_forecast not in (None, "prior", "implicit"):
        raise NewhypError(
            f"`self_forecast` must be None, 'prior' or 'implicit', not {self_forecast!r}."
        )
    plan = None if isinstance(strength, str) and strength == "auto" else tilt.of_strength(strength)
    log_guess = arrival.read_guess(state, name, guess)
    state, data = arrival.with_data(state, data)
    given = None if given_design is None else Batch(given_design, state.table.levels)
    if given and not given.count:
        raise NewhypError("`design` has no rows. Pass some, or leave it out.")

    # (b) Its weight, by Prop. 1.
    log_weights = extend_log_weights(state.log_weights, log_guess)

    # (c) Its prior: the past, and Prop. 3 for what that leaves free.
    options = _Options(name, plan, self_forecast, float(np.exp(log_weights[-1])))
    if hypothesis.is_function(model):
        state, member = _function_newcomer(state, model, given, options)
    else:
        state, member = _model_newcomer(state, model, data, given, options)
    return state.after("add", [*state.members, member], log_weights)


class _Options(NamedTuple):
    """`plan` is None by default. `weight` is the newcomer's."""

    name: str
    plan: Tilt | None
    self_forecast: str | None
    weight: float


def _model_newcomer(
    state: State, model: Any, data: Batch | None, given: Batch | None, options: _Options
) -> tuple[State, Member]:
    name, plan = options.name, options.plan
    reader, first = _found_in_table(state, name, arrival.read_model(state, name, model), data)
    _check_comparable(state, name, reader)
    if first == 0 and reader.model.held.count >= state.table.count:
        state = matching.with_columns_of(state, reader)
    # A design passes every guard, even if the past leaves no need for it.
    for member in state.live:
        if given and not member.by_rule:
            member.inputs(given)
    old = cache(partial(old_rows.gather, state, reader, first, data, given))
    fits: Sequence[Fit] = ()
    if not plan:
        with about(name):
            seen = None if options.self_forecast else old()
            plan, fits = _default_plan(state, reader, first, given, seen)
    inherits = bool(plan.past.blocks) and not plan.past.reason
    choose = partial(
        design.choose,
        name=name,
        reader=reader,
        first=first,
        given=given,
        old=old,
        inherits=inherits,
    )
    prior, borrowed = _prior(state, reader, plan, fits, choose, options)
    reader = reader.snapshot() if prior.tilt.changes_prior else reader
    copied = old().copied if plan.past.blocks else ()
    return state, Member(
        name, reader, prior, "added", state.step + 1, borrowed=borrowed, copied=copied
    )


def _function_newcomer(
    state: State, function: Any, given: Batch | None, options: _Options
) -> tuple[State, Member]:
    name, plan, settings, step = options.name, options.plan, state.settings, state.step + 1
    alone = bool(plan and not plan.strengths.any())
    with about(name):
        source, gaps = joining.entering(state, hypothesis.wrapped(function), given, not alone)
        reader, held = Reader.of_function(source), source.reading.model.held
    arrival.check_function(state, name, reader)
    if alone:
        source = replace(source, first=state.table.count - source.build.placement.skipped)
        prior = _prior(state, reader, Tilt(), (), None, options)[0]
    elif source.rows:
        prior = _inheriting_prior(state, reader, gaps, given, options)
        whole = prior.tilt.past.rows == held.count and not prior.tilt.blocks
        source = replace(source, anchored=bool(source.lead or not whole))
    else:
        with about(name):
            joining.check_inherits_alone(source, gaps, bool(plan or options.self_forecast))
            rng = settings.rng(step)
            prior = posterior.start(
                reader.model, held, None, True, settings.tolerance, rng, held.count
            )
        prior = replace(prior, store=Store().extended(held))
    member = Member(name, Reader.of_function(source), prior, "added", step)
    return replace(state, table=source.table), member


def _inheriting_prior(
    state: State, reader: Reader, gaps: pd.DataFrame, given: Batch | None, options: _Options
) -> Posterior:
    """Of a function whose rows are independent."""
    assert (source := reader.function)
    model, plan, count = reader.model, options.plan, state.table.count
    fits: Sequence[Fit] = ()
    with about(options.name):
        where = np.random.default_rng(0).permutation(model.held.count)[: design.STORED_ROWS]
        seen = Batch(source.build.call.frame.iloc[where + count - model.held.count])
        rows, own = (
            joining.at_design(source, given)
            if given
            else (seen, model.held.take(where).only(model.inputs))
        )
        if not plan:
            past = Past()
            if not options.self_forecast:
                old, lacking = joining.old_rows(source, gaps)
                past = inheritance.past_of(model, old, own.take(slice(None if given else 0)))
                past = replace(past, lacking=lacking)
            plan, fits = tilt.by_default(model, past, own, count, state.settings.tolerance)
    choose = partial(design.at, name=options.name, reader=reader, own=own, rows=rows)
    return _prior(state, reader, plan, fits, choose, options)[0]


def _prior(
    state: State,
    reader: Reader,
    plan: Tilt,
    fits: Sequence[Fit],
    choose: Callable[[State], design.Design] | None,
    options: _Options,
) -> tuple[Posterior, tuple[str, ...]]:
    """Its prior by the `plan`, and the containers that its design has borrowed."""
    tolerance = state.settings.tolerance
    if not (choose and plan.strengths.any()):
        with about(options.name):
            rng = state.settings.rng(state.step + 1)
            return posterior.enter(reader.model, plan, tolerance, rng, fits), ()
    chosen = design.among_those_able(state, choose)
    newcomer = _at_design(state, options.name, reader, chosen)
    prior = newcomer.tilted(plan, fits, options.self_forecast, options.weight, tolerance)
    design_rows = newcomer.rows.count // chosen.copies
    return replace(prior, tilt=replace(prior.tilt, design_rows=design_rows)), chosen.borrowed


def _at_design(state: State, name: str, reader: Reader, chosen: design.Design) -> tilt.Newcomer:
    """The newcomer, and those of the others that can forecast at the design."""
    able, rows = [member.name in chosen.rows for member in state.live], chosen.rows
    old = [
        member.forecaster(rows[member.name], state.settings)
        for member in compress(state.live, able)
    ]
    log_weights, rng = state.live_log_weights[able], partial(state.settings.rng, state.step + 1)
    return tilt.Newcomer(name, reader.model, rows[name], old, log_weights, state.outcomes, rng)


def _default_plan(
    state: State, reader: Reader, first: int | None, given: Batch | None, old: OldRows | None
) -> tuple[Tilt, Sequence[Fit]]:
    """If the newcomer holds rows of the table, they start at `first`."""
    model, count, past = reader.model, state.table.count, Past()
    held = model.held.only(model.inputs)
    own = held if given is None else reader.inputs(given)
    if old:
        # A design may be a grid, so only real rows show how a new input goes with the old.
        later = held if first is None else held.take(slice(count - first, None))
        past = inheritance.past_of(model, old.rows, later)
        past = replace(past, lacking=old_rows.columns_lacking(state, reader, past.lacking))
    return tilt.by_default(model, past, own, count, state.settings.tolerance)


def _found_in_table(
    state: State, name: str, reader: Reader, data: Batch | None
) -> tuple[Reader, int | None]:
    """If it holds rows of the table, it compared with those, and the first of them."""
    with about(name):
        held = reader.model.outcomes_in(reader.model.held, state.outcomes)
        if (first := comparable.position(held, state.table.outcomes.rows)) is None:
            return reader, None
        if not (compared := matching.compared(state, reader, data, first)).mismatch:
            return compared, first
        # A few coin flips can equal those seen by chance, and then the inputs tell.
        if any(is_distinctive(x[: state.table.count]) for x in held.columns.values()):
            raise NewhypError(compared.mismatch)
        return reader, None


def _check_comparable(state: State, name: str, reader: Reader) -> None:
    """Refuse now a newcomer that the next batch would show to be about something else."""
    old, model, seen = state.live[0], reader.model, state.table.outcomes.rows
    comparable.check_measures({old.name: (old.model, None), name: (model, None)}, state.outcomes)
    with about(name):
        columns = {c: seen.columns[o] for o, c in model.outcome_columns(state.outcomes).items()}
        for column in model.inputs if reader.is_plain else ():
            if state.table.covers(column, 0):
                values = state.table.columns[column].column.values
                columns |= {column: values} if values.dtype.kind in "biuf" else {}
        # The model may hold the first rows, or the latest, on another scale.
        for part in (slice(None), slice(-model.held.count, None)):
            comparable.check_not_transformed(
                model, 0, Rows(columns, seen.count).take(part), state.outcomes
            )
    theirs = None
    # A Bambi model keeps its table, so the others can say what its outcomes should be.
    with suppress(NewhypError):
        theirs = (
            reader.formula
            and not old.reader.function
            and old.rows(Batch(reader.formula.table), state.outcomes)
        )
    if theirs:
        both = {old.name: (old.model, theirs), name: (model, model.held)}
        comparable.common_outcomes(both, state.outcomes)
