"""A Halide pipeline as IR with blanks for its inputs and sizes, and the node that fills them in."""

import re
from collections.abc import Sequence
from hashlib import blake2b
from typing import NamedTuple

from ..frontend.approximations import recognise_approximations
from ..frontend.generators import Source
from ..frontend.read import read
from ..ir import retype
from ..ir.batch import batch
from ..ir.boundaries import outline_boundaries
from ..ir.chains import outline_chains
from ..ir.common import outline_common
from ..ir.expr import ONE, ZERO, Expr, size, var, variables
from ..ir.func import Blank, Func, Mark, array, define, scalar
from ..ir.indexing import bound_gathers, bound_selects
from ..ir.program import Output, Program, Requirement
from ..ir.relax import relaxation
from ..ir.requirements import for_every_item, with_requirements
from ..ir.simplify import cast, within
from ..ir.types import F32, F64
from ..ir.updates import classify_updates
from ..ir.walk import Transformer, funcs
from ..runtime.forks import compiler_lock
from .lowering import Lowering, Step


class Template:
    """Equal pipelines make equal templates, in any process."""

    def __init__(self, source: Source, relax: bool) -> None:
        with compiler_lock:
            self._read(source, relax)
        everything = [*self.inputs, *funcs(output.func for output in self.program.outputs)]
        names = " ".join(f.name for f in everything if not re.fullmatch(r"[fp]\d+(_\w+)?", f.name))
        digests = [
            f.digest for f in (*self.inputs, *(output.func for output in self.program.outputs))
        ]
        for r in self.program.requirements:
            digests += [repr(r.parts).encode(), *(e.digest for e in (r.condition, *r.values))]
        self.fingerprint = blake2b(b"".join([names.encode(), *digests]), digest_size=16).hexdigest()

    def __repr__(self) -> str:
        return self.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Template) and self.fingerprint == other.fingerprint

    def _read(self, source: Source, relax: bool) -> None:
        count = iter(range(1, 1 << 30))

        def blanks(rank: int) -> list[Expr]:
            return [size(-next(count)) for _ in range(rank)]

        self.inputs = [
            scalar(name, type, Blank(i))
            if rank is None
            else array(name, type, blanks(rank), Blank(i))
            for i, (name, (type,), rank) in enumerate(source.inputs)
        ]
        extents = [blanks(port.rank or 0) for port in source.outputs]
        pipeline = read(
            source.data, dict(zip(source.halide_names, self.inputs, strict=True)), extents
        )
        self.inputs += pipeline.constants
        self.constants = list(pipeline.constants.values())
        owners = (*source.halide_names, *pipeline.output_names)
        self.fixed_extents = [
            {d: n for (name, d), n in pipeline.fixed_extents.items() if name == owner}
            for owner in owners
        ]
        outputs = [
            Output(f, tuple(e))
            for parts, e in zip(pipeline.outputs, extents, strict=True)
            for f in parts
        ]
        program = Program(0, tuple(outputs), tuple(pipeline.requirements))
        for step in (recognise_approximations, bound_selects, bound_gathers):
            program = program.transform(step())
        program = with_requirements(source.name, program, pipeline.messages)
        if relax:
            relaxed = relaxation([output.func for output in program.outputs])
            program = program.transform(relaxed)
            self.inputs = [relaxed.func(f) for f in self.inputs]
            real = (o._replace(func=_as_float(o.func)) for o in program.outputs)
            program = Program(0, tuple(real), program.requirements)
        program = program.transform(classify_updates()).transform(outline_boundaries())
        program = program.transform(outline_common(o.func for o in program.outputs))
        self.program = program.transform(outline_chains(o.func for o in program.outputs))


def _as_float(f: Func) -> Func:
    return define(f.name, f.rank, cast(F32, f.here)) if f.type.kind in "iu" else f


class Layout(NamedTuple):
    """The NumPy axis of each Halide dimension, or None for one of extent 1; and of the batch."""

    axes: tuple[int | None, ...]
    batch: int | None = None

    @property
    def ndim(self) -> int:
        return sum(axis is not None for axis in (*self.axes, self.batch))


class Use(NamedTuple):
    """How a template is called. The node's own axes are those of all the outputs, in a row."""

    template: Template
    in_float64: bool
    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]
    ranges: tuple[tuple[int, str, float, float], ...]  # a scalar input, its name and its limits


def _extents(layout: Layout, known: Sequence[Expr]) -> list[Expr]:
    return [ONE if axis is None else known[axis] for axis in layout.axes]


def apply_template(lowering: Lowering, step: Step, *given: Func) -> list[Func]:
    use: Use = step.params
    template, widen = use.template, use.in_float64 or lowering.structure.in_float64
    known, batched, sizes = {}, {}, dict[Expr, Expr]()
    items = ONE
    for blank, f, layout, source in zip(
        template.inputs, given, use.inputs, step.inputs, strict=True
    ):
        dims = [*layout.axes, layout.batch]
        index = [var(dims.index(axis)) for axis in reversed(range(f.rank))]
        value = cast(F64 if widen and blank.type == F32 else blank.type, f[index])
        known[blank] = whole = define(blank.name, blank.rank + (layout.batch is not None), value)
        if layout.batch is not None:
            item = whole[(*variables(blank.rank), ZERO)]
            known[blank] = define(blank.name, blank.rank, item, Mark((lowering.at, blank.origin)))
            batched[known[blank]] = whole
            items = lowering.extents(source)[::-1][layout.batch]
        extents = _extents(layout, lowering.extents(source)[::-1])
        sizes |= {
            high + 1: n
            for (_, high), n in zip(blank.domain, extents, strict=True)
            if (high + 1).attr != n.attr
        }
    own, start = lowering.extents(lowering.at)[::-1], 0
    for output, layout in zip(template.program.outputs, use.outputs, strict=True):
        sizes |= zip(output.extents, _extents(layout, own[start:]), strict=True)
        start += layout.ndim

    fill = (
        retype.promote(known, sizes)
        if widen
        else Transformer(on_expr=lambda e, _: sizes.get(e), known=known)
    )
    program = template.program.transform(fill)
    for position, name, low, high in use.ranges:
        value = given[position].here
        parts = (f"'{name}' must be from {low:g} to {high:g}, not ", "")
        if value.type.is_float:
            limits = (value * 0 + limit for limit in (low, high))
            lowering.requirements.append(
                Requirement(within(value, *limits), parts, (value,), is_advisory=True)
            )
    lowering.requirements += (for_every_item(r, batched, items) for r in program.requirements)
    results = []
    for f, layout in zip(
        batch([o.func for o in program.outputs], batched, items), use.outputs, strict=True
    ):
        dims = [*layout.axes, layout.batch][: f.rank]
        index = [ZERO if axis is None else var(layout.ndim - 1 - axis) for axis in dims]
        results.append(define(f.name, layout.ndim, f[index]))
    return results


def take_output(lowering: Lowering, step: Step, parts: Sequence[Func]) -> Func:
    f = parts[step.params]
    return define(f.name, f.rank, cast(lowering.type(step.dtype), f.here))
