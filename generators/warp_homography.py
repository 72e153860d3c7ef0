import halide as hl
import numpy as np

from pyhalgrad.declare import Array, Count, Image, Option

from ._shared import bilinear, c, x, y


def _coverage(at: hl.Expr, size: hl.Expr) -> hl.Expr:
    """The share of a linear sample that falls on the image, for `at` from -1 up to `size`."""
    end = hl.f32(size)
    return hl.select(at < 0, at + 1, at < end - 1, 1.0, end - at)


@hl.generator(name="pyhalgrad_warp_homography")
class WarpHomography:
    """Sample `image` bilinearly at `matrix @ (x, y, 1)`, after dividing by the third coordinate.

    So `matrix`, by default the identity, maps the output to the image, as with OpenCV's
    `WARP_INVERSE_MAP`. Pixel centres are on the integers. Outside the image the edge pixel repeats,
    or with `mode="constant"` it is 0. `height` and `width` set another output size.
    """

    image = Image()
    matrix = Array(3, 3, default=lambda: np.eye(3))
    height = Count(None, 1, 1 << 16)
    width = Count(None, 1, 1 << 16)
    mode = Option("nearest", ("nearest", "constant"))
    output = hl.OutputBuffer(hl.Float(32), 3)

    @staticmethod
    def output_shape(
        columns: int, rows: int, channels: int, /, height: int | None, width: int | None, **_: str
    ) -> tuple[int, int, int]:
        return width or columns, height or rows, channels

    def generate(self) -> None:
        m, columns, rows = self.matrix, self.image.width(), self.image.height()
        u, v, w = (m[0, i] * hl.f32(x) + m[1, i] * hl.f32(y) + m[2, i] for i in range(3))
        # A pixel on the horizon has no finite source; as in OpenCV it reads the origin.
        scale = hl.select(w == 0, 0.0, 1 / w)
        u, v = u * scale, v * scale
        value = bilinear(self.image, u, v)
        if self.mode == "constant":
            # A factor of 0 would let a NaN on the image's edge spread over all that lies outside.
            is_outside = (u < -1) | (u >= hl.f32(columns)) | (v < -1) | (v >= hl.f32(rows))
            value = hl.select(is_outside, 0.0, value * (_coverage(u, columns) * _coverage(v, rows)))
        self.output[x, y, c] = value
