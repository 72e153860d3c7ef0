"""The seven reference operators against benchmarks/reference, on its inputs."""

import numpy as np
import pytest
import torch
from operator_cases import has_channels
from operator_checks import assert_close, bound, output_and_gradients

from benchmarks.reference import cases, in_torch

every_operator = pytest.mark.parametrize("name", cases.NAMES)

# The argument whose gradient jumps, and the coordinate at whose integers it does.
KINKS = {
    "bilateral_grid": ("image", lambda image, sigma_r: in_torch.luma(image) / sigma_r),
    "local_laplacian": ("image", lambda image, **_: in_torch.luma(image) * 7),
    "bilateral_slice": ("guide", lambda guide, grid, **_: guide * grid.shape[1] - 0.5),
    "warp": ("flow", lambda flow, **_: flow),
}


def reference(name, arguments, options, cotangent):
    leaves = {
        k: torch.tensor(v, dtype=torch.float64, requires_grad=True) for k, v in arguments.items()
    }
    f, height = getattr(in_torch, name), cotangent.shape[1]
    # Autograd keeps several images for each tap of the bilateral filter, so that goes in strips.
    step, halo = (128, options["radius"]) if name == "bilateral_filter" else (height, 0)
    strips = []
    for top in range(0, height, step):
        start = max(top - halo, 0)
        first, *rest = leaves.values()
        strip = f(first[:, start : top + step + halo], *rest, **options)[:, top - start :][:, :step]
        strip.backward(torch.tensor(cotangent[:, top : top + step], dtype=torch.float64))
        strips.append(strip.detach().numpy())
    return {"output": np.hstack(strips), **{k: leaf.grad.numpy() for k, leaf in leaves.items()}}


def assert_matches(name, size, dtype, channel_axis):
    def moved(values, source, destination):
        return {
            key: np.moveaxis(v, source, destination).copy() if has_channels(key, v) else v
            for key, v in values.items()
        }

    arguments, options = cases.case(name, *size)
    arguments = {k: dtype(v) if np.ndim(v) else float(dtype(v)) for k, v in arguments.items()}
    cotangent = dtype(np.random.default_rng(3).random((3, *size)))
    expected = reference(name, arguments, options, cotangent)

    options.pop("depth", None)  # Ours follows sigma_r.
    found = output_and_gradients(
        bound(name, {**options, "channel_axis": channel_axis}),
        moved(arguments, 0, channel_axis),
        np.moveaxis(cotangent, 0, channel_axis).copy(),
    )
    found = moved(found, channel_axis, 0)
    if name in KINKS:
        key, coordinate = KINKS[name]
        at = coordinate(**{k: np.float64(v) for k, v in arguments.items()})
        smooth = np.abs(at - np.round(at)) > 16 * np.finfo(dtype).eps
        found[key], expected[key] = found[key] * smooth, expected[key] * smooth
    for key, value in expected.items():
        tolerance = 1e-6 if dtype is np.float64 else 1e-4 if key == "output" else 1e-3
        # A one-pixel image leaves most parameters with a gradient of 0.
        assert_close(found[key], value, tolerance, f"{key} at {size}", floor=0.01)


SIZES = [(1, 1), (7, 3), (33, 47), (130, 257)]


@every_operator
def test_float32_channels_last(name):
    for size in SIZES:
        assert_matches(name, size, np.float32, -1)


@pytest.mark.slow
@every_operator
@pytest.mark.parametrize(("dtype", "channel_axis"), [(np.float32, 0), (np.float64, -1)])
def test_planar_and_float64(name, dtype, channel_axis):
    for size in SIZES:
        assert_matches(name, size, dtype, channel_axis)


@pytest.mark.slow
@every_operator
def test_full_size(name):
    assert_matches(name, (1536, 2560), np.float32, -1)
