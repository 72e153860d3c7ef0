"""The one table of tangent rules.

A rule maps the result `y`, the operands and one operand's tangent `d` to that operand's share of
the result's tangent. It is linear in `d`, which is all that reverse mode needs to know.
"""

import math
from collections.abc import Callable

from ..ir.expr import Expr, const
from ..ir.simplify import apply, eq, select
from ..ir.types import Op
from .ranges import is_positive, may_overflow


def _over(d: Expr, divisor: Expr) -> Expr:
    """`d / divisor`, where the infinite slope at an isolated point counts as 0."""
    share = d * (1 / divisor)
    return share if is_positive(divisor) else select(eq(divisor, 0), 0, share)


def _root(e: Expr) -> Expr:
    return apply(Op.SQRT, e)


def _winner(d: Expr, wins: Expr, loses: Expr) -> Expr:
    """A tie takes the mean, so max(a, a) has the same slope as a."""
    return select(loses, 0, d * select(wins, const(1, d.type), 0.5))


def _divisor(y: Expr, a: Expr, b: Expr, d: Expr) -> Expr:
    # Where b has overflowed, as in 1 / (1 + exp(100)), the slope is 0 however large d is.
    share = d * -(y * (1 / b))
    is_infinite = ~(apply(Op.IS_FINITE, b) | apply(Op.IS_NAN, b))
    return select(is_infinite, 0, share) if may_overflow(b) else share


def _base(y: Expr, a: Expr, b: Expr, d: Expr) -> Expr:
    share = d * (b * apply(Op.POW, a, b - 1))
    return share if is_positive(a) else select(eq(a, 0) & (b < 1), 0, share)


TANGENT_RULES: dict[Op, tuple[Callable[..., Expr], ...]] = {
    Op.ADD: (lambda y, a, b, d: d, lambda y, a, b, d: d),
    Op.SUB: (lambda y, a, b, d: d, lambda y, a, b, d: -d),
    Op.MUL: (lambda y, a, b, d: d * b, lambda y, a, b, d: d * a),
    Op.DIV: (lambda y, a, b, d: d * (1 / b), _divisor),
    Op.MOD: (lambda y, a, b, d: d, lambda y, a, b, d: d * -apply(Op.FLOOR, a / b)),
    Op.MIN: (
        lambda y, a, b, d: _winner(d, a < b, b < a),
        lambda y, a, b, d: _winner(d, b < a, a < b),
    ),
    Op.MAX: (
        lambda y, a, b, d: _winner(d, a > b, b > a),
        lambda y, a, b, d: _winner(d, b > a, a > b),
    ),
    Op.POW: (_base, lambda y, a, b, d: select(eq(a, 0), 0, d * (y * apply(Op.LOG, a)))),
    Op.ATAN2: (
        lambda y, a, b, d: _over(d * b, a * a + b * b),
        lambda y, a, b, d: _over(d * -a, a * a + b * b),
    ),
    Op.HYPOT: (lambda y, a, b, d: _over(d * a, y), lambda y, a, b, d: _over(d * b, y)),
    Op.FMOD: (lambda y, a, b, d: d, lambda y, a, b, d: d * apply(Op.ROUND, (y - a) / b)),
    Op.NEG: (lambda y, a, d: -d,),
    Op.ABS: (lambda y, a, d: select(eq(a, 0), 0, d * select(a < 0, const(-1, d.type), 1)),),
    Op.SQRT: (lambda y, a, d: _over(d * 0.5, y),),
    Op.EXP: (lambda y, a, d: d * y,),
    Op.LOG: (lambda y, a, d: _over(d, a),),
    Op.EXP2: (lambda y, a, d: d * (y * math.log(2)),),
    Op.EXPM1: (lambda y, a, d: d * apply(Op.EXP, a),),
    Op.LOG2: (lambda y, a, d: _over(d * (1 / math.log(2)), a),),
    Op.LOG10: (lambda y, a, d: _over(d * (1 / math.log(10)), a),),
    Op.LOG1P: (lambda y, a, d: _over(d, 1 + a),),
    Op.CBRT: (lambda y, a, d: _over(d, 3 * y * y),),
    Op.ERF: (lambda y, a, d: d * (2 / math.sqrt(math.pi) * apply(Op.EXP, -(a * a))),),
    Op.SIN: (lambda y, a, d: d * apply(Op.COS, a),),
    Op.COS: (lambda y, a, d: d * -apply(Op.SIN, a),),
    Op.TAN: (lambda y, a, d: d * (1 + y * y),),
    Op.ASIN: (lambda y, a, d: _over(d, _root(1 - a * a)),),
    Op.ACOS: (lambda y, a, d: _over(-d, _root(1 - a * a)),),
    Op.ATAN: (lambda y, a, d: d * (1 / (1 + a * a)),),
    Op.SINH: (lambda y, a, d: d * apply(Op.COSH, a),),
    Op.COSH: (lambda y, a, d: d * apply(Op.SINH, a),),
    Op.TANH: (lambda y, a, d: d * (1 - y * y),),
    Op.ASINH: (lambda y, a, d: d * (1 / _root(a * a + 1)),),
    Op.ACOSH: (lambda y, a, d: _over(d, _root(a * a - 1)),),
    Op.ATANH: (lambda y, a, d: _over(d, 1 - a * a),),
}
