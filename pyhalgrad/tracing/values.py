"""Traced values: the nodes of the graph that calling a Python function records.

Recording is cheap and happens on every call. Only the graph's structure picks the compiled program,
so values and sizes are never compiled in.
"""

from __future__ import annotations

import contextlib
import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

# An axis is (input, axis), with input -1 for the node itself. A link ties an axis to another, to a
# constant extent, or to one of the words in `lowering.ROLES`. An unlinked axis has its own size.
Axis = tuple[int, int]
Link = tuple[Axis, Axis | int | str]
OWN = -1
CHANNELS = 4  # the most that an axis can have and be compiled in
FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
OWN_DATA = (float, np.ndarray)  # what a leaf holds, unless it is a framework's array
_FRAMEWORKS = ("torch", "jax", "jaxlib", "cupy")
_SNAPSHOT_BYTES = 1 << 16


class _Tracing(threading.local):
    depth = 0  # transforms being traced
    order = 0  # those among them that differentiate
    rule_budget: int | None = None  # how much deeper custom rules are still unfolded


tracing = _Tracing()


@contextlib.contextmanager
def traced(order: int) -> Iterator[None]:
    tracing.depth += 1
    tracing.order += order
    try:
        yield
    finally:
        tracing.depth -= 1
        tracing.order -= order


class Traced(NDArrayOperatorsMixin):
    """An array whose elements are not known yet.

    `rule(lowering, step, *inputs)` gives its IR. A leaf has `data` instead. `is_weak` marks
    Python's own numbers and lists, which follow the type of what they meet.
    """

    data: Any = None
    is_weak = False
    number: Any = None  # the scalar that the caller passed, if this is one and not computed
    label: Any = None  # for messages; it is no part of the structure
    valid_range = (-math.inf, math.inf)  # what the filters that were given this value accept

    def __init__(
        self,
        rule: Callable | None,
        params: Any,
        inputs: Sequence[Traced],
        shape: Sequence[int],
        dtype: np.dtype,
        links: Sequence[Link] = (),
    ) -> None:
        self.rule, self.params, self.inputs = rule, params, inputs
        self.shape, self.dtype, self.links = tuple(shape), dtype, tuple(links)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Traced:
        return self.transpose()

    @property
    def real(self) -> Traced:
        return self

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a traced scalar has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Traced]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Traced:
        return views.index(self, key)

    def astype(self, dtype: Any, copy: bool = True) -> Traced:
        return arrays.astype(self, dtype)

    def reshape(self, *shape: Any) -> Traced:
        return views.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Traced:
        return views.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def __round__(self, digits: int = 0) -> Traced:
        return functions.call(np.round, (self, digits), {})

    def __getattr__(self, name: str) -> Any:
        """An array's other methods are NumPy's functions of the same name."""
        function = getattr(np, "ravel" if name == "flatten" else name, None)
        if name.startswith("_") or not callable(getattr(np.ndarray, name, None)) or not function:
            raise AttributeError(f"a traced array has no attribute {name!r}")
        return lambda *args, **options: functions.call(function, (self, *args), options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        # `x += y` arrives with out=(x,), and just rebinds the name.
        if isinstance(options.get("out", (None,))[0], Traced):
            del options["out"]
        if method != "__call__" or options:
            name = ufunc.__name__ + (
                f".{method}" if method != "__call__" else f" with {', '.join(options)}="
            )
            raise unsupported(f"np.{name}", "For `a += traced`, write `a = a + traced`. ")
        return functions.call_ufunc(ufunc, args)

    def __array_function__(self, function: Callable, types: Any, args: Any, options: Any) -> Any:
        return functions.call(function, args, options)

    def _no_value(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError(
            "a traced value has no number yet, so Python cannot branch on it or convert it. Use "
            "np.where(condition, a, b) for `if`, np.maximum for `max`, np.stack for np.array, "
            "x.astype for a conversion, and NumPy's functions for math's."
        )

    __bool__ = __float__ = __int__ = __index__ = __array__ = item = _no_value

    def __setitem__(self, key: Any, value: Any) -> NoReturn:
        raise unsupported("assignment to an element")

    __hash__ = object.__hash__

    def __repr__(self) -> str:
        return f"Traced({self.dtype}{list(self.shape)})"


def unsupported(what: str, hint: str = "") -> TypeError:
    return TypeError(
        f"{what} is not supported on traced values. {hint}Use operators, arithmetic, basic "
        "indexing, NumPy's elementwise functions, np.where, np.stack, sum and mean; or write that "
        "step as a Halide generator and wrap it with phg.operator."
    )


def is_foreign(value: Any) -> bool:
    """Whether `value` is an array of PyTorch, JAX or CuPy."""
    return hasattr(value, "shape") and any(
        c.__module__.partition(".")[0] in _FRAMEWORKS for c in type(value).__mro__[:-1]
    )


def leaf(data: Any, shape: Sequence[int], dtype: np.dtype) -> Traced:
    """An argument of the compiled program. A Python float is passed by value."""
    is_short = len(shape) > 1 and shape[-1] <= CHANNELS and (len(shape) > 2 or shape[0] > 64)
    links = [((OWN, len(shape) - 1), shape[-1])] if is_short else []
    value = Traced(None, isinstance(data, float), (), shape, dtype, links)
    value.data = data
    return value


def lift(value: Any, name: str = "an operand") -> Traced:
    if isinstance(value, Traced):
        return value
    if type(value) is int and abs(value) > sys.float_info.max:
        raise ValueError(f"{name} is too large to be a float")
    if type(value) in (float, int, bool):
        result = leaf(float(value), (), np.dtype(type(value)))
        result.is_weak, result.number = True, value
        return result
    if not isinstance(value, np.ndarray | np.generic) and is_foreign(value):
        from .. import frameworks

        return frameworks.lift(value, name)
    if isinstance(value, list | tuple) and _holds_traced(value):
        return np.stack([lift(item) for item in value])  # type: ignore[return-value]
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    if array.dtype.kind not in "fiub" or array.dtype.itemsize > 8:
        found = f"an array of {array.dtype}" if array.ndim else type(value).__name__
        raise TypeError(f"{name} must be a real number or an array of them, not {found}")
    if not array.size:
        raise ValueError(
            f"{name} is empty, with shape {array.shape}; each axis needs at least 1 element"
        )
    if not array.ndim:
        result = leaf(float(array), (), array.dtype.newbyteorder("="))
        result.number = array.item()
        return result
    if tracing.depth and array.nbytes <= _SNAPSHOT_BYTES:  # The function may yet reuse its scratch.
        array = array.copy()
    result = leaf(array, array.shape, array.dtype.newbyteorder("="))
    result.is_weak = isinstance(value, list | tuple)
    return result


def _holds_traced(items: Sequence[Any]) -> bool:
    return any(
        isinstance(i, Traced) or (isinstance(i, list | tuple) and _holds_traced(i)) for i in items
    )


def same_axes(ndim: int, source: int = 0, target: int = OWN) -> list[Link]:
    return [((target, axis), (source, axis)) for axis in range(ndim)]


from . import arrays, functions, views  # noqa: E402  (the methods above are made of these)
