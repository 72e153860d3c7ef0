import halide as hl

from pyhalgrad.declare import Count, Image, Scalar

from ._reduce import image_mean
from ._shared import c, define, padded, x, y
from ._window import averaged, covariance


@hl.generator(name="pyhalgrad_local_ncc")
class LocalNcc:
    """The mean normalised cross-correlation of two images' windows. Minimise `1 - local_ncc`.

    Each channel of each window scores `cov(a, b) / sqrt((var(a) + eps) * (var(b) + eps))`: near 1
    where the images differ only in brightness and contrast, and 0 where one is flat. A window
    reaches `radius` pixels each way; the edge pixel repeats.
    """

    a = Image()
    b = Image()
    eps = Scalar(1e-5, 1e-10, 1000.0)
    radius = Count(4, 1, 1000)
    output = hl.OutputScalar(hl.Float(32))

    def generate(self) -> None:
        a, b = (averaged(padded(image), self.radius, centred=True) for image in (self.a, self.b))
        a_scale = hl.sqrt(covariance("a_variance", a, a, self.radius)[x, y, c] + self.eps)
        b_scale = hl.sqrt(covariance("b_variance", b, b, self.radius)[x, y, c] + self.eps)
        score = covariance("covariance", a, b, self.radius)[x, y, c] / (a_scale * b_scale)
        self.output[()] = image_mean(define("correlation", (x, y, c), score), self.a)
