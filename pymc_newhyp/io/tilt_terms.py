"""The terms of a newcomer's prior, from the forecast and from the past, as the file's records."""

from pymc_newhyp.data.rows import Block, Rows, Unknown
from pymc_newhyp.inference.posterior import Tilt
from pymc_newhyp.io.schema import Records


def pack(tilt: Tilt) -> Records:
    records: Records = {"tilts": [], "containers": [], "unknown_inputs": []}
    terms = [("forecast", x) for x in tilt.blocks] + [("past", x) for x in tilt.past.blocks]
    for term, (source, block) in enumerate(terms):
        rows, unknown = block.rows, block.unknown
        records["tilts"].append(
            {
                "source": source,
                "rows": rows.count,
                "power": block.power,
                "row_weights": block.weights,
            }
            | {
                "unknown": unknown
                and {"levels": unknown.levels, "df": unknown.df, "rule": unknown.rule}
            }
        )
        records["containers"] += [
            {"term": term, "name": name, "in_table": None, "array": values}
            for name, values in rows.columns.items()
        ]
        if unknown:
            errors = {"features": unknown.features, "ratios": unknown.ratios}
            parts = {"loadings": unknown.loadings, "bounds": unknown.bounds, "error": errors}
            records["unknown_inputs"] += [
                {"term": term, "part": part, "name": name, "array": values}
                for part, arrays in parts.items()
                for name, values in arrays.items()
            ]
    return records


def unpack(own: Records, source: str) -> tuple[Block, ...]:
    """One hypothesis's terms from that `source`."""
    blocks = []
    for term, record in enumerate(own["tilts"]):
        if record["source"] != source:
            continue
        columns = {x["name"]: x["array"] for x in own["containers"] if x["term"] == term}
        entries = [x for x in own["unknown_inputs"] if x["term"] == term]
        loadings, bounds, error = (
            {x["name"]: x["array"] for x in entries if x["part"] == part}
            for part in ("loadings", "bounds", "error")
        )
        facts = record["unknown"]
        unknown = facts and Unknown(
            facts["levels"],
            loadings,
            bounds,
            error["features"],
            error["ratios"],
            facts["df"],
            facts["rule"],
        )
        rows = Rows(columns, record["rows"])
        blocks.append(Block(rows, record["row_weights"], record["power"], unknown))
    return tuple(blocks)
