"""jit, grad, vjp and the rest: their signatures, nesting, custom rules, and what they remember."""

import functools
import gc

import halide as hl
import numpy as np
import pytest
from pipelines import either, interpreter, pointwise, slopes  # noqa: F401

import pyhalgrad as phg
from pyhalgrad import filters
from pyhalgrad.tracing.graph import recording

RNG = np.random.default_rng(0)
V, U = RNG.uniform(0.2, 0.9, (2, 5))
IMAGE = RNG.uniform(0, 1, (9, 11, 3)).astype(np.float32)
BYTES = (IMAGE * 255).astype(np.uint8)
close = functools.partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-12)
front_end = pytest.mark.usefixtures("either")


def energy(v, u):
    return np.sum(np.sin(v) * u**2)


@front_end
def test_argnums_pick_the_gradients():
    close(phg.grad(energy)(V, U), np.cos(V) * U**2)
    close(phg.grad(energy, -1)(V, U), np.sin(V) * 2 * U)
    close(phg.grad(energy)(V, u=U), np.cos(V) * U**2)
    value, (d_u, d_v) = phg.value_and_grad(energy, argnums=(1, 0))(V, U)
    close([value, *d_u, *d_v], [energy(V, U), *(np.sin(V) * 2 * U), *(np.cos(V) * U**2)])


@front_end
def test_arguments_and_results_may_be_nested():
    def f(params):
        return energy(params["v"], params["rest"][0]) * params["rest"][1], {"v": params["v"] * 2}

    gradient, aux = phg.grad(f, has_aux=True)({"v": V, "rest": (U, 2.0)})
    close(gradient["v"], 2 * np.cos(V) * U**2)
    close(gradient["rest"][1], energy(V, U))
    close(aux["v"], 2 * V)


@front_end
def test_derivatives_nest_to_any_order():
    f = np.sin
    for order in range(1, 6):
        f = phg.grad(f) if order % 2 else phg.jit(phg.jacobian(f))
        assert f(0.3) == pytest.approx(np.sin(0.3 + order * np.pi / 2))


@front_end
def test_nested_derivatives_do_not_confuse_their_variables():
    assert phg.grad(lambda a: a * phg.grad(lambda b: a + b)(1.0))(1.0) == 1
    assert phg.grad(lambda a: a * phg.grad(lambda b: a * b)(a))(3.0) == 6
    assert phg.grad(lambda a: phg.jvp(lambda b: b * b, (3.0,), (a,))[1] * a)(2.0) == 24


@front_end
def test_one_array_passed_twice_has_two_gradients():
    close(phg.grad(energy, (0, 1))(V, V), [np.cos(V) * V**2, np.sin(V) * 2 * V])


@front_end
@pytest.mark.parametrize("rows", [2, 9])
def test_jacobians_have_the_output_axes_first(rows):
    matrix, point = RNG.normal(size=(rows, 1, 3)), RNG.normal(size=(2, 3))
    wanted = np.einsum("rk,ij,jk->rijk", matrix[:, 0], np.eye(2), 2 * point)
    close(phg.jacobian(lambda a: np.sum(matrix * a * a, -1))(point), wanted)


def test_hessian_blocks_and_products():
    blocks = phg.hessian(energy, (0, 1))(V, U)
    diagonals = [[-np.sin(V) * U**2, 2 * np.cos(V) * U], [2 * np.cos(V) * U, 2 * np.sin(V)]]
    close(blocks, [[np.diag(d) for d in row] for row in diagonals])
    close(phg.hvp(energy, (V, U), (U, V)), [a * U + b * V for a, b in diagonals])


@front_end
def test_jacobian_of_a_filter_is_its_matrix():
    image = np.float64(IMAGE[:4, :5, 0])
    matrix, d_sigma = phg.jacobian(filters.gaussian_blur, (0, 1))(image, 0.8)
    close(np.tensordot(matrix, image, 2), filters.gaussian_blur(image, 0.8))
    close(d_sigma, phg.jvp(functools.partial(filters.gaussian_blur, image), (0.8,), (1.0,))[1])


def test_a_jacobian_too_large_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"16,000,000,000,000 elements.*GB"):
        phg.jacobian(np.sin)(np.zeros((2000, 2000), np.float32))


@front_end
def test_constant_and_identity_functions():
    assert phg.value_and_grad(lambda a: 3.0)(1.0) == (3, 0)
    close(phg.grad(lambda a, b: b.sum())(V, U), 0 * V)
    close(phg.hessian(np.sum)(V), np.zeros((5, 5)))
    output, pullback = phg.vjp(lambda a: (a, a), V)
    assert output[0] is not V and not np.shares_memory(*output)
    close(pullback((U, V))[0], U + V)


@front_end
def test_types_follow_the_primals():
    assert phg.grad(np.sin)(1).dtype == phg.grad(np.sum)([1, 2]).dtype == np.float64
    assert phg.grad(np.sin)(np.float32(1)).dtype == np.float32
    value, gradients = phg.value_and_grad(lambda a, p: np.mean(a * p), (0, 1))(IMAGE, 2.0)
    assert [v.dtype for v in (value, *gradients)] == [np.float32, np.float32, np.float64]
    assert phg.grad(lambda a: np.mean(a * np.float64(2)))(IMAGE).dtype == np.float32
    assert phg.jvp(np.sin, (IMAGE,), (np.float64(IMAGE),))[1].dtype == np.float32


@front_end
@pytest.mark.parametrize("pixels", [BYTES, BYTES.astype(np.uint16) * 257], ids=["uint8", "uint16"])
def test_an_integer_image_has_the_gradient_of_its_value_in_the_unit_range(pixels):
    white, real = np.iinfo(pixels.dtype).max, BYTES / np.float32(255)

    def blurred(a):
        return np.sum(
            filters.gaussian_blur(
                np.concatenate([np.where(IMAGE > 0.5, a, 0), np.maximum(a, a[::-1])])[2:], 1.0
            )
            ** 2
        )

    gradient = phg.grad(blurred)(pixels)
    np.testing.assert_allclose(gradient, phg.grad(blurred)(real), rtol=1e-5, strict=True)
    close(phg.grad(lambda a: np.sum((a / white) ** 2))(pixels), 2 * real)


def test_closures_are_never_stale():
    scale, offset = V.copy(), [1.0]
    gradient = phg.grad(lambda a: np.sum(a * scale) * offset[0])
    close(gradient(U), V)
    scale *= 2
    offset[0] = 5.0
    close(gradient(U), 10 * V)


def test_new_values_sizes_and_equal_lambdas_share_one_program():
    with recording() as programs:
        for height, width, sigma in [(20, 30, 1.0), (480, 641, 6.5), (7, 7, 2), (2000, 5, 0.1)]:
            image = np.zeros((height, width, 3), np.float32)

            def loss(a, s, target=image + 1, weight=sigma / 2):
                soft = filters.gaussian_blur(a, s)
                return np.mean((soft - target) ** 2) + weight * np.mean(abs(a[1:] - a[:-1]))

            phg.value_and_grad(loss, (0, 1))(image, sigma)
    assert len(programs) == 4
    assert len(set(programs)) == 1


def test_a_pullback_outlives_changes_to_the_primals_and_the_output():
    primal, closed = V.copy(), U.copy()
    output, pullback = phg.vjp(lambda a: np.exp(a * closed) / np.sum(a), primal)
    [first] = pullback(U)
    kept = first.copy()
    primal[:], closed[:], output[:], first[:] = 9, 9, 9, 9
    phg.vjp(lambda a: np.exp(a * closed) / np.sum(a), primal)
    gc.collect()
    np.testing.assert_array_equal(pullback(U)[0], kept)
    close(kept, (U * U * np.exp(V * U) - np.vdot(U, np.exp(V * U)) / V.sum()) / V.sum())


@front_end
def test_a_pullback_can_be_differentiated():
    _, pullback = phg.vjp(np.sin, V)
    close(phg.grad(lambda ct: np.sum(pullback(ct)[0] ** 2))(U), 2 * U * np.cos(V) ** 2)


@front_end
def test_a_failed_trace_leaves_nothing_behind():
    with pytest.raises(ZeroDivisionError):
        phg.grad(lambda a: a * (1 // 0))(1.0)
    assert phg.grad(np.square)(2.0) == 4


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: phg.grad(np.sin)(V), TypeError, r"scalar, not shape \(5,\)"),
        (lambda: phg.grad(energy, 2)(V, U), ValueError, "argnums=2"),
        (lambda: phg.grad(energy, (0, 0))(V, U), ValueError, "distinct"),
        (lambda: phg.grad(energy, 1)(V, np.arange(5)), phg.NotDifferentiableError, "'u' is int64"),
        (lambda: phg.grad(energy)("V", U), TypeError, "'v' must be a real number"),
        (lambda: phg.grad(energy)(V + 0j, U), TypeError, "complex"),
        (lambda: phg.grad(lambda a: None)(V), TypeError, "scalar"),
        (lambda: phg.jvp(np.sin, V, V), TypeError, "tuples"),
        (lambda: phg.jvp(energy, (V, U), (V,)), ValueError, "tuple of 2"),
        (
            lambda: phg.jvp(energy, (V, U), (V, U[1:])),
            ValueError,
            r"tangent of 'u'.*\(5,\), not \(4,\)",
        ),
        (lambda: phg.vjp(np.sin, V)[1](V[1:]), ValueError, r"cotangent.*\(5,\), not \(4,\)"),
        (lambda: phg.vjp(lambda a: (a, a), V)[1](V), ValueError, "tuple of 2"),
        (lambda: phg.vjp(lambda a: a > 0, V), phg.NotDifferentiableError, "bool"),
    ],
)
@pytest.mark.usefixtures("interpreter")
def test_misuse_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@phg.custom_jvp
def straight_through(a):
    return hl.round(a) if isinstance(a, hl.Expr) else np.round(a)


straight_through.defjvp(lambda primals, tangents: (straight_through(*primals), tangents[0]))


def twice_as_steep(exp):
    """Its rule calls it again, and is wrong on purpose, so that its use shows at every order."""
    f = phg.custom_jvp(lambda a, b: exp(a) * b)
    f.defjvp(lambda p, t: (f(*p), 2 * f(*p) * t[0] + exp(p[0]) * t[1]))
    return f


ON_BOTH = {"arrays": lambda f: f, "exprs": lambda f: pointwise(f, hl.Float(64))}


@front_end
@pytest.mark.parametrize("wrap", ON_BOTH.values(), ids=ON_BOTH)
def test_stop_gradient_and_straight_through(wrap):
    close(slopes(wrap(lambda a: a * phg.stop_gradient(a * a)), V), [V * V])
    close(slopes(wrap(lambda a: straight_through(a * 4) ** 2), V), [8 * np.round(V * 4)])
    stopped = wrap(lambda a: a * a * phg.stop_gradient(a))
    close(phg.hessian(lambda a: np.sum(stopped(a)))(V), np.diag(2 * V))


@front_end
@pytest.mark.parametrize("kind", ON_BOTH)
def test_a_custom_rule_serves_both_modes_and_higher_orders(kind):
    rule = twice_as_steep(np.exp if kind == "arrays" else hl.exp)
    f = ON_BOTH[kind](lambda a, b: rule(a, b))
    close(slopes(f, V, U), [2 * np.exp(V) * U, np.exp(V)])
    first = phg.grad(lambda a: np.sum(f(a, U)))
    close(phg.jacobian(first)(V), np.diag(4 * np.exp(V) * U))
    close(phg.grad(lambda a: phg.grad(lambda b: first(b).sum())(a).sum())(V), 8 * np.exp(V) * U)


@front_end
@pytest.mark.parametrize("wrap", ON_BOTH.values(), ids=ON_BOTH)
def test_a_custom_function_keeps_its_slope_in_what_it_closes_over(wrap):
    def formula(a, b):
        f = phg.custom_jvp(lambda v: v * b)
        f.defjvp(lambda p, t: (f(*p), 3 * t[0]))
        return f(a)

    close(slopes(wrap(formula), V, U), [3 + 0 * V, V])


@front_end
def test_a_custom_rule_may_move_elements_and_call_operators():
    sharp = phg.custom_jvp(lambda a, s: a * s)
    sharp.defjvp(lambda p, t: (sharp(*p), filters.gaussian_blur(t[0][::-1], p[1]) + t[1]))
    d_image, d_sigma = phg.vjp(sharp, IMAGE, 1.5)[1](IMAGE)
    wanted = phg.vjp(lambda a: filters.gaussian_blur(a[::-1], 1.5), IMAGE)[1](IMAGE)[0]
    np.testing.assert_allclose(d_image, wanted, rtol=1e-5)
    assert d_sigma == pytest.approx(IMAGE.sum(), 1e-5)


@front_end
def test_a_custom_function_takes_keywords_and_fixed_arguments():
    @functools.partial(phg.custom_jvp, nondiff_argnums=(0,))
    def scaled(how, a, gain=2.0):
        return {"up": a * gain, "down": a / gain}[how]

    scaled.defjvp(lambda how, p, t: (scaled(how, *p), t[0] * len(how) * p[1]))
    assert scaled("up", 3.0) == 6
    assert phg.value_and_grad(lambda a: scaled("down", a=a))(3.0) == (1.5, 8)


@front_end
def test_a_missing_or_nonlinear_rule_is_refused():
    f = phg.custom_jvp(lambda a: a)
    with pytest.raises(TypeError, match="defjvp"):
        phg.grad(f)(1.0)
    f.defjvp(lambda p, t: (p[0], t[0] * t[0]))
    with pytest.raises(phg.NotDifferentiableError, match="not linear"):
        phg.grad(f)(1.0)


@front_end
def test_a_rule_may_select_among_tangents():
    relu = phg.custom_jvp(lambda a: np.maximum(a, 0))
    relu.defjvp(lambda p, t: (relu(*p), np.where(p[0] > 0, t[0], 0.25 * t[0])))
    close(slopes(relu, [-1, 0, 1]), [[0.25, 0.25, 1]])


@pytest.mark.usefixtures("interpreter")
def test_only_the_derivatives_asked_for_are_planned():
    def loss(image, sigma):
        return np.mean(filters.gaussian_blur(image, sigma) ** 2)

    of_sigma, of_both = (phg.explain(phg.grad(loss, n), IMAGE, 1.0) for n in (1, (0, 1)))
    assert "memory" in of_sigma
    assert of_sigma.count("stage") < of_both.count("stage")


def test_a_custom_rule_keeps_cross_terms_with_what_it_closes_over():
    def f(x, scale):
        @phg.custom_jvp
        def wave(x):
            return scale * np.sin(x)

        wave.defjvp(lambda p, t: (wave(*p), scale * np.cos(p[0]) * t[0]))
        return wave(x)

    (_, mixed), (other_way, _) = phg.hessian(f, (0, 1))(0.3, 2.0)
    assert (mixed, other_way) == pytest.approx((np.cos(0.3), np.cos(0.3)))
