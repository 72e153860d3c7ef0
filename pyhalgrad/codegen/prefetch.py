"""A stage's prefetches, which Halide makes only of what a loop reads.

So a Func reads those bytes, for a use that only LLVM sees is dead. Serialisation would lose the
directive: the worker adds it, and finds the Func by its name, which lists the inputs' numbers.
"""

from collections.abc import Sequence

import halide as hl

from ..ir.expr import Expr, free_variables
from ..ir.func import Operand
from ..schedule.plan import Nest
from .idioms import needing
from .scope import Scope


def _position(read: Expr) -> int:
    assert isinstance(read.func.origin, Operand)
    return read.func.origin.position


def with_prefetches(
    scope: Scope, f: hl.Func, nest: Nest, values: Sequence[hl.Expr]
) -> tuple[hl.Expr, ...]:
    """`values`, such that `f` prefetches for each vector of them."""
    if not nest.ahead:
        return tuple(values)
    translate, unused = scope.translator(nest), hl.u8(0)
    for read in nest.ahead:
        # The inputs are declared as bytes, the only type that Halide 21 spaces prefetches for.
        buffer, size = scope.inputs[_position(read)], read.type.bits // 8
        firsts = [buffer.dim(d).min() for d in range(len(read.args))]
        index = (a + (translate(i) - a) * size for i, a in zip(read.args, firsts, strict=True))
        unused += buffer[tuple(index)]
    ahead = hl.Func("_".join(["ahead", *(str(_position(read)) for read in nest.ahead)]))
    x, *rest = (scope.vars[v.attr] for v in free_variables(*nest.ahead))
    ahead[(x, *rest)] = unused
    ahead.compute_at(scope.host(f, nest), scope.outer)
    ahead.store_in(hl.MemoryType.Register).never_partition_all()
    ahead.bound_extent(x, nest.vectors.width).unroll(x)
    for v in rest:
        ahead.bound_extent(v, 1)
    return tuple(needing(values, [ahead[(x, *rest)]]))
