"""Run a user's `prepare` on a table, and check that it treats each row by itself."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.models.binding import MissingColumn, Table
from pymc_newhyp.models.compiled import Compiled
from pymc_newhyp.rows import Rows


@dataclass(frozen=True)
class Preparation:
    """A model's `prepare`, if any, and the columns that it is known to read outcomes from."""

    function: Callable[[Any], Mapping[str, Any]] | None
    compiled: Compiled
    raw_outcomes: Sequence[str] = ()

    def values(self, table: Table, rows: slice = slice(None)) -> Mapping[str, Any]:
        """Container values for some `rows` of the table."""
        if self.function is None:
            return {}
        try:
            # A copy, in case `prepare` writes to the table it is given.
            prepared = self.function(table.take(rows))
        except KeyError as error:
            raise MissingColumn(
                f"its `prepare` looks up {error}, and does not find it. If that is a column, add "
                "it to the rows."
            ) from error
        except (ValueError, TypeError, AttributeError, IndexError) as error:
            raise NewhypError(f"its `prepare` failed on these rows: {error!r}.") from error
        if not isinstance(prepared, Mapping | pd.DataFrame):
            raise NewhypError("its `prepare` must return a mapping from container names to values.")
        return prepared

    def inputs(self, table: Table) -> Mapping[str, Any]:
        """Container values for a table that may have no outcomes."""
        if blank := [n for n in self.raw_outcomes if n in table.source and table.is_blank(n)]:
            table = table.without(blank)
        try:
            return self.values(table)
        except NewhypError as error:
            # `prepare` may read the outcome. Stand-ins serve if only the outcome depends on them.
            column = _name_looked_up(error.__cause__)
            if not isinstance(column, str) or column in table.source:
                raise
            try:
                first, second = (self.inputs(table.filled(column, v)) for v in (1, 2))
            except NewhypError:
                raise error from error.__cause__
            moved = {name for name in first if not np.array_equal(first[name], second[name])}
            outcomes = {name for o in self.compiled.outcomes for name in (o.name, o.column)}
            if moved.isdisjoint(self.compiled.inputs) and outcomes & {column, *moved}:
                return first
            raise

    def check_by_row(self, table: Table, prepared: Mapping[str, Any], rows: Rows) -> None:
        """Refuse a `prepare` that centres, scales or codes each batch by its own rows."""
        if not self.function or not 1 < rows.count == table.count:
            return
        for row in (0, rows.count - 1):
            try:
                with np.errstate(all="ignore"):
                    alone = self.values(table, slice(row, row + 1))
            except NewhypError:
                continue
            for name, values in rows.columns.items():
                if name in prepared and not _among(alone.get(name, ()), values, row):
                    raise NewhypError(
                        f"its `prepare` gives row {row} another {name!r} alone than in the batch, "
                        "so the value depends on which rows share a batch. Centre, scale and code "
                        "with fixed numbers and a fixed list of levels."
                    )


def _name_looked_up(error: BaseException | None) -> Any:
    return (
        error.args[0] if isinstance(error, KeyError) and error.args else getattr(error, "name", 0)
    )


def _among(alone: Any, values: np.ndarray, row: int) -> bool:
    """Whether `alone` is that row of `values`, up to rounding."""
    alone, own = np.ravel(pd.to_numeric(np.ravel(alone), errors="coerce")), np.ravel(values[row])
    scale = np.abs(values).max(where=np.isfinite(values), initial=0)
    return alone.shape == own.shape and np.allclose(alone, own, rtol=0, atol=1e-6 * scale)
