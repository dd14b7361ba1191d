"""Awkward models and data for ParticleEnsemble: for each, a simulator and a model builder."""

import numpy as np
import pymc as pm
from scipy.special import expit

CASES = {}


def case(name, outcomes, inputs=lambda rng, n: rng.normal(size=n)):
    """Register a model of `y` given `x`, with the functions that simulate them."""

    def simulate(rng, n):
        x = inputs(rng, n)
        return {"x": x, "y": outcomes(rng, x)}

    def register(likelihood):
        def build(data):
            with pm.Model() as model:
                likelihood(pm.Data("x", data["x"]), pm.Data("y", data["y"]))
            return model

        CASES[name] = simulate, build
        return likelihood

    return register


def line(x):
    return pm.Normal("a", 0, 3) + pm.Normal("b", 0, 3) * x


def later(x):
    return np.arange(len(x)) > 0.4 * len(x)


def times(rng, n):
    return rng.uniform(0, 5, n)


def groups(rng, n):
    return rng.integers(6, size=n)


def by_group(rng, x):
    return rng.normal(rng.normal(0, 0.15, 6)[x])


@case("normal line, Cauchy noise", lambda rng, x: x + rng.standard_cauchy(len(x)))
@case("normal line, years as input", lambda r, x: r.normal(x / 1e3), lambda r, n: 2e3 + times(r, n))
def normal(x, y):
    pm.Normal("outcome", line(x), pm.HalfNormal("sd", 5), observed=y)


@case("logistic, 1% positives", lambda rng, x: rng.binomial(1, expit(x - 5)))
@case("logistic, separable", lambda rng, x: (x > 0).astype(int))
@case("logistic, slope flips", lambda r, x: r.binomial(1, expit(np.where(later(x), -3, 3) * x)))
def logistic(x, y):
    pm.Bernoulli("outcome", logit_p=line(x), observed=y)


@case(
    "probit, sorted and curved",
    lambda rng, x: rng.binomial(1, expit(x**2 + x - 1)),
    lambda rng, n: np.sort(rng.normal(size=n)),
)
def probit(x, y):
    pm.Bernoulli("outcome", pm.math.invprobit(line(x)), observed=y)


@case("zero-inflated Poisson", lambda r, x: r.poisson(np.exp(x / 2)) * r.binomial(1, 0.7, len(x)))
def zero_inflated(x, y):
    pm.ZeroInflatedPoisson("outcome", pm.Beta("psi", 2, 2), pm.math.exp(line(x)), observed=y)


@case("beta regression, U-shaped data", lambda r, x: expit(x + 2 * r.normal(size=len(x))))
def beta(x, y):
    pm.Beta("outcome", mu=pm.math.sigmoid(line(x)), nu=pm.Gamma("nu", 2, 0.2), observed=y)


@case("exponential decay", lambda rng, x: rng.normal(2 * np.exp(-x), 0.5), times)
def decay(x, y):
    mean = pm.HalfNormal("start", 5) * pm.math.exp(-pm.HalfNormal("rate", 2) * x)
    pm.Normal("outcome", mean, pm.HalfNormal("sd"), observed=y)


@case("censored normal", lambda rng, x: np.maximum(rng.normal(x), 0))
def censored(x, y):
    pm.Censored("outcome", pm.Normal.dist(line(x), pm.HalfNormal("sd", 3)), 0, None, observed=y)


@case("skew normal", lambda rng, x: rng.gamma(4, size=len(x)))
def skew_normal(x, y):
    mean, sd, skew = pm.Normal("mean", 0, 5), pm.HalfNormal("sd", 5), pm.Normal("skew", 0, 3)
    pm.SkewNormal("outcome", mu=mean, sigma=sd, alpha=skew, observed=y)


@case("Student-t, level jumps by 20 sd", lambda rng, x: rng.normal(20.0 * later(x)))
def student(x, y):
    pm.StudentT("outcome", nu=4, mu=pm.Normal("mean", 0, 20), sigma=1, observed=y)


@case("Gumbel, log-normal data", lambda rng, x: rng.lognormal(size=len(x)))
def gumbel(x, y):
    pm.Gumbel("outcome", pm.Normal("mode", 0, 5), pm.HalfNormal("scale", 5), observed=y)


@case("broken stick", lambda rng, x: rng.normal(np.maximum(x - 2, 0)), times)
def broken_stick(x, y):
    past_knot = pm.math.maximum(x - pm.Uniform("knot", 0, 5), 0)
    pm.Normal("outcome", pm.Normal("slope", 0, 3) * past_knot, 1, observed=y)


@case("step at an unknown place", lambda rng, x: rng.normal(1.0 * (x > 2)), times)
def step(x, y):
    pm.Normal("outcome", pm.Normal("rise") * (x > pm.Uniform("place", 0, 5)), 1, observed=y)


@case("unknown frequency", lambda rng, x: rng.normal(np.sin(3 * x)), times)
def wave(x, y):
    pm.Normal("outcome", pm.math.sin(pm.HalfNormal("frequency", 5) * x), 1, observed=y)


@case("Pareto with unknown minimum", lambda rng, x: 1 + rng.pareto(3, len(x)))
def pareto(x, y):
    pm.Pareto("outcome", pm.HalfNormal("tail", 5), pm.HalfNormal("minimum", 2), observed=y)


@case("normal mixture", lambda rng, x: rng.normal(3.0 * (x > 0.5)))
def mixture(x, y):
    shares, means = pm.Dirichlet("shares", np.ones(2)), pm.Normal("means", 0, 5, shape=2)
    pm.NormalMixture("outcome", shares, means, 1, observed=y)


@case("six groups, non-centred", by_group, groups)
def non_centred(x, y):
    means = pm.Normal("mean") + pm.HalfNormal("spread") * pm.Normal("offsets", shape=6)
    pm.Normal("outcome", means[x], pm.HalfNormal("sd"), observed=y)
