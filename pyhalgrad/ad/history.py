"""Give a loop that overwrites its state a history, so that it becomes a scan."""

from collections.abc import Sequence

from ..ir.bounds import Intervals, ranges_of
from ..ir.expr import DOMAIN_VARS, ONE, STATE, ZERO, Expr, const, rvar, var, variables
from ..ir.func import Func, Kind, Range, Write, define, extent, make, state
from ..ir.simplify import all_of, clamp, eq, maximum, minimum, mux, select
from ..ir.types import I32, Op
from ..ir.walk import Rewriter, at, replace_state, state_reads, substitution


def with_history(loop: Func) -> list[Func]:
    """Each component of `loop`, as a map that picks from a scan of every value ever written."""
    stays = len(loop.writes) == 1 and not any(
        i.mask & (DOMAIN_VARS | STATE) for i in loop.writes[0].index
    )
    values = _in_one_place(loop) if stays else _anywhere(loop)
    return [define(loop.name, loop.rank, value) for value in values]


def _count(box: Sequence[Range]) -> Expr:
    result = ONE
    for ends in box:
        result *= maximum(extent(ends), 0)
    return result


def _flatten(point: Sequence[Expr], box: Sequence[Range]) -> Expr:
    result = ZERO
    for i, ends in reversed(list(zip(point, box, strict=True))):
        result = result * extent(ends) + (i - ends[0])
    return result


def _unflatten(position: Expr, box: Sequence[Range]) -> list[Expr]:
    point = []
    for ends in box[:-1]:
        point.append(ends[0] + position % extent(ends))
        position //= extent(ends)
    return [*point, *(minimum(low + position, high) for low, high in box[-1:])]


def _at_step(loop: Func, step: Expr) -> Rewriter:
    point = [loop.domain[0][0] + step] if len(loop.domain) == 1 else _unflatten(step, loop.domain)
    return substitution({rvar(d): i for d, i in enumerate(point)})


def _lanes(loop: Func) -> list[Expr]:
    """The pure variables. A history has the loop's other dimensions too, but only at 0."""
    return [var(d) if loop.is_pure(d) else ZERO for d in range(loop.rank)]


def _scan(loop: Func, steps: Expr, values: Sequence[Expr]) -> Func:
    zeros = [const(0, type) for type in loop.types]
    write = Write((*variables(loop.rank), rvar(0)), tuple(values))
    name, domain = f"{loop.name}_history", [(ZERO, steps - 1)]
    return make(Kind.SCAN, name, loop.rank + 1, loop.types, zeros, domain, [write])


def _in_one_place(loop: Func) -> list[Expr]:
    index, values = loop.writes[0]
    steps, step = _count(loop.domain), rvar(0)

    def is_there(place: Sequence[Expr]) -> Expr:
        return all_of(eq(a, b) for a, b in zip(place, index, strict=True))

    def previous(k: int, place: tuple[Expr, ...]) -> Expr:
        last = state(loop.types[k], (*variables(loop.rank), step - 1), k)
        return select(is_there(place) & (step > 0), last, at(loop.values[k], place))

    scan = _scan(loop, steps, list(map(replace_state(previous), map(_at_step(loop, step), values))))
    was_written = is_there(variables(loop.rank)) & (steps > 0)
    return [
        select(was_written, scan.read((*_lanes(loop), steps - 1), k), start)
        for k, start in enumerate(loop.values)
    ]


def _anywhere(loop: Func) -> list[Expr]:
    """The general case: a rehearsal of the loop notes which write each of its reads sees.

    The rehearsal is one array. Its negative positions hold the number of the last write to each
    place, or -1, and its other positions hold the number that each read found.
    """
    pure, count = variables(loop.rank), len(loop.writes)
    moving = [d for d in range(loop.rank) if not loop.is_pure(d)]
    places = [[e.args for e in state_reads([*w.index, *w.values])] for w in loop.writes]
    reads = list(dict.fromkeys((w, place) for w in range(count) for place in places[w]))
    box = _touched(loop, moving, [place for _, place in reads])
    steps = _count(loop.domain)

    def cell(place: Sequence[Expr]) -> Expr:
        return -1 - clamp(_flatten([place[d] for d in moving], box), 0, _count(box) - 1)

    def note(step: Expr, read: tuple[int, tuple[Expr, ...]]) -> Expr:
        return step * len(reads) + reads.index(read)

    # Values take part in the rehearsal only if they decide where the loop reads or writes.
    indices = [
        i for place in (*(w.index for w in loop.writes), *(p for _, p in reads)) for i in place
    ]
    needs_values = any(i.mask & STATE for i in indices)
    point = dict(zip(moving, _unflatten(maximum(-1 - var(loop.rank), 0), box), strict=True))
    first = [at(v, [point.get(d, pure[d]) for d in range(loop.rank)]) for v in loop.values]
    start = [const(-1), *(first if needs_values else ())]
    blank = [const(0, value.type) for value in start[1:]]
    rehearsed = replace_state(lambda k, place: state(loop.types[k], (*pure, cell(place)), k + 1))
    step = _flatten([rvar(d) for d in range(len(loop.domain))], loop.domain)
    writes = []
    for w, (index, values) in enumerate(loop.writes):
        for read in (read for read in reads if read[0] == w):
            seen = state(I32, (*pure, cell([rehearsed(i) for i in read[1]])))
            writes.append(Write((*pure, note(step, read)), (seen, *blank)))
        stamped = (step * count + w, *(map(rehearsed, values) if needs_values else ()))
        writes.append(Write((*pure, cell([rehearsed(i) for i in index])), stamped))
    types = [value.type for value in start]
    name = f"{loop.name}_writers"
    rehearsal = make(Kind.LOOP, name, loop.rank + 1, types, start, loop.domain, writes)

    def numbered(writer: Expr) -> Expr:
        return clamp(writer, 0, maximum(steps * count - 1, 0))

    def versioned(w: int) -> list[Expr]:
        def rule(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
            if e.op is Op.RVAR:
                return _at_step(loop, rvar(0) // count)(e)
            if e.op is not Op.SELF:
                return None
            writer = rehearsal[(*_lanes(loop), note(rvar(0) // count, (w, e.args)))]
            written = state(e.type, (*pure, numbered(writer)), e.attr)
            return select(writer >= 0, written, at(loop.values[e.attr], args))

        return list(map(Rewriter(rule), loop.writes[w].values))

    choices = zip(*map(versioned, range(count)), strict=True)
    scan = _scan(loop, steps * count, [mux(rvar(0) % count, options) for options in choices])
    writer = rehearsal[(*_lanes(loop), cell(pure))]
    inside = all_of(
        (low <= pure[d]) & (pure[d] <= high) for d, (low, high) in zip(moving, box, strict=True)
    )
    return [
        select(inside & (writer >= 0), scan.read((*_lanes(loop), numbered(writer)), k), value)
        for k, value in enumerate(loop.values)
    ]


def _touched(loop: Func, moving: Sequence[int], places: Sequence[Sequence[Expr]]) -> list[Range]:
    bounds = Intervals(ranges_of([(v, v) for v in variables(loop.rank)], loop.domain))
    box = []
    for d in moving:
        indices = [place[d] for place in (*places, *(write.index for write in loop.writes))]
        low, high = bounds.bounded(indices[0], loop.name, loop.name)
        for a, b in (bounds.bounded(i, loop.name, loop.name) for i in indices[1:]):
            low, high = minimum(low, a), maximum(high, b)
        box.append((low, maximum(low, high)))
    return box
