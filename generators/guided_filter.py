import halide as hl

from pyhalgrad.declare import Count, Image, Scalar

from ._shared import c, define, padded, repeat_edge, x, y
from ._window import averaged, covariance


def _solve(lower: list[list[hl.Expr]], right: list[hl.Expr], eps: hl.Expr) -> list[hl.Expr]:
    """Solve `(S + eps I) a = right` by elimination, given the lower triangle of a covariance S.

    Unlike Cramer's rule this stays accurate when S is singular, as for grey pixels in colour.
    """
    first, *rows = lower
    # A pivot is at least eps but for rounding, so the floor puts no kink in the function.
    pivot = hl.max(first[0] + eps, eps / 2)
    factors = [row[0] / pivot for row in rows]
    answer = right[0] / pivot
    if not rows:
        return [answer]
    rest = _solve(
        [[s - row[0] * f for s, f in zip(row[1:], factors, strict=False)] for row in rows],
        [value - f * right[0] for value, f in zip(right[1:], factors, strict=True)],
        eps,
    )
    for factor, known in zip(factors, rest, strict=True):
        answer = answer - factor * known
    return [answer, *rest]


@hl.generator(name="pyhalgrad_guided_filter")
class GuidedFilter:
    """Smooth `image` but keep the edges of `guide` (He, Sun and Tang 2010).

    In each window, which reaches `radius` pixels each way, the result is a linear function of the
    grey or colour guide. Detail in the guide whose variance is well under `eps` is smoothed away.
    The edge pixel repeats.
    """

    image = Image()
    guide = Image((1, 3))
    eps = Scalar(0.01, 1e-10, 1000.0)
    radius = Count(4, 0, 1000)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        self.output[x, y, c] = hl.select(self.guide.channels() == 1, self.by(1), self.by(3))

    def by(self, channels: int) -> hl.Expr:
        """The result for a guide with this many channels."""
        radius, width, height = self.radius, self.image.width(), self.image.height()
        present = self.guide[x, y, hl.min(c, self.guide.channels() - 1)]
        guide = averaged(repeat_edge(define("guide", (x, y, c), present), width, height), radius)
        image = averaged(padded(self.image), radius)

        lower, right = [], []
        for i in range(channels):
            row = covariance(f"guide_covariance_{i}", guide, guide, radius, i=i)
            lower.append([row[x, y, j] for j in range(i + 1)])
            right.append(covariance(f"cross_covariance_{i}", guide, image, radius, i=i)[x, y, c])

        def smoothed(model: hl.Func) -> hl.Expr:
            return averaged(repeat_edge(model, width, height), radius).mean[x, y, c]

        offset, terms = image.mean[x, y, c], []
        for i, value in enumerate(_solve(lower, right, self.eps)):
            slope = define(f"slope_{i}", (x, y, c), value)
            offset = offset - slope[x, y, c] * guide.mean[x, y, i]
            terms.append(smoothed(slope) * guide.values[x, y, i])
        return sum(terms, smoothed(define("offset", (x, y, c), offset)))
