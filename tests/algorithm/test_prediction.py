import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pymc_newhyp as nh
from tests.lines import (
    COLUMNS,
    exact_forecast,
    exact_log_evidence,
    exact_posterior,
    exact_weights,
    fixed,
    flat_and_line,
    regression,
    table,
)

SEEN = table(30)
NEW = pd.DataFrame({"x": [-3.0, 0.0, 4.0], "y": [-1.0, 0.3, 2.5]}, index=["low", "mid", "high"])


@pytest.fixture(scope="module")
def ensemble():
    return flat_and_line(SEEN)


def exact_mixture(method, rows, values):
    return sum(
        weight * getattr(exact_forecast(SEEN, name, rows), method)(values)
        for name, weight in exact_weights(SEEN).items()
    )


def test_both_hypotheses_matter():
    assert min(exact_weights(SEEN).values()) > 0.15


def test_predictions_follow_the_exact_mixture(ensemble):
    draws = ensemble.predict(NEW[["x"]], draws=20_000).posterior_predictive["y"].to_numpy()[0]
    for uniform in exact_mixture("cdf", NEW, draws).T:
        assert stats.kstest(uniform, "uniform").statistic < 0.02


def test_scores_are_those_of_the_exact_mixture(ensemble):
    exact = np.log(exact_mixture("pdf", NEW, NEW["y"]))
    np.testing.assert_allclose(ensemble.score(NEW), exact, atol=0.03)


def test_a_row_far_beyond_the_draws_is_scored_right(ensemble):
    far = pd.DataFrame({"x": [30.0, 0.0], "y": [60.0, 25.0]})
    exact = np.log(exact_mixture("pdf", far, far["y"]))
    np.testing.assert_allclose(ensemble.score(far), exact, atol=0.1)


def test_many_rows_are_scored_right():
    seen, new = table(1000), table(3000, 1)
    new.loc[:5, "x"] *= 20
    alone = nh.Ensemble({"line": regression(seen, ["x"])}, random_seed=1)
    errors = alone.score(new) - exact_forecast(seen, "line", new).logpdf(new["y"])
    assert np.abs(errors[:6]).max() < 0.15
    assert np.abs(errors[6:]).max() < 0.03


def test_predicting_and_scoring_leave_later_updates_as_they_were():
    asked, untouched = flat_and_line(SEEN), flat_and_line(SEEN)
    asked.predict(NEW)
    asked.score(NEW)
    pd.testing.assert_frame_equal(asked.update(NEW).history, untouched.update(NEW).history)


@settings(max_examples=15, deadline=None, derandomize=True)
@given(draws=st.integers(1, 50), rows=st.integers(0, 5))
def test_every_draw_asked_for_is_returned(ensemble, draws, rows):
    tree = ensemble.predict(table(rows, 3)[["x"]], draws=draws)
    assert dict(tree.posterior_predictive["y"].sizes) == {"chain": 1, "draw": draws, "row": rows}
    assert list(tree.children) == ["posterior_predictive"]


@pytest.mark.parametrize(
    "index",
    [
        NEW.index,
        pd.Index([7, 7, 2]),
        pd.date_range("2024-01-01", periods=3),
        pd.date_range("2024-01-01", periods=3, tz="UTC"),
        pd.CategoricalIndex(["a", "b", "a"]),
        pd.MultiIndex.from_tuples([("a", 1), ("a", 2), ("b", 1)]),
    ],
)
def test_the_index_labels_the_rows(ensemble, index):
    tree = ensemble.predict(NEW.set_axis(index), draws=4)
    assert list(tree.posterior_predictive.indexes["row"]) == list(index)
    np.testing.assert_array_equal(tree.observed_data["y"], NEW["y"])


def test_blank_outcomes_are_not_observed(ensemble):
    assert "observed_data" not in ensemble.predict(NEW.assign(y=np.nan)).children


def test_a_seed_decides_the_draws(ensemble):
    first, again, other = (ensemble.predict(NEW, random_seed=seed) for seed in (1, 1, 2))
    assert first.identical(again)
    assert not first.identical(other)


def test_one_hypothesis_predicts_one_row():
    alone = nh.Ensemble({"line": regression(SEEN, ["x"])}, random_seed=1)
    draws = alone.predict({"x": [4.0]}).posterior_predictive["y"].to_numpy().ravel()
    assert stats.kstest(draws, exact_forecast(SEEN, "line", NEW[2:]).cdf).statistic < 0.035


def test_too_large_a_request_is_refused(ensemble):
    with pytest.raises(nh.NewhypError, match="fewer draws or fewer rows"):
        ensemble.predict({"x": np.zeros(100_000)}, draws=1_000_000)


def test_missing_columns_are_named(ensemble):
    with pytest.raises(nh.NewhypError, match="'line'.*no column 'x'"):
        ensemble.predict(NEW[["y"]])
    with pytest.raises(nh.NewhypError, match="no column 'y'"):
        ensemble.score(NEW[["x"]])


def test_no_rows_have_no_scores(ensemble):
    assert ensemble.score(NEW[:0]).shape == (0,)


def test_an_impossible_row_scores_minus_infinity():
    rows = pd.DataFrame({"y": [1.0, 2.0]})
    alone = nh.Ensemble({"positive": fixed(rows, pm.Exponential, lam=1.0)})
    np.testing.assert_allclose(alone.score({"y": [-1.0, 3.0]}), [-np.inf, -3.0])


def two_regimes(forgetting):
    none = pd.DataFrame({"y": np.empty(0)})
    return nh.Ensemble({"low": fixed(none, mu=0), "high": fixed(none, mu=1)}, forgetting=forgetting)


def test_forgetting_follows_its_recursion():
    ensemble, log_odds = two_regimes(0.9), 0.0
    for batch in np.split(table(12)["y"].to_numpy(), [1, 5]):
        ensemble.update({"y": batch})
        for y in batch:
            log_odds = 0.9 * log_odds + y - 0.5
    assert ensemble.log_weights.diff()["high"] == pytest.approx(log_odds)


@pytest.mark.parametrize(("forgetting", "leader"), [(1.0, "low"), (0.95, "high")])
def test_forgetting_lets_a_beaten_model_come_back(forgetting, leader):
    ensemble, noise = two_regimes(forgetting), np.random.default_rng(0).normal(size=(36, 10))
    for step, batch in enumerate(noise):
        ensemble.update({"y": batch + (step >= 30)})
    assert ensemble.weights[leader] > 0.99


def exact_idata(name):
    """What a user has after sampling: draws and their log likelihood."""
    draws = np.random.default_rng(0).multivariate_normal(*exact_posterior(SEEN, name), (4, 500))
    means = draws[..., :1] + draws[..., 1:] @ SEEN[COLUMNS[name]].to_numpy().T
    variables = dict(zip(["intercept", "b_x"], np.moveaxis(draws, -1, 0), strict=False))
    log_likelihood = {"y": stats.norm.logpdf(SEEN["y"].to_numpy(), means)}
    return az.from_dict({"posterior": variables, "log_likelihood": log_likelihood})


def test_fitted_models_start_at_the_weights_of_az_compare():
    fits = {name: exact_idata(name) for name in ("flat", "line")}
    comparison = az.compare(fits, method="BB-pseudo-BMA", round_to="none")
    models = {n: nh.Hypothesis(regression(SEEN, COLUMNS[n]), idata=fits[n]) for n in fits}
    ensemble = nh.Ensemble(models, weights=comparison, random_seed=1)
    start = comparison["weight"][list(fits)]
    np.testing.assert_allclose(ensemble.weights, start)

    both = pd.concat([SEEN, NEW])
    gains = np.array([exact_log_evidence(both, n) - exact_log_evidence(SEEN, n) for n in fits])
    expected = start * np.exp(gains)
    np.testing.assert_allclose(ensemble.update(NEW).weights, expected / expected.sum(), atol=0.01)
