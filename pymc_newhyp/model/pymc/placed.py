"""A model that takes only its own rows, with each term of its likelihood placed at a row.

Each term is of one row given those before it. So rows that count for nothing can be left out by
their weights alone, and the same model gives the evidence of any first part of its rows.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_newhyp.data.columns import ColumnType
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.backend.graphs import held_values, op_of, reads, rebuild
from pymc_newhyp.model.layout import Outcome, Placement, Scale
from pymc_newhyp.model.pymc import containers, series
from pymc_newhyp.model.pymc.parameters import read_parameters, static_shape
from pymc_newhyp.model.pymc.point_masses import at_mass
from pymc_newhyp.model.pymc.potentials import LIKELIHOOD, PRIOR, split_potentials, unsummed
from pymc_newhyp.model.pymc.structure import (
    Structure,
    density_term,
    on_scale,
    refuse_unsupported,
)


class PlacedStructure(Structure):
    """Its only columns are the outcomes. An observed variable that is none is part of the prior.

    Attributes
    ----------
    lags
        A placeholder for each array of `lagged`, which the function makes from other outcomes.
        Those are from earlier rows of the table if it `looks_back`.
    open_terms, open_distributions
        The log likelihood of each row, and each observed variable, with those placeholders.
    """

    def __init__(
        self,
        model: pm.Model,
        potentials: Any,
        placement: Placement,
        lagged: Mapping[Any, Variable],
        looks_back: bool,
    ) -> None:
        refuse_unsupported(model)
        self.placement, self.scales, count = placement, placement.scales, placement.outcomes.count
        self.comes_again = True
        frozen = held_values([*model.basic_RVs, *model.potentials, *model.deterministics])
        observed = [model[name] for name in placement.cells]
        modelled = {
            rv: pt.cast(model.rvs_to_values[rv], rv.dtype)
            for rv in model.observed_RVs
            if rv not in observed
        }
        in_prior, by_row, baked = split_potentials(model, [], count, potentials)
        self.roles = {x.name: PRIOR if x in in_prior else LIKELIHOOD for x in model.potentials}
        stand_ins = {rv: pt.zeros(placement.cells[rv.name].shape, rv.dtype) for rv in observed}
        self.parameters = read_parameters(model, frozen | modelled, stand_ins)
        self._read_outcomes(model)

        values = {model[p.name]: p.value for p in self.parameters if p.kind != "hidden"}
        values |= frozen | modelled
        for rv in observed:
            cells, pieces = placement.cells[rv.name], placement.outcomes.columns
            scaled = [self.scales[name].forward(self.inputs[name], pt.log) for name in pieces]
            whole = pt.concatenate(scaled) if scaled[1:] else scaled[0]
            values[rv] = pt.specify_shape(on_scale(rv, whole[cells], values), cells.shape)
        self.potentials = rebuild(in_prior, values)
        self.potentials += [density_term(rv, rv, values)[1] for rv in modelled]
        for parameter in (p for p in self.parameters if p.kind == "joint"):
            rv = model[parameter.name]
            self.potentials.append(density_term(rv, rv, values)[1].sum() - parameter.log_prior)
        if not reads(self.potentials).isdisjoint(self.inputs.values()):
            raise NewhypError(
                "an input that it observes depends on the outcome. Name both in `outcome=`."
            )

        self.lags = {key: x.type() for key, x in lagged.items()}
        opened = values | {x: self.lags[key] for key, x in lagged.items()}
        self.joint = [] if looks_back else [observed[0].name]
        self.open_distributions, total = [], pt.zeros(count)
        for rv in observed:
            (own,) = rebuild([rv], {x: v for x, v in opened.items() if x is not rv})
            self.open_distributions.append(series.one_step_ahead(own))
            total = self._with_jacobian(self._with_terms(total, rv, opened), rv, values[rv])
        total = self._with_potentials(total, by_row + baked, opened)
        self.open_terms = total
        closed = {self.lags[key]: frozen.get(x, x) for key, x in lagged.items()}
        self.log_likelihood, *self.distributions = rebuild(
            [total, *self.open_distributions], closed
        )
        self.drawable, self.held_lags = self.distributions, [x.data for x in closed.values()]
        self._read_variables(model, values)
        in_order = placement.in_order and len(observed) == len(self.outcomes)
        self.row_dim = containers.row_dim(model) if in_order and not modelled else None
        self.coords = {dim: labels for dim, labels in model.coords.items() if labels is not None}
        self.imputed, self.read_by_prior, self.containers, self.derived = [], [], [], {}
        self.fixed, self.unread, self.constants = {}, {}, {}

    def _read_outcomes(self, model: pm.Model) -> None:
        placement, self.outcomes, self.columns = self.placement, [], {}
        for column in placement.outcomes.columns:
            names = placement.observers(column)
            discrete = {"float" not in model[name].dtype for name in names}
            if len(discrete) > 1:
                raise NewhypError(
                    f"it gives some rows of {column!r} a probability mass and others a density, in "
                    f"{names}. Make them all discrete or all continuous."
                )
            (whole,) = discrete
            self.outcomes.append(Outcome(placement.name_of(column), column, whole))
            self.columns[column] = ColumnType((), "int64" if whole else "float64", whole)
        self.held, self.count = placement.typed(self.columns), pt.lscalar("rows")
        self.inputs = {
            name: pt.tensor(dtype=x.dtype, shape=(self.held.count,))
            for name, x in self.columns.items()
        }

    def _with_terms(
        self, total: Variable, rv: Variable, values: Mapping[Variable, Variable]
    ) -> Variable:
        distribution, value = self.open_distributions[-1], values[rv]
        rows = self.placement.cells[rv.name] % self.held.count
        if not rows.size:
            return total
        op, terms = op_of(distribution), None
        if series.is_series(distribution):
            terms = series.step_terms(distribution, value)
        elif isinstance(op, pm.MvNormal) and rows.ndim == 1:
            order = rows.argsort()
            terms, rows = series.normal_terms(distribution, value, order), rows[order]
        if terms is None:
            plain = distribution.owner.op is rv.owner.op or len(rv.owner.outputs) > 2
            terms = density_term(rv, rv, values)[1] if plain else pm.logp(distribution, value)
        by_term = rows.reshape(*rows.shape[: terms.ndim], -1)
        if np.any(by_term != by_term[..., :1]):
            self.joint.append(rv.name)
            return total[np.unique(rows)].inc(terms.sum() / len(np.unique(rows)))
        rows = by_term[..., 0]
        if series.is_series(distribution) and np.any(np.diff(rows) < 0):
            self.joint.append(rv.name)
        if np.array_equal(rows, np.arange(self.held.count)):
            return total + terms
        return total[rows.ravel()].inc(terms.ravel())

    def _with_jacobian(self, total: Variable, rv: Variable, value: Variable) -> Variable:
        """A probability needs none, so neither does a censored row."""
        if "float" not in rv.dtype or set(self.scales.values()) == {Scale()}:
            return total
        cells, count = self.placement.cells[rv.name], self.held.count
        slopes = [
            self.scales[n].log_slope(x, pt.log) + pt.zeros(count) for n, x in self.inputs.items()
        ]
        masses = at_mass(self.open_distributions[-1], value)
        return total[cells.ravel() % count].inc(
            pt.switch(masses, 0, pt.concatenate(slopes)[cells]).ravel()
        )

    def _with_potentials(
        self, total: Variable, potentials: list[Variable], values: Mapping[Variable, Variable]
    ) -> Variable:
        """They score the rows that no variable observes, or else add a term to each row."""
        masked, count = self.placement.masked, self.held.count
        terms = [unsummed(x) for x in rebuild(potentials, values)]
        sizes = [int(np.prod(static_shape(x))) if x.ndim else None for x in terms]
        self.likelihood_potentials = [x.name for x in potentials]
        self.scores_every_row = not len(masked) and any(size != 0 for size in sizes)
        if len(masked) and None not in sizes and sum(filter(None, sizes)) < len(masked):
            raise NewhypError(
                f"its function leaves out row {masked[0]:,} of the table, and all hypotheses must "
                "be scored on the same rows. Drop such rows before they reach the ensemble."
            )
        for name, term, size in zip(self.likelihood_potentials, terms, sizes, strict=True):
            alone = sum(x != 0 for x in sizes) == 1
            if size == count and self.placement.in_order:
                total += term.ravel()
            elif size == len(masked) and alone:
                total = total[masked].inc(term.ravel())
            elif size != 0:
                self.joint += [name] * (not (alone and len(masked)))
                rows = masked if len(masked) else np.arange(count)
                total = total[rows].inc(term.sum() / len(rows))
        return total
