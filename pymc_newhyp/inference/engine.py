"""Fit a posterior and its evidence, and keep them up to date, by the route that `route` chooses."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from pymc_newhyp.data.rows import Block
from pymc_newhyp.errors import ImpossibleData
from pymc_newhyp.inference import (
    adaptive_mixture,
    importance,
    mcmc,
    minor_modes,
    modes,
    per_mode,
    route,
    smc,
    soundness,
)
from pymc_newhyp.inference.adaptive_mixture import Guides
from pymc_newhyp.inference.chains import MAX_WALK_SIZE
from pymc_newhyp.inference.climbing import Peak, can_climb, climb
from pymc_newhyp.inference.fit import Fit, resample
from pymc_newhyp.inference.modes import Landscape
from pymc_newhyp.inference.proposals import from_moments
from pymc_newhyp.inference.route import Route, Situation, choose_route
from pymc_newhyp.inference.target import Target

PARTICLES = 256
# A sketch has twice this many rows, and tempering starts where it counts for so many.
SKETCH_ROWS, SKETCH_STRENGTH = 100, 8
# Known points that a search also climbs from.
LEADS = 4
# How many draws' worth of weight may be cut from the heaviest. They lie in the tails.
DRAWS_CUT = 0.03
SEARCH_FIELDS = ("searched_at", "multimodal", "modes", "watched", "watch_gaps", "watch_margins")


def first_fit(
    target: Target, tolerance: float, rng: np.random.Generator, hint: np.ndarray | None = None
) -> Fit:
    """Fit a target from its prior. `hint` holds draws that may be near it, and are not trusted."""
    attempt = _Attempt(target, tolerance, rng)
    attempt.sketch = next((sketch(x, rng) for x in target.blocks if x.unknown), None)
    if hint is not None:
        hint = hint[:: -(-len(hint) // 4096)]
        hint = np.unique(hint[target.log_density(hint) > -np.inf], axis=0)
        if len(hint) >= max(100, 2 * target.size) and _are_typical(target, hint):
            attempt.old = Fit(hint, np.zeros(len(hint)))
            attempt.start = hint.copy
        else:
            # They are not the posterior, but may still show a mode that the search would miss.
            attempt.known = rng.permutation(hint)[:LEADS]
    return attempt.follow(_situation(target))


def sketch(block: Block, rng: np.random.Generator) -> Block:
    """A plain likelihood worth one of a block's rows, where unknown inputs have no effect."""
    assert block.unknown
    chosen = np.tile(resample(block.row_weights, SKETCH_ROWS, rng), 2)
    normals = rng.standard_normal((SKETCH_ROWS, block.unknown.size))
    rows = block.unknown.moved(block.rows.take(chosen), np.vstack([normals, -normals]))
    return Block(rows, np.full(rows.count, 1 / rows.count))


def advance(
    fit: Fit,
    before: Target,
    added: Sequence[Block],
    after: Target,
    tolerance: float,
    rng: np.random.Generator,
    leading: bool = True,
) -> tuple[Fit, float]:
    """The fit of `after`, which is `before` times `added`, and the error of the change in evidence.

    `leading` is as in `Situation`.
    """
    if fit.drawn_by == Route.PRIOR:
        fresh = first_fit(after, tolerance, rng)
        return fresh, float(np.hypot(fit.error, fresh.error))
    moved = _reweighted(fit, Target(after.model, added))
    if not after.size:
        return _possible(moved), 0.0
    situation = _situation(
        after,
        searched_at=fit.searched_at,
        multimodal=fit.multimodal,
        leading=leading,
        effective=moved.effective_size / fit.fresh_size,
        accurate=moved.error <= tolerance,
        surprised=moved.effective_size < route.SURPRISED * fit.effective_size and not fit.chains,
        minor_mode_rising=minor_modes.have_caught_up(moved),
    )
    chosen, reason = choose_route(situation)
    if chosen == Route.REWEIGHTING:
        return moved.noting(route=chosen, reason=reason), fit.error_of(moved.weights - fit.weights)

    def start() -> np.ndarray:
        if moved.effective_size > PARTICLES:
            return moved.resampled(len(moved.points), rng)
        points = fit.points[resample(fit.weights * (moved.log_weights > -np.inf), PARTICLES, rng)]
        return smc.temper(before, added, points, False, rng).points

    attempt = _Attempt(after, tolerance, rng, moved, start if moved.effective_size else None)
    fresh = attempt.follow(situation)
    return fresh, float(np.hypot(fit.error, fresh.error))


def sharpen(fit: Fit, target: Target, tolerance: float, rng: np.random.Generator) -> Fit:
    """The same fit, with its error brought within `tolerance`."""
    if fit.error <= tolerance:
        return fit
    attempt = _Attempt(target, tolerance, rng, fit, fit.resampled(len(fit.points), rng).copy)
    known = _situation(target, searched_at=fit.searched_at, multimodal=fit.multimodal)
    return attempt.follow(replace(known, leading=False))


def _situation(target: Target, **of_old_draws: Any) -> Situation:
    is_prior = not target.blocks and target.model.prior.normalised
    funnel = not is_prior and target.model.hierarchy.funnel
    mixture = not is_prior and target.model.components is not None
    return Situation(
        target.size, funnel, target.information, mixture=mixture, is_prior=is_prior, **of_old_draws
    )


def _reweighted(fit: Fit, likelihood: Target) -> Fit:
    possible, watching = fit.log_weights > -np.inf, len(fit.watch_margins)
    points = fit.points if possible.all() else fit.points[possible]
    found = likelihood.log_likelihood(np.vstack([points, fit.watched]) if watching else points)
    scores = np.full(len(fit.points), -np.inf)
    scores[possible] = found[: len(points)]
    moved = replace(fit, log_weights=fit.log_weights + scores)
    if not watching or not moved.effective_size:
        return moved
    return minor_modes.after(moved, found[len(points) :] - moved.log_evidence + fit.log_evidence)


def _possible(exact: Fit) -> Fit:
    if exact.log_evidence == -np.inf:
        raise ImpossibleData("it gives these outcomes probability zero.")
    return exact


@dataclass
class _Attempt:
    """The work toward one fresh fit. Each route returns a fit, or None if its checks reject it.

    Attributes
    ----------
    old, start, known
        Earlier draws, a way to make draws near the posterior, and a few points to search from.
        They only save work.
    sketch
        Of rows with unknown inputs. They make a long ridge, which tempering enters from here.
    least
        A log evidence that a rejected route has shown to be reached, which binds the next.
    """

    target: Target
    tolerance: float
    rng: np.random.Generator
    old: Fit | None = None
    start: Callable[[], np.ndarray] | None = None
    known: np.ndarray | None = None
    sketch: Block | None = None
    landscape: Landscape | None = None
    least: float = -np.inf

    def follow(self, situation: Situation) -> Fit:
        """Do what `choose_route` says, until a route gives a fit."""
        routes = {
            Route.EXACT: self._exact,
            Route.PRIOR: self._from_prior,
            Route.IMPORTANCE: self._by_importance,
            Route.PER_MODE: self._per_mode,
            Route.MIXTURE: self._by_mixture,
            Route.MCMC: self._by_mcmc,
        }
        leads = np.empty((0, self.target.size)) if self.known is None else self.known
        if self.old and self.old.effective_size:
            leads = self.old.resampled(LEADS, self.rng)
        self.guides, search = Guides(leads), ""
        while True:
            chosen, reason = choose_route(situation)
            if chosen == Route.SEARCH:
                search = f"; it searched for modes because {reason}"
                situation = replace(situation, searched=True, multimodal=self._search().multimodal)
            elif chosen == Route.IMPORTANCE and situation.peak and not self._peak:
                situation = replace(situation, peak=False)
            elif fit := routes[chosen]():
                fit = fit if chosen in (Route.EXACT, Route.PRIOR) else self._finished(fit)
                drawn_by = fit.drawn_by or chosen
                return replace(fit, route=chosen, reason=reason + search, drawn_by=drawn_by)
            else:
                situation = replace(situation, failed=(*situation.failed, chosen))

    def _search(self) -> Landscape:
        target, rng, leads = self.target, self.rng, self.guides.landmarks
        if self.old:
            leads = np.vstack([minor_modes.leaders(self.old, LEADS), leads])
        self.landscape = landscape = modes.survey(target, leads, rng)
        independent = None if self.sketch else partial(_tempered_draws, target, landscape, rng)
        # A tilt cuts the ridge of a past short.
        tilted = any(block.weights is not None and not block.unknown for block in target.blocks)
        self.guides = Guides(landscape.landmarks, independent, tilted and bool(self.sketch))
        if not landscape.multimodal and (peak := self._peak) and landscape.peaks[1:]:
            # The old draws may sit on a peak that no longer matters.
            self.old, self.start = None, partial(importance.laplace(peak).draw, PARTICLES, rng)
        return landscape

    def _finished(self, fit: Fit) -> Fit:
        """The fit, checked, with what the last search found."""
        soundness.check(fit, self.target)
        if not self.landscape:
            return replace(fit, **{name: getattr(self.old, name) for name in SEARCH_FIELDS})
        fit = replace(
            fit,
            searched_at=max(self.target.information, 1e-9),
            multimodal=self.landscape.multimodal,
            modes=sum(bool(peak.converged) for peak in self.landscape.peaks),
        )
        return minor_modes.watch(fit, self.target, self.landscape.outposts, self.rng)

    def _exact(self) -> Fit:
        point = np.empty((1, 0))
        return _possible(Fit(point, self.target.log_density(point)))

    def _from_prior(self) -> Fit:
        count = 2 * importance.DRAWS
        return Fit(self.target.model.prior.draw(count, self.rng), np.zeros(count))

    def _by_importance(self) -> Fit | None:
        target, peak, old = self.target, self._peak, self.old
        proposal = importance.adapted(old, peak) if old else peak and importance.laplace(peak)
        if not proposal:
            return None
        fit, trusted = importance.sample(
            target, proposal, peak, self.guides.landmarks, self.tolerance, self.rng
        )
        if trusted:
            return fit
        possible = fit.log_weights > -np.inf
        if fit.effective_size > 4 * target.size + 30:
            self.start = partial(fit.resampled, len(fit.points), self.rng)
        elif not self.start and possible.mean() > 0.9:
            with np.errstate(over="ignore"):
                self.start = (
                    fit.points[possible].copy if fit.log_weights[possible].std() < 15 else None
                )
        return None

    def _per_mode(self) -> Fit | None:
        assert self.landscape
        return per_mode.fit(self.target, self.landscape, self.tolerance, self.rng)

    def _by_mixture(self) -> Fit | None:
        fit, self.least = adaptive_mixture.refine(
            self.target, self._points, self.guides, self.tolerance, self.rng
        )
        return fit

    def _by_mcmc(self) -> Fit:
        multimodal = bool(self.landscape and self.landscape.multimodal)
        return mcmc.fit(
            self.target, self._points, self.guides, multimodal, self.tolerance, self.rng, self.least
        )

    @cached_property
    def _peak(self) -> Peak | None:
        if not self.landscape:
            return _nearest_peak(self.target, self.old) if self.old else None
        return next((peak for peak in self.landscape.peaks[:1] if peak.converged), None)

    @property
    def _began_well(self) -> bool:
        """Whether the draws at hand span the ridge of a past, as they can if it is short."""
        return self.guides.short and self.start is not None

    @cached_property
    def _points(self) -> np.ndarray:
        """Draws near the posterior: old ones if they can be trusted, or else by SMC."""
        target, landscape, rng = self.target, self.landscape, self.rng
        landmarks = self.guides.landmarks
        if self.sketch and landscape and (landscape.multimodal or not self._began_well):
            near = Target(target.model, [self.sketch.raised(SKETCH_STRENGTH)])
            points = first_fit(near, 1.0, rng).resampled(
                PARTICLES * (1 + landscape.multimodal), rng
            )
            added = [*target.blocks, self.sketch.raised(-SKETCH_STRENGTH)]
            points = smc.temper(near, added, points, target.size <= MAX_WALK_SIZE, rng).points
            return _with_peaks(points, landscape, target, rng)
        if not (landscape and landscape.multimodal):
            if self.start:
                return self.start()
            return smc.from_prior(target, PARTICLES, False, landmarks, rng).points
        if target.size > route.FEW_PARAMETERS:
            loose = self.tolerance > importance.LOOSE
            tempered = smc.from_prior_twice(target, loose, landmarks, rng)
            return _with_peaks(tempered.points, landscape, target, rng)
        tempered = smc.from_prior(target, 2 * PARTICLES, True, landmarks, rng)
        leads = rng.permutation(np.vstack([tempered.trail, tempered.points[::32]]))
        if self.old and self.old.effective_size:
            leads = np.vstack([self.old.points[resample(self.old.weights**0.1, 16, rng)], leads])
        peaks = modes.more_peaks(target, leads, rng)
        self.guides = replace(self.guides, landmarks=np.vstack([peaks, landmarks]))
        return tempered.points


def _are_typical(target: Target, points: np.ndarray) -> bool:
    """Stein's identity: over a density's own draws, its gradient has mean zero."""
    if not target.smooth:
        return False
    slopes = target.gradient(points[:: -(-len(points) // 512)])[1]
    return bool(np.all(np.abs(slopes.mean(axis=0)) < slopes.std(axis=0)))


def _tempered_draws(target: Target, landscape: Landscape, rng: np.random.Generator) -> np.ndarray:
    count = PARTICLES * (1 + landscape.multimodal)
    return smc.from_prior(target, count, landscape.multimodal, landscape.landmarks, rng).points


def _nearest_peak(target: Target, old: Fit) -> Peak | None:
    if not can_climb(target) or target.size > (
        route.MAX_PEAKLESS_SIZE if old.chains else modes.MAX_NEWTON_SIZE
    ):
        return None
    spread = from_moments(old.points, np.full(len(old.points), 1 / len(old.points)))
    peaks = climb(target, (old.weights @ old.points)[None], spread.factors, 20, slack=0.3)
    return peaks[0] if peaks and peaks[0].converged else None


def _with_peaks(
    points: np.ndarray, landscape: Landscape, target: Target, rng: np.random.Generator
) -> np.ndarray:
    """Add draws around the highest peaks, in case tempering has passed a narrow one by."""
    peaks = [peak for peak in landscape.peaks if peak.converged]
    peaks = sorted(peaks, key=lambda peak: -peak.log_mass)[:4]
    near = [p for p in peaks if p.log_mass > peaks[0].log_mass - 6]
    extra = np.vstack(
        [points[:0], *(importance.laplace(p).draw(len(points) // 16, rng) for p in near)]
    )
    return rng.permutation(np.vstack([points, extra[target.log_density(extra) > -np.inf]]))


def posterior_draws(fit: Fit, target: Target, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` equally weighted draws, none a copy made by resampling. Chains follow one another."""
    if not target.size:
        return np.empty((count, 0))
    if fit.drawn_by == Route.PRIOR:
        return target.model.prior.draw(count, rng)
    proposal = None if fit.chains else importance.adapted(fit, _nearest_peak(target, fit))
    if proposal:
        proposal = importance.with_heavy_tails(proposal)
        points, log_weights = fit.points[:0], fit.log_weights[:0]
        for _ in range(12):
            more = importance.weigh(target, proposal, 2 ** int(np.log2(max(count, 128))), rng)
            points = np.vstack([points, more.points])
            log_weights = np.concatenate([log_weights, more.log_weights])
            # A draw of weight below 1 / count is picked at most once.
            kept = 1 - DRAWS_CUT / count
            capped = np.minimum(Fit(points, log_weights).weights, kept / count)
            if capped.sum() >= kept:
                return rng.permutation(points[resample(capped, count, rng)])
    points = fit.resampled(len(fit.points), rng)
    # Chains may stay in the mode that they start in, so then it takes many to weigh the modes.
    wanted = count // 4 if fit.multimodal else min(mcmc.CHAINS, count // 16)
    starts = points[resample(np.ones(len(points)), max(4, wanted), rng)]
    centring, chains = mcmc.Round(points, starts, fit.multimodal, fit.multimodal).warm_up(
        target, rng
    )
    draws, _ = chains.run(2 * -(-count // len(starts)))
    return centring.backward(np.concatenate(draws[:, 1::2]))[:count]
