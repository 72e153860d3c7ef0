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
    shared = [read for read in _shared_reads(nest.values) if read.mask & along.mask]
    if nest.rows > 1:
        loaded = _columns(scope, f, nest)
    elif shared:
        loads = hl.Func(f"{f.name()}_loads")
        found = _hold(loads, at, map(scope.translator(nest), shared))
        loaded = dict(zip(shared, found, strict=True))
    elif nest.lanes or (nest.layout and len(nest.values) > 1):
        loaded = {}
    else:
        return list(map(scope.translator(nest), nest.values))
    pixel = hl.Func(f"{f.name()}_pixel")
    values = _hold(pixel, at, map(scope.translator(nest, loaded), nest.values))
    inner = [loads] if shared and nest.rows == 1 else []
    if not nest.lanes:
        for holder in (pixel, *inner):
            _in_vectors(scope, holder, f, nest, nest.rows)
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
    x = scope.vars[nest.vector.attr]
    holder.compute_at(f, scope.outer).never_partition_all().bound_extent(x, nest.width).vectorize(x)
    if rows > 1:
        y = scope.place(nest)[1]
        holder.bound_extent(y, rows).unroll(y)


def _columns(scope: Scope, f: hl.Func, nest: Nest) -> dict[Expr, hl.Expr]:
    """Each of a tall stencil's taps, from a column that is loaded once for all of its rows."""
    down, at = var(nest.order[1]), scope.place(nest)
    columns: dict[Expr, dict[int, Expr]] = {}
    for read in reads_in(nest.values):
        moving = [i.form for i in read.args if i.mask & down.mask]
        if len(moving) == 1 and moving[0][0].get(down) == 1:
            shift = moving[0][1]
            columns.setdefault(substitute(read, {down: down - shift}), {})[shift] = read
    loaded: dict[Expr, hl.Expr] = {}
    for i, (column, taps) in enumerate(columns.items()):
        rows = nest.rows + max(taps) - min(taps)
        if rows < nest.rows * len(taps) and column.mask & var(nest.order[0]).mask:
            holder = hl.Func(f"{f.name()}_column{i}")
            _hold(holder, at, [scope.translator(nest)(column)])
            _in_vectors(scope, holder, f, nest, rows)
            loaded |= {read: holder[(at[0], at[1] + k, *at[2:])] for k, read in taps.items()}
    return loaded
