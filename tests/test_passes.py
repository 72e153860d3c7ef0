"""Each rewrite that the scheduler makes for speed: it applies, and it changes no number."""

import ctypes
import mmap
import re

import halide as hl
import numpy as np
import pytest
from interpreter import interpreted
from pipelines import c, define, x, y

import pyhalgrad as phg
from pyhalgrad import filters

rng = np.random.default_rng(0)
SIZES = [(1, 1), (5, 3), (21, 70)]


def output_and_gradients(f, *args):
    output, pullback = phg.vjp(f, *args)
    return output, *pullback(np.cos(7 * output))


def assert_as_unscheduled(f, *args):
    fused = phg.jit(lambda *values: output_and_gradients(f, *values))
    with interpreted():
        expected = fused(*args)
    for ours, theirs in zip(fused(*args), expected, strict=True):
        tolerance = 3e-4 * max(np.abs(theirs).max(), 1)
        np.testing.assert_allclose(ours, theirs, atol=tolerance, equal_nan=False)
    return phg.explain(fused, *args)


def rotation():
    a, angle = hl.ImageParam(hl.Float(32), 3, "a"), hl.Param(hl.Float(32), "angle")
    padded = hl.BoundaryConditions.repeat_edge(a)
    u, v = x * hl.cos(angle) - y * hl.sin(angle) + 0.25, x * hl.sin(angle) + y * hl.cos(angle) + 0.5
    i, j = hl.i32(hl.floor(u)), hl.i32(hl.floor(v))
    rows = (hl.lerp(padded[i, j + k, c], padded[i + 1, j + k, c], u - i) for k in (0, 1))
    turned = define(hl.lerp(*rows, v - j), x, y, c, name="turned")
    return phg.operator(turned, inputs=[a, angle], channel_axis=-1)


@pytest.mark.parametrize("channels", [2, 3, 4])
def test_a_rotation_gathers_whole_pixels_in_parallel_tiles(channels):
    turn = rotation()
    for size in SIZES:
        plan = assert_as_unscheduled(turn, rng.random((*size, channels), np.float32), 0.3)
    assert f"pixel by pixel in vectors of {channels} channels" in plan


def test_a_gather_of_packs_stops_at_the_end_of_an_array():
    """The array ends where its mapping does, and the page after it is unreadable."""
    room = mmap.mmap(-1, 4 * mmap.PAGESIZE)
    start = np.frombuffer(room, np.uint8).ctypes.data
    guard = ctypes.c_void_p(start + 3 * mmap.PAGESIZE), ctypes.c_size_t(mmap.PAGESIZE)
    assert ctypes.CDLL(None).mprotect(*guard, 0) == 0
    image = np.frombuffer(room, np.float32, 3 * mmap.PAGESIZE // 4).reshape(-1, 32, 3)
    image[-1, -1] = 1, 2, 3
    output = filters.warp(image, np.full((*image.shape[:2], 2), 1e4, np.float32))
    np.testing.assert_array_equal(output, np.broadcast_to(image[-1, -1], image.shape))


def test_a_masked_pixel_adds_nothing_to_a_scatter_even_if_it_is_nan():
    image, guide = rng.random((9, 40, 3), np.float32), rng.random((9, 40), np.float32)
    grid = rng.random((12, 4, 3, 3), np.float32)
    mask = rng.random((9, 40, 1)) < 0.8

    def gradient(image, guide):
        def loss(grid):
            return np.sum(np.where(mask, filters.bilateral_slice(image, guide, grid), 0))

        return phg.grad(loss)(grid)

    spoilt = np.where(mask, image, np.nan), np.where(mask[..., 0], guide, np.nan)
    np.testing.assert_allclose(gradient(*spoilt), gradient(image, guide), rtol=1e-5)


def test_a_choice_among_a_few_planes_needs_no_gather():
    stack, level = hl.ImageParam(hl.Float(32), 3, "stack"), hl.ImageParam(hl.Float(32), 2, "level")
    below = hl.clamp(hl.i32(level[x, y]), 0, 4)
    blend = define(hl.lerp(stack[x, y, below], stack[x, y, below + 1], level[x, y] - below))
    f = phg.operator(blend, inputs=[stack, level])
    for size in SIZES:
        planes = rng.random((6, *size), np.float32)
        assert_as_unscheduled(f, planes, 6 * rng.random(size, np.float32))


def test_a_tall_stencil_is_right_on_fewer_rows_than_it_computes_together():
    a = hl.ImageParam(hl.Float(32), 2, "a")
    padded = hl.BoundaryConditions.mirror_interior(a)
    tall = define(sum(padded[x, y + i] * (i + 0.5) for i in range(-3, 4)), name="tall")
    f = phg.operator(define(sum(hl.sin(tall[x + i, y]) for i in range(-3, 4))), inputs=[a])
    for size in [*SIZES, (3, 40), (131, 9)]:
        assert_as_unscheduled(f, rng.random(size, np.float32))


def test_scans_along_rows_share_one_loop_and_are_not_transposed():
    a, decay = hl.ImageParam(hl.Float(32), 3, "a"), hl.Param(hl.Float(32), "decay")
    r = hl.RDom([(1, a.width() - 1)])
    smooth = define(a[x, y, c], x, y, c, name="smooth")
    smooth[r.x, y, c] = hl.lerp(hl.exp(a[r.x, y, c]), smooth[r.x - 1, y, c], decay)
    f = phg.operator(smooth, inputs=[a, decay], channel_axis=-1)
    for size in SIZES:
        plan = assert_as_unscheduled(f, rng.random((*size, 3), np.float32), 0.7)
    assert "along dimension 1" not in plan
    assert all(line.count("smooth") == 3 for line in plan.splitlines() if ": scan" in line)


def test_scalars_that_shape_a_table_match_differences_to_second_order():
    a = hl.ImageParam(hl.Float(32), 2, "a")
    width, tilt = (hl.Param(hl.Float(32), name) for name in ("width", "tilt"))
    r, padded = hl.RDom([(-3, 7)]), hl.BoundaryConditions.repeat_edge(a)
    bell, ramp = define(hl.exp(-x * x / width), x, name="bell"), define(x * tilt * width, x)
    rows = define(hl.sum(bell[r.x] * padded[x + r.x, y] + ramp[r.x] * r.x * padded[x, y] ** 2))
    f = phg.operator(define(hl.sum(bell[r.x] * rows[x + r.x, y])), inputs=[a, width, tilt])
    with interpreted():
        phg.check_grads(f, (rng.random((5, 6)), 2.0, 0.5), order=2)


def test_power_and_logarithm_match_numpy_at_zero_and_for_negative_bases():
    base, exponent = np.meshgrid(
        np.float32([0, 1, -1, -2, 2, 0.5, 1e-30, 1e30, 1.0001, np.inf, np.nan]),
        np.float32([0, 1, 2, 3, -1, -2, 0.5, -0.5, 2.2, 100]),
    )
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(phg.jit(np.power)(base, exponent), base**exponent, rtol=2e-5)
    near_one = np.exp(rng.uniform(-0.5, 0.5, 1000)).astype(np.float32)
    np.testing.assert_allclose(phg.jit(np.log)(near_one), np.log(np.float64(near_one)), rtol=4e-7)


def test_a_linear_operators_pullback_needs_no_copy_of_its_image(monkeypatch):
    image, cotangent = rng.random((2, 600, 400, 3), np.float32)
    [expected] = phg.vjp(filters.box_filter, image)[1](cotangent)
    monkeypatch.setattr("pyhalgrad.runtime.buffers.copied", None)
    for f in (filters.box_filter, lambda image: filters.box_filter(image)):
        changing = image.copy()
        _, pullback = phg.vjp(f, changing)
        changing[...] = np.nan
        np.testing.assert_array_equal(pullback(cotangent)[0], expected)


def test_a_computed_image_that_a_parameter_zooms_is_planned_as_an_image():
    a, zoom = hl.ImageParam(hl.Float(32), 2, "a"), hl.Param(hl.Float(32), "zoom")
    padded = hl.BoundaryConditions.repeat_edge(a)
    soft = define(sum(hl.tanh(padded[x + i, y]) for i in range(-2, 3)), name="soft")
    u, j = x * zoom + 0.25, hl.i32(y * zoom + 0.0625)
    i = hl.i32(hl.floor(u))
    f = phg.operator(define(hl.lerp(soft[i, j], soft[i + 1, j], u - i)), inputs=[a, zoom])
    for size in SIZES:
        plan = assert_as_unscheduled(f, rng.random(size, np.float32), 0.83)
    stages = [line for line in plan.splitlines() if "stage soft" in line and ": map" in line]
    assert stages and all("vectors of" in line for line in stages)


def test_an_expression_that_two_funcs_share_is_right_to_second_order():
    a = hl.ImageParam(hl.Float(32), 2, "a")
    padded = hl.BoundaryConditions.repeat_edge(a)
    dx, dy = padded[x + 1, y] - padded[x, y], padded[x, y + 1] - padded[x, y]
    scale = 1 / hl.sqrt(dx * dx + dy * dy + 0.25)
    across, down = define(dx * scale), define(dy * scale)
    f = phg.operator(define(across[x - 1, y] * down[x, y - 1]), inputs=[a])
    with interpreted():
        phg.check_grads(f, (rng.random((4, 5)),), order=2)


def test_a_gather_may_read_another_gathers_result_at_the_same_places():
    a, guide = hl.ImageParam(hl.Float(32), 3, "a"), hl.ImageParam(hl.Float(32), 2, "guide")
    u = x + 4 * hl.BoundaryConditions.repeat_edge(guide)[x, y]
    i, f = hl.clamp(hl.i32(u), 0, a.width() - 1), hl.BoundaryConditions.repeat_edge(a)
    for _ in range(2):
        f = define(hl.sin(f[x, y, c]), x, y, c)
        f = define(hl.lerp(f[i, y, c], f[i + 1, y, c], u - i), x, y, c)
    twice = phg.operator(f, inputs=[a, guide], channel_axis=-1)
    assert_as_unscheduled(twice, rng.random((3, 20, 3), "f4"), rng.random((3, 20), "f4"))


def test_the_transpose_of_a_mirrored_stencil_is_no_scatter_over_the_image():
    gradient = phg.grad(lambda raw: np.sum(filters.demosaic(raw) ** 2))
    plan = phg.explain(gradient, np.zeros((99, 99), np.float32))
    assert "private copies" not in plan


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
@pytest.mark.parametrize("clamps_sum", [False, True])
def test_an_index_may_come_from_an_element_for_each_channel(dtype, clamps_sum):
    kind = hl.Int(32) if dtype is np.int32 else hl.Float(32)
    a, shifts = hl.ImageParam(hl.Float(32), 3, "a"), hl.ImageParam(kind, 1, "shifts")
    wave = define(hl.sin(hl.BoundaryConditions.repeat_edge(a)[x, y, c]), x, y, c)
    pairs = define(wave[x, y, c] + wave[x, y + 1, c], x, y, c)
    if clamps_sum:
        column = hl.clamp(x + hl.i32(shifts[c]), 0, a.width() - 1)
    else:
        column = x + hl.i32(hl.clamp(shifts[c], -3, 3))
    f = phg.operator(define(pairs[column, y, c], x, y, c), inputs=[a, shifts], channel_axis=-1)
    image, given = rng.random((20, 30, 3), "f4"), np.array([1, -2, 3], dtype)
    assert_as_unscheduled(lambda image: f(image, given), image)

    padded = np.sin(np.pad(image, [(0, 1), (3, 3), (0, 0)], mode="edge"))
    sums = padded[:-1] + padded[1:]
    expected = np.stack([sums[:, 3 + int(n) :, k][:, :30] for k, n in enumerate(given)], -1)
    np.testing.assert_allclose(f(image, given), expected, atol=1e-5)
    if dtype is np.float32:
        assert np.abs(f(image, np.array([np.nan, np.inf, -1e30], dtype))).max() <= 2


def colour_filter(value):
    a, p = hl.ImageParam(hl.Float(32), 3, "a"), hl.Param(hl.Float(32), "p")
    f = define(value(hl.BoundaryConditions.repeat_edge(a), p), x, y, c)
    return phg.operator(f, inputs=[a, p], channel_axis=-1)


def test_a_sum_stays_in_its_readers_registers_even_if_a_branch_may_skip_it():
    def value(a, p):
        r = hl.RDom([(-4, 9)])
        return hl.select(x > 5, hl.tanh(p * hl.sum(a[x + r.x, y, c])), 0.0)

    f = colour_filter(value)
    for size in SIZES:
        image = rng.random((*size, 3), np.float32)
        assert_as_unscheduled(f, image, 0.3)
    assert "reduction, kept in registers" in phg.explain(f, image, 0.3)


def test_offsets_that_are_the_same_along_a_row_need_no_gather():
    def value(a, p):
        r = hl.RDom([(0, 12)])
        dx, dy = (hl.clamp(hl.i32(4.25 * f(r.x * 0.5)), -4, 4) for f in (hl.cos, hl.sin))
        return hl.sum(hl.exp(-p * r.x) * a[x + dx, y + dy, c])

    for size in SIZES:
        plan = assert_as_unscheduled(colour_filter(value), rng.random((*size, 3), "f4"), 0.3)
    assert "pixel by pixel" not in plan


def test_a_motion_blur_at_any_slope_scatters_whole_rows():
    def value(a, p):
        r = hl.RDom([(-4, 9)])
        row = hl.i32(hl.floor(r.x * p))
        return hl.sum(hl.lerp(a[x + r.x, y + row, c], a[x + r.x, y + row + 1, c], r.x * p - row))

    for size, slope in zip(SIZES, (0.3, -7.1, 0.7), strict=True):
        assert_as_unscheduled(colour_filter(value), rng.random((*size, 3), "f4"), slope)


def test_a_reader_that_loops_over_channels_leaves_them_apart_for_the_others():
    image, guide = rng.random((9, 40, 3), np.float32), rng.random((9, 40), np.float32)
    grid = rng.random((12, 4, 3, 3), np.float32)

    def loss(guide, grid):
        return np.mean((filters.bilateral_slice(image, guide, grid) - image) ** 2)

    both = phg.value_and_grad(loss, (0, 1))
    with interpreted():
        value, gradients = both(guide, grid)
    found = both(guide, grid)
    for ours, theirs in zip((found[0], *found[1]), (value, *gradients), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)
    assert "rows.0.2_packed" in phg.explain(both, guide, grid)


def test_what_a_stage_computes_beyond_an_edge_never_reaches_the_gradient():
    """The slope is infinite just outside the image."""

    def value(a, p):
        mean = define(sum(a[x + i, y, c] for i in range(-3, 4)), x, y, c)
        return p * hl.log(hl.max(x + 1, 0) * mean[x, y, c])

    for size in SIZES:
        assert_as_unscheduled(colour_filter(value), 0.1 + rng.random((*size, 3), "f4"), 0.3)


@pytest.mark.parametrize("stride", [2, 3])
def test_a_strided_convolutions_transpose_is_a_plain_sum_for_each_phase(stride):
    a, w = hl.ImageParam(hl.Float(32), 3, "a"), hl.ImageParam(hl.Float(32), 4, "w")
    r, padded = hl.RDom([(0, 4), (0, 3), (0, 5)]), hl.BoundaryConditions.constant_exterior(a, 0)
    taps = w[r.x, r.y, r.z, c] * padded[stride * x + r.x - 1, stride * y + r.y - 1, r.z]
    convolved = define(hl.sum(taps), x, y, c)
    weights = rng.normal(size=(6, 5, 3, 4)).astype(np.float32)
    for height, width in (1, 1), (5, 8), (23, 101):
        shape = 6, -(-height // stride), -(-width // stride)
        f = phg.operator(convolved, inputs=[a, w], shape=shape)
        image, direction = rng.random((2, 5, height, width), np.float32)
        cotangent = rng.random(shape, np.float32)
        pulled = phg.vjp(f, image, weights)[1](cotangent)[0]
        pushed = np.vdot(f(direction, weights), np.float64(cotangent))
        assert np.vdot(pulled, np.float64(direction)) == pytest.approx(pushed, rel=1e-4)
    assert "blocks of" in assert_as_unscheduled(f, image, weights)


def test_a_table_that_is_larger_than_its_sum_gets_zeros_beyond_it():
    table, r = hl.ImageParam(hl.Float(32), 2, "table"), hl.RDom([(1, 20)])
    blobs = define(hl.sum(hl.exp(-((x / 30 - table[r.x, 0]) ** 2)) * table[r.x, 1] * hl.cos(y)))
    f, values = phg.operator(blobs, inputs=[table], shape=(40, 90)), rng.random((7, 30), "f4")
    assert_as_unscheduled(f, values)
    gradient = phg.grad(lambda t: np.sum(f(t)))(values)
    is_read = np.zeros(values.shape, bool)
    is_read[:2, 1:21] = True
    np.testing.assert_array_equal(gradient != 0, is_read)


def test_a_weighted_maximum_finds_its_ties_without_storing_its_elements():
    a, w = (hl.ImageParam(hl.Float(32), 2, name) for name in "aw")
    r, padded = hl.RDom([(0, 5), (0, 5)]), hl.BoundaryConditions.repeat_edge(a)
    elements = padded[x + r.x - 2, y + r.y - 2] * w[r.x, r.y] + w[r.y, r.x]
    f = phg.operator(define(hl.maximum(elements)), inputs=[a, w])
    image, weights = rng.random((300, 700), np.float32), rng.random((5, 5), np.float32)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(image, 2, "edge"), (5, 5))
    best = (windows * weights + weights.T).reshape(*image.shape, -1).argmax(-1)
    output, pullback = phg.vjp(f, image, weights)
    found = pullback(np.ones_like(output))[0].sum(dtype=float)
    assert found == pytest.approx(weights.ravel()[best].sum(dtype=float), rel=1e-6)
    plan = phg.explain(phg.grad(lambda a: np.sum(f(a, weights))), image)
    assert float(re.search(r"at most ([\d.]+) MB", plan)[1]) < 3 * image.nbytes / 1e6
