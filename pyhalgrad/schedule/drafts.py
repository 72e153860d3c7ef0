"""Stages and kernels while they are being decided. `lower` turns them into a plan."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir.bounds import ranges_of
from ..ir.expr import Expr
from ..ir.func import Box, Func, Kind, Range, Role
from ..ir.margins import Margin
from ..ir.program import Program, Spelled
from ..ir.types import Op

Span = tuple[int, int]


def points(spans: Iterable[Span]) -> int:
    return math.prod(high - low + 1 for low, high in spans)


def is_divided(f: Func) -> bool:
    """Whether tiles divide a fold's domain, and not just its points."""
    return f.role is Role.PRIVATE or f.role is Role.PATCHED


@dataclass(eq=False)
class DraftStage:
    """One loop nest, which computes all of `funcs` at each point."""

    kernel: DraftKernel
    funcs: list[Func]
    whole: Box
    tile: list[Span]  # the part of `whole` that a typical tile needs, at the nominal sizes
    domain: list[Span]
    vector: Expr | None = None  # the variable that runs across the lanes
    margins: dict[int, Margin] = field(default_factory=dict)
    # A stage that writes to memory has the variables that tiles divide, and one of the next two.
    axes: list[Expr] | None = None
    stored: list[Func] = field(default_factory=list)
    result: Spelled | None = None
    consumers: dict[DraftStage, None] = field(default_factory=dict)
    size: float = 0  # operations to compile
    border: int = 0  # points of each row that lie outside the interior, and so run one by one
    work: float = 0  # cost for each tile
    expanded: list[Func] = field(default_factory=list)  # `funcs`, once inlining is done
    reads: list[Expr] = field(default_factory=list)  # those of `expanded`

    @property
    def lead(self) -> Func:
        return self.funcs[0]

    @property
    def is_sink(self) -> bool:
        return self.axes is not None

    @property
    def ranges(self) -> dict[Expr, Range]:
        return ranges_of(self.whole, self.lead.domain)

    @property
    def along(self) -> Expr | None:
        """The variable of its expressions that changes from lane to lane."""
        v = self.vector
        is_margin = v is not None and v.op is Op.VAR and v.attr in self.margins
        return self.margins[v.attr].variable if v is not None and is_margin else v

    def hull(self, other: DraftStage) -> list[Span]:
        pairs = zip(self.tile, other.tile, strict=True)
        return [(min(a, c), max(b, d)) for (a, b), (c, d) in pairs]

    def is_like(self, other: DraftStage) -> bool:
        """Whether their tiles differ so little that one loop could serve both."""
        return points(self.hull(other)) < 1.6 * min(points(self.tile), points(other.tile))

    @property
    def is_pure(self) -> bool:
        """Whether a point may be computed twice, as overlapping vectors do."""
        f = self.lead
        return f.kind in (Kind.MAP, Kind.FOLD) and not f.scatters and f.role is not Role.COLLECTED

    @property
    def can_align(self) -> bool:
        """Whether its box may grow to whole periods, which a caller's array may not."""
        return self.is_pure and self.result is None


@dataclass(eq=False)
class DraftKernel:
    """Stages that run together on one tile at a time. Only its sinks reach memory."""

    phase: int
    extents: list[int]  # of the axes that tiles divide, at the nominal sizes
    counts: list[int]  # tiles along each
    boxes: Mapping[Func, Box]  # what the program needs of each Func
    tasks: Expr | None = None  # how many private copies its reductions have
    stages: list[DraftStage] = field(default_factory=list)
    homes: dict[Func, DraftStage | None] = field(default_factory=dict)  # None where it is inlined
    consumers: dict[DraftKernel, None] = field(default_factory=dict)

    @property
    def sinks(self) -> list[DraftStage]:
        return [stage for stage in self.stages if stage.is_sink]


class Draft(NamedTuple):
    program: Program
    kernels: list[DraftKernel]  # in an order that they can run in
    cost: float
