"""Turn placed kernels into the steps of a plan."""

import math
from collections.abc import Mapping, Sequence

from ..ir.bounds import hull
from ..ir.expr import DOMAIN_VARS, MEMORY, ONE, VARYING, ZERO, Expr, node, rvar, var
from ..ir.func import Box, Func, Kind, Range, Write, array, box_of, extent
from ..ir.nominal import is_long, nominal_volume
from ..ir.simplify import from_form, rebuild
from ..ir.types import F64, I32, Op
from ..ir.walk import Rewriter, at, nodes, postorder, producers, reads_of
from .costs import Machine, arithmetic, period_of
from .edges import edge_sums, edge_updates
from .folds import PACK, PACKED, volume
from .plan import Buffer, Code, Input, Nest, Step, Update
from .stages import Kernel, Stage
from .tiles import Body, choose_tile, piece, propagate, tile_counts

_L1_ROWS = 24  # rows of a tile that fit the first-level cache


def lower(
    kernels: Sequence[Kernel],
    tasks: Mapping[Func, Expr],
    machine: Machine,
    inputs: int,
    strict: bool,
) -> tuple[list[Step], list[Buffer]]:
    bodies = {kernel: _bodies(kernel, machine) for kernel in kernels}
    memory: dict[Func, Box] = {}

    def whole(body: Body) -> tuple[Box, Box]:
        stage = body.stage
        box = None if stage.result is None else stage.result.box
        for f in stage.stored:
            box = hull(box, memory[f]) if f in memory else box
        return stage.whole if box is None else box, stage.lead.domain

    for kernel in reversed(kernels):
        propagate(bodies[kernel], kernel, whole, memory)
    storage = _Storage(inputs)
    for f, box in memory.items():
        if f.kind is Kind.INPUT:
            buffer = Buffer(f.name, f.type, box, f.attr, tuple(map(extent, f.domain)))
            storage.add(f, 0, buffer, range(f.rank), 0)
    steps = [_step(kernel, bodies[kernel], storage, tasks, machine, strict) for kernel in kernels]
    return steps, storage.buffers


class _Storage:
    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.buffers: list[Buffer] = []
        self.places: dict[tuple[Func, int], tuple[Buffer, Sequence[int], int]] = {}

    def add(
        self, f: Func, component: int, buffer: Buffer, order: Sequence[int], phase: int
    ) -> None:
        self.buffers.append(buffer)
        self.places[f, component] = buffer, order, phase


def _expanded(stage: Stage) -> list[Func]:
    """A stage's Funcs, with all that the stage itself computes inlined."""

    def is_inlined(f: Func) -> bool:
        return stage.kernel.homes.get(f, f) in (None, stage)

    values: dict[Func, Expr] = {}
    expand = Rewriter(
        lambda e, args: at(values[e.func], args) if e.op is Op.READ and e.func in values else None
    )
    roots = [p for f in stage.funcs for p in producers(f)]
    for f in postorder(filter(is_inlined, roots), lambda f: filter(is_inlined, producers(f))):
        values[f] = expand(f.values[0])
    return [f.map_exprs(expand) for f in stage.funcs]


def _bodies(kernel: Kernel, machine: Machine) -> list[Body]:
    bodies: list[Body] = []
    read: set[Stage | None] = set()
    for stage in reversed(kernel.stages):
        if stage.is_sink or stage in read:  # Inlining can simplify away a stage's last reader.
            funcs = _expanded(stage)
            bodies.append(Body(stage, funcs, *_vector_shape(stage, funcs, machine)))
            read |= {kernel.homes.get(r.func) for f in funcs for r in reads_of(f)}
    return bodies[::-1]


def _vector_shape(stage: Stage, funcs: Sequence[Func], machine: Machine) -> tuple[int, int]:
    """The width of a stage's vectors, and the period of the indices along them."""
    v = stage.vector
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
    periods = {period_of(e, v) for e in everything if e.op in (Op.DIV, Op.MOD) and e.type == I32}
    period = math.lcm(*periods) if stage.can_align and v.op is Op.VAR else 1
    if 1 < period <= 4:
        return width * period, period  # Halide gives each phase a vector of its own.
    is_light = arithmetic((e for f in funcs for e in f.exprs), machine.lanes) < 3 + 4 * len(funcs)
    if stage.lead.kind is Kind.FOLD and stage.is_pure and is_light:
        width *= 4 if len(funcs) <= 2 else 2 if len(funcs) <= 6 else 1  # to hide the adds' latency
    return (math.lcm(width, period), period) if period <= 16 else (width, 1)


def _order(stage: Stage) -> tuple[int, ...]:
    """The dimensions from innermost in storage: those that the innermost loops run along."""
    v, f = stage.vector, stage.lead
    first = [v.attr] if v is not None and v.op is Op.VAR else []
    first = [0, *first] if f.attr is PACKED else first
    return tuple(sorted(range(f.rank), key=lambda d: [*first, d].index(d)))


def _step(
    kernel: Kernel,
    bodies: Sequence[Body],
    storage: _Storage,
    tasks: Mapping[Func, Expr],
    machine: Machine,
    strict: bool,
) -> Step:
    sinks = [body for body in bodies if body.stage.is_sink]
    tile = kernel.extents if machine.gpu else choose_tile(kernel, machine)
    counts = [] if machine.gpu else tile_counts(sinks, bodies, tile)
    if not machine.gpu:
        propagate(bodies, kernel, lambda body: piece(body, counts, tasks), None)
    anonymous = _Anonymiser(kernel, bodies, storage)
    nests = tuple(_nest(body, anonymous, body.stage.lead in tasks, machine) for body in bodies)

    outputs, fills = [], []
    for body in sinks:
        stage, order = body.stage, _order(body.stage)
        if stage.result is not None:
            result, sides, wholes = stage.result, iter(body.box), iter(body.whole)
            full = box_of(result.extents)
            box = tuple(e if d in result.short else next(wholes) for d, e in enumerate(full))
            argument = storage.inputs + result.position
            buffer = Buffer(stage.lead.name, stage.lead.type, box, argument, result.extents, True)
            storage.buffers.append(buffer)
            outputs.append(
                (buffer, tuple(e if d in result.short else next(sides) for d, e in enumerate(full)))
            )
        for f in stage.stored:
            for k, type in enumerate(f.types):
                buffer = Buffer(f.name, type, tuple(body.whole[d] for d in order))
                storage.add(f, k, buffer, order, kernel.phase)
                outputs.append((buffer, tuple(body.box[d] for d in order)))
                fills += [(buffer, f.values[0])] if f in tasks else []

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
    shapes = [(b.box, b.extents) for b in anonymous.inputs]
    inputs = tuple(
        Input(b.type, _constant_extents(b), shapes.index((b.box, b.extents)))
        for b in anonymous.inputs
    )
    code = Code(tuple(p.type for p in anonymous.params), inputs, nests, strict)
    names = [", ".join(f.name for f in body.funcs) for body in bodies]
    return Step(
        code, names, kernel.phase, counts, kernel.tasks, volume(ranges) * work,
        list(anonymous.params), list(anonymous.inputs), outputs, fills, tile,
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


class _Anonymiser:
    """Replaces Funcs by numbered arrays, and uniform integers by numbered parameters."""

    def __init__(self, kernel: Kernel, bodies: Sequence[Body], storage: _Storage) -> None:
        self.kernel, self.storage = kernel, storage
        self.position = {body.stage: i for i, body in enumerate(bodies)}
        self.params: dict[Expr, Expr] = {}
        self.inputs: dict[Buffer, int] = {}
        self.done: dict[Expr, Expr] = {}

    def param(self, e: Expr) -> Expr:
        if e.op is Op.CONST:
            return e
        offset = e.form[1] if e.type == I32 else 0
        base = e - offset if offset else e
        found = self.params.setdefault(base, node(Op.PARAM, e.type, (), len(self.params)))
        return found + offset if offset else found

    def range(self, ends: Range, period: int = 1) -> Range:
        low = self.param(ends[0] // period) * period
        return low, low + self.param(extent(ends) // period) * period - 1

    def __call__(self, root: Expr) -> Expr:
        for e in postorder([root], lambda e: () if e in self.done else self._operands(e)):
            if e not in self.done:
                self.done[e] = self._rewrite(e)
        return self.done[root]

    def _is_param(self, e: Expr) -> bool:
        return not e.mask & (VARYING | MEMORY) and (not e.type.is_float or e.op is Op.READ)

    def _operands(self, e: Expr) -> Sequence[Expr]:
        if self._is_param(e):
            return ()
        return [a for a in e.terms[0] if not self._is_param(a)] if e.terms else e.args

    def _rewrite(self, e: Expr) -> Expr:
        if self._is_param(e):
            return self.param(e)
        if e.terms:
            terms, constant = e.terms
            result = self.param(
                from_form(({a: n for a, n in terms.items() if self._is_param(a)}, constant))
            )
            for atom in self._operands(e):
                result += self.done[atom] * terms[atom]
            return result
        args = tuple(self.done[arg] for arg in e.args)
        if e.op is not Op.READ:
            return rebuild(e, args) if args else e
        slot: tuple
        if home := self.kernel.homes.get(e.func):
            order: Sequence[int] = _order(home)
            slot = ("stage", self.position[home], home.funcs.index(e.func) + e.attr[1])
        else:
            buffer, order, phase = self.storage.places[e.attr]
            buffer.is_kept |= buffer.argument is None and phase < self.kernel.phase
            slot = ("buffer", self.inputs.setdefault(buffer, len(self.inputs)))
        return array("", e.type, [ONE] * len(args), slot)[[args[d] for d in order]]


def _nest(body: Body, anonymous: _Anonymiser, accumulates: bool, machine: Machine) -> Nest:
    stage, lead = body.stage, body.funcs[0]
    box = tuple(
        anonymous.range(ends, body.period if var(d) is stage.vector else 1)
        for d, ends in enumerate(body.box)
    )
    values = [v for f in body.funcs for v in f.values]
    writes = tuple(
        Write(write.index, tuple(v for f in body.funcs for v in f.writes[w].values))
        for w, write in enumerate(lead.writes)
    )
    updates = [Update(body.domain, writes)] if writes else []
    if stage.margins:
        values, updates = (edge_sums if machine.gpu else edge_updates)(body, writes[0])
    layout = None
    if stage.result is not None:
        short = stage.result.short
        layout = tuple(n.attr if d in short else 0 for d, n in enumerate(stage.result.extents))
    long = [var(d) for d, ends in enumerate(stage.whole) if is_long(ends)]
    long += [
        rvar(d) for d, ends in enumerate(stage.lead.domain) if is_long(ends) and not stage.margins
    ]
    return Nest(
        lead.kind,
        lead.attr if lead.kind is Kind.FOLD else None,
        box,
        tuple(map(anonymous, values)),
        tuple(
            Update(
                tuple(map(anonymous.range, domain)),
                tuple(Write(*(tuple(map(anonymous, part)) for part in w)) for w in writes),
            )
            for domain, writes in updates
        ),
        _order(stage),
        tuple(long),
        stage.vector,
        body.width,
        lead.attr is PACKED and extent(box[0]).op is Op.CONST,
        _fills_gpu(body) if machine.gpu else _walks_columns(body),
        stage.is_sink,
        accumulates,
        layout,
    )


def _fills_gpu(body: Body) -> bool:
    """Whether a stage has so many points that each thread should do a strip of them."""
    long = list(filter(is_long, body.stage.whole))
    return len(long) > 1 and nominal_volume(long[:2]) > 1 << 19


def _walks_columns(body: Body) -> bool:
    """Whether a stage reads so many rows that only narrow strips of them stay cached."""
    stage, order = body.stage, _order(body.stage)
    if stage.is_sink or not stage.is_pure or len(order) < 2 or stage.vector is not var(order[0]):
        return False
    down, homes = var(order[1]).mask, stage.kernel.homes
    reads = [read for f in body.funcs for read in reads_of(f) if read.mask & down]
    rows = {(read.func, i) for read in reads for i in read.args if i.mask & down}
    count = sum(nominal_volume(stage.lead.domain) if i.mask & DOMAIN_VARS else 1 for _, i in rows)
    is_reused = count >= max(_L1_ROWS, 4 * len({f for f, _ in rows}))
    return is_reused and all(homes.get(read.func) for read in reads)
