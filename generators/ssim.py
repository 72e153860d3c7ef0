import halide as hl

from pyhalgrad.declare import Image

from ._reduce import image_mean
from ._ssim import similarity


@hl.generator(name="pyhalgrad_ssim")
class Ssim:
    """The mean of `ssim_map(a, b)`, borders included: 1 for equal images. Minimise `1 - ssim`."""

    a = Image()
    b = Image()
    output = hl.OutputScalar(hl.Float(32))

    def generate(self) -> None:
        self.output[()] = image_mean(similarity(self.a, self.b), self.a)
