"""A graph's structure becomes a program. No value or size of the call is in sight here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..ir.expr import Expr, const, size
from ..ir.func import Argument, Box, Func, array, box_of, define, scalar
from ..ir.nominal import SIDE
from ..ir.program import Output, Program, Requirement
from ..ir.simplify import cast
from ..ir.types import F32, F64, Type, type_of
from .values import Axis, Follows

# What an axis can be for, strongest claim first: its nominal extent, and whether it scales.
ROLES = {"image": (SIDE, True), "batch": (8, True), "small": (16, False)}


class Step(NamedTuple):
    """A node without its data and its shape."""

    rule: Callable | None
    params: Any
    inputs: tuple[int, ...]
    ndim: int
    dtype: np.dtype
    links: tuple


class Structure(NamedTuple):
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]
    first_later: int  # the outputs from this one on belong to the pullback
    in_float64: bool  # every float32 is computed as float64


@dataclass
class Lowering:
    structure: Structure
    scalars_forward: bool = False  # scalars' gradients are taken in forward mode
    has_choice: bool = False  # whether that would change anything
    at: int = 0  # the step being lowered
    sizes: list[tuple[int, int]] = field(default_factory=list)  # the step and axis that give each
    requirements: list[Requirement] = field(default_factory=list)
    warnings: list[tuple[int, str]] = field(default_factory=list)  # a step, and where it is rounded
    _least: dict[Axis, int] = field(default_factory=dict)
    _extents: dict[tuple[int, int], Expr] = field(default_factory=dict)

    def type(self, dtype: np.dtype) -> Type:
        type = type_of(dtype)
        return F64 if type == F32 and self.structure.in_float64 else type

    def extents(self, step: int) -> list[Expr]:
        """In Halide's order, which is the reverse of NumPy's."""
        return [
            self._extents[step, axis] for axis in reversed(range(self.structure.steps[step].ndim))
        ]

    def box(self, step: int) -> Box:
        return box_of(self.extents(step))

    def run(self) -> Program:
        self._name_sizes()
        values: list[Any] = []
        inputs = 0
        for self.at, step in enumerate(self.structure.steps):  # noqa: B020
            if step.rule is None:
                values.append(self._leaf(step, inputs))
                inputs += 1
            else:
                values.append(step.rule(self, step, *(values[i] for i in step.inputs)))
        outputs = tuple(
            Output(values[step], tuple(self.extents(step)), int(i >= self.structure.first_later))
            for i, step in enumerate(self.structure.outputs)
        )
        return Program(inputs, outputs, tuple(self.requirements))

    def _leaf(self, step: Step, slot: int) -> Func:
        name = f"input_{slot}"
        if step.params:
            given = cast(type_of(step.dtype), scalar(name, F64, Argument(slot)).here)
        else:
            given = array(name, type_of(step.dtype), self.extents(self.at), Argument(slot)).here
        return define(name, step.ndim, cast(self.type(step.dtype), given))

    def _name_sizes(self) -> None:
        """Axes that are linked share one symbol, so the compiler knows that they are equal."""
        steps = self.structure.steps
        parent = {(i, axis): (i, axis) for i, step in enumerate(steps) for axis in range(step.ndim)}

        def root(axis: tuple[int, int]) -> tuple[int, int]:
            while parent[axis] != axis:
                parent[axis] = parent[parent[axis]]
                axis = parent[axis]
            return axis

        facts: list[tuple[Axis, int | str | Follows]] = []
        for i, step in enumerate(steps):
            owners: Sequence[int] = (*step.inputs, i)
            for (owner, axis), other in step.links:
                if isinstance(other, tuple):
                    a, b = sorted([root((owners[owner], axis)), root((owners[other[0]], other[1]))])
                    parent[b] = a
                elif isinstance(other, Follows):
                    parts = tuple((owners[k], a) for k, a in other.axes)
                    facts.append(((owners[owner], axis), Follows(parts, other.more)))
                else:
                    facts.append(((owners[owner], axis), other))
        known: dict[Axis, list[int | str | Follows]] = {}
        for axis, fact in facts:
            known.setdefault(root(axis), []).append(fact)
        for axis, fact in reversed(facts):  # No slice is empty, so what it is cut from is longer.
            if isinstance(fact, Follows) and len(fact.axes) == 1:
                source, needed = root(fact.axes[0]), self._least.get(root(axis), 1) - fact.more
                self._least[source] = max(self._least.get(source, 1), needed)
        for axis in parent:
            if root(axis) == axis:
                found = self._sum(known.get(axis, []), root)
                self._extents[axis] = (
                    self._symbol(axis, known.get(axis, [])) if found is None else found
                )
            self._extents[axis] = self._extents[root(axis)]

    def _sum(self, facts: Sequence[object], root: Callable[[Axis], Axis]) -> Expr | None:
        """An extent in terms of earlier ones, so `a[1:]` is seen to be one shorter than `a`."""
        for fact in () if any(isinstance(fact, int) for fact in facts) else facts:
            if isinstance(fact, Follows) and all(root(a) in self._extents for a in fact.axes):
                return sum((self._extents[root(a)] for a in fact.axes), start=const(fact.more))
        return None

    def _symbol(self, axis: tuple[int, int], facts: Sequence[object]) -> Expr:
        if fixed := [fact for fact in facts if isinstance(fact, int)]:
            return const(fixed[0])
        step = self.structure.steps[axis[0]]
        has_channels = any(
            link == ((-1, step.ndim - 1), n) for link in step.links for n in range(5)
        )
        default = "image" if axis[1] >= step.ndim - 2 - has_channels else "batch"
        self.sizes.append(axis)
        role = next((r for r in ROLES if r in facts), default)
        return size(len(self.sizes) - 1, *ROLES[role], self._least.get(axis, 1))
