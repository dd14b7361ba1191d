"""A function that cannot be scored fairly is refused by name, and changes nothing."""

import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_newhyp as nh
from tests.known.normal_functions import NOISE, NORMALS, flat, line
from tests.lines import refused, start

ROWS = NORMALS["by_site"].rows(40).assign(y=lambda rows: np.exp(rows.y / 3))


def with_x(make):
    return lambda rows: line(rows.assign(x=make(rows)))


def with_y(make):
    return lambda rows: flat(rows.assign(y=make(rows)))


def priors_on_group_means(rows):
    codes, sites = pd.factorize(rows.site)
    with pm.Model() as model:
        level = pm.Normal("level", rows.groupby("site").y.mean()[sites].to_numpy(), 0.1)
        pm.Normal("y", level[codes], NOISE, observed=rows.y)
    return model


def one_prior_on_each_group_mean(rows):
    codes, sites = pd.factorize(rows.site)
    with pm.Model() as model:
        levels = [pm.Normal(site, rows.y[rows.site == site].mean()) for site in sites]
        pm.Normal("y", pm.math.stack(levels)[codes], NOISE, observed=rows.y)
    return model


def split_by_outcome(rows):
    with pm.Model() as model:
        pm.Normal("high", pm.Normal("a"), NOISE, observed=rows.y[rows.y > 1])
        pm.Normal("low", pm.Normal("b"), NOISE, observed=rows.y[rows.y <= 1])
    return model


def own_jacobian(rows):
    with flat(rows.assign(y=np.log(rows.y))) as model:
        pm.Potential("jacobian", pm.math.constant(-np.log(rows.y).sum()))
    return model


def closed_over(rows):
    centre = rows.y.to_numpy()
    with pm.Model() as model:
        pm.CustomDist(
            "y",
            pm.Normal("a"),
            logp=lambda y, a: pm.logp(pm.Normal.dist(a + centre), y),
            observed=rows.y,
        )
    return model


def sorted_by_outcome(function):
    return lambda rows: function(rows.sort_values("y"))


def trend(rows):
    return line(rows.assign(x=np.arange(len(rows))))


MISUSES = {
    "raises": (lambda rows: 1 / 0, "ZeroDivisionError"),
    "returns None": (lambda rows: None, "returned None"),
    "returns a table": (lambda rows: rows, "returned a DataFrame"),
    "unknown column": (lambda rows: rows["dose"], "looks up 'dose'"),
    "random input": (with_x(lambda rows: np.random.default_rng().random(len(rows))), "is random"),
    "random order": (lambda rows: line(rows.sample(frac=1)), "is random"),
    "drops the last": (lambda rows: line(rows[:-1]), "drops row 19"),
    "drops by input": (lambda rows: line(rows[rows.x > 1.5]), "drops row"),
    "drops outliers": (lambda rows: line(rows[rows.y < rows.y.max()]), "drops row"),
    "outcome as input": (with_x(lambda rows: rows.y), "count twice"),
    "outcome in a few rows": (with_x(lambda rows: rows.x.where(rows.z < 1, rows.y)), "count twice"),
    "next outcome": (with_x(lambda rows: rows.y.shift(-1, fill_value=0)), "count twice"),
    "rolling mean": (with_x(lambda rows: rows.y.rolling(3, 1).mean()), "count twice"),
    "above the median": (with_x(lambda rows: 1.0 * (rows.y > rows.y.median())), "count twice"),
    "group means": (with_x(lambda rows: rows.groupby("site").y.transform("mean")), "count twice"),
    "two means": (with_x(lambda rows: rows.groupby(rows.z > 0).y.transform("mean")), "count twice"),
    "priors on group means": (priors_on_group_means, "'level' reads is made from the outcomes"),
    "a prior on each": (one_prior_on_each_group_mean, "count twice"),
    "closed over": (closed_over, "count twice"),
    "split by outcome": (split_by_outcome, "count twice"),
    "sorted walk": (sorted_by_outcome(NORMALS["drifting"].build), "sorts the rows by their"),
    "sorted trend": (sorted_by_outcome(trend), "sorts the rows by their"),
    "root": (with_y(lambda rows: np.sqrt(rows.y)), r"a \* log\(y\) \+ b"),
    "ratio": (with_y(lambda rows: rows.y / rows.se), r"a \* log\(y\) \+ b"),
    "own Jacobian": (own_jacobian, "Jacobian"),
    "empty lag": (with_x(lambda rows: rows.y.shift()), "has NaN"),
}


@pytest.mark.parametrize(("function", "cause"), MISUSES.values(), ids=MISUSES)
def test_at_the_start_and_as_a_newcomer(function, cause):
    with pytest.raises(nh.NewhypError, match=f"'bad'.*{cause}"):
        start({"flat": flat, "bad": function}, data=ROWS[:20], outcome="y")
    ens = start({"flat": flat}, data=ROWS[:20])
    with refused(ens, f"'bad'.*{cause}"):
        ens.add("bad", function)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda rows: line(rows) if len(rows) < 25 else None, "returned None"),
        (lambda rows: line(rows[-22:]), "drops the first 18"),
        (lambda rows: line(rows.drop(rows.index[24:25])), "drops row 24"),
        (with_x(lambda rows: rows.x.where(np.arange(len(rows)) < 22, rows.y)), "count twice"),
    ],
)
def test_at_an_update(function, cause):
    ens = start({"flat": flat, "bad": function}, data=ROWS[:20])
    with refused(ens, f"'bad'.*{cause}"):
        ens.update(ROWS[20:])


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize(
    "make",
    [
        lambda rows: 1.0 * (rows.y > 50),
        lambda rows: rows.x.where(rows.index < ROWS.index[20], rows.y),
    ],
)
def test_a_leak_is_refused_at_the_row_where_it_begins(make, size):
    rows = ROWS.assign(y=ROWS.y.where(np.arange(len(ROWS)) != 20, 99))
    ens = start({"flat": flat, "bad": with_x(make)}, data=rows[:18]).update(rows[18:20])
    for call in (ens.score, ens.update):
        with refused(ens, "'bad'.*count twice"):
            call(rows[20 : 20 + size])


def test_an_index_that_it_cannot_have_as_given_is_not_read():
    late = with_x(lambda rows: 1.0 * (rows.index >= 5))
    panel = ROWS.set_axis(np.arange(40) // 4)
    levels = ROWS.set_index(["site", np.arange(40)])
    by_level = with_x(lambda rows: pd.factorize(rows.index.astype(str).str[2])[0])
    for rows, function in ((panel, late), (levels, by_level)):
        assert start({"m": line}, data=rows)["m"].rows_scored == 40
        with pytest.raises(nh.NewhypError, match="reset_index"):
            start({"m": function}, data=rows)
    ens = start({"m": late}, data=ROWS[:20].set_axis(np.arange(3, 23)))
    with refused(ens, "reset_index"):
        ens.update(dict(ROWS[20:].reset_index().to_dict("list")))


def test_a_column_that_it_uses_must_come_with_each_batch():
    def of_all_numbers(rows):
        return line(rows.assign(x=rows.drop(columns="y").select_dtypes("number").sum(axis=1)))

    ens = start({"line": line, "all": of_all_numbers}, data=ROWS[:20])
    for column, cause in (("x", "looks up 'x'"), ("z", "uses one of"), ("y", "its outcome")):
        with refused(ens, cause):
            ens.update(ROWS[20:].drop(columns=column))
    ens.update(ROWS[20:].drop(columns="site"))


def test_a_forecast_must_not_depend_on_the_other_rows():
    ens = start({"ranks": with_x(lambda rows: rows.x.rank())}, data=ROWS[:20])
    with pytest.raises(nh.NewhypError, match="'ranks'.*array of shape.*its company"):
        ens.predict(ROWS[20:])


def test_rows_twice_are_refused():
    ens = start({"m": NORMALS["standardised"].build}, data=ROWS[:20]).update(ROWS[20:30])
    with refused(ens, "repeats rows"):
        ens.update(ROWS[20:30])


def test_a_density_of_the_log_is_not_compared_with_a_mass_function():
    def counts(rows):
        with pm.Model() as model:
            pm.Poisson("y", pm.Exponential("rate"), observed=rows.y)
        return model

    with pytest.raises(nh.NewhypError, match="probability mass"):
        start(
            {"counts": counts, "log": with_y(lambda r: np.log(r.y))},
            data=ROWS.assign(y=np.arange(1, 41)),
        )


def test_a_function_needs_a_table():
    with pytest.raises(nh.NewhypError, match="data="):
        start({"flat": flat})
    with pytest.raises(nh.NewhypError, match="Call it on the rows"):
        nh.log_evidence(flat)


def test_a_model_that_a_function_would_cure_says_so():
    ens = start({"baked": line(ROWS[:20])})
    with refused(ens, "function of the rows"):
        ens.update(ROWS[20:])


def test_loading_needs_the_same_function(tmp_path):
    start({"m": line}, data=ROWS[:20]).update(ROWS[20:]).save(tmp_path / "saved.nc")
    for other in (with_x(lambda rows: 2 * rows.x), flat, line(ROWS)):
        with pytest.raises(nh.NewhypError, match="first given"):
            nh.Ensemble.load(tmp_path / "saved.nc", {"m": other})


@pytest.mark.parametrize("series", [NORMALS["drifting"].build, trend])
def test_a_series_takes_only_the_next_dates(series):
    ens = start({"m": series}, data=ROWS[10:20])
    for rows in (ROWS[10:12], ROWS[25:26]):
        with pytest.raises(nh.NewhypError, match="dates do not go on"):
            ens.predict(rows)
    with refused(ens, "dates do not go on"):
        ens.update(ROWS[:10])
    assert start({"m": line}, data=ROWS[10:20]).update(ROWS[:10])["m"].rows_scored == 20
