"""What a stage's values have in common, held in registers for one step of its innermost loop.

Halide simplifies each value by itself, after which LLVM often cannot see that two addresses or two
exponentials are the same. And LLVM shares nothing across a store.

Halide would trim a Func that is read only under a condition, and then overrun its fixed extent. So
each one here is also read unconditionally.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import halide as hl

from ..ir.expr import Expr, rvar, var
from ..ir.func import InRegisters
from ..ir.types import F32, Op
from ..ir.walk import nodes, reads_in, substitute
from ..ir.work import arithmetic, operation
from ..passes.packs import PACK
from ..schedule.plan import Block, Nest
from .idioms import element, needing
from .scope import Scope

_LAYERS = 6  # each is a Func more to compile
_WORTH_HOLDING = 12  # operations
_WORTH_A_LOOP = 4


def _layers(values: Sequence[Expr], along: Expr, with_loads: bool) -> list[list[Expr]]:
    """The loads and the costly nodes that several values use, each after those that it needs."""
    everything, users = nodes(values), dict[Expr, int]()
    for k, value in enumerate(values):
        users[value] = users.get(value, 0) | 1 << k
    parting = {value for k, value in enumerate(values) if users[value] != 1 << k}
    for e in reversed(everything):
        for arg in e.args:
            users[arg] = users.get(arg, 0) | users[e]
    parting |= {arg for e in everything for arg in e.args if users[arg] != users[e]}
    depth: dict[Expr, int] = {}
    cost: dict[Expr, float] = {}  # beyond what is held
    layers: list[list[Expr]] = [[] for _ in range(_LAYERS)]
    for e in everything:
        depth[e] = max((depth[arg] for arg in e.args), default=0)
        cost[e] = operation(e, 1) + sum(cost[arg] for arg in set(e.args))
        is_load = with_loads and e.op is Op.READ and users[e].bit_count() > 1
        is_costly = e in parting and e.type.is_float and cost[e] >= _WORTH_HOLDING
        if (is_load or is_costly) and e.mask & along.mask and depth[e] < _LAYERS:
            layers[depth[e]].append(e)
            depth[e], cost[e] = depth[e] + 1, 0
    return list(filter(None, layers))


def _hold(holder: hl.Func, at: Sequence[hl.Var], values: Iterable[hl.Expr]) -> list[hl.Expr]:
    holder[tuple(at)] = held = tuple(values)
    holder.store_in(hl.MemoryType.Register).never_partition_all()
    return [element(holder[tuple(at)], len(held), k) for k in range(len(held))]


def _in_vectors(scope: Scope, holder: hl.Func, nest: Nest, blocks: Iterable[Block]) -> hl.Func:
    assert nest.vectors.along is not None
    sizes = dict(blocks)  # type: ignore[arg-type]
    for d, v in enumerate(scope.vars[: len(nest.box)]):
        if d == nest.vectors.along.attr:
            holder.bound_extent(v, nest.vectors.width).vectorize(v)
        else:
            holder.bound_extent(v, sizes.get(d, 1)).unroll(v)
    return holder


def values_of(scope: Scope, f: hl.Func, nest: Nest) -> list[hl.Expr]:
    """A map's values, for `f` to be defined by. It must have a loop over vectors."""
    assert nest.vectors.along is not None
    at = tuple(scope.vars[: len(nest.box)]) if nest.vectors.channels else scope.place(nest)
    blocks = nest.vectors.blocks
    held, needed = _columns(scope, f, nest) if len(blocks) == 1 else ({}, [])
    needed += _sums(scope, nest)
    holders = []
    for i, layer in enumerate(
        _layers(nest.values, var(0) if nest.vectors.channels else nest.vectors.along, not blocks)
    ):
        holders.append(hl.Func(f"{f.name()}_common{i}"))
        found = _hold(holders[-1], at, map(scope.translator(nest, held), layer))
        held |= zip(layer, found, strict=True)
        needed.append(found[0])
    values = needing(list(map(scope.translator(nest, held), nest.values)), needed)
    if not (held or blocks or nest.vectors.channels or (nest.layout and len(values) > 1)):
        return values
    pixel = hl.Func(f"{f.name()}_pixel")
    values = _hold(pixel, at, values)
    if not nest.vectors.channels:
        for holder in (pixel, *holders):
            _in_vectors(scope, holder, nest, blocks).compute_at(f, scope.outer)
        return values
    # A few packs are computed one by one, and then transposed as `f` reads them.
    x = scope.vars[nest.vectors.along.attr]
    pixel.compute_at(f, scope.outer).bound_extent(x, nest.vectors.width).bound_storage(at[0], PACK)
    if nest.vectors.width == PACK:
        pixel.unroll(x)
    for holder in (pixel, *(inner.compute_at(pixel, x) for inner in holders)):
        holder.bound(at[0], 0, nest.vectors.channels).vectorize(at[0])
    return values


def _sums(scope: Scope, nest: Nest) -> list[hl.Expr]:
    """A read of each sum that is computed in this stage's loop."""
    origins = ((read.func.origin, read) for read in reads_in(nest.values))
    own = {origin.nest: read for origin, read in origins if isinstance(origin, InRegisters)}
    return list(map(scope.translator(nest), own.values()))


def _exponents(terms: Sequence[Expr], along: Expr) -> list[Expr]:
    """Those that take some work. With its exponential, that is too long a chain for one loop."""
    found = (e.args[0] for e in nodes(terms) if e.op is Op.EXP and e.type == F32)
    moving = (e for e in found if e.mask & along.mask and e.mask & rvar(0).mask)
    return [e for e in moving if arithmetic([e], 1) >= _WORTH_A_LOOP and not _has_exp(e)]


def _has_exp(e: Expr) -> bool:
    return any(n.op is Op.EXP for n in nodes([e]))


def terms_of(
    scope: Scope, f: hl.Func, total: hl.Func, nest: Nest, r: Sequence[hl.RVar]
) -> list[hl.Expr]:
    """What each step of the reduction `f` adds to `total`. Its innermost loop is over `r[0]`."""
    assert nest.vectors.along is not None
    terms, at = nest.updates[0].writes[0].values, scope.place(nest)
    steps = [hl.Var(f"step{d}") for d in range(len(r))]
    inside: dict[Expr, Any] = {rvar(d): v for d, v in enumerate(steps)}
    outside: dict[Expr, Any] = {rvar(d): v for d, v in enumerate(r)}

    needed = []

    def hold(name: str, layer: Sequence[Expr], single: Sequence[hl.Var]) -> hl.Func:
        holder = hl.Func(f"{f.name()}_{name}")
        values = list(map(scope.translator(nest, inside), layer))
        inside.update(zip(layer, _hold(holder, (*at, *steps), values), strict=True))
        outside.update({e: element(holder[(*at, *r)], len(layer), k) for k, e in enumerate(layer)})
        needed.append(outside[layer[0]])
        for step in single:
            holder.bound_extent(step, 1)
        return _in_vectors(scope, holder, nest, nest.vectors.blocks)

    if rvar(0) not in nest.long and (exponents := _exponents(terms, nest.vectors.along)):
        row = hold("exponents", exponents, steps[1:]).store_in(hl.MemoryType.Heap)
        level = (total, r[1]) if len(r) > 1 else (scope.host(f, nest), scope.outer)
        row.compute_at(*level).hoist_storage_root()
    for i, layer in enumerate(_layers(terms, nest.vectors.along, False)):
        if fresh := [e for e in layer if e not in inside]:
            hold(f"common{i}", fresh, steps).compute_at(total, r[0])
    return needing(list(map(scope.translator(nest, outside), terms)), needed)


def _columns(scope: Scope, f: hl.Func, nest: Nest) -> tuple[dict[Expr, hl.Expr], list[hl.Expr]]:
    """Each of a block's taps, from a column that is loaded once for them all; and their ends."""
    [(d, size)] = nest.vectors.blocks
    down, at = var(d), scope.place(nest)
    columns: dict[Expr, dict[int, Expr]] = {}
    for read in reads_in(nest.values):
        moving = [i.form for i in read.args if i.mask & down.mask]
        if len(moving) == 1 and moving[0][0].get(down) == 1:
            shift = moving[0][1]
            columns.setdefault(substitute(read, {down: down - shift}), {})[shift] = read
    loaded: dict[Expr, hl.Expr] = {}
    y, ends = scope.vars[down.attr], []
    for i, (column, taps) in enumerate(columns.items()):
        rows = size + max(taps) - min(taps)
        if rows < size * len(taps) and column.mask & var(nest.order[0]).mask:
            holder = hl.Func(f"{f.name()}_column{i}")
            _hold(holder, at, [scope.translator(nest)(column)])
            _in_vectors(scope, holder, nest, [Block(d, rows)]).compute_at(f, scope.outer)
            for k, read in taps.items():
                loaded[read] = holder[tuple(v + k if v is y else v for v in at)]
            ends += [loaded[taps[min(taps)]], loaded[taps[max(taps)]]]
    return loaded, ends
