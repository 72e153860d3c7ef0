"""From a program to its machine code: the one list of passes, and the steps that follow them.

With the logger `pyhalgrad.passes` at the level DEBUG, the IR is printed after each pass.
"""

import contextlib
import ctypes
import gc
import json
import logging
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from . import _native  # type: ignore[attr-defined]
from .codegen import progress, toolchain
from .codegen.c_values import c_string
from .codegen.driver import write_driver
from .ir.func import Argument
from .ir.integers import widen_comparisons
from .ir.printer import show_func
from .ir.program import Program, without_annotations
from .ir.verify import verify
from .ir.walk import funcs
from .machine import Machine
from .passes.decisions import round_decisions
from .passes.folds import divide_folds, separate_margins
from .passes.gathers import pack_gathers
from .passes.gpu_folds import prepare_gpu_folds
from .passes.phases import split_phases
from .passes.regroup import chain_sums, merge_sums, outline_terms, split_sums, sum_windows_first
from .passes.remainders import expand_remainders
from .passes.scatters import pack_scatters, prepare_scatters
from .passes.share import clamp_gathers, deinterleave_inputs, inline_trivial, share_work
from .passes.sizes import split_off_sizes
from .passes.split import spell_out_channels, split_channels
from .runtime import cache as disk
from .runtime import programs
from .runtime.executable import Executable
from .runtime.forks import compiler_lock
from .schedule.lower import lower
from .schedule.place import place
from .schedule.plan import Plan
from .schedule.verify import verify_plan
from .target import Target

_log = logging.getLogger("pyhalgrad.passes")


class Pass(NamedTuple):
    """A pass that is only for speed can be left out, and no result changes but for rounding."""

    name: str
    run: Callable[[Program], Program]
    is_for_speed: bool


def passes(machine: Machine) -> list[Pass]:
    def needed(run: Callable[..., Program], **given: Any) -> Pass:
        return Pass(run.__name__, partial(run, **given), False)

    def faster(run: Callable[..., Program], **given: Any) -> Pass:
        return needed(run, **given)._replace(is_for_speed=True)

    def on_cpu(*listed: Pass) -> Sequence[Pass]:
        return () if machine.gpu else listed

    tidy = needed(inline_trivial)
    return [
        needed(drop_annotations),
        tidy,
        needed(compare_without_overflow),
        needed(split_off_sizes, machine=machine),
        needed(spell_out_channels),
        faster(merge_sums),
        *on_cpu(faster(split_phases)),
        faster(split_channels),
        faster(sum_windows_first),
        tidy,
        faster(split_sums),
        faster(chain_sums),
        faster(outline_terms),
        needed(clamp_gathers),
        *on_cpu(faster(pack_gathers), tidy, faster(pack_scatters), tidy),
        *on_cpu(faster(prepare_scatters, lanes=machine.lanes), tidy),
        faster(share_work, lanes=machine.lanes),
        tidy,
        needed(clamp_gathers),
        *on_cpu(faster(deinterleave_inputs)),
        needed(expand_remainders),
        needed(round_decisions),
        *on_cpu(needed(separate_margins), needed(divide_folds)),
        *([needed(prepare_gpu_folds, machine=machine)] if machine.gpu else []),
    ]


def drop_annotations(program: Program) -> Program:
    """Only differentiation needs them."""
    return program.transform(without_annotations())


def compare_without_overflow(program: Program) -> Program:
    return program.transform(widen_comparisons())


def run_passes(program: Program, machine: Machine) -> Program:
    for name, run, _ in passes(machine):
        program = run(program)
        verify(program.roots)
        progress.advance(0)
        if _log.isEnabledFor(logging.DEBUG):
            _log.debug("after %s:\n%s", name, "\n".join(map(show_func, funcs(program.roots))))
    return program


def make_plan(choices: Sequence[Program], machine: Machine) -> Plan:
    """The plan of the cheapest of some programs that compute the same thing."""
    with _without_collecting():
        return _cheapest_plan(choices, machine)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Planning makes millions of objects, and a third of its time would go on finding cycles."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _cheapest_plan(choices: Sequence[Program], machine: Machine) -> Plan:
    finished = [run_passes(program, machine) for program in choices]
    draft = min((place(program, machine) for program in finished), key=lambda draft: draft.cost)
    program = draft.program
    prelude = make_plan([program.prelude], machine) if program.prelude else None
    plan = lower(draft, machine, prelude)
    verify_plan(plan, {f.origin.position for f in program.early if isinstance(f.origin, Argument)})
    return plan


# Makes a plan for a target, and the facts that its Executable will need.
Planner = Callable[[Target], tuple[Plan, dict[str, Any]]]


def write_sources(
    folder: Path, symbol: str, plan: Plan, info: dict[str, Any], target: Target
) -> list[Path]:
    """Put a program's driver and its compiled stages in a work folder."""
    info["requirements"] = [requirement.parts for requirement in plan.all_requirements]
    info["tape"] = plan.tape
    info["kernels"] = [(k.phase, [stage.name for stage in k.stages]) for k in plan.all_kernels]
    symbols = {code: toolchain.code_symbol(code, target) for code in plan.all_code}
    objects = {folder / f"{name}.o": code for code, name in symbols.items()}
    missing = {path: code for path, code in objects.items() if not disk.fetch(path)}
    toolchain.compile_code(missing, target)
    disk.publish(*missing)
    driver = folder / f"{symbol}.c"
    text = write_driver(plan, symbol, symbols.__getitem__, "large_buffers" in target.name)
    driver.write_text(f"{text}const char *{symbol}_info = {c_string(json.dumps(info))};\n")
    return [driver, *objects]


@cache
def _gpu_runtime(target: Target) -> tuple[ctypes.CDLL, str, bytes]:
    """The loaded library, and its name and bytes to link against, which outlive any pruning."""
    name = f"{programs.program_symbol('runtime', target)}.so"
    build = partial(toolchain.build_gpu_runtime, target=target)
    with disk.work_folder() as folder:
        return programs.fetch_or_build(folder / name, build), name, (folder / name).read_bytes()


def load(key: str, planner: Planner, target: Target) -> Executable:
    """The program of that key, from the disk cache or compiled now."""
    symbol = programs.program_symbol(key, target)

    def build(path: Path) -> None:
        toolchain.c_compiler()  # Its absence is reported before any work is done.
        runtime = Path(_native.__file__)
        if target.device:
            _, name, data = _gpu_runtime(target)
            (runtime := path.with_name(name)).write_bytes(data)
        with progress.reporting():
            sources = write_sources(path.parent, symbol, *planner(target), target)
            toolchain.link([*sources, runtime], path, toolchain.link_flags(target))

    with compiler_lock:
        if target.device:
            _gpu_runtime(target)
        return Executable(programs.library(f"{symbol}.so", build), symbol)
