"""Stages that compute fetch, meanwhile, the memory that other stages will need.

Otherwise a tile waits for its inputs, computes with the memory idle, and then waits to write.
"""

from collections.abc import Iterator, Mapping, Sequence

from ..ir.expr import ONE, ZERO, Expr, var
from ..ir.func import Box, extent
from ..ir.nominal import is_long, nominal_extent, nominal_volume
from ..ir.simplify import select
from ..ir.types import Op
from ..passes.split import SHORT
from .bodies import Body
from .drafts import points
from .plan import Buffer, Level, Local, local

_CACHED = 4 << 20  # bytes
_WORK = 16  # that a stage must have, at each of its vectors, for each plane that it fetches


def _long(box: Box) -> list[int]:
    return [d for d, ends in enumerate(box) if is_long(ends)]


def _is_alike(box: Box, extents: Sequence[int]) -> bool:
    own = _extents(box)
    return len(own) == len(extents) > 1 and all(
        abs(a - b) <= b / 8 for a, b in zip(own, extents, strict=True)
    )


def _extents(box: Box) -> list[int]:
    return [nominal_extent(box[d]) for d in _long(box)]


def _can_fetch(body: Body) -> bool:
    stage, long = body.stage, _long(body.stage.whole)
    is_plain = stage.is_pure and not stage.is_sink and not body.vectors.blocks
    return is_plain and len(long) == len(stage.kernel.extents) > 1 and stage.vector is var(long[0])


def _planes(buffer: Buffer, at: Sequence[Expr]) -> list[tuple[Expr, ...]]:
    """The element at a pixel, in each of a buffer's planes. None, if they are not few."""
    box, long = buffer.box, _long(buffer.box)
    short = [d for d in range(len(box)) if d not in long]
    count = extent(box[short[0]]) if short else ONE
    if len(short) > 1 or count.op is not Op.CONST:
        return []
    if short == [0]:  # Along the dense dimension, Halide sees that a vector's pixels are adjacent.
        return [(at[0] * count, ZERO, *at[1:])]
    if not short:
        return [tuple(at)]
    [d] = short
    return [(*at[:d], box[d][0] + k, *at[d:]) for k in range(count.attr * (count.attr <= SHORT))]


def _next_plane(body: Body, buffer: Buffer) -> tuple[Expr, ...]:
    """For a stage that goes through many planes in turn: the same pixel, in the next of them."""
    whole = body.stage.whole
    if (
        _long(whole) != [0, 1]
        or _long(buffer.box) != [0, 1]
        or not len(whole) == len(buffer.box) > 2
    ):
        return ()
    return var(0), var(1), var(2) + 1, *map(var, range(3, len(whole)))


def _paced(body: Body, down: int) -> Expr:
    """A row that goes down the tile just once, though the stage does so for each of its planes."""
    first, planes = body.box[down][0], ONE
    step = var(down) - first
    for d in range(down + 1, len(body.box)):
        if not is_long(body.stage.whole[d]):
            step += (var(d) - body.box[d][0]) * planes * extent(body.box[down])
            planes *= extent(body.box[d])
    return first + step // planes


def _to_next_tile(sink: Body, counts: Sequence[Expr]) -> tuple[Expr, Expr]:
    across, down = (
        (sink.box if v.op is Op.VAR else sink.domain)[v.attr] for v in (sink.stage.axes or ())[:2]
    )
    is_last = local(Local.TILE, 0) + 1 >= counts[0]
    return select(is_last, -across[0], extent(across)), select(is_last, extent(down), 0)


def prefetches(
    bodies: Sequence[Body], users: Mapping[Buffer, Body], counts: Sequence[Expr], lanes: int
) -> Iterator[tuple[Body, Buffer, tuple[Expr, ...]]]:
    """Stages, each with a buffer and the element of it to fetch at each of its points.

    `users` has the first stage to read or write each buffer.
    """
    extents, sink = bodies[0].stage.kernel.extents, next(b for b in bodies if b.stage.is_sink)
    spare = {b: b.stage.work * lanes / points(b.stage.tile) for b in filter(_can_fetch, bodies)}
    for buffer, user in users.items():
        size = nominal_volume(buffer.box) * buffer.type.bits / 8
        own = _extents(buffer.box)
        able = [b for b in spare if b is not user and _is_alike(b.stage.whole, own)]
        if size <= _CACHED or len(own) < 2 or buffer.level is Level.PATCHES:
            continue
        count = len(_planes(buffer, [ZERO] * len(own)))
        if not count and user in spare and (index := _next_plane(user, buffer)):
            yield user, buffer, index
        for plane in range(count if able else 0):
            body = max(able, key=spare.__getitem__)
            if spare[body] < _WORK:
                continue
            spare[body] -= _WORK
            x, y, *rest = map(var, _long(body.stage.whole))
            down, y = y.attr, _paced(body, y.attr)
            if _is_alike(user.stage.whole, own) and not user.stage.is_sink:
                # The rows of the halo above were read for an earlier tile, unlike those below.
                y += user.box[_long(user.stage.whole)[1]][1] - body.box[down][1]
            if bodies.index(body) > bodies.index(user):
                dx, dy = _to_next_tile(sink, counts)
                sx, sy = (round(8 * a / b) for a, b in zip(own[:2], extents, strict=False))
                x, y = x + dx * sx // 8, y + dy * sy // 8
            yield body, buffer, _planes(buffer, (x, y, *rest))[plane]
