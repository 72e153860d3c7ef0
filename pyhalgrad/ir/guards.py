"""Where a selection by position lets each of its arms count.

In `select(y < 1, top[x, 0], body[x, y - 1])`, the read of `top` matters only for `y <= 0`. So a
tile further down need not compute that row, and the transpose adds to `top` from that row alone.
"""

from collections.abc import Iterator, Mapping, Sequence

from .bounds import Interval, Intervals
from .expr import DATA, MEMORY, VARS, ZERO, Expr
from .func import Range
from .prove import is_at_most
from .simplify import maximum, minimum, operands, rebuild, select
from .types import I32, Op
from .walk import Rewriter, nodes

Region = dict[Expr, Interval]  # limits on some variables; the others have none


def _limit(test: Expr) -> tuple[Expr, Interval] | None:
    """The variable and its limits, if a test compares one variable with a size."""
    if test.op not in (Op.LE, Op.EQ) or test.args[0] is not ZERO or test.mask & (DATA | MEMORY):
        return None
    gap = test.args[1]
    moving = [atom for atom in gap.form[0] if not atom.is_uniform]
    if len(moving) != 1 or moving[0].op not in (Op.VAR, Op.RVAR):
        return None
    [v], sign = moving, gap.form[0][moving[0]]
    if abs(sign) != 1:
        return None
    end = v - gap * sign
    return v, (end, end) if test.op is Op.EQ else (end, None) if sign > 0 else (None, end)


def _tests(condition: Expr, outcome: bool) -> list[Expr]:
    """Tests that all hold where `condition` has that outcome."""
    return operands(Op.AND, condition) if outcome else [~t for t in operands(Op.OR, condition)]


def _tightened(region: Region, tests: Sequence[Expr]) -> Region:
    for v, (low, high) in filter(None, map(_limit, tests)):
        a, b = region.get(v, (None, None))
        low = a if low is None else low if a is None else maximum(a, low)
        high = b if high is None else high if b is None else minimum(b, high)
        region = region | {v: (low, high)}
    return region


def _hull(first: Region, second: Region) -> Region:
    both: Region = {}
    for v in (v for v in first if v in second):
        (a, b), (c, d) = first[v], second[v]
        low = None if a is None or c is None else minimum(a, c)
        high = None if b is None or d is None else maximum(b, d)
        if low is not None or high is not None:
            both[v] = low, high
    return both


def narrowed(ends: Range, limits: Interval) -> Range:
    low, high = limits
    return (
        ends[0] if low is None else maximum(ends[0], low),
        ends[1] if high is None else minimum(ends[1], high),
    )


def guarded_reads(values: Sequence[Expr], indices: Sequence[Expr] = ()) -> dict[Expr, Region]:
    """The reads that count only within some region. One that an index uses counts everywhere."""
    order = nodes([*values, *indices])
    guards = (e.args[0] for e in order if e.op is Op.SELECT and e.args[0].mask & VARS)
    if not any(_tightened({}, _tests(g, True) + _tests(g, False)) for g in guards):
        return {}
    regions: dict[Expr, Region] = {e: {} for e in (*values, *indices)}
    for e in reversed(order):
        is_access = e.op in (Op.READ, Op.SELF)
        for position, arg in enumerate(e.args):
            region = {} if is_access else regions[e]
            if e.op is Op.SELECT and position and e.type.is_float:
                region = _tightened(region, _tests(e.args[0], position == 1))
            regions[arg] = _hull(regions[arg], region) if arg in regions else region
    in_indices = set(nodes([*indices, *(i for e in order if e.op is Op.READ for i in e.args)]))
    return {e: r for e, r in regions.items() if r and e.op is Op.READ and e not in in_indices}


def arms(value: Expr, ranges: Mapping[Expr, Range]) -> Iterator[tuple[Expr, dict[Expr, Range]]]:
    """Terms whose sum is `value`, each with the ranges outside which it is 0."""
    pending = [(value, dict(ranges))]
    while pending:
        e, within = pending.pop()
        sides = [_side(e.args[0], k == 1, within) for k in (1, 2)] if e.op is Op.SELECT else []
        if not any(sides):
            yield e, within
            continue
        test, a, b = e.args
        for arm, masked, side in (
            (a, select(test, a, 0), sides[0]),
            (b, select(test, 0, b), sides[1]),
        ):
            if side:
                pending.append((_without_idle_clamps(arm, side), side))
            else:
                yield masked, within


def _side(condition: Expr, outcome: bool, ranges: Mapping[Expr, Range]) -> dict[Expr, Range] | None:
    """The box on which `condition` has that outcome, if it is a box."""
    tests = _tests(condition, outcome)
    if not all(map(_limit, tests)):
        return None
    region = _tightened({}, tests)
    return {v: narrowed(ends, region.get(v, (None, None))) for v, ends in ranges.items()}


def _without_idle_clamps(e: Expr, ranges: Mapping[Expr, Range]) -> Expr:
    bounds = Intervals(ranges)

    def rule(old: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if old.op not in (Op.MIN, Op.MAX) or old.type != I32 or old.mask & DATA:
            return None
        for a, b in args, args[::-1]:
            least = bounds(b - a if old.op is Op.MIN else a - b)[0]
            if least is not None and is_at_most(ZERO, least):
                return a
        return rebuild(old, args)

    return Rewriter(rule, VARS)(e)
