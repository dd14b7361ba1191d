"""Keep a posterior and its evidence up to date by the cheapest route that can be trusted.

1. Reweight the draws by the new rows.
2. When too few are effective, draw afresh by importance sampling against all rows so far, so that
   errors do not pile up.
3. When that is not efficient, grow a mixture, fit each mode, or run chains until the evidence
   settles.

A search for modes comes first, and again whenever the rows have grown, a batch surprises or a scout
catches up. The places that it passes are what a fit is then checked against.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from pymc_newhyp.errors import ImpossibleData
from pymc_newhyp.inference import (
    basins,
    importance,
    modes,
    population,
    scouts,
    settling,
    soundness,
    tempering,
)
from pymc_newhyp.inference.climbing import Peak, can_climb, climb
from pymc_newhyp.inference.fit import Fit, resample
from pymc_newhyp.inference.modes import Landscape
from pymc_newhyp.inference.population import Guides
from pymc_newhyp.inference.proposals import from_moments
from pymc_newhyp.inference.target import Target
from pymc_newhyp.rows import Block

PARTICLES = 256
# The growth in rows after which modes are searched for again.
ROUGH_GROWTH, FEW_ROWS_GROWTH, MANY_ROWS_GROWTH = 1.3, 1.5, 4.0
LEADS = 4
# How many draws' worth of weight may be cut from the heaviest. They lie in the tails.
DRAWS_CUT = 0.03
DRAWS_FIELDS = ("points", "log_weights", "chains", "base_error", "fresh_size")

Starter = Callable[[], np.ndarray]


def first_fit(
    target: Target, tolerance: float, rng: np.random.Generator, hint: np.ndarray | None = None
) -> Fit:
    """Fit a target from its prior. `hint` holds draws that may be near it, and are not trusted."""
    prior = target.density.prior
    if not target.size:
        return _exact(target)
    if not target.blocks and prior.normalised:
        return Fit(prior.draw(2 * importance.DRAWS, rng), np.zeros(2 * importance.DRAWS))
    if hint is None:
        return _draw_afresh(target, None, None, True, tolerance, rng)
    hint = hint[:: -(-len(hint) // 4096)]
    hint = np.unique(hint[target.log_density(hint) > -np.inf], axis=0)
    if len(hint) >= max(100, 2 * target.size) and _are_typical(target, hint):
        guide = Fit(hint, np.zeros(len(hint)))
        return _draw_afresh(target, guide, lambda: guide.points, True, tolerance, rng)
    # They are not the posterior, but may still show a mode that the search would miss.
    return _draw_afresh(target, None, None, True, tolerance, rng, rng.permutation(hint)[:LEADS])


def _are_typical(target: Target, points: np.ndarray) -> bool:
    """Stein's identity: over a density's own draws, its gradient has mean zero."""
    if not target.smooth:
        return False
    slopes = target.gradient(points[:: -(-len(points) // 512)])[1]
    return bool(np.all(np.abs(slopes.mean(axis=0)) < slopes.std(axis=0)))


def _exact(target: Target) -> Fit:
    point = np.empty((1, 0))
    fit = Fit(point, target.log_density(point))
    if fit.log_evidence == -np.inf:
        raise ImpossibleData("it gives these outcomes probability zero.")
    return fit


def advance(
    fit: Fit,
    before: Target,
    added: Sequence[Block],
    after: Target,
    tolerance: float,
    rng: np.random.Generator,
    vigilant: bool = True,
) -> tuple[Fit, float]:
    """The fit of `after`, which is `before` times `added`, and the error of the change in evidence.

    Unless `vigilant`, mere growth in the rows does not call for a search for modes.
    """
    likelihood = Target(after.density, added)
    if not after.size:
        gain = _exact(likelihood).log_evidence - before.density.prior.log_density(fit.points)
        return replace(fit, log_weights=fit.log_weights + gain), 0.0
    if not fit.looked_at:
        fresh = first_fit(after, tolerance, rng)
        return fresh, float(np.hypot(fit.error, fresh.error))
    moved = _reweighted(fit, likelihood)
    grown = after.information >= _next_look(fit) and (vigilant or fit.rough)
    revived = scouts.have_caught_up(moved)
    if not (grown or revived) and _is_accurate(moved, tolerance):
        return moved, fit.error_of(moved.weights - fit.weights)

    def start() -> np.ndarray:
        if moved.effective_size > PARTICLES:
            return moved.points[resample(moved.weights, len(moved.points), rng)]
        points = fit.points[resample(fit.weights * (moved.log_weights > -np.inf), PARTICLES, rng)]
        return tempering.temper(before, added, points, False, rng).points

    surprised = moved.effective_size < 0.01 * fit.effective_size and not fit.chains
    look = grown or revived or surprised or fit.rough
    fresh = _draw_afresh(
        after, moved, start if moved.effective_size else None, look, tolerance, rng
    )
    return fresh, float(np.hypot(fit.error, fresh.error))


def _next_look(fit: Fit) -> float:
    """Among few rows a new mode needs only a few nats, which is too little for scouts to notice."""
    growth = np.clip(fit.looked_at / 25, FEW_ROWS_GROWTH, MANY_ROWS_GROWTH)
    return fit.looked_at * (ROUGH_GROWTH if fit.rough else float(growth))


def sharpen(fit: Fit, target: Target, tolerance: float, rng: np.random.Generator) -> Fit:
    """The same fit, with its error brought within `tolerance`."""
    if fit.error <= tolerance:
        return fit
    points = fit.points[resample(fit.weights, len(fit.points), rng)]
    return _draw_afresh(target, fit, lambda: points, fit.rough, tolerance, rng)


def _reweighted(fit: Fit, likelihood: Target) -> Fit:
    possible, posted = fit.log_weights > -np.inf, len(fit.scout_margins)
    points = fit.points if possible.all() else fit.points[possible]
    found = likelihood.log_likelihood(np.vstack([points, fit.scouts]) if posted else points)
    scores = np.full(len(fit.points), -np.inf)
    scores[possible] = found[: len(points)]
    moved = replace(fit, log_weights=fit.log_weights + scores)
    if not posted or not moved.effective_size:
        return moved
    return scouts.after(moved, found[len(points) :] - moved.log_evidence + fit.log_evidence)


def _is_accurate(fit: Fit, tolerance: float) -> bool:
    return fit.effective_size >= 0.4 * fit.fresh_size and fit.error <= tolerance


def _draw_afresh(
    target: Target,
    old: Fit | None,
    start: Starter | None,
    look: bool,
    tolerance: float,
    rng: np.random.Generator,
    known: np.ndarray | None = None,
) -> Fit:
    """A new fit. `old` and `start`, which makes draws near the posterior, only save work.

    A search, if it is to `look`, also starts from some of the old draws, or from `known` points.
    """
    known = np.empty((0, target.size)) if known is None else known
    if old and old.effective_size:
        known = old.points[resample(old.weights, LEADS, rng)]
    if not look:
        assert old is not None
        peak = _nearest_peak(target, old)
        fit = _one_mode(target, peak, old, start, Guides(known), tolerance, rng)
        soundness.check(fit, target)
        return replace(old, **{name: getattr(fit, name) for name in DRAWS_FIELDS})
    leads = np.vstack([scouts.leaders(old, LEADS), known]) if old else known
    landscape = modes.survey(target, leads, rng)
    guides = Guides(landscape.landmarks, partial(_tempered_draws, target, landscape, rng))
    if landscape.rough:
        fit = _several_modes(target, landscape, old, guides, tolerance, rng)
    else:
        peak = landscape.peaks[0] if landscape.peaks and landscape.peaks[0].converged else None
        if peak and landscape.peaks[1:]:
            # The old draws may sit on a peak that no longer matters.
            old, start = None, lambda: importance.laplace(peak).draw(PARTICLES, rng)
        fit = _one_mode(target, peak, old, start, guides, tolerance, rng)
    soundness.check(fit, target)
    fit = replace(
        fit,
        looked_at=max(target.information, 1e-9),
        rough=landscape.rough,
        modes=sum(bool(peak.converged) for peak in landscape.peaks),
    )
    return scouts.post(fit, target, landscape.outposts, rng)


def _tempered_draws(target: Target, landscape: Landscape, rng: np.random.Generator) -> np.ndarray:
    count = PARTICLES * (1 + landscape.rough)
    return tempering.from_prior(target, count, landscape.rough, landscape.landmarks, rng).points


def _several_modes(
    target: Target,
    landscape: Landscape,
    old: Fit | None,
    guides: Guides,
    tolerance: float,
    rng: np.random.Generator,
) -> Fit:
    if target.size > population.MAX_SIZE and (fit := basins.fit(target, landscape, tolerance, rng)):
        return fit
    if target.size > population.FEW_PARAMETERS:
        tempered = tempering.from_prior_twice(
            target, tolerance > importance.LOOSE, guides.landmarks, rng
        )
        points = _with_peaks(tempered.points, landscape, target, rng)
        return settling.settle(target, points, guides, True, tolerance, rng)
    tempered = tempering.from_prior(target, 2 * PARTICLES, True, guides.landmarks, rng)
    leads = rng.permutation(np.vstack([tempered.trail, tempered.points[::32]]))
    if old and old.effective_size:
        leads = np.vstack([old.points[resample(old.weights**0.1, 16, rng)], leads])
    peaks = modes.more_peaks(target, leads, rng)
    guides = replace(guides, landmarks=np.vstack([peaks, guides.landmarks]))
    return settling.settle(target, tempered.points, guides, True, tolerance, rng)


def _nearest_peak(target: Target, old: Fit) -> Peak | None:
    if not can_climb(target) or target.size > (30 if old.chains else modes.MAX_NEWTON_SIZE):
        return None
    spread = from_moments(old.points, np.full(len(old.points), 1 / len(old.points)))
    peaks = climb(target, (old.weights @ old.points)[None], spread.factors, 20, slack=0.3)
    return peaks[0] if peaks and peaks[0].converged else None


def _one_mode(
    target: Target,
    peak: Peak | None,
    old: Fit | None,
    start: Starter | None,
    guides: Guides,
    tolerance: float,
    rng: np.random.Generator,
) -> Fit:
    proposal = importance.adapted(old, peak) if old else peak and importance.laplace(peak)
    if proposal and (peak or target.size <= 30):
        fit, trusted = importance.sample(target, proposal, peak, guides.landmarks, tolerance, rng)
        if trusted:
            return fit
        possible = fit.log_weights > -np.inf
        if fit.effective_size > 4 * target.size + 30:
            start = lambda: fit.points[resample(fit.weights, len(fit.points), rng)]  # noqa: E731
        elif not start and possible.mean() > 0.9 and fit.log_weights[possible].std() < 15:
            start = lambda: fit.points[possible]  # noqa: E731
    points = (
        start()
        if start
        else tempering.from_prior(target, PARTICLES, False, guides.landmarks, rng).points
    )
    return settling.settle(target, points, guides, False, tolerance, rng)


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
    if not fit.looked_at:
        return target.density.prior.draw(count, rng)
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
    points = fit.points[resample(fit.weights, len(fit.points), rng)]
    # Chains may stay in the mode that they start in, so then it takes many to weigh the modes.
    wanted = count // 4 if fit.rough else min(settling.CHAINS, count // 16)
    starts = points[resample(np.ones(len(points)), max(4, wanted), rng)]
    warp, chains = settling.Round(points, starts, fit.rough, fit.rough).warm_up(target, rng)
    draws, _ = chains.run(2 * -(-count // len(starts)))
    return warp.backward(np.concatenate(draws[:, 1::2]))[:count]
