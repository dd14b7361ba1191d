"""Threads that share an ensemble, and copies that share nothing."""

import copy
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

import pymc_newhyp as nh
from tests.lines import FIRST, SECOND, THIRD, exact_score, line, pair, simulate


def in_threads(call, items):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(call, items))


def test_updates_from_several_threads_lose_no_rows():
    rows = simulate(840)
    ens, cloud = pair(rows[:40]), nh.ParticleEnsemble(line(rows[:40], "x"), random_seed=1)
    batches = [rows[first : first + 40] for first in range(40, 840, 40)]
    with threadpool_limits(2):
        before = threadpool_info()
        in_threads(ens.update, batches)
        in_threads(cloud.update, batches)
        assert threadpool_info() == before
    assert ens["slope"].rows_scored == cloud.rows_seen == 840
    assert ens["slope"].log_score == pytest.approx(exact_score(rows, "x"), abs=0.05)


def test_a_growing_autoregression_loses_no_values():
    series = nh.GrowingAR()
    in_threads(series.update, np.random.default_rng(0).normal(size=(40, 2000)))
    assert len(series.log_scores) == 80_000


def test_additions_and_removals_from_several_threads_all_count():
    ens = pair()
    in_threads(lambda name: ens.add(name, line(SECOND, "x")), "abcd")
    in_threads(ens.remove, ["a", "flat"])
    assert set(ens) == {"slope", "b", "c", "d"}


def test_shallow_copies_in_several_threads_keep_their_own_rows():
    ens, tables = pair().update(SECOND), [simulate(30, seed) for seed in range(1, 9)]
    copies = in_threads(lambda rows: copy.copy(ens).update(rows), tables)
    for each, rows in zip(copies, tables, strict=True):
        np.testing.assert_array_equal(each["flat"].idata["observed_data/outcome"][80:], rows["y"])


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda x: cloudpickle.loads(cloudpickle.dumps(x))],
    ids=["deep", "pickled"],
)
def test_a_copy_goes_on_as_the_original_would(duplicate):
    ens = pair().add("new", line(SECOND, "x", "z"))
    twin = duplicate(ens).update(SECOND).add("last", line(THIRD, "x", "z"))
    assert ens["slope"].rows_scored == len(FIRST)
    ens.update(SECOND).add("last", line(THIRD, "x", "z"))
    pd.testing.assert_frame_equal(twin.history, ens.history)
    assert twin.predict(THIRD).identical(ens.predict(THIRD))
    assert twin["new"].idata.identical(ens["new"].idata)
