"""The cost model: what it takes to compute a Func in each of the places that it could go."""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from ..ir.boundaries import reach
from ..ir.bounds import DriverIntervals, ranges_of
from ..ir.expr import DOMAIN_VARS, Expr, const, rvar, var, variables
from ..ir.func import Box, Func, Kind, Role
from ..ir.margins import margins
from ..ir.nominal import is_long, is_wide, nominal, nominal_extent, nominal_volume
from ..ir.program import Program
from ..ir.walk import heights, producers, reads_in, reads_of, substitution
from ..ir.work import arithmetic, code_size
from ..machine import Machine
from ..passes.packs import is_pack
from ..passes.scatters import lane_of, row_of
from ..passes.split import SHORT
from . import costs
from .accesses import Access, Reach, Typical, interior_of, typical
from .drafts import DraftKernel, DraftStage, Span, is_divided, points
from .tape import SHALLOW, adjoints, checkpoints, depths, moves

# Halide's compile time grows faster than a stage's size, and planning than a kernel's stages.
STAGE_SIZE, KERNEL_STAGES = 700, 128
# Halide works on each of a stage's Funcs alone, so it repeats a chain that is inlined in them all.
_SHARED_CHAIN, _SHARING = 12, 8
_WINDOW = 16  # a Func with more values than this for each pixel is stored only for a large gain
_NARROW_IMAGE = 384  # Borders are costed at this width, so that small images do not suffer.
WRITTEN = 1.3  # what writing a buffer costs, beside reading it
ONE_ROUND = 2  # stencils
_STAGE = 200  # the cost of starting a stage in a tile
_NARROWED = 0.5  # what a sum loses when a border keeps its vectors single
_SCATTERED = 3.5  # of one write of a scatter, which also loads what it adds to
_TRANSPOSED = 6  # how much dearer it is to load a vector of pixels from packs
_PARTED, _STRIDED = 2.5, 8  # and from a caller's array with a few, or many, interleaved channels

Index = tuple[Expr, ...]
Sites = dict[DraftStage, dict[Index, Access]]


class Choice(NamedTuple):
    cost: float
    tile: list[Span] | None  # None to inline


def spans_of(box: Box) -> list[Span]:
    return [(nominal(low), nominal(low) + nominal_extent((low, high)) - 1) for low, high in box]


class Estimator:
    def __init__(self, program: Program, machine: Machine):
        self.machine = machine
        # In layers, so that siblings such as a Func's channels are placed one after the other.
        height = heights(program.roots)
        self.order = sorted(height, key=height.__getitem__)
        readers = Counter(p for f in self.order for p in producers(f))
        self.boxes = program.boxes | {f: f.domain for f in self.order if f.is_input}
        self.long = {f: [d for d, e in enumerate(self.boxes[f]) if is_long(e)] for f in self.order}
        self.chains: dict[tuple[Func, DraftStage], int] = defaultdict(int)  # inlined Funcs between
        self.typical = cache(self._typical)
        self.arithmetic = cache(lambda f: arithmetic(self.typical(f).exprs, machine.lanes))
        self.size = cache(code_size)
        self.accesses = cache(self._accesses)
        # What a Func's producers cost, if each is computed again or fetched, whichever is cheaper.
        # Each reader of a producer bears its share.
        self.upstream: dict[Func, float] = {}
        self.depth = depths(self.order, lambda f: self.typical(f).accesses)
        self.is_deep = max(self.depth.values()) > 3 * SHALLOW and not machine.gpu
        self.backward = adjoints(self.order)
        self.links, self.kept = self._tape() if self.is_deep else (set(), set())
        total: dict[Func, float] = {}
        for f in self.order:
            self.upstream[f] = sum(
                (self.fetch(p) if p.is_input else min(total[p], 2 * self.fetch(p))) / readers[p]
                for p in producers(f)
            )
            total[f] = self.fetch(f) if f in self.kept else self.upstream[f] + self._computing(f)

    def _tape(self) -> tuple[set[Func], set[Func]]:
        """The links at which a long chain of stencils is cut, and the Funcs that are then kept.

        Where a round has several stencils of one image, that image is less to keep than they are.
        """
        deep = (f for f in self.order if self.depth[f] > SHALLOW)
        taps = [(f, read.func) for f in deep for read in self.typical(f).accesses if moves(read)]
        stencils, sources = {f for f, _ in taps}, {f for _, f in taps if not f.is_input}
        kept = checkpoints(self.depth, stencils, self.backward, self._computing, self._keeping)
        if sum(map(self._keeping, sources - self.backward)) < sum(map(self._keeping, kept)):
            return sources, set()
        return stencils, kept

    def _computing(self, f: Func) -> float:
        """Once, over its whole box."""
        steps: float = nominal_volume(e for d, e in enumerate(self.boxes[f]) if f.is_pure(d))
        is_serial = f.scatters and not margins(f, self.machine.gpu)
        steps *= nominal_volume(f.domain) / (1 if is_serial else self.machine.lanes)
        return steps * (self.arithmetic(f) + len(reads_of(f)))

    def _keeping(self, f: Func) -> float:
        return self.fetch(f) * (WRITTEN + 1) * self.weight(f)

    def original(self, f: Func) -> Func:
        """The program's own Func, of which a sink may be a copy."""
        return f if f in self.depth else producers(f)[0]

    def rounds_to(self, f: Func, stage: DraftStage) -> int:
        """How many stencils lie between a Func and a stage, if both are in the same half."""
        g = self.original(stage.lead)
        is_same_half = (f in self.backward) == (g in self.backward)
        return abs(self.depth[f] - self.depth[g]) if is_same_half else 0

    def _typical(self, f: Func) -> Typical:
        if self.machine.gpu or f not in self.boxes:  # Each thread makes its own choices.
            return Typical(f.exprs, dict.fromkeys(reads_of(f), Access()), {})
        found = typical(f, ranges_of(self.boxes[f], f.domain), self.boxes)
        if any(margin.boundary.is_far for margin in margins(f).values()):
            far = Access(reach=Reach.EVERYTHING)
            return found._replace(accesses=dict.fromkeys(found.accesses, far))
        return found

    def _accesses(self, f: Func, index: Index | None) -> list[tuple[Func, Index, Access]]:
        """What `f` reads, when it is evaluated at `index`, or else at its own variables."""
        change = substitution(dict(zip(variables(f.rank), index or (), strict=False)))
        found = self.typical(f).accesses.items()
        return [(read.func, tuple(map(change, read.args)), access) for read, access in found]

    def fetch(self, f: Func) -> float:
        size = nominal_volume(self.boxes[f]) * sum(t.bits for t in f.types) / 8
        return self.machine.traffic(size)

    def _load(self, f: Func, index: Sequence[Expr], stage: DraftStage) -> float:
        v, gpu = stage.along, self.machine.gpu
        if stage.lead.role is Role.BY_PIXEL:
            return 1 if var(0) in index[:1] else 0.5
        if v is not None and v in index[:1] and f.role is Role.PACKED:
            return 1
        inner = self.long[f][0] if self.long[f] else 0
        cost = costs.load(index, v, inner, self.machine.lanes, stage.can_align or gpu)
        if 1 <= cost < costs.GATHER * self.machine.lanes and not gpu:
            if f.role is Role.PACKED:
                cost *= _TRANSPOSED
            elif f.is_input and inner:
                cost *= _PARTED if nominal_volume(f.domain[:inner]) <= SHORT else _STRIDED
        return min(3 + cost, 10) if gpu else cost  # Each thread finds its own address.

    def steps(self, stage: DraftStage, index: Sequence[Expr] | None = None) -> float:
        """Vectors in a tile; with `index`, those at which it changes."""
        f, lanes = stage.lead, self.machine.lanes
        spans = {var(d): s for d, s in enumerate(stage.tile) if f.is_pure(d)}
        if index is None or stage.margins or any(i.mask & DOMAIN_VARS for i in index):
            spans |= {rvar(d): s for d, s in enumerate(stage.domain)}
        if f.role is Role.PACKED and not any(i.mask & var(0).mask for i in index or ()):
            del spans[var(0)]  # Each step of the unrolled loop keeps only its own part.
        steps = float(points(spans.values()))
        if f.role is Role.BY_PIXEL:
            return steps / points([spans[var(0)]])
        if stage.vector in spans and not self.machine.gpu:
            count = points([spans[stage.vector]])
            is_fixed = not is_wide(stage.ranges[stage.vector])
            return steps / count * (math.ceil(count / lanes) if is_fixed else count / lanes + 0.5)
        return steps / lanes if stage.margins or self.machine.gpu else steps

    def _stores(self, stage: DraftStage) -> float:
        """For each of its Funcs."""
        f = stage.lead
        cleared = 0 if is_divided(f) else points(stage.tile) / self.machine.lanes * costs.STORE
        is_scatter = f.scatters and not stage.margins
        return cleared + is_scatter * self.steps(stage) * len(f.writes) * _SCATTERED

    def work(self, stage: DraftStage) -> float:
        """A tile's cost once all inlining is done, when what the Funcs share counts only once."""
        exprs = [e for f in stage.expanded for e in f.exprs]
        if not self.machine.gpu:
            exprs, _ = interior_of(exprs, stage.ranges)
        step = arithmetic(exprs, self.machine.lanes)
        step += sum(self._load(r.func, r.args, stage) for r in reads_in(exprs) if r.args)
        return self.steps(stage) * step + len(stage.expanded) * self._stores(stage)

    def evaluation(self, f: Func, stage: DraftStage, index: Index | None = None) -> float:
        loads = (use.share * self._load(p, at, stage) for p, at, use in self.accesses(f, index))
        return self.arithmetic(f) + sum(loads)

    def stage(self, kernel: DraftKernel, f: Func, whole: Box, tile: list[Span]) -> DraftStage:
        """A stage for `f` alone, with the cheapest variable for its vectors."""
        folded = margins(f, self.machine.gpu)
        stage = DraftStage(kernel, [f], whole, tile, spans_of(f.domain), margins=folded)
        for d, margin in folded.items():
            stage.domain[margin.variable.attr] = tile[d]
        choices = self._vector_choices(stage)

        def cost(v: Expr) -> float:
            stage.vector = v
            return self.evaluation(f, stage) * self.steps(stage) * (1 if v is choices[0] else 1.5)

        stage.vector = min(choices, key=cost) if len(choices) > 1 else next(iter(choices), None)
        return stage

    def _vector_choices(self, stage: DraftStage) -> list[Expr]:
        f, whole, gpu = stage.lead, stage.whole, self.machine.gpu
        wide = [var(d) for d, ends in enumerate(whole) if is_wide(ends)]
        pure = [v for v in wide if f.is_pure(v.attr)]
        if f.role is Role.COLLECTED:
            return [var(0)]
        if f.role is Role.BY_PIXEL or stage.margins:
            return wide[:1]
        if f.kind is Kind.MAP or (gpu and not is_divided(f)):
            return pure
        if f.kind is not Kind.FOLD:
            # Vectors across rows would gather, or would need every neighbour transposed.
            return [v for v in pure if v is wide[0]]
        if f.scatters:
            return [v for v in (row_of(f, whole), lane_of(f, whole)) if v is not None][:1]
        across = [rvar(d) for d, ends in enumerate(f.domain) if is_wide(ends)]
        if any(p.role is Role.PRIVATE for p in producers(f)):
            return pure  # Private copies lie far apart, and there may be only two.
        return across if f.role is Role.PRIVATE else pure + across

    def needed(self, f: Func, sites: Sites) -> list[Span]:
        """What a typical tile needs of `f`."""
        whole = spans_of(self.boxes[f])
        tile = [(high, low) for low, high in whole]
        for stage, indices in sites.items():
            box, domain = ([(const(a), const(b)) for a, b in s] for s in (stage.tile, stage.domain))
            bounds = DriverIntervals(ranges_of(box, domain))
            for index, access in indices.items():
                if access.reach is Reach.EVERYTHING:
                    return whole
                for d, i in enumerate(index if access.reach else ()):
                    low, high = bounds(i) if self.machine.gpu else reach(i, bounds, stage.ranges)
                    first = whole[d][0] if low is None else nominal(low)
                    last = whole[d][1] if high is None else nominal(high)
                    tile[d] = min(tile[d][0], first), max(tile[d][1], last)
        folded = margins(f, self.machine.gpu)
        return [
            (low, max(low, high)) if f.is_pure(d) or d in folded else whole[d]
            for d, (low, high) in enumerate(tile)
        ]

    def reads(self, f: Func, sites: Sites) -> float:
        return sum(
            self.steps(stage, index) * access.share * self._load(f, index, stage)
            for stage, indices in sites.items()
            for index, access in indices.items()
        )

    def border(self, f: Func, stage: DraftStage, index: Index | None) -> int:
        """How many points of each of the stage's rows would lie outside the interior of `f`."""
        v, borders = stage.along, self.typical(f).borders
        if v is None or index is None:
            return 0 if v is None else borders.get(v, 0)
        return max((n for u, n in borders.items() if index[u.attr].mask & v.mask), default=0)

    def choices(self, f: Func, kernel: DraftKernel, sites: Sites) -> list[Choice]:
        """The ways to compute `f` inside `kernel`, with the cost of each for the whole image."""
        tile, found = self.needed(f, sites), []
        if self._can_inline(f, sites):
            found.append(Choice(self._inlined(f, kernel, sites, tile), None))
        if len(kernel.stages) < KERNEL_STAGES and self._can_keep(f, sites):
            found.append(Choice(self._kept(f, kernel, sites, tile), tile))
        return found

    def _can_inline(self, f: Func, sites: Sites) -> bool:
        if f.kind is not Kind.MAP or is_pack(f) or f.role is Role.COLLECTED:
            return False
        if any(self.chains[f, s] >= _SHARED_CHAIN and len(s.funcs) > _SHARING for s in sites):
            return False

        # A running total must be held from round to round, rather than all of its terms.
        is_total = f in self.backward and sum(p.rank == f.rank for p in producers(f)) > 1
        if is_total and any(self.is_deep and self.rounds_to(f, s) > ONE_ROUND for s in sites):
            return False

        def has_room(stage: DraftStage) -> bool:
            # Margins are added in place to what they read, unless that is a whole image.
            is_near = stage.margins and not any(m.boundary.is_far for m in stage.margins.values())
            fits = stage.size + self.size(f) * len(sites[stage]) <= STAGE_SIZE
            return fits and (self.machine.gpu or not is_near)

        return self.size(f) <= 2 or all(map(has_room, sites))

    def _inlined(self, f: Func, kernel: DraftKernel, sites: Sites, tile: list[Span]) -> float:
        tiles, lanes, size = math.prod(kernel.counts), self.machine.lanes, self.size(f)
        work = steps = code = 0.0
        for stage, indices in sites.items():
            for index, access in indices.items():
                count = self.steps(stage, index) * access.share
                work += count * self.evaluation(f, stage, index)
                if stage.vector is None and self.typical(f).borders:  # It runs as written.
                    work += count * size
                steps, code = steps + count, code + size
            widest = max(self.border(f, stage, index) for index in indices)
            if widest > stage.border:
                share = min(widest - stage.border, _NARROW_IMAGE) * lanes / _NARROW_IMAGE
                work += self.steps(stage) * (stage.size + size) * share
                if not stage.border:
                    code += stage.size
                    work += (
                        self.steps(stage) * stage.size * _NARROWED * (stage.lead.kind is Kind.FOLD)
                    )
        share = tiles * min(points(tile), steps * lanes) / nominal_volume(self.boxes[f])
        return tiles * work + self.upstream[f] * share + self.machine.compiling * code

    def _kept(self, f: Func, kernel: DraftKernel, sites: Sites, tile: list[Span]) -> float:
        tiles, stage = math.prod(kernel.counts), self.stage(kernel, f, self.boxes[f], tile)
        work = self.steps(stage) * self.evaluation(f, stage) + self.reads(f, sites) + _STAGE
        held = points(tile) * f.type.bits / 8
        if not self.machine.gpu:
            is_cached = held < self.machine.shared_cache / 2
            work += held / 32 * costs.STORE if is_cached else 2 * self.machine.traffic(held)
            work += is_cached * self.machine.traffic(max(held - self.machine.own_cache, 0))
        cost = tiles * (work + self.upstream[f] * points(tile) / nominal_volume(self.boxes[f]))
        return self.weight(f) * cost + self.machine.compiling * (self.size(f) + 20)

    def _can_keep(self, f: Func, sites: Sites) -> bool:
        """On a GPU a tile is one thread, which can hold only the point that it is working on."""
        if not self.machine.gpu:
            return True
        [stage, *others] = sites
        is_same_point = list(sites[stage]) == [variables(f.rank)] and f.rank == stage.lead.rank
        is_sum = f.kind is Kind.FOLD and (not f.scatters or bool(margins(f, gpu=True)))
        return is_sum and is_same_point and stage.is_pure and not others

    def weight(self, f: Func) -> float:
        """Storing a window's worth of values for each pixel makes memory grow with the window."""
        short = [ends for d, ends in enumerate(self.boxes[f]) if d not in self.long[f]]
        is_window = len(self.long[f]) > 1 and nominal_volume(short) > 4 * _WINDOW
        return 3 if is_window and f.kind is Kind.MAP else 1
