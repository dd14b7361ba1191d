import multiprocessing
import os
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import dask
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from rich.console import Console
from rich.progress import Progress

from pymc_newhyp import parallel
from pymc_newhyp.model import interface
from tests.lines import FIRST, SECOND, THIRD, line, pair, refused, start


def life(executor):
    ens = pair(executor=executor).update(SECOND).add("new", line(THIRD, "x", "z"))
    return ens.update(THIRD[:1]).update(THIRD[1:20]).update(THIRD[20:]).history


@pytest.fixture(scope="module")
def serial():
    return life(None)


def models_compiled():
    return interface._unpickle.cache_info().misses


def test_threads_equal_the_serial_run(serial):
    with ThreadPoolExecutor(2) as pool:
        pd.testing.assert_frame_equal(life(pool), serial, check_exact=True)


def test_a_process_equals_the_serial_run_and_compiles_each_model_once(serial):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pd.testing.assert_frame_equal(life(pool), serial, check_exact=True)
        assert pool.submit(models_compiled).result() == 3


def die_once(marker, job):
    if not marker.exists():
        marker.touch()
        os._exit(1)
    return job()


class Sabotaged(Executor):
    """Its fourth job, which is part of the first update, kills the worker that takes it."""

    def __init__(self, client, marker):
        self.executor, self.marker, self.jobs = client.get_executor(pure=False), marker, 0

    def submit(self, *job):
        self.jobs += 1
        if self.jobs == 4:
            job = die_once, self.marker, partial(*job)
        return self.executor.submit(*job)


def test_dask_equals_the_serial_run_even_if_a_worker_is_killed(serial, tmp_path):
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with LocalCluster(n_workers=1, **options) as cluster, Client(cluster) as client:
        pd.testing.assert_frame_equal(life(client), serial, check_exact=True)
        assert list(client.run(models_compiled).values()) == [3]
        history = life(Sabotaged(client, tmp_path / "killed"))
    assert (tmp_path / "killed").exists()
    pd.testing.assert_frame_equal(history, serial, check_exact=True)


def test_a_lost_job_changes_nothing(monkeypatch):
    lost = Future()
    lost.set_exception(ConnectionError("lost"))
    with ThreadPoolExecutor(1) as pool:
        ens = pair(executor=pool)
        with monkeypatch.context() as patch, refused(ens, "'flat'.*executor.*lost"):
            patch.setattr(pool, "submit", lambda *job: lost)
            ens.update(THIRD)
        pd.testing.assert_frame_equal(ens.update(SECOND).history, pair().update(SECOND).history)


class Doomed(Executor):
    def __init__(self, executor):
        self.executor, self.armed = executor, False

    def submit(self, *job):
        return self.executor.submit(*((os._exit, 1) if self.armed else job))


def test_a_dask_worker_that_keeps_dying_is_named_and_changes_nothing():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "threads_per_worker": 1}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        LocalCluster(n_workers=1, **options) as cluster,
        Client(cluster) as client,
    ):
        executor = Doomed(client.get_executor(pure=False))
        ens = start({"flat": line(FIRST)}, executor=executor)
        executor.armed = True
        with refused(ens, "'flat'.*KilledWorker"):
            ens.update(SECOND)


@pytest.mark.parametrize("wanted", [True, False])
def test_long_work_shows_a_bar_if_one_is_wanted(wanted, monkeypatch):
    bar = Progress(console=Console(force_terminal=True), disable=True)
    monkeypatch.setattr(parallel, "SECONDS_BEFORE_BAR", 0)
    monkeypatch.setattr(parallel, "create_simple_progress", lambda: bar)
    pair(progressbar=wanted)
    assert [(x.description, x.completed, x.total) for x in bar.tasks] == [
        ("Fitting", 2, 2)
    ] * wanted
