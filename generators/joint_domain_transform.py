import halide as hl

from pyhalgrad.declare import Image, Option, Scalar

from ._recursive import recursive_filter
from ._shared import c, x, y


@hl.generator(name="pyhalgrad_joint_domain_transform")
class JointDomainTransform:
    """`domain_transform`, stopping at the edges of a separate `guide`."""

    image = Image()
    guide = Image((1, 2, 3, 4))
    sigma_s = Scalar(20.0, 1e-3, 1e4)
    sigma_r = Scalar(0.4, 1e-6, 1000.0)
    iterations = Option(3, range(1, 6))
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        self.output[x, y, c] = recursive_filter(
            self.image, self.guide, self.sigma_s, self.sigma_r, self.iterations
        )[x, y, c]
