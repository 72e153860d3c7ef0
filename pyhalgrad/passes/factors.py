"""A scatter's value as one vector of channels times a weight that they all share."""

from functools import lru_cache
from typing import NamedTuple

from ..ir.expr import Expr, const, var
from ..ir.func import Kind, define
from ..ir.simplify import apply, mux, rebuild, select
from ..ir.types import Op
from ..ir.walk import at, outline, postorder

_LINEAR = (Op.ADD, Op.SUB, Op.MUL, Op.NEG, Op.SCRUB)
_OPENED, _DEEPEST = 4, 40  # how far a value is searched for a common factor: maps, and operations


@lru_cache(maxsize=1024)
def across(k: Expr, options: tuple[Expr, ...], depth: int = _OPENED) -> Expr:
    """`options[k]`, with the selection pushed down to where the options differ."""
    first = options[0]
    if len(set(options)) == 1 or first.depth > _DEEPEST or len({e.op for e in options}) > 1:
        return mux(k, options)
    columns = list(zip(*(e.args for e in options), strict=False))
    if first.op in _LINEAR or (first.op is Op.SELECT and len(set(columns[0])) == 1):
        return rebuild(first, tuple(across(k, column, depth) for column in columns))
    if (
        first.op is Op.READ
        and depth
        and all(_is_plain(e) and e.args == first.args for e in options)
    ):
        f = first.func
        value = across(var(f.rank), tuple(e.func.values[0] for e in options), depth - 1)
        if scaled(value, var(f.rank)).weight.op is not Op.CONST:
            return define(f.name, f.rank + 1, value)[(*first.args, k)]
    return mux(k, options)


def _is_plain(read: Expr) -> bool:
    return read.func.kind is Kind.MAP and read.func.role is None


class Product(NamedTuple):
    vector: Expr
    weight: Expr  # the same for all lanes
    is_scrubbed: bool = False  # it is 0 where the vector is, even if the weight is NaN


def as_written(e: Expr, lane: Expr) -> Product:
    """`e` as a product, if it is one without any regrouping."""
    for vector, weight in (e.args, e.args[::-1]) if e.op is Op.MUL else ():
        if not weight.mask & lane.mask:
            return Product(vector, weight)
    return Product(e, const(1, e.type))


@lru_cache(maxsize=1024)
def scaled(e: Expr, lane: Expr, depth: int = _OPENED) -> Product:
    """`e` as a product. The corners of an interpolation then share one vector to transpose."""
    one = const(1, e.type)
    whole = Product(e, one)
    if not e.mask & lane.mask:
        return Product(one, e)
    if e.op is Op.READ and depth and _is_plain(e):
        moving = [d for d, i in enumerate(e.args) if i.mask & lane.mask]
        if len(moving) > 1:
            return whole
        v, w, is_scrubbed = scaled(e.func.values[0], var(moving[0]), depth - 1)
        if w.op is Op.CONST:
            return whole
        v, w = (at(outline(e.func.name, part), e.args) for part in (v, w))
        return Product(v, w, is_scrubbed)
    if e.depth > _DEEPEST or not (e.op in _LINEAR or (e.op is Op.SELECT and e.args[2].equals(0))):
        return whole
    if e.op is Op.SELECT:
        test, (v, w, is_scrubbed) = e.args[0], scaled(e.args[1], lane, depth)
        if test.mask & lane.mask:
            return Product(select(test, v, 0), w, w is not one)
        return Product(select(test, v, 0), w if w is one else select(test, w, 0), is_scrubbed)
    a, b = (scaled(arg, lane, depth) for arg in (e.args[0], e.args[-1]))
    is_scrubbed = a.is_scrubbed or b.is_scrubbed or e.op is Op.SCRUB
    if e.op is Op.NEG:
        return a._replace(weight=-a.weight)
    if e.op is Op.MUL and (one in (a.vector, b.vector) or not is_scrubbed):
        return Product(a.vector * b.vector, a.weight * b.weight, is_scrubbed)
    if e.op is not Op.MUL and a.vector is b.vector:
        return Product(a.vector, apply(e.op, a.weight, b.weight), is_scrubbed)
    return whole


def linear_steps(e: Expr, depth: int = 2) -> list[Op]:
    """The linear operations that lead to a value."""
    found = postorder([e], lambda n: n.args if n.op in (*_LINEAR, Op.SELECT) else ())
    opened = [n for n in found if n.op is Op.READ and _is_plain(n)][: bool(depth)]
    return [n.op for n in found] + [
        op for n in opened for op in linear_steps(n.func.values[0], depth - 1)
    ]
