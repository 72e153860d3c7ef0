"""Statistics over the square window that reaches `radius` pixels each way."""

from typing import Any, NamedTuple

import halide as hl

from pyhalgrad import stop_gradient

from ._shared import c, define, x, y


class Averaged(NamedTuple):
    """A Func of `[x, y, c]`, with its means over the window's middle column and over all of it."""

    values: hl.Func
    column: hl.Func
    mean: hl.Func


def _mean(term: hl.Expr, radius: hl.Expr) -> hl.Expr:
    return hl.sum(term) * (1 / hl.cast(term.type(), 2 * radius + 1))


def averaged(values: hl.Func, radius: hl.Expr, *, centred: bool = False) -> Averaged:
    """With `centred`, what is summed is each value's step from the middle one.

    A flat window's mean is then exact, and so its variance is 0, however bright it is.
    """
    r = hl.RDom([(-radius, 2 * radius + 1)])

    def along(name: str, source: hl.Func, term: hl.FuncRef) -> hl.Func:
        if not centred:
            return define(name, (x, y, c), _mean(hl.Expr(term), radius))
        middle = stop_gradient(source[x, y, c])
        return define(name, (x, y, c), middle + _mean(term - middle, radius))

    column = along(f"{values.name()}_column", values, values[x, y + r.x, c])
    return Averaged(values, column, along(f"{values.name()}_mean", column, column[x + r.x, y, c]))


def covariance(name: str, a: Averaged, b: Averaged, radius: hl.Expr, i: hl.Expr = c) -> hl.Func:
    """The covariance, as a Func of `[x, y, c]`, of channel `i` of `a` with channel `c` of `b`.

    It is the covariance within the window's columns plus that between them. The usual
    E[ab] - E[a]E[b] has an error of 1e-7 in float32, which swamps a small regulariser where the
    image is flat.
    """
    r = hl.RDom([(-radius, 2 * radius + 1)])

    def spread(a: tuple[hl.Expr, hl.Expr], b: tuple[hl.Expr, hl.Expr], plus: Any = 0) -> hl.Expr:
        """Of two (value, mean) pairs. Any centre gives the same covariance, so it is held fixed."""
        (a_step, a_drift), (b_step, b_drift) = (
            (value - stop_gradient(mean), mean - stop_gradient(mean)) for value, mean in (a, b)
        )
        return _mean(plus + a_step * b_step, radius) - a_drift * b_drift

    within = spread(
        (a.values[x, y + r.x, i], a.column[x, y, i]), (b.values[x, y + r.x, c], b.column[x, y, c])
    )
    within = define(f"{name}_column", (x, y, c), within)
    whole = spread(
        (a.column[x + r.x, y, i], a.mean[x, y, i]),
        (b.column[x + r.x, y, c], b.mean[x, y, c]),
        within[x + r.x, y, c],
    )
    return define(name, (x, y, c), whole)


def weighted_average(values: hl.Func, weight: hl.Func, radius: hl.Expr) -> hl.Func:
    """Of `values[x + dx, y + dy, c]` over a square window, by `weight[x, y, dx, dy]`.

    What is averaged is each value's step from the middle one, so that the slope in a weight is
    not the difference of two large numbers where the image is bright and flat.
    """
    r = hl.RDom([(-radius, 2 * radius + 1)] * 2)
    middle = stop_gradient(values[x, y, c])
    total = hl.sum(weight[x, y, r.x, r.y] * (values[x + r.x, y + r.y, c] - middle))
    weights = define("weights", (x, y), hl.sum(weight[x, y, r.x, r.y]))
    return define("average", (x, y, c), middle + total * (1 / weights[x, y]))
