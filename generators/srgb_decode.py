import halide as hl

from pyhalgrad.declare import Image

from ._shared import c, x, y


@hl.generator(name="pyhalgrad_srgb_decode")
class SrgbDecode:
    """Turn sRGB values into linear light. The curve's two pieces go on below 0 and above 1."""

    image = Image()
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        encoded = self.image[x, y, c]
        curved = hl.pow((encoded + 0.055) * (1 / 1.055), 2.4)
        self.output[x, y, c] = hl.select(encoded > 0.04045, curved, encoded * (1 / 12.92))
