"""Bring a function hypothesis's posterior to its model of more rows.

The old draws only save work. Where they cannot be carried over exactly, it is fitted afresh.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.rows import Block, Rows, Store
from pymc_newhyp.data.table import Table
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.forecast import Forecaster
from pymc_newhyp.inference import engine, posterior, route
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.inference.posterior import Past, Posterior, Tilt
from pymc_newhyp.inference.target import Target
from pymc_newhyp.model.function import lags
from pymc_newhyp.model.function.builds import Alignment
from pymc_newhyp.model.function.extension import CannotContinue, Extension
from pymc_newhyp.model.function.placed_model import Lagger, PlacedModel
from pymc_newhyp.model.function.source import Source, starts_with

# The share of the tolerance that a prior's integral may use up, beside a newcomer's past.
MASS_TOLERANCE = 0.3
MAX_PATH = 5000


def advanced(
    source: Source, fitted: Posterior, table: Table, tolerance: float, rng: np.random.Generator
) -> tuple[Source, Posterior]:
    """For an update: built on all of `table`, with its new rows pending."""
    source.check_dates(table.labels(source.table.count, table.count), False)
    if rows := source.appended(table):
        return replace(source, table=table, latest=None), fitted.awaiting(rows)
    step = Rebuilding(source, source.at(table), fitted)
    if step.only_appends:
        return step.new, fitted.awaiting(step.new_rows)
    if source.anchored and not step.keeps_old_rows:
        raise step.moved_error()
    return step.renormalised(step.carried(rng), tolerance, rng)


def looking_ahead(source: Source, fitted: Posterior, batch: Batch, observed: bool) -> Rebuilding:
    """For a forecast or a score, which must not depend on what other rows are asked for."""
    if source.reading.axes is None and batch.count > MAX_PATH:
        raise NewhypError(
            f"its rows are not independent, so it takes at most {MAX_PATH:,} at once, and not "
            f"{batch.count:,}. Ask for fewer."
        )
    step = Rebuilding(source, source.ahead(batch, observed), fitted)
    if not (step.only_appends or step.keeps_old_rows or step.may_refit):
        raise step.moved_error()
    return step


@dataclass(frozen=True, eq=False)
class Rebuilding:
    """From the `old` source, whose posterior is `fitted`, to the `new`."""

    old: Source
    new: Source
    fitted: Posterior

    @property
    def added(self) -> int:
        return self.new.table.count - self.old.table.count

    @cached_property
    def rows(self) -> Rows:
        """All the new build's."""
        return self.new.rows or self.new.reading.model.held

    @property
    def new_rows(self) -> Rows:
        return self.rows.take(slice(self.rows.count - self.added, None))

    @cached_property
    def only_appends(self) -> bool:
        """Whether the model and its old rows are as they were."""
        if self.new.reading is not self.old.reading:
            return False
        return self.old.is_provisional or bool(
            self.old.rows and starts_with(self.rows, self.old.rows)
        )

    @cached_property
    def alignment(self) -> Alignment:
        return Alignment(self.old.build, self.new.build)

    @cached_property
    def extension(self) -> Extension | None:
        with suppress(CannotContinue):
            if not self.old.is_provisional:
                extension = Extension(self.fitted.model, self.new.reading.model, self.alignment)
                extension(self._probes, np.random.default_rng(0))
                return extension
        return None

    @cached_property
    def _probes(self) -> np.ndarray:
        return self.fitted.resampled(4, np.random.default_rng(0))

    @cached_property
    def keeps_old_rows(self) -> bool:
        """Whether the extended draws give the old rows the likelihood that they had."""
        if not self.extension:
            return False
        old, model = self.old.rows or self.fitted.model.held, self.new.reading.model
        some = np.unique(np.linspace(0, old.count - 1, 2000).astype(int))
        points = self.extension(self._probes, np.random.default_rng(0))
        then = self.fitted.model.pointwise(self._probes, old, some)
        return bool(np.allclose(then, model.pointwise(points, self.rows, some), 1e-6, 1e-6))

    @property
    def may_refit(self) -> bool:
        """Whether a new fit, which is of other parameters, can stand for the old one."""
        old, new = self.fitted.model, self.new.reading.model
        differs = old.prior.size != new.prior.size or not self.extension
        return self.old.is_provisional or (differs and not self.old.anchored)

    def moved_error(self) -> NewhypError:
        build = self.new.build
        moved = [key for key in build.arrays() if self.alignment.has_moved(key)]
        what = build.describe(moved[0]) if moved else "its model"
        return NewhypError(
            f"{what} gives the rows seen another meaning when these rows join them. Use fixed "
            "numbers and a fixed list of levels, and pass rows that come after those seen."
        )

    def carried(self, rng: np.random.Generator) -> Posterior:
        """With the new rows pending. Its fits are stale if they could not be carried."""
        if self.only_appends:
            return self.fitted.awaiting(self.new_rows)
        fitted = self.fitted
        first = self.rows.count - self.added - fitted.store.count
        moved = replace(
            fitted,
            model=self.new.reading.model,
            tilt=self._tilt(first),
            store=Store().extended(self.rows.take(slice(first, None))),
            pending=self.added,
        )
        fits = [
            new or (old and posterior.stale(old, moved.model))
            for old, new in zip(fitted.fits, self._fits(fitted, moved, rng), strict=True)
        ]
        priors = self._fits(fitted.at_entry(), moved.at_entry(), rng)
        prior_fits = tuple(filter(None, priors)) if all(priors) else ()
        return replace(moved, fits=tuple(fits), prior_fits=prior_fits)

    def _fits(self, old: Posterior, new: Posterior, rng: np.random.Generator) -> list[Fit | None]:
        """Those of `old`, for the targets of `new`."""
        fits = []
        for position, fit in enumerate(old.fits):
            carried = _extended(fit, self.extension, rng) if fit and self.extension else None
            if fit and carried and not self._only_grows:
                carried = _reweighted(fit, old.target(position), carried, new.target(position))
            fits.append(carried)
        return fits

    @cached_property
    def _only_grows(self) -> bool:
        moved = map(self.alignment.has_moved, self.new.build.arrays())
        return not any(moved) and self.keeps_old_rows

    def _tilt(self, first: int) -> Tilt:
        """A newcomer's prior, in the new containers."""
        tilt = self.fitted.tilt
        if not tilt.changes_prior:
            return tilt
        if self.new.reading.axes is None or (
            self.old.anchored and list(self.new.reading.axes) != list(self.old.reading.axes or ())
        ):
            raise self.moved_error()
        if not self.old.anchored:
            return replace(tilt, past=Past((Block(self.rows.take(slice(first))),)))
        past = replace(tilt.past, blocks=tuple(map(self._recoded, tilt.past.blocks)))
        return replace(tilt, blocks=tuple(map(self._recoded, tilt.blocks)), past=past)

    def _recoded(self, block: Block) -> Block:
        """With room for new dummies, and with codes that new levels have shifted."""
        columns, unknown = dict(block.rows.columns), block.unknown
        for key in self.new.reading.axes or ():
            name = self.new.reading.container_of(key)
            if (shape := self.rows.columns[name].shape[1:]) != columns[name].shape[1:]:
                index = self.alignment.index(columns[name].shape[1:], shape) or ()
                columns[name] = _widened(columns[name], shape, index)
                if unknown and name in unknown.loadings:
                    loadings = {name: _widened(unknown.loadings[name], shape, index)}
                    bounds = {n: x for n, x in unknown.bounds.items() if n != name}
                    unknown = replace(
                        unknown, loadings={**unknown.loadings, **loadings}, bounds=bounds
                    )
            elif self.alignment.has_moved(key):
                if (codes := self.alignment.recoding(key)) is None:
                    raise self.moved_error()
                columns[name] = codes[columns[name].astype(int)]
        return replace(block, rows=Rows(columns, block.rows.count), unknown=unknown)

    def renormalised(
        self, moved: Posterior, tolerance: float, rng: np.random.Generator
    ) -> tuple[Source, Posterior]:
        """A prior that does not integrate to one may now integrate to something else."""
        old, new = self.fitted.model, moved.model
        if self.extension or new.prior.improper or (old.prior.normalised and new.prior.normalised):
            return self.new, moved
        if not (moved.rows_unscored or moved.tilt.changes_prior):
            prior = posterior.enter(new, Tilt(), tolerance, rng)
            normalisers = prior.log_normalisers, prior.normaliser_errors
            return self.new, replace(
                moved, log_normalisers=normalisers[0], normaliser_errors=normalisers[1]
            )

        def mass(target: Target) -> tuple[float, float]:
            fit = engine.first_fit(target, MASS_TOLERANCE * tolerance, rng)
            return fit.log_evidence, fit.error

        then, now = self.old.prior_mass or mass(Target(old)), mass(Target(new))
        return replace(self.new, prior_mass=now), replace(
            moved,
            log_normalisers=moved.log_normalisers + now[0] - then[0],
            normaliser_errors=np.maximum(moved.normaliser_errors, np.hypot(then[1], now[1])),
        )

    def at_old_rows(self, tolerance: float, rng: np.random.Generator) -> Posterior:
        """`carried`, and fitted afresh if that is what it takes."""
        moved = self.carried(rng)
        if self.only_appends or self.keeps_old_rows:
            return moved
        return posterior.refitted(self.renormalised(moved, tolerance, rng)[1], tolerance, rng)

    @cached_property
    def lagger(self) -> Lagger:
        return lags.lagger(self.new.build, self.rows.count - self.added, self.old.like_mine)

    def forecaster(self, name: str, tolerance: float, rng: np.random.Generator) -> Forecaster:
        if self.only_appends:
            return Forecaster(name, self.fitted, self.new_rows)
        model, first = self.new.reading.model, self.rows.count - self.added
        extension = self.extension if self.keeps_old_rows else None

        def draw(points: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
            points = extension(points, rng) if extension else points
            if not isinstance(model, PlacedModel):
                return model.predict(points, self.new_rows, rng)
            paths = model.paths(points, first, self.lagger, rng)
            lags.check_paths(self.new.build, paths, self.lagger, self.old.like_mine)
            return {name: x[:, first:] for name, x in paths.items()}

        fitted = self.fitted if extension else self.at_old_rows(tolerance, rng)
        width = self.rows.count if isinstance(model, PlacedModel) else self.added
        return Forecaster(name, fitted, self.new_rows, draw, width)


def _extended(fit: Fit, extension: Extension, rng: np.random.Generator) -> Fit:
    watched = extension(fit.watched, rng) if len(fit.watch_margins) else fit.watched
    return replace(fit, points=extension(fit.points, rng), watched=np.nan_to_num(watched))


def _reweighted(old: Fit, before: Target, new: Fit, after: Target) -> Fit | None:
    """By what has changed for the old rows. None if that all but wipes the draws out."""
    with np.errstate(invalid="ignore"):
        change = after.log_likelihood(new.points) - before.log_likelihood(old.points)
    new = replace(new, log_weights=np.where(change < np.inf, old.log_weights + change, -np.inf))
    return new if new.effective_size >= route.SURPRISED * old.effective_size else None


def _widened(values: np.ndarray, shape: tuple[int, ...], index: tuple) -> np.ndarray:
    wide = np.zeros((len(values), *shape), values.dtype)
    wide[:, *index] = values
    return wide
