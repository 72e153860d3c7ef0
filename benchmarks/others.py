"""Time the operators other than the seven reference ones beside PyTorch and Kornia.

    python benchmarks/others.py [OPERATOR ...] [--size HEIGHT WIDTH] [--seconds S]

The work is the output and the gradient of every input, in float32 on all cores. We get channels
last; the peers get planar images, which they prefer, and glibc set to reuse freed memory. Each
result is first checked against the PyTorch version's, which the tests hold to SciPy, scikit-image,
OpenCV and Kornia. The ratio is the faster peer's median time over ours.
"""

import argparse
import sys
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import kornia
import numpy as np
import torch
from reference.cases import NAMES
from suite.measure import keep_freed_memory, median_ms

import pyhalgrad as phg
from pyhalgrad import filters

sys.path.insert(0, str(Path(__file__).parent.parent))
sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
import operators_in_torch
from operator_cases import CASES, from_torch, to_torch

OTHERS = [name for name in CASES if name not in NAMES]

# Settings that people use, where the tests' are made to be awkward.
OPTIONS: dict[str, Callable[[int, int], dict[str, Any]]] = {
    "resize": lambda height, width: {"height": height // 2, "width": width // 2},
    "convolve": lambda *_: {"mode": "nearest"},
    "guided_filter": lambda *_: {"radius": 4},
    "local_ncc": lambda *_: {"radius": 4},
    "joint_bilateral_filter": lambda *_: {"radius": 2},
}
ARRAYS = {"table": (17, 17, 17, 3), "kernel": (5, 5)}

# Where Kornia computes the same function of the same differentiable arguments.
KORNIA: dict[str, Callable[..., torch.Tensor]] = {
    "box_filter": lambda image, radius: kornia.filters.box_blur(
        image[None], 2 * radius + 1, "replicate", separable=True
    )[0],
    "convolve": lambda image, kernel, mode: kornia.filters.filter2d(
        image[None], kernel[None], "replicate", behaviour="conv"
    )[0],
    "guided_filter": lambda image, guide, eps, radius: kornia.filters.guided_blur(
        guide[None], image[None], 2 * radius + 1, eps[None], "replicate"
    )[0],
    "srgb_encode": kornia.color.linear_rgb_to_rgb,
    "srgb_decode": kornia.color.rgb_to_linear_rgb,
}


def check(who: str, found: dict[str, Any], expected: dict[str, Any]) -> None:
    for key, value in expected.items():
        error = np.linalg.norm(np.float64(found[key]) - value) / np.linalg.norm(np.float64(value))
        # Gradients get more room: pixels within rounding of a kink differ, and so do long sums.
        if not error <= (1e-3 if key == "output" else 3e-2):
            sys.exit(f"{who}: '{key}' differs from the PyTorch version's by {error:.2g}")


def compare(name: str, height: int, width: int, seconds: float) -> dict[str, float]:
    """The time of each implementation, ours first."""
    rng = np.random.default_rng(0)
    arguments = CASES[name].arguments(height, width)
    arguments |= {k: rng.random(ARRAYS[k], np.float32) for k in ARRAYS if k in arguments}
    options = OPTIONS[name](height, width) if name in OPTIONS else CASES[name].options
    operator = partial(getattr(filters, name), **options)
    cotangent = np.float32(rng.uniform(0.1, 1, np.shape(operator(*arguments.values()))))
    *leaves, planar_cotangent = to_torch({**arguments, "output": cotangent}, torch.float32)
    keys = ["output", *arguments]

    def ours() -> tuple[Any, ...]:
        output, pullback = phg.vjp(operator, *arguments.values())
        return output, *pullback(cotangent)

    def theirs(function: Callable[..., torch.Tensor]) -> tuple[torch.Tensor, ...]:
        output = function(*leaves, **options)
        return output.detach(), *torch.autograd.grad(output, leaves, planar_cotangent)

    def results(run: Callable[[], tuple[torch.Tensor, ...]]) -> dict[str, np.ndarray]:
        return {key: from_torch(tensor, key) for key, tensor in zip(keys, run(), strict=True)}

    peers = {"torch": partial(theirs, getattr(operators_in_torch, name))}
    expected = results(peers["torch"])
    check(name, dict(zip(keys, ours(), strict=True)), expected)
    if name in KORNIA:
        peers["kornia"] = partial(theirs, KORNIA[name])
        check(f"Kornia's {name}", results(peers["kornia"]), expected)
    return {who: median_ms(run, seconds) for who, run in {"ours": ours, **peers}.items()}


def parse_arguments(doc: str, kind: str, names: Collection[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=doc.splitlines()[0])
    parser.add_argument(f"{kind}s", nargs="*", help=f"default: {', '.join(names)}")
    parser.add_argument("--size", nargs=2, type=int, default=(1536, 2560), metavar=("H", "W"))
    parser.add_argument("--seconds", type=float, default=1.0, help="spent on each timing")
    args = parser.parse_args()
    if unknown := [name for name in getattr(args, f"{kind}s") if name not in names]:
        parser.error(f"unknown {kind} {unknown[0]}; choose from {', '.join(names)}")
    return args


def main() -> None:
    args = parse_arguments(__doc__, "operator", OTHERS)
    keep_freed_memory()
    print("| operator | ours, ms | PyTorch, ms | Kornia, ms | ratio |\n|---|---|---|---|---|")
    for name in args.operators or OTHERS:
        times = compare(name, args.size[0], args.size[1], args.seconds)
        cells = [f"{times[who]:.1f}" if who in times else "" for who in ("ours", "torch", "kornia")]
        ours, *peers = times.values()
        print(f"| {name} | {' | '.join(cells)} | {min(peers) / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
