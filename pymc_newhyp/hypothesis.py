"""A hypothesis as the user gives it: a model, and more on how to read it."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal

from pymc_newhyp.model.reader import Reader


@dataclass(frozen=True, eq=False)
class Hypothesis:
    """A model, with draws that you already have, or more on how to read it and its rows.

    Parameters
    ----------
    model : pymc.Model or bambi.Model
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


def read(given: Any) -> Reader:
    """Read a PyMC model, a Bambi model or a `Hypothesis`."""
    hypothesis = given if isinstance(given, Hypothesis) else Hypothesis(given)
    return Reader.of(hypothesis.model, hypothesis.prepare, hypothesis.potentials, hypothesis.idata)
