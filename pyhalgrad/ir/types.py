"""Element types and operations."""

import math
from enum import StrEnum, auto
from typing import NamedTuple

import numpy as np


class Type(NamedTuple):
    kind: str  # NumPy's letter: f, i, u or b
    bits: int

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(f"{self.kind}{self.bits // 8}")

    @property
    def is_float(self) -> bool:
        return self.kind == "f"

    @property
    def limits(self) -> tuple[float, float]:
        if self.kind == "i":
            return -(1 << self.bits - 1), (1 << self.bits - 1) - 1
        if self.kind == "u":
            return 0, (1 << self.bits) - 1
        return (0, 1) if self.kind == "b" else (-math.inf, math.inf)

    def __str__(self) -> str:
        return self.dtype.name


def whole_limits(real: Type, whole: Type) -> tuple[Type, float, float]:
    """How a float becomes an integer: the type that it passes through, and the limits that hold it.

    A float past a limit stops there, and NaN takes the lower one. A narrower type then wraps, as it
    does from any other integer.
    """
    through = whole if whole.bits == 64 else I64 if whole.limits[1] > I32.limits[1] else I32
    low, high = through.limits
    largest = np.nextafter(np.array(high + 1.0, (F64 if real == F64 else F32).dtype), 0)
    return through, float(low), float(largest)


def type_of(dtype: np.dtype) -> Type:
    return Type(dtype.kind, dtype.itemsize * 8)


BOOL, I32, I64, F32, F64 = Type("b", 8), Type("i", 32), Type("i", 64), Type("f", 32), Type("f", 64)
U32 = Type("u", 32)


class Op(StrEnum):
    """Floats follow IEEE 754, and MIN and MAX pass on a NaN.

    Int32 arithmetic is exact, as indices need it to be, except under WRAP. Other integers wrap.
    Integer division and remainder are Halide's: Euclidean, and 0 for a divisor of 0.
    """

    __hash__ = str.__hash__  # Enum's own is Python code, and ops are hashed for every node.

    CONST = auto()
    VAR = auto()  # a pure variable of the enclosing Func, by position
    RVAR = auto()  # a variable of the enclosing Func's domain, by position
    SIZE = auto()  # an array's extent, known at run time
    PARAM = auto()  # a scalar that the driver works out and hands to a kernel
    TILE = auto()  # a coordinate of the tile that a kernel is called for
    OPAQUE = auto()  # its operand, which the simplifier is not to look into
    WRAP = auto()  # its int32 operand, modulo 2**32
    ROUNDED = auto()  # its float operand, which is not to fuse with a sum
    WIDEN = auto()  # a sum's float32 term as float64; a few may first be added up as float32
    PROMISE = auto()  # (index, low, high): index, which is known to lie between the two
    INSIDE = auto()  # its operand as an index, clamped into whatever box the array is held on
    READ = auto()
    SELF = auto()  # a read of the enclosing scan's or loop's own state
    CAST = auto()
    REINTERPRET = auto()
    SELECT = auto()
    SCRUB = auto()  # (gate, value): value, which is 0 wherever gate is, even if it came out NaN
    CUSTOM = auto()  # (value, x1, slope1, x2, slope2, ...): value, with the slopes given
    RULE = auto()  # (value, tangent, x1, dx1, ...): value, whose tangent reads each dx for its x
    NO_RULE = auto()  # (value, x1, ...): value, whose derivative in each x is unknown
    REQUIRE = auto()  # (value, condition, number of its message, values to show...): value
    ADD = auto()
    SUB = auto()
    MUL = auto()
    DIV = auto()
    MOD = auto()
    MIN = auto()
    MAX = auto()
    NEG = auto()
    ABS = auto()
    LT = auto()
    LE = auto()
    EQ = auto()
    NOT = auto()
    AND = auto()
    OR = auto()
    XOR = auto()
    SHIFT_LEFT = auto()
    SHIFT_RIGHT = auto()
    POPCOUNT = auto()
    COUNT_LEADING_ZEROS = auto()
    COUNT_TRAILING_ZEROS = auto()
    IS_NAN = auto()
    IS_FINITE = auto()
    FLOOR = auto()
    CEIL = auto()
    ROUND = auto()
    TRUNC = auto()
    SQRT = auto()
    EXP = auto()
    LOG = auto()
    POW = auto()
    EXP2 = auto()
    EXPM1 = auto()
    LOG2 = auto()
    LOG10 = auto()
    LOG1P = auto()
    CBRT = auto()
    HYPOT = auto()
    FMOD = auto()  # C's exact remainder, with the dividend's sign
    ERF = auto()
    SIN = auto()
    COS = auto()
    TAN = auto()
    ASIN = auto()
    ACOS = auto()
    ATAN = auto()
    ATAN2 = auto()
    SINH = auto()
    COSH = auto()
    TANH = auto()
    ASINH = auto()
    ACOSH = auto()
    ATANH = auto()


PREDICATES = frozenset({Op.LT, Op.LE, Op.EQ, Op.IS_NAN, Op.IS_FINITE})
ROUNDINGS = frozenset({Op.FLOOR, Op.CEIL, Op.ROUND, Op.TRUNC})
# Their first argument is their value; the rest only says how to differentiate it or check it.
ANNOTATIONS = frozenset({Op.CUSTOM, Op.RULE, Op.NO_RULE, Op.REQUIRE})
# Functions that C's maths library and Halide both know by the op's name.
IN_HALIDE = ROUNDINGS | {
    Op.SQRT, Op.EXP, Op.LOG, Op.POW, Op.ERF, Op.SIN, Op.COS, Op.TAN, Op.ASIN, Op.ACOS, Op.ATAN,
    Op.ATAN2, Op.SINH, Op.COSH, Op.TANH, Op.ASINH, Op.ACOSH, Op.ATANH,
}  # fmt: skip
# Those that C's knows.
LIBRARY = IN_HALIDE | {Op.EXP2, Op.EXPM1, Op.LOG2, Op.LOG10, Op.LOG1P, Op.CBRT, Op.HYPOT, Op.FMOD}
