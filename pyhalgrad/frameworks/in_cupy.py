"""Programs as functions of CuPy's arrays. Their derivatives come from `phg.grad` and the rest."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from ..runtime import buffers
from .addresses import CudaCall, common_device
from .program import Program, Shape

NOUN = "a CuPy array"


def describe(value: Any, name: str) -> tuple[Shape, np.dtype | None]:
    return value.shape, value.dtype


def copied(array: Any) -> Any:
    with array.device:
        return array.copy()


def run(program: Program, numbers: tuple[float, ...], arrays: Sequence[Any]) -> list[Any]:
    known = zip(arrays, program.arrays, strict=True)
    device = common_device(
        [(x.device, blank.label) for x, blank in known if isinstance(x, cupy.ndarray)]
    )
    with device:
        dense = [
            cupy.asarray(x if isinstance(x, cupy.ndarray) else buffers.dense(x), order="C")
            for x in arrays
        ]
        stream = cupy.cuda.get_current_stream().ptr
        call = CudaCall(program, device.id, stream, cupy.empty, lambda x: x.data.ptr)
        return call.run(program.inputs(numbers, dense))
