"""Find a program's machine code: prebuilt, cached on disk, or compiled now."""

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
    text = disk.compiler_version() + f"{target.name} {key}".encode()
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
    """Put a program's driver and its compiled kernels in `folder`, which is a cache's work folder."""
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


def load(key: str, planner: Planner, target: Target) -> Executable:
    symbol = program_symbol(key, target)
    with compiler_lock:
        if path := disk.find(f"{symbol}.so"):
            try:
                return Executable(ctypes.CDLL(str(path)), symbol)
            except OSError:
                pass  # Another process has just pruned it.
        from ..backend.compile import c_compiler, link

        c_compiler()
        with disk.work_folder() as folder:
            path = folder / f"{symbol}.so"
            link([*write_sources(folder, symbol, planner, target), Path(_native.__file__)], path)
            disk.publish(path)
            return Executable(ctypes.CDLL(str(path)), symbol)
