"""Small pipelines for the PyTorch and JAX tests, with formulas that either framework can run."""

import halide as hl
import numpy as np

import pyhalgrad as phg


@hl.generator(name="framework_test_ripple")
class Ripple:
    """Nonlinear in all three inputs, with a stencil, a boundary and a broadcast."""

    image = hl.InputBuffer(hl.Float(32), 2)
    gains = hl.InputBuffer(hl.Float(32), 1)
    phase = hl.InputScalar(hl.Float(32))
    output = hl.OutputBuffer(hl.Float(32), 2)

    def generate(self):
        x, y = hl.vars("x y")
        image = hl.BoundaryConditions.repeat_edge(self.image)
        self.output[x, y] = hl.sin(image[x, y] * self.gains[x] + self.phase) * image[x + 1, y]


@hl.generator(name="framework_test_three")
class Three:
    """Two real results, with an integer one between them."""

    values = hl.InputBuffer(hl.Float(32), 1)
    squares = hl.OutputBuffer(hl.Float(32), 1)
    signs = hl.OutputBuffer(hl.Int(32), 1)
    cubes = hl.OutputBuffer(hl.Float(32), 1)

    def generate(self):
        x = hl.Var("x")
        v = self.values[x]
        self.squares[x], self.signs[x], self.cubes[x] = v * v, hl.i32(v > 0), v * v * v


ripple, three = phg.operator(Ripple), phg.operator(Three)


def ripple_in(xp):
    def formula(image, gains, phase):
        return xp.sin(image * gains + phase) * xp.concatenate([image[:, 1:], image[:, -1:]], 1)

    return formula


def ripple_arguments(dtype=np.float32, height=3, width=5, seed=0):
    rng = np.random.default_rng(seed)
    return [np.asarray(rng.normal(size=shape), dtype) for shape in ((height, width), width, ())]


def picture(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)
