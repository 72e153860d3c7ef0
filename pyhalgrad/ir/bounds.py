"""Interval analysis: the box of each Func that a pipeline uses."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from .expr import DATA, MEMORY, STATE, ZERO, Expr, const, rvar, var
from .func import Box, Func, Kind, Range
from .prove import is_at_most
from .simplify import apply, cast, maximum, minimum, select
from .types import ANNOTATIONS, I32, ROUNDINGS, Op
from .walk import funcs, is_gather, is_steered, reads_of, state_reads

Interval = tuple[Expr | None, Expr | None]  # None is unbounded
_ANYTHING: Interval = (None, None)
_INCREASING = frozenset({Op.EXP, Op.TANH, Op.ATAN, Op.ERF, Op.SQRT, Op.LOG})
_CODOMAINS = {Op.SIN: (-1, 1), Op.COS: (-1, 1), Op.TANH: (-1, 1), Op.ERF: (-1, 1)}
_MAX_DEPTH = 120  # deeper values count as unbounded, which keeps the recursion shallow


class UnboundedError(ValueError):
    def __init__(self, reader: str, target: str) -> None:
        super().__init__(
            f"'{reader}' indexes '{target}' with a value that has no bounds. "
            "Wrap the index in hl.clamp."
        )


def _both(op: Op, a: Expr | None, b: Expr | None) -> Expr | None:
    return None if a is None or b is None else apply(op, a, b)


def _either(op: Op, a: Expr | None, b: Expr | None) -> Expr | None:
    return b if a is None else a if b is None else apply(op, a, b)


def _corners(op: Op, left: Range, right: Range) -> Range:
    p, q, r, s = (apply(op, u, v) for u in left for v in right)
    return minimum(minimum(p, q), minimum(r, s)), maximum(maximum(p, q), maximum(r, s))


def _bitwise(op: Op, left: Range, right: Range) -> Range:
    """Without a sign bit, a & b is at most either, and a | b and a ^ b at most their sum."""
    (a, b), (c, d) = left, right
    reach = 2 * maximum(maximum(-a, b), maximum(-c, d)) + 1
    is_plain = (a >= 0) & (c >= 0)
    top = minimum(b, d) if op is Op.AND else b + d
    return select(is_plain, 0, -reach), select(is_plain, top, reach)


class Intervals:
    """Bounds of expressions, given bounds of their variables. Integers are bounded in int32.

    With `slack`, an integer that is rounded from a float gets one more either way, because a
    kernel's library functions may differ from the driver's in their last bits.
    """

    def __init__(self, ranges: Mapping[Expr, Range], slack: bool = True) -> None:
        self.known: dict[Expr, Interval] = dict(ranges)
        self.slack = slack
        self.depth = 0
        self.anywhere: Intervals | None = None

    def __call__(self, e: Expr) -> Interval:
        if e not in self.known:
            self.depth += 1
            self.known[e] = self._find(e)
            self.depth -= 1
        return self.known[e]

    def bounded(self, e: Expr, reader: str = "", target: str = "") -> Range:
        low, high = self(e)
        if low is None or high is None:
            raise UnboundedError(reader, target)
        return low, high

    def proves(self, test: Expr) -> bool:
        """Whether an integer inequality is seen to hold throughout the variables' ranges."""
        if test.op is Op.CONST:
            return bool(test.attr)
        low = self(test.args[1])[0] if test.op is Op.LE and test.args[1].type == I32 else None
        return low is not None and is_at_most(ZERO, low)

    def is_point(self, e: Expr) -> bool:
        """Whether `e` may stand as its own bounds."""
        return e.is_uniform

    def _find(self, e: Expr) -> Interval:
        if self.is_point(e):
            point = e if e.type.is_float else cast(I32, e)
            return point, point
        found = self._derive(e) if self.depth < _MAX_DEPTH else _ANYTHING
        if e.type.is_float:
            return found
        low, high = (const(v) if abs(v) < 1 << 30 else None for v in e.range)
        return (low if found[0] is None else found[0], high if found[1] is None else found[1])

    def _derive(self, e: Expr) -> Interval:
        op = e.op
        if op is Op.READ:
            return self._values(e.func)
        if op in ANNOTATIONS or op is Op.ROUNDED or op is Op.INSIDE:
            return self(e.args[0])
        if op is Op.SELECT:
            (a, b), (c, d) = self(e.args[1]), self(e.args[2])
            return _both(Op.MIN, a, c), _both(Op.MAX, b, d)
        if op is Op.MIN or op is Op.MAX:
            return self._extreme(e)
        if op is Op.CAST:
            return self._cast(e)
        if op is Op.WRAP:
            # `max(i, 0) + 1` keeps its lower bound, as in Halide, though the largest i wraps.
            ends = self(e.args[0])
            return ends if None in ends else _ANYTHING
        if not e.args or op is Op.SELF or not (e.type.is_float or e.type == I32):
            return _ANYTHING
        if op in _CODOMAINS:
            return const(_CODOMAINS[op][0], e.type), const(_CODOMAINS[op][1], e.type)
        a, b = self(e.args[0])
        if op is Op.SQRT:
            a = const(0, e.type) if a is None else maximum(a, 0)
        if op in ROUNDINGS or op in _INCREASING:
            ends = (None if a is None else apply(op, a), None if b is None else apply(op, b))
            return ends if op in ROUNDINGS else self._widen(ends)
        if op is Op.NEG:
            return (None if b is None else -b), (None if a is None else -a)
        if op is Op.ABS:
            return const(0, e.type), None if a is None or b is None else maximum(-a, b)
        c, d = self(e.args[-1])
        if op is Op.ADD:
            return _both(op, a, c), _both(op, b, d)
        if op is Op.SUB:
            return _both(op, a, d), _both(op, b, c)
        if op is Op.MOD and c is not None and d is not None and e.type == I32:
            return ZERO, maximum(maximum(d, -c) - 1, 0)
        if op is Op.MOD and c is not None and d is not None:
            return minimum(c, 0), maximum(d, 0)
        if op is Op.MUL and e.args[0] is e.args[1]:
            return const(0, e.type), None if a is None or b is None else maximum(a * a, b * b)
        if op is Op.MUL or op is Op.DIV:
            return self._scale(e, (a, b), (c, d))
        if a is None or b is None or c is None or d is None:
            return _ANYTHING
        if op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT) and (c is d or c.range[0] >= 0):
            return _corners(op, (a, b), (minimum(c, 30), minimum(d, 30 + (op is Op.SHIFT_RIGHT))))
        is_open = op in (Op.AND, Op.OR, Op.XOR) and e.range[1] - e.range[0] > 1 << 30
        return _bitwise(op, (a, b), (c, d)) if is_open else _ANYTHING

    def _values(self, f: Func) -> Interval:
        if f.kind is not Kind.MAP:
            return _ANYTHING
        if self.anywhere is None:
            self.anywhere = type(self)({}, self.slack)
            self.anywhere.anywhere = self.anywhere
        outer, self.anywhere.depth = self.anywhere.depth, self.depth
        found = self.anywhere(f.values[0])
        self.anywhere.depth = outer
        return found

    def _extreme(self, e: Expr) -> Interval:
        if (parts := as_clamp(e)) and parts[1] is not None and parts[2] is not None:
            inner, low, high = parts[0], self(parts[1])[0], self(parts[2])[1]
            if may_escape(inner):
                return low, _both(Op.MAX, low, high)
        (a, b), (c, d) = self(e.args[0]), self(e.args[1])
        if e.op is Op.MIN:
            return _both(Op.MIN, a, c), _either(Op.MIN, b, d)
        return _either(Op.MAX, a, c), _both(Op.MAX, b, d)

    def _cast(self, e: Expr) -> Interval:
        source = e.args[0]
        type = e.type if e.type.is_float else I32
        ends = self(source)
        if source.type.is_float and type == I32 and source.mask & DATA and not is_gather(source):
            # Marked, so that its nominal value is that of a place and not that of a radius.
            ends = tuple(end if end is None else apply(Op.OPAQUE, end) for end in ends)  # type: ignore[assignment]
        low, high = (None if end is None else cast(type, end) for end in ends)
        if e.type.is_float:
            return low, high
        if e.type.bits < 32 or e.type.kind == "u":  # It wraps, unless it is seen to fit.
            if low is None or high is None:
                return _ANYTHING
            fits = e.type.limits[0] <= low.range[0] and high.range[1] <= e.type.limits[1]
            return (low, high) if fits else _ANYTHING
        if source.type.is_float and self.slack and not is_gather(source):
            return _both(Op.SUB, low, const(1)), _both(Op.ADD, high, const(1))
        return low, high

    def _scale(self, e: Expr, left: Interval, right: Interval) -> Interval:
        if e.op is Op.MUL and self.is_point(e.args[0]):
            left, right = right, left
        (a, b), (c, d) = left, right
        if c is None or d is None:
            return _ANYTHING
        if c is d and (c.attr >= 0 if c.op is Op.CONST else c.range[0] >= 0):
            return _both(e.op, a, c), _both(e.op, b, c)
        if c is d and c.op is Op.CONST:
            return _both(e.op, b, c), _both(e.op, a, c)
        if a is None or b is None:
            return _ANYTHING
        if e.op is Op.DIV and c is not d and not (c.op is Op.CONST and c.attr > 0):
            return _ANYTHING if e.type.is_float else (minimum(a, -b), maximum(-a, b))
        ends = _corners(e.op, (a, b), (c, d))
        return self._widen(ends) if e.op is Op.DIV and e.type.is_float else ends

    def _widen(self, ends: Interval) -> Interval:
        """Allow for a kernel whose quotient or library function differs in the last bits."""
        if not self.slack:
            return ends
        low, high = (
            None if end is None else end + apply(Op.ABS, end) * margin
            for end, margin in zip(ends, (-1e-6, 1e-6), strict=True)
        )
        return low, high


class DriverIntervals(Intervals):
    """Bounds that read no array, so that the driver can work them out.

    Unrolling and inlining turn `shift[c]` into `shift[0]`. That has one value throughout a call,
    but the prelude does not compute it, so it is bounded as `shift[c]` was.
    """

    def is_point(self, e: Expr) -> bool:
        return e.is_uniform and not e.mask & MEMORY


def as_clamp(e: Expr) -> tuple[Expr, Expr | None, Expr | None] | None:
    """`(inner, low, high)` if `e` holds a varying value between uniform limits, or at one."""
    limits: dict[Op, Expr] = {}
    while e.op in (Op.MIN, Op.MAX) and e.op not in limits:
        inner, limit = e.args if e.args[1].is_uniform else e.args[::-1]
        if not limit.is_uniform or inner.is_uniform:
            break
        if e.op is Op.MAX and Op.MIN in limits:  # The outer limit wins where the two cross.
            limit = minimum(limit, limits[Op.MIN])
        limits[e.op], e = limit, inner
    return (e, limits.get(Op.MAX), limits.get(Op.MIN)) if limits else None


def is_clamped(e: Expr) -> bool:
    """Whether it is an integer that is clamped at both ends, to limits that read no array."""
    _, low, high = (e.type == I32 and as_clamp(e)) or (e, None, None)
    return low is not None and high is not None and not (low.mask | high.mask) & MEMORY


def may_escape(e: Expr) -> bool:
    """Whether NaN in the data could take a value anywhere, whatever its intervals say."""
    is_open = any(is_steered(atom) and not is_clamped(atom) for atom in e.form[0])
    return is_open and e.range[1] - e.range[0] > 1 << 30


def ranges_of(box: Sequence[Range], domain: Sequence[Range] = ()) -> dict[Expr, Range]:
    pure = {var(d): ends for d, ends in enumerate(box)}
    return pure | {rvar(d): ends for d, ends in enumerate(domain)}


def hull(a: Box | None, b: Box) -> Box:
    if a is None or a == b:
        return b
    return tuple((minimum(p, r), maximum(q, s)) for (p, q), (r, s) in zip(a, b, strict=True))


def grown(
    f: Func, box: Box, domain: Box | None = None, intervals: type[Intervals] = Intervals
) -> Box:
    """`box`, enlarged to hold all that `f` writes, and reads of itself, while it is computed."""
    if not f.scatters:
        return box
    bounds = intervals(ranges_of(box, f.domain if domain is None else domain))
    own = state_reads(e for e in f.exprs if e.mask & STATE)
    for index in [*(write.index for write in f.writes), *(e.args for e in own)]:
        box = hull(box, tuple(bounds.bounded(i, f.name, f.name) for i in index))
    return box


def demand(
    outputs: Iterable[tuple[Func, Box]],
    follow: Callable[[Func], bool] = lambda f: True,
    slack: bool = True,
    intervals: type[Intervals] = Intervals,
) -> dict[Func, Box]:
    """The box of each Func that is needed for those of `outputs`, among those that `follow`."""
    boxes: dict[Func, Box] = {}
    for f, box in outputs:
        boxes[f] = hull(boxes.get(f), box)
    for f in reversed(funcs(list(boxes))):
        if f not in boxes or f.is_input:
            continue
        boxes[f] = grown(f, boxes[f], intervals=intervals)
        bounds = intervals(ranges_of(boxes[f], f.domain), slack)
        for read in reads_of(f):
            if follow(read.func):
                box = tuple(bounds.bounded(i, f.name, read.func.name) for i in read.args)
                boxes[read.func] = hull(boxes.get(read.func), box)
    return boxes
