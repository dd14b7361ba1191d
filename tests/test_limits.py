"""Requests that are too large are refused before memory runs out."""

import subprocess
import sys

import pytest

UNDER_A_CAP = """
import resource

import numpy as np, pymc as pm, pymc_newhyp as nh

def model(size=1):
    with pm.Model() as built:
        mean = pm.Normal("b", shape=size).sum() * pm.Data("x", np.empty(0))
        pm.Normal("y", mean, observed=np.empty(0))
    return built

ensemble = nh.Ensemble({"wide": model(2000)}, draws=200_000)
with open("/proc/self/statm") as status:
    cap = int(status.read().split()[0]) * resource.getpagesize() + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for call in [
    lambda: nh.Ensemble({"a": model(10**9)}),
    lambda: nh.Ensemble(dict.fromkeys(map(str, range(10**5)), model())),
    lambda: nh.Ensemble({"a": model()}, draws=10**10),
    lambda: ensemble.predict({"x": np.zeros(10**6)}),
    lambda: ensemble.predict({"x": np.zeros(10**5)}, draws=4000),
    lambda: ensemble["wide"].idata,
]:
    try:
        call()
    except nh.NewhypError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_oversized_requests_are_refused_under_a_memory_cap():
    run = subprocess.run([sys.executable, "-c", UNDER_A_CAP], capture_output=True, text=True)
    causes = ["parameters", "hypotheses", "`draws`", *["fewer draws"] * 3]
    assert run.returncode == 0, run.stderr
    for cause, message in zip(causes, run.stdout.splitlines(), strict=True):
        assert cause in message
