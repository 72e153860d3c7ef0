"""Split a stage's loops into an interior and its borders.

The interior runs in vectors, on expressions from which every choice by position has gone. A border
along the vectors is a few points wide, and runs one point at a time on the expressions as written.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ..ir.expr import MEMORY, Expr, node
from ..ir.func import Kind, Range, extent
from ..ir.guards import guarded_reads
from ..ir.nominal import is_wide, nominal_extent
from ..ir.pieces import Interior, has_choices
from ..ir.simplify import clamp, select
from ..ir.types import I32, Op
from ..ir.walk import Rewriter, reads_in
from ..ir.work import arithmetic
from .costs import load
from .plan import Nest, Vectors

_WORTH_SPLITTING = 0.75  # the most that an interior may cost, beside the expressions as written
_WIDE_SIDE = 96  # points from which a side, such as half of a concatenation, is split again
_DEEPEST = 3  # such splits within splits


class Part(NamedTuple):
    label: str
    nest: Nest
    condition: Expr


def _cost(exprs: Sequence[Expr], v: Expr, lanes: int) -> float:
    loads = 0.0
    for read in reads_in(exprs):
        moving = [d for d, i in enumerate(read.args) if i.mask & v.mask]
        loads += load(read.args, v, moving[0], lanes, True) if moving else 0.5
    return arithmetic(exprs, lanes) + loads


def worthwhile_interior(
    exprs: Sequence[Expr], v: Expr, vector: Expr, whole: Mapping[Expr, Range], lanes: int
) -> Interior | None:
    """The interior along `v`, if it is enough cheaper to repay compiling the borders apart."""
    if not is_wide(whole[v]) or not has_choices(exprs, v):
        return None
    interior = Interior(v, whole)
    inside = [_unmarked(interior(e), v) for e in exprs]
    is_cheaper = _cost(inside, vector, lanes) < _WORTH_SPLITTING * _cost(exprs, vector, lanes)
    return interior if is_cheaper else None


def _unmarked(e: Expr, v: Expr) -> Expr:
    """Without the marks that keep indices along `v` inside their arrays."""

    def rule(old: Expr, args: tuple[Expr, ...]) -> Expr | None:
        return args[0] if old.op is Op.INSIDE and old.mask & v.mask else None

    return Rewriter(rule, MEMORY | v.mask)(e)


def split(part: Part, whole: Mapping[Expr, Range], lanes: int) -> Iterator[Part]:
    """Parts that do between them what `part` does. `whole` has its ranges over the whole image."""
    nest, v = part.nest, part.nest.vectors.along
    if v is None or nest.vectors.channels:
        yield part
        return
    blocked = {block.dimension for block in nest.vectors.blocks}
    others = [u for u in nest.long if u is not v and u.op is Op.VAR and u.attr not in blocked]
    pure = [u for u in others if all(write.index[u.attr] is u for write in nest.writes)]
    found = list(_split(part, v, whole, lanes, 0))
    if len(found) > 1 and v.op is Op.RVAR and not nest.accumulates:
        start = nest._replace(kind=Kind.MAP, op=None, updates=(), vectors=Vectors(), long=())
        found = [p._replace(nest=p.nest._replace(accumulates=True)) for p in found]
        found.insert(0, Part("start", start, part.condition))
    for u in pure:
        found = [
            q
            for p in found
            for q in (_split(p, u, whole, lanes, _DEEPEST) if p.label != "border" else [p])
        ]
    yield from found


def _split(
    part: Part, v: Expr, whole: Mapping[Expr, Range], lanes: int, depth: int
) -> Iterator[Part]:
    nest = part.nest
    vector = nest.vectors.along
    interior = None if vector is None else worthwhile_interior(nest.exprs, v, vector, whole, lanes)
    if interior is None:
        yield _as_border(part) if 0 < depth < _DEEPEST else part
        return
    inside = nest.map_exprs(interior)
    indices = [i for write in inside.writes for i in write.index]
    if not any(v in region for region in guarded_reads(inside.exprs, indices).values()):
        inside = inside.map_exprs(lambda e: _unmarked(e, v))
    low, high = interior.stretch(nest.exprs)
    first, last = nest.box[v.attr] if v.op is Op.VAR else nest.updates[0].domain[v.attr]
    width, period = nest.vectors[1:3] if v is vector else (1, 1)
    start = _opaque(clamp((low + period - 1) // period * period, first, last + 1))
    stop = clamp((high + 1) // period * period, start, last + 1)
    stop = _opaque(select(stop - start < width, start, stop))

    def over(nest: Nest, ends: Range, label: str) -> Part:
        return Part(label, _with_range(nest, v, ends), part.condition & (extent(ends) > 0))

    yield over(inside, (start, stop - 1), "interior")
    sides = ((first, start - 1), (whole[v][0], low - 1)), ((stop, last), (high + 1, whole[v][1]))
    for ends, whole_side in sides:
        side = over(nest, ends, "edge")
        if v is not vector:
            yield side
        elif nominal_extent(whole_side) >= _WIDE_SIDE and depth + 1 < _DEEPEST:
            yield from _split(side, v, {**whole, v: whole_side}, lanes, depth + 1)
        else:
            yield _as_border(side)


def _opaque(e: Expr) -> Expr:
    return node(Op.OPAQUE, I32, (e,))


def _as_border(part: Part) -> Part:
    return Part("border", part.nest._replace(vectors=Vectors(), long=(), ahead=()), part.condition)


def _with_range(nest: Nest, v: Expr, ends: Range) -> Nest:
    def changed(box: Sequence[Range]) -> tuple[Range, ...]:
        return (*box[: v.attr], ends, *box[v.attr + 1 :])

    if v.op is Op.VAR:
        return nest._replace(box=changed(nest.box))
    [update] = nest.updates
    return nest._replace(updates=(update._replace(domain=changed(update.domain)),))
