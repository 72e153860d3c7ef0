"""Take a pipeline, and what is declared about its inputs, from the user's Halide objects."""

import importlib.util
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from hashlib import blake2b
from operator import ge, le
from pathlib import Path
from typing import Any, NamedTuple

import halide as hl
from halide import _generator_helpers

from ..ir.types import BOOL, Type


class Port(NamedTuple):
    """An input or an output. A scalar input has no rank; a Tuple output has several types."""

    name: str
    types: tuple[Type, ...]
    rank: int | None


@dataclass(frozen=True)
class Source:
    """A pipeline in a form that pickles."""

    name: str
    data: bytes
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    halide_names: tuple[str, ...]  # what the serialised pipeline calls each input


def ir_type(type: hl.Type) -> Type:
    if type.is_bool():
        return BOOL
    return Type("f" if type.is_float() else "i" if type.is_int() else "u", type.bits())


def _source(
    name: str,
    pipeline: hl.Pipeline,
    inputs: Mapping[str, Any],
    outputs: Sequence[tuple[str, hl.Func]],
) -> Source:
    ports = (
        Port(key, (ir_type(p.type()),), p.dimensions() if isinstance(p, hl.ImageParam) else None)
        for key, p in inputs.items()
    )
    results = (Port(key, tuple(map(ir_type, f.types())), f.dimensions()) for key, f in outputs)
    # Neither a Param's range nor an input's declared bounds are serialised with it.
    buffers = [p for p in inputs.values() if isinstance(p, hl.ImageParam)]
    for buffer in buffers + [part for _, f in outputs for part in f.output_buffers()]:
        for d in range(buffer.dimensions()):
            dim, declared = buffer.dim(d), buffer.parameter()
            for actual, wanted in (
                (dim.min(), declared.min_constraint(d)),
                (dim.extent(), declared.extent_constraint(d)),
            ):
                if wanted.defined():
                    pipeline.add_requirement(actual == wanted)
    for p in (p for p in inputs.values() if isinstance(p, hl.Param)):
        for limit, holds in ((p.parameter().min_value(), ge), (p.parameter().max_value(), le)):
            if limit.defined():
                pipeline.add_requirement(holds(hl.Expr(p), limit))
    names = tuple(p.name() for p in inputs.values())
    return Source(name, hl.serialize_pipeline(pipeline), tuple(ports), tuple(results), names)


def is_generator(source: Any) -> bool:
    return isinstance(source, type) and issubclass(source, hl.Generator)


def declarations(generator: type) -> dict[str, Any]:
    """The generator's inputs and settings, in order, as its class declares them."""
    kinds = (hl.InputBuffer, hl.InputScalar, hl.GeneratorParam)
    members = {k: v for base in reversed(generator.__mro__) for k, v in vars(base).items()}
    return {name: member for name, member in members.items() if isinstance(member, kinds)}


def from_generator(generator: type, settings: Mapping[str, Any]) -> Source:
    try:
        with hl.GeneratorContext(hl.get_host_target()):
            instance = generator(generator_params=dict(settings))
        pipeline = instance._build_pipeline()
    except hl.HalideError as error:
        raise ValueError(f"{generator.__name__}: {str(error).strip()}") from error
    inputs = {name: getattr(instance, name) for name in instance._inputs_dict}
    name = instance._get_name().rpartition(".")[2]
    return _source(name, pipeline, inputs, list(instance._output_funcs.items()))


def from_funcs(source: Any, inputs: Sequence[Any] | None) -> Source:
    outputs = list(source) if isinstance(source, tuple | list) else [source]
    if not outputs or not all(isinstance(f, hl.Func) and f.defined() for f in outputs):
        raise TypeError(
            "`source` must be an @hl.generator class, a defined hl.Func or a tuple of Funcs"
        )
    if inputs is None or not all(isinstance(p, hl.ImageParam | hl.Param) for p in inputs):
        raise TypeError("with a Func, `inputs` must list its ImageParams and Params in call order")
    named = {p.name().partition("$")[0]: p for p in inputs}
    if len(named) != len(inputs):
        raise ValueError("each of `inputs` needs a name of its own")
    results = [(f.name().partition("$")[0], f) for f in outputs]
    return _source(results[0][0], hl.Pipeline(outputs), named, results)


def load_generators(path: str | Path) -> dict[str, type]:
    """Run a Python file, and give its generators by registered name and by class name."""
    path = Path(path).resolve()
    name = "pyhalgrad_user_" + blake2b(bytes(path) + path.read_bytes(), digest_size=8).hexdigest()
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        if spec is None or spec.loader is None:
            raise ValueError(f"{path} is not a Python file")
        module = importlib.util.module_from_spec(spec)
        # Halide refuses a name twice in one process, and two files may well share one.
        registry, others = _generator_helpers._python_generators, {}
        others.update(registry)
        registry.clear()
        sys.path.insert(0, str(path.parent))
        sys.modules[name] = module
        try:
            exec(compile(path.read_bytes(), path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        finally:
            sys.path.remove(str(path.parent))
            registry.clear()
            registry.update(others)
    classes = [value for value in vars(sys.modules[name]).values() if is_generator(value)]
    found = {cls.__name__: cls for cls in classes if hasattr(cls, "_halide_registered_name")}
    return found | {cls._halide_registered_name.rpartition(".")[2]: cls for cls in found.values()}  # type: ignore[attr-defined]
