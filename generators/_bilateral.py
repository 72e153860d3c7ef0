"""The exact bilateral filter, shared by the plain and the joint operator."""

import halide as hl

from ._shared import define, given_or, padded, x, y
from ._window import weighted_average


def bilateral(
    image: hl.ImageParam, guide: hl.ImageParam, sigma_s: hl.Expr, sigma_r: hl.Expr, radius: hl.Param
) -> hl.Func:
    """Average `image` over a square window, weighted by distance and by `guide`'s colour."""
    dx, dy = hl.vars("dx dy")
    reach = given_or(radius, hl.ceil(2 * sigma_s))
    colours = padded(guide)
    values = colours if guide is image else padded(image)
    k = hl.RDom([(0, guide.channels())])
    distance = hl.sum((colours[x + dx, y + dy, k.x] - colours[x, y, k.x]) ** 2)
    space = define("space", (dx, dy), -0.5 * (dx * dx + dy * dy) / sigma_s**2)
    sharpness = define("sharpness", (), -0.5 / sigma_r**2)
    weight = define("weight", (x, y, dx, dy), hl.exp(space[dx, dy] + sharpness[()] * distance))
    return weighted_average(values, weight, reach)
