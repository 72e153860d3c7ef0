"""Custom derivatives inside a generator. To Halide itself an annotated Expr is just its value."""

from collections.abc import Callable, Sequence
from typing import Any

import halide as hl

from .constants import as_expr
from .intrinsics import CUSTOM_TAG, NO_RULE_TAG

_EXPRS = (hl.Expr, hl.FuncRef, hl.FuncTupleElementRef, hl.Param)


def is_expr(value: Any) -> bool:
    return isinstance(value, _EXPRS)


def with_slopes(value: Any, slopes: Sequence[tuple[hl.Expr, Any]]) -> hl.Expr:
    value = as_expr(value)
    listed = [e for x, slope in slopes for e in (x, hl.cast(value.type(), slope))]
    return hl.memoize_tag(value, CUSTOM_TAG, *listed)


def with_rule(f: Callable, rule: Callable | None, args: Sequence[Any]) -> Any:
    """A rule is linear, so calling it on each unit tangent gives its slopes."""
    args = tuple(as_expr(x) if is_expr(x) else x for x in args)
    moving = [i for i, x in enumerate(args) if is_expr(x) and x.type().is_float()]
    # The value keeps a slope of its own only in what `f` closes over.
    result = f(*(with_slopes(x, []) if i in moving else x for i, x in enumerate(args)))
    is_tuple = isinstance(result, tuple)
    values = [as_expr(v) for v in (result if is_tuple else (result,))]
    columns = []
    for i in moving:
        unit = tuple(hl.cast(args[i].type(), int(i == j)) for j in range(len(args)))
        if rule is not None:
            tangent = rule(args, unit)[1]
            columns.append(tangent if is_tuple else (tangent,))

    def ruled(k: int) -> hl.Expr:
        zero, inputs = hl.cast(values[k].type(), 0), [args[i] for i in moving]
        if rule is None:
            return values[k] + hl.memoize_tag(zero, NO_RULE_TAG, *inputs)
        slopes = zip(inputs, (column[k] for column in columns), strict=True)
        return values[k] + with_slopes(zero, list(slopes))

    return tuple(map(ruled, range(len(values)))) if is_tuple else ruled(0)
