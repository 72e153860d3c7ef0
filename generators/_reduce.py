"""From a value for each pixel to a loss."""

import halide as hl


def image_mean(values: hl.Func, like: hl.ImageParam) -> hl.Expr:
    """The mean of `values[x, y, c]` over the pixels and channels of `like`."""
    width, height, channels = like.width(), like.height(), like.channels()
    r = hl.RDom([(0, width), (0, height), (0, channels)])
    return hl.sum(values[r.x, r.y, r.z]) / (hl.f32(width) * hl.f32(height) * hl.f32(channels))
