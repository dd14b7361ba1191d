"""One life cycle for a hypothesis that is a function of the rows."""

import time

import numpy as np

import pymc_newhyp as nh

AHEAD = 3


def assert_agree(first, second, *standard_errors):
    # The ceiling keeps an inflated standard error from excusing a wrong value.
    assert all(0 <= se <= 0.1 for se in standard_errors)
    gap = abs(first - second)
    assert gap <= 4 * np.linalg.norm(standard_errors) + 0.02, f"{first} against {second}"


def live_through(example, path):
    """Start, join as its own rival, update, predict, score, save and load. Returns the seconds."""
    table, seconds = example.table(), {}
    start, stop = 2 * len(table) // 3, len(table) - AHEAD
    first, future = table[:start], table[stop:]

    def timed(stage, job, *arguments, **options):
        began = time.perf_counter()
        result = job(*arguments, **options)
        seconds[stage] = time.perf_counter() - began
        return result

    options = {"outcome": example.outcome, "progressbar": False, "random_seed": 1}
    ens = timed("start", nh.Ensemble, {"old": example.build}, first, **options)
    at_start = ens["old"]
    timed("add", ens.add, "new", example.build)
    ens.update(table[start : start + 1]).update(table[start + 1 : stop])
    old, new = ens["old"], ens["new"]
    assert new.rows_scored == stop - start == old.rows_scored - at_start.rows_scored
    errors = old.log_score_se, at_start.log_score_se, new.log_score_se
    assert_agree(new.log_score, old.log_score - at_start.log_score, *errors)

    fresh = evidence_of(ens.remove("new"), table[:stop], example.outcome)
    assert_agree(old.log_score, fresh.value, old.log_score_se, fresh.se)

    inputs = future.drop(columns=example.outcome)
    predicted = timed("predict", ens.predict, inputs, draws=400)["posterior_predictive"]
    (draws,) = predicted.data_vars.values()
    assert draws.shape == (1, 400, AHEAD) and np.isfinite(draws).all()
    low, high = np.quantile(draws[0], [0, 1], axis=0)
    assert np.mean((low <= future[example.outcome]) & (future[example.outcome] <= high)) > 0.5
    scores = timed("score", ens.score, future)
    assert scores.shape == (AHEAD,) and np.isfinite(scores).all()

    ens.save(path)
    loaded = timed("load", nh.Ensemble.load, path, {"old": example.build}, progressbar=False)
    ens.update(future[:1])
    assert abs(loaded.update(future[:1])["old"].log_score - ens["old"].log_score) < 1e-6
    return seconds


def evidence_of(ens, rows, outcome):
    """By the route of plain models, which shares none of the reading of a function."""
    model = ens["old"].model
    fitted = ens._state.member("old").model
    roles = dict.fromkeys((x.name for x in model.potentials), "likelihood")
    found = nh.log_evidence(nh.Hypothesis(model, potentials=roles), random_seed=2)
    value, se = found.value, found.se
    if fitted.prior.potentials and not fitted.labels:
        inputs = nh.log_evidence(without_outcome(model, fitted), random_seed=3)
        value, se = value - inputs.value, np.hypot(se, inputs.se)
    if not fitted.outcomes[0].discrete:
        scored = rows[outcome].to_numpy(float)[-ens["old"].rows_scored :]
        value += np.sum(fitted.scales[outcome].log_slope(scored, np.log) + 0 * scored)
    return nh.evidence.Evidence(value, se)


def without_outcome(model, fitted):
    copy = object.__new__(type(model))
    vars(copy).update(vars(model))
    copy.observed_RVs = [x for x in model.observed_RVs if x.name not in fitted.placement.cells]
    return copy
