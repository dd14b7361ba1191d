"""Tell whether a model is the one that was saved, by what it computes.

Graphs and source code differ between library versions. Densities at given points do not.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from pymc_newhyp.data.batch import Batch
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.inference.posterior import Posterior
from pymc_newhyp.model.reader import Reader

POINTS = 4
STRETCHES = 16
# Far from the posterior, versions may differ in where a density underflows.
FLOOR = -30.0
# On the unconstrained scale. Further out, version 0.1.0 rounded some densities.
MODERATE = 12.0
PARTS = {
    "parameters": "its free variables (names, shapes or order) are",
    "columns": "the columns that it reads are",
    "outcomes": "its observed variables are",
    "labels": "the labels of its coords or outcomes are",
    "prepares": "its use of `prepare` is",
    "held": "the rows that it holds are",
    "prepared": "the way it prepares rows is",
    "coordinates": "a transform or a bound of its free variables is",
    "natural": "a transform or a bound of its free variables is",
    "prior": "its prior is",
    "likelihood": "its likelihood is",
}


def take(reader: Reader, posterior: Posterior, rng: np.random.Generator) -> dict[str, Any]:
    """Points `near` its posterior and `far` out in its prior, and each of `PARTS`."""
    far = reader.model.prior.draw(POINTS, rng)
    near = posterior.resampled(POINTS, rng) if any(posterior.fits) else far[:0]
    return {"near": near, "far": far} | dict(_parts(reader, posterior, near, far))


def check(
    saved: Mapping[str, Any], reader: Reader, posterior: Posterior | None, older: bool
) -> None:
    """Without a `posterior`, only what does not depend on the parameters.

    In an `older` file, points at which a density may have lost its digits do not count.
    """
    near, far, prior = saved["near"], saved["far"], reader.model.prior
    for part, found in _parts(reader, posterior, near, far) if posterior else _row_parts(reader):
        then = saved[part]
        if older and part in ("prior", "likelihood") and then.shape == found.shape:
            points = np.vstack([near, far])
            counted = (np.arange(len(points)) < len(near)) | (part == "prior")
            for parameter in (p for p in prior.parameters if p.transform is not None):
                where = reader.model.layout.slices[parameter.name]
                counted &= (np.abs(points[:, where]) < MODERATE).all(axis=1)
            then, found = (x.reshape(-1, len(points))[:, counted] for x in (then, found))
        if not _same(then, found):
            short = isinstance(then, str) and len(then) + len(found) < 400
            detail = f" (then {then}; now {found})" if short else ""
            raise NewhypError(
                f"{PARTS[part]} not as when it was saved{detail}. Pass the model as it was "
                "first given. To change it, `add` the new version after loading."
            )


def _row_parts(reader: Reader) -> Iterator[tuple[str, Any]]:
    model = reader.model
    columns = sorted(model.columns.items())
    yield "columns", _listed(f"{name}{list(spec.row_shape) or ''}" for name, spec in columns)
    yield "outcomes", _listed(sorted(outcome.name for outcome in model.outcomes))
    dims = {dim for name in model.layout.slices for dim in model.dims.get(name, ())}
    labels = {dim: x for dim, x in model.coords.items() if dim in dims} | dict(reader.levels)
    yield "labels", _listed(f"{name}: {_listed(labels[name])}" for name in sorted(labels))
    yield "prepares", "not given" if reader.is_plain else "given"
    yield "held", _digest(_held(reader))
    yield "prepared", _prepared(reader)


def _parts(
    reader: Reader, posterior: Posterior, near: np.ndarray, far: np.ndarray
) -> Iterator[tuple[str, Any]]:
    """Each part can be computed if those before it are as saved."""
    model, prior = reader.model, reader.model.prior
    yield "parameters", _listed(f"{p.name}{list(p.shape) or ''}" for p in prior.parameters)
    yield from _row_parts(reader)
    yield "coordinates", f"{prior.size} free coordinates"
    points = np.vstack([near, far])
    yield "natural", prior.flatten(prior.to_natural(points), len(points))
    yield "prior", prior.log_density(points)
    sums = []
    blocks = *posterior.tilt.blocks, *posterior.tilt.past.blocks
    for rows in [_held(reader), posterior.store.rows, *(block.rows for block in blocks)]:
        values = model.pointwise(points, rows)
        values[len(near) :] = values[len(near) :].clip(FLOOR)
        sums.append(_sums(values.T))
    yield "likelihood", np.concatenate(sums)


def _held(reader: Reader) -> Rows:
    """A function's model may have been read from fewer rows than it has now."""
    return (reader.function and reader.function.rows) or reader.model.held


def _listed(items: Any) -> str:
    return ", ".join(map(str, items)) or "none"


def _sums(values: np.ndarray) -> np.ndarray:
    """Sums over a few stretches of rows, which are small to keep however many rows there are."""
    size, longer = divmod(len(values), STRETCHES)
    places = np.arange(min(len(values), STRETCHES))
    sums = np.zeros((STRETCHES, *values.shape[1:]))
    with np.errstate(all="ignore"):
        sums[places] = np.add.reduceat(values, places * size + places.clip(max=longer), dtype=float)
    return sums.ravel()


def _digest(rows: Rows) -> np.ndarray:
    return np.concatenate([[rows.count], *(_sums(rows.columns[n]) for n in sorted(rows.columns))])


def _prepared(reader: Reader) -> np.ndarray:
    """What a Bambi model makes of its own table, if its `prepare` takes that."""
    try:
        return (
            _digest(reader.unguarded(Batch(reader.formula.table)))
            if reader.formula
            else np.empty(0)
        )
    except NewhypError:
        return np.empty(0)


def _same(saved: Any, found: Any) -> bool:
    if isinstance(saved, str):
        return bool(saved == found)
    return saved.shape == found.shape and np.allclose(saved, found, 1e-6, 1e-9, equal_nan=True)
