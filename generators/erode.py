import halide as hl

from pyhalgrad.declare import Count, Image, Option

from ._morphology import FOOTPRINTS, extreme
from ._shared import c, x, y


@hl.generator(name="pyhalgrad_erode")
class Erode:
    """Take the smallest value within `radius` pixels: `-dilate(-image)`."""

    image = Image()
    radius = Count(1, 0, 1000)
    footprint = Option("square", FOOTPRINTS)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        self.output[x, y, c] = extreme(hl.minimum, self.image, self.radius, self.footprint)
