"""A `scan` for all draws at once: Python loops over its steps, and NumPy over the draws."""

from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any

import numpy as np
from pytensor.tensor import TensorType

from pymc_newhyp.model.backend.batched import Kernel
from pymc_newhyp.model.backend.graphs import rebuild


def is_plain_loop(op: Any) -> bool:
    """Whether a scan takes a fixed number of steps, and draws nothing."""
    return not op.info.as_while and all(isinstance(x.type, TensorType) for x in op.inner_inputs)


def loop(op: Any, varies: Sequence[bool], make_program: Callable[..., Any]) -> Kernel:
    """For inputs with draws on their first axis. `varies` says which may differ by draw."""
    info = op.info
    taps, carried = info.tap_array, info.n_untraced_sit_sot
    states = sum(map(len, taps)) + carried
    batched = [*varies[1:][: info.n_seqs], *[True] * states]
    batched += varies[len(varies) - info.n_non_seqs :]
    inputs = [x.type() for x in op.inner_inputs]
    step = make_program(
        rebuild(op.inner_outputs, dict(zip(op.inner_inputs, inputs, strict=True))),
        *([x for x, own in zip(inputs, batched, strict=True) if own == kind] for kind in (1, 0)),
    )
    # Where each inner output goes: its tape, and its offset from the present step.
    writes = [(tape, k) for tape, offsets in enumerate(info.mit_mot_out_slices) for k in offsets]
    writes += [(tape, 0) for tape in range(info.n_mit_mot, len(taps) + info.n_nit_sot)]
    leads = [-min(offsets) for offsets in taps] + [0] * info.n_nit_sot

    def run(steps: np.ndarray, *given: np.ndarray) -> Any:
        draws, count, rest = max(map(len, [steps, *given])), int(steps[0]), iter(given)
        sequences, starts, kept, lengths, constants = (
            list(islice(rest, n))
            for n in (info.n_seqs, len(taps), carried, info.n_nit_sot, info.n_non_seqs)
        )
        sizes = [x.shape[1] for x in starts] + [int(x[0]) for x in lengths]
        tapes: list[Any] = [None] * len(sizes)
        for tape, start in enumerate(starts):
            shape = max(sizes[tape], leads[tape] + count), draws, *start.shape[2:]
            tapes[tape] = np.zeros(shape, start.dtype)
            tapes[tape][: sizes[tape]] = start.swapaxes(0, 1)
        for now in range(count):
            past = [tapes[i][now + leads[i] + k] for i, offsets in enumerate(taps) for k in offsets]
            values = [*(x[:, now] for x in sequences), *past, *kept, *constants]
            found = step(
                draws,
                [x for x, own in zip(values, batched, strict=True) if own],
                [x[0] for x, own in zip(values, batched, strict=True) if not own],
            )
            # An output may be a view of a place that another output is about to overwrite.
            found = [x.copy() for x in found] if info.n_mit_mot else found
            for (tape, offset), value in zip(writes, found, strict=False):
                if tapes[tape] is None:
                    tapes[tape] = np.zeros((max(count, sizes[tape]), *value.shape), value.dtype)
                tapes[tape][now + leads[tape] + offset] = value
            kept = found[len(writes) :]
        results = [
            np.empty((draws, 0, *[0] * op.inner_outputs[len(writes) - len(tapes) + i].ndim))
            if x is None
            else x[len(x) - sizes[i] :].swapaxes(0, 1)
            for i, x in enumerate(tapes)
        ]
        return tuple(outputs) if len(outputs := results + kept) > 1 else outputs[0]

    return run
