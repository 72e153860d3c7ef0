"""The calls of the built-in filters that compile nothing at run time."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import declare, filters
from ..api.operators import Operator
from ..api.transforms import jvp, vjp
from ..fitting import fit
from ..tracing.graph import recording
from ..tracing.lowering import Structure

# Any size gives the same programs.
_SIDES, _ARRAY_EXTENT = (96, 128), 33


def _samples(operator: Operator, channels: int, dtype: type) -> dict[str, Any] | None:
    """Positional arguments with a first image of `channels`, unless the filter refuses those."""
    values: dict[str, Any] = {}
    for name, declared in operator.declared.items():
        if isinstance(declared, declare.Image):
            allowed = declared.channel_counts or (channels,)
            if channels not in allowed and not values:
                return None
            count = channels if channels in allowed else allowed[0]
            shape = (*_SIDES, count) if count > 1 else _SIDES
            values[name] = np.zeros(shape, dtype if count == channels else np.float32)
        elif isinstance(declared, declare.Plane):
            values[name] = np.zeros(_SIDES, np.float32)
        elif isinstance(declared, declare.Array):
            values[name] = np.zeros([n or _ARRAY_EXTENT for n in declared.shape], np.float32)
        elif isinstance(declared, declare.Scalar):
            values[name] = float(declared.default)
    return values


def _call_usually(operator: Operator, values: dict[str, Any]) -> None:
    (_, image), *rest = values.items()
    parameters = dict(rest)
    output = operator(image, **parameters)
    vjp(operator, *values.values())
    if parameters:
        vjp(lambda *given: operator(image, *given), *parameters.values())
    if parameters and np.ndim(output):
        fit(operator, image, output.astype(image.dtype), _floats(parameters), progress=False)
    # `pyhalgrad grad` reads its image as float32.
    for name, value in parameters.items():
        if isinstance(value, float) and image.dtype == np.float32:
            jvp(lambda x, name=name: operator(**values | {name: x}), (value,), (1.0,))


def _floats(parameters: dict[str, Any]) -> dict[str, Any]:
    return {k: x if isinstance(x, float) else np.float32(x) for k, x in parameters.items()}


def usual_programs(name: str) -> Iterator[tuple[str, list[Structure]]]:
    if name not in filters.__all__:
        raise ValueError(f"there is no filter {name!r}; they are {', '.join(filters.__all__)}")
    operator = getattr(filters, name)
    for form, channels in (("RGB", 3), ("grey", 1)):
        with recording() as structures:
            for dtype in (np.float32, np.uint8):
                if values := _samples(operator, channels, dtype):
                    _call_usually(operator, values)
        yield f"{name}, {form}", structures
