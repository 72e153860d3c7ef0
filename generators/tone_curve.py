import halide as hl
import numpy as np

from pyhalgrad.declare import Array, Image

from ._shared import c, mix, node, x, y


@hl.generator(name="pyhalgrad_tone_curve")
class ToneCurve:
    """Pass every value through a piecewise linear curve, as `np.interp` does.

    `curve` holds the results for equally spaced inputs from 0 to 1, and is flat beyond them, so a
    pixel of exactly 1 has slope 0. The default is the identity on 17 points.
    """

    image = Image()
    curve = Array(None, default=lambda: np.linspace(0, 1, 17))
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        size = self.curve.width()
        below, above, weight = node(self.image[x, y, c] * hl.f32(size - 1), size)
        self.output[x, y, c] = mix(self.curve[below], self.curve[above], weight)
