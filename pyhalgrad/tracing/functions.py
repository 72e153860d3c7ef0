"""NumPy's functions on traced values."""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from ..ir.types import Op
from . import arrays, views
from .values import FLOAT32, FLOAT64, Traced, lift, unsupported

_PYTHON_TYPES = {"f": float, "i": int, "b": np.dtype(bool)}
_COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}


def _kind(x: Traced) -> Any:
    """What NumPy's promotion rules see: a Python number has a kind, but no width."""
    return _PYTHON_TYPES[x.dtype.kind] if x.is_weak and not x.ndim else x.dtype


def _converted(x: Traced, dtype: np.dtype) -> Traced:
    if x.dtype is dtype:
        return x
    result = arrays.astype(x, dtype)
    result.is_weak = x.is_weak
    return result


def _whole_power(x: Traced, n: int) -> Traced:
    if n < 0:
        return 1.0 / _whole_power(x, -n)
    if n < 2:
        return x if n else _full_like(x, 1)
    half = call_ufunc(np.square, [_whole_power(x, n // 2)])
    return half * x if n % 2 else half


@cache
def _promoted(ufunc: np.ufunc, *kinds: Any) -> tuple[tuple[np.dtype, ...], np.dtype]:
    """The types that `ufunc` converts its operands to, and its result's."""
    *types, dtype = ufunc.resolve_dtypes((*kinds, None))
    return tuple(types), dtype


def call_ufunc(ufunc: np.ufunc, args: Sequence[Any]) -> Any:
    name = ufunc.__name__
    if name in _COMPOSITE_UFUNCS:
        return _COMPOSITE_UFUNCS[name](*args)
    if name not in arrays.ELEMENTWISE:
        raise unsupported(f"np.{name}")
    if name == "power" and type(args[1]) is int and abs(args[1]) <= 64:
        return _whole_power(lift(args[0]), args[1])
    operands = [lift(arg) for arg in args]
    types, dtype = _promoted(ufunc, *[_kind(x) for x in operands])
    if name in _COMPARISONS and any(x.is_weak and x.dtype.kind == "i" for x in operands):
        # As in NumPy, `uint8 < 300` is true, though 300 is no uint8.
        types = tuple(np.dtype("int64") if t.kind in "iuO" else t for t in types)
    operands = list(map(_converted, operands, types))
    if name in ("maximum", "minimum"):
        return _choice(name, [], operands)
    return arrays.elementwise(name, operands, dtype)


def _choice(name: str, conditions: Sequence[Traced], options: Sequence[Traced]) -> Traced:
    """A choice among integer images that are being differentiated keeps the real one behind it."""
    dtype = options[0].dtype
    if all(arrays.real_behind(x) is None for x in options):
        return arrays.elementwise(name, [*conditions, *options], dtype)
    reals = list(map(arrays.scale_to_unit, options))
    widest = np.result_type(*(x.dtype for x in reals))
    chosen = _choice(name, conditions, [x.astype(widest) for x in reals])
    return arrays.as_integer(chosen, dtype, arrays.WHITE[dtype])


def _where(condition: Any, x: Any, y: Any) -> Traced:
    x, y = lift(x), lift(y)
    dtype = _promoted(np.maximum, _kind(x), _kind(y))[1]
    return _choice("where", [lift(condition)], [_converted(x, dtype), _converted(y, dtype)])


def _reducer(op: Op) -> Callable[..., Traced]:
    def reduced(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
        x = lift(a)
        if dtype is None and op is Op.ADD and x.dtype.kind != "f":
            dtype = np.sum(np.zeros(1, x.dtype)).dtype
        axes = arrays.reduced_axes(x, axis)
        result = arrays.reduction(op, x if dtype is None else x.astype(dtype), axes)
        return views.expand_dims(result, axes) if keepdims and axes else result

    return reduced


_sum = _reducer(Op.ADD)


def _mean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Traced:
    x = lift(a)
    dtype = dtype or (x.dtype if x.dtype.kind == "f" else FLOAT64)
    axes = arrays.reduced_axes(x, axis)
    wide = np.promote_types(dtype, FLOAT32)  # A float16 sum would overflow.
    result = arrays.reduction(Op.ADD, x.astype(wide), axes, is_mean=True).astype(dtype)
    return views.expand_dims(result, axes) if keepdims and axes else result


def _var(a: Any, axis: Any = None, *, ddof: int = 0, keepdims: bool = False) -> Traced:
    squares = _mean((a - _mean(a, axis, keepdims=True)) ** 2, axis, keepdims=keepdims)
    return squares * (a.size / (a.size - ddof * squares.size)) if ddof else squares


def _logical_reducer(op: Op) -> Callable[..., Traced]:
    def reduced(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
        return _reducer(op)(a != 0, axis, np.uint8, keepdims=keepdims) != 0

    return reduced


def _sinc(x: Any) -> Any:
    angle = math.pi * x
    return np.where(abs(angle) < 1e-2, 1 - angle**2 / 6 + angle**4 / 120, np.sin(angle) / angle)


def _nan_to_num(x: Any, *, nan: float = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind != "f":
        return x
    largest = float(np.finfo(x.dtype).max)
    ends = largest if posinf is None else posinf, -largest if neginf is None else neginf
    return np.where(np.isnan(x), nan, np.where(np.isinf(x), np.where(x > 0, *ends), x))


def _joiner(axis: int, rank: int) -> Callable[..., Traced]:
    """np.hstack and its kin, which first give each item `rank` axes."""

    def joined(tup: Sequence[Any]) -> Traced:
        parts = [lift(item) for item in tup]
        parts = [x[(None,) * max(min(rank, 2) - x.ndim, 0)] for x in parts]
        parts = [x[..., None] if x.ndim < rank else x for x in parts]
        return views.concatenate(parts, min(axis, parts[0].ndim - 1))

    return joined


def _matmul(a: Any, b: Any) -> Traced:
    a, b = lift(a), lift(b)
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        return _sum(a * b, -1)
    return _sum(a[..., None] * (b if a.ndim == 1 else b[..., None, :, :]), -2)


def _dot(a: Any, b: Any) -> Traced:
    if lift(b).ndim > 2:
        raise unsupported("np.dot with more than two axes", "Use `@`. ")
    return _matmul(a, b) if lift(a).ndim and lift(b).ndim else lift(a) * b


def _clip(
    a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Traced:
    for limit, keep in (
        (a_min, np.maximum),
        (min, np.maximum),
        (a_max, np.minimum),
        (max, np.minimum),
    ):
        a = a if limit is None else keep(a, limit)
    return a


def _along(a: Traced, axes: Any, key: Any) -> Traced:
    chosen = arrays.reduced_axes(a, axes)
    return a[tuple(key if axis in chosen else slice(None) for axis in range(a.ndim))]


def _squeeze(a: Traced, axis: Any = None) -> Traced:
    axes = [i for i, n in enumerate(a.shape) if n == 1] if axis is None else axis
    if any(a.shape[i] != 1 for i in arrays.reduced_axes(a, axes)):
        raise ValueError(f"axis {axis} of shape {a.shape} is longer than 1")
    return _along(a, axes, 0)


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
    for _ in range(n):
        a = _along(a, axis, slice(1, None)) - _along(a, axis, slice(None, -1))
    return a


def _full_like(a: Traced, fill_value: Any, dtype: Any = None) -> Traced:
    dtype = np.dtype(dtype or a.dtype)
    return arrays.elementwise("first", [lift(fill_value).astype(dtype), a], dtype)


def _vdot(a: Any, b: Any) -> Traced:
    a, b = lift(a), lift(b)
    return _sum(a * b if a.shape == b.shape else a.ravel() * b.ravel())


def _round(a: Traced, decimals: int = 0) -> Any:
    return np.rint(a * 10.0**decimals) / 10.0**decimals if decimals else np.rint(a)


_COMPOSITE_UFUNCS: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "divmod": lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)),
    "modf": lambda a: (a - np.trunc(a), np.trunc(a)),
}

FUNCTIONS: dict[Callable, Callable[..., Any]] = {
    np.where: _where,
    np.clip: _clip,
    **dict.fromkeys((np.round, np.around), _round),
    np.fix: np.trunc,
    np.sinc: _sinc,
    np.real: lambda val: val,
    np.nan_to_num: _nan_to_num,
    np.isclose: lambda a, b, rtol=1e-5, atol=1e-8: (abs(a - b) <= atol + rtol * abs(b)) | (a == b),
    np.any: _logical_reducer(Op.MAX),
    np.all: _logical_reducer(Op.MIN),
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
    np.linalg.norm: lambda x, *, axis=None, keepdims=False: np.sqrt(
        _sum(x * x, axis, keepdims=keepdims)
    ),
    np.stack: lambda arrays, axis=0: views.stack(list(arrays), axis),
    np.concatenate: lambda arrays, axis=0: views.concatenate(list(arrays), axis),
    np.vstack: _joiner(0, 2),
    np.hstack: _joiner(1, 1),
    np.dstack: _joiner(2, 3),
    np.transpose: views.transpose,
    np.reshape: views.reshape,
    np.ravel: lambda a: views.reshape(a, -1),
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
    np.astype: arrays.astype,
    np.copy: lambda a: a,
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
