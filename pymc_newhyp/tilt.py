"""Proposition 3: a newcomer's prior, tilted by what the old hypotheses forecast.

With the newcomer's own prior `G`, its likelihood `m` and the forecast `f`,

    P(theta) ∝ G(theta) * exp(s * L(theta))
    L(theta) = mean over design rows x of the expectation of log m(y | x, theta) under f(y | x)

The strength `s` is how many rows the forecast counts for. The paper has `s = 1`.
`tilt_towards` makes `L` from a forecast, and `Newcomer` gets that forecast from an ensemble.
By default a newcomer inherits the past, and `by_default` tilts only what that leaves free.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pymc as pm

from pymc_newhyp import hypothesis
from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import OR_AS_FUNCTION, NewhypError, about
from pymc_newhyp.forecast import Forecast, Forecaster, even_draws
from pymc_newhyp.inference import posterior, probing, quadrature
from pymc_newhyp.inference.fit import Fit, to_weights
from pymc_newhyp.inference.posterior import Past, Posterior, Tilt
from pymc_newhyp.inference.target import Target
from pymc_newhyp.limits import check_number
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Factoring, Outcome
from pymc_newhyp.streams import Stream

# The default's strengths beside the past, and where there is little of that to inherit.
BESIDE_PAST, BESIDE_GROUPS, WITHOUT_PAST = 8, 2, (8, 64)
# The shares of the model's own prior, and of the past alone where that is too loose to give draws.
OWN_SHARE, LOOSE_SHARE = 0.001, 0.009
MAX_STRENGTH = 1e9
# Evaluations of a row's likelihood to spend on a tilt's error.
ERROR_BUDGET = 8e6
# The tolerance of a fit that is needed only for its draws.
LOOSE = 0.2
MAX_SELF_FORECASTS, SETTLED = 40, 0.005

Draws = Mapping[str, np.ndarray]


def of_strength(strength: Any) -> Tilt:
    """Prop. 3 alone, still without its forecast."""
    return Tilt(strengths=np.array([check_number(strength, "strength", 0, MAX_STRENGTH)]))


def by_default(
    model: Model, past: Past, design: Rows, rows_seen: int, tolerance: float
) -> tuple[Tilt, Sequence[Fit]]:
    """The default's components, still without a forecast, and fits of the first of them."""

    def mixture(strengths: Sequence[float], shares: Sequence[float]) -> Tilt:
        rest = (1 - OWN_SHARE) * np.array(shares) / sum(shares)
        return Tilt((), np.array([0.0, *strengths]), np.r_[OWN_SHARE, rest], past=past)

    if not past.blocks or (past.reason and past.rows < max(WITHOUT_PAST)):
        strengths = sorted({min(strength, rows_seen) for strength in WITHOUT_PAST})
        return mixture(strengths, [1] * len(strengths)) if rows_seen else Tilt(), ()
    block = past.blocks[-1]
    if block.unknown and probing.distinct_outcomes(model, block.rows) <= probing.FEW_VALUES:
        # Such outcomes do not show how much noise there is, so any effect could have been hidden.
        # The larger it is, the more room it leaves each other slope, which the tilt must outweigh.
        inputs = sum(block.rows.columns[name][0].size for name in model.inputs)
        return mixture([max(BESIDE_PAST, 2.5 * inputs)], [1]), ()
    if block.unknown and block.unknown.levels > 1 and len(model.hierarchy.scales) > 1:
        # No sampler follows a hierarchy over unknown groups to where it would leave no noise.
        return mixture([BESIDE_GROUPS], [1]), ()
    # The choice is part of the prior, so it must not vary with the user's seed.
    try:
        alone = posterior.enter(model, mixture([0], [1]), tolerance, np.random.default_rng(0))
    except NewhypError:
        if not block.unknown:
            raise
        past = Past(past.blocks[:-1], past.lacking, "the prior that they make cannot be fitted")
        return by_default(model, past, design, rows_seen, tolerance)
    if design.count and probing.is_loose(model, alone.prior_fits[1], design, block.rows):
        return mixture([0, BESIDE_PAST], [LOOSE_SHARE, 1 - LOOSE_SHARE]), alone.prior_fits
    if past.reads_shape:
        return mixture([0, BESIDE_PAST], [1, 1]), alone.prior_fits
    return alone.tilt, alone.prior_fits


def tilt_towards(
    model: Model, design: Rows, draws: Draws, tilt: Tilt, rng: np.random.Generator
) -> Tilt:
    """The `tilt` with Prop. 3's `L`, for the forecast `draws` of each outcome at `design`."""
    if model.factoring is Factoring.JOINT or not draws:
        reason = "it has no observed variable to forecast."
        reason = f"{model.own_rows_reason} {OR_AS_FUNCTION}" if model.own_rows_reason else reason
        raise NewhypError(f"its prior cannot be tilted, because {reason}")
    integrand = _integrand(model, design, draws)
    blocks, left_out = quadrature.integrate(integrand, tilt.strengths.max(), rng)
    return replace(tilt, blocks=blocks, design_rows=design.count, left_out=left_out)


def _integrand(model: Model, design: Rows, draws: Draws) -> quadrature.Integrand:
    outcomes = model.typed(Rows(draws, design.count)).columns
    inputs = design.only(name for name in design.columns if name not in outcomes)
    return quadrature.Integrand(model, inputs, outcomes)


@dataclass(frozen=True, eq=False)
class Newcomer:
    """A model on its way in, its `rows` of the design, and the `old` hypotheses at theirs."""

    name: str
    model: Model
    rows: Rows
    old: Sequence[Forecaster]
    log_weights: np.ndarray
    outcomes: Sequence[Outcome]
    rng: Callable[[Stream], np.random.Generator]

    def tilted(
        self,
        plan: Tilt,
        fits: Sequence[Fit],
        self_forecast: str | None,
        weight: float,
        tolerance: float,
    ) -> Posterior:
        """Its prior, with the components of `plan`, of which the first may have `fits` already.

        With `self_forecast`, it joins the forecast at its `weight`.
        """
        strengths = plan.strengths

        def fitted(halves: Sequence[Draws], tolerance: float) -> Posterior:
            with about(self.name):
                tilt = Tilt()
                if halves:
                    draws = {n: np.concatenate([half[n] for half in halves]) for n in halves[0]}
                    rng = self.rng(Stream.QUADRATURE)
                    tilt = tilt_towards(self.model, self.rows, draws, plan, rng)
                rng = self.rng(Stream.TILTED_PRIOR)
                return posterior.enter(self.model, tilt, tolerance, rng, fits)

        own = fitted([], LOOSE) if self_forecast == "prior" else None
        halves = self._forecast(own, weight, strengths.max())
        # Then the tilt depends on the newcomer's forecast, which depends on the tilt.
        for attempt in range(MAX_SELF_FORECASTS + 1 if self_forecast == "implicit" else 0):
            if attempt == MAX_SELF_FORECASTS:
                raise NewhypError(
                    f"Hypothesis {self.name!r}: its own forecast grows without settling. Raise "
                    "`strength`, or leave `self_forecast` out."
                )
            before, halves = halves, self._forecast(fitted(halves, LOOSE), weight, strengths.max())
            if abs(_spread(halves) - _spread(before)) <= SETTLED * _spread(before):
                break
        prior = fitted(halves, tolerance)
        with about(self.name):
            return _with_errors(self.model, self.rows, halves, prior, self.rng(Stream.TILT_ERROR))

    def _forecast(self, own: Posterior | None, weight: float, strength: float) -> list[Draws]:
        """Draws of each of the newcomer's outcome columns, in two independent halves."""
        rng, columns = self.rng(Stream.TILT_FORECAST), self.model.outcome_columns(self.outcomes)
        # The halves straddle the weights, by as much as those may be off.
        offsets = rng.normal(0, [each.posterior.log_score_se for each in self.old])
        halves: list[Draws] = []
        for which, sign in enumerate((1, -1)):
            forecasters, weights = self.old, to_weights(self.log_weights + sign * offsets)
            if own:
                forecasters = [*forecasters, Forecaster(self.name, own, self.rows)]
                weights = np.r_[(1 - weight) * weights, weight]
            forecasters = [replace(f, posterior=f.posterior.half(which)) for f in forecasters]
            draws = even_draws(forecasters, weights, self.outcomes, strength, rng)
            halves.append({columns[outcome]: values for outcome, values in draws.items()})
        return halves


def _spread(halves: list[Draws]) -> float:
    return sum(float(np.abs(x - x.mean(axis=0)).mean()) for half in halves for x in half.values())


def _with_errors(
    model: Model, design: Rows, halves: Sequence[Draws], prior: Posterior, rng: np.random.Generator
) -> Posterior:
    """A tilted `prior`, with the error that sampling the forecast has put in each `s * L`.

    The two `halves` of the forecast differ by twice its noise, and their mean differs from the
    tilt by the error of the quadrature. Only what varies over the prior can move a score.
    """
    tilt, integrands = prior.tilt, [_integrand(model, design, half) for half in halves]
    tilted = np.flatnonzero(tilt.strengths)
    cost = len(tilted) * sum(x.size for half in halves for x in half.values())
    count = int(np.clip(ERROR_BUDGET // cost, 3, 24))
    fits = [prior.prior_fits[position] for position in tilted]
    probes = np.vstack([fit.resampled(count, rng) for fit in fits])
    first, second = (quadrature.mean_log_likelihood(x, probes) for x in integrands)
    ours = Target(model, tilt.blocks).log_likelihood(probes)
    parts = np.reshape([(first - second) / 2, ours - (first + second) / 2], (2, len(tilted), count))
    errors = np.zeros(len(tilt.strengths))
    errors[tilted] = tilt.strengths[tilted] * np.sqrt(parts.var(axis=2, ddof=1).sum(axis=0))
    return replace(prior, tilt=replace(tilt, errors=errors))


def tilt_prior(model: Any, forecast: Forecast, *, strength: float = 1.0) -> pm.Model:
    """Tilt a model's prior by a forecast (Prop. 3).

    Parameters
    ----------
    model : pymc.Model, bambi.Model or Hypothesis
    forecast : Forecast
        From `Ensemble.forecast` or `Forecast.from_draws`. The latter is taken to be at the rows
        that `model` holds.
    strength : float
        How many rows the forecast counts for.

    Returns
    -------
    pymc.Model
        A copy of the model with a `pm.Potential` named ``tilt``, which `set_data` does not move.
        `pm.sample` on it also conditions on any rows it holds. PyMC's prior predictive sampling
        ignores Potentials, and so the tilt.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     _ = pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=pm.Data("flips", [0]))
    >>> tilted = tilt_prior(model, Forecast.from_draws({"y": [[1], [1], [1], [0]]}), strength=8)
    >>> tilted.potentials
    [tilt]
    """
    if not isinstance(forecast, Forecast):
        raise NewhypError("`forecast` must come from `Ensemble.forecast` or `Forecast.from_draws`.")
    plan, reader = of_strength(strength), hypothesis.read(model)
    own = reader.model
    design = (
        own.held.only(own.inputs)
        if forecast.design is None
        else reader.inputs(Batch(forecast.design))
    )
    draws = _draws_by_column(own, forecast, design.count)
    tilt = tilt_towards(own, design, draws, plan, np.random.default_rng(0))
    return own.tilted(reader.pymc_model, tilt.components, np.zeros(1))


def _draws_by_column(model: Model, forecast: Forecast, rows: int) -> dict[str, np.ndarray]:
    names = {name for o in model.outcomes for name in (o.name, o.column)}
    if not forecast.outcomes and names and not names >= set(forecast.draws):
        raise NewhypError(
            f"The forecast has draws of {list(forecast.draws)}, but the model's outcomes are "
            f"{[o.name for o in model.outcomes]}. Use the model's names."
        )
    outcomes = forecast.outcomes or [Outcome(name, name, False) for name in forecast.draws]
    draws = {}
    for outcome, column in zip(outcomes, model.outcome_columns(outcomes).values(), strict=True):
        values, spec = forecast.draws[outcome.name], model.columns[column]
        if values.shape[1:] != (rows, *spec.row_shape):
            raise NewhypError(
                f"Each draw of {outcome.name!r} has shape {values.shape[1:]}, but the model holds "
                f"{(rows, *spec.row_shape)}. Build the model on the rows that were forecast."
            )
        if (outcome.discrete and not spec.whole) or (spec.whole and np.any(values % 1)):
            raise NewhypError(
                f"Of the forecast of {outcome.name!r} and the model, one is a mass function and "
                "the other a density. Make both discrete or both continuous."
            )
        draws[column] = values
    return draws
