"""The rules that a plan keeps. Every plan is checked before it is compiled.

Compiled code has no bounds checks, so a slip in any pass would read or write the wrong memory. This
takes only the finished plan, and works with plain numbers where the scheduler had symbols: it goes
through the kernels in order, and through a few tiles of each at a few sizes.
"""

import itertools
import math
from collections.abc import Container, Iterable, Iterator, Sequence
from functools import lru_cache

from ..ir.expr import Expr, node, rvar, var
from ..ir.func import Box, InRegisters, Operand, state
from ..ir.indexing import is_plain
from ..ir.nominal import value_at
from ..ir.types import I32, Op
from ..ir.walk import nodes, postorder
from .drafts import Span
from .plan import Buffer, Kernel, Level, Local, Nest, Piece, Plan, Stage, Update

_SIDES = (1, 601)  # of the first size; each of the others is a little larger, unless this is 1


class PlanError(AssertionError):
    """A fault in the compiler, caught before it could do harm."""

    def __init__(self, stage: Stage, fault: str) -> None:
        super().__init__(f"the stage for {stage.name:.200} {fault}. Please report this.")


def verify_plan(plan: Plan, early_inputs: Container[int]) -> None:
    """`early_inputs` are the arguments that phase 0 may read. The rest may be cotangents."""
    _check_order(plan, early_inputs)
    for side in _SIDES:
        sizes = _Values(side)
        for kernel in plan.kernels:
            _check_kernel(kernel, sizes)


def _check_order(plan: Plan, early_inputs: Container[int]) -> None:
    written: set[Buffer] = set()
    phase = 0
    for kernel in plan.kernels:
        if kernel.phase < phase:
            raise PlanError(kernel.stages[0], "comes after a later phase")
        phase, in_tile = kernel.phase, set[Buffer]()
        for stage, piece in ((s, piece) for s in kernel.stages for piece in s.pieces):
            for buffer in piece.inputs:
                if buffer.level is Level.ARGUMENT:
                    is_ready = phase > 0 or buffer.argument in early_inputs
                else:
                    is_local = buffer.level in (Level.TILE, Level.WINDOW)
                    is_ready = buffer in (in_tile if is_local else written)
                if not is_ready:
                    fault = f"reads '{buffer.name}', which phase {phase} does not have"
                    raise PlanError(stage, fault)
            in_tile.update(buffer for buffer, _ in piece.outputs)
        written |= in_tile


def _is_empty(box: Iterable[Span]) -> bool:
    return any(high < low for low, high in box)


def _holds(outer: Sequence[Span], inner: Sequence[Span | None]) -> bool:
    """None is an index that the code clamps into the box."""
    pairs = zip(outer, inner, strict=True)
    return all(ends is None or (a <= ends[0] and ends[1] <= b) for (a, b), ends in pairs)


class _Values:
    """Of expressions, in a call with made-up sizes and parameters, or in one of its tiles."""

    def __init__(self, side: int, tile: Sequence[int] = (), call: "_Values | None" = None) -> None:
        self.side, self.tile = side, tile
        self.known: dict[Expr, float] = dict(call.known) if call else {}

    def __call__(self, root: Expr) -> int:
        known, pending = self.known, [root]
        while pending:
            e = pending[-1]
            if missing := [arg for arg in e.args if arg not in known]:
                pending += missing
            elif pending.pop() not in known:
                known[e] = self._value(e)
        return int(known[root])

    def _value(self, e: Expr) -> float:
        if e.op is Op.SIZE:
            side = self.side if e.attr.scales else min(self.side, e.attr.nominal)
            return max(side + (side > 1) * (7 * e.attr.slot % 5), e.attr.least)
        if e.op is Op.TILE:
            what, number = e.attr
            is_flag = what in (Local.IS_WHOLE, Local.ENDS_PATCH)
            return self.tile[number] if what is Local.TILE else int(is_flag)
        return value_at(e, [self.known[arg] for arg in e.args])

    def box(self, box: Box) -> list[Span]:
        return [(self(low), self(high)) for low, high in box]


def _check_kernel(kernel: Kernel, call: _Values) -> None:
    counts = list(map(call, kernel.counts))
    for tile in dict.fromkeys(tuple((n - 1) * k // 2 for n in counts) for k in range(3)):
        here = _Values(call.side, tile, call)
        following = [
            _Values(call.side, (*tile[:axis], i + 1, *tile[axis + 1 :]), call)
            for axis, i in enumerate(tile)
            if i + 1 < counts[axis]
        ]
        for stage in kernel.stages:
            for buffer, part in stage.parts:
                if buffer.level is not Level.TILE and buffer not in dict(kernel.fills):
                    _check_tiling(stage, buffer, part, here, following)
            running = [piece for piece in stage.pieces if here(piece.condition)]
            _check_pieces(stage, running, here)
            for piece in running:
                if not any(buffer.level is Level.PATCHES for buffer in piece.inputs):
                    _check_accesses(stage, piece, here)


def _check_tiling(
    stage: Stage, buffer: Buffer, part: Box, here: _Values, following: Sequence[_Values]
) -> None:
    """Tiles start at the buffer's edge, leave no gap, and end at its other edge."""
    whole, box, after = here.box(buffer.box), here.box(part), [v.box(part) for v in following]
    if not _holds(whole, box):
        raise PlanError(stage, f"writes {box} of '{buffer.name}', which has {whole}")
    for d, ((first, last), (low, high)) in enumerate(zip(whole, box, strict=True)):
        is_continued = high == last or any(low < b[d][0] <= high + 1 for b in after)
        if not is_continued or (not any(here.tile) and low > first):
            raise PlanError(stage, f"leaves part of '{buffer.name}' unwritten")


def _check_pieces(stage: Stage, running: Sequence[Piece], here: _Values) -> None:
    """Each writes inside its buffer, and those that start from nothing cover the stage's part."""
    started = dict.fromkeys((buffer for buffer, _ in stage.parts), 0)
    for piece in running:
        for buffer, part in piece.outputs:
            whole, box = here.box(buffer.box), here.box(part)
            if not _is_empty(box) and not _holds(whole, box):
                raise PlanError(stage, f"writes {box} of '{buffer.name}', which has {whole}")
            if buffer in started and not piece.code.nests[-1].accumulates:
                started[buffer] += _volume(box)
    for buffer, part in stage.parts:
        is_fresh = any(not piece.code.nests[-1].accumulates for piece in running)
        if is_fresh and started[buffer] != _volume(here.box(part)):
            raise PlanError(stage, f"leaves part of '{buffer.name}' unwritten")


def _volume(box: Iterable[Span]) -> int:
    return math.prod(max(high - low + 1, 0) for low, high in box)


@lru_cache(maxsize=256)
def _accesses(exprs: tuple[Expr, ...]) -> list[Expr]:
    return [e for e in nodes(exprs) if e.op in (Op.READ, Op.SELF)]


def _check_accesses(stage: Stage, piece: Piece, here: _Values) -> None:
    nests = piece.code.nests
    spans = _Spans(piece, here, {})
    boxes = [spans.box(nest.box) for nest in nests]
    for number, (nest, box) in enumerate(zip(nests, boxes, strict=True)):
        for ranges, exprs in _loops(stage, nest, box, spans):
            within = _Spans(piece, here, ranges)
            for e in _accesses(exprs):
                origin = e.func.origin if e.op is Op.READ else None
                if isinstance(origin, Operand):
                    buffer = piece.inputs[origin.position]
                    name, whole = f"'{buffer.name}'", here.box(buffer.box)
                elif isinstance(origin, InRegisters) and origin.nest < number:
                    name = "a sum in registers"
                    whole = [boxes[origin.nest][d] for d in nests[origin.nest].order]
                elif origin is None:
                    name, whole = "its own state", box
                else:
                    raise PlanError(stage, "reads a sum before computing it")
                reached = [None if i.op is Op.INSIDE else within(i) for i in e.args]
                if _is_empty(whole) or not _holds(whole, reached):
                    raise PlanError(stage, f"reads {reached} of {name}, which has {whole}")


def _loops(
    stage: Stage, nest: Nest, box: list[Span], spans: "_Spans"
) -> Iterator[tuple[dict[Expr, Span], tuple[Expr, ...]]]:
    """The ranges of each of a nest's loops that runs at all, and what it evaluates."""
    if _is_empty(box):
        return
    ranges = {var(d): ends for d, ends in enumerate(box)}
    along, width, _, blocks, channels, _ = nest.vectors
    if along in ranges:
        for d, least in ((along.attr, width), *blocks):
            if box[d][1] - box[d][0] < least - 1:
                raise PlanError(stage, "is narrower than its vectors")
    if channels:
        ranges[var(0)] = 0, channels - 1
    yield ranges, nest.values
    for update in nest.updates:
        steps = {rvar(d): ends for d, ends in enumerate(spans.box(update.domain))}
        if _is_empty(steps.values()):
            continue
        if along in steps:  # The last vector is moved back to end with the domain.
            low, high = steps[along]
            steps[along] = min(low, high - width + 1), high
        yield ranges | steps, _evaluated(update)


def _evaluated(update: Update) -> tuple[Expr, ...]:
    """A write is checked as a read of the same place is, unless data decides where it goes."""
    exprs = [e for write in update.writes for e in (*write.index, *write.values)]
    for index, values in update.writes:
        places = [i if is_plain(i) else node(Op.INSIDE, I32, (i,)) for i in index]
        exprs.append(state(values[0].type, places))
    return tuple(exprs)


class _Spans:
    """The values that a piece's expressions take, given those of its variables."""

    def __init__(self, piece: Piece, here: _Values, ranges: dict[Expr, Span]) -> None:
        self.params, self.here, self.found = piece.params, here, dict(ranges)

    def __call__(self, root: Expr) -> Span:
        found = self.found
        for e in postorder([root], lambda e: () if e in found else _used(e)):
            if e not in found:
                found[e] = self._span(e, [found[arg] for arg in _used(e)])
        return found[root]

    def box(self, box: Box) -> list[Span]:
        return [(self(low)[0], self(high)[1]) for low, high in box]

    def _span(self, e: Expr, args: Sequence[Span]) -> Span:
        """Anything that is not part of a plain index has its constant range."""
        if e.op is Op.PARAM:
            return (self.here(self.params[e.attr]),) * 2
        if e.op is Op.PROMISE:
            return args[0][0], args[1][1]
        if e.op is Op.SELECT:
            return min(args[0][0], args[1][0]), max(args[0][1], args[1][1])
        if not args:
            return e.range  # type: ignore[return-value]
        ends = [int(value_at(e, list(corner))) for corner in itertools.product(*args)]
        return min(ends), max(ends)


def _used(e: Expr) -> Sequence[Expr]:
    """The operands whose spans give that of `e`."""
    if e.op in (Op.PROMISE, Op.SELECT):
        return e.args[1:]
    return e.args if e.op in (Op.ADD, Op.MUL, Op.DIV, Op.MIN, Op.MAX) and e.type == I32 else ()
