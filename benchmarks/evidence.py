"""Error of `log_evidence` on models whose evidence is known, beside that of `pm.sample_smc`.

Run as ``python -m benchmarks.evidence [--seeds N] [--smc-seeds M] [names]``. Each run builds its
model anew, and its time includes compiling. `pm.sample_smc` has 2 chains on one core.
"""

import argparse
import logging
import sys
import time
from typing import NamedTuple

import numpy as np

import pymc_newhyp as nh
from benchmarks.common import rms, smc_evidence
from tests.known import CASES

HEADER = """\
| Model | Truth by | Truth | RMS error | Mean s.e. | Time (s) | SMC RMS error | SMC time (s) |
|---|---|--:|--:|--:|--:|--:|--:|"""


class Run(NamedTuple):
    error: float
    se: float
    seconds: float


def newhyp_evidence(model, seed):
    evidence = nh.log_evidence(model, random_seed=seed)
    return evidence.value, evidence.se


def peer_evidence(model, seed):
    return smc_evidence(model, seed, cores=1), np.nan


def measure(name, estimate, seeds, truth, failure):
    """One `Run` per seed that does not raise `failure`."""
    case, runs = CASES[name], []
    for seed in range(seeds):
        model = case.build(case.rows())
        began = time.perf_counter()
        try:
            value, se = estimate(model, seed)
        except failure as error:
            print(f"{estimate.__name__} failed on {name}, seed {seed}: {error}", file=sys.stderr)
        else:
            runs.append(Run(value - truth, se, time.perf_counter() - began))
    return runs


def cells(runs, seeds):
    """RMS error, mean standard error and mean time, as text."""
    if not runs:
        return ("failed" if seeds else "not run"), "", ""
    errors, standard_errors, seconds = np.transpose(runs)
    failures = f" ({seeds - len(runs)} failed)" if len(runs) < seeds else ""
    return f"{rms(errors):.3f}{failures}", f"{standard_errors.mean():.3f}", f"{seconds.mean():.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(CASES)} (default: all)")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--smc-seeds", type=int, default=3)
    args = parser.parse_args()
    if unknown := set(args.names) - set(CASES):
        parser.error(f"no such model: {', '.join(sorted(unknown))}")
    logging.getLogger("pymc").setLevel(logging.ERROR)

    print(HEADER)
    all_runs = []
    for name in args.names or CASES:
        case = CASES[name]
        truth = case.log_evidence(case.rows())
        ours = measure(name, newhyp_evidence, args.seeds, truth, nh.NewhypError)
        theirs = measure(name, peer_evidence, args.smc_seeds, truth, Exception)
        smc_error, _, smc_time = cells(theirs, args.smc_seeds)
        row = [name, case.method, f"{truth:.2f}", *cells(ours, args.seeds), smc_error, smc_time]
        print(f"| {' | '.join(row)} |", flush=True)
        all_runs += ours

    if all_runs:
        # The allowance is for rounding: a model with no parameter has a standard error of zero.
        covered = [abs(run.error) <= 3 * run.se + 1e-8 for run in all_runs]
        print(
            f"\n{np.mean(covered):.1%} of {len(covered)} errors are within three standard errors."
        )


if __name__ == "__main__":
    main()
