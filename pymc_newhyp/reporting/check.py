"""A predictive check: the latest outcomes, counted in bins, beside the ensemble's replicates."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from pymc_newhyp.algorithm.state import State
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.forecast import Forecaster, mixture_draws
from pymc_newhyp.inference.fit import to_weights
from pymc_newhyp.model.layout import Factoring
from pymc_newhyp.reporting.plots import TEAL, shortened, styled_figure
from pymc_newhyp.streams import Stream

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_ROWS = 2000
REPLICATES = 400
BINS = 16


@dataclass(frozen=True, eq=False)
class Check:
    """One outcome's count in each bin, and the central 90% of its replicates' counts.

    The first and last bins are open, so that no replicate is lost.
    """

    name: str
    rows: int
    edges: np.ndarray
    counts: np.ndarray
    low: np.ndarray
    high: np.ndarray
    levels: list[str]

    @property
    def outside(self) -> int:
        return int(np.count_nonzero((self.counts < self.low) | (self.counts > self.high)))


def predictive_checks(state: State) -> list[Check]:
    """On the last rows that all scored hypotheses have taken in. The others take no part."""
    scored = [bool(member.posterior.store.count) for member in state.live]
    members = [member for member in state.live if member.posterior.store.count]
    if not members or not state.outcomes:
        raise NewhypError("No hypothesis has both an observed variable and rows to check it on.")
    count = min(member.posterior.store.count for member in members)
    if all(member.model.factoring is Factoring.INDEPENDENT for member in members):
        count = min(count, MAX_ROWS)
    last, rng = slice(-count, None), state.settings.rng(state.step, Stream.CHECK)
    forecasters = [
        Forecaster(m.name, m.posterior, m.posterior.store.rows.take(last)) for m in members
    ]
    weights = to_weights(state.live_log_weights[scored])
    replicates = mixture_draws(forecasters, weights, state.outcomes, REPLICATES, rng)
    checks = []
    for outcome in state.outcomes:
        observed = state.table.outcomes.rows.columns[outcome.name][last]
        levels = [str(level) for level in members[0].reader.levels.get(outcome.name, ())]
        edges = _edges(observed, outcome.discrete, len(levels))
        open_ended = np.r_[-np.inf, edges[1:-1], np.inf]
        counts = [np.histogram(x, open_ended)[0] for x in (observed, *replicates[outcome.name])]
        low, high = np.quantile(counts[1:], [0.05, 0.95], axis=0, method="nearest")
        checks.append(Check(outcome.name, count, edges, counts[0], low, high, levels))
    return checks


def _edges(observed: np.ndarray, discrete: bool, levels: int) -> np.ndarray:
    if not discrete:
        return np.histogram_bin_edges(observed, BINS, tuple(np.quantile(observed, [0.005, 0.995])))
    low, high = (0, levels - 1) if levels else np.quantile(observed, [0, 0.995], method="higher")
    width = 1 if levels else (high - low) // BINS + 1
    return np.arange(low, max(high, low + 1) + width + 1, width) - 0.5


def draw_check(check: Check) -> Figure:
    centres, width = (check.edges[1:] + check.edges[:-1]) / 2, check.edges[1] - check.edges[0]
    with styled_figure(3.0) as figure:
        axes = figure.subplots()
        band: dict[str, Any] = {
            "color": TEAL,
            "edgecolor": TEAL,
            "alpha": 0.5,
            "label": "predicted (90% range)",
        }
        axes.bar(centres, check.high - check.low, 0.8 * width, check.low, **band)
        axes.plot(centres, check.counts, "o", color="0.15", label="observed", clip_on=False)
        axes.set(xlabel=shortened(check.name, 50), ylabel="count")
        axes.set_ylim(0, 1.08 * max(check.high.max(), check.counts.max()))
        axes.locator_params(axis="y", integer=True)
        axes.locator_params(axis="x", nbins=6, integer=bool(check.edges[0] % 1 == 0.5))
        if 0 < len(check.levels) <= 6:
            axes.set_xticks(centres, [shortened(x, 60 // len(centres)) for x in check.levels])
        figure.legend(loc="outside lower center", ncols=2)
    return figure
