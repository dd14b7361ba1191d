"""Importance sampling from a mixture that grows until it covers the posterior, in few dimensions.

Chains are slow to find a thinly spread part of a posterior, and nothing in their draws shows it.
Here a point's weight, posterior over proposal, says whether the mixture reaches it, wherever the
point came from. Clusters of the draws cover the bulk, and each point that is out of reach gets a
component of its own. So the mixture creeps along a curved ridge, and keeps every mode it is shown.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pymc_newhyp.inference import patches
from pymc_newhyp.inference.chains import fit_proposal
from pymc_newhyp.inference.fit import Fit, resample
from pymc_newhyp.inference.proposals import Proposal
from pymc_newhyp.inference.route import FEW_PARAMETERS, Route
from pymc_newhyp.inference.target import LogDensity

# With few parameters, MCMC would do no better, so the mixture has more rounds.
ROUNDS, MORE_ROUNDS = 6, 16
DRAWS, MAX_DRAWS = 2**12, 2**19
KEPT, GROUPS = 4096, 512
DEGREES_OF_FREEDOM = 5.0
# Below one, so that a region with little weight still gets a cluster.
FLATTENING = 0.7
# Heavy-tailed weights err more than their spread shows.
CAUTION = 1.5
# Patches in one round, times the size; and patches in all.
PATCH_BUDGET, MAX_PATCHES = 96, 192
# A point is thinly covered from this multiple of the mean weight on.
THIN = 8.0
# A patch this many nats below the evidence is dropped.
NEGLIGIBLE = 15.0
# The share of the proposal that is spread evenly, so that no component starves.
EVEN_SHARE = 0.15
# The share of the posterior that one draw may hold, or that may lie out of the draws' reach.
UNSEEN = 0.01
# A walk starts from the outermost of this many draws. Its stride is in a patch's deviations.
OUTERMOST, WALK_STEPS, STRIDE = 500, 16, 1.5


@dataclass(frozen=True, eq=False)
class Guides:
    """What is known of a posterior apart from the draws that a fit starts from.

    Attributes
    ----------
    landmarks
        Points that a search has passed, its peaks first.
    independent
        Makes fresh draws by an independent route, which the mixture must be found to reach.
    short
        Whether its ridges are known to be short, so that none need be walked.
    """

    landmarks: np.ndarray
    independent: Callable[[], np.ndarray] | None = None
    short: bool = False

    def mapped(self, forward: Callable[[np.ndarray], np.ndarray]) -> Guides:
        independent = self.independent
        landmarks = forward(self.landmarks) if len(self.landmarks) else self.landmarks
        return Guides(landmarks, independent and (lambda: forward(independent())), self.short)


def refine(
    target: LogDensity,
    points: np.ndarray,
    guides: Guides,
    tolerance: float,
    rng: np.random.Generator,
) -> tuple[Fit | None, float]:
    """A fit from draws near the target, if two rounds agree and the guides show nothing missed.

    Also returns a log evidence that the draws have shown to be reached, which binds other routes.
    """
    size, needed = points.shape[1], max(500, (2 * CAUTION / tolerance) ** 2 / 2)
    mixture, patient = _Mixture(target, rng), size <= FEW_PARAMETERS
    anchors = points = points[:: -(-len(points) // KEPT)]
    pending, count, previous = np.vstack([guides.landmarks, anchors[::8]]), DRAWS, None
    least = -np.inf
    for attempt in range(MORE_ROUNDS if patient else ROUNDS):
        mixture.refit(points, previous)
        fit = mixture.sample(count)
        if not fit.effective_size:
            break
        if fit.effective_size > 30:
            least = max(least, fit.log_evidence - 5 * fit.error)
        pending, missed = mixture.cover(pending, fit)
        steady = not missed and previous and _is_steady(fit, previous, needed)
        if steady and (guides.short or not mixture.walk_outward(fit)):
            if guides.independent is None:
                return _thinned(fit, rng), least
            others = guides.independent()
            if np.mean(mixture.log_weights(others) > _log_reach(fit)) <= 2 * UNSEEN:
                return _thinned(fit, rng), least
            pending, _ = mixture.cover(np.vstack([others, pending]), fit)
            anchors = np.vstack([anchors[::2], others])
        mixture.cover_heaviest(fit)
        wanted = 1.2 * needed * count / fit.effective_size
        if attempt > 1 and wanted > 2 * MAX_DRAWS and not patient:
            break
        # While patches still help, more draws would be wasted.
        most = (
            min(2 * count, MAX_DRAWS if wanted < MAX_DRAWS / 4 else 8 * DRAWS)
            if patient
            else 8 * count
        )
        count, previous = int(min(wanted + DRAWS, most, MAX_DRAWS)), fit
        if fit.effective_size > 10 * size:
            found = fit.points[resample(fit.weights**FLATTENING, KEPT, rng)]
            points = np.vstack([anchors[::2], found])
    return None, least


def _log_reach(fit: Fit) -> float:
    """The log weight above which a region of some mass could have had no draw."""
    return fit.log_evidence + np.log(UNSEEN * len(fit.points))


def _is_steady(fit: Fit, previous: Fit, needed: float) -> bool:
    gap = abs(fit.log_evidence - previous.log_evidence)
    agree = previous.effective_size >= 200 and gap <= 3 * np.hypot(fit.error, previous.error)
    if fit.points.shape[1] <= FEW_PARAMETERS:
        # Heavy draws are the edge of a region that the mixture has yet to enter.
        agree &= fit.weights[fit.weights > 2 * THIN / len(fit.points)].sum() <= UNSEEN / 3
    return agree and fit.effective_size >= needed and fit.weights.max() <= UNSEEN


def _thinned(fit: Fit, rng: np.random.Generator) -> Fit:
    """Fewer draws, some of them in light regions, which new rows may make heavy."""
    chances = np.maximum(fit.weights, EVEN_SHARE / len(fit.points) * (fit.weights > 0))
    chosen = resample(chances, KEPT, rng)
    kept = Fit(fit.points[chosen], fit.log_weights[chosen] - np.log(chances[chosen]), GROUPS)
    log_weights = kept.log_weights + fit.log_evidence - kept.log_evidence
    error, size = CAUTION * fit.error, kept.effective_size
    return Fit(kept.points, log_weights, GROUPS, error, size, drawn_by=Route.MIXTURE)


class _Mixture:
    """A proposal of clusters, which are refitted in each round, and patches, which stay."""

    proposal: Proposal

    def __init__(self, target: LogDensity, rng: np.random.Generator) -> None:
        self.target, self.rng = target, rng
        self.patches: list[tuple[np.ndarray, np.ndarray]] = []

    def log_weights(self, points: np.ndarray) -> np.ndarray:
        with np.errstate(invalid="ignore"):
            ratios = self.target.log_density(points) - self.proposal.log_density(points)
        return np.where(ratios < np.inf, ratios, -np.inf)

    def sample(self, count: int) -> Fit:
        parts = [self.proposal.draw(DRAWS, self.rng) for _ in range(count // DRAWS)]
        return Fit(np.vstack(parts), np.concatenate([self.log_weights(x) for x in parts]))

    def refit(self, points: np.ndarray, last: Fit | None) -> None:
        clusters = fit_proposal(self.target, points, True, self.rng)
        self.proposal = replace(clusters, df=DEGREES_OF_FREEDOM)
        if not self.patches or last is None:
            return
        means, factors = map(np.array, zip(*self.patches, strict=True))
        shares = np.r_[clusters.shares, np.full(len(means), 1 / len(means))] / 2
        means, factors = np.vstack([clusters.means, means]), np.vstack([clusters.factors, factors])
        joined = Proposal(means, factors, shares, DEGREES_OF_FREEDOM)
        draws = last.resampled(DRAWS // 2, self.rng)
        shares = _steadiest_shares(joined, draws, self.target.log_density(draws))
        self.proposal = replace(joined, shares=(1 - EVEN_SHARE) * shares + EVEN_SHARE / len(shares))
        useful = np.argsort(-shares[len(clusters.shares) :])[:MAX_PATCHES]
        self.patches = [self.patches[i] for i in useful]

    def cover(self, points: np.ndarray, fit: Fit) -> tuple[np.ndarray, bool]:
        """Patch the first of the thinly covered points.

        Returns the others, and whether mass has turned up that the fit could not reach.
        """
        log_weights = self.log_weights(points)
        thin = np.flatnonzero(log_weights > fit.log_evidence + np.log(THIN))
        # Those out of reach go first.
        unreached = log_weights[thin] > _log_reach(fit)
        order = np.argsort(~unreached, kind="stable")[: PATCH_BUDGET // points.shape[1]]
        masses = self._patch(points[thin[order]], fit)
        missed = np.any(unreached[order] & (masses > np.log(UNSEEN / 10)))
        return np.delete(points, thin[order], axis=0), bool(missed)

    def cover_heaviest(self, fit: Fit) -> None:
        heavy = fit.weights * (fit.weights > THIN / len(fit.points))
        if heavy.any():
            chosen = resample(heavy, PATCH_BUDGET // fit.points.shape[1], self.rng)
            self._patch(fit.points[np.unique(chosen)], fit)

    def walk_outward(self, fit: Fit) -> bool:
        """Follow the high ground on from the outermost draws. Returns whether mass was missed.

        Draws seldom land on a thin, curved ridge beyond the last patch, however long it goes on.
        """
        size, draws = fit.points.shape[1], fit.resampled(OUTERMOST, self.rng)
        points = draws[np.r_[draws.argmax(axis=0), draws.argmin(axis=0)]]
        headings, missed = np.vstack([np.eye(size), -np.eye(size)]), 0.0
        for _ in range(WALK_STEPS if size <= FEW_PARAMETERS else 0):
            means, factors, masses = patches.around(self.target, points)
            shares = np.exp(np.minimum(masses - fit.log_evidence, 0))
            thin = (self.log_weights(means) > fit.log_evidence + np.log(THIN)) & (shares > 0)
            self.patches += zip(means[thin], factors[thin], strict=True)
            missed += shares[thin].sum()
            if not (going := shares > UNSEEN / 100).any():
                break
            # Along the axis that makes the most headway.
            headway = (headings[:, None] @ factors)[:, 0]
            best = np.abs(headway) == np.abs(headway).max(axis=1, keepdims=True)
            points = means + STRIDE * (factors @ (best * np.sign(headway))[..., None])[..., 0]
            points, headings = points[going], headings[going]
        return missed > UNSEEN / 3

    def _patch(self, points: np.ndarray, fit: Fit) -> np.ndarray:
        """Add a patch at each point, and return its log share of the evidence."""
        if not len(points):
            return np.empty(0)
        means, factors, masses = patches.around(self.target, points)
        masses -= fit.log_evidence
        self.patches += [(means[i], factors[i]) for i in np.flatnonzero(masses > -NEGLIGIBLE)]
        return masses


def _steadiest_shares(proposal: Proposal, draws: np.ndarray, heights: np.ndarray) -> np.ndarray:
    """Shares that make the weights vary little, judged on `draws` of the posterior."""
    components = proposal.log_components(draws)
    top = components.max(axis=0)
    densities = np.exp(components - top) / proposal.shares[:, None]
    ratios, shares = np.exp(heights - top - np.max(heights - top)), proposal.shares
    for _ in range(8):
        shares = shares * np.sqrt(densities @ (ratios / (shares @ densities) ** 2)) + 1e-100
        shares = np.maximum(shares / shares.sum(), 1e-9)
    return shares / shares.sum()
