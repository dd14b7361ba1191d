"""Tell the potentials that belong to the prior from those that belong to the likelihood.

A prior is normalised and a likelihood is not, so the evidence depends on which a potential is.
"""

import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import pymc as pm
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable
from pytensor.scalar import basic as scalar
from pytensor.tensor import TensorType
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.backend.graphs import op_of, reads

PRIOR, LIKELIHOOD = "prior", "likelihood"
PRIOR_WORD = re.compile(r"priors?(?![a-z])", re.IGNORECASE)
# `tilt_prior` names its potential so. "prior_year" does not end in the word, and may hold data.
PRIOR_ENDING = re.compile(r"priors?[_\d]*$|^tilt(_\d+)?$", re.IGNORECASE)
LIKELIHOOD_WORD = re.compile(r"likelihood|loglik", re.IGNORECASE)


def split_potentials(
    model: pm.Model, per_row: Collection[Variable], count: int, declared: Any
) -> tuple[list[Variable], list[Variable], list[Variable]]:
    """The potentials of the prior, of the likelihood by row, and of data that are baked in."""
    roles = _read_declared(model, declared)
    outcomes = {*model.observed_RVs, *(model.rvs_to_values[rv] for rv in model.observed_RVs)}
    outcomes |= reads(list(outcomes - {*model.observed_RVs})) & {*per_row}
    prior, by_row, baked = list[Variable](), list[Variable](), list[Variable]()
    for potential in model.potentials:
        graph = reads([potential], model.basic_RVs)
        # A tilted copy of a model remembers what its potentials were.
        role = roles.get(potential, getattr(potential.tag, "newhyp_role", None))
        if graph & outcomes:
            if role == PRIOR:
                raise NewhypError(
                    f"the Potential {potential.name!r} reads an outcome, so it is no prior. "
                    "Call it a likelihood, or write it with fixed numbers."
                )
            by_row.append(potential)
        elif (role or _role(model, potential, graph, per_row, count)) == PRIOR:
            prior.append(potential)
        else:
            (baked if graph.isdisjoint(per_row) else by_row).append(potential)
    return prior, by_row, baked


def _read_declared(model: pm.Model, declared: Any) -> dict[Variable, str]:
    known = {x.name.rpartition("::")[2]: x for x in model.potentials}
    known |= {x.name: x for x in model.potentials}
    if declared is None:
        return {}
    if not isinstance(declared, Mapping) or not all(
        isinstance(role, str) and role in (PRIOR, LIKELIHOOD) for role in declared.values()
    ):
        raise NewhypError(
            f"`potentials` must map names to 'prior' or 'likelihood', and is {declared!r}."
        )
    if unknown := [name for name in declared if name not in known]:
        raise NewhypError(
            f"`potentials` names {unknown[0]!r}, but the model's Potentials are "
            f"{[x.name for x in model.potentials]}. Use those names."
        )
    return {known[name]: role for name, role in declared.items()}


def _role(
    model: pm.Model,
    potential: Variable,
    graph: set[Variable],
    per_row: Collection[Variable],
    count: int,
) -> str:
    """What the graph says, or else the name. If they disagree, the user must say."""
    arrays = [values for x in graph if (values := _held_array(x)) is not None and values.size > 1]
    named = _named_role(potential.name.rpartition("::")[2], bool(arrays))
    shown = None
    if not graph.isdisjoint(per_row):
        one_term_a_row = potential.ndim or isinstance(op_of(potential), Sum)
        shown = LIKELIHOOD if one_term_a_row or not model.observed_RVs else None
    elif _is_constraint(potential) and all(len(values) != count for values in arrays):
        # A bound that came from the outcomes is a likelihood, and only its name can tell.
        shown = named or PRIOR
    if len(roles := {shown, named} - {None}) == 1:
        return str(roles.pop())
    doubt = (
        "is named as a prior, but has a term for each row, as a likelihood does"
        if roles
        else "could be part of the prior or of the likelihood"
    )
    raise NewhypError(
        f"the Potential {potential.name!r} {doubt}, and the evidence depends on which. Pass "
        f"`Hypothesis(model, potentials={{{potential.name!r}: 'prior'}})`, or 'likelihood' if it "
        "scores data or is the Jacobian of an outcome."
    )


def _named_role(name: str, may_hold_data: bool) -> str | None:
    prior = PRIOR_ENDING.search(name) or (PRIOR_WORD.search(name) and not may_hold_data)
    if not LIKELIHOOD_WORD.search(name):
        return PRIOR if prior else None
    return None if PRIOR_WORD.search(name) else LIKELIHOOD


def _held_array(variable: Variable) -> np.ndarray | None:
    if not isinstance(variable.type, TensorType):
        return None
    if isinstance(variable, SharedVariable):
        return np.asarray(variable.get_value(borrow=True))
    return variable.data if isinstance(variable, Constant) else None


def _is_constraint(potential: Variable) -> bool:
    """Whether a potential only rules values out."""
    op = op_of(potential)
    if isinstance(op, scalar.Switch):
        return all(_is_constraint(branch) for branch in potential.owner.inputs[1:])
    if isinstance(op, Sum | DimShuffle | scalar.Cast):
        return _is_constraint(potential.owner.inputs[0])
    if isinstance(op, scalar.Log):
        return _is_flag(potential.owner.inputs[0])
    return isinstance(potential, Constant) and bool(np.isin(potential.data, [0, -np.inf]).all())


def _is_flag(variable: Variable) -> bool:
    op = op_of(variable)
    if isinstance(op, scalar.Switch):
        return all(_is_flag(branch) for branch in variable.owner.inputs[1:])
    if isinstance(op, DimShuffle | scalar.Cast):
        return _is_flag(variable.owner.inputs[0])
    held = _held_array(variable)
    return variable.dtype == "bool" or (held is not None and bool(np.isin(held, [0, 1]).all()))


def unsummed(potential: Variable) -> Variable:
    """Its terms, if it is their sum."""
    summed = isinstance(op_of(potential), Sum) and not potential.ndim
    return potential.owner.inputs[0] if summed else potential
