"""Find parameter values at which every row is possible, where a parameter bounds the outcomes.

Such values may be too rare for the prior to draw. So the draws that make most rows possible are
kept and moved, again and again (subset simulation), until they make all of them so.
"""

import numpy as np

from pymc_newhyp.data.rows import chunks
from pymc_newhyp.errors import ImpossibleData
from pymc_newhyp.inference.target import Target

TRIALS = 1024
# Wider for a support that depends on parameters, narrower for overflow on raw covariates.
STRETCHES = (1, 1, 1, 1, 1, 1, 2, 4, 10, 100, 1000, *np.logspace(-1, -12, 12))
PARTICLES, MOVES = 512, 4
# Levels without a gain, after which the rows count as impossible.
PATIENCE = 12
VALUES_AT_ONCE = 2**20


def possible_draws(
    target: Target, count: int, known: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Prior draws at which the target is not zero, or else any such points. `known` ones may be."""
    found, tried, enough = list[np.ndarray](), list[np.ndarray](), 4 * target.size + 10
    cheap = target if target.size < 50 else target.thinned(1000, rng)
    for stretch in STRETCHES:
        draws = target.model.prior.draw(max(count, TRIALS * bool(found)), rng)
        centre = np.median(draws, axis=0) * (stretch > 1)
        tried.append(draws if stretch == 1 else centre + stretch * (draws - centre))
        found.append(tried[-1][cheap.log_density(tried[-1]) > -np.inf])
        if sum(map(len, found)) >= (count if len(found) < 6 else enough):
            break
    else:
        found.append(_around(cheap, known, rng))
        if sum(map(len, found)) < enough:
            found.append(_by_levels(cheap.thinned(TRIALS, rng), cheap, np.vstack(tried), rng))
    points = np.vstack(found)
    if not len(points):
        raise ImpossibleData("no parameter value makes these outcomes possible.")
    return points[np.arange(count) % len(points)]


def _around(target: Target, known: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if not len(known):
        return known
    steps = 10 ** rng.uniform(-8, 0, (TRIALS, 1)) * rng.standard_normal((TRIALS, target.size))
    points = known[rng.integers(len(known), size=TRIALS)] + steps
    return points[target.log_density(points) > -np.inf]


def _by_levels(
    sample: Target, target: Target, points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Points that make every row possible: first those of the `sample`, which costs less."""
    for stage in dict.fromkeys([sample, target]):
        points = _lessen_misses(stage, points, rng)
        if not np.any(stage.log_density(points) > -np.inf):
            break
    return points[target.log_density(points) > -np.inf]


def _lessen_misses(target: Target, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    prior, misses = target.model.prior, _misses(target, points)
    best = np.argsort(misses, kind="stable")[:PARTICLES]
    points, misses, stalled, fewest = points[best], misses[best], 0, np.inf
    # Where all the best points miss equally many rows, nothing shows the way.
    while (
        stalled < PATIENCE and np.median(misses) > 0 and (stalled or np.ptp(misses.clip(max=1e18)))
    ):
        level = np.quantile(misses, 0.25, method="lower")
        stalled, fewest = (stalled + 1) * (level >= fewest), min(level, fewest)
        chosen = rng.choice(np.flatnonzero(misses <= level), PARTICLES)
        points, misses = points[chosen], misses[chosen]
        for _ in range(MOVES):
            # Differences of the points have the shape of the region that they fill.
            lengths = 10 ** rng.uniform(-1.5, 0.3, (PARTICLES, 1))
            trials = points + lengths * (rng.permutation(points) - rng.permutation(points))
            trials += 1e-3 * lengths * rng.standard_normal(points.shape)
            theirs = _misses(target, trials)
            with np.errstate(invalid="ignore"):
                gains = prior.log_density(trials) - prior.log_density(points)
            moved = (theirs < misses) | (theirs <= level) & (
                gains > -rng.exponential(size=PARTICLES)
            )
            points[moved], misses[moved] = trials[moved], theirs[moved]
    return points


def _misses(target: Target, points: np.ndarray) -> np.ndarray:
    """How many rows each point makes impossible; infinitely many if the prior rules it out."""
    model = target.model
    misses = np.where(model.prior.log_density(points) > -np.inf, 0, np.inf)
    for block in target.blocks:
        for some in chunks(len(points), block.rows.count, VALUES_AT_ONCE):
            misses[some] += np.count_nonzero(
                model.pointwise(points[some], block.rows) == -np.inf, axis=1
            )
    return misses
