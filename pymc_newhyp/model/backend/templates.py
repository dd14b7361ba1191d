"""Programs for graphs that come again with other numbers in them, as a function's do.

Rewriting a small graph takes longer than an update. So its numbers become inputs, and the program
of what is left is kept.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, Variable
from pytensor.graph.op import HasInnerGraph
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorType

from pymc_newhyp.model.backend.graphs import rebuild
from pymc_newhyp.model.backend.program import Program
from pymc_newhyp.model.backend.stability import stabilise


@dataclass(frozen=True)
class _Template:
    """Graphs that have the same `form` are equal. The first `batched` inputs vary by draw."""

    form: Hashable
    batched: int
    inputs: Sequence[Variable] = field(compare=False)
    outputs: Sequence[Variable] = field(compare=False)


def stable_program(
    outputs: Sequence[Variable], batched: Sequence[Variable], fixed: Sequence[Variable]
) -> Program:
    outputs = rebuild(outputs, {}, inline=True)
    nodes = list(toposort(outputs))
    # An inner graph takes only the shapes that it was built for.
    if any(isinstance(getattr(node.op, "core_op", node.op), HasInnerGraph) for node in nodes):
        return Program(stabilise(outputs), batched, fixed)
    sources = dict.fromkeys([*(x for node in nodes for x in node.inputs), *outputs])
    numbers = [x for x in sources if _is_data(x)]
    inputs = [*batched, *fixed, *numbers]
    names: dict[Variable, Hashable] = {x: position for position, x in enumerate(inputs)}
    names |= {x: (step, x.index) for step, node in enumerate(nodes) for x in node.outputs}

    def name(x: Variable) -> Hashable:
        return names[x] if x in names else x.signature() if isinstance(x, Constant) else x

    steps = tuple((node.op, *map(name, node.inputs)) for node in nodes)
    form = tuple(map(_of_any_length, inputs)), steps, tuple(map(name, outputs))
    return program_of(_Template(form, len(batched), inputs, outputs)).given(
        [x.data for x in numbers]
    )


@lru_cache(maxsize=256)
def program_of(template: _Template) -> Program:
    inputs = [_of_any_length(x)() for x in template.inputs]
    outputs = stabilise(rebuild(template.outputs, dict(zip(template.inputs, inputs, strict=True))))
    return Program(outputs, inputs[: template.batched], inputs[template.batched :])


def _is_data(variable: Variable) -> bool:
    """Rewrites look for infinity and for a few small numbers, which must stay constants."""
    if not (isinstance(variable, Constant) and isinstance(variable.type, TensorType)):
        return False
    values = np.abs(variable.data.astype(float))
    return values.size != 1 or not np.isin(values, [0, 0.5, 1, 2, np.inf]).all()


def _of_any_length(variable: Variable) -> TensorType:
    shape = [length if length == 1 else None for length in variable.type.shape]
    return pt.TensorType(variable.dtype, shape)
