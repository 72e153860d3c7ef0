"""Decide where each Func is computed: inline, in a tile's own storage, or once into memory.

Consumers are placed first, so every use of a Func is known when its turn comes. It then goes
wherever the cost model says, beside any sibling whose loops it can share.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from ..ir.expr import Expr, rvar, var, variables
from ..ir.func import Box, Func, Kind, Role, box_of, define, extent
from ..ir.margins import margins
from ..ir.nominal import is_long, nominal_volume
from ..ir.program import Output, Program
from ..ir.types import Op
from ..ir.walk import postorder, producers, reads_of
from ..machine import Machine
from ..passes.packs import is_pack, lanes_of
from ..passes.split import SHORT
from .accesses import Access
from .costs import rows_shared
from .drafts import Draft, DraftKernel, DraftStage, Span, is_divided, points
from .estimate import KERNEL_STAGES, STAGE_SIZE, WRITTEN, Choice, Estimator, Index, Sites, spans_of
from .inlining import inlined_stages
from .symmetry import merge_mirrored_windows
from .tiles import assumed_counts

_TUPLE = {Kind.MAP: 32, Kind.FOLD: 12, Kind.SCAN: 4}  # Funcs in one stage
_PACKS = 4  # in one stage. Each is unrolled into as many loads as all its channels need.
_TAPS = 36  # reads in one loop
_KEPT = 2  # how much dearer a buffer is if it waits for the pullback
_MOST_OVERLAP = 1.4  # of its tiles, for a kernel that uses a Func to store it too
_RECENT = 8  # kernels that a new sink may join


def place(program: Program, machine: Machine) -> Draft:
    placer = _Placer(program, machine)
    for _, parts in itertools.groupby(program.outputs, lambda output: output.part_of):
        placer.add_result(list(parts))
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
    return Draft(program, sorted(kernels, key=lambda k: k.phase), work + placer.traffic)


def _downstream(items: Iterable) -> set:
    return set(postorder(items, lambda item: item.consumers))


def _is_related(stage: DraftStage, f: Func, rank: int = 1) -> bool:
    """Whether `f` has a producer of at least that rank in common with the stage."""
    return any(p.rank >= rank and p in producers(g) for g in stage.funcs for p in producers(f))


def _would_crowd(stage: DraftStage, f: Func) -> bool:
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
    def __init__(self, program: Program, machine: Machine):
        super().__init__(program, machine)
        self.sites: dict[Func, Sites] = defaultdict(dict)
        self.kernels: list[DraftKernel] = []
        self.traffic = 0.0

    def add(self, f: Func) -> None:
        by_kernel: dict[DraftKernel, Sites] = defaultdict(dict)
        for stage, indices in self.sites[f].items():
            by_kernel[stage.kernel][stage] = indices
        spans_phases = len({kernel.phase for kernel in by_kernel}) > 1
        # A tape holds no patches.
        if is_divided(f) or f.role is Role.PINNED or (f.role is Role.COLLECTED and spans_phases):
            return self._store(f, by_kernel, {})
        choices = {k: self.choices(f, k, sites) for k, sites in by_kernel.items()}
        best = {k: min(found, key=lambda c: c.cost) for k, found in choices.items() if found}
        if f in self.kept or (f in self.links and len(by_kernel) > 1):
            return self._store(f, by_kernel, best)
        in_tiles = sum(c.cost for c in best.values()) if len(best) == len(by_kernel) else math.inf
        if in_tiles > self._in_memory(f, by_kernel, spans_phases):
            return self._store(f, by_kernel, best)
        for kernel, choice in best.items():
            self._keep(f, kernel, by_kernel[kernel], choice)

    def _in_memory(self, f: Func, by_kernel: Mapping[DraftKernel, Sites], is_kept: bool) -> float:
        alone = self.stage(next(iter(by_kernel)), f, self.boxes[f], spans_of(self.boxes[f]))
        once = self.steps(alone) * self.evaluation(f, alone) + self.upstream[f]
        reads = sum(math.prod(k.counts) * self.reads(f, s) for k, s in by_kernel.items())
        fetches = self.fetch(f) * (WRITTEN + len(by_kernel)) * (_KEPT if is_kept else 1)
        overhead = self.machine.kernel + self.machine.compiling * (self.size(f) + 60)
        return self.weight(f) * (once + reads + fetches) + overhead

    def _keep(self, f: Func, kernel: DraftKernel, sites: Sites, choice: Choice) -> None:
        if choice.tile is None:
            kernel.homes[f] = None
            for stage, indices in sites.items():
                for index, access in indices.items():
                    self._note(f, stage, index, access)
            return
        new = self.stage(kernel, f, self.boxes[f], choice.tile)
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
        self.traffic += self.fetch(f) * len({stage.kernel for stage in sites})

    def _note(
        self, f: Func, stage: DraftStage, index: Index | None = None, outer: Access | None = None
    ) -> None:
        """`stage` evaluates `f`, so it is a site of each of f's reads."""
        chain = 0 if index is None else self.chains[f, stage] + 1
        for producer, at, access in self.accesses(f, index):
            self.chains[producer, stage] = max(self.chains[producer, stage], chain)
            known = self.sites[producer].setdefault(stage, {})
            known[at] = (access.within(outer) if outer else access).merged(known.get(at))
        stage.size += self.size(f) - (index is not None)
        stage.border = max(stage.border, self.border(f, stage, index))

    def _join(self, new: DraftStage, barred: set, liked: Iterable[DraftStage] = ()) -> DraftStage:
        """Add a one-Func stage to its kernel, as part of a sibling if one has the same loops."""
        f = new.lead

        def loops(stage: DraftStage) -> tuple:
            g = stage.lead
            role = None if g.role is Role.PINNED else g.role
            shape = g.kind, len(g.types), g.domain, [w.index for w in g.writes], g.op, role
            vectors = stage.vector, lanes_of(g)
            return shape, vectors, stage.axes, stage.result, list(map(is_long, stage.whole))

        def covers(stage: DraftStage) -> bool:
            """Sums that have work in common share a loop even if their boxes differ a little."""
            if (stage.whole, stage.tile) == (new.whole, new.tile):
                return True
            is_free = (f.kind is Kind.FOLD or is_pack(f)) and not (new.is_sink or new.margins)
            return is_free and _is_related(stage, f) and stage.is_like(new)

        original = self.original(f)
        can_share = f.kind in _TUPLE and len(f.types) == 1 and f.role is not Role.COLLECTED
        most = _PACKS if f.role is Role.PACKED else _TUPLE.get(f.kind, 1)
        for stage in [*liked, *reversed(new.kernel.stages)] if can_share else ():
            has_room = stage.size + self.size(f) < STAGE_SIZE and len(stage.funcs) < most
            has_room &= self.machine.gpu or not _would_crowd(stage, f)
            # One loop for several rounds of an iteration would keep them all alive at once.
            has_room = has_room and not (self.is_deep and self._is_apart(original, stage, liked))
            if has_room and stage not in barred and loops(stage) == loops(new) and covers(stage):
                stage.funcs.append(f)
                stage.tile = stage.hull(new)
                break
        else:
            new.kernel.stages.append(stage := new)
        self._note(f, stage)
        return stage

    def _is_apart(self, f: Func, stage: DraftStage, readers: Iterable[DraftStage]) -> bool:
        if (f in self.backward) == (self.original(stage.lead) in self.backward):
            return self.rounds_to(f, stage) > 0
        return stage not in readers

    def _axes(self, f: Func, whole: Box) -> list[tuple[Expr, Span]]:
        """The variables that tiles divide, if `f` is a sink."""
        spans, domain, folded = spans_of(whole), spans_of(f.domain), margins(f, self.machine.gpu)
        steps = [d for d, ends in enumerate(f.domain) if is_divided(f) and is_long(ends)]
        dims = range(f.rank - (f.role is Role.PRIVATE))
        free = [d for d in dims if (f.is_pure(d) or d in folded) and is_long(whole[d])]
        return [*((rvar(d), domain[d]) for d in steps), *((var(d), spans[d]) for d in free)]

    def _tasks(self, f: Func) -> Expr | None:
        return extent(self.boxes[f][-1]) if f.role is Role.PRIVATE else None

    def _kernel(
        self, f: Func, whole: Box, phase: int, barred: set, liked: Sequence[DraftKernel]
    ) -> DraftKernel:
        """A kernel that `f` can be a sink of: one that tiles like it, or else a new one."""
        extents, tasks = [points([span]) for _, span in self._axes(f, whole)], self._tasks(f)

        def suits(kernel: DraftKernel) -> bool:
            is_alike = len(extents) == len(kernel.extents) and all(
                abs(a - b) <= 4 + a / 8 for a, b in zip(extents, kernel.extents, strict=True)
            )
            # Whole copies of a scatter's target are few, which would leave threads idle.
            is_free = all(_has_few_tasks(s.lead) == _has_few_tasks(f) for s in kernel.sinks)
            is_free &= tasks is None or kernel.tasks is None or kernel.tasks is tasks
            has_room = len(kernel.stages) < KERNEL_STAGES * 0.7
            return is_alike and is_free and has_room and kernel.phase == phase

        for kernel in [*liked, *reversed(self.kernels[-_RECENT:])]:
            if kernel not in barred and suits(kernel):
                return kernel
        counts = [1] * len(extents) if self.machine.gpu else assumed_counts(extents)
        self.kernels.append(DraftKernel(phase, extents, counts, self.boxes))
        return self.kernels[-1]

    def _sink(self, kernel: DraftKernel, f: Func, whole: Box) -> DraftStage:
        stage = self.stage(kernel, f, whole, spans_of(whole))
        axes = self._axes(f, whole)
        for (v, (low, high)), count in zip(axes, kernel.counts, strict=True):
            side = (high - low + 1) // count
            span = low + count // 2 * side, low + count // 2 * side + max(side, 1) - 1
            (stage.tile if v.op is Op.VAR else stage.domain)[v.attr] = span
            if v.op is Op.VAR and v.attr in stage.margins:
                stage.domain[stage.margins[v.attr].variable.attr] = span
        if f.role is Role.PRIVATE:
            stage.tile[-1], kernel.tasks = (0, 0), self._tasks(f)
        stage.axes = [v for v, _ in axes]
        return stage

    def add_result(self, parts: Sequence[Output]) -> None:
        copies = [define(part.func.name, part.func.rank, part.func.here) for part in parts]
        box = box_of(parts[0].extents)
        kernel = self._kernel(copies[0], box, parts[0].phase, set(), ())
        stage = self._sink(kernel, copies[0], box)
        stage.funcs, stage.result = copies, parts[0].part_of
        kernel.stages.append(stage)
        for copy in copies:
            self._note(copy, stage)
        self.traffic += self.machine.traffic(4 * len(copies) * nominal_volume(box))

    def _store(
        self, f: Func, by_kernel: dict[DraftKernel, Sites], best: Mapping[DraftKernel, Choice]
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
            and math.prod(kernel.counts) * points(self.needed(f, by_kernel[kernel]))
            < _MOST_OVERLAP * nominal_volume(whole)
        ]
        barred = (after | set(by_kernel)) - set(liked)
        if self.machine.gpu:
            liked, barred = [], after | set(by_kernel)
        kernel = self._kernel(f, whole, phase, barred, liked)
        own = by_kernel.pop(kernel, {})
        kernel.consumers |= dict.fromkeys(by_kernel)
        self.read_from_memory(f, {s: i for sites in by_kernel.values() for s, i in sites.items()})
        self.traffic += WRITTEN * self.fetch(f)
        # A reduction goes through the tile's storage, so that it can join its siblings there.
        is_copied = bool(own) or (f.kind is Kind.FOLD and not f.scatters and not is_divided(f))
        is_copied &= not self.machine.gpu
        role = Role.PACKED if f.role is Role.PACKED else None
        writer = define(f.name, f.rank, f.here, role) if is_copied else f
        sink = self._join(self._sink(kernel, writer, whole), set())
        sink.stored.append(f)
        if is_copied:
            own.setdefault(sink, {})[variables(f.rank)] = Access()
            choices = self.choices(f, kernel, own) or [Choice(0, self.needed(f, own))]
            self._keep(f, kernel, own, min(choices, key=lambda c: c.cost))


def _has_few_tasks(f: Func) -> bool:
    return f.role is Role.PRIVATE and f.scatters
