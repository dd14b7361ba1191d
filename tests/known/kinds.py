"""One small example of every supported kind of model, with simpler rivals for it to join."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps

import numpy as np
import pymc as pm
from scipy.special import expit

from . import CASES, random_intercepts
from .case import column, shuffled

SIZE = 48


@dataclass(frozen=True)
class Kind:
    """`rows()` gives a table, and `build` and each of `rivals` a model of any part of it."""

    rows: Callable
    build: Callable
    rivals: tuple[Callable, Callable]
    outcomes: tuple[str, ...] = ("y",)
    can_draw: bool = True


def in_model(define):
    """Turn a function that defines variables into one that returns a model of them."""

    @wraps(define)
    def build(rows, **options):
        with pm.Model() as model:
            define(rows, **options)
        return model

    return build


def simulated(**columns):
    """A table of `x` and of further columns, each drawn by `draw(rng, x)`."""

    def rows():
        rng = np.random.default_rng(0)
        x = rng.uniform(-1, 1, SIZE)
        return {"x": x} | {name: draw(rng, x) for name, draw in columns.items()}

    return rows


def line(rows):
    return pm.Normal("a", 0, 2) + pm.Normal("b", 0, 2) * column(rows, "x")


def noise():
    return pm.HalfNormal("sigma", 2)


def observe(distribution, rows, name="y", **parameters):
    distribution("outcome", **parameters, observed=column(rows, name))


def two_widths(build, **options):
    return partial(build, width=1, **options), partial(build, width=3, **options)


# Rivals


@in_model
def plain_normal(rows, width, name="y", unit=1.0):
    mu, sigma = pm.Normal("mu", 0, 2 * width * unit), pm.HalfNormal("sigma", 2 * unit)
    observe(pm.Normal, rows, name, mu=mu, sigma=sigma)


@in_model
def plain_cauchy(rows, width):
    observe(pm.Cauchy, rows, alpha=pm.Normal("mu", 0, width), beta=noise())


@in_model
def plain_poisson(rows, width, name="y"):
    observe(pm.Poisson, rows, name, mu=pm.Exponential("rate", scale=2 * width))


@in_model
def plain_binomial(rows, width):
    observe(pm.Binomial, rows, n=column(rows, "n"), p=pm.Beta("p", width, width))


@in_model
def plain_categorical(rows, width):
    observe(pm.Categorical, rows, p=pm.Dirichlet("p", np.full(3, width)))


@in_model
def plain_censored(rows, width):
    latent = pm.Normal.dist(pm.Normal("mu", 0, width), noise())
    observe(pm.Censored, rows, dist=latent, lower=None, upper=1.5)


@in_model
def plain_vector(rows, width):
    observe(pm.MvNormal, rows, mu=pm.Normal("mu", 0, width, shape=2), cov=2 * np.eye(2))


@in_model
def plain_pair(rows, width):
    observe(pm.Normal, rows, mu=pm.Normal("mu", 0, width), sigma=1)
    pm.Poisson("events", pm.Exponential("rate", 0.5), observed=column(rows, "count"))


# Outcomes


@in_model
def normal(rows):
    observe(pm.Normal, rows, mu=line(rows), sigma=noise())


@in_model
def student_t(rows):
    observe(pm.StudentT, rows, nu=pm.Gamma("nu", 2, 0.1), mu=line(rows), sigma=noise())


@in_model
def gamma(rows):
    shape = pm.LogNormal("shape", 1, 1)
    observe(pm.Gamma, rows, alpha=shape, beta=shape / pm.math.exp(line(rows)))


@in_model
def lognormal(rows):
    observe(pm.LogNormal, rows, mu=line(rows), sigma=noise())


@in_model
def poisson(rows):
    observe(pm.Poisson, rows, mu=pm.math.exp(line(rows)))


@in_model
def negative_binomial(rows):
    observe(pm.NegativeBinomial, rows, mu=pm.math.exp(line(rows)), alpha=pm.Gamma("alpha", 2, 0.5))


@in_model
def zero_inflated(rows):
    observe(pm.ZeroInflatedPoisson, rows, psi=pm.Beta("psi", 2, 2), mu=pm.math.exp(line(rows)))


@in_model
def binomial(rows):
    observe(pm.Binomial, rows, n=column(rows, "n"), logit_p=line(rows))


@in_model
def ordered_logistic(rows):
    ordered = pm.distributions.transforms.ordered
    cutpoints = pm.Normal("cutpoints", [-1, 1], 2, transform=ordered)
    eta = pm.Normal("b", 0, 2) * column(rows, "x")
    observe(pm.OrderedLogistic, rows, eta=eta, cutpoints=cutpoints)


@in_model
def categorical(rows):
    coefficients = pm.Normal("coefficients", 0, 1.5, shape=(2, 3))
    logits = coefficients[0] + column(rows, "x")[:, None] * coefficients[1]
    observe(pm.Categorical, rows, p=pm.math.softmax(logits, axis=-1))


@in_model
def censored(rows):
    observe(pm.Censored, rows, dist=pm.Normal.dist(line(rows), noise()), lower=None, upper=1.5)


@in_model
def multivariate_normal(rows):
    chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(2))
    mu = pm.Normal("a", 0, 2, shape=2) + column(rows, "x")[:, None] * pm.Normal("b", 0, 2, shape=2)
    observe(pm.MvNormal, rows, mu=mu, chol=chol)


def laplace_logp(value, mu, scale):
    return -abs(value - mu) / scale - pm.math.log(2 * scale)


def laplace_random(mu, scale, rng=None, size=None):
    return rng.laplace(mu, scale, size)


def shifted_logistic(mu, scale, size):
    return mu + pm.Logistic.dist(0, scale, size=size)


@in_model
def custom(rows, **definition):
    pm.CustomDist("outcome", line(rows), noise(), **definition, observed=column(rows, "y"))


@in_model
def two_observed(rows):
    eta = line(rows)
    observe(pm.Normal, rows, mu=eta, sigma=noise())
    pm.Poisson("events", pm.math.exp(eta), observed=column(rows, "count"))


# Structure


@in_model
def nonlinear(rows):
    growth = pm.math.sigmoid(pm.LogNormal("rate", 1, 0.5) * (column(rows, "x") - pm.Normal("half")))
    observe(pm.Normal, rows, mu=pm.HalfNormal("ceiling", 3) * growth, sigma=noise())


def lagged_rows():
    series = [0.0]
    for shock in np.random.default_rng(0).normal(size=SIZE):
        series.append(0.7 * series[-1] + shock)
    return {"previous": np.array(series[:-1]), "y": np.array(series[1:])}


@in_model
def lagged(rows):
    observe(pm.Normal, rows, mu=pm.Uniform("rho", -1, 1) * column(rows, "previous"), sigma=noise())


def late_group_rows():
    return random_intercepts(6, 8).rows().sort_values("group")


def galaxy_rows():
    return {"y": shuffled("MASS", "galaxies").iloc[:, -1].to_numpy() / 1000}


@in_model
def galaxy_mixture(rows, components):
    share = pm.Dirichlet("share", np.ones(components))
    mu = pm.Normal("mu", 20, 10, shape=components)
    sigma = pm.LogNormal("sigma", 0.5, 0.5, shape=components)
    observe(pm.NormalMixture, rows, w=share, mu=mu, sigma=sigma)


# Ways of writing a model


@in_model
def shape_one(rows):
    mu = pm.Normal("a", 0, 2, shape=(1,)) + pm.Normal("b", 0, 2, shape=(1,)) * column(rows, "x")
    observe(pm.Normal, rows, mu=mu, sigma=pm.HalfNormal("sigma", 2, shape=(1,)))


@in_model
def initval(rows):
    mu = pm.Normal("a", 0, 2, initval=1.0) + pm.Normal("b", initval="prior") * column(rows, "x")
    observe(pm.Normal, rows, mu=mu, sigma=pm.HalfNormal("sigma", 2, initval=0.5))


def dims(rows):
    with pm.Model(coords={"row": range(len(rows["y"])), "term": ["level", "slope"]}) as model:
        beta = pm.Normal("beta", 0, 2, dims="term")
        x, y = (pm.Data(name, rows[name], dims="row") for name in "xy")
        mu = pm.Deterministic("mu", beta[0] + beta[1] * x, dims="row")
        pm.Normal("outcome", mu, noise(), observed=y, dims="row")
    return model


@in_model
def nested(rows):
    with pm.Model("trend"):
        mu = line(rows)
    with pm.Model("noise"):
        sigma = noise()
    observe(pm.Normal, rows, mu=mu, sigma=sigma)


@in_model
def truncated_by_hand(rows):
    mu, sigma = line(rows), noise()
    observe(pm.Normal, rows, mu=mu, sigma=sigma)
    pm.Potential("truncation", -pm.logcdf(pm.Normal.dist(-mu, sigma), 0))


real = simulated(y=lambda rng, x: rng.normal(1 + x, 0.7))
positive = simulated(y=lambda rng, x: rng.gamma(3, np.exp(0.5 * x) / 3))
counts = simulated(y=lambda rng, x: rng.poisson(np.exp(1 + x)))
sparse_counts = simulated(y=lambda rng, x: rng.poisson(np.exp(1 + x)) * (rng.random(SIZE) < 0.7))
grades = simulated(y=lambda rng, x: np.digitize(rng.logistic(1.5 * x), [-1, 1]))
capped = simulated(y=lambda rng, x: np.minimum(rng.normal(1 + x, 0.7), 1.5))
heavy_tailed = simulated(y=lambda rng, x: 1 + x + 0.5 * rng.standard_t(3, SIZE))
saturating = simulated(y=lambda rng, x: rng.normal(3 * expit(4 * x), 0.3))
contradictory = simulated(y=lambda rng, x: rng.normal(x + 8 * (np.arange(SIZE) >= 36), 0.2))
TRIALS = 1 + np.arange(SIZE) % 11
successes = simulated(n=lambda rng, x: TRIALS, y=lambda rng, x: rng.binomial(TRIALS, expit(x)))
vectors = simulated(
    y=lambda rng, x: x[:, None] + rng.multivariate_normal([0, 1], [[1, 0.6], [0.6, 1]], SIZE)
)
pairs = simulated(y=lambda rng, x: rng.normal(x), count=lambda rng, x: rng.poisson(np.exp(x)))

NORMALS, POISSONS = two_widths(plain_normal), two_widths(plain_poisson)
CATEGORICALS = two_widths(plain_categorical)


def from_case(case, rivals=NORMALS, outcome="y", size=SIZE):
    return Kind(lambda: case.rows().head(size), case.build, rivals, (outcome,))


KINDS = {
    "student_t": Kind(heavy_tailed, student_t, NORMALS),
    "normal_after_cauchy": Kind(real, normal, two_widths(plain_cauchy)),
    "gamma": Kind(positive, gamma, NORMALS),
    "lognormal": Kind(positive, lognormal, NORMALS),
    "poisson": Kind(counts, poisson, POISSONS),
    "negative_binomial": Kind(sparse_counts, negative_binomial, POISSONS),
    "zero_inflated": Kind(sparse_counts, zero_inflated, POISSONS),
    "binomial": Kind(successes, binomial, two_widths(plain_binomial)),
    "ordered_logistic": Kind(grades, ordered_logistic, CATEGORICALS),
    "categorical_with_matrix": Kind(grades, categorical, CATEGORICALS),
    "censored": Kind(capped, censored, two_widths(plain_censored)),
    "multivariate_normal": Kind(vectors, multivariate_normal, two_widths(plain_vector)),
    "custom_dist": Kind(real, partial(custom, dist=shifted_logistic), NORMALS),
    "custom_random": Kind(real, partial(custom, logp=laplace_logp, random=laplace_random), NORMALS),
    "custom_logp_only": Kind(real, partial(custom, logp=laplace_logp), NORMALS, can_draw=False),
    "two_observed": Kind(pairs, two_observed, two_widths(plain_pair), ("y", "count")),
    "nonlinear": Kind(saturating, nonlinear, NORMALS),
    "lagged": Kind(lagged_rows, lagged, NORMALS),
    "hsgp": from_case(CASES["hsgp"]),
    "groups_centred": from_case(random_intercepts(6, 8, centred=True)),
    "groups_noncentred": from_case(random_intercepts(6, 8)),
    "groups_that_come_late": Kind(late_group_rows, random_intercepts(6).build, NORMALS),
    "radon": from_case(CASES["radon_noncentred"], size=200),
    "sleepstudy": from_case(
        CASES["sleepstudy"], two_widths(plain_normal, name="reaction", unit=100), "reaction", 108
    ),
    "galaxies": Kind(
        galaxy_rows,
        partial(galaxy_mixture, components=3),
        (partial(plain_normal, width=2, unit=5), partial(galaxy_mixture, components=2)),
    ),
    "separate_modes": from_case(CASES["unequal_modes"]),
    "switch_point": from_case(
        CASES["switch_point"], two_widths(plain_poisson, name="accidents"), "accidents", 60
    ),
    "no_parameter": from_case(CASES["no_parameter"], POISSONS),
    "dirichlet": Kind(grades, partial(plain_categorical, width=0.5), CATEGORICALS),
    "zero_sum": from_case(CASES["zero_sum"]),
    "ordered": from_case(CASES["ordered_means"]),
    "shape_one": Kind(real, shape_one, NORMALS),
    "initval": Kind(real, initval, NORMALS),
    "dims": Kind(real, dims, NORMALS),
    "nested_names": Kind(real, nested, NORMALS),
    "prior_potential": from_case(CASES["prior_potential"]),
    "likelihood_potential": Kind(positive, truncated_by_hand, NORMALS, can_draw=False),
    "vague_normal": from_case(CASES["vague_normal"], two_widths(plain_normal, unit=20)),
    "vague_poisson": from_case(CASES["vague_poisson"], POISSONS),
    "raw_scales": from_case(CASES["raw_scales"]),
    "contradicting_batch": Kind(contradictory, normal, NORMALS),
}
