"""Our NumPy evaluation of a graph against PyTensor's own, over PyMC's distributions."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_newhyp as nh
from pymc_newhyp.data.rows import Block
from pymc_newhyp.model.interface import Model

X = np.linspace(-1, 1, 7)
SHARES = [0.2, 0.3, 0.5]


def chance(m):
    return pm.math.sigmoid(m)


def rate(m):
    return pm.math.exp(m)


def pair(m):
    return pt.stack([m, -m], axis=-1)


# Each takes a location for each row, and one positive scale.
DISTRIBUTIONS = {
    "AsymmetricLaplace": lambda m, s: {"kappa": s, "mu": m, "b": 1.5},
    "Bernoulli": lambda m, s: {"logit_p": m * s},
    "Beta": lambda m, s: {"mu": chance(m), "nu": 5 + s},
    "BetaBinomial": lambda m, s: {"n": 9, "alpha": rate(m), "beta": s},
    "Binomial": lambda m, s: {"n": 9, "logit_p": m},
    "Categorical": lambda m, s: {"logit_p": pair(m) * s},
    "Cauchy": lambda m, s: {"alpha": m, "beta": s},
    "Censored:below": lambda m, s: {"dist": pm.Normal.dist(m, s), "lower": 0, "upper": None},
    "Censored:above": lambda m, s: {"dist": pm.Weibull.dist(s, rate(m)), "lower": None, "upper": 1},
    "Censored:both": lambda m, s: {"dist": pm.Logistic.dist(m, s), "lower": -0.5, "upper": 1},
    "DirichletMultinomial": lambda m, s: {"n": 6, "a": rate(pair(m)) * s},
    "ExGaussian": lambda m, s: {"mu": m, "sigma": s, "nu": 1.0},
    "Exponential": lambda m, s: {"lam": rate(m)},
    "Gamma": lambda m, s: {"alpha": 1 + s, "beta": rate(m)},
    "Geometric": lambda m, s: {"p": chance(m)},
    "Gumbel": lambda m, s: {"mu": m, "beta": s},
    "HalfStudentT": lambda m, s: {"nu": 3 + s, "sigma": rate(m)},
    "HurdleGamma": lambda m, s: {"psi": chance(m), "alpha": 1 + s, "beta": 1.0},
    "HurdlePoisson": lambda m, s: {"psi": chance(m), "mu": 1 + s},
    "InverseGamma": lambda m, s: {"alpha": 2 + s, "beta": rate(m)},
    "Laplace": lambda m, s: {"mu": m, "b": s},
    "LogNormal": lambda m, s: {"mu": m, "sigma": s},
    "Multinomial": lambda m, s: {"n": 6, "p": pm.math.softmax(pair(m), axis=-1)},
    "MvNormal": lambda m, s: {"mu": pair(m), "cov": s * np.eye(2) + 0.3},
    "MvStudentT": lambda m, s: {"nu": 4, "mu": pair(m), "scale": s * np.eye(2) + 0.3},
    "NegativeBinomial": lambda m, s: {"mu": rate(m), "alpha": s},
    "NormalMixture": lambda m, s: {"w": SHARES[:1] + [0.8], "mu": pair(m), "sigma": s},
    "OrderedProbit": lambda m, s: {"eta": m, "cutpoints": pt.stack([-s, s])},
    "Poisson": lambda m, s: {"mu": rate(m)},
    "SkewNormal": lambda m, s: {"mu": m, "sigma": s, "alpha": 2},
    "StudentT": lambda m, s: {"nu": 2 + s, "mu": m, "sigma": s},
    "Truncated": lambda m, s: {"dist": pm.Gamma.dist(1 + s, rate(m)), "lower": 0.3, "upper": 4},
    "TruncatedNormal": lambda m, s: {"mu": m, "sigma": s, "lower": -0.5},
    "VonMises": lambda m, s: {"mu": m, "kappa": s},
    "Wald": lambda m, s: {"mu": rate(m), "lam": s},
    "ZeroInflatedNegativeBinomial": lambda m, s: {"psi": chance(m), "mu": 3, "alpha": s},
}


def build(name, slope=None, scale=None, observed=None):
    with pm.Model() as model:
        slope = pm.Normal("slope") if slope is None else slope
        scale = pm.LogNormal("scale") if scale is None else pt.constant(scale)
        parameters = DISTRIBUTIONS[name](slope * pm.Data("x", X), scale)
        data = None if observed is None else pm.Data("outcome", observed)
        getattr(pm, name.split(":")[0])("y", **parameters, observed=data)
    return model


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_densities_gradients_and_draws_are_those_of_pymc(name):
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        theirs = pm.draw(build(name, 0.8, 1.3)["y"], 400, random_seed=1)
        model = build(name, observed=theirs[0])
        pointwise = model.compile_fn(
            model.logp(model["y"], sum=False), inputs=model.value_vars, on_unused_input="ignore"
        )
    compiled, rng = Model.read(model), np.random.default_rng(1)
    density, rows, points = compiled, compiled.held, rng.normal(0, 0.5, (3, 2))

    expected = [pointwise({"slope": a, "scale_log__": b})[0] for a, b in points]
    np.testing.assert_allclose(density.pointwise(points, rows), expected, rtol=1e-6)

    def total(at):
        return density.prior.log_density(at) + density.log_likelihood(at, Block(rows))

    if density.smooth:
        slopes = [(total(points + step) - total(points - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
        _, gradient = density.gradient(points, [Block(rows)])
        np.testing.assert_allclose(gradient, np.transpose(slopes), rtol=1e-4, atol=1e-5)

    ours = compiled.predict(np.tile([0.8, np.log(1.3)], (400, 1)), rows, rng)["outcome"]
    assert ours.shape == theirs.shape
    for row in (0, -1):
        first, second = (draws[:, row].reshape(400, -1)[:, 0] for draws in (ours, theirs))
        assert stats.ks_2samp(first, second, method="asymp").pvalue > 1e-4


RING = np.roll(np.eye(4), 1, 0) + np.roll(np.eye(4), -1, 0)
PRIORS = {
    "CAR": lambda: pm.CAR("p", np.zeros(4), RING, 0.5, pm.Gamma("tau", 5, 5)),
    "CustomDist": lambda: pm.CustomDist("p", logp=lambda value: -(value**4)),
    "BetaBinomial": lambda: pm.BetaBinomial("p", n=5, alpha=2, beta=3),
    "KroneckerNormal": lambda: pm.KroneckerNormal("p", np.zeros(4), [np.eye(2) + 0.2] * 2),
    "MatrixNormal": lambda: pm.MatrixNormal("p", np.zeros((2, 2)), np.eye(2), colcov=np.eye(2) + 1),
    "StickBreaking": lambda: pm.StickBreakingWeights("p", alpha=2, K=3),
    "Dirichlet": lambda: pm.Dirichlet("p", [1, 2, 3]),
    "Kumaraswamy": lambda: pm.Kumaraswamy("p", 2, 3),
    "LKJCholeskyCov": lambda: pm.LKJCholeskyCov("p", 2, 3, pm.Exponential.dist(1, shape=3)),
    "LKJ, cut": lambda: pm.LKJCholeskyCov("p", 2, 2, pm.Normal.dist(shape=2)),
    "LKJCorr": lambda: pm.LKJCorr("p", n=3, eta=2),
    "MvNormal": lambda: pm.MvNormal("p", np.zeros(2), pm.Gamma("v", 3, 3) * np.eye(2) + 0.2),
    "RandomWalk": lambda: pm.GaussianRandomWalk("p", init_dist=pm.Normal.dist(), steps=3),
    "Truncated": lambda: pm.Truncated("p", pm.Exponential.dist(1), 1, 3),
    "Uniform": lambda: pm.Uniform("p", 0, pm.Gamma("top", 3, 1)),
    "Untransformed": lambda: pm.HalfNormal("p", default_transform=None),
    "VonMises": lambda: pm.VonMises("p", 3, 2),
    "ZeroSumNormal": lambda: pm.ZeroSumNormal("p", pm.Gamma("s", 3, 3), shape=4),
}


@pytest.mark.parametrize("define", PRIORS.values(), ids=PRIORS)
def test_a_prior_that_the_data_do_not_touch_integrates_to_one(define):
    with pm.Model() as model:
        define()
        pm.Normal("y", observed=[0.5])
    evidence = nh.log_evidence(model, random_seed=1)
    assert evidence.value == pytest.approx(stats.norm.logpdf(0.5), abs=4 * evidence.se + 1e-3)


def test_a_scale_that_is_negative_at_one_row_leaves_the_other_rows_their_score():
    with pm.Model() as model:
        scale = 1 + pm.Uniform("growth", -0.5, 0.5) * pm.Data("x", np.empty(0))
        pm.Normal("y", 0, scale, observed=np.empty(0))
    ensemble = nh.Ensemble({"model": model}, random_seed=1)
    scores = ensemble.score({"x": [0.0, 5.0], "y": [0.3, 0.3]})
    assert scores[0] == pytest.approx(stats.norm.logpdf(0.3))
