"""The public plots."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from pymc_newhyp.algorithm.state import State
from pymc_newhyp.ensemble import Ensemble
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.reporting.plots import draw_tilt, draw_weights

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_weights(ensemble: Ensemble) -> Figure:
    """Each hypothesis's weight as the rows arrived, with additions and removals marked.

    Each has a strip of its own, all on one scale. Of more than 40, the heaviest are shown.

    Parameters
    ----------
    ensemble : Ensemble

    Returns
    -------
    matplotlib.figure.Figure
    """
    return _in_pyplot(draw_weights(_state_of(ensemble)))


def plot_tilt(
    ensemble: Ensemble, name: str, *, var_names: str | Sequence[str] | None = None
) -> Figure:
    """A newcomer's prior, its tilted prior and, once it has been scored, its posterior.

    Parameters
    ----------
    ensemble : Ensemble
    name : str
        The hypothesis. One that was not tilted shows its prior and posterior.
    var_names : str or list of str, optional
        By default its free variables, smallest first. The first 12 entries get a panel.

    Returns
    -------
    matplotlib.figure.Figure
    """
    state = _state_of(ensemble)
    return _in_pyplot(draw_tilt(state, state.member(name), var_names))


def _state_of(ensemble: Any) -> State:
    if not isinstance(ensemble, Ensemble):
        raise NewhypError(f"Pass an Ensemble, not a {type(ensemble).__name__}.")
    return ensemble._state


def _in_pyplot(figure: Figure) -> Figure:
    from matplotlib import pyplot

    return pyplot.figure(figure)
