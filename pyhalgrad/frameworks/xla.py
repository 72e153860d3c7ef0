"""A handler for XLA's foreign function interface, which runs kernels on XLA's own buffers.

The structures follow `xla/ffi/api/c_api.h`, version 0.3, whose layout only grows at the end.
With ctypes there is nothing to compile against each jaxlib.
"""

import atexit
import contextlib
import ctypes
import json
import math
import mmap
from collections.abc import Sequence
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache, lru_cache, partial
from typing import Any

import jax

from ..runtime import cuda, interrupts
from ..runtime.executable import HOST
from .addresses import MachineCode, Queue, kernel_for
from .program import ARRAY_DTYPES, ArrayType, ForeignProgram, mismatch, published

_TARGET = "pyhalgrad"
_METADATA_EXTENSION = 1
_ERROR_CODES = {ValueError: 3, TypeError: 3, MemoryError: 8}  # invalid argument; resource exhausted
_INTERNAL_ERROR = 13
_LARGE_RESULT = 4 << 20  # bytes, from which NumPy too asks for huge pages
_TYPES = dict(enumerate(ARRAY_DTYPES, 1))  # by XLA_FFI_DataType
_libc = ctypes.CDLL(None)


def _struct(**fields: Any) -> Any:
    """Nearly every structure starts with its size, and a chain of extensions."""
    members = {"size": c_size_t, "extension": c_void_p} | fields
    return type("Struct", (ctypes.Structure,), {"_fields_": list(members.items())})


class _Extension(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("type", c_int), ("next", c_void_p), ("content", c_void_p))


class _Text(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("length", c_size_t))


_Version = _struct(major=c_int, minor=c_int)


class _Metadata(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("version", _Version), ("traits", c_uint32))


_Function = CFUNCTYPE(c_void_p, c_void_p)  # takes a structure, and gives an error or NULL
_Api = _struct(
    version=_Version,
    internal=c_void_p,
    create_error=_Function,
    error_message=c_void_p,
    destroy_error=c_void_p,
    register_handler=c_void_p,
    get_stream=_Function,
    unused=c_void_p * 12,
    get_device=_Function,
)
_ErrorArgs = _struct(message=c_char_p, code=c_int)
_StreamArgs = _struct(context=c_void_p, stream=c_void_p)
_DeviceArgs = _struct(context=c_void_p, device=c_int)
_Buffer = _struct(dtype=c_int, data=c_void_p, rank=c_int64, extents=POINTER(c_int64))
_Buffers = _struct(count=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_Attributes = _struct(count=c_int64, types=c_void_p, names=c_void_p, items=POINTER(POINTER(_Text)))
_Frame = _struct(
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    args=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)


def _kernel(program: ForeignProgram, platform: str) -> MachineCode:
    return kernel_for(program, None if platform == "cpu" else cuda.target())


@lru_cache(maxsize=1024)
def _job(text: bytes, platform: str) -> tuple[MachineCode, list[float]]:
    digest, numbers = json.loads(text)
    return _kernel(published(digest), platform), numbers


def _ask(function: Any, question: Any) -> Any:
    question.size = ctypes.sizeof(question)
    if function(ctypes.byref(question)):
        raise RuntimeError("XLA did not say which device and stream to run on")
    return question


def _queue(frame: Any) -> Queue:
    api = frame.api.contents
    device = _ask(api.get_device, _DeviceArgs(context=frame.context)).device
    return cuda.queue(device, _ask(api.get_stream, _StreamArgs(context=frame.context)).stream or 0)


def _use_huge_pages(address: int, size: int) -> None:
    """XLA's results are often fresh memory, and faulting in small pages can cost a third more."""
    if size >= _LARGE_RESULT:
        skipped = -address % mmap.PAGESIZE
        _libc.madvise(c_void_p(address + skipped), c_size_t(size - skipped), mmap.MADV_HUGEPAGE)


def _type_of(buffer: Any) -> ArrayType:
    return tuple(buffer.extents[: buffer.rank]), _TYPES.get(buffer.dtype, "of another type")


def _execute(frame: Any, platform: str) -> None:
    """The one place where XLA's buffers become a kernel's arguments."""
    text = frame.attributes.items[0].contents
    kernel, numbers = _job(ctypes.string_at(text.start, text.length), platform)
    arrays, results = (
        [item.contents for item in buffers.items[: buffers.count]]
        for buffers in (frame.args, frame.results)
    )
    for result, (shape, dtype) in zip(results, kernel.program.results, strict=True):
        if _type_of(result) != (shape, dtype):
            raise mismatch("the result", _type_of(result), (shape, dtype))
        if platform == "cpu" and hasattr(mmap, "MADV_HUGEPAGE"):
            _use_huge_pages(result.data, math.prod(shape) * dtype.itemsize)
    args = kernel.program.inputs(numbers, arrays, _type_of) + results
    queue = HOST if platform == "cpu" else _queue(frame)
    kernel.launch([x if type(x) is float else x.data for x in args], queue)


def _handle(platform: str, address: int) -> int | None:
    frame = _Frame.from_address(address)
    extension = frame.extension and _Extension.from_address(frame.extension)
    if extension and extension.type == _METADATA_EXTENSION:
        metadata = _Metadata.from_address(extension.content)
        metadata.version, metadata.traits = frame.api.contents.version, 0
        return None
    _execute(frame, platform)
    return None


def _report(error: BaseException, address: int) -> int:
    """Left to ctypes, an error would be printed, and XLA would go on with unwritten results."""
    code = _ERROR_CODES.get(type(error), _INTERNAL_ERROR)  # type: ignore[arg-type]
    message = (str(error) or type(error).__name__).encode()
    args = _ErrorArgs(ctypes.sizeof(_ErrorArgs), None, message, code)
    return _Frame.from_address(address).api.contents.create_error(ctypes.byref(args))


def _unfinished(platform: str) -> list[jax.Array]:
    found = []
    for array in jax.live_arrays(platform):
        with contextlib.suppress(RuntimeError):  # It was donated meanwhile.
            found += [] if array.is_ready() else [array]
    return found


@interrupts.exiting()
def _wait_for_calls(platform: str) -> None:
    """Once Python has begun to exit, a call that is still queued can never take the GIL."""
    pending = jax.live_arrays(platform)
    # A device runs its computations in order, so these also cover results that were dropped.
    pending += [jax.device_put(0, device) + 1 for device in jax.local_devices(backend=platform)]
    for array in pending:
        with contextlib.suppress(RuntimeError, ValueError):  # It failed, and nobody asked.
            array.block_until_ready()


@cache
def _register(platform: str) -> Any:
    """XLA holds only the handler's address, so the cache keeps it alive."""
    handle, unfinished = partial(_handle, platform), partial(_unfinished, platform)
    handler = _Function(interrupts.callback(handle, _report, unfinished))
    name = "CUDA" if platform == "cuda" else platform
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler), platform=name)
    atexit.register(_wait_for_calls, platform)
    return handler


def call(
    platform: str, *arrays: Any, program: ForeignProgram, numbers: Sequence[float]
) -> Sequence[Any]:
    """The custom call that runs `program`. Its kernels are compiled now, not while XLA waits."""
    _register(platform)
    _kernel(program, platform)
    results = [jax.ShapeDtypeStruct(*result) for result in program.results]
    return jax.ffi.ffi_call(_TARGET, results)(*arrays, job=json.dumps([program.publish(), numbers]))
