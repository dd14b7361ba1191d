"""The private names of PyMC and PyTensor that have no public twin. Each is imported when used."""

from typing import Any

from pytensor.graph import Variable


def core_node(op: Any, inputs: Any, **options: Any) -> Any:
    """The node that a Blockwise applies to each entry of a batch."""
    return op._create_dummy_core_node(inputs, **options)


def default_transform(variable: Variable) -> Any:
    from pymc.distributions.transforms import _default_transform

    return _default_transform(variable.owner.op, variable)


def is_hurdle(op: Any) -> bool:
    from pymc.distributions.mixture import _HurdleRV

    return isinstance(op, _HurdleRV)


def is_lkj_cholesky(op: Any) -> bool:
    from pymc.distributions.multivariate import _LKJCholeskyCovRV

    return isinstance(op, _LKJCholeskyCovRV)


def vectorise_as_it_is(op: type) -> None:
    """Tell PyTensor that an operation takes a batch of its input as it takes one."""
    from pytensor.graph.replace import _vectorize_node

    if op not in _vectorize_node.registry:
        _vectorize_node.register(op, lambda op, node, x: op.make_node(x))
