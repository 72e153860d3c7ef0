import halide as hl

from pyhalgrad.declare import Image

from ._shared import c, node, x, y


@hl.generator(name="pyhalgrad_warp")
class Warp:
    """Sample `image` bilinearly at `(x + dx, y + dy)`; `flow` holds (dx, dy) as its channels.

    Outside the image the edge pixel repeats.
    """

    image = Image()
    flow = Image((2,))
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        left, right, across = node(self.flow[x, y, 0], self.image.width(), origin=x)
        top, bottom, down = node(self.flow[x, y, 1], self.image.height(), origin=y)
        rows = (
            hl.lerp(self.image[left, v, c], self.image[right, v, c], across) for v in (top, bottom)
        )
        self.output[x, y, c] = hl.lerp(*rows, down)
