"""How much arithmetic an expression holds. The unit is one vector operation, about half a cycle."""

from collections.abc import Iterable

from .expr import MEMORY, VARYING, Expr
from .func import Func
from .types import F64, I32, LIBRARY, ROUNDINGS, Op
from .walk import nodes

_VECTOR_OPS = {
    Op.DIV: 5, Op.MOD: 8, Op.SQRT: 6, Op.EXP: 18, Op.LOG: 24, Op.POW: 80, Op.ERF: 30,
    Op.SIN: 60, Op.COS: 60, Op.TAN: 70, Op.ATAN: 30, Op.ATAN2: 35, Op.ASIN: 45, Op.ACOS: 45,
    Op.SINH: 35, Op.COSH: 25, Op.TANH: 35, Op.ASINH: 45, Op.ACOSH: 60, Op.ATANH: 40,
    Op.EXP2: 18, Op.EXPM1: 30, Op.LOG2: 45, Op.LOG10: 45, Op.LOG1P: 35, Op.CBRT: 75, Op.HYPOT: 25,
    Op.FMOD: 100, Op.ROUNDED: 0, Op.WRAP: 0, Op.WIDEN: 0, Op.INSIDE: 0,
}  # fmt: skip
_CALLS = LIBRARY - ROUNDINGS - {Op.SQRT}
_LIBRARY_CALL = 40  # for each lane of a float64 function


def operation(e: Expr, lanes: int) -> float:
    """Of the node alone, without its operands."""
    if not e.mask & VARYING or not e.args or e.op in (Op.READ, Op.SELF):
        return 0
    if e.type == I32 and not e.mask & MEMORY:
        return 0.25  # Index arithmetic is mostly scalar, and mostly hoisted.
    if e.op in _CALLS and e.type == F64:
        return _LIBRARY_CALL * lanes
    if e.op is Op.POW and e.args[1].op is Op.CONST:  # Most such have a cheaper form.
        return _VECTOR_OPS[e.op] / 2
    return _VECTOR_OPS.get(e.op, 1) * (2 if e.type.bits == 64 else 1)


def arithmetic(exprs: Iterable[Expr], lanes: int) -> float:
    return sum(operation(e, lanes) for e in nodes(exprs))


def code_size(f: Func) -> float:
    """About how many operations Halide has to compile."""
    return sum(min(operation(e, 1), 6) + (e.op is Op.READ) for e in nodes(f.exprs))
