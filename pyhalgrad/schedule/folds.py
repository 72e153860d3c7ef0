"""Reductions and scatters, in the forms that run in parallel and add up accurately."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..ir.expr import DOMAIN_VARS, ZERO, Expr, const, free_variables, rvar, var, variables
from ..ir.func import Box, Func, Kind, Range, Write, define, extent, fold, reduce
from ..ir.nominal import is_long, nominal, nominal_volume
from ..ir.simplify import apply, cast, clamp, maximum, minimum, mux, operands, total
from ..ir.types import F64, I32, Op
from ..ir.walk import (
    Transformer,
    funcs,
    heights,
    inlined,
    nodes,
    producers,
    reads_in,
    reads_of,
    substitute,
)
from .drift import in_float64, may_drift, widened
from .margins import Margin, margins
from .scatters import lane_of
from .sizes import demand

_MOST_TASKS = 64
_TASK_WORK = 16384  # elements that make a task worth starting


class Reductions(NamedTuple):
    outputs: list[Func]
    # Folds whose last dimension is a task, which adds up only its own part of the domain.
    tasks: dict[Func, Expr]


def prepare_folds(outputs: Sequence[tuple[Func, Box]]) -> Reductions:
    boxes = demand(outputs)
    tasks: dict[Func, Expr] = {}
    counts: dict[object, Expr] = {}
    largest: dict[Func, list[Range]] = {}  # the long sides of the largest Func that each one needs
    for f in funcs(boxes):
        own = list(filter(is_long, boxes[f]))
        largest[f] = max([own, *(largest[p] for p in producers(f))], key=nominal_volume)

    def on_func(old: Func, f: Func) -> Func:
        if f.kind is not Kind.FOLD:
            return f
        if found := margins(f):
            return _edge_folds(f, found)
        box = [(transformer.expr(low), transformer.expr(high)) for low, high in boxes[old]]
        long = [rvar(d) for d, ends in enumerate(f.domain) if is_long(ends)]
        independent = nominal_volume(e for d, e in enumerate(box) if f.is_pure(d) and is_long(e))
        if not long or independent >= 32:
            return in_float64(f) if f.scatters and may_drift(f) else f
        count = _task_count(f, box, largest[old])
        if not f.scatters:  # Sums over one image can share a kernel only if they share tasks.
            sizes = frozenset(e for e in nodes([count]) if e.op is Op.SIZE)
            count = counts.setdefault((sizes, nominal(count)), count)
        writes = [Write((*index, var(f.rank)), values) for index, values in f.writes]
        partial = fold(f"{f.name}_partial", f.attr, f.domain, writes)
        partial = widened(partial) if may_drift(f) else partial
        tasks[partial] = count

        def summed(index: Sequence[Expr]) -> Expr:
            element = partial[(*index, rvar(0))]
            rank = len(free_variables(*index))
            copies = reduce(f.name, f.attr, rank, [(ZERO, count - 1)], element)
            return cast(f.type, copies[variables(rank)])

        # Packed channels part again, so that their sums can share the vectors that they load.
        last = variables(f.rank)[-1:]
        is_packed = f.scatters and (lane_of(f, box),) == last and any(map(is_long, box))
        channels = range(box[-1][1].attr + 1) if is_packed else ()
        parts = [summed((*variables(f.rank - 1), const(k))) for k in channels]
        whole = mux(last[0], parts) if parts else summed(variables(f.rank))
        return define(f.name, f.rank, apply(f.attr, f.values[0], whole))

    transformer = Transformer(on_func=on_func)
    return Reductions([transformer.func(f) for f, _ in outputs], tasks)


def volume(box: Sequence[Range]) -> Expr:
    return math.prod((cast(F64, maximum(extent(ends), 0)) for ends in box), start=const(1, F64))


def _task_count(f: Func, box: Sequence[Range], upstream: Sequence[Range]) -> Expr:
    """It depends on shapes alone, never on the threads, so results repeat bit for bit."""
    own = [*f.domain, *(ends for d, ends in enumerate(box) if f.is_pure(d) and is_long(ends))]
    work = volume(upstream if nominal_volume(upstream) > 4 * nominal_volume(own) else own)
    count = work / _TASK_WORK
    if f.scatters:  # Each task clears, and later adds up, a copy of the target.
        count = minimum(count, maximum(work / (8 * volume(box) + 1), 2))
    return clamp(cast(I32, minimum(count, _MOST_TASKS)), 1, _MOST_TASKS)


def sum_windows_first(outputs: Sequence[Func]) -> list[Func]:
    """A sum over pixels and over a window becomes a sum over pixels of each one's own sum.

    That inner sum can then share a loop, and most of its work, with a gradient for each pixel.
    """

    def on_func(old: Func, f: Func) -> Func:
        long = [d for d, ends in enumerate(f.domain) if is_long(ends)]
        short = [d for d in range(len(f.domain)) if d not in long]
        if f.kind is not Kind.FOLD or f.scatters or f.rank or len(long) < 2 or not short:
            return f
        rename = {rvar(d): var(i) for i, d in enumerate(long)}
        rename |= {rvar(d): rvar(i) for i, d in enumerate(short)}
        value = substitute(f.writes[0].values[0], rename)
        inner = reduce(f"{f.name}_window", f.attr, len(long), [f.domain[d] for d in short], value)
        write = Write((), (inner[[rvar(i) for i in range(len(long))]],))
        return f.replace(domain=tuple(f.domain[d] for d in long), writes=(write,))

    return list(map(Transformer(on_func=on_func).func, outputs))


def merge_sums(outputs: Sequence[Func]) -> list[Func]:
    """Two sums over one domain, that are only ever added to each other, become one."""
    uses = Counter(read.func for f in funcs(outputs) for read in reads_of(f))
    uses.update(outputs)

    def on_func(old: Func, f: Func) -> Func:
        uses[f] = uses[old]
        if f.kind is not Kind.MAP or not f.is_adjoint:
            return f
        groups: dict[object, list[Expr]] = {}
        for i, term in enumerate(operands(Op.ADD, f.values[0])):
            while term.op is Op.READ and term.func.kind is Kind.MAP and uses[term.func] == 1:
                inner = term.func.values[0]
                if term.func.attr is not None or inner.op is not Op.READ:
                    break
                term = inlined(term.func, term.args)
            g = term.func if term.op is Op.READ else f
            is_sum = g.kind is Kind.FOLD and g.attr is Op.ADD and uses[g] == 1 and not margins(g)
            key = (g.domain, term.args, *map(g.is_pure, range(g.rank))) if is_sum else i
            groups.setdefault(key, []).append(term)
        if all(len(terms) == 1 for terms in groups.values()):
            return f
        parts = []
        for first, *rest in groups.values():
            if rest:
                merged = first.func.replace(
                    writes=sum((t.func.writes for t in rest), first.func.writes)
                )
                uses[merged], first = 1, merged[first.args]
            parts.append(first)
        f = f.replace(values=(total(parts),))
        uses[f] = uses[old]
        return f

    return list(map(Transformer(on_func=on_func).func, outputs))


def split_sums(outputs: Sequence[Func]) -> list[Func]:
    """A parameter that every round of an iteration uses gets a sum over the image for each round.

    One sum would need all the rounds' intermediates at once, which means storing them all.
    """
    height = heights(outputs)

    def on_func(old: Func, f: Func) -> Func:
        is_sum = f.kind is Kind.FOLD and f.attr is Op.ADD and not f.scatters and len(f.writes) == 1
        if not (is_sum and f.is_adjoint and any(map(is_long, f.domain))):
            return f
        rounds: list[tuple[set[Func], list[Expr]]] = []
        for term in operands(Op.ADD, old.writes[0].values[0]):
            images = {read.func for read in reads_in([term]) if read.mask & DOMAIN_VARS}
            related = [found for found in rounds if found[0] & images]
            rounds = [found for found in rounds if not found[0] & images]
            terms = [t for _, earlier in related for t in earlier]
            rounds.append((images.union(*(used for used, _ in related)), [*terms, term]))
        levels: dict[int, list[Expr]] = {}
        for images, terms in rounds:
            levels.setdefault(max(map(height.__getitem__, images), default=0), []).extend(terms)
        if len(levels) < 2:
            return f
        values = (transformer.expr(total(terms)) for terms in levels.values())
        parts = [f.replace(writes=(Write(f.writes[0].index, (value,)),)) for value in values]
        return define(f.name, f.rank, total([part.here for part in parts]))

    transformer = Transformer(on_func=on_func)
    return list(map(transformer.func, outputs))


def _edge_folds(f: Func, found: Mapping[int, Margin]) -> Func:
    """Clamps and mirrors fold in one pass, tile by tile. Others need whole rows, axis by axis."""
    index, (value,) = f.writes[0]
    value = substitute(value, {margin.variable: var(d) for d, margin in found.items()})
    result = define(f"{f.name}_wide", f.rank, value)
    together = all(margin.is_local for margin in found.values())
    for dims in [list(found)] if together else [[d] for d in found]:
        rename = {found[d].variable: rvar(i) for i, d in enumerate(dims)}
        source = [rvar(dims.index(d)) if d in dims else var(d) for d in range(f.rank)]
        target = [substitute(index[d], rename) if d in dims else var(d) for d in range(f.rank)]
        domain = [f.domain[found[d].variable.attr] for d in dims]
        result = fold(f.name, Op.ADD, domain, [Write(tuple(target), (result[source],))])
        result = in_float64(result) if may_drift(result) else result
    return result
