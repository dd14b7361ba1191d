"""Build a newcomer that is a function: on the rows seen, filled in where they lack its columns."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pymc_newhyp.algorithm.state import State
from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.data.table import Table
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.hypothesis import Hypothesis, outcome_columns
from pymc_newhyp.model.function.arrays import are_equal
from pymc_newhyp.model.function.calls import AbsentColumn
from pymc_newhyp.model.function.source import Source

WAYS_THROUGH = (
    "Pass the rows seen with that column as `data=`, or some later rows that have it as `design=`. "
    "With `strength=0` it is built on later rows alone."
)


def on_table(state: State, given: Hypothesis, lead: Table | None = None) -> Source:
    table = state.table
    known = [
        next((x for x in (o.column, o.name) if table.covers(x, 0)), "") for o in state.outcomes
    ]
    outcomes = known if known and all(known) else outcome_columns(given, lead or table)
    # Later batches are to keep the columns that it was filled in with.
    table = replace(table, handed=table.handed.union((lead or table).columns))
    return Source.entering(given.model, given.potentials, table, outcomes, lead).check_index()


def entering(
    state: State, given: Hypothesis, design: Batch | None, inherits: bool
) -> tuple[Source, pd.DataFrame]:
    """Its source, and which cells of the rows seen have been filled in for it."""
    seen = state.table.frame(gaps=True)
    examples = Table.of(design).frame() if design else seen[:0]
    try:
        return on_table(state, given), seen[[]].isna()
    except AbsentColumn as error:
        if inherits and not all(name in [*seen, *examples] for name in error.names):
            raise NewhypError(
                f"its function looks up {error.names[0]!r}, which the ensemble's table lacks. "
                f"{WAYS_THROUGH}"
            ) from error
    except NewhypError:
        if not seen.isna().any(axis=None) and set(examples) <= set(seen):
            raise
    seen = seen.reindex(columns=[*seen, *(name for name in examples if name not in seen)])
    made_up: list[str] = []
    while True:
        try:
            gaps = seen.isna()
            lead = _filled(seen, examples, np.random.default_rng(0), not inherits)
            source = on_table(state, given, Table.of(Batch(lead)))
            return source, gaps.loc[:, gaps.any()]
        except AbsentColumn as error:
            if inherits or not set(error.names).isdisjoint(seen):
                raise
            seen, made_up = seen.reindex(columns=[*seen, *error.names]), [*made_up, *error.names]
        except NewhypError as error:
            if not made_up:
                raise
            raise NewhypError(
                f"{error} No row has {made_up[0]!r} yet, so we filled it with decimals. Pass some "
                "rows that have it as `design=`."
            ) from error


def _filled(
    seen: pd.DataFrame, examples: pd.DataFrame, rng: np.random.Generator, make_up: bool
) -> pd.DataFrame:
    """With values from the rows that have them. Each comes about equally often."""
    filled = {}
    for name, column in seen.items():
        if (gaps := column.isna().to_numpy()).any():
            parts = [
                x.dropna() for x in (column, examples.get(name, column[:0])) if x.notna().any()
            ]
            if not (parts or make_up):
                continue
            values = pd.concat(parts or [pd.Series(np.linspace(1, 2, len(seen)))])
            rows = np.cumsum(~gaps) - 1
            rows[gaps] = rng.permutation(np.resize(np.arange(len(values))[::-1], gaps.sum()))
            filled[name] = values.array[rows]
    return seen.assign(**filled).dropna(axis=1)


def old_rows(source: Source, gaps: pd.DataFrame) -> tuple[Rows, tuple[str, ...]]:
    """The rows seen in its containers, with NaN for what was filled in; and those columns."""
    build, held, lacking = source.build, source.reading.model.held, []
    columns, frame = dict(held.columns), build.call.frame
    for name in (str(name) for name in gaps if name in frame):
        values, rows = frame[name], gaps[name].to_numpy()[build.placement.skipped :]
        trials = [values.sample(frac=1, random_state=seed).array for seed in range(2)]
        if values.nunique() == 1:
            steps = np.arange(len(values)) % 2
            numeric = pd.api.types.is_numeric_dtype(values)
            trials = [np.abs(values - steps) if numeric else np.where(steps, values, "")]
        for other in trials:
            found = source.reading.containers_of(source.recipe.build(frame.assign(**{name: other})))
            for container, new in found.items():
                own = held.columns[container].reshape(held.count, -1)
                moved = np.ones(own.shape[1], bool)
                if new.shape == held.columns[container].shape:
                    pairs = zip(own.T, new.reshape(own.shape).T, strict=True)
                    moved = np.array([not are_equal(*pair) for pair in pairs])
                if moved.any():
                    unknown = (rows[:, None] & moved).reshape(held.columns[container].shape)
                    columns[container] = np.where(unknown, np.nan, columns[container])
                    lacking.append(name)
    return Rows(columns, held.count), tuple(dict.fromkeys(lacking))


def at_design(source: Source, design: Batch) -> tuple[Batch, Rows]:
    """The rows of a design that it can take as it stands, and its inputs there."""
    model, seen = source.reading.model, source.build.call.frame
    for _ in range(2):
        if design.count and (rows := source.ahead(design, False)).reading is source.reading:
            assert rows.rows
            return design, rows.rows.take(slice(-design.count, None)).only(model.inputs)
        # Rows of new groups would need parameters that it does not have yet.
        own = Table.of(design).frame()
        labels = [
            n
            for n in own
            if n in seen and seen[n].dtype.kind not in "fM" and 2 * seen[n].nunique() <= len(seen)
        ]
        known = np.all([np.ones(len(own), bool), *(own[n].isin(seen[n]) for n in labels)], axis=0)
        design = Batch(design.take(np.flatnonzero(known).tolist()))
    raise NewhypError(
        "`design` has no rows that it can take without new parameters. Pass rows of the groups "
        "that have been seen, or leave it out."
    )


def check_inherits_alone(source: Source, gaps: pd.DataFrame, tilted: bool) -> None:
    """A newcomer whose rows are not independent has the rows seen as its past, or nothing."""
    if tilted:
        raise NewhypError(
            "its rows are not independent, so its prior cannot be tilted. Leave out `strength` and "
            "`self_forecast`, or pass `strength=0`."
        )
    if source.lead:
        raise NewhypError(
            f"its rows are not independent, so it inherits the rows seen whole, and they lack "
            f"{list(gaps)}. Pass them with that as `data=`, or pass `strength=0` to build it on "
            "later rows alone."
        )
