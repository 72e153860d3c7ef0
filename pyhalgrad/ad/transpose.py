"""Reverse mode: the transpose of the linear part of forward mode."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import IntEnum

from ..ir.bounds import Interval, Intervals, as_clamp, demand, ranges_of
from ..ir.expr import PURE_VARS, VARYING, Expr, const, free_variables, rvar, var, variables
from ..ir.func import Blank, Box, Func, Kind, Range, Write, array, define, extent, make, state
from ..ir.guards import arms
from ..ir.indexing import is_affine, is_view
from ..ir.prove import is_at_most
from ..ir.simplify import all_of, clamp, select, within
from ..ir.types import Op
from ..ir.walk import at, funcs, loop_order, producers, replace_state, substitution
from .forward import jvp
from .gather import Term, accumulate
from .pull import Cotangent, nonlinear, pull
from .tables import through_tables


class _Zeros(IntEnum):
    """Where a cotangent is 0 because its Func's value went unused."""

    NOWHERE = 0
    IN_GAPS = 1  # at points of its box that nothing reads
    ANYWHERE = 2  # under a branch not taken


def vjp(
    outputs: Sequence[tuple[Func, Box, Func]],
    inputs: Sequence[tuple[Func, Box]],
    solve: bool = True,
) -> list[Func | None]:
    """The inputs' cotangents, given each output with its box and cotangent. None is zero."""
    seeds = {
        f: array(f.name, f.type, [extent(ends) for ends in box], Blank(f.digest))
        for f, box in inputs
    }
    tangents = jvp([f for f, _, _ in outputs], seeds)
    linear = [(d, box, ct) for d, (_, box, ct) in zip(tangents, outputs, strict=True) if d]
    shortened = through_tables([(d, box) for d, box, _ in linear], list(seeds.values()))
    linear = [(d, box, ct) for d, (_, box, ct) in zip(shortened, linear, strict=True)]
    return _Transposer(linear, list(seeds.values()), solve).run()


class _Transposer:
    def __init__(
        self, outputs: Sequence[tuple[Func, Box, Func]], inputs: Sequence[Func], solve: bool
    ) -> None:
        self.inputs, self.solve = inputs, solve
        self.linear = dict.fromkeys(inputs)
        for f in funcs(f for f, _, _ in outputs):
            if any(p in self.linear for p in producers(f)):
                self.linear[f] = None
        self.boxes = demand([(f, box) for f, box, _ in outputs], self.linear.__contains__)
        self.boxes |= {f: f.domain for f in inputs}
        self.terms: dict[tuple[Func, int], list[tuple[Term, _Zeros]]] = defaultdict(list)
        for f, box, ct in outputs:
            self._add(f, box, {f.here: Cotangent(ct.here)})

    def run(self) -> list[Func | None]:
        for f in reversed(self.linear):
            seeds = [] if f.is_input else [self._cotangent(f, k) for k in range(len(f.types))]
            if not any(seeds):
                continue
            if f.kind is Kind.SCAN:
                self._scan(f, [seed and seed[0] for seed in seeds])
            elif seeds[0] and (f.kind is Kind.MAP or f.op is Op.ADD):
                self._map_or_sum(f, *seeds[0])
            else:
                raise nonlinear(f.name)
        return [found and found[0] for found in (self._cotangent(f, 0) for f in self.inputs)]

    def _is_source(self, e: Expr) -> bool:
        return e.op is Op.SELF or (e.op is Op.READ and e.func in self.linear)

    def _add(
        self, f: Func, box: Box, reads: dict[Expr, Cotangent], is_cropped: bool = False
    ) -> None:
        """Note the term of each of the reads that `f` makes inside `box`."""
        loops = loop_order(f)
        rename = substitution({v: rvar(i) for i, v in enumerate(loops)})
        ranges = tuple(map(ranges_of(box, f.domain).__getitem__, loops))
        for read, ct in reads.items():
            if ct.value.equals(0):
                continue
            read = rename(read)
            if is_cropped or len(free_variables(read)) < len(ranges):
                read = _direct(read, ranges)
            term = Term(ranges, read.args, rename(ct.scrubbed()))
            zeros = _Zeros.ANYWHERE if ct.everywhere else _Zeros(ct.gate is not None)
            self.terms[read.attr].append((term, zeros))

    def _cotangent(self, f: Func, k: int) -> tuple[Func, _Zeros] | None:
        if not self.terms[f, k]:
            return None
        terms, zeros = zip(*self.terms[f, k], strict=True)
        box, name = self.boxes[f], f"{f.name.removesuffix('.tangent')}.cotangent"
        is_covered = _cover([t for t, z in self.terms[f, k] if z is _Zeros.NOWHERE], _used(f, box))
        found = _Zeros.NOWHERE if is_covered else max(_Zeros.IN_GAPS, *zeros)
        return define(name, f.rank, accumulate(name, box, terms, self.solve)), found

    def _map_or_sum(self, f: Func, ct: Func, zeros: _Zeros) -> None:
        def seed(index: tuple[Expr, ...]) -> Cotangent:
            return Cotangent(ct[index], ct[index] if zeros else None, zeros is _Zeros.ANYWHERE)

        box = self.boxes[f]
        if f.kind is not Kind.MAP:
            seeds = [(value, seed(index)) for index, (value,) in f.writes]
            varying = VARYING if f.scatters else PURE_VARS
            return self._add(f, box, pull(f.name, seeds, self._is_source, varying))
        # A pad's or a concatenation's transpose is a crop for each of its arms.
        for value, ranges in arms(f.values[0], ranges_of(box)):
            reads = pull(f.name, [(value, seed(variables(f.rank)))], self._is_source, PURE_VARS)
            self._add(f, tuple(ranges.values()), reads, is_cropped=value is not f.values[0])

    def _scan(self, f: Func, given: Sequence[Func | None]) -> None:
        """A scan's transpose runs backwards, adding to each step what the later ones owe it."""
        index, values = f.writes[0]
        own = [state(type, index, k) for k, type in enumerate(f.types)]
        seeds = [(v, Cotangent(ct, ct, True)) for v, ct in zip(values, own, strict=True)]
        reads = pull(f.name, seeds, self._is_source)
        owed = {e: ct.scrubbed() for e, ct in reads.items() if e.op is Op.SELF}
        outside = [
            const(0, type) if ct is None else ct.here
            for ct, type in zip(given, f.types, strict=True)
        ]
        backwards = substitution({rvar(d): a + b - rvar(d) for d, (a, b) in enumerate(f.domain)})
        ct = _pulling(f, outside, owed, backwards) or _pushing(f, outside, owed, backwards)
        finished = replace_state(lambda k, place: ct.read(place, k))
        others = {
            e: Cotangent(finished(part.scrubbed()), e, True)
            for e, part in reads.items()
            if e.op is Op.READ
        }
        self._add(f, self.boxes[f], others)


def _direct(read: Expr, ranges: Box) -> Expr:
    """A window's centre, or a crop, never meets the boundary condition, and needs no margins."""
    if read.op is not Op.READ:
        return read
    bounds, inner = Intervals(ranges_of((), ranges)), read
    while is_view(inner.func):
        source = inner.func.values[0]
        index = []
        for position in source.args:
            position, low, high = as_clamp(position) or (position, None, None)
            index.append(position := at(position, inner.args))
            tests = [is_affine(position), low is None or bounds.proves(low <= position)]
            if not all([*tests, high is None or bounds.proves(position <= high)]):
                return read
        inner = source.func.read(index, source.attr[1])
    return inner


def _used(f: Func, box: Box) -> Box:
    """A boundary condition's margins only repeat its interior, so gaps in them do not count."""
    clamps = [as_clamp(i) for i in f.values[0].args] if is_view(f) else []
    inner = {c[0]: (c[1], c[2]) for c in clamps if c and c[1] is not None and c[2] is not None}
    return tuple(inner.get(var(d), ends) for d, ends in enumerate(box))


def _holds(reach: Interval, ends: Range) -> bool:
    low, high = reach
    return (
        low is not None
        and high is not None
        and is_at_most(low, ends[0])
        and is_at_most(ends[1], high)
    )


def _reach(term: Term) -> tuple[Interval, ...] | None:
    """The box that a term fills, if it leaves no gaps."""
    inner = [parts[0] if (parts := as_clamp(i)) else i for i in term.index]
    if not all(map(is_affine, inner)):
        return None
    used = [v for i in inner for v in free_variables(i)]
    is_dense = all(abs(n) == 1 for i in inner for a, n in i.form[0].items() if not a.is_uniform)
    bounds = Intervals(ranges_of((), term.domain))
    return tuple(map(bounds, term.index)) if is_dense and len(used) == len(set(used)) else None


def _cover(terms: Sequence[Term], box: Box) -> bool:
    """Whether the terms reach every point of `box`: one alone, or several side by side."""
    reached = [found for found in map(_reach, terms) if found is not None]
    for d, (start, end) in enumerate(box):
        others = [i for i in range(len(box)) if i != d]
        spans = [r[d] for r in reached if all(_holds(r[i], box[i]) for i in others)]
        for _ in spans:
            for low, high in spans:
                if low is not None and high is not None and is_at_most(low, start):
                    start = high + 1 if is_at_most(start, high) else start
        if spans and is_at_most(end + 1, start):
            return True
    return bool(reached) and not box


def _pulling(
    f: Func, outside: Sequence[Expr], owed: dict[Expr, Expr], backwards: Callable[[Expr], Expr]
) -> Func | None:
    """Where each step reads a fixed distance back, it can fetch from as far ahead."""
    index = f.writes[0].index
    values = [at(ct, index) for ct in outside]
    for read, share in owed.items():
        later: dict[Expr, Expr] = {}
        for here, there in zip(index, read.args, strict=True):
            steps = [v for v in free_variables(here) if v.op is Op.RVAR]
            if not (here - there).is_uniform or (here is not there and not steps):
                return None
            later |= {r: r + (here - there) * here.form[0][r] for r in steps}
        moved = {r: new for r, new in later.items() if new is not r}
        exists = all_of(within(new, *f.domain[r.attr]) for r, new in moved.items())
        # The slopes are read inside the domain; the scan's own state is 0 outside it anyway.
        ahead = [substitution(moved)(i) for i in index]
        share = substitution({r: clamp(new, *f.domain[r.attr]) for r, new in moved.items()})(share)
        share = replace_state(lambda k, _, ahead=ahead: state(f.types[k], ahead, k))(share)  # type: ignore[misc]
        values[read.attr] += select(exists, share, 0)
    write = Write(tuple(map(backwards, index)), tuple(map(backwards, values)))
    return f.replace(name=f"{f.name.removesuffix('.tangent')}.cotangent", writes=(write,))


def _pushing(
    f: Func, outside: Sequence[Expr], owed: dict[Expr, Expr], backwards: Callable[[Expr], Expr]
) -> Func:
    """In general each step adds to the places that it read."""
    writes = []
    for read, share in owed.items():
        values = [state(type, read.args, k) for k, type in enumerate(f.types)]
        values[read.attr] += share
        writes.append(Write(tuple(map(backwards, read.args)), tuple(map(backwards, values))))
    name = f"{f.name.removesuffix('.tangent')}.cotangent"
    return make(Kind.LOOP, name, f.rank, f.types, outside, f.domain, writes)
