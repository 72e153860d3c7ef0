"""The kinds of scatter, and how each is made to use vectors."""

from collections import defaultdict
from collections.abc import Sequence

from ..ir.expr import ZERO, Expr, const, rvar, var, variables
from ..ir.func import Func, Kind, Range, Write, define, fold
from ..ir.margins import margins
from ..ir.nominal import is_long, is_wide
from ..ir.program import Program
from ..ir.simplify import apply
from ..ir.types import Op
from ..ir.walk import (
    Transformer,
    funcs,
    is_gather,
    is_steered,
    nodes,
    outline,
    producers,
    substitute,
    substitution,
)
from ..ir.work import arithmetic
from .factors import across, as_written, linear_steps, scaled
from .packs import PACK, looked_up, packed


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


def pack_scatters(program: Program) -> Program:
    """Scatters that write to the same places, as channels do, become one with a dimension more."""
    siblings: dict[object, list[Func]] = defaultdict(list)
    depth: dict[Func, int] = {}  # in scatters: those at one depth cannot need each other
    boxes = program.boxes
    for f in funcs(boxes):
        depth[f] = max((depth[p] for p in producers(f)), default=0)
        is_sum = f.kind is Kind.FOLD and f.op is Op.ADD and f.scatters and not margins(f)
        if is_sum and row_of(f, boxes[f]) is None:
            depth[f] += 1
            places = (write.index for write in f.writes)
            siblings[f in program.early, depth[f], f.type, f.domain, *places].append(f)
    groups: dict[Func, list[Func]] = {}
    for found in siblings.values():
        # Channels of one Func go together, and they have the same weights.
        weights = {f: linear_steps(f.writes[0].values[0]) for f in found}
        found.sort(key=lambda f: list(weights.values()).index(weights[f]))
        groups |= {f: found[i // PACK * PACK :][:PACK] for i, f in enumerate(found)}

    def on_func(old: Func, f: Func) -> Func:
        group = groups.get(old, [])
        if len(group) < 3:
            return f
        members = [g.map_exprs(transformer.expr) for g in group]
        k = var(f.rank)
        writes = [
            Write((*alike[0].index, k), (across(k, tuple(w.values[0] for w in alike)),))
            for alike in zip(*(g.writes for g in members), strict=True)
        ]
        whole = fold(members[0].name, Op.ADD, f.domain, writes)
        return define(f.name, f.rank, whole[(*variables(f.rank), const(group.index(old)))])

    transformer = Transformer(on_func=on_func)
    return program.map_roots(transformer.func)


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


def prepare_scatters(program: Program, lanes: int) -> Program:
    """A scatter runs one place at a time, so let vectorised stages work out what it writes."""
    boxes = program.boxes

    def on_func(old: Func, f: Func) -> Func:
        if f.kind is not Kind.FOLD or not f.scatters or margins(f):
            return f
        is_serial = row_of(f, boxes[old]) is None
        return _with_plain_writes(f, boxes[old], lanes) if is_serial else _with_taps_inside(f)

    transformer = Transformer(on_func=on_func)
    return program.map_roots(transformer.func)


def _with_taps_inside(f: Func) -> Func:
    """A row then goes to all its places while it is cached."""
    order = sorted(range(len(f.domain)), key=lambda d: is_long(f.domain[d]))
    f = f.map_exprs(substitution({rvar(d): rvar(new) for new, d in enumerate(order)}))
    return f.replace(domain=tuple(f.domain[d] for d in order))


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
        vector, weight, is_scrubbed = (scaled if f.is_adjoint else as_written)(e, lane)
        vector, weight = stored(vector, "value"), stored(weight, "value")
        return apply(Op.SCRUB, vector, vector * weight) if is_scrubbed else vector * weight

    def place(e: Expr, ends: Range) -> Expr:
        # Where cells are tiled, a tile writes only the part that it can be seen to.
        is_seen = is_long(ends) and not is_gather(e) and not (long and is_steered(e))
        return e if is_seen else looked_up(e, stored)

    writes = (Write(tuple(map(place, w.index, box)), (value(w.values[0]),)) for w in f.writes)
    return f.replace(writes=tuple(writes))
