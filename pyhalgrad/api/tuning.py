"""A measured search over plans."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..runtime import programs, settings
from ..runtime.executable import Executable, watching
from ..runtime.settings import Settings
from ..target import host_targets
from ..tracing.graph import compiled_with, structure_key

# Tile sizes come first: they are arguments of the kernels, so trying one compiles only the driver.
_CHOICES: dict[str, tuple[Any, ...]] = {
    "tile_height": (2, 0.5, 4),
    "tile_width": (2, 0.5, 0.25),
    "scalars_forward": (True, False),
    "memory_weight": (3, 0.3),
}
_GAIN = 0.97  # A smaller one is as likely to be noise.
_TIMING_SECONDS = 0.2


@dataclass
class Tuning:
    """Seconds for one call, and the number of plans that were timed."""

    before: float
    after: float
    tried: int


def _measure(call: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < _TIMING_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def tune(f: Callable, *args: Any, seconds: float = 60, **named: Any) -> Tuning:
    """Time other plans for the CPU programs that `f(*args)` runs, and keep the fastest.

    No new plan is started after `seconds`. The winners serve every size from then on, in any
    process or CMake build that uses the same cache folder.
    """
    if not seconds > 0:
        raise ValueError(f"`seconds` must be positive, not {seconds}")
    deadline = time.monotonic() + seconds
    with watching() as used:
        f(*args, **named)
    on_cpu = [e for e in used if not (e.origin[1] and e.origin[1].device)]
    if not on_cpu:
        raise ValueError(
            "the function runs no compiled program on the CPU, so there is nothing to tune"
        )
    best = _measure(lambda: f(*args, **named))
    result = Tuning(best, best, 1)
    for executable in on_cpu:
        _search(executable, lambda: f(*args, **named), result, deadline)
    return result


def _search(
    executable: Executable, call: Callable[[], Any], result: Tuning, deadline: float
) -> None:
    structure, target = executable.origin
    symbol = programs.program_symbol(structure_key(structure), target or host_targets()[0])
    best: Settings = settings.stored(symbol)
    try:
        for name, value in ((name, value) for name, values in _CHOICES.items() for value in values):
            trial = best._replace(**{name: value})
            if trial == best or time.monotonic() > deadline:
                continue
            executable.become(compiled_with(structure, target, trial))
            measured = _measure(call)
            result.tried += 1
            if measured < _GAIN * result.after:
                best, result.after = trial, measured
                settings.store(symbol, best)
    finally:
        executable.become(compiled_with(structure, target, best))
