"""Climb a log density from many points at once, and tell which climbs end on the same peak."""

from dataclasses import dataclass

import numpy as np

from pymc_newhyp.inference.curvature import FEW_COORDINATES, derivatives
from pymc_newhyp.inference.target import LogDensity, Target

PATIENCE = 8
STEP_LADDER = np.array([30, 4, 0.4, 0.1, 1e-2, 1e-3, 1e-5, 1e-7])
# The first guess of each coordinate's standard deviation.
FIRST_SPREAD = 0.1


@dataclass(frozen=True, eq=False)
class Peak:
    """Where a climb ended. If it `converged`, `factor @ factor.T` is the Laplace covariance."""

    point: np.ndarray
    value: float
    factor: np.ndarray
    converged: bool
    stalled: bool

    @property
    def log_mass(self) -> float:
        return self.value + np.linalg.slogdet(self.factor)[1]

    def distances(self, points: np.ndarray) -> np.ndarray:
        """In its standard deviations."""
        if not np.isfinite(self.log_mass):
            return np.full(len(points), np.inf)
        with np.errstate(over="ignore", invalid="ignore"):
            return np.linalg.norm(np.linalg.solve(self.factor, (points - self.point).T), axis=0)


def can_climb(target: Target) -> bool:
    return not target.model.prior.discrete and (target.size <= FEW_COORDINATES or target.smooth)


def climb(
    target: LogDensity,
    starts: np.ndarray,
    factors: np.ndarray | None = None,
    iterations: int = 60,
    slack: float = 0.01,
    trail: list[np.ndarray] | None = None,
) -> list[Peak]:
    """Newton's method from each start, until a step promises less than `slack` nats.

    The curvature is measured along the columns of each start's `factor`, which is then rescaled to
    make it one. So raw covariates on any scale, however collinear, cost only a few more steps.
    The points on the way are appended to `trail`.
    """
    if not len(starts):
        return []
    points, (count, size) = starts.copy(), starts.shape
    factors = FIRST_SPREAD * np.eye(size) if factors is None else factors
    factors = np.broadcast_to(factors, (count, size, size)).copy()
    values = target.log_density(points)
    converged, stalls = np.zeros(count, bool), np.zeros(count, int)
    active = np.arange(count)
    for _ in range(iterations):
        here, basis = points[active], factors[active]
        height = values[active]
        if trail is not None:
            trail.append(here)
        slopes, bend = derivatives(target, here, basis, height)
        curvatures, axes = np.linalg.eigh(bend)
        floor = np.maximum(1e-3, 1e-10 * np.abs(curvatures).max(axis=1, keepdims=True))
        turn = axes / np.sqrt(np.maximum(np.abs(curvatures), floor))[:, None]
        factors[active] = basis @ turn
        slope = (slopes[:, None] @ turn)[:, 0]
        promised = (slope**2).sum(axis=1) / 2
        step = (factors[active] @ slope[..., None])[..., 0]
        points[active], values[active] = _line_search(target, here, height, step, promised)
        settled = (curvatures.min(axis=1) > 0.01) & (curvatures.max(axis=1) < 100)
        converged[active] = settled & (promised < slack) & np.isfinite(height)
        converged[active] &= np.isfinite(np.linalg.slogdet(factors[active])[1])
        with np.errstate(invalid="ignore"):
            stalls[active] = np.where(values[active] - height > 1e-3, 0, stalls[active] + 1)
        active = active[~converged[active] & (stalls[active] < PATIENCE)]
        if converged.any():
            # A climb that has reached the slopes of a known peak would only find it again.
            best = np.argmax(np.where(converged, values, -np.inf))
            top = Peak(points[best], values[best], factors[best], True, False)
            arrived = active[top.distances(points[active]) < 2]
            points[arrived], values[arrived] = points[best], values[best]
            factors[arrived], converged[arrived] = factors[best], True
            active = active[~converged[active]]
        if not len(active):
            break
    peaks = map(Peak, points, values, factors, converged, stalls >= PATIENCE)
    return sorted((p for p in peaks if p.value > -np.inf), key=lambda peak: -peak.value)


def _line_search(
    target: LogDensity, here: np.ndarray, height: np.ndarray, step: np.ndarray, promised: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    lengths = np.r_[0, 1, STEP_LADDER]
    heights = np.full((len(here), len(lengths)), -np.inf)
    heights[:, 0], heights[:, 1] = height, target.log_density(here + step)
    with np.errstate(all="ignore"):
        gained = (heights[:, 1] - height) / promised
    misled = ~((gained > 0.5) & (gained < 1.2)) & (promised > 0.01)
    if misled.any():
        trials = here[misled, None] + STEP_LADDER[:, None] * step[misled, None]
        heights[misled, 2:] = target.log_density(np.concatenate(trials)).reshape(trials.shape[:2])
    return here + lengths[heights.argmax(axis=1), None] * step, heights.max(axis=1)


def ascend(target: LogDensity, start: np.ndarray) -> Peak:
    """A climb that needs no curvature, which in many dimensions is dear."""
    from scipy.optimize import minimize

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        (value,), (slopes,) = target.gradient(point[None])
        return min(-value, 1e300), -np.nan_to_num(slopes, posinf=0, neginf=0)

    with np.errstate(all="ignore"):
        end = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 500})
    return Peak(end.x, -end.fun, np.empty((0, 0)), converged=False, stalled=True)


def distinct(target: LogDensity, ends: list[Peak]) -> tuple[list[Peak], int]:
    """The ends with a valley between them and each higher one, and how many share the highest."""
    peaks, counts, ends = [], [], sorted(ends, key=lambda peak: -peak.value)
    fractions = np.array([0.01, 0.1, 0.3, 0.5, 0.7, 0.9])[:, None, None]
    while ends:
        top, *rest = ends
        peaks.append(top)
        rest = [peak for peak in rest if not np.array_equal(peak.point, top.point)]
        if rest:
            points = np.array([peak.point for peak in rest])
            between = np.concatenate(points + fractions * (top.point - points))
            lowest = target.log_density(between).reshape(len(fractions), -1).min(axis=0)
            rest = [peak for peak, low in zip(rest, lowest, strict=True) if low < peak.value - 0.5]
        counts.append(len(ends) - len(rest))
        ends = rest
    return peaks, counts[0]
