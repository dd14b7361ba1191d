"""Point masses in continuous variables. A mass and a density are in different units."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.scalar import basic as scalar
from pytensor.tensor import TensorType
from pytensor.tensor.random.op import RNGConsumerOp

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.backend.graphs import log_density, op_of, reads, rebuild
from pymc_newhyp.model.backend.private import is_hurdle
from pymc_newhyp.model.backend.program import evaluate

# Operations that can send a range of values to one.
FLATTENING = (
    scalar.Clip
    | scalar.Switch
    | scalar.Maximum
    | scalar.Minimum
    | scalar.Floor
    | scalar.Ceil
    | scalar.RoundHalfToEven
    | scalar.RoundHalfAwayFromZero
)
# Steps away from an outcome, relative to its size, and a second one just beyond.
NUDGE, FURTHER = 1e-6, 1.001
EXTREMES = (-1e30, 1e-30, 1e30)


def has_point_masses(variable: Variable) -> bool:
    """Whether the graph that draws a continuous variable can give one value a probability."""
    op = op_of(variable)
    if isinstance(op, DiracDeltaRV | CensoredRV):
        return True
    if not variable.dtype.startswith("float"):
        return False
    if isinstance(op, pm.Mixture) or is_hurdle(op):
        return any(map(has_point_masses, variable.owner.inputs[2:]))
    if not isinstance(op, CustomSymbolicDistRV):
        return False
    inner = [x for x in reads([op.inner_outputs[variable.index]]) if isinstance(x.type, TensorType)]
    drawn = {x for x in inner if isinstance(op_of(x), RNGConsumerOp)}
    return any("int" in x.dtype or has_point_masses(x) for x in drawn) or any(
        isinstance(op_of(x), FLATTENING) and reads([x]) & drawn for x in inner
    )


def outcome_log_density(distribution: Variable, value: Variable) -> Variable:
    """`pm.logp`, except that at a mixture's point mass, the densities add nothing.

    PyMC adds them, which makes the likelihood depend on the outcome's units.
    """
    if not adds_density_to_mass(distribution):
        return log_density(distribution, value)
    _, weights, *components = distribution.owner.inputs
    at_any = at_mass(distribution, value)
    terms = [
        pt.switch(at_any & ~at_mass(part, value), -np.inf, outcome_log_density(part, value))
        for part in components
    ]
    return pt.logsumexp(pt.log(weights) + pt.stack(pt.broadcast_arrays(*terms), axis=-1), axis=-1)


def adds_density_to_mass(distribution: Variable) -> bool:
    listed = isinstance(op_of(distribution), pm.Mixture) and len(distribution.owner.inputs) > 3
    return listed and has_point_masses(distribution)


def at_mass(distribution: Variable, value: Variable) -> Variable:
    """Whether each value is at a point mass that the distribution's form shows."""
    op, inputs = op_of(distribution), distribution.owner.inputs
    if isinstance(op, pm.Mixture) or is_hurdle(op):
        return reduce(pt.or_, [at_mass(part, value) for part in inputs[2:]])
    points = {DiracDeltaRV: inputs[-1:], CensoredRV: inputs[-2:]}.get(type(op), [])
    return reduce(pt.or_, [pt.eq(value, point) for point in points], pt.neq(value, value))


def are_masses(score: Callable[[np.ndarray], np.ndarray], values: np.ndarray) -> np.ndarray:
    """Which of `values` get a probability, and not a density, from a likelihood written anyhow.

    `score` gives the log likelihood of each value, at a few parameter values on its first axis.
    A mass stands apart from the density on both sides of it, or on a side where the likelihood
    does not fall off: a flat one, or a tail probability, which rises to one.
    """
    sizes = np.abs(values[values != 0])
    steps = NUDGE * np.where(values == 0, np.median(sizes) if len(sizes) else 1, np.abs(values))
    own, apart, flat = score(values), [], []
    with np.errstate(invalid="ignore"):
        for side in (-1, 1):
            near, next_ = (score(values + side * steps * x) for x in (1, FURTHER))
            smooth = 3 / (FURTHER - 1) * np.abs(next_ - near) + 1e-6 * (1 + np.abs(own))
            apart.append(~(np.abs(near - own) <= smooth))
            flat.append((near == own) & (score(np.full(values.shape, side * 1e30)) == own))
        sure = [np.abs(score(np.full(values.shape, x))) < 1e-9 for x in EXTREMES]
    valid = np.isfinite(own)
    # An exponential density of rate one is one at zero too, but only for that rate.
    varies = (own != own[:1]).any(axis=0)
    signs = [apart[0] & apart[1], *flat, *(varies & at_extreme for at_extreme in sure)]
    return np.any([2 * (sign & valid).sum(axis=0) > valid.sum(axis=0) for sign in signs], axis=0)


def refuse_written_point_mass(name: str, distribution: Variable, value: Variable) -> None:
    """A `logp` can single out a value, but nothing in it says how to draw that value."""
    density = log_density(distribution, value).sum()
    compared = [
        x
        for test in reads([density])
        if isinstance(op_of(test), scalar.EQ | scalar.NEQ)
        for x in graph_inputs(test.owner.inputs)
        if isinstance(x, Constant) and np.size(x.data) == 1 and value in reads([test])
    ]
    parents = {
        x: pt.constant(np.full(x.type.shape, 0.5).astype(x.dtype))
        for x in graph_inputs([density])
        if isinstance(x.type, TensorType) and not isinstance(x, Constant)
    }

    def score(at: np.ndarray) -> np.ndarray:
        filled = [pt.constant(np.full(value.type.shape, x, value.dtype)) for x in at]
        return np.array([evaluate([rebuild([density], parents | {value: x})[0] for x in filled])])

    points = np.unique([x.data.item() for x in compared]).astype(float)
    points = points[np.isfinite(points)]
    if (
        value.dtype.startswith("float")
        and len(points)
        and (found := are_masses(score, points)).any()
    ):
        raise NewhypError(
            f"the `logp` of {name!r} puts a point mass at {points[found][0]:g}, which no sampler "
            "can land on. Write the prior as a pm.Mixture with a pm.DiracDelta, or multiply a "
            "continuous variable by a pm.Bernoulli."
        )
