"""An operator's parameters: binding a call's arguments to them, and checking each one."""

import inspect
import math
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from .. import declare
from ..ir.func import Func
from ..ir.program import Requirement
from ..ir.simplify import apply, cast, eq
from ..ir.types import F64, Op, Type
from ..tracing import arrays
from ..tracing.lowering import Lowering, Step
from ..tracing.values import FLOAT32, Traced, lift


@dataclass(frozen=True)
class Parameter:
    kind: str  # "image", "array" or "scalar", which are positional; "count" or "option"
    dtype: np.dtype | None = None
    ndim: int = 0
    default: Any = None
    low: float = -math.inf
    high: float = math.inf

    @property
    def is_positional(self) -> bool:
        return self.kind not in ("count", "option")

    @property
    def is_whole_number(self) -> bool:
        return not self.ndim and self.dtype is not None and self.dtype.kind in "iu"

    def lifted(self, key: str, value: Any) -> Traced:
        if self.kind == "count":
            if value is None and self.default is None:
                return lift(-1.0)
            value = known(value)
            if (
                not isinstance(value, (int, numbers.Integral))
                or not self.low <= int(value) <= self.high
            ):
                raise ValueError(
                    f"'{key}' must be a whole number from {self.low} to {self.high}, not {value!r}"
                )
        value = lift(value, f"'{key}'")
        number = value.number
        if self.is_whole_number and number is not None:
            least, most = _whole_range(self.dtype)
            if not least <= number <= most or number % 1:
                raise ValueError(
                    f"'{key}' must be a whole number that fits {self.dtype}, not {number!r}"
                )
            # A count among a transform's primals just has no slope, and needs no warning.
            value = lift(number) if isinstance(number, int) else value
        return lift(float(number)) if isinstance(number, int) and value.rule is None else value

    def converted(self, key: str, x: Traced, wanted: Type, of_filter: bool) -> Traced:
        """`x` in the units that the pipeline reads it in, as the type `wanted`."""
        assert self.dtype is not None
        if self.is_whole_number and x.number is None and not np.can_cast(x.dtype, self.dtype):
            return Traced(_whole_number, (key, self.dtype.name), [x], (), x.dtype)
        if not x.ndim or (x.is_weak and wanted.is_float):
            return x
        if self.dtype.kind == "f":
            is_table = self.kind == "array" and of_filter
            if x.dtype.kind != "f" and x.dtype not in arrays.WHITE and not is_table:
                raise TypeError(f"'{key}' must be float32, float64, uint8 or uint16, not {x.dtype}")
            return arrays.scale_to_unit(x)
        fits = np.can_cast(x.dtype, self.dtype) or (wanted.is_float and x.dtype.kind == "f")
        if not fits and not _holds_only(x, self.dtype):
            raise TypeError(f"'{key}' must be {self.dtype}, not {x.dtype}")
        real = arrays.real_behind(x) if wanted.is_float else None
        return x if real is None else arrays.as_integer(real, FLOAT32, arrays.WHITE[x.dtype], 1)


@cache
def _whole_range(dtype: Any) -> tuple[int, int]:
    limits = np.iinfo(dtype)
    return limits.min, limits.max


def _whole_number(lowering: Lowering, step: Step, f: Func) -> Func:
    """`f`, whose value is not known while tracing, and must fit an integer Param."""
    key, dtype = step.params
    value, (least, most) = cast(F64, f.here), _whole_range(dtype)
    fits = (value >= float(least)) & (value < float(most + 1))
    parts = (f"'{key}' must be a whole number that fits {dtype}, not ", "")
    is_whole = eq(apply(Op.FLOOR, value), value)
    lowering.requirements.append(Requirement(fits & is_whole, parts, (value,)))
    return f


def _holds_only(x: Traced, dtype: np.dtype) -> bool:
    """Whether `x` is a list, or NumPy's default int64, whose values `dtype` can hold."""
    is_plain = isinstance(x.data, np.ndarray) and (x.is_weak or x.dtype == np.int64)
    return is_plain and np.array_equal(x.data, x.data.astype(dtype))


def known(value: Any) -> Any:
    """The number that a traced argument was called with, where there is one; a list as an array."""
    if isinstance(value, Traced):
        return value if value.number is None else value.number
    is_numbers = isinstance(value, list) and lift(value).rule is None
    return np.asarray(value) if is_numbers else value


def describe(declared: Any, type: Type, rank: int | None) -> Parameter:
    if isinstance(declared, declare.Scalar | declare.Count):
        kind = "count" if isinstance(declared, declare.Count) else "scalar"
        return Parameter(kind, type.dtype, 0, declared.default, declared.low, declared.high)
    if isinstance(declared, declare.Array):
        default = declared.default and np.asarray(declared.default())
        return Parameter("array", type.dtype, rank or 0, default)
    kind = "image" if rank in (2, 3) else "array" if rank else "scalar"
    return Parameter(kind, type.dtype, rank or 0)


def signature(parameters: Mapping[str, Parameter], channel_axis: int | None) -> inspect.Signature:
    entry = inspect.Parameter
    listed, is_needed = [entry("channel_axis", entry.KEYWORD_ONLY, default=channel_axis)], False
    for key, p in reversed(list(parameters.items())):
        is_needed |= p.is_positional and p.default is None
        kind = entry.POSITIONAL_OR_KEYWORD if p.is_positional else entry.KEYWORD_ONLY
        listed.append(entry(key, kind, default=entry.empty if is_needed else p.default))
    return inspect.Signature(listed[::-1])


def bind(
    name: str,
    parameters: Mapping[str, Parameter],
    positional: Sequence[str],
    args: Sequence[Any],
    named: dict[str, Any],
) -> dict[str, Any]:
    """Each parameter's value, in order."""
    if len(args) > len(positional):
        raise TypeError(
            f"{name} takes {', '.join(positional)} by position, but was given {len(args)} arguments"
        )
    values = dict(zip(positional, args, strict=False))
    for key in named:
        if key in values or key not in parameters:
            problem = "was given twice" if key in values else "is not one of its parameters"
            raise TypeError(f"{name}: '{key}' {problem}; they are {', '.join(parameters)}")
    values |= named
    for key, p in parameters.items():
        if key not in values and p.default is None and p.kind != "count":
            raise TypeError(f"{name} needs the argument '{key}'")
    return {key: values.get(key, p.default) for key, p in parameters.items()}
