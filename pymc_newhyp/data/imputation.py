"""How the inputs that old rows lack go with those that they have, learnt from rows with both.

Unknown numbers are normal, and unknown codes have probabilities, each around a ridge regression on
the known inputs and on the terms that the model makes of them. It has no other predictor, since the
past would credit the unknown inputs with whatever that explains and the model cannot.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

import numpy as np

from pymc_newhyp.data.rows import Block, Rows, Unknown

MIN_ROWS, MIN_DF = 8, 3
# Up to this many predictors of a kind are too few to show their variance, and count as slopes.
FEW = 10
MAX_LEVELS, MAX_NUMBERS, MAX_LEVELS_KNOWN = 20, 30, 1000
# Prior variances of a coefficient, as multiples of the residual variance, of which the evidence
# picks one for each kind of predictor. A slope is never taken to be known as zero.
SLOPE_VARIANCES = (0.25, 1.0, 4.0, 25.0, 100.0)
OTHER_VARIANCES = (1e-4, 0.01, 0.05, *SLOPE_VARIANCES)
# The least probability of a level at a row, as a share of its frequency.
LEAST_CHANCE = 0.02


class CannotShow(Exception):
    """The rows with every input cannot stand for the old ones. The message says why."""


@dataclass(frozen=True, eq=False)
class _Ridge:
    """`factor` is a root of the coefficients' covariance, in units of the residual variance."""

    coefficients: np.ndarray
    factor: np.ndarray
    residuals: np.ndarray
    df: float
    log_evidence: float


def _ridge(x: np.ndarray, gram: np.ndarray, y: np.ndarray, variances: np.ndarray) -> _Ridge:
    root = np.linalg.cholesky(gram + np.diag(1 / variances))
    factor = np.linalg.inv(root).T
    coefficients = factor @ (factor.T @ (x.T @ y))
    residuals = y - x @ coefficients
    misfit = (y * residuals).sum(axis=0).clip(1e-300)
    volume = np.log(np.diag(root)).sum() + np.log(variances).sum() / 2
    df = len(x) - len(gram) + (factor**2).sum(axis=1) @ (1 / variances)
    return _Ridge(coefficients, factor, residuals, df, -len(x) / 2 * np.log(misfit).mean() - volume)


def _best_ridge(x: np.ndarray, y: np.ndarray, kinds: np.ndarray) -> _Ridge:
    """Predictors of kind 0 are not shrunk, and those of kind 1 are slopes."""
    gram, variances = x.T @ x, np.where(kinds == 0, 1e8, np.where(kinds == 1, 1.0, 1e-4))
    best = _ridge(x, gram, y, variances)
    for kind in sorted(set(kinds) - {0}, reverse=True):
        for variance in SLOPE_VARIANCES if kind == 1 else OTHER_VARIANCES:
            trial = np.where(kinds == kind, variance, variances)
            if (fit := _ridge(x, gram, y, trial)).log_evidence > best.log_evidence:
                best, variances = fit, trial
    return best


def _entries(rows: Rows, masks: Mapping[str, np.ndarray]) -> np.ndarray:
    """The chosen entries of each container, side by side."""
    parts = [rows.columns[name].reshape(rows.count, -1)[:, x.ravel()] for name, x in masks.items()]
    return np.hstack([np.empty((rows.count, 0)), *parts])


def _spread_out(
    values: np.ndarray, masks: Mapping[str, np.ndarray], into: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Copies of the containers `into`, with their chosen entries taken from `values`."""
    columns, start = {}, 0
    for name, mask in masks.items():
        if count := int(mask.sum()):
            flat = into[name].reshape(len(values), -1).copy()
            flat[:, mask.ravel()] = values[:, start : start + count]
            columns[name], start = flat.reshape(into[name].shape), start + count
    return columns


def _predictors(
    rows: Rows, known: Mapping[str, np.ndarray], whole: Collection[str], terms: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A matrix of them, and the kind of each."""
    numbers = _entries(rows, {n: x for n, x in known.items() if n not in whole})
    parts = [np.ones((rows.count, 1)), _standardised(numbers)]
    for column in _entries(rows, {n: x for n, x in known.items() if n in whole}).T:
        if len(levels := np.unique(column)) > MAX_LEVELS_KNOWN:
            raise CannotShow(f"another input has over {MAX_LEVELS_KNOWN:,} levels")
        parts.append(column[:, None] == levels)
    if (terms := _standardised(terms)).size:
        plain = np.hstack(parts)
        terms -= plain @ np.linalg.lstsq(plain, terms)[0]
        directions, sizes, _ = np.linalg.svd(terms, full_matrices=False)
        parts.append(_standardised(directions[:, sizes > 1e-3 * np.sqrt(rows.count)]))
    counts = [part.shape[1] for part in parts]
    kinds = [i if i < 2 or count > FEW else 1 for i, count in enumerate(counts)]
    return np.hstack(parts), np.repeat(kinds, counts)


def _standardised(values: np.ndarray) -> np.ndarray:
    values = values[:, np.ptp(values, axis=0) > 1e-9 * np.abs(values).max(axis=0)]
    return (values - values.mean(axis=0)) / values.std(axis=0)


def _check_varies(values: np.ndarray) -> None:
    if not np.isfinite(values).all():
        raise CannotShow("it is infinite in some of the rows that have it")
    steps = np.diff(values, axis=0)
    if not steps.any(axis=0).all() or not steps.size:
        raise CannotShow("it is the same in all the rows that have it")
    # A rare level may well come first or last.
    if np.any((np.all(steps >= 0, axis=0) | np.all(steps <= 0, axis=0)) & steps[1:-1].any(axis=0)):
        raise CannotShow("it only rises or only falls in the rows that have it, as time does")


def _dependence(residuals: np.ndarray) -> float:
    """How many rows in a row count for one, if the residuals go in runs."""
    count = len(residuals)
    lagged = (residuals[1:] * residuals[:-1]).sum() / max((residuals**2).sum(), 1e-300)
    beyond_chance = np.clip(lagged - 2 / np.sqrt(count), 0, 0.99)
    return float((1 + beyond_chance) / (1 - beyond_chance))


def check_count(both: Rows) -> None:
    if both.count < MIN_ROWS:
        raise CannotShow(f"it was built on fewer than {MIN_ROWS} rows")


def integrated(
    old: Rows,
    both: Rows,
    whole: Collection[str],
    codes: Mapping[str, np.ndarray],
    terms: Callable[[Rows], np.ndarray],
) -> Block:
    """The `old` rows, with each entry of an input that is NaN in any of them integrated out.

    The containers `whole` hold codes. The entries `codes` take only values that `both` has.
    `terms` gives the model's terms at rows whose unknown inputs are all alike.
    """
    missing = {name: np.isnan(old.columns[name]).any(axis=0) for name in both.columns}
    known = {name: ~mask for name, mask in missing.items()}
    alike = Rows.join([old.only(missing), both])
    first = np.tile(_entries(both, missing)[0], (alike.count, 1))
    alike = alike.with_columns(_spread_out(first, missing, alike.columns))
    old = old.with_columns(alike.take(slice(old.count)).columns)
    varying = {name: mask & ~_is_filler(both.columns[name]) for name, mask in missing.items()}
    coded = {name: mask & codes[name] for name, mask in varying.items()}
    numeric = {name: mask & ~codes[name] for name, mask in varying.items()}
    _check_varies(_entries(both, varying))

    levels, which = np.unique(_entries(both, coded), axis=0, return_inverse=True)
    numbers, flags = _entries(both, numeric), np.eye(len(levels))[which]
    if len(levels) > MAX_LEVELS or numbers.shape[1] > MAX_NUMBERS:
        raise CannotShow(f"it has over {MAX_LEVELS} levels or {MAX_NUMBERS} columns")
    responses = np.hstack([numbers, flags]) if len(levels) > 1 else numbers
    centre, scale = responses.mean(axis=0), responses.std(axis=0)
    predictors, kinds = _predictors(alike, known, whole, terms(alike))
    at_old, at_both = predictors[: old.count], predictors[old.count :]
    fit = _best_ridge(at_both, (responses - centre) / scale, kinds)
    expected, width = centre + scale * (at_old @ fit.coefficients), numbers.shape[1]
    means, residuals, df = expected[None, :, :width], fit.residuals[:, :width], fit.df

    chances = np.ones((1, old.count))
    if len(levels) > 1:
        chances = np.maximum(expected[:, width:], LEAST_CHANCE * centre[width:]).T
        chances /= chances.sum(axis=0)
    if len(levels) > 1 and width:
        surprises = fit.residuals[:, width:] * scale[width:]
        by_level = _best_ridge(surprises, residuals, np.full(len(levels), 2))
        effects = by_level.coefficients * scale[:width]
        means = means + effects[:, None] - chances.T @ effects
        residuals, df = by_level.residuals, df + by_level.df - both.count
    dependence = _dependence(fit.residuals)
    _, sizes, axes = np.linalg.svd(residuals / np.sqrt(max(df, 1)), full_matrices=False)
    loadings = (sizes[:, None] * axes * scale[:width])[sizes > 1e-6 * sizes.max(initial=0)]
    if df / dependence < len(loadings) + MIN_DF:
        raise CannotShow("too few rows have it, or each is too like the last")

    rows = old.repeated(len(levels))
    means = np.broadcast_to(means, (len(levels), old.count, width)).reshape(rows.count, width)
    rows = rows.with_columns(_spread_out(means, numeric, rows.columns))
    rows = rows.with_columns(_spread_out(levels.repeat(old.count, axis=0), coded, rows.columns))
    blank = {name: np.zeros((len(loadings), *mask.shape)) for name, mask in numeric.items()}
    directions, errors, _ = np.linalg.svd(at_old @ fit.factor, full_matrices=False)
    errors = np.sqrt(dependence) * errors[errors > 0.03]
    features = directions[:, : len(errors)] * errors
    unknown = Unknown(
        len(levels), _spread_out(loadings, numeric, blank), {}, features, errors**2, df / dependence
    )
    return Block(rows, chances.ravel(), unknown=unknown)


def _is_filler(values: np.ndarray) -> np.ndarray:
    """The entries that are zero throughout, and a design matrix's intercept."""
    fillers = np.array(np.all(values == 0, axis=0))
    if values.ndim == 2:
        fillers[0] |= np.all(values[:, 0] == 1)
    return fillers
