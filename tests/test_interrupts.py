"""Ctrl-C and other signals during calls and compiles. A call that ignored them would never end."""

import os
import signal
import time

import psutil
import pytest
from processes import output_of, run, start

PRELUDE = """
        import os, signal, time
        from endless import FOR_EVER, assert_usable, interrupt, iteration, signal_soon, window

        one = np.ones(1, np.float32)
"""
CALLS = {
    "a loop": "iteration(one, n)",
    "one tile": "window(np.ones((3, 3), np.float32), n)",
    "many tiles": "window(np.ones((900, 900), np.float32), min(n, 2000))",
}


@pytest.mark.parametrize("name", CALLS)
def test_ctrl_c_stops_a_call_and_its_threads(name):
    found = run(f"""{PRELUDE}
        import psutil

        def call(n):
            return {CALLS[name]}

        wanted = call(2)
        threads = psutil.Process().num_threads()
        for _ in range(3):
            interrupt(lambda: call(FOR_EVER))
        time.sleep(0.1)
        print(np.array_equal(call(2), wanted), psutil.Process().num_threads() - threads)
    """)
    assert found == "True 0"


def test_an_interrupted_call_gives_back_its_results_its_tape_and_its_tiles_storage():
    growth = run(f"""{PRELUDE}
        import psutil

        def call(n):
            return phg.vjp(lambda a: window(window(a, 1), n), image)

        image, sizes = np.ones((1500, 1500), np.float32), []
        call(1)
        for _ in range(12):
            interrupt(lambda: call(FOR_EVER), 0.1)
            time.sleep(0.02)  # The thread that sent the signal ends.
            sizes.append(psutil.Process().memory_info().data)
        print(np.median(np.diff(sizes)))
    """)
    assert float(growth) == 0


def test_a_handler_runs_during_a_call_which_goes_on_unless_it_raises():
    found = run(f"""{PRELUDE}
        def handler(number, frame):
            calls.append(number)
            assert_usable()
            if len(calls) == 3:
                raise TimeoutError
            signal_soon(signal.SIGALRM if len(calls) == 1 else signal.SIGINT)

        calls = []
        assert_usable()
        for number in (signal.SIGINT, signal.SIGALRM, signal.SIGURG):
            signal.signal(number, handler)
        signal_soon()
        try:
            iteration(one, FOR_EVER)
        except TimeoutError:
            signal.signal(signal.SIGALRM, signal.SIG_IGN)
            calls.clear()
            signal.raise_signal(signal.SIGURG)  # The signal that stops threads is ours again.
            print(calls == [signal.SIGURG])
    """)
    assert found == "True"


def test_a_long_call_that_signals_do_not_stop_gives_the_right_result():
    error = run(f"""{PRELUDE}
        image, side = np.random.default_rng(0).random((200, 200), np.float32) / 100, 150
        signal.signal(signal.SIGALRM, lambda *_: None)
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.01)
        found = window(image, side)
        signal.setitimer(signal.ITIMER_REAL, 0)
        total = abs(np.exp(1j * image[..., None] * np.arange(side)).sum(-1)) ** 2
        print(abs(found / (total * total[:, np.r_[0, :199]]) - 1).max())
    """)
    assert float(error) < 1e-2


def test_ctrl_c_stops_a_call_from_pytorch_and_its_backward():
    run(f"""{PRELUDE}
        import torch

        def output(side):
            return window(torch.ones((400, 400), requires_grad=True), side).sum()

        output(1).backward()
        interrupt(lambda: output(FOR_EVER))
        interrupt(output(60).backward, 0.01)
        assert_usable(torch.tensor)
    """)


JAX = f"""{PRELUDE}
        import jax

        def jitted(steps):
            # XLA runs a program on the caller's thread unless its own operations look costly.
            extra = lambda a: jax.numpy.ones((200, 200)) * a @ (jax.numpy.ones((200, 200)) * a)
            f = lambda a: (iteration(a, steps), extra(a) if IN_BACKGROUND else 0)
            compiled = jax.jit(f).lower(one).compile()
            return lambda a, steps=None: compiled(a)[0]

        endless, brief = jitted(FOR_EVER), jitted(2)
"""


@pytest.mark.parametrize("in_background", [False, True])
def test_ctrl_c_stops_a_call_from_jax(in_background):
    run(f"""
        IN_BACKGROUND = {in_background}{JAX}
        assert_usable(jax.numpy.asarray)
        interrupt(lambda: iteration(jax.numpy.ones(1), FOR_EVER))
        interrupt(lambda: endless(one).block_until_ready())
        assert_usable(iteration=brief)
    """)


def test_a_jax_result_that_is_still_held_outlasts_one_ctrl_c_but_not_two_nor_the_exit():
    found = run(f"""
        IN_BACKGROUND = True{JAX}
        held = endless(one)
        interrupt(held.block_until_ready)
        time.sleep(0.3)
        print(held.is_ready())
        interrupt(lambda: time.sleep(600))
        try:
            np.asarray(held)
        except jax.errors.JaxRuntimeError as error:
            print("Ctrl-C" in str(error))
        held = endless(one)
        interrupt(held.block_until_ready)
    """)
    assert found.split() == ["False", "True"]


@pytest.fixture
def slow_linker(tmp_path):
    """Variables for a process whose C compiler, with a child of its own, waits for a file."""
    script = tmp_path / "cc"
    script.write_text(
        f'#!/bin/sh\ncd "{tmp_path}"\n(touch started; until [ -e go ]; do sleep 0.02; done) &\n'
        'wait\nexec cc "$@"\n'
    )
    script.chmod(0o755)
    (tmp_path / "tmp").mkdir()
    return {"CC": script, "PYHALGRAD_CACHE_DIR": tmp_path / "cache", "TMPDIR": tmp_path / "tmp"}


def press_ctrl_c_while_linking(process, folder):
    """As a terminal does, for the whole process group. Gives the processes that it had started."""
    while not (folder / "started").exists():
        assert process.poll() is None, process.communicate()
        time.sleep(0.01)
    children = psutil.Process(process.pid).children(recursive=True)
    os.killpg(process.pid, signal.SIGINT)
    return children


def test_ctrl_c_during_a_compile_ends_its_processes_and_leaves_no_files(slow_linker, tmp_path):
    code = """
        import os, signal

        os.setpgrp()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            phg.grad(lambda a: a * a * a)(2.0)
        except KeyboardInterrupt:
            del os.environ["CC"]
            print(phg.grad(lambda a: a * a * a)(2.0))
    """
    process = start(code, **slow_linker)
    children = press_ctrl_c_while_linking(process, tmp_path)
    assert output_of(process) == "12.0"
    assert all(not c.is_running() or c.status() == psutil.STATUS_ZOMBIE for c in children)
    assert not list((tmp_path / "tmp").iterdir())


def test_a_compile_outlasts_a_ctrl_c_that_the_program_handles(slow_linker, tmp_path):
    code = f"""
        import os, signal

        os.setpgrp()
        signal.signal(signal.SIGINT, lambda *_: open({str(tmp_path / "go")!r}, "w").close())
        print(phg.grad(lambda a: a * a * a)(2.0))
    """
    process = start(code, **slow_linker)
    press_ctrl_c_while_linking(process, tmp_path)
    assert output_of(process) == "12.0"
