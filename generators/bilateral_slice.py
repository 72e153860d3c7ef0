import halide as hl

from pyhalgrad.declare import Array, Image, Plane

from ._shared import c, define, mix, node, x, y


@hl.generator(name="pyhalgrad_bilateral_slice")
class BilateralSlice:
    """Apply a bilateral grid of affine colour maps (Gharbi et al. 2017).

    `grid` is `(12, Z, Y, X)`: a 3x4 matrix, row by row, at each node. It is sampled trilinearly at
    each pixel's position and at `guide`, whose range 0 to 1 spans Z; beyond it, the end node holds.
    """

    image = Image((3,))
    guide = Plane()
    grid = Array(12, None, None, None)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        z, j = hl.vars("z j")
        nx, ny, nz = (self.grid.dim(i).extent() for i in range(3))
        left, right, across = node((x + 0.5) * nx / self.image.width() - 0.5, nx)
        top, bottom, down = node((y + 0.5) * ny / self.image.height() - 0.5, ny)
        near, far, deep = node(self.guide[x, y] * nz - 0.5, nz)

        rows = mix(self.grid[x, top, z, 4 * c + j], self.grid[x, bottom, z, 4 * c + j], down)
        rows = define("rows", (x, y, z, j, c), rows)
        front, back = (
            mix(rows[left, y, at, j, c], rows[right, y, at, j, c], across) for at in (near, far)
        )
        maps = define("maps", (x, y, j, c), mix(front, back, deep))
        r = hl.RDom([(0, 3)])
        self.output[x, y, c] = hl.sum(maps[x, y, r.x, c] * self.image[x, y, r.x]) + maps[x, y, 3, c]
