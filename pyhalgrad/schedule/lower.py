"""Turn placed kernels into the steps of a plan."""

import math
from collections.abc import Iterator, Mapping, Sequence

from ..ir.bounds import hull
from ..ir.expr import ONE, ZERO, Expr, const
from ..ir.func import Box, Func, Kind, array, box_of, extent
from ..ir.nominal import nominal_volume
from ..ir.types import F64, Op, Type
from .costs import Machine
from .edges import folds_in_place
from .epilogues import hold_sums
from .folds import volume
from .nests import Anonymiser, Storage, nest_of, row_lengths, storage_order
from .packs import lanes_of
from .plan import Block, Buffer, Code, Input, Step
from .prefetch import prefetches
from .stages import Kernel, Stage
from .tiles import Body, choose_tile, piece, propagate, tile_counts
from .vectors import block_of, vector_shape


def lower(
    kernels: Sequence[Kernel], tasks: Mapping[Func, Expr], machine: Machine, inputs: int
) -> tuple[list[Step], list[Buffer]]:
    bodies = {kernel: [_body(s, machine) for s in kernel.stages] for kernel in kernels}
    for kernel in () if machine.gpu else kernels:
        hold_sums(bodies[kernel])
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
    steps = [_step(kernel, bodies[kernel], storage, tasks, machine) for kernel in kernels]
    return steps, storage.buffers


def _body(stage: Stage, machine: Machine) -> Body:
    funcs = stage.expanded
    width, period = vector_shape(stage, funcs, machine)
    if machine.gpu:
        return Body(stage, funcs, width, period, Block(), False)
    lanes = lanes_of(stage.lead) if stage.vector is not None else 0
    width, block = block_of(stage, width, machine) if period == 1 else (width, Block())
    return Body(stage, funcs, width, period, block, folds_in_place(stage), lanes)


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
    for body, buffer, index in (
        () if machine.gpu else prefetches(bodies, users, counts, machine.lanes)
    ):
        alias = array("", buffer.type, [ONE] * len(index), ("buffer", len(inputs)))
        ahead = (*nests[body].ahead, alias[list(map(anonymous, index))])
        nests[body] = nests[body]._replace(ahead=ahead)
        inputs.append(Input(Type("u", 8), (0,) * len(index), len(inputs)))
        buffers.append(buffer)

    params = tuple(p.type for p in anonymous.params)
    code = Code(params, tuple(inputs), tuple(nests.values()), machine.lanes)
    names = [", ".join(f.name for f in body.funcs) for body in bodies]
    return Step(
        code, names, kernel.phase, counts, kernel.tasks, _work(kernel),
        list(anonymous.params), buffers, outputs, fills, tile,
    )  # fmt: skip


def _work(kernel: Kernel) -> Expr:
    """The cost at the call's own sizes. It sets the threads, and whether Ctrl-C is watched for."""
    by_loops: dict[Box, float] = {}
    for stage in kernel.stages:
        pure = (ends for d, ends in enumerate(stage.whole) if stage.lead.is_pure(d))
        loops = (*pure, *stage.lead.domain)
        by_loops[loops] = by_loops.get(loops, 0) + stage.work * math.prod(kernel.counts)
    terms = (volume(loops) * (work / nominal_volume(loops)) for loops, work in by_loops.items())
    return sum(terms, start=const(0, F64))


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
