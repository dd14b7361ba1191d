import copy

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest

import pymc_newhyp as nh
from tests.lines import FIRST, SECOND, exact_score, line, pair, refused, start

WHOLE = (SECOND * 3).round()
MESSY = {
    "order_and_extras": WHOLE[["y", "x"]].assign(note="text", blank=np.nan),
    "index": WHOLE.set_axis(["same"] * 40),
    **{t: WHOLE.astype(t) for t in ("int8", "float32", "Int64", "Float64", "category", "object")},
    "lists": WHOLE.to_dict("list") | {"source": "lab"},
    "series": dict(WHOLE.items()),
    "column_vectors": {name: WHOLE[[name]].to_numpy() for name in WHOLE},
    "polars": pl.DataFrame(WHOLE.to_dict("list") | {"note": ["text"] * 40}),
    "arrow": pa.table(WHOLE.to_dict("list")),
    "polars_series": {name: pl.Series(WHOLE[name].to_numpy()) for name in WHOLE},
    "series_in_other_orders": {"y": WHOLE["y"], "x": WHOLE["x"][::-1]},
    "observed_name": WHOLE.rename(columns={"y": "outcome"}),
}


@pytest.fixture(scope="module")
def shared():
    return pair()


@pytest.mark.parametrize("name", MESSY)
def test_messy_tables_give_the_clean_result(shared, name):
    messy, clean = copy.copy(shared).update(MESSY[name]), copy.copy(shared).update(WHOLE)
    pd.testing.assert_frame_equal(messy.history, clean.history, check_exact=True)


def test_a_series_or_a_mapping_of_numbers_is_one_row():
    ens = pair().update(SECOND.iloc[0]).update(SECOND.iloc[1].to_dict())
    expected = exact_score(pd.concat([FIRST, SECOND[:2]]), "x")
    assert ens["slope"].log_score == pytest.approx(expected, abs=0.03)


def test_integer_containers_take_fractions_later():
    first = (FIRST * 2).round().astype(int)
    score = pair(first).update(SECOND)["slope"].log_score
    assert score == pytest.approx(exact_score(pd.concat([first, SECOND]), "x"), abs=0.03)


@pytest.mark.parametrize("batch", [SECOND[:0], {}, {"x": [], "y": [], "source": "lab"}])
def test_an_empty_batch_does_nothing(shared, batch):
    pd.testing.assert_frame_equal(copy.copy(shared).update(batch).history, shared.history)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"y": [1.0]}, "'slope'.*no column 'x'"),
        ({"x": [1.0], "y": [1.0, 2.0]}, "'slope'.*unequal"),
        ({"x": [1, np.nan], "y": [1, 2]}, "'slope'.*'x'.*row 1"),
        ({"x": [1, 2], "y": [1, np.inf]}, "'flat'.*'y'.*row 1"),
        ({"x": [1, None], "y": [1, 2]}, "'x'.*row 1"),
        ({"x": pd.array([1, None], "Int64"), "y": [1, 2]}, "'x'.*row 1"),
        ({"x": np.ma.array([1, 2], mask=[0, 1]), "y": [1, 2]}, "'x'.*row 1"),
        ({"x": [1, "n/a"], "y": [1, 2]}, "'x' has 'n/a' in row 1"),
        ({"x": pd.to_datetime(["2020-01-01"]), "y": [1]}, "'x'.*numbers"),
        (SECOND[["x", "x", "y"]], "two columns named 'x'"),
        (np.zeros((2, 2)), "DataFrame"),
        (pl.LazyFrame({"x": [1.0], "y": [1.0]}), "Collect"),
        (pl.DataFrame({"x": [1, None], "y": [1, 2]}), "'x'.*row 1"),
        ({"y": SECOND["y"], "x": SECOND["x"].set_axis(range(1, 41))}, "'x' has another index"),
        ({"y": SECOND["y"], "x": SECOND["x"][::-1], "z": np.ones(40)}, "'x' has another index"),
    ],
)
def test_bad_batches_are_refused_by_column_and_row(shared, batch, message):
    with refused(shared, message):
        shared.update(batch)


def test_models_and_batches_stay_as_they_were_and_apart():
    def prepare(batch):
        batch["x"] *= 2
        return batch

    model, batch = line(FIRST.assign(x=2 * FIRST["x"]), "x"), SECOND.copy()
    ens = start({"a": nh.Hypothesis(model, prepare=prepare)}).update(batch[:20])
    pd.testing.assert_frame_equal(batch, SECOND)
    np.testing.assert_array_equal(model["y"].get_value(), FIRST["y"])
    pm.set_data({"x": [0.0], "y": [9.0]}, model=model)
    rows = pd.concat([FIRST, SECOND]).assign(x=lambda table: 2 * table["x"])
    score = ens.update(batch[20:].to_dict("list"))["a"].log_score
    assert score == pytest.approx(exact_score(rows, "x"), abs=0.03)


def test_prepare_may_miss_the_outcome_but_no_input():
    def prepare(batch):
        return {"x": batch["sex"] == "male", "y": batch["y"]}

    ens = start({"a": nh.Hypothesis(line(FIRST, "x"), prepare=prepare)})
    assert ens.forecast({"sex": ["male", "female"]}).draws["outcome"].shape[1] == 2
    with refused(ens, "'sex'"):
        ens.forecast({"z": [1.0]})


def test_a_prepare_that_reads_the_outcome_as_an_attribute_can_predict_without_it():
    hypothesis = nh.Hypothesis(line(FIRST, "x"), prepare=lambda rows: {"x": rows.x, "y": rows.y})
    assert list(start({"a": hypothesis}).predict(SECOND[["x"]]).children) == [
        "posterior_predictive"
    ]
