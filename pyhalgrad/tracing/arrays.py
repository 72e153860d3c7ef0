"""Elementwise operations, conversions and reductions on traced values."""

import math
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..ir.expr import ZERO, const, rvar, var
from ..ir.func import Func, define, reduce
from ..ir.integers import wrapped
from ..ir.program import Requirement
from ..ir.simplify import apply, cast
from ..ir.types import F32, F64, I64, Op
from . import views
from .formulas import ELEMENTWISE, converted
from .lowering import Lowering, Step
from .values import FLOAT32, FLOAT64, OWN, Link, Traced, leaf, lift, same_axes, tracing

WHITE = {np.dtype("uint8"): 255, np.dtype("uint16"): 65535}


def _elementwise(lowering: Lowering, step: Step, *inputs: Func) -> Func:
    name, stretched = step.params
    operands = [
        f[[ZERO if f.rank - 1 - d in ones else var(d) for d in range(f.rank)]]
        for f, ones in zip(inputs, stretched, strict=True)
    ]
    if name != "no_rule":  # As in NumPy, float16 is computed in float32 and then rounded.
        operands = [cast(F32, a) if a.type.dtype == np.float16 else a for a in operands]
    value = converted(lowering.type(step.dtype), wrapped(ELEMENTWISE[name](*operands)))
    return define(inputs[0].name if name == "astype" else name, step.ndim, value)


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


def on_reals(move: Callable[..., Traced], options: Sequence[Traced]) -> Traced:
    """`move(*options)`, which picks among the elements of arrays of one type.

    Where some are integer images that are being differentiated, the result keeps a real behind it.
    """
    if all([real_behind(x) is None for x in options]):
        return move(*options)
    reals, dtype = list(map(scale_to_unit, options)), options[0].dtype
    widest = np.result_type(*(x.dtype for x in reals))
    return as_integer(move(*(astype(x, widest) for x in reals)), dtype, WHITE[dtype])


def _from_halves(lowering: Lowering, step: Step, high: Func, low: Func) -> Func:
    word = I64._replace(kind="u")
    bits = cast(word, high.here) * 2**32 + cast(word, low.here)
    return define("integer", 0, cast(lowering.type(step.dtype), bits))


def from_halves(number: int, dtype: np.dtype) -> Traced:
    halves = [leaf(float(half), (), FLOAT64) for half in divmod(number % 2**64, 2**32)]
    return Traced(_from_halves, None, halves, (), dtype)


def _limited(lowering: Lowering, step: Step, f: Func) -> Func:
    low, high, message = step.params
    for op, limit in ((Op.MIN, low), (Op.MAX, high)):
        if f.type.limits[0] < limit < f.type.limits[1]:
            point = [rvar(d) for d in range(f.rank)]
            box = lowering.box(step.inputs[0])
            extreme = reduce(op.value, op, 0, box, f[point]).here if f.rank else f.here
            holds = extreme >= limit if op is Op.MIN else extreme <= limit
            lowering.requirements.append(Requirement(holds, (message, ""), (extreme,)))
    return f


def limited(x: Traced, low: float, high: float, message: str) -> Traced:
    """The integers `x`. If one is out of range, the call raises a ValueError that ends with it."""
    return Traced(_limited, (low, high, message), [x], x.shape, x.dtype, same_axes(x.ndim))


def is_python_int(x: Traced) -> bool:
    return x.is_python and x.dtype.kind in "iu"


@cache
def limits(dtype: np.dtype) -> tuple[int, int]:
    return np.iinfo(dtype).min, np.iinfo(dtype).max


def _python_int_for(x: Traced, dtype: np.dtype) -> Traced:
    """A Python int never wraps."""
    if dtype.kind not in "iu":  # As a float, so that 2 and 2.5 make the same program.
        return x if x.number is None else lift(float(x.number))
    low, high = limits(dtype)
    if x.number is None:
        return limited(x, low, high, f"a Python integer is out of bounds for {dtype}: ")
    if not low <= x.number <= high:
        raise OverflowError(f"Python integer {x.number} out of bounds for {dtype}")
    return x


def astype(x: Traced, dtype: Any) -> Traced:
    """`x` itself, if it has that type."""
    dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(dtype)
    if is_python_int(x):
        x = _python_int_for(x, dtype)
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
        return views.copy(scale_to_unit(value))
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
    return define("mean", summed.rank, summed.here / cast(summed.type, count))


def reduction(op: Op, x: Traced, axes: tuple[int, ...], is_mean: bool = False) -> Traced:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    links: list[Link] = [((OWN, new), (0, old)) for new, old in enumerate(kept)]
    shape, rule = [x.shape[axis] for axis in kept], _mean if is_mean else _reduction
    return Traced(rule, (op, axes), [x], shape, x.dtype, links) if axes else views.copy(x)


def _one(lowering: Lowering, step: Step) -> Func:
    return define("one", 0, const(1, lowering.type(step.dtype)))


def one(dtype: np.dtype) -> Traced:
    return Traced(_one, None, (), (), dtype)
