"""Programs as functions of CuPy's arrays. Their derivatives come from `phg.grad` and the rest."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from ..runtime import buffers
from ..tracing.graph import Resume, filled
from ..tracing.values import OWN_DATA
from .addresses import CudaCall, common_device
from .program import ForeignProgram, Shape

NOUN = "a CuPy array"


def describe(value: Any, name: str) -> tuple[Shape, np.dtype | None]:
    return value.shape, value.dtype


def copied(array: Any) -> Any:
    with array.device:
        return array.copy()


def _device(program: ForeignProgram, arrays: Sequence[Any]) -> Any:
    known = zip(arrays, program.arrays, strict=True)
    return common_device(
        [(x.device, blank.label) for x, blank in known if isinstance(x, cupy.ndarray)]
    )


def _dense(x: Any, dtype: np.dtype | None = None) -> Any:
    return cupy.asarray(buffers.dense(x) if isinstance(x, np.ndarray) else x, dtype, order="C")


def _new_call(program: ForeignProgram, device: Any) -> CudaCall:
    stream = cupy.cuda.get_current_stream().ptr
    return CudaCall(program, device.id, stream, cupy.empty, lambda x: x.data.ptr)


def run(program: ForeignProgram, numbers: tuple[float, ...], arrays: Sequence[Any]) -> list[Any]:
    device = _device(program, arrays)
    with device:
        return _new_call(program, device).run(program.inputs(numbers, [*map(_dense, arrays)]))


def start(
    program: ForeignProgram, numbers: tuple[float, ...], arrays: Sequence[Any]
) -> tuple[list[Any], Resume]:
    device = _device(program, arrays)
    with device:
        stream = cupy.cuda.get_current_stream()
        call = _new_call(program, device)
        dense = [None if x is None else _dense(x) for x in arrays]
        results = call.run(program.inputs(numbers, dense))

    def resume(cotangents: Sequence[Any]) -> list[Any] | None:
        if not all(
            x.device == device if isinstance(x, cupy.ndarray) else isinstance(x, OWN_DATA)
            for x in cotangents
        ):
            return None
        with device:
            if cupy.cuda.get_current_stream().ptr != stream.ptr:
                return None
            given = [_dense(x, t) for x, (_, t) in zip(cotangents, program.results, strict=True)]
            return call.run(program.inputs(numbers, filled(dense, given)), 1)

    return results, resume
