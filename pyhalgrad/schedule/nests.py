"""A stage's loops, and the order of its dimensions in storage."""

import math
from collections.abc import Sequence

from ..ir.expr import ONE, TRUE, Expr, node, rvar, var
from ..ir.func import Func, Kind, Role, Write, extent, state
from ..ir.nominal import is_long, is_wide
from ..ir.simplify import maximum
from ..ir.types import F32, I32, Op
from ..ir.walk import replace_state
from ..machine import Machine
from ..passes.drift import is_short
from .bodies import Body
from .drafts import DraftStage, is_divided, points
from .edges import edge_sums, interior_values
from .plan import Nest, Update
from .support import guard_of


def storage_order(stage: DraftStage) -> tuple[int, ...]:
    """The dimensions from innermost in storage: those that the innermost loops run along."""
    v, f = stage.vector, stage.lead
    first = [v.attr] if v is not None and v.op is Op.VAR else []
    first = [0, *first] if f.role is Role.PACKED else first
    order = sorted(range(f.rank), key=lambda d: [*first, d].index(d))
    rows = [d for d in order[1:] if f.is_pure(d) and is_wide(stage.whole[d])][-1:]
    if f.kind is Kind.FOLD and f.scatters and not (stage.margins or stage.is_sink):
        # All that a row of pixels adds to lies together, and so cannot alias in the cache.
        order.sort(key=lambda d: d in rows)
    return tuple(order)


def pack_of(body: Body) -> int:
    """The extent of the innermost dimension in storage, if that is a pack; or else 0."""
    stage, v = body.stage, body.stage.vector
    is_across = v is not None and v.op is Op.VAR and not is_long(stage.whole[v.attr])
    is_scatter = is_across and stage.lead.scatters and body.vectors.width > 1
    if stage.lead.role is not Role.PACKED and not is_scatter:
        return 0
    low, high = body.whole[storage_order(stage)[0]]
    return high.attr + 1 if low.equals(0) and high.op is Op.CONST else 0


def row_lengths(bodies: Sequence[Body]) -> dict[Body, Expr]:
    """The room for a row of each stage. Stages that agree on it share their address arithmetic."""
    sizes: dict[Body, int] = {}
    longest: dict[int, Expr] = {}
    for body in bodies:
        stage, order = body.stage, storage_order(body.stage)[bool(pack_of(body)) :]
        is_held = not stage.is_sink and body.reader is None and not body.in_place
        if is_held and len(order) > 1 and is_long(stage.whole[order[0]]):
            sizes[body] = size = round(math.log2(points([stage.tile[order[0]]])))
            length = node(Op.OPAQUE, I32, (extent(body.box[order[0]]),))
            longest[size] = node(Op.OPAQUE, I32, (maximum(longest.get(size, ONE), length),))
    # Rows start on cache lines, and a power of two apart they would evict each other.
    return {body: (longest[size] + 15) // 32 * 32 + 16 for body, size in sizes.items()}


def long_variables(stage: DraftStage) -> tuple[Expr, ...]:
    steps = () if stage.margins else stage.lead.domain
    pure = [var(d) for d, ends in enumerate(stage.whole) if is_long(ends)]
    return (*pure, *(rvar(d) for d, ends in enumerate(steps) if is_long(ends)))


def nest_of(body: Body, machine: Machine) -> Nest:
    """On a CPU, the transpose of a boundary condition has only its interior here."""
    stage, lead = body.stage, body.funcs[0]
    funcs = [_as_component(f, k) for k, f in enumerate(body.funcs)]
    layout = None
    if stage.result is not None:
        _, extents, short = stage.result
        layout = tuple(n.attr if d in short else 0 for d, n in enumerate(extents))
    nest = Nest(
        kind=lead.kind,
        box=body.box,
        values=tuple(v for f in funcs for v in f.values),
        order=storage_order(stage),
        long=long_variables(stage),
        vectors=body.vectors,
        op=lead.op,
        pack=pack_of(body),
        is_stored=stage.is_sink if machine.gpu else body.reader is None,
        accumulates=is_divided(lead),
        layout=layout,
        ahead=tuple(body.ahead),
    )
    writes = tuple(
        Write(write.index, tuple(v for f in funcs for v in f.writes[w].values))
        for w, write in enumerate(lead.writes)
    )
    if not writes:
        return nest
    if not stage.margins:
        guard = TRUE if machine.gpu else guard_of(body)
        update = Update(body.domain, writes, guard)
        return nest._replace(updates=(update,), sets_aside=_could_drift(body))
    if machine.gpu:
        values, update = edge_sums(body, writes[0])
        return nest._replace(values=values, updates=(update,), sets_aside=_could_drift(body))
    return nest._replace(kind=Kind.MAP, op=None, values=interior_values(body))


def _could_drift(body: Body) -> bool:
    """Sums in blocks have no registers to spare. Where tiles divide them, tiles keep them short."""
    stage, terms = body.stage, (f.writes[0].values[0] for f in body.funcs)
    tiled = (stage.axes or ()) if body.vectors.blocks else ()
    steps = [ends for d, ends in enumerate(stage.lead.domain) if rvar(d) not in tiled]
    is_narrow = any(term.type == F32 or term.op is Op.WIDEN for term in terms)
    is_long_sum = not is_short(steps) if len(steps) == len(body.domain) else bool(steps)
    return stage.lead.op is Op.ADD and is_narrow and is_long_sum


def _as_component(f: Func, k: int) -> Func:
    """Scans that share a loop are the components of one state."""
    is_moved = k and f.kind is Kind.SCAN
    return f.map_exprs(replace_state(lambda _, at: state(f.type, at, k))) if is_moved else f
