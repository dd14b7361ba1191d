"""Write a file whole or not at all."""

import os
import shutil
import uuid
from pathlib import Path
from typing import Any

from pymc_newhyp.errors import NewhypError


def read_path(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise NewhypError(f"`path` must be a string or a Path, not a {type(path).__name__}.")
    return Path(path).expanduser()


def write_atomically(path: Path, content: bytes | memoryview) -> None:
    """A crash or a full disk leaves what was at `path`."""
    try:
        _write_and_rename(path.resolve(), content)
    except OSError as error:
        raise NewhypError(
            f"Could not write {str(path)!r}: {error.strerror or error}. Any earlier file there is "
            "unchanged. Choose a file in a folder that exists, is writable and has room."
        ) from error


def _write_and_rename(target: Path, content: bytes | memoryview) -> None:
    if target.exists() and not target.is_file():
        raise OSError("it is not a regular file")
    partial = target.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
