"""A progress bar for a compile that takes long enough for someone at a terminal to wonder."""

import contextlib
import threading
from collections.abc import Iterator

from tqdm import tqdm

PATIENCE = 2.0  # seconds before anything is shown
_LAYOUT = "pyhalgrad: compiling, once for this function |{bar:20}| {n_fmt}/{total_fmt} [{elapsed}]"


class _Bar(tqdm):
    """tqdm's own has a thread and a semaphore, which a fork could find in use."""

    monitor_interval = 0
    _lock = threading.RLock()


_open: list[_Bar] = []  # Only one thread compiles at a time.


@contextlib.contextmanager
def reporting() -> Iterator[None]:
    bar = _Bar(total=1, delay=PATIENCE, disable=None, leave=False, miniters=0, bar_format=_LAYOUT)
    _open.append(bar)
    try:
        yield
    finally:
        _open.pop().close()


def expect(steps: int) -> None:
    for bar in _open[-1:]:
        bar.total += steps


def advance(steps: int = 1) -> None:
    """With 0 steps, it only lets the bar appear."""
    for bar in _open[-1:]:
        bar.update(steps)
