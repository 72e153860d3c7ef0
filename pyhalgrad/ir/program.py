"""A whole computation: its outputs, and what must hold for it to run."""

from dataclasses import dataclass
from typing import NamedTuple

from .expr import Expr
from .func import Func
from .types import ANNOTATIONS
from .walk import Transformer


class Requirement(NamedTuple):
    """`condition` is uniform. Where it fails, the error is `parts` with `values` between them."""

    condition: Expr
    parts: tuple[str, ...]
    values: tuple[Expr, ...] = ()


class Output(NamedTuple):
    """Phase 1 is a pullback: it runs later, perhaps often, on what phase 0 kept for it."""

    func: Func
    extents: tuple[Expr, ...]
    phase: int = 0


@dataclass(frozen=True)
class Program:
    """An input's attr is its position among the call's `inputs` arguments."""

    inputs: int
    outputs: tuple[Output, ...]
    requirements: tuple[Requirement, ...] = ()

    def transform(self, by: Transformer) -> "Program":
        outputs = (
            Output(by.func(o.func), tuple(map(by.expr, o.extents)), o.phase) for o in self.outputs
        )
        requirements = (
            Requirement(by.expr(r.condition), r.parts, tuple(map(by.expr, r.values)))
            for r in self.requirements
        )
        return Program(self.inputs, tuple(outputs), tuple(requirements))


def without_annotations() -> Transformer:
    """Drops what only differentiation needs."""
    return Transformer(on_expr=lambda e, args: args[0] if e.op in ANNOTATIONS else None)
