"""Read each term of a Bambi formula off new rows, coded as it was for the model's own rows."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class Factor:
    """A categorical part of a term, the levels it knows, and what to do about any other."""

    component: Any
    levels: list
    fix: str = "Give it as a function of the rows, or build it on rows that include every level."

    def labels(self, rows: pd.DataFrame) -> list:
        """The level of each row."""
        if not hasattr(self.component, "call"):
            return rows[self.component.name].tolist()
        result = self.component.call.eval(rows, self.component.env)
        # C(), S() and T() wrap their values together with a contrast.
        return np.asarray(result.data if hasattr(result, "contrast") else result).tolist()

    def codes(self, rows: pd.DataFrame) -> np.ndarray:
        """The position of each row's level, or -1."""
        positions = {level: code for code, level in enumerate(self.levels)}
        return np.array([positions.get(label, -1) for label in self.labels(rows)], dtype=np.int64)


@dataclass(frozen=True, eq=False)
class Reading:
    """An array with one entry per row that a formula takes from a table."""

    name: str
    components: Sequence[Any]  # the variables and calls of formulae that it evaluates
    held: np.ndarray  # as Bambi computed it for the model's own rows
    evaluate: Callable[[pd.DataFrame], np.ndarray]
    columns: frozenset[str]
    factors: Sequence[Factor] = ()
    valid: Callable[[np.ndarray], np.ndarray] = np.isfinite
    expected: str = "It must be a finite number."


def is_whole(values: np.ndarray) -> np.ndarray:
    return np.isfinite(values) & (values == np.round(values))


def as_matrix(values: Any) -> np.ndarray:
    return np.asarray(values, dtype=float).reshape(len(values), -1)


def read_term(term: Any) -> Reading:
    """A term's columns of the design matrix."""
    return Reading(
        term.name,
        term.components,
        as_matrix(term.data),
        lambda rows: as_matrix(term.eval_new_data(rows)),
        frozenset(term.var_names),
        [Factor(part, part.levels) for part in term.components if part.kind == "categoric"],
    )


def read_groups(term: Any, table: pd.DataFrame, *, late_groups: bool) -> Reading:
    """Group codes. With `late_groups`, a Categorical's unused levels follow those in use."""
    ordered = "" if late_groups else ", ordered=True"
    fix = (
        "Give it as a function of the rows. Or before building the Bambi model, "
        "list every group, including those with no rows yet: "
        f"group by a plain column made with pd.Categorical(column, categories=all_groups{ordered})."
    )
    factors = [
        Factor(part, _declared_levels(part, table) if late_groups else part.levels, fix)
        for part in term.components
    ]

    def combine(codes: list[np.ndarray]) -> np.ndarray:
        return np.ravel_multi_index(codes, [len(factor.levels) for factor in factors])[:, None]

    used = [len(part.levels) for part in term.components]
    return Reading(
        term.name,
        term.components,
        combine(list(np.unravel_index(term.data.argmax(axis=1), used))),
        lambda rows: combine([factor.codes(rows) for factor in factors]),
        frozenset(term.var_names),
        factors,
    )


def read_response(response: Any, table: pd.DataFrame) -> tuple[Reading, list | None]:
    """The outcome in column 0 (then the censoring status, if any), and the labels of its codes."""
    term = response.term
    (component,) = term.components
    if response.categorical:
        return _read_labels(response, table)
    width = 2 if response.is_censored else 1

    def evaluate(rows: pd.DataFrame) -> np.ndarray:
        if term.kind == "proportion":  # whose eval_new_data gives only the trials
            return as_matrix(component.call.eval(rows, component.env).successes)
        return as_matrix(term.eval_new_data(rows))[:, :width]

    held = as_matrix(response.data)[:, :width]
    return Reading(term.name, [component], held, evaluate, frozenset(term.var_names)), None


def read_argument(term: Any, position: int, keyword: str, held: np.ndarray) -> Reading | None:
    """An argument of the call on a formula's left, such as the `n` of ``p(y, n)``, if given."""
    (component,) = term.components
    call = component.call
    argument = call.args[position] if position < len(call.args) else call.kwargs.get(keyword)
    if argument is None or getattr(argument, "value", 0) is None:
        return None
    alone = type(component)(type(call)("I", [argument], {}))

    def evaluate(rows: pd.DataFrame) -> np.ndarray:
        return as_matrix(np.broadcast_to(argument.eval(rows, component.env), len(rows)))

    return Reading(str(argument), [], as_matrix(held), evaluate, frozenset(alone.var_names))


def _read_labels(response: Any, table: pd.DataFrame) -> tuple[Reading, list]:
    (component,) = response.term.components
    success = getattr(component, "reference", None)
    if success is None:
        levels = component.levels
        # The family knows which code each level gets, so ask it about one row of each.
        one_of_each = copy.copy(response)
        one_of_each.term = copy.copy(response.term)
        one_of_each.term.data = component.contrast_matrix.matrix
        codes = np.asarray(one_of_each.data)
    else:
        levels = list(dict.fromkeys([*_declared_levels(component, table), success]))
        codes = np.array([int(level == success) for level in levels])

    labels = []
    for code in range(max(codes.max(), 1) + 1):
        matches = [level for level, its in zip(levels, codes, strict=True) if its == code]
        labels.append(matches[0] if len(matches) == 1 else f"not {levels[codes.argmax()]}")
    factor = Factor(component, levels)
    reading = Reading(
        response.term.name,
        [component],
        as_matrix(response.data),
        lambda rows: as_matrix(codes[factor.codes(rows)]),
        frozenset(response.term.var_names),
        [factor],
    )
    return reading, labels


def _declared_levels(component: Any, table: pd.DataFrame) -> list:
    """Bambi's levels, then the unused ones that it drops from an unordered Categorical."""
    if hasattr(component, "call"):
        return component.levels
    declared = getattr(table[component.name].dtype, "categories", [])
    return list(dict.fromkeys([*component.levels, *declared]))
