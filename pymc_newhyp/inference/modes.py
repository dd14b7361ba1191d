"""Look for a posterior's modes, by Newton's method from many draws of the prior at once.

A missed mode passes every diagnostic that is computed from draws near another, so nothing local
is trusted until this search has found one mode that matters and no more.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_newhyp.inference import patches
from pymc_newhyp.inference.curvature import FEW_COORDINATES, NUDGE, derivatives
from pymc_newhyp.inference.target import LogDensity, Target
from pymc_newhyp.inference.warp import Warp

# Up to this size, every climb takes Newton's steps.
MAX_SIZE = 300
PATIENCE = 8
STEP_LADDER = np.array([30, 4, 0.4, 0.1, 1e-2, 1e-3, 1e-5, 1e-7])
# A mode this many nats below the best is followed, but not sampled.
NEGLIGIBLE = 15.0
# Lower ground than this, in nats below the top, would need a vast area to hold any mass.
HIGH_GROUND = 30.0
MAX_LANDMARKS = 256
MANY_CLIMBS = 64
LOUDER = 1e4
# Lines from a peak, and distances along them in its standard deviations.
RAYS, RADII = 32, 2.0 ** np.arange(1, 8)
RISING_STARTS, MAX_SIZE_FOR_RAYS = 6, 30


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


@dataclass(frozen=True, eq=False)
class Landscape:
    """The distinct `peaks`, best first, and whether any but the first may matter.

    `landmarks` are the peaks' points, and then the high ground that the climbs crossed.
    `outposts` are worth watching as rows arrive: minor peaks, and where the rows alone would lead.
    """

    peaks: list[Peak]
    rough: bool
    landmarks: np.ndarray
    outposts: Sequence[np.ndarray] = ()


def can_climb(target: Target) -> bool:
    return not target.density.prior.discrete and (target.size <= FEW_COORDINATES or target.smooth)


def climb(
    target: LogDensity,
    starts: np.ndarray,
    factors: np.ndarray,
    iterations: int = 60,
    slack: float = 0.01,
    trail: list[np.ndarray] | None = None,
) -> list[Peak]:
    """Newton's method from each start, until a step promises less than `slack` nats.

    The curvature is measured along the columns of each start's `factor`, which is then rescaled to
    make it one. So raw covariates on any scale, however collinear, cost only a few more steps.
    The points on the way are appended to `trail`.
    """
    points, factors, count = starts.copy(), factors.copy(), len(starts)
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
        with np.errstate(invalid="ignore"):
            stalls[active] = np.where(values[active] - height > 1e-3, 0, stalls[active] + 1)
        active = active[~converged[active] & (stalls[active] < PATIENCE)]
        if converged.any():
            # A climb that has reached the slopes of a known peak would only find it again.
            best = np.argmax(np.where(converged, values, -np.inf))
            white = np.linalg.solve(factors[best], (points[active] - points[best]).T)
            arrived = active[(white**2).sum(axis=0) < 4]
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


def survey(target: Target, leads: np.ndarray, rng: np.random.Generator) -> Landscape:
    """Search the target from its prior, and from `leads`."""
    if not can_climb(target):
        return Landscape([], True, leads)
    cheap = target.thinned(max(300, 20 * target.size), rng)
    count = int(np.clip(2.5e4 // (target.size * (cheap.rows + 1)), 8, 48))
    draws = target.density.prior.draw(8 * count, rng)
    # Some of the likeliest draws, some as they come, and the origin, where nothing overflows.
    likeliest = np.argsort(-cheap.log_density(draws))[: count // 3]
    starts = np.vstack(
        [draws[likeliest], draws[: count - count // 3], np.zeros(target.size), leads[: count // 2]]
    )
    if not target.density.hierarchy.funnel:
        louder = Target(target.density).times(cheap.blocks, LOUDER)
        return _explore(target, cheap, starts, louder, rng)
    # The neck of a funnel is as high as one likes, and is no mode.
    warp = Warp(target.density.hierarchy)
    offsets = _explore(warp.of(target), warp.of(cheap), warp.forward(starts), None, rng)
    peaks = [peak for peak in offsets.peaks if peak.converged]
    landmarks = warp.backward(offsets.landmarks)
    if not peaks:
        return Landscape([], offsets.rough, landmarks)
    points = warp.backward(np.array([peak.point for peak in peaks]))
    factors = [
        (warp.backward(p.point + NUDGE * p.factor.T) - x).T / NUDGE
        for p, x in zip(peaks, points, strict=True)
    ]
    found = [
        Peak(x, peak.value, f, True, False)
        for x, peak, f in zip(points, peaks, factors, strict=True)
    ]
    # Where strong data leave no funnel, the top is close by and has a better Laplace fit.
    nearby = climb(target, points[:1], factors[0][None], iterations=8)
    summit = nearby[0] if nearby and nearby[0].converged else replace(found[0], converged=False)
    summit = found[0] if offsets.rough else summit
    return Landscape([summit, *found[1:]], offsets.rough, landmarks, list(points[1:]))


def more_peaks(target: Target, leads: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Where climbs from many `leads` end, best first."""
    if not can_climb(target):
        return leads[:0]
    cheap, starts = target.thinned(300, rng), leads[:MANY_CLIMBS]
    ends = climb(cheap, starts, np.tile(0.1 * np.eye(target.size), (len(starts), 1, 1)), 25, 0.1)
    return np.reshape(
        [peak.point for peak in _distinct(cheap, ends)[0]] if ends else [], (-1, target.size)
    )


def _explore(
    target: LogDensity,
    cheap: LogDensity,
    starts: np.ndarray,
    louder: LogDensity | None,
    rng: np.random.Generator,
) -> Landscape:
    """Climb `cheap`, which stands in for the target. In `louder`, the rows drown the prior."""
    size, trail = starts.shape[1], list[np.ndarray]()
    if size > MAX_SIZE and len(starts := _summits(cheap, starts, louder)) == 1:
        return Landscape([], False, starts)
    ends = climb(cheap, starts, np.tile(0.1 * np.eye(size), (len(starts), 1, 1)), trail=trail)
    if not ends:
        return Landscape([], True, starts[:0])
    # In many dimensions a climb that stalls is on a ridge, such as that of a noise going to zero.
    stalls_count = size <= FEW_COORDINATES
    ends = [peak for peak in ends if peak.converged or (peak.stalled and stalls_count)] or ends[:1]
    peaks, reached_best = _distinct(cheap, ends)
    far = starts[:0] if louder is None else _where_rows_lead(louder, peaks[0])
    if len(nearby := np.vstack([far, _beyond_bends(cheap, peaks[0], rng)])):
        more = climb(cheap, nearby, np.tile(peaks[0].factor, (len(nearby), 1, 1)), trail=trail)
        more = [peak for peak in more if peak.converged or (peak.stalled and stalls_count)]
        known, peaks = peaks, _distinct(cheap, sorted(peaks + more, key=lambda p: -p.value))[0]
        peaks = [p for p in peaks if p in known or p.converged or _matters(cheap, p, known[0])]
    if cheap is not target:
        points, factors = zip(*((peak.point, peak.factor) for peak in peaks), strict=True)
        polished = climb(target, np.array(points), np.array(factors))
        if not polished:
            return Landscape([], True, starts[:0])
        peaks, _ = _distinct(target, polished)
    best, *others = peaks
    rivals = any(
        best.log_mass - peak.log_mass < NEGLIGIBLE
        if best.converged and peak.converged
        else best.value - peak.value < NEGLIGIBLE + size
        for peak in others
    )
    crossed = np.vstack(trail)
    heights = cheap.log_density(crossed)
    crossed = crossed[heights > heights.max() - HIGH_GROUND - size]
    landmarks = np.vstack([[peak.point for peak in peaks], crossed[:MAX_LANDMARKS]])
    # Where most climbs end elsewhere, a higher peak may have been missed by all of them.
    rough = rivals or reached_best < len(ends) / 2
    return Landscape(peaks, rough, landmarks, [*(peak.point for peak in others), *far])


def _beyond_bends(target: LogDensity, peak: Peak, rng: np.random.Generator) -> np.ndarray:
    """Starts around a peak, if the density does not fall ever faster on every line from it.

    Climbs from a vague prior all arrive from afar, and may all take the same way in.
    """
    size = len(peak.point)
    if size > MAX_SIZE_FOR_RAYS:
        return np.empty((0, size))
    directions = rng.standard_normal((RAYS, size))
    directions /= np.abs(directions).max(axis=1, keepdims=True)
    points = peak.point + RADII[:, None, None] * (directions @ peak.factor.T)
    heights = target.log_density(np.concatenate(points)).reshape(len(RADII), RAYS)
    with np.errstate(invalid="ignore"):
        slopes = np.diff(heights, axis=0, prepend=peak.value) / np.diff(RADII, prepend=0)[:, None]
        if not np.any(np.diff(slopes, axis=0) > 0.01):
            return np.empty((0, size))
    # The highest at each distance, and those from which the ground rises or falls least.
    highest = points[np.arange(len(RADII)), heights.argmax(axis=1)]
    rising = np.argsort(-np.nan_to_num(slopes, nan=-np.inf), axis=None)[:RISING_STARTS]
    return np.vstack([highest[1:], np.concatenate(points)[rising]])


def _matters(target: LogDensity, end: Peak, best: Peak) -> bool:
    """Whether a climb has stalled on a kink with some mass, and not in the neck of a funnel."""
    masses = patches.around(target, np.array([end.point, best.point]))[2]
    return bool(masses[0] > masses[1] - NEGLIGIBLE)


def _summits(target: LogDensity, starts: np.ndarray, louder: LogDensity | None) -> np.ndarray:
    """The distinct ends of climbs that need no curvature, which in many dimensions is dear."""
    ends = [_ascend(target, start) for start in starts]
    if louder is not None:
        best = max(ends, key=lambda peak: peak.value)
        ends.append(_ascend(target, _ascend(louder, best.point).point))
    ends.sort(key=lambda peak: -peak.value)
    rivals = [peak for peak in ends if peak.value >= ends[0].value - NEGLIGIBLE - len(peak.point)]
    return np.array([peak.point for peak in _distinct(target, rivals)[0]])


def _ascend(target: LogDensity, start: np.ndarray) -> Peak:
    from scipy.optimize import minimize

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        (value,), (slopes,) = target.gradient(point[None])
        return min(-value, 1e300), -np.nan_to_num(slopes, posinf=0, neginf=0)

    with np.errstate(all="ignore"):
        end = minimize(loss, start, jac=True, method="L-BFGS-B", options={"maxiter": 500})
    return Peak(end.x, -end.fun, np.empty((0, 0)), converged=False, stalled=True)


def _where_rows_lead(louder: LogDensity, peak: Peak) -> np.ndarray:
    """A start for the mode that rows in conflict with the prior make where it has no draws."""
    size, factor = len(peak.point), peak.factor[None] / np.sqrt(LOUDER)
    iterations = 60 if size <= FEW_COORDINATES else 8
    ends = climb(louder, peak.point[None], factor, iterations, slack=LOUDER / 10)
    points = np.reshape([end.point for end in ends], (-1, size))
    white = np.linalg.solve(peak.factor, (points - peak.point).T)
    return points[~((white**2).sum(axis=0) < 4)]


def _distinct(target: LogDensity, ends: list[Peak]) -> tuple[list[Peak], int]:
    """The ends with a valley between them and each higher one, and how many share the highest."""
    peaks, counts = [], []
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
