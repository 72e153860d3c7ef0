"""Stages and kernels: what placement builds."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..ir.expr import Expr
from ..ir.func import Box, Func, Kind
from .margins import Margin

Span = tuple[int, int]


def points(spans: Iterable[Span]) -> int:
    return math.prod(high - low + 1 for low, high in spans)


class Result(NamedTuple):
    """A program's output. Its short constant dimensions are spelled out, a Func for each point."""

    position: int
    extents: tuple[Expr, ...]
    short: tuple[int, ...]
    parts: tuple[Func, ...]
    phase: int

    @property
    def box(self) -> Box:
        return tuple((n * 0, n - 1) for d, n in enumerate(self.extents) if d not in self.short)


@dataclass(eq=False)
class Stage:
    """One loop nest, which computes all of `funcs` at each point."""

    kernel: Kernel
    funcs: list[Func]
    whole: Box
    tile: list[Span]  # the part of `whole` that a typical tile needs, at the nominal sizes
    domain: list[Span]
    vector: Expr | None = None  # the variable that runs across the lanes
    margins: dict[int, Margin] = field(default_factory=dict)
    # A stage that writes to memory has the variables that tiles divide, and one of the next two.
    axes: list[Expr] | None = None
    stored: list[Func] = field(default_factory=list)
    result: Result | None = None
    consumers: dict[Stage, None] = field(default_factory=dict)
    size: float = 0  # operations to compile
    work: float = 0  # cost for each tile
    expanded: list[Func] = field(default_factory=list)  # `funcs`, once inlining is done
    reads: list[Expr] = field(default_factory=list)  # those of `expanded`

    @property
    def lead(self) -> Func:
        return self.funcs[0]

    @property
    def is_sink(self) -> bool:
        return self.axes is not None

    def hull(self, other: Stage) -> list[Span]:
        pairs = zip(self.tile, other.tile, strict=True)
        return [(min(a, c), max(b, d)) for (a, b), (c, d) in pairs]

    def is_like(self, other: Stage) -> bool:
        """Whether their tiles differ so little that one loop could serve both."""
        return points(self.hull(other)) < 1.6 * min(points(self.tile), points(other.tile))

    @property
    def is_pure(self) -> bool:
        """Whether a point may be computed twice, as overlapping vectors do."""
        return self.lead.kind in (Kind.MAP, Kind.FOLD) and not self.lead.scatters

    @property
    def can_align(self) -> bool:
        """Whether its box may grow to whole periods, which a caller's array may not."""
        return self.is_pure and self.result is None


@dataclass(eq=False)
class Kernel:
    """Stages that run together on one tile at a time. Only its sinks reach memory."""

    phase: int
    extents: list[int]  # of the axes that tiles divide, at the nominal sizes
    counts: list[int]  # tiles along each
    boxes: Mapping[Func, Box]  # what the program needs of each Func
    tasks: Expr | None = None  # how many private copies its reductions have
    stages: list[Stage] = field(default_factory=list)
    homes: dict[Func, Stage | None] = field(default_factory=dict)  # None where it is inlined
    consumers: dict[Kernel, None] = field(default_factory=dict)

    @property
    def sinks(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.is_sink]
