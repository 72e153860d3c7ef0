"""What can be seen of a float's range, so that a rule can leave out a guard that it does not need.

A guard costs more than its own test: every slope upstream of it must then carry its zeros.
"""

from functools import lru_cache

from ..ir.expr import Expr
from ..ir.func import Func, Kind
from ..ir.types import Op
from ..ir.walk import nodes

_EXPLOSIVE = {
    Op.EXP, Op.EXP2, Op.EXPM1, Op.POW, Op.SINH, Op.COSH, Op.TAN, Op.LOG, Op.LOG2, Op.LOG10,
    Op.LOG1P, Op.ATANH, Op.REINTERPRET,
}  # fmt: skip
_DEPTH = 12  # of the search, in operations and Funcs


@lru_cache(maxsize=4096)
def _sign(e: Expr, depth: int) -> int:
    """2 if `e` is seen to be positive, 1 if it is not negative, and otherwise 0."""
    if e.op is Op.CONST:
        return (e.attr >= 0) + (e.attr > 1e-30)
    if not depth:
        return 0
    if e.op is Op.READ:
        return _sign(e.func.values[0], depth - 1) if e.func.kind is Kind.MAP else 0
    if e.op in (Op.EXP, Op.ABS) or (e.op is Op.MUL and e.args[0] is e.args[1]):
        return 1
    if e.op not in (Op.SQRT, Op.ADD, Op.MAX):
        return 0
    signs = [_sign(arg, depth - 1) for arg in e.args]
    return max(signs) if e.op is not Op.ADD or min(signs) else 0


def is_positive(e: Expr) -> bool:
    return _sign(e, _DEPTH) == 2


def may_overflow(e: Expr, depth: int = _DEPTH) -> bool:
    """Whether `e` can be infinite though the inputs are of an ordinary size."""
    return any(
        n.op in _EXPLOSIVE
        or (n.op is Op.DIV and n.type.is_float and not is_positive(n.args[1]))
        or (n.op is Op.CONST and abs(n.attr) > 1e9)
        or (n.op is Op.READ and _holds_overflow(n.func, depth))
        for n in nodes([e])
    )


@lru_cache(maxsize=4096)
def _holds_overflow(f: Func, depth: int) -> bool:
    if f.is_input or not depth or f.kind in (Kind.SCAN, Kind.LOOP):
        return not f.is_input
    return any(may_overflow(e, depth - 1) for e in f.exprs if e.type.is_float)
