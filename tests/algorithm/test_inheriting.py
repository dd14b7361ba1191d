"""The default: a newcomer inherits what the past knew, and is free about what it did not."""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats

import pymc_newhyp as nh
from tests import lines
from tests.known.additions import SEEN, SETTINGS, Study
from tests.known.integrals import with_intercept
from tests.lines import FIRST, SECOND, THIRD, baked, exact_score, line, pair, refused, start


def regression(rows, *names, family="normal"):
    with pm.Model() as model:
        eta = pm.Normal("a", 0, 10)
        for name in names:
            eta += pm.Normal(f"b_{name}", 0, 10) * pm.Data(name, rows[name])
        y = rows["y"].to_numpy()
        if family == "normal":
            pm.Normal("y", eta, pm.HalfNormal("sd", 5), observed=y)
        elif family == "robust":
            pm.StudentT("y", nu=6, mu=eta, sigma=pm.HalfNormal("sd", 5), observed=y)
        elif family == "binary":
            pm.Bernoulli("y", logit_p=eta, observed=y)
        else:
            pm.Poisson("y", pm.math.exp(eta), observed=y)
    return model


def joined(rows, seen, old, new, seed=1, **options):
    ens = start({"old": regression(rows[:seen], *old, **options)}, random_seed=seed)
    return ens.add("new", regression(rows[seen:], *new, **options))


def draws(ens, name="new"):
    return ens[name].idata["posterior"].to_dataset()


def inherited(ens, name="new"):
    return tuple(ens.summary().loc[name, ["rows_inherited", "integrated_out"]])


def exact_given_past(past, later, *names):
    belief = lines.conditioned(lines.prior_of(*names), with_intercept(past, *names), past["y"])
    scores = exact_score(later, *names), exact_score(later, *names, belief=belief)
    return special.logsumexp(scores, b=[0.001, 0.999])


@settings(max_examples=8, derandomize=True, deadline=None)
@given(st.integers(10, 60), st.integers(1, 39), st.sampled_from(["held", "data", "other model"]))
def test_with_its_inputs_known_the_score_is_that_given_the_old_rows(seen, cut, source):
    past, later = lines.ROWS[:seen], THIRD
    ens = start({"old": line(past, *(["z", "x"] if source == "other model" else ["x"]))})
    model = line(past if source == "held" else later, "x", "z")
    ens.add("new", model, data=past if source == "data" else None)
    ens.update(later[:cut]).update(later[cut:])
    assert inherited(ens) == (seen, "")
    assert ens["new"].log_score == pytest.approx(exact_given_past(past, later, "x", "z"), abs=0.05)


@pytest.mark.parametrize("build", [line, baked])
def test_leaving_out_replay_changes_only_the_entry_weight(build):
    added, replayed = (pair().add("new", build(FIRST, "x", "z"), replay=x) for x in (False, True))
    ours, theirs = draws(added)["b_z"], draws(replayed)["b_z"]
    np.testing.assert_allclose([ours.mean(), ours.std()], [theirs.mean(), theirs.std()], atol=0.01)
    pd.testing.assert_series_equal(added.compare()["elpd"], replayed.compare()["elpd"], atol=0.3)
    assert added.weights["new"] == pytest.approx(nh.extend_weights(pair().weights, "new")["new"])
    assert "replay=True" in added.summary().loc["new", "note"]
    assert "prior" in added["new"].idata.children


def test_a_large_effect_that_the_old_rows_show_is_not_shrunk():
    rows = lines.table(300, other=3.0)
    ens = start({"old": regression(rows[:200], "x")}, data=rows[:200])
    ours = draws(ens.add("new", regression(rows[200:], "x", "z")).update(rows[200:]))
    theirs = draws(start({"new": regression(rows, "x", "z")}))
    assert (abs(ours.mean() - theirs.mean()) / theirs.std()).to_dataarray().max() < 0.15


@pytest.mark.parametrize("family", ["normal", "robust", "binary", "counts"])
def test_the_past_agrees_with_brute_force(family):
    """With many rows that have both, `z` given `x` is known, and a fine grid integrates it."""
    rng = np.random.default_rng(0)
    x, own = rng.normal(size=(2, 5040))
    rows = pd.DataFrame({"x": x, "z": 0.6 * x + 0.8 * own})
    likelihood = {
        "normal": lambda eta: stats.norm(eta, 0.5),
        "robust": lambda eta: stats.t(6, eta, 0.5),
        "binary": lambda eta: stats.bernoulli(special.expit(eta)),
        "counts": lambda eta: stats.poisson(np.exp(eta)),
    }[family]
    rows["y"] = likelihood(1 + 0.3 * x + 0.5 * rows["z"]).rvs(random_state=rng)
    past, fit = rows[:40], stats.linregress(x[40:], rows["z"][40:])
    ens = joined(rows, 40, ["x"], ["x", "z"], family=family)
    posterior = ens._state.members[-1].posterior
    grid = np.linspace(-6, 6, 2001)[:, None]
    spread = np.std(rows["z"][40:] - fit.slope * x[40:])
    z = fit.intercept + fit.slope * x[:40] + spread * grid
    found, expected = [], []
    for a, b_x, b_z in [(1, 0.3, 0.5), (1, 0.6, 0.0), (0.9, 1.0, -0.7), (1.1, 0.1, 0.9)]:
        model = likelihood(a + b_x * x[:40] + b_z * z)
        density = (model.pmf if family in ("binary", "counts") else model.pdf)(past["y"])
        expected.append(np.log(np.trapezoid(density * stats.norm.pdf(grid), grid, axis=0)).sum())
        point = np.array([[a, b_x, b_z, np.log(0.5)]])[:, : posterior.model.prior.size]
        found.append(posterior.model.log_likelihood(point, posterior.tilt.past.blocks[0])[0])
    np.testing.assert_allclose(found, expected, atol=0.25)


def test_the_error_of_the_imputation_is_integrated_out_as_a_closed_form_has_it():
    """With known noise and a small effect, the old rows and the mean of `z` are jointly normal."""
    rows = lines.table(340, slope=0, other=0.3)
    past, z = rows[:300], rows["z"][300:]
    ens = start({"old": line(past)}).add("new", line(rows[300:], "z"))
    posterior, gaps = ens._state.members[-1].posterior, []
    for a, b in [(0.5, 0.0), (0.5, 0.3), (0.7, 0.3), (0.3, -0.3)]:
        covariance = (1 + b**2 * z.var()) * np.eye(300) + b**2 * z.var() / len(z)
        exact = stats.multivariate_normal(np.full(300, a + b * z.mean()), covariance)
        block = posterior.tilt.past.blocks[0]
        gaps.append(
            posterior.model.log_likelihood(np.array([[a, b]]), block) - exact.logpdf(past["y"])
        )
    assert np.abs(gaps).max() < 0.05


@pytest.mark.parametrize(("family", "effect"), [("normal", 0), ("normal", 2), ("counts", 0.5)])
def test_the_score_is_normalised_over_the_whole_ridge(family, effect):
    """Both signs of the effect count, and so do the ends where it would leave no noise."""
    rows = lines.table(230, slope=0, other=effect)
    if family == "counts":
        rows["y"] = np.random.default_rng(0).poisson(np.exp(1 + effect * rows["z"]))
    posterior = joined(rows, 200, [], ["z"], family=family)._state.members[-1].posterior
    level, reach = (0.5, rows["y"].std()) if family == "normal" else (1.0, 0.7)
    axes = [level + reach * np.linspace(-1.3, 1.3, 80), reach * np.linspace(-2.2, 2.2, 120)]
    axes += [np.log(reach) + np.linspace(-8, 0.6, 130)] * (family == "normal")
    points = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))
    cell = np.prod([axis[1] - axis[0] for axis in axes])
    exact = special.logsumexp(posterior.target(1).log_density(points)) + np.log(cell)
    assert posterior.log_normalisers[1] == pytest.approx(exact, abs=0.06)


def test_intervals_cover_a_confounder():
    covered = np.array([Study(SETTINGS[1], seed).covered() for seed in range(1000, 1008)])
    assert covered.mean(axis=0).min() >= 0.6


@pytest.mark.parametrize("setting", [SETTINGS[i] for i in (1, 3, 5, 7, 10, 12)], ids=str)
def test_a_new_effect_is_not_pulled_toward_zero(setting):
    study = Study(setting, 1000)
    ours, untilted = (draws(study.ensemble(**x)) for x in ({}, {"strength": 0}))
    for name, truth in study.new.items():
        mean, sd = (
            x.values
            for x in (ours[name].mean(["chain", "draw"]), ours[name].std(["chain", "draw"]))
        )
        assert np.all(abs(mean - truth) < 3 * sd)
        assert np.all(sd < 1.15 * untilted[name].std(["chain", "draw"]).values)


def test_a_useless_column_costs_an_old_effect_little():
    ens = Study(SETTINGS[2], 1000).ensemble()
    assert inherited(ens) == (SEEN, "z")
    assert draws(ens)["b_x"].std() < 1.3 * draws(ens, "old")["b_x"].std()


@pytest.mark.parametrize("addition", ["column", "law unknown", "law known"])
@pytest.mark.parametrize("seed", range(2))
def test_a_forecast_with_a_log_link_is_sane_at_once(addition, seed):
    rows = lines.table(230, seed)
    rows["y"] = np.random.default_rng(seed).poisson(np.exp(3 + 0.2 * rows["x"] + 0.1 * rows["z"]))
    if addition != "column":
        rows["z"] = 1.0 * (rows.index >= 200)
    data = rows[:200] if addition == "law known" else None
    ens = start({"old": regression(rows[:200], "x", family="counts")}, data=data, random_seed=seed)
    before = ens.predict(rows[200:]).posterior_predictive["y"].values.mean()
    ens.add("new", regression(rows[200:], "x", "z", family="counts"))
    assert ens.predict(rows[200:]).posterior_predictive["y"].values.mean() == pytest.approx(
        before, rel=0.1
    )


@pytest.mark.parametrize("new", [["x"], ["x", "z"]])
def test_a_newcomer_finds_a_new_level(new):
    rows = lines.table(1100)
    rows.loc[1000:, "y"] += 3
    ens = joined(rows, 1000, ["x"], new)
    ens.add("untilted", regression(rows[1000:], *new), strength=0).update(rows[1000:])
    assert draws(ens)["a"].values.mean() == pytest.approx(3.5, abs=0.3)
    assert ens["new"].log_score > ens["untilted"].log_score - 7


@pytest.mark.parametrize(
    ("family", "noise"), [("normal", 0.1), ("normal", 0.03), ("robust", 0.1), ("robust", 0.01)]
)
def test_a_newcomer_that_cuts_the_noise_gets_its_noise_right(family, noise):
    rows = lines.table(400)
    rows["y"] = rows["z"] + noise * np.random.default_rng(1).standard_t(6, 400)
    ens = joined(rows, 300, [], ["z"], family=family)
    ens.add("untilted", regression(rows[300:], "z", family=family), strength=0).update(rows[300:])
    assert draws(ens)["sd"].values.mean() == pytest.approx(
        draws(ens, "untilted")["sd"].values.mean(), rel=0.04
    )


@pytest.mark.parametrize(
    ("z", "reason"),
    [
        (np.ones(40), "the same in all"),
        (np.arange(40.0), "as time does"),
        (np.arange(5.0) % 2, "fewer than 8"),
    ],
)
def test_rows_that_cannot_show_the_new_input_get_prop_3_alone(z, reason):
    ens = start({"old": line(lines.ROWS[:80], "x")})
    ens.add("new", line(THIRD[: len(z)].assign(z=z), "x", "z"))
    assert ens["new"].strength.index.tolist() == [0, 8, 64]
    assert inherited(ens) == (0, "")
    assert all(text in ens.summary().loc["new", "note"] for text in (reason, "add(data="))


def test_a_column_that_starts_late_is_integrated_out_only_before():
    ens = pair().add("z", line(SECOND, "z")).update(SECOND).add("new", line(THIRD[:1], "x", "z"))
    exact, rest = ens._state.members[-1].posterior.tilt.past.blocks
    assert (exact.rows.count, exact.unknown, round(rest.weights.sum())) == (40, None, 40)
    assert inherited(ens) == (80, "z")


@pytest.mark.parametrize("family", ["normal", "binary"])
def test_newcomers_with_other_columns_join_one_after_the_other(family):
    """Each lacks a column that an old model reads, and has one that no other has."""
    rows = lines.table(260).assign(w=lambda t: np.cos(7 * t["z"]))
    rows = rows.assign(y=(rows["y"] > 0.5) * 1) if family == "binary" else rows
    scores = []
    for order in (["z", "w"], ["w", "z"]):
        ens = start({"old": regression(rows[:200], "x", family=family)})
        for name in order:
            ens.add(name, regression(rows[200:], name, family=family))
        scores.append(ens.update(rows[200:]).summary().loc[["z", "w"], "log_score"])
    np.testing.assert_allclose(*scores, atol=0.15)


def with_matrix(rows, prepare):
    with pm.Model() as model:
        x = pm.Data("X", prepare(rows)["X"])
        pm.Normal("outcome", x @ pm.Normal("b", 0, 3, shape=3), 1, observed=pm.Data("y", rows["y"]))
    return nh.Hypothesis(model, prepare=prepare)


@pytest.mark.parametrize(
    "prepare",
    [
        lambda t: {"X": np.c_[np.ones(len(t)), t[["x", "z"]]]},
        lambda t: {"X": np.c_[np.ones(len(t)), t.x, t.z]},
    ],
)
def test_a_prepared_matrix_inherits_as_plain_columns_do(prepare):
    models = with_matrix(SECOND, prepare), line(SECOND, "x", "z")
    scores = [pair().add("new", model).update(SECOND)["new"].log_score for model in models]
    assert scores[0] == pytest.approx(scores[1], abs=0.06)


def test_a_prepare_that_makes_something_else_of_our_copy_is_refused():
    def prepare(rows):
        return {
            "X": np.c_[np.ones(len(rows)), rows["x"], np.where(rows["kind"] == "a", 0, rows["x"])]
        }

    later = SECOND.assign(kind=np.where(SECOND["z"] > 0, "a", "b"))
    ens = pair().add("new", with_matrix(later, prepare))
    with refused(ens, "'new' inherited.*design="):
        ens.update(later)
    ens.remove("new").add("new", with_matrix(later, prepare), design=later).update(later)
    assert inherited(ens) == (40, "X")


def test_a_formula_inherits_as_plain_columns_do():
    priors = {
        "common": bmb.Prior("Normal", mu=0, sigma=3),
        "Intercept": bmb.Prior("Normal", mu=0, sigma=3),
        "sigma": 1,
    }
    model = bmb.Model("y ~ x + z", SECOND, priors=priors, center_predictors=False)
    ensembles = [pair().add("new", x).update(SECOND) for x in (model, line(SECOND, "x", "z"))]
    assert inherited(ensembles[0]) == (40, "z")
    assert ensembles[0]["new"].log_score == pytest.approx(ensembles[1]["new"].log_score, abs=0.06)


def test_old_rows_that_it_cannot_take_are_left_out():
    rows = lines.ROWS.assign(
        site=np.where(lines.ROWS.index % 4 == 0, "gone", np.where(lines.ROWS.index % 2, "a", "b"))
    )
    later = rows[80:].query("site != 'gone'")
    ens = start({"old": bmb.Model("y ~ x", rows[:80])}, data=rows[:80])
    assert inherited(ens.add("new", bmb.Model("y ~ x + site", later))) == (60, "")
    with pm.Model() as positive:
        pm.Gamma("y", 2, pm.HalfNormal("rate", 5), observed=[1.0, 2.0])
    assert inherited(ens.add("gamma", positive), "gamma") == ((rows["y"][:80] > 0).sum(), "")


def test_an_input_stays_where_the_model_is_defined():
    rows = lines.table(260).assign(z=lambda t: np.exp(t["z"]))

    with pm.Model() as model:
        mean = pm.Normal("a", 0, 3) + pm.Normal("b", 0, 3) * pm.math.log(
            pm.Data("z", rows["z"][200:])
        )
        pm.Normal("outcome", mean, 1, observed=pm.Data("y", rows["y"][200:]))
    ens = start({"old": line(rows[:200])}).add("new", model).update(rows[200:])
    assert inherited(ens) == (200, "z")
    assert abs(draws(ens)["b"].mean()) < 3 * draws(ens)["b"].std()


@pytest.mark.parametrize("family", ["normal", "binary", "counts"])
def test_the_past_is_one_potential_and_is_saved(family, tmp_path):
    rows = lines.table(160)
    rows = (
        rows
        if family == "normal"
        else rows.assign(y=(rows["y"] > 0.5) * (1 + (family == "counts") * rows.index % 9))
    )
    ens = joined(rows, 120, ["x"], ["x", "z"], family=family)
    ens.save(tmp_path / "saved.nc")
    models = {
        "old": regression(rows[:120], "x", family=family),
        "new": regression(rows[120:], "x", "z", family=family),
    }
    loaded = nh.Ensemble.load(tmp_path / "saved.nc", models)
    pd.testing.assert_frame_equal(
        loaded.update(rows[120:]).summary(), ens.update(rows[120:]).summary()
    )

    model = loaded["new"].model
    assert [potential.name for potential in model.potentials] == ["tilt"]
    # The Potential is normalised, so the model's evidence is the score of the rows that it holds.
    again = nh.log_evidence(model, random_seed=1)
    assert again.value == pytest.approx(ens["new"].log_score, abs=0.15)


@pytest.mark.parametrize("extra", [0.2, 0.4])
def test_overdispersed_counts_do_not_give_a_useless_column_an_effect(extra):
    rows = lines.table(1100)
    rng = np.random.default_rng(0)
    rows["y"] = rng.poisson(np.exp(1 + 0.3 * rows["x"] + rng.normal(0, extra, 1100)))
    ens = joined(rows, 1000, ["x"], ["x", "z"], family="counts")
    ens.add("untilted", regression(rows[1000:], "x", "z", family="counts"), strength=0).update(
        rows[1000:]
    )
    ours, theirs = (draws(ens, n)["b_z"].values for n in ("new", "untilted"))
    assert np.abs(ours).mean() < np.abs(theirs).mean() + theirs.std() / 2
