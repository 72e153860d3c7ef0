"""A plan: an immutable tree of the loops that run a program, with sizes as expressions.

Plan
  Kernel      a parallel loop over tiles
    Stage     one or more Funcs, over the box that the tile needs of them
      Piece   a call of compiled code, on the interior of that box or on a border
        Nest  that code's loops: their order, vectors and blocks in registers
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum, auto
from functools import cached_property
from typing import NamedTuple

from ..ir.expr import TRUE, Expr, node
from ..ir.func import Box, Kind, Write
from ..ir.program import Requirement
from ..ir.types import BOOL, I32, Op, Type


class Level(StrEnum):
    """Where a buffer is stored, and so how long it lasts."""

    ARGUMENT = auto()  # the caller's
    RESULT = auto()  # the caller's too
    MEMORY = auto()  # from the kernel that writes it to the last that reads it
    PATCHES = auto()  # as long as that, but in parts that tasks have added up
    WINDOW = auto()  # while a task adds up its patch
    TILE = auto()  # from the stage that writes it to the last that reads it


class Local(StrEnum):
    """What the driver knows in a tile. `local` makes an expression of it."""

    TILE = auto()  # its number along an axis
    TASK = auto()
    IS_WHOLE = auto()  # whether each task's patch is the whole target, not just what a tile hits
    ENDS_PATCH = auto()  # whether no later tile adds to this one's patch
    MEASURED = auto()  # the value in a buffer of one int32, by the buffer's number
    OVERLAP = auto()  # an end of the box that a piece has in common with one patch


def local(what: Local, number: int = 0) -> Expr:
    type = BOOL if what in (Local.IS_WHOLE, Local.ENDS_PATCH) else I32
    return node(Op.TILE, type, (), (what, number))


@dataclass(frozen=True, eq=False)
class Buffer:
    """An array, with its dimensions in storage order."""

    number: int
    name: str
    type: Type
    level: Level
    box: Box  # what stages touch; it can exceed a caller's array when that is tiny
    argument: int = -1  # of a caller's array: its position in the call,
    extents: tuple[Expr, ...] = ()  # and its own extents
    pack: int = 0  # the extent of its first dimension, if that is a pack of channels
    row: Expr | None = None  # in a tile: the room for each row
    patches: Buffer | None = None  # of a window: where its sums go,
    patch: Box = ()  # and their box there


class Update(NamedTuple):
    domain: Box
    writes: tuple[Write, ...]
    guard: Expr = TRUE  # a sum's terms are all 0 where this fails, so those steps may be skipped


class Block(NamedTuple):
    """Neighbours along one dimension that are computed together, because they share loads."""

    dimension: int
    size: int


class Vectors(NamedTuple):
    """How a nest fills the machine's registers."""

    along: Expr | None = None  # the variable that runs across the lanes
    # The box is at least this long. At 1, it may be any length, and its last vector is cut short.
    width: int = 1
    period: int = 1  # the box starts and ends on multiples of this
    blocks: tuple[Block, ...] = ()
    channels: int = 0  # if it works out `width` pixels one by one, the lanes along dimension 0
    in_strips: bool = False  # its loops go down narrow strips rather than along whole rows


class Nest(NamedTuple):
    """Loops over `box` that store `values`, and then those over each update's domain."""

    kind: Kind
    box: Box
    values: tuple[Expr, ...]
    order: tuple[int, ...]  # the dimensions, from innermost in storage
    long: tuple[Expr, ...] = ()  # the variables whose extents grow with the job
    vectors: Vectors = Vectors()
    updates: tuple[Update, ...] = ()
    op: Op | None = None  # of a fold
    pack: int = 0  # the extent of the innermost dimension in storage, if that is a pack
    is_stored: bool = True  # in a buffer; or else a later nest computes it in its own loop
    sets_aside: bool = False  # it is a float32 sum that could drift; see codegen/sums.py
    accumulates: bool = False  # into what its buffer already holds
    # For a caller's array: each dimension's extent where the values spell it out, or else 0.
    layout: tuple[int, ...] | None = None
    ahead: tuple[Expr, ...] = ()  # reads whose values are not used, which it only prefetches

    @property
    def writes(self) -> list[Write]:
        return [write for update in self.updates for write in update.writes]

    @property
    def exprs(self) -> list[Expr]:
        return [*self.values, *(e for write in self.writes for e in (*write.index, *write.values))]

    def map_exprs(self, change: Callable[[Expr], Expr]) -> Nest:
        """Its boxes stay as they are."""
        updates = (
            Update(domain, tuple(write.map_exprs(change) for write in writes), change(guard))
            for domain, writes, guard in self.updates
        )
        return self._replace(values=tuple(map(change, self.values)), updates=tuple(updates))


class Input(NamedTuple):
    type: Type
    extents: tuple[int, ...]  # each where constant, or 0
    like: int  # the first input that has the same strides, and so can share address arithmetic
    twin: int  # and the first that has the same box too


class Code(NamedTuple):
    """What is compiled. It has no names and no sizes, so equal stages compile once."""

    params: tuple[Type, ...]
    inputs: tuple[Input, ...]
    nests: tuple[Nest, ...]
    lanes: int  # float32 values in one of the machine's vectors


class Piece(NamedTuple):
    """A call of `code`. If it reads patches, there is a call for each that overlaps its output."""

    label: str  # which part of the stage it is, if not all
    code: Code
    params: tuple[Expr, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[tuple[Buffer, Box], ...]  # each with the part that is written
    condition: Expr = TRUE
    fetched: tuple[Buffer, ...] = ()  # further inputs, which it only prefetches


class Stage(NamedTuple):
    name: str
    pieces: tuple[Piece, ...]
    parts: tuple[tuple[Buffer, Box], ...]  # what its pieces write between them

    @property
    def buffers(self) -> Iterator[Buffer]:
        for piece in self.pieces:
            yield from (*piece.inputs, *piece.fetched)
            yield from (buffer for buffer, _ in piece.outputs)


class Kernel(NamedTuple):
    phase: int
    counts: tuple[Expr, ...]  # of tiles, along each axis
    stages: tuple[Stage, ...]
    work: Expr  # the cost at the call's own sizes
    tasks: Expr | None = None  # fixed where tasks keep private sums
    fills: tuple[tuple[Buffer, Expr], ...] = ()  # those sums, with the value that they start from
    copies: Expr | None = None  # how many tasks may each have a scatter's whole target as a patch

    @property
    def buffers(self) -> list[Buffer]:
        """Those that outlast a tile."""
        used = dict.fromkeys(buffer for stage in self.stages for buffer in stage.buffers)
        return [buffer for buffer in used if buffer.level not in (Level.TILE, Level.WINDOW)]


@dataclass(frozen=True)
class Plan:
    kernels: tuple[Kernel, ...]
    requirements: tuple[Requirement, ...]
    cost: float
    # Scalars that sizes depend on and that kernels must compute first: this plan's results.
    prelude: Plan | None = None

    @cached_property
    def buffers(self) -> list[Buffer]:
        return list(dict.fromkeys(b for kernel in self.kernels for b in kernel.buffers))

    @cached_property
    def kept(self) -> list[Buffer]:
        """What phase 0 leaves in memory for phase 1."""
        early, late = ({b for k in self.kernels if k.phase == p for b in k.buffers} for p in (0, 1))
        return [b for b in self.buffers if b.level is Level.MEMORY and b in early and b in late]

    @property
    def results(self) -> list[Buffer]:
        return [buffer for buffer in self.buffers if buffer.level is Level.RESULT]

    @property
    def has_pullback(self) -> bool:
        return any(kernel.phase for kernel in self.kernels)

    @property
    def tape(self) -> int:
        """How many words phase 0 leaves for phase 1: its kept buffers, and the computed scalars."""
        computed = self.prelude.results if self.prelude else ()
        return len(self.kept) + len(computed) if self.has_pullback else 0

    @property
    def all_kernels(self) -> list[Kernel]:
        """With the prelude's first, as for the next two."""
        return [*(self.prelude.all_kernels if self.prelude else ()), *self.kernels]

    @property
    def all_requirements(self) -> list[Requirement]:
        return [*(self.prelude.all_requirements if self.prelude else ()), *self.requirements]

    @property
    def all_code(self) -> list[Code]:
        stages = (stage for kernel in self.all_kernels for stage in kernel.stages)
        return list(dict.fromkeys(piece.code for stage in stages for piece in stage.pieces))
