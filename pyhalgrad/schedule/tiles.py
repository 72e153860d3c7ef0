"""How large a kernel's tiles are, and which part of each sink a tile has."""

import itertools
import math
from collections.abc import Sequence

from ..ir.expr import ONE, Expr, node, var
from ..ir.func import Box, Func, Range, Role, extent
from ..ir.nominal import is_long, nominal_extent, nominal_volume
from ..ir.simplify import clamp, maximum, minimum, select
from ..ir.types import I32, Op
from ..machine import Machine
from .bodies import Body
from .boxes import opaque
from .drafts import DraftKernel, DraftStage
from .plan import Local, local

_TILE, _STAGE = 2000.0, 200.0  # the costs of starting a tile, and each of its stages
_OVERLAP = 6  # elements of each row that its last vector computes again
_ROW = 60  # the cost of starting a row
_STREAM = 1000  # and of starting one in memory, before the prefetcher has caught up
_SPREAD = 16  # how much longer than its tile each side of a scatter's patch is taken to be
_PATCH = 0.5  # the cost of clearing, storing and collecting each byte of a patch
_ENOUGH_TILES = 32  # for many threads to finish level


def assumed_counts(extents: Sequence[int]) -> list[int]:
    """The tiles along each axis that placement works with, before their size is chosen."""
    wide = _wide_axes(extents)
    most = [256] if wide == 1 else [8, 48] if wide == 2 else [8, 128, 256]
    least = [8] if wide == 1 else [32, 8, 4]
    sides = zip(extents[:wide], most, least, strict=False)
    counts = [max(1, min(m, n // side)) for n, m, side in sides]
    return [*counts, *extents[len(counts) :]]


def _wide_axes(extents: Sequence[int]) -> int:
    """Those before a batch, each of whose items has tiles of its own."""
    return next((axis for axis, n in enumerate(extents) if n <= 8), len(extents))


def _tile_cost(kernel: DraftKernel, scales: Sequence[float], machine: Machine) -> float:
    """The cost for each pixel, were the sides of the tiles that placement assumed so scaled."""
    work, held = _TILE + _STAGE * len(kernel.stages), 0.0
    live: dict[DraftStage, float] = {}
    # Each axis that is divided: the share of it that a tile has, and what that is scaled by.
    tiled = [
        (n // count / n, scale)
        for n, count, scale in zip(
            kernel.extents, kernel.counts, (*scales, *[1] * 24), strict=False
        )
        if count > 1
    ]
    last_use = {kernel.homes.get(r.func): s for s in kernel.stages for r in s.reads}
    fetched: set[Func] = set()
    for stage in kernel.stages:
        ranges = [*stage.lead.domain, *stage.whole] if stage.is_sink else stage.whole
        spans = [*stage.domain, *stage.tile] if stage.is_sink else stage.tile
        sides = [(b - a + 1, nominal_extent(e)) for (a, b), e in zip(spans, ranges, strict=True)]
        split = [(side, full) for side, full in sides if side < 0.9 * full][: len(tiled)]
        # A side is its share of the whole, which scales, and a halo, which does not.
        scaled = [
            max(side + (scale - 1) * min(side, full * share), 1)
            for (side, full), (share, scale) in zip(split, tiled, strict=False)
        ]
        growth = math.prod(new / old for new, (old, _) in zip(scaled, split, strict=False))
        points = math.prod(b - a + 1 for a, b in stage.tile) * growth
        each = sum(type.bits / 8 for f in stage.funcs for type in f.types)
        if not stage.is_sink:
            live[stage] = points * each
        elif stage.lead.role is Role.PATCHED and any(map(is_long, stage.whole)):
            channels = _planes(stage.whole)
            live[stage] = math.prod(side + _SPREAD for side in scaled) * each * min(channels, 4)
            work += live[stage] * _PATCH
        held = max(held, sum(live.values()))
        is_sum = stage.is_sink and stage.vector is not None and stage.vector.op is Op.RVAR
        if is_sum and points > 2 * growth:
            # What it reads from memory is read again for each of its sums.
            given = {r.func for r in stage.reads if r.func not in kernel.homes and r.args}
            planes_read = sum(_planes(kernel.boxes[f]) for f in given)
            held = max(held, sum(live.values()) + math.prod(scaled) * 4 * planes_read)
        live = {home: size for home, size in live.items() if last_use.get(home) is not stage}
        planes = {r.func for r in stage.reads if r.func.rank > 1 and r.func not in kernel.homes}
        streams = len(planes - fetched) + len(stage.funcs) * stage.is_sink
        fetched |= planes
        work += stage.work * growth * (1 + _OVERLAP / max([8, *scaled[:1]]))
        work += math.prod(scaled[1:]) * (len(stage.funcs) * _ROW + streams * _STREAM)
    spill = 0.12 * math.log2(max(held / machine.own_cache, 1))
    spill += 0.2 * max(held / machine.shared_cache - 1, 0)
    return work / math.prod(scales) * (1 + spill)


def _planes(box: Box) -> int:
    return nominal_volume(ends for ends in box if not is_long(ends))


def _sides(stage: DraftStage) -> list[int]:
    return [
        b - a + 1 for (a, b), ends in zip(stage.tile, stage.whole, strict=True) if is_long(ends)
    ]


def choose_tile(kernel: DraftKernel, machine: Machine) -> list[int]:
    """The sides that best trade the halos computed twice against fitting in the cache."""
    sides = [n // count for n, count in zip(kernel.extents, kernel.counts, strict=True)]
    choices: list[tuple[float, ...]] = [(0.5, 1, 2, 4, 8), (0.25, 0.5, 1, 2, 4)]
    if all(_sides(s) in (sides, sides[:1]) for s in kernel.stages if not s.is_sink):
        choices[1] += (1 / 8, 1 / 16)  # No stage has a halo.
    wide = _wide_axes(kernel.extents)
    if wide == 1:  # A row of a larger thing stays short; a flat array gets long tiles.
        is_flat = all(sum(map(is_long, (*s.whole, *s.lead.domain))) <= 1 for s in kernel.stages)
        is_columns = any(s.axes and s.axes[0] is s.vector is var(0) for s in kernel.sinks)
        choices = [(256,) if is_flat else (32, 64) if is_columns else (0.25, 0.5, 1, 2, 4)]
    elif wide > 2:
        choices = [(0.5, 1, 2), (0.5, 1, 2), (1 / sides[2], 0.5, 1, 2)]
    tried = itertools.product(*choices[:wide])
    best = min(tried, key=lambda scales: _tile_cost(kernel, scales, machine))
    tuned = [*machine.tile_scale, *[1] * len(sides)]
    scaled = zip(sides, (*best, *[1] * len(sides)), tuned, strict=False)
    return [max(1, round(side * scale * more)) for side, scale, more in scaled]


def _axis(body: Body, v: Expr) -> tuple[Range, int]:
    """A tiled variable's range, and the block that tiles divide it in."""
    along, width, period, *_ = body.vectors
    if v is body.measuring.along:
        return body.whole_ranges[v], body.measuring.width
    return body.whole_ranges[v], math.lcm(width, period) if v is along else 1


def _reach(bodies: Sequence[Body]) -> Expr:
    """The least side for tiles, given separable windows whose size is known only at run time.

    A square window costs so much more than its halo that larger tiles would only take memory.
    """
    reach = ONE
    for body in bodies if not all(body.stage.is_sink for body in bodies) else ():
        domain = body.stage.lead.domain
        is_window = body.stage.is_pure and body.vectors.along is not None and len(domain) == 1
        if is_window and not is_long(domain[0]) and extent(domain[0]).op is not Op.CONST:
            reach = maximum(reach, 3 * extent(domain[0]))
    return reach


def tile_counts(bodies: Sequence[Body], tile: Sequence[int]) -> list[Expr]:
    """Where a call's first axes are shorter than a tile, its tiles reach further along the next."""
    sinks, reach = [body for body in bodies if body.stage.is_sink], _reach(bodies)
    divided = [[_axis(b, (b.stage.axes or [])[axis]) for b in sinks] for axis in range(len(tile))]
    extents = [maximum(extent(axis[0][0]), 1) for axis in divided]
    lengths = [maximum(reach, side) if axis < 2 else ONE * side for axis, side in enumerate(tile)]
    counts: list[Expr] = []
    filled = ONE
    for axis, (n, length) in enumerate(zip(extents, lengths, strict=True)):
        if axis:
            later = ((m + k - 1) // k for m, k in zip(extents[axis:], lengths[axis:], strict=True))
            spare = math.prod((*counts, *later), start=ONE) // _ENOUGH_TILES
            length *= maximum(minimum(spare, ONE * math.prod(tile[:axis]) // filled), 1)
        count = (n + length - 1) // length
        if axis == min(len(tile), 2) - 1:  # With a few tiles, an odd one would leave threads idle.
            count += select((count > 1) & (count < 16), count % 2, 0)
        for ends, block in divided[axis]:
            count = minimum(count, extent(ends) // block)
        counts.append(node(Op.OPAQUE, I32, (clamp(count, 1, 1 << 30),)))
        filled *= minimum(n, length)
    return counts


def part_of(body: Body, counts: Sequence[Expr]) -> tuple[Box, Box]:
    """The box and the domain of one tile of a sink."""
    box, domain = list(body.whole), list(body.funcs[0].domain)
    for axis, (v, count) in enumerate(zip(body.stage.axes or [], counts, strict=True)):
        (low, high), block = _axis(body, v)
        blocks, i = extent((low, high)) // block, local(Local.TILE, axis)
        first = low + i * blocks // count * block
        last = select(i + 1 < count, low + (i + 1) * blocks // count * block - 1, high)
        (box if v.op is Op.VAR else domain)[v.attr] = opaque((first, last))
    if body.stage.lead.role is Role.PRIVATE:
        box[-1] = local(Local.TASK), local(Local.TASK)
    return tuple(box), tuple(domain)
