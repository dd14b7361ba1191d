"""Size, power and speed of `Ensemble.surprise`. Run as ``python -m benchmarks.surprise``."""

import time

import numpy as np
import pymc as pm
from scipy.special import expit

import pymc_newhyp as nh
from benchmarks.common import print_table

HELD, BATCH = 200, 20


def model(rows, binary, sloped):
    with pm.Model() as built:
        mean, y = pm.Normal("level", 0, 5), pm.Data("y", rows["y"])
        if sloped:
            mean += pm.Normal("slope", 0, 5) * pm.Data("x", rows["x"])
        if binary:
            pm.Bernoulli("outcome", logit_p=mean, observed=y)
        else:
            pm.Normal("outcome", mean, pm.HalfNormal("sd", 3), observed=y)
    return built


def simulate(rng, count, binary, shift=0, sd=1, slope=2):
    x = rng.normal(size=count)
    mean = shift + slope * x
    return {"x": x, "y": rng.binomial(1, expit(mean)) if binary else rng.normal(mean, sd)}


def start(rng, binary):
    rows = simulate(rng, HELD, binary)
    models = {"flat": model(rows, binary, False), "sloped": model(rows, binary, True)}
    return nh.Ensemble(models, progressbar=False, random_seed=rng)


if __name__ == "__main__":
    rng, table = np.random.default_rng(2021), []
    ensembles = {binary: [start(rng, binary) for _ in range(10)] for binary in (False, True)}
    for name, binary, change, each in [
        ("normal, unchanged", False, {}, 50),
        ("normal, shifted by 1 sd", False, {"shift": 1}, 5),
        ("normal, noise 1.5 times as wide", False, {"sd": 1.5}, 5),
        ("binary, unchanged", True, {}, 50),
        ("binary, slope gone", True, {"slope": 0}, 5),
    ]:
        began = time.process_time()
        batches = [e for e in ensembles[binary] for _ in range(each)]
        chances = np.array([e.surprise(simulate(rng, BATCH, binary, **change)) for e in batches])
        seconds = (time.process_time() - began) / len(chances)
        shares = (f"{np.mean(chances <= level):.2f}" for level in (0.01, 0.05, 0.5))
        table.append([name, str(len(chances)), *shares, f"{seconds:.2f}"])
    print_table(["batch", "batches", "≤ 0.01", "≤ 0.05", "≤ 0.5", "CPU s a call"], table)
