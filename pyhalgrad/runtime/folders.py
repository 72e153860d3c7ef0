"""Work folders that do not outlive their process for long, even if it is killed.

A process holds a lock on each of its folders, which the system drops however the process ends.
Locks on folders do not pass between machines, so a folder's name says which machine made it.
"""

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from hashlib import blake2b
from pathlib import Path

PREFIX = "phg_work_"
_ABANDONED = 24 * 3600  # seconds after which another machine's process is taken to be dead


def _local_prefix() -> str:
    return f"{PREFIX}{blake2b(os.fsencode(os.uname().nodename), digest_size=4).hexdigest()}_"


def _is_taken(descriptor: int) -> bool:
    """Lock a folder, unless another process has."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _claim(folder: Path, stack: contextlib.ExitStack) -> bool:
    """False if another process's sweep found the new folder before it was locked."""
    try:
        return not _is_taken(stack.enter_context(_opened(folder))) and folder.exists()
    except FileNotFoundError:
        return False
    except OSError:  # The file system has no locks, so no sweep can get one either.
        return True


@contextlib.contextmanager
def work_folder(parent: Path) -> Iterator[Path]:
    owner = os.getpid()

    def remove(folder: Path) -> None:
        if os.getpid() == owner:  # A forked child leaves it to its parent.
            shutil.rmtree(folder, ignore_errors=True)

    with contextlib.ExitStack() as stack:
        while True:
            folder = Path(tempfile.mkdtemp(prefix=_local_prefix(), dir=parent))
            stack.callback(remove, folder)
            if _claim(folder, stack):
                break
        yield folder


def sweep(parent: Path) -> None:
    """Remove the work folders of processes that have ended."""
    for folder in parent.glob(f"{PREFIX}*"):
        with contextlib.suppress(OSError), _opened(folder) as descriptor:
            is_old = os.fstat(descriptor).st_mtime < time.time() - _ABANDONED
            if is_old or (folder.name.startswith(_local_prefix()) and not _is_taken(descriptor)):
                shutil.rmtree(folder)
