"""NumPy arrays as kernels need them: dense, aligned and in native byte order."""

import math

import numpy as np

from .. import _native  # type: ignore[attr-defined]
from .threads import get_num_threads

_POOLED = 1 << 16  # bytes from which a result comes from the pool


def empty(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    return (
        np.empty(shape, dtype)
        if size < _POOLED
        else np.ndarray(shape, dtype, _native.allocate(size))
    )


def is_dense(array: np.ndarray) -> bool:
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype.isnative


def copied(array: np.ndarray) -> np.ndarray:
    if array.nbytes < _POOLED and array.dtype.isnative:
        return np.array(array, order="C")
    result = empty(array.shape, array.dtype.newbyteorder("="))
    if array.nbytes >= _POOLED and is_dense(array):
        _native.copy(result, array, get_num_threads())
    else:
        result[...] = array
    return result


def dense(array: np.ndarray) -> np.ndarray:
    return array if is_dense(array) else copied(array)
