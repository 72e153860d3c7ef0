"""Indices that are a piecewise-affine function of one position, as any boundary condition's is.

By ordinary intervals a mirrored index could be anywhere in the image. Taken piece by piece, a tile
at an edge reads only near that edge.
"""

from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from .bounds import DriverIntervals, Interval, as_clamp
from .expr import FALSE, MAX_RANK, MEMORY, VARS, Expr, free_variables, node, var, variables
from .func import Func, Range, define
from .indexing import is_affine, unwrapped
from .nominal import nominal
from .pieces import Interior, centre_of
from .simplify import eq, from_form, maximum, minimum, select
from .types import I32, Op
from .walk import Transformer, postorder, substitute

POSITION = var(MAX_RANK - 1)  # the argument of a boundary's function
_PROBE = 4  # elements beyond an edge
_NEAR = 16  # how far from the edge those may land
_POSITIONAL = frozenset({
    Op.VAR, Op.RVAR, Op.ADD, Op.MUL, Op.MIN, Op.MAX, Op.ABS, Op.DIV, Op.MOD, Op.SELECT,
    Op.LE, Op.EQ, Op.AND, Op.OR, Op.NOT,
})  # fmt: skip


class Boundary(NamedTuple):
    """An index is `function` of `position`. From `low` to `high`, that is just `inside`."""

    position: Expr
    function: Expr
    inside: Expr
    low: Expr
    high: Expr

    def landing(self, ends: Range) -> Range:
        """The indices of a range of positions. It is tight if they lie on one side of an edge."""
        low, high = _Narrow({POSITION: ends}).bounded(self.function)
        return node(Op.OPAQUE, I32, (low,)), node(Op.OPAQUE, I32, (high,))

    def sides(self, ends: Range) -> tuple[Range, Range]:
        """The parts of a range that lie before the interior, and after it. Either may be empty."""
        first, last = ends
        after = maximum(self.high + 1, self.low)
        return (first, minimum(self.low - 1, last)), (maximum(after, first), last)

    def reach(self, ends: Range) -> Range:
        """The indices of any range of positions."""
        inner = maximum(ends[0], self.low), minimum(ends[1], self.high)
        first, last = self.landing((ends[0], ends[0]))
        for side in (inner, *self.sides(ends)):
            low, high = self.landing(side)
            first = select(side[0] <= side[1], minimum(first, low), first)
            last = select(side[0] <= side[1], maximum(last, high), last)
        return first, last

    @property
    def is_far(self) -> bool:
        """Whether what lies just beyond an edge is read from elsewhere, as on a torus."""
        return _is_far(self)


@lru_cache(maxsize=1024)
def _is_far(boundary: Boundary) -> bool:
    low, high = boundary.low, boundary.high
    sides = {low: (low - _PROBE, low - 1), high: (high + 1, high + _PROBE)}
    return any(
        abs(nominal(end) - nominal(boundary.landing((edge, edge))[0])) > _NEAR
        for edge, side in sides.items()
        for end in boundary.landing(side)
    )


class _Narrow(DriverIntervals):
    """Decides at run time which period, sign and branch a range falls in."""

    def _outcomes(self, test: Expr) -> tuple[Expr, Expr]:
        """Whether a test surely holds throughout the ranges, and whether it surely fails."""
        if test.op in (Op.AND, Op.OR):
            (a, not_a), (b, not_b) = map(self._outcomes, test.args)
            return (a & b, not_a | not_b) if test.op is Op.AND else (a | b, not_a & not_b)
        is_order = test.op is Op.LE and test.args[1].type == I32
        least, most = self(test.args[1]) if is_order else (None, None)
        return (FALSE, FALSE) if least is None or most is None else (least >= 0, most < 0)

    def _derive(self, e: Expr) -> Interval:
        loose = super()._derive(e)
        if e.type != I32 or loose[0] is None or loose[1] is None:
            return loose
        if e.op is Op.SELECT:
            holds, fails = self._outcomes(e.args[0])
            ends = zip(self.bounded(e.args[1]), self.bounded(e.args[2]), loose, strict=True)
            low, high = (select(holds, a, select(fails, b, either)) for a, b, either in ends)  # type: ignore[arg-type]
            return low, high
        a, b = self(e.args[0]) if e.op in (Op.MOD, Op.ABS) else (None, None)
        if a is None or b is None:
            return loose
        if e.op is Op.ABS:
            return maximum(maximum(a, -b), 0), loose[1]
        if not self.is_point(m := e.args[1]):
            return loose
        is_unbroken = eq(a // m, b // m)
        return select(is_unbroken, a % m, loose[0]), select(is_unbroken, b % m, loose[1])


def _moving(index: Expr) -> list[Expr]:
    return [
        e for e in postorder([index], lambda e: e.args if e.mask & VARS else ()) if e.mask & VARS
    ]


def _sums(index: Expr) -> list[Expr]:
    """The largest parts of an index that are sums of variables and of uniform values."""
    found = (a for e in _moving(index) if e.terms is None for a in e.args if a.mask & VARS)
    return [a for a in (*found, index) if a.type == I32 and _is_sum(a)]


def _is_sum(e: Expr) -> bool:
    return all(atom.is_uniform or atom.op in (Op.VAR, Op.RVAR) for atom in e.form[0])


@lru_cache(maxsize=1 << 12)
def as_function(index: Expr) -> tuple[Expr, Expr] | None:
    """A sum of variables, and the index as a function of that `POSITION`, if it is piecewise."""
    if index.mask & (MEMORY | POSITION.mask) or is_affine(index):
        return None
    if not all(e.op in _POSITIONAL and not e.type.is_float for e in _moving(index)):
        return None
    [first, *_] = used = free_variables(index)
    if len(used) == 1:
        return first, substitute(index, {first: POSITION})
    terms = {a: n for part in _sums(index)[:1] for a, n in part.form[0].items() if a in used}
    v = next((v for v in used if abs(terms.get(v, 0)) == 1), None)
    if v is None:
        return None
    position = from_form((terms, 0)) * terms[v]
    function = substitute(index, {v: POSITION - (position - v)})
    return (position, function) if free_variables(function) == [POSITION] else None


def boundary_of(index: Expr, whole: Mapping[Expr, Range]) -> Boundary | None:
    """`whole` has the ranges of its variables over the whole image."""
    if not (found := as_function(index)):
        return None
    position, function = found
    return _boundary(position, function, DriverIntervals(whole).bounded(position))


@lru_cache(maxsize=1 << 12)
def _boundary(position: Expr, function: Expr, ends: Range) -> Boundary | None:
    interior = Interior(POSITION, {POSITION: ends}, centre_of(ends))
    inside = interior(function)
    if not is_affine(inside) or None in DriverIntervals({POSITION: ends})(function):
        return None
    return Boundary(position, function, inside, *interior.stretch([function]))


def is_monotone(index: Expr) -> bool:
    """Whether ordinary intervals are tight for it, as they are for a clamp."""
    return not any(
        e.op in (Op.SELECT, Op.ABS) or (e.op is Op.MOD and e.range[1] > _NEAR)
        for e in _moving(index)
    )


def reach(index: Expr, bounds: DriverIntervals, whole: Mapping[Expr, Range]) -> Interval:
    """The values that an index takes in a tile, whose ranges `bounds` has."""
    if index.mask & MEMORY or is_monotone(index) or not (boundary := boundary_of(index, whole)):
        return bounds(index)
    return boundary.reach(bounds.bounded(boundary.position))


def _as_padding(index: Expr) -> tuple[Expr, Expr] | None:
    """An affine index and a function of it, such that a stencil's taps all have one function."""
    if (parts := as_clamp(index)) and is_affine(parts[0]):
        inner, low, high = parts
        limited = POSITION if high is None else minimum(POSITION, high)
        return inner, limited if low is None else maximum(limited, low)
    if not (found := as_function(index)) or is_monotone(index):
        return None
    position, function = found
    sums = [e.form for e in _sums(function) if abs(e.form[0][POSITION]) == 1]
    if not sums or not any(e.op is Op.SIZE for e in postorder([index], lambda e: e.args)):
        return None
    _, shift = min((len(terms), constant * terms[POSITION]) for terms, constant in sums)
    return position + shift, substitute(function, {POSITION: POSITION - shift})


def outline_boundaries() -> Transformer:
    """`f[mirror(x + 1)]` becomes `f_padded[x + 1]`, which all of a stencil's taps then share."""

    def on_read(f: Func, component: int, index: tuple[Expr, ...]) -> Expr | None:
        outer, inner = list(index), list(variables(f.rank))
        for d, found in enumerate(map(_as_padding, index)):
            if found:
                outer[d], inner[d] = found[0], substitute(found[1], {POSITION: var(d)})
        if tuple(inner) == variables(f.rank):
            return None
        return define(f"{f.name}_padded", f.rank, f.read(inner, component))[outer]

    return Transformer(on_read=on_read, on_func=lambda old, new: unwrapped(new))
