"""Proposition 3: a newcomer's prior, tilted by what the old hypotheses forecast.

With the newcomer's own prior `G`, its likelihood `m` and the forecast `f`,

    P(theta) ∝ G(theta) * exp(s * L(theta))
    L(theta) = mean over design rows x of the expectation of log m(y | x, theta) under f(y | x)

The strength `s` is how many rows the forecast counts for. The paper has `s = 1`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm

from pymc_newhyp import quadrature
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.forecast import Forecast
from pymc_newhyp.hypothesis import Bound
from pymc_newhyp.inference.fit import resample
from pymc_newhyp.inference.target import Target
from pymc_newhyp.limits import check_number
from pymc_newhyp.models.binding import Table
from pymc_newhyp.models.structure import Outcome
from pymc_newhyp.models.tilted import with_tilt
from pymc_newhyp.posterior import Posterior, Tilt
from pymc_newhyp.rows import Rows

AUTO_STRENGTHS = (1, 8, 64, 512)
UNTILTED_SHARE = 0.001
MAX_STRENGTH = 1e9
# Evaluations of a row's likelihood to spend on a tilt's error.
ERROR_BUDGET = 8e6

Draws = Mapping[str, np.ndarray]


def strength_mixture(strength: Any, rows_seen: int) -> tuple[np.ndarray, np.ndarray]:
    """The strengths, in rising order, and the prior probability of each."""
    if not (isinstance(strength, str) and strength == "auto"):
        return np.array([check_number(strength, "strength", 0, MAX_STRENGTH)]), np.ones(1)
    tilted = [s for s in AUTO_STRENGTHS if s <= rows_seen]
    shares = np.array([UNTILTED_SHARE, *((1 - UNTILTED_SHARE) / len(tilted) for _ in tilted)])
    return np.array([0.0, *tilted]), shares / shares.sum()


def tilt_towards(
    bound: Bound,
    design: Rows,
    draws: Draws,
    strengths: np.ndarray,
    shares: np.ndarray,
    rng: np.random.Generator,
) -> Tilt:
    """Prop. 3, for the forecast `draws` of each of the model's outcome columns at `design`."""
    structure = bound.compiled.structure
    if structure.joint or not draws:
        reason = bound.compiled.own_rows_only or "it has no observed variable to forecast."
        raise NewhypError(f"its prior cannot be tilted, because {reason}")
    blocks, left_out = quadrature.integrate(_integrand(bound, design, draws), strengths.max(), rng)
    return Tilt(blocks, strengths, shares, design.count, left_out)


def _integrand(bound: Bound, design: Rows, draws: Draws) -> quadrature.Integrand:
    columns = bound.compiled.structure.columns
    outcomes = {name: x.astype(columns[name].dtype, copy=False) for name, x in draws.items()}
    inputs = design.only(name for name in design.columns if name not in outcomes)
    return quadrature.Integrand(bound.density, inputs, outcomes)


def with_tilt_errors(
    bound: Bound, design: Rows, halves: Sequence[Draws], prior: Posterior, rng: np.random.Generator
) -> Posterior:
    """A tilted `prior`, with the error that sampling the forecast has put in each `s * L`.

    The two `halves` of the forecast differ by twice its noise, and their mean differs from the
    tilt by the error of the quadrature. Only what varies over the prior can move a score.
    """
    tilt, integrands = prior.tilt, [_integrand(bound, design, half) for half in halves]
    tilted = np.flatnonzero(tilt.strengths)
    cost = len(tilted) * sum(x.size for half in halves for x in half.values())
    count = int(np.clip(ERROR_BUDGET // cost, 3, 24))
    fits = [prior.prior_fits[position] for position in tilted]
    probes = np.vstack([fit.points[resample(fit.weights, count, rng)] for fit in fits])
    first, second = (quadrature.mean_log_likelihood(x, probes) for x in integrands)
    ours = Target(bound.density, tilt.blocks).log_likelihood(probes)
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
    strengths, shares = np.array([check_number(strength, "strength", 0, MAX_STRENGTH)]), np.ones(1)
    bound = Bound(model)
    if forecast.design is None:
        design = bound.held.only(bound.compiled.inputs)
    else:
        design = bound.bind_inputs(Table(forecast.design))
    draws = _draws_by_column(bound, forecast, design.count)
    tilt = tilt_towards(bound, design, draws, strengths, shares, np.random.default_rng(0))
    return with_tilt(bound.model, bound.compiled.structure, tilt.blocks, strengths, np.zeros(1))


def _draws_by_column(bound: Bound, forecast: Forecast, rows: int) -> dict[str, np.ndarray]:
    names = {name for o in bound.compiled.outcomes for name in (o.name, o.column)}
    if not forecast.outcomes and names and not names >= set(forecast.draws):
        raise NewhypError(
            f"The forecast has draws of {list(forecast.draws)}, but the model's outcomes are "
            f"{[o.name for o in bound.compiled.outcomes]}. Use the model's names."
        )
    outcomes = forecast.outcomes or [Outcome(name, name, False) for name in forecast.draws]
    draws = {}
    for outcome, column in zip(outcomes, bound.outcome_columns(outcomes).values(), strict=True):
        values, spec = forecast.draws[outcome.name], bound.compiled.structure.columns[column]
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
