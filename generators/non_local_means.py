import halide as hl

from pyhalgrad.declare import Count, Image, Scalar

from ._shared import c, define, padded, x, y
from ._window import weighted_average


@hl.generator(name="pyhalgrad_non_local_means")
class NonLocalMeans:
    """Denoise by averaging the pixels whose surroundings look alike (Buades, Coll and Morel 2005).

    Each pixel within `radius` has the weight `exp(-d / h**2)`, where `d` is the mean squared
    difference between the two square patches, which reach `patch_radius` pixels each way. Start
    with `h` near the noise's standard deviation. The edge pixel repeats.
    """

    image = Image()
    h = Scalar(0.1, 1e-6, 1000.0)
    radius = Count(3, 0, 50)
    patch_radius = Count(1, 0, 7)
    output = hl.OutputBuffer(hl.Float(32), 3)
    keeps_outlines = True

    def generate(self) -> None:
        image, channels = padded(self.image), self.image.channels()
        dx, dy = hl.vars("dx dy")
        pair, side = (x, y, dx, dy), 2 * self.patch_radius + 1
        k, p = hl.RDom([(0, channels)]), hl.RDom([(-self.patch_radius, side)])

        step = image[x + dx, y + dy, k.x] - image[x, y, k.x]
        difference = define("difference", pair, hl.sum(step * step))
        column = define("column_difference", pair, hl.sum(difference[x, y + p.x, dx, dy]))
        patch = define("patch_difference", pair, hl.sum(column[x + p.x, y, dx, dy]))
        rate = 1 / (hl.f32(channels * side * side) * self.h * self.h)
        weight = define("weight", pair, hl.exp(-rate * patch[pair]))
        self.output[x, y, c] = weighted_average(image, weight, self.radius)[x, y, c]
