"""Threads, exhausted memory, long runs, and values that could send an index astray."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from processes import run

import pyhalgrad as phg
from pyhalgrad import filters

RNG = np.random.default_rng(0)
IMAGE = RNG.random((201, 303, 3), np.float32)
HOSTILE = [np.nan, np.inf, -np.inf, 3e38, -3e38, 2.0**31, -(2.0**31), 1e-42]


def with_gradients(f, *args):
    output, pullback = phg.vjp(f, *args)
    return output, *pullback(np.ones_like(output))


def hostile_calls(height, width, rng=RNG):
    """The filters whose indices come from data, with a third of that data out of any range."""

    def spoiled(*shape):
        values = rng.choice(HOSTILE, shape)
        return np.where(rng.random(shape) < 0.3, values, rng.random(shape)).astype(np.float32)

    image, grid = spoiled(height, width, 3), spoiled(12, 4, 3, 5)
    # Two of the filters refuse finite values that are far apart.
    near = np.where(np.isfinite(image), image.clip(-20, 20), image)
    return {
        "warp": (image, spoiled(height, width, 2)),
        "bilateral_grid": (near, 0.1),
        "bilateral_slice": (image, spoiled(height, width), grid),
        "local_laplacian": (near, 1.0, 1.0),
    }


def test_eight_threads_get_their_own_results():
    def job(i):
        image = IMAGE[: 100 + 10 * i]
        slope = phg.grad(lambda a: a**3)(float(i))  # All of them want this compiled at once.
        calls = [filters.gaussian_blur(image, 1.0 + i) for _ in range(5)]
        return slope, *calls, *with_gradients(filters.gaussian_blur, image, 1.0 + i)

    with ThreadPoolExecutor(8) as threads:
        found = list(threads.map(job, list(range(8)) * 4))
    np.testing.assert_equal(found, [job(i) for i in range(8)] * 4)


def test_threads_may_share_one_pullback():
    pullback = phg.vjp(filters.gaussian_blur, IMAGE, 2.0)[1]
    cotangents = [IMAGE * i for i in range(16)]
    with ThreadPoolExecutor(8) as threads:
        np.testing.assert_equal(
            list(threads.map(pullback, cotangents)), list(map(pullback, cotangents))
        )


@pytest.mark.parametrize("name", ["gaussian_blur", "bilateral_grid", "warp"])
def test_the_thread_count_changes_no_bit(name):
    image = np.tile(IMAGE, (3, 3, 1))
    args = image, image[..., :2] * 9 if name == "warp" else 0.25
    try:
        found = []
        for count in (1, 2, 5):
            phg.set_num_threads(count)
            found.append(
                b"".join(x.tobytes() for x in with_gradients(getattr(filters, name), *args))
            )
    finally:
        phg.set_num_threads(None)
    assert len(set(found)) == 1


def test_exhausted_memory_is_a_memory_error_and_the_process_goes_on():
    assert (
        run("""
        import resource

        image = np.ones((2000, 2000, 3), np.float32)
        image[-1] = 0  # The grid is as deep as the image's range.
        phg.vjp(phg.filters.bilateral_grid, image[:300], 0.1)[1](image[:300])
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        failures, hard = 0, resource.getrlimit(resource.RLIMIT_AS)[1]
        for megabytes in range(20, 400, 30):
            resource.setrlimit(resource.RLIMIT_AS, (used + (megabytes << 20), hard))
            try:
                phg.vjp(phg.filters.bilateral_grid, image, 0.01)[1](image)
                break
            except MemoryError:
                failures += 1
        resource.setrlimit(resource.RLIMIT_AS, (hard, hard))
        output = phg.vjp(phg.filters.bilateral_grid, image[:300], 0.1)[0]
        print("ok" if failures > 1 and np.allclose(output, 1) else failures)
    """)
        == "ok"
    )


def test_a_result_larger_than_memory_is_refused():
    with pytest.raises(MemoryError):
        phg.jit(lambda a: a[:, None] * a)(np.ones(3_000_000, np.float32))


def test_memory_does_not_grow_over_ten_thousand_calls():
    growth = run("""
        import resource

        rng = np.random.default_rng(0)
        def calls(count):
            for i in range(count):
                image = np.ones((*rng.integers(5, 60, 2), 3), np.float32)
                sigma = rng.uniform(0.5, 1.5)
                if i % 2:
                    phg.filters.gaussian_blur(image, sigma)
                else:
                    phg.vjp(phg.filters.gaussian_blur, image, sigma)[1](image)
            return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()

        before = calls(1500)
        print(calls(10_000) - before)
    """)
    assert int(growth) < 4 << 20


@pytest.mark.parametrize("name", hostile_calls(1, 1))
def test_nan_and_huge_values_do_no_harm(name):
    for height, width in [(1, 1), (5, 3), (67, 131)]:
        args = hostile_calls(height, width)[name]
        found = with_gradients(getattr(filters, name), *args)
        assert [np.shape(x) for x in found] == [np.shape(x) for x in (args[0], *args)]
    clean = [np.where(abs(x) < 2, x, 0.5).astype(np.float32) if np.ndim(x) else x for x in args]
    assert all(np.isfinite(x).all() for x in with_gradients(getattr(filters, name), *clean))


def test_a_nan_pixel_spoils_only_its_neighbours():
    image = IMAGE.copy()
    image[50, 60, 1] = np.nan
    assert np.isnan(phg.vjp(filters.gaussian_blur, image, 1.0)[0]).sum() == 9 * 9


@pytest.mark.parametrize("sigma", [1e-30, 1e-9, 1e-3, 1e9])
@pytest.mark.parametrize("name", ["gaussian_blur", "bilateral_grid"])
def test_an_extreme_sigma_is_refused_or_gives_finite_results(name, sigma):
    try:
        found = with_gradients(getattr(filters, name), IMAGE[:40, :40], sigma)
    except ValueError as error:
        assert "'sigma" in str(error)
    else:
        assert all(np.isfinite(x).all() for x in found)


def exercise():
    """For test_memcheck.py."""
    for height, width in [(1, 1), (3, 17), (35, 67)]:
        calls = hostile_calls(height, width)
        for name, args in {**calls, "gaussian_blur": (calls["warp"][0], 1.3)}.items():
            with_gradients(getattr(filters, name), *args)
