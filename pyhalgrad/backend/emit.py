"""A kernel's code as a scheduled Halide pipeline."""

from collections.abc import Iterable, Sequence
from typing import Any

import halide as hl

from ..ir.expr import VARYING, Expr, rvar, var
from ..ir.func import Box, Kind, Range, Write, extent, identity
from ..ir.types import F32, Op
from ..ir.walk import postorder, reads_in
from ..schedule.plan import Code, Nest, Update
from .constants import as_expr, halide_type
from .expressions import Translator, pick

_UNROLLED_STEPS = 12
_PLAIN = {Op.VAR, Op.RVAR, Op.ADD, Op.MIN, Op.MAX, Op.SELECT, Op.LE, Op.EQ, Op.OR, Op.AND}
_CHAINS = 4  # updates that must be independent, to hide the wait from a store to its next load
_STRIP = 32  # elements


def emit(code: Code) -> hl.Pipeline:
    """Its scalar inputs are named p0, p1, ... and its buffers in0, in1, ..."""
    return hl.Pipeline(Emitter(code).run())


def _element(call: Any, count: int, k: int) -> hl.Expr:
    return as_expr(call if count == 1 else call[k])


class Emitter:
    def __init__(self, code: Code) -> None:
        self.code = code
        self.params = [hl.Param(halide_type(t), f"p{i}") for i, t in enumerate(code.params)]
        self.inputs = [
            hl.ImageParam(halide_type(type), len(extents), f"in{i}")
            for i, (type, extents, _) in enumerate(code.inputs)
        ]
        self.stages = [hl.Func(f"s{i}") for i in range(len(code.nests))]
        self.vars = [hl.Var(f"x{d}") for d in range(max(len(n.box) for n in code.nests))]
        self.outer, self.lane = hl.Var("outer"), hl.Var("lane")

    def run(self) -> list[hl.Func]:
        for f, nest in zip(self.stages, self.code.nests, strict=True):
            self.nest(f, nest)
        return [f for f, nest in zip(self.stages, self.code.nests, strict=True) if nest.is_sink]

    def nest(self, f: hl.Func, nest: Nest) -> None:
        is_reduction = nest.kind is Kind.FOLD and all(
            i is var(d) for write in nest.updates[0].writes for d, i in enumerate(write.index)
        )
        if nest.is_view:
            return self.view(f, nest)
        if nest.layout is not None:
            self.result(f, nest, nest.layout)
        elif nest.kind is Kind.MAP:
            self.map(f, nest, list(map(self.translator(nest), nest.values)))
        elif is_reduction and nest.vector is not None and nest.vector.op is Op.RVAR:
            self.across_lanes(f, nest, nest.vector)
        elif is_reduction:
            self.reduction(f, nest)
        else:
            self.in_place(f, nest)
        self.store(f, nest)

    def store(self, f: hl.Func, nest: Nest) -> None:
        translate = self.translator(nest)
        for v, ends in zip(self.vars, nest.box, strict=False):
            f.bound(v, translate(ends[0]), translate(extent(ends)))
        f.compute_root()
        if nest.row is not None:
            f.bound_storage(self.vars[nest.order[bool(nest.pack)]], translate(nest.row))

    def place(self, nest: Nest, index: Sequence[Any] | None = None) -> tuple[Any, ...]:
        """An index in storage order; by default the pure variables."""
        return tuple((index or self.vars)[d] for d in nest.order)

    def inside(self, index: Expr, value: hl.Expr, ends: Range) -> hl.Expr:
        return _bounded(index, value, map(self.translator(self.code.nests[0]), ends))

    def target(self, options: Sequence[Expr], step: Any, translate: Translator, ends: Range) -> Any:
        """Where an update's writes go. That is in no condition, so a promise can stay one."""
        places = [translate(i.args[0] if i.op is Op.PROMISE else i) for i in options]
        index = pick(step, places, True)
        is_seen = len(set(options)) == 1 and _is_plain(options[0])
        return index if is_seen else hl.unsafe_promise_clamped(index, *map(translate, ends))

    def translator(
        self, nest: Nest, names: dict[Expr, Any] | None = None, own: Any = None
    ) -> Translator:
        def read(e: Expr, index: list[hl.Expr]) -> hl.Expr:
            if e.op is Op.SELF:
                index = list(map(self.inside, e.args, index, nest.box))
                return _element(own[self.place(nest, index)], len(nest.values), e.attr)
            kind, i, *k = e.func.attr
            if kind == "buffer":
                dims = map(self.inputs[i].dim, range(len(index)))
                ranges = ((dim.min(), dim.max()) for dim in dims)
                return self.inputs[i][tuple(map(_bounded, e.args, index, ranges))]
            source = self.code.nests[i]
            index = list(map(self.inside, e.args, index, self.place(source, source.box)))
            return _element(self.stages[i][tuple(index)], len(source.values), k[0])

        known = {var(d): v for d, v in enumerate(self.vars)} | (names or {})
        translate = Translator(known, self.params, read, nest.vector)
        is_by_pixel = nest.kind is Kind.MAP and nest.vector not in nest.long
        translate.has_no_conditions = is_by_pixel and nest.pack > 0
        return translate

    def domain(self, nest: Nest, box: Box, first: Sequence[int] = ()) -> list[hl.RVar]:
        translate = self.translator(nest)
        ranges = [(translate(ends[0]), translate(extent(ends))) for ends in box]
        r = hl.RDom([(0, n) for n in first] + ranges or [(0, 1)], "r")
        self.last_domain = r
        return [r[d] for d in range(len(first) + len(box))]

    def vectorise(self, f: hl.Func, nest: Nest, inside: Sequence[hl.Var] = ()) -> Any:
        """Schedule a pure definition, and give its innermost serial loop."""
        if nest.vector is None or nest.vector.op is not Op.VAR or nest.width == 1:
            return self.vars[nest.order[0]] if nest.order else hl.Var.outermost()
        v = self.vars[nest.vector.attr]
        rest = [self.vars[d] for d in nest.order if d != nest.vector.attr]
        if nest.pack and nest.vector is not var(nest.order[0]):
            inside = [rest.pop(0)]
            f.unroll(inside[0])
        f.split(v, self.outer, self.lane, nest.width, hl.TailStrategy.ShiftInwards)
        if nest.rows > 1:
            inside = [hl.Var("row")]
            f.split(rest[0], rest[0], inside[0], nest.rows, hl.TailStrategy.ShiftInwards)
            f.unroll(inside[0])
        if nest.in_strips:
            rest.insert(1, hl.Var("strip"))
            f.split(
                self.outer,
                rest[1],
                self.outer,
                max(_STRIP // nest.width, 1),
                hl.TailStrategy.GuardWithIf,
            )
        f.reorder(self.lane, *inside, self.outer, *rest).vectorize(self.lane)
        f.never_partition_all().partition(self.outer, hl.Partition.Auto)
        return self.outer

    def result(self, f: hl.Func, nest: Nest, layout: Sequence[int]) -> None:
        """A caller's array: the channels of each vector of pixels are stored together."""
        short = {d: hl.Var(f"c{d}") for d, count in enumerate(layout) if count}
        position, step = hl.i32(0), 1
        for d, c in short.items():
            position, step = position + c * step, step * layout[d]
        translate, long = self.translator(nest), iter(self.vars)
        values = [translate(v) for v in nest.values]
        args = tuple(short[d] if d in short else next(long) for d in range(len(layout)))
        if len(values) > 1:
            pixel = hl.Func(f"{f.name()}_pixel")
            pixel[self.place(nest)] = tuple(values)
            values = [pixel[self.place(nest)][k] for k in range(len(values))]
        f[args] = pick(position, values)
        for d, c in short.items():
            f.bound(c, 0, layout[d]).unroll(c)
        if short and nest.order:
            f.reorder(*short.values(), *self.place(nest))
        level = self.vectorise(f, nest, list(short.values()))
        if len(values) > 1:
            self.in_registers(pixel, f, level, nest)

    def in_registers(self, inner: hl.Func, f: hl.Func, level: Any, nest: Nest) -> None:
        inner.compute_at(f, level).never_partition_all()
        if level is self.outer and nest.vector is not None:
            v = self.vars[nest.vector.attr]
            inner.bound_extent(v, nest.width).vectorize(v).store_in(hl.MemoryType.Register)

    def combine(
        self, f: hl.Func, at: tuple[Any, ...], op: Op | None, values: Sequence[hl.Expr]
    ) -> None:
        join = {Op.ADD: hl.Expr.__add__, Op.MIN: hl.min, Op.MAX: hl.max}[op or Op.ADD]
        old = [_element(f[at], len(values), k) for k in range(len(values))]
        f[at] = tuple(join(a, hl.cast(a.type(), b)) for a, b in zip(old, values, strict=True))

    def accumulator_type(self, nest: Nest, value: Expr) -> hl.Type:
        """Float32 loses digits over a sum as long as the image; a tile's share is short enough."""
        is_long = not nest.accumulates and any(v.op is Op.RVAR for v in nest.long)
        return (
            hl.Float(64)
            if is_long and value.type == F32 and nest.op is Op.ADD
            else halide_type(value.type)
        )

    def finish(self, f: hl.Func, nest: Nest, values: Sequence[hl.Expr]) -> Any:
        """Define `f` as `values`, or add them to what it holds, and give the stage that does so."""
        at, types = self.place(nest), [halide_type(v.type) for v in nest.values]
        if not nest.accumulates:
            f[at] = tuple(map(hl.cast, types, values))
            return f
        f[at] = tuple(map(hl.undef, types))
        self.combine(f, at, nest.op, values)
        return f.update().never_partition_all()

    def restrict(self, nest: Nest, r: Sequence[hl.RVar], write: Write) -> Write:
        """Vectors cannot skip steps lane by lane, so a guard stays in the value."""
        return write

    def reduction(self, f: hl.Func, nest: Nest) -> None:
        [(box, [write])], at = nest.updates, self.place(nest)
        r = self.domain(nest, box)
        terms = self.restrict(nest, r, write)
        translate = self.translator(nest, {rvar(d): v for d, v in enumerate(r)})
        total = hl.Func(f"{f.name()}_total")
        total[at] = tuple(
            hl.cast(self.accumulator_type(nest, v), translate(v)) for v in nest.values
        )
        self.combine(total, at, nest.op, [_using(translate(v), r) for v in terms.values])
        self.finish(
            f, nest, [_element(total[at], len(nest.values), k) for k in range(len(nest.values))]
        )
        level = self.vectorise(f, nest)
        self.in_registers(total, f, level, nest)
        update = total.update().never_partition_all()
        if level is self.outer and nest.vector is not None:
            v = self.vars[nest.vector.attr]
            update.reorder(v, *r).vectorize(v)
        if (
            terms is write
            and extent(box[0]).op is Op.CONST
            and 0 < extent(box[0]).attr <= _UNROLLED_STEPS
        ):
            update.unroll(r[0])

    def across_lanes(self, f: hl.Func, nest: Nest, v: Expr) -> None:
        """Each lane sums its own share of the domain, and the lanes are added up at the end."""
        [(box, [write])], at, width = nest.updates, self.place(nest), nest.width
        low, high = box[v.attr]
        vectors = (low * 0, (high - low) // width)
        r = self.domain(nest, (vectors, *(ends for d, ends in enumerate(box) if d != v.attr)))
        first, last = self.translator(nest)(low), self.translator(nest)(high)
        start = first + r[0] * width
        position = hl.min(hl.likely(start), last - width + 1) + self.lane
        others = iter(r[1:])
        names = {rvar(d): position if d == v.attr else next(others) for d in range(len(box))}
        translate = self.translator(nest, names)
        assert nest.op is not None
        blanks = [translate(identity(nest.op, value.type)) for value in nest.values]
        types = [self.accumulator_type(nest, value) for value in nest.values]
        lanes, total = hl.Func(f"{f.name()}_lanes"), hl.Func(f"{f.name()}_total")
        lanes[(self.lane, *at)] = tuple(map(hl.cast, types, blanks))
        # The last vector overlaps the one before it, whose elements must not count twice.
        fresh = [
            hl.select(position >= start, hl.likely(translate(value)), blank)
            for value, blank in zip(write.values, blanks, strict=True)
        ]
        self.combine(lanes, (self.lane, *at), nest.op, fresh)
        lane, count = hl.RDom([(0, width)], "lane"), len(types)
        total[at] = tuple(hl.cast(t, translate(s)) for t, s in zip(types, nest.values, strict=True))
        self.combine(
            total, at, nest.op, [_element(lanes[(lane.x, *at)], count, k) for k in range(count)]
        )
        self.finish(f, nest, [_element(total[at], count, k) for k in range(count)])
        level = at[0] if at else hl.Var.outermost()
        for inner in (lanes, total):
            inner.compute_at(f, level)
        lanes.bound(self.lane, 0, width).vectorize(self.lane).store_in(hl.MemoryType.Register)
        lanes.update().reorder(self.lane, *r).vectorize(self.lane).never_partition(r[1:])

    def map(self, f: hl.Func, nest: Nest, values: Sequence[hl.Expr]) -> None:
        """LLVM finds what values have in common only if all are computed before any is stored."""
        at, pixel = self.place(nest), hl.Func(f"{f.name()}_pixel")
        is_staged = nest.width > 1 and nest.vector is var(nest.order[0])
        is_staged = is_staged and (nest.rows > 1 or _have_work_in_common(nest.values))
        if is_staged:
            pixel[at] = tuple(values)
            values = [_element(pixel[at], len(values), k) for k in range(len(values))]
        f[at] = tuple(map(_unbounded, values))
        self.start(f, nest)
        if is_staged:
            self.in_registers(pixel, f, self.outer, nest)
            if nest.rows > 1:
                pixel.bound_extent(at[1], nest.rows).unroll(at[1])

    def view(self, f: hl.Func, nest: Nest) -> None:
        places = [value.func.attr[1:] for value in nest.values]
        for i in dict.fromkeys(i for i, _ in places):
            source = self.code.nests[i]
            own = [places.index((i, k)) for k in range(len(source.values))]
            target = nest._replace(order=source.order, values=source.values)
            for domain, [(index, values)] in nest.updates:
                write = Write(index, tuple(values[k] for k in own))
                self.update(self.stages[i], target, Update(domain, (write,)))
        f[self.place(nest)] = tuple(map(self.translator(nest), nest.values))

    def in_place(self, f: hl.Func, nest: Nest) -> None:
        """Starting values, and then the updates of a scatter, a scan or a loop."""
        translate = self.translator(nest)
        starts = [
            hl.undef(halide_type(v.type)) if nest.accumulates else translate(v) for v in nest.values
        ]
        f[self.place(nest)] = tuple(starts)
        if not nest.accumulates:
            self.start(f, nest)
        for update in nest.updates:
            self.update(f, nest, update)

    def start(self, f: hl.Func, nest: Nest) -> None:
        if nest.width > 1:
            self.vectorise(f, nest)
        elif nest.order and (var(nest.order[0]) in nest.long or nest.updates):
            f.vectorize(self.vars[nest.order[0]], 8, hl.TailStrategy.GuardWithIf)

    def update(self, f: hl.Func, nest: Nest, update: Update) -> None:
        """Several writes for each step become one more, innermost, loop."""
        count = len(update.writes)
        r = self.domain(nest, update.domain, [count])
        translate = self.translator(nest, {rvar(d): v for d, v in enumerate(r[1:])}, f)
        if nest.kind is Kind.FOLD:
            translate.vector = None
        index = [
            self.vars[d]
            if set(options) == {var(d)}
            else self.target(options, r[0], translate, nest.box[d])
            for d, options in enumerate(zip(*(w.index for w in update.writes), strict=True))
        ]
        values = [
            _using(pick(r[0], list(map(translate, options))), r)
            for options in zip(*(w.values for w in update.writes), strict=True)
        ]
        if nest.kind is Kind.FOLD:
            self.combine(f, self.place(nest, index), nest.op, values)
        else:
            at = self.place(nest, index)
            f[at] = _all_at_once(f[at], values)
        self.update_loops(f.update(f.num_update_definitions() - 1), nest, update, r)

    def update_loops(self, stage: Any, nest: Nest, update: Update, r: Sequence[hl.RVar]) -> None:
        pure = [d for d in nest.order if all(w.index[d] is var(d) for w in update.writes)]
        # Independent points go inside the domain's loops, where they hide each other's latency.
        inside = [d for d in pure if var(d) is nest.vector or var(d) not in nest.long]
        if nest.accumulates:
            inside = [d for d in inside if d != len(nest.box) - 1]
        outside = [self.vars[d] for d in pure if d not in inside]
        loops = [self.vars[d] for d in inside]
        for d in inside:
            count = extent(nest.box[d])
            if var(d) is not nest.vector and count.op is Op.CONST and count.attr <= _CHAINS:
                stage.unroll(self.vars[d])
        steps = list(r[1:])
        is_waiting = len(update.writes) <= _CHAINS and len(inside) < 2
        if outside and is_waiting and nest.vector not in nest.long:
            loops.append(hl.Var("chain"))
            stage.split(outside[0], outside[0], loops[-1], 2 * _CHAINS, hl.TailStrategy.GuardWithIf)
            steps.insert(1, outside.pop(0))  # Cells take their pixels a whole row at a time.
        if len(pure) + len(r) > 1:
            stage.reorder(r[0], *loops, *steps, *outside)
        stage.unroll(r[0]).never_partition_all()
        if nest.vector is not None and nest.vector.attr in pure:
            if nest.vector not in nest.long:
                stage.vectorize(self.vars[nest.vector.attr], nest.width, hl.TailStrategy.RoundUp)
            elif nest.kind is not Kind.FOLD or nest.width == 1:
                stage.vectorize(self.vars[nest.vector.attr], 8, hl.TailStrategy.GuardWithIf)


def _all_at_once(old: Any, values: Sequence[hl.Expr]) -> tuple[hl.Expr, ...]:
    """A Tuple's new values, such that all are computed before any is stored.

    Halide 21 misses a read of the Tuple that lies inside a call, such as cos or any strict
    operation. So each value also reads the next element, in a branch that only LLVM sees is dead.
    """
    if len(values) == 1:
        return tuple(values)
    never = hl.reinterpret(hl.Float(32), hl.u32(0)) > 0
    others = (_element(old, len(values), (k + 1) % len(values)) for k in range(len(values)))
    return tuple(
        hl.select(never, hl.cast(value.type(), other), value)
        for value, other in zip(values, others, strict=True)
    )


def _bounded(index: Expr, value: hl.Expr, ends: Iterable[hl.Expr]) -> hl.Expr:
    """Tell Halide that an index stays in the box made for it, where it may not see so itself."""
    is_seen = index.op is Op.PROMISE or _is_plain(index)
    return value if is_seen else hl.clamp(value, *ends)


def _is_plain(index: Expr) -> bool:
    """Whether an index has only sums, limits, selections and constant multiples and parts."""
    found = postorder([index], lambda e: e.args if e.mask & VARYING else ())
    return all(
        e.op in _PLAIN or (e.op in (Op.MUL, Op.DIV, Op.MOD) and e.args[1].op is Op.CONST)
        for e in found
        if e.mask & VARYING
    )


def _have_work_in_common(values: Sequence[Expr]) -> bool:
    reads = [read for value in values for read in reads_in([value]) if read.args]
    return len(set(reads)) < len(reads)


def _unbounded(value: hl.Expr) -> hl.Expr:
    """Halide clamps a stored index again wherever it is used, if it can see the index's bounds."""
    is_index = value.type() == hl.Int(32)
    return hl.reinterpret(hl.Int(32), hl.reinterpret(hl.Float(32), value)) if is_index else value


def _using(value: hl.Expr, r: Sequence[hl.RVar]) -> hl.Expr:
    """Halide finds an update's domain in its expressions, so they must mention it."""
    return hl.select(hl.Expr(r[0]) == r[0], value, hl.cast(value.type(), 0))
