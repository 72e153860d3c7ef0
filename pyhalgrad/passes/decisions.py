"""A value that decides a place or a case has the same bits wherever it is computed.

A plan may compute one value in several kernels, and a product may fuse with a sum in one of them
and not in another. Where `floor(x * s + t)` is an index, the gradient would then go to the wrong
pixel. So every product that a decision depends on is rounded: `floor(rounded(x * s) + t)`.
"""

from collections.abc import Iterable

from ..ir.expr import MEMORY, STATE, VARYING, Expr
from ..ir.func import Func, Kind, Role, define
from ..ir.nominal import is_long
from ..ir.program import Program
from ..ir.simplify import apply, rebuild
from ..ir.types import LIBRARY, ROUNDINGS, Op
from ..ir.walk import Transformer, funcs, nodes, postorder

# Minima, maxima and absolute values are here because their slopes have cases.
_DECIDING = ROUNDINGS | {
    Op.LT, Op.LE, Op.EQ, Op.MIN, Op.MAX, Op.ABS, Op.MOD, Op.FMOD, Op.REINTERPRET, Op.ROUNDED,
}  # fmt: skip
# What may end in a product.
_FUSIBLE = LIBRARY - ROUNDINGS - {Op.SQRT, Op.EXP, Op.EXP2} | {Op.MUL}


def _results(f: Func) -> list[Expr]:
    return [*f.values, *(v for write in f.writes for v in write.values)]


def _decisive(order: Iterable[Func]) -> set[Expr]:
    """The floats that decisions depend on, through any number of Funcs."""
    roots = []
    for f in order:
        roots += _results(f) if f.kind is Kind.FOLD and f.op is not Op.ADD else []
        for e in nodes(f.exprs):
            if e.op in _DECIDING or (e.op is Op.CAST and not e.type.is_float):
                roots += [*e.args, *(_results(f) if e.mask & STATE else ())]

    def sources(e: Expr) -> Iterable[Expr]:
        return (x for x in (_results(e.func) if e.op is Op.READ else e.args) if x.type.is_float)

    return set(postorder((e for e in roots if e.type.is_float), sources))


def round_decisions(program: Program) -> Program:
    decisive = _decisive(funcs(program.roots))
    sums = {e.func for e in decisive if e.op is Op.READ and e.func.op is Op.ADD}

    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        # The driver computes what is uniform, and fuses nothing.
        if e.op in _FUSIBLE and e in decisive and e.mask & (VARYING | MEMORY):
            return apply(Op.ROUNDED, rebuild(e, args))
        return None

    def on_func(old: Func, f: Func) -> Func:
        # Two kernels may add up a long sum's terms in different orders, so only one of them does.
        is_regrouped = old in sums and not f.scatters and any(map(is_long, f.domain))
        return define(f.name, f.rank, f.here, Role.PINNED) if is_regrouped and f.rank else f

    return program.map_roots(Transformer(on_expr=on_expr, on_func=on_func).func)
