"""Look for wrong numbers with small error bars, among generated models with truth by quadrature.

Run as ``python -m benchmarks.audit [--first SEED] [--count N] [--idle K] [seeds]``.
The cases are those of `tests/known/generated.py`. Each wrong or refused one is printed with its
seed as it is found. Idle parameters send the same cases down the routes for larger models.
"""

import argparse
import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import pairwise

import numpy as np
import pandas as pd

import pymc_newhyp as nh
from benchmarks.common import print_table, rms
from tests.known.generated import FAMILIES, generate

HEADER = ["Likelihood", "Cases", "Wrong", "Refused", "RMS error", "Worst", "Mean s.e.", "Time (s)"]


def audit(seed, idle=0):
    """One case, streamed in its batches: the error of its final log score, or its refusal."""
    case = generate(seed)
    result = {"seed": seed, "case": str(case), "kind": FAMILIES[case.family].kind, "refusal": ""}
    model, began = case.build(case.rows[: case.cuts[0]], idle), time.perf_counter()
    try:
        ensemble = nh.Ensemble({"model": model}, progressbar=False, random_seed=seed)
        for first, last in pairwise(case.cuts):
            ensemble.update(case.rows[first:last], allow_repeat=True)
    except nh.NewhypError as error:
        result |= {"refusal": str(error), "error": np.nan, "se": np.nan}
    else:
        result |= {"error": ensemble["model"].log_score, "se": ensemble["model"].log_score_se}
    result["seconds"] = time.perf_counter() - began
    truth = case.log_evidence()
    if truth == -np.inf and "impossible" in result["refusal"]:
        return result | {"refusal": "", "wrong": False}
    result["error"] -= truth
    right = abs(result["error"]) <= max(0.1, 4 * result["se"])
    return result | {"wrong": not right and not result["refusal"]}


def summarise(name, results):
    errors = results["error"].dropna()
    counts = len(results), results["wrong"].sum(), (results["refusal"] != "").sum()
    sizes = (f"{x:.3f}" for x in (rms(errors), errors.abs().max(), results["se"].mean()))
    return name, *counts, *sizes, f"{results['seconds'].mean():.2f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("seeds", nargs="*", type=int, help="in place of --first and --count")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=2000)
    parser.add_argument("--idle", type=int, default=0, help="parameters to add to each model")
    parser.add_argument("--csv", help="write every case's result here")
    args, found = parser.parse_args(), []
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        seeds = args.seeds or range(args.first, args.first + args.count)
        for result in pool.map(partial(audit, idle=args.idle), seeds):
            found.append(result)
            if result["wrong"] or result["refusal"]:
                outcome = result["refusal"] or "off by {error:.3f}, s.e. {se:.3f}".format(**result)
                print(f"{result['seed']}: {result['case']}: {outcome}", flush=True)
    results = pd.DataFrame(found)
    if args.csv:
        results.to_csv(args.csv, index=False)
    print_table(HEADER, (summarise(*x) for x in [*results.groupby("kind"), ("all", results)]))
    # The allowance is for the quadrature's own error.
    z = (results["error"].abs() - 0.001).dropna() / results["se"].dropna()
    print(f"\nWithin 2 standard errors: {np.mean(z <= 2):.1%}. Within 3: {np.mean(z <= 3):.1%}.")
    raise SystemExit(bool(results["wrong"].any()))


if __name__ == "__main__":
    main()
