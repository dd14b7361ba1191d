"""Notice rows that have been seen before, without mistaking chance for a repeat.

Real rows do repeat: short batches of coin flips, rounded measurements, a design that is run again.
So a batch is refused only when the repetition is too unlikely to be chance, judged by how often
the rows so far repeat.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import bdtrc

from pymc_newhyp.rows import Rows, Store

CHANCE = 1e-9
# After this many rows without a tie, one more copy of the last is taken for a repeat.
UNTIED_ROWS = 30
ODD = np.uint64(0x9E3779B97F4A7C15)


def _hashes(rows: Rows) -> np.ndarray:
    hashes = np.ones(rows.count, np.uint64)
    for name in sorted(rows.columns):
        # Adding zero makes one value of 0.0 and -0.0.
        values = rows.columns[name].reshape(rows.count, -1) + 0.0
        for bits in values.view(np.uint64).T:
            hashes = (hashes ^ bits ^ (bits >> np.uint64(32))) * ODD
            hashes ^= hashes >> np.uint64(29)
    return hashes


def _occurrences(hashes: np.ndarray, ranked: np.ndarray) -> np.ndarray:
    return np.searchsorted(ranked, hashes, "right") - np.searchsorted(ranked, hashes)


def _tie_rate(distinct: int, total: int) -> float:
    """A generous bound on the chance that a new value equals an old one."""
    ties = total - distinct
    return min(1.0, (2 * ties + 4 * ties**0.5 + 4) / total)


def _beyond_chance(matches: int, trials: int, rate: float) -> bool:
    return matches > 0 and bdtrc(matches - 1, trials, rate) < CHANCE


@dataclass(frozen=True, eq=False)
class Ledger:
    """A hash of each row seen: in order of arrival, and sorted."""

    arrived: Store
    ranked: np.ndarray
    distinct: int

    @staticmethod
    def of(rows: Rows) -> Ledger:
        return Ledger(Store(), np.empty(0, np.uint64), 0).extended(rows)

    def extended(self, rows: Rows) -> Ledger:
        if not rows.count:
            return self
        hashes = _hashes(rows)
        new = np.sort(hashes)
        return Ledger(
            self.arrived.extended(Rows({"hash": hashes}, rows.count)),
            np.insert(self.ranked, np.searchsorted(self.ranked, new), new),
            self.distinct + len(np.unique(new[_occurrences(new, self.ranked) == 0])),
        )

    def first_repeat(self, batch: Rows, seen: Rows, outcomes: Collection[str]) -> int | None:
        """The first row of `batch` that is among those `seen`, if more repeats than by chance."""
        hashes = _hashes(batch)
        counts = _occurrences(hashes, self.ranked)
        if not counts.any():
            return None
        suspect = _Suspect(self, batch, seen, outcomes, hashes, counts)
        repeated = (
            suspect.ends_as_the_last()
            or suspect.has_too_many()
            or any(suspect.shares_a_run(slice(None, None, step)) for step in (1, -1))
        )
        return int(np.argmax(counts > 0)) if repeated else None


@dataclass(frozen=True, eq=False)
class _Suspect:
    """A batch with some rows that equal earlier ones. `counts` says how many, for each row."""

    ledger: Ledger
    batch: Rows
    seen: Rows
    outcomes: Collection[str]
    hashes: np.ndarray
    counts: np.ndarray

    @property
    def earlier(self) -> np.ndarray:
        return self.ledger.arrived.rows.columns["hash"]

    def _hashed(self, names: Collection[str]) -> tuple[np.ndarray, np.ndarray]:
        return _hashes(self.seen.only(names)), _hashes(self.batch.only(names))

    @cached_property
    def inputs(self) -> tuple[np.ndarray, np.ndarray]:
        """Hashes of the inputs alone: of the rows seen, and of the batch."""
        return self._hashed(self.batch.columns.keys() - self.outcomes)

    def ends_as_the_last(self) -> bool:
        """A batch too short for the other tests, in data with too many digits to tie."""
        return bool(
            self.ledger.distinct == self.seen.count >= UNTIED_ROWS
            and self.counts.all()
            and self.hashes[-1] == self.earlier[-1]
            and any(_unrounded(values.flat[-1]) for values in self.batch.columns.values())
        )

    def has_too_many(self) -> bool:
        """Whether more rows are known, in any order, than ties or a repeated design explain."""
        size, known = self.batch.count, self.counts > 0
        matches = len(np.unique(self.hashes[self.counts == 1]))
        rate = max(
            _tie_rate(self.ledger.distinct, self.seen.count),
            1 - len(np.unique(self.hashes)) / size,
        )
        if not _beyond_chance(matches, size, rate):
            return False
        if len(np.unique(self.hashes[known])) == self.ledger.distinct:
            return True
        # A design that is run again meets the same inputs, and then some outcomes differ.
        revisited = int(np.isin(self.inputs[1], self.inputs[0]).sum())
        ties = _tie_rate(len(np.unique(self.inputs[0])), self.seen.count)
        if revisited - np.count_nonzero(known) <= min(ties, 0.5) * np.count_nonzero(~known):
            return True
        rates = [_rounding_rate(self.seen.columns[name]) for name in self.outcomes]
        return _beyond_chance(matches, revisited, min(rates, default=1.0))

    def shares_a_run(self, order: slice) -> bool:
        """Whether the batch starts with a stretch of the rows seen that is too long for chance."""
        counts, total = self.counts[order], self.seen.count
        known = int(np.argmin(np.r_[counts, 0] > 0))
        if np.log(counts[:known] / total).sum() > np.log(CHANCE):
            return False
        starts, lengths = _overlaps(self.earlier[order], self.hashes[order])
        if not len(starts):
            return False
        # A stretch that ends with the last row seen had one place to match; others had many.
        places = np.where(starts + lengths == total, 1, total)
        log_chances = np.cumsum(np.log(self._chances(order)))[lengths - 1]
        return bool(np.any(log_chances < np.log(CHANCE / places)))

    def _chances(self, order: slice) -> np.ndarray:
        """For each row that follows an earlier stretch so far, the chance that it does too."""
        (old_x, x), (old_y, y) = (
            (old[order], new[order]) for old, new in (self.inputs, self._hashed(self.outcomes))
        )
        # Sorted and periodic outcomes are likelier after their predecessor than overall.
        overall = _occurrences(y, np.sort(old_y)) / len(old_y)
        in_turn = np.r_[1, _given(y[:-1], y[1:], old_y[:-1], old_y[1:], overall[1:])]
        of_outcomes = np.maximum(in_turn, _given(x, y, old_x, old_y, overall))
        # Inputs prove nothing once they have been known to come in the same order twice.
        pairs = old_x[:-1] * ODD + old_x[1:]
        again = _occurrences(pairs, np.sort(pairs)) > 1
        rate = max(again.sum() / len(old_x), again[-len(x) :].sum() / len(x), 1 / len(old_x))
        return of_outcomes * rate


def _given(
    keys: np.ndarray,
    values: np.ndarray,
    old_keys: np.ndarray,
    old_values: np.ndarray,
    overall: np.ndarray,
) -> np.ndarray:
    """The chance of each value given its key, from earlier pairs other than the one it copies."""
    both = _occurrences(keys * ODD + values, np.sort(old_keys * ODD + old_values))
    alone = _occurrences(keys, np.sort(old_keys))
    return (np.maximum(both - 1, 0) + np.maximum(overall, CHANCE)) / np.maximum(alone, 1)


def _overlaps(earlier: np.ndarray, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Where in `earlier`, and for how long, `hashes` follows it until one of the two ends."""
    hashes = hashes[: len(earlier)]
    starts = np.flatnonzero(earlier == hashes[0])
    lengths = np.minimum(len(hashes), len(earlier) - starts)
    # A rolling hash, modulo 2**64, compares all the stretches at once.
    powers = np.cumprod(np.full(len(earlier), ODD))
    sums, own = (np.cumsum(x * powers[: len(x)]) for x in (earlier, hashes))
    stretches = sums[starts + lengths - 1] - sums[starts] + earlier[starts] * powers[starts]
    equal = stretches * ODD == own[lengths - 1] * powers[starts]
    return starts[equal], lengths[equal]


def _rounding_rate(values: np.ndarray) -> float:
    """How often an outcome would equal an old one, from its ties and the grid it lies on."""
    distinct = np.unique(values.reshape(len(values), -1)[:, 0])
    gaps = np.diff(distinct)
    filled = 3 * gaps.min() / np.median(gaps) if len(gaps) else 1.0
    return min(1.0, max(_tie_rate(len(distinct), len(values)), filled))


def _unrounded(value: float) -> bool:
    """Whether a number has too many digits to come twice, and is no log or root of a short one."""
    value = float(value)
    with np.errstate(over="ignore"):
        forms = (value, np.exp(value), np.power(10.0, value), np.square(value))
    return (
        not any(
            0 < abs(form) < np.inf and form != 1 and abs(float(f"{form:.7g}") / form - 1) < 1e-13
            for form in forms
        )
        and not value.is_integer()
    )
