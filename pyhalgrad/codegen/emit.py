"""A stage's code as a scheduled Halide pipeline."""

from collections.abc import Sequence
from typing import Any

import halide as hl

from ..frontend.constants import halide_type
from ..ir.expr import TRUE, Expr, rvar, var
from ..ir.func import Box, Kind, Range, Write, extent, identity
from ..ir.types import Op
from ..passes.drift import RUN
from ..schedule.plan import Code, Nest, Update
from .expressions import FUNCTIONS, pick
from .idioms import element, unbounded
from .prefetch import with_prefetches
from .registers import terms_of, values_of
from .scope import Scope
from .sums import all_at_once, fold_up

_UNROLLED_STEPS = 12
_CHAINS = 4  # updates that must be independent, to hide the wait from a store to its next load
_STRIP = 32  # elements


def emit(code: Code) -> hl.Pipeline:
    return hl.Pipeline(Emitter(code).run())


class Emitter(Scope):
    def run(self) -> list[hl.Func]:
        for f, nest in zip(self.stages, self.code.nests, strict=True):
            self.nest(f, nest)
        return [f for f, nest in zip(self.stages, self.code.nests, strict=True) if nest.is_stored]

    def nest(self, f: hl.Func, nest: Nest) -> None:
        is_reduction = nest.kind is Kind.FOLD and all(
            i is var(d) for write in nest.updates[0].writes for d, i in enumerate(write.index)
        )
        # Vectors of any length, as a patch's are, cannot be held in registers.
        is_reduction = is_reduction and bool(nest.updates[0].domain)
        nest = _in_float32(nest) if is_reduction else nest
        if nest.layout is not None:
            self.result(f, nest, nest.layout)
        elif nest.kind is Kind.MAP:
            self.map(f, nest)
        elif is_reduction and nest.vectors.along is not None and nest.vectors.along.op is Op.RVAR:
            self.across_lanes(f, nest, nest.vectors.along)
        elif is_reduction:
            self.reduction(f, nest)
        else:
            self.in_place(f, nest)
        if nest.is_stored:
            self.store(f, nest)

    def store(self, f: hl.Func, nest: Nest) -> None:
        translate = self.translator(nest)
        for v, ends in zip(self.vars, nest.box, strict=False):
            f.bound(v, translate(ends[0]), translate(extent(ends)))
        f.compute_root()

    def domain(self, nest: Nest, box: Box, first: Sequence[int] = ()) -> list[hl.RVar]:
        translate = self.translator(nest)
        ranges = [(translate(ends[0]), translate(extent(ends))) for ends in box]
        r = hl.RDom([(0, n) for n in first] + ranges or [(0, 1)], "r")
        self.last_domain = r
        return [r[d] for d in range(len(first) + len(box))]

    def reduction_domain(self, nest: Nest, box: Box) -> tuple[list[hl.RVar], hl.RVar | None]:
        """The variables of a reduction's steps, and for a long float32 sum `fold_up`'s `part`."""
        if not nest.sets_aside:
            return self.domain(nest, box), None
        part, *r = self.domain(nest, box, [2])
        translate, count, is_first = self.translator(nest), hl.u32(0), hl.cast(hl.Bool(), 1)
        for d, (ends, step) in reversed(list(enumerate(zip(box, r, strict=True)))):
            if d == 0 and _is_unrolled(ends):
                is_first = step == translate(ends[0])
            else:
                count = count * hl.u32(translate(extent(ends))) + hl.u32(step - translate(ends[0]))
        run = RUN // 8 if _is_unrolled(box[0]) else RUN
        self.last_domain.where((part == 1) | (is_first & ((count + 1) % run == 0)))
        return r, part

    def vectorise(self, f: hl.Func, nest: Nest, inside: Sequence[hl.Var] = ()) -> Any:
        """Schedule a pure definition, and give its innermost serial loop."""
        if (
            nest.vectors.along is None
            or nest.vectors.along.op is not Op.VAR
            or nest.vectors.width == 1
        ):
            return self.vars[nest.order[0]] if nest.order else hl.Var.outermost()
        v = self.vars[nest.vectors.along.attr]
        rest = [self.vars[d] for d in nest.order if d != nest.vectors.along.attr]
        if nest.vectors.channels or (nest.pack and nest.vectors.along is not var(nest.order[0])):
            inside = [rest.pop(0)]
            f.unroll(inside[0])
        f.split(v, self.outer, self.lane, nest.vectors.width, hl.TailStrategy.ShiftInwards)
        for d, size in nest.vectors.blocks:
            inside = [*inside, hl.Var(f"neighbour{d}")]
            f.split(self.vars[d], self.vars[d], inside[-1], size, hl.TailStrategy.ShiftInwards)
            f.unroll(inside[-1])
        if nest.vectors.in_strips:
            rest.insert(1, hl.Var("strip"))
            f.split(
                self.outer,
                rest[1],
                self.outer,
                max(_STRIP // nest.vectors.width, 1),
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
        long = iter(self.vars)
        args = tuple(short[d] if d in short else next(long) for d in range(len(layout)))
        values, pixel = self.values(f, nest), hl.Func(f"{f.name()}_pixel")
        is_staged = nest.vectors.width == 1 and len(values) > 1  # Vectors are in registers already.
        if is_staged:
            pixel[self.place(nest)] = tuple(values)
            values = [pixel[self.place(nest)][k] for k in range(len(values))]
        f[args] = pick(position, values)
        for d, c in short.items():
            f.bound(c, 0, layout[d]).unroll(c)
        if short and nest.order:
            f.reorder(*short.values(), *self.place(nest))
        level = self.vectorise(f, nest, list(short.values()))
        if is_staged:
            self.in_registers(pixel, f, level, nest)

    def in_registers(self, inner: hl.Func, f: hl.Func, level: Any, nest: Nest) -> None:
        inner.compute_at(f, level).never_partition_all()
        if level is self.outer and nest.vectors.along is not None:
            v = self.vars[nest.vectors.along.attr]
            inner.bound_extent(v, nest.vectors.width).vectorize(v).store_in(hl.MemoryType.Register)

    def unroll_block(self, nest: Nest, total: hl.Func) -> list[hl.Var]:
        """The variables along which a sum holds neighbours in registers."""
        for d, size in nest.vectors.blocks:
            total.bound_extent(self.vars[d], size).unroll(self.vars[d]).update().unroll(
                self.vars[d]
            )
        return [self.vars[d] for d, _ in nest.vectors.blocks]

    def combine(
        self, f: hl.Func, at: tuple[Any, ...], op: Op | None, values: Sequence[hl.Expr]
    ) -> None:
        join = FUNCTIONS[op or Op.ADD]
        old = [element(f[at], len(values), k) for k in range(len(values))]
        f[at] = tuple(join(a, hl.cast(a.type(), b)) for a, b in zip(old, values, strict=True))

    def finish(self, f: hl.Func, nest: Nest, values: Sequence[hl.Expr]) -> Any:
        """Define `f` as `values`, or add them to what it holds, and give the stage that does so."""
        at, types = self.place(nest), [halide_type(v.type) for v in nest.values]
        if not nest.accumulates:
            f[at] = with_prefetches(self, f, nest, list(map(hl.cast, types, values)))
            return f
        f[at] = tuple(map(hl.undef, types))
        self.combine(f, at, nest.op, values)
        return f.update().never_partition_all()

    def restrict(self, nest: Nest, r: Sequence[hl.RVar], write: Write) -> Write:
        """Vectors cannot skip steps lane by lane, so a guard stays in the value."""
        return write

    def reduction(self, f: hl.Func, nest: Nest) -> None:
        [(box, [write], guard)], at = nest.updates, self.place(nest)
        r, part = self.reduction_domain(nest, box)
        terms = self.restrict(nest, r, write)
        translate = self.translator(nest, {rvar(d): v for d, v in enumerate(r)})
        total = hl.Func(f"{f.name()}_total")
        if guard is not TRUE:
            self.last_domain.where(translate(guard))
        is_vector = nest.vectors.width > 1 and nest.vectors.along is not None
        added = terms_of(self, f, total, nest, r) if is_vector else map(translate, terms.values)
        starts, terms_added = list(map(translate, nest.values)), [_using(v, r) for v in added]
        self.finish(f, nest, fold_up(total, at, nest.op, starts, terms_added, part))
        level = self.vectorise(f, nest) if nest.is_stored or not is_vector else self.outer
        self.in_registers(total, self.host(f, nest), level, nest)
        for v in () if nest.is_stored else at[1:]:
            total.bound_extent(v, 1)
        update = total.update().never_partition_all()
        if level is self.outer and nest.vectors.along is not None:
            v = self.vars[nest.vectors.along.attr]
            block = self.unroll_block(nest, total)
            update.reorder(v, *block, *_with(part, r)).vectorize(v)
        if terms is write and not guard.mask & rvar(0).mask and _is_unrolled(box[0]):
            update.unroll(r[0])

    def across_lanes(self, f: hl.Func, nest: Nest, v: Expr) -> None:
        """Each lane sums its own share of the domain, and the lanes are added up at the end."""
        [(box, [write], _)], at, width = nest.updates, self.place(nest), nest.vectors.width
        low, high = box[v.attr]
        vectors = (low * 0, (high - low) // width)
        steps = (vectors, *(ends for d, ends in enumerate(box) if d != v.attr))
        r, part = self.reduction_domain(nest, steps)
        first, last = self.translator(nest)(low), self.translator(nest)(high)
        start = first + r[0] * width
        position = hl.min(hl.likely(start), last - width + 1) + self.lane
        others = iter(r[1:])
        names = {rvar(d): position if d == v.attr else next(others) for d in range(len(box))}
        for d, _ in nest.vectors.blocks:  # The last block repeats the last point.
            names[var(d)] = hl.min(self.vars[d], self.translator(nest)(nest.box[d][1]))
        translate = self.translator(nest, names)
        assert nest.op is not None
        blanks = [translate(identity(nest.op, value.type)) for value in write.values]
        lanes, total = hl.Func(f"{f.name()}_lanes"), hl.Func(f"{f.name()}_total")
        # The last vector overlaps the one before it, whose elements must not count twice.
        fresh = [
            hl.select(position >= start, hl.likely(translate(value)), blank)
            for value, blank in zip(write.values, blanks, strict=True)
        ]
        lane, count = hl.RDom([(0, width)], "lane"), len(blanks)
        shares = fold_up(lanes, (self.lane, *at), nest.op, blanks, fresh, part, (lane.x, *at))
        total[at] = tuple(map(translate, nest.values))
        self.combine(total, at, nest.op, shares)
        stage = self.finish(f, nest, [element(total[at], count, k) for k in range(count)])
        level = at[0] if at else hl.Var.outermost()
        total.compute_at(f, level)
        if block := self.unroll_block(nest, lanes):
            outer = {d: hl.Var(f"block{d}") for d, _ in nest.vectors.blocks}
            for d, size in nest.vectors.blocks:
                stage.split(self.vars[d], outer[d], self.vars[d], size, hl.TailStrategy.GuardWithIf)
            loops = [outer.get(d, self.vars[d]) for d in nest.order]
            stage.reorder(*block, *loops)
            total.compute_at(f, block[0])
            level = loops[0]
        lanes.compute_at(f, level)
        lanes.bound(self.lane, 0, width).vectorize(self.lane).store_in(hl.MemoryType.Register)
        lanes.update().reorder(self.lane, *block, *_with(part, r)).vectorize(
            self.lane
        ).never_partition(r[1:])

    def values(self, f: hl.Func, nest: Nest) -> list[hl.Expr]:
        if nest.vectors.width > 1 and (
            nest.vectors.channels or nest.layout or nest.vectors.along is var(nest.order[0])
        ):
            return values_of(self, f, nest)
        return list(map(self.translator(nest), nest.values))

    def map(self, f: hl.Func, nest: Nest) -> None:
        values = list(map(unbounded, self.values(f, nest)))
        f[self.place(nest)] = with_prefetches(self, f, nest, values)
        self.start(f, nest)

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
        if nest.vectors.width > 1:
            self.vectorise(f, nest)
        elif nest.order and var(nest.order[0]) in nest.long:
            f.vectorize(self.vars[nest.order[0]], self.code.lanes, hl.TailStrategy.GuardWithIf)

    def update(self, f: hl.Func, nest: Nest, update: Update) -> None:
        """Several writes for each step become one more, innermost, loop."""
        count = len(update.writes)
        r = self.domain(nest, update.domain, [count])
        translate = self.translator(nest, {rvar(d): v for d, v in enumerate(r[1:])}, f)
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
            f[at] = all_at_once(f[at], values)
        self.update_loops(f.update(f.num_update_definitions() - 1), nest, update, r)

    def update_loops(self, stage: Any, nest: Nest, update: Update, r: Sequence[hl.RVar]) -> None:
        pure = [d for d in nest.order if all(w.index[d] is var(d) for w in update.writes)]
        # Independent points go inside the domain's loops, where they hide each other's latency.
        is_few = [extent(ends).op is Op.CONST or nest.kind is not Kind.FOLD for ends in nest.box]
        inside = [
            d
            for d in pure
            if var(d) is nest.vectors.along or (var(d) not in nest.long and is_few[d])
        ]
        outside = [self.vars[d] for d in pure if d not in inside]
        loops = [self.vars[d] for d in inside]
        for d in inside:
            count = extent(nest.box[d])
            if var(d) is not nest.vectors.along and count.op is Op.CONST and count.attr <= _CHAINS:
                stage.unroll(self.vars[d])
        steps = list(r[1:])
        is_waiting = len(update.writes) <= _CHAINS and len(inside) < 2
        if outside and is_waiting and nest.vectors.along not in nest.long:
            loops.append(hl.Var("chain"))
            stage.split(outside[0], outside[0], loops[-1], 2 * _CHAINS, hl.TailStrategy.GuardWithIf)
            steps.insert(1, outside.pop(0))  # Cells take their pixels a whole row at a time.
        if len(pure) + len(r) > 1:
            stage.reorder(r[0], *loops, *steps, *outside)
        stage.unroll(r[0]).never_partition_all()
        if nest.vectors.along is not None and nest.vectors.along.attr in pure:
            if nest.vectors.along not in nest.long:
                stage.vectorize(
                    self.vars[nest.vectors.along.attr], nest.vectors.width, hl.TailStrategy.RoundUp
                )
            elif nest.kind is not Kind.FOLD or nest.vectors.width == 1:
                v = self.vars[nest.vectors.along.attr]
                stage.vectorize(v, self.code.lanes, hl.TailStrategy.GuardWithIf)


def _with(part: hl.RVar | None, r: Sequence[hl.RVar]) -> list[hl.RVar]:
    return [*r] if part is None else [part, *r]


def _is_unrolled(ends: Range) -> bool:
    return extent(ends).op is Op.CONST and 0 < extent(ends).attr <= _UNROLLED_STEPS


def _in_float32(nest: Nest) -> Nest:
    """A sum's widened terms as they were. Only a tile's whole share need be added as float64."""
    [update] = nest.updates
    [(index, terms)] = update.writes
    narrow = tuple(term.args[0] if term.op is Op.WIDEN else term for term in terms)
    return nest._replace(updates=(update._replace(writes=(Write(index, narrow),)),))


def _using(value: hl.Expr, r: Sequence[hl.RVar]) -> hl.Expr:
    """Halide finds an update's domain in its expressions, so they must mention it."""
    return hl.select(hl.Expr(r[0]) == r[0], value, hl.cast(value.type(), 0))
