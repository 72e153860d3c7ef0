import halide as hl

from pyhalgrad.declare import Image

from ._shared import c, x, y
from ._ssim import similarity


@hl.generator(name="pyhalgrad_ssim_map")
class SsimMap:
    """Structural similarity at each pixel (Wang et al. 2004).

    The window is an 11x11 Gaussian with sigma 1.5; the edge pixel repeats. The constants are
    `0.01**2` and `0.03**2` whatever the images' range, which are the usual ones for a white of 1.
    """

    a = Image()
    b = Image()
    output = hl.OutputBuffer(hl.Float(32), 3)
    keeps_outlines = True

    def generate(self) -> None:
        self.output[x, y, c] = similarity(self.a, self.b)[x, y, c]
