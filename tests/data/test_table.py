import copy

import bambi
import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st

import pymc_newhyp as nh
from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.data.table import Table
from tests.lines import FIRST, ROWS, SECOND, THIRD, exact_score, line, pair, refused, start


def saved_table(ensemble, folder):
    ensemble.save(folder / "saved.nc")
    return xr.load_datatree(folder / "saved.nc", engine="h5netcdf")["table"]


def test_it_keeps_what_is_read_or_handed_over_and_nothing_else(tmp_path):
    rows = ROWS.assign(secret="name", site="A", unit=np.arange(120.0))
    coded = nh.Hypothesis(line(FIRST.assign(w=1.0), "w"), prepare=lambda b: {"w": b["site"] == "A"})
    ens = start({"slope": line(FIRST, "x"), "coded": coded}).update(rows[40:80])
    ens.add("new", line(THIRD, "x", "z"), design=rows[80:]).update(rows[80:])
    saved = saved_table(ens, tmp_path)
    firsts = {name: x.attrs["first_row"] for name, x in saved.data_vars.items()}
    assert firsts == {"x": 0, "y": 0, "site": 40, "index": 40, "z": 80}
    np.testing.assert_array_equal(saved["index"], range(40, 120))

    saved = saved_table(pair(data=rows[:40].drop(columns="secret")).update(rows[40:]), tmp_path)
    assert set(saved.data_vars) == {"x", "z", "y", "site", "unit", "index"}
    np.testing.assert_array_equal(saved["unit"], rows["unit"])


@pytest.mark.parametrize("data", [None, FIRST])
def test_hypotheses_read_the_tables_own_memory(data, tmp_path):
    models = {"slope": line(FIRST, "x"), "twin": line(FIRST, "x")}
    ens = start(models, data=data).update(SECOND)
    models["new"] = line(THIRD, "x", "z")
    ens.add("new", models["new"]).update(THIRD[:10]).save(tmp_path / "saved.nc")
    for each in (ens, nh.Ensemble.load(tmp_path / "saved.nc", models)):
        state = each.update(THIRD[10:])._state
        for member in state.members:
            for name, values in member.posterior.store.rows.columns.items():
                assert np.shares_memory(values, state.table.columns[name].column.values)


def test_the_users_table_may_change_afterwards():
    data = FIRST.copy()
    ens = pair(data=data)
    data.loc[:, :] = 0.0
    assert ens.update(SECOND)["slope"].log_score == pytest.approx(
        exact_score(ROWS[:80], "x"), abs=0.03
    )


def unnamed(rows, name="likelihood"):
    with pm.Model() as model:
        pm.Normal(name, pm.Normal("intercept", 0, 3), 1, observed=rows["y"].to_numpy())
    return model


@pytest.mark.parametrize(
    "options",
    [
        {"data": FIRST},
        {"data": pl.DataFrame(FIRST.to_dict("list"))},
        {"outcome": "y"},
        {"outcome": ["y"], "data": FIRST.assign(copy=FIRST["y"])},
    ],
)
def test_the_outcome_is_found_by_its_values_or_by_name(options, tmp_path):
    # "z" is another column's name.
    models = {"a": unnamed(FIRST), "b": unnamed(FIRST, "z")}
    start(models, **options).save(tmp_path / "saved.nc")
    ens = nh.Ensemble.load(tmp_path / "saved.nc", models)
    ens.add("c", unnamed(SECOND, "other")).add("d", unnamed(SECOND, "z")).update(SECOND)
    for name in "ab":
        assert ens[name].log_score == pytest.approx(exact_score(ROWS[:80]), abs=0.03)
    np.testing.assert_array_equal(ens.predict(THIRD)["observed_data/likelihood"], THIRD["y"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": FIRST.assign(copy=FIRST["y"])}, r"\['copy', 'y'\].*`outcome=`"),
        ({"data": FIRST[:39]}, "39 rows, but must be the 40"),
        ({"data": FIRST[["x", "x", "y"]]}, "one column 'x'"),
        ({"data": FIRST, "outcome": "w"}, "no such column"),
        ({"outcome": ["x", "y"]}, "one column for each"),
        ({"outcome": 3}, "name of a column"),
    ],
)
def test_an_unclear_table_is_refused(options, message):
    with pytest.raises(nh.NewhypError, match=message):
        start({"a": unnamed(FIRST)}, **options)


def test_a_wrong_outcome_takes_no_rows():
    ens = start({"a": unnamed(FIRST)}, data=FIRST, outcome="x")
    with refused(ens, "holds other values than the table"):
        ens.update(SECOND)


@pytest.mark.parametrize("order", [slice(None), slice(None, None, -1)])
def test_add_fills_in_a_column_for_the_rows_seen(order, tmp_path):
    ens = pair(data=FIRST[["x", "y"]]).update(SECOND)
    ens.add("new", bambi.Model("y ~ z", THIRD[:30]), data=ROWS[:80][order])
    assert ens.summary().loc["new", ["rows_inherited", "integrated_out"]].tolist() == [80, ""]
    np.testing.assert_array_equal(saved_table(ens.update(THIRD), tmp_path)["z"], ROWS["z"])


@pytest.mark.parametrize(
    ("data", "model", "message"),
    [
        (FIRST[::-1].reset_index(drop=True), line(SECOND, "x", "z"), "in their order.*'x'"),
        (ROWS, line(SECOND, "x", "z"), "120 rows"),
        (FIRST, line(FIRST.assign(z=2 * FIRST["z"]), "x", "z"), "'z' holds other values"),
    ],
)
def test_data_that_are_not_the_rows_seen_change_nothing(data, model, message):
    ens = pair()
    with refused(ens, message):
        ens.add("new", model, data=data)
    assert "z" not in ens._state.table.columns


def test_copies_go_their_own_ways():
    first = pair(data=FIRST.assign(site="A"))
    second = copy.deepcopy(first).update(THIRD.assign(site="C"))
    first.update(SECOND.assign(site="B"))
    for ens, rows, site in ((first, SECOND, "B"), (second, THIRD, "C")):
        assert ens._state.table.batch(np.arange(40, 80))["site"].tolist() == [site] * 40
        assert ens["slope"].log_score == pytest.approx(
            exact_score(pd.concat([FIRST, rows]), "x"), abs=0.03
        )


COLUMN = st.sampled_from([None, "int8", "Int64", "float32", "bool", "category", "object"])


@settings(max_examples=100, deadline=None, derandomize=True)
@given(st.lists(st.tuples(COLUMN, st.lists(st.integers(0, 1), min_size=1, max_size=3)), max_size=6))
def test_a_column_keeps_its_values_through_gaps_and_changes_of_type(batches):
    table, expected = Table(), []
    for dtype, values in batches:
        batch = Batch(pd.DataFrame({"x": pd.Series(values, dtype=dtype)}))
        table = table.extended(Rows({}, len(values)), batch, {"x": "x"} if dtype else {})
        expected += values if dtype else [None] * len(values)
    for row, value in enumerate(expected):
        found = table.batch(np.array([row])).source.get("x", [None])[0]
        assert pd.isna(found) if value is None else found == value
