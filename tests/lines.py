"""Regressions with known noise, whose scores are exact, and checks that many tests share."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_newhyp as nh
from tests.known.case import column
from tests.known.integrals import with_intercept

PRIOR_SD = 3.0


def simulate(size=120, seed=0):
    rng = np.random.default_rng(seed)
    x, z = rng.normal(size=(2, size))
    return pd.DataFrame({"x": x, "z": z, "y": rng.normal(1 + 0.4 * x + 0.3 * z)})


ROWS = simulate()
FIRST, SECOND, THIRD = ROWS[:40], ROWS[40:80], ROWS[80:]


def line(rows, *names, container=column):
    with pm.Model() as model:
        mean = pm.Normal("intercept", 0, PRIOR_SD)
        for name in names:
            mean = mean + pm.Normal(f"b_{name}", 0, PRIOR_SD) * container(rows, name)
        pm.Normal("outcome", mean, 1, observed=column(rows, "y"))
    return model


def baked(rows, *names):
    return line(rows, *names, container=lambda rows, name: rows[name].to_numpy())


def prior_of(*names):
    return np.zeros(1 + len(names)), PRIOR_SD**2 * np.eye(1 + len(names))


def conditioned(belief, design, y, power=1.0):
    precision = np.linalg.inv(belief[1])
    covariance = np.linalg.inv(precision + power * design.T @ design)
    return covariance @ (precision @ belief[0] + power * design.T @ y), covariance


def exact_score(rows, *names, belief=None):
    mean, covariance = belief or prior_of(*names)
    design = with_intercept(rows, *names)
    spread = design @ covariance @ design.T + np.eye(len(rows))
    return stats.multivariate_normal(design @ mean, spread).logpdf(rows["y"])


def start(models, **options):
    return nh.Ensemble(models, **{"progressbar": False, "random_seed": 1} | options)


def pair(rows=FIRST, **options):
    return start({"flat": line(rows), "slope": line(rows, "x")}, **options)


@contextmanager
def refused(ensemble, match, error=nh.NewhypError):
    """The block raises, and leaves the ensemble as it was."""
    history, log_weights = ensemble.history, ensemble.log_weights
    with pytest.raises(error, match=match):
        yield
    pd.testing.assert_frame_equal(ensemble.history, history, check_exact=True)
    pd.testing.assert_series_equal(ensemble.log_weights, log_weights, check_exact=True)
