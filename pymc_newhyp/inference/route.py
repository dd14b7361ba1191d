"""Which route a fit takes: the cheapest that can be trusted.

1. Reweight the draws by the new rows, for as long as enough of them stay effective.
2. Otherwise draw afresh against all rows so far, so that errors do not pile up: by importance
   sampling from one Student-t, from a mixture that grows, mode by mode, or by MCMC.

A missed mode passes every diagnostic of the draws. So a search for modes comes before the first
fit, and again whenever the rows have grown, a batch surprises or a minor mode gains ground.
"""

from dataclasses import dataclass
from enum import StrEnum

import numpy as np

# Shares of their effective size: draws that keep the first are reweighted, and a batch that leaves
# less than the second has surprised them.
STILL_EFFECTIVE, SURPRISED = 0.4, 0.01
# The growth in rows that calls for another search. Among few rows a new mode needs only a few
# nats, which is too little to notice from afar.
MULTIMODAL_GROWTH, FEW_ROWS_GROWTH, MANY_ROWS_GROWTH, MANY_ROWS = 1.3, 1.5, 4.0, 100
# Up to this many parameters, MCMC would do no better than the adaptive mixture.
FEW_PARAMETERS = 6
# Up to this many, the mixture can still finish what MCMC has begun. On the ridge of a past that
# lacks an input, it does better than chains for longer.
MAX_MIXTURE_SIZE, MAX_RIDGE_SIZE = 24, 32
# Up to this many, old draws can shape a Student-t without a peak to help.
MAX_PEAKLESS_SIZE = 30


class Route(StrEnum):
    EXACT = "exact"
    PRIOR = "prior draws"
    REWEIGHTING = "reweighting"
    SEARCH = "search for modes"
    IMPORTANCE = "importance sampling"
    MIXTURE = "adaptive mixture"
    PER_MODE = "one fit for each mode"
    MCMC = "MCMC"


@dataclass(frozen=True)
class Situation:
    """All that the choice of route depends on.

    Attributes
    ----------
    size, funnel
        The number of parameters, and whether a hierarchy narrows their prior into a funnel.
    rows, searched_at
        How many rows the likelihood counts for, now and at the last search; zero if there was none.
    mixture
        Whether its likelihood is one, whose components may trade places as rows arrive.
    is_prior
        Whether the target is a prior that can be drawn from.
    effective, accurate
        The share of their effective size that the old draws keep, and whether their error is
        within the tolerance.
    surprised, minor_mode_rising
        Whether the batch alone has all but wiped them out, or has favoured somewhere else.
    leading
        Whether this is the likeliest of a hypothesis's fits. Only that searches as the rows grow.
    searched, multimodal
        Whether this fit has made a search, and whether the last search left several modes open.
    peak
        Whether it has a smooth peak, or none has been looked for.
    failed
        The routes that this fit has tried, and whose checks have rejected it.
    """

    size: int
    funnel: bool = False
    rows: float = 0.0
    searched_at: float = 0.0
    mixture: bool = False
    is_prior: bool = False
    effective: float = 0.0
    accurate: bool = False
    surprised: bool = False
    minor_mode_rising: bool = False
    leading: bool = True
    searched: bool = False
    multimodal: bool = False
    peak: bool = True
    failed: tuple[Route, ...] = ()


def choose_route(now: Situation) -> tuple[Route, str]:
    """The next thing to try, and why. The engine asks again after a search or a failure."""
    if not now.size:
        return Route.EXACT, "it has no parameter"
    if now.is_prior:
        return Route.PRIOR, "it has no rows yet"
    if not now.searched:
        if reason := _search_is_due(now):
            return Route.SEARCH, reason
        if now.effective >= STILL_EFFECTIVE and now.accurate:
            return Route.REWEIGHTING, "enough of the draws stayed effective"
        if now.surprised:
            return Route.SEARCH, "the batch surprised it"
        if now.multimodal or now.mixture:
            return Route.SEARCH, "new draws must weigh the modes again"
    shape = "it has one mode" if now.peak else "it has no smooth peak"
    shape = "it may have several modes" if now.multimodal else shape
    reason = ", and ".join([shape, *(f"{route} did not serve" for route in now.failed)])
    suitable = {
        Route.IMPORTANCE: not now.multimodal and (now.peak or now.size <= MAX_PEAKLESS_SIZE),
        Route.PER_MODE: now.multimodal and now.size > MAX_MIXTURE_SIZE,
        Route.MIXTURE: now.size <= FEW_PARAMETERS and not now.funnel,
        Route.MCMC: True,
    }
    return next(r for r, suits in suitable.items() if suits and r not in now.failed), reason


def _search_is_due(now: Situation) -> str:
    if not now.searched_at:
        return "this is its first fit"
    if now.minor_mode_rising:
        return "the new rows favour somewhere else"
    growth = np.clip(
        MANY_ROWS_GROWTH * now.searched_at / MANY_ROWS, FEW_ROWS_GROWTH, MANY_ROWS_GROWTH
    )
    grown = now.rows >= now.searched_at * (MULTIMODAL_GROWTH if now.multimodal else growth)
    return "the rows have grown" if grown and (now.leading or now.multimodal) else ""
