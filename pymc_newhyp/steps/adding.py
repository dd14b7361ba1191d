"""Algorithm 1 (b) and (c): a new hypothesis gets its weight and its prior."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.special import logsumexp

from pymc_newhyp import posterior
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.forecast import Forecaster, even_draws
from pymc_newhyp.hypothesis import Bound
from pymc_newhyp.inference.fit import to_weights
from pymc_newhyp.models.binding import Table
from pymc_newhyp.models.containers import Column
from pymc_newhyp.posterior import Posterior, Tilt
from pymc_newhyp.rows import Rows
from pymc_newhyp.state import Member, State
from pymc_newhyp.steps import agreement, design
from pymc_newhyp.steps.design import Design
from pymc_newhyp.steps.starting import check_names, fit_held_rows, read_models, ruled_out
from pymc_newhyp.tilt import Draws, strength_mixture, tilt_towards, with_tilt_errors
from pymc_newhyp.weights import extend_log_weights, read_log_guess
from pymc_newhyp.work import Runner

FEW_ROWS = 32
# A tilt's error goes as the root of its strength over the outcomes drawn, at all rows together.
DRAWS_PER_STRENGTH, FORECAST_VALUES = 8000, (500_000, 8_000_000)
# Draws that are kept for each row.
MIN_DRAWS, EVEN_DRAWS, MAX_DRAWS = 100, 1000, 4000
KEPT_VALUES = 1_000_000
# The tolerance of a fit that is needed only for its draws.
ROUGH = 0.2
MAX_SELF_FORECASTS, SETTLED = 40, 0.005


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

    log_weights = extend_log_weights(state.log_weights, log_guess)
    if strengths.any():
        rows = design.choose(state, name, bound, given_design)
        newcomer = _Newcomer(state, name, bound, rows, strengths, shares)
        prior = newcomer.prior(self_forecast, float(np.exp(log_weights[-1])))
        bound.snapshot()
    else:
        rows, rng = Design({}), state.settings.rng(state.step + 1)
        with about(name):
            prior = posterior.enter(bound.density, Tilt(), state.settings.tolerance, rng)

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
        wanted = np.clip(DRAWS_PER_STRENGTH * strengths.max(), *FORECAST_VALUES) / self.rows.count
        numbers = sum(math.prod(x.row_shape) for x in self._outcome_specs())
        # Only single numbers can be put in order and thinned.
        most = min(EVEN_DRAWS if numbers == 1 else MAX_DRAWS, KEPT_VALUES // self.rows.count)
        self.draws = int(max(min(wanted, most), MIN_DRAWS)) // 2
        self.thinning = max(1, int(wanted / 2 / self.draws)) if numbers == 1 else 1

    def _outcome_specs(self) -> list[Column]:
        bound = self.state.live[0].bound
        columns = bound.outcome_columns(self.state.outcomes).values()
        return [bound.compiled.structure.columns[column] for column in columns]

    def prior(self, self_forecast: str | None, weight: float) -> Posterior:
        """Prop. 3. With `self_forecast`, the newcomer joins the forecast at its `weight`."""
        own = self._entered(Tilt(), ROUGH) if self_forecast == "prior" else None
        halves = self._forecast(own, weight)
        if self_forecast == "implicit":
            halves = self._settled(halves, weight)
        prior = self._entered(self._tilt(halves), self.state.settings.tolerance)
        with about(self.name):
            return with_tilt_errors(self.bound, self.rows, halves, prior, self._rng(4))

    def _settled(self, halves: list[Draws], weight: float) -> list[Draws]:
        """The tilt depends on the newcomer's forecast, which depends on the tilt."""
        for _ in range(MAX_SELF_FORECASTS):
            before, halves = (
                halves,
                self._forecast(self._entered(self._tilt(halves), ROUGH), weight),
            )
            if abs(_spread(halves) - _spread(before)) <= SETTLED * _spread(before):
                return halves
        raise NewhypError(
            f"Hypothesis {self.name!r}: its own forecast grows without settling. Raise `strength`, "
            "or leave `self_forecast` out."
        )

    def _entered(self, tilt: Tilt, tolerance: float) -> Posterior:
        with about(self.name):
            return posterior.enter(self.bound.density, tilt, tolerance, self._rng(1))

    def _rng(self, purpose: int) -> np.random.Generator:
        return self.state.settings.rng(self.state.step + 1, purpose)

    def _forecast(self, own: Posterior | None, weight: float) -> list[Draws]:
        """Draws of each of the newcomer's outcome columns, in two independent halves."""
        state, rng = self.state, self._rng(2)
        # The halves straddle the weights, by as much as those may be off.
        offsets = rng.normal(0, [member.posterior.log_score_se for member in state.live])
        with about(self.name):
            columns = self.bound.outcome_columns(state.outcomes)
        halves: list[Draws] = []
        for which, sign in enumerate((1, -1)):
            forecasters, weights = self.old, to_weights(state.live_log_weights + sign * offsets)
            if own:
                forecasters = [*forecasters, Forecaster(self.name, self.bound, own, self.rows)]
                weights = np.r_[(1 - weight) * weights, weight]
            forecasters = [replace(f, posterior=f.posterior.half(which)) for f in forecasters]
            draws = even_draws(forecasters, weights, state.outcomes, self.draws, self.thinning, rng)
            halves.append({columns[outcome]: values for outcome, values in draws.items()})
        return halves

    def _tilt(self, halves: list[Draws]) -> Tilt:
        draws = {name: np.concatenate([half[name] for half in halves]) for name in halves[0]}
        with about(self.name):
            rng = self._rng(3)
            tilt = tilt_towards(self.bound, self.rows, draws, self.strengths, self.shares, rng)
        return replace(tilt, design_rows=self.size)


def _spread(halves: list[Draws]) -> float:
    return sum(float(np.abs(x - x.mean(axis=0)).mean()) for half in halves for x in half.values())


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
