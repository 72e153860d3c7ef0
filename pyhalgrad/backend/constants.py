"""IR types and constants as Halide's, and small helpers for its expressions."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import halide as hl
import numpy as np

from ..ir.types import BOOL, I32, Type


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


def element(call: Any, count: int, k: int) -> hl.Expr:
    """Of a call to a Func that has `count` values."""
    return as_expr(call if count == 1 else call[k])


def hidden(value: hl.Expr) -> hl.Expr:
    """An integer of 32 or 64 bits, such that only LLVM can see where it came from."""
    return value ^ hl.reinterpret(value.type(), hl.cast(hl.Float(value.type().bits()), 0))


def unbounded(value: hl.Expr) -> hl.Expr:
    """Halide clamps a stored index again wherever it is used, if it can see the index's bounds."""
    is_index = value.type() == hl.Int(32)
    return hl.reinterpret(hl.Int(32), hl.reinterpret(hl.Float(32), value)) if is_index else value


def needing(values: Sequence[hl.Expr], others: Iterable[hl.Expr]) -> list[hl.Expr]:
    """`values`, such that Halide computes `others` wherever it does them; LLVM does not."""
    first, zero = values[0], hl.reinterpret(hl.UInt(32), hl.f32(0))
    for other in others:
        never = hl.u32(other == 0) & zero != 0
        first = hl.select(never, hl.cast(first.type(), 0), first)
    return [first, *values[1:]]
