"""Regroup the terms of sums, where that lets loops or tiles share work."""

from collections import Counter

from ..ir.expr import DOMAIN_VARS, Expr, rvar, var
from ..ir.func import Func, Kind, Write, define, reduce
from ..ir.margins import margins
from ..ir.nominal import is_long
from ..ir.program import Program
from ..ir.simplify import operands, total
from ..ir.types import Op
from ..ir.walk import Transformer, funcs, heights, inlined, outline, reads_in, reads_of, substitute

_FEW_ROUNDS = 3


def sum_windows_first(program: Program) -> Program:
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
        inner = reduce(
            f"{f.name}_window", f.fold_op, len(long), [f.domain[d] for d in short], value
        )
        write = Write((), (inner[[rvar(i) for i in range(len(long))]],))
        return f.replace(domain=tuple(f.domain[d] for d in long), writes=(write,))

    return program.map_roots(Transformer(on_func=on_func).func)


def merge_sums(program: Program) -> Program:
    """Two sums over one domain, that are only ever added to each other, become one."""
    uses = Counter(read.func for f in funcs(program.roots) for read in reads_of(f))
    uses.update(program.roots)

    def on_func(old: Func, f: Func) -> Func:
        uses[f] = uses[old]
        if f.kind is not Kind.MAP or not f.is_adjoint:
            return f
        groups: dict[object, list[Expr]] = {}
        for i, term in enumerate(operands(Op.ADD, f.values[0])):
            while term.op is Op.READ and term.func.kind is Kind.MAP and uses[term.func] == 1:
                inner = term.func.values[0]
                if term.func.role is not None or inner.op is not Op.READ:
                    break
                term = inlined(term.func, term.args)
            g = term.func if term.op is Op.READ else f
            is_sum = g.kind is Kind.FOLD and g.op is Op.ADD and uses[g] == 1 and not margins(g)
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

    return program.map_roots(Transformer(on_func=on_func).func)


def split_sums(program: Program) -> Program:
    """A parameter that every round of an iteration uses gets a sum over the image for each round.

    One sum would need all the rounds' intermediates at once, which means storing them all.
    """
    height = heights(program.roots)

    def on_func(old: Func, f: Func) -> Func:
        is_sum = f.kind is Kind.FOLD and f.op is Op.ADD and not f.scatters and len(f.writes) == 1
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
    return program.map_roots(transformer.func)


def outline_terms(program: Program) -> Program:
    """The term of a sum over an image becomes a map, so that other maps can share its work."""

    def on_func(old: Func, f: Func) -> Func:
        if (
            f.kind is not Kind.FOLD
            or f.rank
            or len(f.writes) > 1
            or not all(map(is_long, f.domain))
        ):
            return f
        [term] = f.writes[0].values
        if term.op is Op.READ or not term.type.is_float:
            return f
        return f.replace(writes=(Write((), (outline(f"{f.name}_term", term),)),))

    return program.map_roots(Transformer(on_func=on_func).func)


def chain_sums(program: Program) -> Program:
    """An image that every round of an iteration uses has its gradient added up round by round.

    `a + b + c + d` becomes `first = a + b`, `second = first + c` and `second + d`, in the order
    that the terms become known. One sum would need all the rounds' cotangents at once.
    """
    height = heights(program.roots)

    def on_func(old: Func, f: Func) -> Func:
        if f.kind is not Kind.MAP or f.role or not f.is_adjoint or not f.type.is_float:
            return f
        rounds: dict[int, list[Expr]] = {}
        for term in operands(Op.ADD, old.values[0]):
            last = max((height[read.func] for read in reads_in([term])), default=0)
            rounds.setdefault(last, []).append(term)
        if len(rounds) <= _FEW_ROUNDS or not any(map(is_long, program.boxes[old])):
            return f
        so_far: list[Expr] = []
        for _, terms in sorted(rounds.items()):
            so_far = [define(f.name, f.rank, total([*so_far, *map(transformer.expr, terms)])).here]
        return so_far[0].func

    transformer = Transformer(on_func=on_func)
    return program.map_roots(transformer.func)
