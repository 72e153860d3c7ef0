"""The list of passes, what is compiled once, and what users see of compiling and running."""

import io
import logging
import re

import numpy as np
import pytest

import pyhalgrad as phg
from pyhalgrad import compile, filters
from pyhalgrad.codegen import progress
from pyhalgrad.machine import Machine
from pyhalgrad.target import host_targets
from pyhalgrad.tracing.graph import plan_for, recording

rng = np.random.default_rng(0)
IMAGE = rng.random((70, 300, 3), np.float32)


@pytest.fixture
def empty_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("PYHALGRAD_CACHE_DIR", str(tmp_path))


def plan_of(f, *arguments):
    with recording() as programs:
        phg.vjp(f, *arguments)
    return plan_for(programs[0], host_targets()[0])[0]


def test_the_passes_for_speed_change_no_result(monkeypatch, empty_cache):
    def results(unused):
        def f(image, flow):
            moved = filters.warp(filters.gaussian_blur(image, 1.0), flow)
            return np.sum(moved * moved, axis=-1) + unused * 0

        output, pullback = phg.vjp(f, IMAGE, 5 * IMAGE[::-1, :, :2])
        return output, *pullback(np.cos(output))

    expected, listed, ran = results(np.float32(0)), compile.passes, []

    def needed(machine):
        ran.append(machine)
        return [p for p in listed(machine) if not p.is_for_speed]

    monkeypatch.setattr(compile, "passes", needed)
    # An array in the scalar's place makes it another program, which is planned afresh.
    for ours, theirs in zip(results(np.zeros(300, np.float32)), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    assert ran


def test_the_log_has_the_ir_after_every_pass(caplog):
    with caplog.at_level(logging.DEBUG, "pyhalgrad.passes"):
        phg.explain(lambda a: np.tanh(a) + 1, IMAGE)
    logged = [re.match(r"after (\w+):\n.*tanh", text, re.DOTALL)[1] for text in caplog.messages]
    assert logged == [p.name for p in compile.passes(Machine())]


def test_more_rounds_of_an_iteration_need_little_more_code():
    def rounds(count):
        def diffuse(a):
            for _ in range(count):
                above, left = (
                    np.concatenate([a[:1], a[:-1]]),
                    np.concatenate([a[:, :1], a[:, :-1]], 1),
                )
                a = np.tanh(a + above + left)
            return a

        return plan_of(diffuse, IMAGE[..., 0])

    assert len(rounds(24).all_code) < 1.5 * len(rounds(12).all_code)


def test_a_profile_accounts_for_each_phase_by_name():
    def step():
        return phg.vjp(filters.gaussian_blur, IMAGE, 2.0)[1](IMAGE)

    text = phg.profile(step)
    shares = re.findall(r"([\d.]+)% +[\d.]+  kernel \d+", text)
    assert sum(map(float, shares)) == pytest.approx(100, abs=1)
    assert "in the pullback" in text
    assert "blur" in text


def test_a_profile_needs_a_compiled_program():
    with pytest.raises(ValueError, match="nothing to profile"):
        phg.profile(lambda: 1)


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_slow_compile_shows_progress_only_on_a_terminal(monkeypatch, empty_cache, is_terminal):
    screen = io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr(progress, "PATIENCE", 1e-6)
    phg.jit(lambda a: np.cbrt(a).sum(axis=int(is_terminal)))(IMAGE)
    assert ("compiling" in screen.getvalue()) == is_terminal
