"""The programs that a user's generator is compiled to ahead of time."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ..api.axes import LONGEST_TABLE, Access, Shape, accesses
from ..api.operators import Operator
from ..api.transforms import vjp
from ..frontend.generators import Port, Source
from ..ir.types import Type
from ..tracing import trees
from ..tracing.arrays import WHITE
from ..tracing.graph import Graph, recording
from ..tracing.lowering import Structure
from ..tracing.templates import Template
from ..tracing.values import CHANNELS, FLOAT32, Traced, leaf, lift, traced

# Sample extents, from the first dimension on. Programs depend only on which extents are equal,
# which are channels, and which are no longer than a kernel or a table.
_SIDES, _SHORT = (128, 96), 16


class CArgument(NamedTuple):
    name: str
    dtype: np.dtype
    rank: int
    role: str  # "READ", "WRITTEN" or "OPTIONAL", as in library.h


class Variant(NamedTuple):
    graph: Graph
    nodes: list[Traced]  # one for each argument
    channels_last: list[bool]  # for each argument


class Function(NamedTuple):
    """A function of the C library. Its last variant takes any extents."""

    name: str
    documentation: str
    arguments: list[CArgument]
    variants: list[Variant]


class _Extents(NamedTuple):
    """Halide extents for each input, and for each output unless the default will do."""

    inputs: list[Shape]
    outputs: list[Shape] | None
    channels_last: bool

    def shape(self, extents: Shape, is_image: bool) -> Shape:
        is_moved = self.channels_last and is_image
        return (extents[1], extents[0], extents[2]) if is_moved else extents[::-1]


def is_too_wide_for_a_double(dtype: np.dtype) -> bool:
    """Other scalars reach a kernel as doubles. These are read through a pointer, as 0-d arrays."""
    return dtype.kind in "iu" and dtype.itemsize == 8


def _blank(shape: Shape, dtype: np.dtype) -> Any:
    return np.broadcast_to(np.zeros((), dtype), shape) if shape else 0.0


@dataclass
class Exported:
    source: Source
    documentation: str
    relax: bool
    shapes: Mapping[str, Shape]  # what the user expects of some inputs, in NumPy's order
    images: Sequence[str] | None  # the inputs that the user says are images

    def __post_init__(self) -> None:
        template = Template(self.source, self.relax)
        self.fixed = template.fixed_extents
        self.moved = [  # the inputs whose channels are last in a channels-last form
            name
            for (name, _, rank), access in zip(self.source.inputs, accesses(template), strict=False)
            if rank == 3 and self._is_image(name, access)
        ]
        self.results = [
            CArgument(
                port.name + f"_{i}" * (len(port.types) > 1),
                FLOAT32 if self.relax and type.kind in "iu" else type.dtype,
                port.rank or 0,
                "WRITTEN",
            )
            for port in self.source.outputs
            for i, type in enumerate(port.types)
        ]
        self.real_results = [i for i, a in enumerate(self.results) if a.dtype.kind == "f"]
        self.real_inputs = [
            i for i, port in enumerate(self.source.inputs) if self._is_real(port, port.types[0])
        ]
        self.has_gradient = bool(self.real_inputs and self.real_results)
        for name, _, rank in self.source.inputs:
            if len(self.shapes.get(name, [0] * (rank or 0))) != (rank or 0):
                raise ValueError(f"SHAPES: '{name}' of {self.source.name} has {rank or 0} axes")

    def _is_image(self, name: str, access: Access) -> bool:
        """Without IMAGES this only picks what is prebuilt. A call judges for itself."""
        if self.images is not None:
            return name in self.images
        return name not in self.shapes and access >= Access.SAMPLED

    def _is_real(self, port: Port, type: Type) -> bool:
        return type.is_float or (self.relax and bool(port.rank) and type.dtype in WHITE)

    def _usual(self, channels: int, channels_last: bool) -> _Extents:
        """Inputs that the user says nothing about are images of one size, or short tables."""
        inputs = []
        for (name, _, rank), fixed in zip(self.source.inputs, self.fixed, strict=False):
            rank = rank or 0
            is_image = rank == 2 or name in self.moved
            guess = (*_SIDES, channels)[:rank] if is_image else (_SHORT,) * rank
            extents = self.shapes[name][::-1] if name in self.shapes else guess
            inputs.append(tuple(fixed.get(d, n) for d, n in enumerate(extents)))
        return _Extents(inputs, None, channels_last)

    def _general(self) -> _Extents:
        """No two free extents are equal, and none is as short as a channel axis."""
        short, long = itertools.count(CHANNELS + 1), itertools.count(1000)
        outputs = [(*_SIDES, *[_SHORT] * (p.rank or 0))[: p.rank or 0] for p in self.source.outputs]
        free = [
            tuple(
                fixed.get(d) or next(long if n > LONGEST_TABLE else short)
                for d, n in enumerate(extents)
            )
            for extents, fixed in zip(
                [*self._usual(3, False).inputs, *outputs], self.fixed, strict=True
            )
        ]
        return _Extents(free[: -len(outputs)], free[-len(outputs) :], False)

    def _forms(self, *kinds: tuple[int, bool]) -> Iterator[_Extents]:
        """Those of `kinds` that need no `shape`, and that the generator's own constraints allow."""
        for kind in kinds if self.moved else [(1, False)]:
            form = self._usual(*kind)
            try:
                with recording():
                    self._operator(form)(*self._samples(form))
            except ValueError:
                continue
            yield form

    def _operator(self, form: _Extents) -> Operator:
        shape = form.outputs and [form.shape(e, len(e) == 3) for e in form.outputs]
        channel_axis, images = (-1, self.moved) if form.channels_last else (None, ())
        return Operator(self.source, {}, shape, self.relax, channel_axis, images=images)

    def _samples(self, form: _Extents) -> list[Any]:
        ports = zip(self.source.inputs, form.inputs, strict=True)
        return [_blank(form.shape(e, p.name in self.moved), p.types[0].dtype) for p, e in ports]

    def _vjp(self, operator: Operator, values: Sequence[Any]) -> Any:
        def real_part(*reals: Any) -> tuple:
            changed = dict(zip(self.real_inputs, reals, strict=True))
            results = trees.leaves(operator(*(changed.get(i, x) for i, x in enumerate(values))))
            return tuple(results[i] for i in self.real_results)

        return vjp(real_part, *(values[i] for i in self.real_inputs))

    def python_programs(self) -> list[Structure]:
        forms = list(self._forms((3, True), (3, False), (1, False)))
        with recording() as structures:
            for form in forms:
                operator, values = self._operator(form), self._samples(form)
                operator(*values)
                if self.has_gradient:
                    self._vjp(operator, values)
        return structures

    def _variant(self, form: _Extents, written: Sequence[CArgument], is_gradient: bool) -> Variant:
        operator = self._operator(form)
        with traced(order=0):
            given = [
                leaf(np.zeros((), dtype), (), dtype)
                if not np.ndim(x) and is_too_wide_for_a_double(dtype := port.types[0].dtype)
                else lift(x)
                for port, x in zip(self.source.inputs, self._samples(form), strict=True)
            ]
            are_images = [port.name in self.moved for port in self.source.inputs]
            if is_gradient:
                outputs, pullback = self._vjp(operator, given)
                cotangents = [
                    leaf(_blank(y.shape, y.dtype), y.shape, self.results[i].dtype)
                    for i, y in zip(self.real_results, outputs, strict=True)
                ]
                found, given = pullback(tuple(cotangents)), given + cotangents
                are_images += [y.ndim == 3 for y in cotangents]
                are_images += [are_images[i] for i in self.real_inputs]
            else:
                found = trees.leaves(operator(*given))
                are_images += [y.ndim == 3 for y in found]
            results = [
                y if y.dtype == a.dtype else y.astype(a.dtype)
                for y, a in zip(found, written, strict=True)
            ]
        return Variant(
            Graph(results), given + results, [form.channels_last and x for x in are_images]
        )

    def c_functions(self) -> Iterator[Function]:
        name = self.source.name
        forms = [*self._forms((3, True), (3, False)), self._general()]
        inputs = [
            CArgument(p.name, p.types[0].dtype, p.rank or 0, "READ") for p in self.source.inputs
        ]
        variants = [self._variant(form, self.results, False) for form in forms]
        yield Function(name, self.documentation, inputs + self.results, variants)
        if not self.has_gradient:
            print(
                f"{name} has no real input or no real output, so it gets no {name}_vjp; see RELAX"
            )
            return
        cotangents = [
            a._replace(name=f"{a.name}_cotangent", role="READ")
            for a in map(self.results.__getitem__, self.real_results)
        ]
        gradients = [
            CArgument(
                f"{a.name}_gradient",
                a.dtype if a.dtype.kind == "f" else FLOAT32,
                a.rank,
                "OPTIONAL",
            )
            for a in map(inputs.__getitem__, self.real_inputs)
        ]
        variants = [self._variant(form, gradients, True) for form in forms]
        text = (
            f"The gradients of {name}'s inputs, given cotangents of its outputs. Any may be NULL."
        )
        yield Function(f"{name}_vjp", text, inputs + cotangents + gradients, variants)
