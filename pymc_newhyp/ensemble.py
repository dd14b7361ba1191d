"""Algorithm 1: a set of hypotheses that learns from batches, and that new ones can join."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import xarray as xr
from narwhals.typing import IntoDataFrame

from pymc_newhyp.algorithm import add, predict, start, update
from pymc_newhyp.algorithm.replay import replay as replay_seen
from pymc_newhyp.algorithm.state import Settings, State
from pymc_newhyp.algorithm.surprise import surprise
from pymc_newhyp.data.batch import Batch
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.evidence import TOLERANCE
from pymc_newhyp.forecast import Forecast
from pymc_newhyp.io import storage
from pymc_newhyp.limits import MAX_DRAWS, check_count, check_number, read_seed
from pymc_newhyp.parallel import Runner, Turn, one_thread
from pymc_newhyp.reporting import html, tables, trees
from pymc_newhyp.reporting.view import HypothesisView
from pymc_newhyp.streams import Stream

type Data = pd.DataFrame | Mapping[str, Any] | IntoDataFrame


class Ensemble:
    """Models of the same outcomes, each weighted by how well it has predicted them.

    A call that fails or is interrupted leaves the ensemble as it was. Calls that change it take
    turns, if they come from several threads.

    Parameters
    ----------
    models : mapping
        From each name to a function that makes a PyMC or Bambi model of a DataFrame, to such a
        model, or to a `Hypothesis`. Models all hold the same outcomes, possibly none yet.
    data : DataFrame or mapping of arrays, optional
        The starting rows, in the form that batches will have. Functions are built on them, each
        container of a model is compared with its column, and all the columns are kept and saved.
    outcome : str or list of str, optional
        The outcome's column, where neither its name nor its values in `data` show it. Several go
        in the order of the first model's observed variables. Any other column that a function's
        model observes is an input.
    prior : mapping, optional
        Prior probability of each hypothesis, which its evidence then multiplies. Equal by default.
    weights : mapping or pandas.DataFrame, optional
        Weights to start at exactly, such as `az.compare`'s table.
    forgetting : float
        Before each row, the weights are raised to this power, so that a beaten model can come
        back. That holds for the starting rows too, unless `weights` is given. Posteriors forget
        nothing.
    draws : int
        How many draws `.idata`, `predict` and `forecast` return.
    tolerance : float
        The largest Monte Carlo standard error allowed in a fit's log score.
    executor : concurrent.futures.Executor or distributed.Client, optional
        Runs the hypotheses side by side, with the same results.
    progressbar : bool
        Whether to show a progress bar on work that takes more than two seconds.
    random_seed : int or numpy.random.Generator, optional

    Examples
    --------
    >>> import pymc as pm
    >>> def coin(chance):
    ...     with pm.Model() as model:
    ...         pm.Bernoulli("heads", chance, observed=[1, 1])
    ...     return model
    >>> ensemble = Ensemble({"fair": coin(0.5), "bent": coin(0.75)})
    >>> ensemble.update({"heads": [1, 0]}).weights.round(2).to_dict()
    {'fair': 0.37, 'bent': 0.63}
    """

    def __init__(
        self,
        models: Mapping[str, Any],
        data: Data | None = None,
        outcome: str | Sequence[str] | None = None,
        *,
        prior: Mapping[str, float] | pd.Series | None = None,
        weights: Mapping[str, float] | pd.Series | pd.DataFrame | None = None,
        forgetting: float = 1.0,
        draws: int = 4000,
        tolerance: float = TOLERANCE,
        executor: Any = None,
        progressbar: bool = True,
        random_seed: int | np.random.Generator | None = None,
    ) -> None:
        settings = Settings(
            forgetting=check_number(forgetting, "forgetting", 1e-6, 1),
            draws=check_count(draws, "draws", 16, MAX_DRAWS),
            tolerance=check_number(tolerance, "tolerance", 1e-3, 10),
            seed=read_seed(random_seed),
            weights_given=weights is not None,
        )
        self._runner, self._turn = Runner(executor, progressbar), Turn()
        self._state: State = start.start(
            models, data, outcome, prior, weights, settings, self._runner
        )

    def update(self, batch: Data, *, allow_repeat: bool = False) -> Self:
        """Multiply each weight by its hypothesis's joint predictive density of new rows.

        Parameters
        ----------
        batch : DataFrame or mapping of arrays
            Functions get these rows after those seen. In a model, columns go to the `pm.Data`
            containers of the same name, and an outcome may also be named by its observed variable.
        allow_repeat : bool
            Take the rows even if they look like rows already seen.
        """
        with self._turn:
            self._state = update.update(self._state, self._batch(batch), allow_repeat, self._runner)
        return self

    def add(
        self,
        name: str,
        model: Any,
        *,
        data: Data | None = None,
        design: Data | None = None,
        strength: float | Literal["auto"] = "auto",
        self_forecast: Literal["prior", "implicit"] | None = None,
        guess: Mapping[str, float] | pd.Series | None = None,
        replay: bool = False,
    ) -> Self:
        """Add a hypothesis, with the weight of Prop. 1 and a prior that has learnt from the past.

        It is scored only on rows that arrive later, not on the outcomes it holds.

        Parameters
        ----------
        name : str
        model : callable, pymc.Model, bambi.Model or Hypothesis
            A function is built on the ensemble's table. Build a model on real rows, such as the
            next batch, which show how a new input goes with the old ones.
        data : DataFrame or mapping of arrays, optional
            All the rows seen, to fill in columns that the ensemble's table lacks. It must agree
            with the columns that the table has.
        design : DataFrame or mapping of arrays, optional
            Rows, without outcomes, at which the old hypotheses forecast. By default those that
            `model` holds, and a sample of the rows seen unless it inherits those. A function that
            needs a new column takes real rows with that column here.
        strength : "auto" or float
            With "auto" it inherits the old rows, with any input that they lack integrated out, and
            Prop. 3 shapes what they leave free. A number is Prop. 3 alone, with a forecast that
            counts for so many rows; 0 leaves the prior as it is.
        self_forecast : {None, "prior", "implicit"}
            Include the newcomer's own forecast: from its prior, as in the paper's eq. 11, or from
            its tilted prior. It then inherits nothing.
        guess : mapping, optional
            Prior guess over the old hypotheses and the new one. Uniform by default.
        replay : bool
            Fit it to all the rows seen, untilted, and weigh it as if it had been there from the
            start. A model must hold those rows.
        """
        if replay and not (design is None and self_forecast is None and strength == "auto"):
            raise NewhypError(
                "`replay=True` fits the model untilted. Leave out `design`, `strength` and "
                "`self_forecast`, or leave out `replay`."
            )
        with self._turn:
            state, runner = self._state, self._runner
            if replay:
                new = replay_seen(state, name, model, data, guess, runner)
            else:
                with one_thread(), runner.progress("Adding"):
                    new = add.add(state, name, model, data, design, strength, self_forecast, guess)
            self._state = new
        return self

    def prune(self, below: float = 0.001) -> Self:
        """Drop the hypotheses whose weight is under `below`. The history keeps them."""
        with self._turn:
            light = self.weights < check_number(below, "below", 0, 1)
            self._state = update.drop(self._state, list(light.index[light]), "prune")
        return self

    def remove(self, name: str) -> Self:
        """Drop a hypothesis. The history keeps it."""
        with self._turn:
            self._state = update.drop(self._state, [self._state.member(name).name], "remove")
        return self

    @property
    def log_weights(self) -> pd.Series:
        """The log of each weight, which stays exact when the weight underflows."""
        state = self._state
        names = pd.Index(state.names, name="hypothesis")
        return pd.Series(state.log_weights.copy(), names, name="log_weight")

    @property
    def weights(self) -> pd.Series:
        """The probability of each hypothesis."""
        return np.exp(self.log_weights).rename("weight")

    @property
    def entry_weight(self) -> float:
        """The weight that Prop. 1 would give a newcomer now: the room left for something else."""
        return self._state.entry_weight

    @property
    def history(self) -> pd.DataFrame:
        """One row for each step and hypothesis.

        `event` is start, update, add, prune or remove; `rows` counts the rows seen so far; `weight`
        is after the step; `log_score` and `log_score_se` are for that step's rows alone. If the
        rows' index has dates, `date` is the last one so far.
        """
        return self._state.history

    def __getitem__(self, name: str) -> HypothesisView:
        state = self._state
        return HypothesisView(state.member(name), state)

    def __iter__(self) -> Iterator[str]:
        return iter(self._state.names)

    def __len__(self) -> int:
        return len(self._state.members)

    def forecast(self, design: Data) -> Forecast:
        """The weighted mixture's forecast at the rows of `design`, for `tilt_prior`."""
        state = self._state
        rng = state.settings.rng(state.step, Stream.FORECAST)
        draws = predict.predictive_draws(state, self._batch(design), state.settings.draws, rng)
        return Forecast(draws, copy.deepcopy(design), state.outcomes)

    def predict(
        self,
        rows: Data,
        *,
        draws: int | None = None,
        random_seed: int | np.random.Generator | None = None,
    ) -> xr.DataTree:
        """Model-averaged draws of the outcomes at `rows`, which need no outcomes.

        Returns
        -------
        xarray.DataTree
            `posterior_predictive`, with dims (chain, draw, row), and `observed_data` if `rows` has
            every outcome. A DataFrame's index labels the rows.
        """
        state, batch = self._state, self._batch(rows)
        count = state.settings.draws if draws is None else check_count(draws, "draws", 1, MAX_DRAWS)
        rng = state.settings.rng(state.step, Stream.PREDICT)
        if random_seed is not None:
            rng = np.random.default_rng(read_seed(random_seed))
        observed = predict.observed_outcomes(state, batch)
        predicted = predict.predictive_draws(state, batch, count, rng)
        return trees.predictions(state, predicted, observed, batch.index)

    def score(self, rows: Data) -> np.ndarray:
        """The log predictive density of each row under the weighted mixture. Changes nothing."""
        with one_thread():
            return predict.score(self._state, self._batch(rows))

    def surprise(self, batch: Data) -> float:
        """The chance of a batch that scores this badly, if one of the hypotheses is true.

        Call it before `update`. Weights say only which model is best; a small surprise says that
        all of them are bad. It is a Monte Carlo p-value, never below one over its replicates.
        """
        with one_thread():
            return surprise(self._state, self._batch(batch))

    def summary(self) -> pd.DataFrame:
        """Each weight with its Monte Carlo error, where it came from, and the rows behind it."""
        return tables.summary(self._state)

    def compare(self) -> pd.DataFrame:
        """`az.compare` on the rows that every hypothesis has been scored on.

        The scores are leave-one-out, or one step ahead if a function's rows are not independent.
        """
        return tables.compare(self._state)

    def average(self, var_names: str | Sequence[str]) -> xr.DataTree:
        """The model-averaged posterior of `var_names`, with each one's inclusion probability."""
        return trees.average(self._state, var_names)

    def report(self, path: str | PathLike[str]) -> None:
        """Write one self-contained HTML file, for a reader who does not run Python."""
        html.write_report(self._state, path)

    def save(self, path: str | PathLike[str]) -> None:
        """Write one netCDF file, atomically. It holds the ensemble's table."""
        storage.save(self._state, path)

    @classmethod
    def load(
        cls,
        path: str | PathLike[str],
        models: Mapping[str, Any],
        *,
        executor: Any = None,
        progressbar: bool = True,
    ) -> Self:
        """Resume a saved ensemble, with no refit.

        Models are code, so `models` gives each hypothesis again, as it was first given.
        """
        ensemble = cls.__new__(cls)
        ensemble._runner, ensemble._turn = Runner(executor, progressbar), Turn()
        ensemble._state = storage.load(path, models)
        return ensemble

    def _batch(self, rows: Data) -> Batch:
        return Batch(rows, self._state.table.levels)

    def __repr__(self) -> str:
        return tables.as_text(self._state)

    def _repr_html_(self) -> str:
        return tables.as_html(self._state)
