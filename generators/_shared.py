"""Pieces of algorithm that several generators use."""

from typing import Any

import halide as hl

from pyhalgrad import custom_jvp, stop_gradient

x, y, c = hl.vars("x y c")


def define(name: str, variables: tuple[hl.Var, ...], value: hl.Expr) -> hl.Func:
    func = hl.Func(name)
    func[variables] = value
    return func


def mix(a: hl.Expr, b: hl.Expr, weight: hl.Expr) -> hl.Expr:
    """Linear interpolation. Unlike `hl.lerp`, it is exactly flat between equal values."""
    return a + weight * (b - a)


def either(accurate: hl.Expr, cheap: hl.Expr) -> hl.Expr:
    """One quantity by two formulas: `accurate` gives its value, and `cheap` is differentiated."""
    first = custom_jvp(lambda value, _: value)
    first.defjvp(lambda primals, tangents: (primals[0], tangents[1]))
    return first(stop_gradient(accurate), cheap)


def repeat_edge(source: hl.Func | hl.ImageParam, width: hl.Expr, height: hl.Expr) -> hl.Func:
    """`source` with its edge pixels repeated outside `width` by `height`."""
    rest = hl.vars("c k")[: source.dimensions() - 2]
    inside = source[(hl.clamp(x, 0, width - 1), hl.clamp(y, 0, height - 1), *rest)]
    return define(f"{source.name()}_padded", (x, y, *rest), inside)


def padded(image: hl.ImageParam) -> hl.Func:
    return repeat_edge(image, image.width(), image.height())


def luma(image: hl.Func | hl.ImageParam, channels: hl.Expr) -> hl.Func:
    """Rec. 601 luma of a colour image; a grey image is its own."""
    red, green, blue = (image[x, y, hl.min(i, channels - 1)] for i in range(3))
    weighted = 0.299 * red + 0.587 * green + 0.114 * blue
    return define("luma", (x, y), hl.select(channels == 1, red, weighted))


def gaussian_taps(sigma: hl.Expr, radius: hl.Expr) -> hl.Func:
    """Weights for the offsets from `-radius` to `radius`, which sum to 1."""
    r = hl.RDom([(-radius, 2 * radius + 1)])
    bell = define("bell", (x,), hl.exp(-0.5 * (hl.f32(x) / sigma) ** 2))
    total = define("bell_total", (), hl.sum(bell[r.x]))
    return define("taps", (x,), bell[x] / total[()])


def separable(source: hl.Func, taps: hl.Func, radius: hl.Expr) -> hl.Func:
    """Average the columns and then the rows of `source[x, y, c]` with weights that sum to 1.

    The middle tap takes up what rounding left of that sum. Otherwise a derivative in the weights
    would be off by 1e-7 of every pixel, all the same way, which adds up over millions of them.
    A little is held back for it, since a rest of 0 or less would turn an infinite pixel into NaN.
    """
    r = hl.RDom([(-radius, 2 * radius + 1)])
    taps = define("short_taps", (x,), taps[x] - hl.select(x == 0, 2.0**-16, 0.0))
    rest = define("taps_rest", (), hl.f32(1 - hl.sum(hl.f64(taps[r.x]))))[()]
    columns = hl.sum(taps[r.x] * source[x, y + r.x, c]) + rest * source[x, y, c]
    columns = define("blur_y", (x, y, c), columns)
    rows = hl.sum(taps[r.x] * columns[x + r.x, y, c]) + rest * columns[x, y, c]
    return define("blur_x", (x, y, c), rows)


def blurred(image: hl.ImageParam, sigma: hl.Expr, radius: hl.Param) -> hl.Func:
    reach = given_or(radius, 4 * sigma + 0.5)
    return separable(padded(image), gaussian_taps(sigma, reach), reach)


def node(at: hl.Expr, size: hl.Expr, origin: hl.Expr | int = 0) -> tuple[hl.Expr, hl.Expr, hl.Expr]:
    """The nodes on either side of `origin + at`, among `size` nodes, and the second one's weight.

    The indices stop at the ends and the coordinate does not, so the slope at every node, the first
    and the last too, is the right-hand one. An integer `origin` is added after the split, which
    keeps the weight's precision far from 0.
    """
    at = hl.clamp(at, -1e9, 1e9)  # Even infinity then has a weight, and an index that fits.
    below = hl.floor(at)
    index = origin + hl.i32(below)
    return hl.clamp(index, 0, size - 1), hl.clamp(index + 1, 0, size - 1), at - below


def bilinear(
    image: hl.ImageParam, u: hl.Expr, v: hl.Expr, origin: tuple[Any, Any] = (0, 0)
) -> hl.Expr:
    """Channel `c` of `image` at `origin + (u, v)`, with its edge pixels repeated outside."""
    left, right, across = node(u, image.width(), origin[0])
    top, bottom, down = node(v, image.height(), origin[1])
    upper, lower = (mix(image[left, j, c], image[right, j, c], across) for j in (top, bottom))
    return mix(upper, lower, down)


def given_or(count: hl.Param, derived: hl.Expr) -> hl.Expr:
    """A Count's value, or `derived` rounded down where the caller gave None."""
    return hl.max(hl.select(count < 0, hl.i32(derived), count), 0)
