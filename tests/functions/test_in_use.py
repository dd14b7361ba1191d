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
from tests.known.normal_functions import NOISE, NORMALS, by_site, flat, line, standard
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
