"""Time one product J^T J v beside torch.func and JAX: python -m benchmarks.gauss_newton

Everything is float32, and each peer's product is checked against ours before it is timed. The peers
get planar images. "jax.linearize" keeps the linearisation from one product to the next, which
costs memory and is left out of its time; the others, and pyhalgrad, recompute it in each product.
"""

import argparse
import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
from scipy import ndimage
from skimage import data, transform

from pyhalgrad import filters
from pyhalgrad.fitting.objective import Norm, Objective, products

from .suite.measure import keep_freed_memory, median_ms

Arrays = dict[str, Any]
Residuals = Callable[[Any, Arrays, Arrays], dict[str, Any]]


def smoothness(x: Any) -> dict[str, Any]:
    return {"dx": 0.1 * (x[..., 1:] - x[..., :-1]), "dy": 0.1 * (x[..., 1:, :] - x[..., :-1, :])}


def flow(ops: Any, unknown: Arrays, known: Arrays) -> dict[str, Any]:
    errors = ops.warp(known["image"], unknown["flow"]) - known["other"]
    return {"errors": errors, **smoothness(unknown["flow"])}


def depth_and_pose(ops: Any, unknown: Arrays, known: Arrays) -> dict[str, Any]:
    """The flow is that of a pinhole camera under a small motion, and `depth` is inverse depth."""
    u, v, depth, pose = known["u"], known["v"], unknown["depth"], unknown["pose"]
    z = 1 + pose[0] * v - pose[1] * u + pose[5] * depth
    x = (u + pose[1] - pose[2] * v + pose[3] * depth) / z
    y = (v - pose[0] + pose[2] * u + pose[4] * depth) / z
    errors = ops.warp(known["image"], 500 * ops.stack([x - u, y - v])) - known["other"]
    return {"errors": errors, **smoothness(depth)}


def deconvolution(ops: Any, unknown: Arrays, known: Arrays) -> dict[str, Any]:
    errors = ops.convolve(unknown["sharp"], known["kernel"]) - known["other"]
    return {"errors": errors, **smoothness(unknown["sharp"])}


PROBLEMS: dict[str, tuple[Residuals, tuple[str, ...]]] = {
    "flow": (flow, ("flow",)),
    "depth and pose": (depth_and_pose, ("depth", "pose")),
    "deconvolution": (deconvolution, ("sharp",)),
}


def arrays(height: int, width: int) -> Arrays:
    random = np.random.default_rng(0)
    image, other = (
        transform.resize(x, (height, width)).transpose(2, 0, 1)
        for x in data.stereo_motorcycle()[:2]
    )
    fields = 40 * ndimage.gaussian_filter(random.normal(size=(3, height, width)), (0, 4, 4))
    values = {
        "image": image,
        "other": other,
        "sharp": image,
        "flow": fields[:2],
        "depth": 1 + 0.05 * fields[2],
        "pose": [0.002, -0.003, 0.004, 0.02, 0.003, -0.01],
        "u": (np.arange(width) - width / 2) / 500,
        "v": (np.arange(height)[:, None] - height / 2) / 500,
        "kernel": random.dirichlet(np.ones(81)).reshape(9, 9),
    }
    return {name: np.ascontiguousarray(x, np.float32) for name, x in values.items()}


def bilinear(xp: Any, image: Any, flow: Any) -> Any:
    """By gathers, because PyTorch's grid_sample has no forward mode."""
    channels, height, width = image.shape
    x = xp.clip(xp.arange(width) + flow[0], 0, width - 1)
    y = xp.clip(xp.arange(height)[:, None] + flow[1], 0, height - 1)
    left, top = xp.clip(xp.floor(x), 0, width - 2), xp.clip(xp.floor(y), 0, height - 2)
    index = top * width + left
    index = index.long() if hasattr(index, "long") else index.astype("int32")
    a, b, c, d = (image.reshape(channels, -1)[:, index + k] for k in (0, 1, width, width + 1))
    upper, lower = a + (b - a) * (x - left), c + (d - c) * (x - left)
    return upper + (lower - upper) * (y - top)


def ours(residuals: Residuals, unknown: Arrays, known: Arrays, v: Arrays) -> Callable[[], Arrays]:
    ops = SimpleNamespace(
        warp=functools.partial(filters.warp, channel_axis=0),
        convolve=functools.partial(filters.convolve, mode="constant", channel_axis=0),
        stack=np.stack,
    )
    norm = Norm("squared", 1.0, mean=False)
    objective = Objective(norm, lambda p: residuals(ops, p, known), lambda _: norm)
    return lambda: products(objective, unknown, [v])[0]


def in_torch(residuals: Residuals, *trees: Arrays) -> Callable[[], Arrays]:
    import torch

    def convolve(image: Any, kernel: Any) -> Any:
        weight = kernel.flip(0, 1).expand(len(image), 1, -1, -1)
        return torch.nn.functional.conv2d(image, weight, padding="same", groups=len(image))

    ops = SimpleNamespace(
        warp=functools.partial(bilinear, torch), convolve=convolve, stack=torch.stack
    )
    unknown, known, v = ({name: torch.tensor(x) for name, x in tree.items()} for tree in trees)

    def f(p: Arrays) -> Arrays:
        return residuals(ops, p, known)

    pullback = torch.func.vjp(f, unknown)[1]  # Kept between products, as a solver would.
    return lambda: pullback(torch.func.jvp(f, (unknown,), (v,))[1])[0]


def in_jax(residuals: Residuals, *trees: Arrays, keep: bool) -> Callable[[], Arrays]:
    import jax

    def convolve(image: Any, kernel: Any) -> Any:  # Shifted slices beat XLA's CPU convolution.
        size, (_, height, width) = len(kernel), image.shape
        wide = jax.numpy.pad(image, [(0, 0), *[(size // 2, size // 2)] * 2])
        return sum(
            kernel[-1 - i, -1 - j] * wide[:, i : i + height, j : j + width]
            for i, j in np.ndindex(size, size)
        )

    warp = functools.partial(bilinear, jax.numpy)
    ops = SimpleNamespace(warp=warp, convolve=convolve, stack=lambda x: jax.numpy.stack(x))
    unknown, known, v = jax.tree.map(jax.numpy.asarray, trees)

    def linearise(unknown: Arrays, known: Arrays) -> Any:
        return jax.linearize(lambda p: residuals(ops, p, known), unknown)[1]

    def apply(jacobian: Any, v: Arrays) -> Arrays:
        return jax.linear_transpose(jacobian, v)(jacobian(v))[0]

    if keep:
        product, args = jax.jit(apply), (linearise(unknown, known), v)
    else:
        product, args = jax.jit(lambda at, v: apply(linearise(*at), v)), ((unknown, known), v)
    return lambda: jax.block_until_ready(product(*args))


PEERS: dict[str, Callable[..., Callable[[], Arrays]]] = {
    "torch.func": in_torch,
    "jax.jit": functools.partial(in_jax, keep=False),
    "jax.linearize": functools.partial(in_jax, keep=True),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", nargs=2, type=int, default=(480, 640), metavar=("H", "W"))
    parser.add_argument("--problems", nargs="+", choices=PROBLEMS, default=list(PROBLEMS))
    args = parser.parse_args()
    keep_freed_memory()
    known, random = arrays(*args.size), np.random.default_rng(1)
    print("| problem | unknowns | pyhalgrad |", " | ".join(PEERS), "|")
    print("|---" * (3 + len(PEERS)) + "|")
    for title in args.problems:
        residuals, names = PROBLEMS[title]
        unknown = {name: known[name] for name in names}
        v = {name: random.standard_normal(x.shape, np.float32) for name, x in unknown.items()}
        product = ours(residuals, unknown, known, v)
        expected, time = product(), median_ms(product, 1.0)
        cells = [title, f"{sum(x.size for x in v.values()):,}", f"{time:.2f} ms"]
        for peer, prepare in PEERS.items():
            product = prepare(residuals, unknown, known, v)
            for name, value in product().items():
                # A sample within rounding of a pixel's edge may take its slope from either side.
                error = (
                    np.abs(np.asarray(value) - expected[name]).sum() / np.abs(expected[name]).sum()
                )
                if not error < 1e-3:
                    raise SystemExit(f"{peer} differs by {error:.1e} in {name} of {title}")
            theirs = median_ms(product, 1.0)
            cells.append(f"{theirs:.1f} ms ({theirs / time:.1f}x)")
        print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
