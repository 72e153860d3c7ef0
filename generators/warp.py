import halide as hl

from pyhalgrad.declare import Image

from ._shared import bilinear, c, x, y


@hl.generator(name="pyhalgrad_warp")
class Warp:
    """Sample `image` bilinearly at `(x + dx, y + dy)`; `flow` holds (dx, dy) as its channels.

    Outside the image the edge pixel repeats.
    """

    image = Image()
    flow = Image((2,))
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        self.output[x, y, c] = bilinear(self.image, self.flow[x, y, 0], self.flow[x, y, 1], (x, y))
