"""Variables whose entries depend on each other: a term for each entry, and how they go on."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions import timeseries
from pymc.distributions.custom import CustomSymbolicDistRV
from pytensor.graph import Variable
from pytensor.scalar import basic as scalar
from pytensor.scan.op import Scan
from pytensor.tensor.extra_ops import CumOp
from pytensor.tensor.math import Sum

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.backend.drawing import Drawer
from pymc_newhyp.model.backend.graphs import log_density, op_of, reads, rebuild
from pymc_newhyp.model.backend.program import Program
from pymc_newhyp.model.backend.stability import stabilise

SERIES = (
    timeseries.RandomWalkRV
    | timeseries.AutoRegressiveRV
    | timeseries.GARCH11RV
    | timeseries.EulerMaruyamaRV
)
# These of `pymc_extras.statespace` draw each step from its filter's forecast.
FILTERS = "KalmanFilterRV", "InnovationsStateSpaceRV", "StationaryVARRV"


class CannotContinue(NewhypError):
    """There is no way to draw some entries of a variable given the others."""


def one_step_ahead(variable: Variable) -> Variable:
    """A state-space model as the normal forecast of each row. Any other stays as it is."""
    op = variable.owner.op
    if type(op).__name__ not in FILTERS:
        return variable
    inputs = dict(zip(op.inner_inputs, variable.owner.inputs, strict=True))
    return rebuild([op.inner_outputs[variable.index]], inputs)[0]


def is_series(variable: Variable) -> bool:
    op = op_of(variable)
    if isinstance(op, CustomSymbolicDistRV):
        return any(isinstance(op_of(x), Scan | CumOp) for x in reads(op.inner_outputs))
    return isinstance(op, SERIES)


def step_terms(distribution: Variable, value: Variable) -> Variable | None:
    """A series's log density of each step given those before, along the last axis."""
    op, density = op_of(distribution), log_density(distribution, value)
    if not op.ndim_supp:
        return density
    joint_start = isinstance(op, timeseries.AutoRegressiveRV) and (
        op.ar_order > 1 and op_of(distribution.owner.inputs[2]).ndim_supp
    )
    return _unsummed(density) if isinstance(op, SERIES) and not joint_start else None


def _unsummed(density: Variable) -> Variable:
    """PyMC writes it as the start's density plus a sum over the steps."""
    op = op_of(density)
    if isinstance(op, scalar.Add):
        return pt.concatenate([_unsummed(x) for x in density.owner.inputs], axis=-1)
    if isinstance(op, Sum):
        return pt.moveaxis(density.owner.inputs[0], op.axis[0] if op.axis else 0, -1)
    return density[..., None]


def normal_terms(distribution: Variable, value: Variable, order: np.ndarray) -> Variable:
    """A multivariate normal's log density of each entry in `order`, given those before it."""
    mean, covariance = op_of(distribution).dist_params(distribution.owner)
    if np.any(np.diff(order) < 0):
        mean, covariance, value = mean[order], covariance[order][:, order], value[order]
    factor = pt.linalg.cholesky(covariance)
    white = pt.linalg.solve_triangular(factor, value - mean, lower=True, b_ndim=1)
    return -(white**2 + np.log(2 * np.pi)) / 2 - pt.log(pt.diagonal(factor))


class Sequel:
    """Draws some entries of a variable, given its other entries and its `parents`."""

    def __init__(
        self, name: str, distribution: Variable, parents: Sequence[Variable], shape: Sequence[int]
    ) -> None:
        self.name, self.distribution, self.parents = name, distribution, list(parents)
        self.op, self.shape = op_of(distribution), tuple(shape)

    def __call__(
        self,
        values: np.ndarray,
        wanted: np.ndarray,
        parents: Sequence[np.ndarray],
        rng: np.random.Generator,
    ) -> np.ndarray:
        """`values`, which has draws on its first axis, with the `wanted` entries drawn."""
        support = tuple(range(-getattr(self.op, "ndim_supp", 0), 0))
        apart = np.array_equal(wanted.any(axis=support), wanted.all(axis=support))
        if wanted.all() or (apart and not is_series(self.distribution)):
            return np.where(wanted, self._drawer(values.shape, parents, [], rng), values)
        if isinstance(self.op, pm.MvNormal) and wanted.ndim == 1:
            return self._normal(values, wanted, parents, rng)
        if not is_series(self.distribution):
            raise CannotContinue(f"some entries of {self.name!r} cannot be drawn given the others")
        time = -max(self.op.ndim_supp, 1)
        flags, values = np.moveaxis(wanted, time, 0), values.copy()
        steps = np.moveaxis(values, time, 0)
        if not np.all(flags[1:] >= flags[:-1]) or flags[0].any():
            raise CannotContinue(f"the new entries of {self.name!r} do not come after the others")
        if isinstance(self.op, timeseries.RandomWalkRV):
            walk = np.moveaxis(self._drawer(values.shape, parents, [], rng), time, 0)
        for now in np.flatnonzero(flags.reshape(len(flags), -1).any(axis=1)):
            if isinstance(self.op, timeseries.RandomWalkRV):
                drawn = steps[now - 1] + walk[now] - walk[now - 1]
            else:
                drawn = self._normal_step(values, int(now), parents, rng)
            steps[now] = np.where(flags[now], drawn, steps[now])
        return values

    @cached_property
    def _drawer(self) -> Drawer:
        return Drawer(self.distribution, self.parents)

    @cached_property
    def _moments(self) -> Program:
        return Program(self.op.dist_params(self.distribution.owner), self.parents, [])

    def _normal(
        self, values: np.ndarray, wanted: np.ndarray, parents: Any, rng: np.random.Generator
    ) -> np.ndarray:
        order, known = np.argsort(wanted, kind="stable"), np.count_nonzero(~wanted)
        values = values.copy()
        for some in np.array_split(np.arange(len(values)), 1 + values.size * len(order) // 2**21):
            mean, covariance = self._moments(len(some), [x[some] for x in parents])
            mean = np.broadcast_to(mean, (len(some), len(order)))[:, order]
            try:
                factor = np.linalg.cholesky(covariance[:, order[:, None], order])
            except np.linalg.LinAlgError:
                raise CannotContinue(f"the covariance of {self.name!r} is singular") from None
            white = rng.standard_normal((*mean.shape, 1))
            gaps = values[some][:, order[:known], None] - mean[:, :known, None]
            white[:, :known] = np.linalg.solve(factor[:, :known, :known], gaps)
            drawn = mean[:, known:] + (factor[:, known:] @ white)[..., 0]
            values[some[:, None], order[known:]] = drawn
        return values

    @cached_property
    def _terms(self) -> Program:
        value = pt.tensor(dtype=self.distribution.dtype, shape=self.shape)
        terms = step_terms(self.distribution, value)
        if terms is None or terms.ndim != value.ndim or "float" not in value.dtype:
            raise CannotContinue(f"the steps of {self.name!r} are not normal")
        return Program(stabilise([terms]), [value, *self.parents], [])

    def _normal_step(
        self, values: np.ndarray, now: int, parents: Any, rng: np.random.Generator
    ) -> np.ndarray:
        """A normal step's log density is a parabola, whose top and width three values give."""
        last = values[..., now - 1]
        reach = np.ptp(values[..., :now], axis=-1) + 1e-3 * np.abs(last) + 1e-100
        found = []
        for side in (-1, 0, 1, 2.5):
            values[..., now] = last + side * reach
            found.append(self._terms(len(values), [values, *parents])[0][..., now])
        low, middle, high, far = found
        with np.errstate(all="ignore"):
            bend = 2 * middle - low - high
            top = (high - low) / 2 / bend
            expected = middle + bend * (top**2 - (2.5 - top) ** 2) / 2
            if np.mean(~np.isclose(far, expected, 1e-6, 1e-6)) > 0.01:
                raise CannotContinue(f"the steps of {self.name!r} are not normal")
            return last + reach * (top + rng.standard_normal(last.shape) / np.sqrt(bend))
