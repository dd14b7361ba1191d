import numpy as np
import pandas as pd
import pymc as pm
import pytest

from pymc_newhyp import NewhypError
from pymc_newhyp.data.repeats import Ledger
from pymc_newhyp.data.rows import Rows
from tests.known.case import shuffled
from tests.lines import (
    FIRST,
    ROWS,
    SECOND,
    THIRD,
    exact_score,
    fixed,
    pair,
    refused,
    simulate,
    start,
)


def as_rows(table):
    return Rows({name: table[name].to_numpy(float) for name in table}, len(table))


def is_repeat(seen, batch, ledger=None):
    try:
        (ledger or Ledger(["y"]).extended(as_rows(seen))).checked(as_rows(batch))
    except NewhypError:
        return True
    return False


def real(package, name, y, *inputs):
    return shuffled(package, name)[[y, *inputs]].rename(columns={y: "y"})


def flips(chance, seed=0):
    return pd.DataFrame({"y": np.random.default_rng(seed).binomial(1, chance, 600)})


def repeated_design(steepness, binary=True):
    rng = np.random.default_rng(0)
    x = np.tile(rng.normal(size=60), 10)
    y = steepness * x + rng.logistic(size=600)
    return pd.DataFrame({"x": x, "y": y > 0 if binary else y.round(1)})


WELLS = real("carData", "Wells", "switch", "distance")[:600].assign(y=lambda t: t["y"] == "yes")
IRIS = real("datasets", "iris", "Sepal.Length", "Petal.Width")
FAITHFUL = real("datasets", "faithful", "waiting", "eruptions")
AGAIN = {
    "last_batch": lambda t: t[100:200],
    "first_batch": lambda t: t[:100],
    "cumulative": lambda t: t[:260],
    "overlapping": lambda t: t[120:260],
    "newest_first": lambda t: pd.concat([t[200:260], t[:200]]),
    "shuffled": lambda t: t[100:200].sample(frac=1, random_state=0),
    "shuffled_cumulative": lambda t: t[:260].sample(frac=1, random_state=0),
    "sampled": lambda t: t.sample(200, random_state=0),
}
STREAMS = {
    "fair": flips(0.5),
    "rare": flips(0.02),
    "sorted_flips": flips(0.5).sort_values("y"),
    "alternating": pd.DataFrame({"y": [0, 1] * 300}),
    "wells": WELLS,
    "sorted_wells": WELLS.sort_values(["y", "distance"]),
    "iris": IRIS,
    "sorted_iris": IRIS.sort_values("y"),
    "log_iris": np.log(IRIS[["y"]]).sort_values("y"),
    "faithful": FAITHFUL,
    "noisy_design": repeated_design(1),
    "steep_design": repeated_design(1.5),
    "rounded_design": repeated_design(1, binary=False),
}


@pytest.mark.parametrize("table", [simulate(600), WELLS], ids=["continuous", "wells"])
@pytest.mark.parametrize("again", AGAIN)
def test_repeats_are_noticed(table, again):
    assert is_repeat(table[:200], AGAIN[again](table))


@pytest.mark.parametrize("table", [flips(0.5), FAITHFUL], ids=["flips", "rounded"])
@pytest.mark.parametrize("again", list(AGAIN)[:5])
def test_repeats_in_order_are_noticed_among_ties(table, again):
    assert is_repeat(table[:200], AGAIN[again](table))


@pytest.mark.parametrize("size", [1, 30, 60])
@pytest.mark.parametrize("name", STREAMS)
def test_new_rows_raise_no_alarm(name, size):
    table = STREAMS[name]
    ledger = Ledger(["y"]).extended(as_rows(table[:size]))
    for first in range(size, len(table), size):
        batch = table[first : first + size]
        assert not is_repeat(table[:first], batch, ledger), first
        ledger = ledger.extended(as_rows(batch))


def test_the_ensemble_refuses_a_repeat_unless_allowed():
    ens = pair().update(SECOND).update(THIRD[:1])
    for batch in (FIRST, SECOND, THIRD[:1], ROWS):
        with refused(ens, "replay=True"):
            ens.update(batch)
    expected = exact_score(pd.concat([ROWS[:81], SECOND]), "x")
    score = ens.update(SECOND, allow_repeat=True)["slope"].log_score
    assert score == pytest.approx(expected, abs=0.05)


def test_one_row_at_the_seam_of_two_slices_is_a_repeat():
    ens = pair(ROWS.loc[:40])
    with refused(ens, "its row 0.*loc"):
        ens.update(ROWS.loc[40:80].reset_index(drop=True))


@pytest.mark.parametrize("index", [range(600), pd.date_range("2020", periods=600)])
def test_the_index_shows_an_overlap_of_coin_flips(index):
    rows = flips(0.5).set_axis(index)
    ens = start({"fair": fixed(rows[:100], pm.Bernoulli, p=0.5)}, data=rows[:100])
    with refused(ens, "already seen"):
        ens.update(rows[99:200])
    assert ens.update(rows[100:200])["fair"].rows_scored == 200


@pytest.mark.parametrize("labels", [lambda i: i // 5, lambda i: 0 * i, lambda i: i % 10])
@pytest.mark.parametrize("size", [1, 10])
def test_an_index_with_ties_shows_nothing(labels, size):
    rows = flips(0.5)[:200].set_axis(labels(np.arange(200)))
    ens = start({"fair": fixed(rows[:0], pm.Bernoulli, p=0.5)})
    for first in range(0, 200, size):
        ens.update(rows[first : first + size])
    assert ens["fair"].rows_scored == 200


def test_large_counts_do_not_come_twice_but_small_ones_may():
    first = pd.DataFrame({"arm": [0, 1], "n": [1012, 987], "y": [31, 40]})
    large, small = first.assign(n=[10457, 10391], y=[312, 377]), first.assign(n=20, y=[3, 5])
    assert is_repeat(pd.concat([first, large]), large)
    assert not is_repeat(pd.concat([first, small]), small)


def test_an_old_batch_is_noticed_after_many_others():
    rows = simulate(50_000)
    ledger = Ledger(["y"])
    for first in range(0, len(rows), 100):
        ledger = ledger.extended(as_rows(rows[first : first + 100]))
    assert len(ledger.runs) < 10
    assert is_repeat(None, rows[300:310], ledger)
