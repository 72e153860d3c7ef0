"""Halide's intrinsics, in terms of the IR's few operations."""

from collections.abc import Callable
from functools import partial

from ..ir.expr import Expr, const
from ..ir.simplify import apply, cast, clamp, eq, maximum, minimum, mux, select
from ..ir.types import F32, F64, I32, I64, IN_HALIDE, Op, Type
from ..ir.walk import Rewriter

# memoize_tag(value, CUSTOM_TAG, x1, slope1, ...) carries a custom derivative through Halide, and
# memoize_tag(value, NO_RULE_TAG, x1, ...) the lack of one.
CUSTOM_TAG, NO_RULE_TAG = 0x70686701, 0x70686702


def _wide(e: Expr) -> Expr:
    """In a type with room for a sum or a product."""
    if e.type.bits == 64 and not e.type.is_float:
        raise ValueError(
            "saturating, halving and rounding arithmetic is not supported on 64-bit integers. "
            "Use a narrower type, or write it out with hl.select."
        )
    return cast(e.type._replace(bits=64), e)


def _signed(e: Expr) -> Expr:
    return _wide(e) if e.type.is_float else cast(I64, _wide(e))


def _absolute(type: Type, a: Expr) -> Expr:
    return cast(type, apply(Op.ABS, a if a.type.is_float or a.type == I32 else cast(I64, a)))


def _difference(type: Type, a: Expr, b: Expr) -> Expr:
    if type.is_float:
        return apply(Op.ABS, a - b)
    return cast(type, maximum(a, b)) - cast(type, minimum(a, b))


def _lerp(type: Type, a: Expr, b: Expr, weight: Expr) -> Expr:
    real, word = type if type.is_float else F64, Type("u", type.bits)
    # Between integers, the weight is first cut to a fraction of their width.
    if not type.is_float and weight.type.is_float:
        weight = cast(word, (cast(F64, weight) if type.bits > 16 else weight) * word.limits[1])
    elif not type.is_float and weight.type.bits > type.bits:
        weight = cast(word, weight // (weight.type.limits[1] // word.limits[1]))
    share = cast(real, weight) / (1 if weight.type.is_float else weight.type.limits[1])
    a, b = cast(real, a), cast(real, b)
    if not type.is_float:
        return cast(type, apply(Op.ROUND, a + share * (b - a)))
    # As Halide has it, so that it is exact at both ends. Its slope b - a is exact where a is b.
    return apply(Op.CUSTOM, a * (1 - share) + b * share, a, 1 - share, b, share, share, b - a)


def _saturate(type: Type, a: Expr) -> Expr:
    if type.is_float:
        return cast(type, a)
    if a.type.is_float and type.bits >= 32:  # The upper limit may be no float, but one more is.
        most = const(type.limits[1], type)
        inside = select(apply(Op.IS_NAN, a), 0, maximum(a, type.limits[0]))
        return select(a >= type.limits[1] + 1, most, cast(type, inside))
    if a.type.is_float:
        a = select(apply(Op.IS_NAN, a), 0, cast(F32, a) if a.type.bits < 32 else a)
    low, high = max(type.limits[0], a.type.limits[0]), min(type.limits[1], a.type.limits[1])
    return cast(type, clamp(a, low, high))


def _towards_zero(type: Type, a: Expr, b: Expr) -> Expr:
    if type.kind == "u":
        return a // b
    top, bottom = (cast(Type("u", 64), apply(Op.ABS, cast(I64, e))) for e in (a, b))
    quotient = cast(I64, top // bottom)
    return cast(type, select(apply(Op.XOR, a < 0, b < 0), -quotient, quotient))


def _rounded_shift(a: Expr, by: Expr) -> Expr:
    by = cast(I64, by)
    half = select(by > 0, apply(Op.SHIFT_LEFT, const(1, I64), maximum(by - 1, 0)), 0)
    return apply(Op.SHIFT_RIGHT, a + cast(a.type, half), by)


def _tagged(type: Type, value: Expr, *tags: Expr) -> Expr:
    for tag, op in ((CUSTOM_TAG, Op.CUSTOM), (NO_RULE_TAG, Op.NO_RULE)):
        if tags and tags[0].equals(tag) and type.is_float:
            # A rule was called on tangents of 1 and 0, and those zeros stand for no tangent.
            absent = Rewriter(lambda e, _: const(0, e.type) if e.equals(0) else None)
            rest = (absent(e) if op is Op.CUSTOM and i % 2 else e for i, e in enumerate(tags[1:]))
            return apply(op, value, *rest)
    return value


def _plain(op: Op) -> Callable[..., Expr]:
    return lambda type, *args: apply(op, *args)


def _in_result_type(op: Op) -> Callable[..., Expr]:
    return lambda type, a, b: apply(op, cast(type, a), cast(type, b))


_BITWISE = ("shift_left", "shift_right", "popcount", "count_leading_zeros", "count_trailing_zeros")
_STRICT = ("add", "sub", "mul", "div", "min", "max", "lt", "le", "eq")

INTRINSICS: dict[str, Callable[..., Expr]] = {
    **{op.value: _plain(op) for op in (*IN_HALIDE, Op.IS_NAN, Op.IS_FINITE)},
    **{name: _plain(Op(name)) for name in _BITWISE},
    **{f"bitwise_{name}": _plain(Op(name)) for name in ("and", "or", "xor", "not")},
    **{f"strict_{name}": _plain(Op(name)) for name in _STRICT},
    **{
        f"widening_{name}": _in_result_type(Op(name))
        for name in ("add", "sub", "mul", *_BITWISE[:2])
    },
    **{f"widen_right_{name}": _in_result_type(Op(name)) for name in ("add", "sub", "mul")},
    "likely": lambda type, a: a,
    "likely_if_innermost": lambda type, a: a,
    "unsafe_promise_clamped": lambda type, a, low, high: (
        a if type.is_float else clamp(a, low, high)
    ),
    "promise_clamped": lambda type, a, low, high: a,
    "memoize_expr": _tagged,
    "inf": lambda type: const(float("inf"), type),
    "neg_inf": lambda type: const(float("-inf"), type),
    "nan": lambda type: const(float("nan"), type),
    "is_inf": lambda type, a: ~apply(Op.IS_FINITE, a) & ~apply(Op.IS_NAN, a),
    "abs": _absolute,
    "absd": _difference,
    "lerp": _lerp,
    "mux": lambda type, position, *options: mux(position, options),
    "if_then_else": lambda type, condition, a, b: select(condition, a, b),
    "fast_inverse": lambda type, a: 1 / a,
    "fast_inverse_sqrt": lambda type, a: 1 / apply(Op.SQRT, a),
    "saturating_cast": _saturate,
    "saturating_add": lambda type, a, b: _saturate(type, _signed(a) + _signed(b)),
    "saturating_sub": lambda type, a, b: _saturate(type, _signed(a) - _signed(b)),
    "halving_add": lambda type, a, b: cast(type, (_wide(a) + _wide(b)) // 2),
    "halving_sub": lambda type, a, b: cast(type, (_signed(a) - _signed(b)) // 2),
    "rounding_halving_add": lambda type, a, b: cast(type, (_wide(a) + _wide(b) + 1) // 2),
    "rounding_shift_right": lambda type, a, by: cast(type, _rounded_shift(_wide(a), by)),
    "rounding_shift_left": lambda type, a, by: cast(type, _rounded_shift(_wide(a), -cast(I64, by))),
    "mul_shift_right": lambda type, a, b, by: _saturate(
        type, apply(Op.SHIFT_RIGHT, _wide(a) * _wide(b), by)
    ),
    "rounding_mul_shift_right": lambda type, a, b, by: _saturate(
        type, _rounded_shift(_wide(a) * _wide(b), by)
    ),
    "div_round_to_zero": _towards_zero,
    "mod_round_to_zero": lambda type, a, b: a - b * _towards_zero(type, a, b),
}

OPERATORS: dict[str, Callable[..., Expr]] = {
    **{
        name: partial(apply, Op(name.lower()))
        for name in ("Add", "Sub", "Mul", "Div", "Mod", "Min", "Max", "EQ", "LT", "LE", "And", "Or")
    },
    "NE": lambda a, b: ~eq(a, b),
    "GT": lambda a, b: a > b,
    "GE": lambda a, b: a >= b,
}
