"""Each stage's box, for the whole image and for one tile, worked out from the sinks back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from ..ir.boundaries import reach
from ..ir.bounds import DriverIntervals, UnboundedError, grown, hull, ranges_of
from ..ir.expr import DATA, FALSE, MEMORY, TRUE, ZERO, Expr, const, node, var
from ..ir.func import Box, Func, Range, extent
from ..ir.guards import narrowed
from ..ir.nominal import is_long, nominal
from ..ir.prove import is_at_most
from ..ir.simplify import all_of, apply, maximum, minimum, select
from ..ir.types import I32, Op
from ..ir.walk import Rewriter, reads_of
from ..passes.packs import is_pack
from .accesses import confined_reads
from .bodies import Body
from .drafts import DraftKernel, DraftStage

_NOWHERE = const((1 << 31) - 1), const(1 - (1 << 31))  # a range that adds nothing to a hull


def opaque(ends: Range) -> Range:
    """Keeps expressions for sizes from growing, stage after stage, in the simplifier's hands."""
    count = extent(ends)
    low, high = (node(Op.OPAQUE, I32, (e,)) if e.depth > 2 else e for e in ends)
    return low, low + count - 1 if count.op is Op.CONST else high


def _fitted(body: Body, box: Box, limit: Box | None) -> list[Range]:
    """At least a vector and a block long, and in whole periods, without leaving `limit`."""
    (v, width, period, blocks, *_), sides = body.vectors, list(box)
    if limit is not None and is_pack(body.stage.lead):  # Its lanes are unrolled.
        sides[0] = limit[0]
    if v is None or v.op is not Op.VAR:
        return sides
    for d, size, step in ((v.attr, width, period), *((d, size, 1) for d, size in blocks)):
        if size > 1 or step > 1:
            low, high = sides[d][0] // step * step, sides[d][1] // step * step + step - 1
            low = low if limit is None else minimum(low, limit[d][1] - size + 1)
            sides[d] = low, maximum(high, low + size - 1)
    return sides


def _settle(body: Body, box: Box, domain: Box, limit: Box | None) -> None:
    """Set the box and the domain that `body` runs over, given what is asked of it."""
    sides, steps = tuple(_fitted(body, box, limit)), list(domain)
    for f in () if body.stage.margins else body.funcs:
        sides = grown(f, sides, domain, DriverIntervals)
    body.box = tuple(map(opaque, sides))
    for d, margin in body.stage.margins.items():
        steps[margin.variable.attr] = margin.steps(domain[margin.variable.attr], body.box[d])
    body.domain = tuple(map(opaque, steps))


def _ranges(body: Body) -> dict[Expr, Range]:
    """What its variables take, in all of its loops."""
    ranges = ranges_of(body.box, body.domain)
    if body.vectors.channels:
        ranges[var(0)] = ZERO, const(body.vectors.channels - 1)
    for v, width, *_ in (body.vectors, body.measuring):
        if v is not None and v.op is Op.RVAR:  # The last vector moves back to end with the domain.
            low, high = ranges[v]
            ranges[v] = minimum(low, high - width + 1), high
    return ranges


def _within_memory(bounds: DriverIntervals, kernel: DraftKernel) -> Rewriter:
    """Clamp the reads that only a box which was enlarged makes. Nothing uses what they give.

    The driver would have to copy a caller's array to make them safe. A stored Func would just be
    computed a little further, unless it is a window of any size that has enlarged the box.
    """

    def rule(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op is not Op.READ or not args or kernel.homes.get(e.func):
            return None
        index, is_input = list(args), e.func.is_input
        for d, (first, last) in enumerate(kernel.boxes[e.func]):
            low, high = bounds.bounded(index[d])
            if nominal(high) > nominal(last) and (is_input or high.mask & ~last.mask & DATA):
                index[d] = minimum(index[d], last)
            if nominal(low) < nominal(first) and (is_input or low.mask & ~first.mask & DATA):
                index[d] = maximum(index[d], first)
        return e.func.read(index, e.attr[1])

    return Rewriter(rule, MEMORY)


def _reads(body: Body) -> list[Expr]:
    return list(dict.fromkeys(read for f in body.funcs for read in reads_of(f)))


def size_whole(bodies: Sequence[Body], kernel: DraftKernel, memory: dict[Func, Box]) -> None:
    """Set each `whole`. `memory` has what later kernels read of each Func, and gains this one's."""
    needs: dict[DraftStage, Box] = {}
    for body in reversed(bodies):
        stage, box = body.stage, needs.get(body.stage)
        for f in stage.stored:
            box = hull(box, memory[f]) if f in memory else box
        # What only an empty domain reads has an empty box, which Halide would refuse.
        box = tuple((a, maximum(b, a)) for a, b in (stage.whole if box is None else box))
        _settle(body, box, body.funcs[0].domain, None)
        body.whole = body.box
        bounds = DriverIntervals(_ranges(body))
        within = _within_memory(bounds, kernel)
        body.funcs = [f.map_exprs(within) for f in body.funcs]
        for read in _reads(body):
            box = tuple(bounds.bounded(i, stage.lead.name, read.func.name) for i in read.args)
            if home := kernel.homes.get(read.func):
                needs[home] = hull(needs.get(home), box)
            else:
                memory[read.func] = hull(memory.get(read.func), box)


@dataclass
class _Need:
    """What a tile's stages ask of another."""

    box: Box | None = None
    conditions: dict[Expr, None] = field(default_factory=dict)  # of which one must hold
    may_be_empty: bool = False


def size_tile(
    bodies: Sequence[Body], kernel: DraftKernel, of_sink: Callable[[Body], tuple[Box, Box]]
) -> None:
    """Set each `box`, `domain` and `condition`, for the tile that a kernel is called for."""
    needs = {body.stage: _Need() for body in bodies}
    for body in reversed(bodies):
        if body.stage.is_sink:
            _settle(body, *of_sink(body), body.whole)
        else:
            need = needs[body.stage]
            assert need.box is not None
            box = tuple(map(_not_empty, need.box, body.whole)) if need.may_be_empty else need.box
            _settle(body, box, body.funcs[0].domain, body.whole)
            body.condition = FALSE
            for condition in need.conditions:
                body.condition |= condition
        _note_reads(body, {f: needs[s] for f, s in kernel.homes.items() if s in needs})


def _not_empty(ends: Range, whole: Range) -> Range:
    if is_at_most(*ends):
        return ends
    low = minimum(ends[0], whole[1])
    return low, maximum(ends[1], low)


def _note_reads(body: Body, needs: Mapping[Func, _Need]) -> None:
    """A read that counts only in part of the image is needed only by the tiles there.

    Other tiles still evaluate it, and drop its value. Its index is marked to stay inside whatever
    they hold.
    """
    reads = [read for read in _reads(body) if read.func in needs]
    ranges, whole, along = _ranges(body), body.whole_ranges, body.stage.along
    confined = confined_reads(body.funcs, whole) if reads else {}
    bounds, marked = DriverIntervals(ranges), {}
    may_be_idle = not all(is_at_most(*ends) for ends in body.funcs[0].domain)
    for read in reads:
        need, source = needs[read.func], body.stage.kernel.boxes[read.func]
        parts = {
            v: narrowed(ranges[v], _limits(part, whole[v]))
            for v, part in confined.get(read, {}).items()
        }
        box, marks = [], []
        for index, ends in zip(read.args, source, strict=True):
            used = [v for v in parts if index.mask & v.mask or (index.is_uniform and is_long(ends))]
            if along is not None and index.mask & along.mask:
                used = [v for v in used if v is along]  # Otherwise its vectors would be gathered.
            own = {v: parts[v] for v in used}
            low, high = reach(index, DriverIntervals(ranges | own) if own else bounds, whole)
            if low is None or high is None:
                raise UnboundedError(body.stage.lead.name, read.func.name)
            counts = body.condition & all_of(a <= b for a, b in own.values())
            box.append((select(counts, low, _NOWHERE[0]), select(counts, high, _NOWHERE[1])))
            marks.append(bool(own))
        need.box = hull(need.box, tuple(box))
        need.conditions[body.condition & all_of(a <= b for a, b in parts.values())] = None
        need.may_be_empty |= may_be_idle or any(marks) or body.condition is not TRUE
        if any(marks):
            marked[read] = marks

    def mark(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e not in marked:
            return None
        index = [apply(Op.INSIDE, i) if m else i for i, m in zip(args, marked[e], strict=True)]
        return e.func.read(index, e.attr[1])

    if marked:
        rewriter = Rewriter(mark, MEMORY)
        body.funcs = [f.map_exprs(rewriter) for f in body.funcs]


def _limits(part: Range, whole: Range) -> tuple[Expr | None, Expr | None]:
    """The ends of `part` that are not those of `whole`, which a vector may run past."""
    low, high = (None if a is b else a for a, b in zip(part, whole, strict=True))
    return low, high
