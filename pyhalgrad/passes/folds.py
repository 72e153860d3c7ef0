"""Reductions and scatters, in the forms that run in parallel and add up accurately."""

import math
from collections.abc import Sequence

from ..ir.expr import ZERO, Expr, const, rvar, var, variables
from ..ir.func import Func, Kind, Range, Role, Write, define, extent, fold, reduce
from ..ir.margins import margins
from ..ir.nominal import is_long, nominal, nominal_volume
from ..ir.program import Program
from ..ir.simplify import apply, cast, clamp, maximum, minimum
from ..ir.types import F32, F64, I32, Op
from ..ir.walk import Transformer, funcs, nodes, producers, substitute
from .drift import in_float64, may_drift, widened

MOST_TASKS = 64
_TASK_WORK = 16384  # elements that make a task worth starting
_ENOUGH_POINTS = 32  # A fold with this many independent points is divided among threads by those.
_STEPS_FOR_A_COPY = 4  # for each element of a private copy, which a task clears and hands on
_SMALL_COPY = 64  # elements


def divide_folds(program: Program) -> Program:
    """A fold over an image is divided among tasks, which each add up their own part of it.

    A sum of floats into an array leaves a patch for each task. Any other fold leaves a whole
    private copy. The tasks depend on shapes and data, never on the threads, so results repeat.
    """
    boxes = program.boxes
    counts: dict[object, Expr] = {}
    largest: dict[Func, list[Range]] = {}  # the long sides of the largest Func that each one needs
    for f in funcs(boxes):
        own = list(filter(is_long, boxes[f]))
        largest[f] = max([own, *(largest[p] for p in producers(f))], key=nominal_volume)

    def on_func(old: Func, f: Func) -> Func:
        if f.kind is not Kind.FOLD or margins(f):
            return f
        box = [(transformer.expr(low), transformer.expr(high)) for low, high in boxes[old]]
        points = [ends for d, ends in enumerate(box) if f.is_pure(d) and is_long(ends)]
        if not any(map(is_long, f.domain)) or nominal_volume(points) >= _ENOUGH_POINTS:
            return in_float64(f) if f.scatters and may_drift(f) else f
        if f.scatters and f.op is Op.ADD and f.type in (F32, F64):
            return _in_patches(f)
        loops = [*f.domain, *points]
        is_light = nominal_volume(largest[old]) > 4 * nominal_volume(loops)
        count = _task_count(volume(largest[old] if is_light else loops))
        if f.scatters or nominal_volume(box) > _SMALL_COPY * nominal_volume(points):
            count = minimum(count, affordable_copies(f, box))
        else:  # Sums over one image can share a kernel only if they share tasks.
            sizes = frozenset(e for e in nodes([count]) if e.op is Op.SIZE)
            count = counts.setdefault((sizes, nominal(count)), count)
        return _in_private_copies(f, count)

    transformer = Transformer(on_func=on_func)
    return program.map_roots(transformer.func)


def volume(box: Sequence[Range]) -> Expr:
    return math.prod((cast(F64, maximum(extent(ends), 0)) for ends in box), start=const(1, F64))


def _task_count(work: Expr) -> Expr:
    return clamp(cast(I32, minimum(work / _TASK_WORK, MOST_TASKS)), 1, MOST_TASKS)


def affordable_copies(f: Func, box: Sequence[Range]) -> Expr:
    """How many tasks may each have a whole copy of a fold's target."""
    steps = volume([*f.domain, *(ends for d, ends in enumerate(box) if f.is_pure(d))])
    count = minimum(steps / (_STEPS_FOR_A_COPY * volume(box) + 1), MOST_TASKS)
    return clamp(cast(I32, count), 2, MOST_TASKS)


def _in_patches(f: Func) -> Func:
    patched = (widened(f) if f.type == F32 else f).replace(role=Role.PATCHED)
    collected = define(f"{f.name}_collected", f.rank, patched.here, Role.COLLECTED)
    return define(f.name, f.rank, cast(f.type, collected.here))


def _in_private_copies(f: Func, count: Expr) -> Func:
    writes = [Write((*index, var(f.rank)), values) for index, values in f.writes]
    partial = fold(f"{f.name}_partial", f.fold_op, f.domain, writes)
    partial = (widened(partial) if may_drift(f) else partial).replace(role=Role.PRIVATE)
    element = partial[(*variables(f.rank), rvar(0))]
    whole = reduce(f.name, f.fold_op, f.rank, [(ZERO, count - 1)], element)
    return define(f.name, f.rank, apply(f.fold_op, f.values[0], cast(f.type, whole.here)))


def separate_margins(program: Program) -> Program:
    """The transpose of a boundary condition becomes a plain map, and a fold that only moves it.

    `f[mirror(r)] += value(r)` becomes `wide[x] = value(x)` and `f[mirror(r)] += wide[r]`. The
    interior of `f` is then `wide` itself.
    """

    def on_func(old: Func, f: Func) -> Func:
        if not (found := margins(f)):
            return f
        index, (value,) = f.writes[0]
        value = substitute(value, {m.variable: var(d) - m.shift for d, m in found.items()})
        wide = define(f"{f.name}_wide", f.rank, value)
        steps = {d: rvar(i) for i, d in enumerate(found)}
        rename = {m.variable: steps[d] - m.shift for d, m in found.items()}
        source = [steps.get(d, var(d)) for d in range(f.rank)]
        write = Write(tuple(substitute(i, rename) for i in index), (wide[source],))
        ranges = ((f.domain[m.variable.attr], m.shift) for m in found.values())
        domain = [(low + shift, high + shift) for (low, high), shift in ranges]
        result = fold(f.name, Op.ADD, domain, [write])
        return in_float64(result) if may_drift(result) else result

    return program.map_roots(Transformer(on_func=on_func).func)
