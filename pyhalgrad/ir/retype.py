"""Run a float32 pipeline in float64."""

from collections.abc import Mapping

from .expr import Expr, const
from .func import Func, state
from .simplify import cast, reinterpret
from .types import F32, F64, Op
from .walk import Transformer


def promote(known: Mapping[Func, Func], sizes: Mapping[Expr, Expr]) -> Transformer:
    """Float32 arithmetic becomes float64. Literals keep their float32 values."""

    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op is Op.REINTERPRET:
            result = reinterpret(e.type, cast(e.args[0].type, args[0]))
            return cast(F64, result) if e.type == F32 else result
        if e.type == F32 and e.op is Op.CONST:
            return const(e.attr, F64)
        if e.type == F32 and e.op is Op.CAST:
            return cast(F64, args[0])
        return state(F64, args, e.attr) if e.type == F32 and e.op is Op.SELF else sizes.get(e)

    return Transformer(on_expr=on_expr, known=known)
