"""Which float32 sums could drift, and their float64 forms.

Added one by one, n terms can be off by n roundings. A reduction keeps that in check as it runs
(see codegen/sums.py). A scatter cannot tell how many terms land in one place, so it uses float64.
"""

import math
from collections.abc import Iterable

from ..ir.expr import DATA, ZERO, Expr, const
from ..ir.func import Func, Kind, Range, Write, define, extent, fold
from ..ir.margins import margins
from ..ir.nominal import is_long, nominal
from ..ir.prove import is_at_most
from ..ir.simplify import apply, cast
from ..ir.types import F32, Op
from ..ir.walk import nodes

RUN = 256  # terms that may be added one by one
_NARROW = 16  # elements of a margin


def is_short(domain: Iterable[Range]) -> bool:
    return math.prod(max(extent(ends).range[1], 0) for ends in domain) <= RUN


def is_narrow(width: Expr) -> bool:
    """Whether a margin is only a few elements wide in any call."""
    # One that follows a single size, and does not grow with it, is what rounding leaves over.
    sizes = [e for e in nodes([width]) if e.op is Op.SIZE]
    is_left_over = len(sizes) == 1 and sizes[0].attr.scales and not width.mask & DATA
    if is_left_over and nominal(width) <= _NARROW and not is_long((ZERO, width + _NARROW)):
        return True
    return is_at_most(width, const(_NARROW))


def may_drift(f: Func) -> bool:
    if f.kind is not Kind.FOLD or f.op is not Op.ADD or f.type != F32 or is_short(f.domain):
        return False
    widths = [
        width
        for r, edges in margins(f).values()
        for width in (edges.low - f.domain[r.attr][0], f.domain[r.attr][1] - edges.high)
    ]
    return not widths or not all(map(is_narrow, widths))


def widened(f: Func) -> Func:
    writes = [Write(index, (apply(Op.WIDEN, value),)) for index, (value,) in f.writes]
    return fold(f.name, Op.ADD, f.domain, writes)


def in_float64(f: Func) -> Func:
    """`f`, added up in float64 and rounded once."""
    return define(f.name, f.rank, cast(F32, widened(f).here))
