"""Int32 arithmetic either wraps, or is known to stay within the type.

Bounds analysis and the simplifier need exact integers, and indices are nearly always small. So:

- What can overflow in an ordinary call wraps, as a hash does and as any sum of pixels may.
- The rest stays exact, and the driver checks on each call that it fits.
"""

from collections.abc import Iterator, Mapping

from .bounds import Intervals, ranges_of
from .expr import MAX_RANK, MEMORY, TRUE, VARYING, Expr, const, rvar, var
from .func import Box, Func
from .nominal import nominal
from .program import Requirement
from .simplify import all_of, apply, cast, eq, from_form, may_overflow
from .types import I32, I64, U32, Op
from .walk import Transformer, is_steered, nodes, postorder

_ORDINARY = const(-(1 << 15)), const(1 << 15)  # positions
_EXACT = {Op.ADD, Op.MUL, Op.DIV, Op.MIN, Op.MAX, Op.ABS, Op.SELECT}
_LOWEST, _HIGHEST = map(int, I32.limits)


def _ordinary_bounds() -> Intervals:
    return Intervals({v(d): _ORDINARY for v in (var, rvar) for d in range(MAX_RANK)}, slack=False)


def _is_tame(e: Expr) -> bool:
    """Whether it fits with room to spare in an ordinary call, whatever the arrays hold."""
    low, high = _ordinary_bounds()(e)
    if low is None or high is None:
        return False
    return nominal(low) > _LOWEST and nominal(high) < _HIGHEST


def wrapped(e: Expr) -> Expr:
    """The result of one of the user's operations, made to wrap if it might need to."""
    is_safe = e.type != I32 or not may_overflow(e) or _is_tame(e)
    return e if is_safe else apply(Op.WRAP, e)


def overflow_requirements(boxes: Mapping[Func, Box]) -> Iterator[Requirement]:
    """That the exact arithmetic of each Func fits in int32, throughout its box."""
    for f, box in boxes.items():
        bounds = Intervals(ranges_of(box, f.domain), slack=False)
        ends = (bounds(e) for e in _results(f) if may_overflow(e) and _is_scaled(e))
        tests = dict.fromkeys(
            test
            for low, high in ends
            if low is not None and high is not None
            for test in (_at_most(const(_LOWEST), low), _at_most(high, const(_HIGHEST)))
        )
        if (fits := all_of(tests)) is not TRUE:
            message = (
                f"int32 arithmetic in '{f.name}' overflows at these sizes and parameters. Do it "
                "in hl.i64, or in hl.u32 if it is meant to wrap."
            )
            yield Requirement(fits, (message,))


def _at_most(a: Expr, b: Expr) -> Expr:
    """In 64 bits. As int32, the simplifier would take it for granted."""
    is_sure = not any(e.type == I32 and may_overflow(e) for e in nodes([a, b]))
    return TRUE if is_sure else _in_64_bits(a) <= _in_64_bits(b)


def _in_64_bits(root: Expr) -> Expr:
    """Exact int32 arithmetic, in a type that has room for it in a kernel too."""
    wide: dict[Expr, Expr] = {}
    for e in postorder([root], lambda e: e.args if e.op in _EXACT and e.type == I32 else ()):
        if e.type != I32:
            wide[e] = e
        else:
            wide[e] = (
                apply(e.op, *map(wide.__getitem__, e.args)) if e.op in _EXACT else cast(I64, e)
            )
    return wide[root]


def _results(f: Func) -> list[Expr]:
    """The int32 values that `f` uses, less the parts of sums and what only the driver compares."""
    used = [*f.exprs]
    for e in nodes(f.exprs):
        is_compared = e.op in (Op.LE, Op.EQ) and (e.is_uniform or is_steered(e.args[1]))
        if e.op is Op.WRAP or e.terms is not None or is_compared:
            used += [] if e.op is Op.WRAP else [a for arg in e.args for a in arg.form[0]]
        else:
            used += e.args
    return [e for e in dict.fromkeys(used) if e.type == I32]


def _is_scaled(e: Expr) -> bool:
    """A position plus a few sizes cannot overflow before some buffer is too long."""
    terms, constant = e.form
    is_plain = all(abs(n) == 1 and a.op in (Op.VAR, Op.RVAR, Op.SIZE) for a, n in terms.items())
    return not is_plain or abs(constant) > 1 << 20


def widen_comparisons() -> Transformer:
    """`a < b` is held as `0 <= b - a - 1`. For integers from data, that difference may overflow."""

    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op not in (Op.LE, Op.EQ) or args[1].type != I32 or not e.mask & (VARYING | MEMORY):
            return None
        gap = args[1] - args[0]
        if not (is_steered(gap) or gap.mask & MEMORY) or not may_overflow(gap):
            return None
        terms, constant = gap.form
        sides = [{a: n * sign for a, n in terms.items() if n * sign > 0} for sign in (-1, 1)]
        left, right = (from_form((side, 0)) for side in sides)
        for a, b in (left - constant, right), (left, right + constant):
            if all(not may_overflow(side) or _is_tame(side) for side in (a, b)):
                return (eq if e.op is Op.EQ else Expr.__le__)(_in_order(a), _in_order(b))
        return apply(e.op, const(0, I64), _in_64_bits(gap))

    return Transformer(on_expr=on_expr)


def _in_order(e: Expr) -> Expr:
    """A uint32 that compares as the int32 `e` does. LLVM sees through it."""
    return apply(Op.XOR, cast(U32, e), const(1 << 31, U32))
