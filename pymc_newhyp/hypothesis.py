"""A hypothesis as the user gives it: a model, and more on how to read it."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any, Literal

import pymc as pm

from pymc_newhyp.data.table import Table
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.function.calls import Call
from pymc_newhyp.model.function.tracing import observed_columns
from pymc_newhyp.model.reader import Reader


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A model, with draws that you already have, or more on how to read it and its rows.

    Parameters
    ----------
    model : callable, pymc.Model or bambi.Model
        A function takes a DataFrame and returns a model. It goes with `potentials` alone.
    idata : xarray.DataTree, optional
        Posterior draws from any sampler. They guide the fit and the search for modes. They are
        checked against the model, so that wrong draws cost time and never give a wrong number.
    prepare : callable, optional
        ``prepare(batch)`` returns the values of `pm.Data` containers, by name: design matrices,
        codes, scaled columns. Containers that it leaves out take the column of the same name.
    potentials : mapping, optional
        From the name of a `pm.Potential` to "prior" or "likelihood", where its graph does not show
        which it is. A prior is normalised, and a likelihood counts in the evidence.

    Examples
    --------
    >>> import numpy as np
    >>> import pymc as pm
    >>> with pm.Model() as model:
    ...     mean = pm.Normal("slope") * pm.Data("log_x", [0.0, 1.0])
    ...     _ = pm.Normal("y", mean, observed=[0.1, 0.9])
    >>> hypothesis = Hypothesis(model, prepare=lambda batch: {"log_x": np.log(batch["x"])})
    """

    model: Any
    _: KW_ONLY
    idata: Any = None
    prepare: Callable[[Any], Mapping[str, Any]] | None = None
    potentials: Mapping[str, Literal["prior", "likelihood"]] | None = None


def wrapped(given: Any) -> Hypothesis:
    hypothesis = given if isinstance(given, Hypothesis) else Hypothesis(given)
    if is_function(hypothesis) and not (hypothesis.prepare is None and hypothesis.idata is None):
        raise NewhypError(
            "a function makes its own model of the rows. Leave out `prepare` and `idata`."
        )
    return hypothesis


def is_function(given: Any) -> bool:
    model = given.model if isinstance(given, Hypothesis) else given
    return callable(model) and not isinstance(model, pm.Model)


def outcome_columns(given: Hypothesis, table: Table) -> list[str]:
    """The columns that a function's model observes."""
    caller = partial(Call.of, given.model)
    return observed_columns(caller(table.frame()), caller)


def read(given: Any) -> Reader:
    """Read a PyMC model, a Bambi model or a `Hypothesis` of one."""
    hypothesis = wrapped(given)
    return Reader.of(hypothesis.model, hypothesis.prepare, hypothesis.potentials, hypothesis.idata)
