"""Writes in place, and arrays that a function overwrites, against the function run by NumPy."""

import copy
import gc
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from interpreter import interpreted

import pyhalgrad as phg
from pyhalgrad import filters
from pyhalgrad.tracing import as_real
from pyhalgrad.tracing.snapshots import WATCHED_BYTES

RNG = np.random.default_rng(0)
A, B = RNG.uniform(0.1, 0.9, (2, 6, 5, 3))

# Each starts from `x = a * b`, and all of its names are compared afterwards.
WRITES = [
    "red = x[..., 0]; red *= b[..., 1]",
    "y = x; y += b",
    "top = x[:2]; x *= a",
    "x[1:] += x[:-1]",
    "x[::-2, 1:, None] -= b[0, 0]",
    "y = x.T[1]; z = x[-1]; y **= 2; z /= 3",
    "y = x.reshape(-1, 3); z = y[4:9]; z *= z",
    "y = x[:, ::2].reshape(-1); y += 1; x *= 2",
    "y = x[..., 0].ravel(); z = x[..., 0].reshape(-1); y *= 2; z *= 3",
    "y = x.T.ravel(); z = x.flatten(); x -= b; y *= 2",
    "y = x.copy(); z = copy.copy(x); w = x.astype(float); x *= b; y += a",
    "y = x.astype(float, copy=False); z = x ** 1; w = x.sum(()); y *= a",
    "y = x[0, 0, 0]; z = y; y += 1; x *= b",
    "y = x[0, 0, 0, ...]; z = y; y *= b.sum()",
    "y = np.zeros_like(a.sum()); z = y; y += x.sum()",
    "y = np.broadcast_to(x[0], x.shape); x *= b",
    "y = x[2]; np.multiply(a[0], b[0, 0], out=y); np.add(a[0, 0], 1, out=x[3])",
    "y = np.clip(x, 0.2, 0.5, out=x); y *= b",
    "y = np.flip(np.moveaxis(x, 0, -1), 1)[1]; y @= a[:, 0] @ b[:, 0].T",
    "for row in x: row *= row.sum()",
    "y = x.astype('f4'); y += b; y = y > 0.9; y |= a > 0.8; x *= y",
]  # fmt: skip


def function_of(text):
    def f(a, b):
        scope = {"a": a, "b": b, "x": a * b}
        exec(text, {"np": np, "copy": copy}, scope)
        return {name: 1.0 * value for name, value in scope.items()}

    return f


def assert_like_numpy(f, a, b):
    wanted = f(a, b)
    got, pullback = phg.vjp(f, a, b)
    cotangents = {name: RNG.normal(size=np.shape(y)) for name, y in wanted.items()}
    for name, y in wanted.items():
        np.testing.assert_allclose(got[name], y, rtol=1e-12, strict=True, err_msg=name)
    d_a, d_b = RNG.normal(size=(2, *a.shape))
    up, down = (f(a + step * d_a, b + step * d_b) for step in (1e-7, -1e-7))
    slope = sum(np.vdot(c, up[name] - down[name]) for name, c in cotangents.items()) / 2e-7
    assert sum(map(np.vdot, pullback(cotangents), (d_a, d_b))) == pytest.approx(slope, rel=1e-5)


@pytest.mark.parametrize("text", WRITES)
def test_a_write_reaches_every_name_that_numpys_would(text):
    with interpreted():
        assert_like_numpy(function_of(text), A, B)


def test_compiled_writes_match_numpy_over_several_tiles():
    a, b = RNG.uniform(0.1, 0.9, (2, 150, 301, 3))
    text = "x[..., 0] *= b[..., 1]; x[-90::2, 20:] += x[-91:-1:2, :-20]; a = b = 0 * x[0, 0]"
    assert_like_numpy(function_of(text), a, b)


@pytest.mark.parametrize(
    ("text", "error", "advice"),
    [
        ("y = x.astype('u1'); y *= 0.5", TypeError, "float64 values into an array of uint8"),
        ("y = x[0]; y += x", ValueError, "cannot broadcast"),
        ("y = np.broadcast_to(x, (2, 6, 5, 3)); y += 1", ValueError, "read-only"),
        ("np.add(a.sum(), 1, out=b.sum())", TypeError, "scalar"),
        ("np.add(a, 1, out=x, where=a > 0)", TypeError, "where="),
        ("np.sum(a, 0, out=x[0])", TypeError, "these arguments"),
        ("x.shape = (5, 6, 3)", TypeError, "reshape"),
        ("x[0, 0, 0] += 1", TypeError, "assignment"),
        ("y = x.T * 2; z = y.reshape(-1); z += 1", TypeError, "may or may not share"),
        ("y = x.T * 2; z = y.reshape(-1); y += 1", TypeError, "may or may not share"),
    ],
)
def test_a_write_that_cannot_follow_numpy_is_refused(text, error, advice):
    with pytest.raises(error, match=advice):
        phg.jit(function_of(text))(A, B)


def doubled(x):
    x *= 2
    return x


@pytest.fixture
def without_compiling():
    with interpreted():
        yield


@pytest.mark.usefixtures("without_compiling")
class TestArguments:
    def test_a_derivative_is_taken_at_the_values_before_the_write(self):
        x = A.copy()
        np.testing.assert_allclose(
            phg.grad(lambda x: np.sum(doubled(x[0]) + x[0] ** 2))(x)[0], 2 + 8 * A[0]
        )
        np.testing.assert_allclose(phg.hvp(lambda x: np.sum(doubled(x) ** 2), (x,), (x,))[0], 8 * A)
        np.testing.assert_array_equal(x, A)

    def test_an_inner_jit_writes_through_and_an_inner_derivative_does_not(self):
        np.testing.assert_allclose(phg.jit(lambda x: phg.jit(doubled)(x) + x)(A), 4 * A)
        got = phg.jit(lambda x: (doubled(phg.jvp(doubled, (x,), (x,))[0]), x))(A)
        np.testing.assert_allclose(got, (4 * A, A))

    def test_an_auxiliary_result_shows_the_write(self):
        _, aux = phg.grad(lambda x: (x.sum(), (x[0], doubled(x))), has_aux=True)(A)
        np.testing.assert_allclose(aux[0], 2 * A[0])

    def test_an_integer_image_keeps_its_gradient_through_a_write(self):
        def loss(image):
            np.maximum(image[0], 100, out=image[0])
            return as_real(image).sum()

        image = np.uint8([[50, 150], [50, 150]])
        np.testing.assert_array_equal(phg.grad(loss)(image), [[0, 1], [1, 1]])

    @pytest.mark.parametrize("transform", [phg.jit, phg.grad])
    def test_a_write_that_another_array_would_show_is_refused(self, transform):
        with pytest.raises(TypeError, match="shares memory"):
            transform(lambda x, other: np.sum(doubled(x) + other))(A, A[::-1])

    @pytest.mark.parametrize("size", [5, WATCHED_BYTES])
    def test_overwriting_an_argument_under_another_name_is_refused(self, size):
        array = np.zeros(size)
        with pytest.raises(TypeError, match="under another name"):
            phg.jit(lambda x: (array.fill(1), x + 1))(array)

    def test_writes_that_custom_derivatives_would_hide_are_refused(self):
        ruled = phg.custom_jvp(doubled)
        ruled.defjvp(lambda primals, tangents: (doubled(*primals), doubled(*tangents)))
        np.testing.assert_allclose(phg.grad(lambda x: ruled(x * x).sum())(A), 4 * A)
        for f, advice in [
            (ruled, "custom_jvp"),
            (lambda x: doubled(phg.stop_gradient(x)), "stop_"),
        ]:
            with pytest.raises(TypeError, match=advice):
                phg.jit(lambda x, f=f: f(x) + x)(A)


def test_an_operator_reads_the_written_values():
    def f(image):
        image = image * 1
        image[..., 0] *= 0.5
        return filters.vignette(image, 0.3)

    np.testing.assert_allclose(phg.jit(f)(A), f(A), rtol=1e-12)


def test_a_write_keeps_no_array_alive():
    array = np.ones(WATCHED_BYTES)
    gone = weakref.ref(array)
    gc.disable()
    try:
        phg.jit(lambda x: doubled(x[::2]).sum() + x.sum())(array)
        del array
        assert gone() is None
    finally:
        gc.enable()


def in_a_thread(scratch, other):
    thread = threading.Thread(target=scratch.fill, args=(5,))
    thread.start()
    thread.join()


OVERWRITES = {
    "whole": lambda scratch, other: np.add(scratch, 1, out=scratch),
    "first element": lambda scratch, other: scratch.put(0, 99),
    "last element": lambda scratch, other: scratch.put(-1, 99),
    "one element, by an older view": lambda scratch, other: other.put(other.size // 2, 99),
    "in a thread": in_a_thread,
}


@pytest.mark.parametrize("size", [100, 129 * 129, WATCHED_BYTES // 2 + 3])
@pytest.mark.parametrize("overwrite", OVERWRITES.values(), ids=OVERWRITES)
def test_an_array_counts_with_the_values_it_had_when_used(overwrite, size):
    def sums(gain):
        memory = np.ones(size + 2, np.float32)
        scratch, other, found = memory[1:-1], memory[:], []
        for _ in range(2):
            found += [np.sum(scratch * gain), np.sum(other[size // 3 :] * gain)]
            overwrite(scratch, other)
        return tuple(found)

    assert phg.jit(sums)(2.0) == sums(2.0)


@pytest.mark.parametrize("size", [5, WATCHED_BYTES])
def test_an_inner_transforms_argument_may_be_overwritten_once_it_has_returned(size):
    scratch = np.empty(size, np.float32)

    def loss(gain):
        scaled = phg.jit(lambda x: np.mean(x * gain))
        return sum((scratch.fill(k), scaled(scratch))[1] for k in (1, 2, 3))

    assert phg.grad(loss)(1.0) == 6


def test_threads_that_trace_at_once_each_keep_their_values():
    shared = np.ones(WATCHED_BYTES, np.float32)

    def slopes(k):
        scratch = np.zeros(WATCHED_BYTES // 2, np.float32)

        def loss(gain):
            scratch.fill(k)
            total = np.mean(shared[k * 1000 :] * gain) + np.mean(scratch * gain)
            scratch[:: 1 + k] = -1
            return total

        return {round(phg.grad(loss)(1.0), 4) for _ in range(20)}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(slopes, range(4))) == [{1}, {2}, {3}, {4}]


def test_a_large_array_that_is_only_read_is_not_copied():
    image = np.ones(4 * WATCHED_BYTES, np.float32)
    seen = []
    phg.jit(lambda gain: seen.append(image * gain))(1.0)
    assert seen[0].inputs[0].data is image


def test_an_error_in_the_function_leaves_its_arrays_writable(tmp_path):
    image = np.zeros(2 * WATCHED_BYTES, np.uint8)
    with pytest.raises(ZeroDivisionError):
        phg.jit(lambda gain: (image * gain, 1 / 0))(1.0)
    (tmp_path / "ones").write_bytes(b"\1" * image.size)
    with open(tmp_path / "ones", "rb", buffering=0) as file:  # The system's own write cannot fault.
        assert file.readinto(image) == image.size


def test_a_mapped_file_may_change_by_way_of_the_file(tmp_path):
    np.ones(WATCHED_BYTES, np.float32).tofile(tmp_path / "image")
    image = np.memmap(tmp_path / "image", np.float32, "r")

    def loss(gain):
        total = np.mean(image * gain)
        np.memmap(tmp_path / "image", np.float32, "r+")[:] = 3
        return total + np.mean(image * gain)

    assert phg.grad(loss)(1.0) == 4


@pytest.mark.parametrize("fault_handler", ["", "faulthandler.enable()"])
def test_a_real_fault_still_ends_the_process(fault_handler):
    script = f"""
import ctypes, faulthandler, resource, numpy as np, pyhalgrad as phg
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
image = np.zeros({WATCHED_BYTES})
phg.jit(lambda gain: (image * gain).shape)(1.0)
{fault_handler}
phg.jit(lambda gain: (image * gain, ctypes.string_at(1)))(1.0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=300)
    assert result.returncode == -signal.SIGSEGV
    assert (b"Segmentation fault" in result.stderr) == bool(fault_handler)


@pytest.mark.parametrize("size", [5, WATCHED_BYTES])
@pytest.mark.parametrize("overwrite", [lambda t: t.add_(1), lambda t: t.numpy().fill(2)])
def test_overwriting_a_tensor_after_using_it_is_refused(overwrite, size):
    scratch = pytest.importorskip("torch").ones(size)
    with pytest.raises(TypeError, match="overwrote a PyTorch tensor"):
        phg.grad(lambda gain: (np.sum(gain * scratch), overwrite(scratch))[0])(1.0)
