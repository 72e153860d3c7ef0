"""IR expressions as Halide expressions."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import halide as hl

from ..frontend.constants import as_expr, constant, halide_type
from ..ir.expr import Expr
from ..ir.types import F32, I32, IN_HALIDE, LIBRARY, ROUNDINGS, U32, Op
from ..ir.walk import postorder
from . import basic, maths, trigonometry
from .idioms import hidden


def pick(position: Any, options: Sequence[hl.Expr], is_index: bool = False) -> hl.Expr:
    result = options[-1]
    for i in reversed(range(len(options) - 1)):
        result = hl.select(as_expr(position) == i, options[i], result)
    # A bare variable in an update's index would be taken for a pure one.
    return result + as_expr(position) / len(options) if is_index else result


_NAMED = (Op.SELECT, Op.POPCOUNT)
FUNCTIONS: dict[Op, Callable[..., hl.Expr]] = {
    **{
        op: getattr(hl, op)
        for op in (*IN_HALIDE, *_NAMED, Op.COUNT_LEADING_ZEROS, Op.COUNT_TRAILING_ZEROS)
    },
    **basic.FUNCTIONS,
    **maths.ANY_FLOAT,
}
_IN_FLOAT32 = maths.IN_VECTORS | trigonometry.IN_VECTORS
# CUDA's powers are not exact, and its inverse hyperbolic functions miss some NaNs.
_NEVER_NATIVE = {Op.ERF, Op.POW, Op.ACOSH, Op.ATANH}


class Translator:
    def __init__(
        self, names: Mapping[Expr, Any], params: Sequence[hl.Param], read: Callable[[Expr], hl.Expr]
    ) -> None:
        self.done = {v: as_expr(name) for v, name in names.items()}
        self.params, self.read = params, read
        self.on_gpu = False
        self.has_masks = False  # as AVX-512 has
        # Halide 21 can crash on a condition that holds a promise, so they are clamps by default.
        self.has_no_conditions = False

    def __call__(self, root: Expr) -> hl.Expr:
        for e in postorder([root], lambda e: () if e in self.done else e.args):
            if e not in self.done:
                self.done[e] = self.apply(e, [self.done[arg] for arg in e.args])
        return self.done[root]

    def apply(self, e: Expr, args: list[hl.Expr]) -> hl.Expr:
        if e.op is Op.CONST:
            return constant(e.attr, e.type)
        if e.op is Op.PARAM:
            return hl.Expr(self.params[e.attr])
        if e.op is Op.READ or e.op is Op.SELF:
            return self.read(e)
        if e.op is Op.INSIDE:  # The read knows the box to clamp it into.
            return args[0]
        if e.op is Op.CAST:
            return basic.convert(args[0], e.args[0].type, e.type)
        if e.op is Op.WRAP:
            return hidden(hl.i32(self._modular(e.args[0])))
        if e.op in (Op.MIN, Op.MAX) and e.type.is_float and _is_number(e.args[1]):
            return basic.limited(e.op, *args)
        if e.op in (Op.XOR, Op.OR) and e.type == I32 and all(map(_is_small, e.args)):
            both = args[0] & args[1]  # Halide can bound this, but not those.
            return args[0] + args[1] - both * (2 if e.op is Op.XOR else 1)
        if e.op is Op.PROMISE:
            return (hl.unsafe_promise_clamped if self.has_no_conditions else hl.clamp)(*args)
        if e.op is Op.SCRUB and self.has_masks and e.type == F32:
            # Adding -0.0 changes nothing, so LLVM makes a masked operation of a sum with this.
            # It does so only for a test of `!=`, which Halide would turn round.
            is_open = (hl.abs(args[0]) > 0) | basic.is_nan(args[0])
            return hl.select(is_open, args[1], hl.reinterpret(hl.Float(32), hl.u32(1) << 31))
        if e.op is Op.SCRUB and e.args[1].op is Op.MUL and e.args[1].args[0] is e.args[0]:
            # With the slope cleared instead, the product can fuse with a sum.
            return args[0] * FUNCTIONS[Op.SCRUB](args[0], self(e.args[1].args[1]))
        if e.op is Op.REINTERPRET:
            return hl.reinterpret(halide_type(e.type), args[0])
        is_constant_power = e.op is Op.POW and e.args[1].op is Op.CONST
        if is_constant_power and e.type == F32 and maths.is_gamma(e.args[1].attr):
            return maths.gamma(args[0], e.args[1].attr)
        if e.op in LIBRARY - ROUNDINGS and e.type.bits <= 32:
            # A GPU has a maths library of its own.
            is_native = self.on_gpu and e.op in IN_HALIDE - _NEVER_NATIVE
            function = (FUNCTIONS if is_native or e.op not in _IN_FLOAT32 else _IN_FLOAT32)[e.op]
            return hl.cast(halide_type(e.type), function(*map(hl.f32, args)))
        return FUNCTIONS[e.op](*args)

    def _modular(self, e: Expr) -> hl.Expr:
        """Int32 arithmetic as uint32, whose overflow Halide and LLVM both allow for."""
        if e.op is Op.CONST:
            return constant(e.attr % (1 << 32), U32)
        if e.op in (Op.ADD, Op.MUL):
            return FUNCTIONS[e.op](*map(self._modular, e.args))
        return hl.abs(self(e.args[0])) if e.op is Op.ABS else hl.u32(self(e))


def _is_number(e: Expr) -> bool:
    """Whether a float is seen never to be NaN."""
    return not math.isnan(e.attr) if e.op is Op.CONST else e.op is Op.CAST and e.args[0].type == I32


def _is_small(e: Expr) -> bool:
    return max(map(abs, e.range)) < 1 << 20
