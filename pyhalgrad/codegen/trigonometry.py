"""Float32 circular and hyperbolic functions in vectors, where Halide would call C lane by lane."""

import math
from collections.abc import Callable

import halide as hl
import numpy as np

from ..frontend.constants import constant
from ..ir.types import F32, F64, Op
from .maths import bits_of, exp, from_bits, log, log1p, polynomial

_SIGN = -1 << 31
_INFINITY = 0x7F800000


def _fit(function: Callable[[np.ndarray], np.ndarray], end: float, count: int) -> list[float]:
    """`function(x)`, which is even and 1 at 0, as a polynomial in `x * x` up to `x = end`."""
    x = end * np.cos(np.pi * (np.arange(64) + 0.5) / 128)
    rest = np.polynomial.polynomial.polyfit(x * x, (function(x) - 1) / x**2, count - 2, w=x * x)
    return [1, *rest.tolist()]


def _odd(function: Callable, end: float, count: int) -> Callable[[hl.Expr], hl.Expr]:
    terms = _fit(lambda x: function(x) / x, end, count)
    return lambda x: x * polynomial(x * x, terms, F32)


def _turns_in_a_radian() -> list[float]:
    """1 / 2 pi in five parts. A float32 times any of the first four is exact in float64."""
    one = 1 << 256

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(64))

    rest = one * one // (8 * (4 * arccot(5) - arccot(239)))  # by Machin's formula
    parts: list[float] = []
    for _ in range(4):
        low = rest % (1 << rest.bit_length() - 29)
        parts, rest = [*parts, (rest - low) / one], low
    return [*parts, rest / one]


def _quarter_turns(x: hl.Expr) -> hl.Expr:
    """Less whole turns, which are dropped exactly, so that even 1e38 has its true sine."""
    *exact, last = (hl.f64(x) * constant(part, F64) for part in _TURNS)
    return 4 * (sum(part - hl.round(part) for part in exact) + last)


def _quadrant(x: hl.Expr) -> hl.Expr:
    return hl.f32(hl.round(_quarter_turns(x)))


def _within_quadrant(x: hl.Expr) -> hl.Expr:
    quarters = _quarter_turns(x)
    return hl.f32((quarters - hl.round(quarters)) * constant(math.pi / 2, F64))


_TURNS = _turns_in_a_radian()
_COSINE = _fit(np.cos, math.pi / 4, 5)
_sine, _arctangent = _odd(np.sin, math.pi / 4, 4), _odd(np.arctan, 1, 9)
_small_sinh, _small_asinh = _odd(np.sinh, 1, 5), _odd(np.arcsinh, 0.5, 6)


def _with_sign(value: hl.Expr, bits: hl.Expr) -> hl.Expr:
    """`value`, negated where `bits` has its sign bit."""
    return from_bits(bits_of(value) ^ bits & _SIGN)


def sin(x: hl.Expr, quarters_on: int = 0) -> hl.Expr:
    angle, quadrant = _within_quadrant(x), hl.i32(_quadrant(x)) + quarters_on
    value = hl.select(quadrant & 1 == 0, _sine(angle), polynomial(angle * angle, _COSINE, F32))
    return _with_sign(value, hl.i32(hl.u32(quadrant) << 30))


def _slope(y: hl.Expr, x: hl.Expr) -> hl.Expr:
    """The smaller over the larger, of two sizes. As bits, NaN is the largest of all."""
    small, large = hl.min(bits_of(x), bits_of(y)), hl.max(bits_of(x), bits_of(y))
    is_diagonal = (small == _INFINITY) & (large == _INFINITY)
    return hl.select(large == 0, 0.0, is_diagonal, 1.0, from_bits(small) / from_bits(large))


def atan2(y: hl.Expr, x: hl.Expr) -> hl.Expr:
    rise, run = bits_of(y) & ~_SIGN, bits_of(x) & ~_SIGN
    angle = _arctangent(_slope(from_bits(rise), from_bits(run)))
    angle = hl.select(rise > run, constant(math.pi / 2, F32) - angle, angle)
    angle = hl.select(bits_of(x) < 0, constant(math.pi, F32) - angle, angle)
    return _with_sign(angle, bits_of(y))


def _other_side(x: hl.Expr) -> hl.Expr:
    """Of a right triangle whose hypotenuse is 1. Multiplied out, it would lose digits near 1."""
    return hl.sqrt((1 - x) * (1 + x))


def _sinh_of_acosh(x: hl.Expr) -> hl.Expr:
    return hl.sqrt(x - 1) * hl.sqrt(x + 1)


def _half_exp(x: hl.Expr) -> hl.Expr:
    return exp(hl.abs(x), twos=-1)


def _is_below(x: hl.Expr, limit: float) -> hl.Expr:
    return hl.abs(x) < constant(limit, F32)


def sinh(x: hl.Expr) -> hl.Expr:
    far = _with_sign(_half_exp(x) - 0.25 / _half_exp(x), bits_of(x))
    return hl.select(_is_below(x, 1), _small_sinh(x), far)


def asinh(x: hl.Expr) -> hl.Expr:
    size, is_modest = hl.abs(x), _is_below(x, 4096)
    far = log(hl.select(is_modest, size + hl.sqrt(x * x + 1), size))
    far += hl.select(is_modest, 0.0, constant(math.log(2), F32))
    return hl.select(_is_below(x, 0.5), _small_asinh(x), _with_sign(far, bits_of(x)))


def atanh(x: hl.Expr) -> hl.Expr:
    size = hl.abs(x)
    return _with_sign(0.5 * log1p(2 * size / (1 - size)), bits_of(x))


IN_VECTORS: dict[Op, Callable[..., hl.Expr]] = {
    Op.SIN: sin,
    Op.COS: lambda x: sin(x, 1),
    Op.TAN: lambda x: sin(x) / sin(x, 1),
    Op.ATAN2: atan2,
    Op.ATAN: lambda x: atan2(x, hl.f32(1)),
    Op.ASIN: lambda x: atan2(x, _other_side(x)),
    Op.ACOS: lambda x: atan2(_other_side(x), x),
    Op.SINH: sinh,
    Op.COSH: lambda x: _half_exp(x) + 0.25 / _half_exp(x),
    Op.ASINH: asinh,
    Op.ACOSH: lambda x: asinh(_sinh_of_acosh(x)),
    Op.ATANH: atanh,
}
