"""Named groups of arrays as a netCDF-4 file with a checksum.

This goes through h5py, as xarray takes ten times as long over many small variables.
"""

import hashlib
import io
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pymc_newhyp.errors import NewhypError

# HDF5 cannot hold the character NUL. The escape by itself is a missing text.
ESCAPE = b"\x1b"
UNITS = {
    "D": "days",
    "s": "seconds",
    "ms": "milliseconds",
    "us": "microseconds",
    "ns": "nanoseconds",
}
WHOLE_FILE = "Pass a whole file that `Ensemble.save` wrote."


class Variable(NamedTuple):
    """Numbers, dates, or text with None where it is missing. `dim` names the first axis."""

    dim: str
    values: np.ndarray
    attrs: Mapping[str, Any] = {}


type Groups = dict[str, dict[str, Variable]]


def encode(attrs: Mapping[str, Any], groups: Groups) -> memoryview:
    """In memory, because HDF5 does not recover from a write that fails."""
    import h5py

    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        for path, variables in groups.items():
            group, scales = file.create_group(path), dict[str, Any]()
            for name, (dim, values, own) in variables.items():
                data, encoding = _encoded(values)
                dataset = group.create_dataset(name, data=data)
                if own or encoding:
                    dataset.attrs.update({**own, **encoding})
                for axis, length in enumerate(values.shape):
                    key = f"{name}_axis_{axis}" if axis else dim
                    if key not in scales:
                        scales[key] = group.create_dataset(key, (length,), "f4")
                        scales[key].make_scale(
                            f"This is a netCDF dimension but not a netCDF variable.{length:10}"
                        )
                    h5py.h5ds.attach_scale(dataset.id, scales[key].id, axis)
        file.attrs.update(attrs, sha256=checksum(attrs, groups))
    return buffer.getbuffer()


def decode(path: Path) -> tuple[dict[str, Any], Groups]:
    """The attributes and groups of a file. Variables at its root are in the group ""."""
    import h5py

    def variables(group: Any) -> dict[str, Variable]:
        found = {}
        for name, dataset in group.items():
            if isinstance(dataset, h5py.Dataset) and not dataset.is_scale:
                own = {k: _plain(dataset.attrs[k]) for k in dataset.attrs if k.islower()}
                found[name] = Variable("", _decoded(dataset[:], own), own)
        return found

    try:
        content = io.BytesIO(path.read_bytes())
    except OSError as error:
        raise NewhypError(
            f"Could not read {str(path)!r}: {error.strerror}. {WHOLE_FILE}"
        ) from error
    try:
        with h5py.File(content, "r") as file:
            groups = {name: x for name, x in file.items() if isinstance(x, h5py.Group)} | {"": file}
            attrs = {name: _plain(value) for name, value in file.attrs.items()}
            return attrs, {name: variables(group) for name, group in groups.items()}
    except Exception as error:  # HDF5 reports damage through many types of exception
        raise NewhypError(
            f"{str(path)!r} is cut off, damaged or not a netCDF-4 file. {WHOLE_FILE}"
        ) from error


def checksum(attrs: Mapping[str, Any], groups: Groups) -> str:
    digest = hashlib.sha256(
        _as_json({k: v for k, v in attrs.items() if k.islower() and k != "sha256"})
    )
    for path, variables in sorted(groups.items()):
        for name, (_, values, own) in sorted(variables.items()):
            digest.update(_as_json([path, name, values.shape, own]))
            text = values.dtype == object
            digest.update(_as_json(values.tolist()) if text else values.ravel().view(np.uint8).data)
    return digest.hexdigest()


def _as_json(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True).encode()


def _plain(value: Any) -> Any:
    value = np.asarray(value).item() if np.size(value) == 1 else value
    return value.decode() if isinstance(value, bytes) else value


def _encoded(values: np.ndarray) -> tuple[np.ndarray, dict[str, str]]:
    """As types that netCDF has, with the attributes by which xarray restores the others."""
    import h5py

    if values.dtype.kind in "Mm":
        units = UNITS.get(np.datetime_data(values.dtype)[0], "") + " since 1970-01-01" * (
            values.dtype.kind == "M"
        )
        return values.view("int64"), {"units": units, "numpy_dtype": values.dtype.name}
    if values.dtype == bool:
        return values.view("int8"), {"dtype": "bool"}
    if values.dtype != object:
        return values, {}
    texts = values.ravel().tolist()
    raw = {x: x.encode(errors="surrogatepass") for x in set(texts) - {None}}
    escaped = {
        x: y.replace(ESCAPE, ESCAPE + b"1").replace(b"\0", ESCAPE + b"0") for x, y in raw.items()
    }
    return np.array([escaped.get(x, ESCAPE) for x in texts], h5py.string_dtype()).reshape(
        values.shape
    ), {}


def _decoded(values: np.ndarray, attrs: dict[str, Any]) -> np.ndarray:
    """Takes the attributes of the encoding out of `attrs`."""
    attrs.pop("units", None)
    if dtype := attrs.pop("numpy_dtype", None) or attrs.pop("dtype", None):
        return values.view(dtype)
    if values.dtype != object:
        return values
    texts = values.ravel().tolist()
    raw = {x: x.replace(ESCAPE + b"0", b"\0").replace(ESCAPE + b"1", ESCAPE) for x in set(texts)}
    plain = {x: y.decode(errors="surrogatepass") for x, y in raw.items() if x != ESCAPE}
    return np.array([plain.get(x) for x in texts], object).reshape(values.shape)
