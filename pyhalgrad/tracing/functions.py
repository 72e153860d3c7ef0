"""NumPy's functions on traced values.

Where NumPy gives a new array, so must these: a node that no other name refers to.
"""

import inspect
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..ir.types import Op
from . import aliases, arrays, ufuncs, views
from .values import FLOAT32, FLOAT64, Traced, is_real_type, lift, unsupported

_UINT8 = np.dtype("uint8")


def _real_type(dtype: Any) -> np.dtype:
    dtype = np.dtype(dtype)
    if not is_real_type(dtype) or not dtype.isnative:
        raise unsupported(f"the type {dtype}")
    return dtype


def _astype(x: Traced, dtype: Any, /, *, copy: bool = True) -> Traced:
    value, dtype = lift(x), _real_type(dtype)
    if value.dtype == dtype and not (copy or value.is_weak):
        return x
    result = views.copy(value) if value.dtype == dtype else arrays.astype(value, dtype)
    result.is_weak = result.is_python = False
    return aliases.as_array(result) if x.alias else result


def _copy(a: Traced) -> Traced:
    result = views.copy(a)
    result.is_python = False
    return aliases.as_array(result)


def _where(condition: Any, x: Any, y: Any) -> Traced:
    return aliases.as_array(ufuncs.choice("where", [lift(condition)], [lift(x), lift(y)]))


def _reduced(
    op: Op, x: Traced, axis: Any, dtype: np.dtype, keepdims: bool, is_mean: bool = False
) -> Traced:
    """`x`, converted to `dtype` and reduced in it; or in a wider type, where that one is unfit."""
    axes, wide = arrays.reduced_axes(x, axis), dtype
    if dtype.kind == "b":
        op, wide = Op.MAX if op is Op.ADD else op, _UINT8
    elif dtype == np.float16:
        wide = FLOAT32
    values = arrays.astype(arrays.astype(x, dtype), wide)
    result = arrays.astype(arrays.reduction(op, values, axes, is_mean), dtype)
    return views.expand_dims(result, axes) if keepdims and axes else result


def _sum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    x = lift(a)
    if dtype is None:
        dtype = x.dtype if x.dtype.kind == "f" else np.sum(np.zeros(1, x.dtype)).dtype
    return _reduced(Op.ADD, x, axis, _real_type(dtype), keepdims)


def _reducer(op: Op, dtype: np.dtype | None = None) -> Callable[..., Traced]:
    def reduced(a: Traced, axis: Any = None, *, keepdims: bool = False) -> Traced:
        return _reduced(op, lift(a), axis, a.dtype if dtype is None else dtype, keepdims)

    return reduced


def _floating(x: Traced) -> Traced:
    return x if x.dtype.kind == "f" else arrays.astype(x, FLOAT64)


def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    x = _floating(lift(a))
    dtype = x.dtype if dtype is None else _real_type(dtype)
    if dtype.kind != "f":
        raise unsupported(f"a mean in {dtype}")
    return _reduced(Op.ADD, x, axis, dtype, keepdims, is_mean=True)


def _var(a: Any, axis: Any = None, *, ddof: float = 0, keepdims: bool = False) -> Traced:
    squares = (a - _mean(a, axis, keepdims=True)) ** 2
    if not ddof:
        return _mean(squares, axis, keepdims=keepdims)
    total = _sum(squares, axis, np.promote_types(squares.dtype, FLOAT32), keepdims=keepdims)
    return arrays.astype(total / float(max(a.size // total.size - ddof, 0)), squares.dtype)


def _norm(x: Traced, ord: None = None, axis: Any = None, keepdims: bool = False) -> Any:
    if ord is not None:
        raise unsupported("np.linalg.norm with `ord`", "The default is the Euclidean norm. ")
    real = _floating(lift(x))
    return np.sqrt(_sum(real * real, axis, keepdims=keepdims))


def _sinc(x: Any) -> Traced:
    angle = math.pi * x
    return arrays.elementwise("sinc_of_angle", [angle], angle.dtype)


def _isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    x, y = lift(a), lift(b)
    y = _floating(y)  # Integers would wrap in the difference.
    is_close = (abs(x - y) <= atol + rtol * abs(y)) & np.isfinite(y) | (x == y)
    return is_close | np.isnan(x) & np.isnan(y) if equal_nan else is_close


def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return views.copy(x)
    largest = float(np.finfo(x.dtype).max)
    ends = largest if posinf is None else posinf, -largest if neginf is None else neginf
    result = lift(x)
    for is_met, value in zip(
        (np.isnan(x), x == math.inf, x == -math.inf), (nan, *ends), strict=True
    ):
        result = ufuncs.choice("where", [is_met], [arrays.astype(lift(value), x.dtype), result])
    return result


def _joiner(axis: int, rank: int) -> Callable[..., Traced]:
    """np.hstack and its kin, which first give each item `rank` axes."""

    def joined(tup: Sequence[Any]) -> Traced:
        parts = [lift(item) for item in tup]
        parts = [x[(None,) * max(min(rank, 2) - x.ndim, 0)] for x in parts]
        parts = [x[..., None] if x.ndim < rank else x for x in parts]
        return views.concatenate(parts, min(axis, parts[0].ndim - 1))

    return joined


def _dot(a: Any, b: Any) -> Any:
    a, b = lift(a), lift(b)
    if a.ndim and b.ndim > 2:
        raise unsupported("np.dot with more than two axes", "Use `@`. ")
    dtype = np.promote_types(a.dtype, b.dtype)  # Here a Python number has a width.
    return a @ b if a.ndim and b.ndim else _astype(a, dtype, copy=False) * b


def _clip(
    a: Any,
    a_min: Any = None,
    a_max: Any = None,
    out: Any = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Traced:
    x = lift(np.asarray(a) if type(a) in (int, float) else a)
    limits = {"maximum": a_min if min is None else min, "minimum": a_max if max is None else max}
    if x.dtype.kind in "iu":  # A Python int beyond the type limits nothing.
        for (name, limit), end in zip(list(limits.items()), arrays.limits(x.dtype), strict=True):
            if type(limit) is int and (limit < end if name == "maximum" else limit > end):
                del limits[name]
    given = {name: lift(limit) for name, limit in limits.items() if limit is not None}
    if not given:
        return ufuncs.store(+x, out)
    if any([limit.dtype != x.dtype for limit in given.values()]):
        x = ufuncs.converted(x, ufuncs.common_type(x, *given.values()))
    for name, limit in given.items():
        x = ufuncs.choice(name, [], [x, ufuncs.converted(limit, x.dtype)])
    return ufuncs.store(x, out)


def _along(a: Traced, axes: Any, key: Any, *rest: Any) -> Traced:
    chosen = arrays.reduced_axes(a, axes)
    return a[(*(key if axis in chosen else slice(None) for axis in range(a.ndim)), *rest)]


def _squeeze(a: Traced, axis: Any = None) -> Traced:
    axes = [i for i, n in enumerate(a.shape) if n == 1] if axis is None else axis
    if any(a.shape[i] != 1 for i in arrays.reduced_axes(a, axes)):
        raise ValueError(f"axis {axis} of shape {a.shape} is longer than 1")
    return _along(a, axes, 0, ...) if a.ndim else a


def _moveaxis(a: Traced, source: Any, destination: Any) -> Traced:
    sources, targets = (normalize_axis_tuple(axes, a.ndim) for axes in (source, destination))
    order = [axis for axis in range(a.ndim) if axis not in sources]
    for target, axis in sorted(zip(targets, sources, strict=True)):
        order.insert(target, axis)
    return views.transpose(a, order)


def _swapaxes(a: Traced, axis1: int, axis2: int) -> Traced:
    order = list(range(a.ndim))
    order[axis1], order[axis2] = order[axis2], order[axis1]
    return views.transpose(a, order)


def _diff(a: Traced, n: int = 1, axis: int = -1) -> Traced:
    if n < 0:
        raise ValueError(f"the order of np.diff must not be negative, but is {n}")
    subtract = np.not_equal if a.dtype.kind == "b" else np.subtract
    for _ in range(n):
        ends = _along(a, axis, slice(1, None)), _along(a, axis, slice(None, -1))
        a = ufuncs.call_ufunc(subtract, ends)
    return a


def _full_like(a: Traced, fill_value: Any, dtype: Any = None) -> Traced:
    dtype = a.dtype if dtype is None else _real_type(dtype)
    return aliases.as_array(ufuncs.filled_like(lift(a), fill_value, dtype))


def _vdot(a: Any, b: Any) -> Traced:
    a, b = lift(a), lift(b)
    if a.size != b.size:
        raise ValueError(f"np.vdot needs equal sizes, not shapes {a.shape} and {b.shape}")
    a, b = (a, b) if a.shape == b.shape else (a.ravel(), b.ravel())
    return ufuncs.sum_of_products(a, b, None)


def _round(a: Traced, decimals: int = 0, out: Any = None) -> Traced:
    scale = 10.0 ** abs(operator.index(decimals))
    result: Any
    if a.dtype.kind in "iu" and decimals >= 0:
        result = views.copy(a)
    elif a.dtype.kind == "b" and decimals:
        raise TypeError("truth values cannot be rounded to decimals")
    elif not decimals:
        result = np.rint(a)
    else:
        result = np.rint(a * scale) / scale if decimals > 0 else np.rint(a / scale) * scale
        result = arrays.astype(result, a.dtype)
    return ufuncs.store(result, out)


FUNCTIONS: dict[Callable, Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    **dict.fromkeys((np.round, np.around), _round),
    np.fix: lambda x: np.trunc(x),
    np.sinc: _sinc,
    np.real: lambda val: val,
    np.nan_to_num: _nan_to_num,
    np.isclose: _isclose,
    np.any: _reducer(Op.MAX, np.dtype(bool)),
    np.all: _reducer(Op.MIN, np.dtype(bool)),
    np.sum: _sum,
    np.mean: _mean,
    np.var: _var,
    np.std: lambda a, axis=None, *, ddof=0, keepdims=False: np.sqrt(
        _var(a, axis, ddof=ddof, keepdims=keepdims)
    ),
    **dict.fromkeys((np.max, np.amax), _reducer(Op.MAX)),
    **dict.fromkeys((np.min, np.amin), _reducer(Op.MIN)),
    np.dot: _dot,
    np.vdot: _vdot,
    np.linalg.norm: _norm,
    np.stack: lambda arrays, axis=0: views.stack(list(arrays), axis),
    np.concatenate: lambda arrays, axis=0: views.concatenate(list(arrays), axis),
    np.vstack: _joiner(0, 2),
    np.hstack: _joiner(1, 1),
    np.dstack: _joiner(2, 3),
    np.transpose: views.transpose,
    np.reshape: views.reshape,
    np.ravel: views.ravel,
    np.broadcast_to: views.broadcast_to,
    np.expand_dims: views.expand_dims,
    np.squeeze: _squeeze,
    np.moveaxis: _moveaxis,
    np.swapaxes: _swapaxes,
    np.flip: lambda m, axis=None: _along(m, axis, slice(None, None, -1)),
    np.diff: _diff,
    np.full_like: _full_like,
    np.zeros_like: lambda a, dtype=None: _full_like(a, 0, dtype),
    np.ones_like: lambda a, dtype=None: _full_like(a, 1, dtype),
    np.astype: _astype,
    np.copy: _copy,
    np.shape: lambda a: a.shape,
    np.ndim: lambda a: a.ndim,
    np.size: lambda a, axis=None: a.size if axis is None else a.shape[axis],
}


def call(function: Callable, args: Sequence[Any], options: dict[str, Any]) -> Any:
    if function not in FUNCTIONS:
        raise unsupported(f"np.{function.__name__}")
    try:
        return FUNCTIONS[function](*args, **options)
    except TypeError:
        try:
            inspect.signature(FUNCTIONS[function]).bind(*args, **options)
        except TypeError as error:
            raise unsupported(f"np.{function.__name__} with these arguments ({error})") from None
        raise
