"""Constructors that simplify as they build.

Int32 sums are kept in one canonical form, and every int32 comparison becomes `0 <= sum` or
`0 == sum`. Float arithmetic keeps its order, its rounding and its NaNs.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from .expr import FALSE, TRUE, ZERO, Expr, Form, combine, const, literal, node
from .prove import is_at_most, is_nonnegative
from .semantics import compute
from .types import ANNOTATIONS, BOOL, F64, I32, I64, PREDICATES, ROUNDINGS, Op, Type


@lru_cache(maxsize=1 << 16)
def apply(op: Op, *args: Expr) -> Expr:
    if op in ANNOTATIONS:
        return node(op, args[0].type, args)
    type = BOOL if op in PREDICATES else args[-1 if op in (Op.SELECT, Op.SCRUB) else 0].type
    if op is Op.SELECT:
        return select(*args)
    if op is Op.WIDEN or op is Op.INSIDE:
        return node(op, F64 if op is Op.WIDEN else I32, args)
    if args[0].type == I32 and (simpler := _integer(op, args[0], args[-1])) is not None:
        return simpler
    is_constant = all(arg.op is Op.CONST for arg in args)
    if is_constant and not (type.is_float and any(arg.is_absent for arg in args)):
        return _fold(op, type, args)
    simpler = (_logical if args[0].type == BOOL else _general)(op, args[0], args[-1])
    if simpler is not None:
        return simpler
    return _fold(op, type, args) if is_constant else node(op, type, args)


def rebuild(e: Expr, args: tuple[Expr, ...]) -> Expr:
    """`e` on other operands."""
    if e.op is Op.READ or e.op is Op.SELF:
        return node(e.op, e.type, args, e.attr)
    if e.op is Op.CAST:
        return cast(e.type, args[0])
    return reinterpret(e.type, args[0]) if e.op is Op.REINTERPRET else apply(e.op, *args)


def _fold(op: Op, type: Type, args: Sequence[Expr]) -> Expr:
    operands = [np.asarray(arg.attr).astype(arg.type.dtype) for arg in args]
    return literal(compute(op, type, *operands).item(), type)


def from_form(form: Form) -> Expr:
    terms, constant = form
    parts = [
        atom if terms[atom] == 1 else node(Op.MUL, I32, (atom, const(terms[atom])))
        for atom in sorted(terms, key=lambda atom: atom.digest)
    ]
    if constant or not parts:
        parts.append(const(constant))
    result = parts[0]
    for part in parts[1:]:
        result = node(Op.ADD, I32, (result, part))
    return result


def _integer(op: Op, a: Expr, b: Expr) -> Expr | None:
    if op is Op.ADD or op is Op.SUB:
        return from_form(combine(a.form, b.form, 1 if op is Op.ADD else -1))
    if op is Op.NEG:
        return a * -1
    if op is Op.WRAP:
        return None if may_overflow(a) else a
    if op is Op.MUL and (a.op is Op.CONST or b.op is Op.CONST):
        a, b = (b, a) if a.op is Op.CONST else (a, b)
        return from_form(combine(({}, 0), a.form, b.attr))
    if op is Op.MIN or op is Op.MAX:
        if is_at_most(a, b):
            return a if op is Op.MIN else b
        if is_at_most(b, a):
            return b if op is Op.MIN else a
        return node(op, I32, (a, b) if a.digest < b.digest else (b, a))
    if op is Op.LT or op is Op.LE:
        gap = b - a - int(op is Op.LT)
        if is_nonnegative(gap.form):
            return TRUE
        return FALSE if is_at_most(gap, const(-1)) else node(Op.LE, BOOL, (ZERO, gap))
    if op is Op.EQ:
        gap = b - a
        if gap.op is Op.CONST or not gap.range[0] <= 0 <= gap.range[1]:
            return TRUE if gap is ZERO else FALSE
        return node(Op.EQ, BOOL, (ZERO, min(gap, -gap, key=lambda e: e.digest)))
    if (op is Op.DIV or op is Op.MOD) and b.op is Op.CONST and b.attr > 0:
        return _divide(op, a, b.attr)
    longest = 31 if a.op is Op.CONST else 16  # A constant bound must not wrap.
    if op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT) and b.op is Op.CONST and 0 <= b.attr < longest:
        return a * (1 << b.attr) if op is Op.SHIFT_LEFT else a // (1 << b.attr)
    if op in (Op.AND, Op.OR, Op.XOR) and (a.op is Op.CONST) != (b.op is Op.CONST):
        return _masked(op, b, a.attr) if a.op is Op.CONST else _masked(op, a, b.attr)
    return a if op is Op.ABS and a.range[0] >= 0 else None


def may_overflow(e: Expr) -> bool:
    """Whether int32 arithmetic can leave the type, going by its operands' constant ranges."""
    if e.terms is None:  # A range that reaches a limit may have been cut short there.
        can_grow = e.op in (Op.MUL, Op.ABS, Op.DIV, Op.SHIFT_LEFT, Op.SHIFT_RIGHT)
        return can_grow and (e.range[0] <= I32.limits[0] or e.range[1] >= I32.limits[1])
    terms, constant = e.terms
    least = constant + sum(n * atom.range[n < 0] for atom, n in terms.items())
    most = constant + sum(n * atom.range[n > 0] for atom, n in terms.items())
    return least < I32.limits[0] or most > I32.limits[1] or any(map(may_overflow, terms))


def _masked(op: Op, a: Expr, mask: int) -> Expr | None:
    """A mask of the lowest bits, as in a mosaic's `x & 1` or `x ^ 1`, is a remainder."""
    k = 1 << (~mask if mask < 0 else mask).bit_length()
    if k > 256 or (mask < 0 and op is not Op.AND):
        return None
    whole, rest = a // k * k, a % k
    if mask == -k:
        return whole
    if mask != k - 1:  # Other masks act on the remainder alone, which keeps the result bounded.
        low_bits = node(op, I32, (rest, const(mask % k))) % k
        is_reduced = rest is a or rest.op is Op.CONST
        return None if is_reduced else low_bits + (0 if op is Op.AND and mask > 0 else whole)
    return rest if op is Op.AND else whole + (mask if op is Op.OR else mask - rest)


def _divide(op: Op, a: Expr, k: int) -> Expr:
    """Take the whole multiples of `k` out of a quotient or a remainder."""
    terms, constant = a.form
    whole = from_form(({t: n // k for t, n in terms.items() if n % k == 0}, constant // k))
    rest = from_form(({t: n for t, n in terms.items() if n % k}, constant % k))
    lowest = int(rest.range[0] // k)
    if lowest == rest.range[1] // k:
        return whole + lowest if op is Op.DIV else rest - lowest * k
    inner = rest - constant % k
    if op is Op.DIV and inner.op is Op.DIV and inner.args[1].op is Op.CONST:
        m = inner.args[1].attr
        if 0 < m * k < 1 << 20:
            return whole + (inner.args[0] + constant % k * m) // (m * k)
    result = node(op, I32, (rest, const(k)))
    return whole + result if op is Op.DIV else result


def _logical(op: Op, a: Expr, b: Expr) -> Expr | None:
    if op is Op.NOT:
        if a.op is Op.LE and a.args[0].type == I32:
            return a.args[1] < 0
        return a.args[0] if a.op is Op.NOT else None
    if op is Op.AND or op is Op.OR:
        neutral = TRUE if op is Op.AND else FALSE
        if a is b or a is neutral or b is neutral:
            return b if a is neutral else a
        if a.op is Op.CONST or b.op is Op.CONST:
            return ~neutral
    return None


def _is_masked(e: Expr) -> bool:
    return e.op is Op.SELECT and e.args[2].equals(0)


def _general(op: Op, a: Expr, b: Expr) -> Expr | None:
    if op is Op.ADD or op is Op.SUB:
        if b.is_absent:
            return a
        if op is Op.ADD and a.is_absent:
            return b
        if op is Op.SUB and a.equals(0) and a.type.is_float:  # That is how Halide writes -b.
            return -b
        if _is_masked(a) and _is_masked(b) and a.args[0] is b.args[0]:
            return select(a.args[0], apply(op, a.args[1], b.args[1]), 0)
        if b.op is Op.NEG:
            return apply(Op.SUB if op is Op.ADD else Op.ADD, a, b.args[0])
    elif op is Op.MUL:
        if a.is_absent or b.equals(1):
            return a
        if b.is_absent or a.equals(1):
            return b
    elif op is Op.DIV and (b.equals(1) or a.is_absent):
        return a
    elif op is Op.POW and (b.equals(1) or b.equals(2)):
        return a if b.equals(1) else a * a
    elif op is Op.NEG and (a.op is Op.NEG or a.is_absent):
        return a.args[0] if a.args else a
    elif op is Op.ROUNDED and (a.op is Op.ROUNDED or a.is_absent):
        return a
    elif op is Op.MIN or op is Op.MAX:
        neutral = a.type.limits[op is Op.MIN]
        if a is b or a.equals(neutral) or b.equals(neutral):
            return b if a.equals(neutral) else a
    elif op is Op.SCRUB and (a is b or a.op is Op.CONST or b.equals(0)):
        return const(0, b.type) if a.equals(0) else b
    elif op in ROUNDINGS and a.op in ROUNDINGS:
        return a
    return None


def select(condition: Expr, a: Expr | float, b: Expr | float) -> Expr:
    type = a.type if isinstance(a, Expr) else b.type if isinstance(b, Expr) else I32
    a, b = (v if isinstance(v, Expr) else const(v, type) for v in (a, b))
    if condition.op is Op.CONST or a is b:
        return b if condition is FALSE else a
    if condition.op is Op.NOT:
        return select(condition.args[0], b, a)
    if a.op is Op.SELECT and a.args[0] is condition:
        a = a.args[1]
    return node(Op.SELECT, type, (condition, a, b))


def cast(type: Type, e: Expr) -> Expr:
    if e.type == type:
        return e
    if e.op is Op.CONST:
        # An int32 constant may be a size past the type's limits, which the driver is to refuse.
        is_kept = e.is_absent if e.type.is_float else type == I64
        return const(e.attr, type) if is_kept else _fold(Op.CAST, type, [e])
    if e.op is Op.CAST and e.args[0].type == type and e.type.bits >= type.bits:
        is_lossless = e.type.is_float == type.is_float and e.type != BOOL
        if is_lossless:
            return e.args[0]
    return node(Op.CAST, type, (e,))


def reinterpret(type: Type, e: Expr) -> Expr:
    if not type.is_float and not e.type.is_float:
        return cast(type, e)
    return e if e.type == type else node(Op.REINTERPRET, type, (e,))


def eq(a: Expr, b: Expr | float) -> Expr:
    return a._with(Op.EQ, b)


def minimum(a: Expr, b: Expr | float) -> Expr:
    return a._with(Op.MIN, b)


def maximum(a: Expr, b: Expr | float) -> Expr:
    return a._with(Op.MAX, b)


def clamp(e: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return maximum(minimum(e, high), low)


def within(e: Expr, low: Expr, high: Expr) -> Expr:
    return (low <= e) & (e <= high)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = TRUE
    for condition in conditions:
        result &= condition
    return result


def total(terms: Sequence[Expr]) -> Expr:
    """The sum, as a balanced tree so that long ones stay shallow."""
    if len(terms) == 1:
        return terms[0]
    return total(terms[: len(terms) // 2]) + total(terms[len(terms) // 2 :])


def mux(position: Expr, options: Sequence[Expr], first: int = 0) -> Expr:
    """`options[position - first]`; the last one for any position out of range."""
    result = options[-1]
    for i in reversed(range(len(options) - 1)):
        result = select(eq(position, first + i), options[i], result)
    return result


def operands(op: Op, e: Expr) -> list[Expr]:
    """The leaves of a tree of `op`, from left to right."""
    leaves, stack = [], [e]
    while stack:
        e = stack.pop()
        if e.op is op:
            stack.extend(reversed(e.args))
        else:
            leaves.append(e)
    return leaves
