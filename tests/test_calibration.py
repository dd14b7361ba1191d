import copy

import numpy as np
import pandas as pd

from tests.lines import FIRST, PRIOR_SD, exact_score, pair


def test_weights_are_calibrated_when_the_truth_comes_from_the_priors():
    rng, empty, results = np.random.default_rng(0), pair(FIRST[:0]), []
    for _ in range(120):
        sloped, (intercept, slope) = rng.integers(2), rng.normal(0, PRIOR_SD, 2)
        x = rng.normal(0, 0.3, 8)
        rows = pd.DataFrame({"x": x, "y": rng.normal(intercept + sloped * slope * x)})
        weight = copy.copy(empty).update(rows[:3]).update(rows[3:]).weights["slope"]
        exact = 1 / (1 + np.exp(exact_score(rows) - exact_score(rows, "x")))
        results.append((weight, sloped, exact))
    weights, truths, exact = np.array(results).T
    np.testing.assert_allclose(weights, exact, atol=0.02)
    for low, high in [(0, 0.3), (0.3, 0.6), (0.6, 1)]:
        some = (low < weights) & (weights <= high)
        spread = np.sqrt(weights[some] @ (1 - weights[some]))
        assert abs((truths - weights)[some].sum()) < 3 * spread
