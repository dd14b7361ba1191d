"""Thirty models as notebooks have them, each through a function's life cycle.

Run as ``python -m benchmarks.gallery [NAME ...]``.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np

import pymc_newhyp as nh
from benchmarks.common import print_table, timed
from pymc_newhyp.model.backend import templates
from tests.known.gallery import GALLERY
from tests.known.life_cycle import live_through

STAGES = ["start", "add", "predict", "score", "load"]
UPDATES = 6


def update_beside_refits(example):
    """The mean time of an update by one row; and of a new start, and of the evidence alone."""
    table, options = example.table(), {"outcome": example.outcome, "progressbar": False}
    ensemble = nh.Ensemble({"m": example.build}, table[:-UPDATES], random_seed=1, **options)
    rows = range(len(table) - UPDATES, len(table))
    update = np.mean([timed(ensemble.update, table[row : row + 1])[1] for row in rows])
    # A fresh fit has no programs left over from the stream.
    templates.program_of.cache_clear()
    start = timed(nh.Ensemble, {"m": example.build}, table, random_seed=1, **options)[1]

    def evidence():
        model = example.build(table)
        roles = {x.name: "likelihood" for x in getattr(model, "potentials", None) or ()}
        nh.log_evidence(nh.Hypothesis(model, potentials=roles), random_seed=1)

    return f"{update:.3f}", f"{start / update:.1f}x", f"{timed(evidence)[1] / update:.1f}x"


def row(name):
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            seconds = live_through(GALLERY[name], Path(folder, "saved.nc"))
            return [
                name,
                *(f"{seconds[x]:.2f}" for x in STAGES),
                *update_beside_refits(GALLERY[name]),
            ]
    except nh.NewhypError:
        return [name, "refused", *[""] * (len(STAGES) + 2)]


if __name__ == "__main__":
    header = ["Model", *STAGES, "update", "Against a start", "Against `log_evidence`"]
    print_table(header, map(row, sys.argv[1:] or GALLERY))
