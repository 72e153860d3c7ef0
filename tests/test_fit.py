"""`fit` on one pair. Most tests share one small model, because each new one is compiled."""

import halide as hl
import numpy as np
import pytest
from scipy import ndimage, optimize
from skimage import data

import pyhalgrad as phg
from pyhalgrad import filters

METHODS = ["lbfgs", "adam", "sgd", "lm"]
PHOTO = data.astronaut()[::8, ::9]
REAL = PHOTO / 255
T = np.linspace(0, 1, 50)
Y = 2 * np.exp(-3 * T)
NOISY = Y + np.random.default_rng(0).normal(0, 0.05, T.shape)
START = {"a": 1.0, "k": 1.0}


def decay(t, a, k):
    return a * np.exp(-k * t)


def blurred(sigma):
    return ndimage.gaussian_filter(REAL, (sigma, sigma, 0), mode="nearest")


def bilateral_grid(image, sigma_r, cell=8):
    """Splat, blur and slice, with SciPy."""
    lead = 2 * cell + cell // 2
    cells = [(n - 1) // cell + 6 for n in image.shape[:2]]
    margins = [(lead, m * cell - lead - n) for m, n in zip(cells, image.shape, strict=False)]
    wide = np.pad(image, [*margins, (0, 0)], "edge")
    values = np.dstack([wide, np.ones(wide.shape[:2])])
    luma = np.array([0.299, 0.587, 0.114]) / sigma_r
    levels = np.arange(-2, int(1 / sigma_r) + 4)[:, None, None]
    splat = np.maximum(1 - np.abs(wide @ luma - levels), 0)[..., None] * values
    grid = splat.reshape(-1, cells[0], cell, cells[1], cell, 4).sum((2, 4))
    for axis in range(3):
        grid = ndimage.correlate1d(grid, [1, 4, 6, 4, 1], axis, mode="constant")
    at = [image @ luma + 2, *(np.indices(image.shape[:2]) / cell + 2)]
    sliced = np.dstack([ndimage.map_coordinates(grid[..., i], at, order=1) for i in range(4)])
    return sliced[..., :3] / sliced[..., 3:]


@pytest.mark.parametrize("method", METHODS)
def test_sigma_is_recovered_from_scipys_blur(method):
    result = phg.fit(filters.gaussian_blur, PHOTO, blurred(2.3), {"sigma": 1}, method=method)
    assert result.params == {"sigma": pytest.approx(2.3, abs=1e-3)}
    assert result.converged and not result.undetermined


@pytest.mark.parametrize("method", ["lbfgs", "lm"])
@pytest.mark.parametrize(("start", "sigma"), [(12, 0.4), (5, 0.3), (0.3, 5)])
def test_a_far_start_does_not_strand_sigma_where_the_blur_is_flat(method, start, sigma):
    result = phg.fit(filters.gaussian_blur, PHOTO, blurred(sigma), {"sigma": start}, method=method)
    assert result.params["sigma"] == pytest.approx(sigma, abs=1e-3)


@pytest.mark.parametrize("start", [0.08, 0.4])
def test_sigma_r_is_recovered_from_an_independent_bilateral_grid(start):
    result = phg.fit(filters.bilateral_grid, PHOTO, bilateral_grid(REAL, 0.17), {"sigma_r": start})
    assert result.params["sigma_r"] == pytest.approx(0.17, abs=1e-3)


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_an_integer_target_is_scaled_as_images_are(dtype):
    target = np.rint(blurred(1.5) * np.iinfo(dtype).max).astype(dtype)
    result = phg.fit(filters.gaussian_blur, PHOTO, target, {"sigma": 1})
    assert result.params["sigma"] == pytest.approx(1.5, abs=1e-2)


@pytest.mark.parametrize("loss", ["l1", "ssim", lambda a, b: np.sum(np.log1p((a - b) ** 2))])
def test_other_losses_find_the_same_sigma(loss):
    target = blurred(1.5).astype(np.float32)
    result = phg.fit(filters.gaussian_blur, PHOTO, target, {"sigma": 1}, loss=loss)
    assert result.params["sigma"] == pytest.approx(1.5, abs=1e-2)


@pytest.mark.parametrize(
    "model", [filters.gaussian_blur, lambda image, sigma: filters.gaussian_blur(image, sigma)]
)
def test_a_filters_parameter_keeps_to_its_valid_range(model):
    low = filters.gaussian_blur.parameters["sigma"].low
    image = REAL.astype(np.float32)
    result = phg.fit(model, image, image, {"sigma": 1}, method="sgd", learning_rate=1e6, steps=2)
    assert result.params["sigma"] == low


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("high", [np.inf, 2.0])
def test_the_minimum_is_scipys_and_every_step_keeps_to_the_bounds(method, high):
    expected, _ = optimize.curve_fit(decay, T, NOISY, [1, 1], bounds=(-np.inf, [np.inf, high]))
    seen = []
    result = phg.fit(
        decay,
        T,
        NOISY,
        START,
        bounds={"k": (None, high)},
        method=method,
        callback=lambda *step: seen.append(step),
    )
    assert list(result.params.values()) == pytest.approx(expected, abs=1e-4)
    assert result.loss == pytest.approx(np.mean((decay(T, **result.params) - NOISY) ** 2))
    assert [step for step, _, _ in seen] == list(range(len(result.history)))
    assert seen[0][1] == START and all(params["k"] <= high for _, params, _ in seen)
    assert result.history == pytest.approx(
        [np.mean((decay(T, **p) - NOISY) ** 2) for _, p, _ in seen]
    )


@pytest.mark.parametrize("method", ["lbfgs", "lm"])
@pytest.mark.parametrize(("y_unit", "t_unit"), [(1e6, 1e5), (1e-6, 1e-4), (1e-8, 1e3)])
def test_the_units_of_the_parameters_do_not_matter(method, y_unit, t_unit):
    result = phg.fit(decay, T * t_unit, Y * y_unit, {"a": 0, "k": 0}, method=method)
    assert result.params == pytest.approx({"a": 2 * y_unit, "k": 3 / t_unit}, rel=1e-5, abs=0)


@pytest.mark.parametrize("method", ["adam", "sgd"])
def test_a_given_learning_rate_takes_pytorchs_steps(method):
    torch = pytest.importorskip("torch")
    x = torch.ones(2, dtype=torch.float64, requires_grad=True)
    optimiser = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[method]([x], lr=0.02)
    for _ in range(15):
        optimiser.zero_grad()
        (x[0] * torch.exp(-x[1] * torch.tensor(T)) - torch.tensor(Y)).square().mean().backward()
        optimiser.step()
    for rate in (0.02, {"a": 0.02, "k": 0.02}, lambda step: 0.02):
        result = phg.fit(decay, T, Y, START, method=method, learning_rate=rate, steps=15)
        assert list(result.params.values()) == pytest.approx(x.tolist(), rel=1e-6)
        assert len(result.history) == 15 and not result.converged and "15 steps" in result.message


def test_parameters_come_back_in_the_order_given_which_changes_nothing_else():
    forward, backward = (phg.fit(decay, T, NOISY, init) for init in (START, {"k": 1.0, "a": 1.0}))
    assert list(backward.params) == ["k", "a"] and forward == backward


def test_a_tuple_is_unpacked_and_fixed_values_stay():
    assert phg.fit(decay, (T, 2.0), Y, {"k": 1}).params == pytest.approx({"k": 3})
    assert phg.fit(decay, T, Y, {"k": 1}, fixed={"a": 2.0}).params == pytest.approx({"k": 3})


def test_a_penalty_on_an_array_gives_ridge_regression():
    matrix = np.random.default_rng(1).normal(size=(50, 4))
    start = np.zeros(4)
    result = phg.fit(lambda m, w: m @ w, matrix, Y, {"w": start}, penalty=lambda w: np.sum(w * w))
    expected = np.linalg.solve(matrix.T @ matrix + 50 * np.eye(4), matrix.T @ Y)
    assert result.params["w"] == pytest.approx(expected, abs=1e-6) and not start.any()


@pytest.mark.parametrize("method", ["lbfgs", "lm"])
def test_a_robust_loss_is_scipys(method):
    spoilt = NOISY + 3 * (np.arange(50) % 7 == 0)
    expected = optimize.least_squares(
        lambda x: decay(T, *x) - spoilt, [1, 1], loss="huber", f_scale=0.05, ftol=1e-14
    )
    result = phg.fit(decay, T, spoilt, START, loss="huber", loss_scale=0.05, method=method)
    assert list(result.params.values()) == pytest.approx(expected.x, abs=1e-4)
    assert result.loss == pytest.approx(2 * expected.cost / 50)


@pytest.mark.parametrize("method", METHODS)
def test_a_parameter_without_effect_is_reported(method):
    result = phg.fit(decay, 0 * T, NOISY, START, method=method)
    assert result.params == pytest.approx({"a": NOISY.mean(), "k": 1}, abs=1e-4)
    assert result.undetermined == {"k": True} and "determine k" in result.message


def edge(t, a):
    return a * t + 1e-9 * np.sqrt(2 - a)


@pytest.mark.parametrize("method", METHODS)
def test_a_nan_loss_stops_the_fit_and_names_the_step_and_the_parameters(method):
    with pytest.warns(RuntimeWarning, match="NaN"):
        result = phg.fit(edge, T, 3 * T, {"a": 1.1}, method=method)
    assert f"step {len(result.history)}" in result.message and "a = 2" in result.message
    assert not result.converged and result.loss == min(result.history)
    assert 1.1 <= result.params["a"] <= 2


def test_a_trial_step_into_nan_is_only_shortened():
    for method in ("lbfgs", "lm"):
        result = phg.fit(lambda t, a: np.log(a) * t, T, -9 * T, {"a": 5.0}, method=method)
        assert result.converged and result.params["a"] == pytest.approx(np.exp(-9))


def test_a_step_that_a_filter_refuses_is_only_shortened():
    def model(image, shift):
        return filters.gaussian_blur(image, shift - 100)

    result = phg.fit(model, PHOTO, blurred(0.8), {"shift": 106})
    assert result.converged and result.params["shift"] == pytest.approx(100.8, abs=1e-3)
    with pytest.warns(RuntimeWarning, match="step 1: the model fails.*'sigma' must be"):
        result = phg.fit(model, PHOTO, blurred(0.8), {"shift": 106}, method="adam", learning_rate=9)
    assert result.params == {"shift": 106}


@pytest.mark.parametrize("method", METHODS)
def test_nan_in_the_data_stops_at_step_zero(method):
    with pytest.warns(RuntimeWarning, match="step 0: the loss is NaN at a = 1, k = 1"):
        result = phg.fit(decay, T, np.where(T > 0.5, np.nan, Y), START, method=method)
    assert result.params == START and np.isnan(result.loss) and not result.converged


def test_a_parameter_that_only_passes_through_rounding_is_refused():
    with pytest.raises(phg.NotDifferentiableError, match="cannot fit 'levels'"):
        phg.fit(lambda t, a, levels: a * np.floor(t * levels), T, Y, {"a": 1, "levels": 4})


def test_a_relaxed_integer_pipeline_is_fitted_in_its_raw_units():
    image, gain = hl.ImageParam(hl.UInt(16), 2, "image"), hl.Param(hl.Float(32), "gain", 1.0)
    x, y = hl.vars("x y")
    brighter = hl.Func("brighter")
    brighter[x, y] = hl.u16(image[x, y] * gain)
    model = phg.operator(brighter, inputs=[image, gain], relax=True)
    raw = PHOTO[..., 0].astype(np.uint16) * 100
    result = phg.fit(model, raw, (raw * 1.7).astype(np.uint16), {"gain": 1})
    assert result.params["gain"] == pytest.approx(1.7, abs=1e-3)


@pytest.mark.parametrize("method", ["lbfgs", "adam"])
def test_tensors_stay_tensors_outside_autograd(method):
    torch = pytest.importorskip("torch")
    matrix = torch.tensor(np.random.default_rng(1).normal(size=(50, 4)))
    start = torch.nn.Parameter(torch.zeros(4, dtype=torch.float64))
    result = phg.fit(lambda m, w: m @ w, matrix, torch.tensor(Y), {"w": start}, method=method)
    assert isinstance(result.params["w"], torch.Tensor) and not result.params["w"].requires_grad
    assert result.params["w"].numpy() == pytest.approx(np.linalg.lstsq(matrix, Y)[0], abs=1e-4)


def test_a_numpy_parameter_is_fitted_to_tensors():
    torch = pytest.importorskip("torch")
    matrix = np.random.default_rng(1).normal(size=(50, 4))
    result = phg.fit(lambda m, w: m @ w, torch.tensor(matrix), torch.tensor(Y), {"w": np.zeros(4)})
    assert isinstance(result.params["w"], np.ndarray)
    assert result.params["w"] == pytest.approx(np.linalg.lstsq(matrix, Y)[0], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
@pytest.mark.parametrize("method", ["lbfgs", "adam", "lm"])
def test_large_parameters_of_a_framework_are_bounded_and_resumed(tmp_path, library, method):
    xp = pytest.importorskip(library)
    goal, start = xp.asarray(Y.astype(np.float32)), xp.asarray(np.zeros(50, np.float32))
    options = {"bounds": {"x": (None, 2 * T)}, "method": method, "checkpoint": tmp_path / "fit.npz"}
    for steps in (1, 400):
        result = phg.fit(lambda x: 2 * x, (), goal, {"x": start}, steps=steps, **options)
    assert type(result.params["x"]) is type(start)
    assert np.asarray(result.params["x"]) == pytest.approx(np.minimum(Y / 2, 2 * T), abs=1e-3)


def test_the_callback_can_end_the_fit():
    def callback(step, params, loss):
        if step == 2:
            raise StopIteration

    result = phg.fit(decay, T, Y, START, callback=callback)
    assert len(result.history) == 3 and "callback" in result.message


def test_the_progress_bar_is_off_without_a_terminal_unless_asked_for(capsys):
    phg.fit(decay, T, Y, START)
    assert capsys.readouterr() == ("", "")
    phg.fit(decay, T, Y, START, progress=True)
    assert "loss=" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"model": "blur"}, TypeError, "'model' must be a function"),
        ({"init": {}}, ValueError, "'init' is empty"),
        ({"init": [1.0]}, TypeError, "'init' must be a dict"),
        ({"init": {"sgima": 1}}, ValueError, "'init' names 'sgima'.*sigma"),
        ({"init": {"radius": 1}}, ValueError, "'init' names 'radius'"),
        ({"init": {"sigma": np.nan}}, ValueError, r"init\['sigma'\] must be finite"),
        ({"init": {"sigma": "1"}}, TypeError, r"init\['sigma'\] must be a real"),
        ({"init": {"sigma": -1}}, ValueError, "sigma"),
        ({"fixed": {"sigma": 1}}, ValueError, "both 'init' and 'fixed'"),
        ({"fixed": {"size": 1}}, ValueError, "'fixed' names 'size'"),
        ({"bounds": {"alpha": (0, 1)}}, ValueError, "'bounds' names 'alpha'"),
        ({"bounds": {"sigma": 3}}, TypeError, "must be a pair"),
        ({"bounds": {"sigma": (3, 2)}}, ValueError, "low <= high"),
        ({"bounds": {"sigma": (np.nan, 2)}}, ValueError, "NaN"),
        ({"bounds": {"sigma": (2, 3)}}, ValueError, r"is 1, which is outside \[2, 3\]"),
        ({"bounds": {"sigma": ([0, 0], 3)}}, ValueError, "does not broadcast"),
        ({"target": PHOTO[:1]}, ValueError, r"'target' has shape \(1, 57, 3\)"),
        ({"target": (PHOTO, PHOTO)}, ValueError, "'target' has 2"),
        ({"target": None}, TypeError, "'target' must hold"),
        ({"loss": "l2"}, ValueError, "'loss' must be one of"),
        ({"loss": lambda a, b: a - b}, ValueError, "'loss' must return a scalar"),
        ({"loss": "l1", "method": "lm"}, ValueError, "method 'lm' needs 'loss'"),
        ({"method": "newton"}, ValueError, "'method' must be one of"),
        ({"steps": -1}, ValueError, "'steps' must be an integer"),
        ({"learning_rate": 0.1}, ValueError, "'learning_rate' needs method"),
        ({"learning_rate": 0, "method": "adam"}, ValueError, "'learning_rate' must be"),
        ({"learning_rate": {}, "method": "adam"}, ValueError, "no entry for sigma"),
        ({"batch_size": 0, "method": "adam"}, ValueError, "'batch_size' must be"),
        ({"client": 2}, TypeError, "'client' must be"),
    ],
)
def test_a_bad_argument_is_named(change, error, text):
    good = {"model": filters.gaussian_blur, "inputs": PHOTO, "target": PHOTO, "init": {"sigma": 1}}
    with pytest.raises(error, match=text):
        phg.fit(**good | change)
