"""PyTorch, JAX and CuPy on a GPU, against the same calls on the CPU."""

import os

import numpy as np
import pytest
from framework_cases import picture, ripple, ripple_arguments, three

import pyhalgrad as phg
from pyhalgrad import filters

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The frameworks share the card.

CASES = {
    "ripple": (ripple, ripple_arguments(height=37, width=53)),
    "gaussian_blur": (filters.gaussian_blur, [picture(37, 53, 3), np.array(1.3, np.float32)]),
    "bilateral_slice": (
        filters.bilateral_slice,
        [picture(2, 37, 53, 3), picture(2, 37, 53), picture(2, 12, 4, 3, 5)],
    ),
}


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("PyTorch finds no CUDA device")
    return torch


@pytest.fixture
def jax():
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("JAX finds no CUDA device")
    return jax


@pytest.fixture
def cupy():
    cupy = pytest.importorskip("cupy")
    if not cupy.is_available():
        pytest.skip("CuPy finds no CUDA device")
    return cupy


def close(found, expected):
    for a, b in zip(found, expected, strict=True):
        a, b = np.array(a.tolist()), np.array(b.tolist())
        assert a.shape == b.shape and np.linalg.norm(a - b) <= 2e-4 * np.linalg.norm(b)


def with_vjp(vjp, f, args):
    """The value, and the gradients of half its squared norm."""
    value, pullback = vjp(f, *args)
    return [value, *pullback(value)]


def with_autograd(torch, f, tensors):
    tensors = [x.detach().requires_grad_() for x in tensors]
    value = f(*tensors)
    return [value, *torch.autograd.grad(value, tensors, value.detach())]


def on_gpu(torch, args):
    return [torch.tensor(x, device="cuda") for x in args]


@pytest.mark.parametrize("name", CASES)
def test_torch_values_and_gradients(torch, name):
    f, args = CASES[name]
    found = with_autograd(torch, f, on_gpu(torch, args))
    assert all(x.is_cuda for x in found)
    close(found, with_vjp(phg.vjp, f, args))


def test_torch_scalars_and_numpy_arrays_come_from_the_host(torch):
    f, (image, gains, phase) = CASES["ripple"]
    expected = with_vjp(phg.vjp, f, (image, gains, phase))
    tensors = [*on_gpu(torch, [image, gains]), torch.tensor(phase)]
    found = with_autograd(torch, f, tensors)
    assert [x.is_cuda for x in found] == [True, True, True, False]
    close(found, expected)
    close([f(tensors[0], gains, float(phase))], expected[:1])


def test_torch_permuted_sliced_and_half_tensors_and_a_stride_0_cotangent(torch):
    def gradient(image):
        image = image.detach().requires_grad_()
        value = filters.vignette(image, 0.7, channel_axis=1)
        return value, torch.autograd.grad(value.sum(), image)[0].half()

    dense = torch.tensor(picture(2, 3, 21, 34)).half().float()
    for change in (
        lambda x: x.contiguous(memory_format=torch.channels_last),
        lambda x: x[:, :, 1:, ::2],
        lambda x: x.half(),
    ):
        close(gradient(change(dense.cuda())), gradient(change(dense).float().contiguous()))


def test_torch_works_in_order_on_the_current_stream(torch):
    f, args = CASES["ripple"]
    image, *rest = on_gpu(torch, args)
    with_autograd(torch, f, [image, *rest])
    late = torch.zeros_like(image)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)  # A kernel on another stream would still read zeros.
        late.copy_(image)
        found = [x.clone() for x in with_autograd(torch, f, [late, *rest])]
    stream.synchronize()
    close(found, with_vjp(phg.vjp, f, args))


def test_torch_does_not_wait_for_the_device(torch):
    image, gains, _ = on_gpu(torch, CASES["ripple"][1])
    with_autograd(torch, lambda *a: ripple(*a, 0.5), [image, gains])
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    with_autograd(torch, lambda *a: ripple(*a, 0.5), [image, gains])
    assert not torch.cuda.current_stream().query()


def test_torch_cuda_is_cuda_0_and_mixed_devices_are_named(torch):
    f, (image, gains, phase) = CASES["ripple"]
    first = torch.tensor(image, device="cuda")
    close([f(first, torch.tensor(gains, device="cuda:0"), phase)], [f(image, gains, phase)])
    with pytest.raises(ValueError, match="'gains' is on cpu, but 'image' is on cuda:0"):
        f(first, torch.tensor(gains), phase)


def test_torch_gradcheck_and_gradgradcheck(torch):
    args = [x.requires_grad_() for x in on_gpu(torch, ripple_arguments(np.float64))]
    assert torch.autograd.gradcheck(ripple, args, check_forward_ad=True, nondet_tol=1e-10)
    assert torch.autograd.gradgradcheck(ripple, args, nondet_tol=1e-10)


def test_torch_compile(torch):
    f, args = CASES["ripple"]
    compiled = torch.compile(lambda *a: f(*a), fullgraph=True, backend="aot_eager")
    close(with_autograd(torch, compiled, on_gpu(torch, args)), with_vjp(phg.vjp, f, args))


@pytest.mark.parametrize("name", CASES)
def test_jax_values_and_gradients_with_and_without_jit(jax, name):
    f, args = CASES[name]
    arrays = [jax.numpy.asarray(x) for x in args]
    for found in with_vjp(jax.vjp, f, arrays), jax.jit(lambda a: with_vjp(jax.vjp, f, a))(arrays):
        assert {device.platform for x in found for device in x.devices()} == {"gpu"}
        close(found, with_vjp(phg.vjp, f, args))


def test_jax_vmap_and_python_numbers(jax):
    f, (image, gains, _) = CASES["ripple"]
    images = np.stack([image, -image])
    found = jax.jit(jax.vmap(lambda x: f(x, gains, 0.5)))(images)
    close(found, [f(x, gains, 0.5) for x in images])


def test_jax_mixed_devices_and_bad_values_are_named(jax):
    image, gains, _ = CASES["ripple"][1]
    gpu, cpu = jax.devices()[0], jax.devices("cpu")[0]
    with pytest.raises(ValueError, match=r"'gains' is on .* but 'image' is on"):
        ripple(jax.device_put(image, gpu), jax.device_put(gains, cpu), 0.5)
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="'sigma' must be from"):
        filters.gaussian_blur(jax.numpy.asarray(picture(37, 53, 3)), -1.0).block_until_ready()


@pytest.mark.parametrize("name", CASES)
def test_cupy_values_and_gradients(cupy, name):
    f, args = CASES[name]
    found = with_vjp(phg.vjp, f, [cupy.asarray(x) for x in args])
    assert all(isinstance(x, cupy.ndarray) for x in found)
    close(found, with_vjp(phg.vjp, f, args))


def test_cupy_views_and_numpy_arrays_on_a_stream_of_its_own(cupy):
    image, gains, _ = CASES["ripple"][1]
    with cupy.cuda.Stream(non_blocking=True):
        close([ripple(cupy.asarray(image)[::-1], gains, 0.5)], [ripple(image[::-1], gains, 0.5)])
        close(three(cupy.asarray(gains)), three(gains))
