import matplotlib
import pandas as pd
import pymc as pm
import pytest
from matplotlib import pyplot

import pymc_newhyp as nh
from tests.lines import AWKWARD_NAMES, fixed, regression, table

matplotlib.use("Agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    pyplot.close("all")


@pytest.fixture(scope="session")
def eventful():
    """Awkward names on a survivor, a removal, a ruled-out model, and two newcomers."""
    survivor, removed, ruled_out, scored, unscored = AWKWARD_NAMES
    first = table(20).assign(y=lambda rows: rows["y"].abs())
    models = {
        survivor: regression(first, []),
        removed: fixed(first, mu=1.0),
        ruled_out: fixed(first, pm.Exponential, lam=1.0),
    }
    ensemble = nh.Ensemble(models, draws=1000, random_seed=12345)
    ensemble.update(table(20, 1)).remove(removed).add(scored, regression(table(20, 2), ["x"]))
    ensemble.update(table(20, 2)).update(table(20, 3))
    return ensemble.add(unscored, regression(table(20, 4), ["x", "z"]))


@pytest.fixture(scope="session")
def rowless():
    return nh.Ensemble({"fixed": fixed(pd.DataFrame({"y": []}), mu=0.0)})
