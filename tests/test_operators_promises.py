"""What single operators' documentation promises, beyond the checklist that all of them pass."""

from pathlib import Path

import cv2
import numpy as np
import pytest
from operator_cases import Draw
from operator_checks import output_and_gradients
from skimage import data, metrics

from pyhalgrad import filters

PHOTO = Draw(19, 26, 3, seed=0).image().astype(np.float32)


@pytest.mark.parametrize(
    "name", ["convolve", "white_balance", "color_matrix", "tone_curve", "lut3d", "warp_homography"]
)
def test_a_default_array_changes_nothing(name):
    np.testing.assert_allclose(getattr(filters, name)(PHOTO), PHOTO, atol=1e-6)


@pytest.mark.parametrize(
    ("size", "shape"),
    [({}, (19, 26)), ({"height": 38}, (38, 52)), ({"width": 9}, (7, 9)), ({"width": 1}, (1, 1))],
)
def test_resize_keeps_the_proportions(size, shape):
    expected = filters.resize(PHOTO, height=shape[0], width=shape[1])
    np.testing.assert_array_equal(filters.resize(PHOTO, **size), expected)


def mosaic(image, pattern):
    raw = np.empty(image.shape[:2], image.dtype)
    for site, colour in enumerate(pattern):
        at = (slice(site // 2, None, 2), slice(site % 2, None, 2))
        raw[at] = image[*at, "RGB".index(colour)]
    return raw


@pytest.mark.parametrize("pattern", ["RGGB", "BGGR", "GRBG", "GBRG"])
def test_bilinear_demosaic_matches_opencv(pattern):
    raw = mosaic(PHOTO, pattern)
    code = getattr(cv2, f"COLOR_Bayer{pattern}2RGB")
    expected = cv2.cvtColor(np.uint16(raw * 65535), code) / 65535
    output = filters.demosaic(raw, pattern=pattern, method="bilinear")
    np.testing.assert_allclose(output[1:-1, 1:-1], expected[1:-1, 1:-1], atol=3e-5)


def psnr(truth, image):
    return metrics.peak_signal_noise_ratio(truth, image, data_range=1)


def test_malvar_demosaic_beats_bilinear_on_a_photograph():
    photo = data.chelsea() / np.float32(255)
    raw = mosaic(photo, "RGGB")
    bilinear = filters.demosaic(raw, method="bilinear")
    assert psnr(photo, filters.demosaic(raw)) > psnr(photo, bilinear) + 3


def test_non_local_means_denoises_with_h_near_the_noise():
    photo = data.astronaut()[:128, 160:288] / np.float32(255)
    noisy = photo + np.random.default_rng(0).normal(0, 0.08, photo.shape).astype(np.float32)
    assert psnr(photo, filters.non_local_means(noisy, 0.08)) > psnr(photo, noisy) + 5


def test_local_ncc_ignores_brightness_and_contrast():
    assert filters.local_ncc(PHOTO, 0.5 * PHOTO + 0.2, 1e-9) == pytest.approx(1, abs=1e-4)
    assert filters.local_ncc(PHOTO, 1 - PHOTO, 1e-9) == pytest.approx(-1, abs=1e-4)


def test_total_variation_is_exact_by_default():
    steps = sum(np.abs(np.diff(PHOTO, axis=axis)).sum() for axis in (0, 1))
    assert filters.total_variation(PHOTO) == pytest.approx(steps / PHOTO.size, rel=1e-5)


def test_equal_values_share_the_gradient_of_dilate():
    flat, cotangent = np.zeros((2, 7, 7, 3), np.float32)
    cotangent[3, 3] = 9
    found = output_and_gradients(filters.dilate, {"image": flat}, cotangent)
    np.testing.assert_allclose(found["image"][..., 0], np.pad(np.ones((3, 3)), 2), atol=1e-6)


def test_a_homography_is_finite_on_its_horizon():
    matrix = np.float32([[1, 0, 0], [0, 1, 0], [-0.125, 0, 1]])
    found = output_and_gradients(filters.warp_homography, {"image": PHOTO, "matrix": matrix})
    assert all(np.isfinite(value).all() for value in found.values())


def test_the_gallery_shows_every_operator():
    docs = Path(__file__).parent.parent / "docs"
    page = (docs / "operators.md").read_text()
    for name in filters.__all__:
        assert f"(gallery/{name}.jpg)" in page, "run docs/make_gallery.py"
        assert (docs / "gallery" / f"{name}.jpg").is_file()
