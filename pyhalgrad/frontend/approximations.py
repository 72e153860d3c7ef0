"""Recognise functions that Halide expands before a compiler can see them.

Their expansions are bit tricks, or have a kink that the function has not, so differentiating
them as written would be refused or wrong.
"""

from functools import cache

import halide as hl

from ..ir.expr import ONE, Expr, size
from ..ir.func import Blank, array, scalar
from ..ir.simplify import apply
from ..ir.types import F32, Op
from ..ir.walk import Transformer
from .read import read

_PARAMETER, _PIXELS = (
    scalar("hole", F32, Blank("hole")),
    array("hole", F32, [size(-1)], Blank("hole")),
)


@cache
def _patterns() -> list[tuple[Expr, Expr, Op]]:
    """Each expansion, with the read that stands for its argument. That of a pixel may wrap."""
    parameter, pixels = hl.Param(hl.Float(32), "hole"), hl.ImageParam(hl.Float(32), 1, "holes")
    inputs, x = {parameter.name(): _PARAMETER, pixels.name(): _PIXELS}, hl.Var()
    patterns = []
    for expand, op in ((hl.erf, Op.ERF), (hl.fast_log, Op.LOG), (hl.fast_exp, Op.EXP)):
        for argument, hole in ((parameter, _PARAMETER.here), (pixels[x], _PIXELS.here)):
            f = hl.Func()
            f[x] = expand(argument)
            pipeline = read(hl.serialize_pipeline(hl.Pipeline(f)), inputs, [(ONE,)])
            patterns.append((pipeline.outputs[0][0].values[0], hole, op))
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
            for pattern, hole, op in _patterns():
                bound: dict[Expr, Expr] = {}
                if _match(pattern, e, bound):
                    return apply(op, recogniser.rewriter(bound[hole]))
        return None

    recogniser = Transformer(on_expr=on_expr)
    return recogniser
