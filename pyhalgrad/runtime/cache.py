"""The disk cache of compiled code.

Files are named by a hash of all that they depend on, and appear by an atomic rename, so processes
need no lock: a reader sees a whole file or none, and racing writers write the same thing.
Compiling happens elsewhere and only copies its results here, so nothing fails for want of a cache.
"""

import contextlib
import errno
import logging
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import cache
from hashlib import blake2b
from pathlib import Path

import platformdirs

from ..errors import CompileError
from . import folders

_DEFAULT_MEGABYTES = 1024
_WORK_BYTES = 64 << 20  # A disk with less room than this is a last resort for compiling on.
_SEAL = 16  # bytes
_COMPILER = (
    "ir",
    "ad",
    "frontend",
    "passes",
    "schedule",
    "codegen",
    "tracing",
    "runtime",
    "native",
)


def directory() -> Path:
    """Raises OSError if there is no such place."""
    try:
        path = os.environ.get("PYHALGRAD_CACHE_DIR") or platformdirs.user_cache_dir("pyhalgrad")
    except RuntimeError as error:
        raise NotADirectoryError(errno.ENOTDIR, "this user has no home folder") from error
    return Path(os.path.expanduser(path)).absolute()


def _bound() -> float:
    """In bytes."""
    text = os.environ.get("PYHALGRAD_CACHE_MB") or _DEFAULT_MEGABYTES
    try:
        megabytes = float(text)
    except ValueError:
        megabytes = math.nan
    if not megabytes >= 0:
        raise ValueError(
            f"PYHALGRAD_CACHE_MB must be a number of megabytes, such as 1024 or 0, not {text!r}"
        )
    return megabytes * 2**20


@cache
def compiler_version() -> bytes:
    package = Path(__file__).parent.parent
    paths = [p for part in _COMPILER for p in sorted((package / part).glob("*.*"))]
    paths += [package / "compile.py", package / "machine.py"]
    sources = (p.read_bytes() for p in paths if p.suffix in (".py", ".c", ".h"))
    return blake2b(b"".join(sources)).digest()


def find(name: str) -> Path | None:
    """A cached file, which then counts as recently used."""
    try:
        path = directory() / name
    except OSError:
        return None
    with contextlib.suppress(OSError):  # A read-only cache still serves.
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


def publish(*paths: Path) -> None:
    """Add copies of finished files from a work folder, if the cache can take them."""
    contents = {path: path.read_bytes() for path in paths}
    try:
        directory().mkdir(parents=True, exist_ok=True)
        with folders.work_folder(directory()) as folder:
            for path, content in contents.items():
                # A crash may leave it torn, which its seal, or the JSON parser, then shows.
                (folder / path.name).write_bytes(content + _seal(path, content))
                # On NFS, replacing a library would take it from another machine that has it loaded.
                if path.suffix == ".json" or not find(path.name):
                    (folder / path.name).replace(directory() / path.name)
    except FileNotFoundError:  # The cache was deleted meanwhile.
        pass
    except OSError as error:
        _report_unwritable(error.strerror)


@cache
def _report_unwritable(reason: str | None) -> None:
    """Once. It is logged, because a filter on warnings could make it stop a call that works."""
    logging.getLogger("pyhalgrad").warning(
        "pyhalgrad cannot write to its kernel cache (%s), so each process will compile again. "
        "Set PYHALGRAD_CACHE_DIR to a folder that it can write to.",
        reason,
    )


def _new_work_folder(stack: contextlib.ExitStack) -> Path:
    """In the system's temporary folder; or in the cache, if that folder is unwritable or full."""
    for in_cache, room in ((False, _WORK_BYTES), (True, _WORK_BYTES), (False, 0), (True, 0)):
        with contextlib.suppress(OSError):
            parent = directory() if in_cache else Path(tempfile.gettempdir()).absolute()
            if in_cache:
                parent.mkdir(parents=True, exist_ok=True)
            if shutil.disk_usage(parent).free >= room:
                return stack.enter_context(folders.work_folder(parent))
    raise CompileError(
        "compiling needs a folder that it can write to. Name one in PYHALGRAD_CACHE_DIR or TMPDIR."
    )


@contextlib.contextmanager
def work_folder() -> Iterator[Path]:
    """A folder to compile in. Leaving it tidies the cache."""
    _bound()  # A bad one is refused before any work is done.
    with contextlib.ExitStack() as stack:
        folder = _new_work_folder(stack)
        yield folder
    with contextlib.suppress(OSError):  # It is not ours to tidy, or it has just been deleted.
        folders.sweep(folder.parent)
        prune()


def prune() -> None:
    """Drop the files used least recently until the cache is within its bound."""
    folders.sweep(directory())
    room, files = _bound(), []
    for path in directory().glob("phg_*"):
        with contextlib.suppress(FileNotFoundError):
            if path.is_file():
                status = path.stat()
                files.append((status.st_mtime, status.st_size, path))
    for _, size, path in sorted(files, reverse=True):
        room -= size
        if room < 0:
            path.unlink(missing_ok=True)
