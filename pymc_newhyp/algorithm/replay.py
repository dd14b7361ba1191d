"""Fit a new hypothesis to the rows seen, and weigh it by its Bayes factor."""

from typing import Any

import numpy as np
from scipy.special import logsumexp

from pymc_newhyp import hypothesis
from pymc_newhyp.algorithm import arrival, comparable, joining, matching
from pymc_newhyp.algorithm.start import fit_held_rows, ruled_out, skipped_rows
from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.inference import posterior
from pymc_newhyp.model.reader import Reader
from pymc_newhyp.parallel import Runner, one_thread


def replay(state: State, name: str, model: Any, data: Any, guess: Any, runner: Runner) -> State:
    """The state with a hypothesis that is fitted and weighed as if it had always been there."""
    rivals = [i for i, member in enumerate(state.members) if member.origin != "added"]
    _check_replayable(state, [state.members[i] for i in rivals])
    log_guess = arrival.read_guess(state, name, guess)
    state, data = arrival.with_data(state, data)
    if hypothesis.is_function(model):
        with about(name), one_thread():
            reader = Reader.of_function(joining.on_table(state, hypothesis.wrapped(model)))
        arrival.check_function(state, name, reader)
    else:
        reader = arrival.read_model(state, name, model)
        _check_holds_rows_seen(state, name, reader)
        reader = matching.compared(state, reader, data)
        state = matching.with_columns_of(state, reader)
    reference = _reference(state, rivals)
    others = [state.members[i] for i in reference]
    scored = max(member.posterior.rows_scored for member in others)
    skipped = max(state.table.count - scored, skipped_rows([reader], state.table))
    (fitted,) = fit_held_rows({name: reader}, state, runner, skipped)

    log_priors = np.array([member.log_prior for member in others])
    evidences = np.array([member.posterior.log_score for member in others])
    log_prior = state.log_mean_prior
    if guess is not None:
        total = logsumexp([state.members[i].log_prior for i in rivals])
        log_prior = total + log_guess[-1] - logsumexp(log_guess[rivals])
    # Rows that it drops, and that they were scored on, count for neither side.
    early = [_early_score(state, member, fitted.rows_scored) for member in others]
    unmatched = logsumexp(log_priors + early) - logsumexp(log_priors)
    log_odds = log_prior + fitted.log_score - logsumexp(log_priors + evidences) + unmatched
    log_weights = np.r_[state.log_weights, logsumexp(state.log_weights[reference]) + log_odds]

    reason = ruled_out(fitted, "the rows seen")
    member = Member(name, reader, fitted, "replayed", state.step + 1, np.nan, log_prior, reason)
    scores = np.full((len(log_weights), 2), np.nan)
    scores[-1] = fitted.log_score, fitted.log_score_se
    return state.after("add", [*state.members, member], log_weights, scores)


def _reference(state: State, rivals: list[int]) -> list[int]:
    """The rivals that it is measured against, which have all been scored on the same rows.

    Earlier replays serve only if no starting hypothesis is left, so their order does not matter.
    """
    alive = {i: state.members[i] for i in rivals if not state.members[i].ruled_out}
    if any(member.origin == "start" for member in alive.values()):
        return [i for i in rivals if state.members[i].origin == "start"]
    most = max(member.posterior.rows_scored for member in alive.values())
    return [i for i, member in alive.items() if member.posterior.rows_scored == most]


def _early_score(state: State, member: Member, later: int) -> float:
    """Its log score before its last so many rows."""
    if member.ruled_out or member.posterior.rows_scored <= later:
        return 0.0
    with about(member.name), one_thread():
        posterior.check_can_skip(member.model, state.table.count - later)
        tolerance, rng = state.settings.tolerance, state.settings.rng(0)
        return posterior.rewound(member.posterior, later, tolerance, rng).log_score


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
