"""An ordinary Halide generator, with no schedule, no gradient and no import of pyhalgrad."""

import halide as hl


@hl.generator(name="vignette")
class Vignette:
    """Darken an image towards its corners; strength 0 changes nothing."""

    image = hl.InputBuffer(hl.Float(32), 3)
    strength = hl.InputScalar(hl.Float(32))
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        x, y, c = hl.vars("x y c")
        u = (x + 0.5) / self.image.width() - 0.5
        v = (y + 0.5) / self.image.height() - 0.5
        self.output[x, y, c] = self.image[x, y, c] * hl.exp(-self.strength * (u * u + v * v))
