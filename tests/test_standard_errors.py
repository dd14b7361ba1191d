"""A standard error is no smaller than the spread that other seeds give."""

import copy

import numpy as np
import pymc as pm
import pytest

import pymc_newhyp as nh
from pymc_newhyp.inference.fit import Fit
from tests.known import CASES
from tests.lines import line, pair, simulate, start


def spread_over_error(values, errors, truth):
    return np.sqrt(np.mean(np.square(np.subtract(values, truth))) / np.mean(np.square(errors)))


def test_the_error_of_weighted_draws_is_that_of_their_mean():
    log_weights = np.random.default_rng(0).normal(0, 0.7, 200_000)
    exact = np.sqrt(np.expm1(0.7**2) / 200_000)
    assert Fit(np.zeros((200_000, 1)), log_weights).error == pytest.approx(exact, rel=0.03)


def test_the_error_of_an_evidence_is_calibrated():
    case = CASES["unequal_modes"]
    rows = case.rows()[:5]
    runs = [nh.log_evidence(case.build(rows), random_seed=seed) for seed in range(60)]
    ratio = spread_over_error(
        [x.value for x in runs], [x.se for x in runs], case.log_evidence(rows)
    )
    # This route states half as much again as its weights show, for the sake of heavy tails.
    assert 0.3 < ratio < 0.8


def test_the_errors_of_a_streamed_score_and_of_its_weight_are_calibrated():
    case, runs = CASES["eight_schools_noncentred"], []
    rows = case.rows()
    with pm.Model() as pooled:
        pm.Normal("outcome", 5, pm.Data("se", rows["se"][:6]), observed=pm.Data("y", rows["y"][:6]))
    models = {"partial": case.build(rows[:6]), "pooled": pooled}
    for seed in range(40):
        runs.append(start(models, random_seed=seed).update(rows[6:]).summary().loc["partial"])
    scores, errors, weights, weight_errors = (
        np.array([run[column] for run in runs])
        for column in ("log_score", "log_score_se", "weight", "weight_se")
    )
    assert 0.4 < spread_over_error(scores, errors, case.log_evidence(rows)) < 1.15
    np.testing.assert_allclose(weight_errors, weights * (1 - weights) * errors)


@pytest.mark.parametrize(("strength", "largest"), [("auto", 0.03), (64, 0.03), (1e6, 2.0)])
def test_a_newcomers_error_counts_the_noise_of_its_forecast(strength, largest):
    rows, scores, errors = simulate(900), [], []
    # At the large strength, rows from another regime make the score turn on the forecast.
    later = rows[600:].assign(y=rows["y"] + (strength == 1e6))
    for seed in range(12):
        ens = start({"old": line(rows[:600], "x")}, random_seed=seed)
        view = ens.add("new", line(later[:20], "x"), strength=strength).update(later)["new"]
        scores.append(view.log_score)
        errors.append(view.log_score_se)
    assert np.std(scores) < largest
    assert spread_over_error(scores, errors, np.mean(scores)) < 1.6


def test_given_weights_carry_the_error_of_the_evidence_that_they_leave_out():
    given = pair(weights={"flat": 1, "slope": 1})
    before = given.summary()["log_score_se"]
    after = copy.copy(given).update(simulate(5, seed=1)).summary()
    variance = np.sum(before**2 + after["log_score_se"] ** 2)
    np.testing.assert_allclose(after["weight_se"], after["weight"].prod() * np.sqrt(variance))
