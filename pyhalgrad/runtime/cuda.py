"""The CUDA driver: contexts, and the pool that intermediates come from."""

import ctypes
from dataclasses import replace
from functools import cache

from ..target import Target, named_target

_RELEASE_THRESHOLD = 4  # CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
_KEPT_BYTES = 2 << 30  # what the pool may hold on to between calls


@cache
def target() -> Target:
    """PTX for compute capability 7.0, which the driver compiles for the card at hand."""
    return replace(named_target("host-cuda-cuda_capability_70"), in_place=True)


@cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise RuntimeError("CUDA needs NVIDIA's driver, and libcuda.so.1 was not found") from error


def _call(function: str, *args: object) -> None:
    if status := getattr(_driver(), function)(*args):
        name = ctypes.c_char_p()
        _driver().cuGetErrorName(status, ctypes.byref(name))
        raise RuntimeError(f"the CUDA driver's {function} failed: {(name.value or b'').decode()}")


@cache
def _context(index: int) -> int:
    """The device's primary context, which PyTorch, JAX and CuPy all use."""
    device, context, pool = ctypes.c_int(), ctypes.c_void_p(), ctypes.c_void_p()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    _call("cuDeviceGetDefaultMemPool", ctypes.byref(pool), device)
    _call(
        "cuMemPoolSetAttribute",
        pool,
        _RELEASE_THRESHOLD,
        ctypes.byref(ctypes.c_uint64(_KEPT_BYTES)),
    )
    return context.value or 0


def queue(device: int, stream: int) -> tuple[int, int]:
    """Where a call is to run: a device's context, and a stream's handle."""
    return _context(device), stream
