"""Each row counts `forgetting` times as much as the next, however the rows arrive."""

from itertools import pairwise

import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import pymc_newhyp as nh
from tests import lines
from tests.known.integrals import integrate_line, with_intercept
from tests.lines import FIRST, ROWS, SECOND, baked, line, pair, start


def row_scores(rows, *names):
    """Each row's exact log score, given those before it."""
    design = with_intercept(rows, *names)
    factor = np.linalg.cholesky(lines.PRIOR_SD**2 * design @ design.T + np.eye(len(rows)))
    return stats.norm.logpdf(np.linalg.solve(factor, rows["y"])) - np.log(np.diag(factor))


def discounted(scores, forgetting):
    return scores @ forgetting ** np.arange(len(scores))[::-1]


def log_odds(ens):
    return ens.log_weights.diff().iloc[-1]


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.sets(st.integers(0, 119), max_size=4), st.sampled_from([0.5, 0.9, 0.99, 0.9999]))
def test_the_weights_do_not_depend_on_the_batches(cuts, forgetting):
    cuts = [*sorted(cuts), 120]
    ens = pair(ROWS[: cuts[0]], forgetting=forgetting, prior={"flat": 9, "slope": 1})
    for first, last in pairwise(cuts):
        ens.update(ROWS[first:last])
    gains = np.r_[-np.log(9), row_scores(ROWS, "x") - row_scores(ROWS)]
    assert log_odds(ens) == pytest.approx(discounted(gains, forgetting), abs=0.06)
    assert ens["slope"].log_score == pytest.approx(row_scores(ROWS, "x").sum(), abs=0.05)


def test_given_weights_stand_for_the_starting_rows():
    ens = pair(forgetting=0.9, weights={"flat": 1, "slope": 4})
    assert log_odds(ens) == pytest.approx(np.log(4))
    gains = (row_scores(ROWS, "x") - row_scores(ROWS))[40:80]
    assert log_odds(ens.update(SECOND)) == pytest.approx(
        discounted(np.r_[np.log(4), gains], 0.9), abs=0.05
    )


def test_a_newcomers_first_rows_are_forgotten_one_by_one():
    ens = start({"old": line(FIRST)}, forgetting=0.95).add("new", line(SECOND, "x"), strength=0)
    gains = row_scores(SECOND, "x") - row_scores(ROWS)[40:80]
    assert log_odds(ens.update(SECOND)) == pytest.approx(discounted(gains, 0.95), abs=0.06)


def test_a_mode_that_takes_over_within_a_batch_is_scored_from_then_on():
    y = np.random.default_rng(0).normal([0] * 20 + [9] * 60)
    with pm.Model() as wide:
        pm.Normal("y", 0, 20, observed=y[:20])
    with pm.Model() as robust:
        parts = [pm.Normal.dist(pm.Normal("level", 0, 20)), pm.Normal.dist(0, 20)]
        pm.Mixture("y", [0.9, 0.1], parts, observed=y[:20])

    def evidence(count):
        def log_joint(level):
            seen = y[:count, None]
            rows = 0.9 * stats.norm.pdf(seen, level) + 0.1 * stats.norm.pdf(seen, 0, 20)
            return stats.norm.logpdf(level, 0, 20) + np.log(rows).sum(axis=0)

        return integrate_line(log_joint, -100, 100, 4000)

    gains = np.diff([evidence(count) for count in range(81)]) - stats.norm.logpdf(y, 0, 20)
    ens = start({"wide": wide, "robust": robust}, forgetting=0.97).update({"y": y[20:]})
    assert log_odds(ens) == pytest.approx(discounted(gains, 0.97), abs=0.1)


def test_a_model_tied_to_its_rows_cannot_forget_them():
    with pytest.raises(nh.NewhypError, match="'baked'.*`forgetting`.*baked in"):
        start({"baked": baked(FIRST, "x")}, forgetting=0.9)
