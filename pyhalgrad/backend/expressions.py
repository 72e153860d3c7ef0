"""IR expressions as Halide expressions."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import halide as hl
import numpy as np

from ..ir.expr import MEMORY, Expr
from ..ir.types import BOOL, F32, I32, LIBRARY, Op, Type
from ..ir.walk import postorder


def halide_type(type: Type) -> hl.Type:
    return (
        hl.Bool()
        if type == BOOL
        else {"f": hl.Float, "i": hl.Int, "u": hl.UInt}[type.kind](type.bits)
    )


def as_expr(value: Any) -> hl.Expr:
    return value if isinstance(value, hl.Expr) else hl.Expr(value)


def constant(value: float, type: Type) -> hl.Expr:
    """Exactly: the bindings would round a Python float to float32, and an int to 32 bits."""
    if type == I32:
        return hl.i32(int(np.clip(value, *I32.limits)))
    if type.bits <= 32 and type.kind != "u" and math.isfinite(value):
        return hl.cast(
            halide_type(type), hl.Expr(float(np.float32(value)) if type.is_float else value)
        )
    bits = int(np.asarray(value).astype(type.dtype).view(f"u{type.bits // 8}"))
    word = hl.UInt(type.bits)
    result = hl.cast(word, 0)
    for shift in range(0, type.bits, 16):
        result = result | hl.cast(word, bits >> shift & 0xFFFF) << shift
    return hl.reinterpret(halide_type(type), result)


def pick(position: Any, options: Sequence[hl.Expr], is_index: bool = False) -> hl.Expr:
    result = options[-1]
    for i in reversed(range(len(options) - 1)):
        result = hl.select(as_expr(position) == i, options[i], result)
    # A bare variable in an update's index would be taken for a pure one.
    return result + as_expr(position) / len(options) if is_index else result


def _polynomial(x: hl.Expr, coefficients: Sequence[float], type: Type) -> hl.Expr:
    result = constant(coefficients[-1], type)
    for c in reversed(coefficients[:-1]):
        result = result * x + constant(c, type)
    return result


# (2**f - 1) / f on [-1/2, 1/2], which makes 2**f exact at 0 and good to 2e-7 elsewhere.
_NODES = np.cos(np.pi * (np.arange(64) + 0.5) / 64) / 2
_EXP2 = np.polynomial.polynomial.polyfit(
    _NODES, np.expm1(_NODES * math.log(2)) / _NODES, 4, w=_NODES / 2**_NODES
)


def _exactly(function: Callable[[hl.Expr], hl.Expr]) -> Callable[[hl.Expr], hl.Expr]:
    """A function of a float32 that fast maths may not rewrite, though it may rewrite the operand.

    Strictness spreads through a whole expression, but not into the arguments of an inlined Func.
    """

    @cache
    def table() -> hl.Func:
        bits, f = hl.Var("bits"), hl.Func(function.__name__)
        f[bits] = hl.strict_float(function(hl.reinterpret(hl.Float(32), bits)))
        return f

    return lambda x: as_expr(table()[hl.reinterpret(hl.Int(32), x)])


@_exactly
def _exponent_range(x: hl.Expr) -> hl.Expr:
    """Fast maths would turn the comparisons round, and lose NaN."""
    x = hl.select(x > 128, 128.0, x)
    return hl.select(x < -127, -127.0, x)


@_exactly
def _reciprocal(x: hl.Expr) -> hl.Expr:
    """Fast maths would turn each product with it back into a division."""
    return 1 / x


def _exp(x: hl.Expr) -> hl.Expr:
    """Halide's own float32 exp is slower, and gives 0 for NaN and for anything above 1e9."""
    if x.type().bits() != 32:
        return hl.exp(x)
    power = _exponent_range(x * constant(math.log2(math.e), F32))
    whole = hl.round(power)
    scale = hl.reinterpret(hl.Float(32), (hl.i32(whole) + 127) << 23)
    f, (a, b, c, d, e) = power - whole, (constant(float(k), F32) for k in _EXP2)
    square = f * f  # Pairs of terms shorten the chain that each step must wait for.
    value = ((e * f + d) * square + (c * f + b)) * square + (a * f + 1)
    return value * scale


def _passing_nan(function: Callable[..., hl.Expr]) -> Callable[..., hl.Expr]:
    """Halide's float32 log and pow turn NaN and infinity into ordinary numbers."""

    def guarded(x: hl.Expr, *rest: hl.Expr) -> hl.Expr:
        if x.type().bits() != 32:
            return function(x, *rest)
        bits = hl.reinterpret(hl.Int(32), x)
        is_special = (bits & 0x7FFFFFFF) > 0x7F800000
        return hl.select(
            is_special if rest else is_special | (bits == 0x7F800000), x, function(x, *rest)
        )

    return guarded


def _tanh(x: hl.Expr) -> hl.Expr:
    """The C library's would be called for one lane at a time."""
    if x.type().bits() != 32:
        return hl.tanh(x)
    series = [1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835, -1382 / 155925]
    far = 1 - 2 / (_exp(2 * hl.abs(x)) + 1)
    return hl.select(
        hl.abs(x) >= 0.3125, hl.select(x < 0, -far, far), x * _polynomial(x * x, series, F32)
    )


def _erf(x: hl.Expr) -> hl.Expr:
    """Halide has none for float64. This series has only positive terms, and erf(6) rounds to 1."""
    if x.type().bits() == 32:
        return hl.erf(x)
    type = Type("f", 64)
    near = hl.clamp(x, -6, 6)
    terms = np.cumprod([2 / math.sqrt(math.pi), *(2 / (2 * n + 1) for n in range(1, 120))])
    return near * hl.exp(-near * near) * _polynomial(near * near, terms.tolist(), type)


def _logical(on_bools: Callable, on_bits: Callable) -> Callable[..., hl.Expr]:
    return lambda a, *rest: (on_bools if a.type().is_bool() else on_bits)(a, *rest)


_NAMED = (Op.MIN, Op.MAX, Op.SELECT, Op.IS_NAN, Op.IS_FINITE, Op.POPCOUNT)
_FUNCTIONS: dict[Op, Callable[..., hl.Expr]] = {
    **{
        op: getattr(hl, op)
        for op in (*LIBRARY, *_NAMED, Op.COUNT_LEADING_ZEROS, Op.COUNT_TRAILING_ZEROS)
    },
    **{
        op: getattr(operator, op)
        for op in (Op.ADD, Op.SUB, Op.MUL, Op.MOD, Op.NEG, Op.LT, Op.LE, Op.EQ, Op.XOR)
    },
    Op.DIV: operator.truediv,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.NOT: _logical(hl.logical_not, operator.invert),
    Op.SHIFT_LEFT: operator.lshift,
    Op.SHIFT_RIGHT: operator.rshift,
    Op.ABS: lambda a: a if a.type().is_uint() else hl.cast(a.type(), hl.abs(a)),
    # Compared with ==, fast maths would see that gate * slope is 0 there, and drop the test.
    Op.SCRUB: lambda gate, value: hl.select(
        hl.abs(gate)
        < constant(
            5e-324 if gate.type().bits() == 64 else 1.1754944e-38, Type("f", gate.type().bits())
        ),
        hl.cast(value.type(), 0),
        value,
    ),
    Op.PROMISE: hl.unsafe_promise_clamped,
    Op.EXP: _exp,
    Op.LOG: _passing_nan(hl.log),
    Op.POW: _passing_nan(hl.pow),
    Op.TANH: _tanh,
    Op.ERF: _erf,
}


class Translator:
    """Marks the clamps along `vector`, so that Halide gives the interior a loop without them."""

    def __init__(
        self,
        names: Mapping[Expr, Any],
        params: Sequence[hl.Param],
        read: Callable[[Expr, list[hl.Expr]], hl.Expr],
        vector: Expr | None,
    ) -> None:
        self.done = {v: as_expr(name) for v, name in names.items()}
        self.params, self.read, self.vector = params, read, vector
        self.on_gpu = False

    def __call__(self, root: Expr) -> hl.Expr:
        for e in postorder([root], lambda e: () if e in self.done else e.args):
            if e not in self.done:
                self.done[e] = self._translate(e, [self.done[arg] for arg in e.args])
        return self.done[root]

    def _is_position(self, e: Expr) -> bool:
        return self.vector is not None and bool(e.mask & self.vector.mask) and not e.mask & MEMORY

    def _translate(self, e: Expr, args: list[hl.Expr]) -> hl.Expr:
        if e.op is Op.CONST:
            return constant(e.attr, e.type)
        if e.op is Op.PARAM:
            return hl.Expr(self.params[e.attr])
        if e.op is Op.READ or e.op is Op.SELF:
            return self.read(e, args)
        if e.op is Op.CAST:
            return args[0] != 0 if e.type == BOOL else hl.cast(halide_type(e.type), args[0])
        if e.op is Op.REINTERPRET:
            return hl.reinterpret(halide_type(e.type), args[0])
        if e.op is Op.DIV and e.type == F32 and e.args[0].equals(1) and not e.is_uniform:
            return _reciprocal(args[1])
        if e.op in (Op.MIN, Op.MAX) and e.type == I32 and self._is_position(e):
            moving = [self._is_position(arg) for arg in e.args]
            if moving.count(True) == 1 and _is_ramp(e.args[moving.index(True)]):
                args[moving.index(True)] = hl.likely(args[moving.index(True)])
        elif e.op is Op.SELECT and e.args[0].op is Op.OR and self._is_position(e.args[0]):
            args[2] = hl.likely(args[2])
        # A GPU has a maths library of its own, which needs none of the repairs above.
        is_native = self.on_gpu and e.op in LIBRARY - {Op.ERF}
        return (getattr(hl, e.op) if is_native else _FUNCTIONS[e.op])(*args)


def _is_ramp(e: Expr) -> bool:
    """Whether Halide can solve for where a clamp of `e` starts to bite."""
    found = postorder([e], lambda n: n.args)
    return all(n.type == I32 and n.op not in (Op.MOD, Op.SELECT, Op.ABS) for n in found)
