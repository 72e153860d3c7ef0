import halide as hl
import numpy as np

from pyhalgrad.declare import Array, Image, Option

from ._boundary import MODES, extended
from ._shared import c, x, y


@hl.generator(name="pyhalgrad_convolve")
class Convolve:
    """Convolve each channel with `kernel`, as `scipy.ndimage.convolve` does.

    `mode` is SciPy's name for what lies outside the image; "constant" is 0. The default kernel is
    a 5x5 impulse, which changes nothing.
    """

    image = Image()
    kernel = Array(None, None, default=lambda: np.pad([[1.0]], 2))
    mode = Option("reflect", MODES)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        width, height = self.kernel.width(), self.kernel.height()
        r = hl.RDom([(0, width), (0, height)])
        pixel = extended(self.image, self.mode)[x + width // 2 - r.x, y + height // 2 - r.y, c]
        self.output[x, y, c] = hl.sum(self.kernel[r.x, r.y] * pixel)
