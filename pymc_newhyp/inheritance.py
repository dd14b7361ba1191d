"""The past: a newcomer's likelihood of the old rows, with inputs that they lack integrated out.

    past(theta) = product over old rows of the expectation of m(y | x, z, theta) over z given x

That fixes the overall fit and the total noise, and leaves the effect of `z` free. The past is part
of the newcomer's prior, so nothing here varies with the user's seed.
"""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from pymc_newhyp.data import imputation
from pymc_newhyp.data.imputation import CannotShow
from pymc_newhyp.data.levels import takeable
from pymc_newhyp.data.rows import Block, Rows, Rule, Unknown, chunks
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.inference import merging, quadrature
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.inference.posterior import Past
from pymc_newhyp.inference.route import MAX_RIDGE_SIZE
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Factoring

# Old rows that lack an input add little beyond this many for each row that has it.
ROWS_PER_EXAMPLE, MAX_ROWS, MAX_EXAMPLES = 100, 20_000, 5000
# Rows times levels that may be merged.
MAX_MERGED = 60_000
# The evaluations of a row's likelihood that the past may cost at one point.
BUDGET, BUDGET_PER_PARAMETER = 2000, 100
# In nats, for models of up to `MAX_RIDGE_SIZE` parameters and for larger ones.
MAX_DEPTH, MAX_DEPTH_IF_LARGE = 35.0, 14.0
# More levels of a likelihood that can be narrow would each settle on a few of the old outcomes.
MAX_NARROW_LEVELS = 8
FEW_VALUES = 7
MAX_TERMS = 200
VALUES_AT_ONCE = 2**20


def past_of(model: Model, old: Rows, examples: Rows) -> Past:
    """From the `old` rows, which have NaN for what they lack, and later rows with every input."""
    if model.factoring is not Factoring.INDEPENDENT:
        return Past((Block(old),) * bool(old.count), old.count)
    rng, complete = np.random.default_rng(0), old.complete
    exact = typed(model, old.take(np.flatnonzero(complete)))
    exact = exact.take(np.flatnonzero(_possible(model, exact, rng)))
    past = Past((Block(exact),) * bool(exact.count), exact.count)
    rest = old.take(np.flatnonzero(~complete))
    if not rest.count:
        return past
    lacking = tuple(name for name in model.inputs if np.isnan(rest.columns[name]).any())
    both = Rows.join([exact.only(model.inputs), examples]).take(slice(-MAX_EXAMPLES, None))
    try:
        block = _integrated(model, rest, both, rng)
    except CannotShow as reason:
        return replace(past, lacking=lacking, reason=str(reason))
    return Past((*past.blocks, block), past.rows + round(_count(block)), lacking)


def typed(model: Model, rows: Rows) -> Rows:
    columns = {n: x.astype(model.columns[n].dtype, copy=False) for n, x in rows.columns.items()}
    return Rows(columns, rows.count)


def filled_in(model: Model, rows: Rows, examples: Rows, rng: np.random.Generator) -> Rows:
    """With what each row lacks taken from one of the `examples`."""
    if rows.complete.all():
        return typed(model, rows)
    donors = examples.take(rng.integers(examples.count, size=rows.count)).columns
    known = rows.columns
    columns = {n: np.where(np.isnan(known[n]), donors[n], known[n]) for n in model.inputs}
    return typed(model, rows.with_columns(columns))


def _probes(model: Model, count: int, rng: np.random.Generator) -> np.ndarray:
    """Points that saturate nothing, then prior draws, and then points far afield."""
    prior = model.prior
    near, far = (rng.normal(0, scale, (count, prior.size)) for scale in (0.3, 4))
    points = np.vstack([near, prior.draw(count, rng), far])
    return points[prior.log_density(points) > -np.inf]


def _possible(model: Model, rows: Rows, rng: np.random.Generator) -> np.ndarray:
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


def _integrated(model: Model, old: Rows, both: Rows, rng: np.random.Generator) -> Block:
    imputation.check_count(both)
    old = _sample(old, min(ROWS_PER_EXAMPLE * both.count, MAX_ROWS), rng)
    old = old.take(np.flatnonzero(_possible(model, filled_in(model, old, both, rng), rng)))
    if old.count < imputation.MIN_ROWS:
        raise CannotShow(f"it can take fewer than {imputation.MIN_ROWS} of them")
    sample = _sample(old, quadrature.PILOT_NODES, rng)
    first, second = (filled_in(model, sample, both, rng) for _ in range(2))
    whole = {name for name in first.columns if model.columns[name].whole}
    rule: Rule = "three points" if distinct_outcomes(model, old) <= 2 else "zoom"
    rule = "normal" if _is_normal(model, first, rng) else rule
    shuffled = second.take(rng.permutation(second.count))
    linear = rule == "normal" and _is_parabola(
        model, first, shuffled, set(first.columns) - whole, rng
    )
    # A normal linear model sees only a dummy's mean and variance, and a number is cheaper.
    codes = {n: (n in whole) | (not linear) & _has_few_values(x) for n, x in both.columns.items()}

    def block_of(most: int) -> Block:
        rows = _sample(old, max(most, imputation.MIN_ROWS), rng)
        block = imputation.integrated(rows, both, whole, codes, partial(_terms, model, first))
        block = replace(block, rows=typed(model, block.rows))
        assert block.unknown
        unknown = replace(block.unknown, rule=rule, bounds=_bounds(model, block, both, rng))
        return replace(block, unknown=unknown)

    block = block_of(old.count)
    assert (unknown := block.unknown)
    if rule == "zoom" and unknown.levels > MAX_NARROW_LEVELS:
        raise CannotShow(f"it has over {MAX_NARROW_LEVELS} levels")
    affordable = max(BUDGET, BUDGET_PER_PARAMETER * model.prior.size) // unknown.cost
    bearable = _bearable_share(unknown, model.prior.size) * old.count
    if bearable < min(old.count, 2 * len(unknown.ratios)):
        raise CannotShow("too few rows have it for so many other inputs")
    if linear and not whole:
        return merging.by_moments(block).tempered(bearable / old.count)
    if block.rows.count > MAX_MERGED:
        block = block_of(MAX_MERGED // unknown.levels)
    merged = merging.by_probes(model, block, affordable, rng)
    if merged and _count(merged) > min(affordable, merging.NEARLY_ALL * bearable):
        return merged.tempered(min(1, bearable / _count(merged)))
    return (
        block
        if old.count <= min(affordable, bearable)
        else block_of(int(min(affordable, bearable)))
    )


def _count(block: Block) -> float:
    return float(block.row_weights.sum())


def _bearable_share(unknown: Unknown, size: int) -> float:
    """The share of the rows at which the prior's funnel is not too deep.

    The larger the new effect, the less the old rows say of each old one. With many of those, the
    density falls so far between a small effect and a large one that no sampler crosses.
    """
    shares, most = 0.9 ** np.arange(100), 0.3 if unknown.rule == "three points" else 1.0
    depths = np.log1p(most * shares[:, None] * unknown.ratios).sum(axis=1) / 2
    return float(
        shares[np.argmax(depths <= (MAX_DEPTH if size <= MAX_RIDGE_SIZE else MAX_DEPTH_IF_LARGE))]
    )


def _is_normal(model: Model, rows: Rows, rng: np.random.Generator) -> bool:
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


def _sample(rows: Rows, most: int, rng: np.random.Generator) -> Rows:
    return rows.take(np.sort(rng.permutation(rows.count)[:most]))


def _has_few_values(values: np.ndarray) -> np.ndarray:
    distinct = 1 + np.count_nonzero(np.diff(np.sort(values.astype(float), axis=0), axis=0), axis=0)
    return np.asarray(distinct <= min(FEW_VALUES, len(values) / 3))


def distinct_outcomes(model: Model, rows: Rows) -> float:
    """How many different outcomes the rows have; infinitely many if those are continuous."""
    names = [name for name in rows.columns if name not in model.inputs]
    if not all(model.columns[name].whole for name in names):
        return np.inf
    values = np.hstack(
        [rows.columns[n][:MAX_ROWS].reshape(min(rows.count, MAX_ROWS), -1) for n in names]
    )
    return len(np.unique(values, axis=0))


def _terms(model: Model, sample: Rows, rows: Rows) -> np.ndarray:
    """Columns that span the model's terms, such as squares and products, if they can be told.

    Where all parameters are zero, rows with one outcome usually have one likelihood. Its slope in
    each parameter is then that parameter's term.
    """
    size, none = model.prior.size, np.empty((rows.count, 0))
    outcomes = {name: x for name, x in sample.columns.items() if name not in model.inputs}
    rows = rows.with_columns(
        {
            n: np.repeat(x[[x.reshape(len(x), -1)[:, 0].argmax()]], rows.count, 0)
            for n, x in outcomes.items()
        }
    )
    rows, steps = typed(model, rows), np.full(size, 1e-9)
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


def _is_parabola(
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


def _bounds(
    model: Model, block: Block, both: Rows, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """The range of the unknown numbers, if the model is undefined beyond it, as a log would be."""
    assert (unknown := block.unknown)
    rows, probes = _sample(block.rows, quadrature.PILOT_NODES, rng), _probes(model, 4, rng)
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
    design, points = _sample(design, 200, rng), rng.permutation(fit.resampled(256, rng))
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
