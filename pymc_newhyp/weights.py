"""Proposition 1: the probability that a new hypothesis deserves.

The old weights `p` keep their ratios, so only their common factor is free. It is chosen to
minimise the relative entropy from the extended table to a prior guess `g`, which gives each
newcomer the odds ``g(new) / g(old) * exp(KL(p || g_old))`` against all the old hypotheses together.
"""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from pymc_newhyp.errors import NewhypError


def extend_log_weights(log_weights: np.ndarray, log_guess: np.ndarray) -> np.ndarray:
    """Prop. 1 on arrays, in logs.

    `log_weights` is normalised. `log_guess` lists the old hypotheses and then the new ones, and
    need not be normalised.
    """
    old = len(log_weights)
    alive = log_weights > -np.inf
    divergence = np.exp(log_weights[alive]) @ (log_weights[alive] - log_guess[:old][alive])
    return normalise(np.concatenate([log_weights, log_guess[old:] + divergence]))


def normalise(log_weights: np.ndarray) -> np.ndarray:
    """Shift log weights so that the weights sum to one."""
    shifted = log_weights - log_weights.max()
    return shifted - np.log(np.exp(shifted).sum())


def read_log_table(table: Any, names: Sequence[Hashable], what: str) -> np.ndarray:
    """The normalised logs of a user's table of probabilities, in the order of `names`."""
    if not isinstance(table, Mapping | pd.Series):
        raise NewhypError(f"`{what}` must map each hypothesis's name to a number.")
    given = list(table.keys())
    if len(set(given)) != len(given) or set(given) != set(names):
        raise NewhypError(f"`{what}` must name each of {list(names)} once, but names {given}.")
    values = pd.to_numeric(pd.Series([table[name] for name in names]), errors="coerce")
    numbers = values.to_numpy(dtype=float, na_value=np.nan)
    for name, number in zip(names, numbers, strict=True):
        if not 0 <= number < np.inf:
            raise NewhypError(
                f"`{what}` gives {name!r} the value {table[name]!r}. "
                "Give it a finite number that is not negative."
            )
    if not numbers.any():
        raise NewhypError(f"`{what}` must give some hypothesis a positive number.")
    with np.errstate(divide="ignore"):
        return normalise(np.log(numbers))


def read_log_guess(guess: Any, names: Sequence[Hashable], log_weights: np.ndarray) -> np.ndarray:
    """The prior guess over `names`: the hypotheses of `log_weights`, then the newcomers."""
    if guess is None:
        return np.zeros(len(names))
    log_guess = read_log_table(guess, names, "guess")
    for name, log_weight, value in zip(names, log_weights, log_guess, strict=False):
        if value == -np.inf and log_weight > -np.inf:
            raise NewhypError(
                f"`guess` rules out {name!r}, which has a positive weight. "
                "Give it a positive guess."
            )
    return log_guess


def extend_weights(
    weights: Mapping[Any, float] | pd.Series,
    new: Hashable | Iterable[Hashable],
    *,
    guess: Mapping[Any, float] | pd.Series | None = None,
) -> pd.Series:
    """Give new hypotheses their minimum-relative-entropy weights (Prop. 1).

    Parameters
    ----------
    weights : mapping
        Weight of each old hypothesis, by name. Zeros are allowed, and the sum need not be one.
    new : str or list of str
        Name of the newcomer, or of each newcomer.
    guess : mapping, optional
        Prior guess over the old and the new hypotheses. Uniform by default.

    Returns
    -------
    pandas.Series
        Weights of the old hypotheses, in their old ratios, and then of the new ones.

    Examples
    --------
    >>> extend_weights({"a": 0.5, "b": 0.5}, "c").round(3).to_dict()
    {'a': 0.333, 'b': 0.333, 'c': 0.333}
    """
    old = list(weights.keys()) if isinstance(weights, Mapping | pd.Series) else []
    log_weights = read_log_table(weights, old, "weights")
    several = isinstance(new, Iterable) and not isinstance(new, str)
    newcomers = list(new) if several else [new]  # type: ignore[arg-type]
    names = pd.Index([*old, *newcomers], name="hypothesis", tupleize_cols=False)
    if names.has_duplicates:
        raise NewhypError(
            f"The name {names[names.duplicated()][0]!r} is used twice. "
            "Give each hypothesis its own."
        )
    log_guess = read_log_guess(guess, list(names), log_weights)
    return pd.Series(np.exp(extend_log_weights(log_weights, log_guess)), names, name="weight")
