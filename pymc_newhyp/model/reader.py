"""`Reader`: the one way from a batch to a model's containers, whatever call the batch came by."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_newhyp.data import guard, preparing
from pymc_newhyp.data.batch import Batch, MissingColumn
from pymc_newhyp.data.columns import first_difference, read_column
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import OR_AS_FUNCTION, NewhypError, evaluating
from pymc_newhyp.model.bambi.translation import Translation, translate
from pymc_newhyp.model.function.source import Source
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Factoring, Outcome
from pymc_newhyp.model.pymc.tilted import copy_model

NOTHING_PREPARED = Batch({})


@dataclass(frozen=True, eq=False)
class Reader:
    """A hypothesis that has been read, and what is known of how it takes a table's columns.

    Attributes
    ----------
    pymc_model, formula
        The user's PyMC model; or a Bambi model's translation, and how that codes rows.
    function
        If the hypothesis is a function of the rows. Those then reach its model by a new build.
    sources
        The column of a container, where that is not its name. A matrix may have several.
    confirmed
        The columns that the user's own table has shown it to hold as they are.
    mismatch
        Why it takes no other rows, if it holds a column with other values than the table's.
    """

    model: Model
    pymc_model: pm.Model
    prepare: preparing.Prepare | None = None
    formula: Translation | None = None
    idata: Any = None
    sources: Mapping[str, str | list[str]] = field(default_factory=dict)
    confirmed: frozenset[str] = frozenset()
    mismatch: str = ""
    function: Source | None = None
    # What has been learnt of `prepare`, which need not be learnt again.
    _read_by_prepare: list[str] = field(default_factory=list)
    _tried_on_strangers: set[str] = field(default_factory=set)

    @staticmethod
    def of(model: Any, prepare: Any, potentials: Any, idata: Any) -> Reader:
        """From the fields of a `Hypothesis`."""
        if prepare is not None and not callable(prepare):
            raise NewhypError("`prepare` must be a function of the batch.")
        formula = None
        # Whoever has a Bambi model has imported Bambi.
        if "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model):
            formula = translate(model)
            # Bambi's draws lack the offsets and the centred intercept, so they cannot guide a fit.
            model, idata = formula.model, None
        elif callable(model):
            raise NewhypError("it is a function, and this needs a model. Call it on the rows.")
        elif not isinstance(model, pm.Model):
            raise NewhypError(
                "expected a function of the rows, a pm.Model, a Bambi model or a Hypothesis, not a "
                f"{type(model).__name__}."
            )
        with evaluating("reading the model"):
            return Reader(Model.read(model, potentials), model, prepare, formula, idata)

    @staticmethod
    def of_function(source: Source) -> Reader:
        return Reader(source.reading.model, source.reading.pymc_model, function=source)

    @property
    def is_plain(self) -> bool:
        """Whether its containers are the table's columns as they stand."""
        return not (self.prepare or self.formula or self.function)

    @property
    def levels(self) -> Mapping[str, list[Any]]:
        """The text labels of each coded outcome."""
        if self.function:
            levels = self.function.build.placement.levels
            return {o.name: levels[o.column] for o in self.model.outcomes if o.column in levels}
        return self.formula.levels if self.formula else {}

    def hint(self, rng: np.random.Generator) -> np.ndarray | None:
        """The user's draws, as points."""
        return None if self.idata is None else self.model.points_of(self.idata, rng)

    def snapshot(self) -> Reader:
        """With a copy of the PyMC model, out of reach of a later `set_data`."""
        return self if self.function else replace(self, pymc_model=copy_model(self.pymc_model))

    @cached_property
    def built_on(self) -> dict[str, Any]:
        """The columns that it was built on, as far as the model shows them."""
        if self.prepare or self.function:
            return {}
        if self.formula:
            return {name: self.formula.table[name] for name in self.formula.columns}
        return dict(self.model.held.only(self.model.containers).columns)

    def rows(
        self, batch: Batch, outcomes: Sequence[Outcome] = (), earlier: Rows | None = None
    ) -> Rows:
        """The batch's rows, outcomes included. `earlier` are those that it has taken in."""
        model, own_only = self.model, self.model.factoring is not Factoring.INDEPENDENT
        try:
            rows = model.completed(self._guarded(batch, model.containers, outcomes, earlier))
        except MissingColumn:
            if own_only:
                # Supplying the column would not help.
                raise model.cannot_take_rows() from None
            raise
        if own_only and any(
            first_difference(x, rows.columns[n]) for n, x in model.held.columns.items()
        ):
            raise model.cannot_take_rows()
        model.check(rows, earlier)
        return rows

    def inputs(self, batch: Batch, earlier: Rows | None = None) -> Rows:
        """The batch's rows, without outcomes. A function's are the batch's own columns."""
        if self.function:
            return self.function.raw(batch)
        if self.model.factoring is not Factoring.INDEPENDENT:
            return self.rows(batch).only(self.model.inputs)
        unknown = self.formula.outcome_columns if self.formula else ()
        if blank := [name for name in unknown if name in batch and batch.is_blank(name)]:
            batch = batch.without(blank)
        rows = self._guarded(batch, self.model.inputs, (), earlier)
        self.model.check(rows)
        return rows

    def as_prepared(self, rows: Rows) -> Rows:
        """Its inputs among another model's containers, which have been prepared alike."""
        specs = self.model.columns
        columns = {n: read_column(n, rows.columns[n], specs[n]) for n in self.model.inputs}
        self.model.check(rows := Rows(columns, rows.count))
        return rows

    def unguarded(self, batch: Batch, outcomes: Sequence[Outcome] = ()) -> Rows:
        """What the containers would hold, for comparing. These rows must reach no fit."""
        return self._containers(batch, self.model.containers, outcomes)[0]

    def unguarded_inputs(self, batch: Batch) -> Rows:
        """Its inputs, for rows that have passed the guard of the other hypotheses."""
        return self._containers(batch, self.model.inputs, ())[0]

    def _guarded(
        self, batch: Batch, names: Sequence[str], outcomes: Sequence[Outcome], earlier: Rows | None
    ) -> Rows:
        if self.mismatch:
            raise NewhypError(self.mismatch)
        rows, prepared = self._containers(batch, names, outcomes)
        if self.prepare:
            made = rows.only(name for name in names if name in prepared)
            untried = not self._tried_on_strangers.issuperset(made.columns)
            preparing.check_by_row(self._preparation(names), batch, made, untried)
            self._tried_on_strangers.update(made.columns if made.count else ())
        for source in (prepared, batch):
            guard.check_constants(self.model.constants, source)
        taken, held = earlier or Rows({}, 0), self.model.held.count
        for name, values in self._doubted.items():
            if self.formula and name in batch:
                new = pd.to_numeric(np.asarray(batch[name]), errors="coerce")
            elif self.formula or name in prepared or (new := rows.columns.get(name)) is None:
                continue
            guard.check_scale(
                name, values, taken.columns.get(name, new[:0])[held:], taken.count - held, new
            )
        return rows

    @cached_property
    def _doubted(self) -> dict[str, np.ndarray]:
        held = self.built_on if self.formula else self.model.held.columns
        arrays = {name: np.asarray(x) for name, x in held.items() if name not in self.confirmed}
        return {name: x for name, x in arrays.items() if guard.looks_rescaled(x)}

    def _preparation(self, names: Collection[str]) -> preparing.Prepare:
        """From a copy of some rows to the values of containers, at least those of `names`."""
        formula, first = self.formula, self.prepare or (lambda rows: {})

        def through_formula(rows: Any) -> Mapping[str, Any]:
            assert formula
            return formula.prepare(Batch(rows).as_frame(formula.columns).assign(**first(rows)))

        prepare = through_formula if formula else first
        if not self.prepare or set(names) >= set(self.model.containers):
            return prepare
        outcomes = {name for o in self.model.outcomes for name in (o.name, o.column)}
        return preparing.with_stand_ins(
            prepare, names, {*outcomes, *map(str, self.sources.values())}
        )

    def _containers(
        self, batch: Batch, names: Sequence[str], outcomes: Sequence[Outcome]
    ) -> tuple[Rows, Batch]:
        """The containers `names`, unguarded, and what was prepared for them."""
        prepared, columns, fed = NOTHING_PREPARED, {}, dict[Any, str]()
        if not self.is_plain:
            batch.check_aligned(batch.source if self.prepare else ())
            prepared = Batch(preparing.run(self._preparation(names), batch.take(slice(None))))
        for name in names:
            if self.formula and name not in prepared:
                column = self.formula.outcome_columns[0]
                raise MissingColumn(f"the rows have no column {column!r}, its outcome. Add it.")
            spec, labels = self.model.columns[name], self.matrix_labels.get(name, ())
            source = prepared
            if self.is_plain or not (found := prepared.find(self._own_names(name))):
                source, wanted = batch, self._find(batch, name, outcomes)
                found = wanted if isinstance(wanted, str) else name
                if isinstance(wanted, list):
                    source = Batch({name: batch.as_frame(wanted)[wanted]})
            columns[name] = source.column(found, spec, labels)
            if (other := fed.setdefault(found, name)) != name and first_difference(
                *self.model.held.only([name, other]).columns.values()
            ):
                raise MissingColumn(
                    f"the column {found!r} would feed both {other!r} and {name!r}, which hold "
                    "different values. Name the columns in full."
                )
        return batch.as_rows(columns), prepared

    def _own_names(self, container: str) -> list[str]:
        return [container, *(o.name for o in self.model.outcomes if o.column == container)]

    def _find(self, batch: Batch, container: str, outcomes: Sequence[Outcome]) -> str | list[str]:
        """The batch's column, or columns, for a container."""
        if container in batch and container not in self.sources:
            return container
        known, names = self.sources.get(container), self._own_names(container)
        if isinstance(known, list) and container not in batch and all(n in batch for n in known):
            return known
        if isinstance(known, str):
            names.insert(0, known)
        if len(names) > 1 and outcomes:
            own = self.model.outcome_columns(outcomes)
            theirs = (o for o in outcomes if own[o.name] == container)
            names += [o.column for o in theirs if o.named or o.name in names]
        if found := batch.find(names):
            return found
        advice = ", name it with `outcome=`" * (len(names) > 1 and not known)
        raise MissingColumn(
            f"the rows have no column {names[0]!r}. Add it{advice}, or compute it in "
            f"`Hypothesis(model, prepare=...)`. {OR_AS_FUNCTION}"
        )

    @cached_property
    def matrix_labels(self) -> dict[str, tuple[Any, ...]]:
        """The labels of each matrix's columns: by its dims, or else any coords of that length."""
        model, found = self.model, {}
        for name, spec in model.columns.items():
            if len(spec.row_shape) == 1:
                dims = [d for d in model.dims.get(name, ())[1:] if d in model.coords]
                options = (tuple(model.coords[dim]) for dim in dims or model.coords)
                found[name] = tuple(x for x in options if (len(x),) == spec.row_shape)
        return found

    def columns_read(self, batch: Batch, outcomes: Sequence[Outcome]) -> dict[str, str]:
        """The batch's name for each column that it reads, under the name that the table keeps."""
        if self.prepare:
            # What a function reads shows only by what it cannot do without.
            read = self._read_by_prepare
            if not (read and all(name in batch for name in read)):
                read[:] = preparing.columns_read(lambda rows: self.unguarded(rows, outcomes), batch)
            return {name: name for name in read}
        if reader := self.formula or self.function:
            return {name: name for name in reader.columns if name in batch}
        names: dict[str, str] = {}
        for container, kept in self.kept_as(outcomes).items():
            found = self._find(batch, container, outcomes)
            names |= {n: n for n in found} if isinstance(found, list) else {kept: found}
        return names

    def kept_as(self, outcomes: Sequence[Outcome]) -> dict[str, str]:
        """The table's name for each container, where it takes a column as it stands."""
        own = self.model.outcome_columns(outcomes)
        names = {own[o.name]: o.column for o in outcomes if o.named}
        names |= {name: x for name, x in self.sources.items() if isinstance(x, str)}
        return {name: names.get(name, name) for name in self.model.containers}
