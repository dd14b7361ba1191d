"""Copies of a PyMC model, with or without a tilt as a Potential."""

import warnings
from collections.abc import Sequence
from functools import cache
from itertools import chain

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.model.fgraph import clone_model
from pytensor.graph import Variable

from pymc_newhyp.data.rows import Block, Rows, Unknown
from pymc_newhyp.model.backend.graphs import rebuild
from pymc_newhyp.model.pymc.marginal import given, marginal_log_likelihood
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
    components: Sequence[Sequence[Block]],
    log_factors: np.ndarray,
) -> pm.Model:
    """A copy of `model` with the Potential `logsumexp(log_factors + L)`.

    `L` has the log likelihood of each component's blocks, whose rows are constants that `set_data`
    cannot reach.
    """
    tilted = copy_model(model)
    parameters = {p.value: tilted[p.name] for p in structure.parameters if p.kind != "hidden"}
    (pointwise,) = rebuild([structure.log_likelihood], parameters)

    @cache
    def graph(rows: Rows, unknown: Unknown | None) -> Variable:
        block = next(x for x in chain(*components) if (x.rows, x.unknown) == (rows, unknown))
        if unknown:
            return marginal_log_likelihood(structure, pointwise, block)
        (values,) = rebuild([pointwise], given(structure, rows.columns, rows.count))
        return (values if block.weights is None else values * block.weights).sum()

    # Zero times minus infinity is no tilt, not NaN.
    terms = [
        sum(
            (x.power * graph(x.rows, x.unknown) for x in blocks if x.power),
            pt.constant(factor, dtype="float64"),
        )
        for blocks, factor in zip(components, log_factors, strict=True)
    ]
    earlier = sum(name.startswith("tilt") for name in tilted.named_vars)
    name = f"tilt_{earlier + 1}" if "tilt" in tilted.named_vars else "tilt"
    pm.Potential(name, pt.logsumexp(pt.stack(terms)) if terms[1:] else terms[0], model=tilted)
    for potential in tilted.potentials:
        potential.tag.newhyp_role = structure.roles.get(potential.name, PRIOR)
    return tilted
