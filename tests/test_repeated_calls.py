"""A repeated call skips work, and must still give what a first call gives."""

import numpy as np
import pytest

import pyhalgrad as phg
from pyhalgrad import filters


def expected_vjp(image, strength, cotangent):
    v, u = ((np.arange(n) + 0.5) / n - 0.5 for n in image.shape[:2])
    radius = (u * u + v[:, None] ** 2)[..., None]
    gain = np.exp(-strength * radius)
    return image * gain, cotangent * gain, -np.sum(cotangent * image * gain * radius)


def assert_close(found, expected):
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax.numpy"])
def test_each_pullback_of_an_operator_keeps_its_own_primals(framework):
    convert = pytest.importorskip(framework).asarray
    rng, pending = np.random.default_rng(0), []
    for height, strength in [(5, 0.5), (5, 0.9), (7, 0.9), (5, 1), (5, 2), (5, 1), (5, 0.1)]:
        image, cotangent = rng.random((2, height, 6, 3), np.float32)
        expected = expected_vjp(image, strength, cotangent)
        pending.append((phg.vjp(filters.vignette, convert(image), strength), cotangent, expected))
        image[:] = 0
    for (output, pullback), cotangent, expected in pending:
        assert_close((output, *pullback(convert(cotangent))), expected)
    assert_close(phg.jit(pullback)(convert(cotangent)), expected[1:])


def test_a_repeated_vjp_still_takes_part_in_autograd():
    torch = pytest.importorskip("torch")
    image = torch.ones(5, 6, 3)
    phg.vjp(filters.vignette, image, 0.5)
    pullback = phg.vjp(filters.vignette, image, 0.5)[1]
    assert pullback(image.clone().requires_grad_())[0].requires_grad
    assert phg.vjp(filters.vignette, image.requires_grad_(), 0.5)[0].requires_grad
