"""Traced values: the nodes of the graph that calling a Python function records.

Recording is cheap and happens on every call. Only the graph's structure picks the compiled program,
so values and sizes are never compiled in.
"""

from __future__ import annotations

import math
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Any, NoReturn

import numpy as np

from . import foreign

# An axis is (input, axis), with input -1 for the node itself. A link ties an axis to another, to a
# constant extent, to a sum, or to one of the words in `lowering.ROLES`. An unlinked axis has its
# own size.
Axis = tuple[int, int]


@dataclass(frozen=True)
class Follows:
    """An extent that is a constant plus some axes' extents, as a slice's is."""

    axes: tuple[Axis, ...]
    more: int = 0


Link = tuple[Axis, Axis | int | str | Follows]
OWN = -1
CHANNELS = 4  # the most that an axis can have and be compiled in
FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
INT64, UINT64 = np.dtype("int64"), np.dtype("uint64")
OWN_DATA = (float, np.ndarray)  # what a leaf holds, unless it is a framework's array
_FRAMEWORKS = ("torch", "jax", "jaxlib", "cupy")
_EXACT_IN_A_DOUBLE = 1 << 53
# What a subclass of ndarray may redefine, and still compute as a plain array does.
_HARMLESS = {
    f"__{name}__"
    for name in "new init doc dict module repr str reduce reduce_ex setstate copy deepcopy "  # noqa: SIM905
    "array_finalize array_wrap array_priority class_getitem".split()
}
_PYTHON_DTYPES = {kind: np.dtype(kind) for kind in (float, int, bool)}
_ANY_VALUE = (-math.inf, math.inf)


class _Tracing(threading.local):
    depth = 0  # transforms being traced
    order = 0  # those among them that differentiate
    rule_budget: int | None = None  # how much deeper custom rules are still unfolded
    writes = 0  # grows with each write in place

    def __init__(self) -> None:
        self.rewritten: list[Traced] = []  # the arrays whose present value is another node
        self.leaves: list[weakref.ref[Traced]] = []  # those that have a snapshot


tracing = _Tracing()


class traced:
    """The extent of one transform. With `contextmanager` it would cost as much as an operation."""

    def __init__(self, order: int) -> None:
        self.order = order
        self._arguments: list[tuple[Any, Traced, object]] = []

    def __enter__(self) -> traced:
        tracing.depth += 1
        tracing.order += self.order
        return self

    def note_argument(self, given: Any, value: Traced, shown: Traced, name: object) -> None:
        """The caller's `given` was lifted to `value`, and the function receives `shown`."""
        if value.snapshot is not None and not isinstance(given, Traced):
            self._arguments.append((value.snapshot, shown, name))
        elif not value.ndim and (isinstance(given, np.ndarray) or getattr(given, "alias", None)):
            aliases.as_array(shown)

    def __exit__(self, failure: object, *details: object) -> None:
        tracing.depth -= 1
        tracing.order -= self.order
        if not (tracing.leaves or tracing.rewritten or self._arguments):
            return
        written = [given for given in self._arguments if aliases.is_written(given[1])]
        if tracing.depth:
            found = [x.snapshot for x in _live_leaves()] if written else []
        else:
            aliases.forget()
            leaves, tracing.leaves = _live_leaves(), []
            found = snapshots.settle(leaves)
        if failure:
            return
        snapshots.check_tensors(found)
        for snapshot, _, name in self._arguments:
            snapshots.check_unchanged(snapshot, name)
        for snapshot, _, name in written:
            snapshots.check_unshared(snapshot, name, found)


def _live_leaves() -> list[Traced]:
    return [x for reference in tracing.leaves if (x := reference()) is not None]


def _operator(ufunc: np.ufunc) -> Callable:
    """It skips NumPy's search for an `__array_ufunc__`."""

    def method(*operands: Any) -> Any:
        if getattr(operands[-1], "__array_ufunc__", True) is None:
            return NotImplemented
        return ufuncs.call_ufunc(ufunc, operands, is_operator=True)

    return method


def _arithmetic(ufunc: np.ufunc) -> tuple[Callable, Callable, Callable]:
    """An operator, its reflection, and its form in place."""

    def reflected(self: Traced, other: Any) -> Any:
        return ufuncs.call_ufunc(ufunc, (other, self), is_operator=True)

    def in_place(self: Traced, other: Any) -> Any:
        result = ufuncs.call_ufunc(ufunc, (self, other), is_operator=True)
        return ufuncs.store(result, self) if aliases.is_array(self) else result

    return _operator(ufunc), reflected, in_place


class Traced:
    """An array whose elements are not known yet.

    `rule(lowering, step, *inputs)` gives its IR. A leaf has `data` instead. `is_weak` marks
    Python's own numbers and lists, which follow the type of what they meet. Once an array has
    been written to, its elements are those of `lift(array)`; see `aliases.py`.
    """

    alias: Any = None  # an `aliases.Alias`, for a view and for an array that has been written to
    is_python = False  # a Python number, or what Python's own operators make of those
    is_row_major: bool | None = None  # None: it is if all its inputs are
    snapshot: Any = None  # for a leaf, during tracing; see `snapshots.py`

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
        self._shape, self.ndim = tuple(shape), len(shape)
        self.dtype, self.links = dtype, tuple(links)
        self.data: Any = None
        self.is_weak = False
        self.number: Any = None  # the scalar that the caller passed, if this is one
        self.label: Any = None  # for messages; it is no part of the structure
        self.valid_range = _ANY_VALUE  # what the filters that were given this value accept

    def _set_shape(self, shape: tuple[int, ...]) -> None:
        if tracing.depth:
            raise unsupported("assignment to `shape`", "Write `x = x.reshape(shape)`. ")
        self._shape = shape

    shape: Any = property(operator.attrgetter("_shape"), _set_shape)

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

    def astype(self, dtype: Any, *, copy: bool = True) -> Traced:
        return functions.call(np.astype, (self, dtype), {"copy": copy})

    def copy(self) -> Traced:
        result = self.__copy__()
        result.is_row_major = True
        return result

    def __copy__(self) -> Traced:
        return self.astype(self.dtype) if aliases.is_array(self) else self

    def __deepcopy__(self, memo: object) -> Traced:
        return self.__copy__()

    def flatten(self) -> Traced:
        return views.reshape(self, -1).copy()

    def reshape(self, *shape: Any) -> Traced:
        return views.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Traced:
        return views.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    def __round__(self, digits: int | None = None) -> Traced:
        rounded = functions.call(np.round, (self, digits or 0), {})
        return ufuncs.as_python_int(rounded) if digits is None and not self.ndim else rounded

    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder)
    _power, __rpow__, __ipow__ = _arithmetic(np.power)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(np.matmul)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift)
    __divmod__, __rdivmod__ = _arithmetic(np.divmod)[:2]
    __lt__, __le__, __eq__ = map(_operator, (np.less, np.less_equal, np.equal))
    __gt__, __ge__, __ne__ = map(_operator, (np.greater, np.greater_equal, np.not_equal))
    __neg__, __pos__ = map(_operator, (np.negative, np.positive))
    __abs__, __invert__ = map(_operator, (np.absolute, np.invert))

    def __pow__(self, other: Any) -> Any:
        # NumPy's `x ** 2` is np.square, which gives truth values another type than np.power does.
        is_square = type(other) is int and other == 2 and self.dtype.kind == "b" and self.ndim
        return ufuncs.call_ufunc(np.square, [self]) if is_square else self._power(other)

    if TYPE_CHECKING:  # A real one would slow down every attribute; see `_add_array_methods`.

        def __getattr__(self, name: str) -> Any: ...

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **options: Any) -> Any:
        out = options.pop("out", None)
        if method != "__call__" or options:
            name = ufunc.__name__ + (
                f".{method}" if method != "__call__" else f" with {', '.join(options)}="
            )
            raise unsupported(f"np.{name}")
        result = ufuncs.call_ufunc(ufunc, args)
        if out is None:
            return result
        return tuple(map(ufuncs.store, result, out)) if out[1:] else ufuncs.store(result, *out)

    def __array_function__(self, function: Callable, types: Any, args: Any, options: Any) -> Any:
        return functions.call(function, args, options)

    def _no_value(self, *args: Any, **options: Any) -> NoReturn:
        raise TypeError(
            "a traced value has no number yet, so Python cannot branch on it or convert it. Use "
            "np.where(condition, a, b) for `if`, np.maximum for `max`, np.stack for np.array, "
            "x.astype for a conversion, and NumPy's functions for math's."
        )

    __bool__ = __float__ = __int__ = __index__ = __array__ = item = _no_value

    def __setitem__(self, key: Any, value: Any) -> None:
        # `x[key] += y` writes through the view `x[key]`, and then assigns that view to itself.
        if not views.is_taken_by(value, self, key):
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
            function = getattr(np, name, None)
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


@lru_cache(maxsize=256)
def _computes_differently(kind: type) -> bool:
    own = [c for c in kind.__mro__ if c not in np.memmap.__mro__]
    return any(name not in _HARMLESS and hasattr(np.ndarray, name) for c in own for name in vars(c))


def refuse_subclass(value: Any, name: str) -> None:
    """Raise for an array whose class gives operations another meaning, as np.matrix does to `*`."""
    kind: type = type(value)
    if kind is np.ndarray or not isinstance(value, np.ndarray) or not _computes_differently(kind):
        return
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(
            f"{name} is a masked array, and its mask would be lost. Pass `x.filled(0)`, and use "
            "`np.ma.getmaskarray(x)` with np.where or as weights."
        )
    raise TypeError(
        f"{name} is a {kind.__name__}, whose operations differ from a plain array's. Pass "
        "`np.asarray(x)`."
    )


def _refuse_origin(value: Any, name: str) -> None:
    """As an array, a Halide buffer would start at 0."""
    halide = sys.modules.get("halide")
    for d in range(value.dimensions() if halide and isinstance(value, halide.Buffer) else 0):
        if start := value.dim(d).min():
            raise ValueError(
                f"{name} starts at {start} in its dimension {d}; declare the origin with "
                "dim(d).set_min(...) and pass np.asarray(buffer)"
            )


def is_real_type(dtype: np.dtype) -> bool:
    """Whether it is one of NumPy's own bools, integers and floats of at most 64 bits."""
    return dtype.char in "?bBhHiIlLqQefd" and dtype.isbuiltin != 2


def _scalar(number: Any, dtype: np.dtype) -> Traced:
    """Scalars reach a kernel as doubles; an integer with more bits than that takes two."""
    if type(number) is int and abs(number) > _EXACT_IN_A_DOUBLE and -(2**63) <= number < 2**64:
        result = arrays.from_halves(number, UINT64 if number >= 2**63 else dtype)
    else:
        result = Traced(None, True, (), (), dtype)
        result.data = float(number)
    result.number = number
    return result


def _kept(result: Traced) -> Traced:
    """A traced function may yet overwrite the array of this new leaf."""
    if tracing.depth:
        result.snapshot = snapshots.take(result)
        if result.snapshot is not None:
            tracing.leaves.append(weakref.ref(result))
    return result


def lift(value: Any, name: str = "an operand") -> Traced:
    """The node that has the present elements of `value`."""
    if isinstance(value, Traced):
        return value if value.alias is None else aliases.present(value)
    kind = type(value)
    if kind in _PYTHON_DTYPES:
        if kind is int and abs(value) > sys.float_info.max:
            raise ValueError(f"{name} is too large to be a float")
        result = _scalar(value, _PYTHON_DTYPES[kind])
        result.is_weak = result.is_python = True
        return result
    if not isinstance(value, (np.ndarray, np.generic)) and is_foreign(value):
        result = foreign.frameworks.lift(value, name)
        result.is_row_major = False
        return _kept(result)
    if kind is not np.ndarray:
        refuse_subclass(value, name)
        _refuse_origin(value, name)
    is_list = isinstance(value, (list, tuple))
    if is_list and _holds_traced(value):
        return views.stack([lift(item, name) for item in value])
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise ValueError(f"{name} is not an array: {error}") from None
    if not is_real_type(array.dtype):
        found = f"an array of {array.dtype}" if array.ndim else type(value).__name__
        raise TypeError(f"{name} must be a real number or an array of them, not {found}")
    if not array.size:
        raise ValueError(
            f"{name} is empty, with shape {array.shape}; each axis needs at least 1 element"
        )
    dtype = array.dtype if array.dtype.isnative else array.dtype.newbyteorder("=")
    if not array.ndim:
        return _scalar(array.item(), dtype)
    result = leaf(array, array.shape, dtype)
    result.is_weak, result.is_row_major = is_list, array.flags.c_contiguous
    return _kept(result)


def _holds_traced(items: Sequence[Any]) -> bool:
    return any(
        _holds_traced(i) if isinstance(i, list | tuple) else isinstance(i, Traced) or is_foreign(i)
        for i in items
    )


@cache
def same_axes(ndim: int, source: int = 0, target: int = OWN) -> tuple[Link, ...]:
    return tuple(((target, axis), (source, axis)) for axis in range(ndim))


# The methods above are made of these.
from . import aliases, arrays, functions, snapshots, ufuncs, views  # noqa: E402
