"""Simulate many threads: time every task on one thread, and work out when a pool would finish.

    python benchmarks/scaling.py [OPERATOR ...] [--size HEIGHT WIDTH]

The work is the output and all gradients. Threads take runs of tasks as native/tiles.c has them do,
and wait for each other after each kernel. What a call does outside its kernels counts as serial.
Memory is taken to keep up, so this shows a plan's parallelism, and not a machine's.
"""

import heapq
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from others import parse_arguments
from reference.cases import NAMES, case

import pyhalgrad as phg
from pyhalgrad import filters
from pyhalgrad.api.profiling import measure

THREADS = 16


def makespan(tasks: Sequence[float], threads: int) -> float:
    """When the last thread finishes, if each takes its next run of tasks as soon as it is free."""
    free_at, first = [0.0] * threads, 0
    while first < len(tasks):
        count = max((len(tasks) - first) // (4 * threads), 1)
        heapq.heapreplace(free_at, free_at[0] + sum(tasks[first : first + count]))
        first += count
    return max(free_at)


def speedups(call: Callable[[], Any], threads: int = THREADS) -> tuple[float, float]:
    """Over one thread: of the kernels alone, and of the whole call."""
    phg.set_num_threads(1)
    try:
        measured = measure(call)
    finally:
        phg.set_num_threads(None)
    kernels = [k["tasks"] / 1e9 for timings in measured.timings.values() for k in timings]
    serial = sum(tasks.sum() for tasks in kernels)
    parallel = sum(makespan(tasks[tasks > 0], threads) for tasks in kernels)
    return serial / parallel, measured.seconds / (measured.seconds - serial + parallel)


def output_and_gradients(name: str, height: int, width: int) -> Callable[[], Any]:
    arguments, options = case(name, height, width)
    options.pop("depth", None)
    last = (np.moveaxis(v, 0, -1) if np.ndim(v) == 3 else v for v in arguments.values())
    values = [np.ascontiguousarray(v, np.float32) if np.ndim(v) else v for v in last]
    f = partial(getattr(filters, name), **options)
    return lambda: phg.vjp(f, *values)[1](values[0])


def main() -> None:
    args = parse_arguments(__doc__, "operator", NAMES)
    print(f"| operator | kernels, on {THREADS} threads | whole call |\n|---|---|---|")
    for name in args.operators or NAMES:
        kernels, whole = speedups(output_and_gradients(name, *args.size))
        print(f"| {name} | {kernels:.1f}x | {whole:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
