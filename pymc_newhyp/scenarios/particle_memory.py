"""What a particle ensemble keeps of the past in place of its outcomes.

Prop. 3 turns a forecast into a likelihood of a few made-up outcomes at each design row. Raised to
the number of rows seen, it is only roughly the real likelihood: the forecast already holds the
prior's pull, the design is a sample, and the model may be wrong. But the real likelihood is known
at any point that was there when the rows went by. So the made-up outcomes are weighted to match it
at some such points, the probes, and the match is then judged at others.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from pymc_newhyp.data.rows import Block, Rows
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.inference.proposals import from_moments
from pymc_newhyp.inference.target import Target
from pymc_newhyp.model.interface import Model

# How far out the match is judged, as multiples of the posterior's spread.
RADII = np.array([1.0, 3.0, 9.0, 27.0, 81.0])
JUDGES_PER_RADIUS = 32
FAR_PROBES = 48
FAR_DEGREE = 5
WATCHED = 256
# The most, in its own standard deviations, that the posterior may be off.
MAX_ERROR = 0.25
HUGE = 1e100
USE_ENSEMBLE = "Use `Ensemble({'name': model})`, which keeps the rows."


@dataclass(frozen=True, eq=False)
class Scored:
    """Points, each with the log likelihood of all rows so far, up to a constant that all share."""

    points: np.ndarray
    scores: np.ndarray

    @staticmethod
    def by(target: Target, points: np.ndarray) -> Scored:
        return Scored(points, target.log_likelihood(points))

    def plus(self, gains: np.ndarray | float) -> Scored:
        return Scored(self.points, self.scores + gains)

    def after(self, batch: Target) -> Scored:
        return self.plus(batch.log_likelihood(self.points))

    def heights(self, model: Model) -> np.ndarray:
        """The unnormalised log posterior."""
        return model.prior.log_density(self.points) + self.scores

    def errors_of(self, model: Model, past: Block) -> np.ndarray:
        return self.scores - model.log_likelihood(self.points, past)


@dataclass(frozen=True, eq=False)
class Misfit:
    """One refill's typical error in the log likelihood, at each of `RADII` from `centre`."""

    errors: np.ndarray
    centre: np.ndarray
    whitening: np.ndarray

    def felt_at(self, points: np.ndarray, weights: np.ndarray) -> float:
        """Its spread over a later posterior, which bounds the shift in that posterior's sds.

        It fades as the posterior narrows, and grows if the posterior moves away.
        """
        white = (points - self.centre) @ self.whitening.T
        mean = weights @ white
        width = np.sqrt((weights @ np.square(white - mean)).mean())
        radius = max(1.0, float(np.hypot(width, np.sqrt(np.square(mean).mean()))))
        error = np.exp(np.interp(np.log(radius), np.log(RADII), np.log(self.errors)))
        error *= max(1.0, radius / RADII[-1]) ** FAR_DEGREE
        # Far out, the error rises as a high power, whose slope is its degree times height / radius.
        return float(error * width * min(radius, FAR_DEGREE) / radius)


@dataclass(frozen=True, eq=False)
class Memory:
    """Points that take note of every row.

    Attributes
    ----------
    probes, judges
        Spread around the posterior at the last refill: to fit the past, and to judge the fit.
    watched
        Draws of the prior that stay for good, and notice a mode that rises far away.
    """

    probes: Scored
    judges: Scored
    watched: Scored
    misfits: tuple[Misfit, ...] = ()

    @staticmethod
    def start(target: Target, draws: np.ndarray, rng: np.random.Generator) -> Memory:
        watched = Scored.by(target, target.model.prior.draw(WATCHED, rng))
        return Memory(*_spread_around(target, draws, rng), watched)

    def moved(self, target: Target, draws: np.ndarray, rng: np.random.Generator) -> Memory:
        """With probes and judges around `draws` of `target`, which stands for all rows so far."""
        return Memory(*_spread_around(target, draws, rng), self.watched, self.misfits)

    def after(self, batch: Target) -> Memory:
        noted = (x.after(batch) for x in (self.probes, self.judges, self.watched))
        return Memory(next(noted), next(noted), next(noted), self.misfits)

    def recall(
        self, model: Model, made_up: Rows, particles: Scored, weights: np.ndarray
    ) -> tuple[Block, float, Misfit]:
        """The `made_up` rows, weighted to stand for all rows so far.

        Also returns by how much the scores exceed their log likelihood, and how unevenly.
        """
        past = _calibrate(model, made_up, self.probes)
        with np.errstate(invalid="ignore", over="ignore"):
            errors = particles.errors_of(model, past)
            constant = float(weights @ errors)
            near = np.sqrt(weights @ np.square(errors - constant))
            far = np.abs(self.judges.errors_of(model, past) - constant)
        far = np.nan_to_num(far, nan=HUGE).clip(max=HUGE).reshape(len(RADII) - 1, -1)
        typical = np.r_[np.nan_to_num(near, nan=HUGE), np.quantile(far, 0.7, axis=1)]
        typical = np.maximum.accumulate(typical.clip(1 / HUGE, HUGE))
        cloud = from_moments(particles.points, weights)
        return past, constant, Misfit(typical, cloud.means[0], np.linalg.inv(cloud.factors[0]))

    def with_misfit(self, misfit: Misfit, constant: float) -> Memory:
        return replace(self, watched=self.watched.plus(-constant), misfits=(*self.misfits, misfit))

    def error(self, points: np.ndarray, weights: np.ndarray) -> float:
        """About how far, in its own sds, the refills have put the posterior off."""
        return float(np.linalg.norm([misfit.felt_at(points, weights) for misfit in self.misfits]))

    def check(self, model: Model, particles: Scored, weights: np.ndarray) -> None:
        """Refuse particles that may no longer be draws of the posterior."""
        if not (error := self.error(particles.points, weights)) <= MAX_ERROR:
            raise NewhypError(
                f"its forecast cannot carry the past: the posterior could be off by {error:.2g} "
                "standard deviations. It rests on too few rows, or has moved far from where the "
                f"earlier rows put it, or its likelihood is not smooth. {USE_ENSEMBLE} Or build "
                "the model on more rows, and shuffle them if they are sorted."
            )
        margin = 2 + model.prior.size
        if self.watched.heights(model).max() > particles.heights(model).max() + margin:
            raise NewhypError(
                f"the rows now favour parameter values far from every particle. {USE_ENSEMBLE}"
            )


def probe_count(size: int) -> int:
    """About eight for each coefficient of a quadratic."""
    return FAR_PROBES + 112 + 4 * size**2


def _spread_around(
    target: Target, draws: np.ndarray, rng: np.random.Generator
) -> tuple[Scored, Scored]:
    centre, count = draws.mean(axis=0), probe_count(target.size)
    radii = rng.uniform(1, 2.5, (count, 1))
    # Some go far out, in case the posterior follows.
    radii[:FAR_PROBES, 0] = np.geomspace(2.5, RADII[-1], FAR_PROBES)
    probes = centre + (draws[:count] - centre) * radii
    judges = centre + RADII[1:, None, None] * (draws[-JUDGES_PER_RADIUS:] - centre)
    return Scored.by(target, probes), Scored.by(target, np.vstack(judges))


def _calibrate(model: Model, made_up: Rows, probes: Scored) -> Block:
    """Weights on the `made_up` rows that give the probes their scores, less a constant."""
    from scipy.optimize import nnls

    heights = probes.heights(model)
    if np.mean(heights[FAR_PROBES:] == -np.inf) > 0.02:
        raise NewhypError(
            "its likelihood drops to zero close to the posterior, as when a parameter bounds the "
            f"outcomes, and no forecast can carry such an edge. {USE_ENSEMBLE}"
        )
    # Far down the slopes, a larger error does no harm.
    care = (1 + (heights.max() - heights) / (2 + model.prior.size)) ** -2.0
    values = model.pointwise(probes.points, made_up)
    possible = np.flatnonzero(np.isfinite(values).any(axis=0))
    made_up, values = made_up.take(possible), values[:, possible]
    usable = (care > 1e-8) & np.isfinite(values).all(axis=1)
    values, scores, care = values[usable], probes.scores[usable], care[usable]
    shares = care**2 / (care @ care)
    system = care[:, None] * (values - shares @ values)
    lengths = np.linalg.norm(system, axis=0).clip(1e-100)
    wanted = care * (scores - shares @ scores)
    system, patience, exact = system / lengths, 50 * made_up.count, 1e-9 * np.linalg.norm(wanted)
    weights, misfit = nnls(system, wanted, maxiter=patience)
    few = (model.prior.size + 1) * (model.prior.size + 2) / 2
    if misfit > exact and np.linalg.matrix_rank(system, rtol=1e-10) <= few:
        # The first rows may lie closer together than any made-up ones. Where the likelihood has
        # only a few sufficient statistics, negative weights reach those exactly, and so are safe.
        signed, misfit = nnls(np.hstack([system, -system]), wanted, maxiter=patience)
        weights = np.subtract(*np.split(signed, 2)) if misfit <= exact else weights
    used = np.flatnonzero(weights)
    return Block(made_up.take(used), (weights / lengths)[used])
