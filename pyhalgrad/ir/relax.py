"""Treat a quantised pipeline's pixel values as real, so that it has useful derivatives."""

import itertools
from collections.abc import Iterable, Sequence

from .bounds import Intervals, as_clamp
from .expr import DATA, Expr, const, free_variables
from .func import Func, Kind, Write, state
from .simplify import apply, cast, clamp, maximum, minimum, rebuild, total
from .types import ANNOTATIONS, BOOL, F32, F64, I32, ROUNDINGS, Op, Type
from .walk import Rewriter, Transformer, funcs, inlined, is_gather, nodes, postorder, reads_of

_QUOTIENTS = (Op.DIV, Op.SHIFT_RIGHT)
_ARITHMETIC = {
    Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.MOD, Op.MIN, Op.MAX, Op.NEG, Op.ABS, Op.LT, Op.LE, Op.EQ,
    Op.SELECT,
}  # fmt: skip


def _is_integer(type: Type) -> bool:
    return type.kind in "iu"


def _is_rounding(e: Expr) -> bool:
    is_cast = e.op is Op.CAST and _is_integer(e.type) and e.args[0].type.is_float
    return is_cast or e.op in ROUNDINGS


def _rounds(e: Expr) -> bool:
    return _is_rounding(e) or (e.op in _QUOTIENTS and _is_integer(e.type))


def _source(e: Expr) -> Expr:
    """What `e` is made from by nothing but casts, roundings, limits and constant offsets."""
    while True:
        if e.op in (Op.CAST, Op.WRAP) or e.op in ROUNDINGS:
            e = e.args[0]
        elif parts := as_clamp(e):
            e = parts[0]
        elif e.op in (Op.ADD, Op.SUB) and e.args[1].op is Op.CONST:
            e = e.args[0]
        elif e.op is Op.READ and e.func.kind is Kind.MAP:
            e = inlined(e.func, e.args)
        else:
            return e


def _whole_parts(roots: Iterable[Expr]) -> set[Expr]:
    """The nodes that some whole numbers are made of, as far down as their last roundings."""

    def children(e: Expr) -> Iterable[Expr]:
        if e.op is Op.READ:
            return e.func.values if e.func.kind is Kind.MAP and e.type in (I32, F32, F64) else ()
        if e.type.is_float:
            return e.args if e.op in (Op.MIN, Op.MAX) else ()
        if e.op in _QUOTIENTS:
            return ()
        return e.args[1:] if e.op is Op.SELECT else e.args

    return set(postorder(roots, children))


def _kept_whole(outputs: Iterable[Func]) -> set[Expr]:
    """The nodes whose whole numbers are positions or cases, rather than pixel values.

    Those are the roundings in a position that no pixel decides, in a write's index, in a test for
    equality and under a remainder; and all roundings of a value whose fractional part is used,
    since the pipeline then interpolates by itself.
    """
    order = funcs(outputs)
    everything = nodes(e for f in order for e in f.exprs)
    roots: list[Expr] = []
    for f in order:
        roots += [i for read in reads_of(f) for i in read.args if not is_gather(i)]
        roots += [i for write in f.writes for i in write.index]
        roots += [end for ends in f.domain for end in ends]
    split = set()
    for e in everything:
        if e.op in (Op.EQ, Op.MOD, Op.SELF):
            roots += e.args
        is_remainder = e.op in (Op.MOD, Op.AND) and e.type != BOOL
        is_fraction = e.op is Op.SUB and e.type.is_float and len(set(map(_source, e.args))) == 1
        if is_remainder or is_fraction:
            split.add(_source(e.args[0]))
    roots += [e for e in everything if split and _rounds(e) and _source(e.args[0]) in split]
    return _whole_parts(roots)


def _has_slope(index: Expr) -> bool:
    """Whether a relaxed index follows the pixels smoothly, rather than in whole steps."""

    def children(e: Expr) -> Iterable[Expr]:
        if e.op is Op.READ:
            written = (v for write in e.func.writes for v in write.values)
            return (v for v in (*e.func.values, *written) if v.type.is_float)
        return () if e.op in ROUNDINGS else (arg for arg in e.args if arg.type.is_float)

    found = postorder([index], children) if index.type.is_float else ()
    return any(e.op is Op.READ and e.func.kind is Kind.INPUT for e in found)


def _interpolated(f: Func, component: int, places: Sequence[Sequence[tuple[Expr, Expr]]]) -> Expr:
    """A weighted sum over the corners of a cell. Each dimension has its indices and weights."""
    real = f.types[component] if f.types[component].is_float else F32
    terms = []
    for corner in itertools.product(*places):
        value = cast(real, f.read([i for i, _ in corner], component))
        for _, weight in corner:
            value *= cast(real, weight)
        terms.append(value)
    return total(terms)


def relaxation(outputs: Sequence[Func]) -> Transformer:
    """Integer pixel arithmetic becomes float32, and pixel values are no longer rounded.

    A table that pixels index is read between its entries, and so passes on their slope.
    """
    whole = _kept_whole(outputs)
    indices = _whole_parts(i for f in funcs(outputs) for read in reads_of(f) for i in read.args)

    def exact_rule(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        return cast(e.type, relaxed.rewriter(e)) if e.op in (Op.READ, Op.SELF) else None

    exact = Rewriter(exact_rule)

    def neighbours(old: Expr, real: Expr) -> list[tuple[Expr, Expr]]:
        """The entries on either side, among those that the integer index could reach."""
        if not (is_gather(old) and _has_slope(real)):
            return [(exact(old), const(1, F32))]
        bounds = Intervals({v: (v, v) for v in free_variables(old)}, slack=False)
        low, high = map(exact, bounds.bounded(old))
        below = clamp(cast(I32, apply(Op.FLOOR, real)), low, maximum(high - 1, low))
        share = real - cast(real.type, below)
        return [(below, 1 - share), (minimum(below + 1, maximum(high, low)), share)]

    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op is Op.READ:
            f, places = relaxed.done[e.func], list(map(neighbours, e.args, args))
            if e.type == BOOL or all(len(found) == 1 for found in places):
                return f.read([exact(i) for i in e.args], e.attr[1])
            return _interpolated(f, e.attr[1], places)
        if e.op is Op.SELF:
            return state(F32 if _is_integer(e.type) else e.type, [exact(i) for i in e.args], e.attr)
        if _is_rounding(e) and e.mask & DATA and e not in whole:
            return args[0] if e.type.is_float else cast(F32, args[0])
        if all(new.type == old.type for new, old in zip(args, e.args, strict=True)):
            return None
        value = _real(e, args)
        if e.op not in _QUOTIENTS or not _is_integer(e.type):
            return value
        if e in whole:
            return apply(Op.FLOOR, value)
        # Entry k of `table[v >> 8]` serves 256 values of v, and so stands at their middle.
        return value - (1 - _real(e, (const(1, F32), args[1]))) * 0.5 if e in indices else value

    def on_func(old: Func, new: Func) -> Func:
        if old.kind is Kind.INPUT and _is_integer(old.type):
            return old.replace(types=(F32,))
        if old.kind not in (Kind.LOOP, Kind.FOLD):
            return new

        def real(values: Iterable[Expr]) -> tuple[Expr, ...]:
            return tuple(cast(F32, v) if _is_integer(v.type) else v for v in values)

        values = real(new.values)
        return new.replace(
            types=tuple(v.type for v in values),
            values=values,
            domain=tuple((exact(low), exact(high)) for low, high in old.domain),
            writes=tuple(
                Write(tuple(map(exact, was.index)), real(now.values))
                for was, now in zip(old.writes, new.writes, strict=True)
            ),
        )

    relaxed = Transformer(on_expr=on_expr, on_func=on_func)
    return relaxed


def _real(e: Expr, args: tuple[Expr, ...]) -> Expr:
    """An integer operation, some of whose operands have become real."""
    if e.op in (Op.CAST, Op.WRAP):
        return args[0] if _is_integer(e.type) else cast(e.type, args[0])
    real = [arg if arg.type == BOOL else cast(F32, arg) for arg in args]
    if e.op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT):
        factor = apply(Op.POW, const(2, F32), real[1])
        return real[0] * factor if e.op is Op.SHIFT_LEFT else real[0] / factor
    if e.op in _ARITHMETIC or e.op in ANNOTATIONS:
        return apply(e.op, *real)
    whole = tuple(cast(old.type, new) for old, new in zip(e.args, args, strict=True))
    value = rebuild(e, whole)
    return apply(Op.NO_RULE, value if value.type.is_float else cast(F32, value), *real)
