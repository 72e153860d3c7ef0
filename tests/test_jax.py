import subprocess
import sys

import halide as hl
import numpy as np
import pytest
from framework_cases import picture, ripple, ripple_arguments, ripple_in, three

import pyhalgrad as phg
from pyhalgrad import filters

jax = pytest.importorskip("jax")
jnp = jax.numpy
formula = ripple_in(jnp)
ALL = (0, 1, 2)


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def arguments(*args):
    return [jnp.asarray(x) for x in ripple_arguments(*args)]


def close(found, expected):
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        assert isinstance(a, jax.Array) and (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(np.float64(a), np.float64(b), rtol=1e-4, atol=1e-5)


def _loss(f):
    return lambda *args: jnp.sum(f(*args) ** 2)


def _per_sample(f, image, gains, phase):
    images, phases = jnp.stack([image, -image], 2), jnp.stack([phase, phase + 1])
    return jax.vmap(jax.grad(_loss(f), ALL), (2, None, 0))(images, gains, phases)


def _through_scan(f, *args):
    def repeated(image, *rest):
        return jax.lax.scan(lambda x, _: (f(x, *rest), None), image, length=2)[0]

    return jax.grad(_loss(repeated), ALL)(*args)


def _transposed_pullback(f, *args):
    value, pullback = jax.vjp(f, *args)
    return jax.linear_transpose(pullback, value)(args)


TRANSFORMS = {
    "value": lambda f, *a: f(*a),
    "grad": lambda f, *a: jax.value_and_grad(_loss(f), ALL)(*a),
    "grad of one": lambda f, x, gains, _: jax.grad(_loss(f), 1)(x, gains, 0.25),
    "jvp": lambda f, *a: jax.jvp(f, a, tuple(map(jnp.cos, a))),
    "vmap of grad": _per_sample,
    "grad of vmap": lambda f, x, *a: jax.grad(_loss(jax.vmap(f, (0, None, None))), ALL)(
        jnp.stack([x, x + 1]), *a
    ),
    "hessian": lambda f, *a: jax.hessian(_loss(f), ALL)(*a),
    "checkpoint": lambda f, *a: jax.grad(_loss(jax.checkpoint(f)), ALL)(*a),
    "scan": _through_scan,
    "transposed pullback": _transposed_pullback,
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_match_jax_with_and_without_jit(name):
    expected = jax.jit(lambda *a: TRANSFORMS[name](formula, *a))(*arguments())
    close(TRANSFORMS[name](ripple, *arguments()), expected)
    close(jax.jit(lambda *a: TRANSFORMS[name](ripple, *a))(*arguments()), expected)


def test_check_grads_to_second_order():
    from jax.test_util import check_grads

    with jax.enable_x64():
        assert ripple(*arguments(np.float64)).dtype == np.float64
        check_grads(ripple, arguments(np.float64), order=2)
        check_grads(jax.jit(ripple), arguments(np.float64), order=2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (lambda x, s: filters.gaussian_blur(x, s + 0.5, radius=2), [(5, 6), ()]),
        (filters.bilateral_slice, [(4, 5, 3), (4, 5), (12, 2, 2, 2)]),
        (filters.ssim, [(5, 6), (5, 6)]),
    ],
)
def test_filters_pass_check_grads(f, shapes):
    from jax.test_util import check_grads

    rng = np.random.default_rng(0)
    with jax.enable_x64():
        check_grads(f, [jnp.asarray(rng.random(shape)) for shape in shapes], order=2, eps=1e-6)


def test_a_filter_gives_what_it_gives_on_numpy_arrays():
    image = picture(300, 401, 3)
    expected = filters.vignette(image, 0.7)
    close(filters.vignette(jnp.asarray(image), 0.7), expected)
    close(jax.jit(filters.vignette)(image, 0.7), expected)
    close(jax.jit(lambda strength: filters.vignette(image, strength))(0.7), expected)


def test_each_python_number_reaches_the_kernel():
    image, gains, _ = arguments()
    for phase in (0.5, 1.5, float("inf")):
        close(ripple(image, gains, phase), formula(image, gains, phase))
        close(jax.jit(ripple, static_argnums=2)(image, gains, phase), formula(image, gains, phase))


def test_64_bit_values_are_narrowed_as_jax_narrows_them():
    image, gains, phase = arguments()
    close(ripple(image, np.float64(gains), phase), formula(image, gains, phase))


def test_half_precision_is_computed_in_float32():
    halves = [x.astype(jnp.bfloat16) for x in arguments()]
    close(ripple(*halves), formula(*(x.astype(jnp.float32) for x in halves)))
    assert {g.dtype for g in jax.grad(_loss(ripple), ALL)(*halves)} == {halves[0].dtype}


def test_several_outputs_of_which_one_is_an_integer_and_one_is_unused():
    def loss(values):
        _, signs, cubes = three(values)
        return jnp.sum(cubes * signs)

    assert jax.jit(jax.grad(loss))(jnp.array([-2.0, 3.0])).tolist() == [0, 27]


def test_an_integer_result_is_not_given_a_silent_zero_gradient():
    values, x, rounded = hl.ImageParam(hl.Float(32), 1, "values"), hl.Var(), hl.Func("rounded")
    rounded[x] = hl.i32(values[x])
    f = phg.operator(rounded, inputs=[values])
    with pytest.raises(phg.NotDifferentiableError, match="relax=True"):
        jax.grad(lambda v: f(v).astype(float).sum())(jnp.ones(3))


def test_a_fused_gradient_runs_under_jit():
    ours = phg.grad(lambda *a: np.sum(ripple(*a) ** 2), ALL)
    close(jax.jit(ours)(*arguments()), jax.grad(_loss(formula), ALL)(*arguments()))


def test_a_value_outside_its_range_is_named_also_under_jit():
    image = jnp.ones((4, 4, 3))
    with pytest.raises(ValueError, match="'strength' must be from"):
        filters.vignette(image, 1e3)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="'strength' must be from"):
        jax.jit(filters.vignette)(image, 1e3).block_until_ready()


def test_mixed_frameworks_are_named():
    torch = pytest.importorskip("torch")
    with pytest.raises(TypeError, match="'gains' is a PyTorch tensor, but 'image' is a JAX array"):
        ripple(jnp.ones((3, 5)), torch.ones(5), 0.5)
    with pytest.raises(TypeError, match="argument 1 is a PyTorch tensor, but argument 0 is a JAX"):
        phg.jit(np.add)(jnp.ones(5), torch.ones(5))


SEVERAL_DEVICES = """
import jax, jax.numpy as jnp, numpy as np, pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from pyhalgrad import filters

jax.config.update("jax_num_cpu_devices", 2)
first, second = jax.devices("cpu")
image = np.random.default_rng(0).random((6, 8, 3), np.float32)
one = jnp.float32(1)
assert filters.vignette(jax.device_put(image, second), one).devices() == {second}
with pytest.raises(ValueError, match="'strength' is on .* but 'image' is on"):
    filters.vignette(jax.device_put(image, second), jax.device_put(one, first))

mesh = Mesh([first, second], "rows")
sharded = jax.device_put(image, NamedSharding(mesh, P("rows")))
np.testing.assert_allclose(filters.vignette(sharded, one), filters.vignette(image, 1.0), 1e-6)
halves = jax.shard_map(filters.vignette, mesh=mesh, in_specs=(P("rows"), P()), out_specs=P("rows"))
found = jax.jit(jax.grad(lambda s: halves(sharded, s).sum()))(one)
expected = jax.grad(lambda s: sum(filters.vignette(x, s).sum() for x in np.split(image, 2)))(one)
np.testing.assert_allclose(found, expected, 1e-5)

explicit = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))
rows = jax.device_put(image, NamedSharding(explicit, P("rows")))
gradient = jax.grad(lambda x: (filters.vignette(x, 1.0) ** 2).sum())
with jax.set_mesh(explicit):
    found = jax.jit(gradient)(rows)
np.testing.assert_allclose(found, gradient(image), 1e-5)

large = jax.device_put(np.ones((2000, 2000, 3), np.float32), first)
jitted = jax.jit(filters.vignette)
for _ in range(30):  # These are still running when Python exits.
    large = jitted(large, one)
del large
"""


def test_several_devices_and_exiting_with_work_in_flight():
    subprocess.run([sys.executable, "-c", SEVERAL_DEVICES], check=True, timeout=300)
