"""A scatter over an image adds up what NumPy does, wherever its writes go, on any threads."""

import halide as hl
import numpy as np
import pytest
from pipelines import define, x, y

import pyhalgrad as phg

HEIGHT, WIDTH = 300, 1100
rng = np.random.default_rng(0)
ROWS, COLUMNS = np.indices((HEIGHT, WIDTH))
PLACES = {
    "near": (ROWS + rng.integers(-3, 4, ROWS.shape), COLUMNS + rng.integers(-3, 4, ROWS.shape)),
    "turned": (HEIGHT - ROWS + COLUMNS // 9, WIDTH - COLUMNS),
    "anywhere": (rng.integers(0, HEIGHT, ROWS.shape), rng.integers(0, WIDTH, ROWS.shape)),
    "one place": (0 * ROWS + 5, 0 * ROWS + 7),
    "far outside": (ROWS * 10**6 - 10**8, COLUMNS - 10**9),
    "one stray": (np.where((ROWS == 17) & (COLUMNS == 3), HEIGHT, ROWS), COLUMNS),
}


@pytest.fixture(scope="module")
def scatter():
    a = hl.ImageParam(hl.Float(32), 2, "a")
    rows, columns = (hl.ImageParam(hl.Int(32), 2, name) for name in ("rows", "columns"))
    r, sums = hl.RDom([(0, a.width()), (0, a.height())]), define(hl.f32(0))
    i = hl.clamp(columns[r.x, r.y], 0, a.width() - 1)
    sums[i, hl.clamp(rows[r.x, r.y], 0, a.height() - 1)] += a[r.x, r.y]
    return phg.operator(define(sums[x, y] * 2), inputs=[a, rows, columns])


@pytest.mark.parametrize("where", PLACES)
def test_it_matches_numpy_and_repeats_bit_for_bit(scatter, where):
    rows, columns = map(np.int32, PLACES[where])
    values = rng.random(ROWS.shape, np.float32)
    expected = np.zeros(values.shape)
    np.add.at(expected, (rows.clip(0, HEIGHT - 1), columns.clip(0, WIDTH - 1)), 2 * values)
    results = []
    try:
        for threads in (1, 2, 7):
            phg.set_num_threads(threads)
            results.append(scatter(values, rows, columns))
    finally:
        phg.set_num_threads(None)
    np.testing.assert_allclose(results[0], expected, rtol=1e-6)
    for result in results[1:]:
        np.testing.assert_array_equal(result, results[0])
    assert "in patches" in phg.explain(scatter, values, rows, columns)
