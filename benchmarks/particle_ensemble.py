"""Accuracy and speed of ParticleEnsemble. Run as ``python -m benchmarks.particle_ensemble``.

Name some of `peers`, `long`, `tracking` and `stress` to run only those. IBIS comes from
``pip install --no-deps particles==0.4``.
"""

import sys
import time
from dataclasses import dataclass
from functools import partial

import numpy as np
import particles
import pymc as pm
from particles import distributions, smc_samplers
from scipy import differentiate, optimize, special, stats

import pymc_newhyp as nh
from benchmarks.common import print_table
from benchmarks.particle_stress import CASES

ROWS = 1000
BATCH = 5
PRIOR_SD = 3.0


def take(data, where):
    return {name: values[where] for name, values in data.items()}


def batches(data, size, start=0):
    return [take(data, slice(i, i + size)) for i in range(start, len(data["y"]), size)]


@dataclass
class Problem:
    """A logistic regression, or a normal's mean and log sd. Every prior is N(0, PRIOR_SD)."""

    name: str
    size: int

    def simulate(self, rows, rng):
        if self.name == "normal":
            return {"y": rng.normal(1, 2, rows)}
        x = np.c_[np.ones(rows), rng.normal(size=(rows, self.size - 1))]
        chances = special.expit(x @ np.resize([0.5, -1, 0.3], self.size))
        return {"x": x, "y": rng.binomial(1, chances)}

    def log_likelihood(self, points, data):
        if self.name == "normal":
            white = (data["y"] - points[:, :1]) / np.exp(points[:, 1:])
            return (-(white**2) / 2 - points[:, 1:]).sum(axis=1)
        return special.log_expit((points @ data["x"].T) * (2 * data["y"] - 1)).sum(axis=1)

    def model(self, data):
        with pm.Model() as model:
            theta, y = pm.Normal("theta", 0, PRIOR_SD, shape=self.size), pm.Data("y", data["y"])
            if self.name == "normal":
                pm.Normal("outcome", theta[0], pm.math.exp(theta[1]), observed=y)
            else:
                pm.Bernoulli("outcome", logit_p=pm.Data("x", data["x"]) @ theta, observed=y)
        return model

    def exact(self, data, rng):
        """The posterior's mean and sd, by importance sampling that shares no code with ours."""

        def height(points):
            return self.log_likelihood(points, data) - (points**2).sum(axis=1) / 2 / PRIOR_SD**2

        peak = optimize.minimize(lambda x: -height(x[None])[0], np.zeros(self.size)).x

        def on_grid(x):
            return height(x.reshape(self.size, -1).T).reshape(x.shape[1:])

        curvature = differentiate.hessian(on_grid, peak, maxiter=1, order=2, initial_step=0.01).ddf
        proposal = stats.multivariate_t(peak, np.linalg.inv(-curvature), df=20, seed=rng)
        points = proposal.rvs(10_000)
        heights = np.concatenate([height(part) for part in np.split(points, 50)])
        return moments(points, special.softmax(heights - proposal.logpdf(points)))


def moments(points, weights):
    mean = weights @ points
    return mean, np.sqrt(weights @ (points - mean) ** 2)


def ours(problem, data, size, rng):
    cloud = nh.ParticleEnsemble(problem.model(take(data, slice(0))), random_seed=rng)
    for batch in batches(data, size):
        cloud.update(batch)
    draws = cloud.idata.posterior["theta"].to_numpy()[0]
    return draws.mean(axis=0), draws.std(axis=0), cloud.ess


def liu_west(problem, data, size, rng, count, shrinkage=0.98):
    """Kernel shrinkage after each batch. With no `shrinkage`, a fixed grid."""
    points, log_weights = rng.normal(0, PRIOR_SD, (count, problem.size)), np.zeros(count)
    for batch in batches(data, size):
        if shrinkage:
            weights = special.softmax(log_weights)
            centred = points - weights @ points
            noise = rng.multivariate_normal(
                np.zeros(problem.size), (weights * centred.T) @ centred, count, method="eigh"
            )
            centres = points - (1 - shrinkage) * centred
            ahead = problem.log_likelihood(centres, batch)
            parents = rng.choice(count, count, p=special.softmax(log_weights + ahead))
            points = centres[parents] + np.sqrt(1 - shrinkage**2) * noise
            log_weights = -ahead[parents]
        log_weights = log_weights + problem.log_likelihood(points, batch)
    weights = special.softmax(log_weights)
    return *moments(points, weights), 1 / (weights @ weights)


def ibis(problem, data, size, rng):
    class Model(smc_samplers.StaticModel):
        def logpyt(self, theta, t):
            return problem.log_likelihood(theta["theta"], self.data[t])

        def loglik(self, theta, t=None):
            # One array operation for all past rows, in place of the package's loop over them.
            return problem.log_likelihood(theta["theta"], take(data, slice((t + 1) * size)))

    prior = distributions.MvNormal(scale=PRIOR_SD, cov=np.eye(problem.size))
    model = Model(batches(data, size), distributions.StructDist({"theta": prior}))
    np.random.seed(rng.integers(2**32))  # noqa: NPY002, as the package uses the global generator
    run = particles.SMC(fk=smc_samplers.IBIS(model, len_chain=10), N=200)
    run.run()
    return *moments(run.X.theta["theta"], run.W), run.wgts.ESS


METHODS = {
    "`ParticleEnsemble`, 200": ours,
    "fixed grid, 200": partial(liu_west, count=200, shrinkage=0),
    "Liu-West, 200": partial(liu_west, count=200),
    "Liu-West, 2,000": partial(liu_west, count=2000),
    "IBIS, 2,000": ibis,
}


def compare(problem, rows, size, runs, methods):
    results = {name: [] for name in methods}
    for seed in range(runs):
        rng = np.random.default_rng(seed)
        data = problem.simulate(rows, rng)
        mean, sd = problem.exact(data, rng)
        for name in methods:
            start = time.process_time()
            try:
                own_mean, own_sd, ess = METHODS[name](problem, data, size, rng)
            except (nh.NewhypError, np.linalg.LinAlgError):
                continue
            error, ratios = np.abs((own_mean - mean) / sd).max(), own_sd / sd
            seconds = time.process_time() - start
            results[name].append([error, ratios.min(), ratios.max(), ess, seconds])
    for name, finished in results.items():
        errors, low, high, ess, seconds = np.array(finished or [[np.nan] * 5]).T
        yield [
            f"{problem.name}, {problem.size}",
            name,
            f"{len(finished)}/{runs}",
            f"{errors.max():.2f}",
            f"{low.min():.2f} to {high.max():.2f}",
            f"{ess.min():.0f}",
            f"{np.median(seconds):.2f}",
        ]


HEADER = ["model, parameters", "method, particles", "runs", "error", "sd ratio", "ESS", "CPU s"]


def peers():
    sizes = [("normal", 2, 10), ("logistic", 2, 10), ("logistic", 5, 5), ("logistic", 10, 3)]
    tables = [compare(Problem(name, k), ROWS, BATCH, runs, METHODS) for name, k, runs in sizes]
    print_table(HEADER, [row for table in tables for row in table])


def long():
    methods = ["`ParticleEnsemble`, 200", "Liu-West, 2,000", "IBIS, 2,000"]
    print_table(HEADER, list(compare(Problem("logistic", 2), 100_000, 50, 1, methods)))


def tracking(runs=20, before=30, after=25):
    """A normal of unit sd, whose mean jumps by 3. It has recovered once it is within 1 of that."""
    rows = []
    for known, strength in [(True, 1), (True, 10), (False, 1)]:
        steps, spreads, sizes, start = [], [], [], time.process_time()
        for seed in range(runs):
            rng = np.random.default_rng(seed)
            with pm.Model() as model:
                sd = 1 if known else pm.LogNormal("sd", 0, 1)
                pm.Normal("y", pm.Normal("mean", 0, 10), sd, observed=rng.normal(size=10))
            cloud = nh.ParticleEnsemble(model, strength=strength, random_seed=rng)
            for value in rng.normal(size=before):
                cloud.update({"y": [value]})
            spreads.append(cloud.idata.posterior["mean"].std())
            sizes.append(cloud.ess)
            moved = (cloud.update({"y": [y]}).idata.posterior for y in rng.normal(3, 1, after))
            steps.append(next((i + 1 for i, p in enumerate(moved) if p["mean"].mean() > 2), np.inf))
        each = (time.process_time() - start) / np.sum(before + np.minimum(steps, after))
        figures = [f"{np.median(x):.{n}f}" for x, n in [(steps, 1), (spreads, 2), (sizes, 0)]]
        figures[0] = figures[0].replace("inf", f"over {after}")
        rows.append(["known" if known else "unknown", str(strength), *figures, f"{1e3 * each:.0f}"])
    print_table(
        ["sd", "strength", "steps to recover", "sd of the mean", "ESS", "CPU ms a step"], rows
    )


def stress(runs=2, held=30, size=25):
    """Awkward models and data, against `Ensemble` on all the rows at once."""
    rows = []
    for name, (simulate, build) in CASES.items():
        errors, ratios, reasons = [], [], set()
        for seed in range(runs):
            data = simulate(np.random.default_rng(seed), ROWS)
            try:
                cloud = nh.ParticleEnsemble(build(take(data, slice(held))), random_seed=seed)
                for batch in batches(data, size, held):
                    cloud.update(batch)
            except nh.NewhypError as error:
                reasons.add(str(error).split(": ")[1].split(",")[0].split(".")[0])
                continue
            truth = nh.Ensemble({name: build(data)}, progressbar=False, random_seed=seed)[name]
            for variable, own in cloud.idata.posterior.items():
                own, exact = own.to_numpy()[0], np.concatenate(truth.idata.posterior[variable])
                errors.append(np.max(np.abs(own.mean(0) - exact.mean(0)) / exact.std(0)))
                ratios.extend(np.ravel(own.std(0) / exact.std(0)))
        figures = (
            [f"{max(errors):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"] if errors else []
        )
        rows.append([name, *(figures or ["", ""]), "; ".join(sorted(reasons))])
    print_table(["model and data", "error", "sd ratio", "refused because"], rows)


if __name__ == "__main__":
    for part in (peers, long, tracking, stress):
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
