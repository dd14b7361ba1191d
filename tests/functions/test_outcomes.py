"""What a function may do with the outcome: take numbers from it, transform, censor or lag it."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import pymc_newhyp as nh
from tests.functions.test_closed_forms import assert_has_moments, paths
from tests.known.normal_functions import NOISE, NORMALS, flat, inputs, line, of_terms, ones
from tests.lines import start

ROWS = NORMALS["line"].rows(40)
POSITIVE = inputs(40).assign(y=np.random.default_rng(0).lognormal(1, 0.7, 40))


def streamed(models, rows, seen=20, **options):
    ens = start(models, data=rows[:seen], **options)
    return ens.update(rows[seen : seen + 1]).update(rows[seen + 1 :])


def normal_evidence(values, mean=0.0, spread=1.0, noise=NOISE):
    covariance = of_terms(spread * np.ones(len(values)), noise=noise)
    return stats.multivariate_normal(mean + 0 * values, covariance).logpdf(values)


def on_grid(log_likelihood, grid=np.linspace(-6, 6, 2001)):  # noqa: B008
    """The evidence under a standard normal prior."""
    terms = log_likelihood(grid[:, None]).sum(axis=1) + stats.norm.logpdf(grid)
    return special.logsumexp(terms, b=grid[1] - grid[0])


@pytest.mark.parametrize(
    "numbers",
    [
        lambda y: (y.mean(), y.std()),
        lambda y: (y.median(), y.max() - y.min()),
        lambda y: (round(y.max()), 1.0),
        lambda y: (y.iloc[-1], 1.0),
    ],
)
def test_numbers_from_the_outcome_keep_their_first_values(numbers):
    def build(rows):
        with pm.Model() as model:
            pm.Normal("y", pm.Normal("a", *numbers(rows.y)), NOISE, observed=rows.y)
        return model

    rows = ROWS.assign(y=ROWS.y / 5 + 6 * (np.arange(40) >= 20))
    expected = normal_evidence(rows.y, *numbers(rows.y[:20]))
    assert streamed({"m": build}, rows)["m"].log_score == pytest.approx(expected, abs=0.05)


def test_an_input_that_is_scaled_by_the_outcome_keeps_its_first_scale():
    rows = ROWS.assign(y=ROWS.y * np.where(np.arange(40) < 20, 1, 2))
    ens = streamed({"m": lambda rows: line(rows.assign(x=rows.x / rows.y.std()))}, rows, 15)
    expected = NORMALS["line"].log_evidence(rows.assign(x=rows.x / rows.y[:15].std()))
    assert ens["m"].log_score == pytest.approx(expected, abs=0.03)


def test_bambis_automatic_priors_keep_their_first_values():
    rows = ROWS.assign(y=ROWS.y * np.where(np.arange(40) < 20, 1, 5))
    ens = streamed({"m": lambda rows: bmb.Model("y ~ 1", rows)}, rows)
    as_model = start({"m": bmb.Model("y ~ 1", rows[:20])}).update(rows[20:])
    assert ens["m"].log_score == pytest.approx(as_model["m"].log_score, abs=0.1)


def test_models_of_y_its_log_and_its_standard_score_are_scored_on_one_scale():
    scales = {"y": lambda y: y, "log": np.log, "z": lambda y: (y - y.mean()) / y.std()}
    models = {n: lambda rows, f=f: flat(rows.assign(y=f(rows.y))) for n, f in scales.items()}
    ens, y = streamed(models, POSITIVE), POSITIVE.y
    mean, spread = y[:20].mean(), y[:20].std()
    expected = {
        "y": normal_evidence(y),
        "log": normal_evidence(np.log(y)) - np.log(y).sum(),
        "z": normal_evidence(y, mean, spread, spread * NOISE),
    }
    assert ens.summary()["log_score"].to_dict() == pytest.approx(expected, abs=0.05)
    logs = np.log(paths(ens, POSITIVE[:1]))
    assert (logs.mean(), logs.std()) == pytest.approx((np.log(y).mean(), NOISE), abs=0.06)
    with pytest.raises(nh.NewhypError, match="different scales"):
        ens.average("a")


def test_lags_of_a_standardised_outcome_keep_its_first_scale():
    def dropping(rows):
        z = ((rows.y - rows.y.mean()) / rows.y.std()).to_numpy()
        with pm.Model() as model:
            pm.Normal("z", pm.Normal("a") + 0.8 * z[:-1], NOISE, observed=z[1:])
        return model

    rows = NORMALS["lagged"].rows(40)
    z = ((rows.y - rows.y[:20].mean()) / rows.y[:20].std()).to_numpy()
    expected = normal_evidence(z[1:] - 0.8 * z[:-1]) - 39 * np.log(rows.y[:20].std())
    assert streamed({"m": dropping}, rows)["m"].log_score == pytest.approx(expected, abs=0.05)


def with_lag(rows, make=lambda y: y.shift(2)):
    rows = rows.assign(lag=make(rows.y)).dropna()
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a") + 0.5 * rows.lag.to_numpy(), NOISE, observed=rows.y)
    return model


def test_rows_that_a_lag_drops_count_for_no_hypothesis():
    rows, level = NORMALS["lagged"].rows(), NORMALS["local_level"]
    with pm.Model() as plain:
        pm.Normal("y", pm.Normal("a"), NOISE, observed=rows.y[:20])
    ens = streamed({"lag": with_lag, "flat": flat, "level": level.build, "plain": plain}, rows)
    y = rows.y.to_numpy()
    given_two = normal_evidence(y) - normal_evidence(y[:2])
    expected = {"lag": normal_evidence(y[2:] - 0.5 * y[:-2]), "flat": given_two, "plain": given_two}
    expected["level"] = level.log_evidence(rows) - level.log_evidence(rows[:2])
    assert ens.summary()["log_score"].to_dict() == pytest.approx(expected, abs=0.1)
    assert set(ens.summary()["rows_scored"]) == {28}

    replayed = start({"flat": flat}, data=rows).add("lag", with_lag, replay=True)
    odds = replayed.log_weights["lag"] - replayed.log_weights["flat"]
    assert odds == pytest.approx(expected["lag"] - given_two, abs=0.05)


@pytest.mark.parametrize(
    "make",
    [
        lambda y: y.rolling(3).mean().shift(),
        lambda y: y.diff().shift(),
        lambda y: np.abs(y).shift(),
        lambda y: (y > 0).astype(float).shift(),
    ],
)
def test_lags_are_fed_forward_along_each_path(make):
    rows, rng = NORMALS["lagged"].rows(26), np.random.default_rng(0)
    rows["y"] -= rows.y[:20].median()
    ens = start({"m": lambda rows: with_lag(rows, make)}, data=rows[:20])
    levels = ens["m"].idata["posterior"]["a"].to_numpy().ravel()
    by_hand = pd.DataFrame(np.tile(rows.y.to_numpy()[:, None], len(levels)))
    for now in range(20, 26):
        by_hand.loc[now] = rng.normal(levels + 0.5 * make(by_hand).loc[now], NOISE)
    later = by_hand[20:].to_numpy()
    assert_has_moments(paths(ens, inputs(26)[20:]), later.mean(axis=1), np.cov(later))


def test_garch_forecasts_its_variance_by_the_recursion():
    def build(rows):
        with pm.Model() as model:
            pm.GARCH11("y", 0.2, 0.3, 0.5, 1.0, observed=rows.y)
        return model

    rows, variances = ROWS[["y"]][:20], [1.0]
    for y in rows.y:
        variances.append(0.2 + 0.3 * y**2 + 0.5 * variances[-1])
    ens = streamed({"m": build}, rows, 10)
    assert ens["m"].log_score == pytest.approx(
        stats.norm.logpdf(rows.y, 0, np.sqrt(variances[:-1])).sum()
    )
    expected = 1 + (variances[-1] - 1) * 0.8 ** np.arange(5)
    draws = paths(ens, inputs(25)[20:], draws=20_000)
    np.testing.assert_allclose(draws.var(axis=0), expected, rtol=0.08)


CENSORED = inputs(40).assign(y=np.random.default_rng(1).normal(0.5, NOISE, 40).clip(max=1))
CENSORED["stopped"] = CENSORED.y == 1


def by_potential(rows, mask=lambda rows: rows.stopped):
    stopped = mask(rows).to_numpy()
    with pm.Model() as model:
        mean = pm.Normal("a")
        pm.Normal("y", mean, NOISE, observed=rows.y[~stopped])
        pm.Potential("tail", pm.logcdf(pm.Normal.dist(-mean, NOISE), -rows.y[stopped].to_numpy()))
    return model


def by_count(rows):
    with pm.Model() as model:
        mean = pm.Normal("a")
        pm.Normal("y", mean, NOISE, observed=rows.y[rows.y < 1])
        pm.Potential("tail", (rows.y >= 1).sum() * pm.logcdf(pm.Normal.dist(-mean, NOISE), -1))
    return model


def by_bounds(rows):
    with pm.Model() as model:
        upper = np.where(rows.stopped, rows.y, np.inf)
        pm.Censored("y", pm.Normal.dist(pm.Normal("a"), NOISE), None, upper, observed=rows.y)
    return model


def by_limit(rows):
    with pm.Model() as model:
        pm.Censored("y", pm.Normal.dist(pm.Normal("a"), NOISE), None, 1, observed=rows.y)
    return model


def test_censoring_is_the_same_however_it_is_written():
    models = {"potential": by_potential, "count": by_count, "bounds": by_bounds, "limit": by_limit}
    models["threshold"] = lambda rows: by_potential(rows, lambda rows: rows.y >= 1)
    ens, y = streamed(models, CENSORED), CENSORED.y.to_numpy()
    expected = on_grid(
        lambda a: np.where(y < 1, stats.norm.logpdf(y, a, NOISE), stats.norm.logsf(1, a, NOISE))
    )
    np.testing.assert_allclose(ens.summary()["log_score"], expected, atol=0.05)
    draws = paths(ens.remove("limit"), inputs(42)[40:])
    assert draws.std() == pytest.approx(NOISE, rel=0.06)
    with pytest.raises(nh.NewhypError, match="mass"):
        ens.add("uncensored", flat)


@pytest.mark.parametrize("write", [by_potential, by_bounds, by_limit])
def test_a_censored_row_has_no_jacobian(write):
    rows = CENSORED.assign(y=np.exp(CENSORED.y))
    ens = streamed({"m": lambda rows: write(rows.assign(y=np.log(rows.y)))}, rows)
    on_logs = streamed({"m": write}, CENSORED)["m"].log_score
    assert ens["m"].log_score == pytest.approx(
        on_logs - CENSORED.y[~CENSORED.stopped].sum(), abs=0.05
    )


def test_a_prior_that_reads_new_entries_is_fitted_afresh():
    def build(rows):
        with pm.Model() as model:
            shocks = pm.Normal("shocks", shape=len(rows))
            pm.Normal("y", pm.Normal("a", shocks.sum(), 0.5), NOISE, observed=rows.y)
        return model

    expected = normal_evidence(ROWS.y[:12], spread=np.sqrt(12.25))
    assert streamed({"m": build}, ROWS[:12], 4)["m"].log_score == pytest.approx(expected, abs=0.1)


def test_a_modelled_input_is_not_scored():
    def with_error(rows):
        with pm.Model() as model:
            true = pm.Normal("true", shape=len(rows))
            pm.Normal("z", true, 0.5, observed=rows.z)
            pm.Normal("y", pm.Normal("b") * true, NOISE, observed=rows.y)
        return model

    rows = inputs(14).assign(y=lambda rows: rows.z + np.random.default_rng(0).normal(0, NOISE, 14))
    with pytest.raises(nh.NewhypError, match="outcome="):
        start({"error": with_error, "flat": flat}, data=rows)
    ens = start({"error": with_error, "flat": flat}, data=rows[:8], outcome="y")
    ens.add("new", with_error).update(rows[8:11]).update(rows[11:])
    y, z = rows.y.to_numpy(), rows.z.to_numpy()
    first, whole = (
        on_grid(
            lambda b, n=n: stats.norm.logpdf(y[:n], 0.8 * b * z[:n], np.sqrt(NOISE**2 + 0.2 * b**2))
        )
        for n in (8, 14)
    )
    assert ens["error"].log_score == pytest.approx(whole, abs=0.1)
    assert ens["new"].log_score == pytest.approx(whole - first, abs=0.1)


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_an_imputed_input_is_integrated_out():
    def imputing(rows):
        with pm.Model() as model:
            z = pm.Normal("z", observed=rows.z)
            pm.Normal("y", pm.Normal("b") * z, NOISE, observed=rows.y)
        return model

    rows = inputs(24).assign(y=lambda rows: rows.z + np.random.default_rng(0).normal(0, NOISE, 24))
    gone, y = np.arange(24) % 5 == 4, rows.y.to_numpy()
    known = np.where(gone, 0, rows.z)
    expected = on_grid(lambda b: stats.norm.logpdf(y, b * known, np.sqrt(NOISE**2 + gone * b**2)))
    ens = streamed({"m": imputing}, rows.assign(z=rows.z.mask(gone)), 12)
    assert ens["m"].log_score == pytest.approx(expected, abs=0.1)


@pytest.mark.parametrize("outcomes", [[0, 1], [False, True], ["no", "yes"], [1, 2]], ids=str)
@pytest.mark.parametrize("sort", [False, True])
def test_a_binary_outcome_may_be_of_any_type_and_sorted(outcomes, sort):
    def build(rows):
        rows = rows.sort_values("x") if sort else rows
        with pm.Model() as model:
            logit = pm.Normal("b") * rows.z.to_numpy()
            pm.Bernoulli("flip", logit_p=logit, observed=rows.answer == outcomes[1])
        return model

    rows = inputs(40)
    z = rows.z.to_numpy()
    flips = np.random.default_rng(0).binomial(1, special.expit(3 * z))
    ens = streamed({"m": build}, rows.assign(answer=np.array(outcomes)[flips]), outcome="answer")
    expected = on_grid(lambda b: special.log_expit((2 * flips - 1) * b * z))
    assert ens["m"].log_score == pytest.approx(expected, abs=0.05)
    low, high = paths(ens, pd.DataFrame({"x": [9, 0], "z": [-9, 9]})).mean(axis=0)
    assert high - low > 0.95


def test_two_outcomes_may_be_one_matrix():
    def build(rows):
        with pm.Model() as model:
            pm.MvNormal(
                "both", pm.Normal("a", shape=2), NOISE**2 * np.eye(2), observed=rows[["y", "z"]]
            )
        return model

    ens = streamed({"m": build}, ROWS)
    expected = normal_evidence(ROWS.y) + normal_evidence(ROWS.z)
    assert ens["m"].log_score == pytest.approx(expected, abs=0.05)
    means = ens.predict(inputs(41)[["x"]][40:])["posterior_predictive"].mean()
    assert (means["y"], means["z"]) == pytest.approx((ROWS.y.mean(), ROWS.z.mean()), abs=0.15)


def test_a_function_and_a_model_with_containers_agree():
    with pm.Model() as model:
        mean = pm.Normal("a") + pm.Normal("b") * pm.Data("x", ROWS.x[:20])
        pm.Normal("likelihood", mean, NOISE, observed=ROWS.y[:20].to_numpy())
    ens = streamed({"function": line, "model": model}, ROWS)
    expected = stats.multivariate_normal(cov=of_terms(ones(ROWS), ROWS.x)).logpdf(ROWS.y)
    np.testing.assert_allclose(ens.summary()["log_score"], expected, atol=0.05)


def test_a_zero_rules_out_a_model_of_the_log():
    models = {"y": flat, "log": lambda rows: flat(rows.assign(y=np.log(rows.y)))}
    rows = POSITIVE.assign(y=POSITIVE.y.mask(np.arange(40) == 30, 0))
    ens = streamed(models, rows)
    assert ens.weights["log"] == 0 and "log of 'y', which is 0" in ens.summary().loc["log", "note"]
    with pytest.raises(nh.NewhypError, match="above zero"):
        start(models, data=rows, outcome="y")


def test_trials_that_are_summed_from_the_counts_are_an_input():
    def build(rows):
        with pm.Model() as model:
            pm.Binomial("y", rows.y + rows.misses, pm.Beta("p", 1, 1), observed=rows.y)
        return model

    rows = pd.DataFrame(np.random.default_rng(0).poisson([4, 8], (40, 2)), columns=["y", "misses"])
    ens, (hits, misses) = streamed({"m": build}, rows), rows.sum()
    choices = np.log(special.comb(rows.y + rows.misses, rows.y)).sum()
    assert ens["m"].log_score == pytest.approx(
        choices + special.betaln(hits + 1, misses + 1), abs=0.05
    )
    drawn = paths(ens, pd.DataFrame({"y": [300], "misses": [0]}))
    assert drawn.mean() == pytest.approx(300 * hits / (hits + misses), rel=0.02)
    with pytest.raises(nh.NewhypError, match="number of trials"):
        ens.predict(rows[["misses"]])


def test_a_cap_on_a_lag_that_only_the_forecast_reaches_is_not_ignored():
    rows = inputs(20).assign(y=np.linspace(0, 9, 20))

    def capped(rows):
        return with_lag(rows, lambda y: 2 * np.minimum(y.shift(), 10))

    with pytest.raises(nh.NewhypError, match="cannot be carried along a path"):
        start({"m": capped}, data=rows).predict(inputs(32)[20:])


def test_a_panel_may_be_sorted_by_unit():
    def build(rows):
        rows = rows.sort_values("unit", kind="stable")
        return with_lag(rows, lambda y: y.groupby(rows.unit).shift(fill_value=0))

    rows = ROWS.assign(unit=np.arange(40) % 4).reset_index(drop=True)
    shocks = (rows.y - 0.5 * rows.y.shift(4, fill_value=0)).to_numpy()
    expected = np.diff([normal_evidence(shocks[:stop]) for stop in range(32, 41)])
    np.testing.assert_allclose(
        start({"m": build}, data=rows[:32]).score(rows[32:]), expected, atol=0.1
    )


def test_codes_of_a_text_outcome_must_keep_their_meaning():
    def build(rows, sort):
        with pm.Model() as model:
            shares = pm.Dirichlet("shares", np.ones(3))
            pm.Categorical("way", shares, observed=pd.factorize(rows.way, sort=sort)[0])
        return model

    rows = pd.DataFrame({"way": ["car", "train"] * 10 + ["bus"] * 20})
    ens = streamed({"m": lambda rows: build(rows, False)}, rows)
    assert ens.predict(rows[:1]).posterior_predictive["way"].attrs["levels"] == [
        "car",
        "train",
        "bus",
    ]
    with pytest.raises(nh.NewhypError, match="fixed list of all its levels"):
        streamed({"m": lambda rows: build(rows, True)}, rows)
