"""Sizes that the driver can compute: it reads scalars, and never an array."""

from collections.abc import Iterable
from dataclasses import replace

from ..ir import bounds
from ..ir.expr import MEMORY, VARYING, Expr
from ..ir.func import Computed, Func, box_of, define, scalar
from ..ir.program import Output, Program
from ..ir.simplify import apply
from ..ir.types import Op
from ..ir.walk import Transformer, funcs, postorder
from ..machine import Machine


def _elements(exprs: Iterable[Expr]) -> list[Expr]:
    found = postorder(exprs, lambda e: e.args if e.mask & MEMORY and e.op is not Op.READ else ())
    return [e for e in found if e.op is Op.READ and e.mask & MEMORY and not e.mask & VARYING]


def split_off_sizes(program: Program, machine: Machine) -> Program:
    """Move the array elements that sizes depend on, such as a computed sigma, to a prelude."""
    boxes = bounds.demand((output.func, box_of(output.extents)) for output in program.outputs)
    sizes = [end for box in boxes.values() for ends in box for end in ends]
    sizes += [end for f in funcs(boxes) for ends in f.domain for end in ends]
    if machine.gpu:  # To check a value that only the device holds, the host would have to wait.
        needed = set(_elements(sizes))
        kept = (
            r
            for r in program.requirements
            if not r.is_advisory or needed.issuperset(_elements([r.condition]))
        )
        program = replace(program, requirements=tuple(kept))
    reads = _elements(
        [*sizes, *(e for r in program.requirements for e in (r.condition, *r.values))]
    )
    if not reads:
        return program
    computed: dict[Expr, Func] = {
        read: scalar(read.func.name, read.type, Computed(i)) for i, read in enumerate(reads)
    }
    main = program.transform(
        Transformer(on_expr=lambda e, _: computed[e][()] if e in computed else None)
    )
    # These decide places, so they must have the bits that any other program would give them.
    exact = (apply(Op.ROUNDED, read) if read.type.is_float else read for read in reads)
    outputs = tuple(
        Output(define(f.name, 0, e), ()) for f, e in zip(computed.values(), exact, strict=True)
    )
    known = [
        r
        for r in program.requirements
        if not any(e.mask & MEMORY for e in (r.condition, *r.values))
    ]
    return replace(main, prelude=replace(program, outputs=outputs, requirements=tuple(known)))
