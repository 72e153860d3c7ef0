"""Recognise the scatters that are the transposes of boundary conditions."""

from typing import NamedTuple

from ..ir.bounds import as_clamp
from ..ir.expr import Expr, free_variables
from ..ir.func import Box, Func, Kind, Range
from ..ir.simplify import maximum, minimum, select, within
from ..ir.types import Op
from ..ir.walk import is_gather
from .mirrors import Boundary, as_boundary, is_mirror


class Margin(NamedTuple):
    """A write index that is its own variable from `low` to `high`, as a boundary condition's is."""

    variable: Expr
    low: Expr
    high: Expr
    boundary: Boundary | None  # None for a clamp: what lies outside lands on the nearest edge

    @property
    def is_local(self) -> bool:
        """Whether it lands near the edge that it lies beyond, so that tiles can fold it."""
        return self.boundary is None or is_mirror(self.boundary)

    def steps(self, domain: Range, tile: Range) -> Range:
        """The part of the domain that a tile adds up. It has a margin only if that lands in it."""
        (start, end), (first, last) = domain, tile

        def lands(edge: Expr, side: Range) -> Expr:
            if self.boundary is None:
                return within(edge, first, last)
            low, high = self.boundary.landing(side)
            return (side[0] <= side[1]) & (low <= last) & (first <= high)

        before, after = (start, minimum(self.low - 1, end)), (maximum(self.high + 1, start), end)
        return (
            select(lands(self.low, before), start, maximum(maximum(first, self.low), start)),
            select(lands(self.high, after), end, minimum(minimum(last, self.high), end)),
        )


def _margin(index: Expr, domain: Box) -> Margin | None:
    boundary = as_boundary(index)
    parts = boundary[:3] if boundary else as_clamp(index)
    if not parts or parts[0].op is not Op.RVAR or free_variables(index) != [parts[0]]:
        return None
    r, low, high = parts
    if low is None:
        assert high is not None
        low = minimum(domain[r.attr][0], high)
    high = domain[r.attr][1] if high is None else high
    return None if is_gather(index) else Margin(r, low, maximum(high, low), boundary)


def margins(f: Func, gpu: bool = False) -> dict[int, Margin]:
    """If `f` is the transpose of a boundary condition, the dimensions that fold back.

    A GPU folds only clamps back, and leaves other boundaries to its atomic scatters.
    """
    if f.kind is not Kind.FOLD or f.attr is not Op.ADD or len(f.writes) != 1:
        return {}
    found = {d: _margin(i, f.domain) for d, i in enumerate(f.writes[0].index) if not f.is_pure(d)}
    valid = {d: margin for d, margin in found.items() if margin and not (gpu and margin.boundary)}
    is_all = len({m.variable for m in valid.values()}) == len(found) == len(f.domain)
    return valid if is_all else {}
