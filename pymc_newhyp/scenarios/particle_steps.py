"""One step of a particle ensemble: reweight, prune, refill (Prop. 3) and weigh (Prop. 1)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_newhyp.data.rows import Block, Rows
from pymc_newhyp.errors import ImpossibleData, NewhypError
from pymc_newhyp.inference import engine
from pymc_newhyp.inference.fit import effective_size, resample, to_weights
from pymc_newhyp.inference.posterior import Tilt
from pymc_newhyp.inference.proposals import from_moments
from pymc_newhyp.inference.target import Target
from pymc_newhyp.model.interface import Model
from pymc_newhyp.scenarios.particle_memory import (
    JUDGES_PER_RADIUS,
    USE_ENSEMBLE,
    Memory,
    Scored,
    probe_count,
)
from pymc_newhyp.tilt import of_strength, tilt_towards
from pymc_newhyp.weights import extend_log_weights

# The effective share of the particles below which the default refills. With few parameters,
# refills are rare and cheap, so it does so sooner.
REFILL_BELOW, REFILL_SOONER = 0.75, 0.85
# Weights below these multiples of the mean weight face the roulette.
TRACKER_CUT, POSTERIOR_CUT = 0.1, 2.0
FORECAST_DRAWS = 200
MIN_DESIGN = 32
DESIGN_PER_PARAMETER = 12
DRAWS_PER_PARTICLE = 5
# Particles can fill a funnel or a ridge in this many dimensions.
FEW_PARAMETERS = 3
# With this many rows for each parameter, a regular model's posterior is near normal.
SETTLED_ROWS = 25
# The evidence is not used, so the engine need not work on it.
LOOSE_TOLERANCE = 0.5


@dataclass(frozen=True, eq=False)
class Cloud:
    """The particles, and all that is kept beside them. Only a tracker has no `memory`.

    The design is the input rows that the last refill `kept`, and a sample of `recent` ones: those
    with the highest `priorities`.
    """

    particles: Scored
    log_weights: np.ndarray
    memory: Memory | None
    kept: Rows
    recent: Rows
    priorities: np.ndarray
    seen: int = 0

    @property
    def count(self) -> int:
        return len(self.log_weights)

    @cached_property
    def weights(self) -> np.ndarray:
        return to_weights(self.log_weights)

    @property
    def design(self) -> Rows:
        rows = Rows.join([self.kept, self.recent])
        # Each repeat of a row brings other made-up outcomes.
        return rows.repeated(-(-MIN_DESIGN // rows.count))

    def resampled(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return self.particles.points[resample(self.weights, count, rng)]


def start(model: Model, count: int, tracker: bool, rng: np.random.Generator) -> Cloud:
    """Particles from the posterior on the rows that the model holds."""
    target = Target(model, [Block(model.held)])
    draws = _draw(target, _pool_size(target, count), not tracker, rng)
    offered = draws[_in_bulk(target, draws, count)(draws)]
    points = _balanced(draws[:0], offered, np.full(count, 1 / count), draws)
    memory = None if tracker else Memory.start(target, draws, rng)
    no_rows = model.held.only(model.inputs).take(slice(0))
    cloud = Cloud(Scored.by(target, points), np.zeros(count), memory, no_rows, no_rows, np.empty(0))
    return _sample_inputs(model, cloud, model.held, rng)


def track(model: Model, old: Cloud, rows: Rows, strength: float, rng: np.random.Generator) -> Cloud:
    """The paper's step, in which the forecast counts for a fixed number of rows."""
    cloud = _reweighted(old, Target(model, [Block(rows)]))
    if not cloud.weights.any():
        raise ImpossibleData(f"the batch is impossible at every particle. {USE_ENSEMBLE}")
    cloud = _sample_inputs(model, cloud, rows, rng)
    survivors, log_weights = _prune(cloud.particles.points, cloud.weights, TRACKER_CUT, rng)
    if len(survivors) == cloud.count:
        return replace(cloud, log_weights=log_weights)
    tilted = Target(model, _tilt(model, cloud, strength, rng).at(strength))
    points = np.vstack([survivors, _draw(tilted, cloud.count - len(survivors), False, rng)])
    return replace(cloud, particles=Scored(points, np.zeros(cloud.count)), log_weights=log_weights)


def learn(model: Model, old: Cloud, rows: Rows, rng: np.random.Generator) -> Cloud:
    """The default step, in which the forecast counts for all rows seen."""
    batch = Target(model, [Block(rows)])
    cloud = _reweighted(old, batch)
    share = REFILL_SOONER if batch.size <= FEW_PARAMETERS else REFILL_BELOW
    if effective_size(cloud.weights) < share * cloud.count:
        cloud = _refilled(model, old, cloud, batch, rng)
    assert cloud.memory
    cloud.memory.check(model, cloud.particles, cloud.weights)
    return _sample_inputs(model, cloud, rows, rng)


def _reweighted(cloud: Cloud, batch: Target) -> Cloud:
    gains = batch.log_likelihood(cloud.particles.points)
    return replace(
        cloud,
        particles=cloud.particles.plus(gains),
        log_weights=cloud.log_weights + gains,
        memory=cloud.memory and cloud.memory.after(batch),
    )


def _refilled(
    model: Model, old: Cloud, cloud: Cloud, batch: Target, rng: np.random.Generator
) -> Cloud:
    """The forecast is made by the `old` particles, as one batch may leave too few to make it."""
    assert old.memory and cloud.memory
    target, memory = batch, cloud.memory
    if old.seen:
        past, constant, misfit = old.memory.recall(
            model, _made_up_rows(model, old, rng), old.particles, old.weights
        )
        target, memory = batch.times([past]), memory.with_misfit(misfit, constant)
        kept = past.rows.only(old.kept.columns)
        cloud = replace(cloud, kept=kept, recent=kept.take(slice(0)), priorities=np.empty(0))
    draws = _draw(target, _pool_size(target, cloud.count), True, rng)
    survivors, log_weights = draws[:0], np.zeros(cloud.count)
    in_bulk = _in_bulk(target, draws, cloud.count)
    weights = to_weights(np.where(in_bulk(cloud.particles.points), cloud.log_weights, -np.inf))
    # A few heavy survivors would use up the effective size.
    if effective_size(weights) > cloud.count / 3:
        survivors, log_weights = _prune(cloud.particles.points, weights, POSTERIOR_CUT, rng)
    points = _balanced(survivors, draws[in_bulk(draws)], to_weights(log_weights), draws)
    particles = Scored.by(target, points)
    memory = memory.moved(target, draws, rng)
    return replace(cloud, particles=particles, log_weights=log_weights, memory=memory)


def _in_bulk(target: Target, draws: np.ndarray, count: int) -> Callable[[np.ndarray], np.ndarray]:
    """A test for points, failed in the tail that deserves less than one of `count` particles."""
    floor = np.quantile(target.log_density(draws), 1 / count)
    return lambda points: target.log_density(points) >= floor


def _prune(
    points: np.ndarray, weights: np.ndarray, cut: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The survivors of a roulette, and the log weights of them and of newcomers in the free places.

    A weight `w` below `c` survives with probability `w / c`, at weight `c`, which biases nothing.
    """
    floor = cut / len(points)
    chances = np.minimum(weights / floor, 1)
    alive = np.flatnonzero(np.diff(np.floor(np.cumsum(chances) + rng.random()), prepend=0))
    weights = np.maximum(weights[alive], floor)
    log_weights = extend_log_weights(np.log(weights / weights.sum()), np.zeros(len(points)))
    return points[alive], log_weights


def _made_up_rows(model: Model, cloud: Cloud, rng: np.random.Generator) -> Rows:
    """The design rows with the outcomes on which Prop. 3's integral is taken."""
    (nodes,) = _tilt(model, cloud, cloud.seen, rng).blocks
    if cloud.seen >= MIN_DESIGN:
        return nodes.rows
    # A few rows lie closer together than the forecast's draws, except the likeliest particles'.
    design, likeliest = cloud.design, np.argsort(-cloud.particles.scores)[:4]
    draws = model.predict(cloud.particles.points[likeliest], design, rng)
    sharp = (design.with_columns({name: x[i] for name, x in draws.items()}) for i in range(4))
    return Rows.join([nodes.rows, *sharp])


def _tilt(model: Model, cloud: Cloud, strength: float, rng: np.random.Generator) -> Tilt:
    design = cloud.design
    forecast = model.predict(cloud.resampled(FORECAST_DRAWS, rng), design, rng)
    return tilt_towards(model, design, forecast, of_strength(strength), rng)


def _sample_inputs(model: Model, cloud: Cloud, rows: Rows, rng: np.random.Generator) -> Cloud:
    """Count the rows, and offer their inputs to the design."""
    if not rows.count:
        return cloud
    priorities = 1 / rng.exponential(size=rows.count)
    if cloud.memory:
        # A rare kind of row says much about some parameter, and must not be missed.
        priorities *= model.pointwise(cloud.resampled(16, rng), rows).std(axis=0)
    priorities = np.r_[cloud.priorities, priorities]
    room = max(MIN_DESIGN, DESIGN_PER_PARAMETER * model.prior.size)
    chosen = np.argsort(-priorities)[:room]
    recent = Rows.join([cloud.recent, rows.only(cloud.recent.columns)]).take(chosen)
    return replace(
        cloud, recent=recent, priorities=priorities[chosen], seen=cloud.seen + rows.count
    )


def _pool_size(target: Target, particles: int) -> int:
    return max(DRAWS_PER_PARTICLE * particles, probe_count(target.size) + JUDGES_PER_RADIUS)


def _draw(target: Target, count: int, checked: bool, rng: np.random.Generator) -> np.ndarray:
    fit = engine.first_fit(target, LOOSE_TOLERANCE, rng)
    if checked and (fit.multimodal or fit.modes > 1):
        raise NewhypError(
            "its posterior has several modes, or no gradient to rule them out by, and a forecast "
            f"cannot carry their weights. {USE_ENSEMBLE} Or build the model on more rows."
        )
    settled = target.information >= SETTLED_ROWS * target.size
    if checked and fit.chains and settled and target.size > FEW_PARAMETERS:
        raise NewhypError(
            f"its posterior is still far from normal after {target.information:,.0f} rows, as in a "
            f"hierarchy or along a curved ridge, and particles would miss its tails. {USE_ENSEMBLE}"
        )
    return rng.permutation(engine.posterior_draws(fit, target, count, rng))


def _balanced(
    survivors: np.ndarray, offered: np.ndarray, weights: np.ndarray, draws: np.ndarray
) -> np.ndarray:
    """The survivors, and then some `offered` points, so that all have about the moments of `draws`.

    Each free place picks among only a few points, which lessens the noise and keeps the shape.
    """
    whole = from_moments(draws, np.full(len(draws), 1 / len(draws)))
    points = np.vstack([survivors, offered])
    white = np.linalg.solve(whole.factors[0], (points - whole.means).T).T
    first, second = np.triu_indices(white.shape[1])
    moments = np.hstack([white, (white[:, first] * white[:, second] - (first == second)) / 2])
    chosen, free = np.arange(len(weights)), len(weights) - len(survivors)
    excess = weights @ moments[chosen]
    for place in range(len(survivors), len(weights)):
        options = np.arange(place, len(points), free)
        trials = excess + weights[place] * (moments[options] - moments[place])
        best = np.argmin(np.square(trials).sum(axis=1))
        chosen[place], excess = options[best], trials[best]
    return points[chosen]
