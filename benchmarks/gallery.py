"""Thirty models as notebooks have them, each through a function's life cycle.

Run as ``python -m benchmarks.gallery [NAME ...]``.
"""

import sys
import tempfile
import warnings
from pathlib import Path

import pymc_newhyp as nh
from benchmarks.common import print_table
from tests.known.gallery import GALLERY
from tests.known.life_cycle import live_through

STAGES = ["start", "add", "predict", "score", "load", "update", "fresh fit"]


def row(name):
    try:
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            seconds = live_through(GALLERY[name], Path(folder, "saved.nc"))
    except nh.NewhypError:
        return [name, "refused", *[""] * len(STAGES)]
    speed_up = seconds["fresh fit"] / seconds["update"]
    return [name, *(f"{seconds[stage]:.2f}" for stage in STAGES), f"{speed_up:.1f}x"]


if __name__ == "__main__":
    print_table(["Model", *STAGES, "Update is faster by"], map(row, sys.argv[1:] or GALLERY))
