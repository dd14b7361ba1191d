"""Awkward priors for generated models, each as PyMC writes it and as a density for quadrature.

The densities are of the value itself if it is real, of its log if positive, and of its logit if it
is a chance, so that no mass is lost to rounding at an edge.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pymc as pm
from scipy import special, stats

FAR = np.r_[np.logspace(0, 9, 10), 1e12, 1e16, 1e24]
LINE = np.r_[-FAR, 0, FAR]
LOGS = np.r_[-5e4, -500, -100, -30, -15, np.arange(-8.0, 9, 2), 15, 30, 100, 500, 5e4]


@dataclass(frozen=True)
class Prior:
    kind: str
    build: Callable[[str], object]
    log_density: Callable[[np.ndarray], np.ndarray]
    knots: np.ndarray


def real(kind, build, frozen, knots=LINE):
    return Prior(kind, build, frozen.logpdf, knots)


def positive(kind, build, frozen, knots=LOGS):
    return Prior(kind, build, lambda u: frozen.logpdf(np.exp(u)) + u, knots)


def laplace(scale):
    """The log density of `stats.laplace` underflows in the tails."""
    return stats.laplace_asymmetric(1, 0, scale)


def gamma(kind, shape, rate):
    constant = shape * np.log(rate) - special.gammaln(shape)
    return Prior(
        kind,
        lambda name: pm.Gamma(name, shape, rate),
        lambda u: constant + shape * u - rate * np.exp(u),
        LOGS,
    )


def by_precision(kind, shape, rate):
    """A scale whose precision has a Gamma prior."""
    precision = gamma(kind, shape, rate)
    return Prior(
        kind,
        lambda name: precision.build(name) ** -0.5,
        lambda u: precision.log_density(-2 * u) + np.log(2),
        LOGS,
    )


def beta(kind, a, b):
    return Prior(
        kind,
        lambda name: pm.Beta(name, a, b),
        lambda u: a * special.log_expit(u) + b * special.log_expit(-u) - special.betaln(a, b),
        LOGS,
    )


def _kumaraswamy(u, a=0.3, b=0.1):
    log_p, log_q = special.log_expit(u), special.log_expit(-u)
    log_rest = np.where(u < 30, np.log(-np.expm1(a * log_p)), np.log(a) + log_q)
    return np.log(a * b) + a * log_p + (b - 1) * log_rest + log_q


# Knots that close in on both ends of (-30, 30).
ENDS = 30 * (1 - np.logspace(-14, -1, 14))
ENDS = np.r_[-ENDS, -9, -3, -1, 0, 1, 3, 9, ENDS]

REAL = {
    "N(0, 1)": real("plain", lambda n: pm.Normal(n), stats.norm()),
    "N(0, 10)": real("plain", lambda n: pm.Normal(n, 0, 10), stats.norm(0, 10)),
    "N(0, 100)": real("vague", lambda n: pm.Normal(n, 0, 100), stats.norm(0, 100)),
    "N(0, 1000)": real("vague", lambda n: pm.Normal(n, 0, 1000), stats.norm(0, 1000)),
    "Uniform(-500, 500)": real(
        "vague", lambda n: pm.Uniform(n, -500, 500), stats.uniform(-500, 1000), LINE.clip(-500, 500)
    ),
    "Cauchy(0, 0.707)": real("heavy", lambda n: pm.Cauchy(n, 0, 0.707), stats.cauchy(0, 0.707)),
    "t(3, 0, 0.2)": real("heavy", lambda n: pm.StudentT(n, 3, sigma=0.2), stats.t(3, 0, 0.2)),
    "Laplace(0, 0.3)": real("kinked", lambda n: pm.Laplace(n, 0, 0.3), laplace(0.3)),
    "AsymmetricLaplace(4)": real(
        "kinked",
        lambda n: pm.AsymmetricLaplace(n, kappa=4, mu=0, b=1),
        stats.laplace_asymmetric(4),
    ),
    "60 Beta(0.5, 0.5) - 30": real(
        "U-shaped", lambda n: 60 * pm.Beta(n, 0.5, 0.5) - 30, stats.beta(0.5, 0.5, -30, 60), ENDS
    ),
}
SCALE = {
    "HalfNormal(3)": positive("plain", lambda n: pm.HalfNormal(n, 3), stats.halfnorm(0, 3)),
    "Exponential(2)": gamma("plain", 1, 2),
    "HalfCauchy(1)": positive("heavy", lambda n: pm.HalfCauchy(n, 1), stats.halfcauchy()),
    "InverseGamma(0.5, 0.5)": positive(
        "heavy", lambda n: pm.InverseGamma(n, 0.5, 0.5), stats.invgamma(0.5, scale=0.5)
    ),
    "exp N(0, 5)": real("vague", lambda n: pm.math.exp(pm.Normal(n, 0, 5)), stats.norm(0, 5), LOGS),
    "precision Gamma(0.01, 0.01)": by_precision("vague", 0.01, 0.01),
    "Uniform(0, 1000)": positive(
        "vague",
        lambda n: pm.Uniform(n, 0, 1000),
        stats.uniform(0, 1000),
        LOGS.clip(max=np.log(999.9999)),
    ),
    "exp Laplace(0, 0.5)": real(
        "kinked", lambda n: pm.math.exp(pm.Laplace(n, 0, 0.5)), laplace(0.5), LOGS
    ),
}
RATE = SCALE | {"Gamma(0.001, 0.001)": gamma("vague", 0.001, 0.001)}
CHANCE = {
    "Beta(1, 1)": beta("plain", 1, 1),
    "Beta(40, 2)": beta("plain", 40, 2),
    "Beta(0.5, 0.5)": beta("U-shaped", 0.5, 0.5),
    "Beta(0.1, 0.1)": beta("U-shaped", 0.1, 0.1),
    "Beta(0.01, 0.01)": beta("U-shaped", 0.01, 0.01),
    "Kumaraswamy(0.3, 0.1)": Prior(
        "U-shaped", lambda n: pm.Kumaraswamy(n, 0.3, 0.1), _kumaraswamy, LOGS
    ),
    "Triangular(0.5)": Prior(
        "kinked",
        lambda n: pm.Triangular(n, 0, 1, 0.5),
        lambda u: np.log(4) + 2 * special.log_expit(-abs(u)) + special.log_expit(abs(u)),
        LOGS,
    ),
    "logit Cauchy(0, 1)": real(
        "heavy", lambda n: pm.math.sigmoid(pm.Cauchy(n, 0, 1)), stats.cauchy(), np.r_[LOGS, LINE]
    ),
}
