"""One life cycle that every supported kind of model goes through."""

from functools import partial

import numpy as np
import pymc as pm
import pytest
from scipy.special import entr, logsumexp

import pymc_newhyp as nh
from tests.known import CASES, ConjugateRegression
from tests.known.kinds import KINDS, galaxy_mixture, galaxy_rows
from tests.known.life_cycle import assert_agree

every_kind = pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)


def start(models):
    return nh.Ensemble(models, progressbar=False, random_seed=1)


def split(table, *cuts):
    """Consecutive batches, as mappings of arrays since an outcome may be a vector."""
    columns = {name: np.split(np.asarray(table[name]), cuts) for name in table}
    return [{name: parts[i] for name, parts in columns.items()} for i in range(len(cuts) + 1)]


def snapshot(model):
    return {
        "variables": {name: id(variable) for name, variable in model.named_vars.items()},
        "data": {container.name: container.get_value() for container in model.data_vars},
        "coords": dict(model.coords),
        "lengths": {dim: length.get_value() for dim, length in model.dim_lengths.items()},
        "initvals": {rv.name: value for rv, value in model.rvs_to_initial_values.items()},
    }


def assert_scores_and_predicts(ens, kind, rows):
    scores = ens.score(rows)
    assert scores.shape == (len(rows[kind.outcomes[0]]),)
    assert np.isfinite(scores).all()

    inputs = {name: values for name, values in rows.items() if name not in kind.outcomes}
    # Without inputs, only the outcomes can say how many rows to predict.
    predict = partial(ens.predict, inputs or rows, draws=200, random_seed=3)
    if not kind.can_draw:
        with pytest.raises(nh.NewhypError):
            predict()
        return
    predictions = predict()["posterior_predictive"].data_vars.values()
    shapes = [
        (draws.sizes["chain"] * draws.sizes["draw"], *draws.shape[2:]) for draws in predictions
    ]
    assert sorted(shapes) == sorted((200, *rows[name].shape) for name in kind.outcomes)
    assert all(np.isfinite(draws).all() for draws in predictions)


@every_kind
def test_as_a_starting_model(kind):
    table = kind.rows()
    size = len(table[kind.outcomes[0]])
    first, *batches = split(table, size // 3, size // 3 + 1, size // 3 + 6, 3 * size // 4)
    model = kind.build(first)
    untouched = snapshot(model)

    ens = start({"model": model})
    assert_scores_and_predicts(ens, kind, batches[1])
    for batch in batches:
        ens.update(batch)

    streamed, at_once = ens["model"], nh.log_evidence(kind.build(table), random_seed=2)
    assert streamed.rows_scored == size
    assert_agree(streamed.log_score, at_once.value, streamed.log_score_se, at_once.se)
    np.testing.assert_equal(snapshot(model), untouched)


@every_kind
def test_as_a_tilted_newcomer(kind):
    table = kind.rows()
    size = len(table[kind.outcomes[0]])
    cuts = size // 3, size // 2, 3 * size // 4 - 1, 3 * size // 4
    first, second, third, single_row, last = split(table, *cuts)
    ens = start({"one": kind.rivals[0](first), "two": kind.rivals[1](first)}).update(second)
    old_weights = ens.weights.copy()
    model = kind.build(third)
    untouched = snapshot(model)

    ens.add("new", model)
    entry_weight = 1 / (1 + np.exp(entr(old_weights).sum()))
    expected = {**(old_weights * (1 - entry_weight)), "new": entry_weight}
    assert ens.weights.to_dict() == pytest.approx(expected)
    assert ens["new"].rows_scored == 0
    assert ens["new"].strength.sum() == pytest.approx(1)
    assert_scores_and_predicts(ens, kind, third)

    update_by_bayes_rule(ens, third)
    row_score = ens.score(single_row).item()
    errors = [ens[name].log_score_se for name in expected]
    assert_agree(update_by_bayes_rule(ens, single_row), row_score, max(errors), max(errors))
    update_by_bayes_rule(ens, last)
    assert ens["new"].rows_scored == size - size // 2
    np.testing.assert_equal(snapshot(model), untouched)


def update_by_bayes_rule(ens, batch):
    """Update, check the weights against the log scores, and return the ensemble's own score."""
    names = ens.log_weights.index
    joint = ens.log_weights - [ens[name].log_score for name in names]
    ens.update(batch)
    joint += [ens[name].log_score for name in names]
    assert np.isfinite(joint).all()
    np.testing.assert_allclose(ens.log_weights[names], joint - logsumexp(joint), atol=1e-6)
    return logsumexp(joint)


def test_replaying_galaxies_with_one_more_component_gives_the_bayes_factor():
    table = galaxy_rows()
    first, rest = split(table, 50)
    ens = start({"two": galaxy_mixture(first, components=2)})
    ens.add("three", galaxy_mixture(first, components=3), replay=True).update(rest)

    two, three = (
        nh.log_evidence(galaxy_mixture(table, components=k), random_seed=2) for k in (2, 3)
    )
    log_odds = ens.log_weights["three"] - ens.log_weights["two"]
    errors = two.se, three.se, ens["two"].log_score_se, ens["three"].log_score_se
    assert_agree(log_odds, three.value - two.value, *errors)


def sample(model, sampler="nuts", draws=300):
    options = {"chains": 2, "cores": 1, "progressbar": False, "random_seed": 4}
    with model:
        if sampler == "smc":
            return pm.sample_smc(draws, compute_convergence_checks=False, **options)
        step = {"nuts": pm.NUTS, "metropolis": pm.Metropolis, "slice": pm.Slice}[sampler]()
        return pm.sample(draws, tune=300, step=step, compute_convergence_checks=False, **options)


def assert_streams_to_the_truth(ens, case, rows, seen):
    for count in (seen, seen + 1, len(rows)):
        ens.update(rows.iloc[ens["model"].rows_scored : count])
        truth = case.log_evidence(rows.head(count))
        assert_agree(ens["model"].log_score, truth, ens["model"].log_score_se)


@pytest.mark.parametrize(
    ("sampler", "draws"), [("nuts", 300), ("metropolis", 3000), ("slice", 5), ("smc", 200)]
)
def test_starting_from_the_draws_of_any_sampler(sampler, draws):
    case = CASES["regression_2"]
    rows = case.rows().head(60)
    model = case.build(rows.head(40))
    ens = start({"model": nh.Hypothesis(model, idata=sample(model, sampler, draws))})
    assert_streams_to_the_truth(ens, case, rows, 40)


@pytest.mark.parametrize(
    "source",
    [ConjugateRegression(2, seed=1), ConjugateRegression(2, prior_sd=0.01), ConjugateRegression(3)],
    ids=["other_rows", "other_prior", "other_shape"],
)
def test_foreign_draws_are_refused_or_give_the_right_number(source):
    case = CASES["regression_2"]
    rows = case.rows().head(60)
    idata = sample(source.build(source.rows().head(40)), "slice")
    try:
        ens = start({"model": nh.Hypothesis(case.build(rows.head(40)), idata=idata)})
    except nh.NewhypError as error:
        assert "idata" in str(error) or "draws" in str(error)
    else:
        assert_streams_to_the_truth(ens, case, rows, 40)
