import halide as hl

from pyhalgrad.declare import Count, Image

from ._shared import c, padded, x, y
from ._window import averaged


@hl.generator(name="pyhalgrad_box_filter")
class BoxFilter:
    """Average the square that reaches `radius` pixels each way; the edge pixel repeats."""

    image = Image()
    radius = Count(1, 0, 4000)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        self.output[x, y, c] = averaged(padded(self.image), self.radius).mean[x, y, c]
