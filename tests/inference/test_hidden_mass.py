"""Mass that a fit's own draws cannot see, and edges that floating point hides."""

from itertools import product

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import special, stats

import pymc_newhyp as nh
from tests.known.integrals import integrate_line
from tests.known.nested import log_integral
from tests.lines import start


def evidence(model, seed=1):
    return nh.log_evidence(model, random_seed=seed).value


def robust_level(y, coefficients):
    """An outlier mixture. Its coefficients are all but ruled out, and only add dimensions."""
    with pm.Model() as model:
        level = pm.Normal("level", 0, 50) + 1e-6 * pm.Normal("b", shape=coefficients).sum()
        parts = [pm.Normal.dist(level, 1), pm.Normal.dist(0, 40)]
        pm.Mixture("y", [0.95, 0.05], parts, observed=y)
    return model


@pytest.mark.parametrize(
    ("before", "batch", "coefficients"), [(30, 6, 1), (300, 60, 1), (60, 20, 8)]
)
def test_a_mode_that_later_rows_create_takes_over_in_time(before, batch, coefficients):
    y = np.random.default_rng(0).normal([0] * before + [12] * 2 * before)
    ens = start({"model": robust_level(y[:before], coefficients)})
    for end in range(before + batch, len(y) + 1, batch):

        def log_joint(level, seen=y[:end, None]):
            rows = 0.95 * stats.norm.pdf(seen, level) + 0.05 * stats.norm.pdf(seen, 0, 40)
            return stats.norm.logpdf(level, 0, 50) + np.log(rows).sum(axis=0)

        score = ens.update({"y": y[end - batch : end]})["model"].log_score
        assert score == pytest.approx(integrate_line(log_joint, -4, 16, 2000), abs=0.1)


@pytest.mark.parametrize("seed", range(4))
def test_a_long_curved_ridge_is_followed_to_its_end(seed):
    y = np.array([80.3, 79.6, 80.1, 80.9])
    with pm.Model() as model:
        sd = pt.exp(pm.Normal("log_sd", 0, 8))
        pm.Normal("y", pm.Cauchy("effect", 0, 1) * sd, sd, observed=y)

    def log_joint(log_sd):
        # A normal mean under a Cauchy prior has a Voigt profile.
        sd = np.exp(log_sd)
        within = stats.norm.logpdf(y[:, None], y.mean(), sd).sum(axis=0)
        mean = np.log(special.voigt_profile(y.mean(), sd / 2, sd) * sd * np.sqrt(np.pi / 2))
        return within + mean + stats.norm.logpdf(log_sd, 0, 8)

    assert evidence(model, seed) == pytest.approx(integrate_line(log_joint, -10, 20), abs=0.07)


@pytest.mark.parametrize("seed", range(6))
def test_a_mode_on_a_kink_is_not_taken_for_a_narrow_one(seed):
    with pm.Model() as model:
        pm.AsymmetricLaplace("idle", kappa=0.2, mu=1, b=3)
        pm.Normal("y", observed=[0.0])
    assert evidence(model, seed) == pytest.approx(stats.norm.logpdf(0), abs=0.04)


def test_rows_in_conflict_with_the_prior_have_a_mode_where_it_has_no_draws():
    y = np.random.default_rng(0).normal(70, 1, 12)
    with pm.Model() as model:
        mean = pm.StudentT("mean", 4, sigma=0.1)
        pm.Normal("y", mean, pm.LogNormal("sd", 0, 3), observed=y)

    def log_joint(points):
        log_sd, mean = points.T
        prior = stats.norm.logpdf(log_sd, 0, 3) + stats.t.logpdf(mean, 4, 0, 0.1)
        return prior + stats.norm.logpdf(y[:, None], mean, np.exp(log_sd)).sum(axis=0)

    knots = [
        lambda outer: np.arange(-5.0, 12),
        lambda outer: np.array([-500, -1, 0, 1, 69, 71, 500]),
    ]
    assert evidence(model) == pytest.approx(log_integral(log_joint, knots), abs=0.05)


@pytest.mark.parametrize("groups", [40, 320])
def test_both_modes_of_a_large_model_count(groups):
    y = np.random.default_rng(0).normal(4, np.sqrt(2), groups)
    with pm.Model() as model:
        root = pm.Normal("root", 0.3, 1.5)
        pm.Normal("y", root**2 + pm.Normal("effect", shape=groups), 1, observed=y)

    def log_joint(root):
        rows = stats.norm.logpdf(y[:, None], root**2, np.sqrt(2)).sum(axis=0)
        return rows + stats.norm.logpdf(root, 0.3, 1.5)

    view = start({"model": model}, draws=400)["model"]
    total, positive = integrate_line(log_joint, -3, 3), integrate_line(log_joint, 0, 3)
    assert view.log_score == pytest.approx(total, abs=0.05)
    share = (view.idata["posterior"]["root"] > 0).mean()
    assert share == pytest.approx(np.exp(positive - total), abs=0.12)


def test_the_users_draws_show_a_needle_that_no_search_would_find():
    place, rng = np.array([0.7, -1.1, 0.3, 1.4, -0.6]), np.random.default_rng(0)
    with pm.Model() as model:
        needle = pm.logp(pm.Normal.dist(place, 1e-3), pm.Normal("a", shape=5)).sum()
        pm.Potential("likelihood", pt.logaddexp(needle, -10.0))
    draws = xr.Dataset({"a": (("chain", "draw", "axis"), rng.normal(place, 1e-3, (2, 200, 5)))})
    found = nh.log_evidence(model, idata=xr.DataTree.from_dict({"posterior": draws}), random_seed=1)
    truth = np.logaddexp(stats.norm.logpdf(place).sum(), -10)
    assert found.value == pytest.approx(truth, abs=0.1)


@pytest.mark.parametrize("heads", [0, 1])
@pytest.mark.parametrize("shape", [0.2, 0.01, 0.001])
def test_a_beta_prior_keeps_its_mass_at_both_ends(shape, heads):
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Beta("p", shape, shape), observed=[heads] * 7)
    truth = special.betaln(7 + shape, shape) - special.betaln(shape, shape)
    assert evidence(model) == pytest.approx(truth, abs=0.05)


def test_mass_that_floating_point_cannot_hold_is_refused():
    with pm.Model() as model:
        chance = pm.Truncated("p", pm.Beta.dist(1, 0.01), lower=0.5, upper=1)
        pm.Bernoulli("y", chance, observed=[1] * 7)
    with pytest.raises(nh.NewhypError, match="'p' lies closer to a bound than floating point"):
        evidence(model)


def test_a_student_t_that_is_all_but_normal_has_the_normals_score():
    y = np.random.default_rng(0).normal(size=30)
    with pm.Model() as model:
        pm.StudentT("y", nu=pm.LogNormal("nu", 60, 10), mu=0, sigma=1, observed=y)
    assert evidence(model) == pytest.approx(stats.norm.logpdf(y).sum(), abs=0.02)


def test_a_beta_binomial_on_rows_of_none_or_all_is_never_refused():
    y = np.array([0, 10, 10, 0, 0, 10, 0, 0])
    with pm.Model() as model:
        a, b = pm.HalfNormal("a", 5), pm.HalfNormal("b", 5)
        pm.BetaBinomial("y", a, b, n=10, observed=y)

    def log_joint(logs):
        prior = (stats.halfnorm.logpdf(np.exp(logs), scale=5) + logs).sum(axis=1)
        return prior + stats.betabinom.logpmf(y[:, None], 10, *np.exp(logs.T)).sum(axis=0)

    truth = log_integral(log_joint, [lambda outer: np.arange(-20.0, 5, 2)] * 2)
    assert [evidence(model, seed) for seed in range(20)] == pytest.approx([truth] * 20, abs=0.06)


def test_a_density_that_is_rounding_noise_is_refused():
    def logp(value, mean):
        large = 1e15 * (2 + pt.sin(mean))
        return pm.logp(pm.Normal.dist(mean), value) + (
            pt.sqrt(large**2 + large) - pt.exp(pt.log(large))
        )

    with pm.Model() as model:
        pm.CustomDist("y", pm.Normal("mean"), logp=logp, observed=[0.3])
    with pytest.raises(nh.NewhypError, match="rounding noise"):
        evidence(model)


def limited(limit):
    @pytensor.wrap_py(itypes=[pt.dscalar], otypes=[pt.dscalar])
    def looked_up(value):
        if abs(value) > limit:
            raise ValueError("beyond the table")
        return np.array(value)

    with pm.Model() as model:
        pm.Normal("y", looked_up(pm.Normal("mean")), observed=[0.5] * 15)
    return model


def test_code_that_raises_counts_as_zero_only_far_from_the_posterior():
    truth = stats.multivariate_normal(cov=np.eye(15) + 1).logpdf([0.5] * 15)
    assert evidence(limited(3)) == pytest.approx(truth, abs=0.03)
    with pytest.raises(nh.NewhypError, match="beyond the table"):
        evidence(limited(0.6))


@pytest.mark.parametrize(("power", "seed"), [(-2.5, 0), (-2.0, 1)])
def test_a_prior_that_a_potential_makes_improper_is_refused(power, seed):
    with pm.Model() as model:
        shapes = pm.HalfNormal("shapes", 5, shape=2)
        pm.Potential("shapes_prior", power * pt.log(shapes.sum()))
        pm.Binomial("y", 9, pm.Beta("p", shapes[0], shapes[1], shape=3), observed=[1, 4, 2])
    with pytest.raises(nh.NewhypError, match="improper"):
        evidence(model, seed)


@pytest.mark.parametrize("first", [2, 40])
def test_a_support_too_small_for_the_prior_to_hit_is_found(first):
    rng = np.random.default_rng(0)
    x = rng.normal(size=40)
    y = 1 + 2 * x + rng.uniform(-0.5, 0.5, 40)
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 30) + pm.Normal("b", 0, 30) * pm.Data("x", x[:first])
        pm.Uniform("y", mean - 0.5, mean + 0.5, observed=y[:first])

    def log_joint(slope):
        low, high = (
            (y - slope[:, None] * x).max(axis=1) - 0.5,
            (y - slope[:, None] * x).min(axis=1) + 0.5,
        )
        chance = stats.norm.cdf(high, 0, 30) - stats.norm.cdf(low, 0, 30)
        return stats.norm.logpdf(slope, 0, 30) + np.log(chance.clip(1e-300))

    ens = start({"model": model}).update({"x": x[first:], "y": y[first:]})
    assert ens["model"].log_score == pytest.approx(integrate_line(log_joint, 1, 3), abs=0.06)


def test_an_ordering_potential_that_few_prior_draws_meet():
    y = 6.0 * np.arange(-4, 5)
    with pm.Model() as model:
        means = pm.Normal("means", 0, 10, shape=9)
        pm.Potential("order", pt.switch(pt.all(pt.diff(means) > 0), 0, -np.inf))
        pm.Normal("y", means, 1, observed=y)
    # The rows leave no doubt about the order, which had a chance of one in 9!.
    truth = stats.norm.logpdf(y, 0, np.sqrt(101)).sum() + special.gammaln(10)
    assert evidence(model) == pytest.approx(truth, abs=0.15)


@pytest.mark.parametrize("centred", [False, True])
def test_predictors_that_stand_in_for_each_other_both_get_their_share(centred):
    rng = np.random.default_rng(1)
    x = rng.normal(size=(40, 6))
    x[:, 1] = x[:, 0] + 0.1 * rng.normal(size=40)
    y = rng.normal(2 * x[:, 0])
    with pm.Model() as model:
        # A scale that is all but fixed makes a hierarchy of it, and leaves the truth as it is.
        scale = pm.LogNormal("scale", np.log(8), 1e-3) if centred else 8
        slopes = pm.Bernoulli("in", 0.1, shape=6) * pm.Normal("slopes", 0, scale, shape=6)
        pm.Normal("y", pm.Data("x", x) @ slopes, 1, observed=y)
    subsets = np.array(list(product([0, 1], repeat=6)))
    terms = stats.bernoulli.logpmf(subsets, 0.1).sum(axis=1) + [
        stats.multivariate_normal(cov=np.eye(40) + 64 * (x * subset) @ x.T).logpdf(y)
        for subset in subsets
    ]
    view = start({"model": model}, draws=1000)["model"]
    assert view.log_score == pytest.approx(special.logsumexp(terms), abs=0.1)
    shares = view.idata["posterior"]["in"].mean(["chain", "draw"])
    np.testing.assert_allclose(shares, special.softmax(terms) @ subsets, atol=0.06)
