"""Compile recorded programs to object files, on all cores, and merge those."""

import multiprocessing
import shlex
import subprocess
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ..codegen import children
from ..codegen.toolchain import DRIVER_OPTIMISATION, CompileError, c_compiler, include_directories
from ..compile import write_sources
from ..runtime import programs
from ..target import X86_LEVELS, Target, host_targets
from ..tracing.graph import plan_for, structure_key
from ..tracing.lowering import Structure

LEVELS = ("avx512", "avx2", "sse41", "baseline")  # the names of X86_LEVELS


class Compiled(NamedTuple):
    objects: list[Path]
    requirements: list[list[str]]  # the parts of each message, as in an Executable's info


def targets_for(levels: Iterable[str]) -> list[Target]:
    """Best first."""
    host = host_targets()
    known = {"baseline": host[-1]}
    if host[-1].name.startswith("x86"):
        named = zip(LEVELS, X86_LEVELS, strict=True)
        known = {name: Target(host[-1].name + suffix, lanes) for name, (suffix, _, lanes) in named}
    wanted = [host[0] if level == "host" else known.get(level) for level in levels]
    if not wanted or None in wanted:
        raise ValueError(f"the levels must be among host, {', '.join(known)}")
    return [target for target in known.values() if target in wanted]


def symbol_of(structure: Structure, target: Target) -> str:
    return programs.program_symbol(structure_key(structure), target)


def run(*command: str | Path) -> None:
    words = list(map(str, command))
    result = subprocess.run(words, capture_output=True, text=True)
    if result.returncode:
        raise CompileError(f"{shlex.join(words)[:500]} failed:\n{result.stderr[-2000:]}")


def compile_c(source: Path, folder: Path, *flags: str) -> Path:
    output = folder / f"{source.stem}.o"
    includes = (f"-I{directory}" for directory in include_directories())
    options = ("-c", "-fPIC", "-O1", "-fwrapv", "-ffp-contract=off", *includes, *flags)
    run(*c_compiler(), *options, source, "-o", output)
    return output


def merge(objects: Iterable[Path], output: Path) -> None:
    """One object file, whose name CMake can know beforehand. Programs share kernels by name."""
    unique = {path.name: path for path in objects}.values()
    run(*c_compiler(), "-r", "-nostdlib", "-Wl,--force-group-allocation", *unique, "-o", output)


_Job = tuple[str, Sequence[Structure], Target, Path]
_jobs: list[_Job] = []  # Forked workers read them here, since interned IR does not pickle.


def _compile_program(structure: Structure, target: Target, folder: Path) -> Compiled:
    plan, info = plan_for(structure, target)
    symbol = symbol_of(structure, target)
    driver, *kernels = write_sources(folder, symbol, plan, info, target)
    return Compiled(
        [compile_c(driver, folder, "-w", DRIVER_OPTIMISATION), *kernels], info["requirements"]
    )


def _compile_job(number: int) -> dict[str, Compiled]:
    name, structures, target, folder = _jobs[number]
    folder.mkdir()
    start = time.perf_counter()
    done = {symbol_of(s, target): _compile_program(s, target, folder) for s in structures}
    print(f"{name}: {len(done)} programs in {time.perf_counter() - start:.0f} s", flush=True)
    return done


def compile_programs(
    groups: Mapping[str, Sequence[Structure]], targets: Sequence[Target], folder: Path
) -> dict[str, Compiled]:
    """By symbol. One process takes a whole group, so that its shared kernels compile once."""
    seen: set[Any] = set()
    _jobs.clear()
    for name, structures in groups.items():
        new = [structure for structure in dict.fromkeys(structures) if structure not in seen]
        seen.update(new)
        for target in targets if new else ():
            _jobs.append((name, new, target, folder / str(len(_jobs))))
    count = max(min(children.worker_count(), len(_jobs)), 1)
    with ProcessPoolExecutor(count, multiprocessing.get_context("fork")) as pool:
        results = pool.map(_compile_job, range(len(_jobs)))
        return {symbol: compiled for done in results for symbol, compiled in done.items()}
