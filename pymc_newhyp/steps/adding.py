"""Algorithm 1 (b) and (c): a new hypothesis gets its weight and its prior."""

from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import logsumexp

from pymc_newhyp import posterior
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.forecast import Forecaster, mixture_draws
from pymc_newhyp.hypothesis import Bound
from pymc_newhyp.models.binding import Table
from pymc_newhyp.posterior import Posterior, Tilt
from pymc_newhyp.rows import Rows
from pymc_newhyp.state import Member, State
from pymc_newhyp.steps import agreement, design
from pymc_newhyp.steps.design import Design
from pymc_newhyp.steps.starting import check_names, fit_held_rows, read_models, ruled_out
from pymc_newhyp.tilt import strength_mixture, tilt_towards
from pymc_newhyp.weights import extend_log_weights, read_log_guess
from pymc_newhyp.work import Runner

FEW_ROWS = 32
FORECAST_DRAWS = 4000
FORECAST_VALUES = 2_000_000
MAX_SELF_FORECASTS = 40


def add(
    state: State,
    name: str,
    model: Any,
    given_design: Any,
    strength: Any,
    self_forecast: Any,
    guess: Any,
) -> State:
    """Algorithm 1 (b) and (c)."""
    if self_forecast not in (None, "prior", "implicit"):
        raise NewhypError(
            f"`self_forecast` must be None, 'prior' or 'implicit', not {self_forecast!r}."
        )
    strengths, shares = strength_mixture(strength, state.seen.count)
    bound, log_guess = _read_newcomer(state, name, model, guess)
    _check_comparable(state, name, bound)
    rng, tolerance = state.settings.rng(state.step + 1), state.settings.tolerance

    log_weights = extend_log_weights(state.log_weights, log_guess)
    tilt, rows = Tilt(), Design({})
    if strengths.any():
        rows = design.choose(state, name, bound, given_design, rng)
        newcomer = _Newcomer(state, name, bound, rows, strengths, shares)
        tilt = newcomer.tilt(self_forecast, float(np.exp(log_weights[-1])))
        bound.snapshot()
    with about(name):
        prior = posterior.enter(bound.density, tilt, tolerance, rng)

    member = Member(name, bound, prior, "added", state.step + 1, borrowed=rows.borrowed)
    return state.after("add", [*state.members, member], log_weights)


def _read_newcomer(state: State, name: str, model: Any, guess: Any) -> tuple[Bound, np.ndarray]:
    check_names([*state.names, name])
    log_guess = read_log_guess(guess, [*state.names, name], state.log_weights)
    if log_guess[-1] == -np.inf:
        raise NewhypError(
            f"`guess` gives {name!r} zero, which Bayes' rule never lifts. Give it more."
        )
    return read_models({name: model})[name], log_guess


def _check_comparable(state: State, name: str, bound: Bound) -> None:
    """Refuse now a newcomer that the next batch would show to be about something else."""
    old = state.live[0]
    agreement.check_measures({old.name: (old.bound, None), name: (bound, None)}, state.outcomes)
    with about(name):
        if reason := agreement.clash(bound, bound.held, design.stored_rows_held(state, bound)):
            raise NewhypError(reason)
        # The model may hold the latest rows, or the first ones, on another scale.
        seen = _seen_as_columns(state, bound)
        for part in (slice(-bound.held.count, None), slice(bound.held.count)):
            agreement.check_same_meaning(bound, seen.take(part), state.outcomes)
    if bound.raw is not None:
        # A Bambi model keeps its table, so the others can say what its outcomes should be.
        try:
            theirs = old.bound.bind(Table(bound.raw), state.outcomes)
        except NewhypError:
            return
        both = {old.name: (old.bound, theirs), name: (bound, bound.held)}
        agreement.common_outcomes(both, state.outcomes)


def _seen_as_columns(state: State, bound: Bound) -> Rows:
    """The outcomes seen, and the inputs kept for all of them, under the newcomer's names."""
    columns = bound.outcome_columns(state.outcomes)
    outcomes = {column: state.seen.rows.columns[outcome] for outcome, column in columns.items()}
    if state.witness and not (state.witness.bound.prepare or bound.prepare):
        return state.witness.posterior.store.rows.with_columns(outcomes)
    return Rows(outcomes, state.seen.count)


class _Newcomer:
    """A hypothesis on its way in, with the design at which the others forecast for it."""

    def __init__(
        self,
        state: State,
        name: str,
        bound: Bound,
        rows: Design,
        strengths: np.ndarray,
        shares: np.ndarray,
    ) -> None:
        self.state, self.name, self.bound = state, name, bound
        self.strengths, self.shares, self.size = strengths, shares, rows.rows[name].count
        by_name = rows.rows
        if self.size < FEW_ROWS and all(
            b.density.separable for b in [bound, *(m.bound for m in state.live)]
        ):
            # Copies of a few rows are the cheapest way to more draws of them.
            copies = np.tile(np.arange(self.size), -(-FEW_ROWS // self.size))
            by_name = {owner: own.take(copies) for owner, own in by_name.items()}
        self.rows = by_name[name]
        self.old = [member.forecaster(by_name[member.name]) for member in state.live]
        self.draws = int(np.clip(FORECAST_VALUES // self.rows.count, 200, FORECAST_DRAWS))

    def tilt(self, self_forecast: str | None, weight: float) -> Tilt:
        """Prop. 3. With `self_forecast`, the newcomer joins the forecast at its `weight`."""
        if self_forecast == "prior":
            return self._tilted_by(self._entered(Tilt()), weight)[0]
        tilt, spread = self._tilted_by(None, 0.0)
        if self_forecast is None:
            return tilt
        # The tilt depends on the newcomer's forecast, which depends on the tilt.
        for _ in range(MAX_SELF_FORECASTS):
            tilt, wider = self._tilted_by(self._entered(tilt), weight)
            if wider <= 1.005 * spread:
                return tilt
            spread = wider
        raise NewhypError(
            f"Hypothesis {self.name!r}: its own forecast grows without settling. Raise `strength`, "
            "or leave `self_forecast` out."
        )

    def _entered(self, tilt: Tilt) -> Posterior:
        with about(self.name):
            return posterior.enter(self.bound.density, tilt, 0.2, self._rng(1))

    def _rng(self, purpose: int) -> np.random.Generator:
        return self.state.settings.rng(self.state.step + 1, purpose)

    def _tilted_by(self, own: Posterior | None, weight: float) -> tuple[Tilt, float]:
        """The tilt, and how widely the forecast behind it is spread."""
        state, rng = self.state, self._rng(2)
        forecasters, weights = self.old, np.exp(state.live_log_weights)
        if own:
            forecasters = [*forecasters, Forecaster(self.name, self.bound, own, self.rows)]
            weights = np.r_[(1 - weight) * weights, weight]
        draws = mixture_draws(forecasters, weights, state.outcomes, self.draws, rng)
        with about(self.name):
            columns = self.bound.outcome_columns(state.outcomes)
            draws = {columns[outcome]: values for outcome, values in draws.items()}
            tilt = tilt_towards(self.bound, self.rows, draws, self.strengths, self.shares, rng)
        spread = sum(float(np.abs(x - x.mean(axis=0)).mean()) for x in draws.values())
        return replace(tilt, design_rows=self.size), spread


def replay(state: State, name: str, model: Any, guess: Any, runner: Runner) -> State:
    """Add a hypothesis as if it had been there from the start."""
    rivals = [i for i, member in enumerate(state.members) if member.origin != "added"]
    _check_replayable(state, [state.members[i] for i in rivals])
    bound, log_guess = _read_newcomer(state, name, model, guess)
    stored = _check_holds_rows_seen(state, name, bound)
    stores = [member.posterior.store for member in state.live]
    (fitted,) = fit_held_rows({name: bound}, state.settings, runner, stores)

    log_priors = np.array([state.members[i].log_prior for i in rivals])
    evidences = np.array([state.members[i].posterior.log_score for i in rivals])
    log_prior = state.log_mean_prior
    if guess is not None:
        log_prior = logsumexp(log_priors) + log_guess[-1] - logsumexp(log_guess[rivals])
    log_odds = log_prior + fitted.log_score - logsumexp(log_priors + evidences)
    log_weights = np.r_[state.log_weights, logsumexp(state.log_weights[rivals]) + log_odds]

    member = Member(name, bound, fitted, "replayed", state.step + 1, log_prior=log_prior)
    member = replace(
        member,
        ruled_out=ruled_out(fitted, "the rows seen"),
        clash=agreement.clash(bound, bound.held, stored),
    )
    scores = np.full((len(log_weights), 2), np.nan)
    scores[-1] = fitted.log_score, fitted.log_score_se
    return state.after("add", [*state.members, member], log_weights, scores)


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


def _check_holds_rows_seen(state: State, name: str, bound: Bound) -> dict[str, tuple[Bound, Rows]]:
    with about(name):
        if where := agreement.difference(
            bound.outcomes_in(bound.held, state.outcomes), state.seen.rows
        ):
            raise NewhypError(
                f"with `replay=True` it must hold all the rows seen, in their order, but it has "
                f"different outcomes: {where}. {agreement.ONE_SCALE}"
            )
    stored = design.stored_rows_at(state, 0, bound.held.count)
    agreement.check_measures({name: (bound, bound.held)} | stored, state.outcomes)
    return stored
