"""The tilt's integral over the forecast, as a weighted likelihood of a few outcomes a row.

The log likelihood of a row's predictive draws, seen as a function of the parameters, spans a space
of few dimensions: two for a normal or a Gamma, and about ten, to good accuracy, for a Student-t.
Non-negative weights on that many draws reproduce the mean over all of them. Where that is not
exact, the draws are first cut into bins, so that no node counts for more than about two rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np

from pymc_newhyp.data.rows import Block, Rows
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.inference import engine
from pymc_newhyp.inference.fit import resample
from pymc_newhyp.inference.target import Target
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Factoring

MAX_RANK = 9
FEW_NODES = 3
MANY_NODES = 1500
NODES_AT_ONCE = 2**18
# Bins over all rows. A mixture can put a narrow component anywhere, so it needs more.
FEW_BINS, MIXTURE_BINS, MANY_BINS = 16, 64, 256
PILOT_STRENGTH, PILOT_NODES = 16, 300


@dataclass(frozen=True, eq=False)
class Nodes:
    """Predictive draws, each given by its design row and its draw, with weights.

    They are in order of `groups`, within each of which the inputs are the same.
    """

    rows: np.ndarray
    draws: np.ndarray
    weights: np.ndarray
    groups: np.ndarray

    def take(self, index: np.ndarray | slice) -> Nodes:
        return Nodes(*(values[index] for values in vars(self).values()))

    @staticmethod
    def join(parts: list[Nodes]) -> Nodes:
        return Nodes(*(np.concatenate([vars(p)[name] for p in parts]) for name in vars(parts[0])))

    @property
    def starts(self) -> np.ndarray:
        """The position of each group's first node."""
        return np.flatnonzero(np.diff(self.groups, prepend=-1))

    def by_group(self, nodes: int) -> Iterator[slice]:
        """Slices of whole groups, each with about this many `nodes` or more."""
        starts = self.starts
        cuts = starts[np.unique(starts // nodes, return_index=True)[1]]
        return map(slice, cuts, [*cuts[1:], len(self.rows)])


@dataclass(frozen=True, eq=False)
class Integrand:
    """A model's log likelihood of `outcomes`, of shape (draws, rows), at the rows of `design`."""

    model: Model
    design: Rows
    outcomes: Mapping[str, np.ndarray]

    def _rows(self, rows: np.ndarray, draws: np.ndarray) -> Rows:
        outcomes = {name: values[draws, rows] for name, values in self.outcomes.items()}
        return self.design.take(rows).with_columns(outcomes)

    def _layers(self, nodes: Nodes) -> Iterator[tuple[Rows, np.ndarray, np.ndarray]]:
        """Rows to evaluate, the nodes among them, and where those are in them."""
        everything = np.arange(len(nodes.rows))
        if self.model.factoring is Factoring.INDEPENDENT:
            yield self._rows(nodes.rows, nodes.draws), everything, everything
            return
        # The model takes only its own rows, so each layer gives every row one outcome.
        starts, draws = (
            np.flatnonzero(np.diff(nodes.rows, prepend=-1)),
            np.zeros(self.design.count, int),
        )
        counts = np.diff(starts, append=len(everything))
        for depth in range(counts.max()):
            chosen = starts[counts > depth] + depth
            draws[nodes.rows[chosen]] = nodes.draws[chosen]
            yield self._rows(np.arange(len(draws)), draws), chosen, nodes.rows[chosen]

    def at(self, probes: np.ndarray, nodes: Nodes) -> np.ndarray:
        """Of shape (probes, nodes)."""
        values = np.empty((len(probes), len(nodes.rows)))
        for rows, chosen, where in self._layers(nodes):
            values[:, chosen] = self.model.pointwise(probes, rows)[:, where]
        return values

    def blocks(self, nodes: Nodes) -> tuple[Block, ...]:
        blocks = []
        for rows, chosen, where in self._layers(nodes):
            weights = np.zeros(rows.count)
            weights[where] = nodes.weights[chosen] / nodes.weights.sum()
            blocks.append(Block(rows, weights))
        return tuple(blocks)


def integrate(
    integrand: Integrand, strength: float, rng: np.random.Generator
) -> tuple[tuple[Block, ...], float]:
    """Blocks whose log likelihood is `L`, and the share of the forecast that they leave out.

    The blocks are fine enough for tilts up to `strength`.
    """
    prior, separable = integrand.model.prior, integrand.model.factoring is Factoring.INDEPENDENT
    width = sum(values[0, 0].size for values in integrand.outcomes.values())
    rank = min(width * (width + 3) // 2, 20)
    probes = np.vstack([prior.draw(4 + 2 * rank, rng), rng.normal(0, 1, (3, prior.size))])
    probes, every = prior.supported(probes), _distinct_draws(integrand)
    nodes, found = _reduce(integrand, every, probes, rank)
    continuous = any(x.dtype.kind == "f" for x in integrand.outcomes.values())
    if continuous and found < rank and len(nodes.rows):
        # Seen from far off the forecast's scale, as with raw covariates, rounding hides its spread.
        probes = np.vstack([_pilot_draws(integrand, every, probes, rng)[: 2 + rank], probes[:6]])
        nodes, found = _reduce(integrand, every, probes, rank)
    exact = found <= rank
    if not len(nodes.rows):
        raise NewhypError(
            "it gives no probability to any outcome that the forecast expects, so the forecast "
            "says nothing about it. Check its outcome's scale, or pass `strength=0`."
        )
    kept = np.bincount(nodes.rows, nodes.weights, integrand.design.count)

    # What a row has lost outside the support is made up within that row.
    nodes = nodes if exact else every.take(kept[every.rows] > 0)
    nodes = replace(nodes, weights=nodes.weights / kept[nodes.rows])
    nodes = _pooled(integrand, nodes) if separable else nodes
    pilot = cache(partial(_pilot_draws, integrand, nodes, probes, rng))
    if not exact:
        # Now it matters where the probes are, and a flexible model could fit a few heavy nodes.
        probes = np.vstack([pilot()[:18], probes[:6]])
        least = FEW_BINS if integrand.model.components is None else MIXTURE_BINS
        bins = int(np.ceil(np.clip(strength, least, MANY_BINS) / len(nodes.starts)))
        nodes, rank = _binned(nodes, bins), max(rank, MAX_RANK // bins)
    nodes, _ = _reduce(integrand, nodes, probes, rank)
    # Only a density can rise without bound at a heavy node.
    enough = 0 if exact or not continuous else int(min(3 * strength, MANY_NODES))
    if separable and len(nodes.rows) > (MANY_NODES if exact else max(enough, MANY_NODES // 4)):
        nodes = _merge_rows(integrand, nodes, pilot(), enough)
    return integrand.blocks(nodes), max(0.0, round(1 - kept.mean(), 12))


def mean_log_likelihood(integrand: Integrand, probes: np.ndarray) -> np.ndarray:
    """`L` at each probe, from every draw that all the probes make possible."""
    nodes, total, rows = _distinct_draws(integrand), np.zeros(len(probes)), 0
    for some in nodes.by_group(NODES_AT_ONCE // 4):
        chunk = nodes.take(some)
        values = integrand.at(probes, chunk)
        possible = np.isfinite(values).all(axis=0)
        chunk, values = chunk.take(possible), values[:, possible]
        kept = np.bincount(chunk.rows, chunk.weights)
        total += values @ (chunk.weights / kept[chunk.rows])
        rows += int(np.count_nonzero(kept))
    return total / max(rows, 1)


def _binned(nodes: Nodes, bins: int) -> Nodes:
    """Each group cut into `bins` groups of equal weight."""
    starts, before = nodes.starts, np.cumsum(nodes.weights) - nodes.weights
    group = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(before)))
    share = (before - before[starts][group]) / np.add.reduceat(nodes.weights, starts)[group]
    return replace(nodes, groups=group * bins + np.minimum(share * bins, bins - 1).astype(int))


def _pooled(integrand: Integrand, nodes: Nodes) -> Nodes:
    """The nodes, with all design rows that have the same inputs in one group."""
    count = integrand.design.count
    inputs = [
        np.zeros((count, 1)),
        *(x.reshape(count, -1) for x in integrand.design.columns.values()),
    ]
    groups = np.unique(np.hstack(inputs), axis=0, return_inverse=True)[1][nodes.rows]
    outcomes = next(iter(integrand.outcomes.values()))[nodes.draws, nodes.rows]
    order = np.lexsort([outcomes.reshape(len(groups), -1)[:, 0], groups])
    return replace(nodes, groups=groups).take(order)


def _distinct_draws(integrand: Integrand) -> Nodes:
    """Each row's distinct draws, short of those so far out that their mean would never settle."""
    count, rows = next(iter(integrand.outcomes.values())).shape[:2]
    values = np.concatenate(
        [x.reshape(count, rows, -1) for x in integrand.outcomes.values()], axis=2
    )
    values = np.ascontiguousarray(values.swapaxes(0, 1))
    order = np.argsort(values[..., 0], axis=1)
    values = np.take_along_axis(values, order[..., None], axis=1)
    ranked = values if values.shape[2] == 1 else np.sort(values, axis=1)
    tail = (count + 50) // 100
    low, high = ranked[:, [tail]], ranked[:, [-1 - tail]]
    with np.errstate(invalid="ignore"):
        reach = np.where(high > low, 2 * (high - low), np.inf)
        near = (np.isfinite(values) & (values >= low - reach) & (values <= high + reach)).all(
            axis=2
        )
    differs = np.ones((rows, count), bool)
    differs[:, 1:] = (values[:, 1:] != values[:, :-1]).any(axis=2)
    firsts = np.flatnonzero(differs)
    weights, owners = np.diff(firsts, append=differs.size) / count, firsts // count
    nodes = Nodes(owners, order.ravel()[firsts], weights, owners)
    return nodes.take(near.ravel()[firsts])


def _reduce(
    integrand: Integrand, nodes: Nodes, probes: np.ndarray, max_rank: int
) -> tuple[Nodes, int]:
    """A few nodes for each group, all within the support, and the largest group's rank.

    They are exact if that is within `max_rank`.
    """
    parts, found = [nodes.take(slice(0))], 0
    for many in nodes.by_group(NODES_AT_ONCE):
        chunk = nodes.take(many)
        values = integrand.at(probes, chunk)
        supported = np.isfinite(values).any(axis=0)
        if not supported.all():
            chunk, values = chunk.take(supported), values[:, supported]
        weights, starts = chunk.weights.copy(), chunk.starts
        sizes = np.diff(starts, append=len(weights))
        starts, sizes = starts[sizes > FEW_NODES, None], sizes[sizes > FEW_NODES, None]
        # Groups of like size go together, each padded with weightless copies of its last node.
        for magnitude in np.unique(magnitudes := np.log2(sizes[:, 0]).astype(int)):
            first, size = starts[magnitudes == magnitude], sizes[magnitudes == magnitude]
            offsets = np.arange(size.max())
            index = first + np.minimum(offsets, size - 1)
            padded = weights[index] * (offsets < size)
            fewer, rank = _fewer_weights(values[:, index].swapaxes(0, 1), padded, max_rank)
            weights[index] = 0
            np.add.at(weights, index[fewer > 0], fewer[fewer > 0])
            found = max(found, rank)
        parts.append(replace(chunk, weights=weights).take(weights > 0))
    return Nodes.join(parts), found


def _fewer_weights(
    values: np.ndarray, weights: np.ndarray, max_rank: int
) -> tuple[np.ndarray, int]:
    """Weights, mostly zero, with the same weighted sum of each group's values at each probe.

    `values` has shape (groups, probes, nodes). Also returns the largest rank of a group's values.
    """
    from scipy.optimize import nnls

    finite, nodes = np.isfinite(values), weights.shape[1]
    with np.errstate(all="ignore"):
        means = values @ weights[..., None] / weights.sum(axis=1)[:, None, None]
        centred = values - means
        spreads = np.sqrt(np.einsum("gpn,gpn->gp", centred, centred) / nodes)[..., None]
        # A probe at which the draws differ only by rounding would pass for one more dimension.
        telling = (spreads > 1e-8 * np.abs(means)) & (spreads < np.inf)
        centred = np.where(telling, centred / spreads, 0.0)
    variances, directions = np.linalg.eigh(centred @ centred.swapaxes(1, 2) / nodes)
    real = variances > 1e-11 * variances[:, -1:]
    leading = directions / np.sqrt(np.where(real, variances, np.inf))[:, None]
    features = leading[..., -max_rank:].swapaxes(1, 2) @ centred
    systems = np.concatenate([np.ones_like(features[:, :1]), features], axis=1)
    sums, patience = (systems @ weights[..., None])[..., 0], 50 * max_rank + 100
    fewer = np.array([nnls(*x, maxiter=patience)[0] for x in zip(systems, sums, strict=True)])
    # Where the support depends on the parameters, the outermost draws are what bounds them.
    bounded = (finite.any(axis=2) & ~finite.all(axis=2)).any(axis=1)
    least = np.where(weights > 0, weights, np.inf).min(axis=1) * bounded
    fewer[:, [0, -1]] = np.maximum(fewer[:, [0, -1]], least[:, None])
    return fewer, int(real.sum(axis=1).max())


def _pilot_draws(
    integrand: Integrand, nodes: Nodes, probes: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draws around a roughly tilted prior, at one to three times its spread."""
    chosen, counts = np.unique(resample(nodes.weights, PILOT_NODES, rng), return_counts=True)
    nodes = replace(nodes.take(chosen), weights=counts.astype(float))
    nodes = nodes.take(np.isfinite(integrand.at(probes, nodes)).any(axis=0))
    return around(Target(integrand.model, integrand.blocks(nodes)), 3, rng)


def around(one_row: Target, reach: float, rng: np.random.Generator) -> np.ndarray:
    """Draws around a rough fit to a few times `one_row`, at up to `reach` times its spread."""
    model = one_row.model
    fit = engine.first_fit(Target(model).times(one_row.blocks, PILOT_STRENGTH), 1.0, rng)
    points = fit.points[rng.permutation(resample(fit.weights, 320, rng))]
    centre = points.mean(axis=0)
    return model.prior.supported(
        centre + (points - centre) * rng.uniform(1, reach, (len(points), 1))
    )


def fewer_rows(values: np.ndarray, weights: np.ndarray, rank: int, enough: int = 0) -> np.ndarray:
    """Weights, of which `rank + 1` or `enough` are not zero, with like sums of `values`."""
    weights = weights.copy()
    # Halve the rows at each pass, by reducing groups of them as if each group were one.
    while len(live := np.flatnonzero(weights)) > max(rank + 1, enough):
        starts = np.unique(np.linspace(0, len(live), 2 * rank + 2, endpoint=False).astype(int))
        totals = np.add.reduceat(weights[live], starts)
        means = np.add.reduceat(values[:, live] * weights[live], starts, axis=1) / totals
        factors = _fewer_weights(means[None], totals[None], rank)[0][0] / totals
        weights[live] *= np.repeat(factors, np.diff(starts, append=len(live)))
    return weights


def _merge_rows(integrand: Integrand, nodes: Nodes, probes: np.ndarray, enough: int) -> Nodes:
    """The same reduction across rows, kept only if it holds at probes that it has not seen."""
    values = integrand.at(probes, nodes)
    values = values[np.isfinite(values).all(axis=1)]
    fitted, unseen = values[64:], values[:64]
    if len(fitted) < 128 or len(fitted) < 2 * integrand.model.prior.size:
        return nodes
    weights = fewer_rows(fitted, nodes.weights, len(fitted) // 2, enough)
    before, after = unseen @ nodes.weights, unseen @ weights
    errors = np.abs(after - before - np.median(after - before))
    if np.quantile(errors / (before.max() - before + 0.01 * weights.sum()), 0.9) > 0.02:
        return nodes
    return replace(nodes, weights=weights).take(weights > 0)
