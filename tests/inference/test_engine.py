"""Posteriors that are hard to find or to follow, against quadrature and closed forms."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.special import logsumexp

import pymc_newhyp as nh
from pymc_newhyp.data.rows import Block
from pymc_newhyp.inference.noncentring import NonCentring
from pymc_newhyp.inference.proposals import Proposal
from pymc_newhyp.inference.target import Target
from pymc_newhyp.model.interface import Model
from tests.known import CASES, ConjugateRegression
from tests.known.conjugate import normal_gamma_marginal
from tests.known.integrals import with_intercept


def on_grid(log_joint, *axes):
    grid = np.meshgrid(*axes, indexing="ij")
    return logsumexp(log_joint(*grid)) + sum(np.log(axis[1] - axis[0]) for axis in axes)


@pytest.mark.parametrize("scale", [1e-4, 1e3, 1e6])
@pytest.mark.parametrize("centre", [0, 3])
def test_overflow_at_every_prior_draw_is_not_taken_for_impossible_data(scale, centre):
    rng = np.random.default_rng(0)
    x = rng.normal(centre, 1, 60)
    y = rng.poisson(np.exp(1 + 0.4 * (x - centre)))
    with pm.Model() as model:
        eta = pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * pm.Data("x", scale * x)
        pm.Poisson("y", pm.math.exp(eta), observed=y)

    def log_joint(level, slope):
        prior = stats.norm.logpdf(level - slope * centre, 0, 10) + stats.norm.logpdf(
            slope, 0, 10 * scale
        )
        rates = np.exp(level[..., None] + slope[..., None] * (x - centre))
        return prior + stats.poisson.logpmf(y, rates).sum(axis=-1)

    slopes = np.linspace(-1, 1, 201) * min(1, 100 * scale)
    truth = on_grid(log_joint, np.linspace(0, 2, 101), slopes)
    assert nh.log_evidence(model, random_seed=1).value == pytest.approx(truth, abs=0.05)


def test_a_mode_that_early_rows_had_buried_comes_back():
    rng = np.random.default_rng(1)
    # Only the term in `x` tells a root from its negative, and it changes its mind.
    x = rng.normal(size=400)
    y = 4 + np.where(np.arange(400) < 150, 1, -1) * 0.4 * x + rng.normal(0, 0.5, 400)
    with pm.Model() as model:
        root = pm.Normal("root", 0, 3)
        pm.Normal("y", root**2 + 0.2 * root * pm.Data("x", x[:150]), 0.5, observed=y[:150])
    ensemble = nh.Ensemble({"root": model}, random_seed=1)

    for end in range(175, 401, 25):
        ensemble.update({"x": x[end - 25 : end], "y": y[end - 25 : end]})

        def log_joint(root, end=end):
            means = root[:, None] ** 2 + 0.2 * root[:, None] * x[:end]
            return stats.norm.logpdf(root, 0, 3) + stats.norm.logpdf(y[:end], means, 0.5).sum(
                axis=1
            )

        truth = on_grid(log_joint, np.linspace(-2.5, 2.5, 2501))
        assert ensemble["root"].log_score == pytest.approx(truth, abs=0.1)


@pytest.mark.parametrize("coefficients", [2, 5, 20])
def test_a_tilted_newcomer_has_the_conjugate_score_of_its_own_tilt(coefficients):
    """The tilt is a weighted likelihood of made-up rows, so the tilted prior is conjugate too."""
    case, errors = ConjugateRegression(coefficients, 135), []
    rows = case.rows()
    old = ConjugateRegression(coefficients - 1)

    def log_integral(design, y, weights):
        precision = design.T * weights @ design + np.eye(coefficients) / case.prior_sd**2
        projected = design.T @ (weights * y)
        misfit = weights @ y**2 - projected @ np.linalg.solve(precision, projected)
        log_det = np.linalg.slogdet(precision * case.prior_sd**2)[1]
        return normal_gamma_marginal(weights.sum(), log_det, misfit, case.shape, case.rate)

    for seed, cuts in enumerate([[100, 135], [100, 116, 134, 135], [100, 101, 102, 110, 135]]):
        ensemble = nh.Ensemble({"old": old.build(rows[:100])}, random_seed=seed)
        ensemble.add("new", case.build(rows[100:]), strength=8**seed)
        for start, end in zip(cuts, cuts[1:], strict=False):
            ensemble.update(rows[start:end])
        tilt = ensemble._state.member("new").posterior.tilt
        (block,) = tilt.blocks
        table = pd.concat([pd.DataFrame(block.rows.columns), rows[100:]])
        design, y = with_intercept(table, *case.covariates), table["y"].to_numpy()
        scores = [
            log_integral(design, y, np.r_[strength * block.weights, np.ones(35)])
            - log_integral(design, y, np.r_[strength * block.weights, np.zeros(35)])
            for strength in tilt.strengths
        ]
        errors.append(ensemble["new"].log_score - logsumexp(scores, b=tilt.shares))
    assert np.sqrt(np.mean(np.square(errors))) < 0.03


@pytest.mark.parametrize("name", ["eight_schools_centred", "five_large_groups"])
def test_a_warp_is_invertible_and_has_the_gradient_of_its_density(name):
    case, rng = CASES[name], np.random.default_rng(0)
    compiled = Model.read(case.build(case.rows()[:50]))
    hierarchy, size = compiled.hierarchy, compiled.prior.size
    powers = rng.uniform(-1, 1, (len(hierarchy.scales), size))
    powers[:, hierarchy.scales] = 0
    centring = NonCentring(hierarchy, powers, np.zeros(len(powers)))
    target, point = (
        centring.of(Target(compiled, [Block(compiled.held)])),
        rng.normal(0, 0.3, size),
    )

    np.testing.assert_allclose(centring.forward(centring.backward(point[None]))[0], point)
    jacobian = optimize.approx_fprime(point, lambda x: centring.backward(x[None])[0])
    assert centring.unwind(point[None])[1][0] == pytest.approx(
        np.linalg.slogdet(jacobian)[1], abs=1e-5
    )
    slopes = optimize.approx_fprime(point, lambda x: target.log_density(x[None])[0])
    np.testing.assert_allclose(target.gradient(point[None])[1][0], slopes, rtol=1e-3, atol=1e-3)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.integers(1, 6), st.floats(3, 100), st.integers(0, 1000))
def test_a_proposal_has_the_density_of_a_multivariate_t(size, df, seed):
    rng = np.random.default_rng(seed)
    mean, factor = rng.normal(size=size), np.tril(rng.normal(size=(size, size)), -1) + np.eye(size)
    proposal = Proposal.single(mean, factor, df)
    points = proposal.draw_evenly(8, rng)
    expected = stats.multivariate_t(mean, factor @ factor.T, df).logpdf(points)
    np.testing.assert_allclose(proposal.log_density(points), expected, rtol=1e-7)


def test_a_model_without_parameters_is_scored_in_double_precision():
    y = np.random.default_rng(0).normal(0, 100, 1000)
    with pm.Model() as model:
        pm.Normal("y", np.float64(0), np.float64(1), observed=y)
    assert nh.log_evidence(model).value == pytest.approx(stats.norm.logpdf(y).sum(), abs=1e-3)
