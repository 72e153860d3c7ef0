"""Typical values of sizes. Decisions use these, so no kernel depends on the first call's sizes."""

import math
import operator
from collections.abc import Callable, Iterable

import numpy as np

from .expr import DATA, Expr
from .func import Range
from .semantics import compute
from .types import ANNOTATIONS, I32, Op
from .walk import postorder

SIDE = 2039  # of an image. It is odd, so that plans allow for sizes that vectors do not divide.
_UNKNOWN = 6  # an integer that comes from a parameter: a radius, or a number of levels
_LONG = 128  # a constant extent from which a dimension is treated like an image's
_QUICK: dict[Op, Callable[..., float]] = {
    Op.ADD: operator.add,
    Op.MUL: operator.mul,
    Op.MIN: min,
    Op.MAX: max,
    Op.DIV: lambda a, b: a // b if b > 0 else -(a // -b) if b else 0,
    Op.SELECT: lambda test, a, b: a if test else b,
}


def value_at(e: Expr, args: list[float]) -> float:
    """One node's value, given its operands'. Integers are exact, and every parameter is made up."""
    if e.op is Op.CONST:
        return e.attr
    if e.type == I32 and e.op in _QUICK:
        return _QUICK[e.op](*args)
    if e.op in ANNOTATIONS or e.op is Op.OPAQUE:
        return args[0]
    if e.op is Op.READ or not args:
        return _UNKNOWN
    is_exact = e.type.kind in "if" and e.op is not Op.REINTERPRET
    wide = e.type._replace(bits=64) if is_exact else e.type
    types = [np.int64 if arg.type == I32 else arg.type.dtype for arg in e.args]
    return compute(e.op, wide, *map(np.ndarray.astype, map(np.asarray, args), types)).item()


def _value(e: Expr, args: list[float], scale: int) -> float:
    if e.op is Op.SIZE:
        return e.attr.nominal * (scale if e.attr.scales else 1)
    return _UNKNOWN if e.op is Op.CAST and e.type == I32 and e.mask & DATA else value_at(e, args)


def _estimate(root: Expr) -> tuple[float, float]:
    """The value at the nominal sizes, and with the job twice as long along each axis."""
    if root.estimate is None:
        for e in postorder([root], lambda e: e.args if e.estimate is None else ()):
            if e.estimate is None:
                known = [arg.estimate or (0, 0) for arg in e.args]
                e.estimate = (
                    _value(e, [pair[0] for pair in known], 1),
                    _value(e, [pair[1] for pair in known], 2),
                )
                is_place = e.op is Op.CAST and e.args[0].op is Op.OPAQUE and e.args[0].type.is_float
                if is_place and known[0][0] != known[0][1]:
                    side = math.copysign(SIDE, known[0][1] - known[0][0])
                    e.estimate = int(side), int(2 * side)  # A parameter moves it in an image.
    assert root.estimate is not None
    return root.estimate


def nominal(e: Expr) -> int:
    return int(_estimate(e)[0])


def nominal_extent(ends: Range) -> int:
    return max(nominal(ends[1]) - nominal(ends[0]) + 1, 1)


def nominal_volume(box: Iterable[Range]) -> int:
    return math.prod(map(nominal_extent, box))


def is_long(ends: Range) -> bool:
    """Whether a range grows with the job, and so is worth dividing among threads and lanes."""
    doubled = _estimate(ends[1])[1] - _estimate(ends[0])[1] + 1
    return doubled >= _LONG or doubled > 1.25 * nominal_extent(ends)


def is_wide(ends: Range) -> bool:
    """Whether a dimension can fill vectors. A batch is long, but often has just a few items."""
    return is_long(ends) and nominal_extent(ends) > 8
