"""Regressions with known noise, whose scores are exact, and checks that many tests share."""

from contextlib import contextmanager

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import pymc_newhyp as nh
from tests.known.case import column
from tests.known.integrals import with_intercept

PRIOR_SD = 3.0


COLUMNS = {"flat": [], "line": ["x"], "plane": ["x", "z"]}
AWKWARD_NAMES = ["<b>a&b</b>", "$x_1$", "a/b", "模型", "$\\frac{$ _"]


def table(count, seed=0, slope=0.35, level=0.5, other=0.0):
    x, z, noise = np.random.default_rng(seed).normal(size=(3, count))
    return pd.DataFrame({"x": x, "z": z, "y": level + slope * x + other * z + noise})


def simulate(size=120, seed=0):
    return table(size, seed, 0.4, 1, 0.3)


ROWS = simulate()
FIRST, SECOND, THIRD = ROWS[:40], ROWS[40:80], ROWS[80:]


def line(rows, *names, container=column, sd=PRIOR_SD, outcome="outcome"):
    """An `outcome` that is named as its column has no container."""
    with pm.Model() as model:
        mean = pm.Normal("intercept", 0, sd)
        for name in names:
            mean = mean + pm.Normal(f"b_{name}", 0, sd) * container(rows, name)
        observed = rows[outcome].to_numpy() if outcome in rows else column(rows, "y")
        pm.Normal(outcome, mean, 1, observed=observed)
    return model


def regression(rows, columns):
    return line(rows, *columns, sd=1.0, outcome="y")


def fixed(rows, distribution=pm.Normal, **parameters):
    """A model with no free variable."""
    with pm.Model() as model:
        distribution("y", **parameters, observed=rows["y"].to_numpy())
    return model


def baked(rows, *names):
    return line(rows, *names, container=lambda rows, name: rows[name].to_numpy())


def prior_of(*names, sd=PRIOR_SD):
    return np.zeros(1 + len(names)), sd**2 * np.eye(1 + len(names))


def conditioned(belief, design, y, power=1.0):
    precision = np.linalg.inv(belief[1])
    covariance = np.linalg.inv(precision + power * design.T @ design)
    return covariance @ (precision @ belief[0] + power * design.T @ y), covariance


def exact_score(rows, *names, belief=None):
    mean, covariance = belief or prior_of(*names)
    design = with_intercept(rows, *names)
    spread = design @ covariance @ design.T + np.eye(len(rows))
    return stats.multivariate_normal(design @ mean, spread).logpdf(rows["y"])


def exact_posterior(rows, name):
    """Of the `regression` on `COLUMNS[name]`, as are the next three."""
    names = COLUMNS[name]
    return conditioned(prior_of(*names, sd=1), with_intercept(rows, *names), rows["y"].to_numpy())


def exact_forecast(rows, name, new):
    (mean, covariance), design = exact_posterior(rows, name), with_intercept(new, *COLUMNS[name])
    return stats.norm(design @ mean, np.sqrt(1 + np.sum(design @ covariance * design, axis=1)))


def exact_log_evidence(rows, name):
    return exact_score(rows, *COLUMNS[name], belief=prior_of(*COLUMNS[name], sd=1))


def exact_weights(rows, names=("flat", "line")):
    return dict(
        zip(names, special.softmax([exact_log_evidence(rows, n) for n in names]), strict=True)
    )


def start(models, **options):
    return nh.Ensemble(models, **{"progressbar": False, "random_seed": 1} | options)


def pair(rows=FIRST, **options):
    return start({"flat": line(rows), "slope": line(rows, "x")}, **options)


def flat_and_line(rows, **options):
    return start({name: regression(rows, COLUMNS[name]) for name in ("flat", "line")}, **options)


@contextmanager
def refused(ensemble, match, error=nh.NewhypError):
    """The block raises, and leaves the ensemble as it was."""
    history, log_weights = ensemble.history, ensemble.log_weights
    with pytest.raises(error, match=match):
        yield
    pd.testing.assert_frame_equal(ensemble.history, history, check_exact=True)
    pd.testing.assert_series_equal(ensemble.log_weights, log_weights, check_exact=True)
