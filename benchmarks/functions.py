"""The time of an update, for a regression that is a function of the rows.

Run as ``python -m benchmarks.functions``.
"""

import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm

import pymc_newhyp as nh
from benchmarks.common import print_table, timed

BATCH, UPDATES = 10, 40


def regression(x, rows):
    with pm.Model() as model:
        mean = pm.Normal("a", 0, 10) + x.to_numpy() @ pm.Normal("b", 0, 10, shape=3)
        pm.Normal("y", mean, pm.HalfNormal("noise", 5), observed=rows["y"])
    return model


def plain(rows):
    return regression(rows[["u", "v", "w"]], rows)


def standardised(rows):
    x = rows[["u", "v", "w"]]
    return regression((x - x.mean()) / x.std(), rows)


def in_bambi(rows):
    return bmb.Model("y ~ u + v + w", rows)


def row(function, seen):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(seen + BATCH * UPDATES, 3)), columns=["u", "v", "w"])
    rows["y"] = rng.normal(rows.sum(axis=1))
    ensemble = nh.Ensemble({"m": function}, rows[:seen], progressbar=False, random_seed=1)
    starts = range(seen, len(rows), BATCH)
    times = 1000 * np.array([timed(ensemble.update, rows[i : i + BATCH])[1] for i in starts])
    return function.__name__, f"{seen:,}", f"{times.mean():.0f}", f"{np.median(times):.0f}"


if __name__ == "__main__":
    cases = [(plain, n) for n in (1000, 15_000, 1_000_000)] + [
        (standardised, 1000),
        (in_bambi, 1000),
    ]
    print_table(["Function", "Rows seen", "Mean (ms)", "Median (ms)"], (row(*x) for x in cases))
