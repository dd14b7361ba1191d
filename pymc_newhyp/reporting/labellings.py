"""Notice when draws that are to be averaged give a mixture's components different labels.

A component is known by the rows that it claims. Two draws are labelled alike if the component of
each number claims about the same rows in both.
"""

from collections.abc import Mapping, Sequence
from itertools import combinations

import numpy as np
from scipy.special import softmax

from pymc_newhyp.algorithm.state import Member
from pymc_newhyp.model.layout import Factoring

ROWS = 200
# Correlations of claims: of one component under two labels, and its lead over the same label's.
SAME, LEAD = 0.7, 0.5
SOME_DRAWS = 0.02
MAX_COMPONENTS = 10


def mixed_up(
    sources: Sequence[tuple[Member, np.ndarray]], values: Mapping[str, np.ndarray]
) -> list[str]:
    """The names of those `values` that differ by labelling.

    `values` has one draw for each point of each source, in order.
    """
    count = min(ROWS, *(member.posterior.store.count for member, _ in sources))
    claims = [_claims(member, points, count) for member, points in sources]
    sizes = [0 if claim is None else claim.shape[2] for claim in claims]
    lengths = [len(points) for _, points in sources]
    found: dict[str, None] = {}
    for size in set(sizes) - {0}:
        alike = np.concatenate([x for x in claims if x is not None and x.shape[2] == size])
        switched = _switched(alike)
        if SOME_DRAWS < switched.mean() < 1:
            chosen = np.repeat(np.equal(sizes, size), lengths)
            found |= {name: None for name, x in values.items() if _differ(x[chosen], switched)}
    for member in dict.fromkeys(m for (m, _), x in zip(sources, claims, strict=True) if x is None):
        points = np.vstack([points for owner, points in sources if owner is member])
        if (traded := _trading_places(member, points)) is not None:
            own = np.repeat([owner is member for owner, _ in sources], lengths)
            found |= {name: None for name, x in values.items() if _differ(x[own], traded)}
    return list(found)


def _trading_places(member: Member, points: np.ndarray) -> np.ndarray | None:
    """For a mixture written another way: the draws in which two entries of a vector are swapped.

    Predictors that stand in for each other also trade values, and are rightly averaged.
    """
    prior = member.model.prior
    if not any(fit and fit.multimodal for fit in member.posterior.fits) or prior.indicators:
        return None
    for draws in prior.to_natural(points):
        if draws.ndim != 2 or draws.dtype.kind != "f" or draws.shape[1] > MAX_COMPONENTS:
            continue
        for pair in combinations(range(draws.shape[1]), 2):
            switched, places = np.greater(*draws[:, pair].T), np.sort(draws[:, pair])
            gaps = places[:, 1] - places[:, 0]
            apart = np.quantile(gaps, 0.05) > np.median(gaps) / 4 > 0
            if (
                apart
                and abs(switched.mean() - 0.5) < 0.5 - SOME_DRAWS
                and not _differ(places, switched)
            ):
                return switched
    return None


def _claims(member: Member, points: np.ndarray, count: int) -> np.ndarray | None:
    """Each free component's share of each of the last rows, standardised over those rows."""
    model, rows = member.model, member.posterior.store.rows
    if count < 2 or model.components is None:
        return None
    rows = rows.take(slice(-count, None)) if model.factoring is Factoring.INDEPENDENT else rows
    logs = model.run(model.components, points, rows)[0][:, -count:]
    with np.errstate(invalid="ignore"):
        shares = np.nan_to_num(softmax(logs, axis=2))
        # A component that is fixed but for its weight has a label of its own.
        free = np.nan_to_num(np.ptp(logs - logs[:, :1], axis=0)).max(axis=0) > 1e-9
    if model.labels or any(parameter.ordered for parameter in model.prior.parameters):
        shares = np.broadcast_to(shares.mean(axis=0), shares.shape)
    shares = (shares - shares.mean(axis=1, keepdims=True)) * free
    return shares / np.linalg.norm(shares, axis=1, keepdims=True).clip(1e-6)


def _switched(claims: np.ndarray) -> np.ndarray:
    """Which draws have another labelling than the commonest."""
    flat = claims.reshape(len(claims), -1)
    usual = claims[np.argmax(((flat @ flat.T) ** 3).sum(axis=1))]
    correlations = usual.T @ claims
    lead = correlations - np.diagonal(correlations, axis1=1, axis2=2)[..., None]
    return ((correlations > SAME) & (lead > LEAD)).any(axis=(1, 2))


def _differ(draws: np.ndarray, switched: np.ndarray) -> bool:
    usual, others = draws[~switched].astype(float), draws[switched].astype(float)
    chance = 4 * draws.std(axis=0) * np.sqrt(1 / len(usual) + 1 / len(others))
    gap = np.abs(usual.mean(axis=0) - others.mean(axis=0))
    return bool(np.any(gap > np.maximum(chance, usual.std(axis=0) / 2) + 1e-12))
