"""What it would cost to compute a Func in each of the places that it could go."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import cache
from typing import NamedTuple

from ..ir.bounds import ranges_of
from ..ir.expr import DOMAIN_VARS, Expr, const, rvar, var, variables
from ..ir.func import Box, Func, Kind
from ..ir.nominal import is_long, nominal, nominal_extent, nominal_volume
from ..ir.walk import heights, producers, reads_of, substitution
from . import costs
from .costs import Machine
from .margins import margins
from .mirrors import TileIntervals
from .packs import BY_PIXEL, PACKED, is_pack
from .scatters import is_wide, lane_of, row_of
from .sizes import demand
from .split import SHORT
from .stages import Kernel, Result, Span, Stage, points

# Halide's compile time grows faster than linearly, so neither stages nor kernels may grow large.
STAGE_SIZE, KERNEL_SIZE, KERNEL_STAGES = 700, 3000, 64
# Halide works on each of a stage's Funcs alone, so it repeats a chain that is inlined in them all.
_SHARED_CHAIN, _SHARING = 12, 8
_WINDOW = 16  # a Func with more values than this for each pixel is stored only for a large gain

Index = tuple[Expr, ...]
Sites = dict[Stage, dict[Index, None]]


class Option(NamedTuple):
    cost: float
    tile: list[Span] | None  # None to inline


def spans_of(box: Box) -> list[Span]:
    return [(nominal(low), nominal(low) + nominal_extent((low, high)) - 1) for low, high in box]


class Estimator:
    def __init__(self, results: Sequence[Result], tasks: Mapping[Func, Expr], machine: Machine):
        self.tasks, self.machine = tasks, machine
        self.boxes = demand((part, r.box) for r in results for part in r.parts)
        # In layers, so that siblings such as a Func's channels are placed one after the other.
        height = heights(part for r in results for part in r.parts)
        self.order = sorted(height, key=height.__getitem__)
        readers = Counter(p for f in self.order for p in producers(f))
        self.boxes |= {f: f.domain for f in self.order if f.is_input}
        self.long = {f: [d for d, e in enumerate(self.boxes[f]) if is_long(e)] for f in self.order}
        self.chains: dict[tuple[Func, Stage], int] = defaultdict(int)  # inlined Funcs in between
        self.arithmetic = cache(lambda f: costs.arithmetic(f.exprs, machine.lanes))
        self._size = cache(costs.code_size)
        # What a Func's producers cost, if each is computed again or fetched, whichever is cheaper.
        # Each reader of a producer bears its share.
        self.upstream: dict[Func, float] = {}
        total: dict[Func, float] = {}
        for f in self.order:
            self.upstream[f] = sum(
                (self._fetch(p) if p.is_input else min(total[p], 2 * self._fetch(p))) / readers[p]
                for p in producers(f)
            )
            steps: float = nominal_volume(e for d, e in enumerate(self.boxes[f]) if f.is_pure(d))
            steps *= nominal_volume(f.domain) / (
                1 if f.scatters and not margins(f, self.machine.gpu) else machine.lanes
            )
            total[f] = self.upstream[f] + steps * (self.arithmetic(f) + len(reads_of(f)))

    def _fetch(self, f: Func) -> float:
        return self.machine.traffic(
            nominal_volume(self.boxes[f]) * sum(t.bits for t in f.types) / 8
        )

    def _load(self, f: Func, index: Sequence[Expr], stage: Stage) -> float:
        v = stage.vector
        if stage.lead.attr is BY_PIXEL:
            return 1 if var(0) in index[:1] else 0.5
        if v is not None and v in index[:1] and f.attr is PACKED:
            return 1
        inner = self.long[f][0] if self.long[f] else 0
        cost = costs.load(index, v, inner, self.machine.lanes, stage.can_align or self.machine.gpu)
        cost *= 6 if f.attr is PACKED and cost < 2 * self.machine.lanes else 1  # to transpose it
        if f.is_input and inner and 1 <= cost < 2 * self.machine.lanes and not self.machine.gpu:
            cost *= 2.5 if nominal_volume(f.domain[:inner]) <= SHORT else 8  # to part its channels
        return min(3 + cost, 10) if self.machine.gpu else cost  # Each thread finds its own address.

    def _steps(self, stage: Stage, index: Sequence[Expr] | None = None) -> float:
        """Vectors in a tile; with `index`, those at which it changes."""
        spans = {var(d): s for d, s in enumerate(stage.tile) if stage.lead.is_pure(d)}
        if index is None or any(i.mask & DOMAIN_VARS for i in index):
            spans |= {rvar(d): s for d, s in enumerate(stage.domain)}
        if stage.lead.attr is PACKED and not any(i.mask & var(0).mask for i in index or ()):
            del spans[var(0)]  # Each step of the unrolled loop keeps only its own part.
        steps = float(points(spans.values()))
        if stage.lead.attr is BY_PIXEL:
            return steps / points([spans[var(0)]])
        if stage.vector in spans and not self.machine.gpu:
            count = points([spans[stage.vector]])
            return steps * (count + self.machine.lanes / 2) / count / self.machine.lanes
        return steps / self.machine.lanes if stage.margins or self.machine.gpu else steps

    def _stores(self, stage: Stage) -> float:
        """For each of its Funcs. A scatter's steps also load what they add to."""
        f, lanes = stage.lead, self.machine.lanes
        cleared = 0 if f in self.tasks else points(stage.tile) / lanes * costs.STORE
        is_scatter = f.scatters and not stage.margins
        return cleared + is_scatter * self._steps(stage) * len(f.writes) * 3.5

    def work(self, stage: Stage) -> float:
        """A tile's cost once all inlining is done, when what the Funcs share counts only once."""
        expanded = stage.expanded
        step = costs.arithmetic((e for f in expanded for e in f.exprs), self.machine.lanes)
        step += sum(self._load(read.func, read.args, stage) for read in stage.reads if read.args)
        return self._steps(stage) * step + len(expanded) * self._stores(stage)

    def _evaluation(self, f: Func, stage: Stage, index: Index | None = None) -> float:
        change = substitution(dict(zip(variables(f.rank), index or (), strict=False)))
        loads = (self._load(r.func, [change(i) for i in r.args], stage) for r in reads_of(f))
        return self.arithmetic(f) + sum(loads)

    def _stage(self, kernel: Kernel, f: Func, whole: Box, tile: list[Span]) -> Stage:
        stage = Stage(
            kernel, [f], whole, tile, spans_of(f.domain), margins=margins(f, self.machine.gpu)
        )
        for d, margin in stage.margins.items():
            if margin.is_local:
                stage.domain[margin.variable.attr] = tile[d]
        choices = [var(d) for d, ends in enumerate(whole) if f.is_pure(d) and is_wide(ends)]
        if f.attr is BY_PIXEL:
            choices = choices[:1]
        elif stage.margins:
            choices = [var(d) for d, ends in enumerate(whole) if is_wide(ends)][:1]
        elif f.kind is Kind.FOLD and f.scatters and not self.machine.gpu:
            choices = [v for v in (row_of(f, whole), lane_of(f, whole)) if v is not None][:1]
        elif f.kind in (Kind.SCAN, Kind.LOOP) and not self.machine.gpu:
            # Vectors across rows would gather, or would need every neighbour transposed.
            first = next((var(d) for d, ends in enumerate(whole) if is_wide(ends)), None)
            choices = [v for v in choices if v is first]
        elif f.kind is Kind.FOLD:
            across = [rvar(d) for d, ends in enumerate(f.domain) if is_wide(ends)]
            if any(p in self.tasks for p in producers(f)):
                across = []  # Private copies lie far apart, and there may be only two.
            choices = across if f in self.tasks else choices + across * (not self.machine.gpu)

        def cost(v: Expr) -> float:
            stage.vector = v
            return self._evaluation(f, stage) * self._steps(stage) * (1 if v is choices[0] else 1.5)

        stage.vector = min(choices, key=cost) if len(choices) > 1 else next(iter(choices), None)
        return stage

    def _needed(self, f: Func, sites: Sites) -> list[Span]:
        whole = spans_of(self.boxes[f])
        tile = [(high, low) for low, high in whole]
        for stage, indices in sites.items():
            box, domain = ([(const(a), const(b)) for a, b in s] for s in (stage.tile, stage.domain))
            bounds = TileIntervals(ranges_of(box, domain))
            for index in indices:
                for d, (low, high) in enumerate(map(bounds, index)):
                    first = whole[d][0] if low is None else nominal(low)
                    last = whole[d][1] if high is None else nominal(high)
                    tile[d] = min(tile[d][0], first), max(tile[d][1], last)
        local = {d for d, margin in margins(f, self.machine.gpu).items() if margin.is_local}
        return [
            (low, max(low, high)) if f.is_pure(d) or d in local else whole[d]
            for d, (low, high) in enumerate(tile)
        ]

    def _reads(self, f: Func, sites: Sites) -> float:
        return sum(
            self._steps(stage, index) * self._load(f, index, stage)
            for stage, indices in sites.items()
            for index in indices
        )

    def _options(self, f: Func, kernel: Kernel, sites: Sites) -> list[Option]:
        """The ways to compute `f` inside `kernel`, with the cost of each for the whole image."""
        tiles, size = math.prod(kernel.counts), self._size(f)
        room = KERNEL_SIZE - sum(stage.size for stage in kernel.stages)
        tile = self._needed(f, sites)
        volume = nominal_volume(self.boxes[f])
        options = []
        uses = [(stage, index) for stage, indices in sites.items() for index in indices]
        fits = all(
            s.size + size * len(i) <= STAGE_SIZE and (self.machine.gpu or not s.margins)
            for s, i in sites.items()
        )
        is_deep = any(self.chains[f, s] >= _SHARED_CHAIN and len(s.funcs) > _SHARING for s in sites)
        if (
            f.kind is Kind.MAP
            and not is_deep
            and not is_pack(f)
            and (size <= 2 or (fits and size * len(uses) <= room))
        ):
            steps = [self._steps(stage, index) for stage, index in uses]
            work = sum(n * self._evaluation(f, *use) for n, use in zip(steps, uses, strict=True))
            share = tiles * min(points(tile), sum(steps) * self.machine.lanes) / volume
            cost = (
                tiles * work + self.upstream[f] * share + self.machine.compiling * size * len(uses)
            )
            options.append(Option(cost, None))
        if size <= room and len(kernel.stages) < KERNEL_STAGES and self._can_keep(f, sites):
            stage = self._stage(kernel, f, self.boxes[f], tile)
            work = self._steps(stage) * self._evaluation(f, stage) + self._reads(f, sites) + 100
            held = points(tile) * f.type.bits / 8
            work += (
                0
                if self.machine.gpu
                else held / 32 * costs.STORE
                if held < 1 << 20
                else 2 * self.machine.traffic(held)
            )
            cost = tiles * work + self.upstream[f] * tiles * points(tile) / volume
            options.append(
                Option(self._weight(f) * cost + self.machine.compiling * (size + 20), tile)
            )
        return options

    def _can_keep(self, f: Func, sites: Sites) -> bool:
        """On a GPU a tile is one thread, which can hold only the point that it is working on."""
        if not self.machine.gpu:
            return True
        [stage, *others] = sites
        is_same_point = list(sites[stage]) == [variables(f.rank)] and f.rank == stage.lead.rank
        is_sum = f.kind is Kind.FOLD and (not f.scatters or bool(margins(f, gpu=True)))
        return is_sum and is_same_point and stage.is_pure and not others

    def _weight(self, f: Func) -> float:
        """Storing a window's worth of values for each pixel makes memory grow with the window."""
        short = [ends for d, ends in enumerate(self.boxes[f]) if d not in self.long[f]]
        is_window = len(self.long[f]) > 1 and nominal_volume(short) > 4 * _WINDOW
        return 3 if is_window and f.kind is Kind.MAP else 1
