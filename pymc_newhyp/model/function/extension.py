"""Carry draws from a function's model of some rows to its model of more."""

from collections.abc import Sequence

import numpy as np

from pymc_newhyp.model.backend.graphs import reads
from pymc_newhyp.model.function.arrays import Role
from pymc_newhyp.model.function.builds import Alignment
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.pymc.series import CannotContinue, Sequel


class Extension:
    """Old entries keep their values, and new ones are drawn from their prior given those.

    That keeps the draws' weights only if the prior of the old entries is as it was. If it may not
    be, this raises `CannotContinue`.
    """

    def __init__(self, old: Model, new: Model, alignment: Alignment) -> None:
        self.old, self.new = old, new
        sources = {parameter.name: i for i, parameter in enumerate(old.prior.parameters)}
        keys = alignment.new.arrays(Role.PRIOR)
        if any(key[0] in sources and alignment.has_moved(key) for key in keys):
            raise CannotContinue("its prior has changed")
        self.steps: list[tuple[int | None, tuple[np.ndarray, ...], Sequel | None]] = []
        grown: set[object] = set()
        for position, parameter in enumerate(new.prior.parameters):
            source = sources.pop(parameter.name, None)
            source = None if parameter.kind == "formula" else source
            shape = parameter.shape if source is None else old.prior.parameters[source].shape
            index, grows = alignment.index(shape, parameter.shape), shape != parameter.shape
            if index is None or ((grows or source is None) and parameter.cuts_support):
                raise CannotContinue(f"{parameter.name!r} is not the same with more entries")
            if source is not None and not grows and reads([parameter.distribution]) & grown:
                raise CannotContinue(f"the prior of {parameter.name!r} reads new entries")
            grown |= {parameter.value} if grows else set()
            parents = new.prior.values[:position]
            sequel = Sequel(parameter.name, parameter.distribution, parents, parameter.shape)
            self.steps.append((source, index, sequel if grows or source is None else None))
        self.grows = old.prior.size != new.prior.size
        self._same = not self.grows and all(
            np.array_equal(x.ravel(), np.arange(x.size))
            for _, index, _ in self.steps
            for x in index
        )
        if sources or old.labels != new.labels or not self._potentials_stay():
            raise CannotContinue("its prior has changed")

    def _potentials_stay(self) -> bool:
        """Those of the prior, among them the densities of inputs that it observes."""
        if not (self.new.structure.potentials or self.old.structure.potentials):
            return True
        probes = self.old.probes
        return self._same and np.allclose(
            self.old.prior.log_density(probes), self.new.prior.log_density(probes), 1e-10
        )

    def __call__(self, points: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        if self._same or not len(points):
            return points.reshape(len(points), self.new.prior.size)
        known, values = self.old.prior.to_natural(points), list[np.ndarray]()
        for parameter, (source, index, sequel) in zip(
            self.new.prior.parameters, self.steps, strict=True
        ):
            own = np.zeros((len(points), *parameter.shape), parameter.value.dtype)
            wanted = np.ones(parameter.shape, bool)
            if source is not None:
                np.moveaxis(own, 0, -1)[index], wanted[index] = (
                    np.moveaxis(known[source], 0, -1),
                    False,
                )
            values.append(_drawn(sequel, own, wanted, values, rng) if sequel else own)
        extended = self.new.prior.to_points(values, len(points), rng)
        for parameter, (source, _, sequel) in zip(
            self.new.prior.parameters, self.steps, strict=True
        ):
            # The way through a bounded scale and back would round the far ones.
            if not sequel and not parameter.shape and source is not None:
                extended[:, self.new.layout.slices[parameter.name]] = points[
                    :, self.old.prior.slices[source]
                ]
        return extended


def _drawn(
    sequel: Sequel,
    values: np.ndarray,
    wanted: np.ndarray,
    parents: Sequence[np.ndarray],
    rng: np.random.Generator,
) -> np.ndarray:
    try:
        return sequel(values, wanted, parents, rng)
    except (NotImplementedError, ValueError) as error:
        raise CannotContinue(f"{sequel.name!r} cannot be drawn") from error
