"""Algorithm 1 (a): Bayes' rule on a batch, and dropping hypotheses."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_newhyp import forgetting, posterior
from pymc_newhyp.errors import ImpossibleData, NewhypError, about
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.models.binding import Table
from pymc_newhyp.posterior import Posterior
from pymc_newhyp.rows import Rows, Store, same_values
from pymc_newhyp.state import Member, Settings, State
from pymc_newhyp.steps import agreement
from pymc_newhyp.steps.starting import ruled_out
from pymc_newhyp.work import Runner


def bind_batch(state: State, table: Table) -> tuple[dict[str, Rows], Rows]:
    """The table's rows for each live hypothesis, and their outcomes."""
    batches = {member.name: member.bind(table, state.outcomes) for member in state.live}
    bound_rows = {member.name: (member.bound, batches[member.name]) for member in state.live}
    for member in state.live:
        with about(member.name):
            if member.by_rule:
                agreement.check_same_meaning(member.bound, batches[member.name], state.outcomes)
                _check_borrowed(member, batches)
            earlier = member.posterior.store.rows
            agreement.check_same_scale(member.bound, batches[member.name], earlier)
    return batches, agreement.common_outcomes(bound_rows, state.outcomes)


def _check_borrowed(member: Member, batches: dict[str, Rows]) -> None:
    for column in member.borrowed:
        own = batches[member.name].columns[column]
        for name, rows in batches.items():
            if not same_values(own, rows.columns.get(column, own)):
                raise NewhypError(
                    f"its container {column!r} served as the design of {name!r}, but means "
                    "something else there. Remove it, and add it again with `design=`."
                )


def update(state: State, table: Table, allow_repeat: bool, runner: Runner) -> State:
    if not table.count:
        return state
    batches, outcomes = bind_batch(state, table)
    if not outcomes.count:
        return state
    witnessed = batches[state.witness.name] if state.witness else outcomes
    if not allow_repeat:
        _refuse_repeats(state, witnessed)
    for member in state.live:
        if member.bound.compiled.own_rows_only and member.posterior.store.count:
            with about(member.name):
                raise member.bound.cannot_take_rows()
    learnt = _learn(state, batches, runner)
    members = [learnt[m.name].member if m.name in learnt else m for m in state.members]
    scores = np.array([learnt[n][1:] if n in learnt else [np.nan] * 3 for n in state.names])
    if all(member.ruled_out for member in members):
        first = learnt[state.live[0].name].member
        raise ImpossibleData(
            f"The batch is impossible under every hypothesis: {first.name!r}, for one. "
            f"{first.ruled_out} Check the outcomes, or `add` a model that allows them."
        )
    possible = np.array([not member.ruled_out for member in members])
    kept = state.settings.forgetting**outcomes.count
    log_weights = np.full(len(members), -np.inf)
    log_weights[possible] = kept * state.log_weights[possible] + scores[possible, 2]
    # The ledger follows the witness, which changes if it is ruled out.
    same_witness = not state.witness or not learnt[state.witness.name].member.ruled_out
    ledger = state.ledger.extended(witnessed) if same_witness else None
    seen = state.seen.extended(outcomes)
    return state.after(
        "update", members, log_weights, scores[:, :2], seen=seen, known_ledger=ledger
    )


def _refuse_repeats(state: State, batch: Rows) -> None:
    seen, outcomes = state.seen.rows, [outcome.name for outcome in state.outcomes]
    if witness := state.witness:
        seen = witness.posterior.store.rows
        outcomes = [*witness.bound.outcome_columns(state.outcomes).values()]
    if (row := state.ledger.first_repeat(batch, seen, outcomes)) is not None:
        raise NewhypError(
            f"The batch repeats rows that the ensemble has already seen, such as its row {row}. "
            "Pass only new rows. To score a new model on the rows seen, `add` it with "
            "`replay=True`. If these really are new, pass `allow_repeat=True`."
        )


class _Learnt(NamedTuple):
    """A member after a batch, the batch's log score with its error, and that score discounted."""

    member: Member
    log_score: float
    error: float
    earned: float


def _learn(state: State, batches: dict[str, Rows], runner: Runner) -> dict[str, _Learnt]:
    stores = {m.name: m.posterior.store.extended(batches[m.name]) for m in state.live}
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
    possible = np.isfinite(member.bound.density.pointwise(points, batch)).any(axis=0)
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
    return state.after(event, members, state.log_weights[kept])
