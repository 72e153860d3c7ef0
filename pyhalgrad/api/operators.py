"""Operators: Halide pipelines that are called like functions of arrays."""

import inspect
import itertools
import numbers
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import halide as hl
import numpy as np

from .. import declare
from ..frontend import generators
from ..frontend.generators import Source
from ..ir.types import F32
from ..target import chosen_target
from ..tracing import foreign
from ..tracing.graph import Graph, is_recording
from ..tracing.templates import Template, Use, apply_template, take_output
from ..tracing.values import FLOAT64, OWN, Link, Traced, is_foreign, lift, tracing
from . import arguments
from .arguments import Parameter
from .axes import Shape
from .shapes import Geometry, declared_geometry, plain_geometry, plain_layout

_REMEMBERED_CALLS = 256

# By their `key`: a graph of torch.compile's can hold a string, but not an operator.
live_operators: "weakref.WeakValueDictionary[str, Operator]" = weakref.WeakValueDictionary()
_keys = itertools.count()


class _Form(NamedTuple):
    """What a call's nodes are made of, which its options, shapes and types decide."""

    use: Use
    axes: Shape
    links: tuple[Link, ...]
    outputs: tuple[tuple[str, Shape, np.dtype, tuple[Link, ...]], ...]


class Operator:
    """A pipeline that takes arrays, tensors or traced values. `phg.operator` makes one."""

    def __init__(
        self,
        source: type | Source,
        settings: Mapping[str, Any] | None = None,
        shape: Any = None,
        relax: bool = False,
        channel_axis: int | None = None,
        name: str | None = None,
        images: Sequence[str] | None = None,
    ) -> None:
        self.made_from = source, dict(settings or {}), shape, relax, channel_axis, name, images
        self.shape, self._channel_axis, self._images = shape, channel_axis, images
        self.declared = generators.declarations(source) if isinstance(source, type) else {}
        self.is_filter = any(isinstance(d, declare.Image) for d in self.declared.values())
        self.variants: dict[tuple, tuple[Source, Template]] = {}
        self._calls: dict[tuple, tuple[Any, list[Any]]] = {}
        self._vjps: dict[tuple, Any] = {}
        self.key = str(next(_keys))
        live_operators[self.key] = self
        options = {
            key: Parameter("option", default=self.made_from[1].get(key, d.default))
            for key, d in self.declared.items()
            if isinstance(d, declare.Option)
        }
        read, _ = self.variant(tuple((key, p.default) for key, p in options.items()))
        self.name = self.__name__ = name or read.name
        self.__doc__ = inspect.getdoc(source.__mro__[1]) if isinstance(source, type) else None
        buffers = [port.name for port in read.inputs if (port.rank or 0) >= 2]
        if unknown := [key for key in images or () if key not in buffers]:
            raise ValueError(
                f"`images` names {unknown[0]!r}, but the inputs of {self.name} that can be images "
                f"are {buffers}"
            )
        self.is_relaxed = relax
        self.raw_output = relax and any(not t.is_float for port in read.outputs for t in port.types)
        found = {
            p.name: arguments.describe(self.declared.get(p.name), p.types[0], p.rank)
            for p in read.inputs
        }
        self.parameters = (
            dict(sorted(found.items(), key=lambda item: item[1].kind == "count")) | options
        )
        self._positional = [key for key, p in self.parameters.items() if p.is_positional]
        self._options = list(options)
        self._counts = [key for key, p in found.items() if p.kind == "count"]
        self._limited = tuple(
            (i, key, p.low, p.high)
            for i, (key, p) in enumerate(found.items())
            if isinstance(self.declared.get(key), declare.Scalar)
        )
        self._forms: dict[tuple, _Form] = {}
        self._reals = {
            key for key, p in found.items() if p.dtype is not None and p.dtype.kind == "f"
        }

    @property
    def __signature__(self) -> inspect.Signature:
        return arguments.signature(self.parameters, self._channel_axis)

    def __repr__(self) -> str:
        return f"<operator {self.name}({', '.join(self.parameters)})>"

    def __reduce__(self) -> tuple:
        source, settings, *rest = self.made_from
        if isinstance(source, type) and self.is_filter:
            written: Any = source.__mro__[1]
            path, module = inspect.getfile(written.generate), written.__module__
            return _from_file, (path, module, source.__name__, settings, *rest)
        return Operator, (next(iter(self.variants.values()))[0], {}, *rest)

    def variant(self, options: tuple[tuple[str, Any], ...]) -> tuple[Source, Template]:
        if not all([type(v).__hash__ for _, v in options]) or options not in self.variants:
            source, settings, _, relax, *_ = self.made_from
            for key, value in options:
                choices = self.declared[key].choices
                if not isinstance(value, numbers.Number | str) or value not in choices:
                    allowed = (
                        f"from {choices[0]} to {choices[-1]}"
                        if isinstance(choices, range)
                        else f"one of {list(choices)}"
                    )
                    raise ValueError(f"'{key}' must be {allowed}, not {value!r}")
            if isinstance(source, type):
                with warnings.catch_warnings():
                    if self.is_filter:
                        warnings.filterwarnings(
                            "ignore", "The floating-point value", RuntimeWarning
                        )
                    source = generators.from_generator(source, settings | dict(options))
            self.variants[options] = source, Template(source, relax)
        return self.variants[options]

    def bind(self, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        return arguments.bind(self.name, self.parameters, self._positional, args, named)

    def __call__(self, *args: Any, channel_axis: int | None = None, **named: Any) -> Any:
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            return foreign.frameworks.under_dynamo().call_operator(self, args, named, channel_axis)
        values = self.bind(args, named)
        channel_axis = self._channel_axis if channel_axis is None else channel_axis
        signature = self._signature(values, channel_axis)
        if signature in self._calls:
            call, sources = self._calls[signature]
            data = [values[s] if type(s) is str else s for s in sources]
            results = call.run([float(x) if isinstance(x, int) else x for x in data])
        else:
            results = self._first_call(values, channel_axis, signature)
        return results[0] if len(results) == 1 else tuple(results)

    def vjp_memo(
        self, args: Sequence[Any], named: Mapping[str, Any]
    ) -> tuple[dict[tuple, Any], tuple | None]:
        """Where `vjp` keeps its calls of this operator, and the key of this one, if any."""
        if len(self._vjps) > _REMEMBERED_CALLS:
            self._vjps.clear()
        if not named.keys().isdisjoint(self._positional):  # Their values are no part of a key.
            return self._vjps, None
        options = dict(named)
        channel_axis = options.pop("channel_axis", None)
        channel_axis = self._channel_axis if channel_axis is None else channel_axis
        return self._vjps, self._signature(self.bind(args, options), channel_axis)

    def _signature(self, values: Mapping[str, Any], channel_axis: int | None) -> tuple | None:
        """What a call on arrays and numbers must share with an earlier one to skip tracing."""
        if callable(self.shape) or is_recording():
            return None
        parts: list[Any] = [channel_axis]
        for key, value in values.items():
            kind = type(value)
            if kind is np.ndarray and value.ndim and value.dtype != np.int64:
                parts += (value.shape, value.dtype)
            elif kind is float and key in self._reals:
                parts.append(kind)
            elif value is None or kind in (int, str, bool, float):
                parts.append((kind, value))
            elif key in self._positional and is_foreign(value):
                parts.append(foreign.frameworks.signature(value, f"'{key}'"))
            else:
                return None
        return (*parts, chosen_target())

    def _first_call(
        self, values: dict[str, Any], channel_axis: int | None, signature: tuple | None
    ) -> list[Any]:
        """Trace a call; and unless it is part of a larger trace, run and remember it."""
        given, outputs = self._trace(values, channel_axis)
        if any([isinstance(value, Traced) for value in values.values()]) or (
            tracing.depth and any(x.rule for x in given.values())
        ):
            return outputs
        graph = Graph(outputs)
        if signature is None:
            return graph.run()
        if len(self._calls) >= _REMEMBERED_CALLS:
            self._calls.clear()
        keys = {id(x): key for key, x in given.items() if key in self._positional}
        call = graph.bind()
        self._calls[signature] = call, [keys.get(id(leaf), leaf.data) for leaf in graph.leaves]
        return call.run([leaf.data for leaf in graph.leaves])

    def _trace(
        self, values: Mapping[str, Any], channel_axis: int | None
    ) -> tuple[dict[str, Traced], list[Traced]]:
        """The pipeline's inputs by name, and its outputs."""
        if channel_axis is not None and not isinstance(channel_axis, (int, numbers.Integral)):
            raise TypeError(f"channel_axis must be an integer or None, not {channel_axis!r}")
        options = tuple([(key, values[key]) for key in self._options])
        source, template = self.variant(options)
        given = {key: self.parameters[key].lifted(key, values[key]) for key, _, _ in source.inputs}
        form = self._form(options, given, values, channel_axis)
        inputs = [
            self.parameters[key].converted(key, x, blank.type, self.is_filter)
            for (key, x), blank in zip(given.items(), template.inputs, strict=False)
        ]
        inputs += map(lift, template.constants)
        for _, key, low, high in self._limited:
            least, most = given[key].valid_range
            given[key].valid_range = max(low, least), min(high, most)
        node = Traced(apply_template, form.use, inputs, form.axes, FLOAT64, form.links)
        outputs = []
        for i, (name, shape, dtype, links) in enumerate(form.outputs):
            outputs.append(Traced(take_output, i, [node], shape, dtype, links))
            outputs[-1].label = name
        return given, outputs

    def _form(
        self,
        options: tuple[tuple[str, Any], ...],
        given: Mapping[str, Traced],
        values: Mapping[str, Any],
        channel_axis: int | None,
    ) -> _Form:
        counts = {key: arguments.known(values[key]) for key in self._counts}
        source, template = self.variant(options)
        wanted = None if self.is_filter else self._result_shapes(values, len(source.outputs))
        key = (
            options, channel_axis, wanted, *counts.values(),
            *[(x.shape, x.dtype, x.is_weak) for x in given.values()],
        )  # fmt: skip
        if (form := self._forms.get(key)) is None:
            shapes = {name: x.shape for name, x in given.items()}
            if self.is_filter:
                geometry = self._filter_geometry(
                    source, shapes, channel_axis, counts | dict(options)
                )
            else:
                geometry = plain_geometry(
                    template, source.inputs, list(shapes.values()), source.outputs, channel_axis,
                    self._images, wanted,
                )  # fmt: skip
            if len(self._forms) >= _REMEMBERED_CALLS:
                self._forms.clear()
            form = _form_of(template, geometry, self._is_in_float64(given), self._limited)
            self._forms[key] = form
        return form

    def _result_shapes(self, values: Mapping[str, Any], count: int) -> tuple[Shape, ...] | None:
        wanted = self.shape
        if callable(wanted):
            wanted = wanted(*(arguments.known(values[key]) for key in self._positional))
        return None if wanted is None else tuple(_shapes(wanted, count))

    def _filter_geometry(
        self,
        source: Source,
        shapes: Mapping[str, Shape],
        channel_axis: int | None,
        fixed: Mapping[str, Any],
    ) -> Geometry:
        resize = getattr(self.made_from[0], "output_shape", None)
        bound = resize and (lambda *sides: [int(n) for n in resize(*sides, **fixed)])
        return declared_geometry(self.declared, shapes, source.outputs, channel_axis, bound)

    def _is_in_float64(self, given: Mapping[str, Traced]) -> bool:
        """A filter's parameter arrays follow its images."""
        typed = {key: x for key, x in given.items() if not x.is_weak}
        reals = [
            x
            for key, x in typed.items()
            if x.ndim and (not self.is_filter or self.parameters[key].kind == "image")
        ]
        if not reals and not self.is_filter:
            reals = [x for x in typed.values() if x.dtype.kind == "f"]
        return not reals or any(x.dtype == FLOAT64 for x in reals)


def _form_of(template: Template, geometry: Geometry, in_float64: bool, ranges: tuple) -> _Form:
    layouts, links = [*geometry.inputs], [*geometry.links]
    for constant in template.constants:
        links += [((len(layouts), axis), n) for axis, n in enumerate(np.shape(constant))]
        layouts.append(plain_layout(np.ndim(constant)))
    axes: list[int] = []
    outputs = []
    for (func, *_), shape in zip(template.program.outputs, geometry.results, strict=True):
        dtype = FLOAT64 if in_float64 and func.type == F32 else func.type.dtype
        ties = tuple(((OWN, axis), (0, len(axes) + axis)) for axis in range(len(shape)))
        outputs.append((func.name, shape, dtype, ties))
        axes += shape
    use = Use(template, in_float64, tuple(layouts), tuple(geometry.outputs), ranges)
    return _Form(use, tuple(axes), tuple(links), tuple(outputs))


def _shapes(shape: Any, count: int) -> list[Shape]:
    """One shape for each output, from one for all or a tuple of them."""
    shape = (shape,) if isinstance(shape, numbers.Number) else tuple(shape)
    is_one = all(isinstance(n, numbers.Number) for n in shape)
    if not is_one and len(shape) != count:
        raise ValueError(
            f"`shape` must be one shape, or one for each of {count} outputs, not {shape}"
        )
    shapes = [shape] * count if is_one else shape
    if any(n % 1 for s in shapes for n in s):
        raise ValueError(f"`shape` must hold whole numbers, not {shape}")
    return [tuple(map(int, s)) for s in shapes]


def _from_file(path: str, module: str, name: str, *arguments: Any) -> Operator:
    if module.startswith("pyhalgrad.generators."):
        return Operator(getattr(__import__(module, fromlist=[name]), name), *arguments)
    return Operator(generators.load_generators(path)[name], *arguments)


def operator(
    source: Any,
    *,
    inputs: Sequence[Any] | None = None,
    shape: Sequence[Any] | Callable[..., Any] | None = None,
    relax: bool = False,
    channel_axis: int | None = None,
    images: Iterable[Any] | None = None,
    **generator_params: Any,
) -> Operator:
    """Make a differentiable function of an `@hl.generator` class, or of Funcs and their `inputs`.

    `f[x, y, c]` is an array `(C, H, W)`, unless `channel_axis` says where an image's channels are.
    `images` lists the inputs that are images, by name or as ImageParams; a call asks for it where
    that is not evident. `shape` is the output's, or a function of the arguments that gives it. With
    `relax`, integer pixel arithmetic counts as real, so that it has useful gradients.
    """
    if not generators.is_generator(source):
        if generator_params:
            keyword = next(iter(generator_params))
            raise TypeError(f"unknown keyword {keyword!r}: a Func has no generator parameters")
        source = generators.from_funcs(source, inputs)
    elif inputs is not None:
        raise TypeError("a generator declares its own inputs, so leave `inputs` out")
    names = None if images is None else _input_names(images)
    return Operator(source, generator_params, shape, relax, channel_axis, images=names)


def _input_names(images: Any) -> tuple[str, ...]:
    listed = list(images) if isinstance(images, list | tuple | set | frozenset) else [images]
    if not all(isinstance(x, str | hl.ImageParam) for x in listed):
        raise TypeError(f"`images` must list inputs, by name or as ImageParams, not {images!r}")
    return tuple(x if isinstance(x, str) else x.name().partition("$")[0] for x in listed)
