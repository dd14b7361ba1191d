"""Models with a constrained or unnormalised prior. Evidence is under the normalised one."""

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats

from .case import Case, column
from .integrals import integrate_line, regression_marginal

LEVEL_MEAN, LEVEL_SD = np.array([0.5, 0.0, 2.0]), np.array([1.0, 2.0, 0.7])


def level_rows():
    rng = np.random.default_rng(13)
    level = rng.integers(3, size=45)
    return pd.DataFrame({"level": level, "y": rng.normal(np.array([0.4, 0.5, 1.6])[level])})


def ordered_means(rows):
    with pm.Model() as model:
        ordered = pm.distributions.transforms.ordered
        mu = pm.Normal("mu", LEVEL_MEAN, LEVEL_SD, transform=ordered, initval=[-1.0, 0.0, 1.0])
        pm.Normal("outcome", mu[column(rows, "level")], 1, observed=column(rows, "y"))
    return model


def log_chance_sorted(mean, sd):
    """Log probability that three independent normals come out in rising order."""

    def log_joint(middle):
        below, above = (stats.norm(mean[i], sd[i]) for i in (0, 2))
        around = below.logcdf(middle) + above.logsf(middle)
        return around + stats.norm.logpdf(middle, mean[1], sd[1])

    return integrate_line(log_joint, -15, 15)


def ordered_means_evidence(rows):
    design = np.eye(3)[rows["level"]]
    residual = rows["y"].to_numpy() - design @ LEVEL_MEAN
    variance = 1 / (design.sum(axis=0) + LEVEL_SD**-2)
    after = log_chance_sorted(LEVEL_MEAN + variance * (residual @ design), np.sqrt(variance))
    before = log_chance_sorted(LEVEL_MEAN, LEVEL_SD)
    return float(regression_marginal(design, residual, LEVEL_SD, 1) + after - before)


def prior_potential(rows):
    with pm.Model() as model:
        mu = pm.Normal("mu", 0, 3)
        pm.Potential("shrinkage_prior", -2 * abs(mu))
        pm.Normal("outcome", mu, 1, observed=column(rows, "y"))
    return model


def prior_potential_evidence(rows):
    def log_prior(mu):
        return stats.norm.logpdf(mu, 0, 3) - 2 * abs(mu)

    def log_joint(mu):
        return log_prior(mu) + stats.norm.logpdf(rows[["y"]].to_numpy(), mu).sum(axis=0)

    return integrate_line(log_joint, -15, 15) - integrate_line(log_prior, -15, 15)


def zero_sum(rows):
    with pm.Model(coords={"levels": ["low", "middle", "high"]}) as model:
        effect = pm.ZeroSumNormal("effect", sigma=1.5, dims="levels")
        mean = pm.Normal("mu", 0, 3) + effect[column(rows, "level")]
        pm.Normal("outcome", mean, 1, observed=column(rows, "y"))
    return model


def zero_sum_evidence(rows):
    design = np.column_stack([np.ones(len(rows)), np.eye(3)[rows["level"]] - 1 / 3])
    return float(regression_marginal(design, rows["y"], [3, 1.5, 1.5, 1.5], 1))


def bounded_rows():
    return pd.DataFrame({"y": np.random.default_rng(14).uniform(0, 3, 50)})


def uniform_bound(rows):
    with pm.Model() as model:
        theta = pm.Pareto("theta", alpha=0.5, m=1)
        pm.Uniform("outcome", 0, theta, observed=column(rows, "y"))
    return model


def uniform_bound_evidence(rows):
    shape = 0.5 + len(rows)
    return float(np.log(0.5 / shape) - shape * np.log(rows["y"].to_numpy().max(initial=1)))


CASES = {
    "ordered_means": Case(level_rows, ordered_means, ordered_means_evidence, "quadrature"),
    "prior_potential": Case(level_rows, prior_potential, prior_potential_evidence, "quadrature"),
    "zero_sum": Case(level_rows, zero_sum, zero_sum_evidence, "closed form"),
    "uniform_bound": Case(bounded_rows, uniform_bound, uniform_bound_evidence, "closed form"),
}
