"""Read a PyMC model into graphs of its parameters and of any number of rows."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.distribution import SymbolicRandomVariable
from pymc.distributions.shape_utils import change_dist_size
from pymc.distributions.simulator import SimulatorRV
from pymc.logprob.basic import conditional_logp
from pymc.variational.minibatch_rv import MinibatchRandomVariable
from pytensor.graph import Variable
from pytensor.tensor import TensorType
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape

from pymc_newhyp.data.columns import ColumnType, read_column
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.backend.graphs import (
    checked_by_row,
    held_values,
    is_foreign,
    op_of,
    reads,
    rebuild,
)
from pymc_newhyp.model.backend.program import evaluate
from pymc_newhyp.model.layout import Outcome, Scale
from pymc_newhyp.model.pymc import containers
from pymc_newhyp.model.pymc.parameters import (
    UNNORMALISED,
    idle_variables,
    is_imputed,
    read_parameters,
    static_shape,
)
from pymc_newhyp.model.pymc.point_masses import at_mass, outcome_log_density
from pymc_newhyp.model.pymc.potentials import LIKELIHOOD, PRIOR, split_potentials, unsummed


class Structure:
    """A model's graphs, cut loose from it, so that later changes to the model do not reach them.

    Each graph is a function of the parameters' values, of `count` (the number of rows) and of
    `inputs` (an array for each column). Containers named in `fixed` are not taken as per-row.
    `potentials` is as for `Hypothesis`. A function's model has the `scales` on which it observes
    its outcomes, and `comes_again` with other numbers.
    """

    def __init__(
        self,
        model: pm.Model,
        potentials: Any = None,
        fixed: Collection[str] = (),
        scales: Mapping[str, Scale] | None = None,
    ) -> None:
        refuse_unsupported(model)
        self.scales, self.comes_again = scales or {}, scales is not None
        observed = {rv: model.rvs_to_values[rv] for rv in model.observed_RVs}
        graphs = [*model.basic_RVs, *observed.values(), *model.potentials, *model.deterministics]
        frozen = held_values(graphs)
        data = {x: frozen[x].data for x in model.data_vars if x in frozen}
        outcomes = dict(zip(observed, evaluate(rebuild([*observed.values()], frozen)), strict=True))
        count = containers.count_rows(model, [*outcomes.values()], data)
        candidates = containers.row_containers(model, data, count, fixed)
        in_prior, by_row, baked = split_potentials(model, candidates, count, potentials)
        self.roles = {x.name: PRIOR if x in in_prior else LIKELIHOOD for x in model.potentials}
        if not (observed or by_row or baked):
            raise NewhypError(
                "it has no observed variable. Give it one; its container may hold no rows yet."
            )

        idle = {
            rv: pt.zeros(static_shape(rebuild([rv], frozen)[0]), rv.dtype)
            for rv in idle_variables(model)
        }
        constants = {rv: pt.constant(values.astype(rv.dtype)) for rv, values in outcomes.items()}
        self.parameters = read_parameters(model, frozen | idle, constants)
        self.imputed = [
            rv.name.removesuffix("_unobserved") for rv in model.free_RVs if is_imputed(rv, model)
        ]
        # Terms of the likelihood that do not fall into one factor a row.
        self.joint = [*self.imputed, *(potential.name for potential in baked)] + [
            rv.name
            for rv, values in outcomes.items()
            if values.ndim <= getattr(rv.owner.op, "ndim_supp", 0)
            or len(values) != count
            or not isinstance(rv.owner.op, RandomVariable | SymbolicRandomVariable)
        ]
        self.joint += [parameter.name for parameter in self.parameters if parameter.kind == "joint"]
        likelihood = [*observed, *by_row, *baked]
        read = reads([*likelihood, *observed.values()], model.free_RVs)
        per_row = {x: data[x] for x in candidates if x in read and not self.joint}
        self._read_columns(model, per_row, outcomes, likelihood, count)
        self.row_dim = containers.row_dim(model)
        self.count = pt.lscalar("rows")

        values = {model[p.name]: p.value for p in self.parameters if p.kind != "hidden"} | idle
        self.potentials = rebuild(in_prior, frozen | values)
        for rv, outcome in zip(observed, self.outcomes, strict=True):
            column = self.inputs[outcome.column]
            if self.joint:
                column = pt.specify_shape(column if rv.ndim else column[0], outcomes[rv].shape)
            values[rv] = pt.cast(column, rv.dtype)
            if (scale := self.scales.get(outcome.column, Scale())) != Scale():
                values[rv] = on_scale(rv, scale.forward(column, pt.log), values)
        rows = frozen | {x: self.inputs[x.name] for x in per_row}
        if not self.joint and (length := model.dim_lengths.get(self.row_dim)) is not None:
            rows[length] = self.count
        self._read_likelihood(model, outcomes, by_row + baked, values, rows)

        self.derived = {
            outcome.column: rebuild([value], rows)[0]
            for outcome, value in zip(self.outcomes, observed.values(), strict=True)
            if outcome.column not in self.containers and reads([value]) & set(per_row)
        }
        self._read_variables(model, values | rows, idle)
        self.fixed = {x.name: array for x, array in data.items() if x not in per_row}
        self.unread = {x.name: x.get_value() for x in model.data_vars if x not in read}
        self.constants = {name: x for name, x in self.fixed.items() if name not in self.unread}
        self.coords = {d: c for d, c in model.coords.items() if c is not None and d != self.row_dim}
        prior = reads([*model.free_RVs, *in_prior])
        self.read_by_prior = [x.name for x in per_row if x in prior]

    def _read_variables(
        self, model: pm.Model, values: Mapping[Variable, Variable], idle: Collection[Variable] = ()
    ) -> None:
        known = [x for x in model.deterministics if reads([x], model.basic_RVs).isdisjoint(idle)]
        self.variables = {p.name: p.value for p in self.parameters if p.kind != "hidden"}
        self.variables |= dict(zip([x.name for x in known], rebuild(known, values), strict=True))
        self.dims = {name: tuple(dims) for name, dims in model.named_vars_to_dims.items()}

    @cached_property
    def covariates(self) -> list[str]:
        """The columns, other than outcomes, that the likelihood reads."""
        outcomes, read = {o.column for o in self.outcomes}, reads([self.log_likelihood])
        return [name for name, x in self.inputs.items() if x in read and name not in outcomes]

    @cached_property
    def has_solver(self) -> bool:
        """Whether rows go through code that we cannot see, whose last digits may vary by batch."""
        return any(x.owner and is_foreign(x.owner.op) for x in reads([self.log_likelihood]))

    @property
    def observes_mixture(self) -> bool:
        return any(isinstance(op_of(x), pm.Mixture) for x in self.distributions)

    @property
    def arguments(self) -> list[Variable]:
        return [self.count, *self.inputs.values()]

    def values(self, rows: Rows) -> list[Any]:
        """The values of `arguments`. A graph that does not read a column takes None for it."""
        return [np.int64(rows.count), *(rows.columns.get(name) for name in self.inputs)]

    def _sized_by_count(self, graphs: Sequence[Variable]) -> list[Variable]:
        """Graphs that take their shapes from `count`, and so need no outcomes just for a length."""
        shapes = {
            x: pt.as_tensor([self.count, *self.columns[name].row_shape], dtype="int64")
            for name, x in self.inputs.items()
        }
        swaps = {
            x: shapes[source]
            for x in reads(graphs)
            if isinstance(op_of(x), Shape)
            and (source := containers.plain_container(x.owner.inputs[0])) in shapes
        }
        return rebuild(graphs, swaps)

    def _read_columns(
        self,
        model: pm.Model,
        per_row: Mapping[Variable, np.ndarray],
        outcomes: Mapping[Variable, np.ndarray],
        likelihood: Sequence[Variable],
        count: int,
    ) -> None:
        self.containers = [x.name for x in per_row]
        arrays = {x.name: values for x, values in per_row.items()}
        self.columns = {
            x.name: containers.describe(model, x, values, likelihood)
            for x, values in per_row.items()
        }
        self.outcomes = []
        for rv, values in outcomes.items():
            source = containers.plain_container(model.rvs_to_values[rv])
            name, discrete = (source if source in per_row else rv).name, "float" not in rv.dtype
            rescaled = self.scales.get(name, Scale()) != Scale()
            self.outcomes.append(Outcome(name if rescaled else rv.name, name, discrete))
            arrays.setdefault(name, np.atleast_1d(values))
            self.columns[name] = ColumnType(
                arrays[name].shape[1:], "int64" if discrete else "float64", whole=discrete
            )
        held = {name: read_column(name, arrays[name], x) for name, x in self.columns.items()}
        self.held = Rows(held, count)
        self.inputs = {
            name: pt.tensor(dtype=column.dtype, shape=(None,) * arrays[name].ndim)
            for name, column in self.columns.items()
        }

    def _read_likelihood(
        self,
        model: pm.Model,
        outcomes: Mapping[Variable, np.ndarray],
        potentials: Sequence[Variable],
        values: Mapping[Variable, Variable],
        rows: Mapping[Variable, Variable],
    ) -> None:
        self.distributions, terms = [], list[Variable]()
        for rv, held in outcomes.items():
            resized = rv
            if not self.joint:
                batch_shape = held.shape[1 : held.ndim - getattr(rv.owner.op, "ndim_supp", 0)]
                resized = change_dist_size(rv, (self.count, *batch_shape))
            distribution, term = density_term(resized, rv, values)
            column = self.outcomes[len(terms)].column
            if (scale := self.scales.get(column, Scale())) != Scale() and "float" in rv.dtype:
                jacobian = scale.log_slope(self.inputs[column], pt.log)
                term += pt.switch(at_mass(distribution, values[rv]), 0, jacobian)
            terms.append(term)
            self.distributions.append(distribution)
        for parameter in self.parameters:
            if parameter.kind == "joint":
                rv = model[parameter.name]
                terms[0] = terms[0].sum() + density_term(rv, rv, values)[1].sum()
                terms[0] -= parameter.log_prior
        terms += map(unsummed, rebuild(potentials, values))
        self.likelihood_potentials = [potential.name for potential in potentials]
        # Distributions keep the containers' own dtypes, which their inner graphs are built for.
        typed = {x: pt.cast(new, x.dtype) for x, new in rows.items()}
        self.drawable = self._sized_by_count(rebuild(self.distributions, rows, inline=True))
        self.distributions = rebuild(self.distributions, typed)
        terms = checked_by_row(rebuild(terms, rows), self.inputs.values())
        self.joint += [
            name
            for name, term in zip([*(x.name for x in [*outcomes, *potentials])], terms, strict=True)
            if term.ndim == 0 and name not in self.joint
        ]
        if self.joint:
            share = sum(term.sum() for term in terms) / self.count
            self.log_likelihood = pt.alloc(share, self.count)
        else:
            by_row = [
                term.sum(tuple(range(1, term.ndim))) if term.ndim > 1 else term for term in terms
            ]
            self.log_likelihood = sum(by_row[1:], by_row[0])


def on_scale(rv: Variable, scaled: Variable, values: Mapping[Variable, Variable]) -> Variable:
    """Outcomes that we have put on a variable's scale, with the rounding of that undone."""
    if "float" not in rv.dtype:
        return pt.cast(pt.round(scaled) if "float" in scaled.dtype else scaled, rv.dtype)
    for bound in rv.owner.inputs[-2:] if isinstance(rv.owner.op, CensoredRV) else ():
        (bound,) = rebuild([bound], values)
        scaled = pt.switch(abs(scaled - bound) <= 1e-10 * (1 + abs(scaled)), bound, scaled)
    return pt.cast(scaled, rv.dtype)


def density_term(
    resized: Variable, rv: Variable, values: Mapping[Variable, Variable]
) -> tuple[Variable, Variable]:
    """The distribution of a variable given the others' `values`, and its term of the density."""
    siblings = [x for x in rv.owner.outputs if x in values]
    (distribution,) = rebuild([resized], {x: v for x, v in values.items() if x not in siblings})
    if siblings == [rv] and isinstance(rv.owner.op, RandomVariable | SymbolicRandomVariable):
        return distribution, outcome_log_density(distribution, values[rv])
    # One node makes them all, as in imputation and marginalising, and PyMC scores them together.
    own = [values[x].type() for x in siblings]
    outputs = [distribution.owner.outputs[x.index] for x in siblings]
    terms = conditional_logp(dict(zip(outputs, own, strict=True)), warn_rvs=False)
    given = {x: values[sibling] for x, sibling in zip(own, siblings, strict=True)}
    return distribution, rebuild([terms[own[siblings.index(rv)]]], given)[0]


def refuse_unsupported(model: pm.Model) -> None:
    for variable in [*model.basic_RVs, *model.data_vars]:
        if not isinstance(variable.type, TensorType):
            raise NewhypError(
                f"{variable.name!r} is not a plain tensor; it may come from `pymc.dims`. Use "
                "PyMC's ordinary distributions and dense containers, with `dims=`."
            )
    for rv in model.observed_RVs:
        if isinstance(rv.owner.op, SimulatorRV):
            raise NewhypError(
                f"the outcome {rv.name!r} is a pm.Simulator, which has a distance to simulated "
                "data and no likelihood, so it gives no evidence. Write its density as a "
                "pm.CustomDist."
            )
        if isinstance(rv.owner.op, UNNORMALISED):
            raise NewhypError(
                f"PyMC's density of the outcome {rv.name!r} lacks its normalising constant, so it "
                "gives no evidence. Write it as a pm.MvNormal with `tau=`."
            )
        if isinstance(rv.owner.op, MinibatchRandomVariable):
            raise NewhypError(
                f"the outcome {rv.name!r} is a minibatch. Build the model without `total_size`."
            )
