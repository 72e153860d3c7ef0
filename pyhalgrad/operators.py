"""Operators: Halide pipelines that are called like functions of arrays."""

import inspect
import itertools
import math
import numbers
import sys
import warnings
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import declare
from .backend import generators
from .backend.generators import Source
from .ir.types import F32, Type
from .shapes import Geometry, Shape, declared_geometry, plain_geometry, plain_layout
from .target import chosen_target
from .tracing import arrays
from .tracing.graph import Graph, is_recording
from .tracing.templates import Template, Use, apply_template, take_output
from .tracing.values import FLOAT32, FLOAT64, OWN, Traced, is_foreign, lift, tracing

_REMEMBERED_CALLS = 256

# By their `_key`: a graph of torch.compile's can hold a string, but not an operator.
live_operators: "weakref.WeakValueDictionary[str, Operator]" = weakref.WeakValueDictionary()
_keys = itertools.count()


@dataclass(frozen=True)
class Parameter:
    kind: str  # "image", "array" or "scalar", which are positional; "count" or "option"
    dtype: np.dtype | None = None
    ndim: int = 0
    default: Any = None
    low: float = -math.inf
    high: float = math.inf


def _parameter(declared: Any, type: Type, rank: int | None) -> Parameter:
    if isinstance(declared, declare.Scalar | declare.Count):
        kind = "count" if isinstance(declared, declare.Count) else "scalar"
        return Parameter(kind, type.dtype, 0, declared.default, declared.low, declared.high)
    if isinstance(declared, declare.Array):
        return Parameter(
            "array", type.dtype, rank or 0, declared.default and np.asarray(declared.default())
        )
    return Parameter(
        "image" if rank in (2, 3) else "array" if rank else "scalar", type.dtype, rank or 0
    )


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
    ) -> None:
        self._arguments = source, dict(settings or {}), shape, relax, channel_axis, name
        self._shape, self._channel_axis = shape, channel_axis
        self._declared = generators.declarations(source) if isinstance(source, type) else {}
        self._is_filter = any(isinstance(d, declare.Image) for d in self._declared.values())
        self._variants: dict[tuple, tuple[Source, Template]] = {}
        self._calls: dict[tuple, tuple[Any, list[Any]]] = {}
        self._key = str(next(_keys))
        live_operators[self._key] = self
        options = {
            key: Parameter("option", default=self._arguments[1].get(key, d.default))
            for key, d in self._declared.items()
            if isinstance(d, declare.Option)
        }
        read, _ = self._variant(tuple((key, p.default) for key, p in options.items()))
        self.name = self.__name__ = name or read.name
        self.__doc__ = inspect.getdoc(source.__mro__[1]) if isinstance(source, type) else None
        self.raw_output = relax and any(not t.is_float for port in read.outputs for t in port.types)
        found = {
            p.name: _parameter(self._declared.get(p.name), p.types[0], p.rank) for p in read.inputs
        }
        self.parameters = (
            dict(sorted(found.items(), key=lambda item: item[1].kind == "count")) | options
        )
        self._positional = [
            key for key, p in self.parameters.items() if p.kind not in ("count", "option")
        ]

    @property
    def __signature__(self) -> inspect.Signature:
        listed, is_needed = [], False
        for key, p in reversed(self.parameters.items()):
            kind = (
                inspect.Parameter.POSITIONAL_OR_KEYWORD
                if key in self._positional
                else inspect.Parameter.KEYWORD_ONLY
            )
            is_needed |= key in self._positional and p.default is None
            listed.append(
                inspect.Parameter(
                    key, kind, default=inspect.Parameter.empty if is_needed else p.default
                )
            )
        axis = inspect.Parameter(
            "channel_axis", inspect.Parameter.KEYWORD_ONLY, default=self._channel_axis
        )
        return inspect.Signature([*reversed(listed), axis])

    def __repr__(self) -> str:
        return f"<operator {self.name}({', '.join(self.parameters)})>"

    def __reduce__(self) -> tuple:
        source, settings, *rest = self._arguments
        if isinstance(source, type) and self._is_filter:
            return _from_file, (
                inspect.getfile(source.generate),
                source.__mro__[1].__module__,
                source.__name__,
                settings,
                *rest,
            )  # type: ignore[attr-defined]
        return Operator, (next(iter(self._variants.values()))[0], {}, *rest)

    def _variant(self, options: tuple[tuple[str, Any], ...]) -> tuple[Source, Template]:
        if options not in self._variants:
            source, settings, _, relax, *_ = self._arguments
            for key, value in options:
                if value not in (choices := self._declared[key].choices):
                    allowed = (
                        f"from {choices[0]} to {choices[-1]}"
                        if isinstance(choices, range)
                        else f"one of {list(choices)}"
                    )
                    raise ValueError(f"'{key}' must be {allowed}, not {value!r}")
            if isinstance(source, type):
                with warnings.catch_warnings():
                    if self._is_filter:
                        warnings.filterwarnings(
                            "ignore", "The floating-point value", RuntimeWarning
                        )
                    source = generators.from_generator(source, settings | dict(options))
            self._variants[options] = source, Template(source, relax)
        return self._variants[options]

    def _bind(self, args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        if len(args) > len(self._positional):
            raise TypeError(
                f"{self.name} takes {', '.join(self._positional)} by position, but was given {len(args)} arguments"
            )
        values = dict(zip(self._positional, args, strict=False))
        for key in named:
            if key in values or key not in self.parameters:
                problem = "was given twice" if key in values else "is not one of its parameters"
                raise TypeError(
                    f"{self.name}: '{key}' {problem}; they are {', '.join(self.parameters)}"
                )
        values |= named
        for key, p in self.parameters.items():
            if key not in values and p.default is None and p.kind != "count":
                raise TypeError(f"{self.name} needs the argument '{key}'")
        return {key: values.get(key, p.default) for key, p in self.parameters.items()}

    def __call__(self, *args: Any, channel_axis: int | None = None, **named: Any) -> Any:
        if "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling():
            from .frameworks.torch_compile import call_operator

            return call_operator(self._key, args, named, channel_axis)
        values = self._bind(args, named)
        channel_axis = self._channel_axis if channel_axis is None else channel_axis
        signature = self._signature(values, channel_axis)
        if signature in self._calls:
            call, sources = self._calls[signature]
            data = [values[s] if type(s) is str else s for s in sources]
            results = call.run([float(x) if type(x) is int else x for x in data])
        else:
            results = self._trace(values, channel_axis, signature)
        return results[0] if len(results) == 1 else tuple(results)

    def _signature(self, values: Mapping[str, Any], channel_axis: int | None) -> tuple | None:
        """What a call on plain arrays and numbers must share with an earlier one to skip tracing."""
        if callable(self._shape) or is_recording():
            return None
        parts: list[Any] = [channel_axis, chosen_target()]
        for key, value in values.items():
            kind = type(value)
            if kind is np.ndarray and value.ndim:
                parts += (value.shape, value.dtype)
            elif kind is float and key in self._positional:
                parts.append(kind)
            elif value is None or kind in (int, str, bool):
                parts.append((kind, value))
            elif key in self._positional and is_foreign(value):
                from . import frameworks

                parts.append(frameworks.signature(value, f"'{key}'"))
            else:
                return None
        return tuple(parts)

    def _trace(
        self, values: dict[str, Any], channel_axis: int | None, signature: tuple | None
    ) -> list[Any]:
        options = tuple((k, v) for k, v in values.items() if self.parameters[k].kind == "option")
        source, template = self._variant(options)
        given = {port.name: self._lifted(port.name, values[port.name]) for port in source.inputs}
        geometry = self._geometry(source, template, given, values, channel_axis)
        reals = [
            x for key, x in given.items() if x.ndim and not x.is_weak and self._sets_precision(key)
        ]
        in_float64 = any(x.dtype == FLOAT64 for x in reals) if reals else not self._is_filter
        inputs = [
            self._converted(key, x, blank.type)
            for (key, x), blank in zip(given.items(), template.inputs, strict=False)
        ]
        constants = [lift(constant) for constant in template.constants]
        links = [
            ((len(inputs) + i, a), n)
            for i, x in enumerate(constants)
            for a, n in enumerate(x.shape)
        ]
        layouts = (*geometry.inputs, *(plain_layout(x.ndim) for x in constants))
        limited = [
            (i, key, self.parameters[key])
            for i, key in enumerate(given)
            if isinstance(self._declared.get(key), declare.Scalar)
        ]
        for _, key, p in limited:
            given[key].valid_range = (
                max(p.low, given[key].valid_range[0]),
                min(p.high, given[key].valid_range[1]),
            )
        ranges = tuple((i, key, p.low, p.high) for i, key, p in limited)
        use = Use(template, in_float64, layouts, tuple(geometry.outputs), ranges)
        axes = [n for shape in geometry.results for n in shape]
        node = Traced(
            apply_template, use, inputs + constants, axes, FLOAT64, [*geometry.links, *links]
        )
        outputs, start = [], 0
        for i, (output, shape) in enumerate(
            zip(template.program.outputs, geometry.results, strict=True)
        ):
            dtype = FLOAT64 if in_float64 and output.func.type == F32 else output.func.type.dtype
            ties = [((OWN, axis), (0, start + axis)) for axis in range(len(shape))]
            outputs.append(Traced(take_output, i, [node], shape, dtype, ties))
            outputs[-1].label, start = output.func.name, start + len(shape)
        if any(isinstance(value, Traced) for value in values.values()) or (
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

    def _sets_precision(self, key: str) -> bool:
        """A filter's parameter arrays follow its images."""
        return not self._is_filter or self.parameters[key].kind == "image"

    def _lifted(self, key: str, value: Any) -> Traced:
        p = self.parameters[key]
        if p.kind == "count":
            if value is None and p.default is None:
                return lift(-1.0)
            if not isinstance(value, numbers.Integral) or not p.low <= int(value) <= p.high:
                raise ValueError(
                    f"'{key}' must be a whole number from {p.low} to {p.high}, not {value!r}"
                )
        if p.dtype is not None and not p.ndim and isinstance(value, numbers.Real):
            if p.dtype.kind in "iu" and not (
                np.iinfo(p.dtype).min <= value <= np.iinfo(p.dtype).max and value % 1 == 0
            ):  # type: ignore[operator]
                raise ValueError(
                    f"'{key}' must be a whole number that fits {p.dtype}, not {value!r}"
                )
            value = float(value)
        return lift(value, f"'{key}'")

    def _converted(self, key: str, x: Traced, wanted: Type) -> Traced:
        declared = self.parameters[key].dtype
        assert declared is not None
        if not x.ndim or x.is_weak:
            return x
        if declared.kind == "f" and self.parameters[key].kind == "array" and self._is_filter:
            return arrays.scale_to_unit(x)
        if declared.kind == "f":
            if x.dtype.kind != "f" and x.dtype not in arrays.WHITE:
                raise TypeError(f"'{key}' must be float32, float64, uint8 or uint16, not {x.dtype}")
            return arrays.scale_to_unit(x)
        if not np.can_cast(x.dtype, declared) and not (wanted.is_float and x.dtype.kind == "f"):
            raise TypeError(f"'{key}' must be {declared}, not {x.dtype}")
        real = arrays.real_behind(x) if wanted.is_float else None
        return x if real is None else arrays.as_integer(real, FLOAT32, arrays.WHITE[x.dtype], 1)

    def _geometry(
        self,
        source: Source,
        template: Template,
        given: Mapping[str, Traced],
        values: Mapping[str, Any],
        channel_axis: int | None,
    ) -> Geometry:
        shapes = {key: x.shape for key, x in given.items()}
        if self._is_filter:
            fixed = {key: value for key, value in values.items() if key not in self._positional}
            resize = getattr(self._arguments[0], "output_shape", None)
            bound = resize and (lambda *sides: resize(*sides, **fixed))
            return declared_geometry(self._declared, shapes, source.outputs, channel_axis, bound)
        wanted = self._shape
        if callable(wanted):
            wanted = wanted(
                *(
                    np.asarray(v) if isinstance(v, list) else v
                    for v in map(values.get, self._positional)
                )
            )
        return plain_geometry(
            source.inputs, list(shapes.values()), source.outputs, template.fixed_extents, channel_axis,
            None if wanted is None else _shapes(wanted, len(source.outputs)),
        )  # fmt: skip


def _shapes(shape: Any, count: int) -> list[Shape]:
    """One shape for each output, from one for all or a tuple of them."""
    shape = (shape,) if isinstance(shape, numbers.Integral) else tuple(shape)
    is_one = all(isinstance(n, numbers.Integral) for n in shape)
    if not is_one and len(shape) != count:
        raise ValueError(
            f"`shape` must be one shape, or one for each of {count} outputs, not {shape}"
        )
    return [tuple(map(int, s)) for s in ([shape] * count if is_one else shape)]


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
    **generator_params: Any,
) -> Operator:
    """Make a differentiable function of an `@hl.generator` class, or of Funcs and their `inputs`.

    `f[x, y, c]` is an array `(C, H, W)`, unless `channel_axis` says where the channels are. `shape`
    is the output's, or a function of the arguments that gives it. With `relax`, integer pixel
    arithmetic counts as real, so that it has useful gradients.
    """
    if not generators.is_generator(source):
        if generator_params:
            raise TypeError(
                f"unknown keyword {next(iter(generator_params))!r}: a Func has no generator parameters"
            )
        source = generators.from_funcs(source, inputs)
    elif inputs is not None:
        raise TypeError("a generator declares its own inputs, so leave `inputs` out")
    return Operator(source, generator_params, shape, relax, channel_axis)
