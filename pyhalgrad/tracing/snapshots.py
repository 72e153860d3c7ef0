"""Arrays keep the values that they had when a traced function used them.

The compiled program runs after the function has returned, and by then the function may have
overwritten an array, as with a scratch buffer in a loop. So a small array is copied when it is
used. A large one is copied only if something writes to it, which `native/watch.c` notices.
"""

from __future__ import annotations

import contextlib
import ctypes
import mmap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import _native  # type: ignore[attr-defined]
from ..runtime import buffers
from . import foreign

if TYPE_CHECKING:
    from .values import Traced

# Copying 2 MiB and watching it both take about 0.08 ms. For 47 MB it is 3 ms against 0.09 ms.
WATCHED_BYTES = 1 << 21
_COMPARED_AS_BYTES = 1 << 16

_library = ctypes.PyDLL(_native.__file__)  # It keeps the GIL, so no fork finds the watches locked.
_library.phg_watch.argtypes = ctypes.c_void_p, ctypes.c_size_t
_library.phg_watch.restype = ctypes.c_void_p
_library.phg_unwatch.argtypes = (ctypes.c_void_p,)
_library.memcmp.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t
_library.phg_recall.argtypes = ctypes.c_void_p, ctypes.c_void_p


def _can_be_watched(array: np.ndarray) -> bool:
    """Whether it is one stretch of writable memory, which no file shares."""
    owner: Any = array
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    if isinstance(owner.base, mmap.mmap) or not array.flags.c_contiguous:
        return False
    return owner.flags.writeable or owner.flags.owndata or type(owner.base) is bytes


def _same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    """Whether `a` still equals its dense copy `b`, NaN included."""
    if a.nbytes <= _COMPARED_AS_BYTES and a.dtype == b.dtype:
        return a.tobytes() == b.tobytes()
    a = buffers.dense(a) if a.dtype != b.dtype else np.ascontiguousarray(a)
    return not _library.memcmp(a.ctypes.data, b.ctypes.data, a.nbytes)


class Snapshot:
    """What `array` holds now, whatever is written to it before `end`."""

    _watch = None

    def __init__(self, array: np.ndarray) -> None:
        self.array = self.data = array
        if array.nbytes >= WATCHED_BYTES and _can_be_watched(array):
            self._start()
        else:
            self.data = buffers.copied(array)

    def _start(self) -> None:
        self._watch = _library.phg_watch(self.array.ctypes.data, self.array.nbytes)
        if not self._watch:
            self.data = buffers.copied(self.array)

    def end(self) -> None:
        """After this, `data` has the old values."""
        watch, self._watch = self._watch, None
        if not watch or not _library.phg_unwatch(watch):
            return
        address = None
        try:
            self.data = buffers.empty(self.array.shape, self.array.dtype)
            address = self.data.ctypes.data
        finally:
            is_saved = _library.phg_recall(watch, address)
        if not is_saved:
            raise MemoryError("cannot copy an array that the traced function has overwritten")

    def __del__(self, library: Any = _library) -> None:
        if self._watch and library.phg_unwatch(self._watch):
            library.phg_recall(self._watch, None)

    def has_changed(self) -> bool:
        if self._watch:  # Only its end tells what a watch has seen, so another takes over.
            self.end()
            if self.data is self.array:
                self._start()
        return self.data is not self.array and not _same_bits(self.array, self.data)


class TensorSnapshot:
    """Notices a change to a PyTorch tensor. A copy would not have its place in autograd's graph."""

    def __init__(self, tensor: Any) -> None:
        self.data, self._version = tensor, tensor._version
        self.array = self._memory = None
        if tensor.is_cpu:  # The version misses writes through `.data` and through NumPy.
            with contextlib.suppress(RuntimeError, TypeError):  # Not every tensor has memory.
                self.array = array = tensor.detach().numpy()
                if not array.flags.c_contiguous:
                    array = array.transpose(np.argsort(array.strides)[::-1])
                self._memory = Snapshot(array)

    def end(self) -> None:
        if self._memory:
            self._memory.end()

    def has_changed(self) -> bool:
        return self.data._version != self._version or bool(
            self._memory and self._memory.has_changed()
        )


def take(leaf: Traced) -> Snapshot | TensorSnapshot | None:
    """Start to keep the present values of a leaf's array."""
    if isinstance(leaf.data, np.ndarray):
        snapshot = Snapshot(leaf.data)
        leaf.data = snapshot.data
        return snapshot
    if hasattr(leaf.data, "is_inference") and not leaf.data.is_inference():
        return TensorSnapshot(leaf.data)
    leaf.data = foreign.frameworks.copied(leaf.data)
    return None


def settle(leaves: Sequence[Traced]) -> list[Snapshot | TensorSnapshot]:
    """Give each leaf its old values, now that the outermost function has returned."""
    ended = [leaf.snapshot for leaf in leaves]
    for leaf in leaves:
        leaf.snapshot.end()
        leaf.data, leaf.snapshot = leaf.snapshot.data, None
    return ended


def check_tensors(snapshots: Sequence[Snapshot | TensorSnapshot]) -> None:
    for snapshot in snapshots:
        if type(snapshot) is TensorSnapshot and snapshot.has_changed():
            raise TypeError(
                f"the traced function overwrote a PyTorch tensor of shape "
                f"{tuple(snapshot.data.shape)} after using it. Make a new tensor for each value, "
                "or use a clone in the computation."
            )


def check_unchanged(argument: Snapshot | TensorSnapshot, name: object) -> None:
    """The function has had a copy of `argument`, which would not show a change to the array."""
    if type(argument) is Snapshot and argument.has_changed():
        raise TypeError(
            f"the traced function overwrote the array that it was given as {name}, under another "
            "name. Pass a copy of that array."
        )


def check_unshared(argument: Any, name: object, snapshots: Sequence[Any]) -> None:
    """The function has written to its copy of `argument`, which no other array would show."""
    others = [x.array for x in snapshots if x is not argument and x.array is not None]
    if argument.array is not None and any(np.shares_memory(argument.array, x) for x in others):
        raise TypeError(
            f"the traced function writes to {name}, which shares memory with another array that "
            "it uses. Write `x = x + y` for `x += y`, or pass a copy."
        )
