"""How wide a stage's vectors are, and which of its points it computes together in registers."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

from ..ir.expr import DOMAIN_VARS, VARYING, Expr, rvar, var
from ..ir.func import Func, Kind, Role, extent
from ..ir.nominal import is_long, is_wide, nominal_extent, nominal_volume
from ..ir.types import F64, I32, Op
from ..ir.walk import nodes, reads_in
from ..ir.work import operation
from ..machine import Machine
from ..passes.packs import PACK, is_pack, lanes_of
from .accesses import evaluated, interior_of
from .bodies import Body
from .borders import worthwhile_interior
from .costs import GATHER, load, period_of, rows_shared
from .drafts import DraftStage
from .edges import folds_in_place
from .plan import Block, Vectors

_ROWS = 4  # of a tall stencil, that are computed together
_FOLLOWED = 8  # loads for a pixel that the processor's prefetcher can follow once they are unrolled
_L1_ROWS = 24  # rows of a tile that fit the first-level cache
_LATENCY = 8  # of a fused multiply-add, for which the next step of a sum must wait
_LOOP = 3  # the cost of a loop's own step
_UNALIGNED = 2  # what a load of a whole vector costs, beside one of a single number
_MOST_CODE = 400  # operations in one step of a loop, once its blocks are unrolled
_MOST_GATHERED = 512  # single loads in one step of a loop. LLVM takes minutes over thousands.
_GAIN = 0.95  # what each further doubling of that code must bring its cost down to


def body_of(stage: DraftStage, machine: Machine) -> Body:
    v, f, funcs = stage.vector, stage.lead, stage.expanded
    if machine.gpu:
        long = list(filter(is_long, stage.whole))  # With many points, each thread does a strip.
        is_many = len(long) > 1 and nominal_volume(long[:2]) > 1 << 19
        return Body(stage, funcs, Vectors(v, in_strips=is_many))
    if f.role is Role.PATCHED:
        wide = [rvar(d) for d, ends in enumerate(f.domain) if is_wide(ends)]
        measuring = Vectors(wide[0], machine.lanes) if wide else Vectors()
        return Body(stage, funcs, _serial_vectors(stage), measuring)
    in_place = folds_in_place(stage)
    if v is None or stage.along is None or in_place or f.role is Role.COLLECTED:
        return Body(stage, funcs, Vectors(v), in_place=in_place)
    if f.role is Role.BY_PIXEL:
        width = PACK if _far_loads(stage) <= _FOLLOWED else 2 * PACK
        return Body(stage, funcs, Vectors(v, width, channels=lanes_of(f)))
    if not (stage.is_pure or stage.margins):
        return Body(stage, funcs, _serial_vectors(stage))
    values, _ = evaluated(funcs)
    ranges, along = stage.ranges, stage.along
    has_border = worthwhile_interior(values, along, along, ranges, machine.lanes) is not None
    inside = interior_of(values, ranges)[0] if has_border else values
    vectors = _vectors(stage, v, inside, has_border, machine)
    return Body(
        stage,
        funcs,
        vectors._replace(in_strips=walks_columns(stage, vectors)),
        has_border=has_border,
    )


def _serial_vectors(stage: DraftStage) -> Vectors:
    """Of a scatter, a scan or a loop, none of whose points may be computed twice."""
    v = stage.vector
    is_across = v is not None and stage.lead.kind is Kind.FOLD and not is_long(stage.whole[v.attr])
    return Vectors(v, PACK, PACK) if is_across else Vectors(v)


def _vectors(
    stage: DraftStage, v: Expr, values: Sequence[Expr], has_border: bool, machine: Machine
) -> Vectors:
    """A stage with a border has single vectors, since an interior must be at least one wide."""
    f, moving = stage.lead, [e for e in nodes(values) if e.mask & VARYING]
    lanes = machine.lanes // (2 if any(map(_is_in_float64, stage.expanded)) else 1)
    if f.role is Role.PACKED and lanes == 8 and not any(operation(e, 1) > 1 for e in moving):
        lanes = PACK  # For each element, AVX2 transposes 4 x 4 twice as fast as 4 x 8.
    gathers = sum(_is_gathered(e, v, machine) for e in moving if e.op is Op.READ)
    while lanes > PACK and gathers * lanes > _MOST_GATHERED:
        lanes //= 2
    periods = {period_of(e, v) for e in moving if e.op in (Op.DIV, Op.MOD) and e.type == I32}
    period = math.lcm(*periods) if stage.can_align and v.op is Op.VAR else 1
    if 1 < period <= 4:
        return Vectors(v, lanes * period, period)  # Halide gives each phase a vector of its own.
    if 1 < period <= 16:
        return Vectors(v, math.lcm(lanes, period), period)
    if is_pack(f) or stage.result or stage.margins:
        return Vectors(v, lanes)
    if f.kind is Kind.MAP and len(stage.funcs) == 1:
        if any(e.op in (Op.EXP, Op.LOG) for e in moving):  # Two series hide each other's latency.
            return Vectors(v, lanes * (1 if has_border else 2))
        is_rows = not stage.is_sink and v is var(0) and f.rank > 1 and is_long(stage.whole[1])
        if is_rows and rows_shared(reads_in(values)):
            return Vectors(v, lanes, blocks=(Block(1, _ROWS),))
    count, blocks = _best_blocks(stage, v, moving, has_border, machine)
    return Vectors(v, lanes * count, blocks=blocks)


def _is_gathered(read: Expr, v: Expr, machine: Machine) -> bool:
    """Whether a vector of it is loaded lane by lane."""
    along = next((d for d, i in enumerate(read.args) if i.mask & v.mask), None)
    if along is None:
        return False
    cost = load(read.args, v, along, machine.lanes, True)
    is_interleaved = read.func.is_input and along > 0
    return cost >= GATHER * machine.lanes or (is_interleaved and cost > 2)


def _block_choices(stage: DraftStage, v: Expr, loads: Sequence[Expr]) -> Iterator[list[Block]]:
    """For each dimension along which neighbours load something alike, the sizes worth trying."""
    for d, ends in enumerate(stage.whole[: stage.lead.rank - (stage.lead.role is Role.PRIVATE)]):
        is_tiled = var(d) in (stage.axes or ())
        is_shared = any(read.mask & v.mask and not read.mask & var(d).mask for read in loads)
        if var(d) is not v and is_shared and not is_tiled and nominal_extent(ends) > 1:
            is_known = extent(ends).range[1] < 1 << 20 or is_long(ends)
            sizes = (2, 3, 4, 6, 8) if is_known else (2, 3, 4)
            yield [Block(d, size) for size in sizes if size <= nominal_extent(ends)]


def _best_blocks(
    stage: DraftStage, v: Expr, moving: Sequence[Expr], has_border: bool, machine: Machine
) -> tuple[int, tuple[Block, ...]]:
    """How many vectors side by side, and which blocks, make the least work for each point.

    This is unroll-and-jam. A convolution's outputs all load the same pixels, a matrix product's
    rows the same columns, and the gradients of a filter's taps the same cotangents.
    """
    is_sum = stage.lead.kind is Kind.FOLD
    if is_sum:
        repeated = [e for e in moving if e.mask & DOMAIN_VARS]
    else:
        repeated = [e for e in moving if e.mask & v.mask or e.op is Op.READ]
    loads = [e for e in repeated if e.op is Op.READ]
    fused = {arg for e in repeated if e.op is Op.ADD for arg in e.args[-1:] if arg.op is Op.MUL}
    terms = (f.writes[0].values[0] for f in stage.expanded if is_sum)
    fused |= {term for term in terms if term.op is Op.MUL}
    # Costs, by the variables that they depend on.
    operations, loading = defaultdict[int, float](float), defaultdict[int, float](float)
    for e in repeated:
        if e.op is Op.READ:
            along = [d for d, i in enumerate(e.args) if i.mask & v.mask]
            dense = load(e.args, v, along[0], machine.lanes, True) if along else 0
            loading[e.mask] += _UNALIGNED * dense or 1
        elif e.type != I32 and e not in fused:
            operations[e.mask] += operation(e, machine.lanes)

    # A sum across the lanes needs more registers for its terms, and one for a mask.
    most_sums = machine.registers * (5 if v.op is Op.RVAR else 6) // 8

    def cost(choice: tuple[int, tuple[Block, ...]]) -> float:
        count, blocks = choice
        factors = [(v.mask, count), *((var(d).mask, size) for d, size in blocks)]
        points = math.prod(n for _, n in factors)
        work, loaded = (
            sum(c * math.prod(n for m, n in factors if mask & m) for mask, c in costs.items())
            for costs in (operations, loading)
        )
        sums = points * len(stage.funcs)
        work += sums * is_sum
        if points > 1 and (sums > most_sums or work > _MOST_CODE):
            return math.inf
        step = max(work, loaded, _LATENCY * is_sum) + loaded / 4 + _LOOP * is_sum
        waste = math.prod(_waste(stage, block) for block in blocks)
        return step / points * waste / _GAIN ** math.log2(points * count)

    counts = (1, 2, 4) if not has_border and (is_sum or len(loads) >= 8) else (1,)
    dims = list(_block_choices(stage, v, loads)) if is_sum or len(loads) >= 8 else []
    combined = (
        b for n in (0, 1, 2) for c in itertools.combinations(dims, n) for b in itertools.product(*c)
    )
    return min(((count, blocks) for blocks in combined for count in counts), key=cost)


def _waste(stage: DraftStage, block: Block) -> float:
    """The last block computes some points again."""
    ends = stage.whole[block.dimension]
    if extent(ends).range[1] >= 1 << 20:
        return 1 + (not is_long(ends)) * 0.1 * (block.size == 3)  # Channels come in powers of two.
    count = nominal_extent(ends)
    return math.ceil(count / block.size) * block.size / count


def walks_columns(stage: DraftStage, vectors: Vectors) -> bool:
    """Whether a stage reads so many rows that only narrow strips of them stay cached."""
    if stage.is_sink or not stage.is_pure or stage.lead.rank < 2 or vectors.along is not var(0):
        return False
    if any(block.dimension == 1 for block in vectors.blocks) and any(
        map(is_long, stage.lead.domain)
    ):
        return True  # Every block of rows of a matrix product reads the same columns.
    down, homes = var(1).mask, stage.kernel.homes
    reads = [read for read in stage.reads if read.mask & down]
    rows = {(read.func, i) for read in reads for i in read.args if i.mask & down}
    count = sum(nominal_volume(stage.lead.domain) if i.mask & DOMAIN_VARS else 1 for _, i in rows)
    is_reused = count >= max(_L1_ROWS, 4 * len({f for f, _ in rows}))
    return is_reused and all(homes.get(read.func) for read in reads)


def _is_in_float64(f: Func) -> bool:
    return f.type == F64 and not (f.writes and f.writes[0].values[0].op is Op.WIDEN)


def _far_loads(stage: DraftStage) -> int:
    given = (read.func for read in stage.reads if read.func.is_input and var(0) in read.args)
    return sum(nominal_volume(f.domain) > 1 << 20 for f in given)
