"""The kinds of scatter, and how each is made to use vectors."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from ..ir.bounds import as_clamp, demand
from ..ir.expr import ZERO, Expr, const, free_variables, rvar, var, variables
from ..ir.func import Box, Func, Kind, Range, Write, define, fold
from ..ir.nominal import is_long, nominal_extent
from ..ir.simplify import apply, maximum, minimum, mux, rebuild, select
from ..ir.types import Op
from ..ir.walk import (
    Transformer,
    at,
    funcs,
    is_gather,
    nodes,
    outline,
    postorder,
    producers,
    substitute,
)
from .costs import arithmetic
from .packs import PACK, looked_up, packed

_LINEAR = (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.SCRUB)
_OPENED, _DEEPEST = 4, 40  # how far a value is searched for a common factor: maps, and operations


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
def _across(k: Expr, options: tuple[Expr, ...], depth: int = _OPENED) -> Expr:
    """`options[k]`, with the selection pushed down to where the options differ."""
    first = options[0]
    if len(set(options)) == 1 or first.depth > _DEEPEST or len({e.op for e in options}) > 1:
        return mux(k, options)
    columns = list(zip(*(e.args for e in options), strict=False))
    if first.op in _LINEAR or (first.op is Op.SELECT and len(set(columns[0])) == 1):
        return rebuild(first, tuple(_across(k, column, depth) for column in columns))
    if (
        first.op is Op.READ
        and depth
        and all(_is_plain(e) and e.args == first.args for e in options)
    ):
        f = first.func
        value = _across(var(f.rank), tuple(e.func.values[0] for e in options), depth - 1)
        if _scaled(value, var(f.rank)).weight.op is not Op.CONST:
            return define(f.name, f.rank + 1, value)[(*first.args, k)]
    return mux(k, options)


def _is_plain(read: Expr) -> bool:
    return read.func.kind is Kind.MAP and read.func.attr is None


class _Product(NamedTuple):
    vector: Expr
    weight: Expr  # the same for all lanes
    is_scrubbed: bool = False  # it is 0 where the vector is, even if the weight is NaN


@lru_cache(maxsize=1024)
def _scaled(e: Expr, lane: Expr, depth: int = _OPENED) -> _Product:
    """`e` as a product. The corners of an interpolation then share one vector to transpose."""
    one = const(1, e.type)
    whole = _Product(e, one)
    if not e.mask & lane.mask:
        return _Product(one, e)
    if e.op is Op.READ and depth and _is_plain(e):
        moving = [d for d, i in enumerate(e.args) if i.mask & lane.mask]
        if len(moving) > 1:
            return whole
        v, w, is_scrubbed = _scaled(e.func.values[0], var(moving[0]), depth - 1)
        if w.op is Op.CONST:
            return whole
        v, w = (at(outline(e.func.name, part), e.args) for part in (v, w))
        return _Product(v, w, is_scrubbed)
    if e.depth > _DEEPEST or not (e.op in _LINEAR or (e.op is Op.SELECT and e.args[2].equals(0))):
        return whole
    if e.op is Op.SELECT:
        test, (v, w, is_scrubbed) = e.args[0], _scaled(e.args[1], lane, depth)
        if test.mask & lane.mask:
            return _Product(select(test, v, 0), w, w is not one)
        return _Product(select(test, v, 0), w if w is one else select(test, w, 0), is_scrubbed)
    a, b = (_scaled(arg, lane, depth) for arg in (e.args[0], e.args[-1]))
    is_scrubbed = a.is_scrubbed or b.is_scrubbed or e.op is Op.SCRUB
    if e.op is Op.NEG:
        return a._replace(weight=-a.weight)
    if e.op is Op.MUL and (one in (a.vector, b.vector) or not is_scrubbed):
        return _Product(a.vector * b.vector, a.weight * b.weight, is_scrubbed)
    if e.op is not Op.MUL and a.vector is b.vector:
        return _Product(a.vector, apply(e.op, a.weight, b.weight), is_scrubbed)
    return whole


def _factors(e: Expr, depth: int = 2) -> list[Op]:
    """The linear operations that lead to a value."""
    found = postorder([e], lambda n: n.args if n.op in (*_LINEAR, Op.SELECT) else ())
    opened = [n for n in found if n.op is Op.READ and _is_plain(n)][: bool(depth)]
    return [n.op for n in found] + [
        op for n in opened for op in _factors(n.func.values[0], depth - 1)
    ]


def pack_scatters(outputs: Sequence[tuple[Func, Box]]) -> list[Func]:
    """Scatters that write to the same places, as channels do, become one with a dimension more."""
    siblings: dict[object, list[Func]] = defaultdict(list)
    depth: dict[Func, int] = {}  # in scatters: those at one depth cannot need each other
    boxes = demand(outputs)
    for f in funcs(boxes):
        depth[f] = max((depth[p] for p in producers(f)), default=0)
        is_sum = f.kind is Kind.FOLD and f.attr is Op.ADD and f.scatters and not margins(f)
        if is_sum and row_of(f, boxes[f]) is None:
            depth[f] += 1
            siblings[depth[f], f.type, f.domain, *(w.index for w in f.writes)].append(f)
    groups: dict[Func, list[Func]] = {}
    for found in siblings.values():
        # Channels of one Func go together, and they have the same weights.
        weights = {f: _factors(f.writes[0].values[0]) for f in found}
        found.sort(key=lambda f: list(weights.values()).index(weights[f]))
        groups |= {f: found[i // PACK * PACK :][:PACK] for i, f in enumerate(found)}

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
        whole = fold(members[0].name, Op.ADD, f.domain, writes)
        return define(f.name, f.rank, whole[(*variables(f.rank), const(group.index(old)))])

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


def prepare_scatters(outputs: Sequence[tuple[Func, Box]], lanes: int) -> list[Func]:
    """A scatter runs one place at a time, so let vectorised stages work out what it writes."""
    boxes = demand(outputs)

    def on_func(old: Func, f: Func) -> Func:
        is_serial = f.kind is Kind.FOLD and f.scatters and not margins(f)
        is_serial = is_serial and row_of(f, boxes[old]) is None
        return _with_plain_writes(f, boxes[old], lanes) if is_serial else f

    transformer = Transformer(on_func=on_func)
    return [transformer.func(f) for f, _ in outputs]


def _with_plain_writes(f: Func, box: Sequence[Range], lanes: int) -> Func:
    long, lane = [rvar(d) for d, ends in enumerate(f.domain) if is_long(ends)], lane_of(f, box)

    def stored(e: Expr, what: str = "index") -> Expr:
        is_packed = lane is not None and what == "value" and bool(e.mask & lane.mask)
        if not is_packed and arithmetic([e], lanes) <= (2 if what == "value" else 0.75):
            return e
        e, back = _by_pixel(e)
        name = f"{f.name}_{what}"
        whole = packed(name, e, lane, long) if lane is not None and is_packed else None
        return substitute(outline(name, e, None, long) if whole is None else whole, back)

    def value(e: Expr) -> Expr:
        if lane is None or not e.type.is_float:
            return stored(e, "value")
        vector, weight, is_scrubbed = _scaled(e, lane)
        vector, weight = stored(vector, "value"), stored(weight, "value")
        return apply(Op.SCRUB, vector, vector * weight) if is_scrubbed else vector * weight

    def place(e: Expr, ends: Range) -> Expr:
        # Along a long dimension, a tile writes only the part that it can be seen to.
        return looked_up(e, stored) if is_gather(e) or not is_long(ends) else e

    writes = (Write(tuple(map(place, w.index, box)), (value(w.values[0]),)) for w in f.writes)
    return f.replace(writes=tuple(writes))
