"""Structural similarity, shared by the map and the loss."""

import math

import halide as hl

from ._shared import c, define, repeat_edge, x, y

RADIUS, SIGMA = 5, 1.5
BELL = [math.exp(-0.5 * (i / SIGMA) ** 2) for i in range(RADIUS + 1)]
TAPS = [height / (2 * sum(BELL) - BELL[0]) for height in BELL]


def similarity(a: hl.ImageParam, b: hl.ImageParam) -> hl.Func:
    """SSIM at each pixel and channel.

    It is written in the sum and the difference of the images: each factor is then 1 minus a ratio
    that vanishes with the difference, so rounding cannot lift nearly equal images above 1.
    """

    def mean(name: str, value: hl.Expr) -> hl.Expr:
        source = repeat_edge(define(name, (x, y, c), value), a.width(), a.height())
        for suffix, dx, dy in (("columns", 0, 1), ("mean", 1, 0)):
            total = TAPS[0] * source[x, y, c]
            for i, tap in enumerate(TAPS[1:], 1):
                pair = source[x - i * dx, y - i * dy, c] + source[x + i * dx, y + i * dy, c]
                total += tap * pair
            source = define(f"{name}_{suffix}", (x, y, c), total)
        return source[x, y, c]

    # Centring the sum on mid-grey keeps its square, and so its variance, accurate.
    total, gap = a[x, y, c] + b[x, y, c] - 1, a[x, y, c] - b[x, y, c]
    total_mean, gap_mean = mean("total", total), mean("gap", gap)
    total_spread = mean("total_squared", total * total) - total_mean * total_mean
    gap_spread = mean("gap_squared", gap * gap) - gap_mean * gap_mean
    gap_level = gap_mean * gap_mean
    light = 1 - 2 * gap_level / ((total_mean + 1) ** 2 + gap_level + 2 * 0.01**2)
    structure = 1 - 2 * gap_spread / (total_spread + gap_spread + 2 * 0.03**2)
    return define("similarity", (x, y, c), light * structure)
