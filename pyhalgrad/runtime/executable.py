"""A loaded driver, and the exceptions that its failures become."""

import array
import contextlib
import ctypes
import json
import struct
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .. import _native  # type: ignore[attr-defined]
from .threads import get_num_threads

_NO_MEMORY, _NEEDS_LARGE, _TOO_LONG = -1, -2, -3
_RELEASE_TAPE = 2
HOST = (0, 0)  # the context and the stream of a call on the CPU


class NeedsLargeBuffersError(Exception):
    """A buffer is over 2 GiB, which takes kernels with 64-bit offsets."""


# A kernel's phg_timing, as native/runtime.h lays it out.
TIMING = np.dtype(
    [("runs", "i8"), ("wall", "i8"), ("bytes", "i8"), ("stages", "i8", 256), ("tasks", "i8", 1024)]
)


class _Watch(threading.local):
    used: dict["Executable", np.ndarray] | None = None


_watch = _Watch()


@contextlib.contextmanager
def watching() -> Iterator[dict["Executable", np.ndarray]]:
    """Note each executable that this thread calls, with the timings of its kernels."""
    outer, _watch.used = _watch.used, {}
    try:
        yield _watch.used
    finally:
        _watch.used = outer


class Executable:
    """`info` has the program's sizes, requirements, tape, kernels, unread inputs and warnings."""

    origin: tuple[Any, Any]  # the structure and the target that it was found by

    def __init__(self, library: ctypes.CDLL, symbol: str) -> None:
        self.library = library
        self.address = ctypes.cast(library[symbol], ctypes.c_void_p).value
        text = ctypes.c_char_p.in_dll(library, f"{symbol}_info").value
        self.info: dict[str, Any] = json.loads(text or b"")

    def become(self, other: "Executable") -> None:
        """Switch to another plan of the same program, for everyone who holds this one."""
        self.library, self.address, self.info = other.library, other.address, other.info

    def __call__(
        self,
        args: list[Any],
        sizes: array.array,
        tape: "Tape | None" = None,
        phase: int = 0,
        queue: tuple[int, int] = HOST,
    ) -> None:
        """`args` are the inputs and then the outputs: buffers, addresses or Python floats."""
        timings = 0
        if _watch.used is not None and (tape is None or tape.address == self.address):
            blank = np.zeros(len(self.info["kernels"]), TIMING)
            timings = _watch.used.setdefault(self, blank).ctypes.data
        address, slots = (self.address, b"") if tape is None else (tape.address, tape.slots)
        failure = _native.call(
            address, args, sizes, slots, phase, get_num_threads(), *queue, timings
        )
        if failure:
            raise self.error(
                failure[0], struct.unpack("8d", failure[1]), failure[2].decode(errors="replace")
            )

    def error(self, status: int, values: Sequence[float], text: str) -> Exception:
        if status > 0:
            first, *rest = self.info["requirements"][status - 1]
            return ValueError(
                first + "".join(f"{v:.10g}{part}" for v, part in zip(values, rest, strict=False))
            )
        if status == _NO_MEMORY:
            return MemoryError(
                text or f"cannot allocate a working buffer of {values[0] / 2**30:.3g} GiB"
            )
        if status == _TOO_LONG:
            return ValueError("an array's axes, and its strides in elements, must stay under 2**31")
        return NeedsLargeBuffersError() if status == _NEEDS_LARGE else RuntimeError(text.strip())


class Tape:
    """Owns the intermediates that an output's computation keeps for its pullback."""

    def __init__(self, executable: Executable, queue: tuple[int, int] = HOST) -> None:
        self.executable, self.address, self.queue = executable, executable.address, queue
        self.slots = bytearray(8 * executable.info["tape"])

    def __del__(self, call: Any = _native.call) -> None:
        call(self.address, [], b"", self.slots, _RELEASE_TAPE, 1, *self.queue)
