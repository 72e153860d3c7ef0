"""Time three pipelines that are not built in, written as users would, beside torch.compile.

    python benchmarks/custom.py [PIPELINE ...] [--size HEIGHT WIDTH] [--seconds S]

The work is the output and the gradient of every input, in float32 on all cores. We get channels
last; PyTorch gets planar images, stencils as shifted slices, which it can fuse, and glibc set to
reuse freed memory. The two results are compared first.
"""

from collections.abc import Callable
from typing import Any

import halide as hl
import numpy as np
import torch
from others import check, keep_freed_memory, median_ms, parse_arguments
from torch import Tensor
from torch.nn import functional

import pyhalgrad as phg

x, y, c = hl.vars("x y c")
REACH, LEVELS, STEPS = 3, 4, 4
Size = tuple[Any, Any]


def define(value: hl.Expr, size: Size | None = None) -> hl.Func:
    """A Func of `[x, y, c]`; with a size, its edge pixels repeat."""
    f = hl.Func()
    f[x, y, c] = value
    return f if size is None else hl.BoundaryConditions.repeat_edge(f, [(0, n) for n in size])


def padded(image: Tensor, *sides: int) -> Tensor:
    return functional.pad(image[None], sides, mode="replicate")[0]


def dehaze(image: hl.ImageParam, strength: hl.Param) -> hl.Func:
    """The dark channel prior (He et al. 2009), with a soft minimum over colours and a window."""
    size, r = (image.width(), image.height()), hl.RDom([(-REACH, 2 * REACH + 1)])
    dark = define(sum(hl.exp(-16 * image[x, y, k]) for k in range(3)), size)
    columns = define(hl.sum(dark[x, y + r.x, c]))
    least = hl.log(hl.sum(columns[x + r.x, y, 0]) / (3 * (2 * REACH + 1) ** 2)) / -16
    return define((image[x, y, c] - 1) / (1 - strength * least) + 1)


def dehaze_in_torch(image: Tensor, strength: Tensor) -> Tensor:
    (height, width), side = image.shape[1:], 2 * REACH + 1
    dark = padded(torch.exp(-16 * image).sum(0, keepdim=True), *[REACH] * 4)
    columns: Any = sum(dark[:, i : i + height] for i in range(side))
    window: Any = sum(columns[:, :, i : i + width] for i in range(side))
    return (image - 1) / (1 - strength * torch.log(window / (3 * side**2)) / -16) + 1


def fuse_exposures(image: hl.ImageParam, gain: hl.Param) -> hl.Func:
    """Exposure fusion (Mertens et al. 2007) of an image and a brighter copy, on a pyramid."""

    def down(f: hl.Func, size: Size) -> hl.Func:
        rows = define(f[x, 2 * y - 1, c] + 2 * f[x, 2 * y, c] + f[x, 2 * y + 1, c])
        taps = rows[2 * x - 1, y, c] + 2 * rows[2 * x, y, c] + rows[2 * x + 1, y, c]
        return define(taps / 16, size)

    def up(f: hl.Func) -> hl.Expr:
        wide = define(f[x // 2, y, c] + f[(x + 1) // 2, y, c])
        return (wide[x, y // 2, c] + wide[x, (y + 1) // 2, c]) / 4

    sizes = [
        tuple((n + 2**j - 1) // 2**j for n in (image.width(), image.height()))
        for j in range(LEVELS)
    ]
    gap = [define(hl.tanh(gain * image[x, y, c]) - image[x, y, c], sizes[0])]
    grey = sum(image[x, y, k] for k in range(3)) / 3
    weight = [define(hl.exp(-8 * grey * grey), sizes[0])]
    for size in sizes[1:]:
        gap.append(down(gap[-1], size))
        weight.append(down(weight[-1], size))
    blend = define(weight[-1][x, y, 0] * gap[-1][x, y, c], sizes[-1])
    for j in reversed(range(LEVELS - 1)):
        detail = gap[j][x, y, c] - up(gap[j + 1])
        blend = define(up(blend) + weight[j][x, y, 0] * detail, sizes[j])
    return define(image[x, y, c] + blend[x, y, c])


def fuse_exposures_in_torch(image: Tensor, gain: Tensor) -> Tensor:
    def down(f: Tensor) -> Tensor:
        f = padded(f, 1, 1, 1, 1)
        f = f[:, :-2:2] + 2 * f[:, 1:-1:2] + f[:, 2::2]
        return (f[:, :, :-2:2] + 2 * f[:, :, 1:-1:2] + f[:, :, 2::2]) / 16

    def up(f: Tensor, like: Tensor) -> Tensor:
        f = padded(f, 0, 1, 0, 1)
        f = torch.stack([2 * f[:, :, :-1], f[:, :, :-1] + f[:, :, 1:]], 3).flatten(2)
        f = torch.stack([2 * f[:, :-1], f[:, :-1] + f[:, 1:]], 2).flatten(1, 2)
        return f[:, : like.shape[1], : like.shape[2]] / 4

    gap = [torch.tanh(gain * image) - image]
    weight = [torch.exp(-8 * image.mean(0, keepdim=True) ** 2)]
    for _ in range(LEVELS - 1):
        gap.append(down(gap[-1]))
        weight.append(down(weight[-1]))
    blend = weight[-1] * gap[-1]
    for j in reversed(range(LEVELS - 1)):
        blend = up(blend, gap[j]) + weight[j] * (gap[j] - up(gap[j + 1], gap[j]))
    return image + blend


def denoise(image: hl.ImageParam, weight: hl.Param) -> hl.Func:
    """A few steps of gradient descent on a smoothed total variation."""
    size = image.width(), image.height()
    u = define(image[x, y, c], size)
    for _ in range(STEPS):
        dx, dy = u[x + 1, y, c] - u[x, y, c], u[x, y + 1, c] - u[x, y, c]
        scale = 1 / hl.sqrt(dx * dx + dy * dy + 1 / 64)
        across, down = define(dx * scale), define(dy * scale)
        flow = across[x, y, c] - across[x - 1, y, c] + down[x, y, c] - down[x, y - 1, c]
        u = define(u[x, y, c] + (image[x, y, c] - u[x, y, c] + weight * flow) / 8, size)
    return u


def denoise_in_torch(image: Tensor, weight: Tensor) -> Tensor:
    u = image
    for _ in range(STEPS):
        wide = padded(u, 1, 1, 1, 1)
        dx, dy = wide[:, :-1, 1:] - wide[:, :-1, :-1], wide[:, 1:, :-1] - wide[:, :-1, :-1]
        scale = torch.rsqrt(dx * dx + dy * dy + 1 / 64)
        across, down = dx * scale, dy * scale
        flow = across[:, 1:, 1:] - across[:, 1:, :-1] + down[:, 1:, 1:] - down[:, :-1, 1:]
        u = u + (image - u + weight * flow) / 8
    return u


PIPELINES: dict[str, tuple[Callable[..., hl.Func], Callable[..., Tensor], float]] = {
    "dehaze": (dehaze, dehaze_in_torch, 0.7),
    "fuse_exposures": (fuse_exposures, fuse_exposures_in_torch, 3.0),
    "denoise": (denoise, denoise_in_torch, 0.2),
}


def compare(name: str, height: int, width: int, seconds: float) -> tuple[float, float]:
    """Our time, and torch.compile's."""
    in_halide, in_torch, value = PIPELINES[name]
    inputs = [hl.ImageParam(hl.Float(32), 3, "image"), hl.Param(hl.Float(32), "parameter")]
    operator = phg.operator(in_halide(*inputs), inputs=inputs, channel_axis=-1)
    image, cotangent = np.random.default_rng(0).random((2, height, width, 3), np.float32)
    planar, weights = (torch.tensor(a).permute(2, 0, 1).contiguous() for a in (image, cotangent))
    leaves = planar.requires_grad_(), torch.tensor(value, requires_grad=True)
    compiled = torch.compile(in_torch)

    def ours() -> dict[str, Any]:
        output, pullback = phg.vjp(operator, image, value)
        return dict(zip(("output", "image", "value"), (output, *pullback(cotangent)), strict=True))

    def theirs() -> dict[str, Any]:
        output = compiled(*leaves)
        found = (output.detach(), *torch.autograd.grad(output, leaves, weights))
        last = (a.permute(1, 2, 0) if a.ndim else a for a in found)
        return dict(zip(("output", "image", "value"), (a.numpy() for a in last), strict=True))

    check(name, ours(), theirs())
    return median_ms(ours, seconds), median_ms(theirs, seconds)


def main() -> None:
    args = parse_arguments(__doc__, "pipeline", PIPELINES)
    keep_freed_memory()
    print("| pipeline | ours, ms | `torch.compile`, ms | ratio |\n|---|---|---|---|")
    for name in args.pipelines or PIPELINES:
        ours, theirs = compare(name, args.size[0], args.size[1], args.seconds)
        print(f"| {name} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
