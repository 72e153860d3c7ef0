import halide as hl

from pyhalgrad.declare import Image, Option, Scalar

from ._shared import c, define, luma, padded, x, y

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
    """

    image = Image((1, 3))
    sigma_r = Scalar(0.1, 0.004, 1000.0)
    cell = Option(8, range(1, 257))
    output = hl.OutputBuffer(hl.Float(32), 3)
    keeps_outlines = True

    def generate(self) -> None:
        cell, channels = self.cell, self.image.channels()
        wide = padded(self.image)
        height = define("height", (x, y), hl.clamp(luma(wide, channels)[x, y], 0, 1) / self.sigma_r)
        top = hl.i32(1 / self.sigma_r) + 1
        below = define("below", (x, y), hl.clamp(hl.i32(hl.floor(height[x, y])), 0, top))
        part = define("part", (x, y), height[x, y] - hl.floor(height[x, y]))

        # One more channel, of ones, counts the weight that each node receives.
        pixel = hl.select(c == channels, 1.0, wide[x, y, hl.min(c, channels - 1)])
        upper = define("upper", (x, y, c), pixel * part[x, y])
        lower = define("lower", (x, y, c), pixel - upper[x, y, c])
        r = hl.RDom([(-(cell // 2), cell), (-(cell // 2), cell)])
        u, v = x * cell + r.x, y * cell + r.y
        grid = define("grid", (x, y, z, c), hl.f32(0))
        grid[x, y, below[u, v], c] += lower[u, v, c]
        grid[x, y, below[u, v] + 1, c] += upper[u, v, c]
        for axis, name in ((2, "blur_z"), (0, "blur_x"), (1, "blur_y")):
            grid = binomial(name, grid, axis)

        across, down = hl.f32(x % cell) / cell, hl.f32(y % cell) / cell

        def bilinear(at: hl.Expr) -> hl.Expr:
            rows = (
                hl.lerp(grid[x // cell, j, at, c], grid[x // cell + 1, j, at, c], across)
                for j in (y // cell, y // cell + 1)
            )
            return hl.lerp(*rows, down)

        near, far = bilinear(below[x, y]), bilinear(below[x, y] + 1)
        sliced = define("sliced", (x, y, c), hl.lerp(near, far, part[x, y]))
        self.output[x, y, c] = sliced[x, y, c] / sliced[x, y, channels]
