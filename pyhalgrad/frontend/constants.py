"""IR types and constants as Halide's."""

import math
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
