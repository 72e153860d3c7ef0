import tracemalloc

import numpy as np
import pytest
from scipy import optimize, sparse
from scipy.sparse.linalg import spsolve

import pyhalgrad as phg

T = np.linspace(0, 3, 60)
SPOILT = 0.5 + 2 * np.exp(-T) + np.random.default_rng(0).normal(0, 0.05, 60)
SPOILT[::7] += 3
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def rosenbrock(x):
    return 10 * (x[1:] - x[:-1] ** 2), 1 - x[:-1]


def exponential(x):
    return (x[0] + x[1] * np.exp(x[2] * T) - SPOILT,)


def linear(x, matrix, y):
    return matrix @ x - y


def assert_agrees_with_scipy(residuals, start, bounds=(-np.inf, np.inf), loss="squared"):
    expected = optimize.least_squares(
        lambda x: np.hstack(residuals(x)),
        start,
        bounds=bounds,
        loss=loss.replace("squared", "linear"),
        f_scale=0.1,
        **TIGHT,
    )
    result = phg.least_squares(
        residuals, {"x": start}, bounds={"x": bounds}, loss=loss, loss_scale=0.1
    )
    assert result.converged and result.history == sorted(result.history, reverse=True)
    assert result.params["x"] == pytest.approx(expected.x, rel=1e-5, abs=1e-6)
    assert result.loss == pytest.approx(expected.cost, rel=1e-9, abs=1e-15)


@pytest.mark.parametrize(
    ("start", "low"), [([-1.2, 1], -np.inf), ([2, 2], [-np.inf, 1.5]), (np.zeros(40), -np.inf)]
)
def test_rosenbrock_agrees_with_scipy(start, low):
    assert_agrees_with_scipy(rosenbrock, start, (low, np.inf))


@pytest.mark.parametrize("loss", ["squared", "huber", "cauchy"])
def test_a_curve_with_outliers_agrees_with_scipy(loss):
    assert_agrees_with_scipy(exponential, [1, 1, -0.5], loss=loss)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("residuals", "start"),
    [
        (lambda x: (x[0] - 1e6, x[1] - 2e-6, x[0] * x[1] - 2), [1, 1]),
        (lambda x: (1e4 * x[0] * x[1] - 1, np.exp(-x[0]) + np.exp(-x[1]) - 1.0001), [0, 1]),
        (lambda x: (1.5 - x[0] * (1 - x[1]), 2.25 - x[0] * (1 - x[1] ** 2)), [1, 0]),
    ],
)
def test_badly_scaled_problems_agree_with_scipy(residuals, start):
    assert_agrees_with_scipy(residuals, start)


@pytest.mark.parametrize("unknowns", [5, 25, 60])
@pytest.mark.parametrize("seed", range(3))
def test_bounded_linear_problems_agree_with_scipy(unknowns, seed):
    random = np.random.default_rng(seed)
    matrix = random.normal(size=(90, unknowns)) + seed * random.normal(size=(90, 1))
    y = 3 * random.normal(size=90)
    expected = optimize.lsq_linear(matrix, y, (-0.2, 0.3), method="bvls", tol=1e-14)
    result = phg.least_squares(
        linear,
        {"x": np.zeros(unknowns)},
        fixed={"matrix": matrix, "y": y},
        bounds={"x": (-0.2, 0.3)},
    )
    assert result.params["x"] == pytest.approx(expected.x, abs=1e-5)
    assert not result.undetermined


def test_the_preconditioner_evens_out_columns_of_very_different_sizes():
    random = np.random.default_rng(0)
    matrix, y = random.normal(size=(200, 60)) * np.geomspace(1e-3, 1e3, 60), random.normal(size=200)
    fixed = {"matrix": matrix, "y": y}
    result = phg.least_squares(linear, {"x": np.zeros(60)}, fixed=fixed, cg_steps=20, steps=30)
    assert result.params["x"] == pytest.approx(np.linalg.lstsq(matrix, y)[0], rel=1e-3)


@pytest.mark.parametrize("unknowns", [8, 50])
def test_a_rank_deficient_problem_converges_and_says_what_is_undetermined(unknowns):
    random = np.random.default_rng(0)
    matrix, y = random.normal(size=(200, unknowns)), random.normal(size=200)
    matrix[:, 1] = 0
    matrix[:, 4] = 3 * matrix[:, 2] - matrix[:, 3]
    result = phg.least_squares(linear, {"x": np.ones(unknowns)}, fixed={"matrix": matrix, "y": y})
    best = np.linalg.lstsq(matrix, y)[0]
    assert result.converged and result.loss == pytest.approx(np.sum((matrix @ best - y) ** 2) / 2)
    assert result.params["x"][1] == 1 and np.abs(result.params["x"]).max() < 3
    assert np.flatnonzero(result.undetermined["x"]).tolist() == [1, 2, 3, 4]
    assert f"4 of the {unknowns} elements of x" in result.message


def test_scalars_that_only_appear_as_a_product_are_undetermined():
    result = phg.least_squares(
        lambda a, b, c: a * b * T + c - (2 * T + 1), {"a": 1, "b": 1, "c": 0}
    )
    assert result.params["a"] * result.params["b"] == pytest.approx(2)
    assert result.undetermined == {"a": True, "b": True}


def test_each_term_can_have_its_own_loss():
    def terms(x):
        return {"data": x - SPOILT, "smooth": 2 * (x[1:] - x[:-1])}

    def cost(x):
        data, smooth = terms(x).values()
        return (
            np.sum(0.1 * np.hypot(0, data).clip(0.1) - 0.01 + np.minimum(data**2, 0.01) / 2)
            + smooth @ smooth / 2
        )

    result = phg.least_squares(terms, {"x": 0 * T}, loss={"data": "huber"}, loss_scale=0.1)
    expected = optimize.minimize(cost, 0 * T, method="BFGS")
    assert result.loss == pytest.approx(expected.fun, rel=1e-7)
    assert result.params["x"] == pytest.approx(expected.x, abs=1e-3)


def test_a_large_problem_matches_a_sparse_solve_in_memory_linear_in_its_size():
    noisy = np.random.default_rng(0).random(200_000, np.float32)
    differences = sparse.diags([-3.0, 3.0], [0, 1], (len(noisy) - 1, len(noisy)))
    expected = spsolve((sparse.eye(len(noisy)) + differences.T @ differences).tocsc(), noisy)

    def solve():
        return phg.least_squares(lambda x: (x - noisy, 3 * (x[1:] - x[:-1])), {"x": noisy})

    result = solve()
    assert result.converged and result.params["x"].dtype == np.float32
    assert np.abs(result.params["x"] - expected).max() < 1e-3
    tracemalloc.start()
    solve()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * noisy.nbytes


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"loss": "soft_l1"}, ValueError, "'loss' must be one of"),
        ({"loss": ("huber",)}, ValueError, "'loss' is given for the terms 0, but.*0, 1"),
        ({"loss_scale": {"data": 2}}, ValueError, "'loss_scale' is given for the terms data"),
        ({"loss_scale": 0}, ValueError, "'loss_scale' must be"),
        ({"cg_steps": 0}, ValueError, "'cg_steps' must be"),
        ({"init": {"y": 1}}, ValueError, "'init' names 'y'"),
        ({"residuals": lambda x: None}, TypeError, "'residuals' must return"),
        ({"residuals": lambda x: ()}, TypeError, "'residuals' must return"),
    ],
)
def test_a_bad_argument_is_named(change, error, text):
    with pytest.raises(error, match=text):
        phg.least_squares(**{"residuals": rosenbrock, "init": {"x": [0, 0]}} | change)
