"""Which Potentials are priors. Each is on a mean whose evidence has a closed form."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_newhyp as nh
from tests.lines import start

Y, EARLIER = np.random.default_rng(0).normal(1, 1, (2, 12))


def marginal(y, variance=1.0):
    return stats.multivariate_normal(cov=np.eye(len(y)) + variance).logpdf(y)


def with_potential(name, term):
    with pm.Model() as model:
        mean = pm.Normal("mean")
        pm.Normal("y", mean, observed=pm.Data("now", Y))
        pm.Potential(name, term(mean))
    return model


def shrinkage(mean):
    return -(mean**2) / 2


def jacobian(mean):
    return pt.constant(-3.0)


def baked_rows(mean):
    return pm.logp(pm.Normal.dist(mean), EARLIER[:5])


def held_rows(mean):
    return pm.logp(pm.Normal.dist(mean), pm.Data("then", EARLIER))


def one_number_from_rows(mean):
    return -(mean**2) * pm.Data("weights", np.ones(12)).mean() / 2


def positive(mean):
    return pt.switch(mean > 0, 0, -np.inf)


def outcomes_again(mean):
    return pm.logp(pm.Normal.dist(mean), pm.modelcontext(None)["now"])


POSITIVE = marginal(Y) + np.log(2) + stats.norm.logcdf(Y.sum() / np.sqrt(13))


@pytest.mark.parametrize(
    ("name", "term", "role", "truth"),
    [
        ("penalty", shrinkage, "prior", marginal(Y, 0.5)),
        ("penalty", shrinkage, "likelihood", marginal(Y, 0.5) - np.log(2) / 2),
        ("mean_prior", shrinkage, None, marginal(Y, 0.5)),
        ("prior_penalty", shrinkage, None, marginal(Y, 0.5)),
        ("mean_prior", shrinkage, "likelihood", marginal(Y, 0.5) - np.log(2) / 2),
        ("jacobian", jacobian, "likelihood", marginal(Y) - 3),
        ("earlier_loglik", baked_rows, None, marginal(np.r_[Y, EARLIER[:5]])),
        ("earlier", held_rows, None, marginal(np.r_[Y, EARLIER])),
        ("loglik_prior_year", held_rows, None, marginal(np.r_[Y, EARLIER])),
        ("again_prior", outcomes_again, None, marginal(np.r_[Y, Y])),
        ("scaled_prior", one_number_from_rows, None, marginal(Y, 0.5)),
        ("positive", positive, None, POSITIVE),
        ("flag", lambda mean: pt.log(pt.switch(mean > 0, 1, 0)), None, POSITIVE),
    ],
)
def test_a_potential_counts_as_the_graph_or_the_user_says(name, term, role, truth):
    hypothesis = nh.Hypothesis(with_potential(name, term), potentials=role and {name: role})
    assert nh.log_evidence(hypothesis, random_seed=1).value == pytest.approx(truth, abs=0.05)


@pytest.mark.parametrize(
    ("name", "term"),
    [
        ("penalty", shrinkage),
        ("jacobian", jacobian),
        ("prior_year", baked_rows),
        ("loglik_prior_year", baked_rows),
        ("earlier_prior", held_rows),
        ("scaled", one_number_from_rows),
        ("below", lambda mean: pt.switch(mean < Y, 0, -np.inf)),
        ("chance", lambda mean: pt.log(pt.switch(mean > 0, 0.9, 0.1))),
    ],
)
def test_a_potential_that_nothing_settles_is_refused(name, term):
    with pytest.raises(nh.NewhypError, match=f"'m'.*potentials={{'{name}': 'prior'}}"):
        start({"m": with_potential(name, term)})


@pytest.mark.parametrize(
    ("potentials", "message"),
    [
        ({"other": "prior"}, r"'other'.*\['again'\]"),
        ({"again": "Prior"}, "must map"),
        (["again"], "must map"),
        ({"again": "prior"}, "reads an outcome"),
    ],
)
def test_a_bad_declaration_is_refused(potentials, message):
    with pytest.raises(nh.NewhypError, match=message):
        nh.log_evidence(
            nh.Hypothesis(with_potential("again", outcomes_again), potentials=potentials)
        )


def test_a_declared_prior_streams_saves_and_loads(tmp_path):
    models = {
        "m": nh.Hypothesis(with_potential("penalty", shrinkage), potentials={"penalty": "prior"})
    }
    start(models).save(tmp_path / "saved.nc")
    ens = nh.Ensemble.load(tmp_path / "saved.nc", models).update({"now": EARLIER})
    assert ens["m"].log_score == pytest.approx(marginal(np.r_[Y, EARLIER], 0.5), abs=0.05)


def test_a_tilted_copy_remembers_what_was_declared():
    hypothesis = nh.Hypothesis(
        with_potential("penalty", shrinkage), potentials={"penalty": "prior"}
    )
    forecast = nh.Forecast.from_draws({"y": np.tile([[-1.0], [1.0]], 12)})
    found = nh.log_evidence(nh.tilt_prior(hypothesis, forecast, strength=2), random_seed=1)
    assert found.value == pytest.approx(marginal(Y, 0.25), abs=0.05)
