"""Tell whether a model is the one that was saved, by what it computes.

Graphs and source code differ between library versions. Densities at given points do not.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.hypothesis import Bound
from pymc_newhyp.models.binding import Table
from pymc_newhyp.posterior import Posterior
from pymc_newhyp.rows import Rows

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


@dataclass(frozen=True, eq=False)
class Fingerprint:
    """What a model gave at points `near` its posterior and `far` out in its prior."""

    near: np.ndarray
    far: np.ndarray
    parts: dict[str, Any]

    @staticmethod
    def of(bound: Bound, posterior: Posterior, rng: np.random.Generator) -> "Fingerprint":
        far = bound.density.prior.draw(POINTS, rng)
        near = posterior.resampled(POINTS, rng) if any(posterior.fits) else far[:0]
        return Fingerprint(near, far, dict(_parts(bound, posterior, near, far)))

    def check(self, bound: Bound, posterior: Posterior, moderate_only: bool = False) -> None:
        """With `moderate_only`, points at which a density may have lost its digits do not count."""
        prior, points = bound.density.prior, np.vstack([self.near, self.far])
        for part, found in _parts(bound, posterior, self.near, self.far):
            saved = self.parts[part]
            if moderate_only and part in ("prior", "likelihood") and saved.shape == found.shape:
                counted = np.arange(len(points)) < (
                    len(points) if part == "prior" else len(self.near)
                )
                for parameter, where in zip(prior.parameters, prior.slices, strict=True):
                    if parameter.transform is not None:
                        counted &= (np.abs(points[:, where]) < MODERATE).all(axis=1)
                saved, found = (x.reshape(-1, len(points))[:, counted] for x in (saved, found))
            _check_part(part, saved, found)

    def check_rows(self, bound: Bound) -> None:
        """Only what does not depend on the parameters."""
        for part, found in _row_parts(bound):
            _check_part(part, self.parts[part], found)


def _check_part(part: str, saved: Any, found: Any) -> None:
    if _same(saved, found):
        return
    short = isinstance(saved, str) and len(saved) + len(found) < 400
    detail = f" (then {saved}; now {found})" if short else ""
    raise NewhypError(
        f"{PARTS[part]} not as when it was saved{detail}. Pass the model as it was "
        "first given. To change it, `add` the new version after loading."
    )


def _row_parts(bound: Bound) -> Iterator[tuple[str, Any]]:
    structure = bound.compiled.structure
    columns = sorted(structure.columns.items())
    yield "columns", _listed(f"{name}{list(spec.row_shape) or ''}" for name, spec in columns)
    yield "outcomes", _listed(sorted(outcome.name for outcome in structure.outcomes))
    dims = {dim for p in structure.parameters for dim in structure.dims.get(p.name, ())}
    labels = {dim: x for dim, x in structure.coords.items() if dim in dims} | dict(bound.levels)
    yield "labels", _listed(f"{name}: {_listed(labels[name])}" for name in sorted(labels))
    yield "prepares", "given" if bound.prepare else "not given"
    yield "held", _digest(bound.held)
    yield "prepared", _prepared(bound)


def _parts(
    bound: Bound, posterior: Posterior, near: np.ndarray, far: np.ndarray
) -> Iterator[tuple[str, Any]]:
    """Each part can be computed if those before it are as saved."""
    prior = bound.density.prior
    yield "parameters", _listed(f"{p.name}{list(p.shape) or ''}" for p in prior.parameters)
    yield from _row_parts(bound)
    yield "coordinates", f"{prior.size} free coordinates"
    points = np.vstack([near, far])
    yield "natural", prior.flatten(prior.to_natural(points), len(points))
    yield "prior", prior.log_density(points)
    sums = []
    for rows in [bound.held, posterior.store.rows, *(b.rows for b in posterior.tilt.blocks)]:
        values = bound.density.pointwise(points, rows)
        values[len(near) :] = values[len(near) :].clip(FLOOR)
        sums.append(_sums(values.T))
    yield "likelihood", np.concatenate(sums)


def _listed(items: Any) -> str:
    return ", ".join(map(str, items)) or "none"


def _sums(values: np.ndarray) -> np.ndarray:
    """Sums over a few stretches of rows, which are small to keep however many rows there are."""
    with np.errstate(all="ignore"):
        return np.ravel([part.sum(0, float) for part in np.array_split(values, STRETCHES)])


def _digest(rows: Rows) -> np.ndarray:
    return np.concatenate([[rows.count], *(_sums(rows.columns[n]) for n in sorted(rows.columns))])


def _prepared(bound: Bound) -> np.ndarray:
    """What `prepare` makes of the model's own table, if it keeps one and `prepare` takes it."""
    try:
        return np.empty(0) if bound.raw is None else _digest(bound.bind(Table(bound.raw)))
    except NewhypError:
        return np.empty(0)


def _same(saved: Any, found: Any) -> bool:
    if isinstance(saved, str):
        return bool(saved == found)
    return saved.shape == found.shape and np.allclose(saved, found, 1e-6, 1e-9, equal_nan=True)
