"""Section 4.2: forecast a series from its first values on, while its order is still unknown.

Each order `h` is a hypothesis, ``y[t] = c + a[1] y[t-1] + ... + a[h] y[t-h] + noise``, which can
make no forecast before it has `h` lags. Instead of waiting for the highest order, the bank starts
with the low ones and admits each of the others by Prop. 1 as soon as its lags exist.

An order's prior is an equal mixture of Gauss-inverse-gamma priors, so every update is exact and no
value is kept beyond the lags. The mixture spans a wide grid of noise scales and two kinds of
series: plain ones, with modest coefficients, and smooth ones, whose coefficients are large but
become modest when the lags are rewritten as differences.
"""

from array import array
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from scipy.linalg import pascal, solve_triangular

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.limits import MAX_DRAWS, check_count
from pymc_newhyp.parallel import Turn
from pymc_newhyp.weights import extend_log_weights

METHODS = ("fresh", "paper", "wait")
MAX_ORDER = 100
MAX_STEPS = 10_000

# Noise scales sigma as multiples of the series' typical step, 3e-9 to 5e7: dense near the step
# and sparse far from it. Each appears once for plain series and once for smooth ones.
SCALES = np.tile(np.exp(2.4 * np.sinh(np.linspace(-2.75, 2.75, 12)) - 1), 2)
SMOOTH = np.repeat([False, True], 12)
# A step this many times the first one is beyond every scale of the first orders.
MAX_STEP_RATIO = 1e9
PRIOR_DOF = 3.0
# Prior variances: the intercept's in units of the noise variance r, the others of r / sigma^2.
INTERCEPT_VARIANCE = 4.0
PLAIN_VARIANCE = 10.0
SMOOTH_VARIANCE = 3.0
# With all roots in (0, 1), the coefficient of each difference lies in (0, 1) too.
SMOOTH_MEAN = 0.5
# The paper's beta times r: a stable autoregression has its last coefficient in (-1, 1).
LAST_COEFFICIENT_VARIANCE = 0.25
# Simulated paths are stopped here, short of overflow.
RUNAWAY = 1e100


@dataclass(frozen=True)
class _Bank:
    """Orders 0, 1, ... under every prior, in the layout of `autoregression_kernels`."""

    factors: np.ndarray
    dof: np.ndarray  # (orders,)
    log_weights: np.ndarray  # (orders, priors)

    @classmethod
    def of_order_zero(cls, factor: np.ndarray) -> Self:
        return cls(factor, np.array([PRIOR_DOF]), np.full((1, len(SCALES)), -np.log(len(SCALES))))

    @property
    def orders(self) -> int:
        return len(self.dof)

    @property
    def order_log_weights(self) -> np.ndarray:
        return np.logaddexp.reduce(self.log_weights, axis=1)

    def factor(self, order: int) -> np.ndarray:
        sizes = [(h + 2) * (h + 3) // 2 for h in range(order + 1)]
        return self.factors[sum(sizes[:-1]) : sum(sizes)]

    def triangle(self, order: int) -> np.ndarray:
        """One order's factor unpacked, with shape (order + 2, order + 2, priors)."""
        triangle = np.zeros((order + 2, order + 2, len(SCALES)))
        triangle[np.triu_indices(order + 2)] = self.factor(order)
        return triangle

    def extended(self, factor: np.ndarray, dof: float, prior_log_weights: np.ndarray) -> "_Bank":
        """Admit the next order by Prop. 1, and share its weight out among its priors."""
        old = self.order_log_weights
        new = extend_log_weights(old, np.zeros(self.orders + 1))
        return _Bank(
            np.vstack([self.factors, factor]),
            np.append(self.dof, dof),
            np.vstack([self.log_weights + (new[:-1] - old)[:, None], new[-1] + prior_log_weights]),
        )


def _pack(triangle: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(triangle[np.triu_indices(len(triangle))])


def _fresh_factor(order: int, past: np.ndarray) -> np.ndarray:
    """An order's priors, which take only a level and a typical step from the past values."""
    variances = SCALES**2 * np.mean(np.diff(past) ** 2)
    triangle = np.zeros((order + 2, order + 2, len(SCALES)))
    # A series resting at its latest value is expected to stay there.
    triangle[0] = past[-1]
    triangle[0, 0] = 1 / INTERCEPT_VARIANCE
    # Up to sign, row k of Pascal's matrix gives the coefficient of the k-th difference.
    triangle[1:-1, 1:-1, SMOOTH] = pascal(order, "upper", exact=False)[:, :, None]
    triangle[1:-1, -1, SMOOTH] = SMOOTH_MEAN * (-1.0) ** np.arange(order)[:, None]
    lags = np.arange(1, order + 1)
    triangle[lags, lags] = variances / np.where(SMOOTH, SMOOTH_VARIANCE, PLAIN_VARIANCE)
    triangle[-1, -1] = variances
    return _pack(triangle)


def _add_fresh_order(bank: _Bank, past: np.ndarray) -> _Bank:
    """Prop. 2: the newcomer keeps its own prior."""
    equal = np.full(len(SCALES), -np.log(len(SCALES)))
    return bank.extended(_fresh_factor(bank.orders, past), PRIOR_DOF, equal)


def _add_inherited_order(bank: _Bank, past: np.ndarray) -> _Bank:
    """The paper's rule, once for each noise scale: inherit, then learn from the forecast."""
    from pymc_newhyp.scenarios.autoregression_kernels import absorb

    order, dof = bank.orders, bank.dof[-1]
    triangle = bank.triangle(order - 1)
    for axis in (0, 1):
        triangle = np.insert(triangle, order, 0.0, axis=axis)
    triangle[order, order] = triangle[-1, -1] / (dof - 2) / LAST_COEFFICIENT_VARIANCE
    inherited, prior_log_weights = (
        _pack(triangle),
        bank.log_weights[-1] - bank.order_log_weights[-1],
    )

    lags = past[::-1].copy()
    mean, variance = _forecast_moments(bank.extended(inherited, dof, prior_log_weights), lags)
    tilted, _, _ = absorb(inherited, lags[:order], mean)
    tilted[-1] = variance * (dof + 1 - 2)
    return bank.extended(tilted, dof + 1, prior_log_weights)


def _forecast_moments(bank: _Bank, lags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Mean and variance of the next value, averaged over the orders, under each prior."""
    from pymc_newhyp.scenarios.autoregression_kernels import absorb

    means, variances = np.empty((2, *bank.log_weights.shape))
    for order, dof in enumerate(bank.dof):
        factor = bank.factor(order)
        _, error_of_zero, omega = absorb(factor, lags[:order], np.zeros(len(SCALES)))
        means[order], variances[order] = -error_of_zero, factor[-1] / (dof - 2) * omega
    weights = np.exp(bank.log_weights - np.logaddexp.reduce(bank.log_weights, axis=0))
    mean = (weights * means).sum(axis=0)
    return mean, (weights * (variances + (means - mean) ** 2)).sum(axis=0)


def _observe(bank: _Bank, series: np.ndarray, first: int) -> tuple[_Bank, np.ndarray]:
    """Bayes' rule on ``series[first:]``, and the log score of each of those values."""
    from pymc_newhyp.scenarios.autoregression_kernels import observe

    factors, log_weights, scores = observe(bank.factors, bank.dof, bank.log_weights, series, first)
    return _Bank(factors, bank.dof + len(scores), log_weights), scores


def _draw_parameters(
    bank: _Bank, draws: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Posterior draws of the intercept and coefficients, padded with zeros, and of the noise sd."""
    weights = np.exp(bank.log_weights)
    counts = rng.multinomial(draws, weights.ravel() / weights.sum()).reshape(weights.shape)
    coefficients, noises = [], []
    for order, prior in np.argwhere(counts):
        triangle, count = bank.triangle(order)[:, :, prior], counts[order, prior]
        noise = np.sqrt(triangle[-1, -1] / rng.chisquare(bank.dof[order], count))
        spread = noise / np.sqrt(triangle.diagonal()[:-1, None])
        targets = triangle[:-1, -1:] + spread * rng.standard_normal(spread.shape)
        drawn = solve_triangular(triangle[:-1, :-1], targets, unit_diagonal=True)
        coefficients.append(np.pad(drawn, ((0, bank.orders - 1 - order), (0, 0))))
        noises.append(noise)
    return np.hstack(coefficients), np.concatenate(noises)


def _simulate_quantiles(
    bank: _Bank,
    past: np.ndarray,
    steps: int,
    levels: list[float],
    draws: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Quantiles of simulated continuations, with shape (steps, levels)."""
    coefficients, noise = _draw_parameters(bank, draws, rng)
    regressors = np.tile(np.append(1.0, past[::-1])[: bank.orders, None], draws)
    quantiles = np.empty((steps, len(levels)))
    for step in range(steps):
        means = np.einsum("ld,ld->d", coefficients, regressors)
        values = np.clip(rng.normal(means, noise), -RUNAWAY, RUNAWAY)
        quantiles[step] = np.quantile(values, levels, method="inverted_cdf")
        regressors[2:] = regressors[1:-1]
        regressors[1:2] = values
    return np.where(np.abs(quantiles) < RUNAWAY, quantiles, np.copysign(np.inf, quantiles))


@dataclass(frozen=True)
class _State:
    """All that is remembered. Values are held as ``(value - origin) / unit``."""

    seen: int = 0
    origin: float = np.nan
    unit: float = np.nan  # the first step away from the origin
    past: np.ndarray = field(default_factory=lambda: np.zeros(1))  # the latest values, in order
    bank: _Bank | None = None


def _skip_constant_start(state: _State, values: np.ndarray) -> tuple[_State, np.ndarray]:
    """Fix the origin and the unit. A constant start shows no scale, so it counts as one value."""
    if not np.isnan(state.unit) or not len(values):
        return state, values
    origin = state.origin if state.seen else values[0]
    # A difference that rounding can explain is no step.
    moved = np.flatnonzero(np.abs(values - origin) > 8 * np.spacing(abs(origin)))
    if not len(moved):
        return replace(state, origin=origin), values[:0]
    return replace(state, origin=origin, unit=abs(values[moved[0]] - origin)), values[moved[0] :]


def _read_values(values: Any) -> np.ndarray:
    # As objects, a list keeps its text as text and may be ragged.
    dtype = object if isinstance(values, list | tuple) else None
    numbers = np.atleast_1d(np.asarray(values, dtype=dtype))
    if numbers.shape[1:] not in [(), (1,)]:
        raise NewhypError(
            f"`values` has shape {numbers.shape}, but GrowingAR takes one series. "
            "Pass a single column."
        )
    numbers = numbers.ravel()
    numeric = ("integer", "floating", "mixed-integer-float", "integer-na", "decimal", "empty")
    if numbers.dtype == object and pd.api.types.infer_dtype(numbers) in numeric:
        numbers = np.where(pd.isna(numbers), np.nan, numbers).astype(float)
    if numbers.dtype.kind not in "iuf":
        raise NewhypError(
            "`values` must be a real number, or a list, array or Series of them. "
            "Convert text with pd.to_numeric, and fill any gaps."
        )
    missing = ~np.isfinite(numbers) | np.ravel(np.ma.getmask(values))
    if missing.any():
        raise NewhypError(
            f"The value at position {missing.argmax()} of `values` is missing or infinite. "
            "An autoregression cannot skip a value: fill it in, or start a new GrowingAR after it."
        )
    return numbers.astype(float, copy=False)


class GrowingAR:
    """Average autoregressions of orders 0 to `max_order`, forecasting from the third value on.

    Shifting or rescaling the series leaves the weights alone, and there is nothing to tune. A
    constant start counts as one value.

    Parameters
    ----------
    max_order : int, default 15
        The highest order, at most 100.
    method : {"fresh", "paper", "wait"}, default "fresh"
        How an order starts. With ``"fresh"`` it joins by Prop. 1 as soon as it has its lags, with
        a prior of its own. With ``"paper"`` it joins at the same time, but inherits the last
        order's statistics and takes the Prop. 3 step. With ``"wait"`` all orders start together
        after `max_order` values, with equal weights and the priors of ``"fresh"``.

    Examples
    --------
    >>> ar = GrowingAR(max_order=3).update([4.1, 5.0, 5.6, 5.2, 4.4, 3.9, 4.3])
    >>> list(ar.weights.index)
    [0, 1, 2, 3]
    >>> list(ar.predict(2).columns)
    ['median', 'lower', 'upper']
    """

    def __init__(
        self, max_order: int = 15, *, method: Literal["fresh", "paper", "wait"] = "fresh"
    ) -> None:
        if not isinstance(method, str) or method not in METHODS:
            raise NewhypError(f"`method` must be one of {METHODS}, not {method!r}.")
        self._max_order = check_count(max_order, "max_order", 0, MAX_ORDER)
        self._add_order = _add_inherited_order if method == "paper" else _add_fresh_order
        self._method = method
        # Two values are the fewest that show a scale.
        self._memory = max(self._max_order, 2)
        self._values_needed = self._memory if method == "wait" else 2
        self._state, self._turn = _State(), Turn()
        self._log_scores = array("d")

    def __repr__(self) -> str:
        return (
            f"<GrowingAR(max_order={self._max_order}, method={self._method!r}) "
            f"after {self._state.seen} values>"
        )

    @property
    def weights(self) -> pd.Series:
        """Probability of each order, from 0 to `max_order`.

        An order that has not joined has zero. Before any has, all have the same.
        """
        bank, orders = self._state.bank, pd.RangeIndex(self._max_order + 1, name="order")
        if bank is None:
            return pd.Series(1 / len(orders), orders, name="weight")
        weights = np.exp(bank.order_log_weights)
        return pd.Series(np.pad(weights, (0, len(orders) - bank.orders)), orders, name="weight")

    @property
    def log_scores(self) -> np.ndarray:
        """Log density of each value under the forecast made before it; NaN where there was none."""
        return np.array(self._log_scores[: self._state.seen])

    def update(self, values: Any) -> Self:
        """Learn from the next values. How a series is split over calls makes no difference.

        Parameters
        ----------
        values : float or array-like
            Equally spaced values, oldest first, with none missing. An index is ignored.

        Returns
        -------
        GrowingAR
            This object. A call that fails leaves it as it was.
        """
        numbers = _read_values(values)
        with self._turn:
            self._take(numbers)
        return self

    def _take(self, numbers: np.ndarray) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            state, rest = _skip_constant_start(self._state, numbers)
            series = np.concatenate([state.past, (rest - state.origin) / state.unit])
            in_range = np.abs(np.diff(series)) <= MAX_STEP_RATIO
        if not in_range.all():
            raise NewhypError(
                f"The step to position {len(numbers) - len(in_range) + in_range.argmin()} of "
                f"`values` is over {MAX_STEP_RATIO:.0e} times the series' first step, "
                f"{state.unit:.3g}, and no one noise scale covers both. Correct that value, take "
                "logs, or start a new GrowingAR from a later value."
            )
        bank, scores = self._learn(state.bank, series, len(state.past))
        log_scores = np.full(len(numbers), np.nan)
        log_scores[len(numbers) - len(scores) :] = scores - np.log(state.unit)

        # Scores past `seen` are those of an interrupted call; the state's swap completes this one.
        self._log_scores[state.seen :] = array("d", log_scores.tobytes())
        past = series[-self._memory :].copy()
        self._state = replace(state, seen=state.seen + len(numbers), past=past, bank=bank)

    def _learn(
        self, bank: _Bank | None, series: np.ndarray, first: int
    ) -> tuple[_Bank | None, np.ndarray]:
        """Take ``series[first:]`` value by value while orders still join, then the rest at once."""
        scores = [np.empty(0)]
        while first < len(series):
            stop = first + 1 if first < self._memory else len(series)
            if bank is not None:
                bank, new_scores = _observe(bank, series[:stop], first)
                scores.append(new_scores)
            if self._values_needed <= stop <= self._memory:
                bank = self._admit_orders(bank, series[:stop])
            first = stop
        return bank, np.concatenate(scores)

    def _admit_orders(self, bank: _Bank | None, past: np.ndarray) -> _Bank:
        bank = bank or _Bank.of_order_zero(_fresh_factor(0, past))
        while bank.orders <= min(len(past), self._max_order):
            bank = self._add_order(bank, past)
        return bank

    def predict(
        self,
        steps: int = 1,
        *,
        prob: float = 0.9,
        draws: int = 10_000,
        random_seed: int | np.random.Generator | None = None,
    ) -> pd.DataFrame:
        """Forecast by simulation, allowing for the unknown order, coefficients and noise.

        Parameters
        ----------
        steps : int, default 1
            How many values ahead, at most 10,000.
        prob : float, default 0.9
            Probability of each equal-tailed interval.
        draws : int, default 10,000
            Number of simulated paths, from 100 to 1,000,000.
        random_seed : int or numpy.random.Generator, optional

        Returns
        -------
        pandas.DataFrame
            `median`, `lower` and `upper` for each `step` from 1. There is no mean, because none
            exists far ahead of a short series. A bound that explosive paths reach is infinite.
        """
        steps = check_count(steps, "steps", 1, MAX_STEPS)
        draws = check_count(draws, "draws", 100, MAX_DRAWS)
        if not isinstance(prob, Real) or not 0 < float(prob) < 1:
            raise NewhypError(f"`prob` must lie between 0 and 1, such as 0.9, not {prob!r}.")
        tail = (1 - prob) / 2
        if tail * draws < 1:
            raise NewhypError(
                f"None of {draws} paths would fall outside an interval of probability {prob}. "
                "Raise `draws` or lower `prob`."
            )
        state = self._state
        if state.bank is None:
            raise NewhypError(
                f"A forecast needs {self._values_needed} values, and a constant start counts as "
                "one. Call `update` with more."
            )
        rng = np.random.default_rng(random_seed)
        levels = [0.5, tail, 1 - tail]
        quantiles = _simulate_quantiles(state.bank, state.past, steps, levels, draws, rng)
        return pd.DataFrame(
            state.origin + state.unit * quantiles,
            pd.RangeIndex(1, steps + 1, name="step"),
            ["median", "lower", "upper"],
        )
