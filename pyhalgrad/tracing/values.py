"""Traced values: the nodes of the graph that calling a Python function records.

Recording is cheap and happens on every call. Only the graph's structure picks the compiled program,
so values and sizes are never compiled in.
"""

from __future__ import annotations

import math
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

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
_PYTHON_DTYPES = {kind: np.dtype(kind) for kind in (float, int, bool)}
_ANY_VALUE = (-math.inf, math.inf)


class _Tracing(threading.local):
    depth = 0  # transforms being traced
    order = 0  # those among them that differentiate
    rule_budget: int | None = None  # how much deeper custom rules are still unfolded


tracing = _Tracing()


class traced:
    """The extent of one transform. With `contextmanager` it would cost as much as an operation."""

    def __init__(self, order: int) -> None:
        self.order = order

    def __enter__(self) -> None:
        tracing.depth += 1
        tracing.order += self.order

    def __exit__(self, *error: object) -> None:
        tracing.depth -= 1
        tracing.order -= self.order


def _arithmetic(ufunc: np.ufunc) -> tuple[Callable, Callable]:
    """An operator and its reflection, which skip NumPy's search for an `__array_ufunc__`."""

    def forward(self: Traced, other: Any) -> Any:
        if getattr(other, "__array_ufunc__", True) is None:
            return NotImplemented
        return functions.call_ufunc(ufunc, (self, other))

    return forward, lambda self, other: functions.call_ufunc(ufunc, (other, self))


class Traced(NDArrayOperatorsMixin):
    """An array whose elements are not known yet.

    `rule(lowering, step, *inputs)` gives its IR. A leaf has `data` instead. `is_weak` marks
    Python's own numbers and lists, which follow the type of what they meet.
    """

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
        self.shape, self.ndim = tuple(shape), len(shape)
        self.dtype, self.links = dtype, tuple(links)
        self.data: Any = None
        self.is_weak = False
        self.number: Any = None  # the scalar that the caller passed, if this is one
        self.label: Any = None  # for messages; it is no part of the structure
        self.valid_range = _ANY_VALUE  # what the filters that were given this value accept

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

    __add__, __radd__ = _arithmetic(np.add)
    __sub__, __rsub__ = _arithmetic(np.subtract)
    __mul__, __rmul__ = _arithmetic(np.multiply)
    __truediv__, __rtruediv__ = _arithmetic(np.divide)
    __pow__, __rpow__ = _arithmetic(np.power)

    if TYPE_CHECKING:  # A real one would slow down every attribute; see `_add_array_methods`.

        def __getattr__(self, name: str) -> Any: ...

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


def _add_array_methods() -> None:
    """An array's other methods are NumPy's functions of the same name."""

    def method(function: Callable) -> Callable:
        return lambda *args, **options: functions.call(function, args, options)

    for name, member in vars(np.ndarray).items():
        if callable(member) and not name.startswith("_") and not hasattr(Traced, name):
            function = getattr(np, "ravel" if name == "flatten" else name, None)
            if function:
                setattr(Traced, name, method(function))


_add_array_methods()


def unsupported(what: str, hint: str = "") -> TypeError:
    return TypeError(
        f"{what} is not supported on traced values. {hint}Use operators, arithmetic, basic "
        "indexing, NumPy's elementwise functions, np.where, np.stack, sum and mean; or write that "
        "step as a Halide generator and wrap it with phg.operator."
    )


def is_foreign(value: Any) -> bool:
    """Whether `value` is an array of PyTorch, JAX or CuPy."""
    return _is_of_a_framework(type(value)) and hasattr(value, "shape")  # type: ignore[arg-type]


@lru_cache(maxsize=256)
def _is_of_a_framework(kind: type) -> bool:
    return any(c.__module__.partition(".")[0] in _FRAMEWORKS for c in kind.__mro__[:-1])


def leaf(data: Any, shape: Sequence[int], dtype: np.dtype) -> Traced:
    """An argument of the compiled program. A Python float is passed by value."""
    is_short = len(shape) > 1 and shape[-1] <= CHANNELS and (len(shape) > 2 or shape[0] > 64)
    links = (((OWN, len(shape) - 1), shape[-1]),) if is_short else ()
    value = Traced(None, isinstance(data, float), (), shape, dtype, links)
    value.data = data
    return value


def lift(value: Any, name: str = "an operand") -> Traced:
    if isinstance(value, Traced):
        return value
    kind = type(value)
    if kind in _PYTHON_DTYPES:
        if kind is int and abs(value) > sys.float_info.max:
            raise ValueError(f"{name} is too large to be a float")
        result = Traced(None, True, (), (), _PYTHON_DTYPES[kind])
        result.data, result.is_weak, result.number = float(value), True, value
        return result
    if not isinstance(value, (np.ndarray, np.generic)) and is_foreign(value):
        from .. import frameworks

        return frameworks.lift(value, name)
    is_list = isinstance(value, (list, tuple))
    if is_list and _holds_traced(value):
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
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if not array.ndim:
        result = leaf(float(array), (), dtype)
        result.number = array.item()
        return result
    if tracing.depth and array.nbytes <= _SNAPSHOT_BYTES:  # The function may yet reuse its scratch.
        array = array.copy()
    result = leaf(array, array.shape, dtype)
    result.is_weak = is_list
    return result


def _holds_traced(items: Sequence[Any]) -> bool:
    return any(
        isinstance(i, Traced) or (isinstance(i, list | tuple) and _holds_traced(i)) for i in items
    )


@cache
def same_axes(ndim: int, source: int = 0, target: int = OWN) -> tuple[Link, ...]:
    return tuple(((target, axis), (source, axis)) for axis in range(ndim))


from . import arrays, functions, views  # noqa: E402  (the methods above are made of these)
