"""Measure where a call's time and memory go."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .. import _native  # type: ignore[attr-defined]
from ..runtime.executable import Executable, watching

_SECONDS, _LEAST_CALLS, _MOST_CALLS = 0.2, 3, 100
_SHOWN = 0.005  # of the kernels' time; a stage that takes less is not listed


class Measured(NamedTuple):
    seconds: float
    timings: dict[Executable, np.ndarray]  # for each program that ran, a `TIMING` for each kernel
    bytes_before: int


def measure(call: Callable[[], Any]) -> Measured:
    """The fastest of a few calls, after one that compiles and takes memory from the system."""
    call()
    calls: list[Measured] = []
    while len(calls) < _LEAST_CALLS or (
        len(calls) < _MOST_CALLS and sum(c.seconds for c in calls) < _SECONDS
    ):
        before, start = _native.bytes_in_use(), time.perf_counter()
        with watching() as timings:
            call()
        calls.append(Measured(time.perf_counter() - start, timings, before))
    return min(calls, key=lambda measured: measured.seconds)


def profile(f: Callable, *args: Any, **named: Any) -> str:
    """Each kernel's measured time and memory in `f(*args)`, which is called several times.

    `f` is any function that calls operators or transforms, on the CPU.
    """
    measured = measure(lambda: f(*args, **named))
    total = sum(timings["wall"].sum() for timings in measured.timings.values())
    if not total:
        raise ValueError(
            "the function runs no compiled program on the CPU, so there is nothing to profile"
        )
    lines = [f"{1e3 * measured.seconds:.3f} ms for the call, {total / 1e6:.3f} ms of it in kernels"]
    lines.append(f"{'ms':>9} {'share':>6} {'MB':>8}")
    for number, (executable, timings) in enumerate(measured.timings.items()):
        lines += [f"program {number}"] * (len(measured.timings) > 1)
        lines += _kernels(executable, timings, total, measured.bytes_before)
    return "\n".join(lines)


def _kernels(executable: Executable, timings: np.ndarray, total: int, before: int) -> Iterator[str]:
    """A kernel's time is shared among its stages by the threads' time in each."""
    for i, ((phase, stages), timing) in enumerate(
        zip(executable.info["kernels"], timings, strict=True)
    ):
        wall, runs = timing["wall"], timing["runs"]
        if not runs:
            continue
        notes = ", in the pullback" * phase + f", run {runs} times" * int(runs > 1)
        memory = max(timing["bytes"] - before, 0) / 1e6
        yield f"{wall / 1e6:9.3f} {wall / total:6.1%} {memory:8.1f}  kernel {i}{notes}"
        shares = timing["stages"] * (wall / max(timing["stages"].sum(), 1))
        for name, spent in zip(stages, shares, strict=False):
            if spent >= _SHOWN * total:
                yield f"{spent / 1e6:9.3f} {spent / total:6.1%} {'':8}    {name}"
