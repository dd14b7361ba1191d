"""One self-contained HTML file, for a reader who does not run Python."""

from __future__ import annotations

import base64
import io
import math
import platform
import warnings
from importlib.metadata import version
from importlib.resources import files
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.io.files import read_path, write_atomically
from pymc_newhyp.parallel import one_thread
from pymc_newhyp.reporting import check, plots, tables, trees
from pymc_newhyp.reporting.variables import Labeller, affordable_points, scalars

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MAX_VARIABLES = 50
MAX_ENTRIES = 12
MAX_TILT_PLOTS = 3
MAX_CHANGES = 100
PACKAGES = ["pymc-newhyp", "pymc", "pytensor", "arviz", "numpy"]


def write_report(state: State, path: Any) -> None:
    import jinja2

    path = read_path(path)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"percent": _percent, "image": _image, "count": "{:,}".format}
    template = environment.from_string((files(__package__) / "report.html").read_text("utf-8"))
    # The browser draws the text, so it does not matter which glyphs Matplotlib's fonts lack.
    with one_thread(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        page = template.render(_contents(state))
    write_atomically(path, page.encode("utf-8", "replace"))


def _contents(state: State) -> dict[str, Any]:
    table = tables.summary(state).reset_index().assign(member=list(state.members))
    hypotheses = table.sort_values("weight", ascending=False, kind="stable").to_dict("records")
    newcomers = [row for row in hypotheses if row["member"].origin != "start"]
    tilted = [row["member"] for row in newcomers if row["member"].posterior.tilt.changes_prior]
    drawn = [member for member in tilted if member.model.prior.size][:MAX_TILT_PLOTS]
    changes = _changes(state)
    try:
        checks, no_check = [(c, check.draw_check(c)) for c in check.predictive_checks(state)], ""
    except NewhypError as error:
        checks, no_check = [], str(error)
    return {
        "state": state,
        "hypotheses": hypotheses,
        "unscored": [member.name for member in state.members if member.by_rule],
        "weights_plot": plots.draw_weights(state),
        "changes": changes[-MAX_CHANGES:],
        "earlier_changes": len(changes[:-MAX_CHANGES]),
        "newcomers": [row | _record_since_entry(state, row["member"]) for row in newcomers],
        "tilt_plots": {member.name: plots.draw_tilt(state, member) for member in drawn},
        **_estimates(state),
        "checks": checks,
        "no_check": no_check,
        "versions": {name: version(name) for name in PACKAGES}
        | {"Python": platform.python_version()},
    }


def _percent(share: float) -> str:
    if 0 < share < 0.0005:
        return "<0.1%"
    return ">99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def _image(figure: Figure) -> str:
    """A data URL. Its text stays text, for the browser to draw in any script."""
    from matplotlib import rc_context

    buffer = io.BytesIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "report"}):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return f"data:image/svg+xml;base64,{base64.b64encode(buffer.getvalue()).decode()}"


def _changes(state: State) -> list[dict[str, Any]]:
    """Each addition and removal, in order, with the hypothesis's weight then."""
    history = state.history
    steps = history.groupby("hypothesis")["step"]
    added = history[(steps.diff() != 1) & (history["step"] > 0)]
    removed = history[(steps.diff(-1) != -1) & (history["step"] < state.step)]
    changes = [
        *added.assign(change="added").to_dict("records"),
        *removed.assign(change="removed", step=removed["step"] + 1).to_dict("records"),
    ]
    return sorted(changes, key=lambda change: change["step"])


def _record_since_entry(state: State, member: Member) -> dict[str, Any]:
    """When a newcomer joined, and its lead over the best rival that was scored on the same rows."""
    history = state.history
    later = history[(history["step"] > member.entry_step) & (history["event"] == "update")]
    rivals = [m.name for m in state.live if m.entry_step < member.entry_step]
    totals = later[later["hypothesis"].isin(rivals)].groupby("hypothesis")["log_score"].sum()
    compared = member.origin == "added" and len(totals) and not member.ruled_out
    posterior = member.posterior
    return {
        "joined": history.loc[history["step"] == member.entry_step, "rows"].iloc[0],
        "rival": totals.idxmax() if compared else None,
        "lead": posterior.log_score - totals.max() if compared else None,
        "strengths": list(zip(posterior.tilt.rows, posterior.shares, strict=True)),
    }


def _estimates(state: State) -> dict[str, Any]:
    def sampler(member: Member, count: int, rng: np.random.Generator) -> np.ndarray:
        points = affordable_points(state, member)
        return points[rng.choice(len(points), count, replace=count > len(points))]

    heaviest = [state.live[position] for position in np.argsort(-state.live_log_weights)]
    names = list(dict.fromkeys(n for m in heaviest for n in Labeller(state, m).parameter_names))
    estimates, unlike, cut = [], [], names[MAX_VARIABLES:]
    for name in names[:MAX_VARIABLES]:
        try:
            tree = trees.average(state, name, sampler)
        except trees.UnlikeVariables:
            unlike.append(name)
            continue
        (variable,) = tree["posterior"].data_vars.values()
        cut += [name] * (math.prod(variable.shape[2:]) > MAX_ENTRIES)
        for label, draws in islice(scalars(tree["posterior"].to_dataset()), MAX_ENTRIES):
            estimates.append(
                {
                    "label": label,
                    "is_entry": label != name,
                    "inclusion": variable.attrs["inclusion_probability"],
                    "unscored": "not_yet_scored" in tree.attrs,
                    **_interval(draws.astype(float)),
                }
            )
    estimates.sort(key=lambda estimate: estimate["is_entry"])
    return {"estimates": estimates, "unlike": unlike, "cut": cut}


def _interval(draws: np.ndarray) -> dict[str, str]:
    """The median and the central 90%, to the digits that the interval's width supports."""
    values = low, _, high = np.quantile(draws, [0.05, 0.5, 0.95], method="nearest")
    digits = 1 - math.floor(math.log10(high - low)) if 0 < high - low < np.inf else 3
    plain = digits <= 8 and np.abs(values).max() < 1e9
    texts = [f"{round(x, digits):z,.{max(digits, 0)}f}" if plain else f"{x:.4g}" for x in values]
    return dict(zip(["low", "median", "high"], texts, strict=True))
