import halide as hl

from pyhalgrad.declare import Count, Image, Option

from ._morphology import FOOTPRINTS, extreme
from ._shared import c, x, y


@hl.generator(name="pyhalgrad_dilate")
class Dilate:
    """Take the largest value within `radius` pixels, in a square or a disk.

    Equal values share the gradient: evenly in a disk, and in a square evenly between its tied
    columns and then within each. The edge pixel repeats.
    """

    image = Image()
    radius = Count(1, 0, 1000)
    footprint = Option("square", FOOTPRINTS)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        self.output[x, y, c] = extreme(hl.maximum, self.image, self.radius, self.footprint)
