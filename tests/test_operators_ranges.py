"""Every operator in float32 outside [0, 1], at the ends of its parameters' ranges, and on NaN."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from operator_cases import CASES, oracle
from operator_checks import assert_close, bound, cotangent_for, output_and_gradients
from scipy import ndimage
from skimage import data

import pyhalgrad as phg
from pyhalgrad import declare, filters

PIXELS = ("image", "raw", "a", "b", "guide")
PHOTO = data.astronaut()[::8, ::8] / np.float32(255)

# What becomes of values in [0, 1], and the factor for parameters that are in the values' units.
RANGES = {
    "overshoot": (lambda v: 1.6 * v - 0.3, 1),
    "negative": (lambda v: v - 1, 1),
    "hdr": (lambda v: np.exp(8 * v - 4), 1),
    "0..255": (lambda v: 255 * v, 255),
    "offset": (lambda v: 100 + v, 1),
}
UNITS = {"sigma_r": 1, "h": 1, "eps": 2}


def declared(name, kind):
    return {k: d for k, d in getattr(filters, name).declared.items() if isinstance(d, kind)}


def in_range(name, label):
    change, unit = RANGES[label]
    return {
        key: np.float32(change(value)) if key in PIXELS else value * unit ** UNITS.get(key, 0)
        for key, value in CASES[name].arguments(19, 26).items()
    }


def assert_right(name, arguments, options, label=""):
    """Close to float64, allowing for what the rounding of the arrays to float32 does to that."""
    found = output_and_gradients(bound(name, options), arguments)

    def exact(values):
        output, pullback = oracle(name, values, options)
        return {"output": output, **pullback(cotangent_for(found["output"]))}

    def jittered(value):
        return value * (1 + 2.0**-24 * rng.uniform(-1, 1, value.shape))

    rng, expected = np.random.default_rng(0), exact(arguments)
    nearby = [
        exact({k: jittered(v) if np.ndim(v) else v for k, v in arguments.items()}) for _ in range(2)
    ]
    for key, value in expected.items():
        tolerance = 2e-5 if key == "output" else 1e-3
        rounding = 20 * max(np.linalg.norm(np.ravel(other[key] - value)) for other in nearby)
        assert_close(found[key], value, tolerance, f"{key}, {label}", (rounding + 1e-6) / tolerance)


@pytest.mark.parametrize("name", CASES)
def test_values_outside_the_unit_range_match_float64(name):
    for label in RANGES:
        if (name, label) != ("local_laplacian", "0..255"):  # It refuses those; see below.
            assert_right(name, in_range(name, label), CASES[name].options, label)


@pytest.mark.parametrize(
    ("name", "key"), [(name, key) for name in CASES for key in declared(name, declare.Scalar)]
)
def test_both_ends_of_a_parameters_range_match_float64(name, key):
    arguments, limits = CASES[name].arguments(7, 9), declared(name, declare.Scalar)[key]
    # A radius that followed the largest sigma would take the oracle minutes.
    options = {"radius": 5} if "radius" in declared(name, declare.Count) else CASES[name].options
    for end in (limits.low or 1e-6, limits.high):
        assert_right(name, {**arguments, key: end}, options, f"{key}={end}")


@pytest.mark.parametrize("name", ["box_filter", "guided_filter", "local_ncc", "non_local_means"])
def test_a_window_far_larger_than_the_image_matches_float64(name):
    assert_right(name, CASES[name].arguments(7, 9), {"radius": 12})


@pytest.mark.parametrize("footprint", ["square", "disk"])
def test_the_largest_footprint_gives_every_pixel_the_images_maximum(footprint):
    image = CASES["dilate"].arguments(7, 9)["image"]
    f = bound("dilate", {"radius": 1000, "footprint": footprint})
    found = output_and_gradients(f, {"image": image}, np.ones_like(image))
    assert (found["output"] == image.max((0, 1))).all()
    np.testing.assert_allclose(found["image"], 63 * (image == found["output"]), rtol=1e-5)


def test_a_bilateral_grid_follows_the_images_units_and_offset():
    expected = filters.bilateral_grid(PHOTO, 0.1)
    assert_close(filters.bilateral_grid(PHOTO * 255, 25.5) / 255, expected, 1e-5)
    assert_close(filters.bilateral_grid(PHOTO - 3, 0.1) + 3, expected, 1e-5)


@pytest.mark.parametrize("shift", [-2, 30])
def test_a_local_laplacian_treats_every_brightness_alike(shift):
    grey = np.repeat(PHOTO[..., :1], 3, axis=2)
    expected = filters.local_laplacian(grey, 1.0, 0.8)
    assert_close(filters.local_laplacian(grey + shift, 1.0, 0.8) - shift, expected, 1e-4)


def test_a_local_laplacian_has_no_pole_below_black():
    image = PHOTO.copy()
    image[10, 10:40] = np.linspace(-0.02, 0.01, 30)[:, None] + [0.2, -0.299 * 0.2 / 0.587, 0]
    image[20, 10:40] = np.linspace(-0.02, 0.01, 30)[:, None] + [0, 0, -0.001]
    found = output_and_gradients(
        filters.local_laplacian, {"image": image, "alpha": 1.0, "beta": 0.8}
    )
    assert np.abs(found["output"]).max() < 1.5
    assert np.abs(found["image"]).max() < 100
    np.testing.assert_allclose(filters.local_laplacian(image, 0.0, 1.0), image, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "remedy"), [("bilateral_grid", "Scale 'sigma_r'"), ("local_laplacian", "such as 255")]
)
def test_too_many_levels_are_refused_with_a_remedy(name, remedy):
    f, arguments = getattr(filters, name), CASES[name].arguments(19, 26)
    image, *rest = arguments.values()
    for call in (
        lambda: f(image * 255, *rest),
        lambda: phg.vjp(f, image * 1e30, *rest),
    ):
        with pytest.raises(ValueError, match=remedy):
            call()


def test_each_image_of_a_batch_has_its_own_levels():
    f, (image, *rest) = filters.bilateral_grid, CASES["bilateral_grid"].arguments(19, 26).values()
    images = [image, 5 * image - 2, image + 500]
    for output, single in zip(f(np.stack(images), *rest), images, strict=True):
        assert_close(output, f(single, *rest), 1e-6)
    with pytest.raises(ValueError, match="sigma_r"):
        f(np.stack([image, 255 * image]), *rest)


@pytest.mark.parametrize("name", ["bilateral_grid", "local_laplacian"])
@pytest.mark.parametrize("level", [np.nan, np.inf])
def test_an_image_without_a_finite_value_gives_nan(name, level):
    assert np.isnan(getattr(filters, name)(np.full_like(PHOTO, level))).all()


def windows(image, radius):
    """Each pixel's window in float64, along a new last axis."""
    wide = np.pad(np.float64(image), [(radius, radius)] * 2 + [(0, 0)], "edge")
    return sliding_window_view(wide, [2 * radius + 1] * 2, (0, 1)).reshape(*image.shape, -1)


def centred(values):
    return values - values.mean(-1, keepdims=True)


@pytest.mark.parametrize(("white", "eps"), [(1, 1e-10), (255, 1e-6), (255, 1e-10), (65535, 1e-4)])
def test_a_guided_filter_is_right_where_windows_have_few_colours(white, eps):
    guide = np.rint(PHOTO * 15) * np.float32(white / 15)
    image = np.float32(np.random.default_rng(0).random(guide.shape) * white)
    g, p = windows(guide, 1), windows(image, 1)
    # Ridge regression by singular values, which squares nothing.
    u, s, vt = np.linalg.svd(centred(g), full_matrices=False)
    slope = u * (s / (s * s + 9 * eps))[..., None, :] @ vt @ centred(p).swapaxes(2, 3)
    offset = p.mean(-1) - np.einsum("yxgc,yxg->yxc", slope, g.mean(-1))
    slope, offset = (
        ndimage.uniform_filter(v, 3, mode="nearest", axes=(0, 1)) for v in (slope, offset)
    )
    expected = np.einsum("yxgc,yxg->yxc", slope, guide) + offset
    output = filters.guided_filter(image, guide, eps, radius=1)
    np.testing.assert_allclose(output, expected, atol=1e-4 * white)


@pytest.mark.parametrize("level", [0.7, 200.3, 60000.7])
def test_flat_windows_have_no_correlation_however_bright(level):
    a, b = (np.full((19, 26, 3), v, np.float32) for v in (level, level / 3))
    found = output_and_gradients(filters.local_ncc, {"a": a, "b": b, "eps": 1e-10})
    assert not any(np.any(value) for value in found.values())


@pytest.mark.parametrize("level", [20, 200, 4000])
def test_ssim_of_a_bright_and_nearly_flat_page(level):
    a = level + np.float32(PHOTO > 0.5)
    b = a * np.float32(0.99)
    expected, _ = oracle("ssim_map", {"a": a, "b": b}, {})
    np.testing.assert_allclose(filters.ssim_map(a, b), expected, atol=2e-4)


@pytest.mark.parametrize(
    "name", [name for name, case in CASES.items() if "domain_transform" not in name]
)
def test_a_nan_pixel_shows_in_the_output_and_stays_near(name):
    """A recursive filter is left out, since each of its pixels depends on all the others."""
    options = {"local_laplacian": {"pyramid_levels": 2}, "resize": {"height": 90}}.get(name)
    f, arguments = bound(name, options), CASES[name].arguments(72, 96)
    clean = f(*arguments.values())
    for key in arguments.keys() & PIXELS:
        spoilt = arguments[key].copy()
        spoilt[30:33, 30:33] = np.nan
        output = f(*{**arguments, key: spoilt}.values())
        assert np.isnan(output).any(), key
        if output.ndim:
            np.testing.assert_allclose(output[:, 68:], clean[:, 68:], atol=1e-5, err_msg=key)


@pytest.mark.parametrize(("name", "pick"), [("dilate", np.max), ("erode", np.min)])
@pytest.mark.parametrize("footprint", ["square", "disk"])
def test_morphology_treats_nan_and_infinity_as_numpy_does(name, pick, footprint):
    image = PHOTO.copy()
    image[5, 7], image[30, 0, 1], image[20:29, 20:29], image[40:49, 40:49] = (
        np.nan,
        np.nan,
        np.inf,
        -np.inf,
    )
    inside = np.hypot(*np.ogrid[-2:3, -2:3]).ravel() <= (2 if footprint == "disk" else 3)
    output = getattr(filters, name)(image, radius=2, footprint=footprint)
    np.testing.assert_array_equal(output, pick(windows(image, 2)[..., inside], -1))


@pytest.mark.parametrize("sigma", [0.3, 1.0, 1.3, 2.0])
def test_an_infinite_pixel_blurs_as_in_scipy(sigma):
    image = PHOTO.copy()
    image[30, 30] = np.inf
    expected = CASES["gaussian_blur"].library(image, sigma)
    np.testing.assert_allclose(filters.gaussian_blur(image, sigma), expected, atol=1e-5)


@pytest.mark.parametrize("far", [1e10, 3e38, np.inf])
def test_a_look_up_far_outside_takes_the_end(far):
    image = np.where(PHOTO > 0.5, np.float32(far), np.float32(-far))
    np.testing.assert_array_equal(filters.tone_curve(image), image > 0)
    np.testing.assert_array_equal(filters.lut3d(image), image > 0)
    output = filters.warp(PHOTO, np.full_like(PHOTO[..., :2], far))
    np.testing.assert_array_equal(output, np.broadcast_to(PHOTO[-1, -1], PHOTO.shape))


def test_a_nan_on_the_edge_stays_out_of_a_constant_exterior():
    image = PHOTO.copy()
    image[:, -1] = np.nan
    output = filters.warp_homography(image, width=100, mode="constant")
    assert not output[:, 64:].any()
