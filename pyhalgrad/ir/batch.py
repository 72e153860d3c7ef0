"""Map a pipeline over one more, outermost, dimension."""

from collections.abc import Mapping, Sequence

from .expr import ZERO, Expr, rvar, var
from .func import Func, Write, define, reduce, state
from .simplify import clamp
from .types import I32, Op
from .walk import Rewriter, funcs, producers


def batch(
    outputs: Sequence[Func], batched: Mapping[Func, Func], count: Expr | None = None
) -> list[Func]:
    """`batched` gives, for some Funcs, a replacement that has the extra dimension.

    An output that uses none of them comes back as it is. Give the `count` of items wherever a
    size may be computed from them.
    """
    done = dict(batched)
    for f in funcs(outputs):
        if f not in done and any(p in done for p in producers(f)):
            done[f] = _batched(f, done)
            if count is not None and f.rank == 0 and f.types == (I32,):
                done[f] = _bounded(done[f], count)
    return [done.get(f, f) for f in outputs]


def _bounded(f: Func, count: Expr) -> Func:
    """The same integer for each item, between limits that hold for all, so it can size a buffer."""
    least, most = (
        reduce(f.name, op, 0, [(ZERO, count - 1)], f[[rvar(0)]]).here for op in (Op.MIN, Op.MAX)
    )
    return define(f.name, 1, clamp(f.here, least, most))


def _batched(f: Func, done: Mapping[Func, Func]) -> Func:
    item = var(f.rank)

    def rule(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op is Op.READ and e.func in done:
            return done[e.func].read((*args, item), e.attr[1])
        return state(e.type, (*args, item), e.attr) if e.op is Op.SELF else None

    new = f.map_exprs(Rewriter(rule))
    if not all(end.is_uniform for ends in new.domain for end in ends):
        raise ValueError(f"the extent of '{f.name}' cannot differ between the items of a batch")
    writes = tuple(Write((*index, item), values) for index, values in new.writes)
    return new.replace(rank=f.rank + 1, writes=writes)
