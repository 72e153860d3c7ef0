"""Bounds of a mirrored boundary condition, tight enough for a tile at an edge to stay small.

Its index is `select(x < low || x > high, outside(x), clamp(x, low, high))`, where `outside` takes a
remainder. By ordinary intervals that could be anywhere in the image.
"""

from functools import lru_cache
from typing import NamedTuple

from ..ir.bounds import Interval, as_clamp
from ..ir.expr import Expr, node
from ..ir.func import Range
from ..ir.nominal import nominal
from ..ir.simplify import eq, maximum, minimum, select
from ..ir.types import I32, Op
from ..ir.walk import is_gather
from .sizes import DriverIntervals

_PROBE = 4  # elements beyond an edge


class Boundary(NamedTuple):
    inner: Expr
    low: Expr
    high: Expr
    outside: Expr

    def landing(self, ends: Range) -> Range:
        """Where a range that lies beyond one edge is read from."""
        low, high = _Narrow({self.inner: ends})(self.outside)
        whole = DriverIntervals({})(self.outside)
        first, last = (whole[0] if low is None else low), (whole[1] if high is None else high)
        assert first is not None and last is not None
        return node(Op.OPAQUE, I32, (first,)), node(Op.OPAQUE, I32, (last,))


class _Narrow(DriverIntervals):
    """Decides at run time which period, sign and branch a range falls in."""

    def _derive(self, e: Expr) -> Interval:
        loose = super()._derive(e)
        test = e.args[0] if e.op is Op.SELECT else None
        if e.type != I32 or loose[0] is None or loose[1] is None:
            return loose
        if test is not None and test.op is Op.LE and test.args[1].type == I32:
            (least, most), arms = self(test.args[1]), (self(e.args[1]), self(e.args[2]))
            if least is not None and most is not None:
                low, high = (
                    select(least >= 0, a, select(most < 0, b, either))  # type: ignore[arg-type]
                    for a, b, either in zip(*arms, loose, strict=True)
                )
                return low, high
        a, b = self(e.args[0]) if e.op in (Op.MOD, Op.ABS) else (None, None)
        if a is None or b is None:
            return loose
        if e.op is Op.ABS:
            return maximum(maximum(a, -b), 0), loose[1]
        if not self.is_point(m := e.args[1]):
            return loose
        is_unbroken = eq(a // m, b // m)
        return select(is_unbroken, a % m, loose[0]), select(is_unbroken, b % m, loose[1])


def as_boundary(index: Expr) -> Boundary | None:
    parts = as_clamp(index.args[2]) if index.op is Op.SELECT and index.type == I32 else None
    inner, low, high = parts or (index, None, None)
    if low is None or high is None or index.args[0] is not (inner < low) | (inner > high):
        return None
    return None if is_gather(index) else Boundary(inner, low, high, index.args[1])


@lru_cache(maxsize=1024)
def is_mirror(boundary: Boundary) -> bool:
    """Whether what lies just beyond an edge is read from near it. Only speed depends on this."""
    _, low, high, outside = boundary
    if None in DriverIntervals({})(outside):
        return False
    sides = {low: (low - _PROBE, low - 1), high: (high + 1, high + _PROBE)}
    ends = ((edge, end) for edge, side in sides.items() for end in boundary.landing(side))
    return all(abs(nominal(end) - nominal(edge)) <= 2 * _PROBE for edge, end in ends)


class TileIntervals(DriverIntervals):
    def _derive(self, e: Expr) -> Interval:
        if not (boundary := as_boundary(e)) or not is_mirror(boundary):
            return super()._derive(e)
        (a, b), (first, last) = self(boundary.inner), self(e.args[2])
        if a is None or b is None or first is None or last is None:
            return super()._derive(e)
        for side in (a, minimum(b, boundary.low - 1)), (maximum(a, boundary.high + 1), b):
            low, high = boundary.landing(side)
            first = select(side[0] <= side[1], minimum(first, low), first)
            last = select(side[0] <= side[1], maximum(last, high), last)
        return first, last
