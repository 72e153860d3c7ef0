"""The transpose of a boundary condition: margins are added back where they were read from."""

from ..ir.expr import ZERO, Expr, const, var, variables
from ..ir.func import Write
from ..ir.prove import is_at_most
from ..ir.simplify import all_of, clamp, maximum, minimum, select, within
from ..ir.types import BOOL, Op
from ..ir.walk import substitute
from .packs import is_pack
from .plan import Update
from .stages import Stage
from .tiles import Body


def folds_in_place(stage: Stage) -> bool:
    """Whether margins can be added within the stages that hold them, which saves a copy."""
    f, homes = stage.lead, stage.kernel.homes
    if stage.is_sink or not stage.margins:
        return False
    for d, (r, low, high, _) in stage.margins.items():  # Nothing uses what is left in the margins.
        for first, last in (low, high), f.domain[r.attr]:
            if not (is_at_most(first, stage.whole[d][0]) and is_at_most(stage.whole[d][1], last)):
                return False
    here = tuple(stage.margins[d].variable if d in stage.margins else var(d) for d in range(f.rank))
    values = [g.writes[0].values[0] for g in stage.expanded]
    sources = {homes.get(v.func) if v.op is Op.READ and v.args == here else None for v in values}
    held = [g for s in sources if s and s.is_pure and not is_pack(s.lead) for g in s.funcs]
    others = (read.func for s in stage.kernel.stages if s is not stage for read in s.reads)
    return (
        None not in sources
        and len(held) == len({*values}) == len(values)
        and {*held}.isdisjoint(others)
    )


def edge_updates(body: Body, write: Write) -> tuple[list[Expr], list[Update]]:
    """The interior is taken as it is. Each margin is added where its boundary condition read."""
    margins, domain = body.stage.margins, list(body.domain)
    inside = {
        d: (maximum(low, domain[r.attr][0]), minimum(high, domain[r.attr][1]))
        for d, (r, low, high, _) in margins.items()
    }
    is_inside = all_of(within(var(d), *ends) for d, ends in inside.items())
    here = {margin.variable: var(d) for d, margin in margins.items()}
    values = [
        select(is_inside | const(body.in_place, BOOL), substitute(v, here), 0) for v in write.values
    ]
    index = tuple(clamp(i, *body.box[d]) if d in margins else i for d, i in enumerate(write.index))
    # A mirrored margin may land in several tiles, and each takes only its own part.
    mirrored = (d for d, margin in margins.items() if margin.boundary and margin.is_local)
    is_own = all_of(within(write.index[d], *body.box[d]) for d in mirrored)
    added, updates = tuple(select(is_own, v, 0) for v in write.values), []
    for d, (r, low, high, _) in reversed(margins.items()):
        first, last = body.domain[r.attr]
        for side in ((first, minimum(low - 1, last)), (maximum(high + 1, first), last)):
            domain[r.attr] = side
            updates.append(Update(tuple(domain), (Write(index, added),)))
        domain[r.attr] = inside[d]
    return values, updates


def edge_sums(body: Body, write: Write) -> tuple[list[Expr], list[Update]]:
    """As a gather, for a GPU: a thread on an edge adds up its margin, and others have one term."""
    domain, guards, places = list(body.domain), [], {}
    for d, (r, low, high, _) in body.stage.margins.items():
        first, last = body.stage.lead.domain[r.attr]
        start = select(var(d) <= low, first, maximum(var(d), first))
        end = select(var(d) >= high, last, minimum(var(d), last))
        guards += [r <= select(within(var(d), low, high), end - start, -1)]
        places[r] = clamp(start + r, first, last)
        domain[r.attr] = ZERO, maximum(low - first, 0) + maximum(last - high, 0)
    values = tuple(select(all_of(guards), substitute(v, places), 0) for v in write.values)
    update = Update(tuple(domain), (Write(variables(len(write.index)), values),))
    return [const(0, v.type) for v in values], [update]
