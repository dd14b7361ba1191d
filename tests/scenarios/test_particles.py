"""Section 4.3, against posteriors on a grid and in closed form."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pymc_newhyp as nh

NO_ROWS = pd.DataFrame({"x": [], "y": []})


def model_of(likelihood, rows):
    with pm.Model() as model:
        likelihood(pm.Data("x", rows["x"]), pm.Data("y", rows["y"]))
    return model


def known_sd(x, y):
    pm.Normal("outcome", pm.Normal("a", 0, 10), 1, observed=y)


def normal(x, y):
    pm.Normal("outcome", pm.Normal("a", 0, 10), pm.HalfNormal("b", 10), observed=y)


def logistic(x, y):
    pm.Bernoulli("outcome", logit_p=pm.Normal("a", 0, 10) + pm.Normal("b", 0, 10) * x, observed=y)


def normal_scores(a, b, x, y):
    return -np.square((y - a) / b) / 2 - np.log(b)


def logistic_scores(a, b, x, y):
    return special.log_expit((2 * y - 1) * (a + b * x))


def table(y, x=0.0):
    return pd.DataFrame({"x": x, "y": y})


def stream(likelihood, rows, held=0, size=25, **options):
    cloud = nh.ParticleEnsemble(model_of(likelihood, rows[:held]), random_seed=1, **options)
    for first in range(held, len(rows), size):
        cloud.update(rows[first : first + size])
    return cloud


def assert_matches(draws, mean, sd):
    assert np.all(np.abs(draws.mean(("chain", "draw")) - mean) < 0.25 * sd)
    assert np.all(np.abs(draws.std(("chain", "draw")) / sd - 1) < 0.1)


def assert_matches_grid(cloud, scores, rows, a_range, b_range):
    a, b = np.meshgrid(np.linspace(*a_range, 80), np.linspace(*b_range, 80))
    heights = sum(scores(a, b, x, y) for x, y in zip(rows.x, rows.y, strict=True))
    masses = special.softmax(heights - (a**2 + b**2) / 200)
    assert masses[1:-1, 1:-1].sum() > 0.999
    for name, values in {"a": a, "b": b}.items():
        mean = np.sum(masses * values)
        sd = np.sqrt(np.sum(masses * (values - mean) ** 2))
        assert_matches(cloud.idata.posterior[name], mean, sd)
    assert cloud.ess >= 100


@pytest.mark.parametrize("size", [1, 1000])
def test_normal_from_no_rows(size):
    rows = table(np.random.default_rng(0).normal(1, 2, 1000))
    cloud = stream(normal, rows, size=size)
    assert cloud.rows_seen == 1000
    assert_matches_grid(cloud, normal_scores, rows, (0.5, 1.5), (1.6, 2.4))


def test_logistic_from_no_rows():
    rng = np.random.default_rng(1)
    x = rng.normal(size=1000)
    rows = table(rng.binomial(1, special.expit(0.5 - x)), x)
    assert_matches_grid(stream(logistic, rows, size=5), logistic_scores, rows, (0, 1), (-1.6, -0.4))


def test_a_wrong_model_still_gets_its_posterior():
    rows = table(np.random.default_rng(2).lognormal(size=500) + 3 * (np.arange(500) > 250))
    assert_matches_grid(stream(normal, rows, 10, 50), normal_scores, rows, (2.3, 4), (1.8, 3.6))


def test_rare_rows_are_not_forgotten():
    rng = np.random.default_rng(3)
    rows = table(rng.binomial(1, 0.5, 2000), 1.0 * (np.arange(2000) % 100 == 0))
    cloud = stream(logistic, rows, 500, 250)
    assert_matches_grid(cloud, logistic_scores, rows, (-0.3, 0.3), (-3, 3))


def test_ten_coefficients_with_labels_and_a_deterministic():
    rng, names = np.random.default_rng(4), list("abcdefghij")
    x = rng.normal(size=(300, 10)) + 1
    y = rng.normal(x @ np.arange(10))
    with pm.Model(coords={"term": names}) as model:
        slopes = pm.Normal("slopes", 0, 3, dims="term")
        pm.Deterministic("total", slopes.sum())
        means = pm.Deterministic("means", pm.Data("x", x[:20]) @ slopes)
        pm.Normal("y", means, 1, observed=y[:20])
    cloud = nh.ParticleEnsemble(model, random_seed=1)
    for part in np.split(np.arange(20, 300), 4):
        cloud.update({"x": x[part], "y": y[part]})
    posterior, covariance = cloud.idata.posterior, np.linalg.inv(x.T @ x + np.eye(10) / 9)
    assert_matches(posterior["slopes"], covariance @ x.T @ y, np.sqrt(np.diag(covariance)))
    assert list(posterior["term"]) == names
    assert set(posterior.data_vars) == {"slopes", "total"}


@settings(max_examples=6, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 30), min_size=1, max_size=6), min_size=1, max_size=4))
def test_any_counts_in_any_batches_give_the_gamma_posterior(batches):
    def poisson(x, y):
        pm.Poisson("outcome", pm.Gamma("rate", 3, 0.3), observed=y)

    cloud = nh.ParticleEnsemble(model_of(poisson, NO_ROWS), particles=500, random_seed=1)
    for batch in batches:
        cloud.update({"y": batch})
    counts = np.concatenate(batches)
    exact = stats.gamma(3 + counts.sum(), scale=1 / (0.3 + len(counts)))
    assert_matches(cloud.idata.posterior["rate"], exact.mean(), exact.std())


def test_the_papers_rule_is_a_wide_tracker_that_recovers_from_a_jump():
    rng, steps = np.random.default_rng(5), []
    cloud = stream(known_sd, table(rng.normal(size=100)), 0, 1, strength=1)
    assert cloud.idata.posterior["a"].std() > 2 * 100**-0.5
    for level in (3, 0, 3, 0, 3):
        posteriors = [cloud.update({"y": y}).idata.posterior for y in rng.normal(level, 1, (15, 1))]
        near = [abs(posterior["a"].mean() - level) < 1 for posterior in posteriors]
        steps.append([*near, True].index(True) + 1)
    assert np.median(steps) <= 8


def arrays_in(thing):
    if isinstance(thing, np.ndarray):
        return [thing.ravel()]
    parts = thing.values() if isinstance(thing, dict) else thing if isinstance(thing, tuple) else ()
    return [
        x for part in [*parts, *getattr(thing, "__dict__", {}).values()] for x in arrays_in(part)
    ]


def test_it_keeps_no_outcomes_and_does_not_grow():
    rows = table(np.random.default_rng(6).normal(size=20_000))
    early, late = (stream(normal, rows[:count], 0, 500)._state for count in (1000, 20_000))
    assert not np.isin(rows.y, np.concatenate(arrays_in((late.cloud, late.ledger)))).any()
    assert late.ledger.arrived.count == 10_000
    early, late = (np.concatenate(arrays_in(state.cloud)) for state in (early, late))
    assert len(late) < 1.1 * len(early)


def test_before_any_row_it_holds_the_prior():
    idata = stream(known_sd, NO_ROWS).update(NO_ROWS).idata
    assert list(idata.children) == ["prior"]
    assert_matches(idata.prior["a"], 0, 10)


def test_untidy_tables_and_failed_calls_change_nothing():
    rows = table(np.random.default_rng(7).normal(size=60))
    clean, cloud = stream(known_sd, rows, 20, 20), stream(known_sd, rows[:40], 20, 20)
    bad = {
        "its row 0": rows[20:40],
        "already seen": rows,
        "row 1": table([0.0, np.nan]),
        "no column": rows[["x"]],
    }
    for message, batch in bad.items():
        with pytest.raises(nh.NewhypError, match=message):
            cloud.update(batch)
    cloud.update(rows[40:].astype("Float64").assign(note="text")[["note", "y"]].set_index("note"))
    xr.testing.assert_identical(cloud.idata, clean.idata)
    assert cloud.update(rows[40:], allow_repeat=True).rows_seen == 80


def test_short_discrete_batches_may_repeat():
    batch = table([1, 0, 1], [0.0, 1.0, -1.0])
    assert stream(logistic, batch, 3).update(batch).update(batch).rows_seen == 9


def discrete(x, y):
    pm.Normal("outcome", pm.Poisson("k", 3), 1, observed=y)


def many(x, y):
    pm.Normal("outcome", pm.Normal("a", shape=13).sum(), 1, observed=y)


def hierarchical(x, y):
    pm.Normal("outcome", pm.Normal("a", 0, pm.HalfNormal("sd"), shape=4).sum(), 1, observed=y)


def two_modes(x, y):
    pm.Normal("outcome", pm.Normal("a") ** 2, 1, observed=y)


def edge(x, y):
    pm.Uniform("outcome", 0, pm.HalfNormal("a", 5), observed=y)


@pytest.mark.parametrize(
    ("likelihood", "reason"),
    [
        (discrete, "'k' is discrete"),
        (many, "13 parameters"),
        (hierarchical, "hierarchical"),
        (two_modes, "several modes"),
        (edge, "drops to zero"),
    ],
)
def test_models_that_it_would_get_wrong_are_sent_to_ensemble(likelihood, reason):
    with pytest.raises(nh.NewhypError, match=f"{reason}.*Use `Ensemble"):
        stream(likelihood, table(np.random.default_rng(8).uniform(1, 3, 200)), 20)


def test_a_mode_that_rises_far_away_is_refused_and_changes_nothing():
    def robust(x, y):
        pm.StudentT("outcome", nu=4, mu=pm.Normal("a", 0, 20), sigma=1, observed=y)

    rng = np.random.default_rng(9)
    cloud = stream(robust, table(rng.normal(size=40)), 40)
    with pytest.raises(nh.NewhypError, match="Use `Ensemble"):
        for _ in range(12):
            before = cloud.idata
            cloud.update({"y": rng.normal(25, 1, 5)})
    xr.testing.assert_identical(cloud.idata, before)


def test_a_past_that_the_forecast_cannot_carry_is_refused():
    def median(x, y):
        pm.Laplace("outcome", pm.Normal("a", 0, 10), 1, observed=y)

    # One batch moves the particles past every earlier row's kink. A slow drift would be refused
    # too, but rounding would decide which check notices first.
    rows = table(np.random.default_rng(10).normal([0] * 400 + [100] * 600, 5))
    with pytest.raises(nh.NewhypError, match="cannot carry the past.*Use `Ensemble"):
        stream(median, rows, 400, 600)


def test_covariates_baked_in_are_refused():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") * np.arange(5.0), 1, observed=np.ones(5))
    with pytest.raises(nh.NewhypError, match="cannot take new rows"):
        nh.ParticleEnsemble(model)


@pytest.mark.parametrize(
    "options",
    [{"particles": 99}, {"particles": 10**9}, {"strength": "auto"}, {"strength": -1}],
    ids=str,
)
def test_bad_options_are_named(options):
    with pytest.raises(nh.NewhypError, match=next(iter(options))):
        nh.ParticleEnsemble(model_of(known_sd, NO_ROWS), **options)


@pytest.mark.parametrize("seed", [3, 4])
def test_first_rows_that_lie_close_together_are_not_lost(seed):
    rows = table(np.random.default_rng(0).normal(1, 2, 60))
    cloud = nh.ParticleEnsemble(model_of(normal, rows[:0]), random_seed=seed)
    for row in range(60):
        cloud.update(rows[row : row + 1])
    assert_matches_grid(cloud, normal_scores, rows, (-0.5, 3), (1, 3.5))
