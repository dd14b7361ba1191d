"""How often a newcomer's 90% intervals cover the truth, in simulated studies.

Run as ``python -m benchmarks.coverage [--studies N] [--first SEED] [names]``.
"""

import argparse
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np

import pymc_newhyp as nh
from benchmarks.common import print_table
from tests.known.additions import SETTINGS, Study


def run(setting, seed):
    """Whether the new effects and the old ones are covered, and the CPU seconds that it took."""
    began, study = time.process_time(), Study(setting, seed)
    try:
        return *study.covered(), time.process_time() - began
    except nh.NewhypError as error:
        print(f"{setting}, seed {seed}: {error}")
        return np.nan, np.nan, np.nan


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="words that a setting's name must have one of")
    parser.add_argument("--studies", type=int, default=200)
    parser.add_argument("--first", type=int, default=0)
    arguments = parser.parse_args()
    seeds, everything = range(arguments.first, arguments.first + arguments.studies), []

    def line(labels, results):
        new, old, seconds = np.nanmean(results, axis=0)
        return [
            *labels,
            f"{new:.1%}",
            f"{old:.1%}",
            np.isnan(results[:, 0]).sum(),
            f"{seconds:.1f}",
        ]

    def lines(pool):
        for setting in SETTINGS:
            if any(word in str(setting) for word in arguments.names or [""]):
                everything.append(np.array(list(pool.map(partial(run, setting), seeds))))
                yield line(setting, everything[-1])
        yield line(["all", "", ""], np.vstack(everything))

    with ProcessPoolExecutor() as pool:
        header = ["Outcome", "Addition", "Effect (s.e.)", "New effect", "Old effects"]
        print_table([*header, "Refused", "CPU s"], lines(pool))


if __name__ == "__main__":
    main()
