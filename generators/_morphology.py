"""The extreme value under a flat footprint."""

from collections.abc import Callable

import halide as hl

from ._shared import c, define, padded, x, y

FOOTPRINTS = ("square", "disk")


def extreme(
    pick: Callable[[hl.Expr], hl.Expr], image: hl.ImageParam, radius: hl.Expr, footprint: str
) -> hl.Expr:
    """Reduce the footprint around `[x, y, c]` with `pick`: `hl.maximum` or `hl.minimum`."""
    # Further than the image's own size, a footprint meets only more copies of the edge.
    reaches = (hl.min(radius, size) for size in (image.width(), image.height()))
    across, down = ((-reach, 2 * reach + 1) for reach in reaches)
    source = padded(image)
    if footprint == "disk":
        r = hl.RDom([across, down])
        r.where(r.x * r.x + r.y * r.y <= radius * radius)
        return pick(source[x + r.x, y + r.y, c])
    r = hl.RDom([down])
    column = define("column_extreme", (x, y, c), pick(source[x, y + r.x, c]))
    r = hl.RDom([across])
    return pick(column[x + r.x, y, c])
