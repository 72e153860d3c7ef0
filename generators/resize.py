import halide as hl

from pyhalgrad.declare import Count, Image, Option

from ._shared import c, define, given_or, x, y

_LONGEST = 1 << 16


def _follow(size: int, other: int, new_other: int) -> int:
    """`size` scaled as `other` is, to the nearest pixel; for ints and Exprs alike."""
    return (2 * size * new_other + other) // (2 * other)


def _cubic(t: hl.Expr, a: float) -> hl.Expr:
    """Keys's kernel at distance `t`."""
    near, far = ((a + 2) * t - (a + 3)) * t * t + 1, a * (t - 1) * (t - 2) * (t - 2)
    return hl.select(t < 1, near, t < 2, far, 0.0)


@hl.generator(name="pyhalgrad_resize")
class Resize:
    """Resample to `height` by `width`, as `torch.nn.functional.interpolate` does.

    Given one of the two, the other keeps the image's proportions. `antialias` widens the kernel
    when shrinking, which is also Pillow's result; without it the result is OpenCV's.
    """

    image = Image()
    height = Count(None, 1, _LONGEST)
    width = Count(None, 1, _LONGEST)
    method = Option("bilinear", ("bilinear", "bicubic"))
    antialias = Option(True, (False, True))
    output = hl.OutputBuffer(hl.Float(32), 3)

    @staticmethod
    def output_shape(
        columns: int,
        rows: int,
        channels: int,
        /,
        height: int | None,
        width: int | None,
        **_: object,
    ) -> tuple[int, int, int]:
        new_width = width or max(_follow(columns, rows, height or rows), 1)
        new_height = height or max(_follow(rows, columns, width or columns), 1)
        return new_width, new_height, channels

    def generate(self) -> None:
        columns, rows = self.image.width(), self.image.height()

        def chosen(new: hl.Expr, size: hl.Expr, new_other: hl.Expr, other: hl.Expr) -> hl.Expr:
            followed = _follow(hl.i64(size), hl.i64(other), hl.i64(given_or(new_other, other)))
            return given_or(new, hl.max(followed, 1))

        row, weight = self.taps("row", y, rows, chosen(self.height, rows, self.width, columns))
        tall = define("resized_y", (x, y, c), hl.sum(weight * self.image[x, row, c]))
        column, weight = self.taps(
            "column", x, columns, chosen(self.width, columns, self.height, rows)
        )
        self.output[x, y, c] = hl.sum(weight * tall[column, y, c])

    def taps(self, name: str, at: hl.Var, size: hl.Expr, new: hl.Expr) -> tuple[hl.Expr, hl.Expr]:
        """The index and the weight, over a new RDom, of the pixels that make up pixel `at`."""
        # The centre is (at + 0.5) * size / new - 0.5. Integers keep it exact in a wide image.
        top, bottom = hl.i64(2 * at + 1) * hl.i64(size) - hl.i64(new), 2 * hl.i64(new)
        below = define(f"{name}_below", (at,), hl.i32(top // bottom))[at]
        k = hl.Var("k")
        distance = hl.abs(hl.f32(k) - hl.f32(top % bottom) / hl.f32(bottom))
        reach = 2 if self.method == "bicubic" else 1
        if self.antialias:
            distance = distance * hl.min(hl.f32(new) / hl.f32(size), 1.0)
            reach = hl.max((reach * size + new - 1) // new, reach)
        r = hl.RDom([(1 - reach, 2 * reach)])

        if self.method == "bicubic":
            weight = _cubic(distance, -0.5 if self.antialias else -0.75)
        else:
            weight = hl.max(1 - distance, 0.0)
        if self.antialias:
            inside = (below + k >= 0) & (below + k < size)
            kernel = define(f"{name}_kernel", (at, k), hl.select(inside, weight, 0.0))
            total = define(f"{name}_total", (at,), hl.sum(kernel[at, r.x]))
            weight = kernel[at, k] / total[at]
        weights = define(f"{name}_weight", (at, k), weight)
        return hl.clamp(below + r.x, 0, size - 1), weights[at, r.x]
