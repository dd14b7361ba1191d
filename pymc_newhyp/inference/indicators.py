"""Moves that switch an inclusion indicator together with the coefficient that it governs.

Alone, an indicator seldom moves: while it is off, its coefficient wanders over the prior. And of
two predictors that stand in for each other, one can leave only as the other comes in.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import stats

DEGREES_OF_FREEDOM = 3.0
# Draws on one side of an indicator that are needed to fit its coefficient there.
FEW_DRAWS = 8


@dataclass(frozen=True, eq=False)
class Switches:
    """Proposals for the `entries`, each an indicator's coordinate and then its coefficients'.

    `means` and `spreads` have shape (sides, entries, coefficients). `pairs` has the chance that two
    entries switch together; the diagonal is for one alone.
    """

    entries: np.ndarray
    means: np.ndarray
    spreads: np.ndarray
    pairs: np.ndarray

    @staticmethod
    def fitted(entries: np.ndarray, points: np.ndarray) -> Switches:
        on, values = points[:, entries[:, 0]] >= 0.5, points[:, entries[:, 1:]]
        means, spreads = np.empty((2, 2, *values.shape[1:]))
        for side, entry in np.ndindex(2, len(entries)):
            own = np.unique(values[on[:, entry] == side, entry], axis=0)
            # A side that this entry seldom takes is like that side of the others.
            own = own if len(own) >= FEW_DRAWS else values[on == side]
            own = own if len(own) >= FEW_DRAWS else values[:, entry]
            means[side, entry], spreads[side, entry] = own.mean(axis=0), own.std(axis=0) + 1e-100
        centred = on - on.mean(axis=0)
        centred /= np.linalg.norm(centred, axis=0) + 1e-100
        rivalry = (centred.T @ centred).clip(max=0) ** 2 + 1e-3
        np.fill_diagonal(rivalry, 0)
        pairs = rivalry / max(rivalry.sum(), 1e-100) + np.eye(len(entries)) / len(entries)
        return Switches(entries, means, spreads, pairs / pairs.sum())

    def propose(
        self, points: np.ndarray, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """New points, and the log ratio of the chances to go back and to go there."""
        picks = rng.choice(self.pairs.size, len(points), p=self.pairs.ravel())
        first, second = np.divmod(picks, len(self.entries))
        moved, correction = points.copy(), np.zeros(len(points))
        for chosen, chains in [
            (first, np.arange(len(points))),
            (second, np.flatnonzero(first != second)),
        ]:
            entry = chosen[chains]
            indicator, coefficients = (
                (chains, self.entries[entry, 0]),
                (chains[:, None], self.entries[entry, 1:]),
            )
            side = (points[indicator] >= 0.5).astype(int)
            old = (points[coefficients] - self.means[side, entry]) / self.spreads[side, entry]
            new = rng.standard_t(DEGREES_OF_FREEDOM, old.shape)
            moved[indicator] = 1 - points[indicator]
            moved[coefficients] = self.means[1 - side, entry] + self.spreads[1 - side, entry] * new
            heights = stats.t.logpdf([old, new], DEGREES_OF_FREEDOM)
            widths = np.log(self.spreads[1 - side, entry] / self.spreads[side, entry])
            correction[chains] += (heights[0] - heights[1] + widths).sum(axis=1)
        return moved, correction
