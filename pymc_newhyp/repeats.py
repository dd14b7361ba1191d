"""Notice rows that have been seen before, without mistaking chance for a repeat.

Real rows do repeat: short batches of coin flips, rounded measurements. So a batch is refused only
when the repetition is too unlikely to be chance, judged by how often the rows so far repeat.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.special import bdtrc

from pymc_newhyp.rows import Rows, Store

CHANCE = 1e-9


def _hashes(rows: Rows) -> np.ndarray:
    hashes = np.zeros(rows.count, np.uint64)
    for name in sorted(rows.columns):
        # Adding zero makes one value of 0.0 and -0.0.
        values = rows.columns[name].reshape(rows.count, -1) + 0.0
        for bits in values.view(np.uint64).T:
            hashes = (hashes ^ bits ^ (bits >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
            hashes ^= hashes >> np.uint64(29)
    return hashes


@dataclass(frozen=True, eq=False)
class Ledger:
    """A hash of each row seen: in order of arrival, and sorted."""

    arrived: Store
    ranked: np.ndarray
    distinct: int

    @staticmethod
    def of(rows: Rows) -> Ledger:
        return Ledger(Store(), np.empty(0, np.uint64), 0).extended(rows)

    def _counts(self, hashes: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.ranked, hashes, "right") - np.searchsorted(self.ranked, hashes)

    def extended(self, rows: Rows) -> Ledger:
        if not rows.count:
            return self
        hashes = _hashes(rows)
        new = np.sort(hashes)
        return Ledger(
            self.arrived.extended(Rows({"hash": hashes}, rows.count)),
            np.insert(self.ranked, np.searchsorted(self.ranked, new), new),
            self.distinct + len(np.unique(new[self._counts(new) == 0])),
        )

    def first_repeat(self, rows: Rows) -> int | None:
        """The first of `rows` that was seen before, if they repeat more than chance allows."""
        hashes = _hashes(rows)
        counts = self._counts(hashes)
        if not counts.any():
            return None
        seen = self.arrived.rows.columns["hash"]
        repeated = (
            self._too_many(hashes, counts)
            or self._shares_a_run(seen, hashes, counts)
            or self._shares_a_run(seen[::-1], hashes[::-1], counts[::-1])
            or (
                self.distinct == len(seen)
                and counts.all()
                and _unrounded(rows)
                and hashes[-1] == seen[-1]
            )
        )
        return int(np.argmax(counts > 0)) if repeated else None

    def _too_many(self, hashes: np.ndarray, counts: np.ndarray) -> bool:
        """Whether more of the rows are known, in any order, than the rate of duplicates explains."""
        total = len(self.ranked)
        # A generous bound on the chance that a new row equals an old one.
        duplicates = total - self.distinct
        rate = (2 * duplicates + 4 * duplicates**0.5 + 4) / total
        known = len(np.unique(hashes[counts == 1]))
        if rate >= 0.5:
            return False
        # A design that is run again meets the same inputs, so many matches alone prove nothing.
        nearly_all = counts.all() or len(np.unique(hashes[counts > 0])) == self.distinct
        return nearly_all and bdtrc(known - 1, len(hashes), rate) < CHANCE

    def _shares_a_run(self, seen: np.ndarray, hashes: np.ndarray, counts: np.ndarray) -> bool:
        """Whether the batch starts with a stretch of the rows seen that is too long for chance."""
        length = int(np.argmin(np.r_[counts, 0] > 0))
        # Sorted tables have long runs of one row, so only a change of row is evidence.
        changes = np.r_[True, hashes[1:length] != hashes[: max(length - 1, 0)]][:length]
        log_chance = np.cumsum(changes * np.log(counts[:length] / len(seen)))
        needed = int(np.searchsorted(-log_chance, -np.log(CHANCE / len(seen)))) + 1
        if needed > length:
            return False
        starts = np.flatnonzero(seen[: len(seen) - needed + 1] == hashes[0])
        for offset in range(1, needed):
            starts = starts[seen[starts + offset] == hashes[offset]]
        return bool(len(starts))


def _unrounded(rows: Rows) -> bool:
    """Whether some value has too many digits to come twice by chance."""
    floats = [x for x in rows.columns.values() if x.dtype.kind == "f"]
    return any(float(f"{x.flat[-1]:.10g}") != x.flat[-1] for x in floats)
