"""How wide a stage's vectors are, and which of its points it computes together."""

import math
from collections.abc import Sequence

from ..ir.expr import DOMAIN_VARS, VARYING, Expr, var
from ..ir.func import Func, Kind, extent
from ..ir.nominal import is_long, nominal_extent, nominal_volume
from ..ir.types import F64, I32, Op
from ..ir.walk import nodes
from .costs import Machine, arithmetic, operation, period_of, rows_shared
from .packs import BY_PIXEL, PACK, PACKED, is_pack
from .plan import Block
from .stages import Stage

_ROWS = 4
_SUMS = 12  # vectors that can add up in registers
_FOLLOWED = 8  # loads for a pixel that the processor's prefetcher can follow once they are unrolled


def block_of(stage: Stage, width: int, machine: Machine) -> tuple[int, Block]:
    """The width of its vectors, and the neighbours that load what they have in common only once."""
    f, v, count = stage.lead, stage.vector, len(stage.funcs)
    if v is None or not stage.is_pure or is_pack(f) or stage.result or width % machine.lanes:
        return width, Block()
    is_rows = f.kind is Kind.MAP and not stage.is_sink and v is var(0) and f.rank > 1
    if is_rows and count == 1 and rows_shared(stage.reads) and is_long(stage.whole[1]):
        return width, Block(1, _ROWS)
    is_sum = v.op is Op.RVAR
    if stage.is_sink != is_sum or count > _SUMS // 2:
        return width, Block()
    # A filter bank's outputs all load the same pixels, and so do the gradients of a filter's taps.
    loads = [read for read in stage.reads if read.mask & v.mask]
    if f.kind is Kind.FOLD:
        loads = [read for read in loads if read.mask & DOMAIN_VARS]
    shared = {
        d: sum(not read.mask & var(d).mask for read in loads)
        for d, ends in enumerate(stage.whole[: f.rank - is_sum])
        if not is_long(ends) and nominal_extent(ends) > 2
    }
    d = max(shared, key=shared.__getitem__, default=None)
    steps = arithmetic((e for g in stage.expanded for e in g.exprs), machine.lanes)
    if d is None or 3 * shared[d] < len(loads) or steps > 8 * len(loads) or not loads:
        return width, Block()
    length, most = extent(stage.whole[d]), min(_SUMS // count, 6 if is_sum else 4)
    size = min(most, 3 if is_sum else 4)  # Filters mostly have 3, 5 or 9 taps.
    if length.op is Op.CONST:
        size = math.ceil(length.attr / math.ceil(length.attr / most))
    if f.kind is Kind.MAP and len(loads) < 8:
        return width, Block()
    return machine.lanes * (2 if 2 * size * count <= _SUMS else 1), Block(d, size)


def vector_shape(stage: Stage, funcs: Sequence[Func], machine: Machine) -> tuple[int, int]:
    """The width of a stage's vectors, and the period of the indices along them."""
    v = stage.vector
    if stage.lead.attr is BY_PIXEL:
        return 1 if v is None else PACK if _far_loads(stage) <= _FOLLOWED else 2 * PACK, 1
    if (
        v is not None
        and not machine.gpu
        and stage.lead.kind is Kind.FOLD
        and not (stage.is_pure or stage.margins)
    ):
        return (1, 1) if is_long(stage.whole[v.attr]) else (PACK, PACK)
    if v is None or machine.gpu or not (stage.is_pure or stage.margins):
        return 1, 1
    everything = [e for e in nodes(e for f in funcs for e in f.exprs) if e.mask & VARYING]
    width = machine.lanes // (2 if any(map(_is_in_float64, funcs)) else 1)
    if stage.lead.attr is PACKED and width == 8 and not any(map(_is_costly, everything)):
        width = PACK  # For each element, AVX2 transposes 4 x 4 twice as fast as 4 x 8.
    periods = {period_of(e, v) for e in everything if e.op in (Op.DIV, Op.MOD) and e.type == I32}
    period = math.lcm(*periods) if stage.can_align and v.op is Op.VAR else 1
    if 1 < period <= 4:
        return width * period, period  # Halide gives each phase a vector of its own.
    work = arithmetic((e for f in funcs for e in f.exprs), machine.lanes)
    is_light = work < 3 + 4 * len(funcs)
    taps = [read for read in stage.reads if read.mask & VARYING and not read.mask & v.mask]
    is_light |= work <= 2.5 * len(taps)  # A wider vector loads each of them less often.
    if stage.lead.kind is Kind.FOLD and stage.is_pure and is_light:
        width *= 4 if len(funcs) <= 2 else 2 if len(funcs) <= 5 else 1  # to hide the adds' latency
    elif stage.lead.kind is Kind.MAP and stage.result is None and len(funcs) == 1:
        width *= 2 if any(e.op in (Op.EXP, Op.LOG) for e in everything) else 1  # and a series's
    return (math.lcm(width, period), period) if period <= 16 else (width, 1)


def _is_in_float64(f: Func) -> bool:
    return f.type == F64 and not (f.writes and f.writes[0].values[0].op is Op.WIDEN)


def _far_loads(stage: Stage) -> int:
    given = (read.func for read in stage.reads if read.func.is_input and var(0) in read.args)
    return sum(nominal_volume(f.domain) > 1 << 20 for f in given)


def _is_costly(e: Expr) -> bool:
    return operation(e, 1) > 1
