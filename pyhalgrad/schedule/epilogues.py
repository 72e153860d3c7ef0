"""A sum with a single reader, which takes each point once, stays in that reader's registers.

That saves a pass over the tile, and lets the reader's stores overlap with the sum's arithmetic.
"""

from collections import defaultdict
from collections.abc import Sequence

from ..ir.bounds import as_clamp
from ..ir.expr import MEMORY, Expr, free_variables, var
from ..ir.func import Kind, extent
from .drift import is_narrow
from .nests import walks_columns
from .packs import is_pack
from .stages import Stage, points
from .tiles import Body


def _is_plain(body: Body) -> bool:
    stage = body.stage
    is_rows = stage.is_pure and stage.vector is var(0) and body.width > 1
    return is_rows and body.period == body.block.size == 1 and not is_pack(stage.lead)


def _can_hold(reader: Body, total: Body, index: Sequence[Expr]) -> bool:
    if not (_is_plain(reader) and reader.stage.lead.kind is Kind.MAP and index[0] is var(0)):
        return False
    if any(i.mask & (var(0).mask | MEMORY) for i in index[1:]):
        return False
    # Behind a clamp, each row of a margin would compute the sum again.
    for i, own in zip(index[1:], total.stage.whole[1:], strict=True):
        for v in free_variables(i) if as_clamp(i) else ():
            if not is_narrow(extent(reader.stage.whole[v.attr]) - extent(own)):
                return False
    is_once = points(reader.stage.tile) <= 1.1 * points(total.stage.tile)
    return is_once and not (reader.stage.is_sink and walks_columns(total))


def hold_sums(bodies: Sequence[Body]) -> None:
    """Set the `reader` of each such sum, and give that reader the sum's vectors."""
    uses: dict[Stage | None, set[tuple[Body, tuple[Expr, ...]]]] = defaultdict(set)
    for body in bodies:
        for read in body.stage.reads:
            uses[body.stage.kernel.homes.get(read.func)].add((body, read.args))
    for total in filter(_is_plain, bodies):
        stage = total.stage
        if stage.lead.kind is not Kind.FOLD or stage.is_sink or len(uses[stage]) != 1:
            continue
        [(reader, index)] = uses[stage]
        is_taken = any(b.reader is reader and b.width != total.width for b in bodies)
        if _can_hold(reader, total, index) and not is_taken:
            total.reader, reader.width = reader, total.width
            reader.in_strips |= walks_columns(total)
