"""Carry draws from one target to another, by letting the new likelihood in a little at a time."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pymc_newhyp.data.rows import Block
from pymc_newhyp.errors import ImpossibleData, NewhypError
from pymc_newhyp.inference.chains import Chains, fit_proposal
from pymc_newhyp.inference.fit import effective_size, log_mean_exp, resample, to_weights
from pymc_newhyp.inference.noncentring import NonCentring
from pymc_newhyp.inference.support import possible_draws
from pymc_newhyp.inference.target import Target

MAX_STAGES = 400
MAX_PARTICLES = 2**14


@dataclass(frozen=True, eq=False)
class Tempered:
    """The draws at the end, a rough log ratio of evidences, and a few draws from each stage."""

    points: np.ndarray
    log_ratio: float
    trail: np.ndarray


def temper(
    start: Target,
    added: Sequence[Block],
    points: np.ndarray,
    multimodal: bool,
    rng: np.random.Generator,
) -> Tempered:
    """From equally weighted `points` of `start` to draws of `start` times `added`."""
    likelihood, hierarchy = Target(start.model, added), start.model.hierarchy
    power, log_ratio, step, trail = 0.0, 0.0, None, [points[:0]]
    for _ in range(MAX_STAGES):
        scores = likelihood.log_likelihood(points)
        increase = _increase(scores, 1 - power, 0.6 if multimodal else 0.3)
        log_ratio += float(log_mean_exp(increase * scores))
        centring = NonCentring.fitted(hierarchy, points)
        possible = centring.forward(points[scores > -np.inf])
        before, power = (
            start.times(added, power),
            1.0 if increase == 1 - power else power + increase,
        )
        target = centring.of(start.times(added, power))
        moved = centring.forward(points[resample(to_weights(increase * scores), len(points), rng)])
        # Copies of a few draws would give too narrow a metric; the last stage's is safe.
        varied = multimodal and len(np.unique(moved[:, 0])) > len(moved) / 4
        if varied:
            proposal = fit_proposal(target, moved, multimodal, rng)
        else:
            enough = len(possible) > 4 * start.size
            basis = possible if enough else centring.forward(points)
            proposal = fit_proposal(centring.of(before), basis, False, rng)
        chains = Chains(target, moved, proposal, multimodal, step, rng)
        for _ in range(2 if varied or not multimodal else 6):
            chains.sweep(adapt=True)
        points, step = centring.backward(chains.points), chains.step
        if power == 1:
            return Tempered(points, log_ratio, np.vstack(trail))
        trail.append(points[:: len(points) // 8])
    raise NewhypError(
        "its posterior is too far from its prior to be reached. Put the priors and the "
        "covariates on the scale of the data."
    )


def _increase(scores: np.ndarray, remaining: float, keep: float) -> float:
    """The largest rise in power that keeps the share `keep` of the possible draws effective."""
    scores = scores[scores > -np.inf]
    if not len(scores):
        raise ImpossibleData("no parameter value makes these outcomes possible.")

    def enough(increase: float) -> bool:
        return effective_size(to_weights(increase * scores)) >= keep * len(scores)

    if enough(remaining):
        return remaining
    low, high = -700.0, np.log(remaining)
    for _ in range(14):
        middle = (low + high) / 2
        low, high = (middle, high) if enough(np.exp(middle)) else (low, middle)
    return float(np.exp(low))


def from_prior(
    target: Target, count: int, multimodal: bool, known: np.ndarray, rng: np.random.Generator
) -> Tempered:
    """Temper from draws of the prior, or from around `known` points if no draw is possible."""
    prior = Target(target.model)
    points = possible_draws(target, count, known, rng)
    if not target.model.prior.normalised:
        # They are only starting values, which the prior's Potentials have not yet shaped.
        flat = any(parameter.flat for parameter in target.model.prior.parameters)
        shaped = (
            prior.times(target.blocks, 1 / target.information) if flat and target.blocks else prior
        )
        chains = Chains(
            shaped, points, fit_proposal(shaped, points, False, rng), multimodal, None, rng
        )
        for _ in range(10):
            chains.sweep(adapt=True)
        points = chains.points
        if shaped is not prior:
            rest = [block.raised(max(0, 1 - 1 / target.information)) for block in target.blocks]
            return temper(shaped, rest, points, multimodal, rng)
    return temper(prior, target.blocks, points, multimodal, rng)


def from_prior_twice(
    target: Target, loose: bool, known: np.ndarray, rng: np.random.Generator
) -> Tempered:
    """Temper until two independent runs agree, which they seldom do if one has missed a mode."""
    count = 512 if loose or target.size > 30 else 1024
    while count <= MAX_PARTICLES:
        first, second = (from_prior(target, count, True, known, rng) for _ in range(2))
        if abs(first.log_ratio - second.log_ratio) < 1 + target.size / 15:
            points = rng.permutation(np.vstack([first.points, second.points]))
            return Tempered(points, first.log_ratio, np.vstack([first.trail, second.trail]))
        count *= 2
    raise NewhypError(
        "its posterior has modes that independent searches do not agree on. Narrow the priors, or "
        "put interchangeable parameters in order."
    )
