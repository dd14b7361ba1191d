"""Rows that would reach a model with another meaning than it was built on, by every way in."""

import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_newhyp as nh
from tests.lines import FIRST, ROWS, SECOND, THIRD, exact_score, line, pair, refused, start

RAW = ROWS.assign(x=ROWS["x"] + 3)
WAYS_IN = {
    "update": lambda ens, rows: ens.update(rows),
    "update_by_row": lambda ens, rows: [ens.update(rows[i : i + 1]) for i in range(len(rows))],
    "score": lambda ens, rows: ens.score(rows),
    "surprise": lambda ens, rows: ens.surprise(rows),
    "predict": lambda ens, rows: ens.predict(rows.drop(columns="y")),
    "forecast": lambda ens, rows: ens.forecast(rows),
    "design": lambda ens, rows: ens.add("new", line(rows), design=rows),
}
every_way_in = pytest.mark.parametrize("way_in", WAYS_IN.values(), ids=WAYS_IN)
BY_OWN_ROWS = {
    "centred": lambda x, own: x - own.mean(),
    "standardised": lambda x, own: (x - own.mean()) / own.std(),
    "scaled": lambda x, own: x / own.std(ddof=0) / 2,
    "min_max": lambda x, own: (x - own.min()) / np.ptp(own),
}


@every_way_in
@pytest.mark.parametrize("change", BY_OWN_ROWS.values(), ids=BY_OWN_ROWS)
def test_raw_rows_are_refused_by_a_column_that_was_rescaled(change, way_in):
    raw = RAW.assign(x=10 * RAW["x"])
    ens = start({"a": line(FIRST.assign(x=change(raw["x"], raw["x"][:40])), "x")})
    with pytest.raises(nh.NewhypError, match="'a'.*'x' seems to have been.*prepare.*data="):
        way_in(ens, raw[40:])


@pytest.mark.parametrize("change", BY_OWN_ROWS.values(), ids=BY_OWN_ROWS)
def test_rows_that_are_rescaled_by_the_same_numbers_are_taken(change):
    rows = RAW.assign(x=change(RAW["x"], RAW["x"][:40]))
    ens = start({"a": line(rows[:40], "x")}).update(rows[40:41]).update(rows[41:])
    assert ens["a"].log_score == pytest.approx(exact_score(rows, "x"), abs=0.03)


@pytest.mark.parametrize(
    "later",
    [
        lambda x: x[40:] - x[40:].mean(),
        # A mean of 0.1 shifts too little to show, but measurements have fewer digits.
        lambda x: x[40:],
    ],
    ids=["centred_afresh", "raw"],
)
def test_a_small_shift_shows_in_other_ways(later):
    x = (ROWS["x"] + 0.1).round(2)
    ens = start({"a": line(FIRST.assign(x=x[:40] - x[:40].mean() + 1e-12), "x")})
    with refused(ens, "'x' seems to have been centred"):
        ens.update(ROWS[40:].assign(x=later(x)))


def test_a_centred_count_of_time_takes_no_raw_time_but_a_design_takes_its_range():
    ens = start({"a": line(FIRST.assign(x=np.arange(40) - 19.5), "x")})
    with refused(ens, "centred"):
        ens.update(SECOND.assign(x=np.arange(40, 80)))
    design = start({"a": line(FIRST.assign(x=np.linspace(-2, 2, 40)), "x")})
    assert design.predict({"x": [1.5, 2.0, 2.5]})["posterior_predictive"].sizes["row"] == 3


def test_bambi_and_particles_have_the_same_guard():
    centred = FIRST.assign(x=FIRST["x"] - FIRST["x"].mean())
    for taker in (
        start({"a": bambi.Model("y ~ x", centred)}),
        nh.ParticleEnsemble(line(centred, "x")),
    ):
        with pytest.raises(nh.NewhypError, match="'x' seems to have been centred"):
            taker.update(RAW[40:])


@pytest.mark.parametrize("settled_by", ["data", "prepare", "add"])
def test_a_drifting_column_has_a_way_through(settled_by):
    rows = ROWS.assign(x=ROWS["x"] - FIRST["x"].mean() + 4 * (ROWS.index >= 40))
    model = line(rows[:40], "x")
    if settled_by == "prepare":
        model = nh.Hypothesis(model, prepare=lambda batch: {"x": batch["x"]})
    ens = start({"a": model}, data=rows[:40] if settled_by == "data" else None)
    if settled_by == "add":
        ens.add("b", line(rows[:40], "x", "z"), data=rows[:40], replay=True)
    assert ens.update(rows[40:])["a"].log_score == pytest.approx(exact_score(rows, "x"), abs=0.03)


@every_way_in
@pytest.mark.parametrize("change", [np.log, lambda x: x - 0.01, lambda x: x[::-1]])
def test_with_data_any_transform_is_refused_once_other_rows_come(change, way_in):
    held = RAW[:40].assign(x=change(RAW["x"].to_numpy()[:40]))
    ens = start({"a": line(held, "x")}, data=RAW[:40])
    assert ens["a"].log_score == pytest.approx(exact_score(held, "x"), abs=0.03)
    with refused(ens, "'a'.*'x' holds other values than the table.*row 0.*prepare"):
        way_in(ens, RAW[40:])


def test_with_data_a_prepare_must_give_the_rows_held():
    doubled = FIRST.assign(x=2 * FIRST["x"])
    right, wrong = (
        start(
            {"a": nh.Hypothesis(line(doubled, "x"), prepare=lambda b, k=k: {"x": k * b["x"]})},
            data=FIRST,
        )
        for k in (2, 3)
    )
    assert right.update(SECOND)["a"].rows_scored == 80
    with refused(wrong, "what its `prepare` makes of the table"):
        wrong.update(SECOND)


BY_THE_BATCH = {
    "centred": lambda rows: rows["x"] - rows["x"].mean(),
    "minimum": lambda rows: rows["x"] - rows["x"].min(),
    "factorised": lambda rows: pd.factorize(rows["group"])[0],
    "sorted_codes": lambda rows: np.unique(rows["group"], return_inverse=True)[1],
    "number_codes": lambda rows: pd.factorize(rows["z"] // 9)[0],
    "category_order": lambda rows: pd.factorize(rows["kind"])[0],
}
GROUPED = SECOND.assign(
    group="b",
    kind=pd.Categorical(["b"] * 40, list("abc")),
    blank=pd.Categorical([None] * 40),
    last=pd.Timestamp.max,
)


@every_way_in
@pytest.mark.parametrize("code", BY_THE_BATCH.values(), ids=BY_THE_BATCH)
def test_a_prepare_that_depends_on_the_batch_is_refused(code, way_in):
    ens = start({"a": nh.Hypothesis(line(FIRST, "x"), prepare=lambda b: {"x": code(b)})})
    with refused(ens, "'a'.*share a batch"):
        way_in(ens, GROUPED)


@pytest.mark.parametrize(
    "code",
    [
        lambda rows: rows["group"].map({"a": 0, "b": 1}),
        lambda rows: [{"a": 0, "b": 1}[label] for label in rows["group"]],
        lambda rows: rows["kind"].cat.codes,
        lambda rows: np.sqrt(rows["x"] * 0 + 1),
    ],
)
def test_a_prepare_with_fixed_levels_is_taken(code):
    ens = start({"a": nh.Hypothesis(line(FIRST, "x"), prepare=lambda b: {"x": code(b)})})
    expected = exact_score(pd.concat([FIRST, SECOND.assign(x=1.0)]), "x")
    score = ens.update(GROUPED[:1]).update(GROUPED[1:])["a"].log_score
    assert score == pytest.approx(expected, abs=0.03)


@pytest.mark.parametrize("held", [slice(None), slice(40, None), slice(40, 80)])
@pytest.mark.parametrize("name", ["y", "x", "z"])
def test_a_newcomer_that_holds_the_stream_transformed_is_refused(name, held):
    model = line(ROWS.assign(**{name: np.exp(ROWS[name] / 2)})[held], "x", "z")
    with pytest.raises(
        nh.NewhypError, match=f"'new'.*(transform of '{name}'|'{name}' holds other)"
    ):
        pair().add("new", model).update(SECOND).update(THIRD)


@every_way_in
def test_one_number_in_a_container_takes_no_other_from_a_column(way_in):
    ens = start({"a": line(FIRST, "x", container=lambda rows, name: pm.Data(name, 7.0))})
    with refused(ens, "'x' holds one value"):
        way_in(ens, SECOND.assign(x=30.0))
    assert ens.update(SECOND.assign(x=7.0))["a"].rows_scored == 80


def matrix(rows, dims):
    with pm.Model(coords={"term": ["x", "z"]}) as model:
        design = pm.Data("X", rows[["x", "z"]].to_numpy(), dims=dims)
        mean = pm.Normal("intercept", 0, 3) + design @ pm.Normal("b", 0, 3, dims="term")
        pm.Normal("y", mean, 1, observed=rows["y"].to_numpy())
    return model


@pytest.mark.parametrize("dims", [("row", "term"), None])
def test_a_matrixs_columns_go_by_their_labels(dims):
    ens = start({"a": matrix(FIRST, dims)})
    with refused(ens, r"'X' has the columns \['x', 'w'\]"):
        ens.update({"X": SECOND[["x", "z"]].set_axis(["x", "w"], axis=1), "y": SECOND["y"]})
    ens.update({"X": SECOND[["z", "y", "x"]], "y": SECOND["y"]})
    ens.update({"X": THIRD[["z", "x"]].to_xarray().to_dataarray().T, "y": THIRD["y"]})
    assert ens["a"].log_score == pytest.approx(exact_score(ROWS, "x", "z"), abs=0.03)


def test_with_data_a_matrix_is_made_of_the_columns_that_its_coords_name():
    ens = start({"a": matrix(FIRST, ("row", "term"))}, data=FIRST).update(ROWS[40:])
    assert ens["a"].log_score == pytest.approx(exact_score(ROWS, "x", "z"), abs=0.03)
    doubled = start({"a": matrix(FIRST.assign(z=2 * FIRST["z"]), None)}, data=FIRST)
    with refused(doubled, "'X' holds other values"):
        doubled.update(SECOND)


def test_standardised_rows_may_come_one_by_one():
    for seed in range(10):
        x = np.random.default_rng(seed).normal(50, 10, 140).round(seed % 3)
        x = (x - x[:40].mean()) / (x[:40].std() if seed % 2 else 1)
        ens = start({"a": line(FIRST.assign(x=x[:40]), "x")})
        assert all(np.isfinite(ens.score({"x": [value], "y": [0.0]})) for value in x[40:])


def test_codes_of_a_categorical_must_not_move_between_batches():
    def grouped(rows, labels):
        return rows.assign(group=pd.Categorical(np.resize(list(labels), len(rows))))

    def prepare(batch):
        return {"x": batch["group"].cat.codes}

    first = grouped(FIRST, "abc")
    model = nh.Hypothesis(line(first.assign(**prepare(first)), "x"), prepare=prepare)
    ens = start({"a": model}, data=first)
    for way_in in WAYS_IN.values():
        with refused(ens, "same levels in every batch"):
            way_in(ens, grouped(SECOND, "bc"))
    assert ens.update(grouped(SECOND, "ab"))["a"].rows_scored == 80


@pytest.mark.parametrize("zone", [None, "UTC"])
def test_days_since_the_batchs_first_are_refused_on_one_row(zone):
    def prepare(batch):
        return {"x": (batch["day"] - batch["day"].min()).dt.days}

    ens = start({"a": nh.Hypothesis(line(FIRST, "x"), prepare=prepare)})
    with refused(ens, "share a batch"):
        ens.update(SECOND[:1].assign(day=pd.Timestamp("2020-01-01", tz=zone)))


ODD_ROWS = ROWS.assign(tags=[["a"] * (i % 3) for i in range(120)]).set_axis(range(1900, 2020))
ODD_READINGS = {
    "eval": lambda rows: rows.eval("x * z"),
    "index": lambda rows: (rows.index - 1950) / 50,
    "lenient": lambda rows: rows.filter(items=["x", "z"]).sum(axis=1),
    "position": lambda rows: rows.iloc[:, 1],
    "lists": lambda rows: rows["tags"].map(len),
}


@pytest.mark.parametrize("data", [None, ODD_ROWS[:40]], ids=["without_data", "with_data"])
@pytest.mark.parametrize("reading", ODD_READINGS.values(), ids=ODD_READINGS)
def test_a_prepare_may_read_anything_of_the_users_table(reading, data):
    rows = ODD_ROWS.assign(u=reading(ODD_ROWS))
    model = nh.Hypothesis(line(rows[:40], "u"), prepare=lambda batch: {"u": reading(batch)})
    ens = start({"slope": line(FIRST, "x"), "first": model}, data=data)
    ens.add("replayed", model, data=data, replay=True).update(ODD_ROWS[40:])
    for name in ("first", "replayed"):
        assert ens[name].log_score == pytest.approx(exact_score(rows, "u"), abs=0.03)


def test_a_removed_model_takes_its_version_of_a_column_with_it():
    models = {"tenth": line(FIRST.assign(x=FIRST["x"] / 10), "x"), "raw": line(FIRST, "x")}
    ens = start(models).remove("tenth").add("late", line(FIRST, "x", "z"), replay=True)
    ens.update(SECOND)
    assert ens["raw"].log_score == pytest.approx(exact_score(ROWS[:80], "x"), abs=0.03)
    assert ens["late"].log_score == pytest.approx(exact_score(ROWS[:80], "x", "z"), abs=0.03)
