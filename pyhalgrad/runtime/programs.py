"""Find a program's machine code: prebuilt, cached on disk, or built now."""

import contextlib
import ctypes
import importlib.util
from collections.abc import Callable
from functools import cache
from hashlib import blake2b
from pathlib import Path

from ..errors import CompileError
from ..target import Target
from . import cache as disk
from .executable import Executable

_user_modules: list[ctypes.CDLL] = []


def program_symbol(key: str, target: Target) -> str:
    """`key` is the text of everything that the program is made from."""
    text = disk.compiler_version() + f"{target} {key}".encode()
    return f"phg_program_{blake2b(text, digest_size=16).hexdigest()}"


def add_prebuilt(path: str | Path) -> None:
    """Look for programs in this extension too."""
    _user_modules.append(ctypes.CDLL(str(path)))


@cache
def _built_in() -> list[ctypes.CDLL]:
    spec = importlib.util.find_spec("pyhalgrad._kernels")
    return [ctypes.CDLL(spec.origin)] if spec else []


def find_prebuilt(key: str, targets: tuple[Target, ...]) -> Executable | None:
    for symbol in (program_symbol(key, target) for target in targets):
        for library in (*_built_in(), *_user_modules):
            if hasattr(library, symbol):
                return Executable(library, symbol)
    return None


def _published(name: str) -> ctypes.CDLL | None:
    if path := disk.find(name):
        with contextlib.suppress(OSError):  # It was just pruned, or the cache is mounted noexec.
            return ctypes.CDLL(str(path))
    return None


def _load(path: Path) -> ctypes.CDLL:
    """The published copy comes first: on NFS, a folder cannot go while a file in it is loaded."""
    return _published(path.name) or ctypes.CDLL(str(path))


def fetch_or_build(path: Path, build: Callable[[Path], None]) -> ctypes.CDLL:
    """Put a library at `path`, in a work folder, and load it."""
    if disk.fetch(path):
        with contextlib.suppress(OSError):  # It may have been linked for another system.
            return _load(path)
    build(path)
    disk.publish(path)
    try:
        return _load(path)
    except OSError as error:
        raise CompileError(
            f"compiled code cannot be loaded: {error}. If that folder is mounted noexec, set "
            "PYHALGRAD_CACHE_DIR to one that is not, and that can be written to."
        ) from error


def library(name: str, build: Callable[[Path], None]) -> ctypes.CDLL:
    """From the cache; or else `build` writes it to the path that it is given."""
    if found := _published(name):
        return found
    with disk.work_folder() as folder:
        return fetch_or_build(folder / name, build)
