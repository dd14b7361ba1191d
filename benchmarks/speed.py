"""An ensemble beside refitting, in one run on the same cores, with errors against the truth.

Run as ``python -m benchmarks.speed [stream] [update] [evidence] [add]``. Times include building
and compiling, unless a row says otherwise.
"""

import gc
import logging
import multiprocessing
import os
import sys
import tempfile
import warnings
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from unittest.mock import patch

import arviz as az
import numpy as np
import nutpie
import pymc as pm
from scipy.special import expit, logsumexp

import pymc_newhyp as nh
from benchmarks.common import print_table, regression, rms, smc_evidence, timed, wells
from tests.known import ConjugateRegression

ROWS = wells().sample(3000, random_state=1)
COLUMNS = {
    "distance": ["distance"],
    "education": ["distance", "education"],
    "arsenic": ["distance", "education", "arsenic"],
}
STARTERS = ["distance", "education"]
ENDS = range(1000, 3001, 100)
QUIET = {"progressbar": False, "compute_convergence_checks": False}


def logistic(name, rows):
    return regression(rows, *COLUMNS[name], binary=True)


def laplace(name, end):
    """The log joint, its mode and a square root of the covariance there, written by hand."""
    x = np.column_stack([np.ones(end), ROWS[COLUMNS[name]][:end]])
    y, size = ROWS["y"].to_numpy()[:end], x.shape[1]

    def log_joint(beta):
        fit = beta @ (y @ x) - np.log(1 + np.exp(beta @ x.T)).sum(axis=1)
        return fit - (beta**2).sum(axis=1) / 200 - size / 2 * np.log(200 * np.pi)

    mode = np.zeros(size)
    for _ in range(6):
        p = expit(x @ mode)
        covariance = np.linalg.inv(x.T * (p * (1 - p)) @ x + np.eye(size) / 100)
        mode = mode + covariance @ ((y - p) @ x - mode / 100)
    return log_joint, mode, np.linalg.cholesky(covariance)


def exact_evidence(name, end):
    """Gauss-Hermite quadrature around the mode."""
    log_joint, mode, factor = laplace(name, end)
    nodes, weights = np.polynomial.hermite_e.hermegauss(9)
    z, w = (np.array(list(product(v, repeat=len(mode)))) for v in (nodes, weights))
    terms = log_joint(mode + z @ factor.T) + (z**2).sum(axis=1) / 2 + np.log(w).sum(axis=1)
    return logsumexp(terms) + np.linalg.slogdet(factor)[1]


def refit_by_hand(name, end, draws):
    """Newton's method and importance sampling, for this one model and with no checks."""
    log_joint, mode, factor = laplace(name, end)
    z = np.random.default_rng(end).standard_normal((draws, len(mode)))
    ratios = np.concatenate([log_joint(mode + part @ factor.T) for part in np.array_split(z, 32)])
    ratios += (z**2 + np.log(2 * np.pi)).sum(axis=1) / 2 + np.linalg.slogdet(factor)[1]
    return logsumexp(ratios) - np.log(draws)


def evidence_error(evidences):
    """Over the starting models and all batches."""
    return rms([value - exact_evidence(*key) for key, value in evidences.items()])


def our_stream():
    models = {name: logistic(name, ROWS[:1000]) for name in STARTERS}
    ensemble = nh.Ensemble(models, progressbar=False, random_seed=1)
    ensemble.add("arsenic", logistic("arsenic", ROWS[1000:1100]))
    evidences = {}
    for end in ENDS:
        ensemble.update(ROWS[max(end - 100, 1000) : end])
        evidences |= {(name, end): ensemble[name].log_score for name in STARTERS}
    return evidences


def refits():
    """Each model after each batch. The newcomer has only the rows that came after it."""
    for end in ENDS:
        models = {name: logistic(name, ROWS[:end]) for name in STARTERS}
        yield end, models | ({"arsenic": logistic("arsenic", ROWS[1000:end])} if end > 1000 else {})


def smc_stream():
    found = {(n, end): smc_evidence(m, end) for end, models in refits() for n, m in models.items()}
    return {key: value for key, value in found.items() if key[0] in STARTERS}


def loo_stream():
    for end, models in refits():
        fits = {}
        for name, model in models.items():
            fits[name] = pm.sample(model=model, chains=2, random_seed=end, **QUIET)
            pm.compute_log_likelihood(fits[name], model=model, progressbar=False)
        # Leave-one-out compares only models of the same rows.
        az.compare({name: fits[name] for name in STARTERS})


def in_new_process(job, cache):
    """`job` is pickled by its name, so the child imports this module before its clock starts."""
    with (
        patch.dict(os.environ, PYTENSOR_FLAGS=f"base_compiledir={cache}"),
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool,
    ):
        return pool.submit(timed, job).result()


def stream():
    with tempfile.TemporaryDirectory() as cache:
        (evidences, cold), (_, warm) = (in_new_process(our_stream, cache) for _ in range(2))
    yield (
        "Wells stream",
        "ours, cold cache",
        f"{cold:.2f} s",
        f"{evidence_error(evidences):.3f}",
        "",
    )
    yield "", "ours, warm cache", f"{warm:.2f} s", "", ""
    # The peers' caches are warm.
    model = logistic("distance", ROWS[:1000])
    smc_evidence(model, 0)
    pm.sample(model=model, chains=2, **QUIET)
    evidences, smc = timed(smc_stream)
    error = f"{evidence_error(evidences):.3f}"
    yield "", "`pm.sample_smc`, 2 chains", f"{smc:.0f} s", error, f"{smc / cold:.0f}x"
    _, loo = timed(loo_stream)
    yield "", "`pm.sample` and `az.compare`", f"{loo:.0f} s", "", f"{loo / cold:.0f}x"


def update():
    name, ends = "education", ENDS[1:]
    ensemble = nh.Ensemble({name: logistic(name, ROWS[:1000])}, progressbar=False, random_seed=1)
    seconds, sizes, evidences = [], [], {}
    for end in ends:
        seconds.append(timed(ensemble.update, ROWS[end - 100 : end])[1])
        sizes.append(ensemble._state.members[0].posterior.fits[0].effective_size)
        evidences[name, end] = ensemble[name].log_score
    ours, size = np.mean(seconds), np.mean(sizes)

    def row(who, seconds, size, evidences):
        error = f"{evidence_error(evidences):.3f}" if evidences else ""
        ratio = "" if seconds == ours else f"{seconds / ours:.1f}x"
        return f"{who}, effective size {size:.0f}", f"{1000 * seconds:.1f} ms", error, ratio

    yield "One warm update", *row("ours", ours, size, evidences)
    compiled = nutpie.compile_pymc_model(logistic(name, ROWS[:1000]))

    def resample(end):
        rows = {column: ROWS[column].to_numpy()[:end] for column in COLUMNS[name]}
        model = compiled.with_data(**rows, y=ROWS["y"].to_numpy("int32")[:end])
        return nutpie.sample(model, tune=100, draws=250, chains=2, seed=end, progress_bar=False)

    fits, seconds = zip(*(timed(resample, end) for end in ends), strict=True)
    their_size = np.mean([az.ess(fit).dataset.to_dataarray().min() for fit in fits])
    yield "", *row("nutpie, precompiled", np.mean(seconds), their_size, None)
    values, seconds = zip(*(timed(refit_by_hand, name, e, int(size)) for e in ends), strict=True)
    evidences = {(name, end): value for end, value in zip(ends, values, strict=True)}
    yield "", *row("refit by hand in NumPy", np.mean(seconds), size, evidences)


def evidence(seeds=5):
    def ours(model, seed):
        return nh.log_evidence(model, random_seed=seed).value

    for coefficients in (5, 20):
        case = ConjugateRegression(coefficients)
        rows, times = case.rows(), []
        for who, estimate in {"ours": ours, "`pm.sample_smc`, 2 chains": smc_evidence}.items():
            estimate(case.build(rows), seeds)
            runs = [timed(estimate, case.build(rows), seed) for seed in range(seeds)]
            error = rms([value - case.log_evidence(rows) for value, _ in runs])
            times.append(np.mean([seconds for _, seconds in runs]))
            job = "" if times[1:] else f"`log_evidence`, {coefficients} coefficients"
            ratio = f"{times[1] / times[0]:.0f}x" if times[1:] else ""
            yield job, who, f"{times[-1]:.2f} s", f"{error:.3f}", ratio


def add():
    case = ConjugateRegression(4, 11_000)
    rows = case.rows()
    for binary, size in product((False, True), (100, 10_000)):
        table = (
            rows.assign(y=(rows["y"] > rows["y"].median()) ^ (rows.index % 5 == 0))
            if binary
            else rows
        )
        old = regression(table[:1000], "x1", "x2", binary=binary)
        ensemble = nh.Ensemble({"old": old}, progressbar=False, random_seed=1)
        new = regression(table[1000 : 1000 + size], *case.covariates, binary=binary)
        # Or the garbage of the peers before it is collected in its time.
        gc.collect()
        _, ours = timed(ensemble.add, "new", new)
        theirs = min(timed(pm.sample, model=new, chains=2, **QUIET)[1] for _ in range(2))
        job = f"`add`, {'logistic' if binary else 'normal'}, {size:,} design rows"
        yield job, "ours", f"{ours:.2f} s", "", ""
        yield "", "`pm.sample`, 2 chains", f"{theirs:.2f} s", "", f"{theirs / ours:.1f}x"


def main():
    logging.getLogger("pymc").setLevel(logging.ERROR)
    warnings.simplefilter("ignore")
    jobs = [
        job
        for job in (stream, update, evidence, add)
        if job.__name__ in (sys.argv[1:] or [job.__name__])
    ]
    header = ["Job", "By", "Time", "RMS error of log evidence", "Ours is faster by"]
    print_table(header, (row for job in jobs for row in job()))


if __name__ == "__main__":
    main()
