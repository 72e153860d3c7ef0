"""A recorded graph without its data, and the programs that are derived from it."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from hashlib import blake2b
from typing import Any, NamedTuple

import numpy as np

from ..errors import NotDifferentiableError
from ..ir.expr import Expr
from ..ir.types import Op
from ..runtime.forks import compiler_lock
from ..target import Target, chosen_target
from ..tracing import views
from ..tracing.arrays import astype
from ..tracing.derivatives import Label, mark, pull_back, push_forward
from ..tracing.graph import Call, Graph, is_recording, structure_key
from ..tracing.lowering import Lowering
from ..tracing.values import Traced, leaf

_REMEMBERED = 256
# What a kernel can read, in the order in which XLA numbers them.
_NAMES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64"
ARRAY_DTYPES = [np.dtype(name) for name in _NAMES.split()]

Shape = tuple[int, ...]
ArrayType = tuple[Shape, Any]  # a shape and a dtype
_shape_and_dtype = operator.attrgetter("shape", "dtype")


class Storage(NamedTuple):
    """How an array lies in memory, where that is unusual: its axes, slowest first, and its type."""

    order: tuple[int, ...] | None = None
    dtype: np.dtype | None = None
    by_value: bool = False  # a scalar that the host reads for the kernel


def blank(shape: Shape, dtype: np.dtype, name: str, by_value: bool = False) -> Traced:
    result = leaf(0.0 if by_value else None, shape, dtype)
    result.label = name
    return result


def _like(x: Traced) -> Traced:
    return blank(x.shape, x.dtype, x.label, x.params)


def _remembered(derive: Callable[..., ForeignProgram]) -> Callable[..., ForeignProgram]:
    @functools.wraps(derive)
    def cached(self: ForeignProgram, *args: Any) -> ForeignProgram:
        key = derive, args
        if (found := self.derived.get(key)) is None:
            if len(self.derived) >= _REMEMBERED:
                self.derived.clear()
            found = self.derived[key] = derive(self, *args)
        return found

    return cached


class ForeignProgram:
    """A function of Python `numbers` and of `arrays` of fixed shapes.

    Every derivative is another ForeignProgram, of the same numbers and of further arrays. Arrays
    are named by their positions.
    """

    primal: tuple[ForeignProgram, tuple[int, ...]] | None = None  # what this is the `tangents` of
    # Worked out on first use. The lock of a `cached_property` would stay held in a forked child.
    _digest: str | None = None
    _extents: dict[int, list[Expr]] | None = None

    def __init__(
        self,
        numbers: Sequence[Traced],
        arrays: Sequence[Traced],
        outputs: Sequence[Traced],
        later: Sequence[Traced] = (),
        in_float64: bool = False,
    ) -> None:
        self.numbers, self.arrays = numbers, arrays
        self.graph = Graph(outputs, later, in_float64)
        self.results = self.graph.result_types(0)
        self.reals = [i for i, (_, dtype) in enumerate(self.results) if dtype.kind == "f"]
        self.derived: dict[tuple, ForeignProgram] = {}
        position = {id(x): i for i, x in enumerate([*numbers, *arrays])}
        self._reads = [position[id(x)] for x in self.graph.leaves]
        self._array_types = [(x.shape, x.dtype) for x in arrays]
        self._calls: dict[Target | None, Call] = {}
        self.kernels: dict[Target | None, Any] = {}  # see `addresses.kernel_for`

    def __repr__(self) -> str:
        return self.digest

    @property
    def digest(self) -> str:
        """Names the program in a framework's compiled code, which may be cached on disk."""
        if self._digest is None:
            shapes = [x.shape for x in self.graph.nodes]
            text = repr((structure_key(self.graph.structure), self._reads, shapes))
            self._digest = blake2b(text.encode(), digest_size=16).hexdigest()
        return self._digest

    def publish(self) -> str:
        """Keep this program for good, since nothing says when the code that names it is gone."""
        return _published.setdefault(self.digest, self).digest

    def inputs(
        self,
        numbers: Sequence[float],
        arrays: Sequence[Any],
        type_of: Callable[[Any], ArrayType] = _shape_and_dtype,
    ) -> list[Any]:
        """The kernel's arguments, in its order. An array that this phase does not read is None.

        A kernel sees only addresses, so every framework's arrays are checked here. Between tracing
        and running, a framework may have converted them, or replayed the call on others.
        """
        given = [*numbers]
        for x, known, wanted in zip(arrays, self.arrays, self._array_types, strict=True):
            if x is not None and type_of(x) != wanted:
                raise mismatch(known.label, type_of(x), wanted)
            given.append(float(x) if known.params else x)
        return [given[i] for i in self._reads]

    def host_call(self) -> Call:
        """A call on NumPy arrays, with a tape of its own."""
        if is_recording():
            return Call(self.graph)
        if (target := chosen_target()) not in self._calls:
            self._calls[target] = Call(self.graph)
        return self._calls[target].fork()

    def _on(self, arrays: Sequence[Traced]) -> list[Traced]:
        given = [*self.numbers, *arrays]
        return self.graph.replay([given[i] for i in self._reads])

    def _with(
        self, arrays: Sequence[Traced], outputs: Sequence[Traced], later: Sequence[Traced] = ()
    ) -> ForeignProgram:
        return ForeignProgram(self.numbers, arrays, outputs, later, self.graph.structure.in_float64)

    def _marked(self, moving: Sequence[int]) -> tuple[list[Traced], list[Traced], list[Traced]]:
        """The marks, all the outputs, and the real ones among them."""
        if not self.reals:
            names = ", ".join(self.arrays[i].label for i in moving)
            raise NotDifferentiableError(
                f"'{self.graph.outputs[0].label or 'the result'}' is {self.results[0][1]}, so it "
                f"has no derivative with respect to {names}. Return a float, or pass relax=True to "
                "differentiate through the rounding."
            )
        marks = {
            i: mark(self.arrays[i], Label(i, self.arrays[i].label.strip("'")))[0] for i in moving
        }
        outputs = self._on([marks.get(i, x) for i, x in enumerate(self.arrays)])
        return [*marks.values()], outputs, [outputs[i] for i in self.reals]

    @_remembered
    def tangents(self, moving: tuple[int, ...]) -> ForeignProgram:
        """Also takes the tangents of `moving`, and gives those of the real outputs."""
        marks, _, reals = self._marked(moving)
        given = [_like(self.arrays[i]) for i in moving]
        result = self._with([*self.arrays, *given], push_forward(reals, marks, given))
        result.primal = self, moving
        return result

    @_remembered
    def gradients(self, moving: tuple[int, ...], in_phases: bool = False) -> ForeignProgram:
        """Also takes the cotangents of the real outputs, and gives those of `moving`.

        `in_phases`, it gives the outputs in phase 0, and the gradients in phase 1.
        """
        marks, outputs, reals = self._marked(moving)
        given = [blank(y.shape, y.dtype, "the cotangent") for y in reals]
        found, arrays = pull_back(reals, marks, given), [*self.arrays, *given]
        return self._with(arrays, outputs, found) if in_phases else self._with(arrays, found)

    @_remembered
    def stored(self, inputs: tuple[Storage, ...], outputs: tuple[Storage, ...]) -> ForeignProgram:
        """The same function of the arrays as they lie in memory, so that none needs a copy."""
        arrays, seen = [], []
        for x, (order, dtype, by_value) in zip(self.arrays, inputs, strict=True):
            shape = tuple(x.shape[axis] for axis in order) if order else x.shape
            arrays.append(blank(shape, dtype or x.dtype, x.label, by_value))
            converted = astype(arrays[-1], x.dtype)
            seen.append(views.transpose(converted, inverse(order)) if order else converted)
        results = [
            astype(views.transpose(y, order) if order else y, dtype or y.dtype)
            for y, (order, dtype, _) in zip(self._on(seen), outputs, strict=True)
        ]
        split = len(self.results)
        return self._with(arrays, results[:split], results[split:])

    @property
    def _symbols(self) -> dict[int, list[Expr]]:
        """For each node's axes: a constant, or a symbol that all the axes tied to it share."""
        if self._extents is None:
            lowering, nodes = Lowering(self.graph.structure), self.graph.nodes
            with compiler_lock:
                lowering.run()
            self._extents = {id(x): lowering.extents(i)[::-1] for i, x in enumerate(nodes)}
        return self._extents

    @property
    def is_resizable(self) -> bool:
        """Whether every size is a constant, or the size of an axis of an argument."""
        given = {e for x in self.graph.leaves for e in self._symbols[id(x)]}
        return all(e in given or e.op is Op.CONST for axes in self._symbols.values() for e in axes)

    def shapes_for(self, shapes: Sequence[Sequence[Any]], nodes: Sequence[Traced]) -> list[tuple]:
        """The shapes of `nodes` when the arrays have `shapes`, which may be symbolic."""
        sizes: dict[Expr, Any] = {}
        for x, shape in zip(self.arrays, shapes, strict=True):
            for e, size in zip(self._symbols.get(id(x), ()), shape, strict=False):
                if e.op is not Op.CONST:
                    sizes.setdefault(e, size)
        return [
            tuple(sizes.get(e, n) for e, n in zip(self._symbols[id(x)], x.shape, strict=True))
            for x in nodes
        ]

    @_remembered
    def resized(self, shapes: tuple[Shape, ...]) -> ForeignProgram:
        if all(x.shape == shape for x, shape in zip(self.arrays, shapes, strict=True)):
            return self
        arrays = [_like(x) for x in self.arrays]
        result = self._with(arrays, self._on(arrays))
        found = self.shapes_for(shapes, self.graph.nodes)
        for node, shape in zip(result.graph.nodes, found, strict=True):
            node.shape = shape
        return self._with(arrays, result.graph.outputs)


def mismatch(name: str, found: ArrayType, wanted: ArrayType) -> Exception:
    return (TypeError if found[0] == wanted[0] else ValueError)(
        f"{name} is {found[1]} with shape {tuple(found[0])}, but this call was traced for "
        f"{wanted[1]} with shape {wanted[0]}. Call the operator again on the arrays as they are."
    )


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


_recorded: dict[tuple, ForeignProgram] = {}
_published: dict[str, ForeignProgram] = {}


def published(digest: str) -> ForeignProgram:
    if digest not in _published:
        raise RuntimeError(
            "this graph was traced in another process, and the pyhalgrad program in it is not "
            "saved with it. Trace the model again in this one."
        )
    return _published[digest]


def program_of(graph: Graph) -> ForeignProgram:
    """Its numbers are the graph's leaves that hold floats, and its arrays are the others."""
    names = [x.label or "a NumPy array" for x in graph.leaves]
    key = graph.structure, *(x.shape for x in graph.nodes), *names
    if (found := _recorded.get(key)) is not None:
        return found
    blanks = [
        blank(x.shape, x.dtype, n, x.params) for x, n in zip(graph.leaves, names, strict=True)
    ]
    numbers, arrays = ([x for x in blanks if x.params is kind] for kind in (True, False))
    outputs, split = graph.replay(blanks), graph.structure.first_later
    found = ForeignProgram(
        numbers, arrays, outputs[:split], outputs[split:], graph.structure.in_float64
    )
    for node in found.graph.nodes:  # A label may hold on to a function, and so to its arrays.
        if isinstance(node.label, Label):
            node.label = Label(node.label.key, str(node.label.name))
    if len(_recorded) >= _REMEMBERED:
        _recorded.clear()
    _recorded[key] = found
    return found
