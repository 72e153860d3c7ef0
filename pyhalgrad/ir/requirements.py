"""What must hold for a user's pipeline to mean anything, as tests that the driver makes."""

from collections.abc import Iterator, Mapping, Sequence

from .batch import batch
from .bounds import demand
from .expr import FALSE, MEMORY, ZERO, Expr, const, rvar, var
from .func import Box, Func, Kind, box_of, define, identity, reduce
from .integers import overflow_requirements
from .program import Program, Requirement, without_annotations
from .simplify import cast, eq, select
from .types import ANNOTATIONS, F64, I32, Op
from .walk import nodes, substitution


def with_requirements(name: str, program: Program, messages: Sequence[tuple[str, ...]]) -> Program:
    """`program`, with a requirement in place of each REQUIRE, and those that any pipeline has."""
    outputs = program.transform(without_annotations(ANNOTATIONS - {Op.REQUIRE})).outputs
    boxes = demand(((output.func, box_of(output.extents)) for output in outputs), slack=False)
    stated = [r for f, box in boxes.items() for r in _stated(f, box, messages)]
    requirements = (
        *program.requirements,
        *(r for r in stated if not r.condition.mask & MEMORY),  # They may explain what follows.
        *overflow_requirements(boxes),
        *_reads_stay_inside(name, boxes),
        *(r for r in stated if r.condition.mask & MEMORY),
    )
    checked = Program(program.inputs, program.outputs, requirements)
    return checked.transform(without_annotations({Op.REQUIRE})) if messages else checked


def _reads_stay_inside(operator: str, boxes: Mapping[Func, Box]) -> Iterator[Requirement]:
    for f, box in boxes.items():
        if f.kind is not Kind.INPUT:
            continue
        is_unread = FALSE
        for low, high in box:
            is_unread |= high < low
        for d, ((low, high), (_, last)) in enumerate(zip(box, f.domain, strict=True)):
            parts = (
                f"'{operator}' reads '{f.name}' from ",
                " to ",
                f" in its dimension {d}, whose extent is ",
                ". Give that input a boundary condition, or the operator a smaller `shape`; and "
                "check `channel_axis`, since without it f[x, y, c] is an array (C, H, W).",
            )
            holds = is_unread | ((low >= 0) & (high <= last))
            yield Requirement(holds, parts, (low, high, last + 1))


def _stated(f: Func, box: Box, messages: Sequence[tuple[str, ...]]) -> Iterator[Requirement]:
    """Each `hl.require` in `f` must hold wherever `f` is computed."""
    ranges = {var(d): ends for d, ends in enumerate(box)}
    ranges |= {rvar(d): ends for d, ends in enumerate(f.domain)}
    for e in (e for e in nodes(f.exprs) if e.op is Op.REQUIRE):
        _, condition, number, *values = e.args
        used = [v for v in ranges if any(part.mask & v.mask for part in e.args[1:])]
        rename = substitution({v: rvar(d) for d, v in enumerate(used)})
        stated = Requirement(rename(condition), messages[number.attr], tuple(map(rename, values)))
        yield _throughout(stated, [ranges[v] for v in used])


def _throughout(stated: Requirement, domain: Sequence[tuple[Expr, Expr]]) -> Requirement:
    """A uniform requirement, from one in the variables of `domain`."""
    if stated.condition.is_uniform and all(value.is_uniform for value in stated.values):
        return stated

    def largest(e: Expr) -> Expr:
        failing = select(stated.condition, identity(Op.MAX, e.type), e)
        return e if e.is_uniform and e.type == F64 else _maximum(domain, failing)

    parts = stated.parts
    if sum(not value.is_uniform for value in stated.values) > 1:
        parts = (*parts[:-1], f"{parts[-1]} (each the largest where it fails)")
    is_broken = eq(largest(const(1, I32)), 1)
    values = (largest(cast(F64, value)) for value in stated.values)
    return stated._replace(condition=~is_broken, parts=parts, values=tuple(values))


def _maximum(domain: Sequence[tuple[Expr, Expr]], e: Expr) -> Expr:
    return reduce("requirement", Op.MAX, 0, domain, e).here


def for_every_item(stated: Requirement, batched: Mapping[Func, Func], count: Expr) -> Requirement:
    """`stated`, which is of one item, for a whole batch. `batched` is as for `batch`."""
    parts = batch(
        [define("requirement", 0, e) for e in (stated.condition, *stated.values)], batched
    )
    condition, *values = (f[[rvar(0)]] if f.rank else f.values[0] for f in parts)
    each = stated._replace(condition=condition, values=tuple(values))
    return _throughout(each, [(ZERO, count - 1)])
