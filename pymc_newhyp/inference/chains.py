"""Many Markov chains at once, one array operation for all.

Each sweep proposes a jump to a draw of the fitted proposal, which crosses between modes, and then
a Hamiltonian move in the proposal's metric, or random-walk moves.
"""

import numpy as np

from pymc_newhyp.inference import proposals
from pymc_newhyp.inference.indicators import Switches
from pymc_newhyp.inference.proposals import Proposal
from pymc_newhyp.inference.target import LogDensity

MAX_COMPONENTS = 24
MAX_LEAPFROGS = 24
WALKS = 4
MAX_WALK_SIZE = 24


def fit_proposal(
    target: LogDensity, points: np.ndarray, clustered: bool, rng: np.random.Generator
) -> Proposal:
    """A stand-in for `target`, from equally weighted draws of it or of something close to it."""
    count, size = points.shape
    components = min(MAX_COMPONENTS, count // (25 * size)) if clustered else 1
    if components > 1:
        return proposals.from_clusters(points[:: -(-count // 8192)], components, rng)
    if not clustered and target.smooth:
        return proposals.from_scores(points, target.gradient(points)[1])
    return proposals.from_moments(points, np.full(count, 1 / count))


def fit_proposal_with_tails(
    target: LogDensity, points: np.ndarray, clustered: bool, rng: np.random.Generator
) -> Proposal:
    proposal = fit_proposal(target, points, clustered, rng)
    if len(points) < 2 * points.shape[1]:
        return proposal
    return proposal.with_fitted_tails(points, np.ones(len(points)), np.inf)


class Chains:
    """Chains that start at `points`. `step` is tuned by the sweeps that `adapt`."""

    def __init__(
        self,
        target: LogDensity,
        points: np.ndarray,
        proposal: Proposal,
        multimodal: bool,
        step: float | None,
        rng: np.random.Generator,
    ) -> None:
        self.target, self.proposal, self.rng = target, proposal, rng
        self.points = points.copy()
        # Among several modes in few dimensions, jumps do more for their cost than gradients.
        size = points.shape[1]
        self.guided = not (multimodal and size <= MAX_WALK_SIZE) and target.smooth
        self.values, self.slopes = self._evaluate(points)
        self.step = step or size ** (-0.25 if self.guided else -0.5)
        self.jumps = True
        self.switches = [Switches.fitted(entries, points) for entries in target.indicators]

    def _evaluate(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self.guided:
            return self.target.log_density(points), np.zeros(points.shape)
        values, slopes = self.target.gradient(points)
        return values, np.where(np.isfinite(slopes), slopes, 0.0)

    def _accept(
        self, points: np.ndarray, values: np.ndarray, slopes: np.ndarray, correction: np.ndarray
    ) -> float:
        moved = np.log(self.rng.random(len(points))) < values - self.values + correction
        self.points[moved], self.values[moved] = points[moved], values[moved]
        self.slopes[moved] = slopes[moved]
        return float(moved.mean())

    def sweep(self, adapt: bool, reach: float = 1.0) -> None:
        """Move every chain. `reach` lengthens the moves, for a posterior that mixes slowly."""
        with np.errstate(all="ignore"):
            if self.jumps:
                rates = [self._jump() for _ in range(3 if len(self.proposal.shares) > 1 else 1)]
                self.jumps = not adapt or rates[0] > 0.01
            for switches in self.switches:
                for _ in range(int(len(switches.entries) * reach)):
                    points, correction = switches.propose(self.points, self.rng)
                    self._accept(points, *self._evaluate(points), correction)
            if self.guided:
                leapfrogs = int(np.clip(np.ceil(1.8 / self.step), 2, MAX_LEAPFROGS) * reach)
                self._tune(self._glide(leapfrogs) - 0.75, adapt)
            else:
                for _ in range(int(WALKS * reach)):
                    self._tune(self._glide(1) - 0.3, adapt)

    def _tune(self, surplus: float, adapt: bool) -> None:
        if adapt:
            self.step = min(self.step * np.exp(1.5 * surplus), 2.0)

    def _jump(self) -> float:
        points = self.proposal.draw(len(self.points), self.rng)
        correction = self.proposal.log_density(self.points) - self.proposal.log_density(points)
        return self._accept(points, *self._evaluate(points), correction)

    def _glide(self, leapfrogs: int) -> float:
        """Hamiltonian Monte Carlo; with no gradient and one leapfrog, a random walk."""
        proposal, rng, (count, size) = self.proposal, self.rng, self.points.shape
        # Each chain moves in the metric of a component drawn by its membership.
        members, everyone = np.zeros(count, int), np.arange(count)
        correction = np.zeros(count)
        if len(proposal.shares) > 1:
            memberships = proposal.log_memberships(self.points)
            members = np.argmax(memberships + rng.gumbel(size=memberships.shape), axis=0)
            correction -= memberships[members, everyone]
        # Varied steps let some chains into narrow places, and keep others from turning back.
        steps = self.step * np.exp(rng.uniform(-1.0, 0.4, (count, 1)))
        momentum = rng.standard_normal((count, size))
        correction += (momentum**2).sum(axis=1) / 2
        points, values, slopes = self.points, self.values, self.slopes
        force = proposal.spread(members, slopes, back=True)
        for _ in range(leapfrogs):
            momentum = momentum + steps / 2 * force
            points = points + self._displacement(steps * proposal.spread(members, momentum))
            values, slopes = self._evaluate(points)
            force = proposal.spread(members, slopes, back=True)
            momentum = momentum + steps / 2 * force
        correction -= (momentum**2).sum(axis=1) / 2
        if len(proposal.shares) > 1:
            correction += proposal.log_memberships(points)[members, everyone]
        return self._accept(points, values, slopes, correction)

    def _displacement(self, move: np.ndarray) -> np.ndarray:
        if self.guided:
            return move
        # Half the walks are long strides in a few coordinates, as a discrete parameter needs.
        count, size = move.shape
        few = self.rng.random((count, size)) < 1 / size
        return np.where(self.rng.random((count, 1)) < 0.5, move, move * few * 3 / self.step)

    def run(self, sweeps: int, reach: float = 1.0) -> tuple[np.ndarray, np.ndarray]:
        """Points of shape (chains, sweeps, size), and their log densities."""
        points = np.empty((len(self.points), sweeps, self.points.shape[1]))
        values = np.empty(points.shape[:2])
        for sweep in range(sweeps):
            self.sweep(adapt=False, reach=reach)
            points[:, sweep], values[:, sweep] = self.points, self.values
        return points, values


def stickiness(points: np.ndarray, values: np.ndarray) -> float:
    """The largest share of any coordinate's variance that lies between chains, not within them.

    It is about one over the number of times a chain crosses the posterior; one if they still climb.
    """
    series = np.concatenate([points, values[..., None]], axis=-1)
    low, middle, high = np.quantile(series[:, -1], [0.2, 0.5, 0.8], axis=0)
    bounded = np.tanh((series - middle) / np.maximum(high - low, 1e-300))
    between = bounded.mean(axis=1).var(axis=0) / np.maximum(bounded.var(axis=(0, 1)), 1e-12)
    first, second = np.array_split(bounded[..., -1], 2, axis=1)
    climb = second.mean(axis=1) - first.mean(axis=1)
    return between.max() if abs(climb.mean()) <= 4 * climb.std() / len(climb) ** 0.5 else 1.0


def discrete_stickiness(points: np.ndarray) -> float:
    """The same for discrete coordinates, whose place within their interval would hide it."""
    values = np.floor(points + 0.5)
    # A value that hardly any chain ever takes may be sticky.
    shares = values.mean(axis=1).var(axis=0) / (values.var(axis=(0, 1)) + 0.02)
    return float(shares.max(initial=0))
