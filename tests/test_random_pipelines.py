"""Random pipelines: scheduled against unscheduled, gather against scatter, adjoints, differences.

random_use.py runs them as users do. Any range of seeds:
 python tests/test_random_pipelines.py FIRST LAST [--checks NAME...]
"""

import argparse
import functools
import signal
import time
import traceback
import warnings
from unittest import mock

import halide as hl
import numpy as np
import pytest
from interpreter import interpreted
from random_pipelines import RandomPipeline
from random_use import check_used, operator_of

import pyhalgrad as phg
from pyhalgrad.ad import transpose
from pyhalgrad.codegen import toolchain as backend
from pyhalgrad.ir.walk import Transformer
from pyhalgrad.target import host_targets
from pyhalgrad.tracing.graph import plan_for, recording

STEP = 1e-6
PATIENCE = 120  # seconds for one seed
SIDES = [1, 1, 2, 3, 4, 5, 6, 7]

pytestmark = pytest.mark.filterwarnings("ignore::pyhalgrad.ZeroGradientWarning")


def as_written(pipeline):
    """Every update stays the serial loop that Halide defines it to be."""
    with mock.patch("pyhalgrad.tracing.templates.classify_updates", Transformer):
        return operator_of(pipeline)


def in_halide(pipeline):
    kernel = pipeline.output.compile_to_callable(pipeline.inputs)

    def run(a, b, guide, taps, gain, *fixed):
        a, b = (np.moveaxis(v, 2, 0).copy() if v.ndim == 3 else v for v in (a, b))
        output = np.empty_like(a)
        kernel(a, b, guide, taps, float(gain), *fixed, output)
        return np.moveaxis(output, 0, 2) if output.ndim == 3 else output

    return run


def dot(left, right):
    return sum(np.vdot(np.float64(u), np.float64(v)) for u, v in zip(left, right, strict=True))


def assert_close(what, got, wanted, tolerance):
    for i, (u, v) in enumerate(zip(got, wanted, strict=True)):
        assert np.shape(u) == np.shape(v), what
        error, scale = np.max(np.abs(u - v)), max(np.max(np.abs(v)), 1)
        assert error <= tolerance * scale, f"{what} {i} is off by {error:.3g} at scale {scale:.3g}"


def assert_adjoint(what, tangents, pushed, cotangents, pulled, tolerance):
    scale = dot(map(np.abs, cotangents), map(np.abs, pushed)) + 1
    gap = abs(dot(cotangents, pushed) - dot(pulled, tangents))
    assert gap <= tolerance * scale, f"{what}: the adjoint identity is off by {gap / scale:.3g}"


def assert_slopes(what, f, point, tangents, values, pushed, tolerance):
    """Against the nearer one-sided difference where the two differ, since that is a kink."""
    up, down = (
        f(*(x + s * d for x, d in zip(point, tangents, strict=True))) for s in (STEP, -STEP)
    )
    for u, v, y, d in zip(up, down, values, pushed, strict=True):
        right, left = (u - y) / STEP, (y - v) / STEP
        smooth = np.abs(right - left) < 1e-4 * (1 + np.abs(right))
        assert_close(
            what,
            [np.where(smooth, d, 0)],
            [np.where(smooth, (right + left) / 2, 0)],
            10 * tolerance + 1e-4,
        )


def problem(pipeline, height, width):
    point, fixed = pipeline.arguments(height, width, seed=height * width + pipeline.small() + 3)
    rng = np.random.default_rng(1)
    tangents = [rng.uniform(-1, 1, np.shape(x)) for x in point]
    return point, fixed, tangents, rng.uniform(-1, 1, point[0].shape)


def derivatives(operator, fixed, point, tangents, cotangent):
    """The value, its tangent and the gradients, as one program."""

    @phg.jit
    def fused(point, tangents, cotangent, fixed):
        def f(*values):
            return operator(*values, *fixed)

        return *phg.jvp(f, point, tangents), phg.vjp(f, *point)[1](cotangent)

    return fused(tuple(point), tuple(tangents), cotangent, fixed)


def check_interpreted(seed):
    pipeline = RandomPipeline(seed)
    operator = operator_of(pipeline)
    point, fixed, tangents, cotangent = problem(pipeline, *(pipeline.pick(*SIDES) for _ in "yx"))

    def gradients(*values):
        return phg.vjp(lambda *x: operator(*x, *fixed), *values)[1](cotangent)

    with interpreted():
        value, pushed, pulled = derivatives(operator, fixed, point, tangents, cotangent)
        plain = as_written(pipeline)
        assert_close("the value", [value], [plain(*point, *fixed)], 1e-10)
        assert_slopes(
            "the tangent", lambda *x: [plain(*x, *fixed)], point, tangents, [value], [pushed], 0
        )
        assert_adjoint("first order", tangents, [pushed], [cotangent], pulled, 1e-10)
    scattering = functools.partial(transpose.vjp, solve=False)
    with interpreted(), mock.patch.object(transpose, "vjp", scattering):
        gradient = phg.jit(gradients)
        assert_close("the gather for input", pulled, gradient(*point), 1e-10)
        if seed % 4:
            return
        ahead = [
            gradient(*(x + s * d for x, d in zip(point, tangents, strict=True)))
            for s in (STEP, -STEP)
        ]
    with interpreted():
        if seed % 8:
            curved = phg.jvp(gradients, point, tangents)[1]
        else:  # A Hessian is symmetric, so reverse over reverse gives the same product.
            curved = phg.jit(lambda *x: phg.vjp(gradients, *x)[1](tuple(tangents)))(*point)
    assert_slopes("the second order", lambda *_: ahead.pop(0), point, tangents, pulled, curved, 0)


def check_compiled(seed):
    """One kernel for every size: Halide's own JIT has the value, and the interpreter the rest."""
    exact, bits = RandomPipeline(seed), (64, 32, 32)[seed % 3]
    operator = operator_of(RandomPipeline(seed, bits))
    reference = operator_of(exact) if exact.wraps else in_halide(exact)
    tolerance, real = (1e-9, np.float64) if bits == 64 else (2e-4, np.float32)
    for height, width in [(1, 1), (exact.pick(*SIDES), exact.pick(9, 17, 33)), (70, 300)]:
        point, fixed, tangents, cotangent = problem(exact, height, width)
        given = [real(x) for x in point], [real(d) for d in tangents], real(cotangent)
        with mock.patch.object(backend, "CHECKED", seed % 4 > 0):
            value, pushed, pulled = derivatives(operator, fixed, *given)
        wanted = reference(*point, *fixed)
        assert_close(f"at {height}x{width} the value", [value], [wanted], tolerance)
        assert_adjoint(f"at {height}x{width}", tangents, [pushed], [cotangent], pulled, tolerance)
        if bits == 64:
            f = functools.partial(lambda fixed, *x: [reference(*x, *fixed)], fixed)
            assert_slopes(
                f"at {height}x{width} the tangent", f, point, tangents, [wanted], [pushed], 0
            )
        if width < 100:
            with interpreted():
                _, tangent, gradients = derivatives(operator, fixed, *given)
            assert_close(
                f"at {height}x{width} derivative",
                [pushed, *pulled],
                [tangent, *gradients],
                tolerance,
            )


def check_planned(seed):
    """The scheduler finds a plan. It costs a tenth of what compiling does."""
    pipeline = RandomPipeline(seed, 32)
    point, fixed, _, cotangent = problem(pipeline, 5, 5)
    operator = operator_of(pipeline)
    with recording() as programs:
        phg.vjp(lambda *x: operator(*x, *fixed), *map(np.float32, point))[1](cotangent)
    assert plan_for(programs[0], host_targets()[0])[0].kernels


@pytest.mark.parametrize("seed", range(40))
def test_derivatives_agree_with_differences_scatters_and_each_other(seed):
    check_interpreted(seed)


@pytest.mark.parametrize("seed", range(10))
def test_every_pipeline_can_be_planned(seed):
    check_planned(seed)


@pytest.mark.parametrize("seed", range(1, 5))
def test_scheduled_code_agrees_with_unscheduled(seed):
    check_compiled(seed)


@pytest.mark.parametrize("seed", range(12))
def test_what_users_run_agrees_with_unscheduled_code_and_with_its_adjoint(seed):
    check_used(seed)


CHECKS = {
    "interpreted": check_interpreted,
    "planned": check_planned,
    "compiled": check_compiled,
    "used": check_used,
}


def give_up(number, frame):
    raise TimeoutError(f"not done after {PATIENCE} s")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int)
    parser.add_argument("last", type=int)
    parser.add_argument("--checks", nargs="+", choices=list(CHECKS), default=list(CHECKS))
    args = parser.parse_args()
    warnings.simplefilter("ignore", phg.ZeroGradientWarning)
    signal.signal(signal.SIGALRM, give_up)
    failures = 0
    for seed in range(args.first, args.last + 1):
        for check in map(CHECKS.get, args.checks):
            start, outcome = time.perf_counter(), "ok"
            try:
                signal.alarm(PATIENCE)
                check(seed)
            except (Exception, hl.HalideError) as error:
                where = traceback.extract_tb(error.__traceback__)[-1]
                outcome = f"FAILED in {where.name}:{where.lineno} {error!r:.300}"
                failures += 1
            print(seed, check.__name__, f"{time.perf_counter() - start:.2f} s", outcome, flush=True)
    raise SystemExit(bool(failures))


if __name__ == "__main__":
    main()
