"""NumPy's ufuncs on traced values: the types that they work in, and their `out`."""

import math
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from ..ir.types import Op
from . import aliases, arrays
from .formulas import ELEMENTWISE
from .values import FLOAT32, FLOAT64, INT64, Traced, lift, unsupported

_COMPARISONS = {"less", "less_equal", "greater", "greater_equal", "equal", "not_equal"}
_ON_TRUTHS = _COMPARISONS | {"bitwise_and", "bitwise_or", "bitwise_xor"}
_LONGEST_PRODUCT = 64  # Whole powers up to this one are products,
_LONGEST_ACCURATE_PRODUCT = 4  # and up to this one they are within 2 units in the last place.


def _kind(x: Traced) -> Any:
    """What NumPy's promotion rules see: a Python number has a kind, but no width."""
    if not x.is_weak or x.ndim:
        return x.dtype
    # `np.exp(gain)` follows an array too, but `np.where(gain > 1, 2, 1)` must not make one wrap.
    return float if x.dtype.kind == "f" else int if arrays.is_python_int(x) else x.dtype


def converted(x: Traced, dtype: np.dtype) -> Traced:
    if x.dtype is dtype and not (x.is_python and dtype.kind != "f"):
        return x
    result = arrays.astype(x, dtype)
    result.is_weak = x.is_weak
    return result


def common_type(*values: Traced) -> np.dtype:
    return np.result_type(*[k() if type(k) is type else k for k in map(_kind, values)])


@cache
def _promoted(ufunc: np.ufunc, *kinds: Any) -> tuple[tuple[np.dtype, ...], np.dtype]:
    """The types that `ufunc` converts its operands to, and its first result's."""
    name = ufunc.__name__
    modules = np, sys.modules.get("scipy.special")
    is_known = name in ELEMENTWISE or name in _SPECIAL
    if not is_known or not any(getattr(module, name, None) is ufunc for module in modules):
        raise unsupported(f"np.{name}")
    types = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
    return types[: ufunc.nin], types[ufunc.nin]


def call_ufunc(ufunc: np.ufunc, args: Sequence[Any], is_operator: bool = False) -> Any:
    name = ufunc.__name__
    operands = [lift(arg) for arg in args]
    if is_operator and operands[0].is_python and operands[-1].is_python:
        return _on_python_numbers(ufunc, args, operands)
    if name in _COMPARISONS and any(map(arrays.is_python_int, operands)):
        operands = _comparable(*operands)
    types, dtype = _promoted(ufunc, *[_kind(x) for x in operands])
    if name == "power" and (result := _fixed_power(operands[0], args[1], dtype)) is not None:
        return result
    operands = list(map(converted, operands, types))
    if name in _SPECIAL:
        return _SPECIAL[name](*operands)
    return arrays.elementwise(name, operands, dtype)


def _as_python(x: Traced) -> Traced:
    x.is_weak = x.is_python = True
    return x


def _on_python_numbers(ufunc: np.ufunc, args: Sequence[Any], operands: Sequence[Traced]) -> Any:
    """Python's operators give Python numbers, and count True as 1."""
    if ufunc is np.invert and operands[0].dtype.kind == "b":
        raise TypeError("for Python's own numbers, ~(a < b) is -1 or -2. Use np.logical_not.")
    if ufunc.__name__ not in _ON_TRUTHS:
        args = [
            _as_python(arrays.astype(x, INT64)) if x.dtype.kind == "b" else arg
            for arg, x in zip(args, operands, strict=True)
        ]
    result = call_ufunc(ufunc, args)
    return tuple(map(_as_python, result)) if type(result) is tuple else _as_python(result)


def as_python_int(x: Traced) -> Traced:
    """A whole scalar. NaN, and a float that is too large, become the lowest int64."""
    message = "round() of this number does not fit in 64 bits, and would give "
    whole = arrays.astype(x, INT64)
    return _as_python(arrays.limited(whole, 1 - 2**63, math.inf, message))


def _comparable(a: Traced, b: Traced) -> list[Traced]:
    """As in NumPy, `uint8 < 300` is true, though 300 is no uint8."""

    def widened(x: Traced, other: Traced) -> Traced:
        if not arrays.is_python_int(x) or other.dtype.kind == "f":
            return x
        if x.number is None:
            return call_ufunc(np.positive, [x])
        low, high = arrays.limits(INT64 if other.dtype.kind == "b" else other.dtype)
        if not low <= x.number <= high:
            return lift(np.float64(math.copysign(math.inf, x.number)))
        return lift(other.dtype.type(x.number)) if arrays.is_python_int(other) else x

    return [widened(a, b), widened(b, a)]


def _product_power(x: Traced, n: int) -> Traced:
    if n < 0:
        return 1.0 / _product_power(x, -n)
    if n < 2:
        return call_ufunc(np.positive, [x]) if n else filled_like(x, 1, x.dtype)
    half = call_ufunc(np.square, [_product_power(x, n // 2) if n > 3 else x])
    return half * x if n % 2 else half


def _fixed_power(x: Traced, exponent: Any, dtype: np.dtype) -> Traced | None:
    """`x ** exponent`, if the exponent is a Python number that allows a cheaper way."""
    if type(exponent) is float and exponent == 0.5:
        return call_ufunc(np.sqrt, [converted(x, dtype)])
    if type(exponent) is not int or abs(exponent) > _LONGEST_PRODUCT:
        return None
    if dtype.kind != "f":
        return _product_power(converted(x, dtype), exponent) if exponent >= 0 else None
    if -2 < exponent <= (2 if dtype.itemsize == 2 else _LONGEST_ACCURATE_PRODUCT):
        return _product_power(x, exponent)
    if dtype == FLOAT64:
        return None
    return converted(_product_power(converted(x, FLOAT64), exponent), dtype)


def _power(a: Traced, b: Traced) -> Traced:
    if b.dtype.kind == "i":
        message = "integers to negative integer powers are not allowed, and an exponent is "
        b = arrays.limited(b, 0, math.inf, message)
    return arrays.elementwise("power", [a, b], a.dtype)


def choice(name: str, conditions: Sequence[Traced], options: Sequence[Traced]) -> Traced:
    """An elementwise function that gives one of its `options`."""
    dtype = options[0].dtype
    if any([x.dtype != dtype for x in options]):
        dtype = common_type(*options)
    return arrays.on_reals(
        lambda *values: arrays.elementwise(name, [*conditions, *values], values[0].dtype),
        [converted(x, dtype) for x in options],
    )


def filled_like(x: Traced, value: Any, dtype: np.dtype) -> Traced:
    """`value`, broadcast to the shape of `x`."""
    source = arrays.astype(lift(value), dtype)
    result = arrays.on_reals(lambda v: arrays.elementwise("first", [v, x], v.dtype), [source])
    if result.shape != x.shape:
        raise ValueError(f"cannot broadcast shape {source.shape} into an array of shape {x.shape}")
    return result


def sum_of_products(a: Traced, b: Traced, axis: int | None) -> Traced:
    """Unlike np.sum, it keeps the operands' type."""
    dtype = np.promote_types(a.dtype, b.dtype)
    wide = FLOAT32 if dtype == np.float16 else np.dtype("uint8") if dtype.kind == "b" else dtype
    products = arrays.astype(a, wide) * arrays.astype(b, wide)
    op = Op.MAX if dtype.kind == "b" else Op.ADD
    return arrays.astype(arrays.reduction(op, products, arrays.reduced_axes(products, axis)), dtype)


def _matmul(a: Traced, b: Traced) -> Traced:
    if not a.ndim or not b.ndim or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        raise ValueError(f"cannot multiply matrices of shapes {a.shape} and {b.shape}")
    if b.ndim == 1:
        return sum_of_products(a, b, -1)
    return sum_of_products(a[..., None], b if a.ndim == 1 else b[..., None, :, :], -2)


# Each takes operands of the types that NumPy would convert them to.
_SPECIAL: dict[str, Callable[..., Any]] = {
    "power": _power,
    "maximum": lambda a, b: choice("maximum", [], [a, b]),
    "minimum": lambda a, b: choice("minimum", [], [a, b]),
    "matmul": _matmul,
    "divmod": lambda a, b: (np.floor_divide(a, b), np.remainder(a, b)),
    "modf": lambda a: (arrays.elementwise("fraction", [a], a.dtype), np.trunc(a)),
}


def store(result: Traced, out: Any) -> Traced:
    """Write a new `result` to `out`, if that is given, under NumPy's rules for types and shapes."""
    if out is None:
        return result
    if not isinstance(out, Traced) or not aliases.is_array(out):
        raise unsupported(
            "writing into a scalar or into a NumPy array",
            "For `a += traced`, write `a = a + traced`. ",
        )
    if not np.can_cast(result.dtype, out.dtype, "same_kind"):
        raise TypeError(
            f"cannot write {result.dtype} values into an array of {out.dtype}, as in NumPy. Write "
            "`x = x * y` for `x *= y`, or convert the array with astype first."
        )
    if result.shape != out.shape:
        result = filled_like(lift(out), result, out.dtype)
    aliases.write(out, arrays.astype(result, out.dtype))
    return out
