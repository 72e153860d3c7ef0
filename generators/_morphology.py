"""The extreme value under a flat footprint."""

from collections.abc import Callable

import halide as hl

from ._shared import c, define, padded, x, y

FOOTPRINTS = ("square", "disk")


def extreme(
    pick: Callable[[hl.Expr], hl.Expr], image: hl.ImageParam, radius: hl.Expr, footprint: str
) -> hl.Expr:
    """Reduce the footprint around `[x, y, c]` with `pick`: `hl.maximum` or `hl.minimum`."""
    source, span = padded(image), (-radius, 2 * radius + 1)
    if footprint == "disk":
        r = hl.RDom([span, span])
        r.where(r.x * r.x + r.y * r.y <= radius * radius)
        return pick(source[x + r.x, y + r.y, c])
    r = hl.RDom([span])
    column = define("column_extreme", (x, y, c), pick(source[x, y + r.x, c]))
    return pick(column[x + r.x, y, c])
