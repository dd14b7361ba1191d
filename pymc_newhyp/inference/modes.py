"""Look for a posterior's modes, by climbing from many places at once.

A missed mode passes every diagnostic that is computed from draws near another, so nothing local
is trusted until this search has found one mode that matters and no more. It climbs from draws of
the prior, then from around the best peak and from where the rows alone would lead. Where there
are several peaks, it climbs from fits to bands of the rows, and goes on hopping between the peaks
until it finds no new one that matters.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from pymc_newhyp.inference import patches, starts
from pymc_newhyp.inference.climbing import Peak, ascend, can_climb, climb, distinct
from pymc_newhyp.inference.curvature import FEW_COORDINATES, NUDGE
from pymc_newhyp.inference.noncentring import NonCentring
from pymc_newhyp.inference.target import LogDensity, Target

# Up to these sizes, every climb takes Newton's steps; and random moves can hit on a peak.
MAX_NEWTON_SIZE, MAX_HOPPING_SIZE = 300, 30
# A mode this many nats below the best is followed, but not sampled.
NEGLIGIBLE = 15.0
# Lower ground than this, in nats below the top, would need a vast area to hold any mass.
HIGH_GROUND = 30.0
MAX_LANDMARKS = 256
MANY_CLIMBS, HOPPING_ROUNDS = 64, 8
# The rows that a search reads, at the least.
SEARCH_ROWS = 300


@dataclass(frozen=True, eq=False)
class Landscape:
    """The distinct `peaks`, best first, and whether any but the first may matter.

    `landmarks` are the peaks' points, and then the high ground that the climbs crossed.
    `outposts` are worth watching as rows arrive: minor peaks, and where the rows alone would lead.
    """

    peaks: list[Peak]
    multimodal: bool
    landmarks: np.ndarray
    outposts: Sequence[np.ndarray] = ()


def survey(target: Target, leads: np.ndarray, rng: np.random.Generator) -> Landscape:
    """Search the target from its prior, and from `leads`."""
    if not can_climb(target):
        return Landscape([], True, leads)
    cheap = target.thinned(max(SEARCH_ROWS, 20 * target.size), rng)
    count = int(np.clip(2.5e4 // (target.size * (cheap.rows + 1)), 8, 48))
    draws = target.model.prior.draw(8 * count, rng)
    # Some of the likeliest draws, some as they come, and the origin, where nothing overflows.
    likeliest = np.argsort(-cheap.log_density(draws))[: count // 3]
    first = np.vstack([draws[likeliest], draws[: count - count // 3], np.zeros(target.size), leads])
    mixture = target.model.components is not None
    if not target.model.hierarchy.funnel:
        louder = Target(target.model).times(cheap.blocks, starts.LOUDER)
        return _Search(cheap, louder, mixture, rng).explore(target, first)
    # The neck of a funnel is as high as one likes, and is no mode.
    centring = NonCentring(target.model.hierarchy)
    search = _Search(centring.of(cheap), None, mixture, rng)
    return _centred(search.explore(centring.of(target), centring.forward(first)), centring, target)


def _centred(offsets: Landscape, centring: NonCentring, target: Target) -> Landscape:
    peaks = [peak for peak in offsets.peaks if peak.converged]
    landmarks = centring.backward(offsets.landmarks)
    if not peaks:
        return Landscape([], offsets.multimodal, landmarks)
    points = centring.backward(np.array([peak.point for peak in peaks]))
    factors = [
        (centring.backward(p.point + NUDGE * p.factor.T) - x).T / NUDGE
        for p, x in zip(peaks, points, strict=True)
    ]
    found = [
        Peak(x, peak.value, f, True, False)
        for x, peak, f in zip(points, peaks, factors, strict=True)
    ]
    if not offsets.multimodal:
        # Where strong data leave no funnel, the top is close by and has a better Laplace fit.
        nearby = climb(target, points[:1], factors[0], iterations=8)
        found[0] = (
            nearby[0] if nearby and nearby[0].converged else replace(found[0], converged=False)
        )
    return Landscape(found, offsets.multimodal, landmarks, list(points[1:]))


def more_peaks(target: Target, leads: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Where climbs from many `leads` end, best first."""
    cheap = target.thinned(SEARCH_ROWS, rng)
    ends = climb(cheap, leads[:MANY_CLIMBS], iterations=25, slack=0.1) if can_climb(target) else []
    peaks = distinct(cheap, ends)[0] if ends else []
    return np.reshape([peak.point for peak in peaks], (-1, target.size))


class _Search:
    """Climbs on `cheap`, which stands in for a target. In `louder`, the rows drown the prior."""

    def __init__(
        self, cheap: LogDensity, louder: LogDensity | None, mixture: bool, rng: np.random.Generator
    ) -> None:
        self.cheap, self.louder, self.mixture, self.rng = cheap, louder, mixture, rng
        self.trail: list[np.ndarray] = []

    def explore(self, target: LogDensity, first: np.ndarray) -> Landscape:
        size = first.shape[1]
        if size > MAX_NEWTON_SIZE and len(first := self._summits(first)) == 1:
            return Landscape([], False, first)
        if not (climbed := climb(self.cheap, first, trail=self.trail)):
            return Landscape([], True, first[:0])
        ends = _finished(climbed) or climbed[:1]
        peaks, reached_best = distinct(self.cheap, ends)
        peaks, far = self._widened(peaks, first)
        if self.cheap is not target:
            points, factors = zip(*((peak.point, peak.factor) for peak in peaks), strict=True)
            if not (polished := climb(target, np.array(points), np.array(factors))):
                return Landscape([], True, first[:0])
            peaks, _ = distinct(target, polished)
        # Where most climbs end elsewhere, a higher peak may have been missed by all of them.
        multimodal = (
            any(_rivals(peak, peaks[0]) for peak in peaks[1:]) or reached_best < len(ends) / 2
        )
        tops = [peak.point for peak in peaks]
        return Landscape(
            peaks, multimodal, np.vstack([tops, self._high_ground()]), [*tops[1:], *far]
        )

    def _summits(self, first: np.ndarray) -> np.ndarray:
        """The few of many starts that are worth Newton's steps."""
        ends = [ascend(self.cheap, start) for start in first]
        if self.louder is not None:
            best = max(ends, key=lambda peak: peak.value)
            ends.append(ascend(self.cheap, ascend(self.louder, best.point).point))
        best = max(ends, key=lambda peak: peak.value)
        peaks, _ = distinct(self.cheap, [p for p in ends if p is best or _rivals(p, best)])
        return np.array([peak.point for peak in peaks])

    def _widened(self, peaks: list[Peak], draws: np.ndarray) -> tuple[list[Peak], np.ndarray]:
        """With the peaks that further starts lead to. Also returns where the rows alone lead."""
        near = afield = far = draws[:0]
        if small := draws.shape[1] <= MAX_HOPPING_SIZE:
            near = starts.beyond_bends(self.cheap, peaks[0], self.rng)
        if self.louder is not None:
            if small and (len(near) or peaks[1:] or self.mixture):
                afield = starts.likeliest_afield(self.louder, peaks[0], draws, self.rng)
            far = starts.where_rows_lead(self.louder, peaks[0], afield)
        peaks = self._joined(peaks, np.vstack([far, near]))
        if small and isinstance(self.cheap, Target) and (peaks[1:] or self.mixture):
            peaks = self._joined(peaks, starts.from_bands(self.cheap, peaks))
        for _ in range(HOPPING_ROUNDS if small and (peaks[1:] or self.mixture) else 0):
            known, count = peaks, max(len(draws), 24)
            peaks = self._joined(known, starts.hops(self.cheap, known, count, self.rng))
            new = [p for p in peaks if not any(q.distances(p.point[None]) < 2 for q in known)]
            if not any(p.converged and (p is peaks[0] or _rivals(p, peaks[0])) for p in new):
                break
        return peaks, far

    def _joined(self, known: list[Peak], points: np.ndarray) -> list[Peak]:
        ends = _finished(climb(self.cheap, points, known[0].factor, trail=self.trail))
        peaks = distinct(self.cheap, known + ends)[0] if ends else known
        if doubtful := [p for p in peaks if not p.converged and p not in known]:
            # A climb may stall on a kink that has some mass, or in the neck of a funnel.
            tops = np.array([peak.point for peak in [known[0], *doubtful]])
            best, *masses = patches.around(self.cheap, tops)[2]
            light = [
                p for p, mass in zip(doubtful, masses, strict=True) if mass < best - NEGLIGIBLE
            ]
            peaks = [peak for peak in peaks if peak not in light]
        return peaks or known

    def _high_ground(self) -> np.ndarray:
        crossed = np.vstack(self.trail)
        heights = self.cheap.log_density(crossed)
        return crossed[heights > heights.max() - HIGH_GROUND - crossed.shape[1]][:MAX_LANDMARKS]


def _finished(ends: list[Peak]) -> list[Peak]:
    """In many dimensions a climb that stalls is on a ridge, such as a noise going to zero."""
    return [p for p in ends if p.converged or (p.stalled and len(p.point) <= FEW_COORDINATES)]


def _rivals(peak: Peak, best: Peak) -> bool:
    if best.converged and peak.converged:
        return best.log_mass - peak.log_mass < NEGLIGIBLE
    return best.value - peak.value < NEGLIGIBLE + len(peak.point)
