"""Save an ensemble's state in the terms of `schema`, and load it back. The file holds no code."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from pymc_newhyp import hypothesis
from pymc_newhyp.algorithm.state import Member, Settings, State
from pymc_newhyp.data.rows import Column, Rows, Store
from pymc_newhyp.data.table import Table
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.inference.posterior import Past, Posterior, Tilt
from pymc_newhyp.io import fingerprint, format_1, functions, migration, netcdf, schema, tilt_terms
from pymc_newhyp.io import table as table_group
from pymc_newhyp.io.files import read_path, write_atomically
from pymc_newhyp.io.netcdf import WHOLE_FILE, Groups, Variable
from pymc_newhyp.io.schema import Records
from pymc_newhyp.model.layout import Outcome
from pymc_newhyp.model.reader import Reader
from pymc_newhyp.parallel import one_thread
from pymc_newhyp.streams import Stream


def _names(same: str, **others: str) -> dict[str, str]:
    """From the file's names to the code's. A field that is renamed moves among the `others`."""
    return {name: name for name in same.split()} | others


SETTINGS = _names("forgetting draws tolerance")
OUTCOME = _names("name column discrete named")
MEMBER = _names("name origin entry_step entry_weight log_prior ruled_out baseline_se")
DRAWS = _names("log_weights watched watch_gaps watch_margins", draws="points")
DIAGNOSTICS = _names(
    "route reason drawn_by chains multimodal modes",
    base_se="base_error",
    first_effective_size="fresh_size",
    rows_at_search="searched_at",
)
PAST = _names("rows lacking reason")
COMPONENT = "strength", "share", "tilt_se", "log_normaliser", "log_normaliser_se"


def _record(thing: Any, names: Mapping[str, str]) -> dict[str, Any]:
    values = {saved: getattr(thing, own) for saved, own in names.items()}
    return {name: x.item() if isinstance(x, np.generic) else x for name, x in values.items()}


def _fields(record: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    return {own: record[saved] for saved, own in names.items()}


def save(state: State, path: Any) -> None:
    path, settings, records = read_path(path), state.settings, defaultdict[str, list[Any]](list)
    records["outcomes"] = [_record(outcome, OUTCOME) for outcome in state.outcomes]
    records["containers"] = _containers(state.table, -1, state.table.outcomes)
    for position in range(len(state.members)):
        for group, own in _hypothesis_records(state, position).items():
            records[group] += [{"hypothesis": position} | record for record in own]
    history = {name: Variable("entry", state.records.rows.columns[name]) for name in schema.HISTORY}
    attrs = _record(settings, SETTINGS) | {
        "format": schema.FORMAT,
        "format_version": schema.VERSION,
        "written_by": f"pymc-newhyp {version('pymc-newhyp')}",
        "random_seed": str(settings.seed),
        "weights_given": int(settings.weights_given),
        "log_mean_prior": state.log_mean_prior,
        "step": state.step,
        "rows": state.table.count,
    }
    groups = {"table": table_group.pack(state.table), "history": history} | schema.pack(records)
    for position, member in enumerate(state.members):
        if (source := member.reader.function) and source.lead:
            groups[f"filled_{position}"] = table_group.pack(source.lead)
    write_atomically(path, netcdf.encode(attrs, groups))


def _hypothesis_records(state: State, position: int) -> Records:
    member = state.members[position]
    reader, posterior, tilt = member.reader, member.posterior, member.posterior.tilt
    reading: dict[str, Any] = {"sources": reader.sources, "confirmed": sorted(reader.confirmed)}
    reading |= {"mismatch": reader.mismatch}
    reading |= {"function": functions.record(reader.function)} if reader.function else {}
    facts = _record(member, MEMBER) | {
        "log_weight": state.log_weights[position],
        "rows": posterior.store.count,
        "rows_unscored": posterior.rows_unscored,
        "design_rows": tilt.design_rows,
        "left_out": tilt.left_out,
        "parameters": member.model.layout.coordinates,
        "reading": reading | {"borrowed": member.borrowed, "copied": member.copied},
        "past": _record(tilt.past, PAST),
    }
    errors = tilt.errors if len(tilt.errors) else np.zeros(len(tilt.shares))
    components = (
        tilt.strengths,
        tilt.shares,
        errors,
        posterior.log_normalisers,
        posterior.normaliser_errors,
    )
    terms = tilt_terms.pack(tilt)
    with one_thread():
        parts = fingerprint.take(
            reader, posterior, state.settings.rng(state.step, Stream.FINGERPRINT)
        )
    return {
        "hypotheses": [facts],
        "priors": [dict(zip(COMPONENT, x, strict=True)) for x in zip(*components, strict=True)],
        **terms,
        "containers": _containers(state.table, position, posterior.store) + terms["containers"],
        "fits": [
            {"component": i, "stage": stage, "diagnostics": _record(fit, DIAGNOSTICS)}
            | _record(fit, DRAWS)
            for stage, fits in (("posterior", posterior.fits), ("prior", posterior.prior_fits))
            for i, fit in enumerate(fits)
            if fit
        ],
        "fingerprints": [
            {"part": part}
            | ({"text": x, "array": None} if isinstance(x, str) else {"text": "", "array": x})
            for part, x in parts.items()
        ],
    }


def _containers(table: Table, position: int, store: Store) -> list[dict[str, Any]]:
    """A container that is a stretch of one of the table's columns only points there."""
    owners, found = {span.column.buffer: name for name, span in table.columns.items()}, []
    for name, column in store.columns.items():
        where: dict[str, Any] = {"in_table": None, "array": column.values}
        if (owner := owners.get(column.buffer)) is not None:
            first, whole, *_ = table.columns[owner]
            if whole.start <= column.start and column.stop <= whole.stop:
                stretch = {"column": owner, "first_row": first + column.start - whole.start}
                where = {"in_table": stretch, "array": None}
        found.append({"hypothesis": position, "term": -1, "name": name} | where)
    return found


def load(path: Any, models: Any) -> State:
    attrs, records, groups = _contents(read_path(path))
    names = [record["name"] for record in records["hypotheses"]]
    given = models if isinstance(models, Mapping) else {}
    if missing := [name for name in names if name not in given]:
        raise NewhypError(
            f"`models` lacks {missing}. Models are code, so the file does not hold them. Pass a "
            f"mapping from each of {names} to its model, as it was first given."
        )
    owned: dict[int, Records] = defaultdict(lambda: defaultdict(list))
    for group in ("priors", "tilts", "unknown_inputs", "containers", "fits", "fingerprints"):
        for record in records.get(group, ()):
            owned[record["hypothesis"]][group].append(record)
    table = table_group.unpack(groups["table"])
    memory = {name: span.column for name, span in table.columns.items()}
    table = replace(table, outcomes=_store(table, owned[-1], attrs["rows"], memory))
    members, older = [], bool(np.isnan(attrs["log_mean_prior"]))
    for position, record in enumerate(records["hypotheses"]):
        store = _store(table, owned[position], record["rows"], memory)
        with one_thread(), about(record["name"]):
            model, facts = given[record["name"]], record["reading"].get("function")
            if facts or hypothesis.is_function(model):
                reader = functions.resumed(model, facts, table, groups.get(f"filled_{position}"))
                table = replace(table, handed=table.handed.union(facts["columns"]))
            else:
                reader = hypothesis.read(model)
            members.append(_member(record, owned[position], store, reader, older))
    settings = _fields(attrs, SETTINGS) | {"weights_given": bool(attrs["weights_given"])}
    history = {name: groups["history"][name].values for name in schema.HISTORY}
    state = State(
        Settings(seed=int(attrs["random_seed"]), **settings),
        tuple(Outcome(**_fields(record, OUTCOME)) for record in records["outcomes"]),
        tuple(members),
        np.array([record["log_weight"] for record in records["hypotheses"]]),
        table,
        Store().extended(Rows(history, len(history["step"]))),
        attrs["step"],
        attrs["log_mean_prior"],
    )
    with one_thread():
        return migration.migrate(state) if older else state


def _contents(path: Path) -> tuple[dict[str, Any], Records, Groups]:
    (attrs, groups), name = netcdf.decode(path), repr(str(path))
    if str(attrs.get("format")) != schema.FORMAT:
        raise NewhypError(f"{name} is a netCDF file, but not a saved ensemble. {WHOLE_FILE}")
    if (number := attrs.get("format_version", 0)) > schema.VERSION:
        raise NewhypError(
            f"{name} has format version {number}, which is newer than the {schema.VERSION} that "
            "this pymc-newhyp reads. Upgrade pymc-newhyp."
        )
    found = format_1.checksum(groups) if number == 1 else netcdf.checksum(attrs, groups)
    if found != attrs.get("sha256"):
        raise NewhypError(f"{name} is damaged: its checksum does not match. {WHOLE_FILE}")
    return format_1.read(groups) if number == 1 else (attrs, schema.unpack(groups), groups)


def _store(table: Table, own: Records, count: int, memory: dict[str, Column]) -> Store:
    """Equal columns share their `memory`, as they did before saving."""
    columns = {}
    for record in (x for x in own["containers"] if x["term"] < 0):
        name = record["name"]
        if stretch := record["in_table"]:
            first, whole, *_ = table.columns[stretch["column"]]
            start = whole.start + stretch["first_row"] - first
            columns[name] = Column(whole.buffer, start, start + count)
        else:
            columns[name] = memory[name] = Column.of(record["array"], memory.get(name))
    return Store(columns, count)


def _member(
    record: Mapping[str, Any], own: Records, store: Store, reader: Reader, older: bool
) -> Member:
    reading = record["reading"]
    strengths, shares, errors, *normalisers = (
        np.array([x[n] for x in own["priors"]]) for n in COMPONENT
    )
    blocks, inherited = (tilt_terms.unpack(own, source) for source in ("forecast", "past"))
    facts = record["past"]
    past = Past(inherited, tuple(facts["lacking"]), facts["reason"])
    tilt = Tilt(blocks, strengths, shares, record["design_rows"], record["left_out"], errors, past)
    fits = {
        (x["stage"], x["component"]): Fit(
            **_fields(x, DRAWS), **_fields(x["diagnostics"], DIAGNOSTICS)
        )
        for x in own["fits"]
    }
    posterior = Posterior(
        reader.model,
        tilt,
        store,
        tuple(fits.get(("posterior", component)) for component in range(len(shares))),
        normalisers[0],
        normalisers[1],
        tuple(fit for (stage, _), fit in fits.items() if stage == "prior"),
        record["rows_unscored"],
    )
    saved = {
        x["part"]: x["text"] if x["array"] is None else x["array"] for x in own["fingerprints"]
    }
    fingerprint.check(
        saved, reader, None if older and migration.was_misread(reader.model) else posterior, older
    )
    known = {"sources": reading["sources"], "confirmed": frozenset(reading["confirmed"])}
    reader = replace(
        reader.snapshot() if tilt.changes_prior else reader, mismatch=reading["mismatch"], **known
    )
    taken: dict[str, Any] = {name: tuple(reading[name]) for name in ("borrowed", "copied")}
    return Member(reader=reader, posterior=posterior, **taken, **_fields(record, MEMBER))
