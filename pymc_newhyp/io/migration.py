"""Bring a state that version 0.1.0 saved up to date."""

from dataclasses import replace

import numpy as np

from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.errors import about
from pymc_newhyp.inference import posterior
from pymc_newhyp.inference.posterior import Posterior
from pymc_newhyp.model.interface import Model
from pymc_newhyp.streams import Stream
from pymc_newhyp.weights import normalise


def was_misread(model: Model) -> bool:
    """Whether that version dropped a point mass of the model, or left its labels unsorted."""
    unsorted = model.labels and (model.labels.share is not None or not model.observes_mixture)
    return bool(unsorted) or model.has_inner_masses


def migrate(state: State) -> State:
    """Refit the hypotheses that were misread, and put their weights right."""
    members = [
        _refitted(state, m) if m in state.live and was_misread(m.model) else m
        for m in state.members
    ]
    log_weights = state.log_weights
    # Otherwise a weight is not in proportion to the whole score, and stays as it was saved.
    plain = state.settings.forgetting == 1 and not state.settings.weights_given
    if plain and members != list(state.members):
        gains = [
            0.0 if new is old else new.posterior.log_score - old.posterior.log_score
            for new, old in zip(members, state.members, strict=True)
        ]
        log_weights = normalise(log_weights + gains)
    # Equal priors were saved as ones, and given priors with a sum of one.
    equal = any(member.log_prior == 0 for member in members if member.origin != "added")
    starters = np.count_nonzero(state.records.rows.columns["step"] == 0)
    log_mean_prior = 0.0 if equal else -float(np.log(starters))
    return replace(
        state, members=tuple(members), log_weights=log_weights, log_mean_prior=log_mean_prior
    )


def _refitted(state: State, member: Member) -> Member:
    with about(member.name):
        return replace(member, posterior=_refit(member.posterior, state))


def _refit(old: Posterior, state: State) -> Posterior:
    tolerance, rng = state.settings.tolerance, state.settings.rng(state.step, Stream.MIGRATION)
    if old.rows_unscored:
        first = old.store.head(old.rows_unscored)
        new = replace(
            posterior.start(old.model, first.rows, None, False, tolerance, rng), store=first
        )
    else:
        new = posterior.enter(old.model, old.tilt, tolerance, rng)
    if not old.rows_scored:
        return new
    waiting = replace(new, store=old.store, pending=old.rows_scored)
    return posterior.learn(waiting, tolerance, rng)[0]
