"""Checks that a model means the same for new rows as for the rows it was built on."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from pymc.distributions.censored import CensoredRV
from pymc.distributions.custom import CustomDistRV, CustomSymbolicDistRV
from pymc.distributions.distribution import DiracDeltaRV
from pytensor.graph import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.scalar import basic as scalar
from pytensor.tensor.basic import ARange, Join
from pytensor.tensor.elemwise import DimShuffle, Elemwise
from pytensor.tensor.math import Dot
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.shape import Shape
from pytensor.tensor.subtensor import AdvancedSubtensor

from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import OR_AS_FUNCTION, EvaluationError, NewhypError
from pymc_newhyp.model.backend.graphs import is_foreign, op_of, reads
from pymc_newhyp.model.pymc.structure import Structure

ROW_BY_ROW = Elemwise | DimShuffle | Join | RandomVariable
# How far apart two log densities may be, relative to their size, and still count as equal.
ROUNDING, SOLVER_ERROR = 1e-8, 1e-3


def rows_are_independent(
    pointwise: Callable[[Rows], np.ndarray], rows: Rows, structure: Structure
) -> bool:
    """Whether a few of the rows, in another order, have the likelihood they have among all."""
    last, noise = rows.count - 1, SOLVER_ERROR if structure.has_solver else ROUNDING
    # Two samples with no row in common, so that a minimum or a maximum is missing from one.
    few = np.array([last, last // 3, last // 2, last, -(-2 * last // 3)][: 4 if last == 4 else 5])
    try:
        whole = pointwise(rows)
        parts = [(index, pointwise(rows.take(index))) for index in (few, np.zeros(1, int))]
    except EvaluationError:
        # Arrays of two lengths have met.
        return False
    return whole.shape[1] == rows.count and all(
        part.shape[1] == len(index)
        and agree(whole[:, index], part, noise)
        and np.isfinite(part[np.isfinite(whole[:, index])]).all()
        for index, part in parts
    )


def values_cannot_mix_rows(structure: Structure) -> bool:
    """Whether rows that are independent for some values are so for all."""
    if structure.likelihood_potentials:
        return False
    per_row = set(structure.inputs.values())
    for node in toposort(structure.distributions):
        varies = [x in per_row for x in node.inputs]
        if not any(varies) or isinstance(node.op, Shape):
            continue
        core = getattr(node.op, "core_op", node.op)
        if not (
            (isinstance(core, ROW_BY_ROW) and not isinstance(core, CustomDistRV))
            or (isinstance(core, Dot) and not all(varies))
            or (isinstance(core, AdvancedSubtensor) and not varies[0])
        ):
            return False
        per_row.update(node.outputs)
    return True


def agree(first: np.ndarray, second: np.ndarray, noise: float = ROUNDING) -> bool:
    """Whether two log densities are equal wherever both are finite."""
    both = np.isfinite(first) & np.isfinite(second)
    return bool(np.all(np.abs(first[both] - second[both]) <= noise * (1 + np.abs(first[both]))))


def own_rows_reason(structure: Structure) -> str:
    """Why the form of a model ties it to the rows it holds, if it does."""
    if structure.imputed:
        return (
            f"PyMC imputes values of {structure.imputed[0]!r} in the rows it holds. Drop rows with "
            "a missing outcome, and fill in missing covariates before the model is built."
        )
    if structure.joint:
        return (
            f"the likelihood of {structure.joint[0]!r} is not one factor for each row (as with an "
            "observed random walk or AR process, a single number, a marginalised variable, or "
            "outcomes of unequal lengths). Give each outcome one entry a row, with lagged columns "
            "for a time series, pm.Mixture for a latent class and pm.Censored for censoring."
        )
    if structure.read_by_prior:
        return latent_reason(structure) or (
            f"its prior reads the per-row container {structure.read_by_prior[0]!r}, so it would "
            "change with each batch. Give the prior fixed numbers."
        )
    if structure.held.count == 1:
        return (
            dependence_reason(structure) if _baked_arrays(structure) else latent_reason(structure)
        )
    return ""


def latent_reason(structure: Structure) -> str:
    for parameter in structure.parameters:
        by_row = structure.row_dim and structure.row_dim in structure.dims.get(parameter.name, ())
        if by_row or (structure.held.count > 1 and parameter.shape[:1] == (structure.held.count,)):
            return (
                f"{parameter.name!r} is a latent variable with one value for each row. Integrate "
                "it out (with pm.Mixture, pm.StudentT or pm.NegativeBinomial, say), or index it "
                "by a group column."
            )
    return ""


def refuse_discrete_latents(structure: Structure) -> None:
    """No sampler here can sum over a discrete value for each of many rows."""
    count = structure.held.count
    for parameter in structure.parameters:
        if parameter.discrete and count > 12 and parameter.shape[:1] == (count,):
            if parameter.kind == "hidden":
                raise NewhypError(
                    f"{parameter.name.rpartition('::')[0]!r} has a point mass for each row, which "
                    "makes a discrete latent variable for each. Integrate it out, by giving the "
                    "outcome itself a pm.Mixture of its distributions at the mass and off it."
                )
            raise NewhypError(
                f"{parameter.name!r} is a discrete latent variable with one value for each row. "
                "Sum it out, with pm.Mixture or a zero-inflated distribution."
            )


def dependence_reason(structure: Structure) -> str:
    """The likely reason why a model's rows are not independent."""
    if _baked_arrays(structure):
        return (
            "its covariates are baked in as constants. Put each per-row array in a "
            "pm.Data container named as its column."
        )
    return latent_reason(structure) or (
        "the likelihood of a row depends on which rows share its batch, as with `x - x.mean()` "
        f"on a container (it reads {structure.containers}). Centre and scale with fixed numbers, "
        "and pass lags as columns."
        + " If it calls a solver, tighten that solver's tolerance."
        * structure.has_solver
    )


def _baked_arrays(structure: Structure) -> bool:
    return any(
        (isinstance(x, Constant) or isinstance(op_of(x), ARange))
        and getattr(x.type, "shape", ())[:1] == (structure.held.count,)
        and x.name not in structure.fixed
        and (structure.held.count > 1 or "float" in x.dtype)
        for x in reads(structure.distributions)
    )


@dataclass(frozen=True, eq=False)
class Range:
    """A per-row quantity that must lie between zero and `limit`, and what to say if it does not."""

    value: Variable
    limit: Variable
    columns: str
    codes: bool

    def check(self, values: np.ndarray, limit: float) -> None:
        for where in np.argwhere((values < 0) | (values > limit * (1 + 1e-12))):
            raise NewhypError(
                f"it has {limit + 1} levels of {self.columns}, but row {where[0]} has code "
                f"{values[*where]}. Give the model as a function of the rows, or list every "
                "group in its coords, including those with no rows yet, and code them from 0."
                if self.codes
                else f"row {where[0]} of {self.columns} lies outside the HSGP's boundary, which "
                "was fixed when the model was built. Give it an `L` that covers all rows to come."
            )


def ranges(structure: Structure) -> list[Range]:
    """Group codes and HSGP inputs, which give a wrong number in silence when out of range."""
    found = []
    parameters = {parameter.value for parameter in structure.parameters}

    def columns_of(variable: Variable) -> str:
        graph = reads([variable])
        names = [repr(name) for name, x in structure.inputs.items() if x in graph]
        return "" if graph & parameters else " and ".join(names)

    roots = [*structure.distributions]
    if structure.likelihood_potentials:
        roots.append(structure.log_likelihood)
    for node in toposort(roots):
        if isinstance(node.op, AdvancedSubtensor):
            array, *indices = node.inputs
            for axis, entry in enumerate(node.op.idx_list):
                if isinstance(entry, slice) or indices[entry].dtype == "bool":
                    continue
                if names := columns_of(indices[entry]):
                    found.append(Range(indices[entry], array.shape[axis] - 1, names, codes=True))
        elif (basis := _hsgp_position(node.outputs[0])) and (names := columns_of(basis[0])):
            found.append(Range(basis[0], 2 * basis[1].max(), names, codes=False))
    return found


def _hsgp_position(variable: Variable) -> tuple[Variable, Variable] | None:
    """`x + L` and `L`, if this is a basis function `sin(sqrt(eigenvalue) * (x + L))`."""
    if not isinstance(op_of(variable), scalar.Sin | scalar.Cos):
        return None
    (angle,) = variable.owner.inputs
    if not isinstance(op_of(angle), scalar.Mul) or len(angle.owner.inputs) != 2:
        return None
    frequency, position = angle.owner.inputs
    while isinstance(op_of(frequency), DimShuffle):
        (frequency,) = frequency.owner.inputs
    if isinstance(op_of(frequency), scalar.Sqrt) and isinstance(op_of(position), scalar.Add):
        return position, position.owner.inputs[-1]
    return None


def may_have_point_masses(structure: Structure) -> bool:
    """Whether the likelihood has anything in it but the library's plain distributions."""
    return bool(structure.likelihood_potentials) or any(
        isinstance(op, CustomDistRV | CustomSymbolicDistRV | CensoredRV | DiracDeltaRV)
        or (isinstance(op, RandomVariable) and is_foreign(op))
        for op in map(op_of, reads(structure.distributions))
    )


def undrawable_reason(structure: Structure) -> str:
    """Why a model has no forecast, if its graph shows that it has none."""
    if structure.likelihood_potentials:
        return (
            f"its likelihood includes the Potential {structure.likelihood_potentials[0]!r}. Write "
            "that as an observed variable, such as a pm.Censored or a pm.CustomDist with `random=`."
        )
    if structure.joint:
        return f"{own_rows_reason(structure)} {OR_AS_FUNCTION}"
    for outcome, distribution in zip(structure.outcomes, structure.drawable, strict=True):
        if structure.inputs[outcome.column] in reads([distribution]):
            return (
                f"the distribution of {outcome.name!r} reads that outcome itself. Pass bounds and "
                "lags as columns of their own."
            )
    return ""
