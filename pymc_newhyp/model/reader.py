"""`Reader`: the one way from a batch to a model's containers, whatever call the batch came by."""

from __future__ import annotations

import sys
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm

from pymc_newhyp.data import guard, preparing
from pymc_newhyp.data.batch import Batch, MissingColumn
from pymc_newhyp.data.columns import first_difference, read_column
from pymc_newhyp.data.rows import Column, Rows
from pymc_newhyp.data.table import Table, as_stored
from pymc_newhyp.errors import NewhypError, evaluating
from pymc_newhyp.model.bambi.translation import Translation, translate
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Factoring, Outcome
from pymc_newhyp.model.pymc.tilted import copy_model


@dataclass(frozen=True, eq=False)
class Reader:
    """A hypothesis that has been read, and what is known of how it takes a table's columns.

    Attributes
    ----------
    pymc_model, formula
        The user's PyMC model; or a Bambi model's translation, and how that codes rows.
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
    _read_by_prepare: list[str] = field(default_factory=list)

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
        elif not isinstance(model, pm.Model):
            raise NewhypError(
                f"expected a pm.Model, a Bambi model or a Hypothesis, not a {type(model).__name__}."
            )
        with evaluating("reading the model"):
            return Reader(Model.read(model, potentials), model, prepare, formula, idata)

    @property
    def is_plain(self) -> bool:
        """Whether its containers are the table's columns as they stand."""
        return not (self.prepare or self.formula)

    @property
    def levels(self) -> Mapping[str, list[Any]]:
        """The text labels of each coded outcome."""
        return self.formula.levels if self.formula else {}

    def hint(self, rng: np.random.Generator) -> np.ndarray | None:
        """The user's draws, as points."""
        return None if self.idata is None else self.model.points_of(self.idata, rng)

    def snapshot(self) -> Reader:
        """With a copy of the PyMC model, out of reach of a later `set_data`."""
        return replace(self, pymc_model=copy_model(self.pymc_model))

    @cached_property
    def built_on(self) -> dict[str, Any]:
        """The columns that it was built on, as far as the model shows them."""
        if self.prepare:
            return {}
        if self.formula:
            return {name: self.formula.table[name] for name in self.formula.columns}
        return dict(self.model.held.only(self.model.containers).columns)

    # Reading a batch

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
        """The batch's rows, without outcomes."""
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

    def unguarded(self, batch: Batch) -> Rows:
        """What the containers would hold, for a fingerprint. These rows must reach no fit."""
        return self._containers(batch, self.model.containers, ())[0]

    def _guarded(
        self, batch: Batch, names: Sequence[str], outcomes: Sequence[Outcome], earlier: Rows | None
    ) -> Rows:
        if self.mismatch:
            raise NewhypError(self.mismatch)
        rows, prepared = self._containers(batch, names, outcomes)
        if self.prepare:
            made = rows.only(name for name in names if name in prepared)
            preparing.check_by_row(self._preparation(names), batch, made)
        for name, value in self.model.constants.items():
            for source in (x for x in (prepared, batch) if name in x and value.size == 1):
                if np.any(source[name] != value.item()):
                    raise NewhypError(
                        f"its container {name!r} holds one value for all its rows, so it cannot "
                        "take the column of that name. Give it one value for each row, or rename "
                        "it if it means something else."
                    )
        held, taken = self.model.held.count, earlier or Rows({}, 0)
        for name, values in self._doubted.items():
            if self.formula and name in batch:
                new = pd.to_numeric(np.asarray(batch[name]), errors="coerce")
            elif self.formula or name in prepared or (new := rows.columns.get(name)) is None:
                continue
            passed = taken.columns.get(name, new[:0])[held:][-guard.ENOUGH_PASSED :]
            if len(new) and not pd.isna(new).any():
                guard.check_scale(
                    name, values, passed, new, taken.count - held >= guard.ENOUGH_PASSED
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
        prepared, columns, fed = NOTHING, {}, dict[Any, str]()
        if not self.is_plain:
            batch.check_aligned(batch.source if self.prepare else ())
            prepared = Batch(preparing.run(self._preparation(names), batch.take(slice(None))))
        for name in names:
            if self.formula and name not in prepared:
                column = self.formula.outcome_columns[0]
                raise MissingColumn(f"the rows have no column {column!r}, its outcome. Add it.")
            spec, labels = self.model.columns[name], self._labels.get(name, ())
            found: Any = prepared.find(self._own_names(name))
            source, found = (
                (prepared, found) if found else (batch, self.find(batch, name, outcomes))
            )
            if isinstance(found, list):
                source, found = Batch({name: batch.as_frame(found)[found]}), name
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

    def find(self, batch: Batch, container: str, outcomes: Sequence[Outcome]) -> str | list[str]:
        """The batch's column, or columns, for a container."""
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
            "`Hypothesis(model, prepare=...)`."
        )

    @cached_property
    def _labels(self) -> dict[str, tuple[Any, ...]]:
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
                read[:] = preparing.columns_read(
                    lambda rows: self._containers(rows, self.model.containers, outcomes)[0], batch
                )
            return {name: name for name in read}
        if self.formula:
            return {name: name for name in self.formula.columns}
        names: dict[str, str] = {}
        for container, kept in self.kept_as(outcomes).items():
            found = self.find(batch, container, outcomes)
            names |= {n: n for n in found} if isinstance(found, list) else {kept: found}
        return names

    def kept_as(self, outcomes: Sequence[Outcome]) -> dict[str, str]:
        """The table's name for each container, where it takes a column as it stands."""
        own = self.model.outcome_columns(outcomes)
        names = {own[o.name]: o.column for o in outcomes if o.named}
        names |= {name: x for name, x in self.sources.items() if isinstance(x, str)}
        return {name: names.get(name, name) for name in self.model.containers}

    # The table

    def fill(self, table: Table, outcomes: Sequence[Outcome]) -> Table:
        """The table, with those of the columns that it was built on which the table lacks."""
        kept, columns = self.kept_as(outcomes), {} if self.mismatch else self.built_on
        return table.filled(
            {
                kept.get(name, name): getattr(values, "iloc", values)[: table.count]
                for name, values in columns.items()
                if not isinstance(self.sources.get(name), list)
            }
        )

    def memory(self, table: Table, outcomes: Sequence[Outcome]) -> dict[str, Column]:
        """For each container, the table's column that is likely to have the same values."""
        shared = {
            c: table.outcomes.columns[o] for o, c in self.model.outcome_columns(outcomes).items()
        }
        kept = self.kept_as(outcomes).items()
        return {name: table.columns[x].column for name, x in kept if x in table.columns} | shared

    def compared(
        self, known: Batch, outcomes: Sequence[Outcome], assumed: Collection[str] = ()
    ) -> Reader:
        """With what `known`, the table's version of the first rows that it holds, shows about it.

        The `assumed` columns came out of other models, so they can only show a mismatch.
        """
        part, sources = slice(known.count), dict(self.sources)
        pairs: dict[str, tuple[Any, Any, Any]] = {}
        if self.formula and not self.prepare:
            held = {name: as_stored(x)[part] for name, x in self.built_on.items() if name in known}
            pairs = {name: (name, x, as_stored(known[name])) for name, x in held.items()}
        for name in () if self.formula else self.model.containers:
            labels = [list(x) for x in self._labels.get(name, ()) if all(n in known for n in x)]
            if name not in known and len(labels) == 1 and set(labels[0]).isdisjoint(assumed):
                sources[name] = labels[0]
            elif not self.prepare and (column := known.find([self.kept_as(outcomes)[name]])):
                pairs[name] = column, self.model.held.columns[name][part], as_stored(known[column])
                if column != name and column not in assumed:
                    sources[name] = column
        reader = replace(self, sources=sources)
        if self.prepare or any(isinstance(x, list) for x in sources.values()):
            # The table may lack a column that it needs, or have a gap in one.
            with suppress(NewhypError):
                made, _ = reader._containers(known, self.model.containers, outcomes)
                held_rows = self.model.held.take(part).columns
                pairs = {n: (n, held_rows[n], x) for n, x in made.columns.items()} | pairs
        for name, (column, own, theirs) in pairs.items():
            if where := first_difference(own, theirs):
                other = "what its `prepare` makes of the table" if self.prepare else "the table"
                other = "another hypothesis" if column in assumed else other
                return replace(
                    reader,
                    mismatch=f"its {name!r} holds other values than {other} has for the same rows: "
                    f"{where}. If it was centred, rescaled or recoded before the model was built, "
                    "do that in `Hypothesis(model, prepare=...)`. If it means something else, "
                    "rename it.",
                )
        shown = {name for name, (column, _, _) in pairs.items() if column not in assumed}
        return replace(reader, confirmed=self.confirmed | shown)


NOTHING = Batch({})
