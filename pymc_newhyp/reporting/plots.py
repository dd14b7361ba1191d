"""Plots of an ensemble, in ArviZ's style."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pymc_newhyp.algorithm.state import Member, State
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.inference import posterior
from pymc_newhyp.parallel import one_thread
from pymc_newhyp.reporting.variables import (
    Labeller,
    affordable_points,
    dataset,
    scalars,
    users_name,
)
from pymc_newhyp.streams import Stream

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Inches: narrow enough that the text can be read when a phone scales the figure down.
WIDTH = 6.0
NAME_LENGTH = 24
MAX_STRIPS = 40
MAX_STEPS = 600
MAX_PANELS = 12
PRIOR_DRAWS = 4000
# Common system fonts with the Chinese, Japanese and Korean that Matplotlib's own lacks.
WIDER_FONTS = ["Noto Sans CJK JP", "Arial Unicode MS", "Microsoft YaHei", "Malgun Gothic"]
# The style's colours. "C0" would be looked up when the figure is shown, outside the style.
TEAL, ROSE, PURPLE = "#36acc6", "#f66d7f", "#7c2695"
MARKS: dict[str, dict[str, Any]] = {
    "added": {"marker": "^", "color": PURPLE, "linestyle": ""},
    "removed": {"marker": "X", "color": ROSE, "linestyle": ""},
    "not yet scored (*)": {"color": PURPLE, "linestyle": ":"},
}
CURVES: dict[str, dict[str, Any]] = {
    "prior": {"color": "0.55", "linestyle": ":"},
    "tilted prior": {"color": ROSE, "linestyle": "--"},
    "posterior": {"color": TEAL, "linestyle": "-"},
}


@contextmanager
def styled_figure(height: float) -> Iterator[Figure]:
    """A figure that pyplot does not know of, on which users' names are drawn as plain text."""
    import arviz_plots  # noqa: F401  (registers the style)
    from matplotlib import font_manager, style
    from matplotlib.figure import Figure

    installed = font_manager.get_font_names()
    own = {
        "font.family": ["DejaVu Sans", *(f for f in WIDER_FONTS if f in installed), "sans-serif"],
        "font.size": 10.5,
        "figure.constrained_layout.wspace": 0.08,
        "text.parse_math": False,
        "text.usetex": False,
        "axes.formatter.use_mathtext": False,
        "figure.titlesize": "large",
    }
    texts = ["axes.titlesize", "axes.labelsize", "xtick.labelsize", "ytick.labelsize"]
    with style.context(["arviz-variat", own | dict.fromkeys([*texts, "legend.fontsize"], 10.5)]):
        yield Figure(figsize=(WIDTH, height))


def shortened(name: str, length: int) -> str:
    """One line of at most `length` characters. Names often differ only at their ends."""
    name = "".join(c if c.isprintable() else " " for c in name)
    return name if len(name) <= length else f"{name[: length // 2]}…{name[1 - length // 2 :]}"


def _distinct_labels(names: Sequence[str]) -> list[str]:
    """The names, shortened only as far as they can still be told apart."""
    for length in range(NAME_LENGTH, 8 * NAME_LENGTH, 8):
        labels = [shortened(name, length) for name in names]
        if len(set(labels)) == len(names):
            break
    return labels


def _legend(figure: Figure, styles: dict[str, dict[str, Any]]) -> None:
    from matplotlib.lines import Line2D

    handles = [Line2D([], [], label=label, **style) for label, style in styles.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=len(handles))


def draw_weights(state: State) -> Figure:
    history, now = state.history, dict(zip(state.names, state.weights, strict=True))
    peaks = history.groupby("hypothesis", sort=False)["weight"].max()
    chosen = set(sorted(peaks.index, key=lambda n: -peaks[n] - now.get(n, 0))[:MAX_STRIPS])
    names = [name for name in peaks.index if name in chosen]
    dated = "date" in history and history["date"].notna().all()
    history = history.assign(rows=history["date"].dt.tz_localize(None)) if dated else history
    top = math.ceil(10 * peaks.max() - 1e-9) / 10
    pitch, labels = 1.25 * top, _distinct_labels(names)
    with styled_figure(1.5 + len(names) * np.clip(4 / len(names), 0.27, 1.0)) as figure:
        axes, bases = figure.subplots(), pitch * np.arange(len(names))[::-1]
        for name, base in zip(names, bases, strict=True):
            axes.axhspan(base, base + top, color="0.95", linewidth=0, zorder=0)
            records = history[history["hypothesis"] == name]
            # A name may be used again after its removal.
            entries = (records["step"].diff() != 1).cumsum()
            for _, spell in records.groupby(entries):
                _draw_spell(axes, spell, base, removed=spell["step"].iloc[-1] < state.step)
        stars = {member.name: "*" for member in state.members if member.by_rule}
        latest = [f"{now[n]:.3f}{stars.get(n, '')}" if n in now else "removed" for n in names]
        axes.set_yticks(bases + top / 2, labels)
        figure.set_figwidth(WIDTH + 0.09 * max(0, max(map(len, labels)) - NAME_LENGTH))
        right = axes.secondary_yaxis("right")
        right.set_yticks(bases + top / 2, latest)
        for side, spine in ((axes, "left"), (right, "right")):
            side.tick_params(axis="y", length=0)
            side.spines[spine].set_visible(False)
        axes.set(xlabel="date" if dated else "rows seen", ylim=(-0.2 * top, bases[0] + 1.2 * top))
        if dated:
            _tick_dates(axes)
        else:
            axes.locator_params(axis="x", nbins=5, integer=True, min_n_ticks=1)
        some = f" ({len(names)} of {len(peaks)})" if len(names) < len(peaks) else ""
        figure.suptitle(f"Weights{some}, each from 0 to {top:g}")
        if set(history["event"]) - {"start", "update"}:
            _legend(figure, MARKS)
    return figure


def _tick_dates(axes: Axes) -> None:
    from matplotlib import dates

    axes.xaxis.set_major_locator(locator := dates.AutoDateLocator(minticks=3, maxticks=7))
    axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator))


def _draw_spell(axes: Axes, spell: pd.DataFrame, base: float, removed: bool) -> None:
    """One unbroken stay of a hypothesis in the ensemble."""
    rows, heights = spell["rows"].to_numpy(), base + spell["weight"].to_numpy()
    scored = spell["log_score"].notna().to_numpy()
    first = int(np.argmax(np.r_[scored, True]))
    axes.plot(rows[: first + 1], heights[: first + 1], **MARKS["not yet scored (*)"])
    shown = np.unique(np.linspace(first, len(rows) - 1, MAX_STEPS).astype(int))
    if scored.any():
        axes.fill_between(rows[shown], base, heights[shown], color=TEAL, alpha=0.35, linewidth=0)
        axes.plot(rows[shown], heights[shown], color=TEAL, marker="o", markevery=[-1], markersize=4)
    if spell["event"].iloc[0] == "add":
        axes.plot(rows[0], heights[0], **MARKS["added"])
    if removed:
        axes.plot(rows[-1], heights[-1], markersize=8, **MARKS["removed"])


def draw_tilt(state: State, member: Member, var_names: Any = None) -> Figure:
    labeller = Labeller(state, member)
    names = _panel_names(member, labeller, var_names)
    with one_thread():
        stages = _stages(state, member)
    curves = {}
    for stage, points in stages.items():
        variables = labeller.parameters(points)
        chosen = dataset({name: variables[name] for name in names}, labeller.coords)
        curves[stage] = dict(islice(scalars(chosen), MAX_PANELS))
    labels, total = list(curves[stage]), sum(math.prod(variables[n].shape[2:]) for n in names)
    columns = min(len(labels), 2 if len(labels) <= 4 else 3)
    rows = -(-len(labels) // columns)
    with styled_figure(1.1 + 1.4 * rows) as figure:
        for position, label in enumerate(labels, 1):
            axes = figure.add_subplot(rows, columns, position)
            _draw_panel(axes, {stage: draws[label] for stage, draws in curves.items()})
            axes.set_title(shortened(label, 54 // columns), fontweight="normal")
        notes = ["each curve scaled to its peak"]
        notes += ["not yet scored"] * member.by_rule + ["ruled out"] * bool(member.ruled_out)
        notes += [f"{len(labels)} of {total} entries"] * (len(labels) < total)
        figure.suptitle(
            f"{shortened(member.name, 40)}\n{'; '.join(notes)}", size="medium", weight="normal"
        )
        _legend(figure, {stage: CURVES[stage] for stage in stages})
    return figure


def _panel_names(member: Member, labeller: Labeller, var_names: Any) -> list[str]:
    if var_names is None:
        parameters = sorted(member.model.prior.parameters, key=lambda p: math.prod(p.shape))
        names = [
            users_name(member, parameter.name)
            for parameter in parameters
            if parameter.kind != "hidden"
        ]
    else:
        names = list(var_names) if pd.api.types.is_list_like(var_names) else [var_names]
    known = labeller.parameter_names
    if not member.model.prior.parameters:
        raise NewhypError(f"Hypothesis {member.name!r} has no free variable to plot.")
    if not names or any(name not in known for name in names):
        raise NewhypError(
            f"Hypothesis {member.name!r}: choose `var_names` among {known}, not {var_names!r}."
        )
    return list(dict.fromkeys(names))


def _stages(state: State, member: Member) -> dict[str, np.ndarray]:
    """Draws of each of `CURVES` that the hypothesis has."""
    fitted, rng, stages = member.posterior, state.settings.rng(member.entry_step, Stream.PLOT), {}
    with about(member.name):
        if not fitted.model.prior.improper:
            untilted = posterior.enter(fitted.model, posterior.Tilt(), 1.0, rng)
            stages["prior"] = untilted.draws(PRIOR_DRAWS, rng)
        if fitted.prior_fits:
            stages["tilted prior"] = fitted.at_entry().draws(PRIOR_DRAWS, rng)
    if fitted.store.count and not (member.ruled_out and stages):
        stages["posterior"] = affordable_points(state, member)
    return stages


def _draw_panel(axes: Axes, draws: dict[str, np.ndarray]) -> None:
    from arviz_stats.base import array_stats

    ends = []
    for stage, values in draws.items():
        values = values[np.abs(values) < 1e150]
        low, high = np.quantile(values.astype(float), [0.005, 0.995])
        grid, counts = np.unique(values, return_counts=True)
        # A continuous variable may have point masses, which are drawn as a discrete one's are.
        masses = (counts > len(values) / 10) | (values.dtype.kind != "f")
        if masses.any():
            axes.plot(
                grid[masses],
                counts[masses] / counts.max(),
                marker="o",
                markersize=4,
                **CURVES[stage],
            )
        if np.count_nonzero(~masses) > 10:
            rest = values[~np.isin(values, grid[masses])]
            first, third = np.quantile(rest, [0.25, 0.75])
            # Heavy tails would leave the bulk only a few points of the grid.
            reach = 6 * (third - first)
            bulk = rest[(first - reach < rest) & (rest < third + reach)]
            grid, heights, _ = array_stats.kde(bulk, bw="silverman", bw_fct=1.3)
            axes.plot(grid, heights / heights.max(), **CURVES[stage])
            if not masses.any():
                low, high = max(low, first - reach / 3), min(high, third + reach / 3)
        # A vague prior would squeeze the other curves into a spike.
        if stage != "prior" or len(draws) == 1 or values.dtype.kind != "f":
            ends += [low, high]
    margin = 0.15 * np.ptp(ends) or 1.0
    axes.set(xlim=(min(ends) - margin, max(ends) + margin), ylim=(0, 1.08), yticks=[])
    axes.locator_params(axis="x", nbins=4)
    axes.spines["left"].set_visible(False)
