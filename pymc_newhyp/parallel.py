"""Run one job for each hypothesis, here or on an executor, with a progress bar if it takes long."""

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from typing import Any, Self

from pymc.progress_bar import create_simple_progress
from threadpoolctl import ThreadpoolController

from pymc_newhyp.errors import NewhypError, about

SECONDS_BEFORE_BAR = 2.0


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


class _OneThread:
    """The limit is on the whole process, so the last caller to leave, of any thread, lifts it."""

    def __init__(self) -> None:
        self.lock, self.callers = threading.Lock(), 0

    def __enter__(self) -> None:
        with self.lock:
            if not self.callers:
                self.limit = _thread_pools().limit(limits=1, user_api="blas")
            self.callers += 1

    def __exit__(self, *error: Any) -> None:
        with self.lock:
            self.callers -= 1
            if not self.callers:
                self.limit.restore_original_limits()


@cache
def one_thread() -> _OneThread:
    """On our small matrices, more BLAS threads only wait for each other and change the rounding."""
    return _OneThread()


class Turn:
    """A lock by which calls that change one object take turns. A deep copy has its own."""

    def __init__(self) -> None:
        self._lock = threading.Lock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: Any) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        return Turn, ()


def _on_worker(job: Callable[[], Any]) -> Any:
    with one_thread():
        return job()


@contextmanager
def _on_executor() -> Iterator[None]:
    """Each executor has errors of its own for a worker that has died or cannot be reached."""
    try:
        yield
    except NewhypError:
        raise
    except Exception as error:
        raise NewhypError(
            f"the executor did not finish its job: {error!r}. Nothing has changed. If a worker "
            "died, check its memory and its log, and call again once the executor is running."
        ) from error


@dataclass(frozen=True)
class Runner:
    executor: Any = None
    progressbar: bool = True

    def __post_init__(self) -> None:
        usable = hasattr(self.executor, "submit") and not isinstance(self.executor, type)
        if self.executor is not None and not usable:
            raise NewhypError("`executor` must be a concurrent.futures.Executor or a Dask Client.")

    def __deepcopy__(self, memo: Any) -> Self:
        return self

    def run[T](self, title: str, jobs: Mapping[str, Callable[[], T]]) -> list[T]:
        """The result of each job, in order. An error names the hypothesis whose job raised it."""
        futures, results = {}, []
        with one_thread(), self.progress(title, len(jobs)) as advance:
            try:
                if self.executor is not None:
                    # A Dask client would take two equal jobs for one.
                    dask = hasattr(self.executor, "get_executor")
                    executor = self.executor.get_executor(pure=False) if dask else self.executor
                    for name, job in jobs.items():
                        with about(name), _on_executor():
                            futures[name] = executor.submit(_on_worker, job)
                for name, job in jobs.items():
                    with about(name), _on_executor() if futures else nullcontext():
                        results.append(futures[name].result() if futures else job())
                    advance()
            finally:
                for future in futures.values():
                    future.cancel()
        return results

    @contextmanager
    def progress(self, title: str, total: int = 1) -> Iterator[Callable[[], None]]:
        """PyMC's bar, if the work takes a while. Yields a function to call after each step."""
        done, shown = 0, list[Any]()

        def show() -> None:
            bar = create_simple_progress()
            console = getattr(bar, "console", None)
            # A log file has no use for it.
            if not console or console.is_terminal or console.is_jupyter:
                stack.enter_context(bar)
                shown.append((bar, bar.add_task(title, completed=done, total=total)))

        def advance() -> None:
            nonlocal done
            done += 1
            for bar, task in shown:
                bar.update(task, completed=done, refresh=False)

        with ExitStack() as stack:
            if self.progressbar:
                timer = threading.Timer(SECONDS_BEFORE_BAR, show)
                timer.start()
            try:
                yield advance
            finally:
                if self.progressbar:
                    timer.cancel()
                    timer.join()
            for bar, task in shown:
                bar.update(task, completed=total, refresh=False)
