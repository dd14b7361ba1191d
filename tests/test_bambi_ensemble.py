import bambi as bmb
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_newhyp as nh
from tests.lines import FIRST, PRIOR_SD, ROWS, SECOND, THIRD, exact_score, line, refused, start

pytestmark = pytest.mark.filterwarnings(r"ignore:::bambi.*")


def formula(text, rows):
    normal = bmb.Prior("Normal", mu=0, sigma=PRIOR_SD)
    priors = {"Intercept": normal, "common": normal, "sigma": 1.0}
    return bmb.Model(text, rows, priors=priors, center_predictors=False)


def test_start_update_and_replay_are_exact_beside_pymc_models():
    ens = start({"bambi": formula("y ~ x", FIRST), "pymc": line(FIRST, "x")})
    ens.update({"y": SECOND["y"], "x": SECOND["x"].reset_index(drop=True), "source": "lab"})
    ens.add("both", formula("y ~ x + z", ROWS[:80]), replay=True).update(THIRD)
    expected = [exact_score(ROWS, "x")] * 2 + [exact_score(ROWS, "x", "z")]
    np.testing.assert_allclose([ens[name].log_score for name in ens], expected, atol=0.05)


def test_tilted_newcomers_score_as_their_pymc_twins():
    scores = [
        start({"old": old}).add("new", new).update(SECOND)["new"].log_score
        for old in (line(FIRST, "x"), formula("y ~ x", FIRST))
        for new in (line(SECOND, "x", "z"), formula("y ~ x + z", SECOND))
    ]
    assert np.ptp(scores) < 0.1


def test_text_responses_beside_a_pymc_model():
    rows = ROWS.assign(answer=np.where(ROWS["y"] > 1, "yes", "no")).drop(columns="y")
    with pm.Model() as coin:
        pm.Bernoulli("answer", 0.5, observed=rows["answer"][:40] == "yes")
    coin = nh.Hypothesis(coin, prepare=lambda batch: {"answer": batch["answer"] == "yes"})
    ens = start({"x": bmb.Model("answer[yes] ~ x", rows[:40], family="bernoulli"), "coin": coin})
    ens.add("z", bmb.Model("answer[yes] ~ x + z", rows[40:80], family="bernoulli")).update(
        rows[40:]
    )
    assert ens["coin"].log_score == pytest.approx(120 * np.log(0.5))
    assert ens["z"].rows_scored == 80
    assert ens.forecast(rows[:3].assign(answer=None)).draws["answer"].shape[1] == 3
    with refused(ens, "'x'.*maybe"):
        ens.update(pd.DataFrame({"x": [0.0], "z": [0.0], "answer": ["maybe"]}))


def test_refusals_name_the_users_columns():
    ens = start({"old": formula("y ~ x", FIRST)})
    with refused(ens, "no column 'y'"):
        ens.update(SECOND[["x"]])
    with refused(ens, "design="):
        ens.add("new", line(SECOND[:0], "z"))
    with refused(ens, "different outcomes"):
        ens.add("new", formula("np.exp(y) ~ x", SECOND))
