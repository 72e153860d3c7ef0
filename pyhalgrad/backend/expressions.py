"""IR expressions as Halide expressions."""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import halide as hl

from ..ir.expr import MEMORY, Expr
from ..ir.simplify import operands
from ..ir.types import I32, IN_HALIDE, LIBRARY, ROUNDINGS, U32, Op
from ..ir.walk import postorder
from . import basic, maths, trigonometry
from .constants import as_expr, constant, halide_type, hidden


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
    """Marks the clamps along `vector`, so that Halide gives the interior a loop without them."""

    def __init__(
        self,
        names: Mapping[Expr, Any],
        params: Sequence[hl.Param],
        read: Callable[[Expr], hl.Expr],
        vector: Expr | None,
    ) -> None:
        self.done = {v: as_expr(name) for v, name in names.items()}
        self.params, self.read, self.vector = params, read, vector
        self.on_gpu = False
        # Halide 21 can crash on a condition that holds a promise, so they are clamps by default.
        self.has_no_conditions = False

    def __call__(self, root: Expr) -> hl.Expr:
        for e in postorder([root], lambda e: () if e in self.done else e.args):
            if e not in self.done:
                self.done[e] = self.apply(e, [self.done[arg] for arg in e.args])
        return self.done[root]

    def _is_position(self, e: Expr) -> bool:
        return self.vector is not None and bool(e.mask & self.vector.mask) and not e.mask & MEMORY

    def _padded(self, e: Expr, value: hl.Expr, zero: hl.Expr) -> hl.Expr:
        """Only the tests that are limits along the vector can be left out of the interior."""
        tests = operands(Op.AND, e.args[0])
        limits = [
            t for t in tests if t.op is Op.LE and self._is_position(t) and _is_ramp(t.args[1])
        ]
        if others := [self.done[t] for t in tests if t not in limits]:
            value = hl.select(reduce(operator.and_, others), value, zero)
        inside = [self.done[t] for t in limits]
        return hl.select(reduce(operator.and_, inside), hl.likely(value), zero) if inside else value

    def apply(self, e: Expr, args: list[hl.Expr]) -> hl.Expr:
        if e.op is Op.CONST:
            return constant(e.attr, e.type)
        if e.op is Op.PARAM:
            return hl.Expr(self.params[e.attr])
        if e.op is Op.READ or e.op is Op.SELF:
            return self.read(e)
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
        if e.op is Op.SCRUB and e.args[1].op is Op.MUL and e.args[1].args[0] is e.args[0]:
            # With the slope cleared instead, the product can fuse with a sum.
            return args[0] * FUNCTIONS[Op.SCRUB](args[0], self(e.args[1].args[1]))
        if e.op is Op.REINTERPRET:
            return hl.reinterpret(halide_type(e.type), args[0])
        if e.op in (Op.MIN, Op.MAX) and e.type == I32 and self._is_position(e):
            moving = [self._is_position(arg) for arg in e.args]
            if moving.count(True) == 1 and _is_ramp(e.args[moving.index(True)]):
                args[moving.index(True)] = hl.likely(args[moving.index(True)])
        elif e.op is Op.SELECT and e.args[2].equals(0) and self._is_position(e.args[0]):
            return self._padded(e, args[1], args[2])
        elif e.op is Op.SELECT and e.args[0].op is Op.OR and self._is_position(e.args[0]):
            args[2] = hl.likely(args[2])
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


def _is_ramp(e: Expr) -> bool:
    """Whether Halide can solve for where a clamp of `e` starts to bite."""
    found = postorder([e], lambda n: n.args)
    return all(n.type == I32 and n.op not in (Op.MOD, Op.SELECT, Op.ABS) for n in found)
