"""Translate a Bambi model into a PyMC model that can take other rows.

Bambi bakes its rows into the graph as constants. Here its own builders make the priors again,
and the linear predictors and likelihood are assembled around ``pm.Data`` containers instead.
"""

from __future__ import annotations

import copy
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.bambi.rows import Container, RowCoder, check_values
from pymc_newhyp.model.bambi.terms import (
    Reading,
    is_whole,
    read_argument,
    read_groups,
    read_response,
    read_term,
)

if TYPE_CHECKING:
    import bambi

_WHOLE: dict[str, Any] = {
    "valid": lambda values: is_whole(values) & (np.abs(values) < 2**31),
    "expected": "It must be a whole number below 2**31.",
}


@dataclass(frozen=True)
class Translation:
    """A Bambi model in the form that the engine takes.

    Attributes
    ----------
    model : pymc.Model
        Bambi's priors, centring and likelihood, with every per-row array in a ``pm.Data``.
    prepare : callable
        Maps a DataFrame to container values. Without the response column, the outcome's
        container is left out and no row is censored.
    table : pandas.DataFrame
        The rows that the model holds.
    levels : dict
        For a categorical response, the observed variable's name and the label of each code.
    columns, outcome_columns : list of str
        The columns that the formulas read, and those of them that make up the outcome.
    """

    model: pm.Model
    prepare: Callable[[pd.DataFrame], dict[str, np.ndarray]]
    table: pd.DataFrame
    levels: dict[str, list]
    columns: list[str]
    outcome_columns: list[str]


def translate(model: bambi.Model) -> Translation:
    """Express a Bambi model with data containers, leaving the original as it is.

    Parameters
    ----------
    model : bambi.Model
        Built or not.

    Returns
    -------
    Translation
    """
    table = _held_rows(model)
    try:
        _refuse_unsupported(model)
        _refuse_broken_priors(model)
        builder = _Builder(model, table)
        with builder.model:
            response, labels = builder.build()
    except NewhypError:
        raise
    except Exception as error:  # priors, links and families can be the user's own code
        raise NewhypError(
            f"The Bambi model could not be translated ({error!r}). Check that its build() method "
            "works; if it does, write the model in PyMC."
        ) from error
    prepare = RowCoder(table, builder.containers, response, _outcome_columns(model.response_term))
    levels = {} if labels is None else {_name(model.response_term): labels}
    return Translation(
        builder.model, prepare, table, levels, prepare.columns, prepare.outcome_columns
    )


class _Builder:
    """Follows ``bambi.backend.PyMCModel.build``, noting how each container is filled."""

    def __init__(self, spec: bambi.Model, table: pd.DataFrame) -> None:
        self.spec = spec
        self.table = table
        self.model = pm.Model(coords=spec.response_term.coords, model=None)
        self.containers: dict[str, Container] = {}
        self.centered_intercepts: dict[str, pt.TensorVariable] = {}
        # Not empty where each level of the response has coefficients of its own.
        self.level_dims = tuple(spec.response_term.coords)

    def build(self) -> tuple[Reading, list | None]:
        from bambi.backend.model_components import ConstantComponent

        parameters = {}
        for name, component in self.spec.marginal_parameters.items():
            constant = ConstantComponent(component)
            constant.build(self, self.spec)
            parameters[name] = constant.output
        for name, component in self.spec.conditional_parameters.items():
            parameters[name] = self.link(name, self.predictor(component), parameters)
        response = self.observe(parameters)
        self.add_potentials()
        return response

    def data(
        self,
        name: str,
        readings: Sequence[Reading],
        combine: Callable[[np.ndarray], np.ndarray],
        without_outcome: float | None = None,
    ) -> pt.TensorVariable:
        for reading in readings:
            check_values(reading, reading.held, "the model's data")
        container = self.containers[name] = Container(readings, combine, without_outcome)
        return pm.Data(name, container.fill((r.held for r in readings), len(self.table)))

    def per_level(self, values: pt.TensorVariable) -> pt.TensorVariable:
        return values[..., None] if self.level_dims else values

    def predictor(self, component: Any) -> pt.TensorVariable:
        parts = self.common_effects(component)
        parts += [self.gaussian_process(component, t) for t in component.hsgp_terms.values()]
        parts += [self.group_effect(component, t) for t in component.group_specific_terms.values()]
        offsets = [read_term(term.term) for term in component.offset_terms.values()]
        # With no term that reads a row, an offset of zeros tells how many rows there are.
        if offsets or set(component.terms.values()) <= {component.intercept_term}:
            offset = self.data(
                f"{component.name}:offset", offsets, lambda values: values.sum(axis=1)
            )
            parts.append(self.per_level(offset))
        return sum(parts[1:], parts[0])

    def common_effects(self, component: Any) -> list[pt.TensorVariable]:
        from bambi.backend.terms import CommonTerm, InterceptTerm

        intercept = component.intercept_term
        centered = bool(intercept and component.common_terms and self.spec.center_predictors)
        parts = []
        if intercept:
            renamed = copy.copy(intercept)
            renamed.alias = _name(intercept) + ("_centered" if centered else "")
            parts.append(InterceptTerm(renamed).build(self.spec))
        if not component.common_terms:
            return parts

        blocks = []
        for term in map(copy.copy, component.common_terms.values()):
            term.prior = copy.deepcopy(term.prior)  # building reshapes its arguments in place
            backend = CommonTerm(term)
            self.model.add_coords(backend.coords)
            blocks.append(backend.build(self.spec))
        coefficients = pt.concatenate(blocks)
        readings = [read_term(term.term) for term in component.common_terms.values()]
        means = np.hstack([reading.held for reading in readings]).mean(axis=0) if centered else 0
        design = self.data(f"{component.name}:common", readings, lambda values: values - means)
        if centered:
            self.centered_intercepts[_name(intercept)] = self.model[renamed.alias]
            uncentered = self.model[renamed.alias] - pt.dot(means, coefficients)
            pm.Deterministic(_name(intercept), uncentered, dims=self.level_dims or None)
        return [*parts, pt.dot(design, coefficients)]

    def group_effect(self, component: Any, term: Any) -> pt.TensorVariable:
        from bambi.backend.terms import GroupSpecificTerm
        from bambi.backend.utils import noncentered_default_for

        groups = read_groups(term.term.factor, self.table, late_groups=_exchangeable(term))
        term = copy.copy(term)
        term.term = copy.copy(term.term)
        levels = itertools.product(*(map(str, factor.levels) for factor in groups.factors))
        term.term.groups = [":".join(parts) for parts in levels]
        backend = GroupSpecificTerm(term, noncentered_default_for(self.spec, component.name))
        coords = backend.coords
        factor_dim = next(iter(coords))
        if self.model.coords.get(factor_dim, tuple(term.groups)) != tuple(term.groups):
            raise NewhypError(
                f"The priors of the terms grouped by {groups.name!r} disagree on whether groups "
                "with no rows count. Make the column an ordered pd.Categorical, or drop its "
                "unused categories."
            )
        self.model.add_coords({k: v for k, v in coords.items() if k not in self.model.coords})

        label = f"{component.name}:{_name(term)}"
        codes = self.data(f"{label}:group", [groups], _integers)
        effects = backend.build(self.spec)[codes]
        if term.kind == "intercept":
            return effects
        several = len(coords) > 1
        combine = np.asarray if several else _first_column
        predictor = self.data(f"{label}:predictor", [read_term(term.term.expr)], combine)
        products = effects * self.per_level(predictor)
        return products.sum(axis=1) if several else products

    def gaussian_process(self, component: Any, term: Any) -> pt.TensorVariable:
        from bambi.backend.terms import HSGPTerm

        backend = HSGPTerm(term)
        self.model.add_coords(backend.coords)
        (covariance,) = backend.get_covariance_functions()
        process = pm.gp.HSGP(m=list(term.m), L=list(term.L[0]), cov_func=covariance)
        mean, scale = term.mean, term.maximum_distance if term.scale_predictors else 1
        # The first call fixes the centre of the domain.
        _, spectrum = process.prior_linearized(term.data_centered / scale)
        inputs = pt.matrix()
        basis = process.prior_linearized((inputs - mean) / scale)[0]
        basis_at = pytensor.function([inputs], basis, mode="FAST_COMPILE")

        middle, reach = (term.data.max(axis=0) + term.data.min(axis=0)) / 2, term.L[0] * scale
        reading = replace(
            read_term(term.term),
            valid=lambda values: np.abs(values - middle) <= reach * (1 + 1e-9),
            expected=f"The approximation holds only from {middle - reach} to {middle + reach}. "
            "Build the model with a larger c or L.",
        )
        label = backend.name
        design = self.data(f"{component.name}:{label}:basis", [reading], basis_at)
        dims = (f"{label}_weights_dim", *self.level_dims)
        spectrum = self.per_level(spectrum)
        if term.centered:
            weights = pm.Normal(f"{label}_weights", sigma=spectrum, dims=dims)
        else:
            raw = pm.Normal(f"{label}_weights_raw", dims=dims)
            weights = pm.Deterministic(f"{label}_weights", raw * spectrum, dims=dims)
        return pt.dot(design, weights)

    def link(self, name: str, eta: pt.TensorVariable, parameters: dict) -> pt.TensorVariable:
        from bambi.backend import PyMCModel
        from bambi.backend.utils import get_linkinv

        family = self.spec.family
        if name == family.likelihood.parent:
            if self.level_dims:  # the reference level
                eta = pt.concatenate([pt.zeros((eta.shape[0], 1)), eta], axis=1)
            elif hasattr(family, "transform_backend_eta"):
                eta = family.transform_backend_eta(eta, parameters)
        return get_linkinv(family.link[name], PyMCModel.INVLINKS)(eta)

    def observe(self, parameters: dict) -> tuple[Reading, list | None]:
        from bambi.backend.utils import get_distribution_from_likelihood

        family, term = self.spec.family, self.spec.response_term
        name = _name(term)
        # Sized by an input, so that it can be drawn for rows whose outcomes are unknown.
        shape = (self.model[next(iter(self.containers))].shape[0],)
        if term.term.kind == "proportion":
            # Binomial families split "observed" in two; containers replace both parts.
            parameters = family.transform_backend_kwargs(parameters | {"observed": np.ones((2, 2))})
            del parameters["observed"]
            trials = read_argument(term.term, 1, "trials", term.data[:, 1])
            assert trials is not None
            parameters["n"] = self.data(f"{name}:trials", [replace(trials, **_WHOLE)], _integers)
        elif hasattr(family, "transform_backend_kwargs"):
            parameters = family.transform_backend_kwargs(parameters)

        distribution = get_distribution_from_likelihood(family.likelihood)
        with pm.Model(model=None):
            discrete = np.issubdtype(distribution(name, **parameters).dtype, np.integer)
        response, labels = read_response(term, self.table)
        if discrete:
            response = replace(response, **_WHOLE)
        if term.is_censored:
            response = replace(
                response,
                valid=partial(_not_interval, response.valid),
                expected=f"{response.expected} The status must be 'left', 'none' or 'right'.",
            )
        outcome = self.data(
            f"{name}:observed", [response], _integers if discrete else _first_column
        )

        if term.is_censored:
            bounds = self.censoring_bounds(name, response)
            pm.Censored(
                name, distribution.dist(**parameters), *bounds, observed=outcome, shape=shape
            )
        elif term.is_truncated or term.is_constrained:
            bounds = self.truncation_bounds(name, term)
            pm.Truncated(
                name, distribution.dist(**parameters), *bounds, observed=outcome, shape=shape
            )
        else:
            distribution(name, **parameters, observed=outcome, shape=shape)
        return response, labels

    def censoring_bounds(self, name: str, response: Reading) -> list:
        return [
            self.data(f"{name}:{side}", [response], partial(_censored_at, sign), sign * np.inf)
            for side, sign in (("lower", -1), ("upper", 1))
        ]

    def truncation_bounds(self, name: str, term: Any) -> list:
        bounds: list = []
        for position, keyword, side in ((1, "lb", "lower"), (2, "ub", "upper")):
            bound = read_argument(term.term, position, keyword, term.data[:, position])
            if bound is None:
                bounds.append(None)
            else:
                bound = replace(bound, valid=lambda values: ~np.isnan(values))
                bounds.append(self.data(f"{name}:{side}", [bound], _first_column))
        return bounds

    def add_potentials(self) -> None:
        # In Bambi's graph, and so in its potentials, "Intercept" is the centred one.
        variables = {**self.model.named_vars, **self.centered_intercepts}
        for count, (names, constraint) in enumerate(self.spec.potentials or ()):
            names = names if isinstance(names, list | tuple) else [names]
            for name in names:
                if name not in variables:
                    raise NewhypError(
                        f"A potential reads {name!r}, which is not a parameter shared by all rows. "
                        "State it in terms of the coefficients, or write the model in PyMC."
                    )
            pm.Potential(f"pot_{count}", constraint(*(variables[name] for name in names)))


def _name(term: Any) -> str:
    return term.alias or term.name


def _first_column(values: np.ndarray) -> np.ndarray:
    return values[:, 0]


def _integers(values: np.ndarray) -> np.ndarray:
    return values[:, 0].astype(np.int32)  # as pm.Data stores them


def _censored_at(sign: int, response: np.ndarray) -> np.ndarray:
    outcome, status = response.T
    return np.where(status == sign, outcome, sign * np.inf)


def _not_interval(valid: Callable[[np.ndarray], np.ndarray], response: np.ndarray) -> np.ndarray:
    return valid(response) & (np.abs(response[:, 1:]) <= 1)


def _exchangeable(term: Any) -> bool:
    """Whether more groups would leave the prior of the present ones as it is."""
    prior = term.prior
    independent = prior.dist is None and prior.name in ("Normal", "StudentT", "Laplace", "Cauchy")
    shared = ((), term.predictor.shape[1:])
    return independent and all(value.shape in shared for _, value in _numeric_arguments(prior))


def _numeric_arguments(prior: Any) -> Iterator[tuple[str, np.ndarray]]:
    """The numbers in a prior and its hyperpriors, by keyword."""
    for keyword, value in getattr(prior, "args", {}).items():
        if isinstance(value, np.ndarray | list | tuple):
            yield keyword, np.asarray(value, dtype=float)
        else:
            yield from _numeric_arguments(value)


def _is_bounded(response: Any) -> bool:
    return response.is_censored or response.is_truncated or response.is_constrained


def _outcome_columns(response: Any) -> frozenset[str]:
    """The names that make up the outcome itself: the `y` of ``p(y, n)``."""
    term = response.term
    wrapped = _is_bounded(response)
    if wrapped or term.kind == "proportion":
        outcome = read_argument(term, 0, "x" if wrapped else "successes", term.data[:, 0])
        assert outcome is not None
        return outcome.columns
    return frozenset(term.var_names)


def _held_rows(model: bambi.Model) -> pd.DataFrame:
    """The rows of the model's table that are in its design matrices."""
    used = [component.design.data for component in model.conditional_parameters.values()]
    columns = [name for name in model.data.columns if any(name in rows for rows in used)]
    table = model.data.dropna(subset=columns).copy()
    if not all(table.filter(items=rows.columns).equals(rows) for rows in used):
        raise NewhypError(
            "The Bambi model's table does not match its design matrices: it was changed after the "
            "model was made, or dropna=True dropped other rows for each formula. Drop the "
            "incomplete rows first and make the model again."
        )
    return table


def _refuse_unsupported(model: bambi.Model) -> None:
    from bambi.families.multivariate import MultivariateFamily

    response = model.response_term
    if response.is_weighted:
        raise NewhypError(
            "A weighted() response gives its rows no probability, so the model has no evidence. "
            "Repeat the rows for frequency weights, or give the noise a formula of its own."
        )
    if response.is_censored and response.shape[1] > 2:
        raise NewhypError(
            "Bambi does not support interval censoring. Use censored(y, status), or write the "
            "model in PyMC."
        )
    wrapped = _is_bounded(response)
    one_outcome = (
        wrapped or response.term.kind == "proportion" or np.squeeze(response.data).ndim < 2
    )
    if isinstance(model.family, MultivariateFamily) or not one_outcome:
        raise NewhypError(
            f"The response {response.name!r} has several values per row. Use family='categorical' "
            "with one row per trial, p(y, n) for two counts, or write the model in PyMC."
        )
    for component in model.conditional_parameters.values():
        for term in component.hsgp_terms.values():
            if term.by_levels is not None or term.drop_first:
                raise NewhypError(
                    f"{term.name!r} uses `by` or `drop_first`, which is not supported. Leave it "
                    "out, or write the model in PyMC with the basis in a pm.Data."
                )


def _refuse_broken_priors(model: bambi.Model) -> None:
    levels = model.response_term.levels
    if (threshold := model.marginal_parameters.get("threshold")) and levels:
        sizes = {
            np.size(value) for _, value in _numeric_arguments(threshold.prior) if np.ndim(value)
        }
        used = {levels[code] for code in np.unique(model.response_term.data)}
        if sizes - {len(levels) - 1}:
            raise NewhypError(
                f"The response has {len(levels)} levels, but the prior of 'threshold' is not for "
                f"{len(levels) - 1} thresholds. Bambi sizes it by the levels that have rows, and "
                f"{[x for x in levels if x not in used]} have none. Drop those levels with "
                "`.cat.remove_unused_categories()`, or give that prior yourself with priors=."
            )
    terms = [t for part in model.conditional_parameters.values() for t in part.terms.values()]
    for owner in [*model.marginal_parameters.values(), *terms]:
        for keyword, value in _numeric_arguments(owner.prior):
            if keyword in ("mu", "sigma") and not np.isfinite(value).all():
                raise NewhypError(
                    f"The prior of {owner.name!r} has {keyword}={value}. Bambi's automatic priors "
                    "fail on a level, or a combination of levels, with no rows, and on a response "
                    "bounded on one side only. Give your own with priors=."
                )
