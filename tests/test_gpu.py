"""The GPU plans, without a GPU: they compile for CUDA, and they run on any OpenCL driver."""

import ctypes.util
import functools
from pathlib import Path

import halide as hl
import numpy as np
import pytest

import pyhalgrad as phg
from pyhalgrad import filters
from pyhalgrad.codegen.toolchain import code_symbol, compile_code
from pyhalgrad.runtime import cuda
from pyhalgrad.tracing.graph import plan_for, recording

rng = np.random.default_rng(0)
IMAGE = rng.uniform(0.05, 0.95, (19, 37, 3)).astype(np.float32)
REFERENCE = {
    "gaussian_blur": (IMAGE, 1.3),
    "bilateral_grid": (IMAGE, 0.11),
    "local_laplacian": (IMAGE, 1.0, 0.8),
    "bilateral_slice": (IMAGE, IMAGE.mean(2), rng.normal(size=(12, 4, 3, 5)).astype(np.float32)),
    "warp": (IMAGE, rng.normal(0, 3, (19, 37, 2)).astype(np.float32)),
    "ssim_map": (IMAGE, IMAGE[::-1].copy()),
    "bilateral_filter": (IMAGE, 1.0, 0.2),
}
QUICK = ("gaussian_blur", "warp", "bilateral_slice")

needs_opencl = pytest.mark.skipif(
    not (ctypes.util.find_library("OpenCL") and any(Path("/etc/OpenCL/vendors").glob("*.icd"))),
    reason="no OpenCL driver; on Debian install pocl-opencl-icd and ocl-icd-opencl-dev",
)


def cropped(args, height, width):
    return [x[:height, :width].copy() if np.ndim(x) in (2, 3) else x for x in args]


def output_and_gradients(f, args):
    output, pullback = phg.vjp(f, *args)
    return output, *pullback(np.random.default_rng(1).uniform(0.5, 1.5, output.shape))


def assert_same_on_opencl(monkeypatch, f, args):
    expected = output_and_gradients(f, args)
    monkeypatch.setenv("HL_JIT_TARGET", "host-opencl")
    for ours, theirs in zip(output_and_gradients(f, args), expected, strict=True):
        assert np.linalg.norm(ours - theirs) <= 1e-3 * np.linalg.norm(theirs)


@pytest.mark.parametrize("name", REFERENCE)
def test_gradient_compiles_for_cuda(name, tmp_path):
    with recording() as structures:
        phg.vjp(getattr(filters, name), *REFERENCE[name])
    plan, _ = plan_for(structures[0], cuda.target())
    jobs = {tmp_path / f"{code_symbol(code, cuda.target())}.o": code for code in plan.all_code}
    compile_code(jobs, cuda.target())
    code = b"".join(path.read_bytes() for path in jobs)
    assert b".target sm_70" in code
    assert (b"atom.global" in code) == (name in ("warp", "bilateral_slice"))


@needs_opencl
@pytest.mark.parametrize(
    "name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.slow) for n in REFERENCE]
)
def test_reference_operator_agrees_with_the_cpu(name, monkeypatch):
    assert_same_on_opencl(monkeypatch, getattr(filters, name), REFERENCE[name])


@needs_opencl
def test_a_float64_scatter_agrees_with_the_cpu(monkeypatch):
    assert_same_on_opencl(monkeypatch, filters.warp, list(map(np.float64, REFERENCE["warp"])))


@needs_opencl
def test_scans_maxima_and_histograms_agree_with_the_cpu(monkeypatch):
    x, y = hl.vars("x y")
    a, decay = hl.ImageParam(hl.Float(32), 2, "a"), hl.Param(hl.Float(32), "decay")
    row, everywhere = hl.RDom([(1, a.width() - 1)]), hl.RDom([(0, a.width()), (0, a.height())])
    smooth, bins, output = hl.funcs("smooth bins output")
    smooth[x, y] = a[x, y]
    smooth[row.x, y] += decay * smooth[row.x - 1, y]
    value = a[everywhere.x, everywhere.y]
    bins[x] = 0.0
    bins[hl.clamp(hl.i32(value * 4), 0, 3)] += value * value
    output[x, y] = smooth[x, y] * bins[x % 4] + hl.maximum(a[row.x, y])
    operator = phg.operator(output, inputs=[a, decay])
    assert_same_on_opencl(monkeypatch, operator, (IMAGE[..., 0].copy(), 0.5))


@needs_opencl
def test_sums_and_scatters_with_many_dimensions_agree_with_the_cpu(monkeypatch):
    def f(a):
        return np.sum(a * a, axis=1)[..., ::-1]

    assert_same_on_opencl(monkeypatch, f, (rng.random((2, 6, 3, 2, 5, 6, 7), np.float32),))
    monkeypatch.delenv("HL_JIT_TARGET")
    images = rng.random((2, 9, 11, 3), np.float32)
    assert_same_on_opencl(monkeypatch, filters.lut3d, (images, rng.random((4, 5, 6, 3), "f4")))


@needs_opencl
def test_a_radius_can_come_from_a_value_on_the_device(monkeypatch):
    def blurred(image):
        return filters.gaussian_blur(image, 4 * np.mean(image))

    expected = phg.jit(blurred)(IMAGE[..., 0])
    monkeypatch.setenv("HL_JIT_TARGET", "host-opencl")
    np.testing.assert_allclose(phg.jit(blurred)(IMAGE[..., 0]), expected, rtol=1e-5)


@pytest.mark.skipif(ctypes.util.find_library("cuda") is not None, reason="a CUDA driver is present")
def test_a_missing_driver_is_an_error_that_the_process_survives(monkeypatch):
    double = phg.jit(functools.partial(np.multiply, 2.0))
    with pytest.raises(RuntimeError, match="driver"):
        cuda.queue(0, 0)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="CUDA"):
        patch.setenv("HL_JIT_TARGET", "host-cuda")
        double(IMAGE)
    np.testing.assert_array_equal(double(IMAGE), 2 * IMAGE)


def test_explain_shows_the_gpu_plan(monkeypatch):
    monkeypatch.setenv("HL_JIT_TARGET", "host-cuda")
    assert "threads along dimension 0" in phg.explain(filters.gaussian_blur, IMAGE, 1.0)


def test_an_unknown_target_is_named(monkeypatch):
    monkeypatch.setenv("HL_JIT_TARGET", "host-abacus")
    with pytest.raises(ValueError, match="host-abacus"):
        filters.gaussian_blur(IMAGE, 1.0)
