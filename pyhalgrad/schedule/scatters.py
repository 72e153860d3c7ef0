"""The kinds of scatter, and how each is made to use vectors."""

from collections.abc import Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from ..ir.bounds import as_clamp, demand
from ..ir.expr import MEMORY, ZERO, Expr, const, free_variables, var, variables
from ..ir.func import Box, Func, Kind, Range, Write, define, fold
from ..ir.nominal import is_long, nominal_extent
from ..ir.simplify import clamp, maximum, minimum, mux, rebuild
from ..ir.types import Op
from ..ir.walk import (
    Transformer,
    funcs,
    is_gather,
    nodes,
    outline,
    producers,
    substitute,
)
from .costs import arithmetic

PACKED = "packed"  # a map's attr: its short dimension 0 is innermost in storage, and unrolled
# Elements that a packed scatter updates at once. LLVM takes a minute to optimise the shuffles of 8.
PACK = 4
_LINEAR = (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.SCRUB)


class Margin(NamedTuple):
    """A write index that is its own variable from `low` to `high`, as a boundary condition's is."""

    variable: Expr
    low: Expr
    high: Expr
    is_clamp: bool  # what lies outside lands on the nearest edge


def _margin(index: Expr, domain: Box) -> Margin | None:
    is_clamp = index.op is not Op.SELECT
    parts = as_clamp(index if is_clamp else index.args[2])
    if not parts or parts[0].op is not Op.RVAR or free_variables(index) != [parts[0]]:
        return None
    r, low, high = parts
    if not is_clamp and (
        low is None or high is None or index.args[0] is not (r < low) | (r > high)
    ):
        return None
    if low is None:
        assert high is not None
        low = minimum(domain[r.attr][0], high)
    high = domain[r.attr][1] if high is None else high
    return None if is_gather(index) else Margin(r, low, maximum(high, low), is_clamp)


def margins(f: Func, gpu: bool = False) -> dict[int, Margin]:
    """If `f` is the transpose of a boundary condition, the dimensions that fold back.

    A GPU folds only clamps back, and leaves other boundaries to its atomic scatters.
    """
    if f.kind is not Kind.FOLD or f.attr is not Op.ADD or len(f.writes) != 1:
        return {}
    found = {d: _margin(i, f.domain) for d, i in enumerate(f.writes[0].index) if not f.is_pure(d)}
    valid = {d: margin for d, margin in found.items() if margin and (margin.is_clamp or not gpu)}
    is_all = len({m.variable for m in valid.values()}) == len(found) == len(f.domain)
    return valid if is_all else {}


def is_wide(ends: Range) -> bool:
    """Whether a dimension can fill vectors. A batch is long, but often has just a few items."""
    return is_long(ends) and nominal_extent(ends) > 8


def row_of(f: Func, box: Sequence[Range]) -> Expr | None:
    """The innermost long dimension, if a scatter moves whole rows along it."""
    d = next((d for d, ends in enumerate(box) if is_wide(ends)), None)
    if d is None or not f.is_pure(d):
        return None
    moving = (i for write in f.writes for i in write.index if i.op is not Op.VAR)
    return None if d or any(i.mask & var(d).mask for i in moving) else var(d)


def lane_of(f: Func, box: Sequence[Range]) -> Expr | None:
    """A short pure dimension, along which a scatter can update several elements at once."""
    for d, (low, high) in enumerate(box):
        if f.is_pure(d) and low is ZERO and high.op is Op.CONST and 2 <= high.attr < PACK:
            return var(d)
    return None


@lru_cache(maxsize=1024)
def _across(k: Expr, options: tuple[Expr, ...]) -> Expr:
    """`options[k]`, with the selection pushed down to where the options differ."""
    first = options[0]
    if len(set(options)) > 1 and first.op in _LINEAR and all(e.op is first.op for e in options):
        columns = zip(*(e.args for e in options), strict=True)
        return rebuild(first, tuple(_across(k, column) for column in columns))
    return mux(k, options)


def pack_scatters(outputs: Sequence[tuple[Func, Box]]) -> list[Func]:
    """Scatters that write to the same places, as channels do, become one with a dimension more."""
    siblings: dict[object, list[Func]] = {}
    groups: dict[Func, list[Func]] = {}
    depth: dict[Func, int] = {}  # in scatters: those at one depth cannot need each other
    boxes = demand(outputs)
    for f in funcs(boxes):
        depth[f] = max((depth[p] for p in producers(f)), default=0)
        if f.kind is Kind.FOLD and f.attr is Op.ADD and f.scatters and not margins(f):
            if row_of(f, boxes[f]) is not None:
                continue
            depth[f] += 1
            key = (depth[f], f.type, f.domain, *(w.index for w in f.writes))
            if len(siblings.setdefault(key, [])) == PACK:
                siblings[key] = []
            group = siblings[key]
            group.append(f)
            groups[f] = group

    def on_func(old: Func, f: Func) -> Func:
        group = groups.get(old, [])
        if len(group) < 3:
            return f
        members = [g.map_exprs(transformer.expr) for g in group]
        k = var(f.rank)
        writes = [
            Write((*alike[0].index, k), (_across(k, tuple(w.values[0] for w in alike)),))
            for alike in zip(*(g.writes for g in members), strict=True)
        ]
        packed = fold(members[0].name, Op.ADD, f.domain, writes)
        return define(f.name, f.rank, packed[(*variables(f.rank), const(group.index(old)))])

    transformer = Transformer(on_func=on_func)
    return [transformer.func(f) for f, _ in outputs]


def _by_pixel(e: Expr) -> tuple[Expr, dict[Expr, Expr]]:
    """Where `e` uses a cell `x` and a place `r` in it only as `k * x + r`, call that `x`."""
    back: dict[Expr, Expr] = {}
    for terms, _ in [n.terms for n in nodes([e]) if n.terms]:
        cells = [v for v, k in terms.items() if v.op is Op.VAR and k > 1 and v not in back]
        places = [v for v, k in terms.items() if v.op is Op.RVAR and k == 1]
        if len(cells) == len(places) == 1:
            [x], [r] = cells, places
            flat = substitute(e, {r: r - x * terms[x]})
            if flat.mask & r.mask and not flat.mask & x.mask:
                e, back[x] = substitute(flat, {r: x}), x * terms[x] + r
    return e, back


def with_plain_writes(f: Func, long: Sequence[Expr], lane: Expr | None, lanes: int) -> Func:
    """A scatter runs one place at a time, so let vectorised stages work out what it writes."""

    def plain(e: Expr, what: str) -> Expr:
        is_packed = lane is not None and what == "value" and bool(e.mask & lane.mask)
        if not is_packed and arithmetic([e], lanes) <= 2:
            return e
        e, back = _by_pixel(e)
        first = [lane, *long] if lane is not None and is_packed else long
        return substitute(
            outline(f"{f.name}_{what}", e, PACKED if is_packed else None, first), back
        )

    def place(e: Expr) -> Expr:
        parts = as_clamp(e)
        if not (parts and e.mask & MEMORY and parts[1] is not None and parts[2] is not None):
            return e
        return clamp(plain(parts[0], "index"), parts[1], parts[2])

    # The corners of an interpolation scale one vector by different weights. Storing the vector and
    # the weights takes a fraction of the room that their products would.
    values = [write.values[0] for write in f.writes]
    common = set.intersection(*(set(nodes([v])) for v in values))

    @cache
    def factored(e: Expr) -> Expr:
        if lane is None or not e.mask & lane.mask or e in common or e.op not in _LINEAR:
            return plain(e, "value")
        return rebuild(e, tuple(map(factored, e.args)))

    writes = (
        Write(tuple(map(place, write.index)), (factored(value),))
        for write, value in zip(f.writes, values, strict=True)
    )
    return f.replace(writes=tuple(writes))
