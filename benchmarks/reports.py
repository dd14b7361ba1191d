"""Time of each call that reads or saves an ensemble, by the number of hypotheses and of rows.

Run as ``python -m benchmarks.reports [--hypotheses 3 30] [--rows 100 100000]``. The hypotheses are
normal regressions that differ only in their priors, so that all keep their weight and none can be
skipped. The last is a tilted newcomer, scored on the second half of the rows. `predict` and `score`
take as many new rows as were seen. Each call is timed once, after the same call on one row (or on a
small ensemble) has done the importing and compiling. `load` includes reading the models anew.
"""

import argparse
import gc
import sys
import tempfile
import time
import warnings
from itertools import product
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pymc as pm
from matplotlib import pyplot

import pymc_newhyp as nh


def simulate(count, seed):
    x, z, noise = np.random.default_rng(seed).normal(size=(3, count))
    return pd.DataFrame({"x": x, "z": z, "y": 0.5 + x - 0.3 * z + noise})


def regression(rows, scale):
    with pm.Model() as model:
        mean = pm.Normal("intercept", 0, scale)
        for column in ("x", "z"):
            mean = mean + pm.Normal(f"b_{column}", 0, scale) * pm.Data(column, rows[column])
        pm.Normal("y", mean, pm.HalfNormal("noise"), observed=rows["y"].to_numpy())
    return model


def seconds_by_call(hypotheses, rows, folder):
    first, second, new = simulate(rows // 2, 0), simulate(rows // 2, 1), simulate(rows, 2)
    models = {f"old {i}": regression(first, 1 + i / 30) for i in range(hypotheses - 1)}
    ensemble = nh.Ensemble(models, progressbar=False, random_seed=1)
    models["new"] = regression(second[:50], 2.0)
    ensemble.add("new", models["new"]).update(second)
    ensemble.predict(new[:1])
    ensemble.score(new[:1])
    calls = {
        "summary": ensemble.summary,
        "predict": lambda: ensemble.predict(new),
        "score": lambda: ensemble.score(new),
        "idata": lambda: ensemble["old 0"].idata,
        "compare": ensemble.compare,
        "average": lambda: ensemble.average(["b_x", "noise"]),
        "plot_weights": lambda: nh.plot_weights(ensemble).savefig(folder / "weights.png"),
        "plot_tilt": lambda: nh.plot_tilt(ensemble, "new").savefig(folder / "tilt.png"),
        "report": lambda: ensemble.report(folder / "report.html"),
        "save": lambda: ensemble.save(folder / "saved.nc"),
        "load": lambda: nh.Ensemble.load(folder / "saved.nc", models),
    }
    seconds = {}
    for name, call in calls.items():
        # Or a full collection, of 0.2 s, lands on whichever call is under way.
        gc.collect()
        start = time.perf_counter()
        call()
        seconds[name] = time.perf_counter() - start
        print(f"{hypotheses} x {rows}: {name} {seconds[name]:.2f} s", file=sys.stderr)
    pyplot.close("all")
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hypotheses", type=int, nargs="+", default=[3, 30])
    parser.add_argument("--rows", type=int, nargs="+", default=[100, 100_000])
    options = parser.parse_args()
    matplotlib.use("Agg")
    # ArviZ notes, rightly, that these models predict alike.
    warnings.filterwarnings("ignore", "Difference in performance")
    sizes = list(product(options.rows, options.hypotheses))
    with tempfile.TemporaryDirectory() as folder:
        seconds_by_call(2, 20, Path(folder))
        columns = [seconds_by_call(hypotheses, rows, Path(folder)) for rows, hypotheses in sizes]
    print("| Call (s) |", *(f"{count} hypotheses, {rows:,} rows |" for rows, count in sizes))
    print("|---|" + "--:|" * len(sizes))
    for name in columns[0]:
        print(f"| `{name}` |", *(f"{column[name]:.2f} |" for column in columns))


if __name__ == "__main__":
    main()
