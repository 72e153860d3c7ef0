"""A float32 sum's error does not grow with its length, however it is written.

Adding 0.1 to itself four million times, one by one, is off by 4%.
"""

import halide as hl
import numpy as np
import pytest
from pipelines import define, x, y

import pyhalgrad as phg

F32 = hl.Float(32)
TENTH, COUNT = np.float32(0.1), 4_000_000
TOTAL = float(TENTH) * COUNT
TOLERANCE = 1e-5


def over_a_parameter(a, n):
    return hl.sum(a[hl.RDom([(0, n)]).x % 3, 0] + 0 * x)


def over_two_parameters(a, n):
    r = hl.RDom([(0, n // 2000), (0, 2000)])
    return hl.sum(a[x, (r.x + r.y) % 3])


def over_short_rows(a, n):
    r = hl.RDom([(0, 10), (0, n // 10)])
    return hl.sum(a[r.x, r.y % 3] + 0 * x)


def with_a_condition(a, n):
    r, f = hl.RDom([(0, 2 * n)]), define(hl.f32(0), x)
    r.where(r.x % 2 == 0)
    f[x] = a[x, r.x % 3] + f[x]
    return f[x]


def into_a_table(a, n):
    r, f = hl.RDom([(0, 2 * n)]), define(hl.f32(0), x)
    f[hl.clamp(hl.i32(a[0, 0] + r.x % 2), 0, 1)] += a[r.x % 3, 0]
    return f[x % 2]


@pytest.mark.parametrize(
    "total",
    [over_a_parameter, over_two_parameters, over_short_rows, with_a_condition, into_a_table],
)
def test_a_sum_whose_length_is_a_parameter(total):
    a, n = hl.ImageParam(F32, 2, "a"), hl.Param(hl.Int(32), "n")
    op = phg.operator(define(total(a, n), x), inputs=[a, n], shape=2)
    output, pullback = phg.vjp(lambda a: op(a, COUNT), np.full((3, 10), TENTH))
    np.testing.assert_allclose(output, TOTAL, rtol=TOLERANCE)
    gradient = pullback(np.full(2, TENTH))[0]
    assert gradient.sum(dtype=np.float64) == pytest.approx(2 * TOTAL, rel=TOLERANCE)


@pytest.mark.parametrize(
    ("shape", "axis"), [((COUNT,), None), ((COUNT, 5), 0), ((COUNT // 16, 4, 4), None)]
)
def test_a_sum_along_any_axis(shape, axis):
    found = phg.jit(lambda a: a.sum(axis))(np.full(shape, TENTH))
    np.testing.assert_allclose(found, TOTAL, rtol=TOLERANCE)


PLACES = {
    "one pixel": lambda a, at: a[hl.clamp(at, 0, a.width() - 1), hl.clamp(at, 0, a.height() - 1)],
    "a few pixels": lambda a, at: a[hl.clamp(at + (x * 7 + y) % 3, 0, a.width() - 1), 0],
    "one row": lambda a, at: a[x % 2, hl.clamp(at, 0, a.height() - 1)],
    "the corner": lambda a, at: hl.BoundaryConditions.repeat_edge(a)[x - a.width(), y - 3000],
}


@pytest.mark.parametrize("place", PLACES)
def test_the_gradient_of_a_place_that_every_pixel_reads(place):
    a, labels = hl.ImageParam(F32, 2, "a"), hl.ImageParam(hl.Int(32), 2, "labels")
    op = phg.operator(define(PLACES[place](a, labels[x, y])), inputs=[a, labels])
    image = np.full((2000, 2000), TENTH)
    gradient = phg.vjp(lambda a: op(a, np.zeros(a.shape, np.int32)), image)[1](image)[0]
    assert gradient.sum(dtype=np.float64) == pytest.approx(TOTAL, rel=TOLERANCE)


def test_a_long_sum_keeps_its_infinity():
    a, n = hl.ImageParam(F32, 2, "a"), hl.Param(hl.Int(32), "n")
    op = phg.operator(define(over_a_parameter(a, n), x), inputs=[a, n], shape=2)
    assert (op(np.full((3, 10), np.float32(1e36)), 2000) == np.inf).all()


@pytest.mark.parametrize("side", [3, 41, 601])
def test_a_windows_gradient_is_right_however_large_the_window_is(side):
    a, taps = hl.ImageParam(F32, 2, "a"), hl.ImageParam(F32, 2, "taps")
    r, edge = hl.RDom([(0, taps.width()), (0, taps.height())]), hl.BoundaryConditions.repeat_edge(a)
    window = taps[r.x, r.y] * edge[x + r.x - taps.width() // 2, y + r.y - taps.height() // 2]
    op, rng = phg.operator(define(hl.sum(window)), inputs=[a, taps]), np.random.default_rng(0)
    image, cotangent = rng.random((2, 8, 9), np.float32)
    kernel = rng.random((side, side), np.float32)
    wanted, offsets = np.zeros(image.shape), np.arange(side) - side // 2
    for (i, j), weight in np.ndenumerate(cotangent):
        np.add.at(
            wanted, np.ix_((i + offsets).clip(0, 7), (j + offsets).clip(0, 8)), weight * kernel
        )
    got = phg.vjp(lambda a: op(a, kernel), image)[1](cotangent)[0]
    np.testing.assert_allclose(got, wanted, rtol=TOLERANCE)
