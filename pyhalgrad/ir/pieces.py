"""Piecewise-affine expressions, and the stretch of a variable's range on which one piece holds.

Clamps, mirrors, wraps, pads and concatenations all choose among affine pieces by position. Around
the middle of a loop every one of those choices goes the same way, however it is spelled:

    select(x < 0, 0, a[n - 1 - abs(n - 1 - x)])   is   a[x]   for 0 <= x <= n - 1

That stretch is the interior, and what is left on either side of it is a border.
"""

from collections.abc import Iterable, Mapping
from functools import reduce

from .bounds import DriverIntervals, is_clamped
from .expr import DATA, FALSE, MEMORY, TRUE, ZERO, Expr
from .func import Range
from .indexing import is_plain
from .nominal import is_long, nominal
from .simplify import maximum, minimum, rebuild
from .types import I32, Op
from .walk import Rewriter, postorder

Limit = tuple[
    bool, Expr
]  # whether it is the variable's lowest value or its highest, and that value
_CHOOSING = frozenset({Op.LE, Op.EQ, Op.MIN, Op.MAX, Op.ABS, Op.MOD, Op.DIV})
_OFF_CENTRE = 0.47  # Two equal halves meet at 0.5, where neither has an interior.


def centre_of(ends: Range) -> int:
    low, high = map(nominal, ends)
    return low + round((high - low) * _OFF_CENTRE)


def has_choices(exprs: Iterable[Expr], v: Expr) -> bool:
    """A quick test. Without such a node, the interior along `v` is all of its range."""
    found = postorder(exprs, lambda e: e.args if e.mask & v.mask else ())
    return any(e.op in _CHOOSING and e.args[-1].type == I32 and e.mask & v.mask for e in found)


class Interior:
    """Called on an expression, it gives the piece that holds around the centre of `v`'s range.

    `ranges` has every variable's. The choices are the same for all values of the others, so a
    window `x + r` is inside only where all of its taps are.
    """

    def __init__(self, v: Expr, ranges: Mapping[Expr, Range], centre: int | None = None) -> None:
        self.v, self.whole = v, ranges[v]
        self.centre = centre_of(self.whole) if centre is None else centre
        self.bounds = DriverIntervals(ranges)
        self.relied_on: dict[Expr, frozenset[Limit]] = {}
        self.rewrite = Rewriter(self._rule, v.mask)

    def __call__(self, e: Expr) -> Expr:
        return self.rewrite(e)

    def limits(self, exprs: Iterable[Expr]) -> frozenset[Limit]:
        """What `v` must keep to, for each of `exprs` to equal its piece."""
        exprs = list(exprs)
        for e in exprs:
            self.rewrite(e)
        return frozenset().union(*(self.relied_on.get(e, ()) for e in exprs))

    def stretch(self, exprs: Iterable[Expr]) -> Range:
        """The interior of `exprs`. In a small call it may be empty."""
        limits = sorted(self.limits(exprs), key=lambda limit: limit[1].digest)
        return (
            reduce(maximum, (end for is_low, end in limits if is_low), self.whole[0]),
            reduce(minimum, (end for is_low, end in limits if not is_low), self.whole[1]),
        )

    def _rule(self, e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        used = e.args
        if e.op is Op.SELECT and args[0].op is Op.CONST:
            used = e.args[0], e.args[1 if args[0] is TRUE else 2]
        limits = [self.relied_on[arg] for arg in used if arg in self.relied_on]
        new = e if args == e.args else rebuild(e, args)
        if e.op in _CHOOSING and new.op is e.op and new.args[-1].type == I32:
            for piece, gaps in self._pieces(new):
                found = [self._limit(gap) for gap in gaps]
                if all(limit and self._holds(limit) for limit in found):
                    new = piece
                    limits.append(frozenset(limit for limit in found if limit))
                    break
        if limits:
            self.relied_on[e] = limits[0].union(*limits[1:])
        return new

    def _pieces(self, e: Expr) -> list[tuple[Expr, list[Expr]]]:
        """What `e` may equal, each with the values that must not be negative for that."""
        a, b = e.args[0], e.args[-1]
        if e.op is Op.ABS:
            return [(a, [a]), (-a, [-a])]
        if e.op in (Op.LE, Op.EQ):
            # An edge that a parameter gives, as of a region of interest, may lie anywhere.
            if e.mask & DATA:
                return []
            first = (TRUE, [b - a]) if e.op is Op.LE else (FALSE, [b - a - 1])
            return [first, (FALSE, [a - b - 1])]
        if e.op in (Op.MIN, Op.MAX):
            sign = 1 if e.op is Op.MIN else -1
            both = [(a, [(b - a) * sign]), (b, [(a - b) * sign])]
            return [case for case in both if case[0].mask & self.v.mask or not e.mask & DATA]
        if not b.is_uniform or b.mask & DATA or not is_long((ZERO, b - 1)):
            return []
        periods = ((ZERO + k, a - b * k) for k in (0, 1, -1))
        return [(rest if e.op is Op.MOD else k, [rest, b - 1 - rest]) for k, rest in periods]

    def _limit(self, gap: Expr) -> Limit | None:
        """The limit on `v` within which `gap` is never negative, if there is one."""
        while True:
            moving = [a for a in gap.form[0] if a.mask & self.v.mask and not _is_phase(a)]
            if len(moving) != 1:
                return None
            [atom], count = moving, gap.form[0][moving[0]]
            rest = gap - atom * count
            least = self.bounds(rest)[0] if all(map(_is_sure, rest.form[0])) else None
            if least is None:
                return None
            end = -(least // count) if count > 0 else least // -count
            if atom is self.v:
                return count > 0, end
            if atom.op is not Op.DIV or atom.args[1].op is not Op.CONST or atom.args[1].attr < 1:
                return None
            inner, k = atom.args[0], atom.args[1].attr
            gap = inner - end * k if count > 0 else end * k + k - 1 - inner

    def _holds(self, limit: Limit) -> bool:
        is_low, end = limit
        return nominal(end) <= self.centre if is_low else self.centre <= nominal(end)


def _is_phase(atom: Expr) -> bool:
    """Whether it is a remainder such as `x % 2`, which only moves an index a little."""
    return atom.op is Op.MOD and atom.args[1].op is Op.CONST and atom.range[1] < 64


def _is_sure(atom: Expr) -> bool:
    """Whether its bounds hold whatever the arrays and the parameters are."""
    if not atom.mask & MEMORY:
        return is_plain(atom)
    return is_clamped(atom) and (atom.is_uniform or is_plain(atom))
