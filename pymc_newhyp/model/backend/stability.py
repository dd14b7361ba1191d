"""Rewrite log densities so that they keep their digits far out in a prior's tails.

NUTS seldom goes there, so PyMC's formulas need not. An evidence sums over the whole prior, and
rounding there can cut off real mass or raise a peak that does not exist.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import product
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, FunctionGraph, Variable, node_rewriter, rewrite_graph
from pytensor.graph.rewriting.basic import in2out
from pytensor.graph.traversal import toposort
from pytensor.scalar import basic as scalar
from pytensor.scalar.math import GammaLn, Sigmoid
from pytensor.tensor.elemwise import DimShuffle, Elemwise

from pymc_newhyp.model.backend.graphs import op_of, reads, rebuild

# From here on, the first term of Stirling's series is good to a millionth.
STIRLING_FROM = 1e5
# From here on, one less a sigmoid is `exp(-logit)` to thirteen digits.
LARGE_LOGIT = 30.0

Terms = dict[Variable | None, float]


def stabilise(outputs: Sequence[Variable]) -> list[Variable]:
    """Make a log density numerically safe, and minus infinity where a parameter is invalid."""
    # On a copy that keeps the inputs, because other programs share these graphs.
    graph = FunctionGraph(outputs=list(outputs), clone=True, copy_inputs=False, copy_orphans=False)
    in2out(_log_complement).rewrite(graph)
    stages = ("local_check_parameter_to_ninf_switch", "canonicalize", "stabilize")
    return list(rewrite_graph(graph, include=stages).outputs)


def _unpadded(variable: Variable) -> Variable:
    """Without the leading axes that broadcasting adds, and casts that change nothing."""
    op = op_of(variable)
    padded = isinstance(op, DimShuffle) and op.is_left_expand_dims
    widened = isinstance(op, scalar.Cast) and variable.dtype == "float64"
    return _unpadded(variable.owner.inputs[0]) if padded or widened else variable


def _terms(variable: Variable) -> Terms:
    """A sum as the coefficient of each of its terms. That of None is the constant."""
    variable = _unpadded(variable)
    if isinstance(variable, Constant) and variable.data.size == 1:
        return {None: float(variable.data.item())}
    op, total = op_of(variable), defaultdict[Variable | None, float](float)
    if not isinstance(op, scalar.Add | scalar.Sub | scalar.Neg | scalar.Mul | scalar.TrueDiv):
        return {variable: 1.0}
    parts, factors = [_terms(x) for x in variable.owner.inputs], [1.0] * len(variable.owner.inputs)
    if isinstance(op, scalar.Sub | scalar.Neg):
        factors[-1] = -1.0
    elif isinstance(op, scalar.Mul | scalar.TrueDiv):
        if isinstance(op, scalar.Mul):
            parts.sort(key=lambda part: list(part) == [None])
        if len(parts) != 2 or list(parts[1]) != [None] or not 0 < abs(parts[1][None]) < np.inf:
            return {variable: 1.0}
        parts, factors = parts[:1], [parts[1][None] ** (1 if isinstance(op, scalar.Mul) else -1)]
    for part, factor in zip(parts, factors, strict=True):
        for term, coefficient in part.items():
            total[term] += factor * coefficient
    return {term: coefficient for term, coefficient in total.items() if coefficient}


def _sum(terms: Terms) -> Variable:
    parts = (np.float64(c) * (1 if term is None else term) for term, c in terms.items())
    return sum(parts, pt.constant(0.0, dtype="float64"))


@node_rewriter([Elemwise])
def _log_complement(graph: FunctionGraph, node: Any) -> list[Variable] | None:
    """`log(1 - sigmoid(x) ** power)`, which as written is minus infinity above `x = 37`."""
    if not isinstance(node.op.scalar_op, scalar.Log | scalar.Log1p):
        return None
    terms = _terms(node.inputs[0])
    one = terms.pop(None, 0.0) + isinstance(node.op.scalar_op, scalar.Log1p)
    if one != 1 or list(terms.values()) != [-1]:
        return None
    (chance,), power = terms, None
    assert chance is not None
    if isinstance(op_of(chance), scalar.Pow):
        chance, power = map(_unpadded, chance.owner.inputs)
    if not isinstance(op_of(chance), Sigmoid):
        return None
    (logit,) = chance.owner.inputs
    result = -pt.softplus(logit)
    if power is not None:
        moderate = pt.log1mexp(-power * pt.softplus(-pt.minimum(logit, LARGE_LOGIT)))
        result = pt.switch(logit < LARGE_LOGIT, moderate, pt.log(power) + result)
    result = pt.atleast_Nd(result, n=node.outputs[0].ndim)
    return [result] if result.type == node.outputs[0].type else None


def with_gamma_ratios(log_density: Variable, parameters: Collection[Variable]) -> Variable:
    """With each `gammaln(a + k) - gammaln(a)` taken as one, where only `a` reads `parameters`.

    As written, the difference is noise once `a` is large, as in a Student-t that is nearly normal
    or a beta-binomial that is nearly binomial.
    """
    swaps: dict[Variable, Variable] = {}
    if not any(isinstance(op_of(x), GammaLn) for x in reads([log_density])):
        return log_density
    nodes = list(toposort([log_density]))
    # Only whole sums, so that no term is paired before its partner is in sight.
    summands = {
        _unpadded(x)
        for node in nodes
        if isinstance(op_of(node.outputs[0]), scalar.Add | scalar.Sub)
        for x in node.inputs
    }
    for node in nodes:
        total = node.outputs[0]
        if isinstance(op_of(total), scalar.Add | scalar.Sub) and total not in summands:
            paired = _paired(_terms(rebuild([total], swaps)[0]), parameters)
            if paired is not None:
                swaps[total] = pt.cast(pt.atleast_Nd(paired, n=total.ndim), total.dtype)
    return rebuild([log_density], swaps)[0]


def _paired(terms: Terms, parameters: Collection[Variable]) -> Variable | None:
    free, fixed = {}, {}
    for gamma in terms:
        if gamma is not None and isinstance(op_of(gamma), GammaLn):
            argument = _terms(gamma.owner.inputs[0])
            free[gamma] = {
                x: c
                for x, c in argument.items()
                if x is not None and not reads([x]).isdisjoint(parameters)
            }
            known = _sum({x: c for x, c in argument.items() if x not in free[gamma]})
            # The maximum keeps PyTensor from reordering `(n - k) + a`, which would lose a tiny `a`.
            fixed[gamma] = pt.maximum(known, -np.inf)
    rest = dict(terms)
    for top, bottom in product(free, repeat=2):
        opposed = rest.get(top, 0) == -rest.get(bottom, 0) > 0
        if opposed and free[top] and free[top] == free[bottom]:
            low, high = (_sum(free[top]) + fixed[gamma] for gamma in (bottom, top))
            step = fixed[top] - fixed[bottom]
            large = pt.minimum(low, high) > STIRLING_FROM
            stirling = (low - 0.5) * pt.log1p(step / low) + step * (pt.log(high) - 1)
            rest[pt.switch(large, stirling, pt.gammaln(high) - pt.gammaln(low))] = rest.pop(top)
            del rest[bottom]
    return _sum(rest) if len(rest) < len(terms) else None
