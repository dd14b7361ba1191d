"""Point masses in a prior count in full. In an outcome they compare only with point masses."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pymc_newhyp as nh
from tests.known.integrals import integrate_line
from tests.lines import refused, start

Y = np.random.default_rng(0).normal(0.3, 1, 16)


def spike(size=None):
    return pm.DiracDelta.dist(0.0, size=size)


def switched(size):
    return pm.Bernoulli.dist(0.6, size=size) * pm.Normal.dist(0, 2, size=size)


def clipped(size):
    return pt.maximum(pm.Normal.dist(0, 2, size=size), 0)


def half(x):
    return stats.norm.pdf(x, 0, 2) * (x > 0)


# Each prior's mass at zero, and its density elsewhere.
PRIORS = {
    "spike and slab": (
        lambda: pm.Mixture("b", [0.4, 0.6], [spike(), pm.Normal.dist(0, 2)]),
        0.4,
        lambda x: 0.6 * stats.norm.pdf(x, 0, 2),
    ),
    "free share": (
        lambda: pm.Mixture("b", pm.Dirichlet("w", [2, 3]), [spike(), pm.Normal.dist(0, 2)]),
        0.4,
        lambda x: 0.6 * stats.norm.pdf(x, 0, 2),
    ),
    "hurdle": (
        lambda: pm.HurdleGamma("b", psi=0.7, alpha=2, beta=3),
        0.3,
        lambda x: 0.7 * stats.gamma.pdf(x, 2, scale=1 / 3),
    ),
    "censored": (lambda: pm.Censored("b", pm.Normal.dist(0, 2), lower=0, upper=None), 0.5, half),
    "clipped": (lambda: pm.CustomDist("b", dist=clipped), 0.5, half),
    "switched": (
        lambda: pm.CustomDist("b", dist=switched),
        0.4,
        lambda x: 0.6 * stats.norm.pdf(x, 0, 2),
    ),
    "only a spike": (lambda: pm.DiracDelta("b", 0.0), 1.0, lambda x: 1e-300 + 0 * x),
}


def mean_of(prior, y):
    with pm.Model() as model:
        pm.Normal("y", prior(), 1, observed=y)
    return model


@pytest.mark.parametrize(("prior", "mass", "density"), PRIORS.values(), ids=PRIORS)
def test_a_priors_point_mass_has_its_share_of_the_evidence_and_the_draws(prior, mass, density):
    def log_joint(mean):
        return np.log(density(mean) + 1e-300) + stats.norm.logpdf(Y[:, None], mean).sum(axis=0)

    at_zero = np.log(mass) + stats.norm.logpdf(Y).sum()
    truth = np.logaddexp(at_zero, integrate_line(log_joint, -4, 4))
    view = start({"m": mean_of(prior, Y[:6])}).update({"y": Y[6:]})["m"]
    assert view.log_score == pytest.approx(truth, abs=0.08)
    assert set(view.idata["posterior"].data_vars) <= {"b", "w"}
    zeros = (view.idata["posterior"]["b"] == 0).mean()
    assert zeros == pytest.approx(np.exp(at_zero - truth), abs=0.05)


def test_a_vector_of_spikes_and_slabs_joins_as_a_newcomer():
    groups = np.arange(16) % 2
    with pm.Model(coords={"group": ["a", "b"]}) as model:
        b = pm.Mixture("b", [0.4, 0.6], [spike(), pm.Normal.dist(0, 2)], dims="group")
        pm.Normal("y", b[pm.Data("g", groups)], 1, observed=Y)
    ens = start({"old": mean_of(lambda: 0.0, Y[:8] + 1)}).add("new", model, strength=4)
    view = ens.update({"g": groups, "y": Y})["new"]

    # Each group's share of the tilt is two rows at zero, which narrows its slab and lowers it.
    slab, variance = 0.6 / 3, 4 / 9
    terms = [
        0.4 * stats.norm.pdf(y).prod()
        + slab * stats.multivariate_normal(cov=np.eye(8) + variance).pdf(y)
        for y in (Y[::2], Y[1::2])
    ]
    assert view.log_score == pytest.approx(np.log(np.divide(terms, 0.4 + slab)).sum(), abs=0.1)
    assert list(view.idata["posterior"]["group"]) == ["a", "b"]
    assert [x.name for x in view.model.potentials] == ["tilt"]
    assert len(nh.plot_tilt(ens, "new").axes) == 2


def test_a_point_mass_written_into_a_priors_logp_is_refused():
    def logp(value):
        return np.log(0.5) + pt.switch(pt.eq(value, 0), 0, pm.logp(pm.Normal.dist(), value))

    with pytest.raises(nh.NewhypError, match="'b' puts a point mass at 0.*DiracDelta"):
        nh.log_evidence(mean_of(lambda: pm.CustomDist("b", logp=logp), Y))


AMOUNTS = np.r_[np.zeros(4), np.random.default_rng(1).lognormal(size=8)]


def log_normal(value, mu):
    return pm.logp(pm.Normal.dist(mu), value)


def by_logp(logp):
    return lambda mu, y: pm.CustomDist("y", mu, logp=logp, observed=y)


def by_flag(mu, y):
    def logp(value, mu, flag):
        return pt.switch(flag, pm.logcdf(pm.Normal.dist(mu), value), log_normal(value, mu))

    pm.CustomDist("y", mu, pm.Data("flag", AMOUNTS == 0), logp=logp, observed=y)


def zeros_or(other):
    return lambda mu, y: pm.Mixture("y", [0.3, 0.7], [spike(), other(mu)], observed=y)


def tobit(value, mu):
    return pt.switch(value > 0, log_normal(value, mu), pm.logcdf(pm.Normal.dist(mu), 0))


def hurdle(value, mu):
    return pt.switch(pt.eq(value, 0), np.log(0.3), np.log(0.7) + log_normal(value, mu))


WITH_MASS = {
    "hurdle": lambda mu, y: pm.HurdleLogNormal("y", psi=0.7, mu=mu, sigma=1, observed=y),
    "mixture": zeros_or(pm.LogNormal.dist),
    "mixture with a density at zero": zeros_or(pm.Normal.dist),
    "censored": lambda mu, y: pm.Censored("y", pm.Normal.dist(mu), 0, None, observed=y),
    "clipped": lambda mu, y: pm.CustomDist(
        "y", mu, dist=lambda mu, size: pt.clip(pm.Normal.dist(mu, size=size), 0, np.inf), observed=y
    ),
    "logp": by_logp(hurdle),
    "logp, close to zero": by_logp(
        lambda value, mu: pt.switch(pt.isclose(value, 0), np.log(0.3), log_normal(value, mu))
    ),
    "tobit": by_logp(tobit),
    "flag": by_flag,
    "potential": lambda mu, y: pm.Potential("rows", hurdle(y, mu)),
}
WITHOUT_MASS = {
    "normal": lambda mu, y: pm.Normal("y", mu, observed=y),
    "logp": by_logp(log_normal),
    "kink": by_logp(lambda value, mu: pm.logp(pm.Laplace.dist(0, pt.exp(mu)), value)),
    "edge": by_logp(lambda value, mu: pm.logp(pm.Exponential.dist(pt.exp(mu)), value)),
    "flat": by_logp(lambda value, mu: pm.logp(pm.Uniform.dist(0, 20 + mu**2), value)),
    "potential": lambda mu, y: pm.Potential("rows", log_normal(y, mu)),
}


def outcome(observe, y=AMOUNTS):
    with pm.Model() as model:
        observe(pm.Normal("mu"), pm.Data("amount", y))
    return model


@pytest.mark.parametrize("observe", WITH_MASS.values(), ids=WITH_MASS)
def test_a_mass_in_an_outcome_is_refused_beside_a_density(observe):
    with pytest.raises(nh.NewhypError, match="probability mass in row 0 and the other a density"):
        start({"density": outcome(WITHOUT_MASS["normal"]), "mass": outcome(observe)})


@pytest.mark.parametrize("ways", [WITH_MASS, WITHOUT_MASS], ids=["masses", "densities"])
def test_outcomes_of_one_kind_compare_however_they_are_written(ways):
    ens = start({name: outcome(observe) for name, observe in ways.items()})
    assert (ens.weights > 0).all()


def test_a_mass_is_noticed_when_the_first_row_falls_on_it():
    ways = {"density": WITHOUT_MASS["normal"], "mass": WITH_MASS["logp"]}
    ens = start({name: outcome(observe, AMOUNTS[4:]) for name, observe in ways.items()})
    with refused(ens, "mass in row 1"):
        ens.update({"amount": [0.4, 0.0]})


def test_a_mixtures_density_adds_nothing_to_its_mass():
    rest = stats.multivariate_normal(cov=np.eye(8) + 1).logpdf(AMOUNTS[4:])
    found = nh.log_evidence(outcome(zeros_or(pm.Normal.dist)), random_seed=1)
    assert found.value == pytest.approx(4 * np.log(0.3) + 8 * np.log(0.7) + rest, abs=0.03)


@pytest.mark.parametrize("family", [pm.Normal, pm.HalfNormal])
@pytest.mark.parametrize(
    "scale",
    [
        lambda: pm.Mixture("scale", [0.5, 0.5], [spike(), pm.HalfNormal.dist()]),
        lambda: pm.Bernoulli("on", 0.5) * pm.HalfNormal("scale"),
        lambda: pt.maximum(pm.Normal("scale"), 0),
    ],
    ids=["spike", "indicator", "clipped"],
)
def test_a_scale_that_can_be_exactly_zero_is_refused_with_the_fix(scale, family):
    with pytest.raises(nh.NewhypError, match="'effect' has no density.*scale times"):
        nh.log_evidence(mean_of(lambda: family("effect", sigma=scale()), Y))


def test_a_scale_that_an_indicator_chooses_is_no_point_mass():
    model = mean_of(lambda: pm.Normal("b", 0, pt.switch(pm.Bernoulli("on", 0.5), 3, 0.1)), Y)
    terms = [stats.multivariate_normal(cov=np.eye(16) + sd**2).pdf(Y) for sd in (3, 0.1)]
    found = nh.log_evidence(model, random_seed=1)
    assert found.value == pytest.approx(np.log(np.mean(terms)), abs=0.06)
