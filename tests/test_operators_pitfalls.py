"""Faults that other libraries' versions of these operators are known to have had."""

import subprocess
import sys

import numpy as np
import pytest
from operator_cases import CASES
from operator_checks import assert_same_results, bound, output_and_gradients
from scipy import ndimage

from pyhalgrad import filters


def drawn(name, **changes):
    return {**CASES[name].arguments(19, 26), **changes}


@pytest.mark.parametrize("radius", [None, 5])
@pytest.mark.parametrize(
    ("name", "sigma"),
    [
        ("gaussian_blur", "sigma"),
        ("unsharp_mask", "sigma"),
        ("bilateral_filter", "sigma_s"),
        ("joint_bilateral_filter", "sigma_s"),
    ],
)
def test_a_tiny_sigma_gives_finite_weights(name, sigma, radius):
    arguments = drawn(name, **{sigma: 0.02})
    found = output_and_gradients(bound(name, {"radius": radius}), arguments)
    np.testing.assert_allclose(found["output"], arguments["image"], atol=1e-6)
    assert all(np.isfinite(value).all() for value in found.values())


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-5, 1e-3])
def test_nearly_equal_flat_images_have_ssim_of_at_most_one(gap):
    for level in np.linspace(0, 1, 41):
        a, b = (np.full((19, 26, 3), v, np.float32) for v in (level, level + gap))
        similarity = filters.ssim_map(a, b)
        assert 0.99 <= similarity.min() <= similarity.max() <= 1
        assert 0.99 <= filters.ssim(a, b) <= 1


@pytest.mark.parametrize("name", ["ssim_map", "warp"])
def test_a_stride_zero_cotangent_is_a_contiguous_one(name):
    broadcast = np.broadcast_to(np.float32(0.5), (19, 26, 3))
    assert_same_results(
        output_and_gradients(bound(name), drawn(name), broadcast),
        output_and_gradients(bound(name), drawn(name), broadcast.copy()),
    )


def test_every_luma_bin_of_a_sliced_grid_gets_gradient():
    guide = np.linspace(0, 1, 19 * 26, dtype=np.float32).reshape(19, 26)
    arguments = drawn("bilateral_slice", guide=guide, grid=np.zeros((12, 8, 3, 4), np.float32))
    found = output_and_gradients(
        filters.bilateral_slice, arguments, np.ones_like(arguments["image"])
    )
    # Coefficient 3 is the red offset, so its gradient counts the pixels in each bin.
    np.testing.assert_allclose(found["grid"][3].sum((1, 2)), guide.size / 8, rtol=0.02)


def right_hand_slopes(image):
    """Along x and along y, summed over the channels."""
    steps = (np.diff(image, axis=i, append=image.take([-1], i)) for i in (1, 0))
    return np.stack([step.sum(2) for step in steps], -1)


def test_an_identity_warp_has_the_right_hand_slope():
    arguments = drawn("warp", flow=np.zeros((19, 26, 2), np.float32))
    image = arguments["image"]
    found = output_and_gradients(filters.warp, arguments, np.ones_like(image))
    np.testing.assert_array_equal(found["output"], image)
    np.testing.assert_allclose(found["flow"], right_hand_slopes(image), atol=1e-6)
    assert not found["flow"][:, -1, 0].any()
    assert not found["flow"][-1, :, 1].any()


def test_an_identity_homography_has_the_right_hand_slope():
    arguments = drawn("warp_homography", matrix=np.eye(3, dtype=np.float32))
    image = arguments["image"]
    found = output_and_gradients(filters.warp_homography, arguments, np.ones_like(image))
    np.testing.assert_allclose(found["matrix"][:2, 2], right_hand_slopes(image).sum((0, 1)), 1e-4)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("level", [0.0, 0.3, 0.7, 1.0])
def test_a_constant_guide_with_a_tiny_eps_gives_two_box_blurs(level, channels):
    image = CASES["guided_filter"].arguments(19, 26, channels)["image"]
    arguments = {"image": image, "guide": np.full_like(image, level), "eps": 1e-8}
    found = output_and_gradients(bound("guided_filter", {"radius": 2}), arguments)
    for _ in range(2):
        image = ndimage.uniform_filter(image, 5, mode="nearest", axes=(0, 1))
    np.testing.assert_allclose(found["output"], image, atol=1e-5)
    assert all(np.isfinite(value).all() for value in found.values())


def test_a_grey_guide_stored_as_colour_with_a_tiny_eps_is_the_grey_guide():
    grey = np.repeat(drawn("guided_filter")["guide"][..., :1], 3, axis=2)
    np.testing.assert_allclose(filters.guided_filter(grey, grey, 1e-8, radius=2), grey, atol=1e-4)


PEAK = """
import re, sys
import numpy as np
import pyhalgrad as phg

image = np.random.default_rng(0).random((384, 384, 3), np.float32)
f = lambda *primals: phg.filters.bilateral_filter(*primals, radius=int(sys.argv[1]))
phg.vjp(f, image, 2.0, 0.1)[1](image)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads peak memory from /proc")
def test_the_bilateral_filters_peak_memory_does_not_grow_with_its_radius():
    def peak_mb(radius):
        return int(subprocess.check_output([sys.executable, "-c", PEAK, str(radius)])) / 1024

    peak_mb(1)  # Any compiling happens here, so that it is in neither measurement.
    # One stored weight for each pixel and tap would be 540 MB at radius 15.
    assert peak_mb(15) == pytest.approx(peak_mb(2), abs=4)
