"""Check, time and weigh one contender, in a process of its own with limits on time and memory."""

import ctypes
import gc
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import psutil

from . import oracle
from .contenders import CONTENDERS, OURS, Run
from .problem import Problem, result_names

Row = dict[str, Any]
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


@dataclass(frozen=True)
class Settings:
    device: str
    threads: int
    seconds: float
    time_limit: float
    memory_limit: float


def _status_bytes(field: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


def _weighed(run: Run) -> tuple[Any, int]:
    """A call's results, and how far it raised the resident memory."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = _status_bytes("VmRSS")
    results = run()
    return results, _status_bytes("VmHWM") - before


def keep_freed_memory() -> None:
    """Page faults on fresh blocks can triple a peer's time."""
    for option, value in ((M_ARENA_MAX, 1), (M_TRIM_THRESHOLD, -1), (M_MMAP_MAX, 0)):
        ctypes.CDLL(None).mallopt(option, value)


def median_ms(run: Callable[[], object], seconds: float) -> float:
    """Of at least three calls, unless those would take more than six times `seconds`."""
    times: list[float] = []
    total = 0.0
    while total < seconds or (len(times) < 3 and total < 4 * seconds):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
        total += times[-1]
    return 1e3 * statistics.median(times)


def time_contender(
    settings: Settings, problem: Problem, peer: str, works: list[str]
) -> Iterator[Row]:
    """Peers are timed twice: as they come, and with glibc keeping freed blocks for reuse."""
    twice = peer != OURS and settings.device == "cpu"
    if twice:
        ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)  # This one only works before any thread starts.
    contender = CONTENDERS[peer](problem, settings.device)
    names, seconds = list(problem.inputs()[0]), settings.seconds / (2 if twice else 1)
    timed = {}
    for work in works:
        try:
            start = time.perf_counter()
            run = contender.prepare(work)
            (contender.warm_up(work) if contender.warm_up else run)()
            row: Row = {"work": work, "first_s": time.perf_counter() - start, "malloc": "default"}
            results, peak = _weighed(run)
        except Exception as error:
            yield {
                "work": work,
                "failed": f"{type(error).__name__}: {' '.join(str(error).split())}",
            }
            continue
        keys = result_names(work, names)
        found = {key: contender.planar(key, x) for key, x in zip(keys, results, strict=True)}
        if settings.device == "cpu":
            row["peak_mb"] = max(peak - sum(x.nbytes for x in found.values()), 0) / 1e6
        row["wrong"] = oracle.fault(problem, work, found, contender.slack)
        del results, found
        timed[work] = run, row | {"ms": median_ms(run, seconds)}
        yield timed[work][1]
    if twice:
        keep_freed_memory()
        for run, row in timed.values():
            if not row["wrong"]:
                run()
                if (ms := median_ms(run, seconds)) < row["ms"]:
                    yield row | {"ms": ms, "malloc": "reuse"}


def solve(settings: Settings, problem: Problem) -> Iterator[Row]:
    oracle.solve(problem)
    yield {}


def card(settings: Settings) -> Iterator[Row]:
    """The GPU's name, and the bytes that a copy reads and writes in a second."""
    import torch

    source = torch.zeros(1 << 28, device="cuda")
    copy = source.clone()
    ms = median_ms(lambda: (copy.copy_(source), torch.cuda.synchronize()), settings.seconds)
    yield {"gpu": torch.cuda.get_device_name(), "copy_gb_s": 2 * source.nbytes / ms / 1e6}


def _serve(
    pipe: Connection, job: Callable[..., Iterator[Row]], settings: Settings, *args: Any
) -> None:
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: settings.threads])
    for name in ("OMP_NUM_THREADS", "HL_NUM_THREADS", "OPENCV_FOR_THREADS_NUM"):
        os.environ[name] = str(settings.threads)
    os.environ["JAX_PLATFORMS"] = settings.device
    for row in job(settings, *args):
        pipe.send(row)


def isolated(
    job: Callable[..., Iterator[Row]], settings: Settings, *args: Any
) -> tuple[list[Row], str | None]:
    """The rows that `job` gave in a new process, and what stopped it early if anything did."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(sender, job, settings, *args))
    process.start()
    sender.close()
    rows: list[Row] = []
    watched, deadline = psutil.Process(process.pid), time.monotonic() + settings.time_limit
    try:
        while time.monotonic() < deadline:
            if receiver.poll(0.1):
                rows.append(receiver.recv())
                deadline = time.monotonic() + settings.time_limit
            elif watched.memory_info().rss > settings.memory_limit:
                return rows, f"needed more than {settings.memory_limit / 1e9:.3g} GB"
        return rows, f"took more than {settings.time_limit:g} s"
    except EOFError:
        process.join()
        return rows, f"ended with status {process.exitcode}" if process.exitcode else None
    finally:
        process.kill()
        process.join()
