import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import optimize
from scipy.special import rel_entr, softmax

import pymc_newhyp as nh

tables = st.lists(st.floats(0.01, 1), min_size=1, max_size=5)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(tables, st.integers(1, 3), st.integers(0, 99))
def test_minimises_the_relative_entropy(values, newcomers, seed):
    old = np.r_[values, 0] / sum(values)
    names = [f"h{i}" for i in range(len(old) + newcomers)]
    guess = np.random.default_rng(seed).dirichlet(np.full(len(names), 5))

    def table(logits):
        shares = softmax(np.r_[0, logits])
        return np.r_[shares[0] * old, shares[1:]]

    best = optimize.minimize(lambda x: rel_entr(table(x), guess).sum(), np.zeros(newcomers))
    weights = nh.extend_weights(
        pd.Series(old, names[: len(old)]), names[len(old) :], guess=pd.Series(guess, names)[::-1]
    )
    np.testing.assert_allclose(weights, table(best.x), atol=1e-3)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(tables)
def test_newcomers_one_by_one_get_what_they_get_together(values):
    old = dict(enumerate(values))
    in_turn = nh.extend_weights(nh.extend_weights(old, "b"), "a")
    assert in_turn.to_dict() == pytest.approx(nh.extend_weights(old, ["a", "b"]).to_dict())


@pytest.mark.parametrize(
    ("weights", "guess", "message"),
    [
        ({"a": -1, "b": 2}, None, "'a'"),
        ({"a": np.nan}, None, "'a'"),
        ({"a": "much"}, None, "'a'"),
        ({"a": 0}, None, "positive"),
        ([0.5, 0.5], None, "must map"),
        (pd.Series([1, 2], ["a", "a"]), None, "once"),
        ({"new": 1}, None, "twice"),
        ({"a": 1}, {"a": 1}, "must name"),
        ({"a": 1}, {"a": 0, "new": 1}, "rules out 'a'"),
    ],
)
def test_bad_tables_are_refused(weights, guess, message):
    with pytest.raises(nh.NewhypError, match=message):
        nh.extend_weights(weights, "new", guess=guess)
