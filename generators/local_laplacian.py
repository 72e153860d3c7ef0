import halide as hl

from pyhalgrad.declare import Image, Option, Scalar

from ._shared import c, define, luma, repeat_edge, x, y

k = hl.Var("k")
Size = tuple[hl.Expr, hl.Expr]


def down(name: str, source: hl.Func, size: Size) -> hl.Func:
    """Halve an image of the given size with the taps 1 3 3 1."""
    rest = (k,)[: source.dimensions() - 2]
    wide = repeat_edge(source, *size)
    p, q, r, s = (wide[(x, 2 * y + i, *rest)] for i in range(-1, 3))
    rows = define(f"{name}_rows", (x, y, *rest), p + s + 3 * (q + r))
    p, q, r, s = (rows[(2 * x + i, y, *rest)] for i in range(-1, 3))
    return define(name, (x, y, *rest), (p + s + 3 * (q + r)) / 64)


def up(name: str, source: hl.Func, size: Size) -> hl.Func:
    """Double an image of the given size by bilinear interpolation."""
    rest = (k,)[: source.dimensions() - 2]
    wide = repeat_edge(source, *size)
    before, after = (wide[((x + i) // 2, y, *rest)] for i in (-1, 1))
    columns = hl.lerp(before, after, 0.75 - 0.5 * (x % 2))
    columns = define(f"{name}_columns", (x, y, *rest), columns)
    before, after = (columns[(x, (y + i) // 2, *rest)] for i in (-1, 1))
    return define(name, (x, y, *rest), hl.lerp(before, after, 0.75 - 0.5 * (y % 2)))


@hl.generator(name="pyhalgrad_local_laplacian")
class LocalLaplacian:
    """Change detail and tone without halos (Aubry, Paris, Hasinoff, Kautz and Durand 2014).

    `alpha` above 0 adds detail and `beta` below 1 compresses tone; (0, 1) changes nothing. Luma is
    remapped around each of `levels` grey values, on pyramids `pyramid_levels` deep.
    """

    image = Image((1, 3))
    alpha = Scalar(1.0, -100.0, 100.0)
    beta = Scalar(1.0, -100.0, 100.0)
    levels = Option(8, range(2, 65))
    pyramid_levels = Option(8, range(1, 17))
    output = hl.OutputBuffer(hl.Float(32), 3)
    keeps_outlines = True

    def generate(self) -> None:
        last = self.levels - 1
        gray = luma(self.image, self.image.channels())
        steps = gray[x, y] * last - k
        curve = k + steps * (self.beta + self.alpha * hl.exp(-0.5 * steps * steps))
        remapped, guide = [define("remapped_0", (x, y, k), curve)], [gray]
        sizes = [(self.image.width(), self.image.height())]
        for j in range(1, self.pyramid_levels):
            remapped.append(down(f"remapped_{j}", remapped[-1], sizes[-1]))
            guide.append(down(f"guide_{j}", guide[-1], sizes[-1]))
            sizes.append(((sizes[-1][0] + 1) // 2, (sizes[-1][1] + 1) // 2))

        def blend(stack: hl.Func, by: hl.Func) -> hl.Expr:
            position = by[x, y] * last
            below = hl.clamp(hl.floor(position), 0, last - 1)
            at = hl.clamp(hl.i32(below), 0, last - 1)
            return hl.lerp(stack[x, y, at], stack[x, y, at + 1], position - below)

        result = define("coarsest", (x, y), blend(remapped[-1], guide[-1]))
        for j in reversed(range(self.pyramid_levels - 1)):
            smooth = up(f"smooth_{j}", remapped[j + 1], sizes[j + 1])
            detail = define(f"detail_{j}", (x, y, k), remapped[j][x, y, k] - smooth[x, y, k])
            base = up(f"base_{j}", result, sizes[j + 1])
            result = define(f"result_{j}", (x, y), base[x, y] + blend(detail, guide[j]))
        # The pyramids are in units of one step between levels.
        gain = define("gain", (x, y), (result[x, y] / last + 0.01) / (gray[x, y] + 0.01))
        self.output[x, y, c] = (self.image[x, y, c] + 0.01) * gain[x, y] - 0.01
