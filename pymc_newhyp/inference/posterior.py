"""What one hypothesis has learnt: a fit for each component of its prior, and its log score.

A newcomer's prior is a mixture. Each component is followed by a fit of its own, and the tilt's
normaliser cancels in its score: `Z(tilt + rows) / Z(tilt)`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from pymc_newhyp.data.rows import Block, Column, Rows, Store
from pymc_newhyp.errors import ImpossibleData, NewhypError
from pymc_newhyp.inference import engine
from pymc_newhyp.inference.fit import Fit, log_mean_exp, resample, to_weights
from pymc_newhyp.inference.proposals import from_moments
from pymc_newhyp.inference.route import Route
from pymc_newhyp.inference.target import Target
from pymc_newhyp.limits import allocate
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Factoring

# The share of the tolerance that a prior's normaliser may use up.
NORMALISER_TOLERANCE = 0.6
# A component with less probability is fitted loosely, and gives no draws.
MINOR_SHARE = 0.01
STALE = "stale"


@dataclass(frozen=True, eq=False)
class Past:
    """The likelihood of the old rows, as `blocks`.

    Some old rows are `lacking` these inputs. Those are integrated out, unless there is a `reason`
    why they cannot be, and then such rows are left out.
    """

    blocks: tuple[Block, ...] = ()
    lacking: tuple[str, ...] = ()
    reason: str = ""

    @property
    def rows(self) -> int:
        """How many rows it counts for."""
        return round(sum(block.information for block in self.blocks))

    @property
    def reads_shape(self) -> bool:
        """Whether it could take a misfit in the outcomes' spread or shape for a new effect."""
        return any(block.unknown and block.unknown.rule == "zoom" for block in self.blocks)

    @cached_property
    def of_small_effect(self) -> tuple[Block, ...]:
        """For a component that does not: unknown numbers at their means, and no unknown codes."""
        if not self.reads_shape:
            return self.blocks
        *whole, block = self.blocks
        assert block.unknown
        at_means = replace(block, unknown=block.unknown.at_means())
        return (*whole, at_means) if block.unknown.levels == 1 else tuple(whole)


@dataclass(frozen=True, eq=False)
class Tilt:
    """The mixture, by `shares`, of the priors `G * past * exp(strength * L)`, each normalised.

    The first is without the `past`, and any after the second take it `of_small_effect`. `L` is the
    log likelihood of `blocks`. `design_rows` and `left_out`, the share of the forecast that lay
    outside the model's support or far out in a heavy tail, are for reports. `errors` has the Monte
    Carlo error of each `strength * L`, as a standard deviation over its prior.
    """

    blocks: tuple[Block, ...] = ()
    strengths: np.ndarray = field(default_factory=lambda: np.zeros(1))
    shares: np.ndarray = field(default_factory=lambda: np.ones(1))
    design_rows: int = 0
    left_out: float = 0.0
    errors: np.ndarray = field(default_factory=lambda: np.zeros(0))
    past: Past = Past()

    def at(self, strength: float) -> list[Block]:
        return [block.raised(strength) for block in self.blocks]

    @cached_property
    def components(self) -> list[list[Block]]:
        """What each component multiplies the model's own prior by."""
        return [[*past, *self.at(s)] for past, s in zip(self.pasts, self.strengths, strict=True)]

    @property
    def pasts(self) -> list[tuple[Block, ...]]:
        """What each component inherits."""
        later = [self.past.of_small_effect] * len(self.strengths)
        return [(), self.past.blocks, *later][: len(self.strengths)]

    @property
    def rows(self) -> np.ndarray:
        """How many rows each component counts for."""
        return self.strengths + [Past(blocks).rows for blocks in self.pasts]

    @property
    def changes_prior(self) -> bool:
        return bool(self.blocks or self.past.blocks)


@dataclass(frozen=True, eq=False)
class Posterior:
    """A hypothesis's prior, the rows it has taken in, and its fits.

    Attributes
    ----------
    fits
        One for each component; None where the rows are impossible.
    log_normalisers, normaliser_errors
        The log integral of each component's prior, and its standard error.
    prior_fits
        The fits of a tilted prior, before any row.
    rows_unscored
        The first rows, which count as part of the prior. They made an improper one proper, or are
        a rival's lags, or are the past of a newcomer whose rows are not independent.
    pending
        The last rows of the store, which the fits have yet to take in.
    """

    model: Model
    tilt: Tilt
    store: Store
    fits: tuple[Fit | None, ...]
    log_normalisers: np.ndarray
    normaliser_errors: np.ndarray
    prior_fits: tuple[Fit, ...] = ()
    rows_unscored: int = 0
    pending: int = 0

    @property
    def count(self) -> int:
        """How many rows the fits have taken in."""
        return self.store.count - self.pending

    @property
    def rows_scored(self) -> int:
        return self.count - self.rows_unscored

    @property
    def is_stale(self) -> bool:
        """Whether a fit is only the evidence of another model, with no draws of this one."""
        return any(fit and fit.route == STALE for fit in self.fits)

    @property
    def pending_rows(self) -> Rows:
        return self.store.rows.take(slice(self.count, None))

    def awaiting(self, rows: Rows, like: Mapping[str, Column] | None = None) -> Posterior:
        return replace(
            self, store=self.store.extended(rows, like), pending=self.pending + rows.count
        )

    def target(self, position: int) -> Target:
        rows = self.model.block(self.store.rows, 0, self.count)
        return Target(self.model, [*self.tilt.components[position], rows])

    @cached_property
    def _log_terms(self) -> np.ndarray:
        evidences = np.array([fit.log_evidence if fit else -np.inf for fit in self.fits])
        return np.log(self.tilt.shares) + evidences - self.log_normalisers

    @cached_property
    def log_score(self) -> float:
        """The joint log predictive density of the rows scored."""
        if not self.rows_scored:
            return 0.0
        return float(log_mean_exp(self._log_terms) + np.log(len(self.fits)))

    @cached_property
    def shares(self) -> np.ndarray:
        """The probability of each component."""
        return to_weights(self._log_terms)

    @cached_property
    def fit_se(self) -> float:
        """The log score's error for the tilt as it was drawn, which more work can lessen."""
        if not self.rows_scored:
            return 0.0
        errors = [fit.error if fit else 0.0 for fit in self.fits]
        return float(self.shares @ np.hypot(errors, self.normaliser_errors))

    @cached_property
    def tilt_se(self) -> float:
        """The error of the tilt counts for as much as the rows have changed the prior."""
        parts = zip(self.shares, self.tilt.errors, self.prior_fits, self.fits, strict=False)
        return sum(
            float(share * error * _change(prior, fit))
            for share, error, prior, fit in parts
            if fit and share * error > 1e-5
        )

    @property
    def log_score_se(self) -> float:
        return float(np.hypot(self.fit_se, self.tilt_se))

    def half(self, which: int) -> Posterior:
        """With half of the working draws."""
        return replace(self, fits=tuple(fit and fit.half(which) for fit in self.fits))

    def at_entry(self) -> Posterior:
        """The tilted prior."""
        return replace(self, store=Store(), fits=self.prior_fits, pending=0)

    @cached_property
    def _drawn_shares(self) -> np.ndarray:
        """A minor component gives no draws, since a vague one could blow up a forecast's mean."""
        shares = self.shares * (self.shares >= MINOR_SHARE)
        return shares / shares.sum()

    def particles(self, shares: np.ndarray | None = None) -> tuple[np.ndarray, np.ndarray]:
        """The working draws of all components that matter, and their weights."""
        shares = self.shares if shares is None else shares
        live = [(fit, s) for fit, s in zip(self.fits, shares, strict=True) if fit and s > 1e-12]
        return (
            np.vstack([fit.points for fit, _ in live]),
            np.concatenate([share * fit.weights for fit, share in live]),
        )

    def resampled(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Equally weighted draws that cost nothing, and may repeat."""
        points, weights = self.particles(self._drawn_shares)
        return points[rng.permutation(resample(weights, count, rng))]

    def draws(self, count: int, rng: np.random.Generator, runs: int = 1) -> np.ndarray:
        """Equally weighted draws, made afresh, in independent `runs` that follow one another."""
        points = allocate((count, self.model.prior.size), "The draws")
        for run, own in zip(np.split(points, runs), rng.spawn(runs), strict=True):
            sources = own.permutation(resample(self._drawn_shares, len(run), own))
            for position, fit in enumerate(self.fits):
                chosen = sources == position
                if fit and chosen.any():
                    target = self.target(position)
                    run[chosen] = engine.posterior_draws(fit, target, int(chosen.sum()), own)
        return points

    def _tolerances(self, tolerance: float) -> np.ndarray:
        """What each fit's error may be, for the log score's to be within `tolerance`."""
        minor = self.shares < MINOR_SHARE
        allowed = tolerance * (np.where(minor, 3, 0.9) if minor.any() else 1)
        return np.sqrt(allowed**2 - self.normaliser_errors**2)


def _change(prior: Fit, fit: Fit) -> float:
    """How far a fit has moved and narrowed, in a typical direction, in its prior's units."""
    normal = from_moments(prior.points, prior.weights)
    white = np.linalg.solve(normal.factors[0], (fit.points - normal.means).T)
    shift = white @ fit.weights
    narrowing = (1 - np.square(white - shift[:, None]) @ fit.weights).clip(-1)
    return float(np.sqrt(np.mean(shift**2 + narrowing**2)))


def enter(
    model: Model, tilt: Tilt, tolerance: float, rng: np.random.Generator, fitted: Sequence[Fit] = ()
) -> Posterior:
    """A hypothesis before its first row. Its first components may be `fitted` already."""
    if model.prior.improper:
        raise NewhypError(
            f"the prior of {model.prior.improper[0]!r} is improper, so the model has no "
            "evidence. Give it a proper prior, or start the ensemble with `weights=`."
        )
    tolerance, fits = NORMALISER_TOLERANCE * tolerance, list(fitted)
    targets = [Target(model, blocks) for blocks in tilt.components]
    for position in range(len(fits), len(targets)):
        target, last = targets[position], position == len(targets) - 1
        if position and tilt.pasts[position] == tilt.pasts[position - 1]:
            added = tilt.at(tilt.strengths[position] - tilt.strengths[position - 1])
            before = targets[position - 1]
            fits.append(engine.advance(fits[-1], before, added, target, tolerance, rng, last)[0])
        else:
            fits.append(_fit_prior(target, tolerance, rng))
    return _from_prior_fits(model, tilt, fits)


def _fit_prior(target: Target, tolerance: float, rng: np.random.Generator) -> Fit:
    try:
        return engine.first_fit(target, tolerance, rng)
    except NewhypError as error:
        if any(block.unknown for block in target.blocks):
            raise NewhypError(
                "its prior could not be fitted to the old rows that lack an input. Supply that "
                f"with `data=`, or pass a number as `strength`. In the attempt, {error}"
            ) from error
        if target.model.prior.normalised:
            raise
        raise NewhypError(
            "its prior could not be normalised, and may be improper. Give every variable a proper "
            f"distribution, or start the ensemble with `weights=`. In the attempt, {error}"
        ) from error


def _from_prior_fits(model: Model, tilt: Tilt, fits: Sequence[Fit]) -> Posterior:
    return Posterior(
        model,
        tilt,
        Store(),
        tuple(fits),
        log_normalisers=np.array([fit.log_evidence for fit in fits]),
        normaliser_errors=np.array([fit.error for fit in fits]),
        prior_fits=tuple(fits) if tilt.changes_prior else (),
    )


def start(
    model: Model,
    rows: Rows,
    hint: np.ndarray | None,
    needs_evidence: bool,
    tolerance: float,
    rng: np.random.Generator,
    unscored: int = 0,
) -> Posterior:
    """An untilted hypothesis, fitted to the rows it holds. The caller supplies the store.

    It is scored on all but the first `unscored` of them.
    """
    if not needs_evidence and rows.count and any(p.flat for p in model.prior.parameters):
        unscored = rows.count
    elif model.prior.improper or not unscored:
        prior = enter(model, Tilt(), tolerance, rng)
    try:
        if unscored:
            prior = _given(model, rows, unscored, tolerance, rng, hint)
        if unscored == rows.count:
            return prior
        target = Target(model, [Block(rows)])
        fit = engine.first_fit(target, prior._tolerances(tolerance)[0], rng, hint)
        return replace(prior, fits=(fit,))
    except ImpossibleData:
        if unscored == rows.count:
            raise
        return Posterior(model, Tilt(), Store(), (None,), np.zeros(1), np.zeros(1), (), unscored)


def _given(
    model: Model, rows: Rows, count: int, tolerance: float, rng: np.random.Generator, hint: Any
) -> Posterior:
    """With its first rows as part of its prior."""
    if count < rows.count:
        check_can_skip(model, count)
    target = Target(model, [model.block(rows, 0, count)])
    hint = hint if count == rows.count else None
    fit = engine.first_fit(target, NORMALISER_TOLERANCE * tolerance, rng, hint)
    return replace(_from_prior_fits(model, Tilt(), [fit]), rows_unscored=count)


def check_can_skip(model: Model, count: int) -> None:
    if model.factoring is Factoring.JOINT:
        raise NewhypError(
            f"a rival drops the first {count:,} rows, and it cannot leave those out of its score, "
            f"because {model.own_rows_reason} Or give that rival its lags as columns."
        )


def stale(fit: Fit, model: Model) -> Fit:
    """Stands in for a fit whose draws are of another model, until `learn` makes new ones."""
    point, evidence = np.zeros((1, model.prior.size)), np.array([fit.log_evidence])
    return Fit(point, evidence, base_error=fit.error, route=STALE, drawn_by=Route.PRIOR)


def refitted(old: Posterior, tolerance: float, rng: np.random.Generator) -> Posterior:
    """With new fits to the rows that are not pending."""
    if old.prior_fits and not old.count:
        return replace(old, fits=old.prior_fits)
    fits: list[Fit | None] = []
    for position, allowed in enumerate(old._tolerances(tolerance)):
        try:
            fits.append(engine.first_fit(old.target(position), allowed, rng))
        except ImpossibleData:
            fits.append(None)
    return replace(old, fits=tuple(fits))


def rewound(fitted: Posterior, count: int, tolerance: float, rng: np.random.Generator) -> Posterior:
    """As it was before its last `count` rows, which are pending again."""
    return refitted(replace(fitted, pending=count), tolerance, rng)


def learn(
    old: Posterior, tolerance: float, rng: np.random.Generator, count: int | None = None
) -> tuple[Posterior, float]:
    """After its pending rows, or the first `count` of them; and the error of their log score."""
    new, fits = replace(old, pending=0 if count is None else old.pending - count), list(old.fits)
    batch = old.model.block(old.store.rows, old.count, new.count)
    errors, leader = np.zeros(len(fits)), np.argmax(old.shares)
    for position, allowed in enumerate(old._tolerances(tolerance)):
        if fit := fits[position]:
            before, after = old.target(position), new.target(position)
            try:
                fits[position], errors[position] = engine.advance(
                    fit, before, [batch], after, allowed, rng, leading=position == leader
                )
            except ImpossibleData:
                fits[position] = None
    # A component that this batch has made important needs more accuracy than it was given.
    while (new := replace(new, fits=tuple(fits))).fit_se > tolerance:
        for position, allowed in enumerate(new._tolerances(0.999 * tolerance)):
            if fit := fits[position]:
                fits[position] = engine.sharpen(fit, new.target(position), allowed, rng)
    through_prior = np.abs(new.shares - old.shares) @ old.normaliser_errors
    return new, float(np.hypot(new.shares @ errors, through_prior))
