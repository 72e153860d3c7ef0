"""A random pipeline, run as users run one: in float32, with the pullback as a second phase.

Each seed compiles one program. It is called through NumPy or PyTorch, on images or on batches, at
sizes from one pixel to many tiles, and with NaN among the pixels.
"""

import contextlib
import random
from unittest import mock

import numpy as np
from interpreter import interpreted
from random_pipelines import RandomPipeline

import pyhalgrad as phg
from pyhalgrad.codegen import toolchain as backend
from pyhalgrad.passes import folds
from pyhalgrad.schedule import lower

TOLERANCE = 3e-5  # of an element, beside a typical one
ADJOINT_TOLERANCE = 1e-5  # of an inner product, beside the root of its terms' squares
LARGE = 67, 1103
SERIAL = {RandomPipeline.scan, RandomPipeline.scatter, RandomPipeline.sweep, RandomPipeline.tuples}


def operator_of(pipeline):
    axis, images = (-1, ["a", "b"]) if pipeline.channels else (None, None)
    return phg.operator(pipeline.output, inputs=pipeline.inputs, channel_axis=axis, images=images)


def through_numpy(f, point, cotangent, moving):
    """The output, and a gradient for each of `point`. Those that are not `moving` get zeros."""

    def partial(*values):
        given = dict(zip(moving, values, strict=True))
        return f(*(given.get(i, x) for i, x in enumerate(point)))

    output, pullback = phg.vjp(partial, *(point[i] for i in moving))
    found = dict(zip(moving, pullback(cotangent), strict=True))
    return [output, *(found.get(i, np.zeros_like(x)) for i, x in enumerate(point))]


def through_torch(f, point, cotangent, moving):
    import torch

    tensors = [torch.tensor(x, requires_grad=i in moving) for i, x in enumerate(point)]
    output = f(*tensors)
    output.backward(torch.tensor(cotangent))
    gradients = [torch.zeros_like(x) if x.grad is None else x.grad for x in tensors]
    return [x.detach().numpy() for x in (output, *gradients)]


@contextlib.contextmanager
def small_tiles():
    """Sizes that the interpreter can afford then have many tiles, and several private sums."""

    def choose_tile(kernel, machine):
        return [min(n, side) for n, side in zip(kernel.extents, [16, 3, *[1] * 9], strict=False)]

    with (
        mock.patch.object(lower, "choose_tile", choose_tile),
        mock.patch.object(folds, "_TASK_WORK", 100),
    ):
        yield


class Use:
    def __init__(self, seed):
        rng = random.Random(f"use {seed}")
        self.pipeline = RandomPipeline(seed, 32, rng.random() < 0.35, lengths=(1, 1, 2, 2, 2, 3))
        self.moving = [0, *(i for i in range(1, 5) if rng.random() < 0.35)]  # given a gradient
        self.operator = operator_of(self.pipeline)
        self.items = rng.choice([0, 0, 2, 3]) if self.pipeline.channels else 0
        self.interface = rng.choice([through_numpy] * 4 + [through_torch])
        self.has_small_tiles, self.is_checked = rng.random() < 0.5, rng.random() < 0.25
        self.sizes = [(1, 1), (rng.randint(2, 7), rng.choice([3, 9, 17, 33])), (11, 70)]

    def __str__(self):
        stages = [stage.__name__ for stage in self.pipeline.stages]
        shape = f"{self.pipeline.channels} channels, {self.items} items"
        return f"{stages}, {shape}, {self.interface.__name__}"

    def run(self, f, point, cotangent):
        return self.interface(f, point, cotangent, self.moving)

    def problem(self, size, draw):
        point, fixed = self.pipeline.arguments(*size, seed=draw)
        rng = np.random.default_rng(draw)
        if self.items:
            point[:2] = rng.uniform(-1, 1, (2, self.items, *point[0].shape))
        cotangent = np.float32(rng.uniform(-1, 1, point[0].shape))
        return (lambda *x: self.operator(*x, *fixed)), list(map(np.float32, point)), cotangent

    def expected(self, f, point, cotangent):
        """A batch is the sum of its items' gradients, in what they share."""
        with interpreted():
            if not self.items:
                return through_numpy(f, point, cotangent, self.moving)
            items = [
                through_numpy(f, [a, b, *point[2:]], ct, self.moving)
                for a, b, ct in zip(*point[:2], cotangent, strict=True)
            ]
        found = list(map(np.stack, zip(*items, strict=True)))
        return [*found[:3], *(x.sum(0) for x in found[3:])]

    def mismatch(self, size, draw, has_nan):
        f, point, cotangent = self.problem(size, draw)
        if has_nan:
            point[0].flat[point[0].size // 2] = np.nan
        found, wanted = self.run(f, point, cotangent), self.expected(f, point, cotangent)
        for i, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
            # A gradient may keep a zero that the interpreter multiplies by NaN, but not lose one.
            is_number = np.isfinite(theirs)
            if i == 0 and not np.array_equal(np.isnan(ours), np.isnan(theirs)):
                return "the output's NaNs differ"
            if not is_number.any():
                continue
            ours, theirs = np.asarray(ours)[is_number], np.asarray(theirs)[is_number]
            # A parameter's gradient is a sum over all the pixels, whose terms may cancel.
            floor = np.sqrt(cotangent.size) if i > 3 else 0.1
            error = np.abs(ours - theirs) / (np.abs(theirs) + np.abs(theirs).mean() + floor)
            if not error.max() <= TOLERANCE:
                return f"result {i} is off by {error.max():.2g}, in {(~(error <= TOLERANCE)).sum()}"
        return None

    def compare(self, size, has_nan=False):
        """A tie or a rounding may go the other way in the interpreter, but not on two draws."""
        fault = self.mismatch(size, size[1], has_nan) and self.mismatch(size, size[1] + 1, has_nan)
        assert not fault, f"{self}: at {size}{' with NaN' * has_nan}, {fault}"

    def check_adjoint(self, size):
        """For a linear operator this has no kinks, and needs no reference."""
        f, point, cotangent = self.problem(size, 0)
        point[1] *= 1 in self.moving
        output, *gradients = map(np.float64, self.run(f, point, cotangent))
        terms = [output * cotangent, *(-g * x for g, x in zip(gradients[:2], point, strict=False))]
        gap, scale = sum(map(np.sum, terms)), np.sqrt(sum(np.sum(t * t) for t in terms))
        assert abs(gap) <= ADJOINT_TOLERANCE * scale, f"{self}: at {size}, {gap / scale:.2g} apart"

    def check_wild_places(self):
        """Only a crash, or a sanitizer, can fail the first call. Calls repeat bit for bit."""
        f, point, cotangent = self.problem(self.sizes[-1], 0)
        point[2].flat[::3] = np.resize([np.nan, 3e38, -np.inf, -1e10], point[2].flat[::3].size)
        point[3][0] = np.nan
        with contextlib.suppress(ValueError):
            first, second = (self.run(f, point, cotangent) for _ in "12")
            for a, b in zip(first, second, strict=True):
                np.testing.assert_array_equal(a, b, str(self))


def check_used(seed):
    use = Use(seed)
    with (
        small_tiles() if use.has_small_tiles else contextlib.nullcontext(),
        mock.patch.object(backend, "CHECKED", use.is_checked),
        np.errstate(all="ignore"),
    ):
        for size in use.sizes:
            use.compare(size)
        use.compare(use.sizes[1], has_nan=True)
        use.check_wild_places()
        if use.pipeline.is_linear:
            use.check_adjoint(LARGE)
        elif not use.has_small_tiles and SERIAL.isdisjoint(use.pipeline.stages):
            use.compare((19, LARGE[1]))
