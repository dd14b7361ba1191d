import logging
import os

import pytest

# Before NumPy and Matplotlib are imported.
os.environ["OMP_NUM_THREADS"] = "1"
os.environ["MPLBACKEND"] = "Agg"


@pytest.fixture(autouse=True)
def no_rewrite_fails():
    """PyTensor only logs an error in a rewrite, and a user would see pages of it."""
    errors, handler = [], logging.Handler(logging.ERROR)
    handler.emit = errors.append
    logging.getLogger("pytensor").addHandler(handler)
    yield
    logging.getLogger("pytensor").removeHandler(handler)
    assert not errors


def pytest_addoption(parser):
    parser.addoption("--shift-seeds", type=int, default=0, help="add this to every `random_seed`")


def pytest_configure(config):
    """Shifted seeds show which tests pass only by luck."""
    from pymc_newhyp import ensemble, evidence, limits
    from pymc_newhyp.scenarios import particles

    if shift := config.getoption("--shift-seeds"):
        for module in (ensemble, evidence, particles):
            module.read_seed = lambda seed: limits.read_seed(seed) + shift
