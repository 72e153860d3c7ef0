"""Quantised pipelines: refused, warned about, or relaxed."""

import halide as hl
import numpy as np
import pytest
from pipelines import define, either, pointwise, slopes, x, y  # noqa: F401

import pyhalgrad as phg

U8, U16 = hl.UInt(8), hl.UInt(16)
PIXELS = np.random.default_rng(0).integers(2000, 60000, (20, 23), np.uint16)
front_end = pytest.mark.usefixtures("either")


@hl.generator(name="test_detail")
class Detail:
    """Boosts the detail of a 16-bit image through a lookup table."""

    image = hl.InputBuffer(U16, 2)
    alpha = hl.InputScalar(hl.Float(32))
    output = hl.OutputBuffer(U16, 2)

    def generate(self):
        edge = hl.BoundaryConditions.repeat_edge(self.image)
        soft = define(hl.u16((hl.u32(edge[x - 1, y]) + edge[x, y] + edge[x + 1, y]) // 3))
        curve = define(self.alpha * hl.tanh(x / 64.0) * 1024, x)
        step = hl.clamp((hl.i32(edge[x, y]) - soft[x, y]) >> 8, -255, 255)
        self.output[x, y] = hl.u16_sat(soft[x, y] + curve[step])


@front_end
def test_an_integer_output_runs_but_has_no_derivative():
    detail = phg.operator(Detail)
    assert detail(PIXELS, 1.0).dtype == np.uint16
    with pytest.raises(
        phg.NotDifferentiableError, match=r"'output' is uint16.*'alpha'.*relax=True"
    ):
        phg.vjp(detail, PIXELS, 1.0)


@front_end
def test_an_input_lost_to_rounding_gets_zero_and_a_warning():
    detail = phg.operator(Detail)
    with pytest.warns(phg.ZeroGradientWarning, match=r"'alpha' \(in 'output'\)"):
        assert phg.grad(lambda alpha: np.mean(detail(PIXELS, alpha)))(1.0) == 0
    with pytest.warns(phg.ZeroGradientWarning, match="'a'"):
        found = phg.vjp(pointwise(lambda a, b: hl.floor(a) * b), [1.5], [2.0])[1]([1.0])
    np.testing.assert_array_equal(found, [[0], [1]])


@front_end
@pytest.mark.filterwarnings("error")
def test_no_warning_where_a_slope_remains_or_was_stopped_on_purpose():
    np.testing.assert_array_equal(slopes(pointwise(lambda a: hl.floor(a) * a), [2.5]), [[2]])
    np.testing.assert_array_equal(slopes(pointwise(lambda a: phg.stop_gradient(a)), [2.5]), [[0]])
    assert phg.grad(phg.grad(lambda a: abs(a)))(1.0) == 0


def test_a_relaxed_slope_agrees_with_a_wide_difference_of_the_integer_pipeline():
    exact, relaxed = phg.operator(Detail), phg.operator(Detail, relax=True)
    value, slope = phg.jvp(lambda alpha: relaxed(PIXELS, alpha), (1.0,), (1.0,))
    assert value.dtype == np.float32
    # A table's index can land one entry away, since what it is computed from is no longer rounded.
    np.testing.assert_allclose(value, exact(PIXELS, 1.0), atol=18)
    wide = np.float32(exact(PIXELS, 1.5)) - exact(PIXELS, 0.5)
    assert np.linalg.norm(slope - wide) < 0.01 * np.linalg.norm(wide)


FORMULAS = {
    "division": (lambda a: hl.u8(hl.u16(a) * 3 // 4), lambda a: a * 0.75, 0.75),
    "shifts": (lambda a: hl.u8((hl.i32(a) << 1) + 3 >> 2), lambda a: (a * 2 + 3) / 4, 0.5),
    "rounding": (lambda a: hl.u8(hl.round(a / 8.0) * 4), lambda a: a / 2, 0.5),
    "difference": (lambda a: hl.absd(a, hl.u8(255)), lambda a: 255 - a, -1),
    "lerp": (lambda a: hl.lerp(a, hl.u8(0), hl.u8(51)), lambda a: a * 0.8, 0.8),
    "fraction": (lambda a: hl.u8(hl.fract(a / 64.0) * 128), lambda a: a % 64 * 2, 2),
    "cases": (
        lambda a: hl.mux(hl.i32(a / 100.0), [a // 2, a // 2 + 1, a // 2 + 9]),
        lambda a: a / 2 + np.choose(np.int32(a / 100), [0, 1, 9]),
        0.5,
    ),
}


@front_end
@pytest.mark.parametrize("name", FORMULAS)
def test_pixel_arithmetic_becomes_real_in_raw_units(name):
    formula, real, slope = FORMULAS[name]
    relaxed, pixels = pointwise(formula, U8, relax=True), np.uint8([1, 77, 150, 201])
    value, pullback = phg.vjp(relaxed, pixels)
    np.testing.assert_allclose(value, real(np.float32(pixels)), rtol=1e-6)
    np.testing.assert_allclose(pullback(np.ones(4))[0], slope, rtol=1e-6)
    np.testing.assert_allclose(relaxed(pixels + 0.25), value + slope / 4, rtol=1e-6)


@front_end
def test_indices_and_integer_sums_keep_their_meaning():
    a, r = hl.ImageParam(U8, 1, "a"), hl.RDom([(0, 4)])
    total = define(hl.u16(0), x)
    total[hl.i32(a[r.x]) // 128] += a[r.x]
    f = phg.operator(define(total[x // 2] // 2, x), inputs=[a], relax=True)
    value, pullback = phg.vjp(f, np.uint8([1, 200, 2, 255]))
    np.testing.assert_array_equal(value, [1.5, 1.5, 227.5, 227.5])
    np.testing.assert_array_equal(pullback([1, 1, 0, 4])[0], [1, 2, 1, 2])


@front_end
def test_bit_masks_are_refused():
    with pytest.raises(phg.NotDifferentiableError, match="'result' works on the bits"):
        phg.vjp(pointwise(lambda a: a ^ 85, U8, relax=True), np.uint8([7]))


def tone(table, pixel):
    return hl.u16(0.5 * pixel + table[hl.i32(pixel) >> 6])


def fixed_point(table, pixel):
    cell, rest = hl.i32(pixel) >> 6, hl.i32(pixel) % 64
    return hl.u16(0.5 * pixel + (table[cell] * (64 - rest) + table[cell + 1] * rest) / 64)


def interpolated(table, pixel):
    place = hl.clamp(pixel / 64.0, 0, 1024)
    cell = hl.i32(place)
    return hl.u16(0.5 * pixel + hl.lerp(table[cell], table[cell + 1], hl.fract(place)))


@front_end
@pytest.mark.parametrize("lookup", [tone, fixed_point, interpolated])
def test_a_table_passes_its_slope_through_its_index_just_once(lookup):
    table = define(hl.f32(x) * x / 64, x)
    relaxed = pointwise(lambda a: lookup(table, a), U16, relax=True)
    pixels = np.uint16([3200, 6420, 40001, 60013])
    value, pullback = phg.vjp(relaxed, pixels)
    real = np.float64(pixels)
    np.testing.assert_allclose(value, real / 2 + real**2 / 64**3, rtol=1e-3)
    np.testing.assert_allclose(pullback(np.ones(4))[0], 0.5 + 2 * real / 64**3, rtol=2e-3)


@front_end
def test_a_table_that_is_an_input_is_never_read_past_its_ends():
    a, table = hl.ImageParam(U8, 1, "a"), hl.ImageParam(U16, 1, "table")
    relaxed = phg.operator(define(table[hl.i32(a[x])], x), inputs=[a, table], relax=True)
    value, pullback = phg.vjp(relaxed, np.uint8([0, 9, 255]), np.arange(256, dtype=np.uint16) ** 2)
    np.testing.assert_array_equal(value, [0, 81, 255**2])
    d_pixels, d_table = pullback(np.ones(3))
    np.testing.assert_array_equal(d_pixels, [1, 19, 509])
    np.testing.assert_array_equal(np.flatnonzero(d_table), [0, 9, 255])


def test_a_local_laplacians_image_gradient_agrees_with_a_wide_difference():
    """The remapping curve is a table, and the choice among the levels is interpolated."""
    image, k, levels = hl.ImageParam(U16, 2, "image"), hl.Var("k"), 4
    grey = define(hl.BoundaryConditions.repeat_edge(image)[x, y] / 65535.0)
    curve = define(x / 256.0 * hl.exp(-(x / 256.0) * (x / 256.0) / 2) / (levels - 1), x)
    entry = hl.clamp(hl.i32(grey[x, y] * (levels - 1) * 256), 0, (levels - 1) * 256)
    remapped = define(grey[x, y] + curve[entry - 256 * k], x, y, k)
    soft = define(sum(remapped[x + i, y, k] for i in (-1, 0, 1)) / 3, x, y, k)
    place = grey[x, y] * (levels - 1)
    level = hl.clamp(hl.i32(place), 0, levels - 2)
    detail = [remapped[x, y, n] - soft[x, y, n] for n in (level, level + 1)]
    out = define(hl.u16_sat(20000 + 20000 * hl.lerp(*detail, place - level)))
    exact, relaxed = (phg.operator(out, inputs=[image], relax=on) for on in (False, True))
    step = np.random.default_rng(1).choice([-500, 500], PIXELS.shape)
    wide = np.float32(exact(np.uint16(PIXELS + step))) - exact(np.uint16(PIXELS - step))
    slope = phg.jvp(relaxed, (np.float32(PIXELS),), (np.float32(2 * step),))[1]
    assert np.linalg.norm(slope - wide) < 0.1 * np.linalg.norm(wide)
