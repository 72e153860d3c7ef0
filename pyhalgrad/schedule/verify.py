"""The rules that a plan keeps. Every plan is checked before it is compiled.

Kernels have no bounds checks, so a slip in any pass would read or write the wrong memory. This
takes only the finished plan, and works with plain numbers where the scheduler had symbols: it goes
through the steps in order, and through a few tiles of each at a few sizes.
"""

import itertools
from collections.abc import Container, Iterable, Iterator, Sequence

from ..ir.expr import Expr, rvar, var
from ..ir.func import Box, Kind, state
from ..ir.indexing import is_plain
from ..ir.nominal import value_at
from ..ir.types import I32, Op
from ..ir.walk import nodes, postorder, reads_in
from .plan import Buffer, Nest, Plan, Step
from .stages import Span
from .tiles import tile_coordinate

_SIDES = (1, 601)  # of the first size; each of the others is a little larger, unless this is 1


class PlanError(AssertionError):
    """A fault in the compiler, caught before it could do harm."""


def verify_plan(plan: Plan, early_inputs: Container[int]) -> None:
    """`early_inputs` are the arguments that phase 0 may read. The rest may be cotangents."""
    _check_order(plan, early_inputs)
    for side in _SIDES:
        call = _Call(side)
        for step in plan.steps:
            call.check(step)


def _fail(step: Step, fault: str) -> PlanError:
    return PlanError(f"the kernel for {'; '.join(step.names):.200} {fault}. Please report this.")


def _exprs(nest: Nest) -> list[Expr]:
    writes = (write for update in nest.updates for write in update.writes)
    return [*nest.values, *(e for write in writes for e in (*write.index, *write.values))]


def _check_order(plan: Plan, early_inputs: Container[int]) -> None:
    phases: dict[Buffer, int] = {}  # in which each was written
    for step in plan.steps:
        if step.phase < max(phases.values(), default=0):
            raise _fail(step, "comes after a later phase")
        for i, nest in enumerate(step.code.nests):
            for kind, number, *_ in (read.func.attr for read in reads_in(_exprs(nest))):
                if kind == "stage" and number >= i:
                    raise _fail(step, "reads a stage before computing it")
                if kind == "buffer" and not _is_ready(step, number, phases, early_inputs):
                    name = step.inputs[number].name
                    raise _fail(step, f"reads '{name}', which phase {step.phase} does not have")
        phases |= {buffer: step.phase for buffer, _ in step.outputs}


def _is_ready(step: Step, number: int, phases: dict[Buffer, int], early: Container[int]) -> bool:
    buffer = step.inputs[number]
    if buffer.argument is not None and not buffer.is_output:
        return step.phase > 0 or buffer.argument in early
    return buffer in phases and (phases[buffer] == step.phase or buffer.is_kept)


def _is_empty(box: Iterable[Span]) -> bool:
    return any(high < low for low, high in box)


def _holds(outer: Sequence[Span], inner: Sequence[Span | None]) -> bool:
    """None is an index that the kernel clamps into the box."""
    pairs = zip(outer, inner, strict=True)
    return all(ends is None or (a <= ends[0] and ends[1] <= b) for (a, b), ends in pairs)


class _Call:
    """A call at made-up sizes, with made-up parameters."""

    def __init__(self, side: int) -> None:
        self.side, self.uniform = side, dict[Expr, float]()

    def value(self, root: Expr, local: dict[Expr, float]) -> int:
        """`local` has the values that hold for one tile only."""
        uniform = self.uniform
        for e in postorder([root], lambda e: () if e in local or e in uniform else e.args):
            if e.op is Op.SIZE:
                side = self.side if e.attr.scales else min(self.side, e.attr.nominal)
                uniform[e] = side + (side > 1) * (7 * e.attr.slot % 5)
            elif e not in local and e not in uniform:
                args = [local[a] if a in local else uniform[a] for a in e.args]
                (local if any(a in local for a in e.args) else uniform)[e] = value_at(e, args)
        return int(local[root] if root in local else uniform[root])

    def box(self, box: Box, local: dict[Expr, float]) -> list[Span]:
        return [(self.value(low, local), self.value(high, local)) for low, high in box]

    def check(self, step: Step) -> None:
        counts = [self.value(count, {}) for count in step.counts]
        corners = dict.fromkeys(tuple((n - 1) * k // 2 for n in counts) for k in range(3))
        for tile in corners:
            self._check_writes(step, tile, counts)
            self._check_reads(step, _coordinates(tile))

    def _check_writes(self, step: Step, tile: tuple[int, ...], counts: Sequence[int]) -> None:
        """Tiles start at the buffer's edge, leave no gap, and end at its other edge."""
        following = [
            _coordinates((*tile[:axis], i + 1, *tile[axis + 1 :]))
            for axis, i in enumerate(tile)
            if i + 1 < counts[axis]
        ]
        here = _coordinates(tile)
        for buffer, part in step.outputs:
            whole, box = self.box(buffer.box, {}), self.box(part, here)
            if not _holds(whole, box):
                raise _fail(step, f"writes {box} of '{buffer.name}', which has {whole}")
            if any(buffer is filled for filled, _ in step.fills):
                continue
            after = [self.box(part, place) for place in following]
            for d, ((first, last), (low, high)) in enumerate(zip(whole, box, strict=True)):
                is_continued = high == last or any(low < b[d][0] <= high + 1 for b in after)
                if not is_continued or (not any(tile) and low > first):
                    raise _fail(step, f"leaves part of '{buffer.name}' unwritten")

    def _check_reads(self, step: Step, tile: dict[Expr, float]) -> None:
        nests = step.code.nests
        given = (e for nest in nests for e in nodes(_limits(nest)) if e.op is Op.PARAM)
        params: dict[Expr, float] = {e: self.value(step.params[e.attr], tile) for e in given}
        boxes = [self.box(nest.box, params) for nest in nests]
        for nest, box in zip(nests, boxes, strict=True):
            for ranges, exprs in self._loops(step, nest, box, params):
                for e in (e for e in nodes(exprs) if e.op in (Op.READ, Op.SELF)):
                    if e.op is Op.SELF:
                        name, whole = "its own state", box
                    elif e.func.attr[0] == "buffer":
                        buffer = step.inputs[e.func.attr[1]]
                        name, whole = buffer.name, self.box(buffer.box, {})
                    else:
                        i = e.func.attr[1]
                        name, whole = step.names[i], [boxes[i][d] for d in nests[i].order]
                    reached = [self._reach(i, ranges, step, tile) for i in e.args]
                    if _is_empty(whole) or not _holds(whole, reached):
                        raise _fail(step, f"reads {reached} of '{name}', which has {whole}")

    def _loops(
        self, step: Step, nest: Nest, box: list[Span], params: dict[Expr, float]
    ) -> Iterator[tuple[dict[Expr, Span], list[Expr]]]:
        """The ranges of each loop nest of a stage that runs at all, and what it evaluates."""
        if _is_empty(box):
            return
        ranges = {var(d): ends for d, ends in enumerate(box)}
        if (
            nest.vector in ranges
            and ranges[nest.vector][1] - ranges[nest.vector][0] < nest.width - 1
        ):
            raise _fail(step, "has a stage that is narrower than its vectors")
        if nest.lanes:
            ranges[var(0)] = 0, nest.lanes - 1
        yield ranges, list(nest.values)
        for update in nest.updates:
            domain = self.box(update.domain, params)
            if _is_empty(domain):
                continue
            steps = {rvar(d): ends for d, ends in enumerate(domain)}
            if nest.vector in steps:  # The last vector is moved back to end with the domain.
                low, high = steps[nest.vector]
                steps[nest.vector] = min(low, high - nest.width + 1), high
            exprs = [e for write in update.writes for e in (*write.index, *write.values)]
            if nest.kind is not Kind.MAP:  # A write is checked as a read of the same place is.
                exprs += [state(w.values[0].type, w.index) for w in update.writes]
            yield ranges | steps, exprs

    def _reach(
        self, index: Expr, ranges: dict[Expr, Span], step: Step, tile: dict[Expr, float]
    ) -> Span | None:
        if index.op is Op.PROMISE:
            low, high = (self._reach(end, ranges, step, tile) for end in index.args[1:])
            return low and high and (low[0], high[1])
        if not is_plain(index):
            return None
        found: dict[Expr, Span] = dict(ranges)
        for e in postorder([index], lambda e: () if e in found else e.args):
            if e.op is Op.PARAM:
                found[e] = (self.value(step.params[e.attr], tile),) * 2
            elif e not in found:
                found[e] = _span(e, [found[arg] for arg in e.args])
        return found[index]


def _span(e: Expr, args: Sequence[Span]) -> Span:
    """Of one node of a plain index. Anything else that a clamp holds has its constant range."""
    if e.op is Op.SELECT:
        return min(args[1][0], args[2][0]), max(args[1][1], args[2][1])
    is_monotone = e.op in (Op.ADD, Op.MUL, Op.DIV, Op.MIN, Op.MAX)
    if is_monotone and e.type == I32:
        ends = [int(value_at(e, list(corner))) for corner in itertools.product(*args)]
        return min(ends), max(ends)
    return e.range  # type: ignore[return-value]


def _coordinates(tile: Sequence[int]) -> dict[Expr, float]:
    return {tile_coordinate(axis): i for axis, i in ((-1, 0), *enumerate(tile))}


def _limits(nest: Nest) -> list[Expr]:
    boxes = (nest.box, *(update.domain for update in nest.updates))
    return [end for box in boxes for ends in box for end in ends]
