from itertools import combinations

import matplotlib
import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_newhyp as nh
from tests.lines import AWKWARD_NAMES, exact_posterior, fixed, flat_and_line, table

SURVIVOR, REMOVED, RULED_OUT, SCORED, UNSCORED = AWKWARD_NAMES


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def marked(axes, marker):
    return [line.get_xdata()[0] for line in axes.lines if line.get_marker() == marker]


def test_weights_show_names_additions_and_removals(eventful):
    figure = nh.plot_weights(eventful)
    figure.canvas.draw()
    (axes,) = figure.axes
    assert [label.get_text() for label in axes.get_yticklabels()] == AWKWARD_NAMES
    assert not any(label.get_parse_math() for label in axes.get_yticklabels())
    assert marked(axes, "^") == [40, 80]
    assert marked(axes, "X") == [40]
    latest = [label.get_text() for label in axes.child_axes[0].get_yticklabels()]
    assert latest[1] == "removed"
    assert latest[4] == f"{eventful.weights[UNSCORED]:.3f}*"


def test_a_curve_follows_the_history(eventful):
    curve = next(x for x in nh.plot_weights(eventful).axes[0].lines if x.get_marker() == "o")
    records = eventful.history.query("hypothesis == @SURVIVOR")
    np.testing.assert_array_equal(curve.get_xdata(), records["rows"])
    np.testing.assert_allclose(np.diff(curve.get_ydata()), np.diff(records["weight"]), atol=1e-12)


def test_thirty_names_do_not_overlap():
    models = {
        f"a long name that has {i} in its very middle": fixed(table(5), mu=i / 30)
        for i in range(30)
    }
    figure = nh.plot_weights(nh.Ensemble(models).update(table(5, 1)))
    figure.canvas.draw()
    labels = figure.axes[0].get_yticklabels()
    boxes = [label.get_window_extent() for label in labels]
    assert len({label.get_text() for label in labels}) == 30
    assert not any(first.overlaps(second) for first, second in combinations(boxes, 2))
    assert all(box.x0 >= 0 for box in boxes)


def test_tilt_shows_the_stages_that_exist(eventful):
    assert legend(nh.plot_tilt(eventful, SCORED)) == ["prior", "tilted prior", "posterior"]
    assert legend(nh.plot_tilt(eventful, SURVIVOR)) == ["prior", "posterior"]
    figure = nh.plot_tilt(eventful, UNSCORED, var_names="b_z")
    figure.canvas.draw()
    assert legend(figure) == ["prior", "tilted prior"]
    assert "not yet scored" in figure.get_suptitle()
    assert [axes.get_title() for axes in figure.axes] == ["b_z"]


def test_curves_have_the_shape_of_the_exact_densities():
    rows = table(30)
    prior, posterior = nh.plot_tilt(flat_and_line(rows), "flat").axes[0].lines
    (mean,), ((variance,),) = exact_posterior(rows, "flat")
    for line, exact in ((prior, stats.norm()), (posterior, stats.norm(mean, variance**0.5))):
        shape = exact.pdf(line.get_xdata()) / exact.pdf(exact.mean())
        np.testing.assert_allclose(line.get_ydata(), shape, atol=0.1)


def test_discrete_and_long_variables():
    with pm.Model() as model:
        mean = pm.Normal("many", shape=14).mean() + pm.Bernoulli("on", 0.5)
        pm.Normal("y", mean, observed=np.empty(0))
    figure = nh.plot_tilt(nh.Ensemble({"wide": model}, random_seed=1), "wide")
    assert list(figure.axes[0].lines[0].get_xdata()) == [0, 1]
    assert "12 of 15" in figure.get_suptitle()


def test_plots_leave_matplotlibs_settings_alone(eventful):
    before = dict(matplotlib.rcParams)
    nh.plot_weights(eventful)
    assert dict(matplotlib.rcParams) == before


def test_what_cannot_be_plotted_is_refused(eventful):
    with pytest.raises(nh.NewhypError, match="no free variable"):
        nh.plot_tilt(eventful, RULED_OUT)
    with pytest.raises(nh.NewhypError, match="among"):
        nh.plot_tilt(eventful, SCORED, var_names="slope")
    with pytest.raises(nh.NewhypError, match="Pass an Ensemble"):
        nh.plot_weights(eventful.weights)
