"""The change of coordinates from a centred hierarchy to a non-centred one.

Where a prior's scale is itself a parameter, the density narrows into a funnel as the scale
shrinks, and samplers miss the neck. Written as `location + scale * offset`, it has none.
"""

from functools import cached_property

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pytensor.graph import Variable

from pymc_newhyp.model.backend.graphs import op_of, reads, rebuild
from pymc_newhyp.model.backend.program import Program
from pymc_newhyp.model.backend.stability import stabilise
from pymc_newhyp.model.pymc.parameters import Parameter
from pymc_newhyp.model.pymc.prior import Prior

LOCATION_SCALE = (pm.Normal, pm.StudentT, pm.Laplace, pm.Cauchy, pm.Logistic)
SMALL_VARIABLE = 10


def _location_and_scale(parameter: Parameter) -> tuple[Variable, Variable] | None:
    op, node = op_of(parameter.distribution), parameter.distribution.owner
    if parameter.kind == "joint":
        return None
    if isinstance(op, pm.ZeroSumNormal) and not parameter.cuts_support:
        return pt.constant(0.0), op.dist_params(node)[0]
    if parameter.transform is None and isinstance(op, LOCATION_SCALE):
        return tuple(op.dist_params(node)[-2:])
    if parameter.transform is None and isinstance(op, pm.MvNormal):
        mean, covariance = op.dist_params(node)
        return mean, pt.linalg.cholesky(covariance)
    return None


class Hierarchy:
    """Maps between a prior's points and their non-centred `offsets`.

    It is `centred` if these differ, and has a `funnel` if the likelihood does not read some scale.
    """

    def __init__(self, prior: Prior, log_likelihood: Variable) -> None:
        self.prior = prior
        self.offsets = [free.type() for free in prior.free]
        self.decentred, self.log_jacobian = [], pt.constant(0.0)
        recentred: dict[Variable, Variable] = {}
        self.centred = self.funnel = False
        for parameter, free, offset in zip(prior.parameters, prior.free, self.offsets, strict=True):
            parts = _location_and_scale(parameter)
            if parts is None or reads([parts[1]]).isdisjoint(prior.values):
                self.decentred.append(free)
                recentred[free] = offset
                continue
            self.centred = True
            self.funnel |= not reads([parts[1]]) & set(prior.values) <= reads([log_likelihood])
            location, scale = prior.on_free(parts)
            if isinstance(op_of(parameter.distribution), pm.MvNormal):
                solved = pt.linalg.solve_triangular(scale, free - location, lower=True, b_ndim=1)
                spread = (scale * offset[..., None, :]).sum(-1)
                scale = pt.diagonal(scale, axis1=-2, axis2=-1)
            else:
                solved, spread = (free - location) / scale, scale * offset
            self.decentred.append(solved)
            point, volume = rebuild(
                [location + spread, pt.broadcast_to(pt.log(scale), parameter.free_shape).sum()],
                recentred,
            )
            recentred[free] = pt.specify_shape(point, parameter.free_shape)
            self.log_jacobian += volume
        self.recentred = list(recentred.values())
        # Coordinates that may be the log of a scale.
        self.scales = np.array(
            [
                index
                for parameter, where in zip(prior.parameters, prior.slices, strict=True)
                if parameter.transform is not None and where.stop - where.start <= SMALL_VARIABLE
                for index in range(where.start, where.stop)
            ],
            dtype=int,
        )

    @cached_property
    def _programs(self) -> tuple[Program, Program, Program]:
        slopes = [free.type() for free in self.prior.free]
        *points, log_jacobian = stabilise([*self.recentred, self.log_jacobian])
        linear = sum(((g * x).sum() for g, x in zip(slopes, points, strict=True)), log_jacobian)
        pulled = pytensor.grad(linear, self.offsets, disconnected_inputs="ignore")
        return (
            Program(stabilise(self.decentred), self.prior.free, []),
            Program([*points, log_jacobian], self.offsets, []),
            Program(stabilise(pulled), [*self.offsets, *slopes], []),
        )

    def decentre(self, points: np.ndarray) -> np.ndarray:
        if not self.centred:
            return points
        parts = self._programs[0](len(points), self.prior.split(points))
        return self.prior.flatten(parts, len(points))

    def recentre(self, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The points, and the log Jacobian of the map to them."""
        if not self.centred:
            return offsets, np.zeros(len(offsets))
        *parts, log_jacobian = self._programs[1](len(offsets), self.prior.split(offsets))
        return self.prior.flatten(parts, len(offsets)), log_jacobian

    def pull_back(self, offsets: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The gradient of a log density of offsets, from its gradient at their points."""
        if not self.centred:
            return gradient
        inputs = [*self.prior.split(offsets), *self.prior.split(gradient)]
        return self.prior.flatten(self._programs[2](len(offsets), inputs), len(offsets))
