"""A fit says "converged" only at a minimum, and names what the data leaves open."""

import numpy as np
import pytest
from scipy import ndimage, optimize
from skimage import data

import pyhalgrad as phg
from pyhalgrad import filters

METHODS = ["lbfgs", "lm", "adam", "sgd"]
PHOTO = data.astronaut()[::8, ::9] / np.float32(255)
T = np.linspace(0, 1, 50)
NOISE = np.random.default_rng(0).normal(0, 0.05, T.shape)


def decay(t, a, k):
    return a * np.exp(-k * t)


def linear(matrix, x):
    return matrix @ x


@pytest.mark.parametrize(
    ("method", "start", "sigma"),
    [(method, start, 2) for method in METHODS for start in (0.15, 1e-3)]
    + [(method, *case) for method in ("lbfgs", "lm") for case in ((0.1, 0.3), (1e-6, 0.4))],
)
def test_a_kernel_too_narrow_to_have_a_slope_is_widened(method, start, sigma):
    target = ndimage.gaussian_filter(PHOTO, sigma, mode="nearest", axes=(0, 1))
    result = phg.fit(filters.gaussian_blur, PHOTO, target, {"sigma": start}, method=method)
    assert result.params["sigma"] == pytest.approx(sigma, abs=5e-3)
    assert result.converged and not result.undetermined


@pytest.mark.parametrize("method", ["lbfgs", "lm"])
@pytest.mark.parametrize(
    ("model", "init", "target"),
    [
        (decay, {"a": 2, "k": 1e5}, 2 * np.exp(-3 * T)),  # A plateau.
        (lambda t, a: t * np.maximum(a, 0), {"a": -2}, T),
        (lambda t, a: t * a * a, {"a": 0}, T),  # A maximum.
        (lambda t, a: t * a**3, {"a": 0}, -T),  # An inflection.
        (lambda t, a, b: t * a * b, {"a": 0, "b": 0}, -T),  # Saddles.
        (lambda t, a, b, c: t * a * b * c, {"a": 0, "b": 0, "c": 0}, -T),
        (
            lambda t, j, k: np.exp(-j * t) + np.exp(-k * t),
            {"j": 2, "k": 2},
            np.exp(-T) + np.exp(-6 * T),
        ),
        (lambda t, u, v: u[:, None] * v, {"u": 0 * T, "v": 0 * T}, np.outer(T, 1 + T)),
    ],
)
def test_a_start_with_no_slope_is_not_taken_for_a_minimum(method, model, init, target):
    result = phg.fit(model, T, target, init, method=method)
    assert result.converged and result.loss < 1e-9


def test_a_plateau_with_no_end_in_reach_is_not_convergence():
    result = phg.fit(lambda t, at: np.exp(-((t - at) ** 2) / 1e-4), T + 1e4, T, {"at": 0})
    assert not result.converged and result.undetermined == {"at": True}


def test_a_blur_that_is_best_left_out_has_no_sigma():
    result = phg.fit(filters.gaussian_blur, PHOTO, 2 * PHOTO - 0.5, {"sigma": 0.05})
    assert result.undetermined == {"sigma": True}


def test_least_squares_leaves_a_saddle_on_a_bound():
    bounds = {"a": (0, None), "b": (0, None)}
    result = phg.least_squares(lambda a, b: a * b * T - T, {"a": 0, "b": 0}, bounds=bounds)
    assert result.converged and result.loss < 1e-12


@pytest.mark.parametrize("method", ["adam", "sgd"])
def test_a_rate_too_small_to_move_is_not_convergence(method):
    result = phg.fit(decay, T, T, {"a": 1, "k": 1}, method=method, learning_rate=1e-17)
    assert not result.converged and "not a minimum" in result.message


@pytest.mark.parametrize("seed", range(5))
def test_l1_does_not_stall_on_a_crease(seed):
    random = np.random.default_rng(seed)
    matrix = random.normal(size=(12, 3)) + 3 * random.normal(size=(12, 1))
    y = matrix @ [1, 2, 3] + random.normal(size=12)
    best = optimize.linprog(
        [0] * 3 + [1 / 12] * 12,
        np.block([[matrix, -np.eye(12)], [-matrix, -np.eye(12)]]),
        [*y, *-y],
        bounds=(None, None),
    )
    result = phg.fit(linear, matrix, y, {"x": np.zeros(3)}, loss="l1")
    assert result.converged and result.loss == pytest.approx(best.fun, rel=2e-3)


def test_a_minimum_on_a_bound_is_named():
    result = phg.fit(decay, T, 2 * np.exp(-3 * T), {"a": 1, "k": 1}, bounds={"k": (0, 2)})
    assert result.converged and "with k on a bound" in result.message and not result.undetermined


@pytest.mark.parametrize("options", [{}, {"method": "adam"}, {"loss": "l1"}, {"loss": "cauchy"}])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_factors_of_a_product_are_undetermined_by_any_method_and_loss(options, dtype):
    t, y = T.astype(dtype), (2 * T + 1 + NOISE).astype(dtype)
    init = {"a": 1, "b": 3, "c": 0}
    result = phg.fit(lambda t, a, b, c: a * b * t + c, t, y, init, steps=3000, **options)
    assert result.converged and result.undetermined == {"a": True, "b": True}


@pytest.mark.parametrize("unknowns", [8, 50])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_default_method_finds_just_the_unknowns_in_the_null_space(unknowns, dtype):
    random = np.random.default_rng(0)
    matrix, y = (random.normal(size=shape).astype(dtype) for shape in ((200, unknowns), 200))
    init = {"x": np.ones(unknowns, dtype)}
    assert not phg.fit(linear, matrix, y, init).undetermined
    matrix[:, 1] = 0
    matrix[:, 4] = 3 * matrix[:, 2] - matrix[:, 3]
    assert np.flatnonzero(phg.fit(linear, matrix, y, init).undetermined["x"]).tolist() == [
        1,
        2,
        3,
        4,
    ]


def test_a_kernel_and_a_gain_share_their_scale():
    def model(image, kernel, gain):
        return filters.convolve(image, kernel) * gain

    init = {"kernel": np.full((7, 7), 1 / 49, np.float32), "gain": 1.0}
    result = phg.fit(model, PHOTO, filters.gaussian_blur(PHOTO, 1.0), init, tolerance=1e-4)
    assert result.undetermined["gain"] and result.undetermined["kernel"][3, 3]


def test_an_ill_conditioned_problem_is_solved_and_not_called_undetermined():
    matrix = T[:, None] ** np.arange(6)
    result = phg.fit(linear, matrix, NOISE, {"x": np.zeros(6)})
    assert result.converged and not result.undetermined
    assert result.params["x"] == pytest.approx(np.linalg.lstsq(matrix, NOISE)[0], abs=1e-3)


def test_a_penalty_determines_what_it_depends_on():
    def model(t, a, b, c, d):
        return a * b * t + c + d

    init = dict.fromkeys("abcd", 1.0)
    result = phg.fit(model, T, 2 * T + NOISE, init, penalty=lambda a, **_: (a - 3) ** 2)
    assert result.undetermined == {"c": True, "d": True}


def test_knots_that_no_pixel_reaches_are_undetermined():
    dark = 0.45 * PHOTO
    result = phg.fit(
        filters.tone_curve, dark, dark**0.8, {"curve": np.linspace(0, 1, 5, dtype="f")}
    )
    assert result.undetermined["curve"].tolist() == [False, False, False, True, True]


def test_a_target_that_is_all_white_only_bounds_a_gain():
    white = np.full(50, 255, np.uint8)
    result = phg.fit(lambda t, gain: t * gain, 0.5 + T, white, {"gain": 1})
    assert result.params["gain"] >= 2 - 1e-4 and result.undetermined == {"gain": True}
