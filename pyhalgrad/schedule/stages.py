"""Stages and kernels: what placement builds."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from ..ir.bounds import as_clamp
from ..ir.expr import DOMAIN_VARS, MEMORY, Expr, const
from ..ir.func import Box, Func, Kind
from ..ir.simplify import mux, operands, rebuild, select
from ..ir.types import Op
from ..ir.walk import Rewriter, at, postorder, producers, reads_of
from .costs import plane_index
from .scatters import Margin

Span = tuple[int, int]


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


def _with_centres(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
    """In a window's transpose, `select(x - r is inside, f[clamp(x - r) + r], 0)` reads `f[x]`."""
    if e.op is not Op.SELECT or not args[2].equals(0) or not args[0].mask & DOMAIN_VARS:
        return None
    tests = operands(Op.AND, args[0])

    def centred(index: Expr) -> Expr:
        for atom, count in index.form[0].items():
            inner, low, high = as_clamp(atom) or (atom, None, None)
            if low is not None and high is not None and {low <= inner, inner <= high} <= {*tests}:
                plain = index + (inner - atom) * count
                return index if plain.mask & DOMAIN_VARS else plain
        return index

    def rule(read: Expr, index: tuple[Expr, ...]) -> Expr | None:
        return rebuild(read, tuple(map(centred, index))) if read.op is Op.READ else None

    return select(args[0], Rewriter(rule, DOMAIN_VARS)(args[1]), args[2])


def _among_planes(v: Expr, e: Expr, args: tuple[Expr, ...]) -> Expr | None:
    """To load a few planes whole, and select among them, is faster than to gather."""
    if e.op is not Op.READ or (d := plane_index(e.args, v)) is None:
        return None
    low, high = map(int, e.args[d].range)
    planes = [rebuild(e, (*args[:d], const(k), *args[d + 1 :])) for k in range(low, high + 1)]
    return mux(args[d], planes, low)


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
    expanded: list[Func] = field(default_factory=list)
    reads: list[Expr] = field(default_factory=list)  # those of `expanded`

    def expand(self, gpu: bool) -> None:
        """Inline into its Funcs all that the stage itself computes."""

        def is_inlined(f: Func) -> bool:
            return self.kernel.homes.get(f, f) in (None, self)

        values: dict[Func, Expr] = {}

        def rule(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
            return at(values[e.func], args) if e.op is Op.READ and e.func in values else None

        expand, roots = Rewriter(rule), [p for f in self.funcs for p in producers(f)]
        for f in postorder(filter(is_inlined, roots), lambda f: filter(is_inlined, producers(f))):
            values[f] = expand(f.values[0])
        self.expanded = [f.map_exprs(expand) for f in self.funcs]
        if self.lead.kind is Kind.FOLD and self.is_pure:
            self.expanded = [f.map_exprs(Rewriter(_with_centres)) for f in self.expanded]
        if self.vector is not None and self.is_pure and not gpu:
            choose = Rewriter(partial(_among_planes, self.vector), MEMORY)
            self.expanded = [f.map_exprs(choose) for f in self.expanded]
        self.reads = list(dict.fromkeys(read for f in self.expanded for read in reads_of(f)))

    @property
    def lead(self) -> Func:
        return self.funcs[0]

    @property
    def is_sink(self) -> bool:
        return self.axes is not None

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
    tasks: Expr | None = None  # how many private copies its reductions have
    stages: list[Stage] = field(default_factory=list)
    homes: dict[Func, Stage | None] = field(default_factory=dict)  # None where it is inlined
    consumers: dict[Kernel, None] = field(default_factory=dict)

    @property
    def sinks(self) -> list[Stage]:
        return [stage for stage in self.stages if stage.is_sink]
