import numpy as np
import pymc as pm
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pymc_newhyp as nh
from pymc_newhyp.inference.route import Route, Situation, choose_route
from tests.known import CASES
from tests.lines import FIRST, ROWS, SECOND, fixed, line, pair, start

SITUATIONS = st.builds(
    Situation,
    size=st.integers(1, 400),
    funnel=st.booleans(),
    rows=st.floats(1, 1e6),
    searched_at=st.floats(0, 1e6),
    effective=st.floats(0, 1),
    accurate=st.booleans(),
    surprised=st.booleans(),
    minor_mode_rising=st.booleans(),
    multimodal=st.booleans(),
)


@settings(max_examples=300, deadline=None, derandomize=True)
@given(SITUATIONS)
def test_no_draws_are_made_or_kept_on_a_stale_search(now):
    route, reason = choose_route(now)
    assert reason
    if now.minor_mode_rising or now.rows >= 4 * now.searched_at:
        assert route == Route.SEARCH
    if now.multimodal:
        assert route in (Route.SEARCH, Route.REWEIGHTING)


@pytest.mark.parametrize(
    ("size", "multimodal", "expected"),
    [
        (3, False, [Route.IMPORTANCE, Route.MIXTURE, Route.MCMC]),
        (50, False, [Route.IMPORTANCE, Route.MCMC]),
        (3, True, [Route.MIXTURE, Route.MCMC]),
        (50, True, [Route.PER_MODE, Route.MCMC]),
    ],
)
def test_each_failure_leads_to_a_dearer_route(size, multimodal, expected):
    for tried, route in enumerate(expected):
        now = Situation(size, searched=True, multimodal=multimodal, failed=(*expected[:tried],))
        assert choose_route(now)[0] == route


def test_diagnostics_follow_a_stream():
    ens = pair(FIRST[:0])
    assert ens["slope"].diagnostics["route"] == "prior draws"
    first = ens.update(FIRST)["slope"].diagnostics
    assert first["route"] == "importance sampling"
    assert "first fit" in first["reason"]
    assert (first["parameters"], first["modes"], first["multimodal"]) == (2, 1, False)
    later = ens.update(SECOND[:2])["slope"].diagnostics
    assert (later["route"], later["drawn_by"]) == ("reweighting", "importance sampling")
    assert 0.4 * first["effective_size"] < later["effective_size"] <= later["draws"]
    assert later["log_score_se"] == ens["slope"].log_score_se
    assert "searched for modes" in ens.update(ROWS[42:])["slope"].diagnostics["reason"]


@pytest.mark.parametrize(
    ("name", "route", "multimodal"),
    [
        ("no_parameter", "exact", False),
        ("unequal_modes", "adaptive mixture", True),
        ("eight_schools_centred", "MCMC", False),
    ],
)
def test_diagnostics_name_the_route(name, route, multimodal):
    found = start({"a": CASES[name].build(CASES[name].rows())})["a"].diagnostics
    assert (found["route"], found["multimodal"]) == (route, multimodal)


def test_a_newcomer_reports_its_likeliest_strength_and_a_ruled_out_model_nothing():
    ens = start({"old": line(FIRST, "x"), "positive": fixed(FIRST, pm.Exponential, lam=1.0)})
    view = ens.add("new", line(SECOND, "x", "z")).update(SECOND)["new"]
    assert view.diagnostics["strength"] == view.strength.index[np.argmax(view.strength)]
    with pytest.raises(nh.NewhypError, match="'positive' has no fit"):
        _ = ens["positive"].diagnostics
