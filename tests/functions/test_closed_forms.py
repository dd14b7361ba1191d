"""A function's scores and forecasts are those of its model of all the rows."""

from functools import partial
from itertools import pairwise

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from scipy.special import logsumexp

import pymc_newhyp as nh
from tests.known.normal_functions import NORMALS, RECENTRED, Normal, inputs, observe, of_terms, ones
from tests.lines import start

every_function = pytest.mark.parametrize("name", NORMALS)
SEEN = 18


def started(name, rows, **options):
    return start({name: NORMALS[name].build}, data=rows, **options)


def paths(ens, rows, **options):
    (draws,) = ens.predict(rows, **options)["posterior_predictive"].data_vars.values()
    return draws[0].to_numpy()


def assert_has_moments(draws, mean, covariance):
    spreads = np.sqrt(np.diag(covariance))
    np.testing.assert_allclose(draws.mean(axis=0) / spreads, mean / spreads, atol=0.12)
    np.testing.assert_allclose(draws.std(axis=0), spreads, rtol=0.07)
    correlation = covariance / np.outer(spreads, spreads)
    np.testing.assert_allclose(np.corrcoef(draws.T), correlation, atol=0.08)


@every_function
def test_scores_and_forecasts(name, tmp_path):
    case = NORMALS[name]
    rows = case.rows()
    ens = started(name, rows[:12])
    for first, stop in pairwise([12, 13, SEEN]):
        ens.update(rows[first:stop])
        assert ens[name].log_score == pytest.approx(case.log_evidence(rows[:stop]), abs=0.1)

    if name not in RECENTRED:
        assert_has_moments(paths(ens, rows[SEEN:].drop(columns="y")), *case.forecast(rows, SEEN))
        seen, later = case.log_evidence(rows[:SEEN]), rows[SEEN : SEEN + 4]
        if ens._state.members[0].is_dependent:
            totals = [case.log_evidence(rows[:stop]) for stop in range(SEEN, SEEN + 5)]
            expected = np.diff(totals)
        else:
            alone = (rows.iloc[[*range(SEEN), SEEN + i]] for i in range(4))
            expected = [case.log_evidence(x) - seen for x in alone]
        np.testing.assert_allclose(ens.score(later), expected, atol=0.15)

    ens.save(tmp_path / "saved.nc")
    loaded = nh.Ensemble.load(tmp_path / "saved.nc", {name: case.build}, progressbar=False)
    ens.update(rows[SEEN:]), loaded.update(rows[SEEN:])
    assert ens[name].log_score == pytest.approx(case.log_evidence(rows), abs=0.1)
    assert loaded[name].log_score == pytest.approx(ens[name].log_score, abs=1e-6)


@every_function
def test_a_newcomer_is_scored_on_later_rows_given_the_earlier(name, tmp_path):
    case = NORMALS[name]
    rows = case.rows(22)
    ens = started("flat", rows[:14]).add("new", case.build).update(rows[14:15])
    ens.save(tmp_path / "saved.nc")
    models = {"flat": NORMALS["flat"].build, "new": case.build}
    ens = nh.Ensemble.load(tmp_path / "saved.nc", models, progressbar=False).update(rows[15:])
    expected = case.log_evidence(rows) - case.log_evidence(rows[:14])
    assert ens["new"].log_score == pytest.approx(expected, abs=0.12)
    assert ens.summary().loc["new", ["rows_scored", "rows_inherited"]].tolist() == [8, 14]


@settings(max_examples=12, derandomize=True, deadline=None)
@given(
    st.sampled_from(
        ["standardised", "by_sorted_codes", "by_dummies", "lagged", "marginal_process"]
    ),
    st.sets(st.integers(4, 23), min_size=1, max_size=4),
    st.integers(0, 100),
)
def test_the_split_does_not_matter(name, cuts, seed):
    rows, cuts = NORMALS[name].rows(24, seed), [*sorted(cuts), 24]
    ens = started(name, rows[: cuts[0]])
    for first, stop in pairwise(cuts):
        ens.update(rows[first:stop])
    assert ens[name].log_score == pytest.approx(NORMALS[name].log_evidence(rows), abs=0.1)


@pytest.mark.parametrize("name", sorted(RECENTRED))
def test_a_forecast_keeps_the_centring_of_the_rows_seen(name):
    rows = NORMALS[name].rows()
    rows.loc[rows.index[SEEN:], "x"] += 5
    seen, columns = rows[:SEEN], ["x", "z"] if name == "standardised" else ["x"]
    terms = (rows[columns] - seen[columns].mean()) / (seen[columns].std() if columns[1:] else 1)
    fixed = NORMALS[name]._replace(covariance=lambda rows: of_terms(ones(rows), terms))
    draws = paths(started(name, seen), rows[SEEN:])
    assert_has_moments(draws, *fixed.forecast(rows, SEEN))
    alone = (rows.iloc[[*range(SEEN), SEEN + i]] for i in range(3))
    expected = [
        Normal(None, lambda r: of_terms(ones(r), terms.loc[r.index])).log_evidence(x)
        for x in [seen, *alone]
    ]
    np.testing.assert_allclose(
        started(name, seen).score(rows[SEEN:][:3]),
        np.subtract(expected[1:], expected[0]),
        atol=0.15,
    )


def test_models_with_and_without_memory_forecast_as_one_mixture():
    rows, names = NORMALS["lagged"].rows(), ["flat", "lagged", "local_level"]
    functions = {name: NORMALS[name].build for name in names}
    ens = start(functions, data=rows[:SEEN], weights=dict.fromkeys(names, 1))
    means, covariances = map(
        np.array, zip(*(NORMALS[n].forecast(rows, SEEN) for n in names), strict=True)
    )
    between = np.cov(means.T, bias=True)
    draws = paths(ens, inputs(30)[SEEN:], draws=8000)
    assert_has_moments(draws, means.mean(axis=0), covariances.mean(axis=0) + between)


def test_compare_scores_one_step_ahead():
    rows, names = NORMALS["lagged"].rows(), ["flat", "lagged", "marginal_process"]
    ens = start({name: NORMALS[name].build for name in names}, data=rows[:20])
    table = ens.add("new", NORMALS["autoregression"].build).update(rows[20:]).compare()
    for name, case in zip([*names, "new"], [*names, "autoregression"], strict=True):
        scores = np.diff([NORMALS[case].log_evidence(rows[:stop]) for stop in range(20, 31)])
        assert table.loc[name, "elpd"] == pytest.approx(scores.sum(), abs=0.15)
        assert table.loc[name, "se"] == pytest.approx(np.sqrt(10) * scores.std(ddof=1), rel=0.1)
    assert set(table["rows"]) == {10}


@pytest.mark.parametrize("shock", [0, 2.5])
def test_surprise_is_of_the_innovations(shock):
    case = NORMALS["autoregression"]
    rows = case.rows(24)
    rows.loc[rows.index[20], "y"] += shock
    mean, covariance = case.forecast(rows, SEEN)
    gaps = rows.y[SEEN:] - mean
    expected = stats.chi2(6).sf(gaps @ np.linalg.solve(covariance, gaps))
    found = started("autoregression", rows[:SEEN]).surprise(rows[SEEN:])
    assert found == pytest.approx(expected, rel=0.3, abs=0.002)


def test_forgetting_discounts_one_step_scores():
    rows, names = NORMALS["lagged"].rows(20), ["flat", "lagged", "by_site"]
    ens = start({n: NORMALS[n].build for n in names}, data=rows[:10], forgetting=0.9)
    ens.update(rows[10:11]).update(rows[11:])
    totals = [[0, *(NORMALS[n].log_evidence(rows[:stop]) for stop in range(1, 21))] for n in names]
    expected = np.diff(totals) @ 0.9 ** np.arange(20)[::-1]
    np.testing.assert_allclose(ens.log_weights, expected - logsumexp(expected), atol=0.12)


def test_a_long_table_is_not_built_on_again():
    case, sizes = NORMALS["line"], []
    rng = np.random.default_rng(0)
    rows = inputs(30).sample(24_100, replace=True, random_state=0).reset_index(drop=True)
    rows = rows.assign(x=rng.normal(size=len(rows)), y=rng.normal(0, 0.7, len(rows)))

    def counted(rows):
        sizes.append(len(rows))
        return case.build(rows)

    ens = start({"plain": counted, "centred": NORMALS["standardised"].build}, data=rows[:24_000])
    sizes.clear()
    ens.update(rows[24_000:24_050]).update(rows[24_050:])
    assert sizes == [2050] * 4
    for name, function in (("plain", case.build), ("centred", NORMALS["standardised"].build)):
        fresh = nh.log_evidence(function(rows), random_seed=1).value
        assert ens[name].log_score == pytest.approx(fresh, abs=0.05)
    assert ens["plain"].idata["observed_data"].sizes["row"] == len(rows)


@pytest.mark.parametrize(
    "formula",
    ["scale(x) * scale(z)", "poly(x, 2)", "hsgp(z, m=4, c=3)", "center(x) + I(center(x) ** 2)"],
)
def test_a_formula_forecasts_with_the_transforms_of_the_rows_seen(formula):
    rows = NORMALS["standardised"].rows(26)
    function, model = (
        start({"m": x}, data=rows[:20]).score(rows[20:])
        for x in (partial(bmb.Model, f"y ~ {formula}"), bmb.Model(f"y ~ {formula}", rows[:20]))
    )
    np.testing.assert_allclose(function, model, atol=0.1)


def test_a_centred_square_forecasts_with_the_centre_of_the_rows_seen():
    def build(rows):
        x = (rows.x - rows.x.mean()).to_numpy()
        with pm.Model() as model:
            observe(pm.Normal("a") * x + pm.Normal("b") * x**2, rows)
        return model

    rows = NORMALS["line"].rows()
    x = rows.x - rows.x[:SEEN].mean()
    expected = Normal(build, lambda rows: of_terms(x, x**2)).forecast(rows, SEEN)
    assert_has_moments(paths(start({"m": build}, data=rows[:SEEN]), rows[SEEN:]), *expected)


def test_a_new_group_that_changes_the_prior_is_forecast_by_a_new_fit():
    def build(rows):
        codes, sites = pd.factorize(rows.site)
        with pm.Model(coords={"site": sites}) as model:
            observe(pm.ZeroSumNormal("level", dims="site")[codes], rows)
        return model

    def covariance(rows):
        return of_terms(pd.get_dummies(rows.site)) - 1 / rows.site.nunique()

    rows = Normal(build, covariance).rows()
    draws = paths(start({"m": build}, data=rows[:SEEN]), rows[SEEN:])
    assert_has_moments(draws, *Normal(build, covariance).forecast(rows, SEEN))
