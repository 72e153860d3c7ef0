"""Exponentials, logarithms and powers: those that Halide lacks, or gets wrong at the edges.

Each is within a few units in the last place, and exact where the true result is a simple number,
as log2(8) is. No sum here has two products that could fuse with it, so that every kernel fuses the
same ones and gets the same bits.
"""

import math
from collections.abc import Callable, Sequence

import halide as hl
import numpy as np
from numpy.polynomial.polynomial import polyfit

from ..frontend.constants import constant
from ..ir.types import F32, F64, Op, Type
from .basic import absolute, is_finite, limited, rounded

Function = Callable[..., hl.Expr]
_NODES = np.cos(np.pi * (np.arange(64) + 0.5) / 64) / 2  # Chebyshev's, on [-1/2, 1/2]
_LN2 = math.log(2)


def _type(x: hl.Expr) -> Type:
    return Type("f", x.type().bits())


def _number(value: float, like: hl.Expr) -> hl.Expr:
    return constant(value, _type(like))


def polynomial(x: hl.Expr, coefficients: Sequence[float], type: Type) -> hl.Expr:
    result = constant(coefficients[-1], type)
    for c in reversed(coefficients[:-1]):
        result = result * x + constant(c, type)
    return result


def bits_of(x: hl.Expr) -> hl.Expr:
    return hl.reinterpret(hl.Int(32), x)


def from_bits(bits: hl.Expr) -> hl.Expr:
    return hl.reinterpret(hl.Float(32), bits)


def _between(x: hl.Expr, low: float, high: float) -> hl.Expr:
    return limited(Op.MAX, limited(Op.MIN, x, _number(high, x)), _number(low, x))


def _growth(degree: int, rate: float) -> list[float]:
    """(2**f - 1) / t as a polynomial in t = f * rate, for f in [-1/2, 1/2]."""
    t = _NODES * rate
    return polyfit(t, np.expm1(_NODES * _LN2) / t, degree, w=t / 2**_NODES).tolist()


# Adding this rounds a number n, and leaves n + 254 in the last bits: two exponents' worth of bias.
_BIAS = 3 * 2**22 + 254
_EXP, _EXP2, _WIDE_EXP2 = _growth(4, _LN2), _growth(4, 1), _growth(7, 1)
_LN2_HEAD = 0.693359375  # Its product with any exponent is exact.


def _scaled_power(f: hl.Expr, growth: Sequence[float], biased: hl.Expr) -> hl.Expr:
    """(1 + f * growth(f)) * 2**n. In two steps, 2**n can reach past the normal numbers."""
    a, b, c, d, e = (constant(k, F32) for k in growth)
    square = f * f  # Pairs of terms shorten the chain that each step must wait for.
    value = (((e * f + d) * square + (c * f + b)) * f + a) * f + 1
    whole = hl.u32(bits_of(biased)) << 23
    half = (hl.u32(bits_of(biased)) << 22) & 0x7F800000
    return rounded(value * from_bits(half) * from_bits(whole - half))


def exp(x: hl.Expr, twos: int = 0) -> hl.Expr:
    """exp(x) * 2**twos. Halide's own is slower, and gives 0 for NaN and for anything above 1e9."""
    x, bias = _between(x, -170, 170), float(_BIAS + twos)
    biased = x * constant(1 / _LN2, F32) + bias
    n = biased - bias
    return _scaled_power(x - n * _LN2_HEAD - n * constant(_LN2 - _LN2_HEAD, F32), _EXP, biased)


def exp2(x: hl.Expr) -> hl.Expr:
    x = _between(x, -250, 250)
    biased = x + float(_BIAS)
    return _scaled_power(x - (biased - float(_BIAS)), _EXP2, biased)


# log(m) = 2 atanh(s), where s = (m - 1) / (m + 1) is small for a mantissa centred on 1.
_RATIOS = _NODES * 2 * (3 - math.sqrt(8))
_ATANH, _WIDE_ATANH = (
    polyfit(_RATIOS**2, 2 * np.arctanh(_RATIOS) / _RATIOS, degree) for degree in (3, 5)
)


def _parts(x: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
    """The exponent and the mantissa, near 1, of a positive float32."""
    is_tiny = x < constant(2**-126, F32)
    bits = hl.u32(bits_of(hl.select(is_tiny, x * float(2**24), x)))
    exponent = hl.i32(bits - hl.u32(bits_of(constant(math.sqrt(0.5), F32)))) >> 23
    mantissa = from_bits(bits - (hl.u32(exponent) << 23))
    return hl.select(is_tiny, exponent - 24, exponent), mantissa


def _where_ordinary(x: hl.Expr, logarithm: hl.Expr) -> hl.Expr:
    nan, lowest = _number(math.nan, logarithm), _number(-math.inf, logarithm)
    special = hl.select(x == 0, lowest, x < 0, nan, hl.cast(logarithm.type(), x))
    return hl.select(hl.u32(bits_of(x)) - 1 < 0x7F7FFFFF, logarithm, special)


def log(x: hl.Expr) -> hl.Expr:
    """Halide's own float32 log is slower, and turns NaN and infinity into ordinary numbers."""
    if _type(x) == F64:
        return hl.log(x)
    exponent, mantissa = _parts(x)
    s = (mantissa - 1) / (mantissa + 1)
    rest = rounded(s * polynomial(s * s, _ATANH.tolist(), F32))
    return _where_ordinary(x, hl.f32(exponent) * constant(_LN2, F32) + rest)


def _wide_log2(x: hl.Expr) -> hl.Expr:
    """Of a float32, in float64. A power multiplies this error by up to 128."""
    exponent, mantissa = _parts(x)
    s = hl.f64(mantissa - 1) / (hl.f64(mantissa) + 1)
    rest = s * polynomial(s * s, (_WIDE_ATANH / _LN2).tolist(), F64)
    return _where_ordinary(x, rest + hl.f64(exponent))


def _wide_exp2(x: hl.Expr) -> hl.Expr:
    """Of a float64, as a float32."""
    x, bias = _between(x, -300, 300), constant(3 * 2**51 + 1023, F64)
    biased = x + bias
    f = x - (biased - bias)
    scale = hl.reinterpret(hl.Float(64), hl.reinterpret(hl.UInt(64), biased) << 52)
    return hl.f32((f * polynomial(f, _WIDE_EXP2, F64) + 1) * scale)


def _with_sign_of(x: hl.Expr, size: hl.Expr) -> hl.Expr:
    word = hl.UInt(x.type().bits())
    sign = hl.reinterpret(word, x) ^ hl.reinterpret(word, absolute(x))
    return hl.reinterpret(x.type(), hl.reinterpret(word, size) | sign)


def power(x: hl.Expr, y: hl.Expr) -> hl.Expr:
    size = _wide_exp2(hl.f64(y) * _wide_log2(hl.abs(x)))
    size = hl.select((hl.abs(x) == 1) & (y == y), 1.0, size)
    is_odd = hl.abs(y - 2 * hl.round(y * 0.5)) == 1
    is_complex = (x < 0) & is_finite(x) & hl.logical_not(hl.floor(y) == y)
    value = hl.select(is_complex, constant(math.nan, F32), is_odd, _with_sign_of(x, size), size)
    return hl.select((y == 0) | (x == 1), 1.0, value)


def is_gamma(exponent: float) -> bool:
    """Whether `gamma` serves for a power: it is small, and no simple number's power is simple."""
    return abs(exponent) <= 3 and not (exponent * 64).is_integer()


def gamma(x: hl.Expr, y: float) -> hl.Expr:
    """A power in float32 alone, which takes a third of the time of `power`.

    A small exponent magnifies only the error of the mantissa's logarithm, and that but a little.
    """
    exponent, mantissa = _parts(x)
    s, whole = (mantissa - 1) / (mantissa + 1), hl.f32(exponent)
    head = round(y * 2**12) / 2**12  # Its product with any exponent is exact.
    rest = whole * constant(y - head, F32) + rounded(
        s * polynomial(s * s, (_ATANH * (y / _LN2)).tolist(), F32)
    )
    large = whole * constant(head, F32)
    biased = _between(large + rest, -250, 250) + float(_BIAS)
    fraction = _between(large - (biased - float(_BIAS)) + rest, -1, 1)
    at_zero, at_infinity = (constant(v, F32) for v in ((0, math.inf) if y > 0 else (math.inf, 0)))
    nan = constant(math.nan, F32)
    special = hl.select(x == 0, at_zero, hl.abs(x) == constant(math.inf, F32), at_infinity, nan)
    is_ordinary = hl.u32(bits_of(x)) - 1 < 0x7F7FFFFF
    return hl.select(is_ordinary, _scaled_power(fraction, _EXP2, biased), special)


def _times_two_to(value: hl.Expr, whole: hl.Expr) -> hl.Expr:
    """In float64, and in two steps, so that the exponent may be up to twice the largest."""
    n = hl.i32(hl.select(whole > -2000, whole, hl.f64(-2000)))
    for part in n // 2, n - n // 2:
        value *= hl.reinterpret(hl.Float(64), hl.u64(part + 1023) << 52)
    return rounded(value)


def _exp2_in_float64(x: hl.Expr) -> hl.Expr:
    x = _between(x, -1100, 1100)
    return _times_two_to(hl.pow(hl.f64(2), x - hl.round(x)), hl.round(x))


def _over_ten_to(value: hl.Expr, whole: hl.Expr) -> hl.Expr:
    size = hl.pow(hl.f64(10), whole)
    return value / hl.select(whole < 0, size, hl.round(size))  # CUDA's pow is not exact.


def _logarithm(base: int, lowest: int, highest: int, divide: Function) -> Function:
    """In float64: the nearest whole exponent, and then the logarithm of what it leaves."""

    def apply(x: hl.Expr) -> hl.Expr:
        scale = constant(1 / math.log(base), F64)
        whole = _between(hl.round(hl.log(x) * scale), lowest, highest)
        return hl.log(divide(x, whole)) * scale + whole

    return apply


def _cbrt(x: hl.Expr) -> hl.Expr:
    """In float64. One step of Newton's method mends the error of the exponent 1 / 3."""
    size = hl.abs(x)
    rough = hl.pow(size, constant(1 / 3, F64))
    root = rough - (rough - size / (rough * rough)) / 3
    whole = hl.round(root)
    root = hl.select(whole * whole * whole == size, whole, root)
    return hl.select((size > 0) & is_finite(x), _with_sign_of(x, root), x)


def expm1(x: hl.Expr) -> hl.Expr:
    type = _type(x)
    series = [1 / math.factorial(n + 1) for n in range(16 if type == F64 else 8)]
    far = (hl.exp(x) if type == F64 else exp(x)) - 1
    return hl.select(hl.abs(x) < 0.5, x * polynomial(x, series, type), far)


def log1p(x: hl.Expr) -> hl.Expr:
    """The logarithm's slope is nearly constant between 1 + x and that sum's rounded value."""
    near = 1 + x
    return hl.select((near == 1) | (x == _number(math.inf, x)), x, log(near) * (x / (near - 1)))


def hypot(a: hl.Expr, b: hl.Expr) -> hl.Expr:
    """The squares are scaled by a power of two where they would overflow or vanish."""
    reach = 2.0 ** (510 if _type(a) == F64 else 60)
    step = _number(reach * 2 ** (90 if _type(a) == F64 else 30), a)
    a, b, infinity = hl.abs(a), hl.abs(b), _number(math.inf, a)
    larger = limited(Op.MAX, a, b)
    is_large, is_small = larger > _number(reach, a), larger < _number(2**30 / reach, a)
    scale = hl.select(is_large, 1 / step, is_small, step, _number(1, a))
    u, v = a * scale, b * scale
    return hl.select(
        (a == infinity) | (b == infinity), infinity, hl.sqrt(u * u + rounded(v * v)) / scale
    )


def tanh(x: hl.Expr) -> hl.Expr:
    """The C library's would be called for one lane at a time."""
    series = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925, 21844 / 6081075]
    far = _with_sign_of(x, 1 - 2 / (exp(2 * hl.abs(x)) + 1))
    return hl.select(hl.abs(x) < 0.4375, x * polynomial(x * x, series, F32), far)


def _erf(x: hl.Expr) -> hl.Expr:
    """Halide has none for float64. This series has only positive terms, and erf(6) rounds to 1."""
    near = _between(x, -6, 6)
    square = rounded(near * near)
    terms = np.cumprod([2 / math.sqrt(math.pi), *(2 / (2 * n + 1) for n in range(1, 120))])
    value = near * hl.exp(square * -1) * polynomial(square, terms.tolist(), F64)
    return hl.select(hl.abs(x) < 5.9375, _between(value, -1, 1), near / hl.abs(near))


# For float64, and for float32 where the next table has no entry.
ANY_FLOAT: dict[Op, Function] = {
    Op.EXP2: _exp2_in_float64,
    Op.LOG2: _logarithm(2, -1074, 1023, lambda x, whole: _times_two_to(x, whole * -1)),
    Op.LOG10: _logarithm(10, -307, 308, _over_ten_to),
    Op.ACOSH: lambda x: hl.select(
        x < 1, _number(math.nan, x), hl.acosh(x)
    ),  # CUDA's gives numbers.
    Op.CBRT: _cbrt,
    Op.ERF: _erf,
    Op.EXPM1: expm1,
    Op.LOG1P: log1p,
    Op.HYPOT: hypot,
}
IN_VECTORS: dict[Op, Function] = {
    Op.EXP: exp,
    Op.EXP2: exp2,
    Op.LOG: log,
    Op.LOG2: lambda x: hl.f32(_wide_log2(x)),
    Op.LOG10: lambda x: hl.f32(_wide_log2(x) * constant(math.log10(2), F64)),
    Op.CBRT: lambda x: _with_sign_of(x, _wide_exp2(_wide_log2(hl.abs(x)) * constant(1 / 3, F64))),
    Op.POW: power,
    Op.TANH: tanh,
    Op.ERF: lambda x: hl.erf(_between(x, -8, 8)),
}
