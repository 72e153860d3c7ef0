"""What a call through PyTorch or JAX costs at one megapixel, beside the same call on NumPy arrays.

    python -m benchmarks.frameworks [OPERATOR ...]

"vjp" is the output and the gradients of all the arguments. The contenders take turns, so that they
see the same drift, and each result is compared with NumPy's before it is timed.
"""

import argparse
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
import torch

import pyhalgrad as phg
from pyhalgrad import filters

SIDE = 1024
# The shape of each array argument, or the value of each number.
CASES: dict[str, list[Any]] = {
    "gaussian_blur": [(SIDE, SIDE, 3), 2.0],
    "bilateral_grid": [(SIDE, SIDE, 3), 0.1],
    "local_laplacian": [(SIDE, SIDE, 3), 0.5, 0.8],
    "bilateral_slice": [(SIDE, SIDE, 3), (SIDE, SIDE), (12, 8, 16, 16)],
    "warp": [(SIDE, SIDE, 3), (SIDE, SIDE, 2)],
    "ssim_map": [(SIDE, SIDE, 3), (SIDE, SIDE, 3)],
    "bilateral_filter": [(SIDE, SIDE, 3), 1.5, 0.1],
}

Calls = dict[str, Callable[[], Any]]


def forward_calls(f: Callable, args: Sequence[Any]) -> Calls:
    tensors = [x if isinstance(x, float) else torch.tensor(x) for x in args]
    arrays = [x if isinstance(x, float) else jax.numpy.asarray(x) for x in args]
    jitted = jax.jit(f)
    return {
        "NumPy": lambda: [f(*args)],
        "PyTorch": lambda: [f(*tensors)],
        "JAX": lambda: [f(*arrays).block_until_ready()],
        "jax.jit": lambda: [jitted(*arrays).block_until_ready()],
    }


def vjp_calls(f: Callable, args: Sequence[Any], cotangent: np.ndarray) -> Calls:
    def through(vjp: Callable, cotangent: Any, *primals: Any) -> list[Any]:
        value, pullback = vjp(f, *primals)
        return [value, *pullback(cotangent)]

    def through_autograd() -> list[Any]:
        value = f(*tensors)
        return [value.detach(), *torch.autograd.grad(value, tensors, weights)]

    tensors, weights = [torch.tensor(x, requires_grad=True) for x in args], torch.tensor(cotangent)
    arrays = [jax.numpy.asarray(x) for x in (cotangent, *args)]
    jitted = jax.jit(lambda *arrays: through(jax.vjp, *arrays))
    return {
        "NumPy": lambda: through(phg.vjp, cotangent, *args),
        "PyTorch": through_autograd,
        "JAX": lambda: jax.block_until_ready(through(jax.vjp, *arrays)),
        "jax.jit": lambda: jax.block_until_ready(jitted(*arrays)),
    }


def median_times(calls: Calls, seconds: float) -> dict[str, float]:
    expected = calls["NumPy"]()
    for name, call in calls.items():
        for found, wanted in zip(call(), expected, strict=True):
            if not np.linalg.norm(np.asarray(found) - wanted) <= 1e-3 * np.linalg.norm(wanted):
                raise AssertionError(f"{name} does not give NumPy's result")
    times: dict[str, list[float]] = {name: [] for name in calls}
    end = time.perf_counter() + seconds
    while time.perf_counter() < end or len(times["NumPy"]) < 9:
        for name, call in calls.items():
            for _ in range(3):
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
    return {name: statistics.median(found) for name, found in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("operators", nargs="*", help=f"among {', '.join(CASES)}")
    parser.add_argument("--seconds", type=float, default=2, help="for each row (default 2)")
    options = parser.parse_args()
    if unknown := set(options.operators) - CASES.keys():
        parser.error(f"there is no case for {', '.join(unknown)}")
    jax.config.update("jax_platforms", "cpu")
    rng = np.random.default_rng(0)
    print("| operator | call | NumPy, ms | PyTorch | JAX | `jax.jit` |\n" + "|---" * 6 + "|")
    for name in options.operators or CASES:
        f = getattr(filters, name)
        args = [x if isinstance(x, float) else rng.random(x, np.float32) for x in CASES[name]]
        cotangent = rng.random((SIDE, SIDE, 3), np.float32)
        for kind, calls in (
            ("forward", forward_calls(f, args)),
            ("vjp", vjp_calls(f, args, cotangent)),
        ):
            base, *others = median_times(calls, options.seconds).values()
            ratios = " | ".join(f"{other / base:.2f}x" for other in others)
            print(f"| {name} | {kind} | {base * 1e3:.1f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
