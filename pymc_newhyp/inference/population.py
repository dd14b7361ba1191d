"""Importance sampling from a mixture that is refitted to its own draws, for few dimensions.

Chains are slow to find a thinly spread part of a posterior, and nothing in their draws shows it.
Here heavy tails reach such a part, its large weights show it, and the next mixture covers it.
"""

from dataclasses import replace

import numpy as np

from pymc_newhyp.inference.chains import fit_proposal
from pymc_newhyp.inference.fit import Fit, resample
from pymc_newhyp.inference.target import LogDensity

MAX_SIZE = 24
ROUNDS = 6
DRAWS, MAX_DRAWS = 2**12, 2**19
KEPT, GROUPS = 4096, 512
# Below one, so that a region with little weight still gets a component.
FLATTENING = 0.7
# Heavy-tailed weights err more than their spread shows.
CAUTION = 1.5


def refine(
    target: LogDensity, points: np.ndarray, tolerance: float, rng: np.random.Generator
) -> Fit | None:
    """A fit from draws near the target, if two rounds agree on the evidence."""
    needed = max(500, (2 * CAUTION / tolerance) ** 2 / 2)
    anchors, count, previous = points[:: -(-len(points) // KEPT)], DRAWS, None
    for attempt in range(ROUNDS):
        proposal = replace(fit_proposal(target, points, True, rng), df=5.0)
        parts = [proposal.draw(DRAWS, rng) for _ in range(count // DRAWS)]
        log_weights = [target.log_density(x) - proposal.log_density(x) for x in parts]
        fit = Fit(np.vstack(parts), np.concatenate(log_weights))
        if previous and fit.effective_size >= needed and _agree(fit, previous):
            kept = fit.points[resample(fit.weights, KEPT, rng)]
            return Fit(kept, np.full(KEPT, fit.log_evidence), GROUPS, CAUTION * fit.error, KEPT)
        wanted = 1.2 * needed * count / max(fit.effective_size, 1)
        if not fit.effective_size or (attempt > 1 and wanted > 2 * MAX_DRAWS):
            break
        count, previous = int(min(wanted + DRAWS, 8 * count, MAX_DRAWS)), fit
        if fit.effective_size > 10 * points.shape[1]:
            found = fit.points[resample(fit.weights**FLATTENING, KEPT, rng)]
            points = np.vstack([anchors, found])
    return None


def _agree(fit: Fit, previous: Fit) -> bool:
    gap = abs(fit.log_evidence - previous.log_evidence)
    return previous.effective_size >= 200 and gap <= 3 * np.hypot(fit.error, previous.error)
