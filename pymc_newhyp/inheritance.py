"""The past: a newcomer's likelihood of the old rows, with inputs that they lack integrated out.

    past(theta) = product over old rows of the expectation of m(y | x, z, theta) over z given x

That fixes the overall fit and the total noise, and leaves the effect of `z` free. The past is part
of the newcomer's prior, so nothing here varies with the user's seed.
"""

from dataclasses import replace
from functools import partial

import numpy as np

from pymc_newhyp.data import imputation
from pymc_newhyp.data.imputation import CannotShow
from pymc_newhyp.data.rows import Block, Rows, Rule, Unknown
from pymc_newhyp.inference import merging, probing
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


def past_of(model: Model, old: Rows, examples: Rows) -> Past:
    """From the `old` rows, which have NaN for what they lack, and later rows with every input."""
    if model.factoring is not Factoring.INDEPENDENT:
        return Past((Block(old),) * bool(old.count))
    rng, complete = np.random.default_rng(0), old.complete
    exact = model.typed(old.take(np.flatnonzero(complete)))
    exact = exact.take(np.flatnonzero(probing.possible_rows(model, exact, rng)))
    past = Past((Block(exact),) * bool(exact.count))
    rest = old.take(np.flatnonzero(~complete))
    if not rest.count:
        return past
    lacking = tuple(name for name in model.inputs if np.isnan(rest.columns[name]).any())
    both = Rows.join([exact.only(model.inputs), examples]).take(slice(-MAX_EXAMPLES, None))
    try:
        block = _integrated(model, rest, both, rng)
    except CannotShow as reason:
        return replace(past, lacking=lacking, reason=str(reason))
    return Past((*past.blocks, block), lacking)


def filled_in(model: Model, rows: Rows, examples: Rows, rng: np.random.Generator) -> Rows:
    """With what each row lacks taken from one of the `examples`."""
    if rows.complete.all():
        return model.typed(rows)
    donors = examples.take(rng.integers(examples.count, size=rows.count)).columns
    known = rows.columns
    columns = {n: np.where(np.isnan(known[n]), donors[n], known[n]) for n in model.inputs}
    return model.typed(rows.with_columns(columns))


def _integrated(model: Model, old: Rows, both: Rows, rng: np.random.Generator) -> Block:
    imputation.check_count(both)
    old = old.sample(min(ROWS_PER_EXAMPLE * both.count, MAX_ROWS), rng)
    old = old.take(
        np.flatnonzero(probing.possible_rows(model, filled_in(model, old, both, rng), rng))
    )
    if old.count < imputation.MIN_ROWS:
        raise CannotShow(f"it can take fewer than {imputation.MIN_ROWS} of them")
    sample = old.sample(probing.SOME_ROWS, rng)
    first, second = (filled_in(model, sample, both, rng) for _ in range(2))
    whole = {name for name in first.columns if model.columns[name].whole}
    rule: Rule = "three points" if probing.distinct_outcomes(model, old) <= 2 else "zoom"
    rule = "normal" if probing.is_normal(model, first, rng) else rule
    shuffled = second.take(rng.permutation(second.count))
    linear = rule == "normal" and probing.is_parabola(
        model, first, shuffled, set(first.columns) - whole, rng
    )
    # A normal linear model sees only a dummy's mean and variance, and a number is cheaper.
    codes = {n: (n in whole) | (not linear) & _has_few_values(x) for n, x in both.columns.items()}

    def block_of(most: int) -> Block:
        rows = old.sample(max(most, imputation.MIN_ROWS), rng)
        block = imputation.integrated(
            rows, both, whole, codes, partial(probing.terms, model, first)
        )
        block = replace(block, rows=model.typed(block.rows))
        assert block.unknown
        unknown = replace(block.unknown, rule=rule, bounds=probing.bounds(model, block, both, rng))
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
    if merged and merged.information > min(affordable, merging.NEARLY_ALL * bearable):
        return merged.tempered(min(1, bearable / merged.information))
    most = int(min(affordable, bearable))
    return block if old.count <= most else block_of(most)


def _bearable_share(unknown: Unknown, size: int) -> float:
    """The share of the rows at which the prior's funnel is not too deep.

    The larger the new effect, the less the old rows say of each old one. With many of those, the
    density falls so far between a small effect and a large one that no sampler crosses.
    """
    shares, most = 0.9 ** np.arange(100), 0.3 if unknown.rule == "three points" else 1.0
    depths = np.log1p(most * shares[:, None] * unknown.ratios).sum(axis=1) / 2
    deepest = MAX_DEPTH if size <= MAX_RIDGE_SIZE else MAX_DEPTH_IF_LARGE
    return float(shares[np.argmax(depths <= deepest)])


def _has_few_values(values: np.ndarray) -> np.ndarray:
    distinct = 1 + np.count_nonzero(np.diff(np.sort(values.astype(float), axis=0), axis=0), axis=0)
    return np.asarray(distinct <= min(probing.FEW_VALUES, len(values) / 3))
