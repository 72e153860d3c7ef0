"""Arithmetic, comparisons and conversions, where Halide's own differ from the IR's.

Halide takes signed integers never to overflow and floats never to be NaN, even under
`strict_float`. It leaves undefined a long shift, and the integer of a float that does not fit.
"""

import math
import operator
from collections.abc import Callable

import halide as hl

from ..frontend.constants import constant, halide_type
from ..ir.types import BOOL, F32, F64, Op, Type, whole_limits
from .idioms import hidden

# Every kernel's first argument. Adding it changes no value, which LLVM cannot know.
_MINUS_ZERO = hl.Param(hl.Float(32), "minus_zero")


def rounded(value: hl.Expr) -> hl.Expr:
    """A product fuses with this sum, at no cost, and so cannot fuse with the next."""
    return value + hl.cast(value.type(), _MINUS_ZERO)


def is_nan(a: hl.Expr) -> hl.Expr:
    """Halide's own tests walk their operand as a tree, which takes exponential time."""
    return hl.logical_not(a == a)


def is_finite(a: hl.Expr) -> hl.Expr:
    return hl.abs(a) < constant(math.inf, Type("f", a.type().bits()))


def _unsigned(a: hl.Expr) -> hl.Expr:
    return hl.cast(hl.UInt(a.type().bits()), a)


def _as(type: hl.Type, bits: hl.Expr) -> hl.Expr:
    """The result of unsigned arithmetic. Halide would simplify a signed one as if it were exact."""
    value = hl.cast(type, bits)
    return hidden(value) if type.is_int() and type.bits() >= 32 else value


def _wrapping(function: Callable[..., hl.Expr]) -> Callable[..., hl.Expr]:
    """Int32 is left alone: its sums are indices, which Halide must be able to reason about."""

    def apply(a: hl.Expr, b: hl.Expr) -> hl.Expr:
        if a.type() != hl.Int(64):
            return function(a, b)
        return _as(a.type(), function(_unsigned(a), _unsigned(b)))

    return apply


def _negate(a: hl.Expr) -> hl.Expr:
    """Halide's 0 - a would lose the sign of a zero."""
    return a * -1 if a.type().is_float() else _wrapping(operator.sub)(hl.cast(a.type(), 0), a)


def absolute(a: hl.Expr) -> hl.Expr:
    """Halide's keeps the sign of a float64 zero."""
    if not a.type().is_float():
        size = a if a.type().is_uint() else hl.abs(a)
        return hl.i32(size) if a.type() == hl.Int(32) else _as(a.type(), size)
    word = Type("u", a.type().bits())
    bits = hl.reinterpret(halide_type(word), a) & constant(word.limits[1] // 2, word)
    return hl.reinterpret(a.type(), bits)


def _at_most(a: hl.Expr, b: hl.Expr) -> hl.Expr:
    """On x86, Halide's is `not a > b`, which is true of NaN."""
    return (a < b) | (a == b) if a.type().is_float() else a <= b


def _remainder(a: hl.Expr, b: hl.Expr) -> hl.Expr:
    """For OpenCL, Halide would call fmod, whose result has the dividend's sign."""
    return a - rounded(b * hl.floor(a / b)) if a.type().is_float() else a % b


def limited(op: Op, a: hl.Expr, limit: hl.Expr) -> hl.Expr:
    """The minimum or maximum with a limit that is not NaN, in one instruction."""
    return hl.select(limit < a if op is Op.MIN else limit > a, limit, a)


def _extreme(op: Op) -> Callable[..., hl.Expr]:
    def apply(a: hl.Expr, b: hl.Expr) -> hl.Expr:
        if not a.type().is_float():
            return getattr(hl, op)(a, b)
        return hl.select(is_nan(b), b, limited(op, a, b))

    return apply


def _shift(is_left: bool) -> Callable[..., hl.Expr]:
    """A negative count shifts the other way, and a long one shifts every bit out."""

    def apply(a: hl.Expr, by: hl.Expr) -> hl.Expr:
        type, last = a.type(), a.type().bits() - 1
        size = hl.abs(by) if by.type().is_int() else by
        count, zero = hl.cast(hl.UInt(last + 1), hl.min(size, last)), hl.cast(type, 0)
        left = hl.select(size > last, zero, _as(type, _unsigned(a) << count))
        right = a >> count if type.is_int() else hl.select(size > last, zero, a >> count)
        return hl.select(by < 0, *((right, left) if is_left else (left, right)))

    return apply


def convert(a: hl.Expr, source: Type, type: Type) -> hl.Expr:
    if type == BOOL:
        return hl.logical_not(a == 0)
    if not source.is_float or type.is_float:
        return hl.cast(halide_type(type), a)
    through, *limits = whole_limits(source, type)
    real = F64 if source == F64 else F32
    low, high = (constant(limit, real) for limit in limits)
    a = hl.cast(halide_type(real), a)
    whole = hl.cast(halide_type(through), limited(Op.MIN, hl.select(a > low, a, low), high))
    # Halide would skip the wider type, on the way to a narrower one.
    return hl.cast(halide_type(type), hidden(whole))


FUNCTIONS: dict[Op, Callable[..., hl.Expr]] = {
    **{op: _wrapping(getattr(operator, op)) for op in (Op.ADD, Op.SUB, Op.MUL)},
    Op.NEG: _negate,
    Op.DIV: operator.truediv,
    Op.MOD: _remainder,
    Op.MIN: _extreme(Op.MIN),
    Op.MAX: _extreme(Op.MAX),
    Op.ABS: absolute,
    Op.LT: operator.lt,
    Op.LE: _at_most,
    Op.EQ: operator.eq,
    Op.IS_NAN: is_nan,
    Op.IS_FINITE: is_finite,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.XOR: operator.xor,
    Op.NOT: lambda a: hl.logical_not(a) if a.type().is_bool() else ~a,
    Op.SHIFT_LEFT: _shift(is_left=True),
    Op.SHIFT_RIGHT: _shift(is_left=False),
    Op.ROUNDED: rounded,
    Op.WIDEN: hl.f64,
    Op.SCRUB: lambda gate, value: hl.select(gate == 0, hl.cast(value.type(), 0), value),
}
