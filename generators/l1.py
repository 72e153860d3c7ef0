import halide as hl

from pyhalgrad.declare import Image

from ._reduce import image_mean
from ._shared import c, define, x, y


@hl.generator(name="pyhalgrad_l1")
class L1:
    """The mean absolute difference between two images."""

    a = Image()
    b = Image()
    output = hl.OutputScalar(hl.Float(32))

    def generate(self) -> None:
        error = hl.abs(self.a[x, y, c] - self.b[x, y, c])
        self.output[()] = image_mean(define("absolute_error", (x, y, c), error), self.a)
