"""Algorithm 1 (a): Bayes' rule on a batch, and dropping hypotheses."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_newhyp.algorithm import comparable, forgetting, matching, old_rows
from pymc_newhyp.algorithm.start import ruled_out
from pymc_newhyp.algorithm.state import Member, Settings, State
from pymc_newhyp.data.batch import Batch, is_fresh
from pymc_newhyp.data.columns import first_difference
from pymc_newhyp.data.repeats import labels_again
from pymc_newhyp.data.rows import Rows, Store
from pymc_newhyp.data.table import Table, as_stored
from pymc_newhyp.errors import ImpossibleData, NewhypError, about
from pymc_newhyp.inference import posterior
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.inference.posterior import Posterior
from pymc_newhyp.model.layout import Factoring
from pymc_newhyp.parallel import Runner


def read_batch(state: State, batch: Batch) -> tuple[dict[str, Rows], Rows]:
    """The batch's rows for each live hypothesis, and their outcomes."""
    rows = {member.name: member.rows(batch, state.outcomes) for member in state.live}
    for member in state.live:
        if member.origin == "added":
            with about(member.name):
                _check_newcomer(state, member, rows)
    rows_of = {member.name: (member.model, rows[member.name]) for member in state.live}
    return rows, comparable.common_outcomes(rows_of, state.outcomes)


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
    rows, outcomes = read_batch(state, batch)
    if not outcomes.count:
        return state
    fullest = rows[state.complete[0].name] if state.complete else outcomes
    if allow_repeat:
        ledger = state.ledger.extended(fullest)
    else:
        ledger = state.ledger.checked(fullest, partial(_labels_again, state.table, batch))
    columns_read: dict[str, str] = {}
    for member in state.live:
        if member.model.factoring is not Factoring.INDEPENDENT and member.posterior.store.count:
            with about(member.name):
                raise member.model.cannot_take_rows()
        columns_read |= member.reader.columns_read(batch, state.outcomes)
    table = state.table.extended(outcomes, batch, columns_read)
    for member in state.live:
        if member.copied and member.by_rule:
            old_rows.check_copy(member, table, rows[member.name])
    learnt = _update_members(state, table, rows, runner)
    members = [learnt[m.name].member if m.name in learnt else m for m in state.members]
    results = np.array([learnt[n][1:] if n in learnt else [np.nan] * 3 for n in state.names])
    scores, earned = results[:, :2], results[:, 2]
    if all(member.ruled_out for member in members):
        first = learnt[state.live[0].name].member
        raise ImpossibleData(
            f"The batch is impossible under every hypothesis: {first.name!r}, for one. "
            f"{first.ruled_out} Check the outcomes, or `add` a model that allows them."
        )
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


def _update_members(
    state: State, table: Table, batches: dict[str, Rows], runner: Runner
) -> dict[str, _Learnt]:
    stores = {}
    for member in state.live:
        store = member.posterior.store
        like = (
            None if store.count else matching.columns_to_share(table, member.reader, state.outcomes)
        )
        stores[member.name] = store.extended(batches[member.name], like)
    jobs = {
        member.name: partial(
            _take_in,
            replace(member.posterior, prior_fits=()) if runner.executor else member.posterior,
            batches[member.name],
            stores[member.name],
            state.settings,
            state.settings.rng(state.step + 1),
        )
        for member in state.live
    }
    learnt, results = {}, runner.run("Updating", jobs)
    for member, (fits, error, discounted) in zip(state.live, results, strict=True):
        old, batch = member.posterior, batches[member.name]
        new = replace(old, store=stores[member.name], fits=fits)
        reason = "" if any(fits) else ruled_out(new, _culprit(member, batch, state))
        baseline = state.settings.forgetting**batch.count * member.baseline_se + discounted.error
        member = replace(member, posterior=new, ruled_out=reason, baseline_se=baseline)
        score, error = new.log_score - old.log_score, np.hypot(error, new.tilt_se - old.tilt_se)
        learnt[member.name] = _Learnt(member, score, error, discounted.log_score)
    return learnt


def _take_in(
    old: Posterior, batch: Rows, store: Store, settings: Settings, rng: np.random.Generator
) -> tuple[tuple[Fit | None, ...], float, forgetting.Discounted]:
    fits, error = posterior.learn(old, batch, store, settings.tolerance, rng)
    new = replace(old, store=store, fits=fits)
    return fits, error, forgetting.discount(old, new, settings.forgetting, settings.tolerance, rng)


def _culprit(member: Member, batch: Rows, state: State) -> str:
    points = member.posterior.resampled(16, state.settings.rng(state.step))
    possible = np.isfinite(member.model.pointwise(points, batch)).any(axis=0)
    where = f"the batch of step {state.step + 1}"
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
