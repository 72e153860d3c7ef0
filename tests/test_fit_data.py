"""What `fit` makes of its data: units, clipping and masks; and what its result carries."""

import halide as hl
import numpy as np
import pytest
from scipy import ndimage
from skimage import data

import pyhalgrad as phg
from pyhalgrad import filters

PHOTO = data.astronaut()[::8, ::9]
UNIT = PHOTO / np.float32(255)
GREY = PHOTO[..., 0]
HOLES = np.random.default_rng(0).random(PHOTO.shape) < 0.3


def stored(image, dtype=np.uint8):
    return np.rint(np.clip(image, 0, 1) * np.iinfo(dtype).max).astype(dtype)


def blurred(image, sigma):
    return ndimage.gaussian_filter(image, sigma, mode="nearest", axes=(0, 1))


def gained(image, gain):
    return image * gain


def fitted_gain(model, inputs, target, **options):
    result = phg.fit(model, inputs, target, {"gain": 1.0}, **options)
    assert result.converged and not result.undetermined
    return result.params["gain"]


def integer_gain(output, **options):
    image, gain = hl.ImageParam(hl.UInt(8), 2, "image"), hl.Param(hl.Float(32), "gain", 1.0)
    x, y = hl.vars("x y")
    result = hl.Func("result")
    result[x, y] = hl.cast(output, image[x, y] * gain)
    return phg.operator(result, inputs=[image, gain], **options)


@pytest.mark.parametrize("source", [np.uint8, np.uint16, ">u2", np.float32])
@pytest.mark.parametrize("goal", [np.uint8, np.uint16, np.float32])
def test_a_python_model_sees_inputs_and_targets_on_one_scale(source, goal):
    inputs = UNIT if source is np.float32 else stored(UNIT, np.dtype(source))
    target = 0.8 * UNIT if goal is np.float32 else stored(0.8 * UNIT, goal)
    assert fitted_gain(gained, inputs, target) == pytest.approx(0.8, abs=1e-3)


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
def test_a_frameworks_integer_images_are_scaled_and_their_clipping_is_allowed_for(library):
    xp = pytest.importorskip(library)
    inputs, target = xp.asarray(PHOTO.copy()), xp.asarray(stored(1.6 * UNIT))
    assert fitted_gain(gained, inputs, target) == pytest.approx(1.6, abs=2e-3)


def test_fixed_images_and_each_example_of_a_dataset_are_scaled_too(tmp_path):
    phg.imwrite(tmp_path / "a.png", PHOTO)
    inputs = [UNIT, PHOTO, stored(UNIT, np.uint16), tmp_path / "a.png"]
    target = stored(1.6 * UNIT)
    assert fitted_gain(gained, inputs, [target] * 4) == pytest.approx(1.6, abs=2e-3)
    assert fitted_gain(gained, (), target, fixed={"image": PHOTO}) == pytest.approx(1.6, abs=2e-3)


@pytest.mark.parametrize(
    "model",
    [
        lambda image, gain: image / 255 * gain,
        lambda image, gain: image.astype(np.float32) * gain * (1 / 255),
        lambda image, gain: ((image - 127.5) / 127.5 + 1) / 2 * gain,
    ],
)
def test_a_model_that_scales_its_own_input_gets_it_unchanged(model):
    assert fitted_gain(model, PHOTO, stored(0.4 * UNIT)) == pytest.approx(0.4, abs=1e-3)


def test_a_model_written_in_raw_units_gets_them():
    found = fitted_gain(lambda image, gain: (255 - image) * gain, PHOTO, (255 - PHOTO) * 0.6)
    assert found == pytest.approx(0.6)


def test_labels_stay_integers_beside_an_image_that_is_scaled():
    def model(image, labels, gain):
        return np.where(labels == 2, gain * image, image)

    labels = PHOTO[::-1] % 3
    target = stored(model(UNIT, labels, 0.5))
    assert fitted_gain(model, (PHOTO, labels), target) == pytest.approx(0.5, abs=1e-3)


def test_a_mask_of_zeros_and_ones_is_not_scaled():
    mask, target = HOLES.astype(np.uint8), stored(0.5 * UNIT * HOLES)
    found = fitted_gain(lambda image, mask, gain: image * mask * gain, (PHOTO, mask), target)
    assert found == pytest.approx(0.5, abs=1e-3)


def test_a_relaxed_operator_keeps_raw_units_for_arrays_and_files_of_any_depth(tmp_path):
    model, target = integer_gain(hl.UInt(8), relax=True), GREY / 255 * 1.5
    assert fitted_gain(model, GREY, stored(target)) == pytest.approx(1.5, abs=2e-3)
    phg.imwrite(tmp_path / "a.png", GREY, dtype=np.uint16)
    phg.imwrite(tmp_path / "b.png", target, dtype=np.uint16)
    assert fitted_gain(model, tmp_path / "a.png", tmp_path / "b.png") == pytest.approx(1.5, 2e-3)

    def wrapped(image, gain):
        return model(image, gain) / 255

    assert fitted_gain(wrapped, GREY, stored(target)) == pytest.approx(1.5, abs=2e-3)


@pytest.mark.parametrize(
    "problem",
    [
        lambda: (gained, PHOTO, 0.8 * PHOTO),
        lambda: (gained, PHOTO, PHOTO.astype(int)),
        lambda: (gained, PHOTO.astype(np.float32), PHOTO),
        lambda: (lambda image, gain: gain * blurred(image, 1), PHOTO, UNIT),
        lambda: (lambda gain: PHOTO * gain, (), PHOTO),
        lambda: (integer_gain(hl.Float(32)), GREY, GREY),
        lambda: (integer_gain(hl.UInt(8), relax=True), GREY, GREY / 255),
        lambda: (integer_gain(hl.UInt(8), relax=True), GREY / np.float32(255), GREY),
    ],
)
@pytest.mark.parametrize("loss", ["mse", lambda a, b: np.sum((a - b) ** 2)])
def test_sides_on_different_scales_are_refused(problem, loss):
    with pytest.raises(ValueError, match="different scales"):
        phg.fit(*problem(), {"gain": 1.0}, loss=loss)


def test_a_far_start_or_a_bright_input_is_not_taken_for_another_scale():
    target = stored(0.8 * UNIT)
    for start in (1e-3, 300):
        result = phg.fit(gained, PHOTO, target, {"gain": start})
        assert result.params["gain"] == pytest.approx(0.8, abs=1e-3)
    bright = np.where(UNIT == 1, 100, UNIT).astype(np.float32)
    assert fitted_gain(gained, bright, stored(0.8 * bright)) == pytest.approx(0.8, abs=1e-3)


def test_a_model_that_cannot_be_traced_gets_its_integers_unchanged():
    table = np.linspace(0, 1, 256, dtype=np.float32)
    found = fitted_gain(lambda image, gain: gain * table[image], PHOTO, stored(0.4 * UNIT))
    assert found == pytest.approx(0.4, abs=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        *({"method": method} for method in ("lbfgs", "lm", "adam", "sgd")),
        *({"loss": loss} for loss in ("l1", "ssim", "huber", "cauchy")),
        {"loss": lambda a, b: np.sum((a - b) ** 2)},
    ],
)
def test_a_clipped_target_does_not_hold_the_fit_back(options):
    def contrast(image, gain):
        return (image - 0.5) * gain + 0.5

    target = stored(contrast(UNIT, 1.9))
    assert min(np.mean(target == 0), np.mean(target == 255)) > 0.1
    assert fitted_gain(contrast, UNIT, target, **options) == pytest.approx(1.9, abs=5e-3)


def test_clipping_can_be_stated_or_denied():
    target = np.minimum(1.6 * UNIT, 0.75)
    assert fitted_gain(gained, UNIT, target, clipped=(None, 0.75)) == pytest.approx(1.6, abs=1e-4)
    for goal, options in ((target, {}), (stored(1.6 * UNIT), {"clipped": False})):
        real = goal / 255 if options else goal
        literal = np.sum(UNIT * real, dtype=float) / np.sum(UNIT * UNIT, dtype=float)
        assert fitted_gain(gained, UNIT, goal, **options) == pytest.approx(literal, abs=1e-4)
    with pytest.raises(ValueError, match="'clipped' must be"):
        fitted_gain(gained, UNIT, target, clipped=(1, 0))


@pytest.mark.parametrize("options", [{}, {"method": "lm"}, {"loss": "l1"}, {"loss": "ssim"}])
@pytest.mark.parametrize("filler", [-9999, np.nan])
def test_a_targets_masked_samples_are_left_out(options, filler):
    target = np.ma.array(np.where(HOLES, filler, 0.8 * UNIT), mask=HOLES)
    assert fitted_gain(gained, UNIT, target, **options) == pytest.approx(0.8, abs=1e-3)


def test_the_loss_is_the_mean_over_the_samples_that_count():
    target = np.ma.array(UNIT[::-1], mask=HOLES)
    result = phg.fit(gained, np.where(HOLES, np.nan, UNIT), target, {"gain": 1.0})
    assert result.loss == pytest.approx(((UNIT * result.params["gain"] - target) ** 2).mean(), 1e-5)


def test_a_files_transparent_pixels_are_left_out(tmp_path):
    opaque = ~HOLES[..., :1]
    phg.imwrite(tmp_path / "b.png", np.dstack([0.8 * UNIT * opaque, opaque]))
    assert fitted_gain(gained, UNIT, tmp_path / "b.png") == pytest.approx(0.8, abs=1e-3)


def test_a_mask_that_cannot_be_honoured_is_refused():
    masked = np.ma.array(UNIT, mask=HOLES)
    for change in (
        {"inputs": masked},
        {"inputs": [masked], "target": [UNIT]},
        {"inputs": (), "fixed": {"image": masked}},
        {"init": {"gain": masked}},
        {"init": {"gain": UNIT}, "bounds": {"gain": (None, masked)}},
        {"target": masked, "loss": lambda a, b: np.mean(a - b)},
    ):
        with pytest.raises(TypeError, match="masked"):
            phg.fit(
                **{"model": gained, "inputs": UNIT, "target": UNIT, "init": {"gain": 1}} | change
            )
    with pytest.raises(ValueError, match="every sample"):
        fitted_gain(gained, UNIT, np.ma.array(UNIT, mask=True))
    with pytest.raises(TypeError, match="masked"):
        phg.least_squares(lambda x, y: x - y, {"x": 0.0}, fixed={"y": masked})


def smoothed(solver, weight, noisy):
    if solver == "least_squares":
        return phg.least_squares(lambda u: (u - noisy, weight * np.diff(u)), {"u": noisy})
    return phg.fit(lambda u: weight * u, (), noisy, {"u": noisy}, method=solver, steps=5)


@pytest.mark.parametrize("solver", ["least_squares", "lbfgs", "adam"])
def test_a_result_carries_no_gradient_of_what_the_model_closes_over(solver):
    torch = pytest.importorskip("torch")
    weight, noisy = torch.tensor(2.5, requires_grad=True), torch.tensor(UNIT[0, :40, 0])
    assert not smoothed(solver, weight, noisy).params["u"].requires_grad
    with torch.autograd.forward_ad.dual_level():
        dual = torch.autograd.forward_ad.make_dual(weight.detach(), torch.ones(()))
        found = smoothed(solver, dual, noisy).params["u"]
        assert torch.autograd.forward_ad.unpack_dual(found).tangent is None


@pytest.mark.parametrize("library", ["pyhalgrad", "jax", "torch.func"])
@pytest.mark.parametrize("role", ["closure", "target", "init", "fixed"])
def test_a_fit_under_a_transform_is_refused(library, role):
    transforms = pytest.importorskip(library)
    xp = pytest.importorskip({"pyhalgrad": "numpy", "jax": "jax.numpy"}.get(library, "torch"))
    row = xp.asarray(UNIT[0, :40, 0].copy())

    def total(x):
        given = {"closure": row, "target": row, "init": row, "fixed": row} | {role: x}

        def model(u, v):
            return given["closure"] * u * v

        init, fixed = {"u": given["init"]}, {"v": given["fixed"]}
        return phg.fit(model, (), given["target"], init, fixed=fixed).params["u"].sum() + x.sum()

    with pytest.raises(TypeError, match="has no derivative"):
        transforms.grad(total)(row + 1)


def test_a_filter_is_recovered_from_its_clipped_result():
    target = stored(UNIT + 1.5 * (UNIT - blurred(UNIT, 2)))
    result = phg.fit(filters.unsharp_mask, PHOTO, target, {"sigma": 1.0, "amount": 1.0})
    assert result.params == pytest.approx({"sigma": 2, "amount": 1.5}, abs=0.01)
