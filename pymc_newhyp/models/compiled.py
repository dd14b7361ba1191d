"""A PyMC model, read once: its density, its forecasts, its variables and its checks on new rows."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from itertools import combinations
from typing import Any

import numpy as np
import pymc as pm
from pytensor.graph import Variable

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.models import checks
from pymc_newhyp.models.binding import read_held
from pymc_newhyp.models.density import Density
from pymc_newhyp.models.drawing import Drawer
from pymc_newhyp.models.graphs import reads
from pymc_newhyp.models.labels import Labels, possible_labels
from pymc_newhyp.models.point_masses import are_masses
from pymc_newhyp.models.program import Program
from pymc_newhyp.models.structure import Structure
from pymc_newhyp.rows import Rows


class Compiled:
    """Everything the layers above need from a model.

    Attributes
    ----------
    held
        The rows the model was built on.
    own_rows_only
        Why the model cannot take any other rows, or None if it can.
    """

    own_rows_only: str | None
    _unsorted: Density

    def __init__(self, model: pm.Model, potentials: Any = None) -> None:
        self._read(Structure(model, potentials))
        self._unsorted.prior.refuse_degenerate_draws()
        if self.held.count and self.own_rows_only:
            self._at_probes(self.held)
        elif self.held.count:
            self._check_ranges(self.held)
            if not checks.rows_are_independent(self._at_probes, self.held, self._noise):
                if fixed := self._containers_not_per_row():
                    self._read(Structure(model, potentials, fixed))
                else:
                    self._at_probes(self.held)
                    self.own_rows_only = checks.dependence_reason(self.structure)
        if self.own_rows_only:
            checks.refuse_discrete_latents(self.structure)
        options = possible_labels(self.structure)
        self._labels = next((x for x in options if self._labels_hold(x, self.held)), None)
        self.density = self._unsorted
        if self._labels or self.own_rows_only:
            self.density = Density(self.structure, not self.own_rows_only, self._labels)
        self._programs: dict[tuple[str, ...], Program] = {}

    def __getstate__(self) -> tuple[Density, str | None]:
        """A density is pickled apart, so everything else is read again from its graphs."""
        return self.density, self.own_rows_only

    def __setstate__(self, state: tuple[Density, str | None]) -> None:
        self._read(state[0].structure)
        self.density, self.own_rows_only = state
        self._labels, self._programs = self.density.labels, {}

    def _read(self, structure: Structure) -> None:
        self.structure, self.outcomes = structure, structure.outcomes
        self.held = read_held(structure)
        self.own_rows_only = checks.own_rows_reason(structure)
        self._unsorted = density = Density(structure, separable=True)
        # Parameter values to try the model at: prior draws, and some that saturate nothing.
        rng = np.random.default_rng(0)
        points = np.vstack(
            [density.prior.draw(3, rng), rng.normal(0, 0.3, (3, density.prior.size))]
        )
        if density.prior.discrete:
            points[np.isinf(density.prior.log_density(points))] = points[0]
        self._probes = points
        self._noise = checks.SOLVER_ERROR if checks.has_solver(structure) else checks.ROUNDING
        self._ranges = [
            (found, density.program([found.value, found.limit]))
            for found in checks.ranges(structure)
        ]

    def _at_probes(self, rows: Rows, whole: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """The log likelihood of each row. Raises only if it is defined at no probe."""
        density, rows = self._unsorted, rows.with_columns(whole or {})
        values = density.run_where_defined(density.row_program, self._probes, rows)
        if np.isnan(values).all():
            density.run(density.row_program, self._probes[-1:], rows)
        return values

    def _containers_not_per_row(self) -> tuple[str, ...]:
        """Containers that only happen to have as many entries as there are rows."""
        inputs = self.inputs
        for names in [*combinations(inputs, 1), *combinations(inputs[:12], 2)]:
            whole = self.held.only(names).columns
            if checks.rows_are_independent(
                partial(self._at_probes, whole=whole), self.held, self._noise
            ):
                return names
        return ()

    def _labels_hold(self, labels: Labels, rows: Rows) -> bool:
        density, rng = self._unsorted, np.random.default_rng(0)

        def log_density(values: list[np.ndarray]) -> np.ndarray:
            points = density.prior.to_points(values, len(self._probes), rng)
            return density.prior.log_density(points) + density.pointwise(points, rows).sum(axis=1)

        return labels.hold(log_density, density.prior.to_natural(self._probes))

    def _check_ranges(self, rows: Rows) -> None:
        for found, program in self._ranges:
            (values,), (limit,) = self._unsorted.run(program, self._probes[:1], rows)
            outside = np.argwhere(np.atleast_1d((values < 0) | (values > limit * (1 + 1e-12))))
            if len(outside):
                value = np.atleast_1d(values)[tuple(outside[0])]
                raise NewhypError(found.describe(outside[0, 0], value, limit))

    def check(self, rows: Rows, earlier: Rows | None = None) -> None:
        """Refuse rows for which the model's likelihood would not mean what it did before."""
        if self.own_rows_only or not rows.count:
            return
        self._check_ranges(rows)
        if any(outcome.column not in rows.columns for outcome in self.outcomes):
            return
        if earlier is not None and earlier.count:
            if earlier.count > 3 and self._is_plain:
                return
            rows = Rows.join([earlier.take(slice(3)), rows])
        if not checks.rows_are_independent(self._at_probes, rows, self._noise):
            reason = checks.dependence_reason(self.structure)
            raise NewhypError(f"it cannot take new rows, because {reason}")
        if self._labels and not self._labels_hold(self._labels, rows):
            raise NewhypError(
                "its mixture components were interchangeable on the rows it was built on, but are "
                "not on these. Build it on rows that tell them apart, or put them in order."
            )

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the checks, once passed, must pass on any rows."""
        return not self._labels and checks.values_cannot_mix_rows(self.structure)

    @property
    def inputs(self) -> list[str]:
        """The columns that a forecast needs."""
        return self.structure.covariates

    @cached_property
    def _derived(self) -> Program:
        return Program([*self.structure.derived.values()], [], self.structure.arguments)

    def derive_outcomes(self, rows: Rows) -> dict[str, np.ndarray]:
        """The outcomes that the model computes from its containers."""
        if not self.structure.derived:
            return {}
        values = self._derived(1, [], self.structure.values(rows))
        return {name: v[0] for name, v in zip(self.structure.derived, values, strict=True)}

    @cached_property
    def _may_have_masses(self) -> bool:
        return checks.may_have_point_masses(self.structure)

    def is_mass(self, column: str, rows: Rows | None) -> np.ndarray | bool:
        """Whether an outcome's likelihood is a probability, and not a density, at each row.

        A likelihood that does not split into rows says whether it is so at any.
        """
        spec = self.structure.columns[column]
        if spec.whole or not (rows and rows.count and self._may_have_masses):
            return spec.whole
        values, found = rows.columns[column], []
        for entry in np.ndindex(spec.row_shape):

            def score(moved: np.ndarray, where: Any = (slice(None), *entry)) -> np.ndarray:
                changed = values.copy()
                changed[where] = moved
                return self._unsorted.pointwise(self._probes, rows.with_columns({column: changed}))

            found.append(are_masses(score, values[:, *entry]))
        return bool(np.any(found)) if self.structure.joint else np.any(found, axis=0)

    @cached_property
    def _drawers(self) -> list[Drawer]:
        structure, drawers = self.structure, []
        observed = [structure.inputs[outcome.column] for outcome in self.outcomes]
        reason = checks.undrawable_reason(structure)
        if reason:
            raise NewhypError(f"it cannot draw a forecast, because {reason}")
        for position, distribution in enumerate(structure.drawable):
            batched = [*self.density.prior.values, *observed[:position]]
            fixed = [x for x in structure.arguments if x not in batched]
            drawers.append(Drawer(distribution, batched, fixed))
        return drawers

    def predict(
        self, points: np.ndarray, rows: Rows, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """One draw of each outcome at each point and row, by column."""
        structure, parents = self.structure, self.density.prior.to_natural(points)
        fixed = dict(zip([None, *structure.inputs], structure.values(rows), strict=True))
        for drawer, outcome in zip(self._drawers, self.outcomes, strict=True):
            shape = (len(points), rows.count, *structure.columns[outcome.column].row_shape)
            try:
                parents.append(drawer(shape, parents, list(fixed.values()), rng))
            except NotImplementedError as error:
                raise NewhypError(
                    f"it cannot draw a forecast, because {outcome.name!r} has no random method. "
                    "Give pm.CustomDist a `random=` or a `dist=`."
                ) from error
            except (ValueError, TypeError) as error:
                raise NewhypError(
                    f"its parameters are not valid for drawing {outcome.name!r} at these rows "
                    f"({error}). Check the rows, or use less vague priors."
                ) from error
            del fixed[outcome.column]
        drawn = parents[len(structure.parameters) :]
        return {outcome.column: x for outcome, x in zip(self.outcomes, drawn, strict=True)}

    @cached_property
    def _named(self) -> dict[str, Variable]:
        structure = self.structure
        return {
            p.name: p.value for p in structure.parameters if p.kind != "hidden"
        } | structure.deterministics

    @property
    def variable_names(self) -> list[str]:
        """The free variables and the Deterministics."""
        return list(self._named)

    @cached_property
    def per_row_names(self) -> list[str]:
        """The Deterministics that depend on the rows."""
        arguments = self.structure.arguments
        return [name for name, x in self._named.items() if not reads([x]).isdisjoint(arguments)]

    def variables(
        self, points: np.ndarray, names: Sequence[str], rows: Rows
    ) -> dict[str, np.ndarray]:
        """The named variables on their natural scale, with draws on the first axis."""
        key = tuple(names)
        if key not in self._programs:
            self._programs[key] = self.density.program([self._named[name] for name in names])
        return dict(zip(names, self.density.run(self._programs[key], points, rows), strict=True))
