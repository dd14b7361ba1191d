"""Section 4.1: `surprise` as a p-value, and `entry_weight`, against closed forms."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pymc_newhyp as nh


def start(models, **options):
    return nh.Ensemble(models, progressbar=False, random_seed=1, **options)


def fixed(distribution, *parameters, held=()):
    with pm.Model() as model:
        distribution("y", *parameters, observed=np.array(held, float))
    return model


def unknown_mean(held):
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("mean", 0, 2), 1, observed=held)
    return model


def line(rows, sloped=True):
    with pm.Model() as model:
        mean = pm.Normal("level", 0, 5)
        if sloped:
            mean += pm.Normal("slope", 0, 5) * pm.Data("x", rows["x"])
        pm.Normal("outcome", mean, pm.HalfNormal("sd", 3), observed=pm.Data("y", rows["y"]))
    return model


def simulate(rng, count, shift=0.0, sd=1.0):
    x = rng.normal(size=count)
    return pd.DataFrame({"x": x, "y": rng.normal(1 + x + shift, sd)})


def lines():
    rows = simulate(np.random.default_rng(0), 300)
    return start({"flat": line(rows, sloped=False), "sloped": line(rows)})


@pytest.fixture(scope="module")
def regression():
    return lines()


@pytest.fixture(scope="module")
def standard_normal():
    return start({"normal": fixed(pm.Normal, 0, 1)})


def assert_estimates(estimate, chance):
    """At least 100 replicates score as low, or 2,000 are made: four standard errors of either."""
    assert abs(estimate - chance) <= 4 * min(chance / 10, np.sqrt(chance * (1 - chance) / 2000))


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.floats(0.2, 1.8), min_size=1, max_size=8))
def test_under_a_standard_normal_it_is_the_chi_squared_tail(standard_normal, values):
    chance = stats.chi2.sf(np.square(values).sum(), len(values))
    assert standard_normal.surprise({"y": values}) == pytest.approx(chance, abs=0.045, rel=0)


def test_a_small_chance_is_estimated_to_scale(standard_normal):
    assert_estimates(standard_normal.surprise({"y": [3.5]}), 2 * stats.norm.sf(3.5))


def test_it_is_never_zero(standard_normal):
    assert 0 < standard_normal.surprise({"y": [50.0]}) < 1e-4


def test_a_replicate_comes_from_one_hypothesis_throughout():
    models = {"calm": fixed(pm.Normal, 0, 1), "wild": fixed(pm.Normal, 0, 10)}
    ensemble = start(models, weights={"calm": 0.8, "wild": 0.2})
    # A typical wild batch beats half of the wild fifth. Mixed row by row, none would be as bad.
    batch = 10 * stats.norm.ppf((np.arange(40) + 0.5) / 40)
    assert 0.07 < ensemble.surprise({"y": batch}) < 0.13


def test_size_is_uniform_when_the_parameter_is_uncertain():
    held, rng = np.array([0.3, 1.1]), np.random.default_rng(2)
    ensemble, precision = start({"mean": unknown_mean(held)}), 1 / 4 + len(held)
    means = rng.normal(held.sum() / precision, precision**-0.5, 200)
    chances = [ensemble.surprise({"y": rng.normal(mean, 1, 6)}) for mean in means]
    assert stats.kstest(chances, "uniform").pvalue > 0.01


def test_size_is_uniform_when_one_of_several_hypotheses_is_true(regression):
    rng = np.random.default_rng(3)
    chances = [regression.surprise(simulate(rng, 5)) for _ in range(150)]
    assert stats.kstest(chances, "uniform").pvalue > 0.01


@pytest.mark.parametrize("heads", range(6))
def test_discrete_ties_count_as_bad_so_that_it_is_never_too_small(heads):
    ensemble = start({"coin": fixed(pm.Bernoulli, 0.2)})
    surprise = ensemble.surprise({"y": [1] * heads + [0] * (5 - heads)})
    assert_estimates(surprise, stats.binom.sf(heads - 1, 5, 0.2))


def test_no_run_of_a_fair_coin_surprises():
    assert start({"fair": fixed(pm.Bernoulli, 0.5)}).surprise({"y": [1] * 30}) == 1


def test_a_count_is_judged_by_all_counts_that_are_no_likelier():
    masses = stats.poisson.pmf(np.arange(60), 4.5)
    ensemble = start({"counts": fixed(pm.Poisson, 4.5)})
    for count in (0, 4, 7, 11):
        assert_estimates(
            ensemble.surprise({"y": [count]}),
            min(1, masses[masses <= masses[count]].sum().round(12)),
        )


@pytest.mark.parametrize("change", [{"shift": 2.0}, {"shift": -2.0}, {"sd": 2.5}])
def test_a_shifted_or_noisier_batch_is_caught(regression, change):
    rng = np.random.default_rng(4)
    assert max(regression.surprise(simulate(rng, 20, **change)) for _ in range(2)) < 0.01


def test_weights_can_be_sure_while_every_hypothesis_is_wrong():
    ensemble = start({"zero": fixed(pm.Normal, 0, 1), "one": fixed(pm.Normal, 1, 1)})
    first, second = np.random.default_rng(5).normal(4, 1, (2, 10))
    assert ensemble.update({"y": first}).weights["one"] > 0.999
    assert ensemble.surprise({"y": second}) < 1e-4


def test_an_impossible_batch_is_as_surprising_as_can_be():
    assert start({"positive": fixed(pm.Exponential, 1)}).surprise({"y": [1.0, -1.0]}) < 1e-4


def test_it_changes_nothing():
    asked, twin, batch = lines(), lines(), simulate(np.random.default_rng(6), 20)
    before = batch.copy()
    assert asked.surprise(batch) == asked.surprise(batch)
    pd.testing.assert_frame_equal(batch, before)
    pd.testing.assert_frame_equal(asked.update(batch).history, twin.update(batch).history)


def test_an_untidy_table_gives_the_same_chance(regression):
    batch = simulate(np.random.default_rng(7), 10)
    untidy = batch[["y", "x"]].astype("Float64").assign(note="a").set_axis(list("abcdefghij"))
    assert regression.surprise(untidy) == regression.surprise(batch)


def test_it_needs_the_outcomes(regression):
    with pytest.raises(nh.NewhypError, match="no column 'y'"):
        regression.surprise({"x": [0.0]})


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.floats(0.01, 1), min_size=1, max_size=4))
def test_entry_weight_is_what_a_newcomer_gets(shares):
    weights = {str(i): share for i, share in enumerate(shares)}
    ensemble = start({name: fixed(pm.Normal, int(name), 1) for name in weights}, weights=weights)
    expected = 1 / (1 + np.exp(stats.entropy(shares)))
    assert ensemble.entry_weight == pytest.approx(expected)
    ensemble.add("new", fixed(pm.Normal, 0, 2), strength=0)
    assert ensemble.weights["new"] == pytest.approx(expected)


def test_entry_weight_rises_to_a_half_as_one_hypothesis_wins(regression):
    assert regression.entry_weight == pytest.approx(0.5)
