"""Algorithm 1 (a): Bayes' rule on a batch, and dropping hypotheses."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import numpy as np

from pymc_newhyp.algorithm import comparable, forgetting, matching, old_rows, rebuilding
from pymc_newhyp.algorithm.start import ruled_out
from pymc_newhyp.algorithm.state import Member, Settings, State
from pymc_newhyp.data.batch import Batch, is_fresh
from pymc_newhyp.data.columns import first_difference
from pymc_newhyp.data.repeats import Ledger, labels_again
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.data.stored import as_stored
from pymc_newhyp.data.table import Table
from pymc_newhyp.errors import ImpossibleData, NewhypError, about
from pymc_newhyp.inference import posterior
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.inference.posterior import Posterior
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Factoring
from pymc_newhyp.model.reader import Reader
from pymc_newhyp.parallel import Runner, one_thread
from pymc_newhyp.streams import Stream


def read_batch(
    state: State, batch: Batch, built: Mapping[str, tuple[Model, Rows]]
) -> tuple[dict[str, Rows], Rows]:
    """The batch's rows for each live hypothesis, and their outcomes. Functions' are `built`."""
    rows_of = {
        m.name: built.get(m.name) or (m.model, m.rows(batch, state.outcomes)) for m in state.live
    }
    rows = {name: own for name, (_, own) in rows_of.items()}
    for member in state.live:
        if member.origin == "added" and member.name not in built:
            with about(member.name):
                _check_newcomer(state, member, rows)
    return rows, comparable.common_outcomes(rows_of, state.outcomes)


def _without_impossible_logs(state: State, batch: Batch) -> State:
    """A model of an outcome's log cannot be built on a zero, and gives it no probability."""
    reasons = {}
    for member in state.live:
        source = member.reader.function
        if reason := source and source.recipe.impossible(batch.as_frame(source.recipe.outcomes)):
            reasons[member.name] = f"I{reason[1:]}"
    if len(reasons) == len(state.live):
        name, reason = next(iter(reasons.items()))
        raise _impossible(name, reason)
    members = (
        replace(m, ruled_out=reasons[m.name]) if m.name in reasons else m for m in state.members
    )
    return replace(state, members=tuple(members)) if reasons else state


def _impossible(name: str, reason: str) -> ImpossibleData:
    return ImpossibleData(
        f"The batch is impossible under every hypothesis: {name!r}, for one. {reason} Check the "
        "outcomes, or `add` a model that allows them."
    )


def _advanced_functions(state: State, batch: Batch) -> dict[str, Member]:
    """Each function, built anew, with the batch's rows pending."""
    advanced, grown = {}, cache(partial(state.table.followed_by, batch))
    for member in state.live:
        if source := member.reader.function:
            rng = state.settings.rng(state.step + 1, Stream.REBUILD)
            with about(member.name), one_thread():
                source, fitted = rebuilding.advanced(
                    source, member.posterior, grown(), state.settings.tolerance, rng
                )
            advanced[member.name] = replace(
                member, reader=Reader.of_function(source), posterior=fitted
            )
    return advanced


def _checked_ledger(
    state: State, table: Table, rows: dict[str, Rows], batch: Batch, allow_repeat: bool
) -> Ledger:
    if state.complete:
        ledger, new = state.ledger, rows[state.complete[0].name]
    else:
        names = table.numbers
        ledger = (
            state.ledger
            if names == state.table.numbers
            else state.ledger_of([n for n in names if state.table.covers(n, 0)])
        )
        new = table.with_numbers(names, state.table.count)
    return (
        ledger.extended(new)
        if allow_repeat
        else ledger.checked(new, partial(_labels_again, state.table, batch))
    )


def _check_newcomer(state: State, member: Member, rows: dict[str, Rows]) -> None:
    own = rows[member.name]
    # It may hold the rows from its entry on, or the whole table.
    for first in {member.posterior.store.count, state.table.count}:
        comparable.check_not_transformed(member.model, first, own, state.outcomes)
    for column in member.borrowed if member.by_rule else ():
        for name, theirs in rows.items():
            if column in theirs.columns and first_difference(
                own.columns[column], theirs.columns[column]
            ):
                raise NewhypError(
                    f"its container {column!r} served as the design of {name!r}, but means "
                    "something else there. Remove it, and add it again with `design=`."
                )


def update(state: State, batch: Batch, allow_repeat: bool, runner: Runner) -> State:
    """The state after a batch: each weight times its hypothesis's predictive density of it."""
    if not batch.count:
        return state
    state = _without_impossible_logs(state, batch)
    functions = _advanced_functions(state, batch)
    built = {name: (m.model, m.posterior.pending_rows) for name, m in functions.items()}
    rows, outcomes = read_batch(state, batch, built)
    if not outcomes.count:
        return state
    columns_read: dict[str, str] = {}
    for member in state.live:
        columns_read |= member.reader.columns_read(batch, state.outcomes)
    table = state.table.extended(outcomes, batch, columns_read)
    ledger = _checked_ledger(state, table, rows, batch, allow_repeat)
    waiting = []
    for member in state.live:
        if member.copied and member.by_rule:
            old_rows.check_copy(member, table, rows[member.name])
        waiting.append(
            functions.get(member.name) or _awaiting(state, table, member, rows[member.name])
        )
    learnt = _update_members(state, waiting, runner)
    members = [learnt[m.name].member if m.name in learnt else m for m in state.members]
    results = np.array([learnt[n][1:] if n in learnt else [np.nan] * 3 for n in state.names])
    scores, earned = results[:, :2], results[:, 2]
    if all(member.ruled_out for member in members):
        first = learnt[state.live[0].name].member
        raise _impossible(first.name, first.ruled_out)
    possible = np.array([not member.ruled_out for member in members])
    kept = state.settings.forgetting**outcomes.count
    log_weights = np.full(len(members), -np.inf)
    log_weights[possible] = kept * state.log_weights[possible] + earned[possible]
    # The ledger follows one member's columns, unless that is ruled out.
    follows = not any(learnt[m.name].member.ruled_out for m in state.complete[:1])
    return state.after(
        "update",
        members,
        log_weights,
        scores,
        table=table,
        known_ledger=ledger if follows else None,
    )


def _labels_again(table: Table, batch: Batch) -> int:
    if batch.index is None or is_fresh(batch.index):
        return 0
    return labels_again(as_stored(batch.index), table.last_labels(32 + 2 * batch.count))


class _Learnt(NamedTuple):
    """A member after a batch, the batch's log score with its error, and that score discounted."""

    member: Member
    log_score: float
    error: float
    earned: float


def _awaiting(state: State, table: Table, member: Member, rows: Rows) -> Member:
    fitted, like = member.posterior, None
    if not fitted.store.count:
        like = matching.columns_to_share(table, member.reader, state.outcomes)
    elif member.model.factoring is not Factoring.INDEPENDENT:
        with about(member.name):
            raise member.model.cannot_take_rows()
    return replace(member, posterior=fitted.awaiting(rows, like))


def _update_members(state: State, waiting: list[Member], runner: Runner) -> dict[str, _Learnt]:
    """`waiting` has each live member with the batch's rows pending."""
    jobs = {
        member.name: partial(
            _take_in,
            before.posterior.log_score,
            replace(member.posterior, prior_fits=()) if runner.executor else member.posterior,
            state.settings,
            state.settings.rng(state.step + 1),
        )
        for before, member in zip(state.live, waiting, strict=True)
    }
    learnt, results = {}, runner.run("Updating", jobs)
    for before, member, (fits, error, discounted) in zip(state.live, waiting, results, strict=True):
        old, count = before.posterior, member.posterior.pending
        new = replace(member.posterior, fits=fits, pending=0)
        reason = "" if any(fits) else ruled_out(new, _culprit(member.posterior, state))
        baseline = state.settings.forgetting**count * member.baseline_se + discounted.error
        # Carrying a function's draws to its new model may have added to their error.
        carried = abs(member.posterior.fit_se**2 - old.fit_se**2) if member.reader.function else 0
        error = np.hypot(np.sqrt(error**2 + carried), new.tilt_se - old.tilt_se)
        member = replace(member, posterior=new, ruled_out=reason, baseline_se=baseline)
        learnt[member.name] = _Learnt(
            member, new.log_score - old.log_score, error, discounted.log_score
        )
    return learnt


def _take_in(
    before: float, old: Posterior, settings: Settings, rng: np.random.Generator
) -> tuple[tuple[Fit | None, ...], float, forgetting.Discounted]:
    new, error = posterior.learn(old, settings.tolerance, rng)
    options = settings.forgetting, settings.tolerance, rng
    return new.fits, error, forgetting.discount(before, old, new, *options)


def _culprit(waiting: Posterior, state: State) -> str:
    points, rows = waiting.resampled(16, state.settings.rng(state.step)), waiting.store.rows
    values = waiting.model.pointwise(points, rows, slice(waiting.count, None))
    possible, where = np.isfinite(values).any(axis=0), f"the batch of step {state.step + 1}"
    return where if possible.all() else f"row {np.argmin(possible)} of {where}"


def drop(state: State, names: Sequence[str], event: str) -> State:
    if not names:
        return state
    if all(member.name in names for member in state.live):
        raise NewhypError(
            f"Dropping {list(names)} would leave no hypothesis with any weight. Keep at least one."
        )
    kept = [name not in names for name in state.names]
    members = [member for member in state.members if member.name not in names]
    return matching.rematched(state.after(event, members, state.log_weights[kept]))
