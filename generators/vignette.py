import halide as hl

from pyhalgrad.declare import Image, Scalar

from ._shared import c, define, x, y


@hl.generator(name="pyhalgrad_vignette")
class Vignette:
    """Darken an image towards its corners; a negative `strength` undoes that.

    The gain is `exp(-strength * (u**2 + v**2))`, where `u` and `v` run from -0.5 to 0.5 across the
    image's width and height.
    """

    image = Image()
    strength = Scalar(1.0, -50.0, 50.0)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        def falloff(name: str, size: hl.Expr) -> hl.Func:
            u = (hl.f32(x) + 0.5) / hl.f32(size) - 0.5
            return define(name, (x,), hl.exp(-self.strength * u * u))

        across, down = falloff("across", self.image.width()), falloff("down", self.image.height())
        self.output[x, y, c] = self.image[x, y, c] * (across[x] * down[y])
