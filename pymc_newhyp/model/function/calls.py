"""Call a user's function on a table."""

from __future__ import annotations

import re
import sys
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
from pymc.distributions.censored import CensoredRV

from pymc_newhyp.data.batch import MissingColumn
from pymc_newhyp.data.preparing import looked_up
from pymc_newhyp.errors import NewhypError, evaluating
from pymc_newhyp.model.bambi.translation import Translation, translate
from pymc_newhyp.model.function.arrays import Arrays, Key, are_equal, value_of
from pymc_newhyp.model.pymc.structure import refuse_unsupported

type Function = Callable[[pd.DataFrame], Any]
# The filters are the whole process's, so threads must restore them in turn.
_WARNINGS = threading.RLock()


class AbsentColumn(MissingColumn):
    """A function has looked up these `names`, which its table lacks."""

    def __init__(self, message: str, names: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.names = names


@dataclass(frozen=True, eq=False)
class Call:
    """The `model` that a function has made of `frame`. If that was Bambi's, it has a `formula`."""

    frame: pd.DataFrame
    model: pm.Model
    formula: Translation | None

    @staticmethod
    def of(function: Function, frame: pd.DataFrame, quiet: bool = True) -> Call:
        """Its warnings are worth showing once, and not for each of many calls."""
        try:
            with _WARNINGS, warnings.catch_warnings(action="ignore" if quiet else None):
                model = function(frame.copy())
        except (NewhypError, MemoryError):
            raise
        except Exception as error:
            raise _failure(error, frame) from error
        # Whoever has a Bambi model has imported Bambi.
        is_bambi = "bambi" in sys.modules and isinstance(model, sys.modules["bambi"].Model)
        if not (is_bambi or isinstance(model, pm.Model)):
            kind = "None" if model is None else f"a {type(model).__name__}"
            raise NewhypError(
                f"its function returned {kind}. End it with `return model`, for a pm.Model or a "
                "Bambi model."
            )
        formula = translate(model) if is_bambi else None
        model = formula.model if formula else model
        refuse_unsupported(model)
        if not model.observed_RVs:
            raise NewhypError(
                "its function's model has no observed variable. Write a Potential as a "
                "pm.CustomDist, and a `gp.MarginalApprox` as a `gp.Marginal` or a `gp.HSGP`."
            )
        return Call(frame, model, formula)

    @cached_property
    def arrays(self) -> Arrays:
        with evaluating("reading the model"):
            return Arrays(self.model)

    @cached_property
    def observed(self) -> dict[str, np.ndarray]:
        values = self.model.rvs_to_values
        return {rv.name: value_of(values[rv]) for rv in self.model.observed_RVs}

    def censors(self, name: str) -> bool:
        return isinstance(self.model[name].owner.op, CensoredRV)

    def differs_from(self, other: Call, keys: Iterable[Key]) -> bool:
        """In how much it observes, or in one of these arrays."""
        ours, theirs = self.arrays, other.arrays
        sizes = [[x.shape for x in call.observed.values()] for call in (self, other)]
        return sizes[0] != sizes[1] or not all(
            key in ours and key in theirs and are_equal(ours[key].value, theirs[key].value)
            for key in keys
        )


def with_values(frame: pd.DataFrame, columns: Mapping[str, np.ndarray]) -> pd.DataFrame:
    """With each of `columns` holding the values that it has at the given rows."""
    return frame.assign(**{name: frame[name].array[rows] for name, rows in columns.items()})


def _failure(error: Exception, frame: pd.DataFrame) -> NewhypError:
    # Pandas, patsy and Bambi name some missing columns only in their messages.
    text = str(looked_up(error) or error)
    unknown = looked_up(error) is not None or "is not defined" in text
    found = re.findall(r"'([^']+)'", text) or [text]
    if unknown and (names := tuple(n for n in dict.fromkeys(found) if n not in frame.columns)):
        return AbsentColumn(
            f"its function looks up {names[0]!r}, and does not find it. If that is a column, add "
            "it to the rows, under a name that is text. If it is a level of the index, use "
            "`reset_index()`.",
            names,
        )
    return NewhypError(f"its function raised {error!r} on a table of {len(frame):,} rows.")
