"""A plan: the buffers and kernel calls that run a program, with sizes as expressions."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir.expr import TRUE, Expr
from ..ir.func import Box, Kind, Write
from ..ir.program import Requirement
from ..ir.types import Op, Type


@dataclass(eq=False)
class Buffer:
    """An array in memory, with its dimensions in storage order."""

    name: str
    type: Type
    box: Box  # what the kernels touch; it can exceed a caller's array when that is tiny
    argument: int | None = None  # its position in the call, if it is the caller's
    extents: tuple[Expr, ...] = ()  # of the caller's array
    is_output: bool = False
    is_kept: bool = False  # from phase 0, for phase 1


class Update(NamedTuple):
    domain: Box
    writes: tuple[Write, ...]
    guard: Expr = TRUE  # a sum's terms are all 0 where this fails, so those steps may be skipped


class Block(NamedTuple):
    """Neighbours along one dimension that are computed together, because they share loads."""

    dimension: int = 0
    size: int = 1


class Nest(NamedTuple):
    """One stage of a kernel. It reads arrays whose attr is ("buffer", i) or ("stage", i, k)."""

    kind: Kind
    op: Op | None
    box: Box
    values: tuple[Expr, ...]
    updates: tuple[Update, ...]
    order: tuple[int, ...]  # the dimensions, from innermost in storage
    long: tuple[Expr, ...]  # the variables whose extents grow with the job
    vector: Expr | None
    width: int  # of a vector, in elements; the box is at least this long
    row: Expr | None  # the room for each row, in a tile's own storage
    block: Block
    pack: int  # the extent of the innermost dimension in storage, if that is a pack; or else 0
    lanes: int  # if it works out `width` pixels one by one, its vectors' along dimension 0
    in_strips: bool  # its loops go down narrow strips rather than along whole rows
    is_sink: bool
    is_view: bool  # its values are elements of other stages, and its updates go to those
    accumulates: bool  # into what its buffer already holds
    # For a caller's array: each dimension's extent where the values spell it out, or else 0.
    layout: tuple[int, ...] | None
    reader: int | None  # for a sum, the stage that computes it in its own loop, in registers
    ahead: tuple[Expr, ...] = ()  # reads whose values are not used, which it only prefetches


class Input(NamedTuple):
    type: Type
    extents: tuple[int, ...]  # each where constant, or 0
    like: int  # the first input that is laid out the same, and so can share its addresses


class Code(NamedTuple):
    """A kernel's source. It has no names and no sizes, so equal kernels compile once."""

    params: tuple[Type, ...]
    inputs: tuple[Input, ...]
    nests: tuple[Nest, ...]
    lanes: int  # float32 values in one of the machine's vectors


@dataclass
class Step:
    """A kernel, called for each tile. Expressions may use TILE(axis), and TILE(-1), the task."""

    code: Code
    names: list[str]  # of its stages
    phase: int
    counts: list[Expr]
    tasks: Expr | None  # fixed where tasks keep private sums
    work: Expr
    params: list[Expr]
    inputs: list[Buffer]
    outputs: list[tuple[Buffer, Box]]  # each with the part that a tile writes
    fills: list[tuple[Buffer, Expr]]  # private sums, with the value that they start from
    tile: list[int]


@dataclass
class Plan:
    steps: list[Step]
    buffers: list[Buffer]
    requirements: list[Requirement]
    cost: float
    # Scalars that sizes depend on and that kernels must compute first: this plan's outputs.
    prelude: Plan | None = None
    computed: list[Type] = field(default_factory=list)

    @property
    def has_pullback(self) -> bool:
        return any(step.phase for step in self.steps)

    @property
    def tape(self) -> int:
        """How many words phase 0 leaves for phase 1: its kept buffers, and the computed scalars."""
        kept = sum(buffer.is_kept for buffer in self.buffers)
        return kept + len(self.computed) if self.has_pullback else 0
