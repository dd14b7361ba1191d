"""Mixtures of Student-t distributions, fitted to draws of a posterior to stand in for it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy import linalg, special

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.inference.fit import effective_size, log_mean_exp

DEGREES_OF_FREEDOM = (3.0, 5.0, 8.0, 14.0, 30.0, 100.0, 1000.0)


@dataclass(frozen=True, eq=False)
class Proposal:
    """Component `k` is `means[k] + factors[k] @ t`, for a standard multivariate Student-t `t`."""

    means: np.ndarray
    factors: np.ndarray
    shares: np.ndarray
    df: float

    @staticmethod
    def single(mean: np.ndarray, factor: np.ndarray, df: float) -> Proposal:
        return Proposal(mean[None], factor[None], np.ones(1), df)

    @property
    def size(self) -> int:
        return self.means.shape[1]

    @cached_property
    def _inverses(self) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.inv(self.factors), np.linalg.slogdet(self.factors)[1]

    def _distances(self, points: np.ndarray) -> np.ndarray:
        """Squared Mahalanobis distances, of shape (components, draws)."""
        with np.errstate(all="ignore"):
            white = (points - self.means[:, None]) @ self._inverses[0].swapaxes(1, 2)
            return np.einsum("knd,knd->kn", white, white)

    def _from_distances(self, distances: np.ndarray, df: float, scale: float = 1.0) -> np.ndarray:
        constant = special.gammaln((df + self.size) / 2) - special.gammaln(df / 2)
        constant -= self.size / 2 * np.log(df * np.pi * scale**2)
        heights = (constant + np.log(self.shares) - self._inverses[1])[:, None]
        return heights - (df + self.size) / 2 * np.log1p(distances / (df * scale**2))

    def log_components(self, points: np.ndarray) -> np.ndarray:
        return self._from_distances(self._distances(points), self.df)

    def log_density(self, points: np.ndarray) -> np.ndarray:
        return _log_sum(self.log_components(points))

    def log_memberships(self, points: np.ndarray) -> np.ndarray:
        components = self.log_components(points)
        with np.errstate(invalid="ignore"):
            return components - _log_sum(components)

    def spread(self, members: np.ndarray, vectors: np.ndarray, back: bool = False) -> np.ndarray:
        """Each vector times the factor of its component, or times that factor's transpose."""
        factors = self.factors if back else self.factors.swapaxes(1, 2)
        if len(factors) == 1:
            return vectors @ factors[0]
        return np.einsum("nd,nde->ne", vectors, factors[members])

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        members = rng.choice(len(self.shares), count, p=self.shares)
        radii = np.sqrt(self.df / rng.chisquare(self.df, (count, 1)))
        normals = rng.standard_normal((count, self.size))
        return self.means[members] + self.spread(members, radii * normals)

    def draw_evenly(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Scrambled Sobol points of a single component. `count` is a power of two."""
        from scipy.stats import qmc

        uniforms = qmc.Sobol(self.size + 1, rng=rng).random(count) + 2.0**-31
        radii = np.sqrt(self.df / special.chdtri(self.df, uniforms[:, :1]))
        return self.means[0] + (radii * special.ndtri(uniforms[:, 1:])) @ self.factors[0].T

    def with_fitted_tails(self, points: np.ndarray, weights: np.ndarray, max_df: float) -> Proposal:
        """The degrees of freedom and overall scale under which the draws are likeliest."""
        distances = self._distances(points)
        options = [
            (df, scale)
            for df in DEGREES_OF_FREEDOM
            if df <= max_df
            for scale in (np.sqrt(1 - 2 / df), 1.0)
        ]
        df, scale = max(
            options, key=lambda o: weights @ _log_sum(self._from_distances(distances, *o))
        )
        return replace(self, factors=scale * self.factors, df=df)


def _log_sum(components: np.ndarray) -> np.ndarray:
    if len(components) == 1:
        return components[0]
    return log_mean_exp(components) + np.log(len(components))


def moments(points: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = weights @ points
    centred = (points - mean) * np.sqrt(weights)[:, None]
    with np.errstate(over="ignore", invalid="ignore"):
        return mean, centred.T @ centred


def square_root(covariance: np.ndarray) -> np.ndarray:
    """A Cholesky factor that exists even if the draws lie in a subspace."""
    if not np.isfinite(covariance).all():
        raise NewhypError("its draws run off to infinity. Give every variable a proper prior.")
    scales = np.sqrt(np.maximum(np.diag(covariance), 1e-200))
    correlation = covariance / scales / scales[:, None] + 1e-13 * len(scales) * np.eye(len(scales))
    return scales[:, None] * np.linalg.cholesky(correlation)


def from_moments(points: np.ndarray, weights: np.ndarray) -> Proposal:
    mean, covariance = moments(points, weights)
    if effective_size(weights) < 2 * len(mean):
        covariance = np.diag(np.diag(covariance))
    return Proposal.single(mean, square_root(covariance), 30.0)


def from_scores(points: np.ndarray, gradients: np.ndarray) -> Proposal:
    """The geometric mean of the draws' covariance and the inverse of their gradients'.

    For a normal posterior the two sampling errors cancel, so that a few draws for each dimension
    do the work of hundreds.
    """
    weights = np.full(len(points), 1 / len(points))
    rough = from_moments(points, weights)
    factor = rough.factors[0]
    with np.errstate(all="ignore"):
        slopes = np.nan_to_num(gradients @ factor, posinf=0, neginf=0).clip(-1e100, 1e100)
    _, curvature = moments(slopes, weights)
    if len(points) < 2 * points.shape[1]:
        values, vectors = np.diag(curvature), np.eye(len(factor))
    else:
        values, vectors = linalg.eigh(curvature)
    # Curvature below one means a hard edge, which gradients do not see.
    return replace(rough, factors=(factor @ vectors * np.clip(values, 1e-2, 1e12) ** -0.25)[None])


def from_clusters(points: np.ndarray, components: int, rng: np.random.Generator) -> Proposal:
    """A mixture of at most `components`, by EM from k-means++ seeds."""
    count, size = points.shape
    whole = from_moments(points, np.full(count, 1 / count))
    scaled = (points - whole.means) / np.linalg.norm(whole.factors[0], axis=1)
    distances = [np.full(count, np.inf)]
    chances = np.ones(count)
    for _ in range(components):
        seed = scaled[rng.choice(count, p=chances / chances.sum())]
        distances.append(((scaled - seed) ** 2).sum(axis=1))
        chances = np.sqrt(np.min(distances, axis=0)) + 1e-100
    memberships = (np.argmin(distances[1:], axis=0) == np.arange(components)[:, None]).astype(float)
    for _ in range(6):
        memberships = memberships[memberships.sum(axis=1) >= size + 2]
        if not len(memberships):
            return whole
        totals = memberships.sum(axis=1)
        fitted = [moments(points, m / total) for m, total in zip(memberships, totals, strict=True)]
        # Small clusters borrow a little spread, so that none collapses on repeated draws.
        typical = np.median([np.diag(covariance) for _, covariance in fitted], axis=0)
        factors = [
            square_root(covariance + np.diag(typical) * 0.1 * size / total**1.5)
            for (_, covariance), total in zip(fitted, totals, strict=True)
        ]
        means = np.array([mean for mean, _ in fitted])
        mixture = Proposal(means, np.array(factors), totals / totals.sum(), 10.0)
        memberships = np.nan_to_num(np.exp(mixture.log_memberships(points)))
    return mixture
