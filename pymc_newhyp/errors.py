"""The errors raised on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager

OR_AS_FUNCTION = "Or give the model as a function of the rows."


class NewhypError(Exception):
    """Base of every error raised on purpose. The message names the cause and the fix."""


class ImpossibleData(NewhypError):
    """No parameter value gives the rows a positive probability."""


class EvaluationError(NewhypError):
    """A model's graph raised an error of its own, which is this one's `__cause__`."""


@contextmanager
def evaluating(doing: str) -> Iterator[None]:
    """A graph can hold anyone's code, so an error of any type may come out of it."""
    try:
        yield
    except (NewhypError, MemoryError):
        raise
    except Exception as error:
        raise EvaluationError(
            f"{doing} raised {error!r}. If PyMC can sample the model, write that part with plain "
            "tensor operations that are defined for all parameter values."
        ) from error


@contextmanager
def about(name: str) -> Iterator[None]:
    """Put the hypothesis's name before errors from layers that do not know it."""
    try:
        yield
    except NewhypError as error:
        error.args = (f"Hypothesis {name!r}: {error}",)
        raise
