"""Section 4.3: parameter values as hypotheses, in a set that does not die out.

Bayes' rule on a fixed set of points soon leaves all the weight on one. So after reweighting, light
points are pruned, and their places go to draws of the prior as tilted by the points' forecast
(Prop. 3), at the weights of Prop. 1. The forecast carries the past, and no outcome is stored.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr

from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.guard import ENOUGH_PASSED
from pymc_newhyp.data.repeats import Ledger
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.hypothesis import read
from pymc_newhyp.inference.fit import effective_size
from pymc_newhyp.limits import check_count, check_number, read_seed
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Factoring
from pymc_newhyp.model.reader import Reader
from pymc_newhyp.parallel import Turn, one_thread
from pymc_newhyp.reporting.variables import SAMPLE_DIMS, dataset
from pymc_newhyp.scenarios import particle_steps as steps
from pymc_newhyp.scenarios.particle_memory import USE_ENSEMBLE
from pymc_newhyp.tilt import MAX_STRENGTH

MAX_PARAMETERS = 12
MIN_PARTICLES, MAX_PARTICLES = 100, 20_000
IDATA_DRAWS_PER_PARTICLE = 5
# Repeats are looked for among this many of the latest rows, of which only hashes are kept.
REMEMBERED_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class _State:
    cloud: steps.Cloud
    reader: Reader
    ledger: Ledger
    step: int = 0

    def __deepcopy__(self, memo: Any) -> Self:
        return self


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
            reader = read(model)
            self._model = reader.model
            _check_model(self._model, tracker)
            cloud = steps.start(self._model, count, tracker, rng)
            # Find out now, and not at the first refill, whether it can forecast.
            self._model.predict(cloud.resampled(1, rng), cloud.recent, rng)
        ledger = Ledger([outcome.column for outcome in self._model.outcomes])
        ledger = ledger.extended(self._model.held.take(slice(-REMEMBERED_ROWS, None)))
        self._state, self._turn = _State(cloud, reader, ledger), Turn()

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
            Take the rows even if they look like some of the last 10,000.
        """
        model, given = self._model, Batch(batch)
        if not given.count:
            return self
        with self._turn, one_thread(), about("model"):
            state, reader = self._state, self._state.reader
            rows, rng = reader.rows(given, (), model.held), self._rng(state.step + 1)
            ledger = state.ledger.extended(rows) if allow_repeat else state.ledger.checked(rows)
            if self._strength is None:
                cloud = steps.learn(model, state.cloud, rows, rng)
            else:
                cloud = steps.track(model, state.cloud, rows, self._strength, rng)
            if cloud.seen - model.held.count >= ENOUGH_PASSED and not reader.confirmed:
                # From here on a column may drift, and no earlier values are kept to judge that by.
                reader = replace(reader, confirmed=frozenset([*model.columns, *reader.built_on]))
            self._state = _State(cloud, reader, ledger.latest(REMEMBERED_ROWS), state.step + 1)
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
        cloud, model, rng = self._state.cloud, self._model, self._rng(self._state.step, 1)
        points = rng.permutation(cloud.resampled(IDATA_DRAWS_PER_PARTICLE * cloud.count, rng))
        names = [name for name in model.variable_names if name not in model.per_row_names]
        variables = {}
        for name, values in model.variables(points, names, model.held).items():
            given = dict(enumerate(model.dims.get(name, ())))
            dims = [given.get(axis) or f"{name}_dim_{axis}" for axis in range(values.ndim - 1)]
            variables[name] = xr.Variable([*SAMPLE_DIMS, *dims], np.array(values)[None])
        coords = {dim: pd.Series(labels).to_numpy() for dim, labels in model.coords.items()}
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


def _check_model(model: Model, tracker: bool) -> None:
    """Refuse what the model's structure rules out. The rest shows only as rows arrive."""
    prior = model.prior
    if model.factoring is not Factoring.INDEPENDENT:
        raise model.cannot_take_rows()
    if prior.improper and (tracker or not model.held.count):
        raise NewhypError(
            f"the prior of {prior.improper[0]!r} is improper, so particles cannot be drawn from "
            "it. Give it a proper prior."
        )
    if discrete := [parameter.name for parameter in prior.parameters if parameter.discrete]:
        reason = f"its parameter {discrete[0]!r} is discrete"
    elif not 1 <= prior.size <= MAX_PARAMETERS:
        reason = f"it has {prior.size:,} parameters, and particles serve for 1 to {MAX_PARAMETERS}"
    elif not tracker and model.labels:
        reason = "it is a mixture, whose posterior has several modes"
    elif not tracker and prior.size > steps.FEW_PARAMETERS and model.hierarchy.centred:
        reason = "it is hierarchical, and a few particles cannot fill the funnel of its posterior"
    else:
        return
    raise NewhypError(f"{reason}. {USE_ENSEMBLE}")
