"""What a newcomer keeps of the past, how it forecasts at once, and how it meets a new regime.

Run as ``python -m benchmarks.newcomers [SEEDS]``.
"""

import sys

import numpy as np

from benchmarks.common import print_table
from tests.known.additions import LATER, SEEN, SETTINGS, Setting, Study
from tests.lines import start


def posterior(ensemble, name="new"):
    return ensemble[name].idata["posterior"].to_dataset()


def gap_from_replay(seed):
    study = Study(Setting("normal", "square", 2) if seed % 2 else SETTINGS[-1], seed)
    ours = posterior(study.ensemble(draws=8000))
    whole = start({"new": study.model(study.rows, study.new)}, draws=8000, random_seed=seed)
    theirs = posterior(whole)
    return (abs(ours.mean() - theirs.mean()) / theirs.std()).to_dataarray().max().item()


def widening_of_an_old_effect(seed):
    ensemble = Study(Setting("normal", "independent", 0), seed).ensemble(draws=4000)
    return (posterior(ensemble)["b_x"].std() / posterior(ensemble, "old")["b_x"].std()).item()


def change_of_forecast(seed):
    """The new column is measured, or is a law of which the old rows' zeros are known or not."""
    study = Study(Setting("Poisson", "confounder", 2), seed)
    rows = study.rows if seed % 3 == 0 else study.rows.assign(z=1.0 * (study.rows.index >= SEEN))
    first, later = rows[:SEEN], rows[SEEN:]
    ensemble = start(
        {"old": study.model(first)}, data=first if seed % 3 == 1 else None, random_seed=seed
    )
    before = ensemble.predict(later).posterior_predictive["outcome"].mean()
    ensemble.add("new", study.model(later, study.new)).remove("old")
    return abs(ensemble.predict(later).posterior_predictive["outcome"].mean() / before - 1).item()


def new_regime(seed):
    """The error in the new level, and the nats lost to the model's own prior."""
    study = Study(Setting("normal", "independent", 0), seed)
    study.rows.loc[SEEN:, "y"] += 3
    study.new = study.new if seed % 2 else {}
    ours, untilted = study.ensemble(), study.ensemble(strength=0)
    error = abs(posterior(ours)["a"].mean().item() - 3) * np.sqrt(LATER)
    return error, untilted["new"].log_score - ours["new"].log_score


def main():
    seeds = range(int(sys.argv[1]) if sys.argv[1:] else 20)
    errors, losses = np.transpose([new_regime(seed) for seed in seeds])
    results = {
        "Inputs known: largest gap from a fit to all the rows, in sd": map(gap_from_replay, seeds),
        "A useless column: an old effect's sd over the old model's": map(
            widening_of_an_old_effect, seeds
        ),
        "Log link: relative change of the mean forecast at `add`": map(change_of_forecast, seeds),
        "Shift of 3 sd: error in the new level, in standard errors": errors,
        "Shift of 3 sd: nats behind `strength=0`": losses,
    }
    found = {name: np.array(list(values)) for name, values in results.items()}
    rows = ([name, f"{x.mean():.2f}", f"{x.max():.2f}"] for name, x in found.items())
    print_table(["Measure", "Mean", "Worst"], rows)


if __name__ == "__main__":
    main()
