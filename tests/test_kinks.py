"""The stated slopes at ties, poles and branches not taken."""

import halide as hl
import numpy as np
import pytest
from pipelines import define, either, pointwise, slopes, x  # noqa: F401

import pyhalgrad as phg

NAN = np.nan
# A formula in Halide and in NumPy, its arguments, and each one's slopes.
KINKS = {
    "max": (
        lambda a, b: hl.max(a, b),
        np.maximum,
        [[1, 1, 3], [1, 2, 2]],
        [[0.5, 0, 1], [0.5, 1, 0]],
    ),
    "min": (
        lambda a, b: hl.min(a, b),
        np.minimum,
        [[1, 1, 3], [1, 2, 2]],
        [[0.5, 1, 0], [0.5, 0, 1]],
    ),
    "clamp": (
        lambda a: hl.clamp(a, 0, 1),
        lambda a: np.clip(a, 0, 1),
        [[0, 1, 2]],
        [[0.5, 0.5, 0]],
    ),
    "floor": (lambda a: a - hl.floor(a), lambda a: a % 1, [[0, 1, -1.5]], [[1, 1, 1]]),
    "abs": (lambda a: hl.abs(a), np.abs, [[0, -2, 2]], [[0, -1, 1]]),
    "sqrt": (lambda a: hl.sqrt(a), np.sqrt, [[0, 4, 1]], [[0, 0.25, 0.5]]),
    "pow": (lambda a, b: hl.pow(a, b), np.power, [[0, 0, 0], [0.5, 1, 2]], [[0, 1, 0], [0, 0, 0]]),
    "hypot": (
        lambda a, b: hl.hypot(a, b),
        np.hypot,
        [[0, 3, 0], [0, 4, 1]],
        [[0, 0.6, 0], [0, 0.8, 1]],
    ),
    "atan2": (
        lambda a, b: hl.atan2(a, b),
        np.arctan2,
        [[0, 1, 0], [0, 0, 2]],
        [[0, 0, 0.5], [0, -1, 0]],
    ),
    "asin": (lambda a: hl.asin(a), np.arcsin, [[1, -1, 0]], [[0, 0, 1]]),
    "sigmoid": (
        lambda a: 1 / (1 + hl.exp(-a)),
        lambda a: 1 / (1 + np.exp(-a)),
        [[-200, 200, 0]],
        [[0, 0, 0.25]],
    ),
}
# These hold NaN or infinity in a branch not taken: the arguments, slopes and second derivatives.
DEAD = {
    "root": (
        lambda m, a: m.select(a > 0, m.sqrt(a), 0.0),
        [-1, 0, 4],
        [0, 0, 0.25],
        [0, 0, -1 / 32],
    ),
    "entropy": (lambda m, a: m.select(a > 0, a * m.log(a), a), [-1, 0, 1], [1, 1, 1], [0, 0, 1]),
    "sinc": (lambda m, a: m.select(a == 0, 1.0, a * a * a / a), [0, 2, -1], [0, 4, -2], [0, 2, 2]),
    "softplus": (
        lambda m, a: m.select(a < 20, m.log(1 + m.exp(a)), a),
        [200, 0, 1e30],
        [1, 0.5, 1],
        [0, 0.25, 0],
    ),
    "nan_input": (
        lambda m, a: m.select(m.is_nan(a), 0.0, a * m.exp(a)),
        [NAN, 0, NAN],
        [0, 1, 0],
        [0, 2, 0],
    ),
    "losing_max": (lambda m, a: m.max(-1 / (a * a), -4.0), [0, 1, 0.25], [0, 2, 0], [0, -6, 0]),
}


class InNumpy:
    select, sqrt, log, exp, is_nan, max = np.where, np.sqrt, np.log, np.exp, np.isnan, np.maximum


def derivatives_of(f, point):
    """The gradient, and the Hessian's diagonal by each pairing of the two modes."""
    ones = np.ones_like(point)

    def forward(a):
        return phg.jvp(f, (a,), (ones,))[1]

    def reverse(a):
        return phg.vjp(f, a)[1](ones)[0]

    second = [phg.jvp(g, (point,), (ones,))[1] for g in (forward, reverse)]
    second += [phg.vjp(g, point)[1](ones)[0] for g in (forward, reverse)]
    return (forward(point), reverse(point)), tuple(second)


@pytest.mark.usefixtures("either")
@pytest.mark.parametrize("name", KINKS)
def test_slopes_at_kinks(name):
    in_halide, in_numpy, args, wanted = KINKS[name]
    for f in (pointwise(in_halide), in_numpy):
        np.testing.assert_allclose(slopes(f, *args), wanted, atol=1e-6)


@pytest.mark.usefixtures("either")
@pytest.mark.parametrize("name", DEAD)
def test_a_branch_not_taken_adds_nothing_at_any_order(name):
    formula, point, first, second = DEAD[name]
    for f in (pointwise(lambda a: formula(hl, a)), lambda a: formula(InNumpy, a)):
        found = phg.jit(derivatives_of)(f, np.float32(point))
        np.testing.assert_allclose(found[0], [first] * 2, atol=1e-6)
        np.testing.assert_allclose(found[1], [second] * 4, atol=1e-6)


def test_fast_maths_keeps_dead_branches_out_of_vectorised_code():
    names = [name for name in DEAD if name != "nan_input"]
    operators = {
        n: (lambda formula: pointwise(lambda a: formula(hl, a)))(DEAD[n][0]) for n in names
    }
    points = {name: np.tile(np.float32(DEAD[name][1]), 21) for name in names}
    found = phg.jit(lambda p: {n: derivatives_of(operators[n], p[n]) for n in names})(points)
    for name in names:
        for got, wanted in zip(found[name], DEAD[name][2:], strict=True):
            np.testing.assert_allclose(
                got, np.tile(wanted, (len(got), 21)), atol=1e-5, err_msg=name
            )


@pytest.mark.usefixtures("either")
def test_a_dead_branch_may_lie_in_other_funcs_and_operators():
    a, gain = hl.ImageParam(hl.Float(32), 1, "a"), hl.Param(hl.Float(32), "gain")
    r = hl.RDom([(0, 2)])
    roots = define(hl.pow(a[x], gain), x)
    pairs = phg.operator(define(hl.sum(roots[2 * x + r.x]), x), inputs=[a, gain], shape=2)

    def f(v, p):
        return np.sum(np.where(v[::2] > 0, pairs(v, p) ** 2, 0))

    point = np.float32([-1, -4, 1, 4]), 0.5
    d_image, d_gain = phg.grad(f, (0, 1))(*point)
    np.testing.assert_allclose(d_image, [0, 0, 3, 1.5], rtol=1e-5)
    assert d_gain == pytest.approx(12 * np.log(4), 1e-5)
    assert all(np.isfinite(h).all() for h in phg.hvp(f, point, (np.ones(4), 1.0)))


@pytest.mark.usefixtures("either")
def test_a_dead_branch_may_lie_in_a_scan():
    a, r = hl.ImageParam(hl.Float(32), 1, "a"), hl.RDom([(1, 3)])
    f = define(a[x], x)
    f[r.x] = hl.select(a[r.x] > 0, f[r.x - 1] * hl.sqrt(a[r.x]), f[r.x - 1])
    gradient = phg.grad(lambda v: phg.operator(f, inputs=[a])(v)[3])(np.float32([3, -1, 4, 0]))
    np.testing.assert_allclose(gradient, [2, 0, 0.75, 0])


def tied_reductions():
    a, r = hl.ImageParam(hl.Float(32), 1, "a"), hl.RDom([(0, 5)])
    running = define(hl.f32(-9), x)
    running[x] = hl.max(running[x], a[r.x] * 1.25)
    values = [hl.maximum(a[r.x]), -hl.minimum(-a[r.x]), hl.argmax(a[r.x])[1], running[x] / 1.25]
    return phg.operator(define(hl.mux(x, values), x), inputs=[a], shape=4)


def test_a_reduction_splits_its_slope_among_all_ties():
    point = np.float32([0.3, 0.1, 0.3, 0.2, 0.3])
    found = phg.jacobian(lambda v: (tied_reductions()(v), np.max(np.exp(v))))(point)
    np.testing.assert_allclose(found[0], [[1 / 3, 0, 1 / 3, 0, 1 / 3]] * 4, rtol=1e-6)
    np.testing.assert_allclose(found[1], found[0][0] * np.exp(0.3), rtol=1e-6)


@pytest.mark.usefixtures("either")
def test_a_product_with_zeros_has_the_right_slopes():
    a, r = hl.ImageParam(hl.Float(32), 1, "a"), hl.RDom([(0, 3)])
    product = phg.operator(define(hl.product(a[r.x]), x), inputs=[a], shape=1)
    gradient = phg.grad(lambda v: product(v)[0])
    np.testing.assert_array_equal(gradient(np.float32([2, 0, 3])), [0, 6, 0])
    np.testing.assert_array_equal(gradient(np.float32([0, 0, 3])), [0, 0, 0])


@pytest.mark.usefixtures("either")
def test_interpolation_at_a_node_takes_the_right_hand_slope():
    table, at = (hl.ImageParam(hl.Float(32), 1, name) for name in ("table", "at"))
    i = hl.clamp(hl.i32(hl.floor(at[x])), 0, 2)
    f = phg.operator(define(hl.lerp(table[i], table[i + 1], at[x] - i), x), inputs=[at, table])
    np.testing.assert_array_equal(
        slopes(lambda v: f(v, np.float32([0, 1, 3, 7])), [0, 1, 2]), [[1, 2, 4]]
    )
