"""Recognise functions that Halide expands before a compiler can see them.

Their expansions are bit tricks, or have a kink that the function has not, so differentiating
them as written would be refused or wrong.
"""

from functools import cache

import halide as hl

from ..ir.expr import Expr
from ..ir.func import scalar
from ..ir.simplify import apply
from ..ir.types import F32, Op
from ..ir.walk import Transformer
from .read import read

_HOLE = scalar("hole", F32, "hole")


@cache
def _patterns() -> list[tuple[Expr, Op]]:
    hole = hl.Param(hl.Float(32), "hole")
    patterns = []
    for expand, op in ((hl.erf, Op.ERF), (hl.fast_log, Op.LOG), (hl.fast_exp, Op.EXP)):
        f = hl.Func()
        f[()] = expand(hole)
        pipeline = read(hl.serialize_pipeline(hl.Pipeline(f)), {hole.name(): _HOLE}, [()])
        patterns.append((pipeline.outputs[0][0].values[0], op))
    return patterns


def _match(pattern: Expr, e: Expr, bound: dict[Expr, Expr]) -> bool:
    if pattern in bound:
        return bound[pattern] is e
    if pattern.op is not Op.READ:
        if (pattern.op, pattern.type, pattern.attr) != (e.op, e.type, e.attr):
            return False
        # Int32 operands are kept in an order that depends on what they are.
        for args in (e.args, e.args[::-1]) if e.type.kind == "i" else (e.args,):
            attempt = dict(bound)
            if all(_match(p, a, attempt) for p, a in zip(pattern.args, args, strict=True)):
                bound |= attempt
                break
        else:
            return False
    bound[pattern] = e
    return True


def recognise_approximations() -> Transformer:
    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.type == F32 and e.depth > 8:
            for pattern, op in _patterns():
                bound: dict[Expr, Expr] = {}
                if _match(pattern, e, bound):
                    return apply(op, recogniser.rewriter(bound[_HOLE[()]]))
        return None

    recogniser = Transformer(on_expr=on_expr)
    return recogniser
