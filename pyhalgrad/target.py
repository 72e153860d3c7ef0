"""The machine that kernels are compiled for."""

import os
import platform
from dataclasses import dataclass, replace
from functools import cache

import halide as hl
from numpy._core._multiarray_umath import __cpu_features__

from . import _native  # type: ignore[attr-defined]

# From the most capable down: Halide's features, NumPy's names for them, and float32 lanes.
X86_LEVELS = (
    ("-avx512_skylake-avx512-avx2-avx-f16c-fma-sse41", ("AVX512_SKX",), 16),
    ("-avx2-avx-f16c-fma-sse41", ("AVX2", "FMA3", "F16C"), 8),
    ("-sse41", ("SSE41",), 4),
    ("", (), 4),
)


@dataclass(frozen=True)
class Target:
    name: str  # as Halide spells it
    lanes: int
    device: str | None = None  # "cuda" or "opencl"
    in_place: bool = False  # its arguments are already on the device, and are not copied there

    def with_large_buffers(self) -> "Target":
        return replace(self, name=f"{self.name}-large_buffers")


@cache
def host_targets() -> tuple[Target, ...]:
    """The targets whose code this CPU can run, best first."""
    system = {"Darwin": "osx"}.get(platform.system(), platform.system().lower())
    if platform.machine() not in ("x86_64", "AMD64"):
        return (Target(f"arm-64-{system}", 4),)
    return tuple(
        Target(f"x86-64-{system}{features}", lanes)
        for features, needs, lanes in X86_LEVELS
        if all(__cpu_features__[need] for need in needs)
    )


@cache
def named_target(name: str) -> Target:
    try:
        target = hl.Target(name)
    except hl.HalideError as error:
        raise ValueError(f"HL_JIT_TARGET={name!r} is not a Halide target") from error
    features = str(target).split("-")
    device = next((api for api in ("cuda", "opencl") if api in features), None)
    if target.has_gpu_feature() and device is None:
        raise ValueError(f"HL_JIT_TARGET={name!r}: the GPUs supported are cuda and opencl")
    if device == "opencl":
        target = target.with_feature(hl.TargetFeature.CLDoubles)
    return Target(str(target), 8 if device else target.natural_vector_size(hl.Float(32)), device)


def chosen_target() -> Target | None:
    """The target that HL_JIT_TARGET asks for, if it is set."""
    name = os.environ.get("HL_JIT_TARGET")
    return named_target(name) if name else None


def available_cpus() -> int:
    """Those that the process may run on, or a container's quota, rounded up, if that is less."""
    return _native.cpu_count()


def memory_limit() -> int:
    """In bytes: the machine's memory, or a container's limit if that is less."""
    return _native.memory_limit()


def memory_room() -> int:
    """The bytes that a container's limit still leaves; without one, the machine's memory."""
    return min(_native.memory_room(), memory_limit())
