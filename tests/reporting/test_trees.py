import pickle

import arviz as az
import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pymc_newhyp as nh
from tests.lines import (
    AWKWARD_NAMES,
    exact_posterior,
    exact_weights,
    fixed,
    flat_and_line,
    regression,
    table,
)

SURVIVOR, REMOVED, RULED_OUT, SCORED, UNSCORED = AWKWARD_NAMES
SEEN = table(30)
TOWNS = ["Brno", "Linz", "Graz"]


def by_town(rows, towns=TOWNS):
    with pm.Model(coords={"town": towns, "house": rows.index}) as model:
        level = pm.Normal("level", dims="town")
        noise = pm.HalfNormal("noise")
        pm.Deterministic("variance", noise**2)
        mean = pm.Deterministic("mean", level[pm.Data("code", rows["code"], dims="house")])
        pm.Deterministic("overall", mean.mean())
        pm.Normal("y", mean, noise, observed=pm.Data("value", rows["y"]), dims="house")
    return model


def houses(count, seed=0):
    return table(count, seed).assign(code=np.arange(count) % 3).rename(index="house {}".format)


@pytest.fixture(scope="module")
def ensemble():
    return flat_and_line(SEEN)


@pytest.fixture(scope="module")
def towns():
    return nh.Ensemble({"towns": by_town(houses(300))}, random_seed=1).update(houses(60, 1))


def test_draws_are_distinct_and_follow_the_exact_posterior(ensemble):
    idata, (mean, covariance) = ensemble["line"].idata, exact_posterior(SEEN, "line")
    slope = idata.posterior["b_x"].to_numpy()
    assert slope.shape == (4, 1000)
    assert len(np.unique(slope)) == 4000
    exact = stats.norm(mean[1], np.sqrt(covariance[1, 1]))
    assert stats.kstest(slope.ravel(), exact.cdf).statistic < 0.03


def test_variables_have_the_users_names_dims_and_scale(towns):
    idata, rows = towns["towns"].idata, pd.concat([houses(300), houses(60, 1)])
    posterior = idata.posterior
    assert set(posterior.data_vars) == {"level", "noise", "variance", "mean", "overall"}
    assert list(posterior["town"]) == TOWNS
    assert posterior["mean"].dims == ("chain", "draw", "house")
    np.testing.assert_allclose(posterior["variance"], posterior["noise"] ** 2)
    means = posterior["level"].to_numpy()[..., rows["code"]]
    np.testing.assert_allclose(posterior["mean"], means)
    np.testing.assert_allclose(posterior["overall"], means.mean(axis=-1))
    np.testing.assert_array_equal(idata.observed_data["y"], rows["y"])
    normal = stats.norm(means, posterior["noise"].to_numpy()[..., None])
    np.testing.assert_allclose(idata.log_likelihood["y"], normal.logpdf(rows["y"]), rtol=1e-6)
    residuals = (idata.posterior_predictive["y"].to_numpy() - means) / normal.std()
    assert residuals.std() == pytest.approx(1, abs=0.005)


def test_the_rows_a_model_was_built_on_keep_its_labels():
    idata = nh.Ensemble({"towns": by_town(houses(12))}, draws=101, random_seed=1)["towns"].idata
    assert list(idata.observed_data["house"]) == list(houses(12).index)
    assert idata.posterior["noise"].size == 101


def positions(length):
    entry = st.integers(-length, length - 1)
    return entry | st.slices(length) | st.lists(entry, min_size=1, max_size=4)


@pytest.fixture(scope="module")
def whole(towns):
    return towns["towns"].idata.load()


@settings(max_examples=25, deadline=None, derandomize=True)
@given(chain=positions(4), draw=positions(1000), house=positions(360))
def test_a_part_read_alone_equals_that_part_of_the_whole(towns, whole, chain, draw, house):
    idata = towns["towns"].idata
    for path in ("posterior/mean", "log_likelihood/y", "posterior_predictive/y"):
        part = {"chain": chain, "draw": draw, "house": house}
        np.testing.assert_allclose(idata[path].isel(part), whole[path].isel(part), rtol=1e-12)


def test_editing_a_tree_reaches_nothing_else(ensemble):
    edited, before = ensemble["line"].idata, ensemble["line"].idata.load().copy(deep=True)
    for path in ("posterior/b_x", "log_likelihood/y", "observed_data/y"):
        edited[path].values[...] = 0
        assert not edited[path].any()
    assert ensemble["line"].idata.identical(before)


def test_a_tree_can_be_pickled_and_written(ensemble, tmp_path):
    expected = ensemble["line"].idata.load()
    assert pickle.loads(pickle.dumps(ensemble["line"].idata)).identical(expected)
    ensemble["line"].idata.to_netcdf(tmp_path / "idata.nc", engine="h5netcdf")
    assert xr.load_datatree(tmp_path / "idata.nc", engine="h5netcdf").equals(expected)


def test_arviz_takes_the_trees_as_they_are(ensemble):
    idata, average = ensemble["line"].idata, ensemble.average(["intercept", "b_x"])
    assert az.loo(idata).n_data_points == 30
    for tree in (idata, average):
        summary = az.summary(tree)
        assert list(summary.index) == ["intercept", "b_x"]
        assert summary["ess_bulk"].astype(float).min() > 3000
        assert az.plot_forest(tree).viz["figure"].item().axes
    for tree in (idata, ensemble.predict(table(20, 1))):
        assert az.plot_ppc_dist(tree).viz["figure"].item().axes[0].lines


def test_many_rows_stay_out_of_memory_and_out_of_the_posterior():
    big = nh.Ensemble({"towns": by_town(houses(6000))}, draws=20_000, random_seed=1)
    idata = big["towns"].idata
    assert "mean" not in idata.posterior
    assert idata["posterior_by_row/mean"].isel(chain=0, draw=0).to_numpy().shape == (6000,)
    assert np.isfinite(idata.log_likelihood["y"].isel(house=slice(3))).all()
    with pytest.raises(nh.NewhypError, match="Select fewer rows or draws"):
        idata.log_likelihood["y"].to_numpy()


def test_a_deterministic_with_baked_data_is_left_out_on_other_rows():
    with regression(SEEN, ["x"]) as model:
        pm.Deterministic("shifted", model["b_x"] * model["x"] + SEEN["z"].to_numpy())
    ensemble = nh.Ensemble({"line": model}, draws=100, random_seed=1)
    assert ensemble["line"].idata.posterior["shifted"].shape == (4, 25, 30)
    assert "shifted" not in ensemble.update(table(5, 1))["line"].idata.posterior


def test_a_newcomer_has_a_prior_until_it_is_scored(eventful):
    assert list(eventful[UNSCORED].idata.children) == ["prior"]
    assert list(eventful[SCORED].idata.observed_data["row"]) == list(range(40, 80))
    for tree in (eventful.average("intercept"), eventful.predict(table(2))):
        assert tree.attrs["not_yet_scored"] == [UNSCORED]


def test_a_ruled_out_hypothesis_has_no_draws(eventful):
    with pytest.raises(nh.NewhypError, match="no posterior.*No value of its parameters"):
        _ = eventful[RULED_OUT].idata


def test_a_model_without_parameters_or_rows(rowless):
    assert list(rowless["fixed"].idata.children) == ["prior"]
    idata = nh.Ensemble({"zero": fixed(SEEN, mu=0.0)})["zero"].idata
    np.testing.assert_allclose(idata.log_likelihood["y"][0, 0], stats.norm.logpdf(SEEN["y"]))


def test_several_outcomes_have_one_joint_log_likelihood():
    with pm.Model(coords={"side": ["left", "right"], "case": range(30)}) as model:
        mean = pm.Normal("mean")
        pm.Normal("y", mean, observed=SEEN["y"].to_numpy(), dims="case")
        pm.Normal("both", mean, observed=SEEN[["x", "z"]].to_numpy(), dims=("case", "side"))
    ensemble = nh.Ensemble({"all": model}, draws=100, random_seed=1)
    idata = ensemble["all"].idata
    exact = stats.norm.logpdf(SEEN, idata.posterior["mean"][0, 0].item()).sum(axis=1)
    np.testing.assert_allclose(idata.log_likelihood["joint"][0, 0], exact, rtol=1e-6)
    predicted = ensemble.predict(pd.DataFrame(index=[5])).posterior_predictive["both"]
    assert predicted.dims == ("chain", "draw", "row", "side")
    assert predicted.sel(row=5, side="right").shape == (1, 100)


def test_a_bambi_outcome_keeps_its_labels():
    rows = SEEN.assign(kind=np.array(["ash", "elm", "oak"])[np.arange(30) % 3])
    model = bambi.Model("kind ~ x", rows, family="categorical")
    ensemble = nh.Ensemble({"trees": model}, draws=200, random_seed=1)
    assert set(ensemble["trees"].idata.posterior.data_vars) == {"Intercept", "x"}
    observed = ensemble["trees"].idata.observed_data["kind"]
    assert list(np.array(observed.attrs["levels"])[observed]) == list(rows["kind"])
    for new in (rows[["x"]], rows.assign(kind=None)):
        tree = ensemble.predict(new)
        assert tree.posterior_predictive["kind"].attrs["levels"] == ["ash", "elm", "oak"]
        assert "observed_data" not in tree.children


def test_average_is_the_exact_mixture_over_those_that_have_the_variable():
    rows = SEEN.assign(x=SEEN["x"] + 2)
    tree, weights = flat_and_line(rows).average(["intercept", "b_x"]), exact_weights(rows)

    def cdf(name, position, values):
        mean, covariance = exact_posterior(rows, name)
        return stats.norm.cdf(values, mean[position], np.sqrt(covariance[position, position]))

    intercept, slope = (tree.posterior[name].to_numpy().ravel() for name in ("intercept", "b_x"))
    mixed = sum(weight * cdf(name, 0, intercept) for name, weight in weights.items())
    assert stats.kstest(mixed, "uniform").statistic < 0.03
    assert stats.kstest(cdf("line", 1, slope), "uniform").statistic < 0.03
    assert tree.inclusion_probability["intercept"] == pytest.approx(1)
    assert tree.inclusion_probability["b_x"] == pytest.approx(weights["line"], abs=0.01)


def test_average_keeps_dims_and_draws_jointly(towns):
    posterior = towns.average(["level", "noise", "variance", "mean"]).posterior
    assert list(posterior["town"]) == TOWNS
    np.testing.assert_allclose(posterior["variance"], posterior["noise"] ** 2)
    np.testing.assert_allclose(posterior["mean"][..., 1], posterior["level"].sel(town="Linz"))


@pytest.mark.parametrize("var_names", ["slope", [], None, [["b_x"]]])
def test_average_refuses_unknown_names(ensemble, var_names):
    with pytest.raises(nh.NewhypError, match=r"Choose among \['intercept', 'b_x'\]"):
        ensemble.average(var_names)


def test_average_refuses_variables_with_other_coords():
    models = {"one": by_town(houses(30)), "other": by_town(houses(30), TOWNS[::-1])}
    with pytest.raises(nh.NewhypError, match="'level' has other coords.*'other'"):
        nh.Ensemble(models, random_seed=1).average("level")
