"""Turn placed kernels into the steps of a plan."""

import math
from collections.abc import Iterator, Mapping, Sequence

from ..ir.bounds import hull
from ..ir.expr import DOMAIN_VARS, ONE, VARYING, ZERO, Expr, var
from ..ir.func import Box, Func, Kind, array, box_of, extent
from ..ir.nominal import is_long, nominal_extent, nominal_volume
from ..ir.types import F64, I32, Op, Type
from ..ir.walk import nodes
from .costs import Machine, arithmetic, operation, period_of, rows_shared
from .edges import folds_in_place
from .folds import volume
from .nests import Anonymiser, Storage, nest_of, row_lengths, storage_order
from .packs import BY_PIXEL, PACK, PACKED, is_pack, lanes_of
from .plan import Block, Buffer, Code, Input, Step
from .prefetch import prefetches
from .stages import Kernel, Stage
from .tiles import Body, choose_tile, piece, propagate, tile_counts

_ROWS = 4
_SUMS = 12  # vectors that can add up in registers
_FOLLOWED = 8  # loads for a pixel that the processor's prefetcher can follow once they are unrolled


def lower(
    kernels: Sequence[Kernel],
    tasks: Mapping[Func, Expr],
    machine: Machine,
    inputs: int,
    strict: bool,
) -> tuple[list[Step], list[Buffer]]:
    bodies = {kernel: [_body(s, machine) for s in kernel.stages] for kernel in kernels}
    memory: dict[Func, Box] = {}

    def whole(body: Body) -> tuple[Box, Box]:
        stage = body.stage
        box = None if stage.result is None else stage.result.box
        for f in stage.stored:
            box = hull(box, memory[f]) if f in memory else box
        return stage.whole if box is None else box, stage.lead.domain

    for kernel in reversed(kernels):
        propagate(bodies[kernel], kernel, whole, memory)
    storage = Storage(inputs)
    for f, box in memory.items():
        if f.kind is Kind.INPUT:
            buffer = Buffer(f.name, f.type, box, f.attr, tuple(map(extent, f.domain)))
            storage.add(f, 0, buffer, range(f.rank), 0)
    steps = [_step(kernel, bodies[kernel], storage, tasks, machine, strict) for kernel in kernels]
    return steps, storage.buffers


def _body(stage: Stage, machine: Machine) -> Body:
    funcs = stage.expanded
    width, period = _vector_shape(stage, funcs, machine)
    if machine.gpu:
        return Body(stage, funcs, width, period, Block(), False)
    lanes = lanes_of(stage.lead) if stage.vector is not None else 0
    width, block = _block(stage, width, machine) if period == 1 else (width, Block())
    return Body(stage, funcs, width, period, block, folds_in_place(stage), lanes)


def _block(stage: Stage, width: int, machine: Machine) -> tuple[int, Block]:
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


def _vector_shape(stage: Stage, funcs: Sequence[Func], machine: Machine) -> tuple[int, int]:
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
    width = machine.lanes // (2 if any(f.type == F64 for f in funcs) else 1)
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


def _far_loads(stage: Stage) -> int:
    given = (read.func for read in stage.reads if read.func.is_input and var(0) in read.args)
    return sum(nominal_volume(f.domain) > 1 << 20 for f in given)


def _is_costly(e: Expr) -> bool:
    return operation(e, 1) > 1


def _outputs(body: Body, storage: Storage, phase: int) -> Iterator[tuple[Func | None, Buffer, Box]]:
    """A sink's buffers, each with the Func that it stores and the part that a tile writes."""
    stage, order = body.stage, storage_order(body.stage)
    if stage.result is not None:
        result, sides, wholes = stage.result, iter(body.box), iter(body.whole)
        full = list(enumerate(box_of(result.extents)))
        box = tuple(e if d in result.short else next(wholes) for d, e in full)
        argument = storage.inputs + result.position
        buffer = Buffer(stage.lead.name, stage.lead.type, box, argument, result.extents, True)
        storage.buffers.append(buffer)
        yield None, buffer, tuple(e if d in result.short else next(sides) for d, e in full)
    for f in stage.stored:
        for k, type in enumerate(f.types):
            buffer = Buffer(f.name, type, tuple(body.whole[d] for d in order))
            storage.add(f, k, buffer, order, phase)
            yield f, buffer, tuple(body.box[d] for d in order)


def _step(
    kernel: Kernel,
    bodies: Sequence[Body],
    storage: Storage,
    tasks: Mapping[Func, Expr],
    machine: Machine,
    strict: bool,
) -> Step:
    sinks = [body for body in bodies if body.stage.is_sink]
    tile = kernel.extents if machine.gpu else choose_tile(kernel, machine)
    counts = [] if machine.gpu else tile_counts(sinks, bodies, tile)
    if not machine.gpu:
        propagate(bodies, kernel, lambda body: piece(body, counts, tasks), None)
    anonymous = Anonymiser(kernel, bodies, storage)
    rows = [None] * len(bodies) if machine.gpu else row_lengths(bodies)
    nests = {
        body: nest_of(body, row, anonymous, body.stage.lead in tasks, machine)
        for body, row in zip(bodies, rows, strict=True)
    }
    shapes = [(b.box, b.extents) for b in anonymous.inputs]
    buffers = list(anonymous.inputs)
    inputs = [
        Input(b.type, _constant_extents(b), shapes.index((b.box, b.extents))) for b in buffers
    ]

    users: dict[Buffer, Body] = {}
    for body in bodies:
        for read in body.stage.reads:
            if read.attr in storage.places and not kernel.homes.get(read.func):
                users.setdefault(storage.places[read.attr][0], body)
    outputs, fills = [], []
    for body in sinks:
        for f, buffer, box in _outputs(body, storage, kernel.phase):
            outputs.append((buffer, box))
            fills += [(buffer, f.values[0])] if f is not None and f in tasks else []
            users[buffer] = body
    for body, buffer, index in () if machine.gpu else prefetches(bodies, users, counts):
        alias = array("", buffer.type, [ONE] * len(index), ("buffer", len(inputs)))
        ahead = (*nests[body].ahead, alias[list(map(anonymous, index))])
        nests[body] = nests[body]._replace(ahead=ahead)
        inputs.append(Input(Type("u", 8), (0,) * len(index), len(inputs)))
        buffers.append(buffer)

    lead = sinks[0].stage
    ranges = [
        lead.whole[v.attr] if v.op is Op.VAR else lead.lead.domain[v.attr] for v in lead.axes or ()
    ]
    work = sum(s.work for s in kernel.stages) * math.prod(kernel.counts) / nominal_volume(ranges)
    everything = nodes(e for body in bodies for f in body.funcs for e in f.exprs)
    # Fast maths would fold a test for NaN away, and float64 is asked for where accuracy counts.
    strict |= any(e.op in (Op.IS_NAN, Op.IS_FINITE) for e in everything)
    strict |= any(
        e.type == F64 and e.op in (Op.MUL, Op.DIV) and e.mask & VARYING for e in everything
    )
    params = tuple(p.type for p in anonymous.params)
    code = Code(params, tuple(inputs), tuple(nests.values()), strict)
    names = [", ".join(f.name for f in body.funcs) for body in bodies]
    return Step(
        code, names, kernel.phase, counts, kernel.tasks, volume(ranges) * work,
        list(anonymous.params), buffers, outputs, fills, tile,
    )  # fmt: skip


def _constant_extents(buffer: Buffer) -> tuple[int, ...]:
    """The short dimensions, which fix the strides of the next ones."""
    known = [
        n.attr if n.op is Op.CONST and low.range[0] >= 0 and high.range[1] < n.attr else 0
        for n, (low, high) in zip(buffer.extents, buffer.box, strict=False)
    ]
    if buffer.argument is None:
        known = [
            high.attr + 1 if low is ZERO and high.op is Op.CONST and high.attr < 16 else 0
            for low, high in buffer.box
        ]
    return tuple(known)
