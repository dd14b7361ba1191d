"""Find the column, the row and the scale of each value that a function's model observes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np
import pandas as pd

from pymc_newhyp.data.columns import ColumnType, read_column
from pymc_newhyp.data.rows import Rows
from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.function.arrays import Role
from pymc_newhyp.model.function.calls import Call, with_values
from pymc_newhyp.model.layout import Placement, Scale

# For each observed variable, the outcome column of each of its `parts`. An input has none.
type Sources = Mapping[str, tuple[str, ...]]
type Caller = Callable[[pd.DataFrame], Call]
# For each variable and part, the row of each entry.
type Places = dict[tuple[str, int], np.ndarray]


def parts(values: np.ndarray, split: bool) -> list[np.ndarray]:
    return list(values.T) if split else [values.ravel()]


def _is_matrix(values: np.ndarray, frame: pd.DataFrame) -> bool:
    return values.ndim == 2 and 2 * len(values) > len(frame) and values.shape[1] > 1


def _is_numeric(column: pd.Series) -> bool:
    return isinstance(column.dtype, np.dtype) and column.dtype.kind in "biuf"


def _numbers(column: pd.Series) -> np.ndarray:
    """Text as codes."""
    plain = isinstance(column.dtype, pd.CategoricalDtype) and _is_numeric(column.dtype.categories)
    if _is_numeric(column) or plain:
        return column.to_numpy(float)
    codes = pd.factorize(column)[0]
    return np.where(codes < 0, np.nan, codes)


def _is_text(column: pd.Series) -> bool:
    return not _is_numeric(getattr(column.dtype, "categories", column))


def fitted_scale(outcomes: np.ndarray, observed: np.ndarray) -> Scale | None:
    """The scale that turns `outcomes` into what is `observed`, if one does."""
    if outcomes.shape != observed.shape or not np.isfinite(observed).all():
        return None
    if np.array_equal(outcomes, observed) or np.allclose(outcomes, observed, 2e-7, 0):
        return Scale()
    with np.errstate(all="ignore"):
        logs = np.log(outcomes)
    if np.allclose(logs, observed, 2e-7, 0):
        return Scale(log=True)
    for log, values in ((False, outcomes), (True, logs)):
        if line := fitted_line(values, observed):
            return Scale(*line, log)
    return None


def fitted_line(x: np.ndarray, y: np.ndarray) -> tuple[float, float] | None:
    """The slope and shift of a line through all the points. One `x` alone is only shifted."""
    if not (len(x) and np.isfinite(x).all() and np.isfinite(y).all()):
        return None
    x, y, low, high = x.astype(float), y.astype(float), x.argmin(), x.argmax()
    slope = (y[high] - y[low]) / (x[high] - x[low]) if x[high] > x[low] else 1.0
    line = np.array([slope, y[low] - slope * x[low]])
    line = np.where(np.abs(line - line.round()) < 1e-12 * np.abs(line[0]), line.round(), line)
    fits = slope and np.abs(line[0] * x + line[1] - y).max() <= 1e-6 * np.ptp(y) + 1e-12 * abs(y[0])
    return (float(line[0]), float(line[1])) if fits else None


def _explains(column: pd.Series, rows: np.ndarray, observed: np.ndarray) -> bool:
    values = _numbers(column)[rows]
    if not _is_text(column):
        return fitted_scale(values, observed) is not None
    pairs = np.unique(np.c_[values, observed], axis=0)
    return len(pairs) == len(np.unique(values)) == len(np.unique(observed))


def _rows_with(values: np.ndarray, observed: np.ndarray) -> np.ndarray | None:
    """Rows with those values, or with those logs. Of tied rows, the first go first."""
    with np.errstate(all="ignore"):
        options = values, np.log(values)
    for own in options:
        order = np.argsort(own, kind="stable")
        earlier = pd.Series(observed).groupby(observed).cumcount().to_numpy()
        places = np.searchsorted(own[order], observed) + earlier
        if np.all(places < len(own)) and np.array_equal(own[order[places]], observed):
            return order[places]
    return None


def observed_columns(call: Call, caller: Caller) -> list[str]:
    """The columns that a model observes, less those with gaps, which are inputs."""
    frame, found = call.frame, list[str]()
    for name, values in call.observed.items():
        if name.endswith("_observed") and name[:-9] in call.model.named_vars or not values.size:
            continue
        for position, part in enumerate(parts(values, _is_matrix(values, frame))):
            options = _candidates(call, caller, name, position, part.astype(float))
            options = [x for x in options if x == name.rpartition("::")[2]] or options
            if len(options) != 1:
                doubt = f"could come from any of {options}" if options else "is no single column"
                raise NewhypError(
                    f"what it observes as {name!r} {doubt}. Give the table a column for the "
                    "outcome, and name it with `outcome=`."
                )
            found += options
    return list(dict.fromkeys(found))


def _candidates(
    call: Call, caller: Caller, name: str, position: int, part: np.ndarray
) -> list[str]:
    frame = call.frame
    last, columns = np.arange(len(frame))[-len(part) :], frame.items()
    numbers = {n: _numbers(x) for n, x in columns if x.dtype.kind not in "Mm" and x.notna().all()}

    def moves_it(column: str) -> bool:
        nudges = 1 + 1e-6 * np.random.default_rng(0).random(len(frame))
        with suppress(NewhypError, KeyError):
            values = caller(frame.assign(**{column: numbers[column] * nudges})).observed[name]
            again = parts(values, _is_matrix(values, frame))[position]
            return again.shape == part.shape and 0 < np.abs(again - part).max() < np.ptp(part) / 100
        return False

    tests: list[Callable[[str], bool]] = [
        lambda n: not _is_text(frame[n]) and np.array_equal(numbers[n][last], part),
        lambda n: len(last) == len(part) and _explains(frame[n], last, part),
        lambda n: not _is_text(frame[n]) and _rows_with(numbers[n], part) is not None,
        lambda n: not _is_text(frame[n]) and moves_it(n),
    ]
    return next(filter(None, ([str(n) for n in numbers if test(str(n))] for test in tests)), [])


def resampled(column: pd.Series, strata: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Rows from which to take other outcomes, with other statistics. A few levels all stay."""
    rows, values = np.arange(len(column)), _numbers(column)
    firsts = np.unique(values, return_index=True)[1]
    for stratum in np.unique(strata):
        own = np.flatnonzero(strata == stratum)
        ranked = own[np.argsort(values[own], kind="stable")]
        rows[own] = ranked[(len(own) * rng.random(len(own)) ** 3).astype(int)]
    if 2 * len(firsts) <= len(rows):
        rows[firsts] = firsts
    return rows


def furthest(column: pd.Series, count: int) -> np.ndarray:
    """For each row, that of the first `count` whose outcome is least like its own."""
    values = _numbers(column)
    low, high = values[:count].argmin(), values[:count].argmax()
    return np.where(values - values[low] > values[high] - values, low, high)


def called_with(caller: Caller, frame: pd.DataFrame, rows: Mapping[str, np.ndarray]) -> Call:
    """With the outcomes of other `rows`; or with no greater ones, if the function refuses those."""
    try:
        return caller(with_values(frame, rows))
    except NewhypError:
        own, values = np.arange(len(frame)), {name: _numbers(frame[name]) for name in rows}
        lower = {n: np.where(values[n][x] < values[n], x, own) for n, x in rows.items()}
    try:
        return caller(with_values(frame, lower))
    except NewhypError as error:
        raise NewhypError(
            f"to see how it uses the outcome, we called its function with that column changed, "
            f"and {error} Let it take any order of the outcomes."
        ) from error


def sources_of(call: Call, caller: Caller, outcomes: Sequence[str]) -> Sources:
    """An observed variable is an outcome if it changes with one."""
    frame, rng = call.frame, np.random.default_rng(0)
    if len(call.observed) == len(outcomes) == 1:
        return dict.fromkeys(call.observed, tuple(outcomes))
    others = {}
    for column in outcomes:
        rows = resampled(frame[column], np.zeros(len(frame)), rng)
        others[column] = [
            called_with(caller, frame, {column: x}).observed for x in (rows, 0 * rows)
        ]
    sources = {}
    for name, values in call.observed.items():
        split, found = _is_matrix(values, frame) and len(outcomes) > 1, []
        for position, part in enumerate(parts(values, split)):
            moving = [
                column
                for column, trials in others.items()
                if any(
                    name not in x
                    or x[name].shape != values.shape
                    or not np.array_equal(np.sort(parts(x[name], split)[position]), np.sort(part))
                    for x in trials
                )
            ]
            if len(moving) > 1:
                raise NewhypError(
                    f"what it observes as {name!r} is made of {moving}. Observe each by itself."
                )
            found += moving or list(outcomes[:1]) * (not part.size)
        sources[name] = tuple(found)
    if unseen := [x for x in outcomes if not any(x in found for found in sources.values())]:
        raise NewhypError(
            f"it does not observe the outcome {unseen[0]!r}. All hypotheses must predict the same "
            "outcomes."
        )
    return sources


def trace(
    call: Call, caller: Caller, outcomes: Sequence[str], sources: Sources, keeps_order: bool
) -> Placement:
    """Unless the function `keeps_order`, tied outcomes take more calls to tell apart."""
    for column in outcomes:
        read_column(column, _numbers(call.frame[column]), ColumnType((), "float64"))
    for places in _attempts(call, caller, sources, keeps_order):
        if placement := placed(call, outcomes, sources, places):
            return placement
    raise _untraceable(call, outcomes, sources)


def _parts_of(call: Call, sources: Sources) -> dict[tuple[str, int], np.ndarray]:
    return {
        (name, position): part.astype(float)
        for name, values in call.observed.items()
        if sources.get(name)
        for position, part in enumerate(parts(values, len(sources[name]) > 1))
    }


def last_rows(call: Call, sources: Sources) -> Places:
    every = np.arange(len(call.frame))
    return {key: every[len(every) - len(x) :] for key, x in _parts_of(call, sources).items()}


def _attempts(call: Call, caller: Caller, sources: Sources, keeps_order: bool) -> Iterator[Places]:
    frame, observed = call.frame, _parts_of(call, sources)
    columns = {key: sources[key[0]][key[1]] for key in observed}
    if keeps_order:
        yield last_rows(call, sources)
    numbers = {name: _numbers(frame[name]) for name in set(columns.values())}
    if all(len(np.unique(x)) == len(x) for x in numbers.values()):
        yield _by_values(call, sources)
    elif not any(_is_text(frame[name]) for name in numbers):
        with suppress(NewhypError, KeyError, ValueError):
            nudges = 1e-9 * (1 + np.arange(len(frame))) / len(frame)
            untied = {name: x + nudges * np.abs(x).max() for name, x in numbers.items()}
            yield _by_values(caller(frame.assign(**untied)), sources)
    with suppress(NewhypError, KeyError, ValueError):
        yield from _by_bits(call, caller, sources, numbers)
    yield _by_values(call, sources)
    yield last_rows(call, sources)


def _by_values(call: Call, sources: Sources) -> Places:
    observed, places = _parts_of(call, sources), dict[tuple[str, int], np.ndarray]()
    for column in {column for found in sources.values() for column in found}:
        keys = [key for key in observed if sources[key[0]][key[1]] == column]
        values = np.concatenate([[], *(observed[key] for key in keys)])
        if (rows := _rows_with(_numbers(call.frame[column]), values)) is not None:
            ends = np.cumsum([len(observed[key]) for key in keys])
            places |= dict(zip(keys, np.split(rows, ends[:-1]), strict=False))
    return places


def _by_bits(
    call: Call, caller: Caller, sources: Sources, numbers: Mapping[str, np.ndarray]
) -> Iterator[Places]:
    """Spell out each row's number in two values of the outcome, one binary digit to a call."""
    frame, observed = call.frame, _parts_of(call, sources)
    every, depth = np.arange(len(frame)), max(1, (len(frame) - 1).bit_length())
    pairs = {n: np.resize(np.unique(x, return_index=True)[1], 2) for n, x in numbers.items()}
    places = {key: np.zeros(len(part), int) for key, part in observed.items()}
    for digit in range(depth):
        marked = with_values(frame, {n: x[every >> digit & 1] for n, x in pairs.items()})
        found = _parts_of(caller(marked), sources)
        for key, rows in places.items():
            column = sources[key[0]][key[1]]
            own = np.concatenate([x for k, x in found.items() if sources[k[0]][k[1]] == column])
            rows += (found[key] > (own.min() + own.max()) / 2) << digit
    # Its scale may run downward.
    for flip in (0, 2**depth - 1):
        yield {key: rows ^ flip for key, rows in places.items()}


def placed(
    call: Call, outcomes: Sequence[str], sources: Sources, places: Places
) -> Placement | None:
    """If the model does observe the outcomes of those rows."""
    frame, observed = call.frame, _parts_of(call, sources)
    if places.keys() != observed.keys() or any(
        len(x) != len(observed[key]) or np.any(x >= len(frame)) for key, x in places.items()
    ):
        return None
    numbers, scales, levels = {}, {}, {}
    for column in outcomes:
        keys = [key for key in places if sources[key[0]][key[1]] == column]
        rows, values = (np.concatenate([[], *(x[key] for key in keys)]) for x in (places, observed))
        rows, own = rows.astype(int), _numbers(frame[column])
        if not len(rows) or np.bincount(rows).max() > 1:
            return None
        if _is_text(frame[column]):
            if not _explains(frame[column], rows, values):
                return None
            codes = dict(zip(own[rows], values, strict=True))
            labels = dict(zip(values, np.asarray(frame[column])[rows], strict=True))
            levels[column] = [labels.get(code, "") for code in range(int(values.max()) + 1)]
            own = pd.Series(own).map(codes).to_numpy()
        if (scale := fitted_scale(own[rows], values)) is None:
            return None
        numbers[column], scales[column] = own, scale
    seen = np.concatenate([*places.values()])
    skipped = int(seen.min()) if len(np.unique(seen)) + seen.min() == len(frame) else 0
    skipped *= not _is_censoring(call, skipped)
    count = len(frame) - skipped
    cells = {}
    for name in dict.fromkeys(name for name, _ in places):
        offsets = [outcomes.index(column) * count - skipped for column in sources[name]]
        stacked = np.stack([places[name, i] + x for i, x in enumerate(offsets)], axis=-1)
        cells[name] = stacked.reshape(call.observed[name].shape)
    return Placement(Rows(numbers, len(frame)), skipped, cells, scales, levels)


def _is_censoring(call: Call, count: int) -> bool:
    """Whether a Potential seems to score so many rows, which are then masked and not dropped."""
    held = (x.value for x in call.arrays.values() if x.role is Role.POTENTIAL)
    return any(x.shape[:1] == (count,) or (x.dtype == np.int64 and x.sum() == count) for x in held)


def _untraceable(call: Call, outcomes: Sequence[str], sources: Sources) -> NewhypError:
    name = next(name for name, found in sources.items() if found)
    for column in (x for x in outcomes if not _is_text(call.frame[x])):
        gaps = any(
            key.endswith("_observed") or np.isinf(x).any() for key, x in call.observed.items()
        )
        if gaps and (least := _numbers(call.frame[column]).min()) <= 0:
            return NewhypError(
                f"its transform of {column!r} is not finite at every row, and the least value is "
                f"{least:g}. A model of the log needs outcomes above zero."
            )
    return NewhypError(
        f"what it observes as {name!r} is not the outcome {', '.join(map(repr, outcomes))}, once "
        "for each row, as `a * y + b` or `a * log(y) + b`. For another transform, observe the "
        "outcome itself in a pm.CustomDist, or make the transform the table's outcome. A function "
        "must not pool rows, or sort them by a transformed outcome."
    )
