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


def averaged(values: hl.Func, radius: hl.Expr) -> Averaged:
    r = hl.RDom([(-radius, 2 * radius + 1)])
    share, name = 1 / hl.f32(2 * radius + 1), values.name()
    column = define(f"{name}_column", (x, y, c), hl.sum(values[x, y + r.x, c]) * share)
    mean = define(f"{name}_mean", (x, y, c), hl.sum(column[x + r.x, y, c]) * share)
    return Averaged(values, column, mean)


def covariance(
    name: str, a: Averaged, b: Averaged, radius: hl.Expr, i: hl.Expr = c, j: hl.Expr = c
) -> hl.Func:
    """The covariance, as a Func of `[x, y, c]`, of channel `i` of `a` with channel `j` of `b`.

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
        return hl.sum(plus + a_step * b_step) * (1 / hl.f32(2 * radius + 1)) - a_drift * b_drift

    within = spread(
        (a.values[x, y + r.x, i], a.column[x, y, i]), (b.values[x, y + r.x, j], b.column[x, y, j])
    )
    within = define(f"{name}_column", (x, y, c), within)
    whole = spread(
        (a.column[x + r.x, y, i], a.mean[x, y, i]),
        (b.column[x + r.x, y, j], b.mean[x, y, j]),
        within[x + r.x, y, c],
    )
    return define(name, (x, y, c), whole)
