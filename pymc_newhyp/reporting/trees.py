"""Draws as the DataTrees that ArviZ takes."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.inference.fit import resample, to_weights
from pymc_newhyp.limits import allocate
from pymc_newhyp.model.layout import Factoring
from pymc_newhyp.parallel import one_thread
from pymc_newhyp.reporting import labellings
from pymc_newhyp.reporting.lazy import lazy_draws
from pymc_newhyp.reporting.variables import (
    SAMPLE_DIMS,
    Labeller,
    dataset,
    free_name,
    fresh_points,
    in_chains,
    shown_as,
    shown_names,
)
from pymc_newhyp.streams import Stream

# A longer Deterministic of the rows gets a group of its own, or az.summary would take minutes.
MAX_ROWS_IN_POSTERIOR = 5000
LABELLED_DRAWS = 500

Sampler = Callable[[Member, int, np.random.Generator], np.ndarray]


class UnlikeVariables(NewhypError):
    """Hypotheses use one name for variables that cannot be averaged."""


def idata(state: State, member: Member) -> xr.DataTree:
    """One hypothesis's draws. Arrays of draws by rows are computed when they are read."""
    if member.as_fitted is not member:
        # What it has learnt from the rows seen is also its prior for those to come.
        tree = idata(state, member.as_fitted)
        return tree.assign(prior=tree["posterior"].copy())
    points, labeller = fresh_points(state, member), Labeller(state, member)
    main = "posterior" if member.posterior.store.count else "prior"
    groups = {main: labeller.parameters(points)}
    for name in labeller.model.per_row_names if labeller.rows.count else ():
        if (variable := labeller.by_row(name, points)) is not None:
            long = math.prod(variable.shape[2:]) > MAX_ROWS_IN_POSTERIOR
            groups.setdefault(f"{main}_by_row" if long else main, {})[name] = variable
    if main == "posterior":
        of_rows = {
            "posterior_predictive": _replicates(state, member, labeller, points),
            "log_likelihood": _log_likelihood(member, labeller, points),
            "observed_data": _observed(member, labeller),
        }
        groups |= {group: variables for group, variables in of_rows.items() if variables}
    datasets = {group: dataset(variables, labeller.coords) for group, variables in groups.items()}
    sample = zip(SAMPLE_DIMS, map(np.arange, in_chains(len(points))), strict=True)
    datasets[main] = datasets[main].assign_coords(dict(sample))
    return _tree(datasets, [member])


def _tree(groups: Mapping[str, xr.Dataset], members: Sequence[Member]) -> xr.DataTree:
    tree = xr.DataTree.from_dict(groups)
    tree.attrs["inference_library"] = "pymc_newhyp"
    if unscored := [member.name for member in members if member.by_rule]:
        tree.attrs["not_yet_scored"] = unscored
    return tree


def _levels(member: Member, name: str) -> dict[str, list[str]]:
    """The attributes of an outcome that is coded from text."""
    levels = member.reader.levels.get(name)
    return {"levels": [str(level) for level in levels]} if levels else {}


def _observed(member: Member, labeller: Labeller) -> dict[str, xr.Variable]:
    held = {o.name: labeller.rows.columns[o.column] for o in labeller.model.outcomes}
    axes = {name: 0 if len(x) == labeller.rows.count else None for name, x in held.items()}
    return {
        name: xr.Variable(labeller.dims(name, x.ndim, axes[name]), x.copy(), _levels(member, name))
        for name, x in held.items()
    }


def _log_likelihood(
    member: Member, labeller: Labeller, points: np.ndarray
) -> dict[str, xr.Variable]:
    model, rows, outcomes = member.model, labeller.rows, labeller.model.outcomes
    if model.factoring is Factoring.JOINT:
        return {}

    def compute(run: slice, where: np.ndarray) -> np.ndarray:
        return model.pointwise(points[run], rows, where)

    name = outcomes[0].name if len(outcomes) == 1 else "joint"
    data = lazy_draws("log_likelihood", (*in_chains(len(points)), rows.count), float, compute)
    return {name: xr.Variable([*SAMPLE_DIMS, labeller.row_dim], data)}


def _replicates(
    state: State, member: Member, labeller: Labeller, points: np.ndarray
) -> dict[str, xr.Variable]:
    model, rows = labeller.model, labeller.rows

    def draw(run: slice) -> dict[str, np.ndarray]:
        with about(member.name):
            rng = state.settings.rng(rows.count, Stream.REPLICATES, int(run.start))
            return model.predict(points[run], rows, rng)

    def variable(name: str, column: str) -> xr.Variable:
        shape, dtype = first[column].shape[1:], first[column].dtype
        data = lazy_draws(
            name,
            (*in_chains(len(points)), *shape),
            dtype,
            lambda run, where: draw(run)[column][:, where],
        )
        dims = [*SAMPLE_DIMS, *labeller.dims(name, len(shape), 0)]
        return xr.Variable(dims, data, _levels(member, name))

    try:
        first = draw(slice(0, 1))
    except NewhypError:
        # A likelihood that cannot be drawn from still has a posterior. `predict` says why.
        return {}
    return {outcome.name: variable(outcome.name, outcome.column) for outcome in model.outcomes}


def predictions(
    state: State,
    predicted: Mapping[str, np.ndarray],
    observed: Rows | None,
    index: pd.Index | None,
) -> xr.DataTree:
    """Draws of the outcomes, of shape (draws, rows, ...), as one chain."""
    member = state.live[0]
    labeller, row = Labeller(state, member), free_name("row", predicted)
    coords = {dim: labels for dim, labels in labeller.coords.items() if dim != row}
    if index is not None:
        coords[row] = np.array(index.to_flat_index())

    def labelled(columns: Mapping[str, np.ndarray], lead: Sequence[str]) -> xr.Dataset:
        variables = {}
        for name, values in columns.items():
            dims = [*lead, row, *labeller.dims(name, values.ndim - len(lead))[1:]]
            variables[name] = xr.Variable(dims, values, _levels(member, name))
        return dataset(variables, coords)

    chain = {name: values[None] for name, values in predicted.items()}
    groups = {"posterior_predictive": labelled(chain, SAMPLE_DIMS)}
    if observed is not None:
        groups["observed_data"] = labelled(observed.columns, ())
    return _tree(groups, state.live)


def _afresh(member: Member, count: int, rng: np.random.Generator) -> np.ndarray:
    return member.posterior.draws(count, rng)


def average(state: State, var_names: Any, sampler: Sampler = _afresh) -> xr.DataTree:
    """Each variable's posterior, mixed over the hypotheses that have it."""
    by_holders: dict[tuple[int, ...], list[str]] = {}
    for name in _read_names(state, var_names):
        by_holders.setdefault(holders(state, name), []).append(name)
    parts, inclusion = [], {}
    for positions, names in by_holders.items():
        with one_thread():
            parts.append(_mixed(state, positions, names, sampler))
        probability = min(1.0, float(np.exp(state.live_log_weights[list(positions)]).sum()))
        for name in map(shown_as, names):
            parts[-1][name].attrs["inclusion_probability"] = inclusion[name] = probability
    try:
        posterior = xr.merge(parts, join="exact", compat="no_conflicts")
    except ValueError as error:
        raise NewhypError(
            "These variables share the name of a dim but not its coords. Average them one by one."
        ) from error
    groups = {"posterior": posterior, "inclusion_probability": xr.Dataset(inclusion)}
    return _tree(groups, [state.live[i] for i in sorted(set().union(*by_holders))])


def holders(state: State, name: str) -> tuple[int, ...]:
    """The positions, among the live members, of those that have a variable."""
    return tuple(i for i, m in enumerate(state.live) if name in shown_names(m))


def _read_names(state: State, var_names: Any) -> list[str]:
    names = list(var_names) if pd.api.types.is_list_like(var_names) else [var_names]
    known = list(dict.fromkeys(n for m in state.live for n in shown_names(m)))
    own = {shown_as(name): name for name in known}
    names = [own.get(name, name) if isinstance(name, str) else name for name in names]
    for name in names or [var_names]:
        if not isinstance(name, str) or name not in known:
            raise NewhypError(
                f"No hypothesis with any weight has a variable {name!r}. Choose among {known}."
            )
    return list(dict.fromkeys(names))


def _mixed(
    state: State, positions: Sequence[int], names: Sequence[str], sampler: Sampler
) -> xr.Dataset:
    """Joint draws of `names`, which the live members at `positions` all have."""
    count, rng = state.settings.draws, state.settings.rng(state.step, Stream.AVERAGE)
    members = [state.live[i] for i in positions]
    weights, (chains, length) = (
        to_weights(state.live_log_weights[list(positions)]),
        in_chains(count),
    )
    layouts = [_selected(state, m, names, m.posterior.resampled(1, rng)) for m in members]
    for member, layout in zip(members, layouts, strict=True):
        _check_same_layout(member, layout, members[0], layouts[0])
    mixed = {
        name: allocate(
            (count, *x.shape[2:]),
            f"The average of {name!r}",
            np.result_type(*(layout[name].dtype for layout in layouts)),
        )
        for name, x in layouts[0].data_vars.items()
    }
    sample: list[tuple[Member, np.ndarray, np.ndarray]] = []
    for chain, own in enumerate(rng.spawn(chains)):
        sources = own.permutation(resample(weights, length, own))
        for source in np.unique(sources):
            member, slots = members[source], chain * length + np.flatnonzero(sources == source)
            with about(member.name):
                points = sampler(member, len(slots), own)
                drawn = _selected(state, member, names, points)
                for name, values in mixed.items():
                    values[slots] = drawn[name].to_numpy().reshape(len(slots), *values.shape[1:])
            every = -(-count // LABELLED_DRAWS)
            sample.append((member, points[::every], slots[::every]))
    _check_one_labelling(sample, mixed)
    variables = {
        str(name): xr.Variable(layouts[0][name].dims, x.reshape(*in_chains(count), *x.shape[1:]))
        for name, x in mixed.items()
    }
    return dataset(variables, {str(d): x.to_numpy() for d, x in layouts[0].coords.items()})


def _check_one_labelling(
    sample: Sequence[tuple[Member, np.ndarray, np.ndarray]], mixed: Mapping[Any, np.ndarray]
) -> None:
    """`sample` has some points of each hypothesis, and their places among the `mixed` draws."""
    slots = np.concatenate([places for _, _, places in sample])
    sources = [(member, points) for member, points, _ in sample]
    if found := labellings.mixed_up(sources, {name: x[slots] for name, x in mixed.items()}):
        names = list(dict.fromkeys(member.name for member, _ in sources))
        raise UnlikeVariables(
            f"{found[0]!r} belongs to a mixture's components, and the draws of {names} do not "
            "number those alike, so its average would blend different components. Give each "
            "model one vector of component means with `transform=ordered`, or average a "
            "Deterministic that does not depend on the labels."
        )


def _selected(state: State, member: Member, names: Sequence[str], points: np.ndarray) -> xr.Dataset:
    labeller = Labeller(state, member)
    parameters, variables = labeller.parameters(points), {}
    for name in names:
        variable = parameters[name] if name in parameters else labeller.by_row(name, points)
        if variable is None or not (name in parameters or _has_all_rows(state, member)):
            raise UnlikeVariables(
                f"{name!r} depends on the rows, and hypothesis {member.name!r} does not have it "
                "for all those seen. Read it from each `.idata`, or use `predict`."
            )
        variables[name] = variable
    return dataset(variables, labeller.coords)


def _has_all_rows(state: State, member: Member) -> bool:
    return member.posterior.store.count == state.table.count > 0


def _check_same_layout(member: Member, own: xr.Dataset, first: Member, theirs: xr.Dataset) -> None:
    def labels(x: xr.DataArray) -> list[list[Any]]:
        return [x[dim].to_numpy().tolist() for dim in x.dims[2:]]

    pairs = zip(member.model.scales.values(), first.model.scales.values(), strict=False)
    if not all(ours.is_like(other) for ours, other in pairs):
        raise UnlikeVariables(
            f"Hypotheses {member.name!r} and {first.name!r} observe the outcome on different "
            f"scales, so {next(iter(own.data_vars))!r} does not mean the same in both. Read it "
            "from each `.idata`, or use `predict`."
        )
    for name in own.data_vars:
        if labels(own[name]) != labels(theirs[name]):
            raise UnlikeVariables(
                f"{name!r} has other coords, or another shape, in hypothesis {member.name!r} "
                f"{own[name].shape[2:]} than in {first.name!r} {theirs[name].shape[2:]}. Give what "
                "they share a name of its own, with pm.Deterministic, and average that."
            )
