"""A few weighted rows that stand for many with unknown inputs, which are costly to evaluate."""

from dataclasses import replace

import numpy as np
from scipy.linalg import helmert

from pymc_newhyp.data.rows import Block, Rows
from pymc_newhyp.inference import engine, quadrature
from pymc_newhyp.inference.fit import log_mean_exp
from pymc_newhyp.inference.target import Target
from pymc_newhyp.model.interface import Model

RANKS = (24, 64, 160)
NEARLY_ALL = 0.9
# How many times the spread of a rough fit the probes reach, and how many are kept back as a test.
REACH, UNSEEN = 4, 64


def by_moments(block: Block) -> Block:
    """Rows with the same means and covariances, which are all that a normal linear model sees."""
    assert block.unknown
    rows, features = block.rows, block.unknown.features
    parts = [x.reshape(rows.count, -1) for x in (*rows.columns.values(), features)]
    values = np.hstack(parts)
    centre, scale = values.mean(axis=0), values.std(axis=0).clip(1e-300)
    varies = scale > 1e-12 * np.abs(centre)
    _, sizes, axes = np.linalg.svd((values - centre) / scale * varies, full_matrices=False)
    axes = (sizes[:, None] * axes * scale)[sizes > 1e-9 * sizes[0]]
    count = len(axes) + 1
    corners = centre + np.sqrt(count / rows.count) * helmert(count).T @ axes
    *columns, features = np.split(corners, np.cumsum([x.shape[1] for x in parts[:-1]]), axis=1)
    shaped = {
        n: x.reshape(count, *rows.columns[n].shape[1:])
        for n, x in zip(rows.columns, columns, strict=True)
    }
    unknown = replace(block.unknown, features=features)
    return Block(Rows(shaped, count), np.full(count, rows.count / count), unknown=unknown)


def by_probes(model: Model, block: Block, most: int, rng: np.random.Generator) -> Block | None:
    """At `most` so many of the rows, weighted to give the likelihood of all at many parameters.

    The error that is left adds to the rows' own noise, so they then count for fewer.
    """
    assert block.unknown and block.weights is not None
    unknown, count = block.unknown, len(block.unknown.features)
    ranks = [rank for rank in RANKS if rank <= min(count / 2, max(most, RANKS[0]))]
    # A sum over levels could fit a few heavy rows far better than it does all of them.
    if not ranks or not model.prior.size or (unknown.levels > 1 and unknown.rule != "normal"):
        return None
    probes = quadrature.around(Target(model, [engine.sketch(block, rng)]), REACH, rng)
    values = np.vstack([_row_values(model, block, x, rng) for x in np.array_split(probes, 32)])
    values = values[np.isfinite(values).all(axis=1)]
    fitted, unseen, merged = values[UNSEEN:], values[:UNSEEN], None
    for rank in (x for x in ranks if 1.5 * x <= len(fitted)):
        weights = quadrature.fewer_rows(fitted, np.ones(count), rank)
        errors = unseen @ (weights - 1)
        # The rows' own noise moves a probe's log likelihood by about this much.
        noise = np.sqrt(count) * (unseen - values[values.sum(axis=1).argmax()]).std(axis=1)
        ratio = np.quantile(np.abs(errors - np.median(errors)) / noise.clip(1e-9), 0.8)
        kept = np.flatnonzero(weights)
        places = (count * np.arange(unknown.levels)[:, None] + kept).ravel()
        merged = Block(
            block.rows.take(places),
            block.weights[places] * np.tile(weights[kept], unknown.levels),
            unknown=replace(unknown, features=unknown.features[kept]),
        ).tempered(share := 1 / (1 + ratio**2))
        if share > NEARLY_ALL:
            break
    return merged


def _row_values(
    model: Model, block: Block, points: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each row's log likelihood, roughly, under one draw of the error in its unknown inputs."""
    assert block.unknown and block.weights is not None
    unknown, chances = block.unknown, block.weights.reshape(block.unknown.levels, -1)
    errors = unknown.features @ rng.normal(size=(len(unknown.ratios), unknown.size + len(chances)))
    shifts = np.tile(errors[:, : unknown.size], (len(chances), 1))
    odds = chances * np.exp(errors[:, unknown.size :] / np.sqrt(chances.mean(axis=1))).T
    step = rng.normal(size=unknown.size)
    nodes = [side * step / np.linalg.norm(step) for side in (-1, 1)] if unknown.size else [step]
    values = np.array(
        [model.pointwise(points, unknown.moved(block.rows, shifts + x)) for x in nodes]
    )
    if unknown.rule != "normal":
        return log_mean_exp(values)
    by_level = values.mean(axis=0).reshape(len(points), *chances.shape)
    return (by_level * odds / odds.sum(axis=0)).sum(axis=1)
