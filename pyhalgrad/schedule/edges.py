"""The transpose of a boundary condition: margins are added back where they were read from."""

from collections.abc import Iterator

from ..ir.bounds import as_clamp, ranges_of
from ..ir.expr import TRUE, ZERO, Expr, const, rvar, var, variables
from ..ir.func import Func, Kind, Range, Write
from ..ir.prove import is_at_most
from ..ir.simplify import all_of, clamp, maximum, minimum, select, within
from ..ir.types import Op
from ..ir.walk import substitute, substitution
from ..passes.packs import is_pack
from .bodies import Body
from .borders import Part
from .drafts import DraftStage
from .plan import Nest, Update, Vectors


def _is_inside(stage: DraftStage, d: int) -> bool:
    """Whether all that is needed of a dimension lies in the interior."""
    edges, (first, last) = stage.margins[d].boundary, stage.whole[d]
    return is_at_most(edges.low, first) and is_at_most(last, edges.high)


def folds_in_place(stage: DraftStage) -> bool:
    """Whether margins can be added within the stages that hold them, which saves a copy."""
    f, homes = stage.lead, stage.kernel.homes
    if stage.is_sink or not stage.margins or not all(_is_inside(stage, d) for d in stage.margins):
        return False
    here = tuple(stage.margins[d].variable if d in stage.margins else var(d) for d in range(f.rank))
    values = [g.writes[0].values[0] for g in stage.expanded]
    if len({*values}) < len(values) or not all(v.op is Op.READ and v.args == here for v in values):
        return False
    sources = [homes.get(v.func) for v in values]
    others = (read.func for s in stage.kernel.stages if s is not stage for read in s.reads)
    is_plain = all(s and s.is_pure and not is_pack(s.lead) for s in sources)
    return is_plain and {v.func for v in values}.isdisjoint(others)


def interior_values(body: Body) -> tuple[Expr, ...]:
    """What each point takes from its own place."""
    margins = body.stage.margins
    limited = ((d, m.boundary) for d, m in margins.items() if not _is_inside(body.stage, d))
    is_inside = all_of(within(var(d), edges.low, edges.high) for d, edges in limited)
    here = substitution({margin.variable: var(d) for d, margin in margins.items()})
    return tuple(select(is_inside, here(f.writes[0].values[0]), 0) for f in body.funcs)


def margin_parts(
    body: Body, f: Func, order: tuple[int, ...], long: tuple[Expr, ...]
) -> Iterator[tuple[Part, dict[Expr, Range]]]:
    """A scatter for each margin of one Func, with its variables' ranges over the whole image.

    The first dimension's margins take the corners, so the others' are whole rows, in vectors.
    """
    margins, (index, (value,)) = body.stage.margins, f.writes[0]
    box, pending = list(body.box), dict(margins)
    for d, margin in margins.items():
        steps = {m.variable: rvar(i) for i, m in enumerate(pending.values())}
        rename = substitution({m.variable: var(e) for e, m in margins.items()} | steps)
        # A margin may land in several tiles, and each takes only its own part.
        places = {e: rename(index[e]) for e in pending}
        is_own = all_of(within(place, *box[e]) for e, place in places.items())
        target = (clamp(places[e], *box[e]) if e in places else var(e) for e in range(f.rank))
        write = Write(tuple(target), (select(is_own, rename(value), 0),))
        v = body.vectors.along
        vectors = Vectors(v) if v is not None and v.attr not in pending else Vectors()
        ranges = [f.domain[m.variable.attr] for m in pending.values()]
        covered = [
            (
                maximum(body.domain[m.variable.attr][0], a),
                minimum(body.domain[m.variable.attr][1], b),
            )
            for m, (a, b) in zip(pending.values(), ranges, strict=True)
        ]
        is_there = all_of(low <= high for e, (low, high) in enumerate(box) if e not in pending)
        for side, lands in margin.sides(ranges[0], box[d]):
            update = Update((side, *covered[1:]), (write,))
            nest = Nest(
                Kind.FOLD,
                tuple(box),
                f.values,
                order,
                long,
                vectors,
                (update,),
                Op.ADD,
                accumulates=True,
            )
            yield Part("margin", nest, lands & is_there), ranges_of(body.whole, ranges)
        edges = pending.pop(d).boundary
        box[d] = maximum(box[d][0], edges.low), minimum(box[d][1], edges.high)


def edge_sums(body: Body, write: Write) -> tuple[tuple[Expr, ...], Update]:
    """As a gather, for a GPU: a thread on an edge adds up its margin, and others have one term."""
    domain, guard, places = list(body.domain), TRUE, {}
    for d, (r, edges) in body.stage.margins.items():
        first, last = body.stage.lead.domain[r.attr]
        _, low, high = as_clamp(edges.function) or (None, None, None)
        low = minimum(first, last if high is None else high) if low is None else low
        high = maximum(last if high is None else high, low)
        start = select(var(d) <= low, first, maximum(var(d), first))
        end = select(var(d) >= high, last, minimum(var(d), last))
        guard &= r <= select(within(var(d), low, high), end - start, -1)
        places[r] = clamp(start + r, first, last)
        domain[r.attr] = ZERO, maximum(low - first, 0) + maximum(last - high, 0)
    values = tuple(select(guard, substitute(v, places), 0) for v in write.values)
    update = Update(tuple(domain), (Write(variables(len(write.index)), values),))
    return tuple(const(0, v.type) for v in values), update
