"""A stage as code with no names and no sizes, and where in memory each Func is."""

import math
from collections.abc import Sequence

from ..ir.expr import DOMAIN_VARS, MEMORY, ONE, TRUE, VARYING, Expr, node, rvar, var
from ..ir.func import Func, Kind, Range, Write, array, extent, state
from ..ir.nominal import is_long, nominal_volume
from ..ir.simplify import from_form, maximum, rebuild
from ..ir.types import F32, I32, Op
from ..ir.walk import postorder, reads_of, replace_state
from .costs import Machine
from .edges import edge_sums, edge_updates
from .packs import PACKED, needless_clamp
from .plan import Buffer, Nest, Update
from .scatters import is_wide
from .stages import Kernel, Stage, points
from .support import guard_of
from .tiles import Body

_L1_ROWS = 24  # rows of a tile that fit the first-level cache


class Storage:
    def __init__(self, inputs: int) -> None:
        self.inputs = inputs
        self.buffers: list[Buffer] = []
        self.places: dict[tuple[Func, int], tuple[Buffer, Sequence[int], int]] = {}

    def add(
        self, f: Func, component: int, buffer: Buffer, order: Sequence[int], phase: int
    ) -> None:
        self.buffers.append(buffer)
        self.places[f, component] = buffer, order, phase


def storage_order(stage: Stage) -> tuple[int, ...]:
    """The dimensions from innermost in storage: those that the innermost loops run along."""
    v, f = stage.vector, stage.lead
    first = [v.attr] if v is not None and v.op is Op.VAR else []
    first = [0, *first] if f.attr is PACKED else first
    order = sorted(range(f.rank), key=lambda d: [*first, d].index(d))
    rows = [d for d in order[1:] if f.is_pure(d) and is_wide(stage.whole[d])][-1:]
    if f.kind is Kind.FOLD and f.scatters and not (stage.margins or stage.is_sink):
        # All that a row of pixels adds to lies together, and so cannot alias in the cache.
        order.sort(key=lambda d: d in rows)
    return tuple(order)


class Anonymiser:
    """Replaces Funcs by numbered arrays, and uniform values by numbered parameters."""

    def __init__(self, kernel: Kernel, bodies: Sequence[Body], storage: Storage) -> None:
        self.kernel, self.storage = kernel, storage
        self.position = {body.stage: i for i, body in enumerate(bodies)}
        self.params: dict[Expr, Expr] = {}
        self.inputs: dict[Buffer, int] = {}
        self.done: dict[Expr, Expr] = {}

    def param(self, e: Expr) -> Expr:
        if e.op is Op.CONST:
            return e
        if e.type.is_float and e.type.bits == 16:  # C and Halide pass one in different registers.
            return node(Op.CAST, e.type, (self.param(node(Op.CAST, F32, (e,))),))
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
        """The driver works out all that it can, so that a size and a kernel see the same bits."""
        return not e.mask & (VARYING | MEMORY)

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
        if e.type == I32 and (parts := needless_clamp(e)):
            return node(Op.PROMISE, I32, tuple(map(self, parts)))
        args = tuple(self.done[arg] for arg in e.args)
        if e.op is not Op.READ:
            return rebuild(e, args) if args else e
        slot: tuple
        if home := self.kernel.homes.get(e.func):
            order: Sequence[int] = storage_order(home)
            slot = ("stage", self.position[home], home.funcs.index(e.func) + e.attr[1])
        else:
            buffer, order, phase = self.storage.places[e.attr]
            buffer.is_kept |= buffer.argument is None and phase < self.kernel.phase
            slot = ("buffer", self.inputs.setdefault(buffer, len(self.inputs)))
        return array("", e.type, [ONE] * len(args), slot)[[args[d] for d in order]]


def row_lengths(bodies: Sequence[Body]) -> list[Expr | None]:
    """The room for a row of each stage. Stages that agree on it share their address arithmetic."""
    rows: dict[Stage, tuple[int, Expr]] = {}
    longest: dict[int, Expr] = {}
    for body in bodies:
        stage, order = body.stage, storage_order(body.stage)[bool(_pack(body)) :]
        is_held = not stage.is_sink and body.reader is None
        if is_held and len(order) > 1 and is_long(stage.whole[order[0]]):
            size = round(math.log2(points([stage.tile[order[0]]])))
            rows[stage] = size, node(Op.OPAQUE, I32, (extent(body.box[order[0]]),))
            longest[size] = maximum(longest.get(size, ONE), rows[stage][1])
    # Rows start on cache lines, and a power of two apart they would evict each other.
    room = {size: (length + 15) // 32 * 32 + 16 for size, length in longest.items()}
    return [room[rows[b.stage][0]] if b.stage in rows else None for b in bodies]


def nest_of(
    body: Body, row: Expr | None, anonymous: Anonymiser, accumulates: bool, machine: Machine
) -> Nest:
    stage, lead = body.stage, body.funcs[0]
    funcs = [_as_component(f, k) for k, f in enumerate(body.funcs)]
    box = tuple(
        anonymous.range(ends, body.period if var(d) is stage.vector else 1)
        for d, ends in enumerate(body.box)
    )
    values = [v for f in funcs for v in f.values]
    writes = tuple(
        Write(write.index, tuple(v for f in funcs for v in f.writes[w].values))
        for w, write in enumerate(lead.writes)
    )
    updates = (
        [Update(body.domain, writes, TRUE if machine.gpu else guard_of(body))] if writes else []
    )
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
                anonymous(guard),
            )
            for domain, writes, guard in updates
        ),
        storage_order(stage),
        tuple(long),
        stage.vector,
        body.width,
        None if row is None else anonymous.param(row // 16) * 16,
        body.block,
        _pack(body),
        body.lanes,
        _fills_gpu(body) if machine.gpu else body.in_strips or walks_columns(body),
        stage.is_sink,
        body.in_place,
        accumulates,
        layout,
        None if body.reader is None else anonymous.position[body.reader.stage],
    )


def _as_component(f: Func, k: int) -> Func:
    """Scans that share a loop are the components of one state."""
    is_moved = k and f.kind is Kind.SCAN
    return f.map_exprs(replace_state(lambda _, at: state(f.type, at, k))) if is_moved else f


def _pack(body: Body) -> int:
    stage, v = body.stage, body.stage.vector
    is_across = v is not None and v.op is Op.VAR and not is_long(stage.whole[v.attr])
    if not (stage.lead.attr is PACKED or (is_across and stage.lead.scatters and body.width > 1)):
        return 0
    low, high = body.whole[storage_order(stage)[0]]
    return high.attr + 1 if low.equals(0) and high.op is Op.CONST else 0


def _fills_gpu(body: Body) -> bool:
    """Whether a stage has so many points that each thread should do a strip of them."""
    long = list(filter(is_long, body.stage.whole))
    return len(long) > 1 and nominal_volume(long[:2]) > 1 << 19


def walks_columns(body: Body) -> bool:
    """Whether a stage reads so many rows that only narrow strips of them stay cached."""
    stage, order = body.stage, storage_order(body.stage)
    if stage.is_sink or not stage.is_pure or len(order) < 2 or stage.vector is not var(order[0]):
        return False
    down, homes = var(order[1]).mask, stage.kernel.homes
    reads = [read for f in body.funcs for read in reads_of(f) if read.mask & down]
    rows = {(read.func, i) for read in reads for i in read.args if i.mask & down}
    count = sum(nominal_volume(stage.lead.domain) if i.mask & DOMAIN_VARS else 1 for _, i in rows)
    is_reused = count >= max(_L1_ROWS, 4 * len({f for f, _ in rows}))
    return is_reused and all(homes.get(read.func) for read in reads)
