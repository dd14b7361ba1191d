"""Save an ensemble's state as one netCDF file, and load it back.

The file has a flat variable of floats, one of integers, and a JSON `manifest`: the state as nested
records, in which each array is a stretch of one of those variables. It holds no code.
"""

import hashlib
import io
import json
import math
from collections.abc import Mapping
from dataclasses import fields, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pymc_newhyp import migration
from pymc_newhyp.errors import NewhypError, about
from pymc_newhyp.files import read_path, write_atomically
from pymc_newhyp.fingerprint import Fingerprint
from pymc_newhyp.hypothesis import Bound
from pymc_newhyp.inference.fit import Fit
from pymc_newhyp.models.structure import Outcome
from pymc_newhyp.posterior import Posterior, Tilt
from pymc_newhyp.rows import Block, Rows, Store
from pymc_newhyp.state import Member, Settings, State
from pymc_newhyp.work import one_thread

FORMAT = "pymc-newhyp ensemble"
FORMAT_VERSION = 1
VARIABLES = ("float64", "int64", "manifest")
RECORDS: dict[str, Any] = {
    record.__name__: record
    for record in (State, Settings, Outcome, Member, Posterior, Tilt, Fit, Block, Rows, Fingerprint)
}
# Fields that come from the models, or are worked out again.
NOT_SAVED = {"bound", "density", "known_ledger"}


def save(state: State, path: Any) -> None:
    path, packer = read_path(path), _Packer()
    with one_thread():
        fingerprints = [
            Fingerprint.of(member.bound, member.posterior, state.settings.rng(state.step, 14))
            for member in state.members
        ]
    manifest = json.dumps(packer.pack({"state": state, "fingerprints": fingerprints}))
    pools = {dtype: np.concatenate(parts) for dtype, parts in packer.pools.items()}
    pools["manifest"] = np.frombuffer(manifest.encode(), np.uint8)
    write_atomically(path, _as_netcdf(pools))


def _as_netcdf(pools: Mapping[str, np.ndarray]) -> memoryview:
    """In memory, because HDF5 does not recover from a write that fails."""
    import h5netcdf

    buffer = io.BytesIO()
    with h5netcdf.File(buffer, "w") as file:
        file.attrs.update(
            format=FORMAT,
            format_version=FORMAT_VERSION,
            written_by=f"pymc-newhyp {version('pymc-newhyp')}",
            sha256=_checksum(pools),
        )
        for name, values in pools.items():
            file.dimensions[f"{name}_index"] = len(values)
            file.create_variable(name, (f"{name}_index",), data=values)
    return buffer.getbuffer()


def load(path: Any, models: Any) -> State:
    pools = _read_pools(read_path(path))
    saved = _Unpacker(pools).unpack(json.loads(pools["manifest"].tobytes()))
    state = saved["state"]
    given = models if isinstance(models, Mapping) else {}
    if missing := [name for name in state.names if name not in given]:
        raise NewhypError(
            f"`models` lacks {missing}. Models are code, so the file does not hold them. Pass a "
            f"mapping from each of {state.names} to its model, as it was first given."
        )
    older = migration.is_needed(state)
    members = [
        _with_model(member, given[member.name], fingerprint, older)
        for member, fingerprint in zip(state.members, saved["fingerprints"], strict=True)
    ]
    state = replace(state, members=tuple(members))
    with one_thread():
        return migration.migrate(state) if older else state


def _with_model(member: Member, model: Any, fingerprint: Fingerprint, older: bool) -> Member:
    with one_thread(), about(member.name):
        bound = Bound(model)
        if older and migration.was_misread(bound):
            fingerprint.check_rows(bound)
        else:
            fingerprint.check(bound, member.posterior, moderate_only=older)
    if member.posterior.tilt.blocks:
        bound.snapshot()
    return replace(member, bound=bound, posterior=replace(member.posterior, density=bound.density))


def _checksum(pools: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name in sorted(pools):
        digest.update(pools[name].data)
    return digest.hexdigest()


def _read_pools(path: Path) -> dict[str, np.ndarray]:
    import h5netcdf

    name, fix = repr(str(path)), "Pass a whole file that `Ensemble.save` wrote."
    try:
        content = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise NewhypError(f"Could not read {name}: {error.strerror}. {fix}") from error
    try:
        with h5netcdf.File(content, "r", phony_dims="sort") as file:
            attrs = dict(file.attrs)
            pools = {pool: file[pool][:] for pool in VARIABLES if pool in file.variables}
    except Exception as error:  # HDF5 reports damage through many types of exception
        raise NewhypError(f"{name} is cut off, damaged or not a netCDF-4 file. {fix}") from error
    if str(attrs.get("format")) != FORMAT:
        raise NewhypError(f"{name} is a netCDF file, but not a saved ensemble. {fix}")
    if attrs.get("format_version", 0) > FORMAT_VERSION:
        raise NewhypError(
            f"{name} has format version {attrs['format_version']}, which is newer than the "
            f"{FORMAT_VERSION} that this pymc-newhyp reads. Upgrade pymc-newhyp."
        )
    if _checksum(pools) != attrs.get("sha256"):
        raise NewhypError(f"{name} is damaged: its checksum does not match. {fix}")
    return pools


class _Packer:
    """Turns records into JSON, and collects their arrays, each distinct one once."""

    def __init__(self) -> None:
        self.pools: dict[str, list[np.ndarray]] = {}
        self._sizes: dict[str, int] = {}
        self._starts: dict[tuple[str, bytes], int] = {}

    def pack(self, value: Any) -> Any:
        kind = type(value).__name__
        if kind in RECORDS:
            return {"type": kind} | {
                field.name: None
                if field.name in NOT_SAVED
                else self.pack(getattr(value, field.name))
                for field in fields(value)
            }
        match value:
            case Store():
                return {"type": "Store", "rows": self.pack(value.rows)}
            case np.ndarray() if value.dtype == object:
                codes, labels = pd.factorize(value)
                return {"type": "text", "labels": list(labels), "codes": self.pack(codes)}
            case np.ndarray():
                return self._array(value)
            case np.generic():
                return value.item()
            case Mapping():
                return {"type": "mapping", "items": {k: self.pack(v) for k, v in value.items()}}
            case tuple() | list():
                return [self.pack(item) for item in value]
        return value

    def _array(self, values: np.ndarray) -> dict[str, Any]:
        # The order in memory decides the order of sums, and so the last digits of a resumed run.
        order: Any = "F" if np.isfortran(values) else "C"
        pool = "float64" if values.dtype.kind == "f" else "int64"
        flat = values.ravel(order).astype(pool, copy=False)
        key = pool, hashlib.sha256(flat.data).digest()
        if key not in self._starts:
            self._starts[key] = start = self._sizes.get(pool, 0)
            self._sizes[pool] = start + flat.size
            self.pools.setdefault(pool, []).append(flat)
        where = {"variable": pool, "start": self._starts[key], "shape": values.shape}
        return {"type": "array", **where, "order": order, "dtype": values.dtype.name}


class _Unpacker:
    def __init__(self, pools: Mapping[str, np.ndarray]) -> None:
        self._pools = pools
        self._shared: dict[int, Store] = {}

    def unpack(self, value: Any) -> Any:
        match value:
            case list():
                return tuple(self.unpack(item) for item in value)
            case {"type": "array", "variable": pool, "start": start, "shape": shape}:
                flat = self._pools[pool][start : start + math.prod(shape)]
                return flat.astype(value["dtype"]).reshape(shape, order=value["order"])
            case {"type": "text", "labels": labels, "codes": codes}:
                return np.array(labels, object)[self.unpack(codes)]
            case {"type": "mapping", "items": items}:
                return {key: self.unpack(item) for key, item in items.items()}
            case {"type": "Store", "rows": rows}:
                return self._store(self.unpack(rows))
            case {"type": kind}:
                # A field that is newer than the file takes its default.
                names = [field.name for field in fields(RECORDS[kind]) if field.name in value]
                return RECORDS[kind](**{name: self.unpack(value[name]) for name in names})
        return value

    def _store(self, rows: Rows) -> Store:
        """Equal columns share their memory, as they did before saving."""
        shared = self._shared.get(rows.count, Store())
        store = Store.of(rows, [shared])
        self._shared[rows.count] = Store({**shared.buffers, **store.buffers})
        return store
