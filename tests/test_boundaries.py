"""However a boundary is spelled, it has NumPy's values, and its interior runs in vectors."""

import halide as hl
import numpy as np
import pytest
from pipelines import define, x, y

import pyhalgrad as phg

REACH = 2
SHAPES = [(3, 3), (5, 1100), (150, 7), (131, 700)]
TAPS = [(-2, 0, 1.0), (2, 1, 2.0), (0, -2, 3.0), (1, 2, -1.5), (0, 0, 0.5)]


def distance(a, b):
    return hl.i32(hl.abs(a - b))


def reflected(i, n):
    return hl.select(i < 0, -i, i >= n, 2 * n - 2 - i, i)


# The mode of np.pad, and an index that means the same.
INDICES = {
    "clamp": ("edge", lambda i, n: hl.clamp(i, 0, n - 1)),
    "min of max": ("edge", lambda i, n: hl.min(hl.max(i, 0), n - 1)),
    "remainder": ("wrap", lambda i, n: i % n),
    "abs": ("reflect", lambda i, n: hl.clamp(n - 1 - distance(n - 1, distance(i, 0)), 0, n - 1)),
    "select": ("reflect", lambda i, n: hl.clamp(reflected(i, n), 0, n - 1)),
}


def stencil(padded, height, width):
    starts = ((REACH + dy, REACH + dx, weight) for dx, dy, weight in TAPS)
    return sum(padded[j : j + height, i : i + width] * weight for j, i, weight in starts)


def assert_like_numpy(f, mode):
    rng = np.random.default_rng(0)
    for shape in SHAPES:
        image, cotangent, direction = rng.random((3, *shape), np.float32)
        output, pullback = phg.vjp(f, image)
        inner = np.exp(np.float64(image))
        np.testing.assert_allclose(output, stencil(np.pad(inner, REACH, mode), *shape), atol=1e-4)
        pushed = stencil(np.pad(inner * direction, REACH, mode), *shape)
        pulled = np.vdot(pullback(cotangent)[0], np.float64(direction))
        assert pulled == pytest.approx(np.vdot(cotangent, pushed), rel=2e-6)
    plan = phg.explain(f, np.zeros((500, 700), np.float32))
    assert "vectors of" in plan
    assert "at most 0.000 MB of intermediates" in plan or mode == "wrap"


@pytest.mark.parametrize("spelling", INDICES)
def test_an_index_written_by_hand(spelling):
    mode, index = INDICES[spelling]
    a = hl.ImageParam(hl.Float(32), 2, "a")
    inner = define(hl.exp(a[x, y]))
    padded = define(inner[index(x, a.width()), index(y, a.height())])
    output = define(sum(padded[x + dx, y + dy] * weight for dx, dy, weight in TAPS))
    assert_like_numpy(phg.operator(output, inputs=[a]), mode)


# The rows that go before and after an array.
PADS = {
    "constant": lambda a: (np.zeros_like(a[:2]), np.zeros_like(a[:2])),
    "edge": lambda a: (np.concatenate([a[:1], a[:1]]), np.concatenate([a[-1:], a[-1:]])),
    "reflect": lambda a: (a[2:0:-1], a[-2:-4:-1]),
    "symmetric": lambda a: (a[1::-1], a[:-3:-1]),
    "wrap": lambda a: (a[-2:], a[:2]),
}


@pytest.mark.parametrize("mode", PADS)
def test_a_pad_by_concatenation_in_numpy(mode):
    def padded(a):
        before, after = PADS[mode](a)
        return np.concatenate([before, a, after])

    assert_like_numpy(lambda a: stencil(padded(padded(np.exp(a)).T).T, *a.shape), mode)
