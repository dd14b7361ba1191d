"""Non-conjugate models with one mode, by quadrature."""

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats
from scipy.special import log_expit

from .case import Case, column, shuffled
from .integrals import integrate_box, integrate_line, regression_marginal, with_intercept


def wells_rows():
    wells = shuffled("carData", "Wells").head(300)
    switched = (wells["switch"] == "yes").astype(int)
    return pd.DataFrame({"log_arsenic": np.log(wells["arsenic"]), "switched": switched})


def logistic(rows):
    with pm.Model() as model:
        eta = pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * column(rows, "log_arsenic")
        pm.Bernoulli("outcome", logit_p=eta, observed=column(rows, "switched"))
    return model


def logistic_evidence(rows):
    x, sign = rows["log_arsenic"].to_numpy(), 2 * rows["switched"].to_numpy() - 1

    def log_joint(a, b):
        likelihood = log_expit(sign * (a[:, None] + b[:, None] * x)).sum(axis=1)
        return likelihood + stats.norm.logpdf([a, b], 0, 5).sum(axis=0)

    return integrate_box(log_joint, [(-30, 30), (-30, 30)])


def outlier_rows():
    return pd.DataFrame({"y": 1 + 1.5 * np.random.default_rng(4).standard_t(2, 80)})


def student_t(rows):
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 3), pm.LogNormal("sigma", 0.5, 0.75)
        pm.StudentT("outcome", nu=3, mu=mu, sigma=sigma, observed=column(rows, "y"))
    return model


def student_t_evidence(rows):
    y = rows["y"].to_numpy()[:, None]

    def log_joint(mu, log_sigma):
        prior = stats.norm.logpdf(mu, 0, 3) + stats.norm.logpdf(log_sigma, 0.5, 0.75)
        return prior + stats.t.logpdf(y, 3, mu, np.exp(log_sigma)).sum(axis=0)

    return integrate_box(log_joint, [(-18, 18), (-4, 5)], nodes=240)


def measurement_rows():
    return pd.DataFrame({"y": np.random.default_rng(5).normal(50, 4, 60)})


def vague_normal(rows):
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 1e6), pm.Gamma("tau", 0.001, 0.001)
        pm.Normal("outcome", mu, tau=tau, observed=column(rows, "y"))
    return model


def vague_normal_evidence(rows):
    y, count = rows["y"].to_numpy(), len(rows)
    if count == 0:  # The prior alone reaches far beyond any grid.
        return 0.0

    def log_joint(log_tau):
        tau = np.exp(log_tau)
        spread = (count - 1) * np.log(tau / (2 * np.pi)) - np.log(count) - tau * count * y.var()
        centre = stats.norm.logpdf(y.mean(), 0, np.sqrt(1e12 + 1 / (count * tau)))
        return spread / 2 + centre + stats.gamma.logpdf(tau, 0.001, scale=1000) + log_tau

    return integrate_line(log_joint, -70, 12)


def raw_scale_rows():
    rng = np.random.default_rng(6)
    dose, income = rng.uniform(1e-4, 5e-4, 150), rng.normal(3e6, 1e6, 150)
    y = rng.normal(2 + 4e3 * dose + 1e-6 * income, 0.5)
    return pd.DataFrame({"dose": dose, "income": income, "y": y})


def raw_scales(rows):
    with pm.Model() as model:
        mean = (
            pm.Normal("intercept", 0, 10)
            + pm.Normal("b_dose", 0, 1e4) * column(rows, "dose")
            + pm.Normal("b_income", 0, 10) * column(rows, "income")
        )
        pm.Normal("outcome", mean, pm.HalfNormal("sigma", 5), observed=column(rows, "y"))
    return model


def raw_scales_evidence(rows):
    # Rotating to the singular vectors avoids squaring columns that differ by 1e7.
    basis, singular, _ = np.linalg.svd(with_intercept(rows, "dose", "income") * [10, 1e4, 10])
    signal_sd = np.pad(singular, (0, len(rows) - len(singular)))
    rotated = basis.T @ rows["y"].to_numpy()

    def log_joint(log_sigma):
        sigma = np.exp(log_sigma)
        marginal = stats.norm.logpdf(rotated, 0, np.hypot(signal_sd, sigma[:, None])).sum(axis=1)
        return marginal + stats.halfnorm.logpdf(sigma, scale=5) + log_sigma

    return integrate_line(log_joint, -12, 4, nodes=2000)


BASIS_SIZE, BOUNDARY = 12, 2.0


def curve_rows():
    rng = np.random.default_rng(7)
    # An HSGP is centred on the range it is built with, so the ends of the range come first.
    x = np.r_[-1.0, 1.0, rng.uniform(-1, 1, 78)]
    return pd.DataFrame({"x": x, "y": rng.normal(np.sin(3 * x) + 0.5 * x**2, 0.3)})


def hsgp(rows):
    with pm.Model() as model:
        length, amplitude = pm.LogNormal("length", -0.7, 0.4), pm.HalfNormal("amplitude", 1)
        kernel = amplitude**2 * pm.gp.cov.ExpQuad(1, ls=length)
        gp = pm.gp.HSGP(m=[BASIS_SIZE], L=[BOUNDARY], cov_func=kernel)
        f = gp.prior("f", X=column(rows, "x")[:, None])
        pm.Normal("outcome", f, pm.HalfNormal("sigma", 1), observed=column(rows, "y"))
    return model


def hsgp_evidence(rows):
    x = (rows["x"] - (rows["x"].min() + rows["x"].max()) / 2).to_numpy()
    frequency = np.pi * np.arange(1, BASIS_SIZE + 1) / (2 * BOUNDARY)
    basis = np.sin(frequency * (x[:, None] + BOUNDARY)) / np.sqrt(BOUNDARY)

    def log_joint(log_length, amplitude, sigma):
        length = np.exp(log_length)[:, None]
        spectrum = np.sqrt(2 * np.pi) * length * np.exp(-0.5 * (length * frequency) ** 2)
        prior_sd = amplitude[:, None] * np.sqrt(spectrum)
        prior = stats.halfnorm.logpdf([amplitude, sigma]).sum(axis=0)
        prior += stats.norm.logpdf(log_length, -0.7, 0.4)
        return prior + regression_marginal(basis, rows["y"], prior_sd, sigma)

    return integrate_box(log_joint, [(-3.1, 1.7), (0, 6), (0, 6)], nodes=52)


CASES = {
    "logistic": Case(wells_rows, logistic, logistic_evidence, "quadrature"),
    "student_t": Case(outlier_rows, student_t, student_t_evidence, "quadrature"),
    "vague_normal": Case(measurement_rows, vague_normal, vague_normal_evidence, "quadrature"),
    "raw_scales": Case(raw_scale_rows, raw_scales, raw_scales_evidence, "quadrature"),
    "hsgp": Case(curve_rows, hsgp, hsgp_evidence, "quadrature"),
}
