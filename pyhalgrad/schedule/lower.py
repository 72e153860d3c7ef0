"""Turn placed kernels into a plan: size their stages, give them storage, and make their pieces."""

import itertools
import math
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from typing import Any

from ..ir.expr import ONE, TRUE, Expr, const
from ..ir.func import (
    Argument,
    Blank,
    Box,
    Func,
    InRegisters,
    Kind,
    Range,
    Role,
    array,
    box_of,
    extent,
)
from ..ir.nominal import nominal_volume
from ..ir.simplify import minimum
from ..ir.types import F64, I32, Type
from ..machine import Machine
from ..passes.folds import affordable_copies, volume
from . import patches
from .bodies import Body
from .borders import Part, split
from .boxes import size_tile, size_whole
from .calls import Location, piece_of
from .drafts import Draft, DraftKernel
from .edges import margin_parts
from .epilogues import hold_sums
from .nests import long_variables, nest_of, pack_of, row_lengths, storage_order
from .plan import Buffer, Kernel, Level, Local, Nest, Piece, Plan, Stage, local
from .prefetch import prefetches
from .tiles import choose_tile, part_of, tile_counts
from .vectors import body_of


def lower(draft: Draft, machine: Machine, prelude: Plan | None) -> Plan:
    bodies = {kernel: [body_of(s, machine) for s in kernel.stages] for kernel in draft.kernels}
    memory: dict[Func, Box] = {}
    for kernel in reversed(draft.kernels):
        if not machine.gpu:
            hold_sums(bodies[kernel])
        size_whole(bodies[kernel], kernel, memory)
    storage = _Storage(draft.program.inputs, memory)
    kernels = (_Lowering(k, bodies[k], storage, machine).kernel() for k in draft.kernels)
    requirements = (r for r in dict.fromkeys(draft.program.requirements) if r.condition is not TRUE)
    return Plan(tuple(kernels), tuple(requirements), draft.cost, prelude)


class _Storage:
    """The buffers that outlast a kernel."""

    def __init__(self, inputs: int, needs: Mapping[Func, Box]) -> None:
        self.inputs, self.needs, self.numbers = inputs, needs, itertools.count()
        self.locations: dict[tuple[Func, int], Location] = {}
        for f, box in needs.items():
            if f.kind is Kind.INPUT and isinstance(f.origin, Argument):
                extents, position = tuple(map(extent, f.domain)), f.origin.position
                buffer = self.new(
                    f, f.type, Level.ARGUMENT, box, argument=position, extents=extents
                )
                self.locations[f, 0] = Location(buffer, tuple(range(f.rank)))

    def new(self, f: Func, type: Type, level: Level, box: Box, **more: Any) -> Buffer:
        return Buffer(next(self.numbers), f.name, type, level, box, **more)


def _ordered(box: Box, order: Sequence[int]) -> Box:
    return tuple(box[d] for d in order)


class _Lowering:
    """Of one kernel."""

    def __init__(
        self, draft: DraftKernel, bodies: Sequence[Body], storage: _Storage, machine: Machine
    ) -> None:
        self.draft, self.bodies, self.storage, self.machine = draft, bodies, storage, machine
        self.locations = ChainMap({}, storage.locations)  # The tile's own come first.
        self.fills: list[tuple[Buffer, Expr]] = []
        self.rows: dict[Body, Expr] = {}
        self.written: dict[Body, list[Buffer]] = {}  # by each sink

    def kernel(self) -> Kernel:
        draft, bodies = self.draft, self.bodies
        if self.machine.gpu:
            return Kernel(draft.phase, (), (self._launches(),), _work(draft))
        counts = tile_counts(bodies, choose_tile(draft, self.machine))
        size_tile(bodies, draft, lambda body: part_of(body, counts))
        self.rows = row_lengths(bodies)
        self._plan_prefetches(counts)
        stages = tuple(self._stage(body) for body in bodies if body.reader is None)
        patched = (body for body in bodies if body.stage.lead.role is Role.PATCHED)
        copies = [affordable_copies(body.funcs[0], body.whole) for body in patched]
        fewest = reduce(minimum, copies) if copies else None
        work, fills = _work(draft), tuple(self.fills)
        return Kernel(draft.phase, tuple(counts), stages, work, draft.tasks, fills, fewest)

    def _plan_prefetches(self, counts: Sequence[Expr]) -> None:
        users: dict[Buffer, Body] = {}  # the first to read or write each
        for body in self.bodies:
            for read in body.stage.reads:
                if not self.draft.homes.get(read.func) and read.attr in self.locations:
                    users.setdefault(self._buffer_of(read.attr), body)
        for body in self.bodies:
            if body.stage.is_sink and body.stage.lead.role is not Role.PATCHED:
                self.written[body] = self._buffers(body)
                users |= dict.fromkeys(self.written[body], body)
        for body, buffer, index in prefetches(self.bodies, users, counts, self.machine.lanes):
            whole = self._stand_in(buffer)
            body.ahead.append(whole[index])

    def _buffer_of(self, key: tuple[Func, int]) -> Buffer:
        holder = self.locations[key].holder
        assert isinstance(holder, Buffer)
        return holder

    def _stand_in(self, buffer: Buffer) -> Func:
        """A Func that is the buffer, as that lies in storage."""
        f = array(buffer.name, buffer.type, [ONE] * len(buffer.box), Blank(buffer.number))
        self.locations[f, 0] = Location(buffer, tuple(range(f.rank)))
        return f

    def _launches(self) -> Stage:
        """On a GPU, one piece of code launches all the sinks. Other stages are in registers."""
        nests = self._in_registers(self.bodies)
        sinks = [body for body in self.bodies if body.stage.is_sink]
        outputs = tuple(pair for body in sinks for pair in self._outputs(body, self._buffers(body)))
        piece = piece_of("", nests, self.locations, outputs, TRUE, self.machine.lanes)
        return Stage(_name(self.bodies), (piece,), outputs)

    def _in_registers(self, bodies: Sequence[Body]) -> list[Nest]:
        nests = [nest_of(body, self.machine) for body in bodies]
        for i, (body, nest) in enumerate(zip(bodies, nests, strict=True)):
            for k, key in enumerate(() if nest.is_stored else _components(body.stage.funcs)):
                self.locations[key] = Location(InRegisters(i, k), nest.order)
        return nests

    def _buffers(self, body: Body) -> list[Buffer]:
        """New storage for each of a stage's values, where later stages will look for them."""
        stage, order, storage = body.stage, storage_order(body.stage), self.storage
        if stage.result is not None:
            position, extents, _ = stage.result
            box, argument = _spelled(body, body.whole), storage.inputs + position
            f = stage.lead
            return [storage.new(f, f.type, Level.RESULT, box, argument=argument, extents=extents)]
        buffers = []
        for f, k in _components(stage.stored if stage.is_sink else stage.funcs):
            if stage.is_sink:
                buffer = storage.new(f, f.types[k], Level.MEMORY, _ordered(body.whole, order))
                self.fills += [(buffer, f.values[0])] * (f.role is Role.PRIVATE)
            else:
                box, row = _ordered(body.box, order), self.rows.get(body)
                buffer = storage.new(f, f.types[k], Level.TILE, box, pack=pack_of(body), row=row)
            (storage if stage.is_sink else self).locations[f, k] = Location(buffer, order)
            buffers.append(buffer)
        return buffers

    def _outputs(
        self, body: Body, buffers: Sequence[Buffer], nest: Nest | None = None
    ) -> tuple[tuple[Buffer, Box], ...]:
        box, order = (nest.box, nest.order) if nest else (body.box, storage_order(body.stage))
        part = _spelled(body, box) if body.stage.result else _ordered(box, order)
        return tuple((buffer, part) for buffer in buffers)

    def _piece(
        self, body: Body, part: Part, buffers: Sequence[Buffer], held: Sequence[Nest] = ()
    ) -> Piece:
        outputs = self._outputs(body, buffers, part.nest)
        condition = body.condition & part.condition
        nests = [*held, part.nest]
        return piece_of(part.label, nests, self.locations, outputs, condition, self.machine.lanes)

    def _split(
        self, body: Body, part: Part, buffers: Sequence[Buffer], whole: Mapping[Expr, Range]
    ) -> list[Piece]:
        return [self._piece(body, p, buffers) for p in split(part, whole, self.machine.lanes)]

    def _stage(self, body: Body) -> Stage:
        held = [other for other in self.bodies if other.reader is body]
        name, role = _name([*held, body]), body.stage.lead.role
        if role is Role.PATCHED:
            return Stage(name, tuple(self._scatter(body)), ())
        if body.in_place:
            for f, g in zip(body.stage.funcs, body.funcs, strict=True):
                self.locations[f, 0] = self.locations[g.writes[0].values[0].attr]
            return Stage(name, tuple(self._margins(body, self.locations)), ())
        *sums, nest = self._in_registers([*held, body])
        buffers = self.written.get(body) or self._buffers(body)
        if role is Role.COLLECTED:
            pieces = self._collect(body, buffers)
        elif sums:
            pieces = [self._piece(body, Part("", nest, TRUE), buffers, sums)]
        else:
            pieces = self._split(body, Part("", nest, TRUE), buffers, body.whole_ranges)
        if body.stage.margins:
            own = zip(body.stage.funcs, buffers, strict=True)
            pieces += self._margins(body, {(f, 0): Location(b, nest.order) for f, b in own})
        return Stage(name, tuple(pieces), self._outputs(body, buffers))

    def _margins(self, body: Body, targets: Mapping[tuple[Func, int], Location]) -> Iterator[Piece]:
        for f, expanded in zip(body.stage.funcs, body.funcs, strict=True):
            buffer, order = targets[f, 0]
            assert isinstance(buffer, Buffer)
            for part, whole in margin_parts(body, expanded, order, long_variables(body.stage)):
                yield from self._split(body, part, [buffer], whole)

    def _scatter(self, body: Body) -> Iterator[Piece]:
        """Measure the box that a tile's writes hit, add them up there, and round to a patch."""
        measure, order, new = patches.measuring(body), storage_order(body.stage), self.storage.new
        ends = [new(body.stage.lead, I32, Level.TILE, ()) for _ in measure.nest.values]
        yield self._piece(body, measure, ends)
        box = patches.window_box(body, [local(Local.MEASURED, end.number) for end in ends])
        windows, closings, pack = [], [], pack_of(body)
        for f in body.stage.stored:
            # A pack's spare lane is left behind.
            needed = self.storage.needs.get(f, box)
            whole, patch = (
                tuple(needed[d] if pack and d == order[0] else e for d, e in enumerate(sides))
                for sides in (body.whole, box)
            )
            store = new(f, patches.patch_type(f), Level.PATCHES, whole)
            window = new(
                f, f.type, Level.WINDOW, _ordered(box, order), pack=pack, patches=store, patch=patch
            )
            self.storage.locations[f, 0] = Location(store, tuple(range(f.rank)))
            self.locations[f, 0] = Location(window, order)
            windows.append(window)
            closings.append(self._piece(body, patches.closing(f, patch), [store]))
        nest = nest_of(body, self.machine)
        lead = body.funcs[0]
        written = tuple(body.box[d] if lead.is_pure(d) else box[d] for d in range(lead.rank))
        yield from self._split(
            body, Part("", nest._replace(box=written), TRUE), windows, body.whole_ranges
        )
        yield from closings

    def _collect(self, body: Body, buffers: Sequence[Buffer]) -> list[Piece]:
        collected = body.stage.lead
        patch = self._stand_in(self._buffer_of(collected.values[0].attr))
        parts = patches.clearing(collected, body.box), patches.collecting(collected, patch)
        clear, add = (self._piece(body, part, buffers) for part in parts)
        return [clear, add._replace(outputs=self._outputs(body, buffers))]


def _components(funcs: Sequence[Func]) -> list[tuple[Func, int]]:
    return [(f, k) for f in funcs for k in range(len(f.types))]


def _name(bodies: Sequence[Body]) -> str:
    return ", ".join(dict.fromkeys(f.name for body in bodies for f in body.stage.funcs))


def _spelled(body: Body, box: Box) -> Box:
    """A box of a caller's array, with the dimensions that the values spell out put back."""
    assert body.stage.result is not None
    (_, extents, short), sides = body.stage.result, iter(box)
    return tuple(e if d in short else next(sides) for d, e in enumerate(box_of(extents)))


def _work(kernel: DraftKernel) -> Expr:
    """The cost at the call's own sizes. It sets the threads, and whether Ctrl-C is watched for."""
    by_loops: dict[Box, float] = {}
    for stage in kernel.stages:
        pure = (ends for d, ends in enumerate(stage.whole) if stage.lead.is_pure(d))
        loops = (*pure, *stage.lead.domain)
        by_loops[loops] = by_loops.get(loops, 0) + stage.work * math.prod(kernel.counts)
    terms = (volume(loops) * (work / nominal_volume(loops)) for loops, work in by_loops.items())
    return sum(terms, start=const(0, F64))
