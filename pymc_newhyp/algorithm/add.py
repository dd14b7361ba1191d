"""Algorithm 1 (b) and (c): a new hypothesis gets its weight and its prior."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import logsumexp

from pymc_newhyp import hypothesis, inheritance, tilt
from pymc_newhyp.algorithm import comparable, design, joining, matching, old_rows
from pymc_newhyp.algorithm.old_rows import OldRows
from pymc_newhyp.algorithm.start import check_names, fit_held_rows, ruled_out, skipped_rows
from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.guard import is_distinctive
from pymc_newhyp.data.rows import Rows, Store
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.inference import posterior
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.inference.posterior import Past, Posterior, Tilt
from pymc_newhyp.model.reader import Reader
from pymc_newhyp.parallel import Runner, one_thread
from pymc_newhyp.weights import extend_log_weights, read_log_guess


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
    log_guess = _read_guess(state, name, guess)
    state, data = _with_data(state, data)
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
    reader, first = _found_in_table(state, name, _read_model(state, name, model), data)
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
    _check_function(state, name, reader)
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


def replay(state: State, name: str, model: Any, data: Any, guess: Any, runner: Runner) -> State:
    """The state with a hypothesis that is fitted and weighed as if it had always been there."""
    rivals = [i for i, member in enumerate(state.members) if member.origin != "added"]
    _check_replayable(state, [state.members[i] for i in rivals])
    log_guess = _read_guess(state, name, guess)
    state, data = _with_data(state, data)
    if hypothesis.is_function(model):
        with about(name), one_thread():
            reader = Reader.of_function(joining.on_table(state, hypothesis.wrapped(model)))
        _check_function(state, name, reader)
    else:
        reader = _read_model(state, name, model)
        _check_holds_rows_seen(state, name, reader)
        reader = matching.compared(state, reader, data)
        state = matching.with_columns_of(state, reader)
    others = [state.members[i] for i in rivals]
    scored = max(member.posterior.rows_scored for member in others)
    skipped = max(state.table.count - scored, skipped_rows([reader], state.table))
    (fitted,) = fit_held_rows({name: reader}, state, runner, skipped)

    log_priors = np.array([member.log_prior for member in others])
    evidences = np.array([member.posterior.log_score for member in others])
    log_prior = state.log_mean_prior
    if guess is not None:
        log_prior = logsumexp(log_priors) + log_guess[-1] - logsumexp(log_guess[rivals])
    # Rows that it drops, and that they were scored on, count for neither side.
    early = [_early_score(state, member, fitted.rows_scored) for member in others]
    unmatched = logsumexp(log_priors + early) - logsumexp(log_priors)
    log_odds = log_prior + fitted.log_score - logsumexp(log_priors + evidences) + unmatched
    log_weights = np.r_[state.log_weights, logsumexp(state.log_weights[rivals]) + log_odds]

    reason = ruled_out(fitted, "the rows seen")
    member = Member(name, reader, fitted, "replayed", state.step + 1, np.nan, log_prior, reason)
    scores = np.full((len(log_weights), 2), np.nan)
    scores[-1] = fitted.log_score, fitted.log_score_se
    return state.after("add", [*state.members, member], log_weights, scores)


def _early_score(state: State, member: Member, later: int) -> float:
    """Its log score before its last so many rows."""
    if member.ruled_out or member.posterior.rows_scored <= later:
        return 0.0
    with about(member.name), one_thread():
        posterior.check_can_skip(member.model, state.table.count - later)
        early, rng = replace(member.posterior, pending=later), state.settings.rng(0)
        return posterior.refitted(early, state.settings.tolerance, rng).log_score


def _with_data(state: State, given: Any) -> tuple[State, Batch | None]:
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


def _read_guess(state: State, name: str, guess: Any) -> np.ndarray:
    check_names([*state.names, name])
    log_guess = read_log_guess(guess, [*state.names, name], state.log_weights)
    if log_guess[-1] == -np.inf:
        raise NewhypError(
            f"`guess` gives {name!r} zero, which Bayes' rule never lifts. Give it more."
        )
    return log_guess


def _read_model(state: State, name: str, model: Any) -> Reader:
    with about(name):
        reader = hypothesis.read(model)
    # An outcome that is called as another hypothesis calls it has the same column.
    known = {n: x for member in state.live for n, x in member.reader.sources.items()}
    sources = {o.column: known[o.column] for o in reader.model.outcomes if o.column in known}
    return replace(reader, sources=sources)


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


def _check_function(state: State, name: str, reader: Reader) -> None:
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


def _check_replayable(state: State, rivals: list[Member]) -> None:
    reasons = {
        "the ensemble started from `weights=`": state.settings.weights_given,
        "`forgetting` is on": state.settings.forgetting < 1,
        "no starting hypothesis is left": all(member.ruled_out for member in rivals),
    }
    for reason, holds in reasons.items():
        if holds:
            raise NewhypError(
                "With `replay=True` a newcomer's odds come from a Bayes factor, which is "
                f"undefined here because {reason}. Add it without `replay`, or "
                "start a new ensemble."
            )


def _check_holds_rows_seen(state: State, name: str, reader: Reader) -> None:
    model, table = reader.model, state.table
    with about(name):
        held = model.outcomes_in(model.held, state.outcomes)
        if where := comparable.difference(held, table.outcomes.rows):
            raise NewhypError(
                f"with `replay=True` it must hold all the rows seen, in their order, but it has "
                f"different outcomes: {where}. {comparable.ONE_SCALE}"
            )
    rows_of = {m.name: (m.model, m.posterior.store.rows) for m in state.complete}
    comparable.check_measures({name: (model, model.held)} | rows_of, state.outcomes)
