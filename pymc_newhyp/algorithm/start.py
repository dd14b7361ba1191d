"""Start an ensemble: fit each hypothesis to the rows that all of them hold."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pymc_newhyp import hypothesis
from pymc_newhyp.algorithm import comparable, forgetting, matching
from pymc_newhyp.algorithm.state import Member, Settings, State
from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.rows import Column, Store
from pymc_newhyp.data.table import Table
from pymc_newhyp.errors import OR_AS_FUNCTION, ImpossibleData, NewhypError, about
from pymc_newhyp.inference import posterior
from pymc_newhyp.inference.fit import log_mean_exp
from pymc_newhyp.inference.posterior import Posterior
from pymc_newhyp.limits import MAX_HYPOTHESES
from pymc_newhyp.model.function.source import Source
from pymc_newhyp.model.layout import Outcome
from pymc_newhyp.model.reader import Reader
from pymc_newhyp.parallel import Runner, one_thread
from pymc_newhyp.streams import Stream
from pymc_newhyp.weights import read_log_table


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


def read_models(
    models: Any, data: Batch | None, outcomes: list[str]
) -> tuple[dict[str, Reader], list[str]]:
    """Each hypothesis's reader, and the outcomes' columns if those are named or shown."""
    if not isinstance(models, Mapping) or not models:
        raise NewhypError(
            "`models` must map each hypothesis's name to its model, as in {'a': model}."
        )
    check_names(models)
    readers, table = {}, None
    for name, model in models.items():
        with about(name):
            if not hypothesis.is_function(given := hypothesis.wrapped(model)):
                readers[name] = hypothesis.read(given)
                continue
            if data is None:
                raise NewhypError("it is a function, so pass the starting rows as `data=`.")
        if table is None:
            table = Table.of(data)
            outcomes = outcomes or _observed_by_functions(models, table)
        with about(name):
            source = Source.entering(given.model, given.potentials, table, outcomes).check_index()
            readers[name] = Reader.of_function(source)
    return readers, outcomes


def _observed_by_functions(models: Mapping[str, Any], table: Table) -> list[str]:
    found = {}
    for name, model in models.items():
        if hypothesis.is_function(model):
            with about(name):
                found[name] = hypothesis.outcome_columns(hypothesis.wrapped(model), table)
    (first, columns), *others = found.items()
    for name, own in others:
        if set(own) != set(columns):
            raise NewhypError(
                f"Hypothesis {name!r} observes the columns {own}, and {first!r} {columns}. "
                "Name the outcome with `outcome=`; any other observed column is then an input."
            )
    return columns


def skipped_rows(readers: Iterable[Reader], table: Table) -> int:
    """The first rows of the table, which one of these drops."""
    return max(table.count - reader.model.held.count for reader in readers)


def fit_held_rows(
    readers: Mapping[str, Reader], state: State, runner: Runner, skipped: int
) -> list[Posterior]:
    """Each hypothesis, untilted, on the state's table. The first `skipped` rows are not scored."""
    jobs, settings = {}, state.settings
    for name, reader in readers.items():
        with about(name):
            hint, held = reader.hint(settings.rng(0)), reader.model.held
        # One stream for all, so that errors largely cancel in the weights, and twins are equal.
        options = not settings.weights_given, settings.tolerance, settings.rng(0)
        unscored = skipped - (state.table.count - held.count)
        jobs[name] = partial(posterior.start, reader.model, held, hint, *options, unscored)
    fitted: list[Posterior] = []
    # Containers that are prepared alike share their memory too.
    shared: dict[str, Column] = {
        n: x for m in state.live for n, x in m.posterior.store.columns.items()
    }
    for reader, result in zip(readers.values(), runner.run("Fitting", jobs), strict=True):
        own = matching.columns_to_share(state.table, reader, state.outcomes)
        store = Store().extended(
            reader.model.held, own | shared if reader.prepare else shared | own
        )
        shared |= store.columns
        fitted.append(replace(result, model=reader.model, store=store))
    return fitted


def ruled_out(fitted: Posterior, rows: str) -> str:
    return "" if any(fitted.fits) else f"No value of its parameters makes {rows} possible."


def start(
    models: Any,
    data: Any,
    outcome: Any,
    prior: Any,
    weights: Any,
    settings: Settings,
    runner: Runner,
) -> State:
    if prior is not None and weights is not None:
        raise NewhypError("Give `prior`, which the evidence then updates, or `weights`, not both.")
    data = None if data is None else Batch(data)
    with one_thread():
        readers, names = read_models(models, data, _read_outcome(outcome))
    given = _read_starting_table(prior, weights, list(readers))
    state = _with_table(readers, data, names, settings)
    for name, reader in readers.items():
        if reader.function:
            readers[name] = Reader.of_function(replace(reader.function, table=state.table))
            continue
        reader = readers[name] = matching.compared(
            state, matching.with_outcome_columns(state, reader), data
        )
        if reader.mismatch and not state.outcomes:
            # With no observed variable, any container may be the outcome.
            raise NewhypError(f"Hypothesis {name!r}: {reader.mismatch}")
        state = matching.with_columns_of(state, reader)
    fitted = fit_held_rows(readers, state, runner, skipped_rows(readers.values(), state.table))
    members = []
    for (name, reader), result, log_prior in zip(readers.items(), fitted, given, strict=True):
        reason = ruled_out(result, "the starting rows")
        members.append(Member(name, reader, result, "start", 0, np.nan, log_prior, reason))
    if all(member.ruled_out for member in members):
        raise ImpossibleData(
            f"The starting rows are impossible under every hypothesis: {list(readers)}. "
            "Check that the outcomes lie within the likelihoods' support."
        )
    scores = np.array([(result.log_score, result.log_score_se) for result in fitted])
    scores[[bool(member.ruled_out) for member in members], 0] = -np.inf
    if settings.weights_given:
        log_weights = given + np.where(scores[:, 0] > -np.inf, 0, -np.inf)
        baselines = scores[:, 1]
    else:
        earned, baselines = _discounted_evidences(members, settings, runner).T
        log_weights = settings.forgetting ** fitted[0].rows_scored * given + earned
    members = [replace(m, baseline_se=float(se)) for m, se in zip(members, baselines, strict=True)]
    return state.after(
        "start", members, log_weights, scores, log_mean_prior=float(log_mean_exp(given))
    )


def _read_outcome(outcome: Any) -> list[str]:
    names = list(outcome) if pd.api.types.is_list_like(outcome) else [outcome]
    if outcome is not None and not all(isinstance(name, str) for name in names):
        raise NewhypError("`outcome` must be the name of a column, or a list of names.")
    return [] if outcome is None else names


def _with_table(
    readers: Mapping[str, Reader], data: Batch | None, names: list[str], settings: Settings
) -> State:
    """A state with the starting rows, and no member yet."""
    models = [reader.model for reader in readers.values()]
    outcomes = max((model.outcomes for model in models), key=bool)
    if names and not outcomes:
        # Every likelihood is a Potential, so the names are those of containers.
        specs = models[0].columns
        outcomes = [Outcome(name, name, name in specs and specs[name].whole) for name in names]
    observed = comparable.held_outcomes(readers, outcomes)
    table = Table(Store().extended(observed))
    table = table if data is None else table.with_data(table.in_order(data))
    needed = any(reader.is_plain for reader in readers.values())
    return State(
        settings, matching.name_outcomes(outcomes, names, table, needed), (), np.empty(0), table
    )


def _discounted_evidences(members: list[Member], settings: Settings, runner: Runner) -> np.ndarray:
    """What each hypothesis has earned on the starting rows, and the error that forgetting adds."""
    if settings.forgetting == 1:
        return np.array([(member.posterior.log_score, 0.0) for member in members])
    for member in members:
        if not member.reader.function and (reason := member.model.own_rows_reason):
            raise NewhypError(
                f"Hypothesis {member.name!r}: `forgetting` scores the rows one by one, and it "
                f"takes only all of its own, because {reason} {OR_AS_FUNCTION} Or leave "
                "`forgetting` out."
            )
    jobs = {
        member.name: partial(
            forgetting.from_prior,
            member.posterior,
            settings.forgetting,
            settings.tolerance,
            settings.rng(0, Stream.FORGETTING),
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
