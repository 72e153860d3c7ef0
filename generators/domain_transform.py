import halide as hl

from pyhalgrad.declare import Image, Option, Scalar

from ._recursive import recursive_filter
from ._shared import c, x, y


@hl.generator(name="pyhalgrad_domain_transform")
class DomainTransform:
    """Smooth within edges, at a cost that does not depend on `sigma_s` (Gastal and Oliveira 2011).

    This is the recursive form. It blurs over about `sigma_s` pixels, and stops at steps, summed
    over the channels, of more than about `sigma_r`. More `iterations` leave fewer stripes.
    """

    image = Image()
    sigma_s = Scalar(20.0, 1e-3, 1e4)
    sigma_r = Scalar(0.4, 1e-6, 1000.0)
    iterations = Option(3, range(1, 6))
    output = hl.OutputBuffer(hl.Float(32), 3)
    keeps_outlines = True

    def generate(self) -> None:
        self.output[x, y, c] = recursive_filter(
            self.image, self.image, self.sigma_s, self.sigma_r, self.iterations
        )[x, y, c]
