"""Gathers from several channels at one place become one load of a pack.

Halide gathers one lane at a time, at about 14 cycles for a vector of 8. So
`lerp(a[i], a[j], t)` and `lerp(b[i], b[j], t)` become `pair[0]` and `pair[1]`, where
`pair[k] = lerp(ab[k, i], ab[k, j], t)` runs pixel by pixel, and `ab` interleaves `a` and `b`.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeGuard

from ..ir.expr import MAX_RANK, STATE, VARS, Expr, const, node, rvar, var
from ..ir.func import Box, Func, Kind, Role, define, extent
from ..ir.nominal import is_long, is_wide, nominal_volume
from ..ir.program import Program
from ..ir.simplify import mux, rebuild
from ..ir.types import Op
from ..ir.walk import Transformer, funcs, is_gather, nodes, outline, postorder, reads_of
from .packs import PACK, looked_up

_LANE = var(MAX_RANK - 1)
_LOADS = (Op.READ, Op.SELF)
_JOINED = (Op.ADD, Op.SUB, Op.MUL)
# Reads of each element that repay packing a table: one that tiles compute, or a caller's array.
_REUSE, _REUSE_OF_INPUT = 1.5, 8

Lanes = tuple[Expr, ...]
Table = tuple[Func, tuple[tuple[int, Expr], ...]]  # a Func, and the indices that pick a channel


@dataclass
class _Load:
    """A pack's source: the tables, which its lanes all read at `index`."""

    tables: Sequence[Table]
    index: tuple[Expr, ...]


def pack_gathers(program: Program) -> Program:
    boxes = program.boxes
    order = [f for f in funcs(boxes) if f.kind in (Kind.MAP, Kind.FOLD)]
    loads = dict(_loads(order, boxes, program.early))
    if not loads:
        return program
    roots = [e for f in order for e in f.exprs]
    users: dict[Expr, list[Expr]] = {e: [] for e in nodes(roots)}
    for e in users:
        for arg in e.args:
            users[arg].append(e)
    operands = _grown(loads, users)
    place = {e: (lanes, k) for lanes in (*loads, *operands) for k, e in enumerate(lanes)}
    made: dict[Lanes, Expr] = {}

    def stored(e: Expr) -> Expr:
        return outline("gather_part", e) if e.mask & VARS and e.op is not Op.READ else e

    def across(root: Lanes) -> Expr:
        for lanes in postorder([root], lambda p: filter(_is_pack, operands.get(p, ()))):
            if lanes in made:
                continue
            if lanes in operands:
                args = (
                    made[a] if isinstance(a, tuple) else stored(transformer.expr(a))
                    for a in operands[lanes]
                )
                made[lanes] = rebuild(lanes[0], tuple(args))
                continue
            tables, index = loads[lanes].tables, loads[lanes].index
            f, fixed = tables[0]
            ranges = [ends for d, ends in enumerate(_box(f, boxes)) if d not in dict(fixed)]
            # A tile computes only the part of a long table that it can be seen to need.
            places = (
                looked_up(transformer.expr(i), stored)
                if is_gather(i) or (_is_irregular(i) and (f.is_input or not is_long(ends)))
                else transformer.expr(i)
                for i, ends in zip(index, ranges, strict=True)
            )
            made[lanes] = _table([(transformer.func(f), c) for f, c in tables])[[_LANE, *places]]
        return made[root]

    def on_expr(e: Expr, _: tuple[Expr, ...]) -> Expr | None:
        if e not in place:
            return None
        lanes, k = place[e]
        name = f"{loads[lanes].tables[0][0].name}_gathered" if lanes in loads else "gathered"
        whole = outline(name, across(lanes), Role.BY_PIXEL, [_LANE])
        return whole.func[[const(k), *whole.args[1:]]]

    transformer = Transformer(on_expr=on_expr)
    return program.map_roots(transformer.func)


def _is_pack(operand: Lanes | Expr) -> TypeGuard[Lanes]:
    return isinstance(operand, tuple)


def _box(f: Func, boxes: Mapping[Func, Box]) -> Box:
    return f.domain if f.is_input else boxes[f]


def _is_irregular(index: Expr, along: int = VARS) -> bool:
    """Whether data or rounding decides how it changes with the variables of the mask `along`."""
    return any((e.type.is_float or e.op in _LOADS) and e.mask & along for e in nodes([index]))


def _is_interleaved(tables: Sequence[Table]) -> bool:
    """Whether the tables are the channels of an array whose last axis they are."""
    f = tables[0][0]
    channels = [(f, ((0, const(k)),)) for k in range(len(tables))]
    return f.is_input and list(tables) == channels and extent(f.domain[0]).equals(len(tables))


def _table(tables: Sequence[Table]) -> Func:
    if _is_interleaved(tables):
        return tables[0][0]
    options = []
    for f, fixed in tables:
        free = map(var, range(1, f.rank + 1))
        options.append(
            f[[dict(fixed)[d] if d in dict(fixed) else next(free) for d in range(f.rank)]]
        )
    f, fixed = tables[0]
    return define(f"{f.name}_packed", f.rank - len(fixed) + 1, mux(var(0), options), Role.PACKED)


def _loads(
    order: Sequence[Func], boxes: Mapping[Func, Box], early: Container[Func]
) -> Iterator[tuple[Lanes, _Load]]:
    """The gathers that can be packed: tables that are all read at the same places."""
    reads: dict[Table, dict[tuple[Expr, ...], Expr]] = defaultdict(dict)
    visits: dict[Table, int] = defaultdict(int)
    for f in order:
        loops = [(var(d), ends) for d, ends in enumerate(boxes[f]) if f.is_pure(d)]
        steps = [(rvar(d), ends) for d, ends in enumerate(f.domain)]
        loops = steps + loops if f.scatters else loops + steps
        along = next((v.mask for v, ends in loops if is_wide(ends)), 0)
        for read in reads_of(f):
            is_uneven = any(_is_irregular(i, along) for i in read.args)
            is_plain = len(read.func.types) == 1 and not read.mask & (STATE | _LANE.mask)
            if is_plain and read.type.is_float and is_uneven:
                fixed = tuple((d, i) for d, i in enumerate(read.args) if i.op is Op.CONST)
                table = read.func, fixed
                reads[table][tuple(i for i in read.args if i.op is not Op.CONST)] = read
                visits[table] += nominal_volume(e for v, e in loops if read.mask & v.mask)
    depth: dict[Func, int] = {}  # in gathers: tables at one depth cannot need each other's packs
    for f in funcs(boxes) if reads else ():
        below = (depth[r.func] + any(map(_is_irregular, r.args)) for r in reads_of(f))
        depth[f] = max(below, default=0)
    alike: dict[object, list[Table]] = defaultdict(list)
    for table in sorted(reads, key=lambda t: [i.attr for _, i in t[1]]):
        f = table[0]
        alike[frozenset(reads[table]), f.type, depth[f], f in early].append(table)
    for group in alike.values():
        for start in range(0, len(group), PACK):
            tables = group[start : start + PACK]
            f, fixed = tables[0]
            size = nominal_volume(e for d, e in enumerate(_box(f, boxes)) if d not in dict(fixed))
            reuse = 0 if _is_interleaved(tables) else _REUSE_OF_INPUT if f.is_input else _REUSE
            if len(tables) > 1 and visits[tables[0]] >= reuse * size:
                for index in reads[tables[0]]:
                    yield tuple(reads[t][index] for t in tables), _Load(tables, index)


def _grown(
    loads: Mapping[Lanes, _Load], users: Mapping[Expr, Sequence[Expr]]
) -> dict[Lanes, tuple[Lanes | Expr, ...]]:
    """The arithmetic that every lane does alike, as far as it joins packs into fewer."""
    packs = {lanes[0]: lanes for lanes in loads}
    taken = {e for lanes in loads for e in lanes}
    operands: dict[Lanes, tuple[Lanes | Expr, ...]] = {}
    pending = list(loads)
    for pack in pending:
        for e in users[pack[0]]:
            if e.op not in _JOINED or e in taken or e.mask & STATE:
                continue
            args = tuple(packs[a] if len(packs.get(a, ())) == len(pack) else a for a in e.args)
            lanes = tuple(
                node(e.op, e.type, tuple(a[k] if isinstance(a, tuple) else a for a in args))
                for k in range(len(pack))
            )
            if all(lane in users and lane not in taken for lane in lanes):
                packs[e], operands[lanes] = lanes, args
                taken.update(lanes)
                pending.append(lanes)
    # Scaling one pack is cheaper in whole vectors, after it has been transposed.
    needed: set[Lanes | Expr] = set()
    for lanes, args in reversed(list(operands.items())):
        if lanes in needed or all(map(_is_pack, args)):
            needed.update(args)
        else:
            del operands[lanes]
    return operands
