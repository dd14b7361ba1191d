import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy.special import logsumexp

import pymc_newhyp as nh
from tests import lines
from tests.known.integrals import with_intercept
from tests.lines import FIRST, SECOND, THIRD, baked, exact_score, line, pair, refused, start

OLD = lines.conditioned(lines.prior_of("x"), with_intercept(FIRST, "x"), FIRST["y"])


def tilted_belief(strength, own=None):
    """With known noise, only the forecast's mean matters. `own` are the newcomer's coefficients."""
    design, forecast = with_intercept(SECOND, "x", "z"), with_intercept(SECOND, "x") @ OLD[0]
    if own is not None:
        forecast = (forecast + design @ own) / 2
    return lines.conditioned(lines.prior_of("x", "z"), design, forecast, strength / len(SECOND))


def newcomer(**options):
    ens = start({"old": line(FIRST, "x")})
    return ens.add("new", line(THIRD, "x", "z"), design=SECOND[["z", "x"]], **options)


def score_of(belief):
    return exact_score(THIRD, "x", "z", belief=belief)


@pytest.mark.parametrize("strength", [0, 1, 30])
@pytest.mark.parametrize("size", [40, 1])
def test_a_tilted_score_is_exact(strength, size):
    ens = newcomer(strength=strength)
    for first in range(0, 40, size):
        ens.update(THIRD[first : first + size])
    assert ens["new"].log_score == pytest.approx(score_of(tilted_belief(strength)), abs=0.05)


def test_with_nothing_to_inherit_auto_mixes_strengths_up_to_the_rows_seen():
    ens = start({"old": line(FIRST, "x")}).add("new", line(THIRD[:2], "x", "z"), design=SECOND)
    view = ens.update(THIRD)["new"]
    terms = np.log([0.001, 0.4995, 0.4995]) + [score_of(tilted_belief(s)) for s in (0, 8, 40)]
    assert view.strength.index.tolist() == [0, 8, 40]
    assert view.log_score == pytest.approx(logsumexp(terms), abs=0.05)
    np.testing.assert_allclose(view.strength, np.exp(terms - logsumexp(terms)), atol=0.02)


@pytest.mark.parametrize(("rule", "rounds"), [("prior", 0), ("implicit", 50)])
def test_self_forecasts_follow_the_paper(rule, rounds):
    belief = tilted_belief(8, np.zeros(3))
    for _ in range(rounds):
        belief = tilted_belief(8, belief[0])
    ens = newcomer(strength=8, self_forecast=rule).update(THIRD)
    assert ens["new"].log_score == pytest.approx(score_of(belief), abs=0.25)


def test_adding_leaves_the_old_alone_and_marks_the_newcomer():
    ens, guess = pair(), {"new": 0.1, "flat": 0.6, "slope": 0.3}
    weights, draws = ens.weights, ens["slope"].idata["posterior"]["b_x"].values
    ens.add("new", line(SECOND, "x", "z"), guess=guess)
    np.testing.assert_allclose(ens.weights, nh.extend_weights(weights, "new", guess=guess))
    np.testing.assert_array_equal(ens["slope"].idata["posterior"]["b_x"].values, draws)
    assert "rule" in ens.summary().loc["new", "note"]
    assert "posterior" not in ens["new"].idata.children


def test_a_newcomer_may_cut_the_noise_a_hundredfold():
    rows = lines.simulate(300)
    rows["y"] = 1 + rows["x"] + np.random.default_rng(1).normal(0, 0.01, 300)

    def model(part, slope):
        with pm.Model() as built:
            mean = pm.Normal("a", 0, 10)
            mean += pm.Normal("b", 0, 10) * pm.Data("x", part["x"]) if slope else 0
            pm.Normal("y", mean, pm.HalfNormal("sd", 5), observed=part["y"])
        return built

    ens = start({"old": model(rows[:200], False)}).add("new", model(rows[200:], True))
    means = ens.update(rows[200:])["new"].idata["posterior"].to_dataset().mean()
    assert [float(means[n]) for n in ("a", "b", "sd")] == pytest.approx([1, 1, 0.01], abs=0.003)


@pytest.mark.parametrize("guess", [None, {"flat": 1, "slope": 1, "new": 6}])
def test_replay_equals_having_had_the_model_from_the_start(guess):
    ens = pair().update(SECOND)
    ens.add("new", line(lines.ROWS[:80], "x", "z"), replay=True, guess=guess).update(THIRD)
    models = {"flat": line(FIRST), "slope": line(FIRST, "x"), "new": line(FIRST, "x", "z")}
    always = start(models, prior=guess).update(SECOND).update(THIRD)
    np.testing.assert_allclose(ens.log_weights, always.log_weights, atol=0.05)


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({}, {"name": "flat"}, "'flat' is in use"),
        ({}, {"strength": -1}, "strength"),
        ({}, {"self_forecast": True}, "self_forecast"),
        ({}, {"guess": {"flat": 1, "slope": 1, "new": 0}}, "zero"),
        ({}, {"design": SECOND[["x"]]}, "'new'.*'z'"),
        ({}, {"design": SECOND[:0]}, "no rows"),
        ({}, {"replay": True}, "all the rows seen"),
        ({}, {"replay": True, "strength": 1}, "untilted"),
        ({"forgetting": 0.9}, {"replay": True}, "forgetting"),
        ({"weights": {"flat": 1, "slope": 1}}, {"replay": True}, "weights="),
        ({}, {"model": line(SECOND[:0], "z")}, "design="),
        ({}, {"model": line(FIRST.assign(x=FIRST["x"] * 2), "x")}, "'x' holds other values"),
        ({}, {"model": line(FIRST.assign(y=np.exp(FIRST["y"])), "x")}, "transform of 'y'"),
    ],
)
def test_bad_additions_are_refused(settings, options, message):
    ens = pair(**settings)
    with refused(ens, message):
        ens.add(**{"name": "new", "model": line(SECOND, "x", "z")} | options)


@pytest.mark.parametrize(
    ("model", "size"),
    [
        (line(SECOND[:1], "x"), 41),
        (line(SECOND[:0], "x"), 40),
        (line(SECOND[:7]), 40),
        (line(SECOND[:7], "x", "z"), 7),
        (line(SECOND[:7], "z"), 40),
        (line(FIRST[5:25], "z"), 20),
        (baked(FIRST, "z"), 40),
    ],
    ids=["one_row", "no_rows", "fewer_inputs", "new_input", "other_input", "rows_seen", "baked"],
)
def test_the_default_design_joins_held_and_stored_rows(model, size):
    assert pair().add("new", model, strength=8).summary().loc["new", "design_rows"] == size


def test_prepared_containers_are_not_prepared_again():
    def scaled(rows, *names):
        model = line(rows.assign(x=rows["x"] + 5), *names)
        return nh.Hypothesis(model, prepare=lambda batch: {"x": batch["x"] + 5})

    scores = [
        start({"old": scaled(FIRST, "x")})
        .add("new", scaled(SECOND, "x", "z"), design=design, strength=8)
        .update(SECOND)["new"]
        .log_score
        for design in (None, SECOND)
    ]
    assert scores[0] == pytest.approx(scores[1])


@pytest.mark.parametrize(
    "change",
    [{"y": np.arange(80.0)}, {"x": np.tile(np.arange(4.0), 20) + np.repeat([0, 4], 40)}],
    ids=["rising_outcome", "panel_years"],
)
def test_new_rows_in_the_order_of_old_ones_are_no_transform(change):
    rows = lines.ROWS[:80].assign(**change)
    ens = pair(rows[:40]).add("new", line(rows[:40], "x", "z"), strength=0)
    ens.add("later", line(rows[40:], "x"), strength=0)
    if "x" in change:
        ens.update(rows[40:])
    assert list(ens) == ["flat", "slope", "new", "later"]


def test_with_no_rows_seen_there_is_no_tilt():
    ens = pair(FIRST[:0]).add("new", line(FIRST, "x", "z")).update(FIRST)
    pd.testing.assert_index_equal(ens["new"].strength.index, pd.Index([0.0], name="strength"))
    assert ens["new"].log_score == pytest.approx(exact_score(FIRST, "x", "z"), abs=0.05)


def coin(flips, chance=None):
    with pm.Model() as model:
        chance = pm.Beta("chance", 1, 1) if chance is None else chance
        pm.Bernoulli("y", chance, observed=flips)
    return model


@pytest.mark.parametrize(("rule", "mean"), [(None, 0.725), ("prior", 0.6125), ("implicit", 0.65)])
def test_each_self_forecast_gives_a_coin_its_own_prior(rule, mean):
    """The tilted prior has mean (1 + 2 f) / 4. Half of f is 0.95, and half the newcomer's own."""
    ens = start({"old": coin([1, 1], 0.95)}).add("new", coin([1]), strength=2, self_forecast=rule)
    assert np.exp(ens.update({"y": [1]})["new"].log_score) == pytest.approx(mean, abs=0.012)


@pytest.mark.parametrize("unit", [1e-7, 1.0, 1e7])
def test_a_tilt_keeps_the_forecasts_spread_on_any_scale(unit):
    """Every prior draw misses the forecast by millions of its standard deviations, or none does."""
    y = np.random.default_rng(0).normal(0, min(unit, 1), 20)
    x = np.full(20, max(unit, 1))
    with pm.Model() as old:
        pm.Normal("y", 0, min(unit, 1), observed=y)
    with pm.Model() as new:
        mean = pm.Normal("b") * pm.Data("x", x)
        pm.Normal("y", mean, pm.LogNormal("sd", 0, 4), observed=y)
    ens = start({"old": old}).add("new", new, strength=2000)
    assert ens["new"].idata["prior"]["sd"].median() == pytest.approx(min(unit, 1), rel=0.02)
