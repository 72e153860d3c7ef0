"""The parameters of a fit: their starting values and their bounds."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from pyhalgrad.files.images import convert

from .vectors import (
    Params,
    detached,
    each,
    flatten,
    fused,
    like,
    plain,
    require_untraced,
    size,
    to_host,
    unmasked,
)

Ranges = Mapping[str, tuple[Any, Any]]


@dataclass(frozen=True)
class Space:
    """`start`, `low` and `high` share their keys, which are sorted. A bound may be one float."""

    start: Params
    low: Params
    high: Params

    @classmethod
    def of(cls, init: Mapping[str, Any], bounds: Ranges | None) -> "Space":
        if not isinstance(init, Mapping) or not all(isinstance(name, str) for name in init):
            raise TypeError("'init' must be a dict from each parameter's name to its first value")
        if not init:
            raise ValueError("'init' is empty: it must name at least one parameter to fit")
        # Sorted, so that the order of `init` changes neither the program nor the result.
        start = {name: _starting_value(name, init[name]) for name in sorted(init)}
        space = cls(start, dict.fromkeys(start, -math.inf), dict.fromkeys(start, math.inf))
        return space.within({} if bounds is None else known_names("bounds", bounds, start))

    def within(self, ranges: Ranges) -> "Space":
        """This space cut down to `ranges`, which the starting values must satisfy."""
        lows, highs = dict(self.low), dict(self.high)
        for name, pair in ranges.items():
            if not isinstance(pair, tuple | list | np.ndarray) or len(pair) != 2:
                raise TypeError(f"bounds[{name!r}] must be a pair (low, high), not {pair!r}")
            value = self.start[name]
            low = np.maximum(to_host(lows[name]), _bound(name, pair[0], -math.inf, value))
            high = np.minimum(to_host(highs[name]), _bound(name, pair[1], math.inf, value))
            limits = f"[{low:g}, {high:g}]" if low.ndim == high.ndim == 0 else "its bounds"
            if not np.all(low <= high):
                raise ValueError(f"bounds[{name!r}] must have low <= high, and no NaN: {limits}")
            lows[name], highs[name] = (like(x, value) if x.ndim else float(x) for x in (low, high))
            if fused(_violation, value, lows[name], highs[name]) > 0:
                raise ValueError(f"init[{name!r}] is {summary(value)}, which is outside {limits}")
        return Space(self.start, lows, highs)

    def near(self, params: Params) -> "Space":
        """The part of this space that one move from `params` may reach.

        A number that must stay positive is a scale, and may at most halve. Near 0 a filter stops
        responding to its sigma, so a step that overshot to there would find no slope to return by.
        """
        low = {
            name: max(bound, params[name] / 2)
            if isinstance(params[name], float) and bound > 0
            else bound
            for name, bound in self.low.items()
        }
        return Space(self.start, low, self.high)

    def clip(self, params: Params) -> Params:
        return each(np.clip, params, self.low, self.high)

    def free(self, params: Params, gradient: Params) -> Params:
        """0 where the gradient presses a parameter against its bound, and 1 elsewhere."""

        def mask(x: Any, slope: Any, low: Any, high: Any) -> Any:
            held = ((x <= low) & (slope >= 0)) | ((x >= high) & (slope <= 0))
            return np.where(held, 0 * x, 0 * x + 1)

        return each(mask, params, gradient, self.low, self.high)

    def flat_bounds(self) -> tuple[np.ndarray, np.ndarray]:
        def flat(side: Params) -> np.ndarray:
            shapes = {name: np.shape(value) for name, value in self.start.items()}
            return flatten({n: np.broadcast_to(to_host(side[n]), shapes[n]) for n in shapes})

        return flat(self.low), flat(self.high)


def known_names(argument: str, given: Any, names: Mapping[str, Any]) -> Mapping[str, Any]:
    """`given`, checked to be a dict whose keys are parameters."""
    if not isinstance(given, Mapping):
        raise TypeError(f"'{argument}' must be a dict by parameter name, not {given!r}")
    for name in given:
        if name not in names:
            raise ValueError(f"'{argument}' names {name!r}, but 'init' has {', '.join(names)}")
    return given


def summary(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    host = to_host(value)
    return f"an array {host.shape} from {host.min():.6g} to {host.max():.6g}"


def _violation(x: Any, low: Any, high: Any) -> Any:
    return np.max(np.maximum(low - x, x - high))


def _starting_value(name: str, value: Any) -> Any:
    require_untraced(value)
    value = unmasked(f"init[{name!r}]", value)
    if hasattr(value, "__dlpack__") and not isinstance(value, np.ndarray):
        value = detached(value)
        if value.shape and "float" not in str(value.dtype):
            raise TypeError(f"init[{name!r}] must hold floats, not {value.dtype}")
    else:
        array = np.asarray(value)
        if array.dtype.kind not in "fiu":
            raise TypeError(f"init[{name!r}] must be a real number or array, not {value!r}")
        if array.ndim and array.dtype.kind == "u" and array.itemsize <= 2:
            value = convert(array, np.float32)
        else:
            single = array.dtype.kind == "f" and array.itemsize <= 4
            value = array.astype(np.float32 if single else np.float64, order="C")
    value = plain(value)
    if size(value) == 0 or not math.isfinite(fused(lambda x: np.sum(np.abs(x)), value)):
        raise ValueError(f"init[{name!r}] must be finite and not empty")
    return value


def _bound(name: str, bound: Any, default: float, value: Any) -> np.ndarray:
    host = to_host(default if bound is None else unmasked(f"bounds[{name!r}]", bound))
    if host.dtype.kind not in "fiu":
        raise TypeError(f"bounds[{name!r}] must hold numbers, arrays or None, not {bound!r}")
    try:
        return np.broadcast_to(host, np.shape(value)) if host.ndim else host
    except ValueError:
        raise ValueError(
            f"bounds[{name!r}] has shape {host.shape}, which does not broadcast to the "
            f"parameter's {tuple(np.shape(value))}"
        ) from None
