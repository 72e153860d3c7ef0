import copy
import gc
import subprocess
import sys
import weakref

import halide as hl
import numpy as np
import pytest
from framework_cases import picture, ripple, ripple_arguments, ripple_in, three

import pyhalgrad as phg
from pyhalgrad import filters
from pyhalgrad.runtime.executable import Executable

torch = pytest.importorskip("torch")
formula = ripple_in(torch)


def close(found, expected, rtol=1e-5, atol=1e-5):
    torch.testing.assert_close(found, expected, rtol=rtol, atol=atol)


def arguments(*args, **options):
    return [torch.tensor(x, requires_grad=True) for x in ripple_arguments(*args, **options)]


def value_and_grads(f, args):
    value = f(*args)
    wanted = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    return value, torch.autograd.grad(value.square().sum(), wanted)


def vignette_formula(image, strength):
    v, u = ((torch.arange(n) + 0.5) / n - 0.5 for n in image.shape[-2:])
    return image * torch.exp(-strength * (u * u + v[:, None] ** 2))


def vignette(image, strength):
    return filters.vignette(image, strength, channel_axis=1)


@pytest.fixture
def launches(monkeypatch):
    """The phase, the arguments and the tape of each kernel call."""
    seen, launch = [], Executable.__call__

    def spy(self, args, sizes, tape=None, phase=0, *rest):
        seen.append((phase, args, tape and weakref.ref(tape)))
        launch(self, args, sizes, tape, phase, *rest)

    monkeypatch.setattr(Executable, "__call__", spy)
    return seen


def test_no_framework_is_imported_for_numpy_arrays():
    code = (
        "import sys, numpy, pyhalgrad\n"
        "pyhalgrad.filters.vignette(numpy.ones((4, 4, 3), 'f'), 1.0)\n"
        "assert not {'torch', 'jax', 'cupy'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_values_and_gradients_match_autograd():
    close(value_and_grads(ripple, arguments()), value_and_grads(formula, arguments()))


def test_gradcheck_in_both_modes_and_batched():
    assert torch.autograd.gradcheck(
        ripple,
        arguments(np.float64),
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )


def test_gradgradcheck():
    assert torch.autograd.gradgradcheck(
        ripple, arguments(np.float64), check_fwd_over_rev=True, check_batched_grad=True
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("f", "shapes"),
    [
        (lambda x, s: filters.gaussian_blur(x, s + 0.5, radius=2), [(5, 6), ()]),
        (lambda x, s, r: filters.bilateral_filter(x, s + 1, r + 0.2, radius=1), [(4, 5), (), ()]),
        (filters.bilateral_slice, [(4, 5, 3), (4, 5), (12, 2, 2, 2)]),
        (filters.warp, [(4, 5, 3), (4, 5, 2)]),
        (filters.ssim, [(5, 6), (5, 6)]),
    ],
)
def test_filters_pass_gradcheck_and_gradgradcheck(f, shapes):
    torch.manual_seed(0)
    args = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(f, args, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(f, args)


def test_opcheck():
    from torch.fx.experimental.proxy_tensor import make_fx

    args = arguments()
    graph = make_fx(lambda *args: ripple(*args))(*args).graph
    op = torch.ops.pyhalgrad.run.default
    [node] = (node for node in graph.nodes if node.target is op)
    results = torch.library.opcheck(op, (*node.args[:2], args))
    assert set(results.values()) == {"SUCCESS"}


def test_only_the_gradients_that_are_required_are_computed(launches):
    image, gains, phase = arguments()
    args = image.detach(), gains, phase.item()
    close(value_and_grads(ripple, args), value_and_grads(formula, args))
    (_, forward, _), (phase, backward, _) = launches
    assert phase == 1 and [x.shape for x in backward[len(forward) :]] == [gains.shape]


def test_backward_frees_the_intermediates_unless_the_graph_is_retained(launches):
    args = arguments()
    loss = ripple(*args).sum()
    gc.disable()
    try:
        first = torch.autograd.grad(loss, args, retain_graph=True)
        assert launches[0][2]() is not None
        close(torch.autograd.grad(loss, args), first)
        assert launches[0][2]() is None
    finally:
        gc.enable()


def test_checkpointing_drops_the_intermediates(launches):
    from torch.utils.checkpoint import checkpoint

    args = arguments()
    value = checkpoint(ripple, *args, use_reentrant=False)
    assert launches[0][2]() is None
    close(value_and_grads(lambda *_: value, args), value_and_grads(formula, args))


LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_dense_tensor_in_any_order_is_used_in_place(layout, launches):
    image = LAYOUTS[layout](torch.tensor(picture(2, 3, 5, 7))).requires_grad_()
    value, (gradient,) = found = value_and_grads(vignette, (image, 0.7))
    close(found, value_and_grads(vignette_formula, (image, 0.7)))
    assert value.stride() == gradient.stride() == image.stride()
    addresses = {x.ctypes.data for x in launches[0][1] if isinstance(x, np.ndarray)}
    assert {image.data_ptr(), value.data_ptr()} <= addresses


def test_sliced_and_broadcast_tensors_and_a_stride_0_cotangent():
    whole = torch.tensor(picture(2, 3, 9, 14), requires_grad=True)
    for image in (whole[:, :, 2:7, ::2], whole[:1, :1].expand(2, 3, 9, 14)):
        ones = torch.ones(()).expand(image.shape)
        found, dense = (
            torch.autograd.grad(vignette(x, 0.7), whole, cotangent, retain_graph=True)
            for x, cotangent in [(image, ones), (image.contiguous(), ones.contiguous())]
        )
        close(found, dense, rtol=0, atol=0)
        close(found, torch.autograd.grad(vignette_formula(image, 0.7).sum(), whole))


def test_an_input_modified_before_backward_is_noticed():
    image, gains, phase = arguments()
    image = image * 1
    loss = ripple(image, gains, phase).sum()
    image += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_output_and_a_numpy_argument_may_be_modified_before_backward():
    args = arguments()
    close(
        value_and_grads(lambda *a: ripple(*a).mul_(2), args),
        value_and_grads(lambda *a: formula(*a) * 2, args),
    )
    image, gains, _ = args
    array = image.detach().numpy().copy()
    value = ripple(array, gains, 0.5)
    array[:] = 0
    close(
        value_and_grads(lambda _: value, [gains]),
        value_and_grads(formula, (image.detach(), gains, 0.5)),
    )


def test_a_module_learns_its_parameter():
    class Vignette(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.strength = torch.nn.Parameter(torch.tensor(0.0))

        def forward(self, image):
            return vignette(image, self.strength)

    image, model = torch.tensor(picture(2, 3, 5, 7)), copy.deepcopy(Vignette())
    optimizer = torch.optim.SGD(model.parameters(), lr=40)
    for _ in range(60):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(image), vignette_formula(image, 0.8)).backward()
        optimizer.step()
    assert model.strength.item() == pytest.approx(0.8, abs=1e-3)


def _loss(f):
    return lambda *args: f(*args).square().sum()


def _per_sample(f, image, gains, phase):
    gradient = torch.func.grad(_loss(f), (0, 1, 2))
    images, phases = torch.stack([image, -image], 2), torch.stack([phase, phase + 1])
    return torch.func.vmap(gradient, (2, None, 0))(images, gains, phases)


TRANSFORMS = {
    "grad": lambda f, *a: torch.func.grad(_loss(f), (0, 1, 2))(*a),
    "jvp": lambda f, *a: torch.func.jvp(f, a, tuple(x.cos() for x in a)),
    "vmap": lambda f, x, *a: torch.func.vmap(lambda x: f(x, *a))(torch.stack([x, x + 1])),
    "vmap of grad": _per_sample,
    "jacrev": lambda f, *a: torch.func.jacrev(f, (0, 1, 2))(*a),
    "jacfwd": lambda f, *a: torch.func.jacfwd(f, (0, 1, 2))(*a),
    "hessian": lambda f, *a: torch.func.hessian(_loss(f), (0, 1, 2))(*a),
    "jacfwd of jacfwd": lambda f, *a: torch.func.jacfwd(torch.func.jacfwd(f, 2), 2)(*a),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_torch_func(name):
    args = [x.detach() for x in arguments(np.float64)]
    close(TRANSFORMS[name](ripple, *args), TRANSFORMS[name](formula, *args))


def test_several_outputs_of_which_one_is_an_integer_and_one_is_unused():
    values = torch.tensor([-2.0, 3.0], requires_grad=True)
    _, signs, cubes = three(values)
    assert signs.tolist() == [0, 1] and not signs.requires_grad
    assert torch.autograd.grad(cubes.sum(), values)[0].tolist() == [12, 27]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_computed_in_float32(dtype):
    halves = [x.detach().to(dtype).requires_grad_() for x in arguments()]
    value, gradients = value_and_grads(ripple, halves)
    expected, wide = value_and_grads(formula, [x.float() for x in halves])
    close(value, expected)
    close(gradients, [g.to(dtype) for g in wide])


def test_a_gradient_lost_to_rounding_is_reported():
    values, x, steps = hl.ImageParam(hl.Float(32), 1, "values"), hl.Var(), hl.Func("steps")
    steps[x] = hl.floor(values[x])
    with pytest.warns(phg.ZeroGradientWarning, match="'values'"):
        phg.operator(steps, inputs=[values])(torch.ones(3, requires_grad=True)).sum().backward()


def test_inference_mode():
    with torch.inference_mode():
        args = [x.detach() * 1 for x in arguments()]
        close(ripple(*args), formula(*args))


def test_compile_makes_one_graph_that_serves_every_size():
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(lambda *a: ripple(*a) * 2, fullgraph=True, backend=counter)
    for n in range(5, 17):
        args = arguments(height=n, width=2 * n)
        close(value_and_grads(compiled, args), value_and_grads(lambda *a: formula(*a) * 2, args))
    assert counter.frame_count == 2
    with pytest.raises(ValueError, match="gains"):
        compiled(args[0], args[1][:7], args[2])


def test_compile_does_not_start_again_for_each_python_number():
    compiled = torch.compile(lambda *a: ripple(*a) + 1, fullgraph=True, backend="aot_eager")
    image, gains, _ = (x.detach() for x in arguments())
    for phase in np.linspace(0.1, 2, 12).tolist():
        close(compiled(image, gains, phase), formula(image, gains, phase) + 1)


def test_compile_leaves_a_call_on_numpy_arrays_as_it_is():
    image, gains, _ = ripple_arguments()
    found = torch.compile(lambda *a: ripple(*a, 0.5), backend="aot_eager")(image, gains)
    assert isinstance(found, np.ndarray) and np.array_equal(found, ripple(image, gains, 0.5))


def test_compile_with_inductor_as_the_first_use_in_a_process():
    code = (
        "from pyhalgrad import filters\n"
        "import torch\n"
        "def f(x): return filters.vignette(x, 0.7, channel_axis=1)\n"
        "x = torch.rand(2, 5, 7, 3).permute(0, 3, 1, 2).requires_grad_()\n"
        "found, expected = torch.compile(f, fullgraph=True)(x), f(x)\n"
        "assert torch.equal(found, expected)\n"
        "assert torch.equal(*(torch.autograd.grad(y, x, x)[0] for y in (found, expected)))"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_compile_guards_the_sizes_that_an_output_shape_comes_from():
    def half(image):
        return filters.resize(image, height=5, width=None)

    compiled = torch.compile(half, fullgraph=True, backend="aot_eager", dynamic=True)
    for shape in [(10, 12), (10, 20)]:
        image = torch.tensor(picture(*shape))
        close(compiled(image), half(image))


def test_a_fused_function_takes_part_in_autograd():
    fused = phg.jit(lambda *a: np.tanh(ripple(*a)))
    expected = value_and_grads(lambda *a: formula(*a).tanh(), arguments())
    close(value_and_grads(fused, arguments()), expected)
    compiled = torch.compile(lambda *a: fused(*a), backend="aot_eager")
    close(value_and_grads(compiled, arguments()), expected)


def test_a_pullback_is_not_misled_by_a_later_change():
    args = [x.detach() for x in arguments()]
    cotangent = torch.ones(3, 5)
    expected = torch.func.vjp(formula, *args)[1](cotangent)
    _, pullback = phg.vjp(ripple, *args)
    args[0].zero_()
    close(pullback(cotangent), expected)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_pullback_resumes_the_forward_call(launches, layout):
    image, cotangent = torch.tensor(picture(2, 2, 3, 9, 11))
    image, strength = image.contiguous(memory_format=layout), torch.tensor(0.7)
    expected, reference = torch.func.vjp(vignette_formula, image.clone(), strength)
    output, pullback = phg.vjp(vignette, image, strength)
    close(output, expected)
    image.numpy()[:] = output.data[:] = 0  # Neither changes a tensor's version.
    kinds = cotangent, cotangent.contiguous(memory_format=layout), cotangent.double()
    for given in (*kinds, cotangent.numpy()):
        close(pullback(given), reference(cotangent))
    assert [phase for phase, *_ in launches] == [0, 1, 1, 1, 1]
    assert pullback(cotangent)[0].is_contiguous(memory_format=layout)


def test_a_pullback_takes_numbers_and_leaves_unused_primals_at_zero(launches):
    x = torch.tensor([1.0, 2.0, 3.0])
    with torch.inference_mode():
        _, pullback = phg.vjp(lambda _, x, s: ((x * x).sum(), s * x), x, x, 2.0)
    unused, for_x, for_s = pullback((0.5, x))
    close((unused, for_x, for_s.item()), (0 * x, 3 * x, 14.0))
    assert [phase for phase, *_ in launches] == [0, 1]


def test_autograd_sees_through_a_pullback():
    x, cotangent = torch.tensor([1.0, 2.0, 3.0]), torch.ones(3, requires_grad=True)
    pullback = phg.vjp(lambda x: x * x, x)[1]
    close(torch.autograd.grad(pullback(cotangent)[0].sum(), cotangent)[0], 2 * x)
    close(torch.func.vmap(pullback)(torch.eye(3))[0], torch.diag(2 * x))
    pullback = phg.vjp(lambda x: x * x, x.requires_grad_())[1]
    close(torch.autograd.grad(pullback(torch.ones(3))[0].sum(), x)[0], torch.full((3,), 2.0))


@pytest.mark.filterwarnings("ignore:.*fork")
def test_forked_data_loader_workers():
    images = [torch.tensor(picture(1, 3, 400, 500 + i)) for i in range(4)]
    expected = [vignette(image, 0.7) for image in images]  # This starts the parent's threads.
    loader = torch.utils.data.DataLoader(
        images,
        batch_size=None,
        collate_fn=lambda image: vignette(image, 0.7),
        num_workers=2,
        multiprocessing_context="fork",
        timeout=120,
    )
    close(list(loader), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("gains", "error", "message"),
    [
        (lambda: torch.ones(5, device="meta"), ValueError, "'gains' is on meta, but 'image' is on"),
        (lambda: torch.ones(5, 1), ValueError, "'gains' must have 1 axes"),
        (lambda: torch.ones(0), ValueError, "'gains' is empty"),
        (lambda: torch.ones(5, dtype=torch.complex64), TypeError, "'gains' must be .* real"),
        (lambda: torch.ones(5).to_sparse(), TypeError, "'gains' must be a dense tensor"),
    ],
)
def test_a_bad_tensor_is_named(gains, error, message):
    with pytest.raises(error, match=message):
        ripple(torch.ones(3, 5), gains(), 0.5)


def test_a_tensor_parameter_outside_its_range_is_named():
    with pytest.raises(ValueError, match="'strength' must be from"):
        vignette(torch.ones(2, 3, 5, 7), torch.tensor(1e3, requires_grad=True))
