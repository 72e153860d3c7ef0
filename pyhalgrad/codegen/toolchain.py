"""Compile a plan's stages to object files, and link them with its driver."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import halide as hl
import llvmlite

from ..errors import CompileError
from ..ir.expr import Expr
from ..ir.walk import nodes
from ..schedule.plan import Code
from ..target import Target
from . import children
from .emit import emit
from .emit_gpu import emit_gpu

NATIVE = Path(__file__).parent.parent / "native"
# What drivers for the CPU need from there. CMakeLists.txt lists them too.
HOST_SOURCES = [
    NATIVE / f"{name}.c" for name in ("host", "layout", "limits", "patches", "pool", "tiles")
]
# Keeps Halide's own bounds checks in kernels. The driver has already sized every buffer, so they
# only slow compiling; tests turn them on to hold the two bounds analyses against each other.
CHECKED = False
# A driver only works out boxes, and a long one would take seconds to optimise.
DRIVER_OPTIMISATION = "-O0"


def include_directories() -> list[Path]:
    return [NATIVE, Path(hl.install_dir()) / "include"]


@cache
def _emitter_version() -> bytes:
    package = Path(__file__).parent.parent
    sources = [*sorted(package.glob("codegen/*.py")), package / "frontend" / "constants.py"]
    return blake2b(b"".join(path.read_bytes() for path in sources)).digest()


def code_symbol(code: Code, target: Target) -> str:
    """A name that says everything about a stage's machine code."""
    digest = blake2b(_emitter_version() + _halide_target(target).encode(), digest_size=12)
    pending: list[Any] = [code]
    while pending:
        item = pending.pop()
        if isinstance(item, tuple):
            pending.extend(item)
            item = len(item)
        digest.update(item.digest if isinstance(item, Expr) else f"{item!r},".encode())
    return f"phg_kernel_{digest.hexdigest()}"


def _halide_target(target: Target) -> str:
    features = ["no_runtime", "no_bounds_query", "user_context", "strict_float"]
    features.append("check_unsafe_promises" if CHECKED and not target.device else "no_asserts")
    return "-".join([target.name, *features])


def compile_code(jobs: Mapping[Path, Code], target: Target) -> None:
    """Compile each piece of code to its path, whose stem is its symbol."""
    # Without -P the script's folder would lead the path, and its modules would shadow others.
    command = [sys.executable, "-P", str(Path(__file__).with_name("worker.py"))]
    # LLVM's own vectoriser only adds shuffles to the loops that run pixel by pixel.
    options = ["-slp-threshold=10000"]
    if target.name.startswith("x86") and not target.device:
        options.append("-pre-RA-sched=list-ilp")  # It interleaves long chains, such as exp's.
    variables = {
        "PYTHONPATH": os.pathsep.join(str(Path(m.__file__).parent.parent) for m in (hl, llvmlite)),
        "HL_LLVM_ARGS": " ".join(options),
    }
    largest_first = sorted(jobs.items(), key=lambda job: -len(nodes(job[1].nests[-1].exprs)))
    requests = (_request(path, code, target) for path, code in largest_first)
    children.ask_workers(command, variables, requests, len(jobs))


def _request(path: Path, code: Code, target: Target) -> list[Any]:
    """Write a kernel's pipeline beside `path`, and give the arguments of worker.compile_kernel."""
    source = path.with_suffix(".hlpipe")
    if CHECKED or "asan" in target.name.split("-"):  # Prefetches go past the ends of buffers.
        code = code._replace(nests=tuple(n._replace(ahead=()) for n in code.nests))
    pipeline = emit_gpu(code, target.device) if target.device else emit(code)
    source.write_bytes(hl.serialize_pipeline(pipeline))
    names = [str(source), str(path), path.stem, _halide_target(target)]
    sinks = [
        nest.layout or (nest.pack, 0)[: len(nest.order)] for nest in code.nests if nest.is_stored
    ]
    return [*names, code.params, code.inputs, sinks, sum(bool(n.ahead) for n in code.nests)]


def c_compiler() -> list[str]:
    command = shlex.split(os.environ.get("CC") or "cc")
    if not shutil.which(command[0]):
        raise CompileError(
            "this call needs a kernel that is not prebuilt, and linking one needs a C toolchain, "
            f"but '{command[0]}' was not found. Install gcc or clang, or name yours in CC."
        )
    return command


def link(inputs: Iterable[Path], output: Path, flags: Sequence[str] = ()) -> None:
    """Build a shared library from C sources, objects and other libraries."""
    includes = [f"-I{directory}" for directory in include_directories()]
    options = [
        "-shared",
        "-fPIC",
        DRIVER_OPTIMISATION,
        "-fwrapv",
        "-ffp-contract=off",
        "-w",
        "-s",
        *includes,
    ]
    command = [*c_compiler(), *options, *map(str, inputs), *flags, "-lm", "-o", str(output)]
    # If it is killed, its temporary files go with the work folder.
    status, said = children.run(command, {"TMPDIR": str(output.parent)})
    if status:
        raise CompileError(f"linking failed: {shlex.join(command)}\n{said[-2000:]}")


def _run(target: Target) -> str:
    return f"halide_{target.device}_run"


def link_flags(target: Target) -> list[str]:
    """On a GPU, kernels' launches go through a guard in native/device.c."""
    return [f"-Wl,--wrap={_run(target)}"] if target.device else []


def build_gpu_runtime(output: Path, target: Target) -> None:
    """The library that a GPU's drivers link against, as the CPU's do against the extension."""
    halide_runtime = output.with_suffix(".o")
    hl.compile_standalone_runtime(
        {hl.OutputFileType.object: str(halide_runtime)}, hl.Target(target.name)
    )
    sources = [NATIVE / f"{name}.c" for name in ("device", "layout", "limits", "pool")]
    flags = [
        "-std=gnu11",
        "-O1",
        f"-Wl,-soname,{output.name}",
        "-Wl,-Bsymbolic",
        "-ldl",
        "-lpthread",
    ]
    flags += [f"-DPHG_RUN={_run(target)}", f"-DPHG_GUARDED_RUN=__wrap_{_run(target)}"]
    flags.append(
        "-DPHG_IN_PLACE"
        if target.in_place
        else f"-DPHG_INTERFACE=halide_{target.device}_device_interface"
    )
    link([*sources, halide_runtime], output, flags)
