"""Coordinates in which a hierarchical posterior is close to normal.

Weak data want group effects non-centred, and strong data want them centred. So all are first made
non-centred, and each is then multiplied by the power of each scale that suits its draws best.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from pymc_newhyp.inference.target import LogDensity
from pymc_newhyp.model.interface import Hierarchy

MAX_SCALES = 12
MAX_FITTED_SIZE = 300


@dataclass(frozen=True, eq=False)
class NonCentring:
    """Offsets times `exp((log scales - centre) @ powers)`. The scales stay as they are."""

    hierarchy: Hierarchy
    powers: np.ndarray | None = None
    centre: np.ndarray | None = None

    @staticmethod
    def fitted(hierarchy: Hierarchy, points: np.ndarray) -> NonCentring:
        """The powers that make `points` likeliest under a normal distribution."""
        from scipy.optimize import minimize

        scales, (count, size) = hierarchy.scales, points.shape
        if not 0 < len(scales) <= min(MAX_SCALES, size - 1) or size > min(
            MAX_FITTED_SIZE, count / 8
        ):
            return NonCentring(hierarchy)
        offsets = hierarchy.decentre(points[:: max(1, count // max(1024, 16 * size))])
        centre, spread = offsets[:, scales].mean(axis=0), offsets[:, scales].std(axis=0) + 1e-100
        logs = (offsets[:, scales] - centre) / spread
        others = np.setdiff1d(np.arange(size), scales)
        # The loss turns quickly in a coordinate that is far from zero, so it takes smaller steps.
        pace = (offsets.std(axis=0) / np.sqrt((offsets**2).mean(axis=0) + 1e-200))[others]

        def loss(flat: np.ndarray) -> tuple[float, np.ndarray]:
            moved = offsets.copy()
            with np.errstate(all="ignore"):
                moved[:, others] *= np.exp(logs @ (flat.reshape(len(scales), -1) * pace))
                deviations = moved.std(axis=0)
                standard = (moved - moved.mean(axis=0)) / deviations
            if not np.isfinite(standard).all():
                return np.inf, flat
            correlation = standard.T @ standard / len(moved) + 1e-12 * np.eye(size)
            slopes = standard @ np.linalg.inv(correlation) * moved / deviations / len(moved)
            value = np.linalg.slogdet(correlation)[1] / 2 + np.log(deviations).sum()
            return value, (logs.T @ slopes[:, others] * pace).ravel()

        start = np.zeros(len(scales) * len(others))
        result = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 30})
        # Chance alone gains about this much.
        if not loss(start)[0] - result.fun > 1.5 * len(start) / len(offsets):
            return NonCentring(hierarchy)
        powers = np.zeros((len(scales), size))
        powers[:, others] = result.x.reshape(len(scales), -1) * pace / spread[:, None]
        return NonCentring(hierarchy, powers, centre)

    def _exponents(self, coordinates: np.ndarray) -> np.ndarray:
        if self.powers is None:
            return np.zeros((len(coordinates), 1))
        return (coordinates[:, self.hierarchy.scales] - self.centre) @ self.powers

    def forward(self, points: np.ndarray) -> np.ndarray:
        offsets = self.hierarchy.decentre(points)
        return offsets * np.exp(self._exponents(offsets))

    def unwind(self, moved: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """The points, the log Jacobian, and on the way the offsets and their factors."""
        with np.errstate(all="ignore"):
            exponents = self._exponents(moved)
            factors = np.exp(-exponents)
            offsets = moved * factors
            points, log_jacobian = self.hierarchy.recentre(offsets)
            return points, log_jacobian - exponents.sum(axis=1), offsets, factors

    def backward(self, moved: np.ndarray) -> np.ndarray:
        return self.unwind(moved)[0]

    def of(self, target: LogDensity) -> NonCentred:
        return NonCentred(target, self)


@dataclass(frozen=True, eq=False)
class NonCentred:
    """A target in partly non-centred coordinates. It has the same integral."""

    target: LogDensity
    centring: NonCentring

    @property
    def smooth(self) -> bool:
        return self.target.smooth

    @property
    def indicators(self) -> list[np.ndarray]:
        return self.target.indicators

    def log_density(self, points: np.ndarray) -> np.ndarray:
        plain, log_jacobian, _, _ = self.centring.unwind(points)
        return _finite_sum(self.target.log_density(plain), log_jacobian)

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        plain, log_jacobian, offsets, factors = self.centring.unwind(points)
        values, slopes = self.target.gradient(plain)
        hierarchy, powers = self.centring.hierarchy, self.centring.powers
        slopes = hierarchy.pull_back(offsets, slopes)
        if powers is not None:
            with np.errstate(all="ignore"):
                through_scales = (slopes * offsets + 1) @ powers.T
                slopes = slopes * factors
                slopes[:, hierarchy.scales] -= through_scales
        return _finite_sum(values, log_jacobian), slopes


def _finite_sum(values: np.ndarray, log_jacobian: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore"):
        total = values + log_jacobian
    return np.where(np.isfinite(total), total, -np.inf)
