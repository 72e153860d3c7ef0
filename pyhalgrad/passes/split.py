"""Unroll short reductions, and give each channel of a Func a Func of its own.

`sum(a[x, y, r], r < 3)` becomes `a_0[x, y] + a_1[x, y] + a_2[x, y]`. Selections by channel then
fold away, and work that the channels share is found by interning.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from ..ir.expr import PURE_VARS, ZERO, Expr, const, rvar, var
from ..ir.func import Func, Kind, Write, define, extent, state
from ..ir.integers import wrapped
from ..ir.program import Output, Program, Spelled
from ..ir.simplify import apply, mux
from ..ir.types import Op
from ..ir.walk import Rewriter, funcs, reads_of, substitution

SHORT = 4
_MOST_TAPS = 7  # of a filter along one axis, which can then be inlined like any stencil
_MOST_STEPS = 27
_MOST_PARTS = 48

Fixed = tuple[tuple[int, int], ...]  # (dimension, its value)


def split_channels(program: Program) -> Program:
    wanted: dict[Func, dict[tuple[Expr, ...], None]] = defaultdict(dict)
    for f in program.roots:
        wanted[f][f.here.args] = None
    order = funcs(wanted)
    dims: dict[Func, list[int]] = {}
    parts: dict[Func, dict[Fixed, Func]] = {}

    def fixed(f: Func, index: Sequence[Expr]) -> Fixed:
        return tuple((d, index[d].attr) for d in dims[f])

    def channels(f: Func, d: int) -> int:
        """How many there are, if each is read by its number somewhere; or else 0."""
        named = {index[d] for index in wanted[f] if index[d].op is Op.CONST}
        can_part = 1 < len(named) <= SHORT and f.is_pure(d) and len(f.types) == 1
        return (
            len(named) if can_part and program.boxes[f][d] == (ZERO, const(len(named) - 1)) else 0
        )

    for f in reversed(order):
        # A reader that loops over the channels must not keep the others from having them apart.
        for d in range(f.rank if wanted[f] and not f.is_input else 0):
            if any(index[d].op is not Op.CONST for index in wanted[f]) and (n := channels(f, d)):
                wanted[f] = {_with(index, d, k): None for index in wanted[f] for k in range(n)}
        dims[f] = [
            d
            for d in range(0 if f.is_input else f.rank)
            if f.is_pure(d) and all(index[d].op is Op.CONST for index in wanted[f])
        ]
        while len({fixed(f, index) for index in wanted[f]}) > _MOST_PARTS:
            dims[f].pop(0)
        keys = dict.fromkeys(fixed(f, index) for index in wanted[f])
        whole = _unrolled(f) if keys else f
        parts[f] = {key: _part(whole, key) for key in keys}
        for read in (read for part in parts[f].values() for read in reads_of(part)):
            wanted[read.func][read.args] = None

    def read_of(f: Func, old: Sequence[Expr], new: Sequence[Expr], component: int) -> Expr:
        for d in (d for d in dims[f] if old[d].op is not Op.CONST):
            count = program.boxes[f][d][1].attr + 1
            return mux(new[d], [read_of(f, _with(old, d, k), new, 0) for k in range(count)])
        rest = [i for d, i in enumerate(new) if d not in dims[f]]
        return parts[f][fixed(f, old)].read(rest, component)

    def relink(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op is not Op.READ:
            return None
        return read_of(e.func, e.args, args, e.attr[1])

    rewriter = Rewriter(relink)
    for f in order:
        parts[f] = {key: part.map_exprs(rewriter) for key, part in parts[f].items()}
    return program.map_roots(lambda f: parts[f][()])


def spell_out_channels(program: Program) -> Program:
    """An output with a short constant dimension becomes an output for each point along that."""
    outputs = []
    for position, (f, extents, phase, _) in enumerate(program.outputs):
        short = [d for d, n in enumerate(extents) if n.op is Op.CONST and n.attr <= SHORT]
        short = short[: 2 if len(short) == len(extents) else 1]
        kept = [d for d in range(f.rank) if d not in short]
        whole = Spelled(position, extents, tuple(short))
        for point in itertools.product(*(range(extents[d].attr) for d in reversed(short))):
            fixed = dict(zip(reversed(short), point, strict=True))
            index = [const(fixed[d]) if d in fixed else var(kept.index(d)) for d in range(f.rank)]
            part = define(f.name, len(kept), f[index])
            outputs.append(Output(part, tuple(extents[d] for d in kept), phase, whole))
    return replace(program, outputs=tuple(outputs))


def _with(index: Sequence[Expr], d: int, value: int) -> tuple[Expr, ...]:
    return (*index[:d], const(value), *index[d + 1 :])


def _part(f: Func, fixed: Fixed) -> Func:
    if not fixed:
        return f
    kept = [d for d in range(f.rank) if d not in dict(fixed)]
    mapping = {var(d): const(value) for d, value in fixed}
    mapping |= {var(d): var(new) for new, d in enumerate(kept)}

    def rule(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        return state(e.type, [args[d] for d in kept], e.attr) if e.op is Op.SELF else mapping.get(e)

    new = f.map_exprs(Rewriter(rule))
    writes = tuple(Write(tuple(index[d] for d in kept), values) for index, values in new.writes)
    name = f.name + "".join(f".{value}" for _, value in fixed)
    return new.replace(name=name, rank=len(kept), writes=writes)


def _joined(f: Func, a: Expr, b: Expr) -> Expr:
    return wrapped(apply(f.fold_op, a, b))


def _unrolled(f: Func) -> Func:
    if f.kind is not Kind.FOLD:
        return f
    steps: dict[int, list[Expr]] = {}
    longest = _MOST_TAPS if len(f.domain) == 1 and not f.scatters else SHORT
    for d, ends in reversed(list(enumerate(f.domain))):
        count = extent(ends)
        so_far = math.prod(map(len, steps.values())) * len(f.writes)
        if count.op is Op.CONST and 0 < count.attr <= min(longest, _MOST_STEPS // so_far):
            steps[d] = [ends[0] + i for i in range(count.attr)]
    if len(steps) < len(f.domain) and not f.scatters:
        # Taps in a loop add to one sum after another, which takes fewer registers.
        moved = [i.mask for read in reads_of(f) for i in read.args if i.mask & PURE_VARS]
        steps = {d: s for d, s in steps.items() if not any(m & rvar(d).mask for m in moved)}
    kept = [d for d in range(len(f.domain)) if d not in steps]
    values: dict[tuple[Expr, ...], Expr] = {}
    for point in itertools.product(*steps.values()):
        mapping = {rvar(d): i for d, i in zip(steps, point, strict=True)}
        change = substitution(mapping | {rvar(d): rvar(new) for new, d in enumerate(kept)})
        for write in f.writes:
            index, value = tuple(map(change, write.index)), change(write.values[0])
            values[index] = _joined(f, values[index], value) if index in values else value
    if not kept and not f.scatters:
        return define(f.name, f.rank, _joined(f, f.values[0], *values.values()))
    writes = tuple(Write(index, (value,)) for index, value in values.items())
    return f.replace(domain=tuple(f.domain[d] for d in kept), writes=writes)
