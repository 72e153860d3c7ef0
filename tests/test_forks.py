"""Forks while other threads compile or run kernels."""

import pytest
from processes import run

PRELUDE = """
        import os, signal, sys, threading, time, warnings

        warnings.simplefilter("ignore", DeprecationWarning)

        def child_agrees(check):
            if not (child := os.fork()):
                signal.alarm(200)
                os._exit(not check())
            return os.waitpid(child, 0)[1] == 0

        def slope(power):
            return phg.grad(lambda a: np.sum(np.sin(a) ** power))(np.ones(3))

        def is_right(found, power):
            return np.allclose(found, power * np.sin(1) ** (power - 1) * np.cos(1))
"""


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PYHALGRAD_CACHE_DIR", str(tmp_path))


def test_forking_while_a_thread_compiles():
    found = run(f"""{PRELUDE}
        slope(2)
        results = []
        thread = threading.Thread(target=lambda: results.append(slope(3)))
        thread.start()
        verdicts = set()
        while thread.is_alive():
            verdicts.add(child_agrees(lambda: is_right(slope(3), 3)))
            time.sleep(0.01)
        print(verdicts, is_right(results[0], 3))
    """)
    assert found == "{True} True"


def test_forking_while_threads_run_short_calls():
    found = run(f"""{PRELUDE}
        phg.set_num_threads(2)
        image, stop = np.random.default_rng(0).random((300, 400, 3), np.float32), threading.Event()

        def blurred():
            return phg.filters.gaussian_blur(image, 2.0)

        def busy():
            while not stop.is_set():
                blurred()

        wanted = blurred()
        for _ in range(3):
            threading.Thread(target=busy).start()
        print(sum(child_agrees(lambda: np.array_equal(blurred(), wanted)) for _ in range(40)))
        stop.set()
    """)
    assert found == "40"


def test_a_fork_does_not_wait_for_a_long_call_and_the_child_can_interrupt_its_own():
    found = run(f"""{PRELUDE}
        from endless import FOR_EVER, assert_usable, interrupt, iteration

        def endless():
            iteration(np.ones(1, np.float32), FOR_EVER)

        def in_child():
            interrupt(endless)
            assert_usable()
            return True

        assert_usable()
        threading.Thread(target=endless, daemon=True).start()
        time.sleep(0.2)
        print(child_agrees(in_child))
    """)
    assert found == "True"


def test_a_child_that_exits_leaves_its_parents_work_folder():
    found = run(f"""{PRELUDE}
        from pyhalgrad.runtime import cache

        with cache.work_folder() as folder:
            if not (child := os.fork()):
                slope(2)  # It sweeps, too.
                sys.exit()
            os.waitpid(child, 0)
            print(folder.exists())
        print(folder.exists())
    """)
    assert found.split() == ["True", "False"]


def test_a_thread_can_compile_after_the_main_one_has_ended():
    found = run(f"""{PRELUDE}
        def late():
            threading.main_thread().join()
            print(is_right(slope(2), 2))

        threading.Thread(target=late).start()
    """)
    assert found == "True"
