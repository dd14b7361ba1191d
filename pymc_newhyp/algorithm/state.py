"""All that an ensemble knows: its table, hypotheses, weights and history."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from pymc_newhyp.algorithm.rebuilding import Rebuilding, looking_ahead
from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.repeats import Ledger
from pymc_newhyp.data.rows import Rows, Store
from pymc_newhyp.data.table import Table
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.forecast import Forecaster
from pymc_newhyp.inference.posterior import Posterior, Tilt
from pymc_newhyp.model.function.placed_model import PlacedModel
from pymc_newhyp.model.function.source import as_batch
from pymc_newhyp.model.interface import Model
from pymc_newhyp.model.layout import Outcome
from pymc_newhyp.model.reader import Reader
from pymc_newhyp.parallel import one_thread
from pymc_newhyp.streams import Stream
from pymc_newhyp.weights import extend_log_weights, normalise

HISTORY_COLUMNS = ["step", "event", "rows", "hypothesis", "weight", "log_score", "log_score_se"]


@dataclass(frozen=True)
class Settings:
    forgetting: float
    draws: int
    tolerance: float
    seed: int
    weights_given: bool

    def rng(self, *keys: int) -> np.random.Generator:
        """A stream that depends only on the seed and `keys`, never on what was asked before."""
        return np.random.default_rng([self.seed, *keys])


@dataclass(frozen=True, eq=False)
class Member:
    """A hypothesis in an ensemble.

    Attributes
    ----------
    origin
        How it came in. A replayed hypothesis counts as a starting one from then on.
    entry_step, entry_weight
        The step at which it came in, and its weight then.
    log_prior
        Its prior probability, unnormalised; NaN for a newcomer that was not replayed.
    ruled_out
        Why its weight is exactly zero, if it is. It then takes in no more rows.
    borrowed
        Containers whose values the old hypotheses took, by name, as their inputs to its design.
    copied
        The columns of the table's copy from which its `prepare` made the rows that it inherited.
    baseline_se
        The error of the earlier log scores that its weight leaves out or has forgotten.
    """

    name: str
    reader: Reader
    posterior: Posterior
    origin: Literal["start", "added", "replayed"]
    entry_step: int
    entry_weight: float = np.nan
    log_prior: float = np.nan
    ruled_out: str = ""
    borrowed: tuple[str, ...] = ()
    baseline_se: float = 0.0
    copied: tuple[str, ...] = ()

    @property
    def by_rule(self) -> bool:
        """Whether its weight is Prop. 1's alone, the same for a good model and a bad one."""
        return self.origin == "added" and not self.posterior.rows_scored

    @cached_property
    def as_fitted(self) -> Member:
        """For reports: a newcomer not yet scored, with the rows it inherited whole as its own."""
        posterior, tilt = self.posterior, self.posterior.tilt
        if not self.by_rule or not tilt.past.blocks or tilt.past.lacking:
            return self
        store = Store().extended(tilt.past.blocks[0].rows)
        fitted = Posterior(
            self.model,
            Tilt(tilt.blocks, tilt.strengths[1:], tilt.shares[1:]),
            store,
            posterior.fits[1:],
            np.array([fit.log_evidence for fit in posterior.prior_fits[1:]]),
            posterior.normaliser_errors[1:],
            rows_unscored=store.count,
        )
        return replace(self, posterior=fitted)

    @property
    def model(self) -> Model:
        return self.reader.model

    def rows(self, batch: Batch, outcomes: Sequence[Outcome]) -> Rows:
        with about(self.name):
            return self.reader.rows(batch, outcomes, self.posterior.store.rows)

    def inputs(self, batch: Batch) -> Rows:
        with about(self.name):
            return self.reader.inputs(batch, self.posterior.store.rows)

    @property
    def is_dependent(self) -> bool:
        """Whether it is a function whose rows are not independent."""
        return isinstance(self.model, PlacedModel)

    def looking_ahead(self, batch: Batch, observed: bool, dated: bool = True) -> Rebuilding:
        """The rows of a tilt's design are not `dated`: any may stand for the next ones."""
        assert self.reader.function
        with about(self.name):
            self.reader.function.check_dates(batch.index if dated else None, True)
            return looking_ahead(self.reader.function, self.posterior, batch, observed)

    def forecaster(self, rows: Rows | Batch, settings: Settings) -> Forecaster:
        """At a batch, or at its `inputs`."""
        if not self.reader.function:
            own = self.inputs(rows) if isinstance(rows, Batch) else rows
            return Forecaster(self.name, self.posterior, own)
        batch = rows if isinstance(rows, Batch) else as_batch(rows)
        step = self.looking_ahead(batch, False, batch is rows)
        with about(self.name), one_thread():
            rng = settings.rng(self.posterior.count, Stream.REFIT)
            return step.forecaster(self.name, settings.tolerance, rng)


@dataclass(frozen=True, eq=False)
class State:
    """Everything an ensemble knows.

    Every member's store ends with the table's last row, unless it is ruled out. `records` has the
    `HISTORY_COLUMNS`.
    """

    settings: Settings
    outcomes: tuple[Outcome, ...]
    members: tuple[Member, ...]
    log_weights: np.ndarray
    table: Table
    records: Store = field(default_factory=Store)
    step: int = -1
    # The log of the mean prior probability of the starting hypotheses, removed ones included.
    log_mean_prior: float = np.nan
    # Handed on by an update, which saves making it anew.
    known_ledger: Ledger | None = None

    def __deepcopy__(self, memo: Any) -> State:
        return self

    @property
    def names(self) -> list[str]:
        return [member.name for member in self.members]

    @property
    def weights(self) -> np.ndarray:
        return np.exp(self.log_weights)

    @cached_property
    def live(self) -> list[Member]:
        """The members that are not ruled out."""
        return [member for member in self.members if not member.ruled_out]

    @cached_property
    def live_log_weights(self) -> np.ndarray:
        return self.log_weights[[not member.ruled_out for member in self.members]]

    def member(self, name: Any) -> Member:
        if name not in self.names:
            raise NewhypError(f"There is no hypothesis {name!r}. The ensemble has {self.names}.")
        return self.members[self.names.index(name)]

    @property
    def entry_weight(self) -> float:
        guess = np.zeros(len(self.members) + 1)
        return float(np.exp(extend_log_weights(self.log_weights, guess)[-1]))

    @property
    def weight_errors(self) -> np.ndarray:
        """The Monte Carlo standard error of each weight, from those of the log scores."""
        weights = self.weights
        errors = np.array([np.hypot(m.posterior.log_score_se, m.baseline_se) for m in self.members])
        if self.settings.weights_given and not self.step:
            return np.zeros(len(weights))
        others = (weights @ (weights * errors**2) - (weights * errors) ** 2).clip(0)
        return weights * np.sqrt(((1 - weights) * errors) ** 2 + others)

    @cached_property
    def complete(self) -> list[Member]:
        """The live models that have taken in every row, those with the most columns first."""
        models = [member for member in self.live if not member.reader.function]
        complete = [m for m in models if m.posterior.store.count == self.table.count]
        return sorted(complete, key=lambda member: -len(member.model.columns))

    @cached_property
    def ledger(self) -> Ledger:
        """Of the rows as the first `complete` member has them, or else as the table has."""
        if self.known_ledger:
            return self.known_ledger
        for member in self.complete[:1]:
            outcomes = list(member.model.outcome_columns(self.outcomes).values())
            return Ledger(outcomes).extended(member.posterior.store.rows)
        return self.ledger_of(self.table.numbers)

    def ledger_of(self, columns: Sequence[str]) -> Ledger:
        rows = self.table.with_numbers(columns)
        return Ledger([outcome.name for outcome in self.outcomes]).extended(rows)

    @property
    def history(self) -> pd.DataFrame:
        history = pd.DataFrame({name: self.records.rows.columns[name] for name in HISTORY_COLUMNS})
        if (dates := self.table.dates(history["rows"].to_numpy() - 1)) is not None:
            history.insert(3, "date", dates)
        return history

    def after(
        self,
        event: str,
        members: Sequence[Member],
        log_weights: np.ndarray,
        scores: np.ndarray | None = None,
        **changes: Any,
    ) -> State:
        """The next state. `scores` has the log score that each member got, and its error."""
        step, log_weights, count = self.step + 1, normalise(log_weights), len(members)
        weights = np.exp(log_weights)
        members = [
            replace(member, entry_weight=float(weight)) if member.entry_step == step else member
            for member, weight in zip(members, weights, strict=True)
        ]
        scores = np.full((count, 2), np.nan) if scores is None else scores
        values = [
            np.full(count, step),
            np.full(count, event, object),
            np.full(count, changes.get("table", self.table).count),
            np.array([member.name for member in members], object),
            weights,
            *scores.T,
        ]
        records = self.records.extended(
            Rows(dict(zip(HISTORY_COLUMNS, values, strict=True)), count)
        )
        changes.setdefault("known_ledger", None)
        return replace(
            self,
            members=tuple(members),
            log_weights=log_weights,
            records=records,
            step=step,
            **changes,
        )
