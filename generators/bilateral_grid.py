import halide as hl

from pyhalgrad.declare import Image, Option, Scalar

from ._levels import MOST_STEPS, finite_range, spanning
from ._shared import c, define, luma, mix, padded, x, y

z = hl.Var("z")


def binomial(name: str, grid: hl.Func, axis: int) -> hl.Func:
    """Blur `grid[x, y, z, c]` along one axis with the taps 1 4 6 4 1."""

    def shifted(by: int) -> hl.Expr:
        return grid[tuple(v + by if i == axis else v for i, v in enumerate((x, y, z, c)))]

    total = shifted(-2) + shifted(2) + 4 * (shifted(-1) + shifted(1)) + 6 * shifted(0)
    return define(name, (x, y, z, c), total)


@hl.generator(name="pyhalgrad_bilateral_grid")
class BilateralGrid:
    """Smooth while keeping edges, on a bilateral grid (Chen, Paris and Durand 2007).

    The grid has one node for each `cell` pixels and each `sigma_r` of luma. Pixels splat linearly
    along the luma axis, so the result is continuous in the image and in `sigma_r`.

    That axis reaches as far as the image's values do, which may be up to 1024 times `sigma_r`
    apart. More is a `ValueError`.
    """

    image = Image((1, 3))
    sigma_r = Scalar(0.1, 0.004, 1000.0)
    cell = Option(8, range(1, 257))
    output = hl.OutputBuffer(hl.Float(32), 3)
    keeps_outlines = True

    def generate(self) -> None:
        cell, channels = self.cell, self.image.channels()
        wide = padded(self.image)
        least, greatest = finite_range(self.image)
        levels = spanning(
            hl.floor(least / self.sigma_r),
            hl.floor(greatest / self.sigma_r) + 1,
            f"an image's values must lie within {MOST_STEPS} times 'sigma_r', but run from",
            least,
            "to",
            greatest,
            "here. Scale 'sigma_r' with the image, or filter the image's logarithm",
        )
        level, weight = levels.around(luma(wide, channels)[x, y] / self.sigma_r)
        below, part = define("below", (x, y), level), define("part", (x, y), weight)

        # Values count from the point of their range nearest 0, so an offset costs no digits.
        origin = hl.max(least, hl.min(greatest, 0))
        # One more channel, of ones, counts the weight that each node receives.
        pixel = hl.select(c == channels, 1.0, wide[x, y, hl.min(c, channels - 1)] - origin)
        upper = define("upper", (x, y, c), pixel * part[x, y])
        lower = define("lower", (x, y, c), pixel - upper[x, y, c])
        r = hl.RDom([(-(cell // 2), cell), (-(cell // 2), cell)])
        u, v = x * cell + r.x, y * cell + r.y
        node = levels.inside(below[u, v])
        grid = define("grid", (x, y, z, c), hl.f32(0))
        grid[x, y, node, c] += lower[u, v, c]
        grid[x, y, node + 1, c] += upper[u, v, c]
        for axis, name in ((2, "blur_z"), (0, "blur_x"), (1, "blur_y")):
            grid = binomial(name, grid, axis)

        across, down = hl.f32(x % cell) / cell, hl.f32(y % cell) / cell

        def bilinear(at: hl.Expr) -> hl.Expr:
            this_row, next_row = (
                mix(grid[x // cell, j, at, c], grid[x // cell + 1, j, at, c], across)
                for j in (y // cell, y // cell + 1)
            )
            return mix(this_row, next_row, down)

        near, far = (bilinear(levels.inside(below[x, y]) + i) for i in (0, 1))
        sliced = define("sliced", (x, y, c), mix(near, far, part[x, y]))
        self.output[x, y, c] = origin + sliced[x, y, c] * (1 / sliced[x, y, channels])
