"""Turn the scatters that transposition produces into gathers, dimension by dimension."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..ir.bounds import Intervals, ranges_of
from ..ir.expr import DOMAIN_VARS, TRUE, ZERO, Expr, const, free_variables, rvar, var
from ..ir.func import Box, Range, Write, extent, fold
from ..ir.indexing import is_affine
from ..ir.nominal import is_long, nominal_extent
from ..ir.prove import is_at_most
from ..ir.simplify import all_of, clamp, eq, select, total, within
from ..ir.types import I32, LIBRARY, ROUNDINGS, Op
from ..ir.walk import at, is_gather, nodes, outline, substitute, substitution

_MAX_PERIOD = 1024
_FEW = 4  # a loop this short is unrolled later, so testing each of its steps is free


@dataclass(frozen=True)
class Term:
    """`target[index] += value` at each point of `domain`, whose variables are the RVARs."""

    domain: Box
    index: tuple[Expr, ...]
    value: Expr


@dataclass
class _Solution:
    """A term's loops, rewritten in the target's variables and the loops that are left."""

    loops: dict[Expr, Range]
    originals: dict[Expr, Expr]  # each of the term's variables, in the new ones
    index: list[Expr]
    guards: list[Expr] = field(default_factory=list)
    used: int = 0
    limited: set[Expr] = field(default_factory=set)  # loops whose ends nothing else implies

    def fresh(self, beside: Expr, ends: Range, is_limited: bool = True) -> Expr:
        self.used += 1
        new, loops = rvar(self.used - 1), list(self.loops.items())
        self.limited |= {new} if is_limited else set()
        loops.insert(list(self.loops).index(beside), (new, ends))
        self.loops = dict(loops)
        return new

    def replace(self, v: Expr, by: Expr) -> None:
        if v in self.limited:
            self.guards += [self.loops[v][0] <= v, v <= self.loops[v][1]]
        change = substitution({v: by})
        self.originals = {old: change(new) for old, new in self.originals.items()}
        self.index, self.guards = list(map(change, self.index)), list(map(change, self.guards))
        del self.loops[v]


def accumulate(name: str, box: Box, terms: Sequence[Term], solve: bool = True) -> Expr:
    """The sum of `terms`, in the target's variables. It is right inside `box`.

    Without `solve` every term stays the scatter that it is, which tests use as the oracle.
    """
    parts: list[Expr] = []
    folds: dict[tuple[Box, tuple[Expr, ...], tuple[int, ...], Expr], list[Write]] = {}
    for term in terms:
        shifts = _corner(term) if solve else [0] * len(box)
        place = [var(d) - shift for d, shift in enumerate(shifts)]
        domain, index, guards, value, limits = _gathered(
            name,
            tuple((low - n, high - n) for (low, high), n in zip(box, shifts, strict=True)),
            replace(term, index=tuple(i - n for i, n in zip(term.index, shifts, strict=True))),
            solve,
        )
        outside = at(all_of(g for g in guards if not g.mask & DOMAIN_VARS), place)
        value = select(all_of(g for g in guards if g.mask & DOMAIN_VARS), value, 0)
        scattered = tuple(d for d, i in enumerate(index) if i is not var(d))
        if not domain and not scattered:
            parts.append(select(outside, at(value, place), 0))
            continue
        used = free_variables(value, *(index[d] for d in scattered))
        dims = tuple(d for d in range(len(box)) if d in scattered or var(d) in used)
        rename = substitution({var(d): var(new) for new, d in enumerate(dims)})
        write = Write(tuple(rename(index[d]) for d in dims), (rename(value),))
        read = tuple(clamp(place[d], *limits[d]) if d in limits else place[d] for d in dims)
        key = domain, read, scattered, outside
        folds.setdefault(key, []).append(write)
    for (domain, read, _, outside), writes in folds.items():
        values: dict[tuple[Expr, ...], list[Expr]] = {}
        for write in writes:
            values.setdefault(write.index, []).append(write.values[0])
        merged = [Write(index, (total(summands),)) for index, summands in values.items()]
        parts.append(select(outside, fold(name, Op.ADD, domain, merged)[read], 0))
    return total(parts)


def _corner(term: Term) -> list[int]:
    """The `c` of each index `x / k + c` of a scatter into cells.

    Each corner of a cell gets a sum of its own, so that one visit to a pixel serves them all.
    """
    is_scatter = any(map(is_gather, term.index))
    return [
        i.form[1] if is_scatter and is_affine(i) and [a.op for a in i.form[0]] == [Op.DIV] else 0
        for i in term.index
    ]


class _Gathered(NamedTuple):
    """A term in the target's variables. Its guards fail beyond the `limits` of any dimension."""

    domain: Box
    place: list[Expr]
    guards: list[Expr]
    value: Expr
    limits: dict[int, Range]


def _gathered(name: str, box: Box, term: Term, solve: bool) -> _Gathered:
    if not solve:
        return _Gathered(term.domain, list(term.index), [], term.value, {})
    ranges = {rvar(d): ends for d, ends in enumerate(term.domain)}
    s = _Solution(dict(ranges), {v: v for v in ranges}, list(term.index), used=len(ranges))
    for v, (low, high) in ranges.items():
        if low is high:
            s.replace(v, low)
    _split_periods(s)
    has_periods = s.used > len(ranges)
    order = sorted(range(len(box)), key=lambda d: len(free_variables(s.index[d])))
    unsolved = [d for d in order if not _solve(s, d, box[d])]

    # Where a solution may leave the term's box, the value is 0 and its reads stay inside.
    bounds = Intervals(ranges_of(box) | s.loops)
    tests, clamped, held, limits = [], {}, {}, {}
    is_over_image = any(map(is_long, s.loops.values()))
    for v, (low, high) in ranges.items():
        least, most = bounds(s.originals[v])
        if v in s.loops and s.originals[v] is v:
            continue
        # Both ends or neither, so that the taps of a stencil share one padded Func.
        if least is None or most is None or not (is_at_most(low, least) and is_at_most(most, high)):
            if is_over_image and not s.originals[v].mask & DOMAIN_VARS:
                # A weight's place is tested once, and not for each pixel that it sums.
                s.guards.append(within(s.originals[v], low, high))
                if s.originals[v].op is Op.VAR:
                    limits[s.originals[v].attr] = low, high
                else:
                    held[v] = clamp(v, low, high)
            else:
                tests.append(within(v, low, high))
                clamped[v] = clamp(v, low, high)
    solved = substitution(s.originals)
    if is_over_image and has_periods:  # Only the last block can be cut short.
        value = select(all_of(tests), substitute(term.value, clamped), 0)
    else:
        value = _padded(name, term.value, all_of(tests), clamped)
    value = solved(substitute(value, held))

    index = [var(d) for d in range(len(box))]
    for d in unsolved:
        position = substitute(term.index[d], clamped | held)
        if is_gather(position) and None not in Intervals({})(position):
            position = outline(f"{name}_index", position)
        position = solved(position)
        moving = [s.loops[v] for v in free_variables(position) if v in s.loops]
        if not moving or (not is_gather(position) and all(map(_is_short, moving))):
            s.guards.append(eq(var(d), position))
        else:
            index[d] = position
    rename = substitution({v: rvar(d) for d, v in enumerate(s.loops)})
    guards = [rename(guard) for guard in s.guards if not bounds.proves(guard)]
    domain = tuple(s.loops.values())
    return _Gathered(domain, list(map(rename, index)), guards, rename(value), limits)


def _is_short(ends: Range) -> bool:
    return extent(ends).op is Op.CONST and extent(ends).attr <= _FEW


def _split_periods(s: _Solution) -> None:
    """Where an index holds `v / k` or `v % k`, write `v` as `k * u + q`, so that both vanish."""
    for v in list(s.loops):
        divisions = [
            e
            for e in nodes(i for i in s.index if is_affine(i))
            if e.op in (Op.DIV, Op.MOD) and v in e.args[0].form[0]
        ]
        period = math.lcm(*(e.args[1].attr for e in divisions))
        if not 1 < period <= _MAX_PERIOD or _is_short(s.loops[v]):
            continue
        terms, shift = divisions[0].args[0].form
        shift *= terms[v] == 1
        low, high = s.loops[v]
        q = s.fresh(v, (ZERO, const(period - 1)))
        u = s.fresh(v, ((low + shift) // period, (high + shift) // period), is_limited=False)
        s.replace(v, u * period + q - shift)
        s.index = [_within_period(i, q, period) for i in s.index]


def _within_period(index: Expr, q: Expr, period: int) -> Expr:
    whole = {q // period: ZERO, q % period: q}
    return substitute(index, whole)


def _solve(s: _Solution, d: int, target: Range) -> bool:
    """Solve `x_d = index[d]` for one loop variable, if that visits few places in vain."""
    terms = s.index[d].form[0]
    if is_gather(s.index[d]):
        return False
    tangled = free_variables(*(atom for atom in terms if atom not in s.loops))
    candidates = [v for v in terms if v in s.loops and v not in tangled]
    if not candidates:
        return False
    v = max(candidates, key=lambda v: (nominal_extent(s.loops[v]) * abs(terms[v]), -v.attr))
    stride = abs(terms[v])
    is_alone = len(free_variables(s.index[d])) == 1
    if not is_alone and nominal_extent(target) > 8 * stride * nominal_extent(s.loops[v]):
        return False
    wanted = (var(d) - (s.index[d] - v * terms[v])) * (terms[v] // stride)
    partners = [r for r in candidates if stride > 1 and abs(terms[r]) == 1]
    if partners:
        # In k * v + r, only every k-th r can land on x.
        r = partners[0]
        (low, high), sign = s.loops[r], wanted.form[0][r]
        start = wanted - r * sign + low * sign
        last = (high - low) // stride
        step = ZERO if last is ZERO else s.fresh(r, (ZERO, last))
        offset = (start * -sign) % stride
        if ((high - low + 1) % stride) is not ZERO:
            s.guards.append(offset + step * stride <= high - low)
        s.replace(r, low + offset + step * stride)
        s.replace(v, ((start * -sign) // stride - step) * -sign)
    else:
        s.guards.append(eq(wanted % stride, 0))
        s.replace(v, wanted // stride)
    return True


# What can turn an ordinary number into NaN or infinity.
_UNSAFE = LIBRARY - ROUNDINGS - {Op.SIN, Op.COS, Op.TANH, Op.ATAN, Op.ERF} | {Op.DIV, Op.MOD}


def _padded(name: str, value: Expr, inside: Expr, clamped: dict[Expr, Expr]) -> Expr:
    """`value` where `inside`, and 0 elsewhere.

    If the value is a multiple of one read, only that read is padded, and the taps of a stencil
    then share it.
    """
    if inside is TRUE:
        return value
    mask = sum(v.mask for v in clamped)
    # A weight that repeats, as `basis[x % 8]` does, is the same inside as outside.
    periodic = {
        e: ZERO for e in nodes([value]) if e.op is Op.MOD and e.type == I32 and is_affine(e)
    }
    moving = [e for e in nodes([value]) if e.mask & mask]
    if periodic:
        moving = [e for e in moving if e.op is not Op.READ or substitute(e, periodic).mask & mask]
    reads = [e for e in moving if e.op is Op.READ]
    is_tame = not any(
        e.op in _UNSAFE and e.type.is_float and e.args[-1 if e.op is Op.DIV else 0].mask & mask
        for e in moving
    )
    carrier = value
    if (
        len(reads) == 1
        and is_tame
        and substitute(value, {reads[0]: const(0, reads[0].type)}).is_absent
    ):
        carrier = reads[0]
    whole = carrier if carrier.op is Op.READ else outline(f"{name}_part", carrier)
    padded = outline(f"{name}_padded", select(inside, substitute(whole, clamped), 0))
    return substitute(value, {carrier: padded})
