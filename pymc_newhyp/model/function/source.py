"""A function hypothesis in an ensemble: which rows it is built on, and its model of more."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_newhyp.data.batch import Batch, MissingColumn
from pymc_newhyp.data.columns import read_column
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.data.stored import as_stored
from pymc_newhyp.data.table import Table
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.function import future, lags
from pymc_newhyp.model.function.arrays import are_equal
from pymc_newhyp.model.function.builds import Alignment, Build
from pymc_newhyp.model.function.calls import Function
from pymc_newhyp.model.function.reading import Reading, as_frozen
from pymc_newhyp.model.function.recipe import Recipe

# Past this many rows, a batch is built behind the first few alone, if that has been shown to give
# the same. It is shown anew whenever the rows have grown by this factor.
MANY_ROWS, FIRST_ROWS, GROWTH = 20_000, 2000, 1.25
# The name of the index among raw columns.
INDEX = ""


@dataclass(frozen=True, eq=False)
class Source:
    """Immutable: a longer table gives a new one.

    Attributes
    ----------
    reading
        Its `Model`, which may be from fewer rows if those are independent.
    table, columns, first
        The rows seen, the columns that the function gets, and the row at which it starts.
    entered, lead
        How many rows there were when it entered; and those, if they lacked a column, filled in.
    anchored
        Whether its prior has rows in its containers, which must then keep their centring.
    prior_mass
        The log integral of its prior and the error of that, if it has been needed.
    latest, short_until
        Its `build`, if that has been made; and up to how many rows `appended` may serve.
    """

    recipe: Recipe
    reading: Reading
    table: Table
    columns: tuple[str, ...]
    entered: int
    first: int = 0
    lead: Table | None = None
    anchored: bool = False
    prior_mass: tuple[float, float] | None = None
    latest: Build | None = None
    short_until: int = 0

    @staticmethod
    def entering(
        function: Function,
        potentials: Any,
        table: Table,
        outcomes: Sequence[str],
        lead: Table | None = None,
    ) -> Source:
        frame = (lead or table).frame()
        if len(frame) < 2:
            raise NewhypError(
                "a function needs at least two rows to be built on. Start the ensemble with some "
                "as `data=`."
            )
        if absent := [name for name in outcomes if name not in frame]:
            raise NewhypError(f"the table has no column {absent[0]!r} for its outcome.")
        recipe = Recipe.of(function, potentials, frame, outcomes)
        reading = Reading.of(recipe.entry, potentials)
        lags.refuse_leaks(recipe, reading)
        source = Source(recipe, reading, table, tuple(frame), table.count, lead=lead)
        return replace(source, latest=recipe.entry)._with_shortcut()

    @property
    def is_provisional(self) -> bool:
        """Whether it is to be built on later rows alone, and has had none."""
        return self.first > 0 and self.table.count == self.entered

    def frame(self, table: Table) -> pd.DataFrame:
        if self.lead:
            since = table.frame(self.columns, self.entered)
            table = self.lead.followed_by(Batch(since)) if len(since) else self.lead
        return table.frame(self.columns, self.first)

    @cached_property
    def build(self) -> Build:
        """Of all its rows."""
        return self.latest or self._built(self.frame(self.table))

    @property
    def all_outcomes(self) -> Rows:
        """With those of the first rows, which it drops."""
        placement, specs = self.build.placement, self.reading.model.columns
        columns = {n: read_column(n, x, specs[n]) for n, x in placement.whole.columns.items()}
        return Rows(columns, placement.whole.count)

    @property
    def pymc_model(self) -> pm.Model:
        return as_frozen(self.build)[0]

    def _built(self, frame: pd.DataFrame) -> Build:
        build = self.recipe.build(frame, not self.first)
        if build.placement.skipped != self.recipe.entry.placement.skipped:
            raise NewhypError(
                f"its function now drops the first {build.placement.skipped:,} rows, where it "
                f"dropped {self.recipe.entry.placement.skipped:,}. All hypotheses must be scored "
                "on the same rows, so let it keep every later one."
            )
        return _anchored(self.recipe.entry, build) if self.anchored else build

    def _columns_left(self, frame: pd.DataFrame) -> tuple[str, ...]:
        """A batch may lack a column, if the function does not use it."""
        lost = [name for name in self.columns if name not in frame]
        if absent := [name for name in self.recipe.outcomes if name in lost]:
            raise MissingColumn(f"the rows have no column {absent[0]!r}, its outcome. Add it.")
        if lost:
            whole = self.recipe.entry.call
            fewer = self.recipe.call(whole.frame.drop(columns=lost))
            if whole.differs_from(fewer, {*whole.arrays, *fewer.arrays}):
                raise MissingColumn(
                    f"its function uses one of {lost}, which the rows lack. Add it."
                )
        return tuple(frame)

    def appended(self, table: Table) -> Rows | None:
        """The new rows of a long table, if they can be had without building on all of it."""
        whole = all(table.covers(name, 0) for name in self.columns)
        if not (whole and table.count <= self.short_until):
            return None
        head = table.frame(self.columns, 0, FIRST_ROWS)
        frame = pd.concat([head, table.frame(self.columns, self.table.count)])
        frame = frame if frame.index.is_unique else frame.reset_index(drop=True)
        build = self.recipe.build(frame, False)
        rows, first = self.reading.rows_of(build), self.reading.model.held.take(slice(FIRST_ROWS))
        if not (rows and starts_with(rows, first)):
            return None
        outdated = self.recipe.is_outdated(build, len(frame) - FIRST_ROWS)
        return None if outdated else rows.take(slice(FIRST_ROWS, None))

    def _with_shortcut(self) -> Source:
        """If the last rows come out the same behind the first few as behind all."""
        count = self.table.count
        if count <= MANY_ROWS or self.first or self.lead or not (rows := self.rows):
            return replace(self, short_until=0)
        trial = replace(self, table=self.table.head(count - FIRST_ROWS), short_until=count)
        try:
            found = trial.appended(self.table)
        except NewhypError:
            found = None
        works = found and starts_with(found, rows.take(slice(-FIRST_ROWS, None)))
        return replace(self, short_until=int(GROWTH * count) if works else 0)

    @cached_property
    def rows(self) -> Rows | None:
        """All its rows, if they are independent."""
        if self.reading.axes is not None and self.build is self.reading.build:
            return self.reading.model.held
        return self.reading.rows_of(self.build)

    def at(self, table: Table, independent: bool = False) -> Source:
        """Built on all the rows of a longer table, which may be known to be `independent`."""
        frame = self.frame(table)
        source = replace(self, table=table, columns=self._columns_left(frame))
        self._check_index_kept(frame.index)
        build = source._built(frame)
        # A few rows may not show how it uses the outcomes, so look again when they have doubled.
        doubled = table.count.bit_length() > self.table.count.bit_length()
        if again := doubled or self.recipe.is_outdated(build, table.count - self.table.count):
            recipe = self.recipe.studied(build)
            if (
                recipe.made.keys() != self.recipe.made.keys()
                or recipe.numbers != self.recipe.numbers
            ):
                build = replace(source, recipe=recipe)._built(frame)
            source = replace(source, recipe=recipe)
        source = source._reading(build, independent)
        if again:
            lags.refuse_leaks(source.recipe, source.reading)
        return source._with_shortcut()

    def _check_index_kept(self, index: pd.Index) -> None:
        """A batch whose labels repeat or are missing turns the whole index into positions."""
        if isinstance(index, pd.RangeIndex) and not self.first:
            before = self.table.labels(0, self.table.count)
            if not before.equals(index[: len(before)]):
                self.recipe.check_ignores_index(index[: len(self.recipe.entry.call.frame)])

    def check_index(self) -> Source:
        """As it enters: it must not read an index that it does not get as it was given."""
        if (index := self.table.rival_labels()) is not None:
            self.recipe.check_ignores_index(index)
        return self

    def _reading(self, build: Build, independent: bool = False) -> Source:
        source = replace(self, latest=build)
        if source.rows:
            return source
        independent = independent or self.reading.axes is not None
        return replace(source, reading=Reading.of(build, self.recipe.potentials, independent))

    def ahead(self, batch: Batch, observed: bool) -> Source:
        """Built on the rows seen and then the batch's, with the rows seen as they were.

        If the batch is not `observed`, its outcomes are stand-ins.
        """
        table = self.table.followed_by(batch if observed else self._with_stand_ins(batch))
        frame = self.frame(table)
        source = replace(self, table=table, columns=self._columns_left(frame), short_until=0)
        build = self.like_mine(frame)
        if observed and self.recipe.is_outdated(build, batch.count):
            # A leak would flatter a score as it would a weight.
            self.at(table)
        return source._reading(build)

    def check_dates(self, index: pd.Index | None, without_gaps: bool) -> None:
        future.check_dates(self.recipe, self.reading.model, self.table, index, without_gaps)

    def _with_stand_ins(self, batch: Batch) -> Batch:
        return future.with_stand_ins(self.recipe, self.build, self.reading.model, batch)

    def like_mine(self, frame: pd.DataFrame) -> Build:
        """Of a longer table, with the rows seen as they are in its own build."""
        build = replace(self, anchored=False)._built(frame)
        return build if self.is_provisional else _anchored(self.build, build)

    def raw(self, batch: Batch) -> Rows:
        """The batch's columns as the table would keep them, if the function can take them."""
        self.recipe.call(self.frame(self.table.followed_by(self._with_stand_ins(batch))))
        columns = {name: as_stored(batch[name]) for name in self.columns if name in batch}
        index = np.arange(batch.count) if batch.index is None else as_stored(batch.index)
        return Rows(columns | {INDEX: index}, batch.count)


def as_batch(raw: Rows) -> Batch:
    columns = dict(raw.columns)
    index = columns.pop(INDEX)
    return Batch(pd.DataFrame(columns, index))


def starts_with(rows: Rows, first: Rows) -> bool:
    return all(are_equal(x, rows.columns[name][: first.count]) for name, x in first.columns.items())


def _anchored(old: Build, new: Build) -> Build:
    build, stuck = Alignment(old, new).anchored()
    if stuck:
        raise NewhypError(
            f"{new.describe(stuck[0])} changes for the rows seen when other rows join them, by "
            "more than an affine map. So a row would depend on its company. Give knots, "
            "bins and ranks fixed values."
        )
    return build
