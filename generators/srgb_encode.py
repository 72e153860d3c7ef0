import halide as hl

from pyhalgrad.declare import Image

from ._shared import c, x, y


@hl.generator(name="pyhalgrad_srgb_encode")
class SrgbEncode:
    """Turn linear light into sRGB values. The curve's two pieces go on below 0 and above 1."""

    image = Image()
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        linear = self.image[x, y, c]
        curved = 1.055 * hl.pow(linear, hl.f32(5) / 12) - 0.055
        self.output[x, y, c] = hl.select(linear > 0.0031308, curved, 12.92 * linear)
