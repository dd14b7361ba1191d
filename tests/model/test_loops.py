"""Scans, run for all draws at once, give PyMC's own densities and gradients."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

from pymc_newhyp.data.rows import Block
from pymc_newhyp.inference.target import Target
from tests.known.normal_functions import kalman_filter
from tests.lines import start

ROWS = pd.DataFrame({"y": np.random.default_rng(0).normal(size=12).cumsum()})


def two_taps_and_two_outputs(rows):
    def step(shock, before_last, last, rho):
        return rho * last - 0.2 * before_last + shock, pt.tanh(last)

    with pm.Model() as model:
        path, bent = pytensor.scan(
            step,
            sequences=[pt.as_tensor(np.sin(np.arange(len(rows))))],
            outputs_info=[{"initial": pm.Normal("first", shape=2), "taps": [-2, -1]}, None],
            non_sequences=[pm.Normal("rho", 0, 0.3)],
            return_updates=False,
        )
        pm.Normal("y", path + bent, 2, observed=rows["y"])
    return model


def garch(rows):
    with pm.Model() as model:
        pm.GARCH11("y", pm.HalfNormal("omega"), pm.Beta("alpha", 2, 5), 0.4, 1, observed=rows["y"])
    return model


def smoothing(rows):
    from pymc_extras.statespace import BayesianETS

    space = BayesianETS(order=("A", "N", "N"), endog_names=["y"], verbose=False)
    with pm.Model(coords=space.coords) as model:
        pm.Normal("initial_level"), pm.Beta("alpha", 2, 2), pm.HalfNormal("sigma_state")
        pm.Deterministic("P0", pt.eye(space.k_states))
        space.build_statespace_graph(rows[["y"]])
    return model


def stationary(rows):
    from pymc_extras.statespace import BayesianSARIMAX

    space = BayesianSARIMAX(order=(2, 0, 0), verbose=False)
    with pm.Model(coords=space.coords) as model:
        pm.Uniform("ar_params", -0.45, 0.45, shape=2), pm.HalfNormal("sigma_state")
        space.build_statespace_graph(rows[["y"]])
    return model


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "build", [two_taps_and_two_outputs, garch, kalman_filter, smoothing, stationary]
)
def test_density_and_gradient(build):
    ours = start({"m": build}, data=ROWS, tolerance=1)._state.members[0].model
    target, model = Target(ours, [Block(ours.held)]), build(ROWS)
    points = np.random.default_rng(0).normal(0, 0.5, (3, target.size))
    logp = model.compile_logp(mode="FAST_COMPILE")
    names = [model.rvs_to_values[model[x.name]].name for x in ours.prior.parameters]
    theirs = [
        logp(dict(zip(names, x, strict=True))) for x in zip(*ours.prior.split(points), strict=True)
    ]
    values, slopes = target.gradient(points)
    np.testing.assert_allclose([values, target.log_density(points)], [theirs, theirs], rtol=1e-5)
    steps = 1e-6 * np.eye(target.size)
    found = [
        (target.log_density(points + x) - target.log_density(points - x)) / 2e-6 for x in steps
    ]
    np.testing.assert_allclose(slopes, np.transpose(found), rtol=1e-4, atol=1e-5)
