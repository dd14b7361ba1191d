"""What a newcomer's likelihood shows of itself at a few trial points."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np

from pymc_newhyp.data.levels import takeable
from pymc_newhyp.data.rows import Block, Rows, chunks
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.model.interface import Model

FEW_VALUES = 7
SOME_ROWS, MANY_ROWS = 300, 20_000
MAX_TERMS = 200
VALUES_AT_ONCE = 2**20


def _probes(model: Model, count: int, rng: np.random.Generator) -> np.ndarray:
    """Points that saturate nothing, then prior draws, and then points far afield."""
    prior = model.prior
    near, far = (rng.normal(0, scale, (count, prior.size)) for scale in (0.3, 4))
    return prior.supported(np.vstack([near, prior.draw(count, rng), far]))


def possible_rows(model: Model, rows: Rows, rng: np.random.Generator) -> np.ndarray:
    """Whether the model can take each row, and gives its outcome any probability."""
    codes = [rows.columns[name] for name in model.inputs if model.columns[name].whole]
    allowed = takeable(
        rows.count, codes, lambda some: model.check(rows.take(some).only(model.inputs))
    )
    possible = np.zeros(rows.count, bool)
    for probes in np.array_split(_probes(model, 24, rng), [2, 8]):
        doubted = np.flatnonzero(allowed & ~possible)
        for some in chunks(len(doubted), len(probes), VALUES_AT_ONCE) if len(probes) else ():
            values = model.pointwise(probes, rows, doubted[some])
            possible[doubted[some]] = np.isfinite(values).any(axis=0)
    return possible


def distinct_outcomes(model: Model, rows: Rows) -> float:
    """How many different outcomes the rows have; infinitely many if those are continuous."""
    names = [name for name in rows.columns if name not in model.inputs]
    if not all(model.columns[name].whole for name in names):
        return np.inf
    values = np.hstack(
        [rows.columns[n][:MANY_ROWS].reshape(min(rows.count, MANY_ROWS), -1) for n in names]
    )
    return len(np.unique(values, axis=0))


def is_normal(model: Model, rows: Rows, rng: np.random.Generator) -> bool:
    """Whether each row's likelihood is a normal density of its one outcome."""
    column = model.outcomes[0].column if len(model.outcomes) == 1 else ""
    if not column or model.columns[column].whole or model.columns[column].row_shape:
        return False
    outcomes, probes = rows.columns[column], _probes(model, 3, rng)[:6]
    step = float(np.ptp(outcomes)) or 1.0
    low, middle, high, far = (
        model.pointwise(probes, rows.with_columns({column: outcomes + step * side}))
        for side in (-1, 0, 1, 2.5)
    )
    with np.errstate(all="ignore"):
        bend, slope = 2 * middle - low - high, (high - low) / 2
        expected = np.log(bend / (2 * np.pi * step**2)) / 2 - bend / 2 * (2.5 - slope / bend) ** 2
        # Far from the outcome, rounding hides the bend.
        clear = bend > 1e-6 * np.abs(middle)
        return bool(
            np.isfinite(far).all()
            and clear.any()
            and np.allclose(far[clear], expected[clear], 1e-7, 1e-7)
        )


def is_parabola(
    model: Model, first: Rows, second: Rows, numbers: Collection[str], rng: np.random.Generator
) -> bool:
    """Whether the log likelihood is one, as the `numbers` move from `first` to `second`."""
    probes, values = _probes(model, 3, rng)[:6], []
    for share in (-1, -0.5, 0, 0.5, 1, 1.5, 2):
        between = {
            n: first.columns[n] + share * (second.columns[n] - first.columns[n]) for n in numbers
        }
        values.append(model.pointwise(probes, first.with_columns(between)))
    with np.errstate(invalid="ignore"):
        misfits = np.abs(np.diff(values, 3, axis=0)) / (1 + np.abs(values).max(axis=0))
        return bool(np.all(misfits < 1e-10))


def terms(model: Model, sample: Rows, rows: Rows) -> np.ndarray:
    """Columns that span the model's terms, such as squares and products, if they can be told.

    Where all parameters are zero, rows with one outcome usually have one likelihood. Its slope in
    each parameter is then that parameter's term.
    """
    size, none = model.prior.size, np.empty((rows.count, 0))
    for name in sample.columns.keys() - model.inputs:
        outcomes = sample.columns[name]
        largest = outcomes.reshape(sample.count, -1)[:, 0].argmax()
        rows = rows.with_columns({name: outcomes[[largest] * rows.count]})
    rows, steps = model.typed(rows), np.full(size, 1e-9)
    level = model.pointwise(np.zeros((1, size)), rows)
    if (
        size > MAX_TERMS
        or not np.isfinite(level).all()
        or not np.allclose(level, level[0, 0], 1e-12, 0)
    ):
        return none
    # The first pass finds steps that suit each term's scale.
    for _ in range(2):
        ahead, behind = (model.pointwise(side * np.diag(steps), rows) for side in (1, -1))
        if not np.isfinite([ahead, behind]).all():
            return none
        slopes = ahead - behind
        steps *= 1e-4 / np.abs(slopes).max(axis=1).clip(1e-11)
    return slopes[np.ptp(slopes, axis=1) > 1e-10].T


def bounds(
    model: Model, block: Block, both: Rows, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """The range of the unknown numbers, if the model is undefined beyond it, as a log would be."""
    assert (unknown := block.unknown)
    rows, probes = block.rows.sample(SOME_ROWS, rng), _probes(model, 4, rng)
    ends = 8 * np.vstack([np.eye(unknown.size), -np.eye(unknown.size)])
    if all(
        np.isfinite(model.pointwise(probes, unknown.moved(rows, x))).any(axis=0).all() for x in ends
    ):
        return {}
    return {
        name: np.array(
            [
                np.where(loadings.any(axis=0), both.columns[name].min(axis=0), -np.inf),
                np.where(loadings.any(axis=0), both.columns[name].max(axis=0), np.inf),
            ]
        )
        for name, loadings in unknown.loadings.items()
    }


def is_loose(model: Model, fit: Fit, design: Rows, old: Rows) -> bool:
    """Whether the past alone leaves the forecast at `design` much wider than the `old` outcomes."""
    rng = np.random.default_rng(0)
    design, points = design.sample(200, rng), rng.permutation(fit.resampled(256, rng))
    try:
        drawn = model.predict(points, design, rng)
    except NewhypError:
        # Its forecasts overflow, unless it cannot make any.
        with suppress(NewhypError):
            return bool(model.predict(points, old.take(slice(1)), rng))
        return False
    if distinct_outcomes(model, old) > FEW_VALUES:
        return any(
            np.any(~(_spread(x).mean(axis=0) <= 2 * _spread(old.columns[n])))
            for n, x in drawn.items()
        )
    # A few values cannot spread far, so ask how much two draws of the parameters disagree.
    gaps = []
    for position in range(32):
        rows = design.with_columns({name: x[position] for name, x in drawn.items()})
        own, other = model.pointwise(points[[position, -1 - position]], rows).mean(axis=1)
        gaps.append(own - other)
    return bool(np.mean(gaps) > 0.5)


def _spread(values: np.ndarray) -> np.ndarray:
    return np.abs(values - values.mean(axis=0)).mean(axis=0)
