"""Helpers for Halide's expressions, most of which hide something from its simplifier."""

from collections.abc import Iterable, Sequence
from typing import Any

import halide as hl

from ..frontend.constants import as_expr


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
