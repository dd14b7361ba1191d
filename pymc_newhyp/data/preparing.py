"""Run a user's `prepare` on a batch, and check that it treats each row by itself."""

from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from pymc_newhyp.data.batch import Batch, MissingColumn
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.data.stored import as_stored
from pymc_newhyp.errors import OR_AS_FUNCTION, NewhypError

type Prepare = Callable[[Any], Mapping[str, Any]]


def run(prepare: Prepare, rows: Any) -> Mapping[str, Any]:
    """`rows` must be a copy, in case `prepare` writes to them."""
    try:
        prepared = prepare(rows)
    except (NewhypError, MemoryError):
        raise
    except Exception as error:
        if (column := looked_up(error)) is not None:
            raise MissingColumn(
                f"its `prepare` looks up {column!r}, and does not find it. If that is a column, "
                "add it to the rows."
            ) from error
        raise NewhypError(f"its `prepare` failed on these rows: {error!r}.") from error
    if not isinstance(prepared, Mapping | pd.DataFrame):
        raise NewhypError("its `prepare` must return a mapping from container names to values.")
    return prepared


def looked_up(error: BaseException) -> Any:
    """The column that a `prepare` did not find, if that is the error."""
    if isinstance(error, AttributeError) and isinstance(error.obj, pd.DataFrame):
        return error.name
    return error.args[0] if isinstance(error, KeyError) and error.args else None


def with_stand_ins(prepare: Prepare, inputs: Collection[str], outcomes: Collection[str]) -> Prepare:
    """For rows without outcomes, which `prepare` may read. Any will do if no input moves."""

    def lenient(rows: Any) -> Mapping[str, Any]:
        try:
            return prepare(Batch(rows).take(slice(None)))
        except (KeyError, AttributeError) as error:
            column = looked_up(error)
            if not isinstance(column, str) or column in rows:
                raise
            with suppress(NewhypError):
                first, second = (run(lenient, _with(rows, column, value)) for value in (1, 2))
                moved = {name for name in first if not np.array_equal(first[name], second[name])}
                if moved.isdisjoint(inputs) and not {column, *moved}.isdisjoint(outcomes):
                    return first
            raise

    return lenient


def _with(rows: Any, name: str, value: float) -> Any:
    batch = Batch(rows)
    rows = batch.take(slice(None))
    rows[name] = np.full(batch.count, value)
    return rows


def check_by_row(prepare: Prepare, batch: Batch, made: Rows, strangers: bool) -> None:
    """Refuse a `prepare` that centres, scales or codes by the batch. It has `made` these columns.

    A row must come out the same alone, and after `strangers`: rows unlike any in the batch.
    """
    if not made.columns or not 0 < made.count == batch.count:
        return
    highest = {int(x.reshape(len(x), -1)[:, -1].argmax()) for x in made.columns.values()}
    trials = [
        (row, batch.take(slice(row, row + 1))) for row in sorted(highest)[:2] if made.count > 1
    ]
    trials += [(0, rows) for rows in (_after_strangers(batch) if strangers else ())]
    trials += [
        (row, x) for row in sorted(highest) if (x := _with_known_levels(batch, row)) is not None
    ]
    for row, company in trials:
        # It need not work on a single row, or on made-up ones.
        with suppress(Exception), np.errstate(all="ignore"):
            again = prepare(company)
            wrong = [n for n, x in made.columns.items() if not _ends_with(again.get(n, ()), x, row)]
            if wrong:
                break
    else:
        return
    raise NewhypError(
        f"its `prepare` gives row {row} another {wrong[0]!r} in other company, so the value "
        "depends on which rows share a batch. Centre, scale and code with fixed numbers and a "
        "fixed list of levels, and give a Categorical the same levels in every batch. "
        + OR_AS_FUNCTION
    )


def _with_known_levels(batch: Batch, row: int) -> Any:
    """One row with the levels that its Categoricals had before, if those were others."""
    rows = None
    for name, known in batch.known_levels.items():
        dtype = getattr(batch[name], "dtype", None) if name in batch else None
        if isinstance(dtype, pd.CategoricalDtype) and not dtype.categories.equals(known):
            places = pd.Index(as_stored(dtype.categories)).get_indexer(known)
            levels = [
                dtype.categories[i] if i >= 0 else x for i, x in zip(places, known, strict=True)
            ]
            rows = batch.take(slice(row, row + 1)) if rows is None else rows
            rows[name] = getattr(rows[name], "cat", rows[name]).set_categories(
                list(dict.fromkeys([*levels, *dtype.categories]))
            )
    return rows


def _after_strangers(batch: Batch) -> list[Any]:
    """The first row after two with other numbers, and after two with other labels."""
    results = []
    for numeric in (True, False):
        rows, changed = batch.take([0, 0, 0]), False
        for name, values in list(rows.items()):
            # A column that cannot be varied, such as a Categorical with no levels, stays.
            with suppress(Exception):
                if len(values) == 3 and (_kind(values) in "iufMm") == numeric:
                    strange, labelled = _strangers(values, numeric), isinstance(values, pd.Series)
                    rows[name] = pd.Series(strange, values.index) if labelled else strange
                    changed = True
        results += [rows] * changed
    return results


def _kind(values: Any) -> str:
    return values.dtype.kind if hasattr(values, "dtype") else np.asarray(values).dtype.kind


def _strangers(values: Any, numeric: bool) -> Any:
    if isinstance(getattr(values, "dtype", None), pd.CategoricalDtype):
        levels = values.dtype.categories
        return pd.Categorical([levels[-1], levels[0], np.asarray(values)[0]], dtype=values.dtype)
    if _kind(values) in "Mm":
        return getattr(values, "array", values) + np.array([-400, 800, 0], "timedelta64[D]")
    if numeric:
        steps = np.reshape([-1, 2, 0], (3, *[1] * (np.ndim(values) - 1)))
        return values + steps if isinstance(values, pd.DataFrame) else np.asarray(values) + steps
    first = np.asarray(values).flat[0]
    return np.array([f" {first}", f"~{first}", first], object) if isinstance(first, str) else values


def _ends_with(again: Any, values: np.ndarray, row: int) -> bool:
    """Whether the last row of `again` is that row of `values`, up to rounding."""
    last, own = np.ravel(np.atleast_1d(again)[-1:]), np.ravel(values[row])
    scale = np.abs(values).max(where=np.isfinite(values), initial=0)
    last = pd.to_numeric(last, errors="coerce")
    return last.shape == own.shape and np.allclose(last, own, rtol=0, atol=1e-6 * scale)


def columns_read(read: Callable[[Batch], Rows], batch: Batch) -> tuple[str, ...]:
    """The columns of a batch without which `read` fails, or gives other values."""
    few = Batch(batch.take(slice(8)))

    def values(rows: Batch) -> list[bytes] | None:
        with suppress(Exception):
            return [x.tobytes() for x in read(rows).columns.values()]
        return None

    def needed(names: list[str]) -> list[str]:
        if not names or values(few.without(names)) == whole:
            return []
        half = len(names) // 2
        return needed(names[:half]) + needed(names[half:]) if half else names

    whole = values(few)
    return tuple(needed([name for name in dict.fromkeys(few.source) if isinstance(name, str)]))
