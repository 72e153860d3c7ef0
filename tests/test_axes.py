"""An array's axes are read as the user meant them, or the call says how to state them."""

import pickle

import halide as hl
import numpy as np
import pytest
from framework_cases import picture
from pipelines import c, define, either, x, y  # noqa: F401

import pyhalgrad as phg
from pyhalgrad import filters

pytestmark = pytest.mark.usefixtures("either")

F32 = hl.Float(32)
a, b = hl.ImageParam(F32, 3, "a"), hl.ImageParam(F32, 3, "b")
edge_a, edge_b = map(hl.BoundaryConditions.repeat_edge, (a, b))
PHOTO = picture(10, 12, 3)
PLANAR = np.moveaxis(PHOTO, -1, 0)


def operator(value, inputs=(a, b), variables=(x, y, c), **options):
    return phg.operator(define(value, *variables), inputs=inputs, **options)


def node(value, count):
    return hl.clamp(hl.i32(value * count), 0, count - 1)


def whole(image):
    r = hl.RDom([(0, image.width()), (0, image.height())])
    return hl.sum(image[r.x, r.y, c])


def correlated():
    r = hl.RDom([(0, b.width()), (0, b.height())])
    return hl.sum(edge_a[x + r.x, y + r.y, c] * b[r.x, r.y, c])


# How `b` is read. Each is tried with `b` as an image, and as a parameter array.
READS = {
    "pixels": lambda: a[x, y, c] * edge_b[x + 1, y, c],
    "coarse": lambda: a[x, y, c] * edge_b[x // 2, y // 2, c],
    "sum": lambda: a[x, y, c] * whole(b),
    "texture": lambda: edge_b[node(a[x, y, 0], 6), node(a[x, y, 1], 6), c],
    "grid": lambda: edge_b[x // 4, y // 4, node(a[x, y, c], 6)],
    "table": lambda: edge_b[tuple(node(a[x, y, i], 6) for i in range(3))],
    "kernel": correlated,
    "bank": lambda: a[x, y, c] * b[1, 2, c],
}
IMAGE, ARRAY, EITHER = "an image", "a parameter array", "either"


@pytest.mark.parametrize(
    ("read", "shape", "meaning"),
    [
        ("pixels", (10, 12, 3), IMAGE),
        ("pixels", (10, 12, 9), IMAGE),
        ("pixels", (10, 12), IMAGE),
        ("pixels", (3, 10, 12), EITHER),
        ("coarse", (5, 6, 3), IMAGE),
        ("coarse", (3, 4, 4), EITHER),
        ("coarse", (12, 5, 6), EITHER),
        ("coarse", (12, 4, 4), EITHER),
        ("coarse", (70, 80, 12), IMAGE),
        ("sum", (7, 5, 3), IMAGE),
        ("texture", (6, 6, 3), IMAGE),
        ("texture", (3, 6, 6), ARRAY),
        ("grid", (10, 12, 6), IMAGE),
        ("grid", (6, 3, 3), EITHER),
        ("table", (6, 6, 6), ARRAY),
        ("table", (10, 12, 3), EITHER),
        ("kernel", (3, 5, 5), ARRAY),
        ("kernel", (3, 3, 3), EITHER),
        ("kernel", (5, 5, 3), EITHER),
        ("kernel", (5, 5, 8), EITHER),
        ("bank", (8, 5, 5), ARRAY),
        ("bank", (8, 3, 3), EITHER),
        ("bank", (20, 30, 8), EITHER),
    ],
)
def test_a_second_input_is_moved_only_if_it_is_evidently_an_image(read, shape, meaning):
    other = picture(*shape)
    planes = np.moveaxis(np.atleast_3d(other), -1, 0)
    plain = operator(READS[read](), channel_axis=0)
    for stated, array, reading in [(["a", "b"], planes, IMAGE), ([a], other, ARRAY)]:
        if array.ndim == 3 and not (read == "kernel" and array.shape[0] < 3):
            expected = np.moveaxis(plain(PLANAR, array), 0, -1)
            for images in [stated, None][: 1 + (meaning == reading)]:
                found = operator(READS[read](), channel_axis=-1, images=images)(PHOTO, other)
                np.testing.assert_allclose(found, expected, rtol=1e-5)
    if meaning == EITHER:
        with pytest.raises(ValueError, match=r"'b'.*channel_axis.*images=\['a', 'b'\] or"):
            operator(READS[read](), channel_axis=-1)(PHOTO, other)


def test_a_parameter_array_may_come_first_and_have_its_own_gradient():
    bank, f = picture(8, 5, 6), operator(READS["bank"](), (b, a), channel_axis=-1)
    value, pullback = phg.vjp(pickle.loads(pickle.dumps(f)), bank, PHOTO)
    np.testing.assert_allclose(value, PHOTO * bank[:3, 2, 1], rtol=1e-6)
    expected = np.zeros_like(bank)
    expected[:3, 2, 1] = PHOTO.sum((0, 1))
    np.testing.assert_allclose(pullback(np.ones_like(value))[0], expected, rtol=1e-5)


@pytest.mark.parametrize("channel_axis", [1, -1])
def test_with_a_batch_a_parameter_array_is_shared_or_one_for_each_image(channel_axis):
    photos, banks = picture(2, 10, 12, 3), picture(2, 8, 5, 6)
    f = operator(READS["bank"](), channel_axis=channel_axis)
    for bank in (banks, banks[0]):
        found = np.moveaxis(f(np.moveaxis(photos, -1, channel_axis), bank), channel_axis, -1)
        np.testing.assert_allclose(found, photos * bank[..., None, None, :3, 2, 1], rtol=1e-6)


def test_declared_extents_settle_the_order():
    kernel = hl.ImageParam(F32, 3, "kernel")
    kernel.dim(2).set_bounds(0, 3)
    f = operator(a[x, y, c] * kernel[1, 2, c], (a, kernel), channel_axis=-1)
    values = picture(3, 4, 4)
    for given in (values, np.moveaxis(values, 0, -1)):
        np.testing.assert_allclose(f(PHOTO, given), PHOTO * values[:, 2, 1], rtol=1e-6)


@pytest.mark.parametrize("channels", [1, 3, 4])
@pytest.mark.parametrize(
    "make",
    [
        lambda **k: operator(edge_a[x + 1, y, c], [a], **k),
        lambda **k: operator(a[0, y, c], [a], **k),
        lambda **k: operator(whole(a), [a], (c,), shape=1, **k),
    ],
    ids=["stencil", "column", "sum"],
)
def test_a_photograph_without_channel_axis_is_refused(make, channels):
    photo = picture(10, 12, channels)
    for f in (make(), make(images="a"), phg.jit(make())):
        with pytest.raises(ValueError, match=r"'a'.*channel_axis=-1.*channel_axis=0"):
            f(photo)
    np.testing.assert_array_equal(make(images=())(photo), make()(photo, channel_axis=0))


def test_a_second_photograph_or_a_batch_in_four_dimensions_is_refused_too():
    with pytest.raises(ValueError, match=r"'b'.*channel_axis"):
        operator(READS["pixels"]())(PLANAR, PHOTO)
    with pytest.raises(ValueError, match=r"'b'.*channel_axis"):
        operator(READS["texture"]())(PLANAR, picture(12, 12, 3))
    n, stack = hl.Var("n"), hl.ImageParam(F32, 4, "stack")
    f = operator(stack[x, y, c, n] + c, [stack], (x, y, c, n))
    for channel_axis in (None, -1):
        with pytest.raises(ValueError, match=r"'stack'.*transpose"):
            f(PHOTO[None], channel_axis=channel_axis)
    np.testing.assert_allclose(f(PLANAR[None], channel_axis=1)[0, 2], PLANAR[2] + 2, rtol=1e-6)


def test_what_is_evidently_meant_to_be_reversed_needs_no_channel_axis():
    bank = picture(8, 9, 3)
    found = operator(READS["bank"]())(PLANAR, bank)
    np.testing.assert_array_equal(found, PLANAR * bank[:3, 2, 1, None, None])
    green = operator(a[1, x, y], [a], (x, y), shape=(10, 12))
    np.testing.assert_array_equal(green(PHOTO), PHOTO[..., 1])
    interleaved = hl.ImageParam(F32, 3, "interleaved")
    interleaved.dim(0).set_bounds(0, 3)
    swapped = operator(interleaved[2 - c, x, y], [interleaved], (c, x, y))
    np.testing.assert_array_equal(swapped(PHOTO), PHOTO[..., ::-1])


@pytest.mark.parametrize(("images", "error"), [(["photo"], ValueError), ([0], TypeError)])
def test_bad_images_are_named(images, error):
    with pytest.raises(error, match="`images`"):
        operator(a[x, y, c], [a], images=images)


@pytest.mark.parametrize("channel_axis", [0, 1, 2, -1, -2, -3])
def test_a_filter_puts_new_channels_at_channel_axis(channel_axis):
    raw = PHOTO[..., 0]
    found = filters.demosaic(raw, channel_axis=channel_axis)
    np.testing.assert_allclose(np.moveaxis(found, channel_axis, -1), filters.demosaic(raw), 1e-5)


def test_a_batch_shares_an_image_that_is_laid_out_like_its_own():
    batch, shared = picture(2, 3, 3, 5), picture(3, 3, 5)
    found = filters.mse(batch, shared, channel_axis=1)
    np.testing.assert_allclose(np.mean(found), np.mean((batch - shared) ** 2), rtol=1e-5)


def test_a_stack_of_grey_images_is_not_taken_for_one_image():
    with pytest.raises(ValueError, match=r"channel_axis.*\(N, H, W, 1\)"):
        filters.gaussian_blur(picture(6, 10, 12), 1.0)
