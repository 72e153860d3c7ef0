"""Cut very deep expressions into Funcs, since Halide's compile time grows faster than depth."""

from collections.abc import Iterable

from .expr import STATE, Expr
from .func import Func
from .simplify import rebuild
from .types import Op
from .walk import Transformer, funcs, nodes, outline, reads_of

_BAND = 32  # levels of an expression that stay together
_LONG = 4 * _BAND  # the depth from which an expression is cut


def outline_chains(outputs: Iterable[Func]) -> Transformer:
    """An iteration unrolled in Python becomes a chain of Funcs, of a few steps each."""
    names: dict[Expr, str] = {}
    for f in funcs(outputs):
        deep = [e for e in f.exprs if e.depth >= _LONG]
        if not deep:
            continue
        # An index must stay whole, for its bounds to be found.
        indices = [i for read in reads_of(f) for i in read.args]
        indices += [i for write in f.writes for i in write.index]
        fixed = set(nodes([*indices, *(end for ends in f.domain for end in ends)]))
        for e in nodes(deep):
            for arg in e.args:
                crosses = _BAND // 2 < arg.depth < e.depth // _BAND * _BAND
                if crosses and arg.type.is_float and arg not in fixed and not arg.mask & STATE:
                    names[arg] = f.name

    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        is_cut = e in names and e.op is not Op.READ
        return outline(f"{names[e]}_step", rebuild(e, args)) if is_cut else None

    return Transformer(on_expr=on_expr)
