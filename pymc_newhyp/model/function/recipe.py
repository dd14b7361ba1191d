"""A function, with the numbers that it took from the outcomes when it entered.

If later outcomes could move a prior, the evidence would count them twice. So the function is
called with its outcomes changed, to see which arrays follow them. A number that does keeps its
first value. An array by row or group that does is a leak, unless `lags` finds it to be a lag.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pymc_newhyp.errors import NewhypError
from pymc_newhyp.model.function import tracing
from pymc_newhyp.model.function.arrays import Key, Role, are_equal
from pymc_newhyp.model.function.builds import Alignment, Build, by_column
from pymc_newhyp.model.function.calls import Call, Function
from pymc_newhyp.model.function.tracing import Sources
from pymc_newhyp.model.layout import Placement, Scale

# More numbers than this that depend on which row has which outcome are a fit, and not a scale.
MAX_LOCAL_NUMBERS = 2


@dataclass(frozen=True, eq=False)
class Recipe:
    """How to build a function's model of any table.

    Attributes
    ----------
    entry
        The build at which it entered.
    numbers
        The arrays that sum up the outcomes.
    made
        The arrays that follow the outcomes row by row, and which columns of each do.
    sums_trials
        Whether it takes each row's number of trials from that row's outcomes.
    counts_rows
        Whether it gives a row an input by its position, as a trend by `arange` does.
    sorts_by_outcome
        Whether the outcomes decide the order of its rows.
    """

    function: Function
    potentials: Any
    outcomes: tuple[str, ...]
    sources: Sources
    keeps_order: bool
    entry: Build
    numbers: frozenset[Key] = frozenset()
    made: Mapping[Key, np.ndarray] = field(default_factory=dict)
    sums_trials: bool = False
    counts_rows: bool = False
    sorts_by_outcome: bool = False

    @staticmethod
    def of(
        function: Function, potentials: Any, frame: pd.DataFrame, outcomes: Sequence[str]
    ) -> Recipe:
        caller = partial(Call.of, function)
        call = Call.of(function, frame, quiet=False)
        _check_repeatable(call, caller(frame))
        sources = tracing.sources_of(call, caller, outcomes)
        keeps_order, counts_rows = _on_shuffled_rows(call, caller, outcomes, sources)
        entry = Build(call, tracing.trace(call, caller, outcomes, sources, keeps_order))
        recipe = Recipe(function, potentials, tuple(outcomes), sources, keeps_order, entry)
        recipe = replace(recipe.studied(entry), counts_rows=counts_rows)
        return replace(recipe, entry=recipe._with_lags(entry))

    def _with_lags(self, build: Build) -> Build:
        """If it sorts the rows into runs, such as a panel's units, each must start afresh."""
        build = replace(build, made=frozenset(key for key in self.made if key in build.values))
        order, skipped = build.placement.order, build.placement.skipped
        starts = 1 + np.flatnonzero(np.diff(order) < 0)
        if not (build.lags and len(starts)):
            return build
        rows = np.arange(skipped + build.count)
        rows[skipped:] = np.roll(rows[skipped:], 1)
        rows[skipped + order[starts]] = skipped + order[starts]
        other = tracing.called_with(self.call, build.call.frame, dict.fromkeys(self.outcomes, rows))

        def stays(key: Key) -> bool:
            own = build.call.arrays[key].value
            if len(order) not in own.shape or key not in other.arrays:
                return False
            axis = own.shape.index(len(order))
            return are_equal(own.take(starts, axis), other.arrays[key].value.take(starts, axis))

        return replace(build, looks_back=all(map(stays, build.lags)))

    def call(self, frame: pd.DataFrame) -> Call:
        return Call.of(self.function, frame)

    def _traced(self, call: Call) -> Build:
        sources = self.sources
        if call.observed.keys() != sources.keys():
            sources = tracing.sources_of(call, self.call, self.outcomes)
        return Build(call, tracing.trace(call, self.call, self.outcomes, sources, self.keeps_order))

    def build(self, frame: pd.DataFrame, continues: bool = True) -> Build:
        """Its model of a table, which starts with the rows that it entered on if it `continues`."""
        if reason := self.impossible(frame):
            raise NewhypError(f"{reason} Leave that row out, or remove this hypothesis.")
        raw = self._traced(self.call(frame))
        for name, labels in self.entry.placement.levels.items():
            later = raw.placement.levels[name]
            if any(x != "" and later[code : code + 1] != [x] for code, x in enumerate(labels)):
                raise NewhypError(
                    f"its codes of {name!r} stood for {labels}, and now stand for {later}. Code "
                    "the outcome by a fixed list of all its levels."
                )
        placement = replace(raw.placement, scales=self.entry.placement.scales)
        if any(x.log != raw.placement.scales[n].log for n, x in placement.scales.items()):
            raise NewhypError(
                "the rows that it entered on did not show whether it observes the outcome or its "
                "log. Let it enter on more rows."
            )
        build = self._with_lags(Build(raw.call, placement, self._frozen(raw, continues)))
        return build.with_values(self._on_first_scale(raw, continues)) if build.made else build

    def impossible(self, frame: pd.DataFrame) -> str:
        """Why it gives an outcome no probability, if its scale shows that."""
        scales = self.entry.placement.scales
        for name in (name for name, scale in scales.items() if scale.log and name in frame):
            values = pd.to_numeric(frame[name], errors="coerce").astype(float)
            for label, value in values[values <= 0].head(1).items():
                return f"it models the log of {name!r}, which is {value:g} at index {label}."
        return ""

    def _frozen(self, raw: Build, continues: bool) -> dict[Key, np.ndarray]:
        then, now = self.entry.values, raw.values
        changed = [k for k, x in now.items() if k not in then or not are_equal(then[k], x)]
        changed = [key for key in changed if key not in self.made]
        frozen, doubted = {}, []
        for key in changed:
            fixed = key in then and then[key].shape == now[key].shape
            if key in self.numbers and fixed:
                frozen[key] = then[key]
            elif key in self.numbers and key in then and np.ptp(then[key]) == 0:
                frozen[key] = np.full(now[key].shape, then[key].flat[0])
            elif key in self.numbers or _may_be_a_number(raw, key, fixed or key not in then):
                doubted.append(key)
        if doubted:
            frozen |= self._by_first_outcomes(raw, doubted)
            # An array that has grown keeps the entries that it had.
            grown = [key for key in doubted if key in frozen and key in then and continues]
            alignment = Alignment(self.entry, raw.with_values(frozen))
            frozen |= {key: x for key in grown if (x := alignment.as_before(key)) is not None}
        for key in (key for key in frozen if raw.call.arrays[key].sealed):
            raise NewhypError(
                f"{raw.describe(key)} is taken from the outcomes inside a `scan` or a `logp`, "
                "where it cannot be held at its first value. Pass it in as an argument."
            )
        return frozen

    def _by_first_outcomes(self, raw: Build, doubted: list[Key]) -> dict[Key, np.ndarray]:
        """Those that differ if the rows have only the outcomes that it entered with, repeated."""
        frame, first, then = raw.call.frame, self.entry.call.frame, self.entry.values
        rows = np.arange(len(frame)) % len(first)
        try:
            other = self.call(frame.assign(**{n: first[n].array[rows] for n in self.outcomes}))
        except NewhypError:
            # Those outcomes need not suit these rows, as successes may exceed the trials.
            if not self.numbers.isdisjoint(doubted):
                raise
            return {}
        frozen = {}
        for key in doubted:
            values = other.arrays[key].value if key in other.arrays else None
            if values is not None and are_equal(values, raw.values[key]):
                continue
            if values is None or values.shape != raw.values[key].shape or raw.is_size(key):
                if raw.call.arrays[key].role is not Role.PRIOR:
                    continue
                raise NewhypError(
                    f"the outcomes decide the size of {key[0]!r}, and later ones have changed it. "
                    "Give it a fixed size, with every level of the outcome."
                )
            frozen[key] = then[key] if key in then and then[key].shape == values.shape else values
        return frozen

    def _on_first_scale(self, raw: Build, continues: bool) -> dict[Key, np.ndarray]:
        """Lags and censored outcomes, without the centring and scaling by later outcomes."""
        alignment, changed = Alignment(self.entry, raw), dict[Key, np.ndarray]()
        then, now = (next(iter(x.placement.scales.values())) for x in (self.entry, raw))
        for key in (key for key in self.made if key in raw.values):
            old, new = self.entry.values.get(key, np.empty(0)), raw.values[key]
            if continues and len(np.unique(old[np.isfinite(old)])) > 1:
                if new.ndim and alignment.has_moved(key) and old.shape != new.shape:
                    values = alignment.moved_back(key, self.made[key])
                    changed |= {} if values is None else {key: values}
            elif not then.is_like(now) and new.dtype.kind == "f" and self.made[key].all():
                changed[key] = (new - now.shift) / now.slope * then.slope + then.shift
        return changed

    def studied(self, build: Build) -> Recipe:
        """With what this build shows of how the function uses the outcomes."""
        raw, rng = replace(build, changed={}), np.random.default_rng(0)
        frame, placement = build.call.frame, build.placement
        for strata in _strata(placement):
            order = np.arange(len(frame))
            for stratum in np.unique(strata):
                own = rng.permutation(np.flatnonzero(strata == stratum))
                order[own] = np.roll(own, 1)
            permuted = tracing.called_with(self.call, frame, dict.fromkeys(self.outcomes, order))
            # If its rows are split by their outcomes, they must keep to their side.
            if same_places := self._placed_like(permuted, placement):
                break
            self._check_split(placement, permuted)
        alignment = Alignment(raw, same_places or self._traced(permuted))
        rows = {name: tracing.resampled(frame[name], strata, rng) for name in self.outcomes}
        other = tracing.called_with(self.call, frame, rows)
        numbers, made, local = set(self.numbers), dict(self.made), list[Key]()
        sums_trials = self.sums_trials
        rescales = any(x != Scale(log=x.log) for x in placement.scales.values())
        for key, array in build.call.arrays.items():
            values = array.value
            shuffled = alignment.old_entries(key) if key in alignment.new.values else None
            by_row = shuffled is None or not are_equal(values, shuffled)
            redrawn = other.arrays[key].value if key in other.arrays else values
            summed = not are_equal(np.sort(values, axis=None), np.sort(redrawn, axis=None))
            role = self._declared(key[0])
            is_data = array.role is Role.POTENTIAL and "prior" not in role
            # No outcome shows in the censored rows while there are none, or in a count of them.
            is_count = not values.ndim and (values.dtype == np.int64 or role == "likelihood")
            unseen = is_data and (not values.size or (is_count and not array.sizing))
            if raw.is_size(key) or not (by_row or summed or unseen):
                continue
            if is_data and values.ndim == 0 and rescales and summed and values % 1:
                raise NewhypError(
                    f"{build.describe(key)} is made from outcomes that it also rescales. Rescale "
                    "them by fixed numbers."
                )
            if array.role is Role.TRIALS and values.size > 1 and by_row:
                sums_trials = True
            elif is_data:
                made[key] = _columns_that_differ(values, shuffled if by_row else None)
            elif not (by_row and values.size > 1):
                numbers.add(key)
                local += [key] * (by_row and array.role is not Role.SHOWN)
            elif array.role is Role.PRIOR or array.sealed:
                raise leak(build, key)
            elif array.role is not Role.SHOWN:
                made[key] = _columns_that_differ(values, shuffled)
        if len({float(raw.values[key].flat[0]) for key in local}) > MAX_LOCAL_NUMBERS:
            raise leak(build, local[0])
        found = replace(self, numbers=frozenset(numbers - made.keys()), made=made)
        return replace(found, sums_trials=sums_trials, sorts_by_outcome=not same_places)

    def is_outdated(self, build: Build, added: int) -> bool:
        """Whether the last `added` outcomes move an array that was not known to follow them."""
        frame, known = build.call.frame, len(build.call.frame) - added
        rows = {name: tracing.furthest(frame[name], known or added) for name in self.outcomes}
        for donors in rows.values():
            donors[:known] = np.arange(known)
        other = tracing.called_with(self.call, frame, rows).arrays
        for key in build.arrays():
            array = build.call.arrays[key]
            excused = build.is_size(key) or (array.role is Role.TRIALS and self.sums_trials)
            if excused or key in self.numbers or key not in other:
                continue
            values, made = other[key].value, self.made.get(key, np.zeros(1, bool))
            if made.all() or are_equal(array.value, values):
                continue
            if values.shape != array.value.shape:
                return True
            moved = _columns_that_differ(array.value, values)
            if moved.shape != made.shape or np.any(moved & ~made):
                return True
        return False

    def check_ignores_index(self, index: pd.Index) -> None:
        """Where it is not clear whether the rows that it entered on are to have this index."""
        own = self.entry.call
        with suppress(NewhypError):
            own = self.call(own.frame.set_axis(index))
        if own.differs_from(self.entry.call, self.entry.arrays()):
            raise NewhypError(
                "its function reads the table's index, which has several levels, has numbers that "
                "repeat, or is missing for some rows. Move it to columns with `reset_index()`, or "
                "give every row a label of its own."
            )

    def _check_split(self, placement: Placement, permuted: Call) -> None:
        """Only censoring may send a row to one variable or another by its outcome."""
        for column in self.outcomes:
            names = [name for name in placement.observers(column) if not permuted.censors(name)]
            cells = self._traced(permuted).placement.cells if names[1:] else placement.cells
            if any(set(placement.cells[x].flat) != set(cells[x].flat) for x in names):
                raise NewhypError(
                    f"it splits the rows between {names} by their outcomes, which would count "
                    "twice. Split them by an input, or write one pm.Mixture or hurdle."
                )

    def _declared(self, potential: str) -> str:
        """What a Potential is said to be, or else its name."""
        declared = self.potentials if isinstance(self.potentials, Mapping) else {}
        return str(declared.get(potential, potential)).lower()

    def _placed_like(self, call: Call, placement: Placement) -> Build | None:
        places: tracing.Places = {}
        for name, cells in placement.cells.items():
            found = tracing.parts(cells, len(self.sources.get(name, ())) > 1)
            count = placement.outcomes.count
            places |= {(name, i): x % count + placement.skipped for i, x in enumerate(found)}
        sources = {name: self.sources.get(name, self.outcomes[:1]) for name in placement.cells}
        same = tracing.placed(call, self.outcomes, sources, places)
        return Build(call, same) if same else None


def leak(build: Build, key: Key) -> NewhypError:
    return NewhypError(
        f"{build.describe(key)} is made from the outcomes that it predicts, so they would count "
        "twice. Make it from inputs, or from earlier outcomes alone, as `shift` does; or let it "
        "be a parameter."
    )


def _may_be_a_number(raw: Build, key: Key, fixed: bool) -> bool:
    role = raw.call.arrays[key].role
    if role is Role.PRIOR:
        return fixed
    return (
        fixed
        and role in (Role.LIKELIHOOD, Role.TRIALS, Role.BOUND)
        and not raw.call.arrays[key].sizing
    )


def _columns_that_differ(values: np.ndarray, others: np.ndarray | None) -> np.ndarray:
    if values.ndim < 2:
        return np.ones(1, bool)
    own = by_column(values, axis := int(np.argmax(values.shape)))
    if others is None:
        return np.ones(len(own), bool)
    return np.array([not are_equal(*x) for x in zip(own, by_column(others, axis), strict=True)])


def _strata(placement: Placement) -> list[np.ndarray]:
    """All the rows together; and then apart by the variable that observes them, if that differs."""
    strata = np.zeros(placement.skipped + placement.outcomes.count, int)
    for position, cells in enumerate(placement.cells.values()):
        strata[placement.skipped + cells % placement.outcomes.count] = position
    strata[placement.skipped + placement.masked] = -1
    return [0 * strata, strata][: 1 + strata.any()]


def _check_repeatable(first: Call, second: Call) -> None:
    def numbers(call: Call) -> dict[bytes, str]:
        arrays = [*((key[0], x.value) for key, x in call.arrays.items()), *call.observed.items()]
        return {x.astype(np.float32).tobytes(): name for name, x in arrays if x.dtype != object}

    ours, theirs = numbers(first), numbers(second)
    for values in ours.keys() ^ theirs.keys():
        raise NewhypError(
            f"its function is random: {(ours | theirs)[values]!r} gets other numbers when it is "
            "called again on the same rows. Give it a fixed seed, and let it keep nothing between "
            "calls."
        )


def _on_shuffled_rows(
    call: Call, caller: tracing.Caller, outcomes: Sequence[str], sources: Sources
) -> tuple[bool, bool]:
    """Whether it keeps their order, and whether an input then stays where it was."""
    count = len(call.frame)
    try:
        other = caller(call.frame.iloc[np.roll(np.random.default_rng(0).permutation(count), 1)])
    except NewhypError:
        # It may insist on dates that are in order.
        return True, False
    keeps = bool(tracing.placed(other, outcomes, sources, tracing.last_rows(other, sources)))
    return keeps, keeps and any(
        x.value.shape[:1] == (count,)
        and np.any(x.value != x.value[0])
        and key in other.arrays
        and are_equal(x.value, other.arrays[key].value)
        for key, x in call.arrays.items()
        if x.role is Role.LIKELIHOOD and count > 8
    )
