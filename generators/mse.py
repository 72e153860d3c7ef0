import halide as hl

from pyhalgrad.declare import Image

from ._reduce import image_mean
from ._shared import c, define, x, y


@hl.generator(name="pyhalgrad_mse")
class Mse:
    """The mean squared difference between two images."""

    a = Image()
    b = Image()
    output = hl.OutputScalar(hl.Float(32))

    def generate(self) -> None:
        error = self.a[x, y, c] - self.b[x, y, c]
        self.output[()] = image_mean(define("squared_error", (x, y, c), error * error), self.a)
