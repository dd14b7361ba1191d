"""Functions of the rows whose outcomes are jointly normal, each with its covariance by hand."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
from patsy import dmatrix
from scipy import stats

NOISE, RHO, STEP = 0.7, 0.8, 0.4


class Normal(NamedTuple):
    build: Callable
    covariance: Callable

    def rows(self, count=30, seed=0):
        rows = inputs(count, seed)
        draws = np.random.default_rng(seed).multivariate_normal(0 * rows.x, self.covariance(rows))
        return rows.assign(y=draws)

    def log_evidence(self, rows):
        return stats.multivariate_normal(cov=self.covariance(rows)).logpdf(rows.y)

    def forecast(self, rows, seen):
        """The mean and covariance of the later outcomes."""
        whole = self.covariance(rows)
        gain = np.linalg.solve(whole[:seen, :seen], whole[:seen, seen:]).T
        return gain @ rows.y[:seen], whole[seen:, seen:] - gain @ whole[:seen, seen:]


def inputs(count, seed=0):
    """Sites come late, and not in the order of their names."""
    rng = np.random.default_rng([seed, 1])
    sites = np.array(list("mdtbkzaqfw"))[rng.integers(2 + 8 * np.arange(count) // count + 1)]
    columns = {"x": rng.normal(3, 2, count), "z": rng.normal(size=count), "site": sites}
    months = pd.date_range("2001-01-01", periods=count, freq="MS", name="month")
    return pd.DataFrame(columns | {"se": rng.uniform(0.3, 1, count)}, months)


def of_terms(*terms, noise=NOISE):
    """Of a regression with standard normal coefficients."""
    matrix = np.column_stack(terms).astype(float)
    return matrix @ matrix.T + np.diag(np.broadcast_to(noise, len(matrix)) ** 2)


def observe(mean, rows):
    pm.Normal("y", mean, NOISE, observed=rows["y"])


def ones(rows):
    return np.ones(len(rows))


def flat(rows):
    with pm.Model() as model:
        observe(pm.Normal("a"), rows)
    return model


def line(rows):
    with pm.Model() as model:
        observe(pm.Normal("a") + pm.Normal("b") * rows["x"].to_numpy(), rows)
    return model


def standard(values):
    return (values - values.mean()) / values.std()


def standardised(rows):
    matrix = standard(rows[["x", "z"]]).to_numpy()
    with pm.Model() as model:
        observe(pm.Normal("a") + pm.Normal("beta", shape=2) @ matrix.T, rows)
    return model


def centred_in_the_graph(rows):
    with pm.Model() as model:
        x = pm.Data("x", rows["x"])
        observe(pm.Normal("a") + pm.Normal("b") * (x - x.mean()), rows)
    return model


def edited_and_sorted(rows):
    rows["x"] -= 3
    return line(rows.sort_values("z"))


def by_site(rows):
    codes, sites = pd.factorize(rows["site"])
    with pm.Model(coords={"site": sites}) as model:
        observe(pm.Normal("level", pm.Normal("mu"), 1, dims="site")[codes], rows)
    return model


def by_sorted_codes(rows):
    sites, codes = np.unique(rows["site"], return_inverse=True)
    with pm.Model() as model:
        observe(pm.Normal("mu") + pm.Normal("offset", shape=len(sites))[codes], rows)
    return model


def by_dummies(rows):
    dummies = pd.get_dummies(rows["site"]).to_numpy(float)
    with pm.Model() as model:
        observe(pm.Normal("mu") + dummies @ pm.Normal("beta", shape=dummies.shape[1]), rows)
    return model


def by_site_in_bambi(rows):
    import bambi as bmb

    normal = bmb.Prior("Normal", mu=0, sigma=1)
    priors = {"Intercept": normal, "sigma": NOISE}
    priors["1|site"] = bmb.Prior("Normal", mu=0, sigma=bmb.Prior("Uniform", lower=0.999, upper=1))
    return bmb.Model("y ~ 1 + (1 | site)", rows, priors=priors)


def of_sites(rows):
    return of_terms(ones(rows), pd.get_dummies(rows["site"]))


def basis(rows):
    formula = "bs(x, knots=[2, 4], lower_bound=-10, upper_bound=15) - 1"
    return np.asarray(dmatrix(formula, rows))


def spline(rows):
    with pm.Model() as model:
        observe(basis(rows) @ pm.Normal("weights", shape=5), rows)
    return model


def split_by_a_mask(rows):
    high = (rows["z"] > 0).to_numpy()
    with pm.Model() as model:
        pm.Normal("high", pm.Normal("a"), NOISE, observed=rows["y"][high])
        pm.Normal("low", pm.Normal("b"), NOISE, observed=rows["y"][~high])
    return model


def meta_analysis(rows):
    with pm.Model() as model:
        effect = pm.Normal("effect", pm.Normal("mu"), STEP, shape=len(rows))
        pm.Normal("y", effect, rows["se"].to_numpy(), observed=rows["y"])
    return model


def autoregression(rows):
    with pm.Model() as model:
        pm.AR("y", [RHO], NOISE, init_dist=pm.Normal.dist(0, NOISE), observed=rows["y"])
    return model


def powers(count):
    return np.tril(RHO ** np.subtract.outer(np.arange(count), np.arange(count)).clip(0))


def of_autoregression(rows):
    return NOISE**2 * powers(len(rows)) @ powers(len(rows)).T


def lagged(rows):
    previous = rows["y"].shift(fill_value=0).to_numpy()
    with pm.Model() as model:
        observe(pm.Normal("a") + RHO * previous, rows)
    return model


def of_lagged(rows):
    return powers(len(rows)) @ of_terms(ones(rows)) @ powers(len(rows)).T


def drifting(rows):
    with pm.Model() as model:
        start = pm.Normal.dist(0, NOISE)
        pm.GaussianRandomWalk("y", pm.Normal("drift"), NOISE, init_dist=start, observed=rows["y"])
    return model


def walk(rows, step, start):
    steps = np.arange(len(rows))
    return start**2 + step**2 * np.minimum.outer(steps, steps)


def local_level(rows):
    with pm.Model() as model:
        start = pm.Normal.dist(0, 1)
        observe(pm.GaussianRandomWalk("level", 0, STEP, init_dist=start, shape=len(rows)), rows)
    return model


def latent_autoregression(rows):
    with pm.Model() as model:
        start = pm.Normal.dist(0, NOISE)
        observe(pm.AR("level", [RHO], NOISE, init_dist=start, shape=len(rows)), rows)
    return model


def of_local_level(rows):
    return walk(rows, STEP, 1) + NOISE**2 * np.eye(len(rows))


def kalman_filter(rows):
    from pymc_extras.statespace import structural

    level = structural.LevelTrend(name="level", order=1, innovations_order=1)
    space = (level + structural.MeasurementError(name="noise")).build(verbose=False)
    with pm.Model(coords=space.coords) as model:
        pm.Deterministic("P0", 0.36 * pt.eye(1))
        pm.Normal("initial_level", 0, 0.8, shape=1)
        pm.Deterministic("sigma_level", STEP * pt.ones(1))
        pm.Deterministic("sigma_noise", pt.constant(NOISE))
        space.build_statespace_graph(rows[["y"]])
    return model


def kernel():
    return pm.gp.cov.Exponential(1, ls=1.5)


def marginal_process(rows):
    with pm.Model() as model:
        process = pm.gp.Marginal(mean_func=pm.gp.mean.Constant(pm.Normal("a")), cov_func=kernel())
        process.marginal_likelihood("y", rows[["x"]].to_numpy(), rows["y"].to_numpy(), NOISE)
    return model


def latent_process(rows, **options):
    with pm.Model() as model:
        process = pm.gp.Latent(cov_func=kernel()).prior("f", rows[["x"]].to_numpy(), **options)
        observe(pm.Normal("a") + process, rows)
    return model


def of_process(rows):
    x = rows["x"].to_numpy()
    return of_terms(ones(rows)) + np.exp(-np.abs(np.subtract.outer(x, x)) / 3)


def decay(rows):
    """Euler's steps through a linear differential equation."""
    with pm.Model() as model:
        path = pytensor.scan(
            lambda level, inflow: level + (inflow - (1 - RHO) * level),
            outputs_info=[pm.Normal("start")],
            non_sequences=[pm.Normal("inflow")],
            n_steps=len(rows),
            return_updates=False,
        )
        observe(path, rows)
    return model


def of_decay(rows):
    left = RHO ** np.arange(1, len(rows) + 1)
    return of_terms(left, (1 - left) / (1 - RHO))


NORMALS = {
    "flat": Normal(flat, lambda rows: of_terms(ones(rows))),
    "line": Normal(line, lambda rows: of_terms(ones(rows), rows.x)),
    "standardised": Normal(standardised, lambda r: of_terms(ones(r), standard(r[["x", "z"]]))),
    "centred_in_the_graph": Normal(
        centred_in_the_graph, lambda rows: of_terms(ones(rows), rows.x - rows.x.mean())
    ),
    "edited_and_sorted": Normal(edited_and_sorted, lambda rows: of_terms(ones(rows), rows.x - 3)),
    "by_site": Normal(by_site, of_sites),
    "by_sorted_codes": Normal(by_sorted_codes, of_sites),
    "by_dummies": Normal(by_dummies, of_sites),
    "by_site_in_bambi": Normal(by_site_in_bambi, of_sites),
    "spline": Normal(spline, lambda rows: of_terms(basis(rows))),
    "split_by_a_mask": Normal(split_by_a_mask, lambda rows: of_terms(rows.z > 0, rows.z <= 0)),
    "meta_analysis": Normal(
        meta_analysis, lambda rows: of_terms(ones(rows), noise=np.hypot(STEP, rows.se))
    ),
    "autoregression": Normal(autoregression, of_autoregression),
    "lagged": Normal(lagged, of_lagged),
    "drifting": Normal(
        drifting, lambda r: walk(r, NOISE, NOISE) + of_terms(np.arange(len(r)), noise=0)
    ),
    "local_level": Normal(local_level, of_local_level),
    "latent_autoregression": Normal(
        latent_autoregression, lambda r: of_autoregression(r) + NOISE**2 * np.eye(len(r))
    ),
    "kalman_filter": Normal(kalman_filter, of_local_level),
    "marginal_process": Normal(marginal_process, of_process),
    "latent_process": Normal(latent_process, of_process),
    "centred_process": Normal(lambda rows: latent_process(rows, reparameterize=False), of_process),
    "decay": Normal(decay, of_decay),
}
# Their priors move with the table, so a forecast is not a conditional of one covariance.
RECENTRED = {"standardised", "centred_in_the_graph"}
