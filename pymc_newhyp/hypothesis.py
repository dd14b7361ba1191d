"""One hypothesis: a user's model, and the way from a table to its containers."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import pymc as pm

from pymc_newhyp.errors import NewhypError, evaluating
from pymc_newhyp.models.binding import MissingColumn, Table, assemble
from pymc_newhyp.models.compiled import Compiled
from pymc_newhyp.models.preparing import Preparation
from pymc_newhyp.models.structure import Outcome
from pymc_newhyp.models.tilted import copy_model
from pymc_newhyp.rows import Rows, is_standardised, same_values


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A model, with draws that you already have, or more on how to read it and its rows.

    Parameters
    ----------
    model : pymc.Model or bambi.Model
    idata : xarray.DataTree, optional
        Posterior draws from any sampler. They guide the fit and the search for modes. They are
        checked against the model, so that wrong draws cost time and never give a wrong number.
    prepare : callable, optional
        ``prepare(batch)`` returns the values of `pm.Data` containers, by name: design matrices,
        codes, scaled columns. Containers that it leaves out take the column of the same name.
    potentials : mapping, optional
        From the name of a `pm.Potential` to "prior" or "likelihood", where its graph does not show
        which it is. A prior is normalised, and a likelihood counts in the evidence.

    Examples
    --------
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("slope") * pm.Data("log_x", [0.0, 1.0])
    ...     _ = pm.Normal("y", mean, observed=[0.1, 0.9])
    >>> hypothesis = Hypothesis(model, prepare=lambda batch: {"log_x": np.log(batch["x"])})
    """

    model: Any
    _: KW_ONLY
    idata: Any = None
    prepare: Callable[[Any], Mapping[str, Any]] | None = None
    potentials: Mapping[str, Literal["prior", "likelihood"]] | None = None


class Bound:
    """A hypothesis whose model has been read.

    Attributes
    ----------
    model
        The PyMC model; for a Bambi model, its translation.
    raw
        The table that the model was built on, if it keeps one.
    levels
        The text labels of each coded outcome.
    """

    def __init__(self, given: Any) -> None:
        hypothesis = given if isinstance(given, Hypothesis) else Hypothesis(given)
        self.model, self.idata = hypothesis.model, hypothesis.idata
        self.prepare = hypothesis.prepare
        self.raw: pd.DataFrame | None = None
        self.levels: Mapping[str, list[Any]] = {}
        self._raw_outcomes: Sequence[str] = ()
        if self.prepare is not None and not callable(self.prepare):
            raise NewhypError("`prepare` must be a function of the batch.")
        # Whoever has a Bambi model has imported Bambi.
        if "bambi" in sys.modules and isinstance(self.model, sys.modules["bambi"].Model):
            self._translate_bambi()
        elif not isinstance(self.model, pm.Model):
            raise NewhypError(
                f"expected a pm.Model, a Bambi model or a Hypothesis, not a "
                f"{type(self.model).__name__}."
            )
        with evaluating("reading the model"):
            self.compiled = Compiled(self.model, hypothesis.potentials)
        self.density, self.held = self.compiled.density, self.compiled.held
        self._preparation = Preparation(self.prepare, self.compiled, self._raw_outcomes)

    def __deepcopy__(self, memo: Any) -> Self:
        """A model that has been read never changes, so copies of an ensemble share it."""
        return self

    def _translate_bambi(self) -> None:
        from pymc_newhyp.models.bambi import translate

        translation, first = translate(self.model), self.prepare or (lambda batch: {})
        self.model, self.raw, self.levels = translation.model, translation.table, translation.levels
        self._raw_outcomes, columns = translation.outcome_columns, translation.columns

        def prepare(batch: Any) -> Mapping[str, Any]:
            frame = Table(batch).as_frame(columns)
            return translation.prepare(frame.assign(**first(batch)))

        self.prepare = prepare
        # Bambi's draws leave out the offsets and the centred intercept, so they cannot guide a fit.
        self.idata = None

    @cached_property
    def standardised(self) -> list[str]:
        """The columns that it holds standardised, and takes from a batch as they come."""
        return [n for n, x in self.held.columns.items() if not self.prepare and is_standardised(x)]

    def snapshot(self) -> None:
        """Keep a copy of the model, out of reach of a later `set_data`."""
        self.model = copy_model(self.model)

    def hint(self, rng: np.random.Generator) -> np.ndarray | None:
        """The user's draws, as points."""
        if self.idata is None:
            return None
        if "posterior" not in getattr(self.idata, "children", ()):
            raise NewhypError(
                "`idata` must be a DataTree with a posterior group, as pm.sample's is."
            )
        posterior, values = self.idata["posterior"], []
        if any(parameter.kind == "hidden" for parameter in self.density.prior.parameters):
            return None
        for parameter in self.density.prior.parameters:
            draws = posterior.get(parameter.name)
            if draws is None or draws.shape[2:] != parameter.shape:
                raise NewhypError(
                    f"`idata` has no draws of {parameter.name!r} with shape {parameter.shape}. "
                    "Pass the draws of this model, or leave `idata` out."
                )
            values.append(
                draws.to_numpy().reshape(-1, *parameter.shape).astype(parameter.value.dtype)
            )
        return self.density.prior.to_points(values, len(values[0]), rng) if values else None

    def outcome_columns(self, outcomes: Sequence[Outcome]) -> dict[str, str]:
        """This model's column for each of the ensemble's `outcomes`."""
        own = self.compiled.outcomes
        if len(own) == len(outcomes) == 1:
            return {outcomes[0].name: own[0].column}
        names = {name: name for name in self.held.columns if not own}
        names |= {name: o.column for o in own for name in (o.column, o.name)}
        found = {o.name: names.get(o.name) or names.get(o.column, "") for o in outcomes}
        if not all(found.values()) or len(own) not in (0, len(outcomes)):
            raise NewhypError(
                f"its outcomes are {[o.name for o in own]}, but those of the others are "
                f"{[o.name for o in outcomes]}. All hypotheses must predict the same outcomes, "
                "under the same names."
            )
        return found

    def outcomes_in(self, rows: Rows, outcomes: Sequence[Outcome]) -> Rows:
        """The outcomes among this model's `rows`, under the ensemble's names."""
        columns = self.outcome_columns(outcomes)
        return Rows({name: rows.columns[column] for name, column in columns.items()}, rows.count)

    def bind(
        self, table: Table, outcomes: Sequence[Outcome] = (), earlier: Rows | None = None
    ) -> Rows:
        """The table's rows, outcomes included, checked beside the `earlier` ones."""
        compiled, structure = self.compiled, self.compiled.structure
        aliases = {o.column: [o.name] for o in compiled.outcomes}
        for own in compiled.outcomes:
            aliases[own.column] += [other.column for other in outcomes if other.name == own.name]
        names = [name for name in structure.columns if name not in structure.derived]
        prepared = self._preparation.values(table)
        if absent := [n for n in self._raw_outcomes if not set(names) <= set(prepared)]:
            raise MissingColumn(f"the rows have no column {absent[0]!r}, its outcome. Add it.")
        try:
            rows = self._read(table, prepared, names, aliases)
        except MissingColumn:
            if compiled.own_rows_only:
                # Supplying the column would not help.
                raise self.cannot_take_rows() from None
            raise
        if self.raw is None:
            self._preparation.check_by_row(table, prepared, rows)
        rows = rows.with_columns(compiled.derive_outcomes(rows))
        if compiled.own_rows_only and not all(
            same_values(values, rows.columns[name]) for name, values in self.held.columns.items()
        ):
            raise self.cannot_take_rows()
        compiled.check(rows, earlier)
        return rows

    def bind_inputs(self, table: Table) -> Rows:
        """The table's rows, without outcomes."""
        if self.compiled.own_rows_only:
            return self.bind(table).only(self.compiled.inputs)
        rows = self._read(table, self._preparation.inputs(table), self.compiled.inputs, {})
        self.compiled.check(rows)
        return rows

    def cannot_take_rows(self) -> NewhypError:
        return NewhypError(f"it cannot take new rows, because {self.compiled.own_rows_only}")

    def _read(
        self,
        table: Table,
        prepared: Mapping[str, Any],
        names: Sequence[str],
        aliases: Mapping[str, list[str]],
    ) -> Rows:
        sources, columns = [Table(prepared), table] if self.prepare else [table], {}
        fed: dict[str, str] = {}
        for name in names:
            known = [name, *aliases.get(name, [])]
            for source in sources:
                if found := source.find(known):
                    columns[name] = source.column(found, self.compiled.structure.columns[name])
                    break
            else:
                raise MissingColumn(
                    f"the rows have no column {name!r}. Add it, or compute it in "
                    "`Hypothesis(model, prepare=...)`."
                )
            other = fed.setdefault(found, name)
            if other != name and not same_values(*self.held.only([name, other]).columns.values()):
                raise MissingColumn(
                    f"the column {found!r} would feed both {other!r} and {name!r}, which hold "
                    "different values. Name the columns in full."
                )
        self._refuse_broadcast_containers(sources)
        return assemble(columns, table)

    def _refuse_broadcast_containers(self, sources: Sequence[Table]) -> None:
        structure = self.compiled.structure
        for name, values in structure.fixed.items():
            if values.shape[:1] != (1,) or name in structure.unread:
                continue
            if any(name in t.source and np.any(t.source[name] != values[0]) for t in sources):
                raise NewhypError(
                    f"its container {name!r} holds one value for {self.held.count} rows, so it "
                    "cannot take the column of that name. Give it one value for each row."
                )
