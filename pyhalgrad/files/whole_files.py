"""Writing a file whole or not at all, with nothing left beside it.

The content goes to a file that has no name, so the kernel removes it however the process ends. It
has a name, its partial name, only for the instant before it is renamed; or throughout, on a file
system that has no nameless files, such as NFS. A writer holds a lock on its file, so a partial file
that can be locked was left by a killed process, and the next writer of that path removes it.
"""

import contextlib
import fcntl
import hashlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete, and vanishes otherwise."""
    target = Path(os.path.realpath(path))
    digest = hashlib.blake2b(os.fsencode(target.name), digest_size=8).hexdigest()
    partial = target.with_name(f".{digest}.partial")
    try:
        with _locked_file(partial) as file:
            try:
                yield file
                file.flush()
                os.fsync(file.fileno())
                while not _is_named(file, partial):
                    _link(file, partial)
                if target.is_file():
                    shutil.copymode(target, partial)
                os.replace(partial, target)
            finally:
                _release(file, partial)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


def _locked_file(partial: Path) -> IO[bytes]:
    """A new file in the folder of `partial`: nameless if possible, and otherwise of that name."""
    with contextlib.suppress(OSError):
        return _lock(os.fdopen(os.open(partial.parent, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb"))
    while True:
        try:
            file = _lock(partial.open("xb"))
        except FileExistsError:
            _wait_or_remove(partial)
            continue
        if _is_named(file, partial):
            return file
        file.close()  # Before it was locked, another writer took it for a leftover.


def _link(file: IO[bytes], partial: Path) -> None:
    """Give a nameless file its name, or else clear the way for the next attempt."""
    try:  # The path is absolute, so `src_dir_fd` only makes Python call linkat, which follows it.
        os.link(f"/proc/self/fd/{file.fileno()}", partial, src_dir_fd=file.fileno())
    except FileExistsError:
        _wait_or_remove(partial)


def _wait_or_remove(partial: Path) -> None:
    """Wait until the writer of `partial` is done with it, and remove it if it is still there."""
    with contextlib.suppress(FileNotFoundError):
        # NFS locks only what is open for writing. A leftover may have its target's read-only mode.
        access = os.O_RDWR if os.access(partial, os.W_OK) else os.O_RDONLY
        with _lock(os.fdopen(os.open(partial, access | os.O_NOFOLLOW), "rb")) as file:
            _release(file, partial)


def _lock(file: IO[bytes]) -> IO[bytes]:
    with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
        fcntl.flock(file, fcntl.LOCK_EX)
    return file


def _release(file: IO[bytes], partial: Path) -> None:
    if _is_named(file, partial):
        partial.unlink()
    with contextlib.suppress(OSError):  # Closing would leave it locked by any forked child.
        fcntl.flock(file, fcntl.LOCK_UN)


def _is_named(file: IO[bytes], path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(file.fileno()), os.lstat(path))
    except FileNotFoundError:
        return False
