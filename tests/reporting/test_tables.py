import html

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pymc_newhyp as nh
from tests.lines import (
    AWKWARD_NAMES,
    exact_forecast,
    exact_log_evidence,
    exact_weights,
    fixed,
    flat_and_line,
    regression,
    table,
)

SURVIVOR, REMOVED, RULED_OUT, SCORED, UNSCORED = AWKWARD_NAMES
SEEN = table(30)


def test_summary_has_the_exact_weights_and_scores():
    summary = flat_and_line(SEEN).summary()
    for name, weight in exact_weights(SEEN).items():
        row = summary.loc[name]
        assert row["weight"] == row["entry_weight"] == pytest.approx(weight, abs=0.01)
        assert row["log_score"] == pytest.approx(exact_log_evidence(SEEN, name), abs=0.03)
        assert 0 < row["weight_se"] < row["log_score_se"] <= 0.05


def test_summary_tells_a_weight_by_rule_from_one_earned(eventful):
    summary = eventful.summary()
    assert list(summary.index) == [SURVIVOR, RULED_OUT, SCORED, UNSCORED]
    assert list(summary["rows_scored"]) == [80, 40, 40, 0]
    assert list(summary["rows_inherited"] > 0) == [False, False, True, True]
    assert "by rule" in summary.loc[UNSCORED, "note"]
    assert np.isnan(summary.loc[UNSCORED, "log_score"])
    assert summary.loc[SCORED, "entry_weight"] == pytest.approx(0.5)
    assert summary.loc[SCORED, "note"] == ""


def test_summary_gives_the_reason_for_a_zero(eventful):
    assert "of the batch of step 1" in eventful.summary().loc[RULED_OUT, "note"]
    far = nh.Ensemble({"near": fixed(SEEN, mu=0.0), "far": fixed(SEEN, mu=50.0)})
    assert "can come back" in far.summary().loc["far", "note"]


def test_text_and_notebook_tables_keep_names_as_text(eventful):
    text, page = repr(eventful), eventful._repr_html_()
    assert all(name in text and html.escape(name) in page for name in eventful)
    assert "<b>" not in page
    assert "by rule" in text
    assert "by rule" in page


def test_compare_has_the_exact_leave_one_out_scores():
    rows = SEEN.copy()
    rows.loc[0, ["x", "y"]] = 2.5, 4.0
    ensemble = flat_and_line(rows)
    comparison = ensemble.compare()
    for name in ensemble:
        exact = sum(
            exact_forecast(rows.drop(i), name, rows.loc[[i]]).logpdf(rows["y"][i])[0]
            for i in rows.index
        )
        assert comparison.loc[name, "elpd"] == pytest.approx(exact, abs=0.15)
    theirs = az.compare({name: ensemble[name].idata for name in ensemble}, round_to="none")
    columns = ["elpd", "p", "dse", "weight"]
    pd.testing.assert_frame_equal(comparison[columns], theirs[columns], atol=0.01)
    np.testing.assert_allclose(comparison["se"], theirs["se"], rtol=1e-3)
    labels = az.plot_compare(comparison).viz["figure"].item().axes[0].get_yticklabels()
    assert {label.get_text() for label in labels} == set(ensemble)


def test_compare_uses_only_the_rows_that_all_were_scored_on():
    later = table(12, 1)
    ensemble = nh.Ensemble({"zero": fixed(SEEN, mu=0.0)}, random_seed=1)
    ensemble.add("line", regression(later, ["x"]))
    with pytest.raises(nh.NewhypError, match="'line'.*replay=True"):
        ensemble.compare()
    comparison = ensemble.update(later).compare()
    assert list(comparison["rows"]) == [12, 12]
    assert comparison.loc["zero", "elpd"] == pytest.approx(stats.norm.logpdf(later["y"]).sum())


def test_compare_takes_one_hypothesis_with_a_discrete_parameter():
    with pm.Model() as model:
        pm.Normal("y", pm.Bernoulli("on", 0.5), observed=[2.5, -1.0, 0.2])
    impossible = fixed(pd.DataFrame({"y": [2.5, -1.0, 0.2]}), pm.Exponential, lam=1.0)
    comparison = nh.Ensemble({"switch": model, "out": impossible}, random_seed=1).compare()
    terms = stats.norm.pdf([2.5, -1.0, 0.2], [[0], [1]])
    exact = np.log(terms.prod(1).sum() / (terms.prod(1, keepdims=True) / terms).sum(0)).sum()
    assert comparison["elpd"].to_dict() == {"switch": pytest.approx(exact, abs=0.15)}


def test_compare_on_many_rows():
    rows = table(10_000)
    comparison = flat_and_line(rows).compare()
    for name, parameters in {"flat": 1, "line": 2}.items():
        fitted = exact_forecast(rows, name, rows).logpdf(rows["y"]).sum()
        assert comparison.loc[name, "elpd"] == pytest.approx(fitted - parameters, abs=0.5)
