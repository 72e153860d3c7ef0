import halide as hl

from pyhalgrad.declare import Count, Image, Scalar

from ._shared import blurred, c, x, y


@hl.generator(name="pyhalgrad_gaussian_blur")
class GaussianBlur:
    """Blur with a Gaussian of standard deviation `sigma` pixels; the edge pixel repeats.

    The kernel reaches `radius` pixels each way, by default `int(4 * sigma + 0.5)`, as in SciPy.
    """

    image = Image()
    sigma = Scalar(1.0, 1e-6, 1000.0)
    radius = Count(None, 0, 4000)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        self.output[x, y, c] = blurred(self.image, self.sigma, self.radius)[x, y, c]
