"""Model averaging for PyMC: update as data arrive, and add a model without restarting."""

from importlib.metadata import version

from pymc_newhyp.ensemble import Ensemble
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.evidence import log_evidence
from pymc_newhyp.forecast import Forecast
from pymc_newhyp.hypothesis import Hypothesis
from pymc_newhyp.plots import plot_tilt, plot_weights
from pymc_newhyp.scenarios.autoregression import GrowingAR
from pymc_newhyp.scenarios.particles import ParticleEnsemble
from pymc_newhyp.tilt import tilt_prior
from pymc_newhyp.weights import extend_weights

__version__ = version("pymc-newhyp")
__all__ = [
    "Ensemble",
    "Forecast",
    "GrowingAR",
    "Hypothesis",
    "NewhypError",
    "ParticleEnsemble",
    "extend_weights",
    "log_evidence",
    "plot_tilt",
    "plot_weights",
    "tilt_prior",
]
