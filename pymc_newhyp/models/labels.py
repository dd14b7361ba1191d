"""Mixtures whose components can swap labels have K! equal modes; sorting leaves one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.logprob.transforms import LogTransform

from pymc_newhyp.models.checks import agree
from pymc_newhyp.models.graphs import op_of
from pymc_newhyp.models.prior import Parameter, Prior
from pymc_newhyp.models.structure import Structure


@dataclass(frozen=True)
class Labels:
    """`count` exchangeable components, put in order by the parameter at position `key`."""

    count: int
    key: int

    def permuted(self, values: Sequence[np.ndarray], order: np.ndarray) -> list[np.ndarray]:
        """Draws of each parameter, relabelled by `order`, which has one row for each draw."""
        return [
            np.take_along_axis(value, order.reshape(*order.shape, *[1] * (value.ndim - 2)), 1)
            if value.shape[1:2] == (self.count,)
            else value
            for value in values
        ]

    def sort(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.permuted(values, np.argsort(values[self.key]))

    def hold(
        self, log_density: Callable[[list[np.ndarray]], np.ndarray], values: list[np.ndarray]
    ) -> bool:
        """Whether a swap and a rotation, which generate all relabellings, change nothing."""
        labels, original = np.arange(self.count), log_density(values)
        orders = [np.r_[1, 0, labels[2:]], np.roll(labels, 1)]
        return all(
            agree(original, log_density(self.permuted(values, order[None]))) for order in orders
        )


class SortedPrior(Prior):
    """A prior folded onto the one labelling that is in order."""

    def __init__(self, prior: Prior, labels: Labels) -> None:
        parameters = list(prior.parameters)
        parameters[labels.key] = parameters[labels.key].sorted()
        folding = pt.constant(math.lgamma(labels.count + 1), dtype="float64")
        super().__init__(parameters, [*prior.potentials, folding])
        self.normalised, self.unsorted, self.labels = prior.normalised, prior, labels

    def draw_natural(self, draws: int, rng: np.random.Generator) -> list[np.ndarray]:
        return self.unsorted.draw_natural(draws, rng)

    def to_points(
        self, values: Sequence[np.ndarray], draws: int, rng: np.random.Generator
    ) -> np.ndarray:
        return super().to_points(self.labels.sort(values), draws, rng)


def possible_labels(structure: Structure) -> Labels | None:
    """The labels of the model's mixture, if it has one that is not in order already."""
    mixture = any(isinstance(op_of(d), pm.Mixture) for d in structure.distributions)
    if not mixture or any(parameter.ordered for parameter in structure.parameters):
        return None
    keys = [
        (p.transform is not None, i) for i, p in enumerate(structure.parameters) if _sortable(p)
    ]
    if not keys:
        return None
    key = min(keys)[1]
    return Labels(structure.parameters[key].shape[0], key)


def _sortable(parameter: Parameter) -> bool:
    monotone = parameter.transform is None or isinstance(parameter.transform, LogTransform)
    vector = len(parameter.shape) == 1 and parameter.shape[0] > 1
    return monotone and vector and not parameter.discrete
