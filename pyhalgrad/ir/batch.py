"""Map a pipeline over one more, outermost, dimension."""

from collections.abc import Mapping, Sequence

from .expr import Expr, var
from .func import Func, Write, state
from .types import Op
from .walk import Rewriter, funcs, producers


def batch(outputs: Sequence[Func], batched: Mapping[Func, Func]) -> list[Func]:
    """`batched` gives, for some Funcs, a replacement that has the extra dimension.

    An output that uses none of them comes back as it is.
    """
    done = dict(batched)
    for f in funcs(outputs):
        if f not in done and any(p in done for p in producers(f)):
            done[f] = _batched(f, done)
    return [done.get(f, f) for f in outputs]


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
