"""The weight table, and ArviZ's comparison."""

from dataclasses import replace
from html import escape

import numpy as np
import pandas as pd

from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.reporting.loo import common_rows, leave_one_out, one_step_ahead

BY_RULE = "Not yet scored: its weight is set by rule, not earned on data."
OF_NEWCOMERS = "design_rows", "left_out", "rows_inherited", "integrated_out"
FORMATS = {
    "weight": "{:.3g}",
    "weight_se": "{:.1g}",
    "entry_weight": "{:.3g}",
    "log_score": "{:.2f}",
    "log_score_se": "{:.2f}",
    "left_out": "{:.2g}",
}


def summary(state: State) -> pd.DataFrame:
    """One row for each hypothesis, in the order they came in."""
    rows = [
        {
            "weight": np.exp(log_weight),
            "weight_se": error,
            "entry_weight": member.entry_weight,
            "rows_scored": member.posterior.rows_scored,
            "log_score": member.posterior.log_score if member.posterior.rows_scored else np.nan,
            "log_score_se": member.posterior.log_score_se
            if member.posterior.rows_scored
            else np.nan,
            "design_rows": member.posterior.tilt.design_rows,
            "left_out": member.posterior.tilt.left_out,
            "rows_inherited": (past := member.posterior.tilt.past).rows
            + member.posterior.rows_unscored * (member.origin == "added"),
            "integrated_out": "" if past.reason else ", ".join(past.lacking),
            "note": " ".join(
                filter(None, [_note(state, member, log_weight), _on_past(state, member)])
            ),
        }
        for member, log_weight, error in zip(
            state.members, state.log_weights, state.weight_errors, strict=True
        )
    ]
    return pd.DataFrame(rows, pd.Index(state.names, name="hypothesis"))


def _note(state: State, member: Member, log_weight: float) -> str:
    if member.ruled_out:
        return f"Ruled out. {member.ruled_out}"
    if member.by_rule:
        return BY_RULE
    if not np.exp(log_weight):
        return f"Too small to show, but it can come back: its log weight is {log_weight:.1f}."
    if state.settings.weights_given and "update" not in state.records.rows.columns["event"]:
        return "Its starting weight was given."
    return ""


def _on_past(state: State, member: Member) -> str:
    past = member.posterior.tilt.past
    if member.origin == "added" and member.posterior.rows_unscored:
        return "Its rows are not independent, so it inherits the past by its rows alone."
    if past.reason:
        return (
            f"It could not inherit the old rows that lack {', '.join(past.lacking)}, because "
            f"{past.reason}. `add(data=...)` can supply what they lack."
        )
    if member.as_fitted is not member and past.rows == state.table.count:
        return "It has learnt from all the rows seen; `replay=True` would weigh it by them too."
    return ""


def _headline(state: State) -> str:
    count, rows = len(state.members), state.table.count
    return (
        f"Ensemble of {count} {'hypothesis' if count == 1 else 'hypotheses'}, "
        f"{rows:,} {'row' if rows == 1 else 'rows'} seen"
    )


def _shown(state: State) -> tuple[pd.DataFrame, list[str]]:
    """The summary as text, without the columns that say nothing, and its notes."""
    table = summary(state)
    notes = [f"{name}: {note}" for name, note in table.pop("note").items() if note]
    table = table.drop(columns=[c for c in OF_NEWCOMERS if not table[c].astype(bool).any()])
    for column in table.columns.intersection(list(FORMATS)):
        table[column] = table[column].map(FORMATS[column].format).replace("nan", "-")
    table["weight"] += ["*" if member.by_rule else "" for member in state.members]
    return table.rename_axis(None), [f"* {n}" if BY_RULE in n else n for n in notes]


def as_text(state: State) -> str:
    table, notes = _shown(state)
    return "\n".join([_headline(state), table.to_string(), *notes])


def as_html(state: State) -> str:
    """For notebooks. The classes keep MathJax away from names with dollar signs."""
    table, notes = _shown(state)
    with pd.option_context("display.max_colwidth", None):
        body = table.to_html()
    below = "".join(f"<p>{escape(note)}</p>" for note in notes)
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{_headline(state)}</p>{body}{below}</div>'
    )


def compare(state: State) -> pd.DataFrame:
    """`az.compare` of the live members, on the last rows, which all of them have taken in."""
    import arviz_stats

    dependent = any(member.is_dependent for member in state.live)
    if not dependent and all(
        m.as_fitted.posterior.store.count == state.table.count for m in state.live if m.by_rule
    ):
        state = replace(state, members=tuple(member.as_fitted for member in state.members))
    count = common_rows(state)
    scored = one_step_ahead if dependent else leave_one_out
    results = {member.name: scored(state, member, count) for member in state.live}
    return arviz_stats.compare(results, round_to="none").assign(rows=count)
