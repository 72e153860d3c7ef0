"""Whatever a framework does to an array, a kernel reads it as its own type and shape, or raises."""

import halide as hl
import numpy as np
import pytest
from framework_cases import ripple, ripple_arguments, ripple_in
from pipelines import define, x

import pyhalgrad as phg

IMAGE, GAINS, PHASE = ripple_arguments()
ALL = (0, 1, 2)


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def scaled(type):
    a, count = hl.ImageParam(hl.Float(32), 1, "a"), hl.Param(type, "count")
    return phg.operator(define(a[x] * count, x), inputs=[a, count])


def labelled(type):
    a, labels = hl.ImageParam(hl.Float(32), 1, "a"), hl.ImageParam(type, 1, "labels")
    return phg.operator(define(a[x] * hl.f32(labels[x]), x), inputs=[a, labels])


def _squares(f):
    return lambda *args: (f(*args) ** 2).sum()


UNCONVERTED = {
    "a Python float": (IMAGE, GAINS, 1.5),
    "a NumPy scalar": (IMAGE, GAINS, np.float64(1.5)),
    "float64 arrays": (np.float64(IMAGE), np.float64(GAINS), np.array(1.5)),
    "strided arrays": (np.asfortranarray(IMAGE), GAINS[::-1], np.float32(1.5)),
}
JAX_TRANSFORMS = {
    "grad": lambda jax, f, a: jax.value_and_grad(_squares(f), ALL)(*a),
    "jvp": lambda jax, f, a: jax.jvp(f, a, a),
    "vjp": lambda jax, f, a: jax.vjp(f, *a)[1](np.ones(IMAGE.shape)),
    "linearize": lambda jax, f, a: jax.linearize(f, *a)[1](*a),
    "grad of grad": lambda jax, f, a: jax.grad(jax.grad(_squares(f), 2), 2)(*a),
    "checkpoint": lambda jax, f, a: jax.grad(_squares(jax.checkpoint(f)), ALL)(*a),
    "vmap": lambda jax, f, a: jax.vmap(f, (0, None, None))(a[0][None], *a[1:]),
    "jit": lambda jax, f, a: jax.jit(f)(*a),
}


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("transform", JAX_TRANSFORMS.values(), ids=JAX_TRANSFORMS)
def test_jax_transforms_take_values_that_jax_has_not_converted(jax, transform, x64):
    with jax.enable_x64(x64):
        for name, args in UNCONVERTED.items():
            if transform is JAX_TRANSFORMS["vjp"] and x64 and args[0].dtype != np.float64:
                continue  # JAX itself refuses a float64 cotangent for a float32 result.
            found = transform(jax, ripple, args)
            expected = transform(jax, ripple_in(jax.numpy), args)
            for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
                np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5, err_msg=name)


def test_jax_types_that_no_kernel_has_are_named(jax):
    with pytest.raises(TypeError, match=r"'image'.*float8_e5m2"):
        ripple(jax.numpy.asarray(IMAGE, jax.numpy.float8_e5m2), GAINS, PHASE)


def test_jax_integers_have_no_tangent(jax):
    f, values = labelled(hl.UInt(8)), jax.numpy.float32([1, 2])
    labels, no_tangent = np.uint8([3, 4]), np.zeros(2, jax.dtypes.float0)
    assert jax.jvp(f, (values, labels), (values, no_tangent))[1].tolist() == [3, 8]
    gradient = jax.grad(lambda *a: scaled(hl.Int(32))(*a).sum(), (0, 1), allow_int=True)
    assert gradient(values, 3)[0].tolist() == [3, 3]


def test_jax_without_x64_refuses_integers_that_it_would_wrap(jax):
    f, values = labelled(hl.Int(64)), jax.numpy.ones(2)
    assert f(values, np.int64([5, 6])).tolist() == [5, 6]
    with pytest.raises(ValueError, match="jax_enable_x64"):
        f(values, np.int64([5, 1 << 40]))


@pytest.mark.parametrize("jitted", [False, True])
@pytest.mark.parametrize("other", [IMAGE[:2], np.int32(IMAGE)], ids=["shape", "type"])
def test_a_jaxpr_replayed_on_other_arrays_is_refused(jax, other, jitted):
    traced = jax.make_jaxpr(ripple)(IMAGE, GAINS, PHASE)

    def replay(*args):
        return jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *args)[0]

    with pytest.raises(Exception, match=r"'image' is .* traced for float32 with shape \(3, 5\)"):
        (jax.jit(replay) if jitted else replay)(other, GAINS, PHASE).block_until_ready()


def test_vjp_takes_jax_arrays(jax):
    args = [*map(jax.numpy.asarray, (IMAGE, GAINS, PHASE))]
    for _ in range(2):
        found = phg.vjp(ripple, *args)[1](args[0])
        for a, b in zip(found, jax.vjp(ripple_in(jax.numpy), *args)[1](args[0]), strict=True):
            np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-5)


def test_a_frameworks_scalar_must_fit_a_whole_number_parameter(torch):
    f, values = scaled(hl.UInt(8)), torch.ones(2)
    for count in (3, 3.0):
        assert f(values, torch.tensor(count)).tolist() == [3, 3]
    for count in (2.5, 256, -1, 1e30, float("nan")):
        with pytest.raises(ValueError, match="'count' must be a whole number that fits uint8"):
            f(values, torch.tensor(count))


def test_a_tensor_keeps_all_64_bits_of_a_seed(torch):
    a, seed = hl.ImageParam(hl.Float(32), 1, "a"), hl.Param(hl.Int(64), "seed")
    f = phg.operator(define(a[x] * hl.f32(seed % 256), x), inputs=[a, seed])
    values = torch.ones(1, requires_grad=True)
    result = f(values, torch.tensor(2**63 - 179))
    assert (result.item(), torch.autograd.grad(result, values)[0].item()) == (77, 77)


@pytest.mark.parametrize("call", [ripple, lambda *a: phg.check_grads(ripple, a)])
def test_a_mask_is_not_dropped_even_after_a_like_call_without_one(call):
    ripple(IMAGE, GAINS, 0.5)
    with pytest.raises(TypeError, match=r"'image'.*mask"):
        call(np.ma.masked_less(IMAGE, 0), GAINS, 0.5)


@pytest.mark.parametrize("type", [int, np.uint64])
def test_each_call_keeps_all_64_bits_of_a_seed(type):
    a, seed = hl.ImageParam(hl.Float(32), 1, "a"), hl.Param(hl.UInt(64), "seed")
    f, ones = phg.operator(define(a[x] * hl.f32(seed % 256), x), inputs=[a, seed]), np.ones(1, "f4")
    for value in (2**60 + 77, 2**60 + 78, 2**60 + 78, 2**64 - 1, 5):
        assert f(ones, type(value))[0] == value % 256
    with pytest.raises(ValueError, match="'seed' must be a whole number that fits uint64"):
        f(ones, 2**64)


def test_a_computed_scalar_must_fit_a_whole_number_parameter():
    f = scaled(hl.Int(32))
    doubled = phg.jit(lambda values, half: f(values, 2 * half))
    assert doubled(GAINS, 1.5).tolist() == (3 * GAINS).tolist()
    with pytest.raises(ValueError, match=r"'count' must be a whole number .* not 2\.5"):
        doubled(GAINS, 1.25)


TORCH_VIEWS = {
    "negated lazily": lambda t: (t * -1j).conj().imag,
    "expanded": lambda t: t[:1].expand(t.shape) if t.ndim else t,
    "offset": lambda t: t.repeat(2, *[1] * t.ndim)[1],
    "overlapping": lambda t: t.as_strided(t.shape, [1] * t.ndim),
}


@pytest.mark.parametrize("view", TORCH_VIEWS.values(), ids=TORCH_VIEWS)
def test_torch_views_are_read_for_their_values(torch, view):
    def derivatives(f):
        leaves = [torch.tensor(a, requires_grad=True) for a in (IMAGE, GAINS, PHASE)]
        value = f(*map(view, leaves))
        cotangent = view(torch.tensor(IMAGE))
        plain = torch.autograd.grad(value, leaves, cotangent, retain_graph=True)
        first = torch.autograd.grad(value, leaves, cotangent, create_graph=True)
        return value, plain, torch.autograd.grad(first[0], leaves, cotangent)

    found, expected = derivatives(ripple), derivatives(ripple_in(torch))
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def test_compiled_code_with_dynamic_sizes_still_refuses_a_channels_last_image(torch):
    a, (y, c) = hl.ImageParam(hl.Float(32), 3, "a"), hl.vars("y c")
    f = phg.operator(define(a[x, y, c] + c, x, y, c), inputs=[a])
    compiled = torch.compile(lambda t: f(t), backend="aot_eager", dynamic=True)
    assert compiled(torch.zeros(6, 10, 12))[:, 0, 0].tolist() == [0, 1, 2, 3, 4, 5]
    with pytest.raises(Exception, match="channel_axis"):
        compiled(torch.zeros(10, 12, 3))


CHANGES = {"type": lambda t: t.double(), "half": lambda t: t.bfloat16(), "shape": lambda t: t[:2]}


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_tensor_replaced_before_backward_is_refused(torch, change, create_graph):
    image, gains = torch.tensor(IMAGE), torch.tensor(GAINS, requires_grad=True)
    value = ripple(image, gains, 0.5).sum()
    image.data = change(image.data)  # As Module.double() does. Autograd's version misses it.
    with pytest.raises((TypeError, ValueError), match=r"'image' is .* traced for float32"):
        torch.autograd.grad(value, gains, create_graph=create_graph)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
@pytest.mark.parametrize("tracer", ["jit", "fx"])
def test_a_torch_trace_replayed_on_other_tensors_is_right_or_refused(torch, tracer, change):
    from torch.fx.experimental.proxy_tensor import make_fx

    def f(image, gains):
        return ripple(image, gains, 0.5)

    image, gains = torch.tensor(IMAGE), torch.tensor(GAINS)
    traced = torch.jit.trace(f, (image, gains)) if tracer == "jit" else make_fx(f)(image, gains)
    torch.testing.assert_close(traced(-image, gains), ripple_in(torch)(-image, gains, 0.5))
    if tracer == "fx" and change is CHANGES["shape"]:
        torch.testing.assert_close(
            traced(image[:2], gains), ripple_in(torch)(image[:2], gains, 0.5)
        )
    else:
        with pytest.raises(Exception, match=r"'image' is .* traced for float32"):
            traced(change(image), gains)
