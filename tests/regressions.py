"""Normal regressions with known noise, whose posteriors and forecasts have closed forms."""

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

import pymc_newhyp as nh

COLUMNS = {"flat": [], "line": ["x"], "plane": ["x", "z"]}
AWKWARD_NAMES = ["<b>a&b</b>", "$x_1$", "a/b", "模型", "$\\frac{$ _"]


def table(count, seed=0, slope=0.35):
    x, z, noise = np.random.default_rng(seed).normal(size=(3, count))
    return pd.DataFrame({"x": x, "z": z, "y": 0.5 + slope * x + noise})


def regression(rows, columns, scale=1.0):
    with pm.Model() as model:
        mean = pm.Normal("intercept", 0, scale)
        for column in columns:
            mean = mean + pm.Normal(f"b_{column}", 0, scale) * pm.Data(column, rows[column])
        pm.Normal("y", mean, 1.0, observed=rows["y"].to_numpy())
    return model


def fixed(rows, distribution=pm.Normal, **parameters):
    """A model with no free variable."""
    with pm.Model() as model:
        distribution("y", **parameters, observed=rows["y"].to_numpy())
    return model


def pair(rows, **options):
    models = {name: regression(rows, COLUMNS[name]) for name in ("flat", "line")}
    return nh.Ensemble(models, random_seed=1, **options)


def _design(rows, name):
    return np.column_stack([np.ones(len(rows)), rows[COLUMNS[name]]])


def exact_posterior(rows, name):
    design = _design(rows, name)
    covariance = np.linalg.inv(np.eye(design.shape[1]) + design.T @ design)
    return covariance @ design.T @ rows["y"].to_numpy(), covariance


def exact_forecast(rows, name, new):
    (mean, covariance), design = exact_posterior(rows, name), _design(new, name)
    return stats.norm(design @ mean, np.sqrt(1 + np.sum(design @ covariance * design, axis=1)))


def exact_log_evidence(rows, name):
    design = _design(rows, name)
    return stats.multivariate_normal(cov=np.eye(len(rows)) + design @ design.T).logpdf(rows["y"])


def exact_weights(rows, names=("flat", "line")):
    evidences = np.exp([exact_log_evidence(rows, name) for name in names])
    return dict(zip(names, evidences / evidences.sum(), strict=True))
