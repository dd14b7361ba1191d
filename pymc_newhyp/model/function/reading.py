"""Read a function's build as a `Model`.

If its rows are independent, the arrays by row become containers, so that the same `Model` serves
for other rows. Otherwise the model is read with its rows, anew for each table.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
from pymc.distributions.shape_utils import change_dist_size
from pytensor.graph import Variable
from pytensor.scan.op import Scan

from pymc_newhyp.data.columns import read_column
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import NewhypError, evaluating
from pymc_newhyp.model.backend.graphs import op_of, reads
from pymc_newhyp.model.function.arrays import Key, Role, are_equal, swapped
from pymc_newhyp.model.function.builds import Build
from pymc_newhyp.model.function.placed_model import PlacedModel
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Factoring, Scale
from pymc_newhyp.model.pymc import series
from pymc_newhyp.model.pymc.potentials import LIKELIHOOD


@dataclass(frozen=True, eq=False)
class Reading:
    """A build's `model`. For each array that is a container, `axes` has the axis of its rows."""

    build: Build
    model: Model
    pymc_model: pm.Model
    axes: Mapping[Key, int] | None

    @staticmethod
    def of(build: Build, declared: Any, independent: bool = False) -> Reading:
        """If its rows are known to be `independent`, no look of the model says otherwise."""
        _check_arrays(build)
        with evaluating("reading the model"):
            roles = _roles(build, declared)
            if _rows_are_alike(build) and (independent or not looks_dependent(build)):
                with suppress(NewhypError):
                    lifted = _lifted(build, roles)
                    if lifted.model.factoring is Factoring.INDEPENDENT:
                        return lifted
            return _placed(build, roles)

    def rows_of(self, build: Build) -> Rows | None:
        """Another build's rows in these containers, if it is otherwise the same model."""
        own, theirs = self.build, build.values
        if self.axes is None or build.call.arrays.opaque or not _rows_are_alike(build):
            return None
        if own.values.keys() != theirs.keys() or _labels(own) != _labels(build):
            return None
        for key, values in own.values.items():
            axis, shape = self.axes.get(key), theirs[key].shape
            if axis is None and not are_equal(values, theirs[key]):
                return None
            if axis is not None and shape != (
                *values.shape[:axis],
                build.count,
                *values.shape[axis + 1 :],
            ):
                return None
        _check_arrays(build)
        specs, found = self.model.columns, _containers(build, self.axes)
        try:
            columns = {n: read_column(n, x, specs[n]) for n, x in found.items() if n in specs}
        except NewhypError:
            return None
        rows = build.placement.typed(specs).with_columns(columns)
        self.model.check(rows, self.model.held)
        return rows

    def holding(self, rows: Rows) -> pm.Model:
        """Its PyMC model with these rows, whose outcomes it observes on its own scale."""
        model = self.pymc_model
        swaps = {
            x: pytensor.shared(rows.columns[x.name].astype(x.dtype), name=x.name)
            for x in model.data_vars
            if x.name in rows.columns and x.name not in self.model.scales
        }
        swaps |= {x: x for x in model.data_vars if x.name in self.model.scales}
        placement = self.build.placement
        observed = {
            placement.observers(name)[0]: pt.constant(scale.forward(rows.columns[name]))
            for name, scale in placement.scales.items()
        }
        model = swapped(model, swaps, observed)
        resized = {rv: change_dist_size(rv, (rows.count,)) for rv in model.observed_RVs}
        for rv, new in resized.items():
            new.name = rv.name
        return swapped(model, resized, {})

    def containers_of(self, build: Build) -> dict[str, np.ndarray]:
        assert self.axes is not None
        if not self.axes.keys() <= build.values.keys():
            raise NewhypError("its model has other terms for other values of a column it reads.")
        return _containers(build, self.axes)

    def container_of(self, key: Key) -> str:
        assert self.axes is not None
        return f"array {list(self.axes).index(key)}"


def _labels(build: Build) -> dict[str, Any]:
    model = build.call.model
    dims = {dim for rv in model.free_RVs for dim in model.named_vars_to_dims.get(rv.name, ())}
    return {dim: model.coords.get(dim) for dim in dims}


def _check_arrays(build: Build) -> None:
    frame, placement = build.call.frame, build.placement
    if len(placement.masked) and not build.call.model.potentials:
        row = placement.skipped + placement.masked[0]
        raise NewhypError(
            f"its function drops row {row:,} of the table (index {frame.index[row]}), and all "
            "hypotheses must be scored on the same rows. It may drop only the first ones. Fill in "
            "what is missing, or drop such rows before they reach the ensemble."
        )
    for key in build.arrays():
        if (values := build.values[key]).dtype.kind == "f" and np.isnan(values).any():
            if build.call.arrays[key].sealed:
                continue
            gaps = [name for name in frame.columns if frame[name].isna().any()]
            hint = f" The table has gaps in {gaps}." * bool(gaps)
            raise NewhypError(
                f"{build.describe(key)} has NaN, on a table of {len(frame):,} rows.{hint} Drop the "
                "first rows that a lag leaves empty, fill in or impute missing inputs, and do not "
                "scale by a column that is constant."
            )


def _roles(build: Build, declared: Any) -> Any:
    """A Potential that holds outcomes, or has a term for each masked row, is a likelihood."""
    if declared is not None and not isinstance(declared, Mapping):
        return declared
    model, masked, roles = build.call.model, len(build.placement.masked), {}
    data = {build.call.arrays[key].variable for key in build.made}
    for potential in model.potentials:
        graph = reads([potential], model.basic_RVs)
        lengths = {x.value.shape[:1] for x in build.call.arrays.values() if x.variable in graph}
        if graph & data or (masked and (masked,) in lengths):
            roles[potential.name] = LIKELIHOOD
        if graph.isdisjoint(model.basic_RVs) and set(build.placement.scales.values()) != {Scale()}:
            raise NewhypError(
                f"its Potential {potential.name!r} reads no parameter, as a Jacobian would. We add "
                "the Jacobian of its outcome's scale, so leave that Potential out."
            )
    return roles | dict(declared or {})


def _rows_are_alike(build: Build) -> bool:
    """Whether each outcome is one observed variable of all the rows, which reads no outcome."""
    placement, model = build.placement, build.call.model
    orders = [placement.rows_of(name) for name in placement.cells]
    return (
        not build.made
        and len(model.observed_RVs) == len(orders) == len(placement.scales)
        and all(cells.shape == (build.count,) for cells in placement.cells.values())
        and all(np.array_equal(order, orders[0]) for order in orders)
    )


def looks_dependent(build: Build) -> bool:
    model = build.call.model
    shapes = [x.type.shape for x in model.free_RVs]
    shapes += [[len(x)] for x in _labels(build).values() if x is not None]
    return (
        any(build.count in shape for shape in shapes)
        or any(getattr(op_of(x), "ndim_supp", 0) or series.is_series(x) for x in model.observed_RVs)
        or any(isinstance(op_of(x), Scan) for x in reads(model.observed_RVs))
    )


def _containers(build: Build, axes: Mapping[Key, int]) -> dict[str, np.ndarray]:
    """With their rows first, and in the table's order."""
    order = build.placement.rows_of(next(iter(build.placement.cells))).argsort()
    by_row = (np.moveaxis(build.values[key], axis, 0) for key, axis in axes.items())
    return {f"array {position}": x[order] for position, x in enumerate(by_row)}


def _constants(build: Build) -> dict[Variable, Variable]:
    arrays = build.call.arrays
    return {
        arrays[key].variable: pt.constant(x.astype(np.result_type(x, arrays[key].value)))
        for key, x in build.changed.items()
    }


def _lifted(build: Build, roles: Any) -> Reading:
    arrays, placement = build.call.arrays, build.placement
    axes = {
        key: build.values[key].shape.index(build.count)
        for key in build.arrays(Role.LIKELIHOOD, Role.TRIALS, Role.BOUND, Role.POTENTIAL)
        if build.count in build.values[key].shape and not arrays[key].sealed
    }
    # A statistic that the graph takes of its rows must not follow those of a batch.
    statistics = {key: build.values[key] for key, x in arrays.items() if x.variable.owner}
    swaps = _constants(build.with_values(statistics))
    for (key, axis), (name, values) in zip(
        axes.items(), _containers(build, axes).items(), strict=True
    ):
        static = list(arrays[key].variable.type.shape)
        container = pytensor.shared(values, name=name, shape=(static.pop(axis), *static))
        swaps[arrays[key].variable] = pt.moveaxis(container, 0, axis) if axis else container
    observed = {}
    for column, values in placement.outcomes.columns.items():
        observed[placement.observers(column)[0]] = pytensor.shared(values, name=column)
    pymc_model = swapped(build.call.model, swaps, observed)
    model = Model.read(pymc_model, roles, placement.scales)
    unread = [name for name in _containers(build, axes) if name not in model.columns]
    if unread:
        raise NewhypError("not all of its arrays by row are containers.")
    return Reading(build, model, pymc_model, axes)


def as_frozen(build: Build) -> tuple[pm.Model, dict[Variable, Variable]]:
    """The function's own model with the numbers that it is to have, and the swaps that made it."""
    call, placement, swaps = build.call, build.placement, _constants(build)
    scaled = {
        name: placement.observed(name, placement.outcomes.columns) for name in placement.cells
    }
    observed = {
        name: pt.constant(values.astype(call.observed[name].dtype))
        for name, values in scaled.items()
        if not are_equal(call.observed[name], values)
    }
    return swapped(call.model, swaps, observed) if swaps or observed else call.model, swaps


def _placed(build: Build, roles: Any) -> Reading:
    pymc_model, swaps = as_frozen(build)
    if np.any(getattr(pymc_model.named_vars.get("loglikelihood_burn"), "get_value", int)()):
        raise NewhypError(
            "`loglikelihood_burn` leaves rows out of its score. Leave that out, and give the first "
            "state a proper prior."
        )
    variables = {key: build.call.arrays[key].variable for key in build.lags}
    lagged = {key: swaps.get(x, x) for key, x in variables.items()}
    return Reading(
        build,
        PlacedModel.of(pymc_model, roles, build.placement, lagged, build.looks_back),
        pymc_model,
        None,
    )
