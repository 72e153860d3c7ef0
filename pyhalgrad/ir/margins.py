"""Scatters that are the transposes of boundary conditions: only their margins really scatter."""

from functools import lru_cache
from typing import NamedTuple

from .boundaries import POSITION, Boundary, boundary_of
from .bounds import as_clamp, ranges_of
from .expr import PURE_VARS, Expr
from .func import Box, Func, Range
from .simplify import maximum, minimum, select
from .types import Op


class Margin(NamedTuple):
    """A write index that is its own variable in the interior, but for a shift."""

    variable: Expr
    boundary: Boundary

    @property
    def shift(self) -> Expr:
        return self.boundary.inside - POSITION

    @property
    def is_clamp(self) -> bool:
        """Whether all that lies outside lands on the nearest edge."""
        parts = as_clamp(self.boundary.function)
        return parts is not None and parts[0] is POSITION

    def sides(self, domain: Range, tile: Range) -> list[tuple[Range, Expr]]:
        """The two margins, each with whether any of it lands in a tile of the target."""
        found = []
        for side in self.boundary.sides(domain):
            low, high = self.boundary.landing(side)
            found.append((side, (side[0] <= side[1]) & (low <= tile[1]) & (tile[0] <= high)))
        return found

    def steps(self, domain: Range, tile: Range) -> Range:
        """A range that holds the tile, and all that lands in it."""
        first, last = tile
        for (low, high), lands in self.sides(domain, tile):
            first = select(lands, minimum(first, low), first)
            last = select(lands, maximum(last, high), last)
        return first, last


def _margin(index: Expr, domain: Box) -> Margin | None:
    boundary = boundary_of(index, ranges_of((), domain)) if not index.mask & PURE_VARS else None
    if boundary is None or boundary.position.op is not Op.RVAR:
        return None
    margin = Margin(boundary.position, boundary)
    return margin if margin.shift.is_uniform else None


@lru_cache(maxsize=1024)
def margins(f: Func, gpu: bool = False) -> dict[int, Margin]:
    """If `f` is the transpose of a boundary condition, the dimensions that fold back.

    A GPU folds only clamps back, and leaves other boundaries to its atomic scatters.
    """
    if f.op is not Op.ADD or len(f.writes) != 1:
        return {}
    found = {d: _margin(i, f.domain) for d, i in enumerate(f.writes[0].index) if not f.is_pure(d)}
    valid = {d: margin for d, margin in found.items() if margin and (margin.is_clamp or not gpu)}
    is_all = len({m.variable for m in valid.values()}) == len(found) == len(f.domain)
    return valid if is_all else {}
