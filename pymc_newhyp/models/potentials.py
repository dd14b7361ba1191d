"""Tell the potentials that belong to the prior from those that belong to the likelihood."""

import re
from collections.abc import Collection

import numpy as np
import pymc as pm
from pytensor.compile import SharedVariable
from pytensor.graph import Constant, Variable
from pytensor.scalar import basic as scalar
from pytensor.scalar import math as special
from pytensor.tensor import TensorType
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.math import Sum

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.models.graphs import op_of, reads

PRIOR_NAME = re.compile(r"priors?(?![a-z])|^tilt(_\d+)?$", re.IGNORECASE)
LIKELIHOOD_NAME = re.compile(r"likelihood|loglik", re.IGNORECASE)
TAIL_FUNCTIONS = (special.Erf, special.Erfc, special.Erfcx, special.GammaInc, special.GammaIncC)


def split_potentials(
    model: pm.Model, per_row: Collection[Variable]
) -> tuple[list[Variable], list[Variable], list[Variable]]:
    """The potentials of the prior, of the likelihood by row, and of data that are baked in."""
    prior, by_row, baked = [], [], []
    for potential in model.potentials:
        name = potential.name.rpartition("::")[2]
        graph = reads([potential], model.basic_RVs)
        if PRIOR_NAME.search(name):
            prior.append(potential)
        elif graph & {*per_row, *model.observed_RVs}:
            by_row.append(potential)
        elif LIKELIHOOD_NAME.search(name):
            baked.append(potential)
        elif _is_constraint(potential) or not _may_hold_data(model, graph):
            prior.append(potential)
        else:
            raise NewhypError(
                f"the Potential {potential.name!r} could be part of the prior or a likelihood "
                "of data that are not by row, and the evidence differs. Name it "
                f"'{name}_prior' or '{name}_likelihood', or use pm.Censored for censoring."
            )
    return prior, by_row, baked


def _is_constraint(potential: Variable) -> bool:
    """Whether a potential only rules values out."""
    op = op_of(potential)
    if isinstance(op, scalar.Switch):
        return all(_is_constraint(branch) for branch in potential.owner.inputs[1:])
    if isinstance(op, Sum | DimShuffle | scalar.Cast):
        return _is_constraint(potential.owner.inputs[0])
    if isinstance(op, scalar.Log):
        (truth,) = potential.owner.inputs
        return not truth.dtype.startswith("float") or isinstance(op_of(truth), scalar.Switch)
    return isinstance(potential, Constant) and bool(np.isin(potential.data, [0, -np.inf]).all())


def _may_hold_data(model: pm.Model, graph: set[Variable]) -> bool:
    """Whether a potential reads an array, a tail probability, or all that the outcomes read."""
    for variable in graph:
        if isinstance(op_of(variable), TAIL_FUNCTIONS):
            return True
        if isinstance(variable, Constant | SharedVariable) and isinstance(
            variable.type, TensorType
        ):
            values = variable.data if isinstance(variable, Constant) else variable.get_value()
            if np.size(values) > 1:
                return True
    return reads(model.observed_RVs, model.free_RVs) & set(model.free_RVs) <= graph
