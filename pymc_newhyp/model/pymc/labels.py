"""Mixtures whose components can swap labels have K! equal modes; sorting leaves one."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import pytensor.tensor as pt
from pymc.logprob.transforms import LogTransform
from pytensor.graph import Variable
from pytensor.graph.traversal import toposort
from pytensor.tensor.special import LogAddExp, LogSumExp

from pymc_newhyp.model.backend.graphs import reads
from pymc_newhyp.model.pymc.checks import agree
from pymc_newhyp.model.pymc.parameters import Parameter
from pymc_newhyp.model.pymc.prior import Prior
from pymc_newhyp.model.pymc.structure import Structure


@dataclass(frozen=True)
class Labels:
    """`count` exchangeable components, put in order by the parameter at position `key`.

    Of two components, the first may have a `share` that is one number, or the logit of one.
    """

    count: int
    key: int
    share: int | None = None
    is_logit: bool = False

    def permuted(self, values: Sequence[np.ndarray], order: np.ndarray) -> list[np.ndarray]:
        """Draws of each parameter, relabelled by `order`, which has one row for each draw."""
        relabelled = [
            np.take_along_axis(value, order.reshape(*order.shape, *[1] * (value.ndim - 2)), 1)
            if value.shape[1:2] == (self.count,)
            else value
            for value in values
        ]
        if self.share is not None:
            own = values[self.share]
            relabelled[self.share] = np.where(order[:, 0], (not self.is_logit) - own, own)
        return relabelled

    def sort(self, values: Sequence[np.ndarray]) -> list[np.ndarray]:
        return self.permuted(values, np.argsort(values[self.key]))

    def hold(
        self, log_density: Callable[[list[np.ndarray]], np.ndarray], values: list[np.ndarray]
    ) -> bool:
        """Whether a swap and a rotation, which generate all relabellings, change nothing."""
        labels, original = np.arange(self.count), log_density(values)
        orders = [np.r_[1, 0, labels[2:]], np.roll(labels, 1)]
        relabelled = [log_density(self.permuted(values, order[None])) for order in orders]
        return all(agree(original, x) and np.isfinite(original + x).any() for x in relabelled)


class SortedPrior(Prior):
    """A prior folded onto the one labelling that is in order."""

    def __init__(self, prior: Prior, labels: Labels) -> None:
        parameters = list(prior.parameters)
        parameters[labels.key] = parameters[labels.key].sorted()
        folding = pt.constant(math.lgamma(labels.count + 1), dtype="float64")
        super().__init__(parameters, [*prior.potentials, folding], prior.comes_again)
        self.normalised, self.unsorted, self.labels = prior.normalised, prior, labels

    def draw_natural(self, draws: int, rng: np.random.Generator) -> list[np.ndarray]:
        return self.unsorted.draw_natural(draws, rng)

    def to_points(
        self, values: Sequence[np.ndarray], draws: int, rng: np.random.Generator
    ) -> np.ndarray:
        return super().to_points(self.labels.sort(values), draws, rng)


def possible_labels(structure: Structure) -> list[Labels]:
    """Ways to label the model's mixture, if it has one that is not in order already."""
    parameters = structure.parameters
    keys = [(p.transform is not None, i) for i, p in enumerate(parameters) if _sortable(p)]
    by_hand = component_log_densities(structure) is not None
    if not (keys and (structure.observes_mixture or by_hand)) or any(
        parameter.ordered for parameter in parameters
    ):
        return []
    key = min(keys)[1]
    (count,) = parameters[key].shape
    numbers = [i for i, p in enumerate(parameters) if count == 2 and not (p.shape or p.discrete)]
    shared = (Labels(count, key, i, parameters[i].transform is None) for i in numbers)
    return [Labels(count, key), *shared]


def component_log_densities(structure: Structure) -> Variable | None:
    """What the likelihood sums over components, of shape (rows, components), if it is a mixture."""
    outcomes = {structure.inputs[o.column] for o in structure.outcomes} or {
        *structure.inputs.values()
    }
    for node in reversed(list(toposort([structure.log_likelihood]))):
        if not isinstance(node.op, LogSumExp | LogAddExp) or node.outputs[0].ndim != 1:
            continue
        if reads(node.inputs).isdisjoint(outcomes):
            continue
        if isinstance(node.op, LogAddExp):
            return pt.stack(pt.broadcast_arrays(*node.inputs), axis=1)
        if node.inputs[0].ndim == 2:
            return pt.moveaxis(node.inputs[0], node.op.axis, 1)
    return None


def _sortable(parameter: Parameter) -> bool:
    monotone = parameter.transform is None or isinstance(parameter.transform, LogTransform)
    vector = len(parameter.shape) == 1 and parameter.shape[0] > 1
    return monotone and vector and not parameter.discrete and parameter.kind == "plain"
