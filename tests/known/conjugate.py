"""Models whose evidence has a closed form."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats
from scipy.special import betaln, gammaln

from .case import Case, column
from .integrals import with_intercept


def normal_gamma_marginal(count, log_det_ratio, misfit, shape, rate):
    """Log density of normal rows after integrating out their mean and inverse-gamma variance."""
    new_shape = shape + count / 2
    log_gamma_ratio = gammaln(new_shape) - gammaln(shape)
    log_rate_ratio = shape * np.log(rate) - new_shape * np.log(rate + misfit / 2)
    return log_gamma_ratio + log_rate_ratio - 0.5 * (count * np.log(2 * np.pi) + log_det_ratio)


def poisson_marginal(counts, shape, rate):
    """Log probability of Poisson counts after integrating out their gamma rate."""
    new_shape = shape + counts.sum()
    log_rate_ratio = shape * np.log(rate) - new_shape * np.log(rate + len(counts))
    return float(gammaln(new_shape) - gammaln(shape) + log_rate_ratio - gammaln(counts + 1).sum())


def categorical_marginal(counts, concentration):
    """Log probability of a sequence with these counts (last axis), under Dirichlet shares."""
    total = np.sum(concentration)
    by_level = gammaln(counts + concentration) - gammaln(concentration)
    return by_level.sum(axis=-1) + gammaln(total) - gammaln(total + counts.sum(axis=-1))


@dataclass(frozen=True)
class RegressionPosterior:
    """variance ~ InverseGamma(shape, rate) and beta ~ N(mean, variance * inv(precision))."""

    mean: np.ndarray
    precision: np.ndarray
    shape: float
    rate: float

    @property
    def variance(self):
        """The marginal distribution of the noise variance."""
        return stats.invgamma(self.shape, scale=self.rate)

    @property
    def covariance(self):
        """The marginal covariance of the coefficients."""
        return self.variance.mean() * np.linalg.inv(self.precision)

    @property
    def beta(self):
        """The marginal distribution of each coefficient."""
        scale = np.sqrt(np.diag(self.covariance) * (self.shape - 1) / self.shape)
        return stats.t(2 * self.shape, self.mean, scale)


@dataclass(frozen=True)
class ConjugateRegression:
    """Regression of `y` on an intercept and `x1`, `x2`, ..., with a normal-inverse-gamma prior.

    The parameters are variance ~ InverseGamma(shape, rate) and beta ~ N(0, prior_sd * sigma).
    """

    coefficients: int
    size: int = 200
    seed: int = 0
    prior_sd: float = 3.0
    shape: float = 3.0
    rate: float = 2.0
    method = "closed form"

    @property
    def covariates(self):
        return [f"x{i}" for i in range(1, self.coefficients)]

    def rows(self):
        rng = np.random.default_rng(self.seed)
        beta = rng.normal(size=self.coefficients)
        # A shared factor correlates the covariates, and so the posterior.
        x = rng.normal(size=(self.size, self.coefficients - 1)) + rng.normal(
            0.5, 0.7, (self.size, 1)
        )
        y = rng.normal(beta[0] + x @ beta[1:], 0.8)
        return pd.DataFrame(np.column_stack([x, y]), columns=[*self.covariates, "y"])

    def build(self, rows):
        with pm.Model() as model:
            sigma = pm.math.sqrt(pm.InverseGamma("variance", self.shape, self.rate))
            beta = pm.Normal("beta", 0, self.prior_sd * sigma, shape=self.coefficients)
            mean = beta[0]
            if self.covariates:
                mean += beta[1:] @ pm.math.stack([column(rows, x) for x in self.covariates])
            pm.Normal("outcome", mean, sigma, observed=column(rows, "y"))
        return model

    def posterior(self, rows):
        design, y = with_intercept(rows, *self.covariates), rows["y"].to_numpy()
        precision = design.T @ design + np.eye(self.coefficients) / self.prior_sd**2
        mean = np.linalg.solve(precision, design.T @ y)
        misfit = y @ (y - design @ mean)
        return RegressionPosterior(mean, precision, self.shape + len(y) / 2, self.rate + misfit / 2)

    def log_evidence(self, rows):
        posterior = self.posterior(rows)
        log_det_ratio = np.linalg.slogdet(posterior.precision * self.prior_sd**2)[1]
        misfit = 2 * (posterior.rate - self.rate)
        return float(normal_gamma_marginal(len(rows), log_det_ratio, misfit, self.shape, self.rate))

    def case(self):
        return Case(self.rows, self.build, self.log_evidence, self.method)


def coin_rows():
    return pd.DataFrame({"y": np.random.default_rng(1).binomial(1, 0.2, 120)})


def beta_bernoulli(rows):
    with pm.Model() as model:
        pm.Bernoulli("outcome", pm.Beta("p", 0.5, 0.5), observed=column(rows, "y"))
    return model


def beta_bernoulli_evidence(rows):
    successes = rows["y"].sum()
    return float(betaln(0.5 + successes, 0.5 + len(rows) - successes) - betaln(0.5, 0.5))


def count_rows():
    return pd.DataFrame({"y": np.random.default_rng(2).poisson(4.5, 100)})


def gamma_poisson(shape, rate):
    def build(rows):
        with pm.Model() as model:
            pm.Poisson("outcome", pm.Gamma("rate", shape, rate), observed=column(rows, "y"))
        return model

    def log_evidence(rows):
        return poisson_marginal(rows["y"].to_numpy(), shape, rate)

    return Case(count_rows, build, log_evidence, "closed form")


CONCENTRATION = np.array([2.0, 1.0, 1.0, 0.5])


def category_rows():
    return pd.DataFrame({"y": np.random.default_rng(3).choice(4, 150, p=[0.5, 0.3, 0.17, 0.03])})


def dirichlet_categorical(rows):
    with pm.Model() as model:
        pm.Categorical("outcome", pm.Dirichlet("p", CONCENTRATION), observed=column(rows, "y"))
    return model


def dirichlet_categorical_evidence(rows):
    return float(categorical_marginal(np.bincount(rows["y"], minlength=4), CONCENTRATION))


def no_parameter(rows):
    with pm.Model() as model:
        pm.Poisson("outcome", 4.0, observed=column(rows, "y"))
    return model


def no_parameter_evidence(rows):
    return float(stats.poisson.logpmf(rows["y"], 4.0).sum())


closed_form = partial(Case, method="closed form")

CASES = {
    **{f"regression_{k}": ConjugateRegression(k).case() for k in (2, 5, 20)},
    "beta_bernoulli": closed_form(coin_rows, beta_bernoulli, beta_bernoulli_evidence),
    "gamma_poisson": gamma_poisson(2.0, 0.5),
    "vague_poisson": gamma_poisson(0.001, 0.001),
    "dirichlet_categorical": closed_form(
        category_rows, dirichlet_categorical, dirichlet_categorical_evidence
    ),
    "no_parameter": closed_form(count_rows, no_parameter, no_parameter_evidence),
}
