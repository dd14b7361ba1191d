"""Draw a random variable once for each of many values of its parents."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pytensor
from pytensor.graph import FunctionGraph, Variable
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomType

from pymc_newhyp.model.backend.graphs import op_of, reads, rebuild
from pymc_newhyp.model.backend.kernels import draw_from, link
from pymc_newhyp.model.backend.program import Program


def _generators(outputs: Sequence[Variable]) -> list[Variable]:
    return [x for x in graph_inputs(outputs) if isinstance(x.type, RandomType)]


class Drawer:
    """Draws of `variable`, a graph of `batched` inputs (one value a draw) and `fixed` ones."""

    def __init__(
        self, variable: Variable, batched: Sequence[Variable], fixed: Sequence[Variable] = ()
    ) -> None:
        self.op, self.dtype = op_of(variable), variable.dtype
        self.random = bool(_generators([variable]))
        # Only PyTensor's own distributions are sure to broadcast over their parameters.
        self.at_once = (
            isinstance(self.op, RandomVariable)
            and self.op.rng_fn.__module__.startswith("pytensor.")
            and not _generators(self.op.dist_params(variable.owner))
        )
        if not self.random:
            self.formula = Program([variable], batched, fixed)
        elif self.at_once:
            self.parameters = Program(self.op.dist_params(variable.owner), batched, fixed)
        else:
            shared = _generators([variable])
            generators = [generator.type() for generator in shared]
            outputs = rebuild([variable], dict(zip(shared, generators, strict=True)))
            self.generator_count = len(generators)
            self.graph = FunctionGraph([*generators, *batched, *fixed], outputs, clone=True)
            self.single = link(self.graph)

    def __call__(
        self,
        shape: tuple[int, ...],
        batched: Sequence[np.ndarray],
        fixed: Sequence[np.ndarray],
        rng: np.random.Generator,
    ) -> np.ndarray:
        """An array of `shape`, with draws on its first axis."""
        if not self.random:
            return np.array(self.formula(shape[0], batched, fixed)[0], self.dtype)
        with np.errstate(all="ignore"):
            if self.at_once:
                return self._all_at_once(shape, self.parameters(shape[0], batched, fixed), rng)
            draws = np.empty(shape, self.dtype)
            generators = [rng] * self.generator_count
            for draw in range(shape[0]):
                parents = [values[draw, ...] for values in batched]
                draws[draw] = self._one(*generators, *parents, *fixed)
            return draws

    def _one(self, *inputs: Any) -> np.ndarray:
        try:
            return self.single(*inputs)[0]
        except TypeError:
            # Within a scan, only a compiled draw takes a number of trials that is a float.
            read = reads(self.graph.outputs)
            used = [i for i, x in enumerate(self.graph.inputs) if x in read]
            compiled = pytensor.function([self.graph.inputs[i] for i in used], self.graph.outputs)
            # It copies a generator instead of advancing it, so each call needs a new one.
            self.single = lambda *values: compiled(
                *(values[i].spawn(1)[0] if i < self.generator_count else values[i] for i in used)
            )
            return self.single(*inputs)[0]

    def _all_at_once(
        self, shape: tuple[int, ...], parameters: list[np.ndarray], rng: np.random.Generator
    ) -> np.ndarray:
        size = shape[: len(shape) - self.op.ndim_supp]
        aligned = [
            np.expand_dims(values, tuple(range(1, 1 + len(size) + core - values.ndim)))
            for values, core in zip(parameters, self.op.ndims_params, strict=True)
        ]
        return np.asarray(draw_from(self.op, rng, aligned, size), self.dtype)
