import halide as hl
import numpy as np

from pyhalgrad.declare import Array, Image

from ._shared import c, mix, node, x, y


def _identity() -> np.ndarray:
    blue, green, red = np.meshgrid(*[np.linspace(0, 1, 9)] * 3, indexing="ij")
    return np.stack([red, green, blue], axis=-1)


@hl.generator(name="pyhalgrad_lut3d")
class Lut3d:
    """Look each colour up in a 3-D table, with trilinear interpolation.

    `table[blue, green, red]` is the result for that colour, which is the order of a .cube file.
    Each axis spans 0 to 1, and colours beyond take the nearest face. The default is the identity
    on 9 points an axis.
    """

    image = Image((3,))
    table = Array(None, None, None, 3, default=_identity)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        sizes = [self.table.dim(i + 1).extent() for i in range(3)]
        (r0, r1, red), (g0, g1, green), (b0, b1, blue) = (
            node(self.image[x, y, i] * hl.f32(size - 1), size) for i, size in enumerate(sizes)
        )

        def line(g: hl.Expr, b: hl.Expr) -> hl.Expr:
            return mix(self.table[c, r0, g, b], self.table[c, r1, g, b], red)

        def face(b: hl.Expr) -> hl.Expr:
            return mix(line(g0, b), line(g1, b), green)

        self.output[x, y, c] = mix(face(b0), face(b1), blue)
