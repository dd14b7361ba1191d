"""The ensemble's table as the group `table` of the saved file, with a variable for each column."""

import json
import re
from typing import Any

import pandas as pd

from pymc_newhyp.data.rows import Column, Store
from pymc_newhyp.data.stored import as_stored
from pymc_newhyp.data.table import Span, Table
from pymc_newhyp.io.netcdf import Variable


def pack(table: Table) -> dict[str, Variable]:
    """A column that lacks some rows has a dimension of its own."""
    variables: dict[str, Variable] = {}

    def put(name: str, variable: Variable) -> str:
        # netCDF takes few characters in a name, so the true one is an attribute.
        name = re.sub(r"\W", "_", name)[:100] or "_"
        while name in variables or re.fullmatch(r"row(s_\d+_\d+)?|levels_\d+|.*_axis_\d+", name):
            name += "_"
        variables[name] = variable
        return name

    spans = [*table.columns.items(), *([(None, table.index)] if table.index else [])]
    for position, (name, span) in enumerate(spans):
        source = "data" if name in table.handed else "model" if name in table.assumed else "batches"
        attrs: dict[str, Any] = {"column": json.dumps(name), "position": position}
        attrs |= {"first_row": span.first, "source": source}
        if isinstance(span.dtype, pd.CategoricalDtype):
            levels = Variable(f"levels_{position}", as_stored(span.dtype.categories))
            attrs |= {
                "categories": put(f"{name}_levels", levels),
                "ordered": int(bool(span.dtype.ordered)),
            }
        elif span.dtype is not None:
            attrs["time_zone"] = getattr(
                span.dtype.tz, "key", getattr(span.dtype.tz, "zone", "UTC")
            )
        if span.kinds:
            attrs["kinds"] = json.dumps(sorted(span.kinds))
        if name is None and table.index_name:
            attrs["index_name"] = json.dumps(table.index_name)
        whole = (span.first, span.stop) == (0, table.count)
        dim = "row" if whole else f"rows_{span.first}_{span.stop}"
        put("index" if name is None else name, Variable(dim, span.column.values, attrs))
    return variables


def unpack(variables: dict[str, Variable]) -> Table:
    """Without its outcomes."""
    spans, sources, index_name = {}, {}, None
    columns = (x for x in variables.values() if "column" in x.attrs)
    for _, values, attrs in sorted(columns, key=lambda x: x.attrs["position"]):
        name, dtype = json.loads(attrs["column"]), None
        index_name = json.loads(attrs["index_name"]) if "index_name" in attrs else index_name
        if "categories" in attrs:
            dtype = pd.CategoricalDtype(
                variables[attrs["categories"]].values, bool(attrs["ordered"])
            )
        elif "time_zone" in attrs:
            dtype = pd.DatetimeTZDtype(tz=attrs["time_zone"])
        kinds = frozenset(json.loads(attrs.get("kinds", "[]")))
        spans[name] = Span(attrs["first_row"], Column.of(values), dtype, kinds)
        sources[name] = attrs["source"]
    index = spans.pop(None, None)
    handed, assumed = (frozenset(n for n in spans if sources[n] == x) for x in ("data", "model"))
    return Table(Store(), spans, index, handed, assumed, index_name)
