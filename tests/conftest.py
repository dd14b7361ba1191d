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
