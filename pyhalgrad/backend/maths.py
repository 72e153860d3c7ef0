"""The functions that Halide lacks, computes slowly, or gets wrong for NaN and infinity."""

import math
from collections.abc import Callable, Sequence
from functools import cache

import halide as hl
import numpy as np

from ..ir.types import F32, Type
from .constants import as_expr, constant


def polynomial(x: hl.Expr, coefficients: Sequence[float], type: Type) -> hl.Expr:
    result = constant(coefficients[-1], type)
    for c in reversed(coefficients[:-1]):
        result = result * x + constant(c, type)
    return result


# (2**f - 1) / f on [-1/2, 1/2], which makes 2**f exact at 0 and good to 2e-7 elsewhere.
_NODES = np.cos(np.pi * (np.arange(64) + 0.5) / 64) / 2
_EXP2 = np.polynomial.polynomial.polyfit(
    _NODES, np.expm1(_NODES * math.log(2)) / _NODES, 4, w=_NODES / 2**_NODES
)


def bits_of(x: hl.Expr) -> hl.Expr:
    return hl.reinterpret(hl.Int(32), x)


def from_bits(bits: hl.Expr) -> hl.Expr:
    return hl.reinterpret(hl.Float(32), bits)


def exactly(function: Callable[..., hl.Expr]) -> Callable[..., hl.Expr]:
    """A function of float32s that fast maths may not rewrite, though it may rewrite the operands.

    Strictness spreads through a whole expression, but not into the arguments of an inlined Func.
    """

    @cache
    def table(count: int) -> hl.Func:
        bits, f = tuple(hl.Var(f"bits{i}") for i in range(count)), hl.Func(function.__name__)
        f[bits] = hl.strict_float(function(*map(from_bits, bits)))
        return f

    return lambda *xs: as_expr(table(len(xs))[tuple(map(bits_of, xs))])


@exactly
def _exponent_range(x: hl.Expr) -> hl.Expr:
    """Fast maths would turn the comparisons round, and lose NaN."""
    x = hl.select(x > 128, 128.0, x)
    return hl.select(x < -127, -127.0, x)


# Adding this rounds a number, and leaves in the last bits what 2 to its power has in the first.
_BIAS = float(3 * 2**22 + 127)


@exactly
def _biased(x: hl.Expr) -> hl.Expr:
    return x + _BIAS


@exactly
def _unbiased(x: hl.Expr) -> hl.Expr:
    return x - _BIAS


@exactly
def reciprocal(x: hl.Expr) -> hl.Expr:
    """Fast maths would turn each product with it back into a division."""
    return 1 / x


def exp(x: hl.Expr) -> hl.Expr:
    """Halide's own float32 exp is slower, and gives 0 for NaN and for anything above 1e9."""
    if x.type().bits() != 32:
        return hl.exp(x)
    twos = _exponent_range(x * constant(math.log2(math.e), F32))
    biased = _biased(twos)
    scale = from_bits(hl.u32(bits_of(biased)) << 23)
    f, (a, b, c, d, e) = twos - _unbiased(biased), (constant(float(k), F32) for k in _EXP2)
    square = f * f  # Pairs of terms shorten the chain that each step must wait for.
    value = ((e * f + d) * square + (c * f + b)) * square + (a * f + 1)
    return value * scale


# log(m) = 2 atanh(s), where s = (m - 1) / (m + 1) is small for a mantissa centred on 1.
_RATIOS = _NODES * 2 * (3 - math.sqrt(8))
_ATANH = np.polynomial.polynomial.polyfit(_RATIOS**2, 2 * np.arctanh(_RATIOS) / _RATIOS, 3).tolist()


def _log_of_normal(x: hl.Expr) -> hl.Expr:
    exponent = (bits_of(x) - bits_of(constant(math.sqrt(0.5), F32))) >> 23
    mantissa = from_bits(bits_of(x) - (exponent << 23))
    s = (mantissa - 1) / (mantissa + 1)
    return hl.f32(exponent) * constant(math.log(2), F32) + s * polynomial(s * s, _ATANH, F32)


def log(x: hl.Expr) -> hl.Expr:
    """Halide's own float32 log is slower, and turns NaN and infinity into ordinary numbers."""
    if x.type().bits() != 32:
        return hl.log(x)
    bits, nan, lowest = bits_of(x), constant(math.nan, F32), constant(-math.inf, F32)
    # As in Halide, a subnormal number counts as 0.
    special = hl.select((bits & 0x7F800000) == 0, bits_of(lowest), bits < 0, bits_of(nan), bits)
    is_normal = hl.u32(bits) - 0x800000 < 0x7F000000
    return from_bits(hl.select(is_normal, bits_of(_log_of_normal(x)), special))


def power(x: hl.Expr, y: hl.Expr) -> hl.Expr:
    """As C's, but with subnormal numbers taken for 0."""
    if x.type().bits() != 32:
        return hl.pow(x, y)
    nan, infinity = (bits_of(constant(value, F32)) for value in (math.nan, math.inf))
    size = bits_of(x) & 0x7FFFFFFF
    size = hl.select(
        size < 0x800000, hl.select(y < 0, infinity, 0),
        size >= infinity, hl.select((y < 0) & (size == infinity), 0, size),
        bits_of(exp(y * _log_of_normal(hl.abs(x)))),
    )  # fmt: skip
    is_odd = hl.floor(y * 0.5) * 2 != y
    signed = hl.select(hl.floor(y) != y, nan, is_odd, size | (-1 << 31), size)
    is_negative = hl.u32(bits_of(x)) >= (hl.u32(1) << 31) + 0x800000
    value = from_bits(hl.select(is_negative, signed, size))
    return hl.select(y == 0, 1.0, value)


def tanh(x: hl.Expr) -> hl.Expr:
    """The C library's would be called for one lane at a time."""
    if x.type().bits() != 32:
        return hl.tanh(x)
    series = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925]
    far = 1 - 2 / (exp(2 * hl.abs(x)) + 1)
    return hl.select(
        hl.abs(x) >= 0.3125, hl.select(x < 0, -far, far), x * polynomial(x * x, series, F32)
    )


def erf(x: hl.Expr) -> hl.Expr:
    """Halide has none for float64. This series has only positive terms, and erf(6) rounds to 1."""
    if x.type().bits() == 32:
        return hl.erf(x)
    type = Type("f", 64)
    near = hl.clamp(x, -6, 6)
    terms = np.cumprod([2 / math.sqrt(math.pi), *(2 / (2 * n + 1) for n in range(1, 120))])
    return near * hl.exp(-near * near) * polynomial(near * near, terms.tolist(), type)


def scrub(gate: hl.Expr, value: hl.Expr) -> hl.Expr:
    """Compared as a float, fast maths would see that gate * slope is 0 there, and drop the test."""
    bits = hl.reinterpret(hl.UInt(gate.type().bits()), gate)
    return hl.select(bits << 1 == 0, hl.cast(value.type(), 0), value)
