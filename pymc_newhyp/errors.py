"""The errors raised on purpose."""

from collections.abc import Iterator
from contextlib import contextmanager


class NewhypError(Exception):
    """Base of every error raised on purpose. The message names the cause and the fix."""


class ImpossibleData(NewhypError):
    """No parameter value gives the rows a positive probability."""


@contextmanager
def about(name: str) -> Iterator[None]:
    """Put the hypothesis's name before errors from layers that do not know it."""
    try:
        yield
    except NewhypError as error:
        error.args = (f"Hypothesis {name!r}: {error}",)
        raise
