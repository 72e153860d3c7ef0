import halide as hl

from pyhalgrad.declare import Count, Image, Scalar

from ._shared import blurred, c, x, y


@hl.generator(name="pyhalgrad_unsharp_mask")
class UnsharpMask:
    """Sharpen by adding `amount` times what `gaussian_blur(image, sigma)` takes away.

    `radius` is the blur's. The result is not clipped.
    """

    image = Image()
    sigma = Scalar(1.0, 1e-6, 1000.0)
    amount = Scalar(1.0, -1.0, 100.0)
    radius = Count(None, 0, 4000)
    output = hl.OutputBuffer(hl.Float(32), 3)

    def generate(self) -> None:
        soft = blurred(self.image, self.sigma, self.radius)
        pixel = self.image[x, y, c]
        self.output[x, y, c] = pixel + self.amount * (pixel - soft[x, y, c])
