"""Decide where each Func is computed: inline, in a tile's own storage, or once into memory.

Consumers are placed first, so every use of a Func is known when its turn comes. It then goes
wherever the cost model says, beside any sibling whose loops it can share.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ..ir.expr import Expr, rvar, var, variables
from ..ir.func import PINNED, Box, Func, Kind, define
from ..ir.nominal import is_long, nominal_volume
from ..ir.types import Op
from ..ir.walk import postorder, producers, reads_of, substitution
from .costs import Machine, rows_shared
from .estimate import (
    KERNEL_SIZE,
    KERNEL_STAGES,
    STAGE_SIZE,
    Estimator,
    Index,
    Option,
    Sites,
    spans_of,
)
from .inlining import inlined_stages
from .margins import margins
from .packs import PACKED, is_pack, lanes_of
from .split import SHORT
from .stages import Kernel, Result, Span, Stage, points
from .symmetry import merge_mirrored_windows

_TUPLE = {Kind.MAP: 32, Kind.FOLD: 12, Kind.SCAN: 4}  # Funcs in one stage
_TAPS = 36  # reads in one loop
_KEPT = 2  # how much dearer a buffer is if it waits for the pullback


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
        kernel.stages = inlined_stages(kernel, machine.gpu)
        if not machine.gpu:
            merge_mirrored_windows(kernel)
        for stage in kernel.stages:
            stage.work = placer.work(stage)
    work = sum(s.work * math.prod(k.counts) for k in kernels for s in k.stages)
    return sorted(kernels, key=lambda k: k.phase), work + placer.traffic


def _downstream(items: Iterable) -> set:
    return set(postorder(items, lambda item: item.consumers))


def _is_related(stage: Stage, f: Func, rank: int = 1) -> bool:
    """Whether `f` has a producer of at least that rank in common with the stage."""
    return any(p.rank >= rank and p in producers(g) for g in stage.funcs for p in producers(f))


def _would_crowd(stage: Stage, f: Func) -> bool:
    """Stencils that share nothing only compete for registers and for the cache in one loop."""
    taps = len(reads_of(f)) + sum(len(reads_of(g)) for g in stage.funcs)
    if f.kind is Kind.FOLD and not f.scatters and f.rank > 1:
        mine, theirs = ({p for p in producers(g) if p.rank == 1} for g in (f, stage.lead))
        is_channel = mine == theirs and len(stage.funcs) < SHORT - 1  # They share just the taps.
        return not (is_channel or _is_related(stage, f, 2))
    is_tall = any(rows_shared(reads_of(g)) for g in (f, *stage.funcs))
    is_crowded = is_tall or (len(reads_of(f)) > 4 and taps > _TAPS)
    return is_crowded and not _is_related(stage, f)


class _Placer(Estimator):
    def __init__(self, results: Sequence[Result], tasks: Mapping[Func, Expr], machine: Machine):
        super().__init__(results, tasks, machine)
        self.sites: dict[Func, Sites] = defaultdict(dict)
        self.kernels: list[Kernel] = []
        self.traffic = 0.0

    def add(self, f: Func) -> None:
        by_kernel: dict[Kernel, Sites] = defaultdict(dict)
        for stage, indices in self.sites[f].items():
            by_kernel[stage.kernel][stage] = indices
        options = {k: self._options(f, k, sites) for k, sites in by_kernel.items()}
        best = {k: min(found, key=lambda o: o.cost) for k, found in options.items() if found}
        must_store = f in self.tasks or (f.kind is Kind.MAP and f.attr is PINNED)
        if not must_store and len(best) == len(by_kernel):
            alone = self._stage(next(iter(best)), f, self.boxes[f], spans_of(self.boxes[f]))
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

    def _keep(self, f: Func, kernel: Kernel, sites: Sites, option: Option) -> None:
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

    def read_from_memory(self, f: Func, sites: Sites) -> None:
        self.traffic += self._fetch(f) * len({stage.kernel for stage in sites})

    def _note(self, f: Func, stage: Stage, index: Index | None = None) -> None:
        """`stage` evaluates `f`, so it is a site of each of f's reads."""
        change = substitution(dict(zip(variables(f.rank), index or (), strict=False)))
        chain = 0 if index is None else self.chains[f, stage] + 1
        for read in reads_of(f):
            self.chains[read.func, stage] = max(self.chains[read.func, stage], chain)
            self.sites[read.func].setdefault(stage, {})[tuple(map(change, read.args))] = None
        stage.size += self._size(f) - (index is not None)

    def _join(self, new: Stage, barred: set, liked: Iterable[Stage] = ()) -> Stage:
        """Add a one-Func stage to its kernel, as part of a sibling if one has the same loops."""
        f = new.lead

        def loops(stage: Stage) -> tuple:
            g = stage.lead
            shape = (
                g.kind,
                len(g.types),
                g.domain,
                [w.index for w in g.writes],
                g.attr if g.attr is not PINNED else None,
                lanes_of(g),
            )
            return shape, stage.vector, stage.axes, stage.result, list(map(is_long, stage.whole))

        def covers(stage: Stage) -> bool:
            """Sums that have work in common share a loop even if their boxes differ a little."""
            if (stage.whole, stage.tile) == (new.whole, new.tile):
                return True
            is_free = (f.kind is Kind.FOLD or is_pack(f)) and not (new.is_sink or new.margins)
            return is_free and _is_related(stage, f) and stage.is_like(new)

        can_share = f.kind in _TUPLE and len(f.types) == 1
        for stage in [*liked, *reversed(new.kernel.stages)] if can_share else ():
            has_room = stage.size + self._size(f) < STAGE_SIZE and len(stage.funcs) < _TUPLE[f.kind]
            has_room &= self.machine.gpu or not _would_crowd(stage, f)
            if has_room and stage not in barred and loops(stage) == loops(new) and covers(stage):
                stage.funcs.append(f)
                stage.tile = stage.hull(new)
                break
        else:
            new.kernel.stages.append(stage := new)
        self._note(f, stage)
        return stage

    def _axes(self, f: Func, whole: Box) -> list[tuple[Expr, Span]]:
        local = {d for d, margin in margins(f, self.machine.gpu).items() if margin.is_local}
        spans, domain = spans_of(whole), spans_of(f.domain)
        axes = [
            (rvar(d), domain[d]) for d, e in enumerate(f.domain) if f in self.tasks and is_long(e)
        ]
        dims = [d for d, ends in enumerate(whole) if (f.is_pure(d) or d in local) and is_long(ends)]
        return axes + [(var(d), spans[d]) for d in dims if d < f.rank - (f in self.tasks)]

    def _kernel(
        self, f: Func, whole: Box, phase: int, barred: set, liked: Sequence[Kernel]
    ) -> Kernel:
        """A kernel that `f` can be a sink of: one that tiles like it, or else a new one."""
        extents = [points([span]) for _, span in self._axes(f, whole)]
        tasks = self.tasks.get(f)
        for kernel in [*liked, *reversed(self.kernels[-8:])]:
            is_alike = len(extents) == len(kernel.extents) and all(
                abs(a - b) <= 4 + a / 8 for a, b in zip(extents, kernel.extents, strict=True)
            )
            has_room = len(kernel.stages) < KERNEL_STAGES
            has_room &= sum(s.size for s in kernel.stages) + self._size(f) < KERNEL_SIZE * 0.7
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
        self.kernels.append(Kernel(phase, extents, counts, self.boxes))
        return self.kernels[-1]

    def _sink(self, kernel: Kernel, f: Func, whole: Box) -> Stage:
        stage = self._stage(kernel, f, whole, spans_of(whole))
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
        self, f: Func, by_kernel: dict[Kernel, Sites], best: Mapping[Kernel, Option]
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
            and math.prod(kernel.counts) * points(self._needed(f, by_kernel[kernel]))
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
        writer = (
            define(f.name, f.rank, f.here, PACKED if f.attr is PACKED else None) if is_copied else f
        )
        sink = self._join(self._sink(kernel, writer, whole), set())
        sink.stored.append(f)
        if is_copied:
            own.setdefault(sink, {})[variables(f.rank)] = None
            options = self._options(f, kernel, own) or [Option(0, self._needed(f, own))]
            self._keep(f, kernel, own, min(options, key=lambda o: o.cost))
