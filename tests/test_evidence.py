"""Log evidence against values known by closed form, quadrature or enumeration."""

from itertools import pairwise

import pytest

import pymc_newhyp as nh
from tests.known import CASES

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def assert_close_to_truth(value, se, truth):
    # The ceiling keeps an inflated standard error from excusing a wrong value.
    assert 0 <= se <= 0.1
    assert value == pytest.approx(truth, abs=max(0.1, 4 * se))


@every_case
def test_log_evidence_matches_the_truth(case):
    rows = case.rows()
    evidence = nh.log_evidence(case.build(rows), random_seed=1)
    assert_close_to_truth(evidence.value, evidence.se, case.log_evidence(rows))


@every_case
def test_streamed_log_score_matches_the_truth_after_every_batch(case):
    rows = case.rows()
    cuts = [len(rows) // 4, len(rows) // 4 + 1, 2 * len(rows) // 3, len(rows)]

    def assert_scored(count):
        model = ens["model"]
        assert model.rows_scored == count
        truth = case.log_evidence(rows.head(count))
        assert_close_to_truth(model.log_score, model.log_score_se, truth)

    ens = nh.Ensemble({"model": case.build(rows.head(cuts[0]))}, progressbar=False, random_seed=2)
    assert_scored(cuts[0])
    for start, stop in pairwise(cuts):
        ens.update(rows.iloc[start:stop])
        assert_scored(stop)
