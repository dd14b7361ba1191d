"""Notice rows that have been seen before, without mistaking chance for a repeat.

Real rows do repeat: short batches of coin flips, rounded measurements, a design that is run again.
So a batch is refused only when the repetition is too unlikely to be chance, judged by how often
the latest rows repeat. The cost follows the size of the batch, and not the rows seen.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field

import numpy as np
from scipy.special import bdtrc

from pymc_newhyp.data.rows import Rows, Store
from pymc_newhyp.errors import NewhypError

# For any match; and for one at the seam, between the last rows and the batch's first.
CHANCE, CHANCE_AT_SEAM = 1e-9, 1e-6
# The latest rows that a batch is compared with in order: this many, and some for each of its own.
RECENT, RECENT_PER_ROW = 1024, 16
# Among fewer rows, values may be untied by luck, so only three of their digits count.
UNTIED_ROWS = 30
ODD = np.uint64(0x9E3779B97F4A7C15)


@dataclass(frozen=True, eq=False)
class Ledger:
    """Hashes of each row's inputs `x` and outcomes `y`, in order of arrival.

    `runs` has the distinct hashes of whole rows and of inputs, in sorted arrays of falling size.
    """

    outcomes: Collection[str]
    arrived: Store = field(default_factory=Store)
    runs: tuple[np.ndarray, ...] = ()
    distinct: int = 0

    def _split(self, rows: Rows) -> tuple[Rows, Rows]:
        return rows.only(sorted(rows.columns.keys() - self.outcomes)), rows.only(self.outcomes)

    def _has(self, hashes: np.ndarray) -> np.ndarray:
        found = np.zeros(len(hashes), bool)
        for run in self.runs:
            found |= run.take(np.searchsorted(run, hashes), mode="clip") == hashes
        return found

    def extended(self, rows: Rows) -> Ledger:
        return self._with(*map(_hashes, self._split(rows))) if rows.count else self

    def _with(self, x: np.ndarray, y: np.ndarray) -> Ledger:
        rows, inputs = (h[~self._has(h)] for h in map(_distinct, (x * ODD + y, x)))
        runs, new = list(self.runs), np.concatenate([rows, inputs])
        # Merging only runs of like size moves each hash a logarithmic number of times.
        while runs and len(runs[-1]) <= max(2 * len(new), RECENT) and len(new):
            new = np.concatenate([runs.pop(), new])
        runs += [np.sort(new, kind="stable")] * bool(len(new))
        arrived = self.arrived.extended(Rows({"x": x, "y": y}, len(x)))
        return Ledger(self.outcomes, arrived, tuple(runs), self.distinct + len(rows))

    def latest(self, count: int) -> Ledger:
        """A ledger of the last `count` rows, or of fewer than twice as many."""
        if self.arrived.count < 2 * count:
            return self
        return Ledger(self.outcomes)._with(*(h[-count:].copy() for h in self._arrived()))

    def _arrived(self) -> list[np.ndarray]:
        return [self.arrived.rows.columns[name] for name in "xy"]

    def checked(self, batch: Rows, relabelled: Callable[[], int] = int) -> Ledger:
        """`extended`, unless the batch is a repeat.

        `relabelled` counts the batch's first rows that have the index of the last ones.
        """
        x, y = map(_hashes, self._split(batch))
        if (known := self._has(x * ODD + y)).any():
            old_x, old_y = (h[-RECENT - RECENT_PER_ROW * batch.count :] for h in self._arrived())
            backward = batch.take(slice(None, None, -1)), x[::-1], y[::-1], old_x[::-1], old_y[::-1]
            if (
                self._has_too_many(x, y, known, old_x, old_y)
                or (known[0] and self._follows(batch, x, y, old_x, old_y, relabelled()))
                or (known[-1] and len(x) > 1 and self._follows(*backward, None))
            ):
                raise NewhypError(
                    f"The batch repeats rows that it has already seen, such as its row "
                    f"{known.argmax()}. Pass only new rows; `.loc` slices include both ends. To "
                    "score a new model on the rows seen, `add` it with `replay=True`. If these "
                    "really are new, pass `allow_repeat=True`."
                )
        return self._with(x, y)

    def _has_too_many(
        self, x: np.ndarray, y: np.ndarray, known: np.ndarray, old_x: np.ndarray, old_y: np.ndarray
    ) -> bool:
        """Whether more rows are known, in any order, than ties or a repeated design explain."""
        count, rows = self.arrived.count, x * ODD + y
        matches = len(_distinct(rows[known]))
        rate = max(_tie_rate(self.distinct, count), 1 - len(_distinct(rows)) / len(rows))
        if bdtrc(matches - 1, len(rows), rate) >= CHANCE:
            return False
        # A design that is run again meets the same inputs, and then some outcomes differ.
        of_x, of_y = (_tie_rate(len(_distinct(h)), len(h)) for h in (old_x, old_y))
        differing = np.count_nonzero(self._has(x[~known]))
        if matches == self.distinct or differing <= min(of_x, 0.5) * np.count_nonzero(~known):
            return True
        return bdtrc(matches - 1, matches + differing, min(1, of_y * count / len(old_y))) < CHANCE

    def _follows(
        self,
        batch: Rows,
        x: np.ndarray,
        y: np.ndarray,
        old_x: np.ndarray,
        old_y: np.ndarray,
        relabelled: int | None,
    ) -> bool:
        """Whether the batch starts with a stretch of the old rows that is too long for chance.

        With `relabelled` None, both run backward, and only the outcomes count.
        """
        starts, lengths = _overlaps(old_x * ODD + old_y, x * ODD + y)
        # A stretch that ends with the last row had one place to match; others had many.
        seam = starts + lengths == len(old_x)
        if not len(starts) or relabelled in lengths[seam]:
            return bool(len(starts))
        inputs, outcomes = self._split(batch.take(slice(lengths.max())))
        floor = np.full(len(y), 1 / len(old_y))
        if len(_distinct(old_y)) == len(old_y):
            floor[: outcomes.count] = np.exp(_log_chances_of_digits(outcomes, len(old_y)))
        overall = (_occurrences(y, old_y) - 1).clip(0) / len(old_y) + floor
        # Sorted and periodic outcomes are likelier after their predecessor than overall.
        in_turn = np.r_[overall[0], _given(y[:-1], y[1:], old_y[:-1], old_y[1:], overall[1:])]
        chances = np.maximum(in_turn, _given(x, y, old_x, old_y, overall)).clip(1e-300, 1)
        log_chances = np.cumsum(np.log(chances))[lengths - 1]
        if relabelled is None:
            return bool(np.any(log_chances < np.log(CHANCE / np.where(seam, 1, len(old_x)))))
        # Inputs count too, if they have had the time to come round again and have not.
        tied = max(1 - len(_distinct(old_x)) / len(old_x), 1e-300)
        of_inputs = np.cumsum(_log_chances_of_digits(inputs, len(old_x)))[lengths - 1]
        log_chances += of_inputs.clip(np.log(tied)) * (seam & (2 * lengths <= len(old_x)))
        limits = np.where(seam, CHANCE_AT_SEAM, CHANCE / len(old_x))
        return bool(np.any(log_chances < np.log(limits)))


def labels_again(labels: np.ndarray, earlier: np.ndarray) -> int:
    """How many of the first `labels` are the last of the `earlier` ones, if those have no ties."""
    if labels.dtype.kind != earlier.dtype.kind or not (same := earlier == labels[0]).any():
        return 0
    count = len(earlier) - int(same.argmax())
    untied = len(earlier) >= 2 * count and len(set(earlier.tolist())) == len(earlier) > 8
    return count * (untied and np.array_equal(earlier[-count:], labels[:count]))


def _hashes(rows: Rows) -> np.ndarray:
    # Adding zero makes one value of 0.0 and -0.0.
    bits = (
        np.column_stack(
            [np.zeros(rows.count), *(x.reshape(rows.count, -1) for x in rows.columns.values())]
        )
        + 0.0
    ).view(np.uint64)
    bits += ODD * np.arange(1, bits.shape[1] + 1, dtype=np.uint64)
    for shift in (32, 29, 32):
        bits ^= bits >> np.uint64(shift)
        bits *= ODD
    return bits.sum(axis=1) + np.uint64(len(rows.columns))


def _distinct(hashes: np.ndarray) -> np.ndarray:
    """`np.unique` is many times slower on hashes."""
    ranked = np.sort(hashes)
    return np.concatenate([ranked[:1], ranked[1:][ranked[1:] != ranked[:-1]]])


def _occurrences(hashes: np.ndarray, among: np.ndarray) -> np.ndarray:
    ranked = np.sort(among)
    return np.searchsorted(ranked, hashes, "right") - np.searchsorted(ranked, hashes)


def _tie_rate(distinct: int, total: int) -> float:
    """A generous bound on the chance that a new value equals an old one."""
    ties = total - distinct
    return min(1.0, (2 * ties + 4 * ties**0.5 + 4) / total)


def _log_chances_of_digits(rows: Rows, untied: int) -> np.ndarray:
    """The log chance that each row comes again, by its digits. A count varies by its root."""
    total = np.zeros(rows.count)
    for column in rows.columns.values():
        values = np.abs(column.reshape(rows.count, -1)[:16, 0].astype(float))
        for row, value in enumerate(values):
            digits = len(f"{value:.9e}".partition("e")[0].replace(".", "").strip("0"))
            count = value.is_integer() and value % 10
            width = (
                2 * value**0.5
                if count
                else 10.0 ** min(digits - 1, 2 + 8 * (untied >= UNTIED_ROWS))
            )
            total[row] -= np.log(max(width, 1) if value > 3 or not count else 1)
        total[16:] = total[:16].max()
    return total


def _given(
    keys: np.ndarray,
    values: np.ndarray,
    old_keys: np.ndarray,
    old_values: np.ndarray,
    overall: np.ndarray,
) -> np.ndarray:
    """The chance of each value given its key, from earlier pairs other than the one it copies."""
    both = _occurrences(keys * ODD + values, old_keys * ODD + old_values)
    return (np.maximum(both - 1, 0) + overall) / np.maximum(_occurrences(keys, old_keys), 1)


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
