"""How large a kernel's tiles are, and each stage's box for the whole image and for one tile."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from ..ir.bounds import Intervals, grown, hull, ranges_of
from ..ir.expr import DATA, MEMORY, ONE, ZERO, Expr, const, node, var
from ..ir.func import Box, Func, Range, extent
from ..ir.nominal import is_long, nominal, nominal_extent
from ..ir.prove import is_at_most
from ..ir.simplify import clamp, maximum, minimum, select
from ..ir.types import I32, Op
from ..ir.walk import Rewriter, reads_of
from .costs import Machine
from .mirrors import TileIntervals
from .plan import Block
from .sizes import DriverIntervals
from .stages import Kernel, Stage

_CACHE = 300_000  # bytes of a core's own cache that a tile can count on
_SHARED_CACHE = 2_800_000  # and its share of the last level, which is only a little slower
_TILE = 2000.0  # the cost of starting a tile
_OVERLAP = 6  # elements of each row that its last vector computes again
_ROW = 60  # the cost of starting a row
_STREAM = 1000  # and of starting one in memory, before the prefetcher has caught up


@dataclass(eq=False)
class Body:
    """A stage with its inlining done."""

    stage: Stage
    funcs: list[Func]
    width: int
    period: int  # its box starts and ends on multiples of this, along the vector
    block: Block
    in_place: bool  # it folds margins within the stages that it reads
    lanes: int = 0  # of the packs that it loads, if it runs pixel by pixel
    reader: "Body | None" = None  # the stage in whose registers it is computed
    in_strips: bool = False  # for the sake of a sum in its registers
    whole: Box = ()
    box: Box = ()
    domain: Box = ()


def tile_coordinate(axis: int) -> Expr:
    return node(Op.TILE, I32, (), axis)


def _opaque(ends: Range) -> Range:
    """Keeps expressions for sizes from growing, stage after stage, in the simplifier's hands."""
    count = extent(ends)
    low, high = (node(Op.OPAQUE, I32, (e,)) if e.depth > 2 else e for e in ends)
    return low, low + count - 1 if count.op is Op.CONST else high


def _tile_cost(kernel: Kernel, scales: Sequence[float]) -> float:
    """The cost for each pixel, were the sides of the tiles that placement assumed so scaled."""
    work, held = _TILE, 0.0
    live: dict[Stage, float] = {}
    # Each axis that is divided: the share of it that a tile has, and what that is scaled by.
    tiled = [
        (n // count / n, scale)
        for n, count, scale in zip(kernel.extents, kernel.counts, scales, strict=False)
        if count > 1
    ]
    last_use = {kernel.homes.get(r.func): s for s in kernel.stages for r in s.reads}
    fetched: set[Func] = set()
    for stage in kernel.stages:
        ranges = [*stage.lead.domain, *stage.whole] if stage.is_sink else stage.whole
        spans = [*stage.domain, *stage.tile] if stage.is_sink else stage.tile
        sides = [(b - a + 1, nominal_extent(e)) for (a, b), e in zip(spans, ranges, strict=True)]
        split = [(side, full) for side, full in sides if side < 0.9 * full]
        # A side is its share of the whole, which scales, and a halo, which does not.
        scaled = [
            max(side + (scale - 1) * min(side, full * share), 1)
            for (side, full), (share, scale) in zip(split, tiled, strict=False)
        ]
        growth = math.prod(new / old for new, (old, _) in zip(scaled, split, strict=False))
        points = math.prod(b - a + 1 for a, b in stage.tile) * growth
        if not stage.is_sink:
            live[stage] = points * sum(type.bits / 8 for f in stage.funcs for type in f.types)
        held = max(held, sum(live.values()))
        is_sum = stage.is_sink and stage.vector is not None and stage.vector.op is Op.RVAR
        if is_sum and points > 2 * growth:
            held += math.prod(scaled) * 4 * len(stage.reads)  # read again for each sum
        live = {home: size for home, size in live.items() if last_use.get(home) is not stage}
        planes = {r.func for r in stage.reads if r.func.rank > 1 and r.func not in kernel.homes}
        streams = len(planes - fetched) + len(stage.funcs) * stage.is_sink
        fetched |= planes
        work += stage.work * growth * (1 + _OVERLAP / max([8, *scaled[:1]]))
        work += math.prod(scaled[1:]) * (len(stage.funcs) * _ROW + streams * _STREAM)
    spill = math.log2(max(held / _CACHE, 1))
    return work / math.prod(scales) * (1 + 0.04 * spill + 0.2 * max(held / _SHARED_CACHE - 1, 0))


def _sides(stage: Stage) -> list[int]:
    return [
        b - a + 1 for (a, b), ends in zip(stage.tile, stage.whole, strict=True) if is_long(ends)
    ]


def choose_tile(kernel: Kernel, machine: Machine) -> list[int]:
    """The sides that best trade the halos computed twice against fitting in the cache."""
    sides = [n // count for n, count in zip(kernel.extents, kernel.counts, strict=True)]
    choices: list[tuple[float, ...]] = [(0.5, 1, 2, 4, 8), (0.25, 0.5, 1, 2, 4)]
    if all(_sides(s) in (sides, sides[:1]) for s in kernel.stages if not s.is_sink):
        choices[1] += (1 / 8, 1 / 16)  # No stage has a halo.
    if len(sides) == 1:  # A row of a larger thing stays short; a flat array gets long tiles.
        is_flat = all(sum(map(is_long, (*s.whole, *s.lead.domain))) <= 1 for s in kernel.stages)
        is_columns = any(s.axes == [s.vector] and s.vector is var(0) for s in kernel.sinks)
        choices = [(256,) if is_flat else (32, 64) if is_columns else (0.25, 0.5, 1, 2, 4)]
    best = min(itertools.product(*choices[: len(sides)]), key=lambda s: _tile_cost(kernel, s))
    scales = [*(s * t for s, t in zip(best, machine.tile_scale, strict=False)), *[1] * len(sides)]
    return [max(1, round(side * scale)) for side, scale in zip(sides, scales, strict=False)]


def _fitted(body: Body, ends: Range, limit: Range | None) -> Range:
    """At least one vector long, and in whole periods, without leaving `limit`."""
    low, high = ends
    low = low // body.period * body.period
    if limit is not None:
        low = minimum(low, limit[1] - body.width + 1)
    return low, maximum(high // body.period * body.period + body.period - 1, low + body.width - 1)


def _size(body: Body, box: Box, domain: Box, is_whole: bool) -> None:
    """Settle the box and the domain that `body` runs over, given what is asked of it."""
    stage, v = body.stage, body.stage.vector
    sides, steps = list(box), list(domain)
    if is_whole:  # What only an empty domain reads has an empty box, which Halide would refuse.
        sides = [(low, maximum(high, low)) for low, high in sides]
    for d in () if is_whole or stage.is_sink else stage.margins:  # They are clamped into the box.
        if not is_at_most(*sides[d]):
            low = minimum(sides[d][0], body.whole[d][1])
            sides[d] = low, maximum(sides[d][1], low)
    if v is not None and v.op is Op.VAR and (body.width > 1 or body.period > 1):
        sides[v.attr] = _fitted(body, sides[v.attr], None if is_whole else body.whole[v.attr])
    d, size = body.block
    if size > 1 and not stage.is_sink:
        low, high = sides[d]
        low = low if is_whole else minimum(low, body.whole[d][1] - size + 1)
        sides[d] = low, maximum(high, low + size - 1)
    local = {d: margin for d, margin in stage.margins.items() if margin.is_local}
    if not local:
        for f in body.funcs:
            sides = list(grown(f, tuple(sides), domain, DriverIntervals))
    sides = list(map(_opaque, sides))
    for d, margin in local.items():
        steps[margin.variable.attr] = margin.steps(domain[margin.variable.attr], sides[d])
    body.box, body.domain = tuple(sides), tuple(map(_opaque, steps))
    if is_whole:
        body.whole = body.box


def _ranges(body: Body) -> dict[Expr, Range]:
    ranges = ranges_of(body.box, body.domain)
    if body.lanes:
        ranges[var(0)] = ZERO, const(body.lanes - 1)
    for d, margin in body.stage.margins.items():
        ranges[margin.variable] = hull((ranges[margin.variable],), (body.box[d],))[0]
    v = body.stage.vector
    if v is not None and v.op is Op.RVAR:  # The last vector is moved back to end with the domain.
        low, high = ranges[v]
        ranges[v] = minimum(low, high - body.width + 1), high
    return ranges


def _within_memory(bounds: Intervals, kernel: Kernel) -> Rewriter:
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


def propagate(
    bodies: Sequence[Body],
    kernel: Kernel,
    of_sink: Callable[[Body], tuple[Box, Box]],
    memory: dict[Func, Box] | None,
) -> None:
    """Size every stage from the sinks back. With `memory`: whole, and noting what is read."""
    needs: dict[Stage, Box] = {}
    for body in reversed(bodies):
        stage = body.stage
        if stage.is_sink:
            _size(body, *of_sink(body), memory is not None)
        else:
            _size(body, needs[stage], stage.lead.domain, memory is not None)
        bounds = (TileIntervals if memory is None else DriverIntervals)(_ranges(body))
        if memory is not None:
            body.funcs = [f.map_exprs(_within_memory(bounds, kernel)) for f in body.funcs]
        for read in dict.fromkeys(read for f in body.funcs for read in reads_of(f)):
            home = kernel.homes.get(read.func)
            if home is None and memory is None:
                continue
            box = tuple(bounds.bounded(i, stage.lead.name, read.func.name) for i in read.args)
            if home is not None:
                needs[home] = hull(needs.get(home), box)
            elif memory is not None:
                memory[read.func] = hull(memory.get(read.func), box)


def _axis(body: Body, v: Expr) -> tuple[Range, int]:
    """A tiled variable's range, and the block that tiles divide it in."""
    ends = body.whole[v.attr] if v.op is Op.VAR else body.stage.lead.domain[v.attr]
    return ends, math.lcm(body.width, body.period) if v is body.stage.vector else 1


def tile_counts(sinks: Sequence[Body], bodies: Sequence[Body], tile: Sequence[int]) -> list[Expr]:
    # A separable window whose size is known only at run time gets tiles a few times as large. A
    # square one costs so much more than its halo that larger tiles would only take memory.
    reach = ONE
    for body in bodies if len(bodies) > len(sinks) else ():
        for ends in (
            body.stage.lead.domain if body.stage.is_pure and body.stage.vector is not None else ()
        ):
            if len(body.domain) == 1 and not is_long(ends) and extent(ends).op is not Op.CONST:
                reach = maximum(reach, 3 * extent(ends))
    counts = []
    for axis, side in enumerate(tile):
        length = maximum(reach, side) if axis < 2 else ONE * side
        divided = [_axis(body, (body.stage.axes or [])[axis]) for body in sinks]
        count = (extent(divided[0][0]) + length - 1) // length
        if axis == min(len(tile), 2) - 1:  # With a few tiles, an odd one would leave threads idle.
            count += select((count > 1) & (count < 16), count % 2, 0)
        for ends, block in divided:
            count = minimum(count, extent(ends) // block)
        counts.append(node(Op.OPAQUE, I32, (clamp(count, 1, 1 << 30),)))
    return counts


def piece(body: Body, counts: Sequence[Expr], tasks: Mapping[Func, Expr]) -> tuple[Box, Box]:
    """The box and the domain of one tile of a sink."""
    box, domain = list(body.whole), list(body.stage.lead.domain)
    for axis, (v, count) in enumerate(zip(body.stage.axes or [], counts, strict=True)):
        (low, high), block = _axis(body, v)
        blocks, i = extent((low, high)) // block, tile_coordinate(axis)
        last = select(i + 1 < count, low + (i + 1) * blocks // count * block - 1, high)
        (box if v.op is Op.VAR else domain)[v.attr] = _opaque(
            (low + i * blocks // count * block, last)
        )
    if body.stage.lead in tasks:
        box[-1] = tile_coordinate(-1), tile_coordinate(-1)
    return tuple(box), tuple(domain)
