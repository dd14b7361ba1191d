import copy
import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats
from scipy.integrate import quad
from scipy.signal import lfilter
from scipy.special import gammaln, logsumexp

from pymc_newhyp import NewhypError
from pymc_newhyp.scenarios import autoregression
from pymc_newhyp.scenarios.autoregression import METHODS, SCALES, SMOOTH, GrowingAR

SIXFOLD_ROOT = np.poly([0.8] * 6)
AR2 = [1, -1.2, 0.6]
quick = settings(max_examples=40, deadline=None, derandomize=True, database=None)
every_method = pytest.mark.parametrize("method", METHODS)


def simulate(polynomial, *shape, seed=0, dropped=0):
    noise = np.random.default_rng(seed).normal(size=(*shape[:-1], shape[-1] + dropped))
    return lfilter([1], polynomial, noise)[..., dropped:]


def assert_same(one, other, atol=0.0):
    assert_allclose(one.weights, other.weights, rtol=0, atol=atol)
    assert_allclose(one.log_scores, other.log_scores, rtol=0, atol=atol)


def admit(log_weights):
    """Prop. 1 with a uniform guess, in its entropy form."""
    newcomer = 1 / (1 + np.exp(stats.entropy(np.exp(log_weights))))
    return np.append(log_weights + np.log1p(-newcomer), np.log(newcomer))


def batch_log_evidence(series, order, first):
    """Closed-form log density of ``series[first:]``: least squares with the prior as extra rows."""
    centred = series - series[first - 1]
    rows = [[1, *centred[t - order : t][::-1], centred[t]] for t in range(first, len(series))]
    if not rows:
        return 0.0
    differences = np.zeros((order, order))
    for k in range(order):
        differences[: k + 1, k] = np.poly([1] * k)
    evidences, n = [], len(rows)
    for scale, smooth in zip(SCALES, SMOOTH, strict=True):
        sigma = scale * np.sqrt(np.mean(np.diff(series[:first]) ** 2))
        basis, mean, variance = (differences, 0.5, 3) if smooth else (np.eye(order), 0, 10)
        prior = np.zeros((order + 2, order + 2))
        prior[0, 0], prior[-1, -1] = 1 / np.sqrt(4), sigma
        prior[1:-1, 1:-1] = np.linalg.inv(basis) * sigma / np.sqrt(variance)
        prior[1:-1, -1] = mean * sigma / np.sqrt(variance)
        before = np.log(np.abs(prior.diagonal()))
        stacked = np.vstack([prior, rows] if scale > 1 else [rows, prior])
        after = np.log(np.abs(np.linalg.qr(stacked, mode="r").diagonal()))
        evidences.append(
            (before - after)[:-1].sum()
            + 3 * before[-1]
            - (3 + n) * after[-1]
            + gammaln((3 + n) / 2)
            - gammaln(3 / 2)
            - n / 2 * np.log(np.pi)
        )
    return logsumexp(evidences) - np.log(len(SCALES))


def batch_answer(series, max_order, start):
    """Final weights and total log score, when the first orders start after `start` values."""
    log_weights, total = np.full(start + 1, -np.log(start + 1)), 0.0
    times = [*range(start, max_order + 1), len(series)]
    for then, now in zip(times, times[1:], strict=False):
        for order in range(len(log_weights)):
            first = max(order, start)
            log_weights[order] += batch_log_evidence(series[:now], order, first)
            log_weights[order] -= batch_log_evidence(series[:then], order, first)
        total += logsumexp(log_weights)
        log_weights -= logsumexp(log_weights)
        if now <= max_order:
            log_weights = admit(log_weights)
    return np.exp(log_weights), total


@pytest.mark.parametrize(("method", "start"), [("fresh", 2), ("wait", 8)])
@pytest.mark.parametrize(
    "series",
    [simulate(SIXFOLD_ROOT, 150), simulate(SIXFOLD_ROOT, 2000), 50 + simulate(AR2, 20)],
    ids=["ill-conditioned", "long", "short"],
)
def test_recursion_matches_the_closed_form(series, method, start):
    weights, total = batch_answer(series, 8, start)
    ar = GrowingAR(8, method=method).update(series)
    assert_allclose(ar.weights, weights, atol=1e-7)
    assert np.isnan(ar.log_scores[:start]).all()
    assert ar.log_scores[start:].sum() == pytest.approx(total, abs=1e-6)


def paper_rule(series, max_order, sigma):
    """Each order's statistics, by eq. 13 as printed, as a coroutine over one noise scale."""
    regressors = lambda t, h: np.append(1, series[t - h : t][::-1])  # noqa: E731

    def moments(model, t):
        theta, cov, _, _ = model
        psi = regressors(t, len(theta) - 1)
        return theta @ psi, 1 + psi @ cov @ psi, cov @ psi

    def step(model, t, value):
        (theta, cov, remainder, dof), (mean, omega, gain) = model, moments(model, t)
        error = value - mean
        cov = cov - np.outer(gain, gain) / omega
        return theta + gain * error / omega, cov, remainder + error**2 / omega, dof + 1

    models = [(series[1:2], np.array([[4.0]]), sigma**2, 3)]
    for t in range(2, len(series)):
        while len(models) <= min(t, max_order):
            theta, cov, remainder, dof = models[-1]
            cov = np.pad(cov, (0, 1))
            cov[-1, -1] = 0.25 * (dof - 2) / remainder
            models.append((np.append(theta, 0), cov, remainder, dof))
            weights = yield None
            means, omegas = np.array([moments(model, t)[:2] for model in models]).T
            noises = np.array([model[2] / (model[3] - 2) for model in models])
            mean = weights @ means
            variance = weights @ (noises * omegas + means**2) - mean**2
            theta, cov, _, dof = step(models[-1], t, mean)
            models[-1] = theta, cov, variance * (dof - 2), dof
        means, omegas = np.array([moments(model, t)[:2] for model in models]).T
        remainders, dofs = np.array([model[2:] for model in models]).T
        yield stats.t.logpdf(series[t], dofs, means, np.sqrt(remainders * omegas / dofs))
        models = [step(model, t, series[t]) for model in models]


def test_paper_method_matches_the_printed_equations(monkeypatch):
    # The covariance form is accurate only at a moderate scale.
    monkeypatch.setattr(autoregression, "SCALES", np.full(len(SCALES), 0.7))
    series = simulate(AR2, 25)
    series -= series[0]
    rule = paper_rule(series, 5, 0.7 * abs(series[1]))
    log_weights, scores, message = np.zeros(1), [], None
    while len(scores) < len(series) - 2:
        densities, message = rule.send(message), None
        if densities is None:
            log_weights = admit(log_weights)
            message = np.exp(log_weights)
        else:
            scores.append(logsumexp(log_weights + densities))
            log_weights = log_weights + densities - scores[-1]
    ar = GrowingAR(5, method="paper").update(series)
    assert_allclose(ar.log_scores[2:], scores, atol=1e-8)
    assert_allclose(ar.weights, np.exp(log_weights), atol=1e-8)


@pytest.mark.parametrize("method", ["fresh", "paper"])
def test_each_order_joins_by_proposition_1(method):
    series = simulate(AR2, 8)
    for order in range(3, 9):
        old = GrowingAR(order - 1, method=method).update(series[:order]).weights
        new = GrowingAR(10, method=method).update(series[:order]).weights
        assert_allclose(new[: order + 1], np.exp(admit(np.log(old))))
        assert not new[order + 1 :].any()


def test_the_papers_experiment():
    runs = simulate(SIXFOLD_ROOT, 150, 150)
    fresh, wait = ([GrowingAR(method=m).update(run) for run in runs] for m in ("fresh", "wait"))
    score, waiting = (np.mean([ar.log_scores[15:50].sum() for ar in ars]) for ars in (fresh, wait))
    assert score > max(-76, waiting + 10)
    assert np.mean([ar.weights[6] for ar in fresh]) > 0.5


@pytest.mark.parametrize("polynomial", [[1], [1, -0.7], [1, 0.7], AR2])
def test_low_orders_are_found(polynomial):
    runs = simulate(polynomial, 60, 150, dropped=100)
    assert np.mean([GrowingAR().update(run).weights[len(polynomial) - 1] for run in runs]) > 0.8


@quick
@given(
    method=st.sampled_from(METHODS),
    seed=st.integers(0, 1000),
    scale=st.sampled_from([1e-200, 1e-6, -1.0, 1.0, 1e6, 1e200]),
    shift=st.floats(-1e6, 1e6),
)
def test_shift_and_scale_change_no_weight(method, seed, scale, shift):
    series = simulate(AR2, 60, seed=seed)
    plain = GrowingAR(method=method).update(series)
    moved = GrowingAR(method=method).update(scale * (series + shift))
    assert_allclose(moved.weights, plain.weights, atol=1e-6)
    assert_allclose(moved.log_scores, plain.log_scores - np.log(abs(scale)), atol=1e-5)


@quick
@given(
    method=st.sampled_from(METHODS),
    max_order=st.integers(0, 8),
    values=st.lists(st.integers(-3, 3) | st.just(0), max_size=30),
    cuts=st.lists(st.integers(0, 30), max_size=6),
)
def test_splitting_a_series_changes_nothing(method, max_order, values, cuts):
    split = GrowingAR(max_order, method=method)
    for part in np.split(np.array(values), sorted(cuts)):
        split.update(part)
    assert_same(split, GrowingAR(max_order, method=method).update(values))
    assert len(split.log_scores) == len(values)
    assert split.weights.sum() == pytest.approx(1)


@every_method
def test_a_constant_start_counts_as_one_value(method):
    series = np.append(0.3, simulate(AR2, 40))
    plain = GrowingAR(method=method).update(series)
    padded = GrowingAR(method=method).update([0.3] * 20 + [0.1 + 0.2]).update(series)
    assert_array_equal(padded.weights, plain.weights)
    assert_array_equal(padded.log_scores, np.append([np.nan] * 21, plain.log_scores))


def test_leading_zeros_do_not_hide_a_distant_level():
    series = np.append(np.zeros(30), 1000 + simulate([1], 300))
    ar = GrowingAR().update(series)
    assert ar.weights.idxmax() == 0
    assert_allclose(ar.predict(random_seed=0).loc[1], [1000, 998.355, 1001.645], atol=0.25)


@every_method
@pytest.mark.parametrize(
    "series",
    [
        np.concatenate([simulate(AR2, 30), np.full(3000, 2.5)]),
        np.append(0.0, np.ones(300)),
        np.arange(300.0),
        np.sin(np.arange(300) / 3),
    ],
    ids=["stuck", "step", "ramp", "sine"],
)
def test_series_without_noise_are_continued(series, method):
    ar = GrowingAR(method=method).update(series[:-1])
    assert ar.predict(random_seed=0).loc[1, "median"] == pytest.approx(series[-1], abs=0.02)
    ar.update(series[-1] + simulate(AR2, 20))
    assert np.isfinite(ar.log_scores[15:]).all()
    assert ar.weights.sum() == pytest.approx(1)


def test_the_highest_allowed_order_is_stable():
    ar = GrowingAR(100).update(simulate(AR2, 300))
    assert ar.weights.idxmax() == 2
    assert ar.log_scores[200:].mean() == pytest.approx(-stats.norm.entropy(), abs=0.25)


@every_method
def test_intervals_agree_with_the_scored_density(method):
    ar = GrowingAR(4, method=method).update(100 + 5 * simulate(AR2, 9))
    median, lower, upper = ar.predict(prob=0.8, draws=200_000, random_seed=0).loc[1]

    def density(value):
        return np.exp(copy.deepcopy(ar).update(value).log_scores[-1])

    edges = [-1e5, lower, median, upper, 1e5]
    masses = [
        quad(density, a, b, points=np.clip([0, 200], a, b), epsabs=1e-5)[0]
        for a, b in zip(edges, edges[1:], strict=False)
    ]
    assert_allclose(masses, [0.1, 0.4, 0.4, 0.1], atol=0.004)


def test_far_forecasts_approach_those_of_the_true_system():
    series = simulate(AR2, 20_000)
    noise = np.append(lfilter(AR2, [1], series), np.zeros(12))
    mean = 7 + lfilter([1], AR2, noise)[-12:]
    sd = np.sqrt(np.cumsum(lfilter([1], AR2, np.eye(12)[0]) ** 2))
    forecast = GrowingAR(5).update(7 + series).predict(12, draws=50_000, random_seed=0)
    assert list(forecast.index) == list(range(1, 13))
    for column, level in [("median", 0.5), ("lower", 0.05), ("upper", 0.95)]:
        assert_allclose(forecast[column], stats.norm.ppf(level, mean, sd), atol=0.12)


def test_explosive_paths_give_infinite_bounds():
    forecast = GrowingAR().update([1, 2, 4]).predict(1000, draws=500, random_seed=0)
    assert not forecast.isna().any(axis=None)
    assert forecast["upper"].iloc[-1] == np.inf


def test_predict_is_reproducible_and_changes_nothing():
    ar = GrowingAR(0).update(simulate(AR2, 20))
    before = pickle.dumps(ar)
    assert ar.predict(3, random_seed=1).equals(ar.predict(3, random_seed=1))
    assert pickle.dumps(ar) == before


COUNTS = [3, 5, 4, 9, 7, 2, 2, 6]


@pytest.mark.parametrize(
    "values",
    [
        tuple(COUNTS),
        [Decimal(count) for count in COUNTS],
        np.array(COUNTS, dtype=np.uint8),
        np.ma.array(COUNTS),
        pd.Series(COUNTS, index=list("hgfedcba"), dtype="Int64"),
        pd.Series(COUNTS, dtype="category"),
        pd.Series(COUNTS, dtype=object),
        pd.DataFrame({"count": COUNTS}, dtype="Float32"),
    ],
)
def test_containers_and_types_make_no_difference(values):
    assert_same(GrowingAR(3).update(values), GrowingAR(3).update(np.array(COUNTS, dtype=float)))


@pytest.mark.parametrize("seen", [0, 1, 5, 30])
@pytest.mark.parametrize(
    ("values", "message"),
    [
        ([1.0, 2.0, np.nan], "position 2 .* missing"),
        ([1.0, None], "position 1 .* missing"),
        (np.inf, "position 0 .* infinite"),
        (pd.Series([1, pd.NA], dtype="Int64"), "position 1 .* missing"),
        (np.ma.array([1, 2], mask=[False, True]), "position 1 .* missing"),
        ([1.0, 2.0, 1e30], "position 2 .* first step"),
        (["1.5", 2], "real number"),
        ([[1], [2, 3]], "real number"),
        (np.array([1j]), "real number"),
        (pd.date_range("2020", periods=3), "real number"),
        (np.ones((4, 2)), "single column"),
    ],
)
def test_bad_values_are_refused_and_change_nothing(values, message, seen):
    ar = GrowingAR().update(simulate(AR2, 30)[:seen])
    before = pickle.dumps(ar)
    with pytest.raises(NewhypError, match=message):
        ar.update(values)
    assert pickle.dumps(ar) == before


def test_an_interrupted_update_changes_nothing(monkeypatch):
    series = simulate(AR2, 30)
    ar = GrowingAR().update(series[:5])

    def interrupt(*args):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(autoregression, "extend_log_weights", interrupt)
        ar.update(series[5:])
    assert_same(ar.update(series[5:]), GrowingAR().update(series))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: GrowingAR(-1), "max_order"),
        (lambda: GrowingAR(2.5), "max_order"),
        (lambda: GrowingAR(101), "max_order"),
        (lambda: GrowingAR(method="best"), "method"),
        (lambda: GrowingAR().update([4, 4, 4]).predict(), "needs 2 values"),
        (lambda: GrowingAR(method="wait").update(COUNTS).predict(), "needs 15 values"),
        (lambda: GrowingAR().update(COUNTS).predict(0), "steps"),
        (lambda: GrowingAR().update(COUNTS).predict(10**9), "steps"),
        (lambda: GrowingAR().update(COUNTS).predict(prob=90), "prob"),
        (lambda: GrowingAR().update(COUNTS).predict(prob=0.999999), "Raise `draws`"),
    ],
)
def test_bad_requests_are_refused(call, message):
    with pytest.raises(NewhypError, match=message):
        call()


def test_only_the_scores_grow_and_a_pickle_resumes():
    series = simulate(AR2, 3000)
    short = pickle.dumps(GrowingAR().update(series[:1000]))
    long = GrowingAR().update(series)
    assert len(pickle.dumps(long)) - len(short) == 8 * 2000
    assert_same(pickle.loads(short).update(series[1000:]), long)


def test_import_leaves_the_kernels_for_later():
    name = autoregression.__name__
    code = f"import sys, {name}; print('{name}_kernels' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"
