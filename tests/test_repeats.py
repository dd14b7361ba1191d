import numpy as np
import pandas as pd
import pytest

from pymc_newhyp.repeats import Ledger
from pymc_newhyp.rows import Rows
from tests.known.case import shuffled
from tests.lines import FIRST, ROWS, SECOND, THIRD, exact_score, pair, refused, simulate


def as_rows(table):
    return Rows({name: table[name].to_numpy(float) for name in table}, len(table))


def is_repeat(seen, batch, ledger=None):
    ledger = ledger or Ledger.of(as_rows(seen))
    return ledger.first_repeat(as_rows(batch), as_rows(seen), ["y"]) is not None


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
    ledger = Ledger.of(as_rows(table[:size]))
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
