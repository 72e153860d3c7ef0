"""Structural similarity, shared by the map and the loss."""

import math
from collections.abc import Callable

import halide as hl

from ._shared import c, define, either, repeat_edge, x, y

RADIUS, SIGMA = 5, 1.5
BELL = [math.exp(-0.5 * (i / SIGMA) ** 2) for i in range(RADIUS + 1)]
TAPS = [height / (2 * sum(BELL) - BELL[0]) for height in BELL]


def _weighted(value: Callable[[int], hl.Expr]) -> hl.Expr:
    """The sum of `value(offset)` along one axis of the window."""
    pairs = (tap * (value(-i) + value(i)) for i, tap in enumerate(TAPS[1:], 1))
    return sum(pairs, TAPS[0] * value(0))


def _means(name: str, source: hl.Func) -> tuple[hl.Func, hl.Func]:
    """Over the window's middle column, and over all of it."""
    column = define(f"{name}_column", (x, y, c), _weighted(lambda i: source[x, y + i, c]))
    return column, define(f"{name}_mean", (x, y, c), _weighted(lambda i: column[x + i, y, c]))


def _moments(name: str, value: hl.Expr, like: hl.ImageParam) -> tuple[hl.Expr, hl.Expr]:
    """The mean and the variance of `value` in the window around `[x, y, c]`.

    E[v^2] - E[v]^2 has an error of 1e-7 * v^2, which swamps SSIM's constant where an image is flat
    and brighter than about 10. So the variance is that within the window's columns plus that
    between them. The usual formula's slopes only lose 1e-7 * v, as `v` itself has, and cost half.
    """
    values, squares = (
        repeat_edge(define(label, (x, y, c), v), like.width(), like.height())
        for label, v in ((name, value), (f"{name}_squared", value * value))
    )
    column, means = _means(name, values)
    mean = means[x, y, c]
    within = _weighted(lambda i: (values[x, y + i, c] - column[x, y, c]) ** 2)
    within = define(f"{name}_column_variance", (x, y, c), within)
    centred = _weighted(lambda i: within[x + i, y, c] + (column[x + i, y, c] - mean) ** 2)
    centred = define(f"{name}_variance", (x, y, c), centred)
    usual = _means(f"{name}_squared", squares)[1][x, y, c] - mean * mean
    return mean, either(centred[x, y, c], usual)


def similarity(a: hl.ImageParam, b: hl.ImageParam) -> hl.Func:
    """SSIM at each pixel and channel.

    It is written in the sum and the difference of the images: each factor is then 1 minus a ratio
    that vanishes with the difference, so rounding cannot lift nearly equal images above 1.
    """
    total_mean, total_spread = _moments("total", a[x, y, c] + b[x, y, c], a)
    gap_mean, gap_spread = _moments("gap", a[x, y, c] - b[x, y, c], a)
    gap_level = gap_mean * gap_mean
    light = 1 - 2 * gap_level / (total_mean * total_mean + gap_level + 2 * 0.01**2)
    structure = 1 - 2 * gap_spread / (total_spread + gap_spread + 2 * 0.03**2)
    return define("similarity", (x, y, c), light * structure)
