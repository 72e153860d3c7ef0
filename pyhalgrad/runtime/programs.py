"""Find a program's machine code: prebuilt, cached on disk, or compiled now."""

import contextlib
import ctypes
import importlib.util
import json
import os
import threading
from collections.abc import Callable
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .. import _native  # type: ignore[attr-defined]
from ..target import Target
from . import cache as disk
from .executable import Executable

if TYPE_CHECKING:
    from ..schedule.plan import Plan

# Makes a plan for a target, and the facts that its Executable will need.
Planner = Callable[[Target], tuple["Plan", dict[str, Any]]]

# IR nodes are interned in tables that all threads share, so one thread builds IR at a time.
compiler_lock = threading.RLock()
os.register_at_fork(
    before=compiler_lock.acquire,
    after_in_parent=compiler_lock.release,
    after_in_child=compiler_lock._at_fork_reinit,  # type: ignore[attr-defined]
)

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
    """Put a program's driver and its compiled kernels in one of the cache's work folders."""
    from ..backend.compile import compile_kernels, kernel_symbol
    from ..backend.driver import all_requirements, all_steps, c_string, write_driver

    plan, info = planner(target)
    info["requirements"] = [requirement.parts for requirement in all_requirements(plan)]
    info["tape"] = sum(buffer.is_kept for buffer in plan.buffers)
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


def _library(name: str, build: Callable[[Path], None]) -> ctypes.CDLL:
    """Load a library from the cache, where `build` first puts it if need be."""
    if path := disk.find(name):
        with contextlib.suppress(OSError):  # Another process may have just pruned it.
            return ctypes.CDLL(str(path))
    from ..backend.compile import c_compiler

    c_compiler()
    with disk.work_folder() as folder:
        build(folder / name)
        disk.publish(folder / name)
        return ctypes.CDLL(str(folder / name))


@cache
def _gpu_runtime(target: Target) -> tuple[ctypes.CDLL, str, bytes]:
    """The loaded library, and its name and bytes to link against, which outlive any pruning."""
    from ..backend.compile import build_gpu_runtime

    name = f"{program_symbol('runtime', target)}.so"
    with disk.work_folder() as folder:
        if not disk.fetch(folder / name):
            build_gpu_runtime(folder / name, target)
            disk.publish(folder / name)
        return ctypes.CDLL(str(folder / name)), name, (folder / name).read_bytes()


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
