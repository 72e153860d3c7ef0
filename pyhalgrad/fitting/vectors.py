"""Arithmetic on dicts of parameters, which leaves each array on its own device.

A value is a Python float, or an array of NumPy, PyTorch, JAX or CuPy.
"""

import math
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from pyhalgrad.api import transforms
from pyhalgrad.tracing.values import tracing

Params = dict[str, Any]

# The largest arrays that are left to NumPy. In a solver's inner loop, fusing pays once an operation
# outlasts its tracing. Elsewhere it must also repay a compile in a few hundred calls.
_LARGEST_UNFUSED = {True: 50_000, False: 2_000_000}


def size(value: Any) -> int:
    return math.prod(np.shape(value))


def plain(value: Any) -> Any:
    """A scalar of any kind as a Python float; an array as it is."""
    return value if np.shape(value) else float(value)


def detached(value: Any) -> Any:
    """`value` outside PyTorch's autograd, which would otherwise record every step of a fit."""
    return value.detach() if hasattr(value, "detach") else value


def require_untraced(value: Any) -> None:
    """Refuse to run under a transform: ours, or one of JAX or torch.func that is tracing `value`.

    To those, a result that is cut off from its inputs has the gradient 0, rather than none.
    """
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(value, torch.Tensor)
    if (
        tracing.depth
        or (jax and isinstance(value, jax.core.Tracer))
        or (torch and is_tensor and torch._C._functorch.is_functorch_wrapped_tensor(value))
    ):
        raise TypeError(
            "fit and least_squares cannot run under a transform such as grad or jit, because their "
            "result has no derivative. Call them outside it, and pass the result in"
        )


def unmasked(name: str, value: Any) -> Any:
    """A masked array's data, if its mask hides nothing. Other values stay as they are."""
    if not isinstance(value, np.ma.MaskedArray):
        return value
    if np.ma.is_masked(value):
        raise TypeError(
            f"{name} has masked elements, and only a target's mask can be honoured. Fill them, as "
            "with .filled(0), and mask the samples of the target that they reach"
        )
    return value.data


def to_host(value: Any) -> np.ndarray:
    if isinstance(value, np.ndarray) or not hasattr(value, "__dlpack__"):
        return np.asarray(value)
    return np.from_dlpack(detached(value), device="cpu")


def like(values: np.ndarray, template: Any) -> Any:
    """`values` in the library, type and device of `template`."""
    if isinstance(template, float):
        return plain(values)
    if isinstance(template, np.ndarray):
        return np.asarray(values, template.dtype)
    from array_api_compat import array_namespace, device

    library = array_namespace(template)
    return library.asarray(np.array(values), dtype=template.dtype, device=device(template))


def flatten(params: Params) -> np.ndarray:
    return np.concatenate([to_host(value).ravel() for value in params.values()], dtype=np.float64)


def split(flat: np.ndarray, template: Params) -> dict[str, np.ndarray]:
    """Views of `flat` with the shapes in `template`."""
    parts = np.split(flat, np.cumsum([size(value) for value in template.values()])[:-1])
    return {
        name: part.reshape(np.shape(value))
        for (name, value), part in zip(template.items(), parts, strict=True)
    }


def unflatten(flat: np.ndarray, template: Params) -> Params:
    return {name: like(part, template[name]) for name, part in split(flat, template).items()}


def fused(function: Callable[..., Any], first: Any, *rest: Any, hot: bool = False) -> Any:
    """Call a function of one parameter's values, compiled if `first` is large or on a device."""
    if isinstance(first, float):  # NumPy's floats overflow to infinity where Python's raise.
        first, *rest = (np.float64(value) for value in (first, *rest))  # type: ignore[assignment]
    elif not isinstance(first, np.ndarray) or first.size > _LARGEST_UNFUSED[hot]:
        function = transforms.jit(function)
    with np.errstate(all="ignore"):
        result = function(first, *rest)
    return tuple(map(plain, result)) if isinstance(result, tuple) else plain(result)


def each(
    function: Callable[..., Any], first: Params, *rest: Params | float, hot: bool = False
) -> Any:
    """Apply `function` name by name. It gives a dict, or a tuple of dicts if it returns tuples."""
    results = {
        name: fused(
            function, value, *(x[name] if isinstance(x, dict) else x for x in rest), hot=hot
        )
        for name, value in first.items()
    }
    if isinstance(next(iter(results.values())), tuple):
        columns = zip(*results.values(), strict=True)
        return tuple(dict(zip(results, column, strict=True)) for column in columns)
    return results


def add(a: Params, b: Params, factor: Params | float = 1.0) -> Params:
    return each(lambda a, b, factor: a + factor * b, a, b, factor)


def times(a: Params, factor: Params | float) -> Params:
    return each(lambda a, factor: factor * a, a, factor)


def zeros(template: Params) -> Params:
    return times(template, 0.0)


def inner(a: Any, b: Any) -> float:
    return fused(lambda a, b: np.sum(a * b), a, b)


def dot(a: Params, b: Params) -> float:
    return sum(inner(value, b[name]) for name, value in a.items())


def peaks(params: Params) -> dict[str, float]:
    """Each value's largest magnitude."""
    return each(lambda value: np.max(np.abs(value)), params)
