"""check_grads passes right derivatives, also on kinks, and catches planted errors."""

import halide as hl
import numpy as np
import pytest
import skimage.data
from pipelines import interpreter, pointwise, x  # noqa: F401

import pyhalgrad as phg
from pyhalgrad import filters
from pyhalgrad.tracing.graph import Call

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


def planted_in_float32(error):
    return lambda image, gain: planted(error if image.dtype == np.float32 else 0)(image, gain)


@interpreted
@pytest.mark.parametrize("mode", ["fwd", "rev"])
@pytest.mark.parametrize("error", [1e-3, -1.0, np.nan])
def test_an_error_in_one_float32_element_is_found(mode, error):
    errors = np.zeros(IMAGE.shape, np.float32)
    errors[7, 3] = error
    with pytest.raises(AssertionError, match=rf"{mode} .*'image' .*float32 .*element \(7, 3\)"):
        phg.check_grads(planted_in_float32(errors), (np.float32(IMAGE), 2.0), modes=(mode,))


@interpreted
@pytest.mark.parametrize("mode", ["fwd", "rev"])
def test_a_float32_error_under_a_scalar_loss_is_caught(mode):
    def loss(image):
        return np.mean(planted_in_float32(1e-3)(image, 2.0))

    with pytest.raises(AssertionError, match=r"'image' is wrong in float32"):
        phg.check_grads(loss, (np.float32(IMAGE),), modes=(mode,))


@pytest.mark.parametrize("image", [np.float32(IMAGE), np.uint8(IMAGE * 255)], ids=["f32", "u8"])
def test_an_error_in_the_second_phase_of_compiled_code_is_caught(monkeypatch, image):
    run, f = Call.run, pointwise(lambda a: hl.sin(a))
    assert all(0 < found.own_error < 1e-5 for found in phg.check_grads(f, (image.ravel(),)))

    def faulty(call, inputs, phase=0):
        return [y * np.float32(1 + 1e-3 * phase) for y in run(call, inputs, phase)]

    monkeypatch.setattr(Call, "run", faulty)
    with pytest.raises(AssertionError, match=r"rev .*'a' is wrong in float32"):
        phg.check_grads(f, (image.ravel(),))


@interpreted
def test_a_float32_output_that_is_wrong_throughout_is_caught():
    with pytest.raises(AssertionError, match="the output is wrong in float32"):
        phg.check_grads(lambda a: a * (1.01 if a.dtype == np.float32 else 1), (np.float32(IMAGE),))


def nearest(a):
    """In float32, `x * 0.7` rounds up to a whole number at every tenth pixel."""
    source, f = hl.ImageParam(hl.Float(32), 1, "source"), hl.Func()
    f[x] = (
        hl.BoundaryConditions.repeat_edge(source)[hl.i32(x * hl.f32(float(np.float32(0.7))))] ** 2
    )
    return phg.operator(f, inputs=[source])(a.ravel())


INNOCENT = {
    "a kink that rounding crosses": (
        lambda a: np.maximum(a, 0.3),
        np.where(IMAGE < 0.5, 0.3, IMAGE),
    ),
    "cancellation": (lambda a: 1 / ((a + 30) ** 2 - 900 - 60 * a + 0.01), IMAGE),
    "a steep function": (lambda a: np.sin(3000 * a), IMAGE),
    "saturation": (lambda a: np.tanh(7 + a), IMAGE),
    "an output that rounds to 0": (lambda a: 1 - np.cos(a), IMAGE * 1e-4),
    "a slope that is 0 in theory": (lambda a: np.sum(np.exp(a) / np.sum(np.exp(a))), IMAGE),
    "a value that is 0 in theory": (lambda a: np.sum(a - np.mean(a)), IMAGE),
    "overflow": (lambda a: np.exp(110 * a), IMAGE),
    "another pixel": (nearest, IMAGE),
    "another pixel in a loss": (lambda a: np.sum(nearest(a)), IMAGE),
}


@interpreted
@pytest.mark.parametrize(("f", "image"), INNOCENT.values(), ids=INNOCENT)
def test_what_float32_rounding_does_is_no_error(f, image):
    report = phg.check_grads(f, (np.float32(image),))
    assert all(found.own_type == "float32" for found in report), report


def test_a_photograph_with_black_pixels_passes():
    photo = skimage.data.astronaut()[330:378, 440:504]
    assert (photo == 0).all(axis=-1).mean() > 0.05
    report = phg.check_grads(filters.bilateral_grid, (photo, 0.1))
    assert all(f.checked for f in report)


@pytest.mark.parametrize("options", [{"order": 0}, {"modes": ("both",)}, {"eps": -1}])
def test_bad_options_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        phg.check_grads(np.sin, (IMAGE,), **options)
