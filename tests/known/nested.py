"""Nested adaptive quadrature of a log density in a few dimensions, with NumPy alone.

Each axis is bisected where the log density bends and may hold mass. An inner axis is searched anew
for each value of the outer ones, so a thin, curved ridge costs no more than a round peak.
"""

import numpy as np

ROUNDS = 70
# Lines this many nats below the best of their axis need no accuracy.
NEGLIGIBLE = 35.0


def log_integral(log_density, knots, tolerance=1e-4):
    """The log integral of `log_density(points)`, whose points have shape (count, axes).

    `knots[axis](outer)` gives the starting knots of an axis, outermost axis first, for each row of
    the outer coordinates. They span its range, and have one near each mode that may be isolated.
    """
    best = np.full(len(knots), -np.inf)

    def over_inner_axes(outer):
        axis = outer.shape[1]
        if axis == len(knots):
            values = log_density(outer)
            return np.where(np.isfinite(values), values, -np.inf)
        x = np.asarray(knots[axis](outer), float)
        x = np.sort(np.broadcast_to(x, (len(outer), x.shape[-1])))
        distinct = np.diff(x, prepend=-np.inf) > 0
        line, x = np.nonzero(distinct)[0], x[distinct]
        f = over_inner_axes(np.c_[outer[line], x])
        totals = np.full(len(outer), -np.inf)
        for _ in range(ROUNDS):
            masses, errors = _intervals(line, x, f)
            starts = np.flatnonzero(np.diff(line, prepend=-1))
            totals[line[starts]] = np.logaddexp.reduceat(np.r_[masses, -np.inf], starts)
            best[axis] = max(best[axis], np.max(f + np.log(_shorter_side(line, x))))
            allowed = np.maximum(totals + np.log(tolerance), best[axis] - NEGLIGIBLE)
            middles = (x[:-1] + x[1:]) / 2
            split = np.flatnonzero((errors > allowed[line[:-1]]) & (x[:-1] < middles))
            split = split[middles[split] < x[split + 1]]
            if not len(split):
                break
            new = over_inner_axes(np.c_[outer[line[split]], middles[split]])
            unfinished = np.isin(np.arange(len(outer)), line[split])
            line, x, f = (
                np.insert(old, split + 1, more)
                for old, more in [(line, line[split]), (x, middles[split]), (f, new)]
            )
            line, x, f = (values[unfinished[line]] for values in (line, x, f))
        return totals

    with np.errstate(all="ignore"):
        return float(over_inner_axes(np.empty((1, 0)))[0])


def _shorter_side(line, x):
    """A width that each knot can claim without overstating its mass by much."""
    widths = np.where(np.diff(line) == 0, np.diff(x), np.inf)
    return np.minimum(np.r_[np.inf, widths], np.r_[widths, np.inf]).clip(max=1e-3)


def _intervals(line, x, f):
    """The log mass between each knot and the next, and the log of how far that may be off."""
    inside, width = np.diff(line) == 0, np.diff(x)
    high, fall = np.maximum(f[:-1], f[1:]), np.abs(np.diff(f))
    slope = np.where(inside, np.diff(f) / width, np.nan)
    curvature = np.r_[np.nan, 2 * np.diff(slope) / (width[:-1] + width[1:]), np.nan]
    left, right = curvature[:-1] * width**2, curvature[1:] * width**2
    bend = np.nan_to_num(np.fmax(np.abs(left), np.abs(right)), nan=np.inf)
    # Exact for an exponential, and corrected for a slight curvature.
    shape = np.where(fall > 1e-9, np.log(-np.expm1(-fall) / fall), 0.0)
    correction = np.where(bend < 2, -np.nan_to_num(left + right) / 24, 0.0)
    masses = np.log(width) + high + shape + correction
    # A peak between two knots is no higher than the neighbouring chords, extended.
    rise = f[:-1] + np.r_[np.nan, slope[:-1]].clip(0) * width
    ceiling = np.fmin(rise, f[1:] - np.r_[slope[1:], np.nan].clip(max=0) * width)
    ceiling = np.fmax(high, np.where(ceiling < np.inf, ceiling, high + NEGLIGIBLE))
    errors = np.log(width) + ceiling + np.log(np.minimum(1, bend**2 / 12 + bend / 200))
    live = inside & (high > -np.inf)
    return np.where(live & (masses < np.inf), masses, -np.inf), np.where(live, errors, -np.inf)
