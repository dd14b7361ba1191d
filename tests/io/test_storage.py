import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import bambi
import h5netcdf
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pymc_newhyp as nh
from tests import saved as kept
from tests.lines import (
    AWKWARD_NAMES,
    COLUMNS,
    exact_log_evidence,
    exact_score,
    fixed,
    flat_and_line,
    refused,
    regression,
    table,
)
from tests.saved import lives

ROOT = Path(__file__).parents[2]
FIRST = table(30)


def in_new_process(code, *arguments):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)


def stream_models():
    formula, removed, ruled_out, tilted, unscored = AWKWARD_NAMES
    return {
        formula: bambi.Model("y ~ scale(x)", FIRST),
        removed: regression(FIRST, []),
        ruled_out: fixed(FIRST, pm.Exponential, lam=1.0),
        tilted: regression(table(20, 1), ["x"]),
        unscored: regression(table(20, 2), ["x", "z"]),
    }


def finish(ensemble):
    ensemble.update(table(20, 2)).add("last", regression(table(20, 3), ["z"]))
    return ensemble.update(table(200, 3))


def test_a_run_resumed_in_a_new_process_equals_the_uninterrupted_one(tmp_path):
    *starting, tilted, unscored = stream_models().items()
    ensemble = nh.Ensemble(dict(starting), forgetting=0.99, draws=400, random_seed=2**100 + 1)
    ensemble.add(*tilted).update(table(20, 1)).remove(AWKWARD_NAMES[1]).add(*unscored)
    ensemble.save(tmp_path / "saved.nc")
    result = in_new_process(
        "from tests.io.test_storage import *\n"
        "resumed = finish(nh.Ensemble.load(sys.argv[1], stream_models()))\n"
        "pd.to_pickle([resumed.history, resumed.summary(), resumed.predict(FIRST)], sys.argv[2])",
        tmp_path / "saved.nc",
        tmp_path / "resumed.pickle",
    )
    assert not result.returncode, result.stderr
    history, summary, predicted = pd.read_pickle(tmp_path / "resumed.pickle")
    pd.testing.assert_frame_equal(history, finish(ensemble).history, rtol=1e-9, atol=1e-12)
    pd.testing.assert_frame_equal(summary, ensemble.summary(), rtol=1e-9, atol=1e-12)
    xr.testing.assert_allclose(
        predicted["posterior_predictive/y"], ensemble.predict(FIRST)["posterior_predictive/y"]
    )


def line(
    rows=FIRST, scale=1.0, column="x", slope="slope", shape=(), noise=pm.Normal, power=1, **options
):
    with pm.Model() as model:
        effect = (
            pm.Normal(slope, 0, scale, shape=shape).sum() * pm.Data(column, rows[column]) ** power
        )
        noise("y", effect, pm.HalfNormal("spread", **options), observed=rows["y"].to_numpy())
    return model


def unchanged(batch):
    return {"x": batch["x"]}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("saved") / "line.nc"
    models = {"line": nh.Hypothesis(line(), prepare=unchanged), "gone": fixed(FIRST, mu=0.0)}
    nh.Ensemble(models, random_seed=1).update(table(10, 1)).remove("gone").save(path)
    return path


def load(path, **changes):
    return nh.Ensemble.load(path, {"line": nh.Hypothesis(line(**changes), prepare=unchanged)})


def test_a_loaded_ensemble_remembers_its_history_and_its_rows(saved):
    ensemble = load(saved)
    assert list(ensemble) == ["line"]
    assert set(ensemble.history["hypothesis"]) == {"line", "gone"}
    with pytest.raises(nh.NewhypError, match="already seen"):
        ensemble.update(table(10, 1))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scale": 1.01}, "its prior is"),
        ({"noise": pm.Laplace}, "its likelihood is"),
        ({"power": 3}, "its likelihood is"),
        ({"column": "z"}, "the columns that it reads"),
        ({"slope": "beta"}, "its free variables.*then slope, spread; now beta, spread"),
        ({"shape": 2}, "its free variables"),
        ({"default_transform": pm.distributions.transforms.log_exp_m1}, "a transform"),
        ({"rows": FIRST.assign(x=FIRST["x"] * 100)}, "the rows that it holds"),
    ],
)
def test_a_changed_model_is_refused(saved, changes, message):
    with pytest.raises(nh.NewhypError, match=f"Hypothesis 'line': {message}"):
        load(saved, **changes)


def test_a_dropped_prepare_is_refused(saved):
    with pytest.raises(nh.NewhypError, match="'line'.*`prepare`"):
        nh.Ensemble.load(saved, {"line": line()})


def test_a_changed_bambi_model_is_refused(tmp_path):
    model = bambi.Model("y ~ x", FIRST)
    doubled = nh.Hypothesis(model, prepare=lambda batch: {"x": 2 * batch["x"]})
    nh.Ensemble({"formula": doubled}, random_seed=1).save(tmp_path / "saved.nc")
    for other in (
        model,
        nh.Hypothesis(bambi.Model("y ~ x", table(30, 1)), prepare=doubled.prepare),
    ):
        with pytest.raises(nh.NewhypError, match="'formula'.*not as when it was saved"):
            nh.Ensemble.load(tmp_path / "saved.nc", {"formula": other})


@pytest.mark.parametrize("models", [{}, {"lines": None}, None])
def test_a_missing_model_is_named(saved, models):
    with pytest.raises(nh.NewhypError, match=r"lacks \['line'\]"):
        nh.Ensemble.load(saved, models)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(share=st.floats(0, 0.999))
def test_a_cut_off_file_is_refused(saved, share):
    content, path = saved.read_bytes(), saved.with_name("cut.nc")
    path.write_bytes(content[: int(share * len(content))])
    with pytest.raises(nh.NewhypError, match="cut.nc' is cut off"):
        nh.Ensemble.load(path, {})


def test_foreign_and_absent_files_are_refused(tmp_path):
    xr.Dataset({"manifest": ("x", [1.0])}).to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
    FIRST.to_csv(tmp_path / "rows.csv")
    for name, message in {
        "other.nc": "not a saved ensemble",
        "rows.csv": "not a netCDF",
        "absent.nc": "No such file",
    }.items():
        with pytest.raises(nh.NewhypError, match=f"{name}.*{message}"):
            nh.Ensemble.load(tmp_path / name, {})


def test_a_damaged_or_newer_file_is_refused(saved, tmp_path):
    path = tmp_path / "edited.nc"
    path.write_bytes(saved.read_bytes())
    with h5netcdf.File(path, "r+") as file:
        file["fits"]["values"][5] = 0.125
    with pytest.raises(nh.NewhypError, match="checksum"):
        load(path)
    with h5netcdf.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    with pytest.raises(nh.NewhypError, match="format version 99.*Upgrade"):
        load(path)


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on the size of files")
@pytest.mark.parametrize("killed", [False, True])
def test_a_save_that_stops_halfway_leaves_the_earlier_file(saved, tmp_path, killed):
    path = tmp_path / "saved.nc"
    path.write_bytes(saved.read_bytes())
    # Past the limit a write fails, as on a full disk, or the signal kills the process.
    result = in_new_process(
        "import resource, signal, sys\n"
        "from tests.lines import flat_and_line, table\n"
        "ensemble, sys.dont_write_bytecode = flat_and_line(table(5)), True\n"
        f"signal.signal(signal.SIGXFSZ, signal.{'SIG_DFL' if killed else 'SIG_IGN'})\n"
        "resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))\n"
        "ensemble.save(sys.argv[1])",
        path,
    )
    assert path.read_bytes() == saved.read_bytes()
    if killed:
        assert result.returncode == -signal.SIGXFSZ
    else:
        assert "NewhypError: Could not write" in result.stderr
        assert list(tmp_path.iterdir()) == [path]


def test_a_path_that_cannot_be_written_is_refused(saved, tmp_path):
    ensemble = load(saved)
    for path in (tmp_path, tmp_path / "absent" / "saved.nc", None):
        with pytest.raises(nh.NewhypError, match="Could not write|`path` must be"):
            ensemble.save(path)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(os.name != "posix", reason="needs links and modes")
def test_saving_over_a_file_keeps_its_mode_and_links(saved, tmp_path):
    private, link = tmp_path / "private.nc", tmp_path / "link.nc"
    private.touch(0o600)
    link.symlink_to(private)
    load(saved).save(link)
    assert private.stat().st_mode & 0o777 == 0o600
    assert list(load(private)) == ["line"]


def test_equal_columns_are_stored_once(tmp_path):
    rows = table(50_000)
    nh.Ensemble({f"at {i}": fixed(rows, mu=i) for i in range(5)}).save(tmp_path / "saved.nc")
    assert (tmp_path / "saved.nc").stat().st_size < 1.5 * rows["y"].nbytes


def test_an_ensemble_with_no_rows_yet(tmp_path):
    flat_and_line(FIRST[:0]).save(tmp_path / "saved.nc")
    models = {name: regression(FIRST[:0], columns) for name, columns in COLUMNS.items()}
    ensemble = nh.Ensemble.load(tmp_path / "saved.nc", models).update(FIRST)
    assert ensemble["line"].log_score == pytest.approx(exact_log_evidence(FIRST, "line"), abs=0.05)


def test_a_file_in_the_first_format_still_resumes():
    ensemble = nh.Ensemble.load(kept.FOLDER / "format_1.nc", kept.models())
    assert list(ensemble.history["event"].unique()) == ["start", "remove", "add", "update"]
    assert ensemble["free"].rows_scored == 10
    # Eight rows' worth of a forecast of N(0, 1) make the mean's N(0, 1) prior N(0, 1 / 9).
    later = kept.ROWS["y"][10:].to_numpy()
    free = stats.multivariate_normal(cov=np.eye(len(later)) + 1 / 9).logpdf(later)
    log_weights = ensemble.update(kept.ROWS[20:]).log_weights
    exact = free - stats.norm.logpdf(later).sum()
    assert log_weights["free"] - log_weights["zero"] == pytest.approx(exact, abs=0.1)


def baked_covariate():
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("slope") * FIRST["x"].to_numpy(), observed=FIRST["y"].to_numpy())
    return model


def improper_prior():
    with pm.Model() as model:
        pm.Normal("y", pm.Flat("mean"), observed=FIRST["y"].to_numpy())
    return model


def joint_likelihood():
    with pm.Model() as model:
        mean = pm.Normal("mean") * np.ones(30)
        pm.MvNormal("y", mean, np.eye(30) + 0.5, observed=FIRST["y"].to_numpy())
    return model


@pytest.mark.parametrize("build", [baked_covariate, improper_prior, joint_likelihood])
def test_unusual_models_give_the_same_draws_and_report_after_loading(build, tmp_path):
    ensemble = nh.Ensemble({"odd": build()}, weights={"odd": 1}, draws=200, random_seed=1)
    ensemble.save(tmp_path / "saved.nc")
    loaded = nh.Ensemble.load(tmp_path / "saved.nc", {"odd": build()})
    assert loaded["odd"].idata.identical(ensemble["odd"].idata)
    ensemble.report(tmp_path / "before.html")
    loaded.report(tmp_path / "after.html")
    assert (tmp_path / "before.html").read_bytes() == (tmp_path / "after.html").read_bytes()


def test_models_that_the_first_version_misread_are_refitted_on_loading():
    y = kept.CLUSTERS
    ensemble = nh.Ensemble.load(kept.FOLDER / "format_1_misread.nc", kept.misread_models())
    assert list(ensemble.history["event"].unique()) == ["start", "remove"]

    narrow, wide = (stats.multivariate_normal(cov=4 * np.eye(8) + v).logpdf(y) for v in (0, 100))
    spike = np.logaddexp(narrow, wide) - np.log(2)
    assert ensemble["spike"].log_score == pytest.approx(spike, abs=0.05)
    scores = [ensemble[name].log_score for name in ensemble]
    np.testing.assert_allclose(ensemble.weights, special.softmax(scores))
    means = ensemble["share"].idata["posterior"]["means"].mean(["chain", "draw"])
    np.testing.assert_allclose(means, [-2.1, 2.05], atol=0.15)

    # A replayed model has the mean prior of all four, which is five times that of those left.
    ensemble.add("known", fixed(pd.DataFrame({"y": y}), mu=0.0, sigma=2.0), replay=True)
    odds = ensemble.log_weights["known"] - ensemble.log_weights["spike"]
    assert odds == pytest.approx(np.log(5) + narrow - spike, abs=0.05)


SAVED_LIVES = [(number, life) for number in (1, 2) for life in ("tilted", "kinds")]
SAVED_LIVES += [(2, "functions")]


@pytest.mark.parametrize(("number", "life"), SAVED_LIVES)
def test_a_file_of_each_format_opens_whole_and_again_after_saving(number, life, tmp_path):
    path = lives.FOLDER / f"format_{number}_{life}.nc"
    then = json.loads(path.with_suffix(".json").read_text())
    nh.Ensemble.load(path, lives.models(life)).save(tmp_path / "again.nc")
    for each in (path, tmp_path / "again.nc"):
        now = lives.facts(nh.Ensemble.load(each, lives.models(life)))
        for part in ("history", "summary"):
            old = pd.DataFrame(then[part])
            pd.testing.assert_frame_equal(pd.DataFrame(now[part])[old.columns], old, rtol=1e-9)
        for name, shares in then["strength"].items():
            np.testing.assert_allclose(now["strength"][name], shares)
        np.testing.assert_allclose(now["score"], then["score"], atol=0.02)


@pytest.mark.parametrize(("number", "life"), SAVED_LIVES)
def test_a_file_of_each_format_goes_on_as_a_fresh_start_would(number, life):
    ensemble = nh.Ensemble.load(lives.FOLDER / f"format_{number}_{life}.nc", lives.models(life))
    with refused(ensemble, "already seen"):
        ensemble.update(lives.SECOND)
    ensemble.add("late", lives.line(lives.LATER, "x", "z"), design=lives.LATER).update(lives.LATER)
    if life == "tilted":
        truths = {"slope": exact_score(lives.ROWS, "x")}
    elif life == "functions":
        wholes = {"centred": lives.centred(lives.ROWS), "lagged": lives.lagged(lives.ROWS)}
        truths = {name: nh.log_evidence(x, random_seed=1).value for name, x in wholes.items()}
    else:
        wholes = {"towns": lives.by_town(lives.ROWS), "mixture": lives.mixture(lives.ROWS)}
        truths = {name: nh.log_evidence(x, random_seed=1).value for name, x in wholes.items()}
    for name, truth in truths.items():
        assert ensemble[name].log_score == pytest.approx(truth, abs=0.15)


def test_the_table_of_a_first_format_file_has_the_columns_that_were_read(tmp_path):
    path = tmp_path / "saved.nc"
    nh.Ensemble.load(lives.FOLDER / "format_1_tilted.nc", lives.models("tilted")).save(path)
    saved = xr.load_datatree(path, engine="h5netcdf")["table"]
    np.testing.assert_array_equal(saved["x"], lives.ROWS["x"][:40])
    np.testing.assert_array_equal(saved["z"], lives.SECOND["z"])


def test_xarray_shows_the_file_as_the_documented_groups():
    tree = xr.load_datatree(lives.FOLDER / "format_2_tilted.nc", engine="h5netcdf")
    manual = (ROOT / "docs/file.md").read_text(encoding="utf-8")
    names = {*tree.attrs, *tree.children}
    names |= {n for path, x in tree.children.items() if path != "table" for n in x.data_vars}
    assert [name for name in names if f"`{name}`" not in manual] == []
    assert tree["hypotheses/name"].values.tolist() == ["slope", "new"]
    assert json.loads(tree["hypotheses/parameters"].item(1)) == ["intercept", "b_x", "b_z"]


def test_any_column_of_data_comes_back_as_it_was(tmp_path):
    rows = FIRST[:4].assign(
        **{
            "a/b": ['"\\n\0', None, "模型", "\x1b"],
            "row": pd.Categorical(list("baba"), list("bac"), ordered=True),
            "": [True, False, True, True],
            "when": pd.to_datetime(["2020-01-01", None, "2021-06-01", "2022-01-01"]),
            "there": pd.date_range("2020", periods=4, tz="Europe/Prague"),
            "id": 2**60 + np.arange(4),
        }
    )
    model = regression(rows, ["x"])
    nh.Ensemble({"line": model}, data=rows.set_axis(list("wxyz"))).save(tmp_path / "saved.nc")
    kept = nh.Ensemble.load(tmp_path / "saved.nc", {"line": model})._state.table
    pd.testing.assert_frame_equal(kept.batch(np.arange(4)).source, rows, check_dtype=False)
    assert kept.last_labels(4).tolist() == list("wxyz")
    shown = xr.load_datatree(tmp_path / "saved.nc", engine="h5netcdf")["table"]
    assert pd.Index(shown["when"]).equals(pd.Index(rows["when"]))
