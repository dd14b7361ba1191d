"""The likelihood of rows that lack some inputs, with those integrated out, as one graph.

A normal outcome stays normal, with the mean and variance that the unknown inputs give it. Any other
likelihood is summed over the levels of the unknown codes, and integrated over the unknown numbers
along the one direction in which they move it most. That is all there is to integrate where they
enter through one linear predictor.

The distribution of those inputs has itself been estimated. Its error is integrated out too, by
Laplace's method: a scoring step finds the means, probabilities and spread that suit these
parameters best, and the likelihood is taken again there. So a poor step cannot overstate it.

Arrays have the shape (nodes, levels, rows), and a vector's entries come before those.
"""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph import Variable

from pymc_newhyp.data.rows import Block, Rows, chunks
from pymc_newhyp.model.backend.graphs import rebuild
from pymc_newhyp.model.backend.program import Program
from pymc_newhyp.model.pymc.prior import Prior
from pymc_newhyp.model.pymc.structure import Structure

THREE_POINTS, THREE_WEIGHTS = np.sqrt(3) * np.array([-1, 0, 1]), np.array([1, 4, 1]) / 6
GRID, ZOOM = np.linspace(-3.5, 3.5, 11), np.linspace(-2.4, 2.4, 13)
LEAST_VARIANCE = 0.05
TINY = 1e-100


def given(structure: Structure, columns: Mapping[str, Any], count: int) -> dict[Variable, Variable]:
    """What to put for the likelihood's placeholders, for it to be of these rows."""
    known = {x: pt.as_tensor(columns[n]) for n, x in structure.inputs.items() if n in columns}
    return known | {structure.count: pt.constant(count, dtype="int64")}


def _first(values: np.ndarray) -> np.ndarray:
    """One value for each node."""
    return values[..., None, None]


def _log_sum(terms: Variable) -> tuple[Variable, Variable]:
    """The log of the sum of exponentials over the first axis, and each one's share."""
    top = disconnected_grad(terms.max(axis=0))
    scaled = pt.exp(terms - top)
    total = scaled.sum(axis=0)
    return top + pt.log(total), scaled / total


class _Rows:
    """A block's rows, at any values of their unknown numbers."""

    def __init__(self, structure: Structure, pointwise: Variable, block: Block) -> None:
        assert block.unknown and block.weights is not None
        self.structure, self.pointwise = structure, pointwise
        self.rows, self.unknown = block.rows, block.unknown
        self.shape = self.unknown.levels, len(self.unknown.features)
        self.weights = block.weights.reshape(self.shape).sum(axis=0)
        self.chances = block.weights.reshape(self.shape) / self.weights

    def of(self, columns: Mapping[str, Any], nodes: int) -> Variable:
        swaps = given(self.structure, columns, nodes * self.rows.count)
        return rebuild([self.pointwise], swaps)[0].reshape((nodes, *self.shape))

    def copies(self, normals: np.ndarray) -> Rows:
        """The rows once for each node, which `normals` has one to a line."""
        rows = self.rows.repeated(len(normals))
        return self.unknown.moved(rows, normals.repeat(self.rows.count, axis=0))

    def at(self, normals: np.ndarray) -> Variable:
        return self.of(self.copies(normals).columns, len(normals))

    def along(self, direction: Any, distances: Any, nodes: int) -> Variable:
        """At nodes that differ from row to row."""
        columns: dict[str, Any] = dict(self.rows.repeated(nodes).columns)
        for name, loadings in self.unknown.loadings.items():
            row_shape = loadings.shape[1:]
            values = pt.constant(self.rows.columns[name].reshape(1, *self.shape, *row_shape))
            for position, loading in enumerate(loadings):
                values += (
                    pt.shape_padright(direction[position] * distances, len(row_shape)) * loading
                )
            if name in self.unknown.bounds:
                values = pt.clip(values, *self.unknown.bounds[name])
            columns[name] = values.reshape((nodes * self.rows.count, *row_shape))
        return self.of(columns, nodes)


class _Normal:
    """A normal outcome, with all that its unknown inputs add to it as one standard normal.

    Attributes
    ----------
    mean, shrinkage
        For each row: the mean that it gives that normal, and the share of the variance that it
        takes away.
    """

    direction = np.ones((1, 1, 1))

    def __init__(self, rows: _Rows) -> None:
        size, outcome = rows.unknown.size, rows.structure.outcomes[0].column
        normals, weights = THREE_POINTS[:, None], THREE_WEIGHTS
        if size != 1:
            normals = (
                np.sqrt(size) * np.vstack([np.eye(size), -np.eye(size)])
                if size
                else np.zeros((1, 0))
            )
            weights = np.full(len(normals), 1 / len(normals))
        copies = rows.copies(normals)
        # The log likelihood is a parabola in the outcome, whose top and width three values give.
        step = float(np.ptp(copies.columns[outcome])) or 1.0
        outcomes = (copies.columns[outcome] + step * np.array([[-1], [0], [1]])).ravel()
        values = rows.of({**copies.repeated(3).columns, outcome: outcomes}, 3 * len(normals))
        values = values.reshape((3, len(normals) * rows.shape[0], rows.shape[1]))
        variances = step**2 / (2 * values[1] - values[0] - values[2])
        residuals = (values[0] - values[2]) / (2 * step) * variances
        shares = np.concatenate(_first(weights) * rows.chances)

        self.residual = (shares * residuals).sum(axis=0, keepdims=True)
        self.noise = (shares * variances).sum(axis=0, keepdims=True)
        # Pooled, since the examples are too few to show how it varies from row to row.
        spreads = (shares * (residuals - self.residual) ** 2).sum(axis=0)
        self.signal = spreads @ rows.weights / rows.weights.sum() + TINY
        self.shrinkage = self.signal / (self.signal + self.noise)
        self.mean = self.residual * self.shrinkage / pt.sqrt(self.signal)

    def over(self, mean: Variable, variance: Variable) -> Variable:
        """The log likelihood if that normal has another mean and variance."""
        total = self.noise + variance * self.signal
        misfit = (self.residual - pt.sqrt(self.signal) * mean) ** 2 / total
        return -(misfit + pt.log(2 * np.pi * total)) / 2


class _ThreePoints:
    """As `_Normal`, for each level, by Gauss-Hermite: a binary likelihood is never narrow.

    `log_integral` is each row's log likelihood at each level.
    """

    points, weights = THREE_POINTS, THREE_WEIGHTS

    def __init__(self, rows: _Rows) -> None:
        self.rows, size, points = rows, rows.unknown.size, _first(self.points)
        if size == 1:
            self.direction, values = np.ones((1, 1, 1)), rows.at(self.points[:, None])
        else:
            sides = rows.at(1e-3 * np.vstack([np.eye(size), -np.eye(size)]))
            slopes = sides[:size] - sides[size:] + TINY
            self.direction = slopes / pt.sqrt((slopes**2).sum(axis=0))
            values = rows.along(self.direction, points, len(points))
        self.log_integral, shares = _log_sum(values + _first(np.log(self.weights)))
        self.mean = (shares * points).sum(axis=0)
        self.shrinkage = 1 - (shares * points**2).sum(axis=0) + self.mean**2

    def over(self, mean: Variable, variance: Variable) -> Variable:
        points = mean + pt.sqrt(variance) * _first(self.points)
        values = self.rows.along(self.direction, points, len(self.points))
        return _log_sum(values + _first(np.log(self.weights)))[0]


class _Zoom(_ThreePoints):
    """A grid, and then nodes that crowd where that has found each row's likelihood."""

    points, weights = GRID, np.exp(-(GRID**2) / 2) / np.exp(-(GRID**2) / 2).sum()

    def over(self, mean: Variable, variance: Variable) -> Variable:
        left, blur = pt.maximum(1 - self.shrinkage, 0), (GRID[1] - GRID[0]) ** 2 / 12
        width = pt.sqrt(left * (1 + pt.minimum(left, 1) * (variance - 1)) + blur)
        points = self.mean + left * mean + width * _first(np.sinh(ZOOM))
        steps = _first(np.log(np.cosh(ZOOM) * (ZOOM[1] - ZOOM[0]) / np.sqrt(2 * np.pi)))
        terms = self.rows.along(self.direction, points, len(ZOOM)) + steps
        terms -= (points - mean) ** 2 / (2 * variance)
        return _log_sum(terms)[0] + pt.log(width) - pt.log(variance) / 2


RULES: dict[str, Any] = {"normal": _Normal, "three points": _ThreePoints, "zoom": _Zoom}


def marginal_log_likelihood(structure: Structure, pointwise: Variable, block: Block) -> Variable:
    """Of a block with `unknown` inputs, from the graph of each row's log likelihood."""
    rows = _Rows(structure, pointwise, block)
    unknown, weights, chances, count = rows.unknown, rows.weights, rows.chances, rows.weights.sum()
    coded = unknown.levels > 1 and unknown.rule != "normal"
    rule = RULES[unknown.rule](rows) if unknown.size or not coded else None

    # What the rows say of their unknown inputs, if those are distributed as estimated.
    shares, told = np.ones((1, 1)), pt.constant(0.0, dtype="float64")
    if coded:
        by_level = rule.log_integral if rule else rows.at(np.zeros((1, 0)))[0]
        shares = _log_sum(by_level + np.log(chances))[1]
        told = ((shares - chances) ** 2 / chances).sum(axis=0) @ weights / count
    if rule:
        means = (rule.direction * (shares * rule.mean)).sum(axis=1)
        shrinkage = (shares * (rule.shrinkage - rule.mean**2)).sum(axis=0) + (means**2).sum(axis=0)
        signal = pt.maximum(shrinkage @ weights / count, 0)
        told += signal
    precisions = 1 + told * unknown.ratios
    total = -pt.log(precisions).sum() / 2

    def step(scores: Variable) -> Variable:
        nonlocal total
        errors = scores @ (weights[:, None] * unknown.features) / precisions
        total -= (errors**2).sum() / 2
        return errors @ unknown.features.T

    if rule:
        shifts = step(means)
        excess = ((means - signal * shifts) ** 2).sum(axis=0) @ weights - count * signal
        certainty = count * signal**2 + unknown.df
        variance = pt.maximum(1 + excess / certainty, LEAST_VARIANCE)
        total -= unknown.df * (pt.log(variance) + 1 / variance - 1) / 2
        total -= pt.log(certainty / unknown.df) / 2
        by_level = rule.over((rule.direction * shifts[:, None]).sum(axis=0), variance)
    if not coded:
        return total + by_level[0] @ weights
    scales = np.sqrt(chances @ weights / count)[:, None]
    logits = np.log(chances) + step((shares - chances) / scales) / scales
    return total + (_log_sum(by_level + logits)[0] - _log_sum(logits)[0]) @ weights


class Marginal:
    """`marginal_log_likelihood` and its gradient at many points, `chunk` values at a time."""

    def __init__(
        self, structure: Structure, prior: Prior, pointwise: Variable, block: Block, chunk: int
    ) -> None:
        assert block.unknown
        self.prior, self.graph = prior, marginal_log_likelihood(structure, pointwise, block)
        self.width, self.chunk = len(block.unknown.features) * block.unknown.cost, 2 * chunk

    @cached_property
    def _value(self) -> Program:
        return Program([self.graph], self.prior.free, [])

    @cached_property
    def _gradient(self) -> Program:
        slopes = pytensor.grad(self.graph, self.prior.free, disconnected_inputs="ignore")
        return Program([self.graph, *slopes], self.prior.free, [])

    def _run(self, program: Program, points: np.ndarray, shapes: list[Any]) -> list[np.ndarray]:
        parts = [points[some] for some in chunks(max(len(points), 1), self.width, self.chunk)]
        found = [program.where_defined(len(x), self.prior.split(x), [], shapes) for x in parts]
        return [np.concatenate(outputs) for outputs in zip(*found, strict=True)]

    def value(self, points: np.ndarray) -> np.ndarray:
        return self._run(self._value, points, [()])[0]

    def gradient(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        shapes = [(), *(parameter.free_shape for parameter in self.prior.parameters)]
        value, *slopes = self._run(self._gradient, points, shapes)
        return value, self.prior.flatten(slopes, len(points))
