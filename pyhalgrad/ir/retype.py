"""Run a pipeline in other number types than it was written in."""

from collections.abc import Iterable, Mapping

from .expr import DATA, Expr, const
from .func import Func, Kind, Write, state
from .simplify import apply, cast, rebuild, reinterpret
from .types import ANNOTATIONS, BOOL, F32, F64, I32, ROUNDINGS, Op, Type
from .walk import Rewriter, Transformer, funcs, nodes, postorder, reads_of


def promote(known: Mapping[Func, Func], sizes: Mapping[Expr, Expr]) -> Transformer:
    """Float32 arithmetic becomes float64. Literals keep their float32 values."""

    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op is Op.REINTERPRET:
            result = reinterpret(e.type, cast(e.args[0].type, args[0]))
            return cast(F64, result) if e.type == F32 else result
        if e.type == F32 and e.op is Op.CONST:
            return const(e.attr, F64)
        if e.type == F32 and e.op is Op.CAST:
            return cast(F64, args[0])
        return state(F64, args, e.attr) if e.type == F32 and e.op is Op.SELF else sizes.get(e)

    return Transformer(on_expr=on_expr, known=known)


def _is_integer(type: Type) -> bool:
    return type.kind in "iu"


def _index_parts(outputs: Iterable[Func]) -> set[Expr]:
    """The nodes whose whole numbers are positions or cases, rather than pixel values.

    Those are the roundings in an index, in a test for equality, under a remainder, and in a
    fractional part, `v - floor(v)`.
    """

    def children(e: Expr) -> Iterable[Expr]:
        if e.op is Op.READ:
            return e.func.values if e.func.kind is Kind.MAP and e.type in (I32, F32, F64) else ()
        if e.type.is_float:
            return e.args if e.op in (Op.MIN, Op.MAX) else ()
        if e.op in (Op.DIV, Op.SHIFT_RIGHT):
            return ()
        return e.args[1:] if e.op is Op.SELECT else e.args

    roots: list[Expr] = []
    for f in funcs(outputs):
        roots += [i for read in reads_of(f) for i in read.args]
        roots += [i for write in f.writes for i in write.index]
        roots += [end for ends in f.domain for end in ends]
        for e in nodes(f.exprs):
            if e.op in (Op.EQ, Op.MOD):
                roots += e.args
            elif e.op is Op.SUB and e.type.is_float:
                roots += _roundings_of(*e.args) + _roundings_of(*e.args[::-1])
    return set(postorder(roots, children))


def _roundings_of(value: Expr, e: Expr) -> list[Expr]:
    """The steps by which `e` rounds `value`, if that is all that it does."""
    steps = []
    while e is not value and (e.op in ROUNDINGS or e.op is Op.CAST):
        steps.append(e)
        e = e.args[0]
    return steps if e is value else []


def relax(outputs: Iterable[Func]) -> Transformer:
    """Integer pixel arithmetic becomes float32, and pixel values are no longer rounded."""
    indices = _index_parts(outputs)

    def exact_rule(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        return cast(e.type, relaxed.rewriter(e)) if e.op in (Op.READ, Op.SELF) else None

    exact = Rewriter(exact_rule)

    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op is Op.READ:
            return relaxed.done[e.func].read([exact(i) for i in e.args], e.attr[1])
        if e.op is Op.SELF:
            return state(F32 if _is_integer(e.type) else e.type, [exact(i) for i in e.args], e.attr)
        is_rounding = e.op in ROUNDINGS or (
            e.op is Op.CAST and _is_integer(e.type) and e.args[0].type.is_float
        )
        if is_rounding and e.mask & DATA and e not in indices:
            return args[0] if e.type.is_float else cast(F32, args[0])
        if all(new.type == old.type for new, old in zip(args, e.args, strict=True)):
            return None
        return _real(e, args, e in indices)

    def on_func(old: Func, new: Func) -> Func:
        if old.kind is Kind.INPUT and _is_integer(old.type):
            return old.replace(types=(F32,))
        if old.kind is not Kind.LOOP:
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


def _real(e: Expr, args: tuple[Expr, ...], rounds: bool) -> Expr:
    """An integer operation, some of whose operands have become real."""
    if e.op is Op.CAST:
        return args[0] if _is_integer(e.type) else cast(e.type, args[0])
    real = [arg if arg.type == BOOL else cast(F32, arg) for arg in args]
    if e.op in (Op.SHIFT_LEFT, Op.SHIFT_RIGHT):
        factor = apply(Op.POW, const(2, F32), real[1])
        result = real[0] * factor if e.op is Op.SHIFT_LEFT else real[0] / factor
    elif e.op in _ARITHMETIC or e.op in ANNOTATIONS:
        result = apply(e.op, *real)
    else:
        whole = tuple(cast(old.type, new) for old, new in zip(e.args, args, strict=True))
        value = rebuild(e, whole)
        return apply(Op.NO_RULE, value if value.type.is_float else cast(F32, value), *real)
    return apply(Op.FLOOR, result) if rounds and e.op in (Op.DIV, Op.SHIFT_RIGHT) else result


_ARITHMETIC = frozenset(
    map(Op, ("add", "sub", "mul", "div", "mod", "min", "max", "neg", "abs", "lt", "le", "eq"))
) | {Op.SELECT}
