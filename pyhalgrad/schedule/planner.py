"""The scheduler's passes, in order."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..ir.expr import Expr, const, var
from ..ir.func import Box, Func, define
from ..ir.integers import widen_comparisons
from ..ir.program import Output, Program, without_annotations
from ..ir.types import Op
from ..ir.verify import verify
from ..ir.walk import funcs
from .costs import Machine
from .decisions import round_decisions
from .folds import merge_sums, prepare_folds, split_sums, sum_windows_first
from .gathers import pack_gathers
from .gpu_folds import prepare_gpu_folds
from .lower import lower
from .place import place
from .plan import Plan
from .remainders import expand_remainders
from .scatters import pack_scatters, prepare_scatters
from .share import clamp_gathers, deinterleave_inputs, inline_trivial, share_work
from .sizes import split_off_sizes
from .split import SHORT, split_channels
from .stages import Kernel, Result
from .verify import verify_plan


class _Placed(NamedTuple):
    program: Program
    prelude: Program | None
    kernels: list[Kernel]
    tasks: dict[Func, Expr]
    cost: float


def make_plan(programs: Sequence[Program], machine: Machine) -> Plan:
    """The plan of the cheapest of some programs that compute the same thing."""
    program, prelude, kernels, tasks, cost = min(
        (_placed(program, machine) for program in programs), key=lambda placed: placed.cost
    )
    steps, buffers = lower(kernels, tasks, machine, program.inputs)
    requirements = [r for r in dict.fromkeys(program.requirements) if not r.condition.equals(1)]
    plan = Plan(steps, buffers, requirements, cost)
    early = funcs(output.func for output in program.outputs if not output.phase)
    verify_plan(plan, {f.attr for f in early if f.is_input})
    if prelude:
        plan.prelude = make_plan([prelude], machine)
        plan.computed = [output.func.type for output in prelude.outputs]
    return plan


def _placed(program: Program, machine: Machine) -> _Placed:
    program = program.transform(without_annotations()).transform(inline_trivial())
    program = program.transform(widen_comparisons())
    verify(output.func for output in program.outputs)
    program, prelude = split_off_sizes(program, machine)
    results = [_spelled_out(i, output) for i, output in enumerate(program.outputs)]
    boxes = [result.box for result in results for _ in result.parts]
    phases = [result.phase for result in results for _ in result.parts]
    parts = merge_sums([part for result in results for part in result.parts])

    def boxed() -> list[tuple[Func, Box]]:
        return list(zip(parts, boxes, strict=True))

    def early() -> set[Func]:
        return set(funcs(part for part, phase in zip(parts, phases, strict=True) if not phase))

    parts = split_sums(_tidied(sum_windows_first(split_channels(boxed()))))
    parts = clamp_gathers(boxed())
    if not machine.gpu:
        parts = _tidied(pack_gathers(boxed(), early()))
        parts = _tidied(pack_scatters(boxed(), early()))
        parts = _tidied(prepare_scatters(boxed(), machine.lanes))
    parts = _tidied(share_work(parts, machine.lanes))
    parts = clamp_gathers(boxed())
    parts = parts if machine.gpu else deinterleave_inputs(boxed())
    parts = round_decisions(expand_remainders(parts))
    parts, tasks = (
        (prepare_gpu_folds(boxed(), machine), {}) if machine.gpu else prepare_folds(boxed())
    )
    remaining = iter(parts)
    results = [r._replace(parts=tuple(next(remaining) for _ in r.parts)) for r in results]
    kernels, cost = place(results, tasks, machine)
    return _Placed(program, prelude, kernels, tasks, cost)


def _tidied(parts: Iterable[Func]) -> list[Func]:
    return list(map(inline_trivial().func, parts))


def _spelled_out(position: int, output: Output) -> Result:
    f, extents = output.func, output.extents
    short = [d for d, n in enumerate(extents) if n.op is Op.CONST and n.attr <= SHORT]
    short = short[: 2 if len(short) == len(extents) else 1]
    kept = [d for d in range(f.rank) if d not in short]
    parts = []
    for point in itertools.product(*(range(extents[d].attr) for d in reversed(short))):
        fixed = dict(zip(reversed(short), point, strict=True))
        index = [const(fixed[d]) if d in fixed else var(kept.index(d)) for d in range(f.rank)]
        parts.append(define(f.name, len(kept), f[index]))
    return Result(position, extents, tuple(short), tuple(parts), output.phase)
