"""Packs: up to four channels side by side in memory.

A gather or a scatter visits one pixel at a time, and can then move a whole pack at once. All else
that it needs, its indices and its weights, is worked out beforehand in vectors of pixels.
"""

from collections.abc import Callable, Sequence

from ..ir.bounds import as_clamp
from ..ir.expr import MEMORY, Expr, const, var
from ..ir.func import Func, Kind, Range, Role, extent
from ..ir.prove import is_at_most
from ..ir.simplify import clamp, maximum
from ..ir.types import Op
from ..ir.walk import outline, reads_of

PACK = 4  # LLVM takes a minute to optimise the shuffles that transpose 8


def is_pack(f: Func) -> bool:
    return f.role is Role.PACKED or f.role is Role.BY_PIXEL


def lanes_of(f: Func) -> int:
    """How many channels one load fetches, in a Func that runs pixel by pixel; 0 in any other.

    A load of 4 would run past the end of a caller's array that has 3.
    """
    if f.role is not Role.BY_PIXEL:
        return 0
    given = [read.func for read in reads_of(f) if read.func.is_input and var(0) in read.args]
    return min((extent(table.domain[0]).attr for table in given), default=PACK)


def packed(name: str, e: Expr, lane: Expr, first: Sequence[Expr] = ()) -> Expr:
    """`e` as a read of a pack along `lane`. Reads of one map share a pack, wherever they read."""
    moving = [d for d, i in enumerate(e.args) if i.mask & lane.mask] if e.op is Op.READ else []
    if len(moving) != 1 or e.args[moving[0]] is not lane or e.func.kind is not Kind.MAP:
        return outline(name, e, Role.PACKED, [lane, *first])
    whole = outline(name, e.func.here, Role.PACKED, [var(moving[0])])
    return whole.func[[e.args[v.attr] for v in whole.args]]


def limits(index: Expr) -> Range | None:
    """The ends that clamps of integers hold an index between, whatever the data is."""
    shift = 0
    while True:
        terms, constant = index.form
        if list(terms.values()) != [1]:
            return None
        [index], shift = terms, shift + constant
        if index.op is not Op.READ or index.func.kind is not Kind.MAP:
            break
        index = index.func.values[0]
    _, low, high = as_clamp(index) or (index, None, None)
    if low is None or high is None:
        least, most = index.range
        is_small = least > -(1 << 20) and most < 1 << 20 and index.op in (Op.MIN, Op.MAX)
        return (const(least + shift), const(most + shift)) if is_small else None
    return low + shift, maximum(low, high) + shift


def needless_clamp(e: Expr) -> tuple[Expr, Expr, Expr] | None:
    """`(inner, low, high)` if `e` clamps a stored index that is already within those limits."""
    inner, low, high = (e.mask & MEMORY and as_clamp(e)) or (e, None, None)
    if low is None or high is None or not (found := limits(inner)):
        return None
    high = maximum(low, high)
    return (inner, low, high) if is_at_most(low, found[0]) and is_at_most(found[1], high) else None


def looked_up(index: Expr, store: Callable[[Expr], Expr]) -> Expr:
    """A clamped index, as a read of the map that `store` makes of it."""
    ends = limits(index) if as_clamp(index) and not needless_clamp(index) else None
    return clamp(store(index), *ends) if ends else index
