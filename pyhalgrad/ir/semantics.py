"""What each operation computes, in NumPy: for folding constants and for the interpreter."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .types import LIBRARY, Op, Type, type_of, whole_limits


def _euclidean(a: Any, b: Any) -> tuple[Any, Any]:
    """The quotient, and a remainder that is never negative. Both are 0 for a divisor of 0."""
    quotient, remainder = np.divmod(a, b)
    is_negative = remainder < 0
    return quotient + is_negative, remainder - b * is_negative


def _divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else _euclidean(a, b)[0]


def _remainder(a: Any, b: Any) -> Any:
    return a - b * np.floor(a / b) if a.dtype.kind == "f" else _euclidean(a, b)[1]


def _bit_count(count: Callable[[int, int], int]) -> Callable[[Any], Any]:
    def counted(a: Any) -> Any:
        bits = a.dtype.itemsize * 8
        return np.vectorize(lambda v: count(int(v) % (1 << bits), bits))(a)

    return counted


def _shift(a: Any, by: Any) -> Any:
    """A count past the type's width shifts every bit out."""
    count = np.abs(np.clip(by, -64, 64)).astype(a.dtype)
    return np.where(by >= 0, a << count, a >> count)


def _to_whole(a: Any, type: Type) -> Any:
    through, low, high = whole_limits(type_of(a.dtype), type)
    return np.fmin(np.fmax(a.astype(np.float64), low), high).astype(through.dtype)


_FUNCTIONS: dict[Op, Callable[..., Any]] = {
    **{op: getattr(np, op) for op in LIBRARY - {Op.ERF}},
    Op.ERF: np.vectorize(math.erf, otypes="d"),
    Op.CAST: lambda a: a,
    Op.OPAQUE: lambda a: a,
    Op.WRAP: lambda a: a.astype(np.int32),
    Op.ROUNDED: lambda a: a,
    Op.WIDEN: lambda a: a,
    Op.SELECT: np.where,
    Op.SCRUB: lambda gate, value: np.where(gate == 0, 0, value),
    Op.ADD: np.add,
    Op.SUB: np.subtract,
    Op.MUL: np.multiply,
    Op.DIV: _divide,
    Op.MOD: _remainder,
    Op.MIN: np.minimum,
    Op.MAX: np.maximum,
    Op.NEG: np.negative,
    Op.ABS: np.abs,
    Op.LT: np.less,
    Op.LE: np.less_equal,
    Op.EQ: np.equal,
    Op.NOT: np.invert,
    Op.AND: np.bitwise_and,
    Op.OR: np.bitwise_or,
    Op.XOR: np.bitwise_xor,
    Op.SHIFT_LEFT: lambda a, by: _shift(a, by.astype(np.float64)),
    Op.SHIFT_RIGHT: lambda a, by: _shift(a, -by.astype(np.float64)),
    Op.POPCOUNT: _bit_count(lambda v, bits: v.bit_count()),
    Op.COUNT_LEADING_ZEROS: _bit_count(lambda v, bits: bits - v.bit_length()),
    Op.COUNT_TRAILING_ZEROS: _bit_count(lambda v, bits: (v & -v).bit_length() - 1 if v else bits),
    Op.IS_NAN: np.isnan,
    Op.IS_FINITE: np.isfinite,
}


def compute(op: Op, type: Type, *operands: np.ndarray) -> np.ndarray:
    if op is Op.REINTERPRET:
        return np.asarray(operands[0]).view(type.dtype)
    with np.errstate(all="ignore"):
        if op is Op.CAST and operands[0].dtype.kind == "f" and type.kind in "iu":
            return np.asarray(_to_whole(operands[0], type)).astype(type.dtype)
        return np.asarray(_FUNCTIONS[op](*operands)).astype(type.dtype)
