"""What lies outside an image, by SciPy's names."""

import halide as hl

from ._shared import padded

_RULES = {
    "reflect": hl.BoundaryConditions.mirror_image,
    "mirror": hl.BoundaryConditions.mirror_interior,
    "wrap": hl.BoundaryConditions.repeat_image,
    "constant": lambda image, bounds: hl.BoundaryConditions.constant_exterior(image, 0.0, bounds),
}
MODES = (*_RULES, "nearest")


def extended(image: hl.ImageParam, mode: str) -> hl.Func:
    if mode == "nearest":
        return padded(image)
    return _RULES[mode](hl.Func(image), [(0, image.width()), (0, image.height())])
