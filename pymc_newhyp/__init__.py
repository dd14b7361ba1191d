"""Model averaging for PyMC: update as data arrive, and add a model without restarting."""

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.weights import extend_weights

__all__ = ["NewhypError", "extend_weights"]
