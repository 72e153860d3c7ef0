"""check_grads passes right derivatives, also on kinks, and catches planted errors."""

import halide as hl
import numpy as np
import pytest
import skimage.data
from pipelines import interpreter, pointwise  # noqa: F401

import pyhalgrad as phg
from pyhalgrad import filters

RNG = np.random.default_rng(0)
IMAGE = RNG.uniform(0.1, 0.9, (12, 14))
interpreted = pytest.mark.usefixtures("interpreter")


def planted(error):
    f = phg.custom_jvp(lambda image, gain: np.sin(image) * gain)
    f.defjvp(lambda p, t: (f(*p), np.cos(p[0]) * p[1] * t[0] * (1 + error) + np.sin(p[0]) * t[1]))
    return f


@interpreted
def test_the_report_has_a_line_for_each_input_and_mode():
    report = phg.check_grads(planted(0), (IMAGE, 2.0))
    assert [(f.input, f.derivative) for f in report] == [
        (name, mode) for name in ("image", "gain") for mode in ("fwd", "rev")
    ]
    assert all(f.checked and f.error < 1e-6 for f in report)
    assert str(report).count("ok") == 4


@interpreted
@pytest.mark.parametrize("mode", ["fwd", "rev"])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_an_error_of_one_percent_is_caught(mode, dtype):
    with pytest.raises(AssertionError, match=rf"{mode} .*'image' is wrong at element \("):
        phg.check_grads(planted(0.01), (IMAGE.astype(dtype), 2.0), modes=(mode,))


@interpreted
@pytest.mark.parametrize("mode", ["fwd", "rev"])
def test_an_error_in_one_element_is_found(mode):
    error = np.zeros((40, 50))
    error[17, 33] = 0.01
    with pytest.raises(AssertionError, match=r"element \(17, 33\)"):
        phg.check_grads(planted(error), (RNG.uniform(0.1, 0.9, error.shape), 2.0), modes=(mode,))


@interpreted
def test_an_error_under_a_scalar_loss_is_caught():
    with pytest.raises(AssertionError, match="'image'"):
        phg.check_grads(lambda image: np.mean(planted(0.01)(image, 2.0)), (RNG.random((90, 90)),))


@interpreted
@pytest.mark.parametrize("slope", [np.nan, 0.0])
def test_a_slope_of_nan_or_zero_is_caught(slope):
    f = phg.custom_jvp(lambda a: a * 2)
    f.defjvp(lambda p, t: (f(*p), t[0] * slope))
    with pytest.raises(AssertionError):
        phg.check_grads(f, (IMAGE,))


@interpreted
def test_an_error_at_second_order_is_caught_only_there():
    f = phg.custom_jvp(lambda a: a * a)
    f.defjvp(lambda p, t: (f(*p), (2.02 * p[0] - 0.02 * phg.stop_gradient(p[0])) * t[0]))
    phg.check_grads(f, (IMAGE,))
    with pytest.raises(AssertionError, match=r"fwd of fwd derivative"):
        phg.check_grads(f, (IMAGE,), order=2)


@interpreted
def test_kinks_are_counted_and_skipped():
    image = np.where(IMAGE < 0.4, 0, IMAGE)
    report = phg.check_grads(lambda a: np.sqrt(np.clip(a, 0, 1)) + abs(a), (image,), order=2)
    assert all(f.kinks and f.checked for f in report)


@interpreted
def test_a_radius_is_held_where_it_would_jump():
    report = phg.check_grads(filters.gaussian_blur, (IMAGE, 0.875))
    assert all(f.checked and not f.kinks for f in report)


@interpreted
@pytest.mark.filterwarnings("error")
def test_integer_images_are_checked_and_other_arguments_held():
    def f(image, mask, mode, gain):
        return np.where(mask, (image / 255) ** 2 * gain, len(mode))

    report = phg.check_grads(f, (np.uint8(IMAGE * 255), IMAGE > 0.5, "edge", 2))
    assert {f.input for f in report if f.checked and not f.kinks} == {"image", "gain"}
    relaxed = pointwise(lambda a: hl.u16(hl.sqrt(hl.f32(a)) * 200), hl.UInt(16), relax=True)
    for form in (relaxed, lambda a: relaxed(a)):
        assert all(f.checked for f in phg.check_grads(form, (np.uint16([9, 500, 60000]),)))


def test_a_photograph_with_black_pixels_passes():
    photo = skimage.data.astronaut()[330:378, 440:504]
    assert (photo == 0).all(axis=-1).mean() > 0.05
    report = phg.check_grads(filters.bilateral_grid, (photo, 0.1))
    assert all(f.checked for f in report)


@pytest.mark.parametrize("options", [{"order": 0}, {"modes": ("both",)}, {"eps": -1}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        phg.check_grads(np.sin, (IMAGE,), **options)
