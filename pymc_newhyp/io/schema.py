"""Format 2 of the saved file. Every name here is part of the format, and none is the code's.

Each group but `table` is a list of records, with one variable for each field. A field that is an
array is a JSON text with its `start` in the group's variable `values`, its `shape` and its type.
"""

import json
import math
from typing import Any

import numpy as np

from pymc_newhyp.io.netcdf import Groups, Variable

FORMAT, VERSION = "pymc-newhyp ensemble", 2
TEXT, NUMBER, COUNT, FLAG, ARRAY, JSON = "text", "float64", "int64", "bool", "array", "json"

# For each group, the name of its dimension and its fields. `hypothesis` and the like are positions.
SCHEMA: dict[str, tuple[str, dict[str, str]]] = {
    "outcomes": ("outcome", {"name": TEXT, "column": TEXT, "discrete": FLAG, "named": FLAG}),
    "hypotheses": (
        "hypothesis",
        {
            "name": TEXT,
            "log_weight": NUMBER,
            "origin": TEXT,
            "entry_step": COUNT,
            "entry_weight": NUMBER,
            "log_prior": NUMBER,
            "baseline_se": NUMBER,
            "ruled_out": TEXT,
            "rows": COUNT,
            "rows_unscored": COUNT,
            "design_rows": COUNT,
            "left_out": NUMBER,
            "parameters": JSON,
            "reading": JSON,
            "past": JSON,
        },
    ),
    "priors": (
        "component",
        {
            "hypothesis": COUNT,
            "strength": NUMBER,
            "share": NUMBER,
            "tilt_se": NUMBER,
            "log_normaliser": NUMBER,
            "log_normaliser_se": NUMBER,
        },
    ),
    "tilts": (
        "term",
        {
            "hypothesis": COUNT,
            "source": TEXT,
            "rows": COUNT,
            "power": NUMBER,
            "row_weights": ARRAY,
            "unknown": JSON,
        },
    ),
    "unknown_inputs": (
        "entry",
        {"hypothesis": COUNT, "term": COUNT, "part": TEXT, "name": TEXT, "array": ARRAY},
    ),
    "containers": (
        "container",
        {"hypothesis": COUNT, "term": COUNT, "name": TEXT, "in_table": JSON, "array": ARRAY},
    ),
    "fits": (
        "fit",
        {
            "hypothesis": COUNT,
            "component": COUNT,
            "stage": TEXT,
            "draws": ARRAY,
            "log_weights": ARRAY,
            "watched": ARRAY,
            "watch_gaps": ARRAY,
            "watch_margins": ARRAY,
            "diagnostics": JSON,
        },
    ),
    "fingerprints": ("check", {"hypothesis": COUNT, "part": TEXT, "text": TEXT, "array": ARRAY}),
}
HISTORY = ["step", "event", "rows", "hypothesis", "weight", "log_score", "log_score_se"]

type Records = dict[str, list[dict[str, Any]]]


def pack(records: Records) -> Groups:
    groups: Groups = {}
    for path, (dim, fields) in SCHEMA.items():
        pool, groups[path] = _Pool(), {}
        for name, kind in fields.items():
            values = [record[name] for record in records[path]]
            if kind in (ARRAY, JSON):
                values = [json.dumps(pool.add(x) if kind == ARRAY else x) for x in values]
            dtype = kind if kind in (NUMBER, COUNT, FLAG) else object
            groups[path][name] = Variable(dim, np.array(values, dtype))
        if ARRAY in fields.values():
            groups[path]["values"] = Variable("value", np.concatenate([[], *pool.parts]))
    return groups


def unpack(groups: Groups) -> Records:
    records: Records = {}
    for path, (_, fields) in SCHEMA.items():
        columns, arrays = [], dict[str, Any]()
        for name, kind in fields.items():
            values = groups[path][name].values.tolist()
            if kind == ARRAY:
                pool = groups[path]["values"].values
                arrays |= {x: _array(pool, json.loads(x)) for x in set(values)}
                values = [arrays[x] for x in values]
            columns.append([json.loads(x) for x in values] if kind == JSON else values)
        records[path] = [dict(zip(fields, x, strict=True)) for x in zip(*columns, strict=True)]
    return records


class _Pool:
    """Arrays end to end. Those that share their memory are kept once."""

    def __init__(self) -> None:
        self.parts: list[np.ndarray] = []
        self._size, self._starts = 0, dict[Any, int]()

    def add(self, values: np.ndarray | None) -> dict[str, Any] | None:
        if values is None:
            return None
        # The order in memory decides the order of sums, and so the last digits of a resumed run.
        order: Any = "F" if np.isfortran(values) else "C"
        if (key := (values.ctypes.data, values.shape, values.strides)) not in self._starts:
            self._starts[key], self._size = self._size, self._size + values.size
            self.parts.append(values.ravel(order))
        start, dtype = self._starts[key], values.dtype.name
        return {"start": start, "shape": values.shape, "dtype": dtype, "order": order}


def _array(pool: np.ndarray, where: dict[str, Any] | None) -> np.ndarray | None:
    if where is None:
        return None
    flat = pool[where["start"] :][: math.prod(where["shape"])]
    return flat.astype(where["dtype"]).reshape(where["shape"], order=where["order"])
