"""Decide which expressions are Funcs, so that placement can choose where each is computed."""

from collections import Counter
from collections.abc import Mapping

from ..ir.bounds import DriverIntervals, Intervals, as_clamp, ranges_of
from ..ir.expr import DATA, MEMORY, PURE_VARS, STATE, VARS, Expr, rvar, var, variables
from ..ir.func import Func, Kind, Mark, Role, Write, define, state
from ..ir.indexing import is_affine, is_view, unwrapped
from ..ir.nominal import is_long, nominal_volume
from ..ir.program import Program
from ..ir.simplify import clamp, rebuild
from ..ir.types import BOOL, I32, Op
from ..ir.walk import (
    Rewriter,
    Transformer,
    funcs,
    inlined,
    is_gather,
    is_steered,
    loop_order,
    nodes,
    outline,
    postorder,
    reads_of,
)
from ..ir.work import operation
from .packs import is_pack

_UNBOUNDED = {Op.CAST, Op.WRAP, Op.AND, Op.OR, Op.XOR, Op.SHIFT_LEFT, Op.SHIFT_RIGHT}
_WORTH_SHARING = 8
_WORTH_HOISTING = 12
_WORTH_A_VECTOR = 3
_WORTH_PARTING = 4  # reads of each element
_DEEPEST = 60  # for a scalar expression that every reader repeats


def inline_trivial(program: Program) -> Program:
    """Inline constants, scalar arithmetic and re-indexing, and merge Funcs that are equal."""
    seen: dict[bytes, Func] = {}

    def on_read(f: Func, component: int, index: tuple[Expr, ...]) -> Expr | None:
        if f.kind is not Kind.MAP or f.role is not None:
            return None
        value = f.values[0]
        is_scalar = not value.mask & (VARS | MEMORY) and value.depth < _DEEPEST
        if is_scalar or (is_view(f) and all(map(_is_linear, value.args))):
            return inlined(f, index)
        return None

    def on_func(old: Func, new: Func) -> Func:
        is_input = new.role is Role.PINNED and unwrapped(new.replace(role=None)).is_input
        if is_input or isinstance(new.role, Mark):
            new = new.replace(role=None)
        return seen.setdefault(new.digest, new)

    return program.transform(Transformer(on_read=on_read, on_func=on_func))


def _is_linear(index: Expr) -> bool:
    return is_affine(index) and all(a.op is Op.VAR or a.is_uniform for a in index.form[0])


def _with_clamps(f: Func, bounds: Intervals, done: Mapping[Func, Func]) -> Func:
    pixels = sum(rvar(d).mask for d, ends in enumerate(f.domain) if is_long(ends)) | PURE_VARS

    def held(e: Expr, _: tuple[Expr, ...]) -> Expr | None:
        """A tile's box follows from the bounds of an offset, such as `shift[0]` or `r * slope`."""
        is_offset = e.type == I32 and e.op in (Op.CAST, Op.READ) and not e.mask & (pixels | STATE)
        low, high = bounds(e) if is_offset and e.mask & (VARS | MEMORY) else (None, None)
        return None if low is None or high is None else clamp(e, low, high)

    def safe(old: Expr, new: Expr) -> Expr:
        parts, new = as_clamp(old), Rewriter(held, MEMORY | DATA)(new)
        if not (old.mask & MEMORY or _defeats_halide(old)) or (parts and None not in parts):
            return new
        return clamp(new, *map(relink, bounds.bounded(old)))

    def rule(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op is Op.READ:
            # A bound may hold a scalar that only later Funcs read.
            return done.get(e.func, e.func).read(list(map(safe, e.args, args)), e.attr[1])
        return state(e.type, list(map(safe, e.args, args)), e.attr) if e.op is Op.SELF else None

    relink = Rewriter(rule)
    new = f.map_exprs(relink)
    writes = (
        Write(tuple(map(safe, was.index, now.index)), now.values)
        for was, now in zip(f.writes, new.writes, strict=True)
    )
    return new.replace(writes=tuple(writes))


def _defeats_halide(index: Expr) -> bool:
    """Whether an index has a bit operation or a rounded float that no clamp encloses."""

    def is_open(e: Expr) -> bool:
        parts = as_clamp(e)
        return e.type != BOOL and not e.is_uniform and not (parts and None not in parts)

    found = postorder([index], lambda e: e.args if is_open(e) else ())
    return any(e.op in _UNBOUNDED and e.type != BOOL and not e.is_uniform for e in found)


def clamp_gathers(program: Program) -> Program:
    """Clamp each index that comes from data to its bounds, which NaN would otherwise escape."""
    boxes = program.boxes
    done: dict[Func, Func] = {}
    for f in funcs(program.roots):
        done[f] = _with_clamps(f, DriverIntervals(ranges_of(boxes.get(f, ()), f.domain)), done)
    return program.map_roots(done.__getitem__)


def deinterleave_inputs(program: Program) -> Program:
    """Where each pixel is read many times, let placement choose to part the channels only once."""
    boxes = program.boxes
    visits: Counter[Func] = Counter()
    for f in funcs(boxes):
        loops = [ends for d, ends in enumerate(boxes[f]) if f.is_pure(d)]
        for read in reads_of(f):
            is_plain = not any(map(is_steered, read.args))
            if read.func.kind is Kind.INPUT and is_plain and not is_pack(f) and not is_view(f):
                visits[read.func] += nominal_volume([*loops, *f.domain])
    chosen = {
        f
        for f, count in visits.items()
        if f.rank > 1
        and not is_long(f.domain[0])
        and is_long(f.domain[1])
        and count >= _WORTH_PARTING * nominal_volume(f.domain)
    }

    def on_read(f: Func, _: int, index: tuple[Expr, ...]) -> Expr | None:
        if f not in chosen or index[0] is var(0) or any(map(is_steered, index)):
            return None
        if index[0].op is Op.CONST:
            plane = f[(index[0], *variables(f.rank - 1))]
            return define(f"{f.name}.{index[0].attr}", f.rank - 1, plane)[index[1:]]
        return define(f.name, f.rank, f.here)[index]

    return program.map_roots(Transformer(on_read=on_read).func)


def share_work(program: Program, lanes: int) -> Program:
    """Outline what several Funcs compute alike, and what a reduction repeats for every point."""
    order = [f for f in funcs(program.roots) if not is_pack(f)]
    users: dict[Expr, int] = {}
    owner: dict[Expr, Func] = {}
    tops = set()
    for i, f in enumerate(order):
        for e in f.exprs:
            users[e] = users.get(e, 0) | 1 << i
            owner.setdefault(e, f)
            tops.add((e, 1 << i))
    everything = nodes(users)
    for e in reversed(everything):
        for arg in e.args:
            users[arg] = users.get(arg, 0) | users[e]
            owner[arg] = owner[e]
    indices = [i for f in order for read in reads_of(f) for i in read.args]
    in_index = set(nodes([*indices, *(i for f in order for w in f.writes for i in w.index)]))

    cost: dict[Expr, float] = {}
    for e in everything:
        own = 2 * lanes if e.op is Op.READ and any(map(is_gather, e.args)) else e.op is Op.READ
        cost[e] = min(own + operation(e, lanes) + sum(cost[arg] for arg in e.args), 1e6)

    def can_outline(e: Expr) -> bool:
        if e.mask & STATE or not e.mask & VARS or e.type == BOOL:
            return False
        return e not in in_index or (
            is_gather(e) and (e.type.is_float or None not in DriverIntervals({})(e))
        )

    chosen = {e for e, bit in tops if users[e] != bit and cost[e] >= _WORTH_SHARING}
    for e in everything:
        for arg in e.args:
            repeats = min(users[arg].bit_count() - 1, 2)
            is_shared = users[arg] != users[e] and cost[arg] * repeats >= _WORTH_SHARING
            is_repeated = e.mask & PURE_VARS and not arg.mask & PURE_VARS
            # A step of a scan may have to run on one element at a time, but this need not.
            is_stateless = e.mask & STATE and arg.op is not Op.READ and cost[arg] >= _WORTH_A_VECTOR
            if is_stateless or is_shared or (is_repeated and cost[arg] >= _WORTH_HOISTING):
                chosen.add(arg)

    named = {f.values[0]: f.name for f in reversed(order) if f.kind is Kind.MAP}

    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e not in chosen or not can_outline(e):
            return None
        new = sharer.done[e.func].read(args, e.attr[1]) if e.op is Op.READ else rebuild(e, args)
        name = named.get(e) or f"{owner[e].name.partition('.')[0]}_shared"
        return outline(name, new, None, loop_order(owner[e]))

    sharer = Transformer(on_expr=on_expr)
    return program.map_roots(sharer.func)
