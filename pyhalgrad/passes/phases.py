"""A sum whose weights alternate along an axis becomes one plain sum for each phase.

That is the form of a strided convolution's transpose, and of any learned upsampling:

    f[x] = sum(w[2 * r + x % 2] * a[x / 2 - r])

becomes `f[x] = select(x % 2 == 0, even[x / 2], odd[x / 2])`. Each phase has the same weights in all
its lanes, and so can be blocked in registers.
"""

import math

from ..ir.expr import DOMAIN_VARS, Expr, rvar, var, variables
from ..ir.func import Box, Func, Kind, Write, define, fold
from ..ir.indexing import is_affine
from ..ir.nominal import is_long, nominal_volume
from ..ir.program import Program
from ..ir.simplify import eq, select
from ..ir.types import I32, Op
from ..ir.walk import Transformer, nodes, substitute, substitution

_MOST_PHASES = 9
_LEAST_STEPS = 16  # of the sum, for each of which the phases save a choice among lanes


def _periods(f: Func, box: Box) -> dict[int, int]:
    """The long dimensions along which the terms depend on a remainder, each with its divisor."""
    periods = {}
    for e in nodes(f.writes[0].values):
        if e.op is Op.MOD and e.type == I32 and is_affine(e) and not e.mask & DOMAIN_VARS:
            along = [v.attr for v in e.args[0].form[0] if v.op is Op.VAR]
            if len(along) == 1 and is_long(box[along[0]]):
                periods[along[0]] = e.args[1].attr
    return periods


def _trimmed(domain: Box, term: Expr) -> Box:
    """Some phases have one tap fewer than others."""
    ranges = []
    for d, (low, high) in enumerate(domain):
        is_idle = low is not high and substitute(term, {rvar(d): high}).is_absent
        ranges.append((low, high - 1 if is_idle else high))
    return tuple(ranges)


def _by_phase(f: Func, periods: dict[int, int], place: dict[Expr, Expr]) -> Expr:
    """`place` has the dimensions whose phase is settled, in terms of that phase's own variables."""
    if not periods:
        [(index, values)], moved = f.writes, substitution(place)
        write = Write(index, tuple(map(moved, values)))
        domain = _trimmed(f.domain, write.values[0]) if f.op is Op.ADD else f.domain
        part = fold(f.name, f.fold_op, domain, [write], moved(f.values[0]))
        return part[[v // place[v].form[0][v] if v in place else v for v in variables(f.rank)]]
    (d, period), *rest = periods.items()
    x = var(d)
    result, *others = (_by_phase(f, dict(rest), place | {x: x * period + q}) for q in range(period))
    for q, other in enumerate(others, 1):
        result = select(eq(x % period, q), other, result)
    return result


def split_phases(program: Program) -> Program:
    boxes = program.boxes

    def on_func(old: Func, f: Func) -> Func:
        is_sum = f.kind is Kind.FOLD and len(f.writes) == 1 and not f.scatters and old in boxes
        if not is_sum or any(map(is_long, f.domain)) or nominal_volume(f.domain) < _LEAST_STEPS:
            return f
        periods = _periods(f, boxes[old])
        if not 1 < math.prod(periods.values()) <= _MOST_PHASES or max(periods.values()) > 4:
            return f
        return define(f.name, f.rank, _by_phase(f, periods, {}))

    return program.map_roots(Transformer(on_func=on_func).func)
