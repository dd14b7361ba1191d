"""A slice of `benchmarks/audit.py`, and checks of the quadrature that it trusts."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.audit import audit
from tests.known import priors
from tests.known.nested import log_integral

# Each of these was once wrong or refused, for a reason of its own.
ONCE_FAILED = [
    44,
    73,
    93,
    109,
    156,
    220,
    282,
    292,
    322,
    359,
    750,
    1331,
    2900,
    3255,
    3490,
    3930,
    7211,
    13630,
    16177,
]
PRIORS = priors.REAL | priors.RATE | priors.CHANCE


@pytest.mark.parametrize("seed", [*range(40), *ONCE_FAILED])
def test_a_generated_case_is_right(seed):
    result = audit(seed)
    assert result["se"] <= 0.05, result
    assert abs(result["error"]) <= max(0.1, 4 * result["se"]), result


@pytest.mark.parametrize("prior", PRIORS.values(), ids=PRIORS)
def test_the_quadrature_integrates_each_prior_to_one(prior):
    total = log_integral(lambda u: prior.log_density(u[:, 0]), [lambda outer: prior.knots])
    assert total == pytest.approx(0, abs=0.002)


def test_the_quadrature_follows_a_thin_curved_ridge():
    def log_density(points):
        a, b, c = points.T
        ridge = stats.norm.logpdf(b, a**2, 1e-4) + priors.laplace(1e-3).logpdf(c - a * b)
        return stats.norm.logpdf(a, 3, 2) + ridge

    assert log_integral(log_density, [lambda outer: priors.LINE] * 3) == pytest.approx(0, abs=0.002)
    assert np.isneginf(log_integral(lambda u: np.full(len(u), -np.inf), [lambda outer: [0, 1]]))
