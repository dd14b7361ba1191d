"""The tilt's integral over the forecast, as a weighted likelihood of a few outcomes a row.

The log likelihood of a row's predictive draws, seen as a function of the parameters, spans a space
of few dimensions: two for a normal or a Gamma, and about ten, to good accuracy, for a Student-t.
Non-negative weights on that many draws reproduce the mean over all of them.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.inference import engine
from pymc_newhyp.inference.fit import resample
from pymc_newhyp.inference.target import Target
from pymc_newhyp.models.density import Density
from pymc_newhyp.rows import Block, Rows

MAX_RANK = 9
FEW_NODES = 3
# When to reduce across rows too: later for an exact rule, which has no pilot draws at hand.
MANY_NODES = {False: 300, True: 1500}
NODES_AT_ONCE = 2**18
PILOT_STRENGTH = 16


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

    def by_group(self, nodes: int = 1) -> Iterator[slice]:
        """Slices of whole groups, each with about this many `nodes` or more."""
        starts = self.starts
        cuts = starts[np.unique(starts // nodes, return_index=True)[1]]
        return map(slice, cuts, [*cuts[1:], len(self.rows)])


@dataclass(frozen=True, eq=False)
class Integrand:
    """A model's log likelihood of `outcomes`, of shape (draws, rows), at the rows of `design`."""

    density: Density
    design: Rows
    outcomes: Mapping[str, np.ndarray]

    def _rows(self, rows: np.ndarray, draws: np.ndarray) -> Rows:
        outcomes = {name: values[draws, rows] for name, values in self.outcomes.items()}
        return self.design.take(rows).with_columns(outcomes)

    def _layers(self, nodes: Nodes) -> Iterator[tuple[Rows, np.ndarray, np.ndarray]]:
        """Rows to evaluate, the nodes among them, and where those are in them."""
        everything = np.arange(len(nodes.rows))
        if self.density.separable:
            yield self._rows(nodes.rows, nodes.draws), everything, everything
            return
        # The model takes only its own rows, so each layer gives every row one outcome.
        starts, draws = nodes.starts, np.zeros(self.design.count, int)
        counts = np.diff(starts, append=len(everything))
        for depth in range(counts.max()):
            chosen = starts[counts > depth] + depth
            draws[nodes.rows[chosen]] = nodes.draws[chosen]
            yield self._rows(np.arange(len(draws)), draws), chosen, nodes.rows[chosen]

    def at(self, probes: np.ndarray, nodes: Nodes) -> np.ndarray:
        """Of shape (probes, nodes)."""
        values = np.empty((len(probes), len(nodes.rows)))
        for rows, chosen, where in self._layers(nodes):
            values[:, chosen] = self.density.pointwise(probes, rows)[:, where]
        return values

    def blocks(self, nodes: Nodes) -> tuple[Block, ...]:
        blocks = []
        for rows, chosen, where in self._layers(nodes):
            weights = np.zeros(rows.count)
            weights[where] = nodes.weights[chosen] / nodes.weights.sum()
            blocks.append(Block(rows, weights))
        return tuple(blocks)


def integrate(integrand: Integrand, rng: np.random.Generator) -> tuple[tuple[Block, ...], float]:
    """Blocks whose log likelihood is `L`, and the share of the forecast that they leave out."""
    prior = integrand.density.prior
    nodes = _distinct_draws(integrand)
    width = sum(values[0, 0].size for values in integrand.outcomes.values())
    exact_rank = min(width * (width + 3) // 2, 20)
    probes = _valid(
        integrand,
        np.vstack([prior.draw(4 + 2 * exact_rank, rng), rng.normal(0, 1, (3, prior.size))]),
    )
    reduced, exact, kept = _reduce(integrand, nodes, probes, exact_rank)
    if not len(reduced.rows):
        raise NewhypError(
            "it gives no probability to any outcome that the forecast expects, so the forecast "
            "says nothing about it. Check its outcome's scale, or pass `strength=0`."
        )
    rank = exact_rank if exact else max(MAX_RANK, exact_rank)
    if not exact:
        # Now it matters where the probes are: they must cover the tilted priors.
        pilot = _pilot_draws(integrand, reduced, rng)
        probes = np.vstack([pilot[:18], probes[:6]])
        reduced, _, kept = _reduce(integrand, nodes, probes, rank)
    # What a row has lost outside the support is made up within that row.
    totals = np.bincount(reduced.rows, reduced.weights)[reduced.rows]
    reduced = replace(reduced, weights=reduced.weights / totals)
    if integrand.density.separable:
        reduced, _, _ = _reduce(integrand, _pooled(integrand, reduced), probes, rank)
        if len(reduced.rows) > MANY_NODES[exact]:
            pilot = _pilot_draws(integrand, reduced, rng) if exact else pilot
            reduced = _merge_rows(integrand, reduced, pilot)
    return integrand.blocks(reduced), max(0.0, 1 - kept / integrand.design.count)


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


def _valid(integrand: Integrand, probes: np.ndarray) -> np.ndarray:
    return probes[integrand.density.prior.log_density(probes) > -np.inf]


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
    low, high = ranked[:, [count // 100]], ranked[:, [-1 - count // 100]]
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
) -> tuple[Nodes, bool, float]:
    """A few nodes for each row, whether they are exact, and the weight within the support."""
    parts, exact, kept = [nodes.take(slice(0))], True, 0.0
    for many in nodes.by_group(NODES_AT_ONCE):
        chunk = nodes.take(many)
        values = integrand.at(probes, chunk)
        supported = np.isfinite(values).any(axis=0)
        if not supported.all():
            chunk, values = chunk.take(supported), values[:, supported]
        kept += chunk.weights.sum()
        weights = chunk.weights.copy()
        for row in chunk.by_group() if len(weights) else ():
            if row.stop - row.start > FEW_NODES:
                weights[row], rank = _fewer_weights(values[:, row], weights[row], max_rank)
                exact &= rank <= max_rank
        parts.append(replace(chunk, weights=weights).take(weights > 0))
    return Nodes.join(parts), exact, kept


def _fewer_weights(
    values: np.ndarray, weights: np.ndarray, max_rank: int
) -> tuple[np.ndarray, int]:
    """Weights, mostly zero, with the same sum of each row of `values`; and the rank of those."""
    from scipy.optimize import nnls

    finite = np.isfinite(values)
    whole = finite.all(axis=1)
    usable = values[whole]
    means = usable @ weights / weights.sum()
    centred = usable - means[:, None]
    with np.errstate(over="ignore"):
        spreads = np.sqrt(np.einsum("pn,pn->p", centred, centred) / len(weights))
    # A probe at which the draws differ only by rounding would pass for one more dimension.
    telling = (spreads > 1e-8 * np.abs(means)) & (spreads < np.inf)
    centred = centred[telling] / spreads[telling, None]
    variances, directions = np.linalg.eigh(centred @ centred.T / len(weights))
    rank = int(np.sum(variances > 1e-11 * variances.max(initial=0)))
    leading = slice(len(variances) - min(rank, max_rank), None)
    features = (directions[:, leading] / np.sqrt(variances[leading])).T @ centred
    system = np.vstack([np.ones(len(weights)), features])
    fewer = nnls(system, system @ weights, maxiter=50 * len(system) + 100)[0]
    if finite[~whole].any():
        # The support depends on the parameters, and the outermost draws are what bounds them.
        fewer[[0, -1]] = np.maximum(fewer[[0, -1]], weights[[0, -1]])
    return fewer, rank


def _pilot_draws(integrand: Integrand, nodes: Nodes, rng: np.random.Generator) -> np.ndarray:
    """Draws around a roughly tilted prior, at one to three times its spread."""
    if len(nodes.rows) > 600:
        chosen, counts = np.unique(resample(nodes.weights, 600, rng), return_counts=True)
        nodes = replace(nodes.take(chosen), weights=counts.astype(float))
    blocks = [block.raised(PILOT_STRENGTH) for block in integrand.blocks(nodes)]
    fit = engine.first_fit(Target(integrand.density, blocks), 1.0, rng)
    points = fit.points[rng.permutation(resample(fit.weights, 320, rng))]
    centre = points.mean(axis=0)
    return _valid(integrand, centre + (points - centre) * rng.uniform(1, 3, (len(points), 1)))


def _merge_rows(integrand: Integrand, nodes: Nodes, probes: np.ndarray) -> Nodes:
    """The same reduction across rows, kept only if it holds at probes that it has not seen."""
    values, weights = integrand.at(probes, nodes), nodes.weights.copy()
    values = values[np.isfinite(values).all(axis=1)]
    fitted, unseen = values[64:], values[:64]
    if len(fitted) < 128 or len(fitted) < 2 * integrand.density.prior.size:
        return nodes
    rank = len(fitted) // 2
    # Halve the nodes at each pass, by reducing groups of them as if each group were one.
    while len(live := np.flatnonzero(weights)) > rank + 1:
        starts = np.unique(np.linspace(0, len(live), 2 * rank + 2, endpoint=False).astype(int))
        totals = np.add.reduceat(weights[live], starts)
        means = np.add.reduceat(fitted[:, live] * weights[live], starts, axis=1) / totals
        factors = _fewer_weights(means, totals, rank)[0] / totals
        weights[live] *= np.repeat(factors, np.diff(starts, append=len(live)))
    before, after = unseen @ nodes.weights, unseen @ weights
    errors = np.abs(after - before - np.median(after - before))
    if np.quantile(errors / (before.max() - before + 0.01 * weights.sum()), 0.9) > 0.02:
        return nodes
    return replace(nodes, weights=weights).take(weights > 0)
