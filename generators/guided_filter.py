import halide as hl

from pyhalgrad import stop_gradient
from pyhalgrad.declare import Count, Image, Scalar

from ._shared import c, define, either, repeat_edge, x, y
from ._window import Averaged, averaged, covariance


def _solve(
    lower: list[list[hl.Expr]], right: list[hl.Expr], eps: hl.Expr, floor: hl.Expr
) -> list[hl.Expr]:
    """Solve `(S + eps I) a = right` by elimination, given the lower triangle of a covariance S.

    Unlike Cramer's rule this stays accurate when S is singular, as for grey pixels in colour.
    A pivot is at least `eps` but for rounding; `floor` is the least that rounding may leave of it.
    """
    first, *rows = lower
    inverse = 1 / hl.max(first[0] + eps, floor)
    factors = [row[0] * inverse for row in rows]
    answer = right[0] * inverse
    if not rows:
        return [answer]
    rest = _solve(
        [[s - row[0] * f for s, f in zip(row[1:], factors, strict=False)] for row in rows],
        [value - f * right[0] for value, f in zip(right[1:], factors, strict=True)],
        eps,
        floor,
    )
    for factor, known in zip(factors, rest, strict=True):
        answer = answer - factor * known
    return [answer, *rest]


@hl.generator(name="pyhalgrad_guided_filter")
class GuidedFilter:
    """Smooth `image` but keep the edges of `guide` (He, Sun and Tang 2010).

    In each window, which reaches `radius` pixels each way, the result is a linear function of the
    grey or colour guide. Detail in the guide whose variance is well under `eps` is smoothed away.
    The edge pixel repeats. The statistics are taken in float64, whatever the images' type.
    """

    image = Image()
    guide = Image((1, 3))
    eps = Scalar(0.01, 1e-10, 1000.0)
    radius = Count(4, 0, 1000)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        result = hl.select(self.guide.channels() == 1, self.by(1), self.by(3))
        self.output[x, y, c] = hl.f32(result)

    def by(self, channels: int) -> hl.Expr:
        """The result for a guide with this many channels.

        It is worked out in float64. A window often holds only two or three colours, so that `eps`
        alone keeps the system regular, and float32 loses an `eps` below 1e-7 of the variance.
        """
        radius, width, height = self.radius, self.image.width(), self.image.height()

        def windows(name: str, value: hl.Expr) -> Averaged:
            return averaged(repeat_edge(define(name, (x, y, c), value), width, height), radius)

        guide = windows("guide", hl.f64(self.guide[x, y, hl.min(c, self.guide.channels() - 1)]))
        image = windows("source", hl.f64(self.image[x, y, c]))

        def with_guide(name: str, other: Averaged, i: int) -> hl.Func:
            """The covariance of each channel of `other` with channel `i` of the guide."""
            product = windows(f"{name}_product", guide.values[x, y, i] * other.values[x, y, c])
            usual = product.mean[x, y, c] - guide.mean[x, y, i] * other.mean[x, y, c]
            centred = covariance(f"{name}_centred", guide, other, radius, i)
            return define(name, (x, y, c), either(centred[x, y, c], usual))

        lower, right = [], []
        for i in range(channels):
            row = with_guide(f"guide_covariance_{i}", guide, i)
            lower.append([row[x, y, j] for j in range(i + 1)])
            right.append(with_guide(f"cross_covariance_{i}", image, i)[x, y, c])

        def smoothed(model: hl.Func) -> hl.Expr:
            return averaged(repeat_edge(model, width, height), radius).mean[x, y, c]

        floor = stop_gradient(sum(row[-1] for row in lower) * hl.f64(2.0**-50))
        offset, terms = image.mean[x, y, c], []
        for i, value in enumerate(_solve(lower, right, hl.f64(self.eps), floor)):
            slope = define(f"slope_{i}", (x, y, c), value)
            offset = offset - slope[x, y, c] * guide.mean[x, y, i]
            terms.append(smoothed(slope) * guide.values[x, y, i])
        return sum(terms, smoothed(define("offset", (x, y, c), offset)))
