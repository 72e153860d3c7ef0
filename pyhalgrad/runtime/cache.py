"""The disk cache of compiled code.

Files are named by a hash of all that they depend on, and appear by an atomic rename, so processes
need no lock: a reader sees a whole file or none, and racing writers write the same thing.
"""

import contextlib
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from functools import cache
from hashlib import blake2b
from pathlib import Path

import platformdirs

_DEFAULT_MEGABYTES = 1024
_ABANDONED = 24 * 3600  # seconds after which a work folder's process is taken to be dead
_SEAL = 16  # bytes
_COMPILER = ("ir", "ad", "schedule", "backend", "tracing", "runtime", "native")


def directory() -> Path:
    path = Path(os.environ.get("PYHALGRAD_CACHE_DIR") or platformdirs.user_cache_dir("pyhalgrad"))
    return path.absolute()


@cache
def compiler_version() -> bytes:
    package = Path(__file__).parent.parent
    paths = [p for part in _COMPILER for p in sorted((package / part).glob("*.*"))]
    sources = (p.read_bytes() for p in paths if p.suffix in (".py", ".c", ".h"))
    return blake2b(b"".join(sources)).digest()


def find(name: str) -> Path | None:
    """A cached file, which then counts as recently used."""
    path = directory() / name
    with contextlib.suppress(OSError):
        os.utime(path)
    return path if _content(path) is not None else None


def _seal(path: Path, content: bytes) -> bytes:
    """Machine code ends in its checksum, because loading a damaged file can crash the process."""
    return blake2b(content, digest_size=_SEAL).digest() if path.suffix != ".json" else b""


def _content(path: Path) -> bytes | None:
    try:
        data = path.read_bytes()
    except OSError:
        return None
    content = data if path.suffix == ".json" else data[:-_SEAL]
    return content if content + _seal(path, content) == data else None


def fetch(path: Path) -> bool:
    """Copy the cached file of the same name to `path`, if there is one."""
    content = _content(found) if (found := find(path.name)) else None
    if content is not None:
        path.write_bytes(content)
    return content is not None


def publish(path: Path) -> None:
    """Add a copy of a finished file from a work folder."""
    copy = path.with_name(path.name + ".new")
    content = path.read_bytes()
    with copy.open("wb") as file:
        file.write(content + _seal(path, content))
        file.flush()
        os.fsync(file.fileno())
    copy.replace(directory() / path.name)


@contextlib.contextmanager
def work_folder() -> Iterator[Path]:
    directory().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="phg_work_", dir=directory()) as name:
        yield Path(name)
    prune()


def prune() -> None:
    """Drop the files used least recently until the cache is within its bound."""
    limit = float(os.environ.get("PYHALGRAD_CACHE_MB") or _DEFAULT_MEGABYTES) * 2**20
    files = []
    for path in directory().glob("phg_*"):
        with contextlib.suppress(FileNotFoundError):
            status = path.stat()
            if path.is_file():
                files.append((status.st_mtime, status.st_size, path))
            elif status.st_mtime < time.time() - _ABANDONED:
                shutil.rmtree(path, ignore_errors=True)
    for _, size, path in sorted(files, reverse=True):
        limit -= size
        if limit < 0:
            path.unlink(missing_ok=True)
