"""On a GPU: odd sizes, wild coordinates and exhausted memory. Also run under compute-sanitizer."""

import numpy as np
import pytest
from test_gpu import REFERENCE, cropped

import pyhalgrad as phg
from pyhalgrad import filters

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available(), reason="PyTorch finds no CUDA device"
)


def on_device(x):
    return torch.tensor(x, device="cuda") if np.ndim(x) else x


@pytest.mark.parametrize("name", REFERENCE)
def test_odd_sizes_agree_with_the_cpu_and_wild_values_stay_in_bounds(name):
    operator = getattr(filters, name)
    for size in ((1, 1), (3, 5), (19, 37)):
        args = cropped(REFERENCE[name], *size)
        output, pullback = phg.vjp(operator, *args)
        ours, our_pullback = phg.vjp(operator, *map(on_device, args))
        found = (ours, *our_pullback(on_device(output)))
        for a, b in zip(found, (output, *pullback(output)), strict=True):
            np.testing.assert_allclose(a.cpu(), b, atol=2e-3 * max(np.abs(b).max(), 1))
    has_levels = name in ("bilateral_grid", "local_laplacian")  # They refuse values far apart.
    for wild in (np.nan, np.inf, -np.inf, *((50, -50) if has_levels else (3e38, -1e12))):
        args = cropped(REFERENCE[name], 19, 37)
        for x in filter(np.ndim, args):
            x.flat[::7] = wild
        output, pullback = phg.vjp(operator, *map(on_device, args))
        assert pullback(output)[0].cpu().shape == args[0].shape


def test_exhausted_memory_is_an_error_that_the_process_survives():
    image = torch.rand(8000, 8000, 3, device="cuda")
    with pytest.raises(MemoryError):
        filters.bilateral_grid(image, 0.004, cell=1)
    flat = torch.full((9, 9, 3), 0.5, device="cuda")
    torch.testing.assert_close(filters.gaussian_blur(flat, 1.0), flat)
