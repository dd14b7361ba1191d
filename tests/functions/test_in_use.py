"""Functions as newcomers that lack a column, in reports, on executors and on users' tables."""

import copy
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import arviz as az
import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest

import pymc_newhyp as nh
from tests.known.normal_functions import (
    NOISE,
    NORMALS,
    Normal,
    by_site,
    flat,
    line,
    of_terms,
    ones,
    standard,
)
from tests.lines import refused, start

ROWS = NORMALS["standardised"].rows(160)
EARLY, LATE = ROWS[:120].drop(columns="z"), ROWS[120:]


def with_z(rows, z=None):
    with pm.Model() as model:
        x, z = (pm.Data(name, rows[name]) for name in "xz")
        mean = pm.Normal("a") + pm.Normal("b") * x + pm.Normal("c") * z
        pm.Normal("y", mean, pm.HalfNormal("noise"), observed=rows["y"])
    return model


@pytest.mark.parametrize("options", [{}, {"strength": 8}, {"strength": 0}], ids=str)
def test_a_late_column_is_treated_as_for_a_model_with_containers(options, tmp_path):
    ens = start({"line": line}, data=EARLY)
    twin = copy.deepcopy(ens).add("new", with_z(LATE[:20]), design=LATE[:20], **options)
    ens.add("new", with_z, design=LATE[:20].drop(columns="y"), **options)
    ens.update(LATE[:20]).save(tmp_path / "saved.nc")
    ens = nh.Ensemble.load(tmp_path / "saved.nc", {"line": line, "new": with_z}).update(LATE[20:])
    assert ens["new"].log_score == pytest.approx(twin.update(LATE)["new"].log_score, abs=0.1)
    assert ens.summary().loc["new", "integrated_out"] == ("" if options else "z")
    refitted = nh.log_evidence(ens["new"].model, random_seed=1)
    assert refitted.value == pytest.approx(ens["new"].log_score, abs=0.15)


def test_a_late_column_may_be_centred_and_meet_new_sites(tmp_path):
    def build(rows):
        sites, codes = np.unique(rows["site"], return_inverse=True)
        with pm.Model() as model:
            level = pm.Normal("level", shape=len(sites))[codes]
            pm.Normal(
                "y", level + pm.Normal("c") * standard(rows.z).to_numpy(), NOISE, observed=rows.y
            )
        return model

    rows = NORMALS["by_site"].rows(160).assign(y=lambda rows: rows.y + 0.5 * rows.z)
    ens = start({"sites": by_site}, data=rows[:80].drop(columns="z"))
    ens.add("z", build, design=rows[80:120]).update(rows[80:120]).update(rows[120:])
    found = ens["z"].idata["posterior"]
    whole = start({"z": build}, data=rows)["z"].idata["posterior"]
    assert found["c"].mean().item() == pytest.approx(whole["c"].mean().item(), abs=0.15)
    np.testing.assert_allclose(
        *(x["level"].mean(["chain", "draw"]) for x in (found, whole)), atol=0.3
    )
    assert ens.weights["z"] > 0.99


def test_a_constant_late_column_is_not_taken_for_the_old_rows():
    ens = start({"line": line}, data=EARLY).add("law", with_z, design=LATE.assign(z=1))
    assert ens.summary().loc["law", "rows_inherited"] == 0


def test_a_column_that_the_table_lacks_has_three_ways_through():
    def level_and_z(rows):
        return NORMALS["drifting"].build(rows) if rows["z"].any() else None

    ens = start({"line": line}, data=EARLY)
    with refused(ens, "'z'.*data=.*design=.*strength=0"):
        ens.add("new", with_z)
    with refused(ens, "not independent.*data=.*strength=0"):
        ens.add("series", level_and_z, design=LATE)
    ens.add("series", level_and_z, strength=0).add("new", with_z, data=ROWS[:120]).update(LATE)
    assert ens["series"].log_score == pytest.approx(
        NORMALS["drifting"].log_evidence(LATE), abs=0.05
    )
    both = [nh.log_evidence(with_z(rows), random_seed=1).value for rows in (ROWS, ROWS[:120])]
    assert ens["new"].log_score == pytest.approx(both[0] - both[1], abs=0.1)


def test_a_model_with_containers_is_tilted_by_functions():
    rows = NORMALS["by_site"].rows(60)
    ens = start({"sites": by_site, "lagged": NORMALS["lagged"].build}, data=rows[:40])
    ens.add("new", with_z(rows[40:]), strength=20, design=rows[40:])
    predicted = ens.remove("lagged").predict(rows[40:])["posterior_predictive"]["y"]
    noise = ens["new"].idata["prior"]["noise"].mean().item()
    assert noise == pytest.approx(predicted.std().item(), rel=0.3)


@pytest.mark.parametrize("zone", [None, "Europe/Prague"])
def test_dates_stay_dates(zone, tmp_path):
    rows = NORMALS["lagged"].rows(26).tz_localize(zone)
    names = ["line", "lagged", "local_level", "edited_and_sorted"]
    ens = start({name: NORMALS[name].build for name in names}, data=rows[:16], draws=400)
    ens.update(rows[16:20]).add("new", NORMALS["drifting"].build).update(rows[20:24])
    for name in ens:
        observed = ens[name].idata["observed_data"]["y"].to_series()
        assert list(observed.index) == list(rows.index[:24])
        np.testing.assert_allclose(observed, rows.y[:24])
        assert len(az.summary(ens[name].idata))
    assert list(ens.history["date"].unique()) == list(rows.index[[15, 19, 23]])
    assert list(ens.predict(rows[24:])["posterior_predictive"]["row"].to_index()) == list(
        rows.index[24:]
    )
    assert nh.plot_weights(ens).axes[0].get_xlabel() == "date"
    assert "by its rows alone" in ens.summary().loc["new", "note"]
    assert nh.plot_tilt(ens, "new").axes
    ens.report(tmp_path / "report.html")
    assert "inherited 20 rows" in (tmp_path / "report.html").read_text("utf-8")


@pytest.mark.parametrize(
    "convert",
    [
        lambda rows: rows[rows.columns[::-1]].reset_index(drop=True).assign(extra="text"),
        lambda rows: rows.convert_dtypes(),
        lambda rows: rows.astype({"site": "category"}),
        lambda rows: rows.set_index([rows.site.to_numpy(), rows.index]),
        lambda rows: pl.from_pandas(rows),
        lambda rows: {name: list(values) for name, values in rows.items()},
    ],
)
def test_any_form_of_table_gives_the_same(convert):
    rows, models = NORMALS["by_site"].rows(), {"sites": by_site, "lagged": NORMALS["lagged"].build}
    clean, messy = (
        start(models, data=form(rows[:15])).update(form(rows[15:25]))
        for form in (pd.DataFrame, convert)
    )
    np.testing.assert_allclose(messy.log_weights, clean.log_weights, atol=1e-9)
    np.testing.assert_allclose(messy.score(convert(rows[25:])), clean.score(rows[25:]), atol=1e-9)


def test_asking_changes_nothing_and_neither_does_an_executor():
    rows = NORMALS["by_site"].rows()
    models = {"sites": by_site, "lagged": NORMALS["lagged"].build, "flat": flat}
    asked = start(models, data=rows[:15])
    asked.predict(rows[15:]), asked.score(rows[15:18]), asked.surprise(rows[15:20])
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        other = start(models, data=rows[:15], executor=pool).update(rows[15:])
    pd.testing.assert_frame_equal(asked.update(rows[15:]).history, other.history)


def of_line(make):
    """A regression on what `make` takes from the rows, with its closed form."""
    return Normal(
        lambda rows: line(rows.assign(x=np.asarray(make(rows), float))),
        lambda rows: of_terms(ones(rows), make(rows)),
    )


DAYS = pd.date_range("2020-01-01", periods=30).date


@pytest.mark.parametrize(
    ("values", "make"),
    [
        ([1, 2.5, "other"] * 10, lambda rows: (rows.k == 1) + 2.0 * (rows.k == 2.5)),
        ([1] * 20 + ["other", 1] * 5, lambda rows: rows.k == 1),
        (DAYS, lambda rows: rows.k.map(lambda day: day.weekday()) + (rows.k == DAYS[4])),
    ],
)
def test_a_function_gets_objects_as_they_came(values, make, tmp_path):
    known = of_line(make)
    rows = NORMALS["by_site"].rows().assign(k=values)
    ens = start({"m": known.build}, data=rows[:20].infer_objects()).update(rows[20:25])
    ens.save(tmp_path / "saved.nc")
    ens = nh.Ensemble.load(tmp_path / "saved.nc", {"m": known.build}).update(rows[25:])
    assert ens["m"].log_score == pytest.approx(known.log_evidence(rows), abs=0.1)


def test_codes_stay_whole_when_a_row_comes_as_a_series():
    known = of_line(lambda rows: np.array([0.0, 1.0, 5.0])[rows.k])
    rows = NORMALS["by_site"].rows().assign(k=np.arange(30) % 3)[["k", "y"]]
    ens = start({"m": known.build}, data=rows[:29]).update(rows.iloc[29])
    assert ens["m"].log_score == pytest.approx(known.log_evidence(rows), abs=0.1)


def with_lag(depth):
    return lambda rows: line(rows.assign(x=rows.y.shift(depth))[depth:])


@pytest.mark.parametrize("depths", [(1, 4), (4, 1)])
def test_replays_with_lags_have_their_own_bayes_factors_in_any_order(depths):
    rows, known = NORMALS["by_site"].rows(), of_line(lambda rows: rows.x)
    ens = start({"line": line}, data=rows)
    for depth in depths:
        ens.add(f"lag {depth}", with_lag(depth), replay=True)
    odds = ens.add("twin", line, replay=True).log_weights - ens.log_weights["line"]
    assert odds["twin"] == pytest.approx(0, abs=0.1)
    for depth in depths:
        own = known.log_evidence(rows.assign(x=rows.y.shift(depth))[depth:])
        rival = known.log_evidence(rows) - known.log_evidence(rows[:depth])
        assert odds[f"lag {depth}"] == pytest.approx(own - rival, abs=0.1)


def test_a_lag_that_inherits_nothing_forecasts_one_row_from_its_prior():
    rows = NORMALS["by_site"].rows()
    ens = start({"flat": flat}, data=rows[:29]).add("lag", with_lag(1), strength=0).remove("flat")
    draws = ens.predict(rows[29:], draws=4000).posterior_predictive["y"]
    assert draws.var().item() == pytest.approx(1 + rows.y.iloc[28] ** 2 + NOISE**2, rel=0.1)


def test_a_late_factor_in_bambi_meets_a_new_level():
    import bambi as bmb

    def build(rows):
        return bmb.Model("y ~ x + kind", rows)

    rows = NORMALS["by_site"].rows(160).assign(kind=[*"ab" * 60, *"abzab" * 8])
    rows["y"] = np.random.default_rng(0).normal(2.0 * (rows.kind == "z"), NOISE)
    ens = start({"line": line}, data=rows[:80].drop(columns="kind"))
    ens.add("kinds", build, design=rows[80:120]).update(rows[80:120])
    ens.update(rows[120:140]).update(rows[140:])
    means = rows.groupby("kind").y.mean()
    effect = ens["kinds"].idata["posterior"]["kind"].sel(kind_dim="z").mean().item()
    assert effect == pytest.approx(means["z"] - means["a"], abs=0.2)
