import halide as hl

from pyhalgrad.declare import Count, Image, Scalar

from ._bilateral import bilateral
from ._shared import c, x, y


@hl.generator(name="pyhalgrad_bilateral_filter")
class BilateralFilter:
    """Smooth while keeping edges, exactly (Tomasi and Manduchi 1998).

    Weights are Gaussian in distance (`sigma_s` pixels) and in Euclidean colour distance
    (`sigma_r`). The square window reaches `radius` pixels, by default `ceil(2 * sigma_s)`.
    """

    image = Image()
    sigma_s = Scalar(2.0, 1e-4, 50.0)
    sigma_r = Scalar(0.1, 1e-4, 1000.0)
    radius = Count(None, 0, 100)
    output = hl.OutputBuffer(hl.Float(32), 3)
    keeps_outlines = True

    def generate(self) -> None:
        average = bilateral(self.image, self.image, self.sigma_s, self.sigma_r, self.radius)
        self.output[x, y, c] = average[x, y, c]
