import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats
from scipy.special import softmax

import pymc_newhyp as nh
from pymc_newhyp import limits
from pymc_newhyp.inference import posterior
from tests.known import ConjugateRegression
from tests.lines import FIRST, ROWS, SECOND, THIRD, exact_score, line, pair, refused, start


def fixed(distribution, y, **parameters):
    with pm.Model() as model:
        distribution("y", **parameters, observed=y)
    return model


@pytest.mark.parametrize("coefficients", [2, 5, 20])
@pytest.mark.parametrize("cuts", [[35], [16, 34, 35], range(36)], ids=["whole", "three", "by_row"])
def test_evidence_is_exact_however_the_rows_are_split(coefficients, cuts):
    case = ConjugateRegression(coefficients, size=35)
    rows, errors = case.rows(), []
    for seed in range(3):
        ens = start({"model": case.build(rows[: cuts[0]])}, random_seed=seed)
        for first, last in zip(cuts, cuts[1:], strict=False):
            ens.update(rows[first:last])
        errors.append(ens["model"].log_score - case.log_evidence(rows))
    assert np.sqrt(np.mean(np.square(errors))) < 0.03


def test_posterior_means_spreads_correlations_and_tails():
    case = ConjugateRegression(5, size=60)
    rows = case.rows()
    ens = start({"model": case.build(rows[:20])}).update(rows[20:])
    beta, truth = (
        ens["model"].idata["posterior"]["beta"].values.reshape(-1, 5),
        case.posterior(rows),
    )
    spread = truth.beta.std()
    np.testing.assert_allclose((beta.mean(axis=0) - truth.mean) / spread, 0, atol=0.07)
    np.testing.assert_allclose(
        (np.cov(beta.T) - truth.covariance) / np.outer(spread, spread), 0, atol=0.1
    )
    np.testing.assert_allclose((beta > truth.beta.ppf(0.975)).mean(axis=0), 0.025, atol=0.01)


def test_weights_are_prior_times_evidence_and_history_records_them():
    ens = pair(prior={"slope": 1, "flat": 9}).update(SECOND).update(THIRD)
    scores = np.array([exact_score(ROWS), exact_score(ROWS, "x")])
    np.testing.assert_allclose(np.diff(ens.log_weights), np.diff(scores) - np.log(9), atol=0.05)
    history = ens.history
    assert history["rows"].tolist() == [40, 40, 80, 80, 120, 120]
    np.testing.assert_allclose(history.groupby("hypothesis")["log_score"].sum(), scores, atol=0.05)


def test_given_weights_are_kept_and_allow_an_improper_prior():
    with pm.Model() as vague:
        pm.Normal("outcome", pm.Flat("mean"), 1, observed=pm.Data("y", FIRST["y"]))
    table = pd.DataFrame({"weight": [0.2, 0.8]}, ["flat", "vague"])
    ens = start({"vague": vague, "flat": line(FIRST)}, weights=table)
    np.testing.assert_allclose(ens.weights, [0.8, 0.2])
    belief = np.array([FIRST["y"].mean()]), np.eye(1) / 40
    score = ens.update(SECOND)["vague"].log_score
    assert score == pytest.approx(exact_score(SECOND, belief=belief), abs=0.05)


def test_twins_share_the_weight_at_huge_log_evidence():
    y = np.random.default_rng(0).normal(0, 100, 60)
    y *= np.sqrt(600_000 / (y @ y))
    ens = start({"a": line({"y": y}), "b": line({"y": y})})
    assert ens["a"].log_score < -290_000
    np.testing.assert_allclose(ens.weights, 0.5, atol=1e-12)


def test_an_underflowed_weight_comes_back():
    ens = start({str(mu): fixed(pm.Normal, [0.0], mu=mu) for mu in (0, 50)})
    assert ens.weights["50"] == 0
    np.testing.assert_allclose(ens.update({"y": [50.02]}).weights, softmax([0, 1]))


def test_an_impossible_outcome_rules_out_one_hypothesis_but_never_all():
    ens = start({str(n): fixed(pm.Uniform, [0.5], lower=0, upper=n) for n in (1, 2)})
    assert ens.update({"y": [0.2, 1.5]}).weights.tolist() == [0, 1]
    assert "row 1" in ens.summary().loc["1", "note"]
    with refused(ens, "every hypothesis: '2'.*row 2"):
        ens.update({"y": [0.1, 0.3, 3]})
    assert ens["2"].log_score == pytest.approx(3 * stats.uniform(0, 2).logpdf(1))


def test_prune_and_remove_keep_the_history_and_one_hypothesis():
    ens = start({n: line(FIRST) for n in "abc"}, weights={"a": 1e-4, "b": 1, "c": 3})
    assert ens.prune().weights.to_dict() == pytest.approx({"b": 0.25, "c": 0.75})
    assert ens.remove("c").update(SECOND).weights.to_dict() == {"b": 1}
    assert set(ens.history["hypothesis"]) == set("abc")
    with refused(ens, "at least one"):
        ens.remove("b")
    with refused(ens, "no hypothesis 'c'"):
        ens.remove("c")


def life(ens):
    return ens.update(SECOND).add("new", line(THIRD, "x", "z")).update(THIRD).history


def test_the_seed_alone_decides_the_result():
    busy = pair()
    busy.predict(SECOND)
    pd.testing.assert_frame_equal(life(busy), life(pair()), check_exact=True)
    assert not pair(random_seed=2).weights.equals(pair().weights)


@pytest.mark.parametrize("error", [KeyboardInterrupt, MemoryError])
@pytest.mark.parametrize(("step", "survivors"), [("learn", 1), ("enter", 0)])
def test_an_interrupted_call_leaves_no_trace(monkeypatch, error, step, survivors):
    ens, real, calls = pair(), getattr(posterior, step), []

    def interrupted(*arguments):
        calls.append(real(*arguments))
        if len(calls) > survivors:
            raise error("stop")
        return calls[-1]

    with monkeypatch.context() as patch, refused(ens, "stop", error):
        patch.setattr(posterior, step, interrupted)
        ens.update(THIRD) if step == "learn" else ens.add("new", line(THIRD, "x"))
    pd.testing.assert_frame_equal(life(ens), life(pair()), check_exact=True)


@pytest.mark.parametrize(
    "options",
    [
        {"draws": limits.MAX_DRAWS + 1},
        {"forgetting": 1.5},
        {"tolerance": 0},
        {"random_seed": -1},
        {"executor": 4},
        {"weights": {"flat": 0, "slope": 1}},
        {"prior": {"flat": 1}},
    ],
    ids=lambda options: next(iter(options)),
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(nh.NewhypError, match=next(iter(options))):
        pair(**options)


def test_too_many_hypotheses_or_parameters_are_refused():
    model = line(FIRST)
    with pytest.raises(nh.NewhypError, match="limit"):
        start({str(i): model for i in range(limits.MAX_HYPOTHESES + 1)})
    with model:
        pm.Normal("many", shape=limits.MAX_PARAMETERS)
    with pytest.raises(nh.NewhypError, match="'big'.*limit"):
        start({"big": model})


@pytest.mark.parametrize("prior", [None, {"flat": 0.98, "slope": 0.02}])
def test_removing_before_or_after_a_replay_gives_the_same_table(prior):
    newcomer = line(FIRST, "z")
    before = pair(prior=prior).remove("flat").add("new", newcomer, replay=True)
    after = pair(prior=prior).add("new", newcomer, replay=True).remove("flat")
    pd.testing.assert_series_equal(before.log_weights, after.log_weights, atol=1e-9)
    odds = np.log(0.5 / (prior or {"slope": 0.5})["slope"])
    odds += exact_score(FIRST, "z") - exact_score(FIRST, "x")
    assert before.log_weights.diff()["new"] == pytest.approx(odds, abs=0.05)
