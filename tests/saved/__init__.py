"""One saved ensemble for each version of the file format. Later versions must open them all."""

from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm

from tests.lines import fixed, regression

FOLDER = Path(__file__).parent
ROWS = pd.DataFrame({"y": 0.4 + np.sin(np.arange(60) ** 2).round(3)})


def models():
    first = ROWS[:10]
    return {
        "zero": fixed(first, mu=0.0),
        "gone": fixed(first, mu=1.0),
        "free": regression(ROWS[10:20], []),
    }


CLUSTERS = np.array([-2.4, -1.9, 2.2, -2.1, 1.7, -1.6, -2.8, 2.5])


def misread_models():
    """Version 0.1.0 saved these, less "gone", as `format_1_misread.nc`, with `MISREAD_PRIOR`."""
    with pm.Model() as spike:
        parts = [pm.DiracDelta.dist(0.0), pm.Normal.dist(0, 10)]
        pm.Normal("y", pm.Mixture("mean", [0.5, 0.5], parts), 2, observed=CLUSTERS)
    with pm.Model() as share:
        weight = pm.Beta("weight", 1, 1)
        means = pm.Normal("means", 0, 3, shape=2)
        pm.NormalMixture("y", pm.math.stack([weight, 1 - weight]), means, 1, observed=CLUSTERS)
    with pm.Model() as edge:
        pm.Normal("y", 0, 1 + pm.Beta("extra", 0.05, 0.05), observed=CLUSTERS)
    gone = fixed(pd.DataFrame({"y": CLUSTERS}), mu=0.0)
    return {"spike": spike, "share": share, "edge": edge, "gone": gone}


MISREAD_PRIOR = {"spike": 1, "share": 1, "edge": 1, "gone": 17}
