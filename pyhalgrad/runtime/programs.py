"""Find a program's machine code: prebuilt, cached on disk, or compiled now."""

import contextlib
import ctypes
import importlib.util
import json
from collections.abc import Callable
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import _native  # type: ignore[attr-defined]
from ..errors import CompileError
from ..target import Target
from . import cache as disk
from .executable import Executable
from .forks import compiler_lock

if TYPE_CHECKING:
    from ..schedule.plan import Plan

# Makes a plan for a target, and the facts that its Executable will need.
Planner = Callable[[Target], tuple["Plan", dict[str, Any]]]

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


def write_sources(folder: Path, symbol: str, planner: Planner, target: Target) -> list[Path]:
    """Put a program's driver and its compiled kernels in a work folder."""
    from ..backend.compile import compile_kernels, kernel_symbol
    from ..backend.driver import all_requirements, all_steps, c_string, write_driver

    plan, info = planner(target)
    info["requirements"] = [requirement.parts for requirement in all_requirements(plan)]
    info["tape"] = plan.tape
    symbols = {step.code: kernel_symbol(step.code, target) for step in all_steps(plan)}
    objects = {folder / f"{name}.o": code for code, name in symbols.items()}
    missing = {path: code for path, code in objects.items() if not disk.fetch(path)}
    compile_kernels(missing, target)
    for path in missing:
        disk.publish(path)
    driver = folder / f"{symbol}.c"
    text = write_driver(plan, symbol, symbols.__getitem__, "large_buffers" in target.name)
    driver.write_text(f"{text}const char *{symbol}_info = {c_string(json.dumps(info))};\n")
    return [driver, *objects]


def _published(name: str) -> ctypes.CDLL | None:
    if path := disk.find(name):
        with contextlib.suppress(OSError):  # It was just pruned, or the cache is mounted noexec.
            return ctypes.CDLL(str(path))
    return None


def _load(path: Path) -> ctypes.CDLL:
    """The published copy comes first: on NFS, a folder cannot go while a file in it is loaded."""
    return _published(path.name) or ctypes.CDLL(str(path))


def _fetch_or_build(path: Path, build: Callable[[Path], None]) -> ctypes.CDLL:
    """Put a library at `path`, in a work folder, and load it."""
    from ..backend.compile import c_compiler

    if disk.fetch(path):
        with contextlib.suppress(OSError):  # It may have been linked for another system.
            return _load(path)
    c_compiler()
    build(path)
    disk.publish(path)
    try:
        return _load(path)
    except OSError as error:
        raise CompileError(
            f"compiled code cannot be loaded: {error}. If that folder is mounted noexec, set "
            "PYHALGRAD_CACHE_DIR to one that is not, and that can be written to."
        ) from error


def _library(name: str, build: Callable[[Path], None]) -> ctypes.CDLL:
    if library := _published(name):
        return library
    with disk.work_folder() as folder:
        return _fetch_or_build(folder / name, build)


@cache
def _gpu_runtime(target: Target) -> tuple[ctypes.CDLL, str, bytes]:
    """The loaded library, and its name and bytes to link against, which outlive any pruning."""
    from ..backend.compile import build_gpu_runtime

    name = f"{program_symbol('runtime', target)}.so"
    with disk.work_folder() as folder:
        library = _fetch_or_build(folder / name, lambda path: build_gpu_runtime(path, target))
        return library, name, (folder / name).read_bytes()


def load(key: str, planner: Planner, target: Target) -> Executable:
    symbol = program_symbol(key, target)

    def build(path: Path) -> None:
        from ..backend.compile import link, link_flags

        runtime = Path(_native.__file__)
        if target.device:
            _, name, data = _gpu_runtime(target)
            (runtime := path.with_name(name)).write_bytes(data)
        sources = write_sources(path.parent, symbol, planner, target)
        link([*sources, runtime], path, link_flags(target))

    with compiler_lock:
        if target.device:
            _gpu_runtime(target)
        return Executable(_library(f"{symbol}.so", build), symbol)
