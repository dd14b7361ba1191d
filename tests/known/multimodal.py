"""Models with several modes or with discrete parameters."""

from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats
from scipy.special import logsumexp

from .case import Case, column
from .conjugate import categorical_marginal, normal_gamma_marginal, poisson_marginal
from .integrals import integrate_coefficients, integrate_line, regression_marginal


def cluster_rows():
    return pd.DataFrame({"y": [-3.1, 0.4, 4.2, -2.6, 3.5, 0.1, -3.5, 3.9, -0.3, 4.6, -2.9, 3.7]})


def normal_mixture(rows, components):
    with pm.Model(coords={"component": range(components)}) as model:
        share = pm.Dirichlet("share", np.ones(components), dims="component")
        sigma = pm.math.sqrt(pm.InverseGamma("variance", 2, 1, dims="component"))
        mu = pm.Normal("mu", 0, 4 * sigma, dims="component")
        pm.NormalMixture("outcome", w=share, mu=mu, sigma=sigma, observed=column(rows, "y"))
    return model


def normal_mixture_evidence(rows, components):
    y = rows["y"].to_numpy()
    bits = 2 ** np.arange(len(y))
    subsets = (np.arange(2 ** len(y))[:, None] & bits) > 0
    sizes = subsets.sum(axis=1)
    misfit = subsets @ y**2 - (subsets @ y) ** 2 / (sizes + 1 / 16)
    subset_marginal = normal_gamma_marginal(sizes, np.log1p(16 * sizes), misfit, 2, 1)
    # One row per allocation, holding each component's subset as a bit mask.
    masks = np.zeros((1, components), dtype=int)
    for bit in bits:
        masks = (masks[:, None] + bit * np.eye(components, dtype=int)).reshape(-1, components)
    log_prior = categorical_marginal(sizes[masks], np.ones(components))
    return float(logsumexp(log_prior + subset_marginal[masks].sum(axis=1)))


def mixture_case(components):
    build = partial(normal_mixture, components=components)
    log_evidence = partial(normal_mixture_evidence, components=components)
    return Case(cluster_rows, build, log_evidence, "enumeration")


def area_rows():
    return pd.DataFrame({"y": np.random.default_rng(9).normal(4, 0.5, 40)})


def unequal_modes(rows):
    with pm.Model() as model:
        pm.Normal("outcome", pm.Normal("root", 0.5, 1.5) ** 2, 0.5, observed=column(rows, "y"))
    return model


def unequal_modes_evidence(rows):
    def log_joint(root):
        likelihood = stats.norm.logpdf(rows[["y"]].to_numpy(), root**2, 0.5).sum(axis=0)
        return likelihood + stats.norm.logpdf(root, 0.5, 1.5)

    return integrate_line(log_joint, -10, 10)


def wave_rows():
    rng = np.random.default_rng(10)
    time = rng.uniform(0, 30, 50)
    return pd.DataFrame({"time": time, "y": rng.normal(np.sin(2.3 * time + 1), 0.7)})


def sinusoid(rows):
    with pm.Model() as model:
        phase = pm.Uniform("frequency", 0.1, 5) * column(rows, "time")
        mean = pm.Normal("a") * pm.math.sin(phase) + pm.Normal("b") * pm.math.cos(phase)
        pm.Normal("outcome", mean, 0.7, observed=column(rows, "y"))
    return model


def sinusoid_evidence(rows):
    def log_joint(frequency):
        phase = frequency[:, None] * rows["time"].to_numpy()
        columns = np.broadcast_arrays(np.sin(phase), np.cos(phase), rows["y"].to_numpy())
        table = np.stack(columns, axis=-1) / 0.7
        log_det = len(rows) * np.log(0.7**2)
        return integrate_coefficients(table.mT @ table, log_det, len(rows), [1, 1]) - np.log(4.9)

    return integrate_line(log_joint, 0.1, 5)


YEARS = np.arange(1900, 1980)


def accident_rows():
    accidents = np.random.default_rng(11).poisson(np.where(YEARS < 1935, 3.2, 1.0))
    return pd.DataFrame({"year": YEARS, "accidents": accidents})


def switch_point(rows):
    with pm.Model() as model:
        change = pm.DiscreteUniform("change", YEARS[0], YEARS[-1])
        early, late = pm.Exponential("early", 1), pm.Exponential("late", 1)
        rate = pm.math.switch(column(rows, "year") < change, early, late)
        pm.Poisson("outcome", rate, observed=column(rows, "accidents"))
    return model


def switch_point_evidence(rows):
    year, counts = rows["year"].to_numpy(), rows["accidents"].to_numpy()
    by_change = [
        sum(poisson_marginal(counts[era], 1, 1) for era in (year < change, year >= change))
        for change in YEARS
    ]
    return float(logsumexp(by_change) - np.log(len(YEARS)))


CANDIDATES = ["x1", "x2", "x3", "x4"]


def candidate_rows():
    rng = np.random.default_rng(12)
    rows = pd.DataFrame(rng.normal(size=(60, 4)), columns=CANDIDATES)
    return rows.assign(y=rng.normal(rows["x1"] + 0.3 * rows["x2"]))


def inclusion(rows):
    with pm.Model(coords={"candidate": CANDIDATES}) as model:
        included = pm.Bernoulli("included", 0.3, dims="candidate")
        beta = included * pm.Normal("beta", 0, 2, dims="candidate")
        mean = sum(beta[i] * column(rows, name) for i, name in enumerate(CANDIDATES))
        pm.Normal("outcome", mean, pm.LogNormal("sigma", 0, 0.5), observed=column(rows, "y"))
    return model


def inclusion_evidence(rows):
    subsets = np.array(list(product([0, 1], repeat=len(CANDIDATES))))[:, None, :]

    def log_joint(log_sigma):
        marginal = regression_marginal(rows[CANDIDATES], rows["y"], 2 * subsets, np.exp(log_sigma))
        marginal += stats.bernoulli.logpmf(subsets, 0.3).sum(axis=-1)
        return logsumexp(marginal, axis=0) + stats.norm.logpdf(log_sigma, 0, 0.5)

    return integrate_line(log_joint, -4, 4, nodes=400)


CASES = {
    "mixture_2": mixture_case(2),
    "mixture_3": mixture_case(3),
    "unequal_modes": Case(area_rows, unequal_modes, unequal_modes_evidence, "quadrature"),
    "sinusoid": Case(wave_rows, sinusoid, sinusoid_evidence, "quadrature"),
    "switch_point": Case(accident_rows, switch_point, switch_point_evidence, "enumeration"),
    "inclusion": Case(candidate_rows, inclusion, inclusion_evidence, "enumeration, quadrature"),
}
