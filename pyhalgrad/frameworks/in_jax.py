"""Programs as one JAX primitive, whose derivatives are the same primitive with other programs."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.sharding import PartitionSpec

from ..runtime import buffers
from ..tracing.values import FLOAT32
from . import xla
from .addresses import common_device
from .program import ARRAY_DTYPES, ForeignProgram, Shape, Storage

NOUN = "a JAX array"

Numbers = tuple[float, ...]

_HALVES = (np.dtype(jnp.float16), np.dtype(jnp.bfloat16))
_COMPUTED_IN = {t: t for t in ARRAY_DTYPES} | dict.fromkeys(_HALVES, FLOAT32)
_primitive = Primitive("pyhalgrad")
_primitive.multiple_results = True


def describe(value: Any, name: str) -> tuple[Shape, np.dtype | None]:
    return tuple(value.shape), _COMPUTED_IN.get(value.dtype)


def copied(array: jax.Array) -> jax.Array:
    return array


def _storage(dtype: np.dtype) -> Storage:
    """Unless it is told otherwise, JAX has no 64-bit types."""
    return Storage(dtype=jax.dtypes.canonicalize_dtype(dtype))


def run(program: ForeignProgram, numbers: Numbers, arrays: Sequence[Any]) -> Sequence[jax.Array]:
    inputs = tuple([_storage(x.dtype) for x in program.arrays])
    outputs = tuple([_storage(dtype) for _, dtype in program.results])
    given = [
        _converted(x, s.dtype, known.label)
        for x, s, known in zip(arrays, inputs, program.arrays, strict=True)
    ]
    stored = program.stored(inputs, outputs)
    return _primitive.bind(*_placed_alike(given), program=stored, numbers=numbers)


def _converted(x: Any, dtype: Any, name: str) -> Any:
    if not isinstance(x, np.ndarray):
        return x if x.dtype == dtype else x.astype(dtype)
    if x.dtype == dtype:
        return buffers.copied(x)
    narrow = x.astype(dtype, order="C")
    if dtype.kind != "f" and not np.array_equal(narrow, x):
        raise ValueError(f"{name} has values that {dtype} cannot hold; turn on jax_enable_x64")
    return narrow


def start(program: ForeignProgram, numbers: Numbers, arrays: Sequence[Any]) -> None:
    """A primitive cannot hand a tape to another."""


def _placed_alike(arrays: list[Any]) -> list[Any]:
    """Gather what is sharded. Under shard_map, what the devices share gets its gradient summed."""
    types = [jax.typeof(x) for x in arrays]
    if all(t.sharding.mesh.empty for t in types):
        return arrays
    varying = frozenset().union(*(t.manual_axis_type.varying for t in types))
    placed = []
    for x, t in zip(arrays, types, strict=True):
        if any(t.sharding.spec):
            x = jax.sharding.reshard(x, t.sharding.update(spec=PartitionSpec()))
        if missing := varying - t.manual_axis_type.varying:
            x = jax.lax.pcast(x, tuple(missing), to="varying")
        placed.append(x)
    return placed


@_primitive.def_abstract_eval
def _result_types(*arrays: Any, program: ForeignProgram, numbers: Numbers) -> list[Any]:
    like = next((x for x in arrays if not x.sharding.mesh.empty), arrays[0])
    whole = like.sharding.update(spec=PartitionSpec())
    return [
        like.update(shape=shape, dtype=dtype, weak_type=False, sharding=whole)
        for shape, dtype in program.results
    ]


@lru_cache(maxsize=256)
def _jitted(program: ForeignProgram, numbers: Numbers) -> Any:
    return jax.jit(partial(_primitive.bind, program=program, numbers=numbers))


@_primitive.def_impl
def _run_now(*arrays: Any, program: ForeignProgram, numbers: Numbers) -> Sequence[jax.Array]:
    """On one CPU device XLA has nothing to add, and would compile again for each new number."""
    known = zip(arrays, program.arrays, strict=True)
    own = [(x, blank.label) for x, blank in known if isinstance(x, jax.Array)]
    placed = common_device([(x.devices(), name) for x, name in own if x.committed])
    device, *others = placed or (own[0][0].devices() if own else jax.devices()[:1])
    if others or device.platform != "cpu":
        with jax.disable_jit(False):
            return _jitted(program, numbers)(*arrays)
    results = program.host_call().run(program.inputs(numbers, [*map(_on_the_host, arrays)]))
    return [jax.device_put(y, device if placed else None, may_alias=True) for y in results]


def _on_the_host(x: Any) -> np.ndarray:
    """JAX's transforms pass on Python's floats and NumPy's float64 as they came, typed float32."""
    is_unconverted = isinstance(x, (float, int, np.ndarray, np.generic))
    return np.asarray(x, jax.typeof(x).dtype) if is_unconverted else np.asarray(x)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, program: ForeignProgram, numbers: Numbers
) -> tuple[Sequence[Any], list[Any]]:
    given = {  # An integer's tangent is a zero, even where JAX has made an array of it.
        i: t
        for i, t in enumerate(tangents)
        if not isinstance(t, ad.Zero) and program.arrays[i].dtype.kind == "f"
    }
    results = _primitive.bind(*primals, program=program, numbers=numbers)
    placed = {}
    if given:
        linear = program.tangents(tuple(given))
        found = _primitive.bind(*primals, *given.values(), program=linear, numbers=numbers)
        placed = dict(zip(program.reals, found, strict=True))
    return results, [
        placed[i] if i in placed else ad.Zero(jax.typeof(y).to_tangent_aval())
        for i, y in enumerate(results)
    ]


def _transpose(
    cotangents: Sequence[Any], *arrays: Any, program: ForeignProgram, numbers: Numbers
) -> list[Any]:
    linear = tuple(i for i, x in enumerate(arrays) if ad.is_undefined_primal(x))
    given = [ad.instantiate_zeros(cotangents[i]) for i in program.reals]
    if program.primal and linear[0] >= (count := len(program.primal[0].arrays)):
        primal, moving = program.primal
        transposed = primal.gradients(tuple(moving[i - count] for i in linear))
        point = list(arrays[:count])
    else:  # A linear map's gradient is its transpose, wherever it is taken.
        transposed = program.gradients(linear)
        point = [
            ad.instantiate_zeros(ad.Zero(x.aval)) if i in linear else x
            for i, x in enumerate(arrays)
        ]
    found = _primitive.bind(*point, *given, program=transposed, numbers=numbers)
    placed = dict(zip(linear, found, strict=True))
    return [placed.get(i) for i in range(len(arrays))]


def _vmap(
    arrays: Sequence[Any], axes: Sequence[int | None], *, program: ForeignProgram, numbers: Numbers
) -> tuple[Sequence[Any], list[int]]:
    mapped = {i: jnp.moveaxis(arrays[i], a, 0) for i, a in enumerate(axes) if a is not None}

    def one(items: dict[int, Any]) -> Sequence[Any]:
        row = (items.get(i, x) for i, x in enumerate(arrays))
        return _primitive.bind(*row, program=program, numbers=numbers)

    return jax.lax.map(one, mapped), [0] * len(program.results)


ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.primitive_batchers[_primitive] = _vmap
for _platform in ("cpu", "cuda"):
    _lowering = mlir.lower_fun(partial(xla.call, _platform), multiple_results=True)
    mlir.register_lowering(_primitive, _lowering, platform=_platform)
