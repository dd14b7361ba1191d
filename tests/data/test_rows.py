import pickle

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pymc_newhyp.data.rows import Rows, Store

branches = st.lists(st.tuples(st.integers(0, 99), st.lists(st.integers(0, 1), max_size=4)))


@settings(max_examples=200, deadline=None, derandomize=True)
@given(branches)
def test_extending_any_earlier_store_leaves_all_others_as_they_were(steps):
    stores = [(Store().extended(Rows({"y": np.array([7])}, 1)), [7])]
    for parent, values in steps:
        store, expected = stores[parent % len(stores)]
        batch = Rows({"y": np.array(values, int)}, len(values))
        stores.append((store.extended(batch), expected + values))
    for store, expected in stores:
        assert store.rows.columns["y"].tolist() == expected
        assert pickle.loads(pickle.dumps(store)).rows.columns["y"].tolist() == expected


def test_only_equal_columns_share_memory():
    first = Store().extended(Rows({"x": np.arange(3.0), "y": np.arange(3.0)}, 3))
    second = Store().extended(Rows({"x": np.ones(3), "y": np.arange(3.0)}, 3), first.columns)
    assert np.shares_memory(first.rows.columns["y"], second.rows.columns["y"])
    assert second.rows.columns["x"].tolist() == [1, 1, 1]
