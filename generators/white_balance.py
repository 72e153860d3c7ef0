import halide as hl
import numpy as np

from pyhalgrad.declare import Array, Image

from ._shared import c, x, y


@hl.generator(name="pyhalgrad_white_balance")
class WhiteBalance:
    """Multiply red, green and blue by their `gains`, which by default are 1."""

    image = Image((3,))
    gains = Array(3, default=lambda: np.ones(3))
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        self.output[x, y, c] = self.image[x, y, c] * self.gains[c]
