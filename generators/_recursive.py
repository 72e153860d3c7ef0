"""The domain transform's recursive filter (Gastal and Oliveira 2011)."""

import halide as hl

from ._shared import c, define, mix, padded, x, y


def _at(axis: hl.Var, index: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
    return (index, y) if axis is x else (x, index)


def _sweeps(name: str, source: hl.Func, feedback: hl.Func, axis: hl.Var, size: hl.Expr) -> hl.Func:
    """Smooth along `axis` and back again. `feedback` joins each pixel to the one before it."""
    r = hl.RDom([(1, size - 1)])
    last = size - 1
    for way, here, before, link in (
        ("forward", r.x, r.x - 1, r.x),
        ("backward", last - r.x, size - r.x, size - r.x),
    ):
        swept = define(f"{name}_{way}", (x, y, c), source[x, y, c])
        swept[*_at(axis, here), c] = mix(
            source[*_at(axis, here), c], swept[*_at(axis, before), c], feedback[_at(axis, link)]
        )
        source = swept
    return source


def recursive_filter(
    image: hl.ImageParam, guide: hl.ImageParam, sigma_s: hl.Expr, sigma_r: hl.Expr, iterations: int
) -> hl.Func:
    edges, r = padded(guide), hl.RDom([(0, guide.channels())])
    axes = (("rows", x, image.width()), ("columns", y, image.height()))
    distance = {}
    for name, axis, _ in axes:
        step = hl.sum(hl.abs(edges[x, y, r.x] - edges[*_at(axis, axis - 1), r.x]))
        distance[name] = define(f"{name}_distance", (x, y), 1 / sigma_s + step * (1 / sigma_r))

    result = hl.Func(image)
    for i in range(iterations):
        # Each iteration is half as wide as the last, and their variances add up to sigma_s^2.
        rate = hl.sqrt(hl.f32(2 * (4**iterations - 1)) / 3) / 2 ** (iterations - 1 - i)
        for name, axis, size in axes:
            feedback = define(f"{name}_{i}_feedback", (x, y), hl.exp(-rate * distance[name][x, y]))
            result = _sweeps(f"{name}_{i}", result, feedback, axis, size)
    return result
