"""A reduction's running values, such that a float32 sum's error does not grow with its length."""

from collections.abc import Sequence
from typing import Any

import halide as hl

from ..ir.types import Op
from .basic import is_finite
from .expressions import FUNCTIONS
from .idioms import element


def all_at_once(old: Any, values: Sequence[hl.Expr]) -> tuple[hl.Expr, ...]:
    """A Tuple's new values, such that all are computed before any is stored.

    Halide 21 misses a read of the Tuple that lies inside a call, such as cos or any strict
    operation. So each value also reads the next element, in a branch that only LLVM sees is dead.
    """
    if len(values) == 1:
        return tuple(values)
    never = hl.reinterpret(hl.Float(32), hl.u32(0)) > 0
    others = (element(old, len(values), (k + 1) % len(values)) for k in range(len(values)))
    return tuple(
        hl.select(never, hl.cast(value.type(), other), value)
        for value, other in zip(values, others, strict=True)
    )


def fold_up(
    total: hl.Func,
    at: tuple[Any, ...],
    op: Op | None,
    starts: Sequence[hl.Expr],
    terms: Sequence[hl.Expr],
    part: hl.RVar | None,
    read_at: tuple[Any, ...] | None = None,
) -> list[hl.Expr]:
    """Define `total` as the reduction of `terms`, and give its results, by default at `at`.

    With `part`, a step has two parts, of which the domain seldom lets the first happen. That one
    moves what a float32 sum has so far to a second element, and leaves the move's rounding error to
    go on from. The second adds the term. A short window pays only for a branch not taken.
    """
    join, count = FUNCTIONS[op or Op.ADD], len(terms)
    long = [k for k in range(count) if part is not None and terms[k].type() == hl.Float(32)]
    firsts = (hl.cast(term.type(), start) for term, start in zip(terms, starts, strict=True))
    total[at] = (*firsts, *[hl.f32(0)] * len(long))

    def elements(place: tuple[Any, ...]) -> tuple[list[hl.Expr], dict[int, hl.Expr]]:
        found = [element(total[place], count + len(long), k) for k in range(count + len(long))]
        return found[:count], dict(zip(long, found[count:], strict=True))

    running, aside = elements(at)
    added = [*map(join, running, terms), *aside.values()]
    if part is None:
        total[at] = tuple(added)
    else:
        for k, before in aside.items():
            aside[k] = before + running[k]
            error = running[k] - (aside[k] - before)
            running[k] = hl.select(is_finite(error), error, 0.0)
        moved = [*running, *aside.values()]
        values = [hl.select(part == 0, *pair) for pair in zip(moved, added, strict=True)]
        total[at] = all_at_once(total[at], values)
        total.update().unroll(part)
    running, aside = elements(read_at or at)
    return [value + aside[k] if k in aside else value for k, value in enumerate(running)]
