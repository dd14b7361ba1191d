"""Short lives of ensembles, each saved in every format. Later versions must open them all.

`python -m tests.saved.lives` writes those of the installed version. Run it once for a new format.
Those of format 1 are by commit eb590d1.
"""

import json
from pathlib import Path

import bambi
import h5py
import numpy as np
import pandas as pd
import pymc as pm

import pymc_newhyp as nh

FOLDER = Path(__file__).parent
_ticks = np.arange(60)
ROWS = pd.DataFrame(
    {
        "x": np.sin(_ticks**2).round(2),
        "z": np.cos(3.0 * _ticks**2).round(2),
        "town": np.array(["Ash", "Birch", "Cedar"])[_ticks % 3],
        "y": (0.8 * np.sin(_ticks**2) + _ticks % 3 / 2 + 1.3 * np.sin(7.0 * _ticks**2)).round(2),
    }
)
FIRST, SECOND, LATER = ROWS[:20], ROWS[20:40], ROWS[40:]
TOWNS = pd.Index(["Ash", "Birch", "Cedar"])


def line(rows, *columns):
    with pm.Model() as model:
        mean = pm.Normal("intercept", 0, 3)
        for name in columns:
            mean = mean + pm.Normal(f"b_{name}", 0, 3) * pm.Data(name, rows[name].to_numpy())
        pm.Normal("y", mean, 1, observed=rows["y"].to_numpy())
    return model


def codes(batch):
    return {"code": TOWNS.get_indexer(batch["town"])}


def by_town(rows):
    with pm.Model(coords={"town": TOWNS}) as model:
        level = pm.Normal("level", 0, pm.HalfNormal("spread"), dims="town")
        pm.Normal(
            "y", level[pm.Data("code", codes(rows)["code"])], 1, observed=rows["y"].to_numpy()
        )
    return nh.Hypothesis(model, prepare=codes)


def mixture(rows):
    with pm.Model() as model:
        means = pm.Normal("means", 0, 2, shape=2)
        pm.NormalMixture("y", [0.5, 0.5], means, 1, observed=rows["y"].to_numpy())
    return model


def centred(rows, column="x"):
    return line(rows.assign(**{column: rows[column] - rows[column].mean()}), column)


def lagged(rows):
    return line(rows.assign(previous=rows["y"].shift(fill_value=0)), "previous")


def by_formula(rows):
    return bambi.Model("y ~ x + (1 | town)", rows)


# Each life's starting models, its newcomers, and the ensemble's options.
LIVES = {
    "tilted": lambda: (
        {"slope": line(FIRST, "x"), "gone": line(FIRST)},
        {"new": line(SECOND, "x", "z")},
        {"forgetting": 0.98},
    ),
    "kinds": lambda: (
        {
            "towns": by_town(FIRST),
            "mixture": mixture(FIRST),
            "formula": bambi.Model("y ~ x + town", FIRST),
        },
        {},
        {"prior": {"towns": 2, "mixture": 1, "formula": 1}},
    ),
    "functions": lambda: (
        {"centred": centred, "lagged": lagged, "formula": by_formula, "gone": line},
        {"new": lambda rows: centred(rows, "z")},
        {"data": FIRST.drop(columns="z")},
    ),
}


def models(life):
    starting, newcomers, _ = LIVES[life]()
    return starting | newcomers


def facts(ensemble):
    """What a user could read off it."""
    return {
        "history": ensemble.history.to_dict("list"),
        "summary": ensemble.summary().drop(columns=["weight_se", "log_score_se"]).to_dict("list"),
        "strength": {name: ensemble[name].strength.tolist() for name in ensemble},
        "score": ensemble.score(LATER).tolist(),
    }


def write(life):
    starting, newcomers, options = LIVES[life]()
    ensemble = nh.Ensemble(starting, random_seed=1, tolerance=0.11, **options)
    for name, model in newcomers.items():
        ensemble.add(name, model, design=SECOND if "data" in options else None).remove("gone")
    ensemble.update(SECOND).save(path := FOLDER / "latest.nc")
    with h5py.File(path) as file:
        stem = f"format_{np.ravel(file.attrs['format_version'])[0]}_{life}"
    path.rename(FOLDER / f"{stem}.nc")
    (FOLDER / f"{stem}.json").write_text(json.dumps(facts(ensemble)) + "\n")


if __name__ == "__main__":
    for each in LIVES:
        write(each)
