import halide as hl

from pyhalgrad.declare import Image, Option, Scalar

from ._reduce import image_mean
from ._shared import c, define, padded, x, y


@hl.generator(name="pyhalgrad_total_variation")
class TotalVariation:
    """The mean of `|dx| + |dy|`, or of `hypot(dx, dy)` if `isotropic`, over pixels and channels.

    `dx` and `dy` are the steps to the next pixel, and 0 past the last. A positive `eps` rounds off
    the kink at 0, which solvers prefer: each length `d` becomes `hypot(d, eps) - eps`.
    """

    image = Image()
    eps = Scalar(0.0, 0.0, 1000.0)
    isotropic = Option(False, (False, True))
    output = hl.OutputScalar(hl.Float(32))

    def generate(self) -> None:
        image = padded(self.image)
        dx, dy = image[x + 1, y, c] - image[x, y, c], image[x, y + 1, c] - image[x, y, c]

        def length(squared: hl.Expr) -> hl.Expr:
            # The two forms are equal. For a short step, the second would cancel to nothing.
            eps, root = self.eps, hl.sqrt(squared + self.eps * self.eps)
            return hl.select(squared < eps * eps, squared / (root + eps), root - eps)

        steps = length(dx * dx + dy * dy) if self.isotropic else length(dx * dx) + length(dy * dy)
        self.output[()] = image_mean(define("variation", (x, y, c), steps), self.image)
