"""Decide where each Func is computed: inline, in a tile's own storage, or once into memory.

Consumers are placed first, so every use of a Func is known when its turn comes. It then goes
wherever the cost model says, beside any sibling whose loops it can share.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from ..ir.bounds import Intervals, demand, ranges_of
from ..ir.expr import DOMAIN_VARS, Expr, const, rvar, var, variables
from ..ir.func import PINNED, Box, Func, Kind, define
from ..ir.nominal import is_long, nominal, nominal_extent, nominal_volume
from ..ir.types import Op
from ..ir.walk import funcs, postorder, producers, reads_of, substitution
from . import costs
from .costs import Machine
from .folds import PACKED, is_wide, lane_of, margins, row_of
from .stages import Kernel, Result, Span, Stage

# Halide's compile time grows faster than linearly, so neither stages nor kernels may grow large.
_STAGE_SIZE, _KERNEL_SIZE, _KERNEL_STAGES = 700, 2200, 32
_TUPLE = {Kind.MAP: 32, Kind.FOLD: 12}  # Funcs in one stage
# Halide works on each of a stage's Funcs alone, so it repeats a chain that is inlined in them all.
_SHARED_CHAIN, _SHARING = 12, 8
_TAPS = 36
_KEPT = 1.25
_WINDOW = 16  # a Func with more values than this for each pixel is stored only for a large gain

Index = tuple[Expr, ...]
Sites = dict[Stage, dict[Index, None]]


class _Option(NamedTuple):
    cost: float
    tile: list[Span] | None  # None to inline


def place(
    results: Sequence[Result], tasks: Mapping[Func, Expr], machine: Machine
) -> tuple[list[Kernel], float]:
    """The kernels, in an order that they can run in, and their estimated cost."""
    placer = _Placer(results, tasks, machine)
    for result in results:
        placer.add_result(result)
    for f in reversed(placer.order):
        if not f.is_input and placer.sites[f]:
            placer.add(f)
    for f in placer.order:
        if f.is_input:
            placer.read_from_memory(f, placer.sites[f])
    kernels = postorder(placer.kernels, lambda k: k.consumers)[::-1]
    for kernel in kernels:
        kernel.stages = postorder(kernel.stages, lambda s: s.consumers)[::-1]
    work = sum(s.work * math.prod(k.counts) for k in kernels for s in k.stages)
    return sorted(kernels, key=lambda k: k.phase), work + placer.traffic


def _spans(box: Box) -> list[Span]:
    return [(nominal(low), nominal(low) + nominal_extent((low, high)) - 1) for low, high in box]


def _count(spans: Iterable[Span]) -> int:
    return math.prod(high - low + 1 for low, high in spans)


def _downstream(items: Iterable) -> set:
    return set(postorder(items, lambda item: item.consumers))


def _would_crowd(stage: Stage, f: Func) -> bool:
    """Stencils that share nothing only compete for registers and for the cache in one loop."""
    taps = len(reads_of(f)) + sum(len(reads_of(g)) for g in stage.funcs)
    is_related = any(p in producers(g) for g in stage.funcs for p in producers(f))
    return len(reads_of(f)) > 4 and taps > _TAPS and not is_related


class _Placer:
    def __init__(self, results: Sequence[Result], tasks: Mapping[Func, Expr], machine: Machine):
        self.tasks, self.machine = tasks, machine
        self.boxes = demand((part, r.box) for r in results for part in r.parts)
        # In layers, so that siblings such as a Func's channels are placed one after the other.
        height: dict[Func, int] = {}
        for f in funcs(part for r in results for part in r.parts):
            height[f] = 1 + max((height[p] for p in producers(f)), default=0)
        self.order = sorted(height, key=height.__getitem__)
        readers = Counter(p for f in self.order for p in producers(f))
        self.boxes |= {f: f.domain for f in self.order if f.is_input}
        self.long = {f: [d for d, e in enumerate(self.boxes[f]) if is_long(e)] for f in self.order}
        self.sites: dict[Func, Sites] = defaultdict(dict)
        self.chains: dict[tuple[Func, Stage], int] = defaultdict(int)  # inlined Funcs in between
        self.kernels: list[Kernel] = []
        self.traffic = 0.0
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
        inner = self.long[f][0] if self.long[f] and f.attr is not PACKED else 0
        cost = costs.load(
            index, stage.vector, inner, self.machine.lanes, stage.can_align or self.machine.gpu
        )
        return min(3 + cost, 10) if self.machine.gpu else cost  # Each thread finds its own address.

    def _steps(self, stage: Stage, index: Sequence[Expr] | None = None) -> float:
        """Vectors in a tile; with `index`, those at which it changes."""
        spans = {var(d): s for d, s in enumerate(stage.tile) if stage.lead.is_pure(d)}
        if index is None or any(i.mask & DOMAIN_VARS for i in index):
            spans |= {rvar(d): s for d, s in enumerate(stage.domain)}
        if stage.lead.attr is PACKED and not any(i.mask & var(0).mask for i in index or ()):
            del spans[var(0)]  # Each step of the unrolled loop keeps only its own part.
        steps = float(_count(spans.values()))
        if stage.vector in spans and not self.machine.gpu:
            count = _count([spans[stage.vector]])
            return steps * (count + self.machine.lanes / 2) / count / self.machine.lanes
        return steps / self.machine.lanes if stage.margins or self.machine.gpu else steps

    def _evaluation(self, f: Func, stage: Stage, index: Index | None = None) -> float:
        change = substitution(dict(zip(variables(f.rank), index or (), strict=False)))
        loads = (self._load(r.func, [change(i) for i in r.args], stage) for r in reads_of(f))
        return self.arithmetic(f) + sum(loads)

    def _stage(self, kernel: Kernel, f: Func, whole: Box, tile: list[Span]) -> Stage:
        stage = Stage(
            kernel, [f], whole, tile, _spans(f.domain), margins=margins(f, self.machine.gpu)
        )
        for d, margin in stage.margins.items():
            if margin.is_clamp:
                stage.domain[margin.variable.attr] = tile[d]
        choices = [var(d) for d, ends in enumerate(whole) if f.is_pure(d) and is_wide(ends)]
        if stage.margins:
            choices = [var(d) for d, ends in enumerate(whole) if is_wide(ends)][:1]
        elif f.kind is Kind.FOLD and f.scatters and not self.machine.gpu:
            choices = [v for v in (row_of(f, whole), lane_of(f, whole)) if v is not None][:1]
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
        whole = _spans(self.boxes[f])
        tile = [(high, low) for low, high in whole]
        for stage, indices in sites.items():
            box, domain = ([(const(a), const(b)) for a, b in s] for s in (stage.tile, stage.domain))
            bounds = Intervals(ranges_of(box, domain))
            for index in indices:
                for d, (low, high) in enumerate(map(bounds, index)):
                    first = whole[d][0] if low is None else nominal(low)
                    last = whole[d][1] if high is None else nominal(high)
                    tile[d] = min(tile[d][0], first), max(tile[d][1], last)
        local = {d for d, margin in margins(f, self.machine.gpu).items() if margin.is_clamp}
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

    def _options(self, f: Func, kernel: Kernel, sites: Sites) -> list[_Option]:
        """The ways to compute `f` inside `kernel`, with the cost of each for the whole image."""
        tiles, size = math.prod(kernel.counts), self._size(f)
        room = _KERNEL_SIZE - sum(stage.size for stage in kernel.stages)
        tile = self._needed(f, sites)
        volume = nominal_volume(self.boxes[f])
        options = []
        uses = [(stage, index) for stage, indices in sites.items() for index in indices]
        fits = all(
            s.size + size * len(i) <= _STAGE_SIZE and (self.machine.gpu or not s.margins)
            for s, i in sites.items()
        )
        is_deep = any(self.chains[f, s] >= _SHARED_CHAIN and len(s.funcs) > _SHARING for s in sites)
        if (
            f.kind is Kind.MAP
            and not is_deep
            and f.attr is not PACKED
            and (size <= 2 or (fits and size * len(uses) <= room))
        ):
            steps = [self._steps(stage, index) for stage, index in uses]
            work = sum(n * self._evaluation(f, *use) for n, use in zip(steps, uses, strict=True))
            share = tiles * min(_count(tile), sum(steps) * self.machine.lanes) / volume
            cost = (
                tiles * work + self.upstream[f] * share + self.machine.compiling * size * len(uses)
            )
            options.append(_Option(cost, None))
        if size <= room and len(kernel.stages) < _KERNEL_STAGES and self._can_keep(f, sites):
            stage = self._stage(kernel, f, self.boxes[f], tile)
            work = self._steps(stage) * self._evaluation(f, stage) + self._reads(f, sites) + 100
            held = _count(tile) * f.type.bits / 8
            work += (
                0
                if self.machine.gpu
                else held / 32 * costs.STORE
                if held < 1 << 20
                else 2 * self.machine.traffic(held)
            )
            cost = tiles * work + self.upstream[f] * tiles * _count(tile) / volume
            options.append(
                _Option(self._weight(f) * cost + self.machine.compiling * (size + 20), tile)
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

    def add(self, f: Func) -> None:
        by_kernel: dict[Kernel, Sites] = defaultdict(dict)
        for stage, indices in self.sites[f].items():
            by_kernel[stage.kernel][stage] = indices
        options = {k: self._options(f, k, sites) for k, sites in by_kernel.items()}
        best = {k: min(found, key=lambda o: o.cost) for k, found in options.items() if found}
        must_store = f in self.tasks or (f.kind is Kind.MAP and f.attr is PINNED)
        if not must_store and len(best) == len(by_kernel):
            alone = self._stage(next(iter(best)), f, self.boxes[f], _spans(self.boxes[f]))
            once = self._steps(alone) * self._evaluation(f, alone) + self.upstream[f]
            reads = sum(math.prod(k.counts) * self._reads(f, s) for k, s in by_kernel.items())
            fetches = self._fetch(f) * (1.3 + len(by_kernel))
            # What is kept for a pullback also takes up memory for as long as the caller waits.
            fetches *= _KEPT if len({kernel.phase for kernel in by_kernel}) > 1 else 1
            overhead = self.machine.kernel + self.machine.compiling * (self._size(f) + 60)
            if (
                sum(o.cost for o in best.values())
                <= self._weight(f) * (once + reads + fetches) + overhead
            ):
                for kernel, option in best.items():
                    self._keep(f, kernel, by_kernel[kernel], option)
                return
        self._store(f, by_kernel, {} if must_store else best)

    def _keep(self, f: Func, kernel: Kernel, sites: Sites, option: _Option) -> None:
        if option.tile is None:
            kernel.homes[f] = None
            for stage, indices in sites.items():
                for index in indices:
                    self._note(f, stage, index)
            return
        new = self._stage(kernel, f, self.boxes[f], option.tile)
        barred = _downstream(c for stage in sites for c in stage.consumers)
        if self.machine.gpu:
            barred |= {s for s in kernel.stages if s.consumers.keys() != sites.keys()}
        # A reader that takes only the point it is at can compute `f` and store it for the others.
        here = [variables(f.rank)] if f.kind is Kind.MAP else []
        stage = self._join(new, barred | {s for s in sites if list(sites[s]) != here}, sites)
        sites = {s: indices for s, indices in sites.items() if s is not stage}
        stage.consumers |= dict.fromkeys(sites)
        kernel.homes[f] = stage
        self._charge_reads(f, sites)

    def _charge_reads(self, f: Func, sites: Sites) -> None:
        for stage, indices in sites.items():
            stage.work += self._reads(f, {stage: indices})

    def read_from_memory(self, f: Func, sites: Sites) -> None:
        self._charge_reads(f, sites)
        self.traffic += self._fetch(f) * len({stage.kernel for stage in sites})

    def _note(self, f: Func, stage: Stage, index: Index | None = None) -> None:
        """`stage` evaluates `f`, so it is a site of each of f's reads."""
        change = substitution(dict(zip(variables(f.rank), index or (), strict=False)))
        chain = 0 if index is None else self.chains[f, stage] + 1
        for read in reads_of(f):
            self.chains[read.func, stage] = max(self.chains[read.func, stage], chain)
            self.sites[read.func].setdefault(stage, {})[tuple(map(change, read.args))] = None
        stage.size += self._size(f) - (index is not None)
        stage.work += self._steps(stage, index) * self.arithmetic(f)

    def _join(self, new: Stage, barred: set, liked: Iterable[Stage] = ()) -> Stage:
        """Add a one-Func stage to its kernel, as part of a sibling if one has the same loops."""
        f = new.lead

        def loops(stage: Stage) -> tuple:
            g = stage.lead
            shape = (
                g.kind,
                g.domain,
                [w.index for w in g.writes],
                g.attr if g.attr is not PINNED else None,
            )
            return shape, stage.whole, stage.tile, stage.vector, stage.axes, stage.result

        can_share = f.kind in (Kind.MAP, Kind.FOLD)
        for stage in [*liked, *reversed(new.kernel.stages)] if can_share else ():
            has_room = (
                stage.size + self._size(f) < _STAGE_SIZE and len(stage.funcs) < _TUPLE[f.kind]
            )
            has_room &= self.machine.gpu or not _would_crowd(stage, f)
            if has_room and stage not in barred and loops(stage) == loops(new):
                stage.funcs.append(f)
                break
        else:
            new.kernel.stages.append(stage := new)
        stage.work += _count(stage.tile) / self.machine.lanes * costs.STORE
        self._note(f, stage)
        return stage

    def _axes(self, f: Func, whole: Box) -> list[tuple[Expr, Span]]:
        local = {d for d, margin in margins(f, self.machine.gpu).items() if margin.is_clamp}
        spans, domain = _spans(whole), _spans(f.domain)
        axes = [
            (rvar(d), domain[d]) for d, e in enumerate(f.domain) if f in self.tasks and is_long(e)
        ]
        dims = [d for d, ends in enumerate(whole) if (f.is_pure(d) or d in local) and is_long(ends)]
        return axes + [(var(d), spans[d]) for d in dims if d < f.rank - (f in self.tasks)]

    def _kernel(
        self, f: Func, whole: Box, phase: int, barred: set, liked: Sequence[Kernel]
    ) -> Kernel:
        """A kernel that `f` can be a sink of: one that tiles like it, or else a new one."""
        extents = [_count([span]) for _, span in self._axes(f, whole)]
        tasks = self.tasks.get(f)
        for kernel in [*liked, *reversed(self.kernels[-8:])]:
            is_alike = len(extents) == len(kernel.extents) and all(
                abs(a - b) <= 4 + a / 8 for a, b in zip(extents, kernel.extents, strict=True)
            )
            has_room = len(kernel.stages) < _KERNEL_STAGES
            has_room &= sum(s.size for s in kernel.stages) + self._size(f) < _KERNEL_SIZE * 0.7
            same_tasks = tasks is None or kernel.tasks is None or kernel.tasks is tasks
            # A large scatter has few tasks, which would leave threads idle for the other sinks.
            same_tasks &= all(
                s.lead.scatters == f.scatters
                for s in kernel.sinks
                if tasks is not None or kernel.tasks is not None
            )
            if (
                is_alike
                and has_room
                and same_tasks
                and kernel.phase == phase
                and kernel not in barred
            ):
                return kernel
        most = [256] if len(extents) == 1 else [8, 64]
        least = [8] if len(extents) == 1 else [32, 8]
        counts = [
            max(1, min(m, n // side)) for n, m, side in zip(extents, most, least, strict=False)
        ]
        counts = [1] * len(extents) if self.machine.gpu else counts + extents[len(counts) :]
        self.kernels.append(Kernel(phase, extents, counts))
        return self.kernels[-1]

    def _sink(self, kernel: Kernel, f: Func, whole: Box) -> Stage:
        stage = self._stage(kernel, f, whole, _spans(whole))
        axes = self._axes(f, whole)
        for (v, (low, high)), count in zip(axes, kernel.counts, strict=True):
            side = (high - low + 1) // count
            span = low + count // 2 * side, low + count // 2 * side + max(side, 1) - 1
            (stage.tile if v.op is Op.VAR else stage.domain)[v.attr] = span
            if v.op is Op.VAR and v.attr in stage.margins:
                stage.domain[stage.margins[v.attr].variable.attr] = span
        if f in self.tasks:
            stage.tile[-1], kernel.tasks = (0, 0), self.tasks[f]
        stage.axes = [v for v, _ in axes]
        return stage

    def add_result(self, result: Result) -> None:
        copies = [define(part.name, part.rank, part.here) for part in result.parts]
        kernel = self._kernel(copies[0], result.box, result.phase, set(), ())
        stage = self._sink(kernel, copies[0], result.box)
        stage.funcs, stage.result = copies, result
        kernel.stages.append(stage)
        for copy in copies:
            self._note(copy, stage)
        self.traffic += self.machine.traffic(4 * len(copies) * nominal_volume(result.box))

    def _store(
        self, f: Func, by_kernel: dict[Kernel, Sites], best: Mapping[Kernel, _Option]
    ) -> None:
        """Compute `f` once into memory. A kernel that uses it may be the one to write it."""
        whole, phase = self.boxes[f], min(kernel.phase for kernel in by_kernel)
        after = _downstream(c for kernel in by_kernel for c in kernel.consumers)
        liked = [
            kernel
            for kernel in best
            if kernel not in after
            and len(f.types) == 1  # The copy that writes it has one value.
            and len(self._axes(f, whole)) == len(self.long[f])  # as the copy's are
            and not (f.scatters and not margins(f, self.machine.gpu))
            and math.prod(kernel.counts) * _count(self._needed(f, by_kernel[kernel]))
            < 1.4 * nominal_volume(whole)
        ]
        barred = (after | set(by_kernel)) - set(liked)
        if self.machine.gpu:
            liked, barred = [], after | set(by_kernel)
        kernel = self._kernel(f, whole, phase, barred, liked)
        own = by_kernel.pop(kernel, {})
        kernel.consumers |= dict.fromkeys(by_kernel)
        self.read_from_memory(f, {s: i for sites in by_kernel.values() for s, i in sites.items()})
        self.traffic += 1.3 * self._fetch(f)
        # A reduction goes through the tile's storage, so that it can join its siblings there.
        is_copied = bool(own) or (f.kind is Kind.FOLD and not f.scatters and f not in self.tasks)
        is_copied &= not self.machine.gpu
        writer = define(f.name, f.rank, f.here) if is_copied else f
        sink = self._join(self._sink(kernel, writer, whole), set())
        sink.stored.append(f)
        if is_copied:
            own.setdefault(sink, {})[variables(f.rank)] = None
            options = self._options(f, kernel, own) or [_Option(0, self._needed(f, own))]
            self._keep(f, kernel, own, min(options, key=lambda o: o.cost))
