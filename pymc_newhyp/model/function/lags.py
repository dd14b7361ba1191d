"""Arrays that a function makes from earlier outcomes: check them, and make them for other paths."""

from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.function import tracing
from pymc_newhyp.model.function.arrays import Key, are_equal
from pymc_newhyp.model.function.builds import Build, by_column, restored
from pymc_newhyp.model.function.placed_model import Lagger, Paths, PlacedModel
from pymc_newhyp.model.function.reading import Reading, looks_dependent
from pymc_newhyp.model.function.recipe import Recipe, leak
from pymc_newhyp.model.pymc.checks import agree

# A basis, the entries that it serves, its values at the build's own outcomes, and their weights.
type Term = tuple[Callable[[np.ndarray], np.ndarray], np.ndarray, np.ndarray, np.ndarray]

TRIALS = 6
# What a lag may be a weighted sum of.
BASES: list[Callable[[np.ndarray], np.ndarray]] = [
    np.asarray,
    np.log,
    np.log1p,
    np.square,
    np.abs,
    np.sqrt,
    lambda y: y > 0,
]


def _copies(build: Build) -> dict[Key, str]:
    """The lags that are an observed variable's own values, as a filter reads them."""
    return {
        key: name
        for key in build.lags
        for name in build.placement.cells
        if are_equal(build.call.arrays[key].value, build.call.observed[name])
    }


def refuse_leaks(recipe: Recipe, reading: Reading) -> None:
    """A row's likelihood must stay as it is when the lags are made from other later outcomes."""
    build, model, rng = reading.build, reading.model, np.random.default_rng(0)
    if recipe.sorts_by_outcome and reading.axes is None and (build.lags or looks_dependent(build)):
        raise NewhypError(
            "its function sorts the rows by their outcomes, so a row's place in the model gives "
            "its outcome away. Sort them by an input, or not at all."
        )
    if not (build.lags and isinstance(model, PlacedModel)):
        return
    held = {name: x[None] for name, x in model.held.columns.items()}
    own, order = {key: build.values[key] for key in build.lags}, build.placement.order

    def terms(lags: Mapping[Key, np.ndarray]) -> np.ndarray:
        arrays = [x[None] for x in (own | dict(lags)).values()]
        return np.vstack([model.terms_of(x, held, arrays) for x in model.probes[[0, -1]]])[:, order]

    before, outcomes = terms({}), next(iter(model.held.columns.values()))
    shuffled = terms(_lags_with(recipe, build, np.roll(rng.permutation(build.count), 1)))
    moved = np.flatnonzero(~np.isclose(shuffled, before, 1e-9, 1e-9).all(axis=0))
    starts = moved[np.linspace(0, len(moved) - 1, TRIALS).astype(int)] if len(moved) else []
    for start in np.unique([*starts, len(order) // 2, len(order) - 1]):
        rows, late = np.arange(build.count), 2 * start >= len(order)
        if late:
            rows[order[start:]] = rng.choice(order, len(order) - start)
        rows[order[start]] = np.abs(outcomes - outcomes[order[start]]).argmax()
        for key, new in _lags_with(recipe, build, rows).items():
            versions = new, _without_centring(own[key], new, late)
            kept = slice(start + 1)
            if not any(_are_same(before[:, kept], terms({key: x})[:, kept]) for x in versions):
                raise leak(build, key)


def _are_same(before: np.ndarray, after: np.ndarray) -> bool:
    return agree(before, after) and bool(np.isfinite(after[np.isfinite(before)]).all())


def _lags_with(recipe: Recipe, build: Build, rows: np.ndarray) -> dict[Key, np.ndarray]:
    """If each row had the outcomes of one of `rows`."""
    placement, copies = build.placement, _copies(build)
    outcomes = placement.outcomes.take(rows).columns
    found = {key: placement.observed(name, outcomes) for key, name in copies.items()}
    if others := [key for key in build.lags if key not in copies]:
        whole = np.concatenate([np.arange(placement.skipped), placement.skipped + rows])
        call = tracing.called_with(recipe.call, build.call.frame, dict.fromkeys(outcomes, whole))
        for key in others:
            if key not in call.arrays or call.arrays[key].value.shape != build.values[key].shape:
                raise leak(build, key)
            found[key] = call.arrays[key].value
    return found


def _without_centring(old: np.ndarray, new: np.ndarray, early: bool) -> np.ndarray:
    """Any centring by all the outcomes shows in the `early` or the last entries, if they vary."""
    axis = int(np.argmax(old.shape))
    some = np.arange(old.shape[axis] // 3)
    then, now = (x.take(some if early else -1 - some, axis) for x in (old, new))
    varied = np.array([len(np.unique(x)) > 3 for x in by_column(then, axis)])
    return new if (values := restored(then, now, new, axis, varied)) is None else values


def lagger(build: Build, first: int, rebuild: Callable[[pd.DataFrame], Build]) -> Lagger:
    """Makes the lags of paths that differ from the build's own outcomes from row `first` on.

    A call for each path would take minutes. So each entry is found as a weighted sum of a simple
    function of the outcomes, from one call for each row, and is then checked on another path.
    """
    placement, copies = build.placement, _copies(build)
    others = [key for key in build.lags if key not in copies]
    weights = _weights(build, first, others, rebuild) if others else {}

    def lags(paths: Paths) -> list[np.ndarray]:
        found = {key: placement.observed(name, paths) for key, name in copies.items()}
        ahead = np.hstack([x[:, first:] for x in paths.values()])
        for key in others:
            own = build.values[key]
            values = np.tile(own.ravel().astype(float), (len(ahead), 1))
            for basis, entries, base, slopes in weights[key]:
                with np.errstate(all="ignore"):
                    changes = np.nan_to_num(1.0 * basis(ahead) - base, posinf=1e300, neginf=-1e300)
                    values[:, entries] += changes @ slopes
            found[key] = values.reshape(len(ahead), *own.shape)
        typed = (build.values[key].dtype for key in build.lags)
        return [
            (found[key] if dtype.kind == "f" else found[key].round()).astype(dtype, copy=False)
            for key, dtype in zip(build.lags, typed, strict=True)
        ]

    return lags


def check_paths(
    build: Build, paths: Paths, lagger: Lagger, rebuild: Callable[[pd.DataFrame], Build]
) -> None:
    """Paths may go where the outcomes seen never did, so build on those that go furthest."""
    placement, frame = build.placement, build.call.frame
    keys = [key for key in build.lags if key not in _copies(build)]
    if not keys or placement.levels:
        return
    ends = [
        (side * 1.0 * x[:, :-1]).max(axis=1, initial=-np.inf)
        for x in paths.values()
        for side in (1, -1)
    ]
    for draw in {int(np.where(np.isfinite(x), x, -np.inf).argmax()) for x in ends}:
        path = {name: x[[draw]] for name, x in paths.items()}
        columns = {
            n: np.r_[placement.whole.columns[n][: placement.skipped], x[0]] for n, x in path.items()
        }
        if all(np.isin(x, placement.whole.columns[name]).all() for name, x in columns.items()):
            continue
        ours = dict(zip(build.lags, lagger(path), strict=True))
        try:
            theirs = rebuild(frame.assign(**columns)).values
        except NewhypError as error:
            raise NewhypError(
                f"its forecast reaches outcomes that it cannot take as lags: {error}"
            ) from error
        for key in keys:
            if not np.allclose(
                ours[key][0], theirs[key], 1e-6, 1e-6 * np.abs(build.values[key]).max()
            ):
                raise _not_a_sum(build, key)


def _weights(
    build: Build, first: int, keys: list[Key], rebuild: Callable[[pd.DataFrame], Build]
) -> dict[Key, list[Term]]:
    frame, placement, rng = build.call.frame, build.placement, np.random.default_rng(0)
    start, columns = placement.skipped + first, placement.outcomes.columns
    cells = [(name, row) for name in columns for row in range(first, build.count)]
    own = np.array([columns[name][row] for name, row in cells])

    def with_outcomes(
        donors: dict[tuple[str, int], int],
    ) -> tuple[np.ndarray, dict[Key, np.ndarray]]:
        rows = {name: np.arange(len(frame)) for name in columns}
        for (name, row), donor in donors.items():
            rows[name][placement.skipped + row] = placement.skipped + donor
        values = rebuild(tracing.with_values(frame, rows)).values
        for key in keys:
            if key not in values or values[key].shape != build.values[key].shape:
                raise _not_a_sum(build, key)
        outcomes = np.array([columns[n][donors.get((n, row), row)] for n, row in cells])
        return outcomes, {
            key: values[key].ravel() - 1.0 * build.values[key].ravel() for key in keys
        }

    def unlike(name: str, row: int) -> int:
        # Across zero if possible, so that every basis moves.
        seen, value = columns[name][: start - placement.skipped or None], columns[name][row]
        score = (
            (np.abs(seen) != abs(value)) + (seen != value) * 1.0 + ((seen > 0) != (value > 0)) / 2
        )
        return int(np.argmax(score + rng.random(len(seen)) / 4))

    singles = [with_outcomes({cell: unlike(*cell)}) for cell in cells]
    moved = np.array([outcomes[i] for i, (outcomes, _) in enumerate(singles)])
    seen = columns[cells[0][0]][: first or None]
    extremes = [int(seen.argmin()), int(seen.argmax())]
    checks = [
        with_outcomes({cell: int(rng.integers(len(seen))) for cell in cells}) for _ in range(2)
    ]
    checks += [with_outcomes(dict.fromkeys(cells, donor)) for donor in extremes]
    found: dict[Key, list[Term]] = {}
    for key in keys:
        changes = np.array([x[key] for _, x in singles])
        truths = np.array([x[key] for _, x in checks])
        scale = 1e-7 * (np.abs(build.values[key]).max() + np.abs(truths).max())
        left = (np.abs(np.vstack([changes, truths])) > 1e-3 * scale).any(axis=0)
        found[key] = []
        for basis in BASES:
            with np.errstate(all="ignore"):
                base = 1.0 * basis(own)
                steps = basis(moved) - base
                slopes = np.where(changes[:, left] == 0, 0, changes[:, left] / steps[:, None])
                guesses = np.array([basis(outcomes) - base for outcomes, _ in checks]) @ slopes
                fits = (np.abs(guesses - truths[:, left]) <= scale).all(axis=0)
            if fits.any():
                found[key].append((basis, np.flatnonzero(left)[fits], base, slopes[:, fits]))
                left[np.flatnonzero(left)[fits]] = False
        if left.any():
            raise _not_a_sum(build, key)
    return found


def _not_a_sum(build: Build, key: Key) -> NewhypError:
    return NewhypError(
        f"{build.describe(key)} is not a weighted sum of earlier outcomes, or of their logs, "
        "squares or the like, so it cannot be carried along a path. Ask for one row at a time, or "
        "pass the plain lags to the model and transform them with `pm.math`."
    )
