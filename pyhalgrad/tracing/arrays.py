"""Elementwise operations, conversions and reductions on traced values."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..ir.expr import ZERO, Expr, const, rvar, var
from ..ir.func import Func, define, reduce
from ..ir.simplify import apply, cast, eq, maximum, minimum, reinterpret, select
from ..ir.types import BOOL, F64, LIBRARY, Op
from .lowering import Lowering, Step
from .values import FLOAT32, OWN, Link, Traced, lift, same_axes, tracing

WHITE = {np.dtype("uint8"): 255, np.dtype("uint16"): 65535}


def _unary(op: Op) -> Callable[[Expr], Expr]:
    return lambda a: apply(op, a) if a.type.is_float else a


def _log(a: Expr) -> Expr:
    return apply(Op.LOG, a)


def _exp(a: Expr) -> Expr:
    return apply(Op.EXP, a)


def _near_zero(a: Expr, series: Sequence[float], elsewhere: Expr) -> Expr:
    """Where `elsewhere` would cancel, a power series that starts with `a`."""
    value = const(series[-1], a.type)
    for coefficient in reversed(series[:-1]):
        value = value * a + coefficient
    return select(apply(Op.ABS, a) < (0.02 if a.type == F64 else 0.2), value * a, elsewhere)


def _log1p(a: Expr) -> Expr:
    return _near_zero(a, [(-1) ** n / (n + 1) for n in range(10)], _log(1 + a))


def _sign(a: Expr) -> Expr:
    return cast(a.type, a > 0) - cast(a.type, a < 0)


def _sign_bit(a: Expr) -> Expr:
    return reinterpret(a.type._replace(kind="i"), a) < 0


def _floor_divide(a: Expr, b: Expr) -> Expr:
    return apply(Op.FLOOR, a / b) if a.type.is_float else select(b < 0, (0 - a) // (0 - b), a // b)


def _remainder(a: Expr, b: Expr) -> Expr:
    return a % b if a.type.is_float else select(eq(b, 0), 0, a - b * _floor_divide(a, b))


def _power(a: Expr, b: Expr) -> Expr:
    real = a.type if a.type.is_float else F64
    value = apply(Op.POW, cast(real, a), cast(real, b))
    return value if a.type.is_float else cast(a.type, apply(Op.ROUND, value))


def _is_nan(a: Expr) -> Expr:
    return apply(Op.IS_NAN, cast(a.type if a.type.is_float else F64, a))


def _is_finite(a: Expr) -> Expr:
    return apply(Op.IS_FINITE, cast(a.type if a.type.is_float else F64, a))


def _passing_nan(extreme: Callable[[Expr, Expr], Expr]) -> Callable[[Expr, Expr], Expr]:
    """Halide's min and max may drop a NaN. Its bits are tested, which leaves fast maths on."""

    def is_nan(a: Expr) -> Expr:
        word = a.type._replace(kind="i")
        infinity = np.array(np.inf, a.type.dtype).view(word.dtype).item()
        return (reinterpret(word, a) & const(word.limits[1], word)) > infinity

    def kept(a: Expr, b: Expr) -> Expr:
        if not a.type.is_float:
            return extreme(a, b)
        return select(is_nan(a) | is_nan(b), math.nan, extreme(a, b))

    return kept


def _truth(a: Expr) -> Expr:
    return a if a.type == BOOL else ~eq(a, 0)


def _softplus(a: Expr, b: Expr) -> Expr:
    top = apply(Op.CUSTOM, maximum(a, b))  # It cancels, so it needs no derivative.
    return top + _log1p(
        select(a > b, _exp(a - top) - 1 + _exp(b - top), _exp(b - top) - 1 + _exp(a - top))
    )


_ARC = {"asin": "arcsin", "acos": "arccos", "atan": "arctan"}
ELEMENTWISE: dict[str, Callable[..., Expr]] = {
    **{
        _ARC.get(op[:4], op[:4]) + op[4:]: _unary(op)
        for op in LIBRARY - {Op.POW, Op.ATAN2, Op.ROUND}
    },
    "add": lambda a, b: a | b if a.type == BOOL else a + b,
    "subtract": Expr.__sub__,
    "multiply": lambda a, b: a & b if a.type == BOOL else a * b,
    "divide": Expr.__truediv__,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": lambda a, b: _sign(a) * (apply(Op.ABS, a) % apply(Op.ABS, b)),
    "power": _power,
    "float_power": _power,
    "negative": lambda a: 0 - a,
    "positive": lambda a: a,
    "conjugate": lambda a: a,
    "absolute": lambda a: apply(Op.ABS, a),
    "fabs": lambda a: apply(Op.ABS, a),
    "sign": _sign,
    "copysign": lambda a, b: select(_sign_bit(b), -apply(Op.ABS, a), apply(Op.ABS, a)),
    "heaviside": lambda a, b: select(eq(a, 0), b, cast(a.type, a > 0)),
    "square": lambda a: a * a,
    "reciprocal": lambda a: 1 / a,
    "cbrt": lambda a: _sign(a) * _power(apply(Op.ABS, a), const(1 / 3, a.type)),
    "rint": _unary(Op.ROUND),
    "exp2": lambda a: _exp(a * math.log(2)),
    "expm1": lambda a: _near_zero(a, [1 / math.factorial(n + 1) for n in range(8)], _exp(a) - 1),
    "log2": lambda a: _log(a) * (1 / math.log(2)),
    "log10": lambda a: _log(a) * (1 / math.log(10)),
    "log1p": _log1p,
    "logaddexp": _softplus,
    "logaddexp2": lambda a, b: _softplus(a * math.log(2), b * math.log(2)) / math.log(2),
    "expit": lambda a: 1 / (1 + _exp(-a)),
    "arctan2": lambda a, b: apply(Op.ATAN2, a, b),
    "hypot": lambda a, b: apply(Op.SQRT, a * a + b * b),
    **dict.fromkeys(("deg2rad", "radians"), lambda a: a * (math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), lambda a: a * (180 / math.pi)),
    "maximum": _passing_nan(maximum),
    "minimum": _passing_nan(minimum),
    "fmax": lambda a, b: select(_is_nan(a), b, select(_is_nan(b), a, maximum(a, b))),
    "fmin": lambda a, b: select(_is_nan(a), b, select(_is_nan(b), a, minimum(a, b))),
    "less": Expr.__lt__,
    "less_equal": Expr.__le__,
    "greater": Expr.__gt__,
    "greater_equal": Expr.__ge__,
    "equal": eq,
    "not_equal": lambda a, b: ~eq(a, b),
    "isnan": _is_nan,
    "isfinite": _is_finite,
    "isinf": lambda a: ~_is_finite(a) & ~_is_nan(a),
    "logical_and": lambda a, b: _truth(a) & _truth(b),
    "logical_or": lambda a, b: _truth(a) | _truth(b),
    "logical_xor": lambda a, b: apply(Op.XOR, _truth(a), _truth(b)),
    "logical_not": lambda a: ~_truth(a),
    "bitwise_and": Expr.__and__,
    "bitwise_or": Expr.__or__,
    "bitwise_xor": lambda a, b: apply(Op.XOR, a, b),
    "invert": Expr.__invert__,
    "left_shift": lambda a, b: apply(Op.SHIFT_LEFT, a, b),
    "right_shift": lambda a, b: apply(Op.SHIFT_RIGHT, a, b),
    "signbit": _sign_bit,
    "ldexp": lambda a, b: a * _power(const(2, a.type), b),
    "where": lambda c, a, b: select(_truth(c), a, b),
    "astype": lambda a: a,
    "first": lambda a, like: a,
    "stop_gradient": lambda a: apply(Op.CUSTOM, a),
    "no_rule": lambda a, *others: apply(Op.NO_RULE, a, *others),
}


def _elementwise(lowering: Lowering, step: Step, *inputs: Func) -> Func:
    name, stretched = step.params
    operands = [
        f[[ZERO if f.rank - 1 - d in ones else var(d) for d in range(f.rank)]]
        for f, ones in zip(inputs, stretched, strict=True)
    ]
    type, value = lowering.type(step.dtype), ELEMENTWISE[name](*operands)
    return define(
        inputs[0].name if name == "astype" else name,
        step.ndim,
        _truth(value) if type == BOOL else cast(type, value),
    )


@lru_cache(maxsize=4096)
def _broadcast(name: str, *shapes: tuple[int, ...]) -> tuple[tuple, tuple[int, ...], tuple]:
    """The params, the shape and the links of an elementwise node."""
    shape = np.broadcast_shapes(*shapes)
    links: list[Link] = []
    stretched = []
    for i, own in enumerate(shapes):
        lead = len(shape) - len(own)
        stretched.append(tuple(a for a, n in enumerate(own) if n != shape[lead + a]))
        links += [((OWN, lead + a), (i, a)) for a in range(len(own)) if a not in stretched[-1]]
    return (name, tuple(stretched)), shape, tuple(links)


def elementwise(name: str, operands: Sequence[Traced], dtype: np.dtype) -> Traced:
    """`operands` have the types that the operation works in; they are broadcast here."""
    params, shape, links = _broadcast(name, *[x.shape for x in operands])
    result = Traced(_elementwise, params, operands, shape, dtype, links)
    result.is_weak = not shape and all([x.is_weak for x in operands])
    return result


def _integer_view(lowering: Lowering, step: Step, real: Func) -> Func:
    """`real`, in [0, 1], in raw units again. As a float it has the slope `step.params`."""
    white, slope = step.params
    raw = cast(lowering.type(step.dtype), apply(Op.ROUND, real.here * white))
    if slope and lowering.structure.in_float64:  # Finite differences must see that slope too.
        raw += cast(raw.type, (real.here - apply(Op.ROUND, real.here * white) / white) * slope)
    return define(
        real.name,
        real.rank,
        apply(Op.CUSTOM, raw, real.here, const(slope, raw.type)) if slope else raw,
    )


def as_integer(real: Traced, dtype: np.dtype, white: int, slope: int = 0) -> Traced:
    """How an integer image that is being differentiated looks to the function."""
    return Traced(_integer_view, (white, slope), [real], real.shape, dtype, same_axes(real.ndim))


def real_behind(x: Traced) -> Traced | None:
    return x.inputs[0] if x.rule is _integer_view and x.dtype in WHITE else None


def astype(x: Traced, dtype: Any) -> Traced:
    dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(dtype)
    if x.is_weak and type(x.number) is int and x.rule is None and dtype.kind == "f":
        x = lift(float(x.number))  # So that 2 and 2.5 make the same program.
    if x.dtype == dtype:
        return x
    if dtype.kind == "f" and (real := real_behind(x)) is not None:
        return as_integer(real, dtype, WHITE[x.dtype], WHITE[x.dtype])
    result = elementwise("astype", [x], dtype)
    result.is_weak = False
    return result


def _scaled(lowering: Lowering, step: Step, f: Func) -> Func:
    return define(f.name, f.rank, cast(lowering.type(step.dtype), f.here) / step.params)


def scale_to_unit(x: Traced) -> Traced:
    if x.dtype not in WHITE:
        return x
    real = real_behind(x)
    return (
        Traced(_scaled, WHITE[x.dtype], [x], x.shape, FLOAT32, same_axes(x.ndim))
        if real is None
        else real
    )


def as_real(x: Any) -> Any:
    """A uint8 or uint16 image as float32 in [0, 1]; in a traced function that costs no pass."""
    value = lift(x)
    if value.dtype not in WHITE:
        return x
    if tracing.depth or isinstance(x, Traced):
        return scale_to_unit(value)
    return (
        x / np.float32(WHITE[value.dtype]) if isinstance(x, np.ndarray) else x / WHITE[value.dtype]
    )


def _reduction(lowering: Lowering, step: Step, f: Func) -> Func:
    op, axes = step.params
    dims = sorted(f.rank - 1 - axis for axis in axes)
    kept = [d for d in range(f.rank) if d not in dims]
    index = [rvar(dims.index(d)) if d in dims else var(kept.index(d)) for d in range(f.rank)]
    box = lowering.box(step.inputs[0])
    return reduce(
        "sum" if op is Op.ADD else op.value, op, len(kept), [box[d] for d in dims], f[index]
    )


def reduced_axes(x: Traced, axis: Any) -> tuple[int, ...]:
    return (
        tuple(range(x.ndim)) if axis is None else tuple(sorted(normalize_axis_tuple(axis, x.ndim)))
    )


def _mean(lowering: Lowering, step: Step, f: Func) -> Func:
    summed, extents = _reduction(lowering, step, f), lowering.extents(step.inputs[0])[::-1]
    count = math.prod((cast(F64, extents[a]) for a in step.params[1]), start=const(1, F64))
    return define("mean", summed.rank, summed.here * cast(summed.type, 1 / count))


def reduction(op: Op, x: Traced, axes: tuple[int, ...], is_mean: bool = False) -> Traced:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    links: list[Link] = [((OWN, new), (0, old)) for new, old in enumerate(kept)]
    shape, rule = [x.shape[axis] for axis in kept], _mean if is_mean else _reduction
    return Traced(rule, (op, axes), [x], shape, x.dtype, links) if axes else x


def _one(lowering: Lowering, step: Step) -> Func:
    return define("one", 0, const(1, lowering.type(step.dtype)))


def one(dtype: np.dtype) -> Traced:
    return Traced(_one, None, (), (), dtype)
