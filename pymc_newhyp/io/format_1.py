"""Read a file of format 1 as the contents of format 2. This is frozen, as are those files.

Format 1 is a JSON `manifest` of nested records, whose arrays are stretches of the variables
`float64` and `int64`. It has no table, so that is put together from the hypotheses' containers.
"""

import hashlib
import json
import math
from collections import defaultdict
from typing import Any

import numpy as np

from pymc_newhyp.io.netcdf import Groups, Variable
from pymc_newhyp.io.schema import Records


def checksum(groups: Groups) -> str:
    return hashlib.sha256(
        b"".join(x.values.data for _, x in sorted(groups[""].items()))
    ).hexdigest()


def read(groups: Groups) -> tuple[dict[str, Any], Records, Groups]:
    """The attributes, the records, and the groups `table` and `history`."""
    pools = {name: variable.values for name, variable in groups[""].items()}

    def restored(value: dict[str, Any]) -> Any:
        match value:
            case {"type": "array", "variable": pool, "start": start, "shape": shape}:
                flat = pools[pool][start : start + math.prod(shape)]
                return flat.astype(value["dtype"]).reshape(shape, order=value["order"])
            case {"type": "text", "labels": labels, "codes": codes}:
                return np.array(labels, object)[codes]
            case {"type": "mapping", "items": items} | {"type": "Store", "rows": items}:
                return items
        return value

    # A user's column may be called "type", but its value is then an array.
    hook = lambda value: restored(value) if isinstance(value.get("type"), str) else value  # noqa: E731
    saved = json.loads(pools["manifest"].tobytes(), object_hook=hook)
    state, records = saved["state"], defaultdict[str, list[dict[str, Any]]](list)
    settings, count = state["settings"], state["seen"]["count"]
    attrs = {name: settings[name] for name in ("forgetting", "draws", "tolerance", "weights_given")}
    attrs |= {"random_seed": str(settings["seed"]), "step": state["step"], "rows": count}
    attrs["log_mean_prior"] = state.get("log_mean_prior", math.nan)
    records["outcomes"] = [outcome | {"named": False} for outcome in state["outcomes"]]
    records["containers"] = _containers(-1, -1, state["seen"])
    history, columns = state["records"]["columns"], dict[str, np.ndarray]()
    for position, member in enumerate(state["members"]):
        fingerprint = saved["fingerprints"][position]
        _add_hypothesis(records, position, member, float(state["log_weights"][position]))
        parts = {"near": fingerprint["near"], "far": fingerprint["far"]} | fingerprint["parts"]
        for part, value in parts.items():
            text, array = (value, None) if isinstance(value, str) else ("", value)
            records["fingerprints"] += [
                {"hypothesis": position, "part": part, "text": text, "array": array}
            ]
        if parts["prepares"] == "not given" and not (member["clash"] or member["ruled_out"]):
            own = member["posterior"]["store"]["columns"]
            columns |= {name: x for name, x in own.items() if len(x) > len(columns.get(name, ()))}
    source = "batches" if "update" in history["event"] else "model"
    table = {
        name: Variable(
            "",
            x,
            {
                "column": json.dumps(name),
                "position": i,
                "first_row": count - len(x),
                "source": source,
            },
        )
        for i, (name, x) in enumerate(columns.items())
    }
    return (
        attrs,
        records,
        {"table": table, "history": {n: Variable("", x) for n, x in history.items()}},
    )


def _add_hypothesis(records: Records, position: int, member: Any, log_weight: float) -> None:
    posterior, tilt, owner = (
        member["posterior"],
        member["posterior"]["tilt"],
        {"hypothesis": position},
    )
    same = ("name", "origin", "entry_step", "entry_weight", "log_prior", "ruled_out")
    reading = {
        "sources": {},
        "confirmed": [],
        "mismatch": member["clash"],
        "borrowed": member["borrowed"],
        "copied": [],
    }
    records["hypotheses"].append(
        {name: member[name] for name in same}
        | {"log_weight": log_weight, "reading": reading, "rows": posterior["store"]["count"]}
        | {"rows_unscored": posterior["rows_unscored"], "design_rows": tilt["design_rows"]}
        | {"past": {"rows": 0, "lacking": [], "reason": ""}}
        | {"left_out": tilt["left_out"], "baseline_se": member.get("baseline_se", 0.0)}
    )
    errors = [*tilt.get("errors", ()), *np.zeros(len(tilt["strengths"]))]
    priors = (
        tilt["strengths"],
        tilt["shares"],
        errors,
        posterior["log_normalisers"],
        posterior["normaliser_errors"],
    )
    names = "strength", "share", "tilt_se", "log_normaliser", "log_normaliser_se"
    records["priors"] += [
        owner | dict(zip(names, x, strict=True)) for x in zip(*priors, strict=False)
    ]
    records["containers"] += _containers(position, -1, posterior["store"])
    for term, block in enumerate(tilt["blocks"]):
        records["tilts"].append(
            owner
            | {"power": block["power"], "row_weights": block["weights"]}
            | {"source": "forecast", "rows": block["rows"]["count"], "unknown": None}
        )
        records["containers"] += _containers(position, term, block["rows"])
    for stage, fits in (("posterior", posterior["fits"]), ("prior", posterior["prior_fits"])):
        records["fits"] += [
            owner | {"component": i, "stage": stage} | _fit(x) for i, x in enumerate(fits) if x
        ]


def _containers(hypothesis: int, term: int, rows: Any) -> list[dict[str, Any]]:
    where = {"hypothesis": hypothesis, "term": term, "in_table": None}
    return [where | {"name": name, "array": values} for name, values in rows["columns"].items()]


def _fit(fit: Any) -> dict[str, Any]:
    route = "unknown" if fit["looked_at"] else "prior draws" if fit["points"].size else "exact"
    return {
        "draws": fit["points"],
        "log_weights": fit["log_weights"],
        "watched": fit.get("scouts", np.empty((0, 0))),
        "watch_gaps": fit.get("scout_gaps", np.empty(0)),
        "watch_margins": fit.get("scout_margins", np.empty(0)),
        "diagnostics": {
            "route": route,
            "reason": "its file does not say",
            "drawn_by": route,
            "chains": fit["chains"],
            "base_se": fit["base_error"],
            "first_effective_size": fit["fresh_size"],
            "rows_at_search": fit["looked_at"],
            "multimodal": fit["rough"],
            "modes": fit.get("modes", 1),
        },
    }
