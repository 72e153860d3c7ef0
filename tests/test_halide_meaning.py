"""Corners of the language, each of which has Halide's own meaning or is refused."""

import itertools

import halide as hl
import numpy as np
import pytest
from pipelines import define, either, pointwise, slopes, x, y  # noqa: F401

import pyhalgrad as phg
from pyhalgrad.frontend import approximations

F32 = hl.Float(32)
c = hl.Var("c")
front_end = pytest.mark.usefixtures("either")


def in_halide(f, inputs, shape, *arguments):
    output = np.empty(shape, np.float32)
    f.compile_to_callable(inputs)(*arguments, output)
    return output


@front_end
def test_an_input_starts_at_its_declared_origin():
    a, taps = hl.ImageParam(F32, 1, "a"), hl.ImageParam(F32, 1, "taps")
    taps.dim(0).set_min(-(taps.dim(0).extent() // 2))
    r = hl.RDom([(taps.dim(0).min(), taps.dim(0).extent())])
    f = define(hl.sum(taps[r.x] * hl.BoundaryConditions.constant_exterior(a, 0.0)[x + r.x]), x)
    signal, kernel = np.arange(9, dtype=np.float32), np.float32([1, 2, 3, 5, 8])
    output, pullback = phg.vjp(phg.operator(f, inputs=[a, taps]), signal, kernel)
    np.testing.assert_array_equal(output, np.correlate(signal, kernel, "same"))
    wanted = np.correlate(np.pad(signal, 2), np.ones(9), "valid")
    np.testing.assert_array_equal(pullback(np.ones(9, np.float32))[1], wanted)


@front_end
def test_an_output_starts_at_its_declared_origin():
    a = hl.ImageParam(F32, 1, "a")
    f = define(a[x - 1] + a[x + 1], x)
    f.output_buffer().dim(0).set_bounds(1, 3)
    got = phg.operator(f, inputs=[a])(np.float32([1, 2, 4, 8, 16]))
    np.testing.assert_array_equal(got, [5, 10, 20])


@front_end
def test_declared_extents_are_enforced():
    a, b, k = (hl.ImageParam(F32, 1, name) for name in "abk")
    b.dim(0).set_extent(a.dim(0).extent())
    k.dim(0).set_bounds(0, 2)
    op = phg.operator(define(a[x] * k[0] + b[x] * k[1], x), inputs=[a, b, k])
    np.testing.assert_array_equal(op(*np.ones((2, 5), "f4"), np.ones(2, "f4")), [2] * 5)
    with pytest.raises(ValueError, match=r"'b' is declared to have the extent 5 .* has 6"):
        op(np.ones(5, "f4"), np.ones(6, "f4"), np.ones(2, "f4"))
    with pytest.raises(ValueError, match="'k' must have extent 2"):
        op(*np.ones((2, 5), "f4"), np.ones(3, "f4"))


def checked_root():
    a, f = hl.ImageParam(F32, 3, "a"), hl.Func("root")
    pixel = a[x, y, c]
    f[x, y, c] = hl.require(pixel >= 0, hl.sqrt(pixel), hl.Expr('%s "negative":'), pixel)
    return phg.operator(f, inputs=[a], channel_axis=-1)


@pytest.mark.parametrize("shape", [(70, 300, 3), (3, 9, 11, 3)])
def test_a_require_on_pixels_raises_with_its_message(shape):
    op, image = checked_root(), np.full(shape, 4, np.float32)
    gradient = phg.grad(lambda a: np.sum(op(a)))
    assert (op(image) == 2).all() and (gradient(image) == 0.25).all()
    for bad in -0.5, np.nan:
        image.flat[-2] = bad
        for call in op, gradient:
            with pytest.raises(ValueError, match=f"'root' does not hold: %s \"negative\": {bad}$"):
                call(image)


@front_end
def test_a_require_in_an_update_holds_only_where_the_update_happens():
    a, limit, f = hl.ImageParam(F32, 1, "a"), hl.Param(F32, "limit"), hl.Func("total")
    r = hl.RDom([(0, a.width())])
    r.where(r.x % 2 == 0)
    f[()] = 0.0
    f[()] += hl.require(a[r.x] < limit, a[r.x], hl.Expr("at"), r.x)
    op = phg.operator(f, inputs=[a, limit])
    assert op(np.float32([1, 9, 2, 9]), 3.0) == 3
    with pytest.raises(ValueError, match=r"at 2$"):
        op(np.float32([1, 9, 4, 9]), 3.0)


@front_end
def test_a_require_on_a_parameter_shows_its_message():
    a, n = hl.ImageParam(F32, 1, "a"), hl.Param(hl.Int(32), "n")
    f = define(a[hl.require(n > 0, x // n, hl.Expr("n is"), n, hl.Expr("here"))], x)
    op = phg.operator(f, inputs=[a, n])
    np.testing.assert_array_equal(op(np.float32([1, 2, 3, 4]), 2), [1, 1, 2, 2])
    with pytest.raises(ValueError, match="does not hold: n is -1 here"):
        op(np.float32([1, 2, 3, 4]), -1)


@pytest.mark.parametrize(
    "update",
    [
        lambda a, skip: hl.select(x % 2 == 0, skip, 0.0) * 2 + 1,
        lambda a, skip: hl.select(a[x] > 2, a[x] * 3, hl.select(x > 0, skip, 7.0)),
        lambda a, skip: define(hl.select(a[x] > 2, skip, a[x] * a[x]), x)[x] + 1,
        lambda a, skip: skip + a[x],
    ],
)
@front_end
def test_an_update_that_meets_undef_is_skipped(update):
    a = hl.ImageParam(F32, 1, "a")
    f = define(a[x] * 5, x)
    f[x] = update(a, hl.undef(F32))
    values = np.float32([1, 3, 0.5, 4, 1.5])
    op = phg.operator(f, inputs=[a])
    np.testing.assert_array_equal(op(values), in_halide(f, [a], 5, values))
    phg.check_grads(op, (values,))


@front_end
def test_a_buffer_over_any_view_of_an_array_keeps_its_elements():
    table, a = np.arange(8 * 6 * 4, dtype=np.float32).reshape(8, 6, 4), hl.ImageParam(F32, 3, "a")
    views = [table.transpose(order) for order in itertools.permutations(range(3))]
    views += [table[::2, 1:, :3], table[::-1, :, ::-2], table.T[1:, ::-1]]
    buffers = list(map(hl.Buffer, views))
    outputs = tuple(define(a[0, 0, 0] * b[x, y, c], x, y, c) for b in buffers)
    op = phg.operator(outputs, inputs=[a], shape=[view.shape for view in views])
    for got, view in zip(op(np.ones((1, 1, 1), np.float32)), views, strict=True):
        np.testing.assert_array_equal(got, view)


@front_end
def test_a_lerp_is_exact_at_both_ends():
    a, b, t = (hl.ImageParam(F32, 1, name) for name in "abt")
    op = phg.operator(define(hl.lerp(a[x], b[x], t[x]), x), inputs=[a, b, t])
    got = op(*np.float32([[1e8, 0.1, np.inf], [1, 1e8, 3], [1, 0, 0]]))
    np.testing.assert_array_equal(got, np.float32([1, 0.1, np.inf]))


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (lambda a: a[x] * a.dim(0).stride(), "stride of 'a'"),
        (lambda a: hl.f32(hl.saturating_add(hl.i64(a[x]), hl.i64(1))), "64-bit"),
    ],
)
def test_what_cannot_keep_its_meaning_is_refused(value, cause):
    a = hl.ImageParam(F32, 1, "a")
    with pytest.raises(ValueError, match=cause):
        phg.operator(define(value(a), x), inputs=[a])


def test_an_approximation_is_recognised_whatever_names_halide_has_given_out():
    hl.ImageParam(hl.Float(32), 1, "holes")  # The patterns' own input is then given a suffix.
    approximations._patterns.cache_clear()
    [slope] = slopes(pointwise(lambda a: hl.fast_exp(a)), [0.5, 1.0])
    np.testing.assert_allclose(slope, np.exp([0.5, 1.0]), rtol=1e-5)
