"""A map's values for one step of its innermost loop, held in registers.

LLVM finds what values have in common only if all are computed before any is stored, and only if
their loads are the very same: Halide would write one address in several ways.
"""

from collections import Counter
from collections.abc import Iterable, Sequence

import halide as hl

from ..ir.expr import Expr, var
from ..ir.walk import reads_in, substitute
from ..schedule.packs import PACK
from ..schedule.plan import Nest
from .constants import element
from .scope import Scope


def values_of(scope: Scope, f: hl.Func, nest: Nest) -> list[hl.Expr]:
    """`nest.values`, for `f` to be defined by. It must have a loop over vectors."""
    assert nest.vector is not None
    at = tuple(scope.vars[: len(nest.box)]) if nest.lanes else scope.place(nest)
    along = var(0) if nest.lanes else nest.vector
    size = nest.block.size
    shared = [read for read in _shared_reads(nest.values) if read.mask & along.mask]
    shared = [read for read in shared if size == 1]
    loaded = _columns(scope, f, nest) if size > 1 else {}
    inner = [hl.Func(f"{f.name()}_loads")] * bool(shared)
    for loads in inner:
        loaded |= zip(shared, _hold(loads, at, map(scope.translator(nest), shared)), strict=True)
    if not (shared or size > 1 or nest.lanes or (nest.layout and len(nest.values) > 1)):
        return list(map(scope.translator(nest), nest.values))
    pixel = hl.Func(f"{f.name()}_pixel")
    values = _hold(pixel, at, map(scope.translator(nest, loaded), nest.values))
    if not nest.lanes:
        for holder in (pixel, *inner):
            _in_vectors(scope, holder, f, nest, size)
        return values
    # A few packs are computed one by one, and then transposed as `f` reads them.
    x = scope.vars[nest.vector.attr]
    pixel.compute_at(f, scope.outer).bound_extent(x, nest.width).bound_storage(at[0], PACK)
    if nest.width == PACK:
        pixel.unroll(x)
    for holder in (pixel, *(loads.compute_at(pixel, x) for loads in inner)):
        holder.never_partition_all().bound(at[0], 0, nest.lanes).vectorize(at[0])
    return values


def _shared_reads(values: Sequence[Expr]) -> list[Expr]:
    counts = Counter(read for value in values for read in reads_in([value]))
    return [read for read, count in counts.items() if count > 1]


def _hold(holder: hl.Func, at: tuple[hl.Var, ...], values: Iterable[hl.Expr]) -> list[hl.Expr]:
    holder[at] = held = tuple(values)
    holder.store_in(hl.MemoryType.Register)
    return [element(holder[at], len(held), k) for k in range(len(held))]


def _in_vectors(scope: Scope, holder: hl.Func, f: hl.Func, nest: Nest, rows: int) -> None:
    assert nest.vector is not None
    holder.compute_at(f, scope.outer).never_partition_all()
    for d, v in enumerate(scope.vars[: len(nest.box)]):
        if d == nest.vector.attr:
            holder.bound_extent(v, nest.width).vectorize(v)
        else:
            holder.bound_extent(v, rows if d == nest.block.dimension else 1).unroll(v)


def _columns(scope: Scope, f: hl.Func, nest: Nest) -> dict[Expr, hl.Expr]:
    """Each of a tall stencil's taps, from a column that is loaded once for all of its rows."""
    down, at = var(nest.block.dimension), scope.place(nest)
    columns: dict[Expr, dict[int, Expr]] = {}
    for read in reads_in(nest.values):
        moving = [i.form for i in read.args if i.mask & down.mask]
        if len(moving) == 1 and moving[0][0].get(down) == 1:
            shift = moving[0][1]
            columns.setdefault(substitute(read, {down: down - shift}), {})[shift] = read
    loaded: dict[Expr, hl.Expr] = {}
    for i, (column, taps) in enumerate(columns.items()):
        rows = nest.block.size + max(taps) - min(taps)
        if rows < nest.block.size * len(taps) and column.mask & var(nest.order[0]).mask:
            holder = hl.Func(f"{f.name()}_column{i}")
            _hold(holder, at, [scope.translator(nest)(column)])
            _in_vectors(scope, holder, f, nest, rows)
            y = scope.vars[down.attr]
            for k, read in taps.items():
                loaded[read] = holder[tuple(v + k if v is y else v for v in at)]
    return loaded
