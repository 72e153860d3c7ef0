"""Each implementation, set up to do each work on its own best layout."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from .problem import PER_PIXEL, WITH_CHANNELS, Problem

Run = Callable[[], Sequence[Any]]


@dataclass
class Contender:
    prepare: Callable[[str], Run]  # a work's call, which returns the values of `result_names`
    planar: Callable[[str, Any], np.ndarray] = lambda _, x: np.asarray(x)
    warm_up: Callable[[str], Run] | None = None  # a stand-in for the call that compiles
    slack: float = 1.0


def _finished(run: Run, device: str) -> Run:
    if device == "cpu":
        return run
    import torch

    return lambda: (run(), torch.cuda.synchronize())[0]


def _to_numpy(x: Any) -> np.ndarray:
    return np.asarray(x.detach().cpu() if hasattr(x, "detach") else x)


def ours(problem: Problem, device: str) -> Contender:
    import pyhalgrad as phg

    arrays, other = problem.inputs()
    is_last = problem.form != "planar"
    # The grid's depth follows sigma_r by itself.
    options = {key: value for key, value in problem.options().items() if key != "depth"}
    operator = partial(getattr(phg.filters, problem.operator), **options)
    operator = operator if is_last else partial(operator, channel_axis=0)

    def given(key: str, x: np.ndarray, crop: int | None) -> Any:
        x = x[..., :crop, :crop] if key in PER_PIXEL else x
        if key in WITH_CHANNELS and is_last:
            x = x[0] if problem.form == "grey" and len(x) == 1 else np.moveaxis(x, -3, -1)
        if device != "cpu":
            import torch

            return torch.tensor(x, device=device).contiguous()
        return np.ascontiguousarray(x) if x.ndim else float(x)

    def planar(key: str, x: Any) -> np.ndarray:
        x = _to_numpy(x)
        return np.moveaxis(x, -1, -3) if key in WITH_CHANNELS and is_last and x.ndim > 2 else x

    def prepare(work: str, crop: int | None = None) -> Run:
        first, *rest = (given(key, x, crop) for key, x in arrays.items())
        target = given("other", other, crop)

        def vjp() -> Sequence[Any]:
            output, pullback = phg.vjp(operator, first, *rest)
            return output, *pullback(target)

        gradient = phg.value_and_grad(
            lambda *values: ((operator(first, *values) - target) ** 2).mean(),
            tuple(range(len(rest))),
        )

        def fit() -> Sequence[Any]:
            loss, gradients = gradient(*rest)
            return loss, *gradients

        runs = {"forward": lambda: [operator(first, *rest)], "vjp": vjp, "fit": fit}
        return _finished(runs[work], device)

    # A first call at full size would fill the memory pool, and so hide the peak.
    return Contender(prepare, planar, partial(prepare, crop=32))


def _batched(problem: Problem, module: Any, vmap: Callable, names: list[str]) -> Callable:
    operator = partial(getattr(module, problem.operator), **problem.options())
    axes = tuple(0 if key in PER_PIXEL else None for key in names)
    return vmap(operator, axes) if problem.form == "batched" else operator


def pytorch(problem: Problem, device: str, compiled: bool = False) -> Contender:
    import torch
    from reference import in_torch

    arrays, other = problem.inputs()
    inputs = [torch.tensor(x, device=device) for x in arrays.values()]
    target = torch.tensor(other, device=device)
    plain = _batched(problem, in_torch, torch.vmap, list(arrays))

    def real(x: torch.Tensor) -> torch.Tensor:
        return x / 255 if x.dtype == torch.uint8 else x

    def operator(*values: torch.Tensor) -> torch.Tensor:
        return plain(*map(real, values))

    def error(*values: torch.Tensor) -> torch.Tensor:
        return ((operator(inputs[0], *values) - target) ** 2).mean()

    f, loss = (torch.compile(operator), torch.compile(error)) if compiled else (operator, error)

    def differentiated(function: Callable, values: list, cotangent: Any) -> Sequence[Any]:
        leaves = [real(x).detach().requires_grad_() for x in values]
        result = function(*leaves)
        return result.detach(), *torch.autograd.grad(result, leaves, cotangent)

    runs: dict[str, Run] = {
        "forward": lambda: [f(*inputs)],
        "vjp": lambda: differentiated(f, inputs, target),
        "fit": lambda: differentiated(loss, inputs[1:], None),
    }
    return Contender(lambda work: _finished(runs[work], device), lambda _, x: _to_numpy(x))


def jax_jit(problem: Problem, device: str) -> Contender:
    import jax
    from reference import in_jax

    arrays, other = problem.inputs()
    inputs, target = jax.device_put((list(arrays.values()), other), jax.devices(device)[0])
    operator = _batched(problem, in_jax, jax.vmap, list(arrays))

    def vjp(values: list, cotangent: jax.Array) -> Sequence[Any]:
        output, pullback = jax.vjp(operator, *values)
        return output, *pullback(cotangent)

    def fit(values: list, goal: jax.Array) -> Sequence[Any]:
        error = jax.value_and_grad(lambda rest: ((operator(values[0], *rest) - goal) ** 2).mean())
        loss, gradients = error(values[1:])
        return loss, *gradients

    def prepare(work: str) -> Run:
        works: dict[str, Callable] = {
            "forward": lambda x, _: [operator(*x)],
            "vjp": vjp,
            "fit": fit,
        }

        @jax.jit
        def jitted(values: list, extra: jax.Array) -> Sequence[Any]:
            return works[work]([x / 255 if x.dtype == np.uint8 else x for x in values], extra)

        return lambda: jax.block_until_ready(jitted(inputs, target))

    return Contender(prepare)


def opencv(problem: Problem, device: str) -> Contender:
    """The forward pass of gaussian_blur and of warp, from float32, on one image after another."""
    import cv2

    arrays, _ = problem.inputs()

    def interleaved(x: np.ndarray) -> np.ndarray:
        return np.ascontiguousarray(np.moveaxis(x.reshape(-1, *x.shape[-3:]), 1, -1))

    images, edge = interleaved(arrays["image"]), cv2.BORDER_REPLICATE
    if problem.operator == "warp":
        # The absolute positions are made outside the timing, which favours OpenCV.
        places = interleaved(arrays["flow"])
        places += np.stack(np.meshgrid(range(problem.width), range(problem.height)), -1)

        def apply(i: int) -> np.ndarray:
            return cv2.remap(images[i], places[i], None, cv2.INTER_LINEAR, borderMode=edge)  # type: ignore[call-overload]
    else:
        size, sigma = 2 * problem.options()["radius"] + 1, float(arrays["sigma"])

        def apply(i: int) -> np.ndarray:
            return cv2.GaussianBlur(images[i], (size, size), sigma, borderType=edge)

    def planar(_: str, results: list[np.ndarray]) -> np.ndarray:
        return np.stack([np.moveaxis(np.atleast_3d(x), -1, 0) for x in results])

    # OpenCV 4's remap rounds positions to 1/32 pixel.
    return Contender(lambda _: lambda: [[apply(i) for i in range(len(images))]], planar, slack=10)


def halide(problem: Problem, device: str, scheduler: str) -> Contender:
    from .stock_halide import compiled

    return Contender(partial(compiled, problem, scheduler))


OURS, OPENCV = "pyhalgrad", "opencv"
CONTENDERS: dict[str, Callable[[Problem, str], Contender]] = {
    OURS: ours,
    "torch": pytorch,
    "torch.compile": partial(pytorch, compiled=True),
    "jax": jax_jit,
    "li2018": partial(halide, scheduler="Li2018"),
    "mullapudi2016": partial(halide, scheduler="Mullapudi2016"),
    OPENCV: opencv,
}


def works_of(peer: str, problem: Problem, works: list[str], device: str) -> list[str]:
    """Those of `works` that `peer` has a counterpart of."""
    if peer == OPENCV:
        applies = problem.operator in ("gaussian_blur", "warp") and problem.form != "uint8"
        return ["forward"] if applies and device == "cpu" and "forward" in works else []
    return [] if peer in ("li2018", "mullapudi2016") and device != "cpu" else works
