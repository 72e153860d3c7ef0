import halide as hl

from pyhalgrad.declare import Image, Option, Scalar

from ._levels import MOST_STEPS, Levels, finite_range, spanning
from ._shared import c, define, luma, mix, repeat_edge, x, y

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
    columns = mix(before, after, 0.75 - 0.5 * (x % 2))
    columns = define(f"{name}_columns", (x, y, *rest), columns)
    before, after = (columns[(x, (y + i) // 2, *rest)] for i in (-1, 1))
    return define(name, (x, y, *rest), mix(before, after, 0.75 - 0.5 * (y % 2)))


def recoloured(image: hl.ImageParam, gray: hl.Func, new: hl.Expr) -> hl.Expr:
    """`image` with `new` for its luma `gray`, and its colour scaled in proportion.

    The factor is `(new + 0.01) / (gray + 0.01)`. Negative channels could bring that divisor to 0
    while there is colour to scale, so the most negative one's size stands in for a smaller luma.
    """
    red, green, blue = (image[x, y, hl.min(i, image.channels() - 1)] for i in range(3))
    depth = -hl.min(red, green, blue)
    brightness = hl.select(gray[x, y] < depth, depth, gray[x, y])
    new = define("new_luma", (x, y), new)[x, y]
    gain = define("gain", (x, y), 1 + (new - gray[x, y]) / (brightness + 0.01))
    return new + (image[x, y, c] - gray[x, y]) * gain[x, y]


@hl.generator(name="pyhalgrad_local_laplacian")
class LocalLaplacian:
    """Change detail and tone without halos (Aubry, Paris, Hasinoff, Kautz and Durand 2014).

    `alpha` above 0 adds detail and `beta` below 1 compresses tone; (0, 1) changes nothing. Luma is
    remapped around each of `levels` grey values from 0 to 1, on pyramids `pyramid_levels` deep.
    Detail is what differs by less than about one step between those levels.

    Below 0 and above 1 the levels go on at the same spacing, as far as the image's values do.
    Values more than 1024 steps apart, such as 0 and 255 with 8 `levels`, are a `ValueError`.
    """

    image = Image((1, 3))
    alpha = Scalar(1.0, -100.0, 100.0)
    beta = Scalar(1.0, -100.0, 100.0)
    levels = Option(8, range(2, 65))
    pyramid_levels = Option(8, range(1, 17))
    output = hl.OutputBuffer(hl.Float(32), 3)
    keeps_outlines = True

    def generate(self) -> None:
        # Around a level, luma g becomes level + beta * (g - level) + alpha * bump(g - level).
        # Pyramids are linear, so only the bump needs one for each level. The other terms scale
        # all but the coarsest of g's own pyramid by beta.
        last, levels = self.levels - 1, self.covering_levels()
        gray = luma(self.image, self.image.channels())
        steps = gray[x, y] * last - levels.first - k
        bumps, guide = [define("bump_0", (x, y, k), steps * hl.exp(-0.5 * steps * steps))], [gray]
        sizes = [(self.image.width(), self.image.height())]
        for j in range(1, self.pyramid_levels):
            bumps.append(down(f"bump_{j}", bumps[-1], sizes[-1]))
            guide.append(down(f"guide_{j}", guide[-1], sizes[-1]))
            sizes.append(((sizes[-1][0] + 1) // 2, (sizes[-1][1] + 1) // 2))

        def blend(stack: hl.Func, by: hl.Func) -> hl.Expr:
            below, weight = levels.around(by[x, y] * last)
            return mix(stack[x, y, below], stack[x, y, below + 1], weight)

        tone, detail = guide[-1], define("coarsest", (x, y), blend(bumps[-1], guide[-1]))
        for j in reversed(range(self.pyramid_levels - 1)):
            smooth = up(f"smooth_{j}", bumps[j + 1], sizes[j + 1])
            band = define(f"band_{j}", (x, y, k), bumps[j][x, y, k] - smooth[x, y, k])
            base = up(f"base_{j}", detail, sizes[j + 1])
            detail = define(f"detail_{j}", (x, y), base[x, y] + blend(band, guide[j]))
            tone = up(f"tone_{j}", tone, sizes[j + 1])
        new = mix(tone[x, y], gray[x, y], self.beta) + self.alpha / last * detail[x, y]
        self.output[x, y, c] = recoloured(self.image, gray, new)

    def covering_levels(self) -> Levels:
        last = self.levels - 1
        least, greatest = finite_range(self.image)
        return spanning(
            hl.floor(least * last),
            hl.select(greatest == 1, last, hl.floor(greatest * last) + 1),
            f"an image's values must lie within {MOST_STEPS / last:.4g} of one another, at "
            f"{self.levels} 'levels' from 0 to 1, but run from",
            least,
            "to",
            greatest,
            "here. Divide the image by its white level, such as 255, or filter its logarithm",
        )
