"""A sum with a single reader, which takes each point once, stays in that reader's registers.

That saves a pass over the tile, and lets the reader's stores overlap with the sum's arithmetic.
"""

from collections import defaultdict
from collections.abc import Sequence

from ..ir.bounds import as_clamp
from ..ir.expr import MEMORY, Expr, free_variables, var
from ..ir.func import Kind, extent
from ..passes.drift import is_narrow
from ..passes.packs import is_pack
from .bodies import Body
from .drafts import DraftStage, points


def _is_plain(body: Body) -> bool:
    along, width, period, blocks, *_ = body.vectors
    is_rows = body.stage.is_pure and along is var(0) and width > 1 and not body.has_border
    return is_rows and period == 1 and not blocks and not is_pack(body.stage.lead)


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
    return is_once and not (reader.stage.is_sink and total.vectors.in_strips)


def hold_sums(bodies: Sequence[Body]) -> None:
    """Set the `reader` of each such sum, and give that reader the sum's vectors."""
    uses: dict[DraftStage | None, set[tuple[Body, tuple[Expr, ...]]]] = defaultdict(set)
    for body in bodies:
        for read in body.stage.reads:
            uses[body.stage.kernel.homes.get(read.func)].add((body, read.args))
    for total in filter(_is_plain, bodies):
        stage = total.stage
        if stage.lead.kind is not Kind.FOLD or stage.is_sink or len(uses[stage]) != 1:
            continue
        [(reader, index)] = uses[stage]
        width = total.vectors.width
        is_taken = any(b.reader is reader and b.vectors.width != width for b in bodies)
        if _can_hold(reader, total, index) and not is_taken:
            in_strips = reader.vectors.in_strips or total.vectors.in_strips
            total.reader = reader
            reader.vectors = reader.vectors._replace(width=width, in_strips=in_strips)
