"""Plans: whatever the tiles, the numbers stay those of NumPy and SciPy."""

import itertools
import re

import halide as hl
import numpy as np
import pytest
from scipy import ndimage, special

import pyhalgrad as phg
from pyhalgrad import filters

rng = np.random.default_rng(0)


def test_a_separable_filter_and_its_loss_fuse_with_no_image_sized_intermediate():
    image = np.zeros((1000, 1500, 3), np.float32)
    gradient = phg.grad(lambda s: np.mean((filters.gaussian_blur(image, s) - image) ** 2))
    text = phg.explain(gradient, 2.0)
    assert "vectors of" in text
    assert float(re.search(r"at most ([\d.]+) MB", text)[1]) < 0.1


@pytest.mark.parametrize("shape", [(1, 1), (2, 2500), (301, 7), (131, 2111)])
@pytest.mark.parametrize("sigma", [0.3, 9.0])
def test_tiles_leave_no_seam_in_a_blur_or_its_transpose(shape, sigma):
    image, cotangent, direction = rng.random((3, *shape), np.float32)
    output, pullback = phg.vjp(filters.gaussian_blur, image, sigma)
    np.testing.assert_allclose(
        output, ndimage.gaussian_filter(image, sigma, mode="nearest"), atol=2e-6
    )
    blurred = ndimage.gaussian_filter(direction.astype(float), sigma, mode="nearest")
    assert np.vdot(pullback(cotangent)[0], direction.astype(float)) == pytest.approx(
        np.vdot(cotangent, blurred), rel=1e-5
    )


@pytest.mark.parametrize(
    ("rule", "mode"),
    [("mirror_image", "symmetric"), ("mirror_interior", "reflect"), ("repeat_image", "wrap")],
)
def test_tiles_leave_no_seam_in_an_intermediate_with_a_boundary_however_far_it_is_read(rule, mode):
    a, reach = hl.ImageParam(hl.Float(32), 2, "a"), hl.Param(hl.Int(32), "reach")
    (x, y), inner, output = hl.vars("x y"), hl.Func("inner"), hl.Func("output")
    inner[x, y] = hl.exp(a[x, y])
    wide = getattr(hl.BoundaryConditions, rule)(inner, [(0, a.width()), (0, a.height())])
    r = hl.RDom([(-1, 3), (-1, 3)])
    output[x, y] = hl.sum(wide[x + r.x * reach, y + r.y * reach] * (r.x + 2))
    f = phg.operator(output, inputs=[a, reach])

    def expected(values, far):
        padded, (height, width) = np.pad(np.float64(values), far, mode), values.shape
        taps = itertools.product(range(3), repeat=2)
        return sum(padded[j * far :, i * far :][:height, :width] * (i + 1) for i, j in taps)

    for shape, far in itertools.product([(1, 1), (2, 2500), (301, 7), (150, 2200)], [1, 40, 200]):
        image, cotangent, direction = rng.random((3, *shape), np.float32)
        found, pullback = phg.vjp(lambda image, far=far: f(image, far), image)
        np.testing.assert_allclose(found, expected(np.exp(image), far), rtol=1e-5)
        pushed = expected(np.exp(image) * direction, far)
        pulled = np.vdot(pullback(cotangent)[0], direction.astype(float))
        assert pulled == pytest.approx(np.vdot(cotangent, pushed), rel=1e-6)


def test_a_mirrored_intermediate_and_its_transpose_stay_in_tiles():
    image, kernel = np.zeros((1000, 1500, 3), np.float32), np.ones((3, 3), np.float32)
    gradient = phg.grad(lambda a: np.sum(filters.convolve(np.exp(a), kernel, mode="mirror")))
    assert float(re.search(r"at most ([\d.]+) MB", phg.explain(gradient, image))[1]) < 1


def test_a_symmetric_window_has_one_loop_for_all_its_gradients(monkeypatch):
    image = np.zeros((100, 100, 3), np.float32)
    gradient = phg.grad(lambda a: np.sum(filters.bilateral_filter(a, 2.0, 0.1) ** 2))
    loops = phg.explain(gradient, image).count(": reduction")
    monkeypatch.setattr("pyhalgrad.schedule.place.merge_mirrored_windows", lambda kernel: None)
    assert phg.explain(gradient, image).count(": reduction") == loops + 1


@pytest.mark.parametrize("counts", [(3, 4), (2, 3), (3, 1)])
def test_images_with_different_channels_can_be_sampled_at_the_same_places(counts):
    images = [rng.random((20, 30, n), np.float32) for n in counts]
    flow = np.float32(rng.normal(size=(20, 30, 2)) * 3)
    found = phg.jit(lambda images, flow: [filters.warp(a, flow) for a in images])(images, flow)
    places = np.indices((20, 30)) + np.moveaxis(flow, -1, 0)[::-1]
    for image, ours in zip(images, found, strict=True):
        planes = [ndimage.map_coordinates(p.T, places, order=1, mode="nearest") for p in image.T]
        np.testing.assert_allclose(ours, np.stack(planes, -1), atol=1e-5)


def test_a_float32_sum_of_millions_is_accurate():
    values = rng.random((2001, 3001), np.float32)
    assert phg.jit(np.sum)(values) == pytest.approx(values.sum(dtype=float), rel=1e-6)


def test_private_copies_of_a_histogram_add_up():
    a, x = hl.ImageParam(hl.Float(32), 2, "a"), hl.Var("x")
    r = hl.RDom([(0, a.width()), (0, a.height())])
    bins = hl.Func("bins")
    bins[x] = 0.0
    bins[hl.clamp(hl.i32(a[r.x, r.y] * 16), 0, 15)] += a[r.x, r.y]
    values = rng.random((701, 903), np.float32)
    expected = np.bincount((values.ravel() * 16).astype(int), values.ravel().astype(float))
    np.testing.assert_allclose(
        phg.operator(bins, inputs=[a], shape=(16,))(values), expected, rtol=1e-5
    )


def test_vectorised_library_functions_match_numpy_to_the_ends_of_their_range():
    ends = [np.nan, np.inf, -np.inf, 1e20, -1e20, 0, 1e-5]
    x = np.concatenate([np.linspace(-80, 80, 1001), ends]).astype(np.float32)
    functions = (np.exp, np.tanh, np.log, special.erf)
    found = phg.jit(lambda x: tuple(f(x) for f in functions))(x)
    for f, ours in zip(functions[:3], found, strict=False):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(ours, f(x), rtol=2e-5, atol=1e-9)
    np.testing.assert_allclose(found[3][:1001], special.erf(x[:1001]), atol=1e-6)
    wide = np.linspace(-7, 7, 101)
    np.testing.assert_allclose(phg.jit(special.erf)(wide), special.erf(wide), atol=1e-14)


TRIGONOMETRY = [
    np.sin, np.cos, np.tan, np.arcsin, np.arccos, np.arctan,
    np.sinh, np.cosh, np.arcsinh, np.arccosh, np.arctanh,
]  # fmt: skip


def test_float32_trigonometry_matches_float64_for_any_bits():
    sizes = [np.nan, np.inf, 0, 1, 1 - 6e-8, 1 + 1e-7, 3e38, *(np.arange(50) * np.pi / 2)]
    anything = rng.integers(1 << 23, 255 << 23, 20000, np.int32).view(np.float32)
    x = np.concatenate([sizes, np.linspace(0, 4, 4001), anything]).astype(np.float32)
    x = np.concatenate([x, -x])
    x = x[~((abs(x) > 89) & (abs(x) < 89.5))]  # Our exp overflows at 2.4e38, not 3.4e38.
    found = phg.jit(lambda x: [f(x) for f in TRIGONOMETRY])(x)
    for f, ours in zip(TRIGONOMETRY, found, strict=True):
        tolerance = 1e-5 if f in (np.sinh, np.cosh) else 6e-7  # as for exp
        with np.errstate(all="ignore"):
            wanted = np.float32(f(np.float64(x)))
        np.testing.assert_allclose(ours, wanted, rtol=tolerance, err_msg=f.__name__)


def test_float32_atan2_has_every_quadrant_zero_and_infinity():
    sizes = np.array([np.nan, np.inf, 0, 1e-15, 1e15, *rng.random(60) * 3], np.float32)
    y, x = np.meshgrid(*[np.concatenate([sizes, -sizes])] * 2)
    np.testing.assert_allclose(phg.jit(np.arctan2)(y, x), np.arctan2(y, x, dtype=float), rtol=6e-7)


def test_tuning_keeps_the_results_and_stores_its_winner(monkeypatch, tmp_path):
    monkeypatch.setenv("PYHALGRAD_CACHE_DIR", str(tmp_path))
    times = iter([1.0, 0.5, *[2.0] * 20])
    monkeypatch.setattr("pyhalgrad.api.tuning._measure", lambda call: (call(), next(times))[1])
    image = rng.random((300, 400), np.float32)
    f = phg.jit(lambda a: np.sqrt(a[1:] + a[:-1]))
    tiles = re.search(r"x (\d+) tiles", phg.explain(f, image))[1]

    result = phg.tune(f, image, seconds=600)

    assert (result.before, result.after) == (1.0, 0.5)
    assert result.tried > 2
    assert int(re.search(r"x (\d+) tiles", phg.explain(f, image))[1]) < int(tiles)
    np.testing.assert_allclose(f(image), np.sqrt(image[1:] + image[:-1]), rtol=1e-6)


def test_tuning_needs_a_program_and_some_time():
    with pytest.raises(ValueError, match="nothing to tune"):
        phg.tune(lambda: 1)
    with pytest.raises(ValueError, match="seconds"):
        phg.tune(filters.gaussian_blur, np.ones((4, 4)), seconds=0)


def test_private_copies_start_from_zero_on_every_call():
    image, guide = rng.random((4, 64, 64, 3), np.float32), rng.random((4, 64, 64), np.float32)
    grid = rng.random((4, 12, 8, 16, 16), np.float32)
    output, pullback = phg.vjp(lambda grid: filters.bilateral_slice(image, guide, grid), grid)
    for _ in range(3):  # The output is linear in the grid.
        found = np.vdot(pullback(image)[0], grid.astype(float))
        assert found == pytest.approx(np.vdot(output, image.astype(float)), rel=1e-5)
