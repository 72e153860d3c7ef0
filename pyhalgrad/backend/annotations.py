"""Custom derivatives inside a generator. To Halide itself an annotated Expr is just its value."""

from collections.abc import Callable, Sequence
from typing import Any

import halide as hl

from .expressions import as_expr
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
    result = f(*args)
    is_tuple = isinstance(result, tuple)
    values = result if is_tuple else (result,)
    if rule is None:
        ruled = [hl.memoize_tag(v, NO_RULE_TAG, *(args[i] for i in moving)) for v in values]
        return tuple(ruled) if is_tuple else ruled[0]
    columns = []
    for i in moving:
        unit = tuple(hl.cast(args[i].type(), int(i == j)) for j in range(len(args)))
        tangent = rule(args, unit)[1]
        columns.append(tangent if is_tuple else (tangent,))
    ruled = [
        with_slopes(v, [(args[i], column[k]) for i, column in zip(moving, columns, strict=True)])
        for k, v in enumerate(values)
    ]
    return tuple(ruled) if is_tuple else ruled[0]
