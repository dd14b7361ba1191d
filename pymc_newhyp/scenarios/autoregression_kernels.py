"""Compiled recursive least squares for a bank of autoregressions.

A regression of a value on ``[1, lag 1, ..., lag h]`` is held as the factors of its information
matrix ``U' D U``, the value's column last. `U` is unit upper triangular and `D` takes the place of
its diagonal, so the last entry is the remainder lambda. The triangle is packed row by row along
axis 0. Axis 1 lists the priors.

The loops over priors become vector instructions, which halves the time, only while their length is
a constant, their indices are unsigned and the arrays they write are allocated in the same function.
"""

import math

import numba
import numpy as np

PRIORS = 24  # the length of `autoregression.SCALES`
# A weight this many nats below the largest does not change a sum of doubles.
NEGLIGIBLE = -45.0

compiled = numba.njit(cache=True, error_model="numpy", fastmath={"contract"})


@numba.njit(inline="always")
def _workspace(size: int) -> tuple[np.ndarray, ...]:
    row = np.empty((size, PRIORS))
    return row, np.empty(PRIORS), np.empty(PRIORS), np.empty(PRIORS), np.empty(PRIORS)


@numba.njit(inline="always")
def _rotate(factors: np.ndarray, start: int, size: int, workspace: tuple[np.ndarray, ...]) -> None:
    """Take a row into the triangle at `start` by Givens rotations without square roots.

    Leaves the forecast error in the row's last entry, and 1 / omega in `gain`.
    """
    row, gain, cosine, sine, pivot = workspace
    one, at, last = numba.uint64(1), numba.uint64(start), numba.uint64(size - 1)
    gain[:] = 1.0
    for i in range(last):
        for p in range(PRIORS):
            pivot[p] = row[i, p]
            grown = factors[at, p] + gain[p] * pivot[p] * pivot[p]
            inverse = 1.0 / grown
            cosine[p] = factors[at, p] * inverse
            sine[p] = gain[p] * pivot[p] * inverse
            gain[p] *= cosine[p]
            factors[at, p] = grown
        at += one
        for j in range(i + one, last + one):
            for p in range(PRIORS):
                entry, value = factors[at, p], row[j, p]
                row[j, p] = value - pivot[p] * entry
                factors[at, p] = cosine[p] * entry + sine[p] * value
            at += one
    for p in range(PRIORS):
        factors[at, p] += gain[p] * row[last, p] * row[last, p]


@compiled
def absorb(
    factor: np.ndarray, lags: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """One order's step on a value for each prior: the new factor, forecast errors and omegas."""
    factor, size = factor.copy(), len(lags) + 2
    workspace = _workspace(size)
    row, gain = workspace[:2]
    row[0] = 1.0
    for lag, lagged in enumerate(lags):
        row[lag + 1] = lagged
    row[-1] = values
    _rotate(factor, 0, size, workspace)
    return factor, row[-1], 1.0 / gain


@compiled
def observe(
    factors: np.ndarray,
    dof: np.ndarray,
    log_weights: np.ndarray,
    series: np.ndarray,
    first: int,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Bayes' rule (eq. 13) on ``series[first:]``, for orders 0, 1, ... held end to end.

    Returns the new factors, the new log weights and the log score of each value.
    """
    factors, log_weights = factors.copy(), log_weights.copy()
    workspace = _workspace(len(dof) + 1)
    row, gain = workspace[:2]
    remainder = np.empty(PRIORS)
    log_scores = np.empty(len(series) - first)
    for t in range(first, len(series)):
        start = 0
        for order in range(len(dof)):
            stop = start + (order + 2) * (order + 3) // 2
            for p in range(PRIORS):
                remainder[p] = factors[stop - 1, p]
                row[0, p] = 1.0
                row[order + 1, p] = series[t]
            for lag in range(1, order + 1):
                lagged = series[t - lag]
                for p in range(PRIORS):
                    row[lag, p] = lagged
            _rotate(factors, start, order + 2, workspace)
            power = (dof[order] + t - first + 1) / 2
            constant = math.lgamma(power) - math.lgamma(power - 0.5)
            for p in range(PRIORS):
                log_weights[order, p] += (
                    constant
                    + 0.5 * math.log(gain[p] / (math.pi * remainder[p]))
                    - power * math.log(factors[stop - 1, p] / remainder[p])
                )
            start = stop
        log_scores[t - first] = _normalise(log_weights.ravel())
    return factors, log_weights, log_scores


@compiled
def _normalise(log_weights: np.ndarray) -> float:
    """Normalise in place, and return the log of the former sum."""
    largest = log_weights.max()
    total = 0.0
    for log_weight in log_weights:
        if log_weight - largest > NEGLIGIBLE:
            total += math.exp(log_weight - largest)
    log_total = largest + math.log(total)
    for i in range(len(log_weights)):
        log_weights[i] -= log_total
    return log_total
