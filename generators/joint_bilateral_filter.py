import halide as hl

from pyhalgrad.declare import Count, Image, Scalar

from ._bilateral import bilateral
from ._shared import c, x, y


@hl.generator(name="pyhalgrad_joint_bilateral_filter")
class JointBilateralFilter:
    """`bilateral_filter`, with the colour distances taken in a separate `guide`."""

    image = Image()
    guide = Image((1, 2, 3, 4))
    sigma_s = Scalar(2.0, 1e-4, 50.0)
    sigma_r = Scalar(0.1, 1e-4, 1000.0)
    radius = Count(None, 0, 100)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        average = bilateral(self.image, self.guide, self.sigma_s, self.sigma_r, self.radius)
        self.output[x, y, c] = average[x, y, c]
