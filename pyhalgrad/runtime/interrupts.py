"""Ctrl-C for calls that another runtime, such as XLA, makes through a callback.

A call that Python makes needs none of this: it polls for signals, and raises what their handlers
raise. A callback can only report an error in its runtime's own way, and may be on any thread.
"""

import contextlib
import math
import signal
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from functools import partial
from types import FrameType
from typing import Any

from .. import _native  # type: ignore[attr-defined]

_GRACE_SECONDS = 0.5
_deadline = math.inf  # after which every callback stops


class _Listener:
    """Decides whether a Ctrl-C stops a call that runs in the background.

    It does once the program has dropped the results that it was waiting for at the time. One that
    is still held may be hours of training, and is given up only at a second Ctrl-C.
    """

    def __init__(self, unfinished: Callable[[], list[Any]]) -> None:
        self.unfinished, self.interrupts_before = unfinished, _native.count_interrupts()
        self.results: list[weakref.ref] | None = None
        self.is_replacing = False  # as in `state = step(state)`, so `results` may be out of date

    def should_stop(self) -> bool:
        held = list(map(weakref.ref, self.unfinished()))
        is_dropped = [result() is None for result in self.results or ()]
        count = _native.count_interrupts() - self.interrupts_before
        if not count or self.results is None:
            self.is_replacing |= any(is_dropped)
            self.results = held
            return False
        if signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return False
        return count > 1 or not held or (all(is_dropped) and not self.is_replacing)


class _Current(threading.local):
    watch: _Listener


_current = _Current()


def _check_deadline() -> None:
    if time.monotonic() > _deadline:
        raise RuntimeError("Python is exiting after a Ctrl-C")


def callback(
    function: Callable[[Any], Any],
    report: Callable[[BaseException, Any], Any],
    unfinished: Callable[[], list[Any]],
) -> Callable[[Any], Any]:
    """Run `function(argument)`; if it raises or is interrupted, `report(error, argument)`.

    `unfinished()` gives the results that the program holds and that are still being computed.
    """

    def start(argument: Any) -> Any:
        _current.watch = _Listener(unfinished)
        _check_deadline()
        return function(argument)

    def poll() -> None:
        _check_deadline()
        if _current.watch.should_stop():
            raise RuntimeError("Ctrl-C stopped the computation that this depends on")

    def on_error(error: BaseException, argument: Any) -> Any:
        reported = report(error, argument)
        if not isinstance(error, Exception) and (caller := sys._getframe().f_back):
            _raise_on_return(caller, error)
        return reported

    return partial(_native.call_guarded, start, on_error, poll)


def _raise_on_return(caller: FrameType, error: BaseException) -> None:
    """Have `caller` see KeyboardInterrupt or SystemExit, not the runtime's report of it.

    Only a trace function can replace an exception. Python removes one that raises.
    """

    def replace(*_: Any) -> None:
        raise error

    if sys.gettrace() is None:  # A debugger's stays.
        caller.f_trace = replace
        sys.settrace(lambda *_: None)


@contextlib.contextmanager
def exiting() -> Iterator[None]:
    """Surrounds the wait for callbacks as Python exits, and cuts it short after any Ctrl-C."""
    global _deadline
    if _native.count_interrupts():
        _deadline = time.monotonic() + _GRACE_SECONDS
    yield
    _deadline = math.inf
