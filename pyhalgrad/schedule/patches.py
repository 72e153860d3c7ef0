"""A scatter over an image, in patches, so that it scales with the threads and repeats exactly.

Each tile measures the box that its indices hit, adds up its writes in a float64 window of that box,
and leaves the result as a patch. Whoever reads the target adds up the patches that overlap its own
tile, in their order. Where a tile's writes go everywhere, the driver starts again with a few tasks,
whose windows are each the whole target.
"""

from functools import reduce

from ..ir.expr import TRUE, Expr, const, rvar, var, variables
from ..ir.func import Box, Func, Kind, Write, identity
from ..ir.simplify import cast, clamp, minimum, select
from ..ir.types import F32, I32, Op, Type
from ..ir.walk import substitute
from .bodies import Body
from .borders import Part
from .plan import Local, Nest, Update, Vectors, local


def patch_type(f: Func) -> Type:
    is_widened = any(write.values[0].op is Op.WIDEN for write in f.writes)
    return F32 if is_widened else f.type


def scattered(f: Func) -> list[int]:
    return [d for d in range(f.rank) if not f.is_pure(d)]


def measuring(body: Body) -> Part:
    """For each scattered dimension: the least index that a tile writes, and minus the greatest."""
    f = body.funcs[0]
    pure = [d for d in range(f.rank) if f.is_pure(d)]
    ends = tuple(
        reduce(minimum, (write.index[d] * sign for write in f.writes))
        for d in scattered(f)
        for sign in (1, -1)
    )
    used = [d for d in pure if any(e.mask & var(d).mask for e in ends)]
    steps = {var(d): rvar(len(body.domain) + i) for i, d in enumerate(used)}
    write = Write((), tuple(substitute(e, steps) for e in ends))
    update = Update((*body.domain, *(body.box[d] for d in used)), (write,))
    starts = (identity(Op.MIN, I32),) * len(ends)
    nest = Nest(Kind.FOLD, (), starts, (), (), body.measuring, (update,), Op.MIN)
    return Part("measure", nest, ~local(Local.IS_WHOLE))


def window_box(body: Body, measured: list[Expr]) -> Box:
    """`measured` are the results of `measuring`."""
    box, is_whole = list(body.box), local(Local.IS_WHOLE)
    for i, d in enumerate(scattered(body.funcs[0])):
        first, last = body.whole[d]
        low = clamp(measured[2 * i], first, last)
        box[d] = low, clamp(-measured[2 * i + 1], low, last)
    return tuple(
        (select(is_whole, first, low), select(is_whole, last, high))
        for (first, last), (low, high) in zip(body.whole, box, strict=True)
    )


def _plain(box: Box, value: Expr) -> Nest:
    """Its vectors run along dimension 0, which may have any length."""
    order = tuple(range(len(box)))
    return Nest(Kind.MAP, box, (value,), order, (var(0),), Vectors(var(0)))


def closing(f: Func, box: Box) -> Part:
    """Rounds a window to its patch."""
    return Part("patch", _plain(box, cast(patch_type(f), f.here)), local(Local.ENDS_PATCH))


def clearing(collected: Func, box: Box) -> Part:
    return Part("start", _plain(box, const(0, collected.type)), TRUE)


def collecting(collected: Func, patches: Func) -> Part:
    """Adds one patch, where it overlaps the box. `patches` stands for the patch, with its type."""
    box = tuple(
        (local(Local.OVERLAP, 2 * d), local(Local.OVERLAP, 2 * d + 1)) for d in range(patches.rank)
    )
    write = Write(variables(patches.rank), (cast(collected.type, patches.here),))
    nest = _plain(box, const(0, collected.type))._replace(
        kind=Kind.FOLD, op=Op.ADD, updates=(Update((), (write,)),), accumulates=True
    )
    return Part("patches", nest, TRUE)
