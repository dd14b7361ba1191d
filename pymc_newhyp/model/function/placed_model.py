"""The `Model` of a function whose rows are not independent, or are not all alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
from pytensor.tensor.extra_ops import CumOp

from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.backend.graphs import op_of, reads
from pymc_newhyp.model.backend.program import Program
from pymc_newhyp.model.backend.stability import stabilise
from pymc_newhyp.model.interface import Model, drawing
from pymc_newhyp.model.layout import Placement
from pymc_newhyp.model.pymc import series
from pymc_newhyp.model.pymc.placed import PlacedStructure
from pymc_newhyp.model.pymc.series import CannotContinue, Sequel

type Paths = dict[str, np.ndarray]
# From draws of the outcome columns, to draws of each array of lags.
type Lagger = Callable[[Paths], list[np.ndarray]]


class PlacedModel(Model):
    """Its `pointwise` is each row's log likelihood given the rows before, unless it is JOINT."""

    structure: PlacedStructure

    @staticmethod
    def of(
        pymc_model: pm.Model,
        potentials: Any,
        placement: Placement,
        lagged: Mapping[Any, Any],
        looks_back: bool,
    ) -> Model:
        structure = PlacedStructure(pymc_model, potentials, placement, lagged, looks_back)
        reason = "its rows are not independent."
        if structure.joint:
            reason = (
                f"{structure.joint[0]!r} does not fall into a term for each row given the rows "
                "before it. If it sorts the rows, pass them in that order; if it censors them, "
                "use pm.Censored."
            )
        model = PlacedModel(structure, reason)
        model.prior.refuse_degenerate_draws()
        model._check_ranges(model.held)
        return model._checked_and_sorted()

    @property
    def placement(self) -> Placement:
        return self.structure.placement

    @cached_property
    def is_series(self) -> bool:
        """Whether a row depends on the one before it."""
        structure = self.structure
        graph = reads([*structure.distributions, *(p.distribution for p in structure.parameters)])
        steps = (series.is_series(x) or isinstance(op_of(x), CumOp) for x in graph)
        return bool(structure.lags) or any(steps)

    @cached_property
    def _open_terms(self) -> Program:
        structure = self.structure
        batched = [*structure.inputs.values(), *structure.lags.values()]
        terms = stabilise(self.prior.on_free([structure.open_terms]))
        return Program(terms, batched, self.prior.free)

    def terms_of(self, point: np.ndarray, paths: Paths, lags: Sequence[np.ndarray]) -> np.ndarray:
        """At one point, the log likelihood of each row of many versions of the outcomes."""
        batched, fixed = [*paths.values(), *lags], [x[0] for x in self.prior.split(point[None])]
        (terms,) = self._open_terms(max(map(len, batched)), batched, fixed)
        return np.where(np.isnan(terms), -np.inf, terms)

    @cached_property
    def _sequels(self) -> dict[str, Sequel]:
        structure = self.structure
        parents = [*self.prior.values, *structure.inputs.values(), *structure.lags.values()]
        return {
            name: Sequel(name, distribution, parents, cells.shape)
            for (name, cells), distribution in zip(
                self.placement.cells.items(), structure.open_distributions, strict=True
            )
        }

    def paths(
        self, points: np.ndarray, first: int, lagger: Lagger, rng: np.random.Generator
    ) -> Paths:
        """Each outcome column at each point: as held before row `first`, and drawn from there."""
        placement, count = self.placement, self.held.count
        if np.any(placement.masked >= first) or self.structure.scores_every_row:
            raise NewhypError(
                "it cannot draw a forecast, because a Potential scores those rows. Write that as "
                "an observed variable, such as a pm.Censored or a pm.CustomDist with `random=`."
            )
        natural = self.prior.to_natural(points)
        paths = {name: np.tile(x, (len(points), 1)) for name, x in self.held.columns.items()}
        rows = {name: cells % count for name, cells in placement.cells.items()}
        ahead = placement.order[placement.order >= first]
        by_step = self.structure.lags and first
        for step in [[row] for row in ahead] if by_step else [ahead]:
            for name, sequel in self._sequels.items():
                if not (wanted := np.isin(rows[name], step)).any():
                    continue
                values = placement.observed(name, paths).astype(sequel.distribution.dtype)
                parents = [*natural, *paths.values(), *lagger(paths)]
                try:
                    with drawing(name):
                        placement.put(name, sequel(values, wanted, parents, rng), wanted, paths)
                except CannotContinue as reason:
                    raise NewhypError(
                        f"it cannot draw a forecast, because {reason}. Write the series with lags "
                        "made by `shift`, and ask for rows that come after those seen."
                    ) from None
        return paths

    def predict(self, points: np.ndarray, rows: Rows, rng: np.random.Generator) -> Paths:
        """Replicates of its own last `rows`, with the lags as they were seen."""
        lags = [np.broadcast_to(x, (len(points), *x.shape)) for x in self.structure.held_lags]
        paths = self.paths(points, 0, lambda paths: lags, rng)
        return {name: x[:, self.held.count - rows.count :] for name, x in paths.items()}

    def is_mass(self, column: str, rows: Rows | None) -> np.ndarray | bool:
        """At its own last `rows`."""
        masses = super().is_mass(column, rows and self.held)
        return masses[-rows.count :] if rows and isinstance(masses, np.ndarray) else masses
