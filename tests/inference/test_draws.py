"""The draws behind `.idata` have the posterior's spread and tails, in independent chains."""

import arviz as az
import numpy as np
import pymc as pm
import pytest
from scipy import special, stats

from pymc_newhyp.inference import engine
from tests.known import CASES
from tests.lines import FIRST, line, start


def moments(values, masses):
    mean = np.sum(masses * values)
    return mean, np.sqrt(np.sum(masses * (values - mean) ** 2))


def assert_has_moments(draws, mean, sd):
    assert float(draws.mean()) == pytest.approx(mean, abs=0.12 * sd)
    assert float(draws.std()) == pytest.approx(sd, rel=0.1)


def test_draws_reach_a_heavy_tail():
    y = np.array([0.9, -0.4, 1.6, 0.2, -1.1])
    with pm.Model() as model:
        pm.Normal("y", 0, pm.InverseGamma("variance", 0.5, 0.5) ** 0.5, observed=y[:1])
    runs = [
        start({"m": model}, random_seed=seed, draws=20_000).update({"y": y[1:]})
        for seed in range(10)
    ]
    draws = np.ravel([run["m"].idata["posterior"]["variance"] for run in runs])
    beyond = stats.invgamma(3, scale=0.5 + y @ y / 2).isf(0.001)
    assert np.mean(draws > beyond) == pytest.approx(0.001, rel=0.2)


@pytest.mark.parametrize("name", ["eight_schools_centred", "eight_schools_noncentred"])
def test_the_draws_of_a_hierarchy_have_its_spread(name):
    rows = CASES[name].rows()
    mu, log_tau = np.meshgrid(np.linspace(-20, 25, 300), np.linspace(-12, 6, 400))
    heights = stats.norm.logpdf(mu, 0, 5) + stats.halfcauchy.logpdf(np.exp(log_tau), scale=5)
    for y, se in zip(rows["y"], rows["se"], strict=True):
        heights += stats.norm.logpdf(y, mu, np.hypot(se, np.exp(log_tau)))
    masses = special.softmax(heights + log_tau)
    posterior = start({"m": CASES[name].build(rows)})["m"].idata["posterior"]
    assert_has_moments(posterior["mu"], *moments(mu, masses))
    assert_has_moments(np.log(posterior["tau"]), *moments(log_tau, masses))


def test_the_draws_of_a_mixture_have_its_spread():
    y = np.random.default_rng(0).normal([-1.5] * 7 + [1.5] * 5)
    with pm.Model() as model:
        means = pm.Normal("means", 0, 3, shape=2)
        pm.NormalMixture("y", [0.5, 0.5], means, 1, observed=y)
    grid = np.meshgrid(*[np.linspace(-12, 12, 400)] * 2)
    heights = sum(np.logaddexp(*stats.norm.logpdf(value, grid)) for value in y)
    masses = special.softmax(heights + stats.norm.logpdf(grid, 0, 3).sum(axis=0))
    draws = start({"m": model})["m"].idata["posterior"]["means"]
    assert_has_moments(draws[..., 0], *moments(np.minimum(*grid), masses))
    assert_has_moments(draws[..., 1], *moments(np.maximum(*grid), masses))


def test_r_hat_shows_a_run_that_has_gone_astray(monkeypatch):
    real, shifts = engine.posterior_draws, iter([0, 0, 0, 0.3])
    assert az.rhat(start({"m": line(FIRST)})["m"].idata)["intercept"] < 1.01
    monkeypatch.setattr(engine, "posterior_draws", lambda *inputs: real(*inputs) + next(shifts))
    assert az.rhat(start({"m": line(FIRST)})["m"].idata)["intercept"] > 1.1
