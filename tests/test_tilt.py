from itertools import product

import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_newhyp as nh
from tests.lines import FIRST, SECOND, line, pair, start

LIKELIHOODS = {
    "normal": (lambda p, y: pm.Normal("y", p, 1, observed=y), stats.norm(0.3)),
    "poisson": (lambda p, y: pm.Poisson("y", p, observed=y), stats.poisson(0.3)),
    "bernoulli": (lambda p, y: pm.Bernoulli("y", p, observed=y), stats.bernoulli(0.3)),
}


def tilt_at(model, **point):
    return model["tilt"].eval({model[k]: v for k, v in point.items()}, mode="FAST_COMPILE")


@pytest.mark.parametrize("kind", LIKELIHOODS)
def test_matches_the_closed_form_and_ignores_set_data(kind):
    observe, truth = LIKELIHOODS[kind]
    draws = truth.rvs((2000, 3), random_state=0)
    with pm.Model() as model:
        observe(pm.Beta("p", 2, 2, initval=0.4), pm.Data("held", [0, 1, 0]))
    tilted = nh.tilt_prior(model, nh.Forecast.from_draws({"y": draws}), strength=8)
    pm.set_data({"held": [1, 1]}, model=tilted)
    log_density = getattr(truth.dist, "logpdf" if kind == "normal" else "logpmf")
    grid = [0.1, 0.4, 0.9]
    expected = [8 * log_density(draws, p).mean() for p in grid]
    np.testing.assert_allclose([tilt_at(tilted, p=p) for p in grid], expected, atol=1e-6)
    assert not model.potentials
    assert model["held"].get_value().tolist() == [0, 1, 0]


def test_plain_sampling_gives_the_conjugate_posterior():
    with pm.Model() as model:
        pm.Bernoulli("y", pm.Beta("p", 1, 1), observed=[0])
    forecast = nh.Forecast.from_draws({"y": [[1], [1], [1], [0]]})
    with nh.tilt_prior(model, forecast, strength=20):
        idata = pm.sample(1500, tune=300, chains=1, progressbar=False, random_seed=0)
    draws, truth = idata["posterior"]["p"].to_numpy(), stats.beta(1 + 15, 1 + 5 + 1)
    assert (draws.mean(), draws.std()) == pytest.approx((truth.mean(), truth.std()), abs=0.015)


def test_an_ensembles_forecast_brings_its_design():
    forecast = pair().forecast(SECOND[["x"]])
    tilted = nh.tilt_prior(line(FIRST[:3], "x"), forecast)
    expected = stats.norm(1 + 0.5 * SECOND["x"]).logpdf(forecast.draws["outcome"]).mean()
    assert tilt_at(tilted, intercept=1.0, b_x=0.5) == pytest.approx(expected, abs=1e-5)


def test_a_forecast_is_conditioned_on_the_newcomers_support():
    ens = start({"normal": line(FIRST)})
    with pm.Model() as model:
        pm.Gamma("outcome", 2, pm.HalfNormal("rate", 5), observed=pm.Data("y", [1.0, 2.0]))
    left_out = ens.add("gamma", model, strength=8).summary().loc["gamma", "left_out"]
    assert left_out == pytest.approx(stats.norm.cdf(-FIRST["y"].mean()), abs=0.02)


def test_a_heavy_tailed_forecast_tilts_alike_for_any_seed():
    with pm.Model() as model:
        pm.Normal("y", 0, pm.HalfNormal("sd"), observed=np.zeros(30))
    forecasts = [{"y": stats.cauchy.rvs(size=(4000, 30), random_state=s)} for s in range(3)]
    tilts = [tilt_at(nh.tilt_prior(model, nh.Forecast.from_draws(f)), sd=8.0) for f in forecasts]
    assert np.ptp(tilts) < 0.1


@pytest.mark.parametrize(
    ("draws", "message"),
    [
        ({"y": [1.0, 2.0]}, "shape"),
        ({"y": [[1.0], [1.0, 2.0]]}, "one value a row"),
        ({"y": [[np.nan]]}, "finite"),
        ({"other": [[1.0]]}, "model's names"),
        ({"y": [[1.0, 2.0]]}, "rows that were forecast"),
    ],
)
def test_bad_forecasts_are_refused(draws, message):
    with pytest.raises(nh.NewhypError, match=message):
        nh.tilt_prior(line(FIRST[:1]), nh.Forecast.from_draws(draws))


def test_a_flexible_model_finds_no_nodes_to_fit_in_a_strong_tilt():
    """A mixture's `L` is right also for a component far narrower than any that the tilt favours."""
    with pm.Model() as model:
        mu, sigma = pm.Normal("mu", 0, 3, shape=2), pm.LogNormal("sigma", shape=2)
        pm.NormalMixture("y", [0.3, 0.7], mu, sigma, observed=[0.0])
    draws = np.random.default_rng(0).normal(size=(20_000, 1))
    tilted = nh.tilt_prior(model, nh.Forecast.from_draws({"y": draws}), strength=256)
    tilt = tilted.compile_fn(tilted.potentiallogp, mode="FAST_COMPILE")
    for centre, width in product(np.linspace(-2, 2, 9), [0.1, 0.3, 1.0]):
        density = 0.3 * stats.norm.pdf(draws, centre, width) + 0.7 * stats.norm.pdf(draws)
        found = tilt({"mu": np.array([centre, 0.0]), "sigma_log__": np.log([width, 1.0])})
        assert found == pytest.approx(256 * np.log(density).mean(), abs=0.2)
