import halide as hl

from pyhalgrad.declare import Image, Option

from ._boundary import extended
from ._shared import c, x, y


@hl.generator(name="pyhalgrad_demosaic")
class Demosaic:
    """Turn a one-channel Bayer mosaic into RGB.

    `pattern` names the top left 2x2 pixels, row by row. The method "malvar" (Malvar, He and Cutler
    2004) corrects "bilinear" by the curvature of the measured colour, which leaves weaker fringes.
    The mosaic is mirrored at its edges, and the result is not clipped.
    """

    raw = Image((1,))
    pattern = Option("RGGB", ("RGGB", "BGGR", "GRBG", "GBRG"))
    method = Option("malvar", ("malvar", "bilinear"))
    output = hl.OutputBuffer(hl.Float(32), 3)

    @staticmethod
    def output_shape(width: int, height: int, channels: int, **_: str) -> tuple[int, int, int]:
        return width, height, 3

    def generate(self) -> None:
        raw = extended(self.raw, "mirror")

        def pair(dx: int, dy: int) -> hl.Expr:
            return (raw[x - dx, y - dy, 0] + raw[x + dx, y + dy, 0]) / 2

        centre, across, down = raw[x, y, 0], pair(1, 0), pair(0, 1)
        cross, corners = (across + down) / 2, (pair(1, 1) + pair(1, -1)) / 2
        if self.method == "malvar":
            bend_x, bend_y, bend_corners = (
                centre - pair(2, 0),
                centre - pair(0, 2),
                centre - corners,
            )
            across = across + bend_corners / 2 + bend_x / 4 - bend_y / 8
            down = down + bend_corners / 2 + bend_y / 4 - bend_x / 8
            cross = cross + (bend_x + bend_y) / 4
            corners = corners + (bend_x + bend_y) * 0.375

        red_y, red_x = divmod(self.pattern.index("R"), 2)
        red_column, red_row = x % 2 == red_x, y % 2 == red_y

        def colour(in_column: hl.Expr, in_row: hl.Expr) -> hl.Expr:
            on_row = hl.select(in_column, centre, across)
            return hl.select(in_row, on_row, hl.select(in_column, down, corners))

        red, blue = colour(red_column, red_row), colour(x % 2 != red_x, y % 2 != red_y)
        green = hl.select((x + y) % 2 == (red_x + red_y) % 2, cross, centre)
        self.output[x, y, c] = hl.select(c == 0, red, c == 1, green, blue)
