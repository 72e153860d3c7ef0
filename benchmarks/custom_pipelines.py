"""Pipelines that are not built in, written as users would, in Halide and in PyTorch."""

from collections.abc import Callable
from typing import Any

import halide as hl
import torch
from torch import Tensor
from torch.nn import functional

x, y, c = hl.vars("x y c")
REACH, LEVELS, STEPS = 3, 4, 4
SPLINE = (1 / 16, 4 / 16, 6 / 16, 4 / 16, 1 / 16)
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


def wiener(image: hl.ImageParam, noise: hl.Param) -> hl.Func:
    """Lee's adaptive filter (1980): smooth where a 5x5 window varies no more than noise does."""
    wide, r = hl.BoundaryConditions.mirror_interior(image), hl.RDom([(-2, 5)])

    def mean(value: hl.Expr) -> hl.Expr:
        columns = define(hl.sum(define(value)[x, y + r.x, c]))
        return hl.sum(columns[x + r.x, y, c]) / 25

    level = mean(wide[x, y, c])
    spread = mean(wide[x, y, c] ** 2) - level * level
    return define(level + spread / (spread + noise) * (image[x, y, c] - level))


def wiener_in_torch(image: Tensor, noise: Tensor) -> Tensor:
    (height, width), wide = image.shape[1:], functional.pad(image, [2] * 4, mode="reflect")

    def mean(value: Tensor) -> Any:
        columns: Any = sum(value[:, i : i + height] for i in range(5))
        return sum(columns[:, :, i : i + width] for i in range(5)) / 25

    level = mean(wide)
    spread = mean(wide * wide) - level * level
    return level + spread / (spread + noise) * (image - level)


def shrink_wavelets(image: hl.ImageParam, threshold: hl.Param) -> hl.Func:
    """Denoise by shrinking the bands of an undecimated wavelet transform."""
    size, details = (image.width(), image.height()), []
    fine = define(image[x, y, c], size)
    for step in (1, 2, 4):
        columns = define(sum(w * fine[x, y + i * step, c] for i, w in enumerate(SPLINE, -2)))
        rows = sum(w * columns[x + i * step, y, c] for i, w in enumerate(SPLINE, -2))
        coarse = define(rows, size)
        band = fine[x, y, c] - coarse[x, y, c]
        details.append(band**3 / (band * band + threshold * threshold))
        fine = coarse
    return define(fine[x, y, c] + sum(details))


def shrink_wavelets_in_torch(image: Tensor, threshold: Tensor) -> Tensor:
    (height, width), fine, details = image.shape[1:], image, []
    for step in (1, 2, 4):
        wide = padded(fine, *[2 * step] * 4)
        columns: Any = sum(w * wide[:, i * step :][:, :height] for i, w in enumerate(SPLINE))
        coarse: Any = sum(w * columns[..., i * step :][..., :width] for i, w in enumerate(SPLINE))
        band = fine - coarse
        details.append(band**3 / (band * band + threshold * threshold))
        fine = coarse
    return fine + sum(details)


def unfringe(image: hl.ImageParam, amount: hl.Param) -> hl.Func:
    """Correct lateral chromatic aberration, by scaling red and blue about the centre."""
    wide, places = hl.BoundaryConditions.repeat_edge(image), []
    for v, n in ((x, image.width()), (y, image.height())):
        shift = (hl.f32(v) - hl.f32(n - 1) / 2) * amount * (c - 1)
        places.append((v + hl.i32(hl.floor(shift)), shift - hl.floor(shift)))
    (i, across), (j, down) = places
    rows = (hl.lerp(wide[i, k, c], wide[i + 1, k, c], across) for k in (j, j + 1))
    return define(hl.lerp(*rows, down))


def unfringe_in_torch(image: Tensor, amount: Tensor) -> Tensor:
    places = []
    for n in image.shape[1:]:
        v = torch.arange(n)
        shift = (v - (n - 1) / 2) * amount * torch.arange(-1, 2)[:, None]
        below = v + shift.floor().long()
        places.append(((below.clamp(0, n - 1), (below + 1).clamp(0, n - 1)), shift - shift.floor()))
    (js, down), (is_, across) = places
    k = torch.arange(3)[:, None, None]
    top, bottom = (
        torch.lerp(*(image[k, j[:, :, None], i[:, None]] for i in is_), across[:, None]) for j in js
    )
    return torch.lerp(top, bottom, down[:, :, None])


PIPELINES: dict[str, tuple[Callable[..., hl.Func], Callable[..., Tensor], float]] = {
    "dehaze": (dehaze, dehaze_in_torch, 0.7),
    "fuse_exposures": (fuse_exposures, fuse_exposures_in_torch, 3.0),
    "denoise": (denoise, denoise_in_torch, 0.2),
    "wiener": (wiener, wiener_in_torch, 0.05),
    "shrink_wavelets": (shrink_wavelets, shrink_wavelets_in_torch, 0.1),
    "unfringe": (unfringe, unfringe_in_torch, 0.003),
}
