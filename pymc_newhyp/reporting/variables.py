"""One hypothesis's draws, under the names, dims and coords of its model."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import product
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import pandas as pd
import xarray as xr

from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import EvaluationError, NewhypError, about
from pymc_newhyp.inference.posterior import Posterior
from pymc_newhyp.parallel import one_thread
from pymc_newhyp.reporting.lazy import lazy_draws
from pymc_newhyp.streams import Stream

SAMPLE_DIMS = ("chain", "draw")
# Past this many draws times rows, fresh draws take seconds for each hypothesis.
AFFORDABLE = 2**25
FEWER_DRAWS = 400

_points: WeakKeyDictionary[Posterior, np.ndarray] = WeakKeyDictionary()


def fresh_points(state: State, member: Member) -> np.ndarray:
    """The draws behind `.idata`, each chain from a run of its own.

    They stay the same until the hypothesis takes in more rows.
    """
    posterior, settings = member.posterior, state.settings
    if member.ruled_out:
        raise NewhypError(f"Hypothesis {member.name!r} has no posterior. {member.ruled_out}")
    if posterior not in _points:
        with one_thread(), about(member.name):
            rng = settings.rng(posterior.store.count, Stream.IDATA)
            _points[posterior] = posterior.draws(settings.draws, rng, in_chains(settings.draws)[0])
    return _points[posterior]


def affordable_points(state: State, member: Member) -> np.ndarray:
    """The fresh draws; or, given many rows, some of the working draws, which may repeat."""
    if member.posterior.store.count * state.settings.draws <= AFFORDABLE:
        return fresh_points(state, member)
    return member.posterior.resampled(
        FEWER_DRAWS, state.settings.rng(state.step, Stream.FEWER_DRAWS)
    )


def in_chains(count: int) -> tuple[int, int]:
    """Four chains, or as many as divide the draws evenly."""
    chains = int(np.gcd(count, 4))
    return chains, count // chains


def dataset(variables: Mapping[str, xr.Variable], coords: Mapping[str, Any]) -> xr.Dataset:
    """The variables, with the `coords` that fit them, and positions for the other dims."""
    result = xr.Dataset({shown_as(name): variable for name, variable in variables.items()})
    return result.assign_coords(
        {
            dim: coords[dim] if len(coords.get(dim, ())) == size else np.arange(size)
            for dim, size in result.sizes.items()
            if isinstance(dim, str)
        }
    )


def shown_as(name: str) -> str:
    """xarray would take a variable named as a dim for that dim's labels."""
    return free_name(name, SAMPLE_DIMS)


def users_name(member: Member, name: str) -> str:
    """Bambi's centred intercept and its offsets stand for the term that the user wrote."""
    term, _, suffix = name.rpartition("_")
    internal = member.reader.formula and suffix in ("centered", "offset")
    return term if internal and term in member.model.variable_names else name


def shown_names(member: Member) -> list[str]:
    """The free variables and Deterministics that the user wrote."""
    return [n for n in member.model.variable_names if users_name(member, n) == n]


class Labeller:
    """Evaluates a hypothesis's variables, and names their axes.

    Attributes
    ----------
    rows
        The rows it has taken in; before any, those that its model holds.
    parameter_names
        The variables that do not depend on the rows.
    """

    def __init__(self, state: State, member: Member) -> None:
        self.model, store, original = member.model, member.posterior.store, member.reader.pymc_model
        self.rows = store.rows if store.count else self.model.held
        self.row_dim = self.model.row_dim or free_name("row", original.named_vars)
        self._as_built = not store.count or (
            member.origin != "added" and store.count == self.model.held.count
        )
        # A function's containers are in the table's order, which its coords need not be.
        own = member.is_dependent or (self._as_built and not member.reader.function)
        labels = original.coords.get(self.row_dim) if own else None
        positions = np.arange(self.rows.count) + (state.table.count - store.count) * bool(
            store.count
        )
        self.coords = {dim: _labels(values) for dim, values in self.model.coords.items()}
        dates = state.table.dates(positions) if store.count else None
        if labels is None and member.reader.function and store.count:
            labels = state.table.labels(positions[0], positions[-1] + 1)
        if dates is not None and not dates.hasnans:
            labels = dates
        self.coords[self.row_dim] = positions if labels is None else _labels(labels)
        by_row = self.model.per_row_names
        self.parameter_names = [name for name in shown_names(member) if name not in by_row]

    def dims(self, name: str, ndim: int, row_axis: int | None = None) -> list[str]:
        given = [*self.model.dims.get(name, ()), *[None] * ndim][:ndim]
        return [
            dim or (self.row_dim if axis == row_axis else f"{name}_dim_{axis}")
            for axis, dim in enumerate(given)
        ]

    def parameters(self, points: np.ndarray) -> dict[str, xr.Variable]:
        """Each of `parameter_names`, with dims (chain, draw, ...)."""
        names = self.parameter_names
        values = self.model.variables(points, names, self.rows) if names else {}
        return {
            name: xr.Variable(
                [*SAMPLE_DIMS, *self.dims(name, x.ndim - 1)],
                np.array(x).reshape(*in_chains(len(x)), *x.shape[1:]),
            )
            for name, x in values.items()
        }

    def by_row(self, name: str, points: np.ndarray) -> xr.Variable | None:
        """A Deterministic of the rows; None if it has data baked in that other rows lack."""

        def at(chosen: slice, rows: Rows = self.rows) -> np.ndarray:
            return self.model.variables(points[chosen], [name], rows)[name]

        try:
            longer = Rows.join([self.rows, self.rows.take(slice(1))])
            grown = at(slice(1), longer).shape[1:]
        except EvaluationError:
            if not self._as_built:
                return None
            grown = None
        try:
            first = at(slice(1))
        except EvaluationError:
            return None
        shape, sample = first.shape[1:], in_chains(len(points))
        if not shape:
            values = np.concatenate([at(slice(i, i + 64)) for i in range(0, len(points), 64)])
            return xr.Variable(SAMPLE_DIMS, values.reshape(sample))
        axes = (
            i for i, n in enumerate(shape) if n == self.rows.count and (grown or ())[i:][:1] != (n,)
        )
        return xr.Variable(
            [*SAMPLE_DIMS, *self.dims(name, len(shape), next(axes, None))],
            lazy_draws(name, (*sample, *shape), first.dtype, lambda run, where: at(run)[:, where]),
        )


def scalars(variables: xr.Dataset) -> Iterator[tuple[str, np.ndarray]]:
    """The draws of each entry of each variable, under ArviZ's label for it."""
    for name, variable in variables.data_vars.items():
        labels = product(*(variable[dim].to_numpy() for dim in variable.dims[2:]))
        values = variable.to_numpy().reshape(math.prod(variable.shape[:2]), -1).T
        for label, draws in zip(labels, values, strict=True):
            yield f"{name}[{', '.join(map(str, label))}]" if label else str(name), draws


def free_name(name: str, taken: Iterable[str]) -> str:
    """`name`, with as many underscores as it needs not to be `taken`."""
    return free_name(f"{name}_", taken) if name in taken else name


def _labels(values: Sequence[Any]) -> np.ndarray:
    return pd.Index(list(values), tupleize_cols=False).to_numpy()
