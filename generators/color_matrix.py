import halide as hl
import numpy as np

from pyhalgrad.declare import Array, Image

from ._shared import c, x, y


@hl.generator(name="pyhalgrad_color_matrix")
class ColorMatrix:
    """Replace each pixel with `matrix @ pixel`; the default is the identity."""

    image = Image((3,))
    matrix = Array(3, 3, default=lambda: np.eye(3))
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        r = hl.RDom([(0, 3)])
        self.output[x, y, c] = hl.sum(self.matrix[r.x, c] * self.image[x, y, r.x])
