"""Calls that would run for hours, and signals that come once they are under way."""

import os
import signal
import threading
import time

import halide as hl
import numpy as np

import pyhalgrad as phg

FOR_EVER = 2**31 - 1


def _iteration():
    """One point, and so one tile: only a loop's extent makes it long."""
    start, steps, f = hl.ImageParam(hl.Float(32), 1), hl.Param(hl.Int(32)), hl.Func()
    x, r = hl.Var(), hl.RDom([(0, steps), (0, steps)])
    f[x] = start[x]
    f[x] = hl.cos(f[x]) + hl.f32(r.x < 0)
    return phg.operator(f, inputs=[start, steps])


def _window():
    """Many tiles on a large image, each with storage of its own; one tile on a small image."""
    image, side = hl.ImageParam(hl.Float(32), 2), hl.Param(hl.Int(32))
    x, y, r = hl.Var(), hl.Var(), hl.RDom([(0, side), (0, side)])
    total, f = hl.Func(), hl.Func()
    total[x, y] = hl.sum(hl.cos(image[x, y] * (r.x - r.y)))
    f[x, y] = total[x, y] * total[hl.max(x - 1, 0), y]
    return phg.operator(f, inputs=[image, side])


iteration, window = _iteration(), _window()


def signal_soon(number=signal.SIGINT, cpu_seconds=0.2):
    """The wait is in processor time, so the call has begun however busy the machine is."""
    moment = time.process_time() + cpu_seconds

    def wait_and_send():
        while time.process_time() < moment:
            time.sleep(0.01)
        os.kill(os.getpid(), number)

    threading.Thread(target=wait_and_send, daemon=True).start()


def interrupt(call, cpu_seconds=0.2):
    """Press Ctrl-C during `call`, which must then raise KeyboardInterrupt."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        signal_soon(cpu_seconds=cpu_seconds)
        call()
    except KeyboardInterrupt:
        return
    raise AssertionError("the call ended by itself")


def assert_usable(convert=np.asarray, iteration=iteration):
    found = iteration(convert(np.ones(1, np.float32)), 2)
    np.testing.assert_allclose(found, np.cos(np.cos(np.cos(np.cos([1])))), 1e-5)
