"""Make a problem's inputs, work out its results in float64, and judge other results by them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .problem import BATCH, IMAGES, PER_PIXEL, Problem, result_names

VALUE_TOLERANCE, GRADIENT_TOLERANCE = 1e-3, 1e-2
# A float32 pixel within rounding of a kink may take either slope, so this share of a gradient's
# elements, the worst, is left out. The border of a 1536x2560 image is twice as many.
ON_KINKS = 1e-3
STRIP = 128


def make_inputs(problem: Problem) -> None:
    from reference import cases

    def one(seed: int) -> tuple[dict[str, Any], dict[str, int]]:
        arrays, options = cases.case(problem.operator, problem.height, problem.width, seed)
        return arrays | {"other": cases.photo(problem.height, problem.width, seed + 3)}, options

    arrays, options = one(0)
    if problem.form == "batched":
        batch = [arrays, *(one(10 * i)[0] for i in range(1, BATCH))]
        arrays |= {key: np.stack([x[key] for x in batch]) for key in arrays if key in PER_PIXEL}
    if problem.form == "grey":
        arrays |= {key: arrays[key][1:2] for key in arrays if key in (*IMAGES, "other")}
    if problem.sigma is not None:
        arrays["sigma"], options["radius"] = problem.sigma, int(4 * problem.sigma + 0.5)
    arrays = {key: np.asarray(value, np.float32) for key, value in arrays.items()}
    if problem.form == "uint8":
        arrays |= {key: np.uint8(np.rint(arrays[key] * 255)) for key in arrays if key in IMAGES}
    problem.save("options", options)
    problem.save("inputs", arrays)


def _in_strips(function: Callable[..., Any], reach: int, *values: Any) -> Any:
    """A local operator's value, with little kept: the bilateral filter would keep 10 GB."""
    import torch
    from torch.utils.checkpoint import checkpoint

    strips = []
    for top in range(0, values[0].shape[-2], STRIP):
        start = max(top - reach, 0)
        parts = [x[..., start : top + STRIP + reach, :] if x.ndim else x for x in values]
        whole = checkpoint(function, *parts, use_reentrant=False)
        strips.append(whole[..., top - start : top - start + STRIP, :])
    return torch.cat(strips, -2)


def solve(problem: Problem) -> None:
    import torch
    from reference import in_torch
    from torch.utils.checkpoint import checkpoint

    make_inputs(problem)
    arrays, other = problem.inputs()
    options = problem.options()
    function: Callable[..., Any] = partial(getattr(in_torch, problem.operator), **options)
    if reach := 5 if problem.operator == "ssim_map" else options.get("radius"):
        function = partial(_in_strips, function, reach)
    reals = [x / 255 if x.dtype == np.uint8 else np.float64(x) for x in arrays.values()]
    leaves = [torch.tensor(x, requires_grad=True) for x in reals]
    if problem.form == "batched":
        named = list(zip(arrays, leaves, strict=True))
        items = ([x[i] if key in PER_PIXEL else x for key, x in named] for i in range(BATCH))
        output = torch.stack([checkpoint(function, *x, use_reentrant=False) for x in items])
    else:
        output = function(*leaves)
    target = torch.from_numpy(other).double()
    loss = ((output - target) ** 2).mean()
    results = {
        "forward": [output],
        "vjp": [output, *torch.autograd.grad(output, leaves, target, retain_graph=True)],
        "fit": [loss, *torch.autograd.grad(loss, leaves[1:])],
    }
    for work, values in results.items():
        rounded = (x.detach().float().numpy() for x in values)
        problem.save(work, dict(zip(result_names(work, list(arrays)), rounded, strict=True)))


def fault(problem: Problem, work: str, results: dict[str, np.ndarray], slack: float) -> str | None:
    """What is wrong with `results`, by relative L2 error, if anything is."""
    for key, expected in problem.load(work).items():
        squares = np.square(results[key].reshape(expected.shape) - expected).ravel()
        is_value = key in ("output", "loss")
        if not is_value and np.isfinite(squares).all():
            kept = squares.size - int(ON_KINKS * squares.size)
            squares = np.partition(squares, kept - 1)[:kept]
        error = np.sqrt(squares.sum(dtype=np.float64) / np.square(expected, dtype=np.float64).sum())
        if not error <= slack * (VALUE_TOLERANCE if is_value else GRADIENT_TOLERANCE):
            return f"{key if is_value else 'd/d' + key} is off by {error:.2g}"
    return None
