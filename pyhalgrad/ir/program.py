"""A whole computation: its outputs, and what must hold for it to run."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from .bounds import DriverIntervals, demand
from .expr import Expr
from .func import Box, Func, box_of
from .types import ANNOTATIONS, Op
from .walk import Transformer, funcs

MOST_VALUES = 8  # in a requirement's message, as native/runtime.h has room for


class Requirement(NamedTuple):
    """`condition` is uniform. Where it fails, the error is `parts` with `values` between them."""

    condition: Expr
    parts: tuple[str, ...]
    values: tuple[Expr, ...] = ()
    is_advisory: bool = False  # the results are right even where it fails


class Spelled(NamedTuple):
    """A caller's array whose `short` dimensions are spelled out, with an output for each point."""

    position: int
    extents: tuple[Expr, ...]
    short: tuple[int, ...]


class Output(NamedTuple):
    """Phase 1 is a pullback: it runs later, perhaps often, on what phase 0 kept for it."""

    func: Func
    extents: tuple[Expr, ...]
    phase: int = 0
    part_of: Spelled | None = None


@dataclass(frozen=True)
class Program:
    """A call has `inputs` arguments. A `prelude` runs first, for scalars that sizes depend on."""

    inputs: int
    outputs: tuple[Output, ...]
    requirements: tuple[Requirement, ...] = ()
    prelude: "Program | None" = None

    @property
    def roots(self) -> list[Func]:
        return [output.func for output in self.outputs]

    @cached_property
    def boxes(self) -> dict[Func, Box]:
        """What the outputs need of each Func, once the sizes are split off."""
        wanted = ((output.func, box_of(output.extents)) for output in self.outputs)
        return demand(wanted, intervals=DriverIntervals)

    @cached_property
    def early(self) -> set[Func]:
        """The Funcs that phase 0 needs. They cannot wait for one that needs a cotangent."""
        return set(funcs(output.func for output in self.outputs if not output.phase))

    def map_roots(self, change: Callable[[Func], Func]) -> "Program":
        outputs = tuple(output._replace(func=change(output.func)) for output in self.outputs)
        return self if outputs == self.outputs else replace(self, outputs=outputs)

    def transform(self, by: Transformer) -> "Program":
        """Unlike `map_roots`, it also rewrites the extents and the requirements."""
        outputs = (
            o._replace(func=by.func(o.func), extents=tuple(map(by.expr, o.extents)))
            for o in self.outputs
        )
        requirements = (
            r._replace(condition=by.expr(r.condition), values=tuple(map(by.expr, r.values)))
            for r in self.requirements
        )
        return replace(self, outputs=tuple(outputs), requirements=tuple(requirements))


def without_annotations(kinds: Container[Op] = ANNOTATIONS) -> Transformer:
    """Leaves the annotated values alone. By default that drops what only differentiation needs."""
    return Transformer(on_expr=lambda e, args: args[0] if e.op in kinds else None)
