"""The compiler's child processes: Halide's workers and the C compiler.

Each leads a process group of its own. A terminal's Ctrl-C then reaches Python alone, whose handler
decides whether compiling goes on, and a child can be killed together with whatever it started.

No thread is used. Python's thread pools take a lock that a fork in another thread may be holding
while it waits for this compile, and they refuse work once the interpreter has begun to exit.
"""

import contextlib
import json
import os
import selectors
import signal
import subprocess
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ..errors import CompileError
from ..target import available_cpus, memory_room
from . import progress

_MOST_WORKERS = 8
_WORKER_BYTES = 300 << 20
_DONE = b"\ndone "  # A worker's answer is this, its error or null as JSON, and a newline.


@contextlib.contextmanager
def _child(command: Sequence[str], variables: Mapping[str, str]) -> Iterator[Any]:
    with subprocess.Popen(
        command,
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, **variables},
        process_group=0,
    ) as child:
        try:
            yield child
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
                child.wait()


def run(command: Sequence[str], variables: Mapping[str, str]) -> tuple[int, str]:
    """A command's exit status and all that it printed. `variables` add to its environment."""
    with _child(command, variables) as child:
        output = child.communicate()[0]
    return child.returncode, output.decode(errors="replace")


def worker_count() -> int:
    """How many processes may compile at once."""
    return max(min(available_cpus(), memory_room() // _WORKER_BYTES, _MOST_WORKERS), 1)


def ask_workers(
    command: Sequence[str], variables: Mapping[str, str], requests: Iterable[Any], count: int
) -> None:
    """Have workers carry out `count` requests, each sent as a line of JSON once it is made."""
    with contextlib.ExitStack() as stack:
        busy = stack.enter_context(selectors.DefaultSelector())
        workers = min(count, worker_count())
        idle = [stack.enter_context(_child(command, variables)) for _ in range(workers)]
        waiting: deque[Any] = deque()
        progress.expect(count)

        def advance(timeout: float | None) -> None:
            for key, _ in busy.select(timeout):
                worker, said = key.data
                if _has_finished(worker, said):
                    busy.unregister(key.fileobj)
                    idle.append(worker)
                    progress.advance()
            while idle and waiting:
                worker = idle.pop()
                _send(worker, waiting.popleft())
                busy.register(worker.stdout, selectors.EVENT_READ, (worker, bytearray()))

        for request in requests:
            waiting.append(request)
            advance(0)
        while busy.get_map():
            advance(None)


def _send(worker: Any, request: Any) -> None:
    line = f"{json.dumps(request)}\n".encode()
    with contextlib.suppress(BrokenPipeError):  # Its output will say why it ended.
        while line:
            line = line[worker.stdin.write(line) :]


def _has_finished(worker: Any, said: bytearray) -> bool:
    """Add to `said` what a worker has printed. Raises if it failed."""
    more = worker.stdout.read(1 << 16)
    if not more:
        if worker.wait() == -signal.SIGKILL:
            raise CompileError("Halide was killed while compiling, perhaps for lack of memory")
        last_words = said[-2000:].decode(errors="replace")
        raise CompileError(f"Halide stopped while compiling a kernel: {last_words}")
    said += more
    answer, newline, _ = said.partition(_DONE)[2].partition(b"\n")
    if newline and (error := json.loads(answer)):
        raise CompileError(f"Halide could not compile a kernel: {error}")
    return bool(newline)
