"""Section 4.3: parameter values as hypotheses, in a set that does not die out.

Bayes' rule on a fixed set of points soon leaves all the weight on one. So after reweighting, light
points are pruned, and their places go to draws of the prior as tilted by the points' forecast
(Prop. 3), at the weights of Prop. 1. The forecast carries the past, and no outcome is stored.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.hypothesis import Bound
from pymc_newhyp.inference.fit import effective_size
from pymc_newhyp.limits import check_count, check_number, read_seed
from pymc_newhyp.models.binding import Table
from pymc_newhyp.reporting.variables import SAMPLE_DIMS, dataset
from pymc_newhyp.rows import Rows
from pymc_newhyp.scenarios import particle_steps as steps
from pymc_newhyp.scenarios.particle_memory import USE_ENSEMBLE
from pymc_newhyp.tilt import MAX_STRENGTH
from pymc_newhyp.work import Turn, one_thread

MAX_SIZE = 12
MIN_PARTICLES, MAX_PARTICLES = 100, 20_000
IDATA_DRAWS_PER_PARTICLE = 5
DIGESTS = 256
# Outcomes with this many bits do not come twice by chance.
TELLING_BITS = 40


@dataclass(frozen=True, eq=False)
class _State:
    cloud: steps.Cloud
    # The length and the digest of some of the latest batches.
    digests: tuple[tuple[int, bytes], ...]
    step: int = 0


class ParticleEnsemble:
    """A posterior held as weighted points, updated in bounded memory with no stored outcomes.

    A call that fails or is interrupted leaves the particles as they were.

    Parameters
    ----------
    model : pymc.Model, bambi.Model or Hypothesis
        With at most 12 parameters, all continuous. The particles start from its posterior on the
        rows it holds, which may be none.
    particles : int
        How many points to hold, from 100 to 20,000.
    strength : "seen" or float
        How many rows the particles' forecast counts for when newcomers are drawn. "seen" gives the
        posterior, and raises an error where it cannot. A number gives a tracker, which forgets and
        is wider than the posterior; the paper's rule is 1.
    random_seed : int or numpy.random.Generator, optional

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model() as model:
    ...     _ = pm.Bernoulli("heads", pm.Beta("chance", 1, 1), observed=[1, 0])
    >>> cloud = ParticleEnsemble(model, random_seed=1).update({"heads": [1] * 22 + [0] * 4})
    >>> round(float(cloud.idata.posterior["chance"].mean()), 1)
    0.8
    """

    def __init__(
        self,
        model: Any,
        *,
        particles: int = 200,
        strength: float | Literal["seen"] = "seen",
        random_seed: int | np.random.Generator | None = None,
    ) -> None:
        count = check_count(particles, "particles", MIN_PARTICLES, MAX_PARTICLES)
        self._strength, self._seed = _read_strength(strength), read_seed(random_seed)
        tracker, rng = self._strength is not None, self._rng(0)
        with one_thread(), about("model"):
            self._bound = bound = Bound(model)
            _check_model(bound, tracker)
            cloud = steps.start(bound, count, tracker, rng)
            # Find out now, and not at the first refill, whether it can forecast.
            bound.compiled.predict(cloud.resampled(1, rng), cloud.recent, rng)
        self._state, self._turn = _State(cloud, _telling_digest(bound, bound.held)), Turn()

    def _rng(self, *keys: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, *keys])

    def update(
        self, batch: pd.DataFrame | Mapping[str, Any], *, allow_repeat: bool = False
    ) -> Self:
        """Reweight the particles by new rows, and replace those that have become light.

        Parameters
        ----------
        batch : pandas.DataFrame or mapping of arrays
            As for `Ensemble.update`. A tracker refills once a call, so give it short batches.
        allow_repeat : bool
            Take the rows even if they start with a recent batch.
        """
        bound, table = self._bound, Table(batch)
        if not table.count:
            return self
        with self._turn, one_thread(), about("model"):
            state = self._state
            rows, rng = bound.bind(table, (), bound.held), self._rng(state.step + 1)
            if not allow_repeat:
                _refuse_repeat(rows, state.digests)
            if self._strength is None:
                cloud = steps.learn(bound, state.cloud, rows, rng)
            else:
                cloud = steps.track(bound, state.cloud, rows, self._strength, rng)
            digests = state.digests + _telling_digest(bound, rows)
            self._state = _State(cloud, digests[-DIGESTS:], state.step + 1)
        return self

    @property
    def ess(self) -> float:
        """The effective number of particles: one over the sum of their squared weights."""
        return effective_size(self._state.cloud.weights)

    @property
    def rows_seen(self) -> int:
        """How many rows it has taken in, with those that the model held."""
        return self._state.cloud.seen

    @property
    def idata(self) -> xr.DataTree:
        """The particles as one chain of equally weighted draws, in which each recurs by its weight.

        The group is `posterior`, or `prior` before any row. Take the effective size from `ess`, as
        ArviZ would count the copies.
        """
        cloud, compiled = self._state.cloud, self._bound.compiled
        rng, structure = self._rng(self._state.step, 1), compiled.structure
        points = rng.permutation(cloud.resampled(IDATA_DRAWS_PER_PARTICLE * cloud.count, rng))
        names = [name for name in compiled.variable_names if name not in compiled.per_row_names]
        variables = {}
        for name, values in compiled.variables(points, names, compiled.held).items():
            given = dict(enumerate(structure.dims.get(name, ())))
            dims = [given.get(axis) or f"{name}_dim_{axis}" for axis in range(values.ndim - 1)]
            variables[name] = xr.Variable([*SAMPLE_DIMS, *dims], np.array(values)[None])
        coords = {dim: pd.Series(labels).to_numpy() for dim, labels in structure.coords.items()}
        group = "posterior" if cloud.seen else "prior"
        return xr.DataTree.from_dict({group: dataset(variables, coords)})

    def __repr__(self) -> str:
        kind = "posterior" if self._strength is None else f"tracker of strength {self._strength:g}"
        return (
            f"<ParticleEnsemble: {kind}, {self.rows_seen:,} rows, "
            f"{self.ess:.0f} of {self._state.cloud.count} particles effective>"
        )


def _read_strength(strength: Any) -> float | None:
    if not isinstance(strength, str):
        return check_number(strength, "strength", 0, MAX_STRENGTH)
    if strength != "seen":
        raise NewhypError(f'`strength` must be "seen" or a number, not {strength!r}.')
    return None


def _check_model(bound: Bound, tracker: bool) -> None:
    """Refuse what the model's structure rules out. The rest shows only as rows arrive."""
    density, prior = bound.density, bound.density.prior
    if bound.compiled.own_rows_only:
        raise bound.cannot_take_rows()
    if prior.improper and (tracker or not bound.held.count):
        raise NewhypError(
            f"the prior of {prior.improper[0]!r} is improper, so particles cannot be drawn from "
            "it. Give it a proper prior."
        )
    if discrete := [parameter.name for parameter in prior.parameters if parameter.discrete]:
        reason = f"its parameter {discrete[0]!r} is discrete"
    elif not 1 <= prior.size <= MAX_SIZE:
        reason = f"it has {prior.size:,} parameters, and particles serve for 1 to {MAX_SIZE}"
    elif not tracker and density.labels:
        reason = "it is a mixture, whose posterior has several modes"
    elif not tracker and prior.size > steps.FEW_PARAMETERS and density.hierarchy.centred:
        reason = "it is hierarchical, and a few particles cannot fill the funnel of its posterior"
    else:
        return
    raise NewhypError(f"{reason}. {USE_ENSEMBLE}")


def _digest(rows: Rows) -> bytes:
    return hashlib.sha256(
        b"".join(rows.columns[n].tobytes() for n in sorted(rows.columns))
    ).digest()


def _telling_digest(bound: Bound, rows: Rows) -> tuple[tuple[int, bytes], ...]:
    """The rows' length and digest, unless rows like them could come again by chance."""
    bits = 0.0
    for outcome in bound.compiled.outcomes if rows.count else ():
        values = rows.columns[outcome.column].ravel()
        each = np.log2(len(np.unique(values))) + 4 * np.any(values % 1)
        bits += each * np.count_nonzero(np.diff(values))
    return ((rows.count, _digest(rows)),) if bits >= TELLING_BITS else ()


def _refuse_repeat(rows: Rows, digests: tuple[tuple[int, bytes], ...]) -> None:
    for count in {count for count, _ in digests if count <= rows.count}:
        if (count, _digest(rows.take(slice(count)))) in digests:
            raise NewhypError(
                f"it has already seen the first {count:,} rows of the batch. Pass only new rows. "
                "If these really are new, pass `allow_repeat=True`."
            )
