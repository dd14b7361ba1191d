"""The log evidence of one model."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pymc_newhyp.data.rows import Store
from pymc_newhyp.hypothesis import Hypothesis, read
from pymc_newhyp.inference import posterior
from pymc_newhyp.limits import read_seed
from pymc_newhyp.parallel import Runner, one_thread

TOLERANCE = 0.05


@dataclass(frozen=True)
class Evidence:
    """A log evidence, `value`, and its Monte Carlo standard error, `se`."""

    value: float
    se: float


def log_evidence(model: Any, *, idata: Any = None, random_seed: Any = None) -> Evidence:
    """The log marginal likelihood of the rows that a model holds, to a standard error of 0.05.

    Parameters
    ----------
    model : pymc.Model, bambi.Model or Hypothesis
    idata : xarray.DataTree, optional
        Posterior draws that you already have. See `Hypothesis`.
    random_seed : int or numpy.random.Generator, optional

    Returns
    -------
    Evidence
        With `.value` and `.se`. The value is minus infinity if the rows are impossible.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model() as model:
    ...     _ = pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=[1, 0])
    >>> round(float(np.exp(log_evidence(model, random_seed=1).value)), 2)
    0.17
    """
    rng = np.random.default_rng(read_seed(random_seed))
    given = model if isinstance(model, Hypothesis) else Hypothesis(model)
    reader = read(given if idata is None else replace(given, idata=idata))
    held, hint = reader.model.held, reader.hint(rng)
    with one_thread(), Runner().progress("Evidence"):
        fitted = posterior.start(reader.model, held, hint, True, TOLERANCE, rng)
    fitted = replace(fitted, store=Store().extended(held))
    return Evidence(fitted.log_score, fitted.log_score_se)
