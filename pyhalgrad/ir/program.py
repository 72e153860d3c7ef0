"""A whole computation: its outputs, and what must hold for it to run."""

from collections.abc import Container
from dataclasses import dataclass
from typing import NamedTuple

from .expr import Expr
from .func import Func
from .types import ANNOTATIONS, Op
from .walk import Transformer

MOST_VALUES = 8  # in a requirement's message, as native/runtime.h has room for


class Requirement(NamedTuple):
    """`condition` is uniform. Where it fails, the error is `parts` with `values` between them."""

    condition: Expr
    parts: tuple[str, ...]
    values: tuple[Expr, ...] = ()
    is_advisory: bool = False  # the results are right even where it fails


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
            r._replace(condition=by.expr(r.condition), values=tuple(map(by.expr, r.values)))
            for r in self.requirements
        )
        return Program(self.inputs, tuple(outputs), tuple(requirements))


def without_annotations(kinds: Container[Op] = ANNOTATIONS) -> Transformer:
    """Leaves the annotated values alone. By default that drops what only differentiation needs."""
    return Transformer(on_expr=lambda e, args: args[0] if e.op in kinds else None)
