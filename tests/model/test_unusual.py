"""Any model that PyMC can evaluate ends in the right evidence, or in an error with the cause."""

from itertools import product

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from pymc.logprob.abstract import MeasurableOp, _logprob
from pytensor.compile.builders import OpFromGraph
from scipy import integrate, special, stats

import pymc_newhyp as nh
from tests.known.integrals import integrate_line
from tests.lines import refused, start

pytestmark = pytest.mark.filterwarnings("ignore:Data in")

X, Y = np.random.default_rng(0).normal(size=(2, 12))
COUNTS = np.arange(12) % 4
GONE = np.arange(12) % 4 == 1


def evidence(model):
    return nh.log_evidence(model, random_seed=1).value


def slope_marginal(x, y=Y):
    return stats.multivariate_normal(cov=np.eye(len(y)) + np.outer(x, x)).logpdf(y)


def over_normal(log_likelihood):
    return integrate_line(lambda b: stats.norm.logpdf(b) + log_likelihood(b), -8, 8, 4000)


@pytest.mark.parametrize(
    ("covariate", "values"),
    [
        (lambda: X - pt.median(pm.Data("x", X)), X - np.median(X)),
        (lambda: pt.special.xlogy(k := pm.Data("k", COUNTS), k), special.xlogy(COUNTS, COUNTS)),
        (lambda: pt.logaddexp(pm.Data("k", COUNTS), 0), np.logaddexp(COUNTS, 0)),
    ],
    ids=["median", "xlogy", "logaddexp"],
)
def test_operations_on_containers(covariate, values):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("b") * covariate(), observed=Y)
    assert evidence(model) == pytest.approx(slope_marginal(values), abs=0.03)


def test_the_median_of_parameters():
    with pm.Model() as model:
        pm.Normal("y", pt.median(pm.Normal("a", shape=3)), observed=Y)

    def log_likelihood(middle):
        rank = np.log(6) + stats.norm.logcdf(middle) + stats.norm.logsf(middle)
        return rank + stats.norm.logpdf(Y[:, None], middle).sum(axis=0)

    assert evidence(model) == pytest.approx(over_normal(log_likelihood), abs=0.06)


def test_a_wishart_whose_scale_is_a_container():
    y = np.c_[X, Y]
    with pm.Model() as model:
        precision = pm.Wishart("precision", nu=4, V=pm.Data("V", np.eye(2)))
        pm.MvNormal("y", np.zeros(2), tau=precision, observed=y)
    gammas = special.multigammaln(8, 2) - special.multigammaln(2, 2)
    truth = gammas - 12 * np.log(np.pi) - 8 * np.linalg.slogdet(np.eye(2) + y.T @ y)[1]
    assert evidence(model) == pytest.approx(truth, abs=0.05)


def test_a_markov_chain_that_looks_its_states_up_in_a_table():
    """As the DiscreteMarkovChain of pymc-extras does. State -1 must not count as the last one."""
    moves, means = np.array([[0.9, 0.1], [0.3, 0.7]]), np.array([0.0, 1.5])
    with pm.Model() as model:
        states = pm.CustomDist(
            "states",
            np.zeros(3),
            logp=lambda s, _: np.log(0.5) + pt.log(moves)[s[:-1], s[1:]].sum(),
            signature="(n)->(n)",
            dtype="int64",
        )
        pm.Normal("y", 1.5 * states, observed=Y[:3])
    paths = np.array(list(product([0, 1], repeat=3)))
    terms = 0.5 * moves[paths[:, :-1], paths[:, 1:]].prod(axis=1)
    truth = np.log(terms @ stats.norm.pdf(Y[:3], means[paths]).prod(axis=1))
    assert evidence(model) == pytest.approx(truth, abs=0.1)


class Marginalised(OpFromGraph, MeasurableOp):
    """A sign for each row, summed out as `pymc_extras.marginalize` does it."""

    ndim_supp = 0


@_logprob.register(Marginalised)
def marginalised_logp(op, values, mean, **kwargs):
    sides = [
        np.log(p) + pm.logp(pm.Normal.dist(s * mean), values[0]) for p, s in [(0.3, -1), (0.7, 1)]
    ]
    return (pt.logaddexp(*sides),)


def test_a_marginalised_outcome_that_cannot_be_resized():
    inner = pt.dscalar()
    with pm.Model() as model:
        outcome = Marginalised([inner], [inner * np.ones(12)])(pm.Normal("mean"))
        model.register_rv(outcome, "y", observed=Y)

    def log_likelihood(mean):
        return np.log(
            0.3 * stats.norm.pdf(Y[:, None], -mean) + 0.7 * stats.norm.pdf(Y[:, None], mean)
        ).sum(axis=0)

    ens = start({"m": model})
    assert ens["m"].log_score == pytest.approx(over_normal(log_likelihood), abs=0.05)
    with refused(ens, "marginalised.*pm.Mixture"):
        ens.update({"y": X})


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (
            lambda a: pm.Simulator("y", lambda rng, a, size: rng.normal(a, 1, size), a, observed=Y),
            "Simulator.*no likelihood",
        ),
        (lambda a: pm.Normal("y", a + pm.Normal.dist(), observed=Y), "random"),
        (lambda a: pm.Normal("y", a * np.ones(5) + pm.Data("x", X), observed=Y), "shape"),
    ],
    ids=["simulator", "unnamed draw", "shapes"],
)
def test_a_model_with_no_density_is_refused_with_the_cause(define, message):
    with pm.Model() as model:
        define(pm.Normal("a"))
    with pytest.raises(nh.NewhypError, match=f"'m'.*{message}"):
        start({"m": model})


def test_variables_named_as_arvizs_dims_gain_an_underscore(tmp_path):
    with pm.Model() as model:
        pm.Bernoulli("chain", pm.Beta("draw", 1, 1), observed=[1, 1, 1, 0])
    ens = start({"m": model})
    assert ens["m"].idata["posterior"]["draw_"].mean() == pytest.approx(2 / 3, abs=0.02)
    assert ens.average("draw")["posterior"]["draw_"].mean() == pytest.approx(2 / 3, abs=0.02)
    predicted = ens.predict({"chain": [0]})["posterior_predictive"]["chain_"]
    assert predicted.mean() == pytest.approx(2 / 3, abs=0.04)
    assert ens.add("n", model).update({"chain": [1]}).compare().shape[0] == 2
    ens.report(tmp_path / "report.html")
    assert "draw_" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    "trials", [20, np.full(12, 20.0), np.full(12, 20)], ids=["one", "floats", "whole"]
)
@pytest.mark.parametrize("truncated", [False, True])
def test_trials_in_a_container_can_be_drawn(trials, truncated):
    with pm.Model() as model:
        n, p = pm.Data("n", trials), pm.Beta("p", 1, 1)
        if truncated:
            pm.Truncated("y", pm.Binomial.dist(n, p), lower=1, observed=8 + COUNTS)
        else:
            pm.Binomial("y", n, p, observed=8 + COUNTS)
    replicates = start({"m": model}, draws=200)["m"].idata["posterior_predictive"]["y"]
    assert replicates.mean() == pytest.approx(9.5, abs=0.3)


def test_a_solver_whose_last_digits_vary_by_batch_streams():
    times = np.linspace(0.3, 4, 12)
    y = np.exp(-0.8 * times) + 0.1 * Y

    @pytensor.wrap_py(itypes=[pt.dscalar, pt.dvector], otypes=[pt.dvector])
    def decay(rate, at):
        grid, places = np.unique(np.r_[0, at], return_inverse=True)
        return integrate.odeint(lambda u, t: -rate * u, 1.0, grid)[places[1:], 0]

    def log_likelihood(log_rate):
        return stats.norm.logpdf(y, np.exp(-np.exp(log_rate)[:, None] * times), 0.1).sum(axis=1)

    with pm.Model() as model:
        pm.Normal("y", decay(pm.LogNormal("rate"), pm.Data("t", times[:8])), 0.1, observed=y[:8])
    ens = start({"m": model}).update({"t": times[8:], "y": y[8:]})
    assert ens["m"].log_score == pytest.approx(over_normal(log_likelihood), abs=0.05)


def blanked(values):
    return np.where(GONE, np.nan, values)


def missing_outcome():
    pm.Normal("y", pm.Normal("b") * pm.Data("x", X), observed=blanked(Y))
    return slope_marginal(X[~GONE], Y[~GONE])


def missing_counts():
    y = np.where(np.arange(400) % 2, np.nan, 2)
    pm.ZeroInflatedPoisson("y", 0.5, pm.Exponential("rate", 1), observed=y)
    return special.gammaln(401) - 401 * np.log(201) - 400 * np.log(2)


def missing_covariate(observe=lambda: pm.Normal("x", observed=blanked(X))):
    pm.Normal("y", pm.Normal("b") * observe(), observed=Y)

    def log_likelihood(b):
        spread = np.sqrt(1 + b[:, None] ** 2 * GONE)
        return stats.norm.logpdf(Y, b[:, None] * X * ~GONE, spread).sum(axis=1)

    return over_normal(log_likelihood) + stats.norm.logpdf(X[~GONE]).sum()


def missing_covariate_of_a_compound_distribution():
    return missing_covariate(
        lambda: pm.NormalMixture("x", [0.5, 0.5], [0, 0], 1, observed=blanked(X))
    )


def missing_flag():
    flags = (X > 0) * 1.0
    pm.Normal("y", pm.Normal("b") * pm.Bernoulli("x", 0.3, observed=blanked(flags)), observed=Y)

    def log_likelihood(b):
        on, off = 0.3 * stats.norm.pdf(Y, b[:, None]), 0.7 * stats.norm.pdf(Y)
        return np.log(on * (GONE | (flags == 1)) + off * (GONE | (flags == 0))).sum(axis=1)

    return over_normal(log_likelihood)


def missing_half_of_a_pair():
    spread = np.array([[1, 0.6], [0.6, 1]])
    pairs = np.c_[blanked(X), Y]
    pm.MvNormal("y", pm.Normal("b") * np.ones(2), spread, observed=pairs)
    known = ~np.isnan(pairs.ravel())
    covariance = (np.kron(np.eye(12), spread) + 1)[np.ix_(known, known)]
    return stats.multivariate_normal(cov=covariance).logpdf(pairs.ravel()[known])


def missing_mediator():
    middle = pm.Normal("z", pm.Normal("x", observed=X), observed=blanked(X + Y))
    pm.Normal("y", middle, pm.LogNormal("sd", 0, 1e-4), observed=Y)
    known = stats.norm.logpdf(Y) + stats.norm.logpdf(X)
    return (
        stats.norm.logpdf(X).sum()
        + np.where(GONE, stats.norm.logpdf(Y, X, np.sqrt(2)), known).sum()
    )


@pytest.mark.parametrize(
    "define",
    [
        missing_outcome,
        missing_counts,
        missing_covariate,
        missing_covariate_of_a_compound_distribution,
        missing_flag,
        missing_half_of_a_pair,
        missing_mediator,
    ],
)
def test_a_model_with_imputed_values_has_the_evidence_of_what_was_seen(define):
    with pm.Model() as model:
        truth = define()
    ens = start({"m": model}, draws=200)
    assert ens["m"].log_score == pytest.approx(truth, abs=0.08)
    assert "observed_data" in ens["m"].idata.children
    with refused(ens, "imputes"):
        ens.update({"x": X + 1, "y": Y + 1, "z": X})
