"""phg.operator on generators and Funcs: axes, shapes, types, memory orders and bad input."""

import inspect
import pickle

import halide as hl
import numpy as np
import pytest
from pipelines import c, define, either, interpreter, pointwise, x, y  # noqa: F401

import pyhalgrad as phg
from pyhalgrad import filters
from pyhalgrad.tracing.graph import recording

RNG = np.random.default_rng(0)
IMAGE = RNG.uniform(0, 1, (9, 11, 3)).astype(np.float32)
F32 = hl.Float(32)
front_end = pytest.mark.usefixtures("either")


@hl.generator(name="test_ramp")
class Ramp:
    """Each dimension leaves its own mark."""

    power = hl.GeneratorParam(1)
    image = hl.InputBuffer(F32, 3)
    gain = hl.InputScalar(F32)
    output = hl.OutputBuffer(F32, 3)

    def generate(self):
        self.output[x, y, c] = self.image[x, y, c] ** self.power * self.gain + x + 16 * y + 256 * c
        self.output.vectorize(x, 8).parallel(y).specialize(self.gain == 1)


def ramp(image, gain):
    rows, columns, channels = np.indices(image.shape[-3:])
    return image * gain + columns + 16 * rows + 256 * channels


@hl.generator(name="test_statistics")
class Statistics:
    image = hl.InputBuffer(F32, 2)
    rows = hl.OutputBuffer(F32, 1)
    pair = hl.OutputBuffer([F32, F32], 2)
    total = hl.OutputScalar(F32)

    def generate(self):
        r, s = hl.RDom([(0, self.image.width())]), hl.RDom([(0, self.image.height())])
        self.rows[y] = hl.sum(self.image[r.x, y])
        self.pair[x, y] = (self.image[x, y] * 2, self.image[x, y] ** 2)
        self.total[()] = hl.sum(self.rows[s.x])


@hl.generator(name="test_open")
class Open:
    """Its types are left open, and it adds an input while it is configured."""

    image = hl.InputBuffer(None, None)
    output = hl.OutputBuffer(None, None)

    def configure(self):
        self.add_input("offset", hl.InputScalar(F32))

    def generate(self):
        self.output[hl._] = self.image[hl._] + self.offset


@front_end
def test_axes_are_reversed_unless_channel_axis_is_given():
    planar, wanted = np.moveaxis(IMAGE, 2, 0), ramp(IMAGE, 2)
    np.testing.assert_allclose(phg.operator(Ramp)(planar, 2), np.moveaxis(wanted, 2, 0), 1e-6)
    np.testing.assert_allclose(phg.operator(Ramp, channel_axis=-1)(IMAGE, 2), wanted, 1e-6)
    np.testing.assert_allclose(
        phg.operator(Ramp)(gain=2, image=IMAGE, channel_axis=2), wanted, 1e-6
    )
    last = phg.operator(Ramp, channel_axis=-1)
    np.testing.assert_allclose(last(IMAGE[..., 0], 2), wanted[..., 0], 1e-6)
    np.testing.assert_allclose(last(np.stack([IMAGE, -IMAGE]), 2)[1], ramp(-IMAGE, 2), 1e-6)


@front_end
def test_a_shape_is_given_in_the_images_own_layout():
    cropped = phg.operator(Ramp, channel_axis=-1, shape=lambda a, _: a[..., :3, :5, :].shape)
    np.testing.assert_allclose(cropped(IMAGE, 2), ramp(IMAGE, 2)[:3, :5], 1e-6)
    np.testing.assert_allclose(cropped(IMAGE[None], 2)[0], ramp(IMAGE, 2)[:3, :5], 1e-6)
    grey = phg.operator(Ramp, channel_axis=-1, shape=(3, 5))
    np.testing.assert_allclose(grey(IMAGE[..., 0], 2), ramp(IMAGE, 2)[:3, :5, 0], 1e-6)


@front_end
def test_generator_parameters_and_the_signature():
    cubed = phg.operator(Ramp, power=3, channel_axis=-1)
    np.testing.assert_allclose(cubed(IMAGE, 1), ramp(IMAGE**3, 1), 1e-6)
    assert list(inspect.signature(cubed).parameters) == ["image", "gain", "channel_axis"]
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(cubed))(IMAGE, 1), cubed(IMAGE, 1))


@front_end
def test_open_types_and_added_inputs():
    settings = {"image.type": "float32", "image.dim": 1, "output.type": "float32", "output.dim": 1}
    np.testing.assert_array_equal(phg.operator(Open, **settings)([1, 2], offset=0.5), [1.5, 2.5])


@front_end
def test_several_outputs_and_tuples_come_back_flat():
    plane = IMAGE[..., 0]
    operator = phg.operator(Statistics, shape=lambda a: (a.shape[:1], a.shape, ()))
    outputs, pullback = phg.vjp(operator, plane)
    for got, wanted in zip(outputs, [plane.sum(1), 2 * plane, plane**2, plane.sum()], strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-6, strict=True)
    np.testing.assert_allclose(pullback(tuple(map(np.ones_like, outputs)))[0], 4 + 2 * plane, 1e-6)


def upsampler(type=None):
    a, factor = hl.ImageParam(F32, 1, "a"), hl.Param(type or hl.Int(32), "factor")
    f = define(hl.BoundaryConditions.repeat_edge(a)[hl.i32(x / factor)] * factor, x)
    return phg.operator(f, inputs=[a, factor], shape=lambda a, n: int(len(a) * n))


@front_end
@pytest.mark.filterwarnings("error")
def test_a_shape_may_depend_on_arguments_that_a_transform_is_given():
    for operator, factor, slope in [(upsampler(), 3, 0), (upsampler(F32), 3.0, 9)]:
        output, pullback = phg.vjp(operator, [1, 2], factor)
        np.testing.assert_array_equal(output, [3, 3, 3, 6, 6, 6])
        np.testing.assert_array_equal(phg.jit(operator)([1.0, 2.0], factor), output)
        np.testing.assert_array_equal(np.hstack(pullback(np.ones(6))), [9, 9, slope])


def test_integer_and_boolean_inputs_keep_raw_units_on_every_call():
    a, index = hl.ImageParam(F32, 1, "a"), hl.ImageParam(hl.Int(32), 1, "index")
    mask, weight = hl.ImageParam(hl.Bool(), 1, "mask"), hl.ImageParam(hl.UInt(8), 1, "weight")
    flag, count = hl.Param(hl.Bool(), "flag"), hl.Param(hl.Int(32), "count")
    value = hl.select(mask[x] == flag, a[hl.clamp(index[x], 0, 2)] * weight[x], hl.f32(count))
    f = phg.operator(define(value, x), inputs=[a, index, mask, weight, flag, count])
    args = (
        np.uint8([0, 51, 255]),
        np.int32([2, 1, 0]),
        np.array([True, True, False]),
        np.uint8([9, 5, 1]),
    )
    for _ in range(2):
        np.testing.assert_allclose(f(*args, True, 7.0), [9, 1, 7], 1e-6)
        np.testing.assert_allclose(f(*args, False, 7), [7, 7, 0], 1e-6)
    with pytest.raises(ValueError, match="'count' must be a whole number"):
        f(*args, True, 7.5)
    with pytest.raises(TypeError, match="'weight' must be uint8, not float64"):
        f(*args[:3], np.ones(3), True, 7)


@front_end
def test_default_integers_are_taken_where_they_fit():
    f = pointwise(lambda a: hl.f32(a), hl.Int(32))
    np.testing.assert_array_equal([f([1, 2]), f(np.arange(2))], [[1, 2], [0, 1]])
    with pytest.raises(TypeError, match="int32"):
        f(np.array([1, 1 << 40]))


@front_end
def test_float64_arrays_run_in_float64_with_float32_literals():
    with pytest.warns(RuntimeWarning, match="float32"):
        f = pointwise(lambda a: (a + 0.1) / 3)
    np.testing.assert_array_equal(f(np.array([1e-12])), (1e-12 + float(np.float32(0.1))) / 3)
    assert [f(v).dtype for v in (np.float32([1]), [1], np.uint16([1]))] == ["f4", "f8", "f4"]
    assert filters.gaussian_blur([[0.0, 1.0]], 1.0).dtype == np.float64


@front_end
def test_a_concrete_buffer_is_part_of_the_pipeline():
    a, table = hl.ImageParam(F32, 1, "a"), hl.Buffer(np.float32([[1, 2, 3], [4, 5, 6]]))
    table.set_min([-1, 0])
    r = hl.RDom(table)
    f = phg.operator(define(hl.sum(table[r.x, r.y] * r.x) * a[x], x), inputs=[a])
    np.testing.assert_array_equal(phg.jvp(f, ([1, 2],), ([1, 0],)), [[4, 8], [4, 0]])


@front_end
def test_a_rescheduled_reduction_keeps_its_meaning():
    a, r, f = hl.ImageParam(F32, 1, "a"), hl.RDom([(0, 10)]), hl.Func()
    f[()] = 0.0
    f[()] += a[r.x] ** 2
    outer, inner = hl.RVar("outer"), hl.RVar("inner")
    f.update().split(r.x, outer, inner, 4).rfactor(inner, x).compute_root()
    value, gradient = phg.value_and_grad(phg.operator(f, inputs=[a]))(np.arange(10.0))
    assert value == 285
    np.testing.assert_array_equal(gradient, 2 * np.arange(10))


def test_a_new_size_is_the_same_program():
    a, kernel = hl.ImageParam(F32, 3, "a"), hl.ImageParam(F32, 2, "kernel")
    r, edge = hl.RDom(kernel), hl.BoundaryConditions.repeat_edge(a)
    f = define(hl.sum(edge[2 * x + r.x, 2 * y + r.y, c] * kernel[r.x, r.y]), x, y, c)
    halved = phg.operator(
        f, inputs=[a, kernel], shape=lambda a, _: (3, a.shape[1] // 2, a.shape[2] // 2)
    )
    with recording() as programs:
        for shape, side in [((20, 30), 3), ((480, 641), 5), ((10, 10), 5), ((64, 2000), 3)]:
            phg.vjp(halved, np.zeros((3, *shape), np.float32), np.zeros((side, side), np.float32))
    assert len(set(programs)) == 1


ORDERS = {
    "fortran": np.asfortranarray,
    "sliced": lambda a: np.repeat(a, 2, axis=1)[:, ::2],
    "flipped": lambda a: a[::-1, :, ::-1].copy()[::-1, :, ::-1],
    "big_endian": lambda a: a.astype(">f4"),
    "read_only": lambda a: np.broadcast_to(a, a.shape),
    "unaligned": lambda a: np.frombuffer(b"\0" + a.tobytes(), a.dtype, offset=1).reshape(a.shape),
}


@pytest.mark.parametrize("order", ORDERS.values(), ids=ORDERS)
def test_memory_order_never_changes_a_result(order):
    cotangent = IMAGE[::-1].copy()
    wanted, pullback = phg.vjp(filters.gaussian_blur, IMAGE, 1.5)
    got, other = phg.vjp(filters.gaussian_blur, order(IMAGE), 1.5)
    np.testing.assert_array_equal(got, wanted, strict=True)
    np.testing.assert_equal(other(order(cotangent)), pullback(cotangent))
    for _ in range(2):
        np.testing.assert_array_equal(
            filters.gaussian_blur(order(IMAGE), 1.5), filters.gaussian_blur(IMAGE, 1.5)
        )


def test_a_broadcast_image_is_read_whole_and_results_are_never_reused():
    flat = np.broadcast_to(np.float32([0.25, 0.5, 1]), (200, 300, 3))
    first = filters.gaussian_blur(flat, 1.5)
    filters.gaussian_blur(flat * 0, 1.5)
    np.testing.assert_allclose(first, flat, 1e-6)


BLUR = filters.gaussian_blur


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda: BLUR(IMAGE[0, 0], 1), ValueError, r"'image' must be an image.*\(3,\)"),
        (lambda: BLUR(IMAGE[None, None], 1), ValueError, "'image' must be an image"),
        (lambda: BLUR(IMAGE.T, 1), ValueError, "channel_axis"),
        (lambda: BLUR(IMAGE, 1, channel_axis=3), ValueError, "channel_axis=3"),
        (lambda: BLUR(IMAGE, 1, channel_axis="last"), TypeError, "channel_axis"),
        (lambda: BLUR(IMAGE.astype(np.int32), 1), TypeError, "'image' must be float32.*int32"),
        (lambda: BLUR(IMAGE.astype(complex), 1), TypeError, "'image'.*complex"),
        (lambda: BLUR("photo.png", 1), TypeError, "'image'.*str"),
        (lambda: BLUR(None, 1), TypeError, "'image'.*NoneType"),
        (lambda: BLUR([[1, 2], [3]], 1), ValueError, "'image'"),
        (lambda: BLUR(IMAGE[:0], 1), ValueError, "'image' is empty"),
        (lambda: BLUR(IMAGE, 0), ValueError, "'sigma' must be from"),
        (lambda: BLUR(IMAGE, -1.0), ValueError, "'sigma' must be from"),
        (lambda: BLUR(IMAGE, np.nan), ValueError, "'sigma'.*nan"),
        (lambda: BLUR(IMAGE, np.inf), ValueError, "'sigma'.*inf"),
        (lambda: BLUR(IMAGE, 10**400), ValueError, "'sigma'"),
        (lambda: BLUR(IMAGE, "1"), TypeError, "'sigma'"),
        (lambda: BLUR(IMAGE, [1, 2]), ValueError, "'sigma' must be a number"),
        (lambda: BLUR(IMAGE, 1, radius=-1), ValueError, "'radius'"),
        (lambda: BLUR(IMAGE, 1, radius=1.5), ValueError, "'radius'"),
        (lambda: BLUR(IMAGE, sgima=1), TypeError, "'sgima' is not one of its parameters"),
        (lambda: BLUR(IMAGE, 1, sigma=1), TypeError, "twice"),
        (lambda: BLUR(IMAGE, 1, 3), TypeError, "by position"),
        (lambda: BLUR(), TypeError, "'image'"),
        (lambda: filters.bilateral_grid(IMAGE[..., :2], 0.1), ValueError, "1 or 3 channel"),
        (lambda: filters.bilateral_grid(IMAGE, 0.1, cell=[8]), ValueError, "'cell'"),
        (lambda: filters.local_laplacian(IMAGE, 1, 1, levels=1), ValueError, "'levels'"),
        (lambda: filters.ssim_map(IMAGE, IMAGE[1:]), ValueError, "'b' has shape.*'a'"),
        (lambda: filters.gausian_blur, AttributeError, "gaussian_blur"),
        (lambda: phg.operator(Ramp, pwoer=2), ValueError, "pwoer"),
        (lambda: phg.operator(Ramp)(IMAGE[0], 1), ValueError, "'image' must have 3 axes"),
        (lambda: phg.operator(Ramp, shape=(3, 4))(IMAGE.T, 1), ValueError, "`shape`"),
        (lambda: phg.operator(Statistics)(IMAGE[0]), ValueError, "'rows'.*`shape`"),
        (lambda: phg.operator(Open), ValueError, "image"),
        (lambda: phg.operator(np.sin), TypeError, "`source`"),
        (lambda: phg.operator(define(x + y)), TypeError, "`inputs`"),
        (lambda: phg.operator(define(hl.Param(F32, "p") + x + y), inputs=[]), ValueError, "'p"),
    ],
)
def test_bad_input_is_named(call, error, words):
    with pytest.raises(error, match=words):
        call()


@front_end
def test_reads_past_an_input_are_refused_with_the_remedy():
    a = hl.ImageParam(F32, 1, "a")
    shifted = define(a[x + 1], x)
    with pytest.raises(ValueError, match=r"reads 'a' from 1 to 3.*boundary condition"):
        phg.operator(shifted, inputs=[a])([1, 2, 3])
    np.testing.assert_array_equal(phg.operator(shifted, inputs=[a], shape=2)([1, 2, 3]), [2, 3])
    with pytest.raises(ValueError, match=r"'lookup' indexes 'a'.*hl.clamp"):
        phg.operator(define(a[hl.i32(a[x])], x, name="lookup"), inputs=[a])


@front_end
def test_declared_ranges_and_requirements_are_enforced():
    a, p = hl.ImageParam(F32, 1, "a"), hl.Param(F32, "p")
    p.set_range(0.0, 2.0)
    f = phg.operator(define(hl.require(p != 1, a[x] * p), x), inputs=[a, p])
    for value, words in [(3, "p <= 2"), (1, "require")]:
        with pytest.raises(ValueError, match=words):
            f([1], value)


@front_end
def test_what_has_no_derivative_names_the_func_and_the_remedy():
    halved = pointwise(lambda a: hl.reinterpret(F32, hl.reinterpret(hl.Int(32), a) - (1 << 23)))
    np.testing.assert_array_equal(halved(np.float32([3])), [1.5])
    with pytest.raises(phg.NotDifferentiableError, match=r"'result'.*custom_jvp"):
        phg.vjp(halved, np.float32([3]))
