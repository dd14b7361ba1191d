"""Copies of a PyMC model, with or without a tilt as a Potential."""

import warnings
from collections.abc import Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import clone_model

from pymc_newhyp.data.rows import Block
from pymc_newhyp.model.backend.graphs import rebuild
from pymc_newhyp.model.pymc.potentials import PRIOR
from pymc_newhyp.model.pymc.structure import Structure


def copy_model(model: pm.Model) -> pm.Model:
    """A copy with containers of its own. PyMC's refuses a model with an `initval`."""
    bare = object.__new__(type(model))
    vars(bare).update(vars(model))
    bare.rvs_to_initial_values = dict.fromkeys(model.rvs_to_initial_values)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Detected variables likely created by GP objects")
        clone = clone_model(bare)
    for variable, value in model.rvs_to_initial_values.items():
        clone.rvs_to_initial_values[clone[variable.name]] = value
    return clone


def with_tilt(
    model: pm.Model,
    structure: Structure,
    blocks: Sequence[Block],
    strengths: np.ndarray,
    log_factors: np.ndarray,
) -> pm.Model:
    """A copy of `model` with the Potential `logsumexp(log_factors + strengths * L)`.

    `L` is the log likelihood of `blocks`, whose rows are constants that `set_data` cannot reach.
    """
    tilted = copy_model(model)
    parameters = {p.value: tilted[p.name] for p in structure.parameters if p.kind != "hidden"}
    expected = pt.constant(0.0, dtype="float64")
    for block in blocks:
        rows = {
            argument: pt.constant(value)
            for argument, value in zip(
                structure.arguments, structure.values(block.rows), strict=True
            )
            if value is not None
        }
        (pointwise,) = rebuild([structure.log_likelihood], parameters | rows)
        expected += (pointwise * block.row_weights).sum()
    # Zero times an `L` of minus infinity is no tilt, not NaN.
    terms = [
        factor + strength * expected if strength else pt.constant(factor)
        for strength, factor in zip(strengths, log_factors, strict=True)
    ]
    earlier = sum(name.startswith("tilt") for name in tilted.named_vars)
    name = f"tilt_{earlier + 1}" if "tilt" in tilted.named_vars else "tilt"
    pm.Potential(name, pt.logsumexp(pt.stack(terms)) if terms[1:] else terms[0], model=tilted)
    for potential in tilted.potentials:
        potential.tag.newhyp_role = structure.roles.get(potential.name, PRIOR)
    return tilted
