"""Refuse a posterior that floating point, or an error in its graph, has cut short or made up."""

import numpy as np

from pymc_newhyp.errors import EvaluationError, NewhypError
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.inference.target import Target

DRAWS = 512
# No transform saturates nearer to zero than this.
FAR = 20.0
PUSH = 1.25
# Shares of the draws.
AT_CLIFF, NOISY = 0.015, 0.1
# A change in the log density, in nats, that a change in the last digits should not make.
NOISE = 0.03


def check(fit: Fit, target: Target) -> None:
    # A generator of its own, as whether a graph has ever failed must not change the run.
    rng = np.random.default_rng(0)
    points = fit.resampled(DRAWS, rng)
    _check_edges(points, target, rng)
    if fit.chains:
        _check_noise(points[::16], target)
    if target.model.has_raised and target.blocks:
        _check_defined(points[::8], target)


def _check_edges(points: np.ndarray, target: Target, rng: np.random.Generator) -> None:
    prior = target.model.prior
    for parameter, where in zip(prior.parameters, prior.slices, strict=True):
        far = np.abs(points[:, where]) > FAR
        if parameter.transform is None or far.any(axis=1).mean() <= AT_CLIFF:
            continue
        pushed = points.copy()
        pushed[:, where] *= np.where(far, PUSH, 1)
        back = prior.to_points(prior.to_natural(pushed), DRAWS, rng)
        rounded = ~np.isfinite(back[:, where]).all(axis=1)
        if np.mean(rounded & (target.log_density(pushed) == -np.inf)) > AT_CLIFF:
            raise NewhypError(
                f"part of the posterior of {parameter.name!r} lies closer to a bound than floating "
                "point can tell apart, and would be left out of the evidence. Give it a less "
                "extreme prior, or put the prior on its log or logit."
            )


def _check_noise(points: np.ndarray, target: Target) -> None:
    with np.errstate(invalid="ignore"):
        jitter = np.abs(target.log_density(points * (1 + 1e-14)) - target.log_density(points))
    if np.mean(jitter > NOISE) > NOISY:
        raise NewhypError(
            "its log density is rounding noise where its posterior lies: it changes with the last "
            "digits of the parameters, or from call to call. Keep the priors away from extreme "
            "values, or write the density so that large terms do not cancel."
        )


def _check_defined(points: np.ndarray, target: Target) -> None:
    """Where a graph raises, its density counts as zero. That must be far from the posterior."""
    model, mean = target.model, points.mean(axis=0)
    points = points if model.prior.discrete else mean + PUSH * (points - mean)
    for point in model.prior.supported(points):
        try:
            model.raise_at(point, target.blocks[-1].rows)
        except EvaluationError as error:
            # A matrix that cannot be factorised is PyMC's way to say that a value is invalid.
            if not isinstance(error.__cause__, np.linalg.LinAlgError):
                raise
