"""NumPy's elementwise functions as IR, with NumPy's results for zeros, NaN and extreme values.

The operands already have the types that the function works in.
"""

import math
from collections.abc import Callable

from ..ir.expr import Expr, const
from ..ir.integers import wrapped
from ..ir.simplify import apply, cast, clamp, eq, maximum, minimum, reinterpret, select
from ..ir.types import BOOL, F64, I32, I64, ROUNDINGS, Op, Type

_U64 = Type("u", 64)
_SINC_SERIES = [(-1) ** n / math.factorial(2 * n + 1) for n in range(10)]


def _plain(op: Op) -> Callable[..., Expr]:
    return lambda *operands: apply(op, *operands)


def _rounding(op: Op) -> Callable[[Expr], Expr]:
    return lambda a: apply(op, a) if a.type.is_float else a


def _truth(a: Expr) -> Expr:
    return a if a.type == BOOL else ~eq(a, 0)


def _abs(a: Expr) -> Expr:
    return a if a.type.kind in "bu" else apply(Op.ABS, a)


def _is_nan(a: Expr) -> Expr:
    return apply(Op.IS_NAN, a if a.type.is_float else cast(F64, a))


def _is_finite(a: Expr) -> Expr:
    return apply(Op.IS_FINITE, a if a.type.is_float else cast(F64, a))


def _is_inf(a: Expr) -> Expr:
    return ~_is_finite(a) & ~_is_nan(a)


def converted(type: Type, a: Expr) -> Expr:
    """`astype`. C leaves a float that does not fit undefined; this is what NumPy gives on x86.

    The float becomes an int32 or int64, which wraps. If that cannot hold it, it is the lowest one.
    """
    if type == BOOL:
        return _truth(a)
    if type.is_float or not a.type.is_float:
        return cast(type, a)
    word = I32 if type.limits[1] < 2**31 else I64
    low = word.limits[0]
    whole = cast(word, select((low < a) & (a < -low), a, low))
    if type != _U64:
        return cast(type, whole)
    upper = cast(_U64, select((-low <= a) & (a < 2**64), a, 0))
    return select(-low <= a, upper, cast(_U64, whole))


def _whole(a: Expr) -> Expr:
    """`a`, which is a whole number or NaN, with the slope of a step function."""
    return apply(Op.FLOOR, a)


def _sign(a: Expr) -> Expr:
    sign = cast(a.type, a > 0) - cast(a.type, a < 0)
    return select(_is_nan(a), _whole(a), sign) if a.type.is_float else sign


def _sign_bit(a: Expr) -> Expr:
    return reinterpret(a.type._replace(kind="i"), a) < 0


def _copysign(a: Expr, b: Expr) -> Expr:
    return select(_sign_bit(b), -_abs(a), _abs(a))


def _with_zero_like(a: Expr, like: Expr) -> Expr:
    """`a`, where a zero has the sign of `like`. Its slope stays that of `a`."""
    word = a.type._replace(kind="u")
    zero = reinterpret(a.type, reinterpret(word, like) & const(1 << word.bits - 1, word))
    signed = select(eq(a, 0), zero, a)
    return apply(Op.CUSTOM, signed, a, const(1, a.type))


def _fmod(a: Expr, b: Expr) -> Expr:
    """The remainder with the sign of `a`. The IR's own, for integers, is never negative."""
    if a.type.is_float:
        return apply(Op.FMOD, a, b)
    below = select(b < 0, wrapped(a % b + b), wrapped(a % b - b))
    return select((a < 0) & ~eq(a % b, 0), below, a % b)


def _is_past_zero(rest: Expr, b: Expr) -> Expr:
    """Whether `rest`, the remainder of some division by `b`, has the opposite sign."""
    return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


def _remainder(a: Expr, b: Expr) -> Expr:
    rest = _fmod(a, b) if a.type.is_float else a % b
    rest = select(_is_past_zero(rest, b), wrapped(rest + b), rest)
    return _with_zero_like(rest, b) if a.type.is_float else rest


def _floor_divide(a: Expr, b: Expr) -> Expr:
    """floor(a / b) would round twice: 1 // 0.1 is 9."""
    if not a.type.is_float:
        return wrapped(a // b) - cast(a.type, _is_past_zero(a % b, b))
    rest = _fmod(a, b)
    near = (a - rest) / b - cast(a.type, _is_past_zero(rest, b))
    whole = _whole(near) + cast(a.type, near - _whole(near) > 0.5)
    return _whole(select(eq(b, 0), a / b, _with_zero_like(whole, a / b)))


def _fraction(a: Expr) -> Expr:
    return _with_zero_like(select(_is_inf(a), 0, a - apply(Op.TRUNC, a)), a)


def _power(a: Expr, b: Expr) -> Expr:
    if a.type.is_float:
        return apply(Op.POW, a, b)
    # Integers are squared and multiplied, and wrap. An odd number to the power 2**bits is 1, and
    # an even one is 0 long before, so the result is exact.
    word = a.type._replace(kind="u")
    square, exponent, result = cast(word, a), cast(word, b), const(1, word)
    for bit in range(word.bits):
        result *= select(eq(exponent & const(1 << bit, word), 0), 1, square)
        square *= square
    return cast(a.type, result)


def _shift(op: Op) -> Callable[[Expr, Expr], Expr]:
    """A count that is negative, or not below the width, shifts every bit out."""

    def shifted(a: Expr, b: Expr) -> Expr:
        word = a.type._replace(kind="u")
        count, last = cast(word, b), a.type.bits - 1
        if op is Op.SHIFT_RIGHT and a.type.kind == "i":
            return apply(op, a, minimum(count, last))
        moved = apply(op, cast(word, a), minimum(count, last))
        return cast(a.type, select(count <= last, moved, 0))

    return shifted


def _ldexp(a: Expr, b: Expr) -> Expr:
    """2**b may lie outside float64 though the result does not, so it is applied in thirds."""
    exponent = clamp(cast(I64, b), -2200, 2200)
    third, result = exponent // 3, cast(F64, a)
    for part in (exponent - 2 * third, third, third):
        result *= reinterpret(F64, (part + 1023) * 2**52)
    return result


def _log_of_sum(power: Op, unit: float) -> Callable[[Expr, Expr], Expr]:
    """Either branch is the whole function, so every derivative is right at a tie."""

    def formula(a: Expr, b: Expr) -> Expr:
        high, low = select(a > b, a, b), select(a > b, b, a)
        gap = select(eq(a, b) & _is_inf(a), 0, low - high)
        return high + apply(Op.LOG1P, apply(power, gap)) / unit

    return formula


def _expit(a: Expr) -> Expr:
    """The exponential never overflows, so the slopes stay accurate in both tails."""
    small = apply(Op.EXP, select(a < 0, a, -a))
    return select(a < 0, small, 1) / (1 + small)


def _sinc(angle: Expr) -> Expr:
    """Near 0 the quotient's derivatives cancel, and those of its series do not."""
    series = const(_SINC_SERIES[-1], angle.type)
    for coefficient in _SINC_SERIES[-2::-1]:
        series = series * (angle * angle) + coefficient
    return select(_abs(angle) < 1, series, apply(Op.SIN, angle) / angle)


def _reciprocal(a: Expr) -> Expr:
    return 1 / a if a.type.is_float else converted(a.type, 1 / cast(F64, a))


def _extreme(op: Op) -> Callable[[Expr, Expr], Expr]:
    on_truths = Op.OR if op is Op.MAX else Op.AND
    return lambda a, b: apply(on_truths if a.type == BOOL else op, a, b)


def _ignoring_nan(op: Op) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: select(_is_nan(a), b, select(_is_nan(b), a, _extreme(op)(a, b)))


def _comparison(op: Op, is_swapped: bool = False) -> Callable[[Expr, Expr], Expr]:
    def compared(a: Expr, b: Expr) -> Expr:
        a, b = (b, a) if is_swapped else (a, b)
        if a.type == b.type != BOOL:
            return apply(op, a, b)
        # No type holds both an int64 and a uint64, so the signs come first.
        on_bits = apply(op, cast(_U64, a), cast(_U64, b))
        if a.type == BOOL:
            return on_bits
        if a.type.kind == "i" and op is not Op.EQ:
            return (a < 0) | on_bits
        return ((a if a.type.kind == "i" else b) >= 0) & on_bits

    return compared


_BY_OWN_NAME = "sqrt cbrt exp exp2 expm1 log log2 log10 log1p erf hypot sin cos tan sinh cosh tanh"
_INVERSES = "sin cos tan tan2 sinh cosh tanh"

ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **{name: _plain(Op(name)) for name in _BY_OWN_NAME.split()},
    **{f"arc{name}": _plain(Op(f"a{name}")) for name in _INVERSES.split()},
    **{"rint" if op is Op.ROUND else op.value: _rounding(op) for op in sorted(ROUNDINGS)},
    "add": lambda a, b: a | b if a.type == BOOL else a + b,
    "subtract": Expr.__sub__,
    "multiply": lambda a, b: a & b if a.type == BOOL else a * b,
    "divide": Expr.__truediv__,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "fraction": _fraction,
    "power": _power,
    "float_power": _power,
    "negative": lambda a: -a if a.type.is_float else 0 - a,
    "positive": lambda a: a,
    "conjugate": lambda a: a,
    "absolute": _abs,
    "fabs": _abs,
    "sign": _sign,
    "copysign": _copysign,
    "heaviside": lambda a, b: select(eq(a, 0), b, maximum(_sign(a), 0)),
    "square": lambda a: a * a,
    "reciprocal": _reciprocal,
    "logaddexp": _log_of_sum(Op.EXP, 1),
    "logaddexp2": _log_of_sum(Op.EXP2, math.log(2)),
    "expit": _expit,
    "sinc_of_angle": _sinc,
    **dict.fromkeys(("deg2rad", "radians"), lambda a: a * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda a: a * (180 / math.pi)),
    "maximum": _extreme(Op.MAX),
    "minimum": _extreme(Op.MIN),
    "fmax": _ignoring_nan(Op.MAX),
    "fmin": _ignoring_nan(Op.MIN),
    "less": _comparison(Op.LT),
    "less_equal": _comparison(Op.LE),
    "greater": _comparison(Op.LT, is_swapped=True),
    "greater_equal": _comparison(Op.LE, is_swapped=True),
    "equal": _comparison(Op.EQ),
    "not_equal": lambda a, b: ~_comparison(Op.EQ)(a, b),
    "isnan": _is_nan,
    "isfinite": _is_finite,
    "isinf": _is_inf,
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: apply(Op.XOR, _truth(a), _truth(b)),
    "logical_not": lambda a: ~_truth(a),
    "bitwise_and": Expr.__and__,
    "bitwise_or": Expr.__or__,
    "bitwise_xor": _plain(Op.XOR),
    "invert": Expr.__invert__,
    "left_shift": _shift(Op.SHIFT_LEFT),
    "right_shift": _shift(Op.SHIFT_RIGHT),
    "signbit": _sign_bit,
    "ldexp": _ldexp,
    "where": lambda c, a, b: select(_truth(c), a, b),
    "astype": lambda a: a,
    "first": lambda a, like: a,
    "stop_gradient": _plain(Op.CUSTOM),
    "no_rule": _plain(Op.NO_RULE),
}
