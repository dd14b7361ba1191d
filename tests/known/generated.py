"""Seeded models of one to three parameters, on awkward data, with their evidence by quadrature."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.special import betaln, expit, gammaln, log_expit, log_ndtr

from .nested import log_integral
from .priors import CHANCE, RATE, REAL, SCALE, Prior

FLAWS = ["none", "outliers", "shift", "conflict", "sorted"]
SPLITS = ["whole", "two", "even", "from none", "last rows singly"]


@dataclass(frozen=True)
class Family:
    """A likelihood. Its parameters are listed from the outermost axis of quadrature inward.

    `observe(y, x, *values)` makes the PyMC variable. `log_likelihood(y, x, *coordinates)` takes
    logs of positive values and logits of chances. `simulate(rng, x, level)` makes outcomes that
    rise with `level`. `knots[axis](y, x, *outer)` are where that axis may have a mode or an edge.
    """

    kind: str
    priors: tuple[Mapping[str, Prior], ...]
    observe: Callable
    log_likelihood: Callable
    simulate: Callable
    knots: Mapping[int, Callable] = field(default_factory=dict)


def normal(y, mean, log_sd):
    return -0.5 * ((y - mean) * np.exp(-log_sd)) ** 2 - log_sd - 0.5 * np.log(2 * np.pi)


def student(y, nu, mean, log_sd):
    constant = -betaln(nu / 2, 0.5) - 0.5 * np.log(nu) - log_sd
    return constant - (nu + 1) / 2 * np.log1p(((y - mean) * np.exp(-log_sd)) ** 2 / nu)


def poisson(y, log_rate):
    return y * log_rate - np.exp(log_rate) - gammaln(y + 1)


def either(logit, first, second):
    return np.logaddexp(log_expit(logit) + first, log_expit(-logit) + second)


def rising(base, counts):
    """The log of base (base + 1) ... (base + count - 1), exact for a huge base too."""
    logs = np.cumsum(np.log(base + np.arange(counts.max() + 1)), axis=1)
    return np.c_[np.zeros(len(base)), logs][:, counts]


def beta_binomial(y, x, log_a, log_b):
    a, b = np.exp(log_a), np.exp(log_b)
    choose = -np.log(11) - betaln(y + 1, 11 - y)
    return choose + rising(a, y) + rising(b, 10 - y) - rising(a + b, np.array([10]))


def mixture(y, weight, *components):
    weights = pt.stack([weight, 1 - weight]) if hasattr(weight, "owner") else [weight, 1 - weight]
    pm.Mixture("outcome", weights, [pm.Normal.dist(*part) for part in components], observed=y)


def spread_over(values, count=25):
    """Up to `count` of the values on the last axis, evenly by rank."""
    size = values.shape[-1]
    return np.sort(values)[..., np.unique(np.linspace(0, size - 1, count).round().astype(int))]


def at_outcomes(y, x, *outer):
    return np.r_[spread_over(y), np.linspace(y.min(), y.max(), 25)]


def at_residuals(y, x, *outer):
    return spread_over(y - outer[-1] * x)


def at_slopes(y, x, *outer):
    first, second = np.triu_indices(min(len(y), 60), 1)
    between = (y[first] - y[second]) / (x[first] - x[second])
    # A tight prior on the intercept pins the line at the origin.
    return np.r_[spread_over(between, 15), spread_over(y / x, 15)]


def at_best_height(y, x, log_rate):
    curve = np.exp(-np.exp(log_rate) * x**2)
    return np.nan_to_num((curve @ y) / (curve**2).sum(axis=1))[:, None] * [0.5, 1, 1.5]


def around(edge):
    return edge + np.array([-1e-9, 1e-9])


def noisy(slope=0.0, sd=1.0):
    return lambda rng, x, level: rng.normal(level + slope * x, sd)


def two_clusters(rng, x, level):
    return rng.normal(level + 4 * (rng.random(len(x)) < 0.3))


def counts(slope=0.0, present=1.0):
    def simulate(rng, x, level):
        rates = np.exp(np.clip(level / 2, -6, 5) + slope * x)
        return rng.poisson(rates * (rng.random(len(x)) < present))

    return simulate


def flips(slope=0.0):
    return lambda rng, x, level: rng.binomial(1, expit(level + slope * x))


def normal_outcome(y, mean, sd):
    pm.Normal("outcome", mean, sd, observed=y)


FAMILIES = {
    "normal mean": Family(
        "light",
        (REAL,),
        lambda y, x, m: normal_outcome(y, m, 1),
        lambda y, x, m: normal(y, m, 0),
        noisy(),
        {0: at_outcomes},
    ),
    "normal": Family(
        "light",
        (SCALE, REAL),
        lambda y, x, s, m: normal_outcome(y, m, s),
        lambda y, x, s, m: normal(y, m, s),
        noisy(),
        {1: lambda y, x, s: spread_over(y, 5)},
    ),
    "effect size": Family(
        "light",
        (SCALE, REAL),
        lambda y, x, s, d: normal_outcome(y, d * s, s),
        lambda y, x, s, d: normal(y, d * np.exp(s), s),
        noisy(sd=0.5),
        {1: lambda y, x, s: np.exp(-s.clip(-20)) * y.mean() + [-1, 0, 1]},
    ),
    "normal line": Family(
        "light",
        (SCALE, REAL, REAL),
        lambda y, x, s, b, a: normal_outcome(y, a + b * x, s),
        lambda y, x, s, b, a: normal(y, a + b * x, s),
        noisy(0.8),
        {1: at_slopes, 2: lambda y, x, s, b: spread_over(y - b * x, 5)},
    ),
    "product": Family(
        "light",
        (SCALE, REAL),
        lambda y, x, s, m: normal_outcome(y, m * s, 1),
        lambda y, x, s, m: normal(y, m * np.exp(s), 0),
        noisy(),
        {1: lambda y, x, s: np.exp(-s.clip(-20)) * (y.mean() + np.array([-1, 0, 1]))},
    ),
    "decay": Family(
        "light",
        (SCALE, REAL),
        lambda y, x, k, a: normal_outcome(y, a * pt.exp(-k * x**2), 0.5),
        lambda y, x, k, a: normal(y, a * np.exp(-np.exp(k) * x**2), np.log(0.5)),
        lambda rng, x, level: rng.normal((level + 2) * np.exp(-(x**2)), 0.5),
        {1: at_best_height},
    ),
    "coin": Family(
        "bounded",
        (CHANCE,),
        lambda y, x, p: pm.Bernoulli("outcome", p, observed=y),
        lambda y, x, p: log_expit((2 * y - 1) * p),
        flips(),
    ),
    "logistic": Family(
        "bounded",
        (REAL, REAL),
        lambda y, x, b, a: pm.Bernoulli("outcome", logit_p=a + b * x, observed=y),
        lambda y, x, b, a: log_expit((2 * y - 1) * (a + b * x)),
        flips(2),
        {1: lambda y, x, b: -b * spread_over(x, 5)},
    ),
    "logistic with guesses": Family(
        "mixture",
        (CHANCE, REAL, REAL),
        lambda y, x, g, b, a: pm.Bernoulli(
            "outcome", g / 2 + (1 - g) * pt.sigmoid(a + b * x), observed=y
        ),
        lambda y, x, g, b, a: either(g, np.log(0.5), log_expit((2 * y - 1) * (a + b * x))),
        flips(2),
        {2: lambda y, x, g, b: -b * spread_over(x, 15)},
    ),
    "poisson": Family(
        "light",
        (RATE,),
        lambda y, x, rate: pm.Poisson("outcome", rate, observed=y),
        lambda y, x, rate: poisson(y, rate),
        counts(),
    ),
    "poisson line": Family(
        "light",
        (REAL, REAL),
        lambda y, x, b, a: pm.Poisson("outcome", pt.exp(a + b * x), observed=y),
        lambda y, x, b, a: poisson(y, a + b * x),
        counts(0.5),
        {1: lambda y, x, b: -b * spread_over(x, 3)},
    ),
    "zero-inflated": Family(
        "mixture",
        (CHANCE, RATE),
        lambda y, x, psi, rate: pm.ZeroInflatedPoisson("outcome", psi, rate, observed=y),
        lambda y, x, psi, rate: either(psi, poisson(y, rate), np.where(y == 0, 0, -np.inf)),
        counts(present=0.7),
    ),
    "beta-binomial": Family(
        "bounded",
        (SCALE, SCALE),
        lambda y, x, a, b: pm.BetaBinomial("outcome", a, b, n=10, observed=y),
        beta_binomial,
        lambda rng, x, level: rng.binomial(10, expit(level + rng.choice([0.5, 30]) * x)),
    ),
    "cauchy": Family(
        "robust",
        (REAL,),
        lambda y, x, m: pm.Cauchy("outcome", m, 0.3, observed=y),
        lambda y, x, m: student(y, 1, m, np.log(0.3)),
        noisy(),
        {0: lambda y, x: y},
    ),
    "student": Family(
        "robust",
        (SCALE, REAL),
        lambda y, x, s, m: pm.StudentT("outcome", nu=2, mu=m, sigma=s, observed=y),
        lambda y, x, s, m: student(y, 2, m, s),
        noisy(),
        {1: at_outcomes},
    ),
    "student with free tails": Family(
        "robust",
        (SCALE, SCALE, REAL),
        lambda y, x, nu, s, m: pm.StudentT("outcome", nu=nu + 1, mu=m, sigma=s, observed=y),
        lambda y, x, nu, s, m: student(y, np.exp(nu.clip(max=30)) + 1, m, s),
        noisy(),
        {2: lambda y, x, nu, s: spread_over(y, 12)},
    ),
    "student line": Family(
        "robust",
        (REAL, REAL),
        lambda y, x, b, a: pm.StudentT("outcome", nu=3, mu=a + b * x, sigma=1, observed=y),
        lambda y, x, b, a: student(y, 3, a + b * x, 0),
        noisy(0.8),
        {0: at_slopes, 1: at_residuals},
    ),
    "median line": Family(
        "robust",
        (SCALE, REAL, REAL),
        lambda y, x, s, b, a: pm.Laplace("outcome", a + b * x, s, observed=y),
        lambda y, x, s, b, a: -abs(y - a - b * x) * np.exp(-s) - s - np.log(2),
        noisy(0.8),
        {1: at_slopes, 2: lambda y, x, s, b: spread_over(y - b * x, 9)},
    ),
    "outliers": Family(
        "mixture",
        (SCALE, REAL),
        lambda y, x, s, m: mixture(y, 0.9, (m, s), (0, 30)),
        lambda y, x, s, m: either(np.log(9), normal(y, m, s), normal(y, 0, np.log(30))),
        noisy(),
        {1: at_outcomes},
    ),
    "outliers of free share": Family(
        "mixture",
        (CHANCE, SCALE, REAL),
        lambda y, x, w, s, m: mixture(y, w, (m, s), (0, 30)),
        lambda y, x, w, s, m: either(w, normal(y, m, s), normal(y, 0, np.log(30))),
        noisy(),
        {
            1: lambda y, x, w: np.log(y.std()) + np.array([-0.3, 0, 0.3]),
            2: lambda y, x, w, s: np.r_[spread_over(y, 15), y.mean()],
        },
    ),
    "line with outliers": Family(
        "mixture",
        (REAL, REAL),
        lambda y, x, b, a: mixture(y, 0.8, (a + b * x, 1), (0, 30)),
        lambda y, x, b, a: either(np.log(4), normal(y, a + b * x, 0), normal(y, 0, np.log(30))),
        noisy(0.8),
        {0: at_slopes, 1: at_residuals},
    ),
    "two means": Family(
        "mixture",
        (REAL, REAL),
        lambda y, x, a, b: mixture(y, 0.6, (a, 1), (b, 1)),
        lambda y, x, a, b: either(np.log(1.5), normal(y, a, 0), normal(y, b, 0)),
        two_clusters,
        {0: at_outcomes, 1: at_outcomes},
    ),
    "two means and a share": Family(
        "mixture",
        (CHANCE, REAL, REAL),
        lambda y, x, w, a, b: mixture(y, w, (a, 1), (b, 1)),
        lambda y, x, w, a, b: either(w, normal(y, a, 0), normal(y, b, 0)),
        two_clusters,
        dict.fromkeys([1, 2], at_outcomes),
    ),
    "upper bound": Family(
        "bounded",
        (RATE,),
        lambda y, x, top: pm.Uniform("outcome", 0, top, observed=y),
        lambda y, x, top: np.where(np.log(y) <= top, -top, -np.inf),
        lambda rng, x, level: rng.uniform(0, 1 + abs(level)),
        {0: lambda y, x: around(np.log(y.max()))},
    ),
    "threshold": Family(
        "bounded",
        (SCALE, REAL),
        lambda y, x, s, low: pm.Truncated(
            "outcome", pm.Laplace.dist(low, s), lower=low, observed=y
        ),
        lambda y, x, s, low: np.where(y >= low, (low - y) * np.exp(-s) - s, -np.inf),
        lambda rng, x, level: level + rng.exponential(size=len(x)),
        {1: lambda y, x, s: around(y.min())},
    ),
    "truncated normal": Family(
        "bounded",
        (SCALE, REAL),
        lambda y, x, s, m: pm.TruncatedNormal("outcome", m, s + 0.1, lower=0, observed=y),
        lambda y, x, s, m: (
            normal(y, m.clip(-1e5), np.log(np.exp(s) + 0.1))
            - log_ndtr(m.clip(-1e5) / (np.exp(s) + 0.1))
        ),
        lambda rng, x, level: abs(rng.normal(level)),
        {1: lambda y, x, s: spread_over(y, 5)},
    ),
}


@dataclass(frozen=True)
class Generated:
    """A model, its rows, and the `cuts` between the rows that it starts on and each batch."""

    family: str
    priors: tuple[str, ...]
    flaw: str
    split: str
    rows: pd.DataFrame
    cuts: tuple[int, ...]

    def __str__(self):
        priors = "; ".join(self.priors)
        return f"{self.family} ({priors}), {len(self.rows)} rows, {self.flaw}, {self.split}"

    @property
    def chosen_priors(self):
        options = FAMILIES[self.family].priors
        return [each[name] for each, name in zip(options, self.priors, strict=True)]

    def build(self, rows, idle=0):
        """`idle` more parameters, which the rows do not touch, leave the evidence as it is."""
        with pm.Model() as model:
            if idle:
                pm.Normal("idle", shape=idle)
            values = [prior.build(f"p{i}") for i, prior in enumerate(self.chosen_priors)]
            FAMILIES[self.family].observe(pm.Data("y", rows["y"]), pm.Data("x", rows["x"]), *values)
        return model

    def log_evidence(self):
        family, priors = FAMILIES[self.family], self.chosen_priors
        y, x = self.rows["y"].to_numpy(), self.rows["x"].to_numpy()

        def log_joint(points):
            parts = np.array_split(points, 1 + len(points) * len(y) // 2**15)
            total = np.concatenate(
                [family.log_likelihood(y, x, *part.T[..., None]).sum(axis=1) for part in parts]
            )
            return total + sum(p.log_density(u) for p, u in zip(priors, points.T, strict=True))

        def knots(outer):
            axis = outer.shape[1]
            own = priors[axis].knots
            more = family.knots.get(axis, lambda *_: own[:0])(y, x, *outer.T[..., None])
            both = [np.broadcast_to(k, (len(outer), k.shape[-1])) for k in (own, more)]
            return np.hstack(both).clip(own.min(), own.max())

        return log_integral(log_joint, [knots] * len(priors))


def generate(seed):
    rng = np.random.default_rng([seed, 2021])

    def pick(options):
        return list(options)[rng.integers(len(options))]

    name, flaw, split = pick(FAMILIES), pick(FLAWS), pick(SPLITS)
    priors = tuple(pick(options) for options in FAMILIES[name].priors)
    count = round(3 * 100 ** rng.random())
    x, level = rng.normal(size=count), np.full(count, rng.normal(0, 1.5))
    if flaw == "outliers":
        level += (rng.random(count) < 0.15) * rng.normal(0, 20, count)
    elif flaw == "shift":
        level[round(count * rng.uniform(0.15, 0.7)) :] += rng.choice([-1, 1]) * rng.uniform(3, 15)
    elif flaw == "conflict":
        level += rng.choice([-1, 1]) * 5 * 20 ** rng.random()
    rows = pd.DataFrame({"x": x, "y": FAMILIES[name].simulate(rng, x, level)})
    if flaw == "sorted":
        rows = rows.sort_values("y", ignore_index=True, kind="stable")
    cuts = {
        "whole": [count],
        "two": [rng.integers(1, count), count],
        "even": np.linspace(0, count, rng.integers(4, 16))[1:].round().clip(1),
        "from none": np.linspace(0, count, rng.integers(2, 8)).round(),
        "last rows singly": range(max(1, count - 15), count + 1),
    }[split]
    return Generated(name, priors, flaw, split, rows, tuple(np.unique(cuts).astype(int).tolist()))
