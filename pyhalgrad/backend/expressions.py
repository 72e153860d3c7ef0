"""IR expressions as Halide expressions."""

import operator
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import halide as hl

from ..ir.expr import MEMORY, Expr
from ..ir.simplify import operands
from ..ir.types import BOOL, F32, I32, LIBRARY, Op
from ..ir.walk import postorder
from . import maths
from .constants import as_expr, constant, halide_type
from .trigonometry import IN_VECTORS


def pick(position: Any, options: Sequence[hl.Expr], is_index: bool = False) -> hl.Expr:
    result = options[-1]
    for i in reversed(range(len(options) - 1)):
        result = hl.select(as_expr(position) == i, options[i], result)
    # A bare variable in an update's index would be taken for a pure one.
    return result + as_expr(position) / len(options) if is_index else result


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
        for op in (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.LT, Op.LE, Op.EQ, Op.XOR)
    },
    Op.DIV: operator.truediv,
    # For OpenCL, Halide would call fmod, whose result has the dividend's sign.
    Op.MOD: lambda a, b: a - b * hl.floor(a / b) if a.type().is_float() else a % b,
    Op.AND: operator.and_,
    Op.OR: operator.or_,
    Op.NOT: _logical(hl.logical_not, operator.invert),
    Op.SHIFT_LEFT: operator.lshift,
    Op.SHIFT_RIGHT: operator.rshift,
    Op.ABS: lambda a: a if a.type().is_uint() else hl.cast(a.type(), hl.abs(a)),
    Op.SCRUB: maths.scrub,
    Op.EXP: maths.exp,
    Op.LOG: maths.log,
    Op.POW: maths.power,
    Op.TANH: maths.tanh,
    Op.ERF: maths.erf,
}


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
            return args[0] != 0 if e.type == BOOL else hl.cast(halide_type(e.type), args[0])
        if e.op in (Op.XOR, Op.OR) and e.type == I32 and all(map(_is_small, e.args)):
            both = args[0] & args[1]  # Halide can bound this, but not those.
            return args[0] + args[1] - both * (2 if e.op is Op.XOR else 1)
        if e.op is Op.PROMISE:
            return (hl.unsafe_promise_clamped if self.has_no_conditions else hl.clamp)(*args)
        if e.op is Op.SCRUB and e.args[1].op is Op.MUL and e.args[1].args[0] is e.args[0]:
            # With the slope cleared instead, the product can fuse with a sum.
            return args[0] * maths.scrub(args[0], self(e.args[1].args[1]))
        if e.op is Op.REINTERPRET:
            return hl.reinterpret(halide_type(e.type), args[0])
        if e.op is Op.DIV and e.type == F32 and e.args[0].equals(1) and not e.is_uniform:
            return maths.reciprocal(args[1])
        if e.op in (Op.MIN, Op.MAX) and e.type == I32 and self._is_position(e):
            moving = [self._is_position(arg) for arg in e.args]
            if moving.count(True) == 1 and _is_ramp(e.args[moving.index(True)]):
                args[moving.index(True)] = hl.likely(args[moving.index(True)])
        elif e.op is Op.SELECT and e.args[2].equals(0) and self._is_position(e.args[0]):
            return self._padded(e, args[1], args[2])
        elif e.op is Op.SELECT and e.args[0].op is Op.OR and self._is_position(e.args[0]):
            args[2] = hl.likely(args[2])
        # A GPU has a maths library of its own, which needs none of the repairs above.
        is_native = self.on_gpu and e.op in LIBRARY - {Op.ERF}
        if e.op in IN_VECTORS and e.type == F32 and not (is_native or e.is_uniform):
            return IN_VECTORS[e.op](*args)
        return (getattr(hl, e.op) if is_native else _FUNCTIONS[e.op])(*args)


def _is_small(e: Expr) -> bool:
    return max(map(abs, e.range)) < 1 << 20


def _is_ramp(e: Expr) -> bool:
    """Whether Halide can solve for where a clamp of `e` starts to bite."""
    found = postorder([e], lambda n: n.args)
    return all(n.type == I32 and n.op not in (Op.MOD, Op.SELECT, Op.ABS) for n in found)
