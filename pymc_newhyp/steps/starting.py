"""Start an ensemble: fit each hypothesis to the rows that all of them hold."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pymc_newhyp import forgetting, posterior
from pymc_newhyp.errors import ImpossibleData, NewhypError, about
from pymc_newhyp.hypothesis import Bound
from pymc_newhyp.inference.fit import log_mean_exp
from pymc_newhyp.limits import MAX_HYPOTHESES
from pymc_newhyp.posterior import Posterior
from pymc_newhyp.rows import Store
from pymc_newhyp.state import Member, Settings, State
from pymc_newhyp.steps import agreement
from pymc_newhyp.weights import read_log_table
from pymc_newhyp.work import Runner


def check_names(names: Iterable[Any]) -> None:
    names = list(names)
    if len(names) > MAX_HYPOTHESES:
        raise NewhypError(
            f"That makes {len(names):,} hypotheses, and the limit is {MAX_HYPOTHESES:,}. "
            "Prune some."
        )
    for name in names:
        if not isinstance(name, str) or not name:
            raise NewhypError(
                f"A hypothesis's name must be a string that is not empty, not {name!r}."
            )
    if len(set(names)) < len(names):
        raise NewhypError(
            f"The name {names[-1]!r} is in use. Choose another, or `remove` that hypothesis first."
        )


def read_models(models: Any) -> dict[str, Bound]:
    if not isinstance(models, Mapping) or not models:
        raise NewhypError(
            "`models` must map each hypothesis's name to its model, as in {'a': model}."
        )
    check_names(models)
    bounds = {}
    for name, model in models.items():
        with about(name):
            bounds[name] = Bound(model)
    return bounds


def fit_held_rows(
    bounds: Mapping[str, Bound], settings: Settings, runner: Runner, stores: Iterable[Store] = ()
) -> list[Posterior]:
    """Each hypothesis, untilted, on the rows it holds."""
    jobs = {}
    for name, bound in bounds.items():
        with about(name):
            hint = bound.hint(settings.rng(0))
        # One stream for all, so that errors largely cancel in the weights, and twins are equal.
        jobs[name] = partial(
            posterior.start,
            bound.density,
            bound.held,
            hint,
            not settings.weights_given,
            settings.tolerance,
            settings.rng(0),
        )
    fitted, shared = [], Store({name: x for store in stores for name, x in store.buffers.items()})
    for bound, result in zip(bounds.values(), runner.run("Fitting", jobs), strict=True):
        store = Store.of(bound.held, [shared])
        shared = Store({**shared.buffers, **store.buffers})
        fitted.append(replace(result, density=bound.density, store=store))
    return fitted


def ruled_out(fitted: Posterior, rows: str) -> str:
    return "" if any(fitted.fits) else f"No value of its parameters makes {rows} possible."


def start(models: Any, prior: Any, weights: Any, settings: Settings, runner: Runner) -> State:
    if prior is not None and weights is not None:
        raise NewhypError("Give `prior`, which the evidence then updates, or `weights`, not both.")
    bounds = read_models(models)
    given = _read_starting_table(prior, weights, list(bounds))
    outcomes = tuple(max((bound.compiled.outcomes for bound in bounds.values()), key=bool))
    held = {name: (bound, bound.held) for name, bound in bounds.items()}
    seen = Store.of(agreement.common_outcomes(held, outcomes))

    members: list[Member] = []
    owners: dict[str, str] = {}
    fitted = fit_held_rows(bounds, settings, runner)
    for (name, bound), result, log_prior in zip(bounds.items(), fitted, given, strict=True):
        reason = ruled_out(result, "the starting rows")
        clash = agreement.clash(bound, bound.held, {n: held[n] for n in owners.values()})
        if clash and not outcomes:
            # With no observed variable, any container may be the outcome.
            raise NewhypError(f"Hypothesis {name!r}: {clash}")
        members.append(Member(name, bound, result, "start", 0, np.nan, log_prior, reason, clash))
        owners = dict.fromkeys(() if bound.prepare else bound.held.columns, name) | owners
    if all(member.ruled_out for member in members):
        raise ImpossibleData(
            f"The starting rows are impossible under every hypothesis: {list(bounds)}. "
            "Check that the outcomes lie within the likelihoods' support."
        )
    scores = np.array([(result.log_score, result.log_score_se) for result in fitted])
    scores[[bool(member.ruled_out) for member in members], 0] = -np.inf
    if settings.weights_given:
        log_weights = given + np.where(scores[:, 0] > -np.inf, 0, -np.inf)
        baselines = scores[:, 1]
    else:
        earned, baselines = _discounted_evidences(members, settings, runner).T
        log_weights = settings.forgetting**seen.count * given + earned
    members = [replace(m, baseline_se=float(se)) for m, se in zip(members, baselines, strict=True)]
    log_mean_prior = float(log_mean_exp(given))
    empty = State(settings, outcomes, (), given, seen, log_mean_prior=log_mean_prior)
    return empty.after("start", members, log_weights, scores)


def _discounted_evidences(members: list[Member], settings: Settings, runner: Runner) -> np.ndarray:
    """What each hypothesis has earned on the starting rows, and the error that forgetting adds."""
    if settings.forgetting == 1:
        return np.array([(member.posterior.log_score, 0.0) for member in members])
    for member in members:
        if reason := member.bound.compiled.own_rows_only:
            raise NewhypError(
                f"Hypothesis {member.name!r}: `forgetting` scores the rows one by one, and it "
                f"takes only all of its own, because {reason} Or leave `forgetting` out."
            )
    jobs = {
        member.name: partial(
            forgetting.from_prior,
            member.posterior,
            settings.forgetting,
            settings.tolerance,
            settings.rng(0, 1),
        )
        for member in members
    }
    return np.array(runner.run("Forgetting", jobs))


def _read_starting_table(prior: Any, weights: Any, names: list[str]) -> np.ndarray:
    if prior is None and weights is None:
        return np.zeros(len(names))
    if isinstance(weights, pd.DataFrame) and "weight" in weights:
        weights = weights["weight"]
    what = "prior" if weights is None else "weights"
    table = read_log_table(prior if weights is None else weights, names, what)
    if table.min() == -np.inf:
        hint = (
            ""
            if weights is None
            else ' With `az.compare`, use method="BB-pseudo-BMA" and round_to="none".'
        )
        raise NewhypError(
            f"`{what}` gives {names[table.argmin()]!r} zero, which Bayes' rule never lifts. "
            f"Give it a positive number, or leave that hypothesis out.{hint}"
        )
    return table
