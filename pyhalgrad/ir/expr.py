"""Expression nodes. They are interned, so equal expressions are the same object."""

from __future__ import annotations

import weakref
from functools import cache, lru_cache
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .types import BOOL, I32, Op, Type

if TYPE_CHECKING:
    from .func import Func

# An expression's mask says what it depends on.
MAX_RANK = 24
PURE_VARS = (1 << MAX_RANK) - 1
DOMAIN_VARS = PURE_VARS << MAX_RANK
VARS = PURE_VARS | DOMAIN_VARS
STATE = 1 << 2 * MAX_RANK  # the enclosing scan or loop
MEMORY = STATE << 1  # an array or a Func, as opposed to scalars passed by value
DATA = STATE << 2  # any input's values, directly or through Funcs
TILED = STATE << 3  # the tile being computed
VARYING = VARS | STATE

# An int32 expression as a sum of multiples of other expressions, plus a constant.
Form = tuple[dict["Expr", int], int]


class Size(NamedTuple):
    """Names a run-time extent. Schedules are made for `nominal`, and never for its real value."""

    slot: int
    nominal: int
    scales: bool  # it grows with the job, like an image's width and unlike a kernel's
    least: int = 1  # that it can be


class _WrittenZero(float):
    """See `literal`."""

    def __repr__(self) -> str:
        return f"written {float(self)}"


class Expr:
    __slots__ = (
        "__weakref__",
        "args",
        "attr",
        "depth",
        "digest",
        "estimate",
        "mask",
        "op",
        "range",
        "terms",
        "type",
    )
    op: Op
    type: Type
    args: tuple[Expr, ...]
    attr: Any
    mask: int
    depth: int
    digest: bytes  # of the structure alone: the same in every process, and blind to names
    range: tuple[float, float]  # constant bounds that hold for any input, even NaN
    terms: Form | None
    estimate: tuple[float, float] | None

    @property
    def form(self) -> Form:
        return self.terms or ({self: 1}, 0)

    @property
    def func(self) -> Func:
        return self.attr[0]

    @property
    def is_uniform(self) -> bool:
        """Whether it has one value throughout a call."""
        return not self.mask & VARYING

    def equals(self, value: float) -> bool:
        return self.op is Op.CONST and self.attr == value

    @property
    def is_absent(self) -> bool:
        """Whether it is a zero that even NaN or infinity leaves zero, as a missing tangent is."""
        return self.equals(0) and type(self.attr) is not _WrittenZero

    def _with(self, op: Op, other: Expr | float, swap: bool = False) -> Expr:
        operand = other if isinstance(other, Expr) else const(other, self.type)
        return simplify.apply(op, operand, self) if swap else simplify.apply(op, self, operand)

    def __add__(self, other: Expr | float) -> Expr:
        return self._with(Op.ADD, other)

    def __radd__(self, other: float) -> Expr:
        return self._with(Op.ADD, other, True)

    def __sub__(self, other: Expr | float) -> Expr:
        return self._with(Op.SUB, other)

    def __rsub__(self, other: float) -> Expr:
        return self._with(Op.SUB, other, True)

    def __mul__(self, other: Expr | float) -> Expr:
        return self._with(Op.MUL, other)

    def __rmul__(self, other: float) -> Expr:
        return self._with(Op.MUL, other)

    def __truediv__(self, other: Expr | float) -> Expr:
        return self._with(Op.DIV, other)

    __floordiv__ = __truediv__

    def __rtruediv__(self, other: float) -> Expr:
        return self._with(Op.DIV, other, True)

    def __mod__(self, other: Expr | float) -> Expr:
        return self._with(Op.MOD, other)

    def __lt__(self, other: Expr | float) -> Expr:
        return self._with(Op.LT, other)

    def __le__(self, other: Expr | float) -> Expr:
        return self._with(Op.LE, other)

    def __gt__(self, other: Expr | float) -> Expr:
        return self._with(Op.LT, other, True)

    def __ge__(self, other: Expr | float) -> Expr:
        return self._with(Op.LE, other, True)

    def __and__(self, other: Expr) -> Expr:
        return self._with(Op.AND, other)

    def __or__(self, other: Expr) -> Expr:
        return self._with(Op.OR, other)

    def __neg__(self) -> Expr:
        return simplify.apply(Op.NEG, self)

    def __invert__(self) -> Expr:
        return simplify.apply(Op.NOT, self)

    def __bool__(self) -> bool:
        raise TypeError("an Expr has no truth value; compare it with TRUE")

    def __repr__(self) -> str:
        from .printer import show

        return show(self)


_interned: weakref.WeakValueDictionary[tuple, Expr] = weakref.WeakValueDictionary()


def node(op: Op, type: Type, args: tuple[Expr, ...] = (), attr: Any = None) -> Expr:
    """The node exactly as given. `simplify.apply` is the usual way to make one."""
    key = (op, type, args, repr(attr) if isinstance(attr, float) else attr)
    e = _interned.get(key)
    if e is not None:
        return e
    e = Expr()
    e.op, e.type, e.args, e.attr, e.estimate = op, type, args, attr, None
    mask = depth = 0
    for arg in args:
        mask |= arg.mask
        depth = max(depth, arg.depth)
    if op is Op.READ:
        label = attr[0].digest + bytes([attr[1]])
        mask |= attr[0].mask
    else:
        label = repr(attr).encode()
        if op is Op.VAR or op is Op.RVAR:
            mask |= 1 << attr + (MAX_RANK if op is Op.RVAR else 0)
        elif op is Op.SELF:
            mask |= STATE | MEMORY | DATA
        elif op is Op.TILE:
            mask |= TILED
    e.mask, e.depth = mask, depth + 1
    parts = [f"{op} {type.kind}{type.bits}".encode(), label, *(arg.digest for arg in args)]
    e.digest = blake2b(b"\0".join(parts), digest_size=16).digest()
    e.terms = _terms(e) if type == I32 else None
    e.range = type.limits if type.is_float else _range(e)
    _interned[key] = e
    return e


def combine(a: Form, b: Form, factor: int = 1) -> Form:
    """`a + factor * b`."""
    terms = dict(a[0])
    for atom, count in b[0].items():
        total = terms.get(atom, 0) + factor * count
        if total:
            terms[atom] = total
        else:
            terms.pop(atom, None)
    return terms, a[1] + factor * b[1]


def _terms(e: Expr) -> Form | None:
    if e.op is Op.CONST:
        return {}, e.attr
    if e.op is Op.ADD:
        return combine(e.args[0].form, e.args[1].form)
    if e.op is Op.MUL and e.args[1].op is Op.CONST:
        return combine(({}, 0), e.args[0].form, e.args[1].attr)
    return None


def _range(e: Expr) -> tuple[float, float]:
    op, limits = e.op, e.type.limits
    if op is Op.CONST:
        return e.attr, e.attr
    if op is Op.SIZE:
        return e.attr.least, limits[1]
    if not e.args or e.args[-1].type.is_float or op in (Op.READ, Op.SELF):
        return limits
    (a, b), (c, d) = e.args[0].range, e.args[-1].range
    if op is Op.ADD:
        low, high = a + c, b + d
    elif op is Op.MUL:
        low, high = min(a * c, a * d, b * c, b * d), max(a * c, a * d, b * c, b * d)
    elif op is Op.DIV and c == d > 0:
        low, high = a // c, b // c
    elif op is Op.MOD or (op is Op.AND and c >= 0):
        low, high = 0, max(abs(c), abs(d), 1) - (op is Op.MOD)
    elif op is Op.MIN or op is Op.MAX:
        low, high = (min(a, c), min(b, d)) if op is Op.MIN else (max(a, c), max(b, d))
    elif op is Op.SELECT:
        low, high = min(e.args[1].range[0], c), max(e.args[1].range[1], d)
    elif op is Op.ABS:
        low, high = 0, max(-a, b)
    elif op is Op.SHIFT_RIGHT and c == d >= 0:
        low, high = int(a) >> int(c), int(b) >> int(c)
    elif op in (Op.CAST, Op.OPAQUE) and e.type != BOOL:
        low, high = a, b
    else:
        return limits
    if limits[0] <= low and high <= limits[1]:
        return low, high
    exact = e.type == I32 and op is not Op.CAST  # The rest wrap.
    return (max(low, limits[0]), min(high, limits[1])) if exact else limits


@lru_cache(maxsize=1 << 12)
def _int32(value: int) -> Expr:
    """It does not wrap: the driver works out sizes in 64 bits, and checks them there."""
    return node(Op.CONST, I32, (), value)


def const(value: float, type: Type = I32) -> Expr:
    if type.is_float:
        with np.errstate(over="ignore"):
            return node(Op.CONST, type, (), float(type.dtype.type(value)))
    if type == I32:
        return _int32(int(value))
    low, high = type.limits
    return node(Op.CONST, type, (), int((int(value) - low) % (high - low + 1) + low))


def literal(value: float, type: Type) -> Expr:
    """A number in the user's program. Unlike a `const` zero, its product with NaN is NaN."""
    found = const(value, type)
    is_zero = type.is_float and found.attr == 0
    return node(Op.CONST, type, (), _WrittenZero(found.attr)) if is_zero else found


@cache
def var(position: int) -> Expr:
    return node(Op.VAR, I32, (), position)


@cache
def rvar(position: int) -> Expr:
    return node(Op.RVAR, I32, (), position)


def variables(rank: int) -> tuple[Expr, ...]:
    return tuple(var(d) for d in range(rank))


def free_variables(*exprs: Expr) -> list[Expr]:
    """The variables that `exprs` use: pure ones first, each kind in order."""
    mask = 0
    for e in exprs:
        mask |= e.mask & VARS
    bits = [i for i in range(mask.bit_length()) if mask >> i & 1]
    return [var(i) if i < MAX_RANK else rvar(i - MAX_RANK) for i in bits]


def size(slot: int, nominal: int = 16, scales: bool = False, least: int = 1) -> Expr:
    return node(Op.SIZE, I32, (), Size(slot, max(nominal, least), scales, least))


TRUE, FALSE, ZERO, ONE = const(1, BOOL), const(0, BOOL), const(0), const(1)

from . import simplify  # noqa: E402  (the operators above simplify, and that needs Expr)
