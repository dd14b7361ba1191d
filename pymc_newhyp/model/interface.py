"""`Model`: all that the rest of the package knows of a model. Arrays go in, and arrays come out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from itertools import combinations
from typing import Any

import cloudpickle
import numpy as np
import pymc as pm

from pymc_newhyp.data.rows import Block, Rows
from pymc_newhyp.errors import OR_AS_FUNCTION, NewhypError
from pymc_newhyp.model.backend.drawing import Drawer
from pymc_newhyp.model.backend.graphs import reads
from pymc_newhyp.model.backend.program import Program
from pymc_newhyp.model.layout import Factoring, Layout, Outcome, Scale
from pymc_newhyp.model.pymc import checks, point_masses
from pymc_newhyp.model.pymc.density import Density
from pymc_newhyp.model.pymc.hierarchy import Hierarchy as Hierarchy
from pymc_newhyp.model.pymc.labels import Labels, possible_labels
from pymc_newhyp.model.pymc.structure import Structure
from pymc_newhyp.model.pymc.tilted import with_tilt


class Model(Density):
    """A model that has been read. It never changes, and is cut loose from the user's.

    What inference uses comes from `Density`: `factoring`, `prior`, `hierarchy`, `pointwise`,
    `log_likelihood`, `gradient` and a few facts about the graph.

    Attributes
    ----------
    held, columns
        The rows it was built on, and the type of each per-row container.
    outcomes, inputs
        Its observed variables, and the containers that a forecast needs.
    constants, unread
        The containers that the likelihood reads whole, and those that it does not read.
    dims, coords, row_dim
        As in PyMC. The coords leave out the rows' own dim.
    scales
        How it observes each outcome's container. Its densities and draws are of the container.
    own_rows_reason
        Why it takes no other rows than its own, unless its rows are independent.
    """

    def __init__(
        self, structure: Structure, own_rows_reason: str = "", labels: Labels | None = None
    ) -> None:
        factoring = Factoring.OWN_ROWS if own_rows_reason else Factoring.INDEPENDENT
        super().__init__(structure, Factoring.JOINT if structure.joint else factoring, labels)
        self.own_rows_reason, self.held = own_rows_reason, structure.held
        self.columns, self.outcomes = structure.columns, structure.outcomes
        self.constants, self.unread = structure.constants, structure.unread
        self.dims, self.coords, self.row_dim = structure.dims, structure.coords, structure.row_dim
        self.inputs, self.observes_mixture = structure.covariates, structure.observes_mixture
        self.scales = {o.column: structure.scales.get(o.column, Scale()) for o in self.outcomes}
        self._programs: dict[tuple[str, ...], Program] = {}

    @staticmethod
    def read(
        pymc_model: pm.Model, potentials: Any = None, scales: Mapping[str, Scale] | None = None
    ) -> Model:
        """Find out how its rows factor, and whether it is a mixture whose labels can swap."""
        structure = Structure(pymc_model, potentials, (), scales)
        model = Model(structure, checks.own_rows_reason(structure))
        model.prior.refuse_degenerate_draws()
        if model.held.count and not model.own_rows_reason:
            model._check_ranges(model.held)
            if not model._rows_are_independent(model.held):
                if fixed := model._containers_not_per_row():
                    structure = Structure(pymc_model, potentials, fixed, scales)
                    model = Model(structure, checks.own_rows_reason(structure))
                else:
                    model = Model(structure, checks.dependence_reason(structure))
        return model._checked_and_sorted()

    def _checked_and_sorted(self) -> Model:
        if self.own_rows_reason:
            self._at_probes(self.held)
            checks.refuse_discrete_latents(self.structure)
        for labels in possible_labels(self.structure):
            if self._labels_hold(labels, self.held):
                sorted_model = type(self)(self.structure, self.own_rows_reason, labels)
                sorted_model._unsorted = self
                return sorted_model
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (type(self), self._pickled)

    @cached_property
    def _pickled(self) -> bytes:
        return cloudpickle.dumps((self.structure, self.own_rows_reason, self.labels))

    @cached_property
    def layout(self) -> Layout:
        def labels(name: str, shape: tuple[int, ...]) -> list[Sequence[Any]]:
            dims = [*self.dims.get(name, ()), *[None] * len(shape)]
            known = (self.coords.get(dim, ()) for dim in dims)
            return [x if len(x) == n else range(n) for x, n in zip(known, shape, strict=False)]

        parameters = self.prior.parameters
        slices = {p.name: where for p, where in zip(parameters, self.prior.slices, strict=True)}
        return Layout(slices, {p.name: labels(p.name, p.free_shape) for p in parameters})

    # Outcomes

    def outcome_columns(self, outcomes: Sequence[Outcome]) -> dict[str, str]:
        """This model's container for each of an ensemble's `outcomes`."""
        own = self.outcomes
        if len(own) == len(outcomes) == 1:
            return {outcomes[0].name: own[0].column}
        names = {name: name for name in self.columns if not own}
        names |= {name: o.column for o in own for name in (o.column, o.name)}
        found = {o.name: names.get(o.name) or names.get(o.column, "") for o in outcomes}
        if not all(found.values()) or len(own) not in (0, len(outcomes)):
            raise NewhypError(
                f"its outcomes are {[o.name for o in own]}, but those of the others are "
                f"{[o.name for o in outcomes]}. All hypotheses must predict the same outcomes, "
                "under the same names."
            )
        return found

    def outcomes_in(self, rows: Rows, outcomes: Sequence[Outcome]) -> Rows:
        """The outcomes among this model's `rows`, under an ensemble's names."""
        columns = self.outcome_columns(outcomes)
        return Rows({name: rows.columns[column] for name, column in columns.items()}, rows.count)

    @cached_property
    def containers(self) -> list[str]:
        """The columns that a batch must fill. An outcome may be computed from them."""
        return [name for name in self.columns if name not in self.structure.derived]

    def typed(self, rows: Rows) -> Rows:
        """In the types of its containers."""
        columns = {n: x.astype(self.columns[n].dtype, copy=False) for n, x in rows.columns.items()}
        return Rows(columns, rows.count)

    def completed(self, rows: Rows) -> Rows:
        """With the outcomes that the model computes from its containers."""
        if not (derived := self.structure.derived):
            return rows
        values = self._derived(1, [], self.structure.values(rows))
        return rows.with_columns({name: x[0] for name, x in zip(derived, values, strict=True)})

    @cached_property
    def _derived(self) -> Program:
        return Program([*self.structure.derived.values()], [], self.structure.arguments)

    def is_mass(self, column: str, rows: Rows | None) -> np.ndarray | bool:
        """Whether an outcome's likelihood is a probability, and not a density, at each row.

        A joint likelihood says whether it is so at any.
        """
        spec = self.columns[column]
        if spec.whole or not (rows and rows.count and self._may_have_masses):
            return spec.whole
        values, found, model = rows.columns[column], [], self._unsorted
        for entry in np.ndindex(spec.row_shape):

            def score(moved: np.ndarray, where: Any = (slice(None), *entry)) -> np.ndarray:
                changed = values.copy()
                changed[where] = moved
                return model.pointwise(model.probes, rows.with_columns({column: changed}))

            found.append(point_masses.are_masses(score, values[:, *entry]))
        return bool(np.any(found)) if self.structure.joint else np.any(found, axis=0)

    @cached_property
    def _may_have_masses(self) -> bool:
        return checks.may_have_point_masses(self.structure)

    @property
    def has_inner_masses(self) -> bool:
        """Whether a prior has a point mass, or an outcome's mixture one beside a density."""
        return any(parameter.kind == "formula" for parameter in self.prior.parameters) or any(
            map(point_masses.adds_density_to_mass, self.structure.distributions)
        )

    # Checks on rows

    def check(self, rows: Rows, earlier: Rows | None = None) -> None:
        """Refuse rows for which the likelihood would not mean what it did for `earlier` ones."""
        if self.factoring is not Factoring.INDEPENDENT or not rows.count:
            return
        model = self._unsorted
        model._check_ranges(rows)
        if any(outcome.column not in rows.columns for outcome in self.outcomes):
            return
        if earlier is not None and earlier.count:
            if earlier.count > 3 and self._is_plain:
                return
            rows = Rows.join([earlier.take(slice(3)), rows])
        if not model._rows_are_independent(rows):
            raise self.cannot_take_rows()
        if self.labels and not model._labels_hold(self.labels, rows):
            raise NewhypError(
                "its mixture components were interchangeable on the rows it was built on, but are "
                "not on these. Build it on rows that tell them apart, or put them in order."
            )

    def cannot_take_rows(self) -> NewhypError:
        reason = self.own_rows_reason or checks.dependence_reason(self.structure)
        return NewhypError(f"it cannot take new rows, because {reason} {OR_AS_FUNCTION}")

    @cached_property
    def _is_plain(self) -> bool:
        """Whether the checks, once passed, must pass on any rows."""
        return not self.labels and checks.values_cannot_mix_rows(self.structure)

    @cached_property
    def _unsorted(self) -> Model:
        return Model(self.structure, self.own_rows_reason) if self.labels else self

    @cached_property
    def probes(self) -> np.ndarray:
        """Points to try the model at: prior draws, and some that saturate nothing."""
        prior, rng = self.prior, np.random.default_rng(0)
        points = np.vstack([prior.draw(3, rng), rng.normal(0, 0.3, (3, prior.size))])
        if prior.discrete:
            points[np.isinf(prior.log_density(points))] = points[0]
        return points

    def _at_probes(self, rows: Rows, whole: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """The log likelihood of each row. Raises only if it is defined at no probe."""
        rows = rows.with_columns(whole or {})
        values = self.run_where_defined(self.row_program, self.probes, rows)
        if np.isnan(values).all():
            self.raise_at(self.probes[-1], rows)
        return values

    def _rows_are_independent(self, rows: Rows, fixed: Sequence[str] = ()) -> bool:
        pointwise = partial(self._at_probes, whole=self.held.only(fixed).columns)
        return checks.rows_are_independent(pointwise, rows, self.structure)

    def _containers_not_per_row(self) -> tuple[str, ...]:
        """Containers that only happen to have as many entries as there are rows."""
        options = [*combinations(self.inputs, 1), *combinations(self.inputs[:12], 2)]
        return next((x for x in options if self._rows_are_independent(self.held, x)), ())

    def _labels_hold(self, labels: Labels, rows: Rows) -> bool:
        rng = np.random.default_rng(0)

        def log_density(values: list[np.ndarray]) -> np.ndarray:
            points = self.prior.to_points(values, len(self.probes), rng)
            return self.prior.log_density(points) + self.pointwise(points, rows).sum(axis=1)

        return labels.hold(log_density, self.prior.to_natural(self.probes))

    @cached_property
    def _ranges(self) -> list[tuple[checks.Range, Program]]:
        return [(x, self.program([x.value, x.limit])) for x in checks.ranges(self.structure)]

    def _check_ranges(self, rows: Rows) -> None:
        for found, program in self._ranges:
            (values,), (limit,) = self.run(program, self.probes[:1], rows)
            found.check(np.atleast_1d(values), limit)

    # Draws

    @cached_property
    def _drawers(self) -> list[Drawer]:
        structure, drawers = self.structure, []
        observed = [structure.inputs[outcome.column] for outcome in self.outcomes]
        if reason := checks.undrawable_reason(structure):
            raise NewhypError(f"it cannot draw a forecast, because {reason}")
        for position, distribution in enumerate(structure.drawable):
            batched = [*self.prior.values, *observed[:position]]
            fixed = [x for x in structure.arguments if x not in batched]
            drawers.append(Drawer(distribution, batched, fixed))
        return drawers

    def predict(
        self, points: np.ndarray, rows: Rows, rng: np.random.Generator
    ) -> dict[str, np.ndarray]:
        """One draw of each outcome at each point and row, by column."""
        structure, parents = self.structure, self.prior.to_natural(points)
        fixed = dict(zip([None, *structure.inputs], structure.values(rows), strict=True))
        for drawer, outcome in zip(self._drawers, self.outcomes, strict=True):
            shape = (len(points), rows.count, *self.columns[outcome.column].row_shape)
            with drawing(outcome.name):
                values = drawer(shape, parents, list(fixed.values()), rng)
            parents.append(self.scales[outcome.column].backward(values))
            del fixed[outcome.column]
        drawn = parents[len(structure.parameters) :]
        return dict(zip(self.scales, drawn, strict=True))

    @property
    def variable_names(self) -> list[str]:
        """The free variables and the Deterministics."""
        return list(self.structure.variables)

    @cached_property
    def per_row_names(self) -> list[str]:
        """The Deterministics that depend on the rows."""
        arguments, variables = self.structure.arguments, self.structure.variables
        return [name for name, x in variables.items() if not reads([x]).isdisjoint(arguments)]

    def variables(
        self, points: np.ndarray, names: Sequence[str], rows: Rows
    ) -> dict[str, np.ndarray]:
        """The named variables on their natural scale, with draws on the first axis."""
        if (key := tuple(names)) not in self._programs:
            self._programs[key] = self.program([self.structure.variables[name] for name in names])
        return dict(zip(names, self.run(self._programs[key], points, rows), strict=True))

    def points_of(self, idata: Any, rng: np.random.Generator) -> np.ndarray | None:
        """A user's posterior draws as points, matched by name and label."""
        if "posterior" not in getattr(idata, "children", ()):
            raise NewhypError(
                "`idata` must be a DataTree with a posterior group, as pm.sample's is."
            )
        if any(parameter.kind == "hidden" for parameter in self.prior.parameters):
            return None
        values = []
        for parameter in self.prior.parameters:
            draws = idata["posterior"].get(parameter.name)
            if draws is None or draws.shape[2:] != parameter.shape:
                raise NewhypError(
                    f"`idata` has no draws of {parameter.name!r} with shape {parameter.shape}. "
                    "Pass the draws of this model, or leave `idata` out."
                )
            for dim, labels in zip(
                draws.dims[2:], self.layout.labels[parameter.name], strict=False
            ):
                if dim in draws.indexes and sorted(map(str, labels)) == sorted(
                    map(str, draws.indexes[dim].unique())
                ):
                    draws = draws.isel(
                        {dim: draws.indexes[dim].astype(str).get_indexer([*map(str, labels)])}
                    )
            values.append(
                draws.to_numpy().reshape(-1, *parameter.shape).astype(parameter.value.dtype)
            )
        return self.prior.to_points(values, len(values[0]), rng) if values else None

    def tilted(
        self, pymc_model: pm.Model, components: Sequence[Sequence[Block]], log_factors: Any
    ) -> pm.Model:
        """A copy of the PyMC model that this was read from, with a tilt as a Potential."""
        return with_tilt(pymc_model, self.structure, components, log_factors)


@contextmanager
def drawing(name: str) -> Iterator[None]:
    try:
        yield
    except NotImplementedError as error:
        raise NewhypError(
            f"it cannot draw a forecast, because {name!r} has no random method. "
            "Give pm.CustomDist a `random=` or a `dist=`."
        ) from error
    except (ValueError, TypeError) as error:
        raise NewhypError(
            f"its parameters are not valid for drawing {name!r} at these rows "
            f"({error}). Check the rows, or use less vague priors."
        ) from error


@lru_cache(maxsize=1024)
def _unpickle(kind: type[Model], pickled: bytes) -> Model:
    """Cached, so that a worker compiles a model once, however many batches it is sent."""
    return kind(*cloudpickle.loads(pickled))
