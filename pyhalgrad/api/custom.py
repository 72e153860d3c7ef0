"""Derivatives that the user states, for traced arrays and for Exprs inside a generator."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..frontend import annotations
from ..tracing import aliases, trees
from ..tracing.arrays import elementwise
from ..tracing.derivatives import mark, placeholder, with_rule
from ..tracing.values import Traced, is_foreign, lift, tracing
from ..tracing.views import broadcast_to, copy
from .transforms import jit

_EXPR_ORDERS = 4  # A generator is read once, before anyone knows what order will be asked of it.
_SPARE_ORDERS = 2  # PyTorch or JAX may differentiate a traced graph again.
_OVERWRITTEN = (
    "a custom_jvp function has changed this array in place, and no rule covers the new values. "
    "In that function, write `x = x + y` for `x += y`."
)
_STOPPED = aliases.View(
    take=None,
    put=None,
    doubt="stop_gradient(x) shares its memory with x, and one of the two was changed in place. "
    "Write `x = x + y` for `x += y`, or use `stop_gradient(x).copy()`.",
)


def stop_gradient(x: Any) -> Any:
    """`x`, as a constant to every derivative."""
    if annotations.is_expr(x):
        return annotations.with_slopes(x, [])

    def stopped(value: Any) -> Any:
        if isinstance(value, Traced):
            now = lift(value)
            return aliases.shared(_frozen(now), value, now, _STOPPED)
        return jit(stopped)(value) if is_foreign(value) else value

    return trees.map_leaves(stopped, x)


def _frozen(x: Traced) -> Traced:
    """An integer becomes a plain copy, without the real image that may stand behind it."""
    result = elementwise("stop_gradient" if x.dtype.kind == "f" else "astype", [x], x.dtype)
    result.is_python = x.is_python
    return result


def _on_traced(change: Callable[[Traced], Traced], values: Sequence[Any]) -> list[Any]:
    return [change(x) if isinstance(x, Traced) else x for x in values]


def _zero_like(x: Any) -> Any:
    return 0.0 if isinstance(x, int | float) else np.zeros_like(x, np.float32)


class custom_jvp:
    """A function with a derivative rule of its own, which serves both modes and every order.

    `defjvp` takes `rule(primals, tangents) -> (value, tangent)`, linear in the tangents. The
    arguments at `nondiff_argnums` are any Python values, and lead the rule's own.
    """

    def __init__(self, f: Callable, nondiff_argnums: Sequence[int] = ()) -> None:
        functools.update_wrapper(self, f, updated=())
        self.f, self.nondiff_argnums = f, sorted(nondiff_argnums)
        self.rule: Callable | None = None

    def defjvp(self, rule: Callable) -> Callable:
        self.rule = rule
        return rule

    def _without_fixed(self, args: Sequence[Any]) -> Any:
        def f(*moving: Any) -> Any:
            given = list(moving)
            for i in self.nondiff_argnums:
                given.insert(i, args[i])
            return self.f(*given)

        rest = custom_jvp(functools.wraps(self.f, updated=())(f))
        fixed = (args[i] for i in self.nondiff_argnums)
        rest.rule = self.rule and functools.partial(self.rule, *fixed)
        return rest._call(tuple(x for i, x in enumerate(args) if i not in self.nondiff_argnums))

    def __call__(self, *args: Any, **named: Any) -> Any:
        if inspect.isfunction(self.f):
            bound = inspect.signature(self.f).bind(*args, **named)
            bound.apply_defaults()
            args, named = bound.args, bound.kwargs
        if named:
            raise TypeError(f"a custom_jvp function cannot take {', '.join(named)} by keyword only")
        return self._without_fixed(args) if self.nondiff_argnums else self._call(args)

    def _call(self, args: tuple) -> Any:
        leaves = trees.leaves(args)
        on_exprs = any(map(annotations.is_expr, leaves))
        if not on_exprs and not any(isinstance(x, Traced) for x in leaves):
            return jit(self._call)(args) if any(map(is_foreign, leaves)) else self.f(*args)
        if self.rule is None:
            name = getattr(self.f, "__name__", self.f)
            raise TypeError(f"give '{name}' its rule with defjvp before calling it")
        # A rule may call its own function, so it is unfolded only as deep as it can be needed.
        outer = tracing.rule_budget
        budget = (
            outer
            if outer is not None
            else _EXPR_ORDERS
            if on_exprs
            else tracing.order + _SPARE_ORDERS
        )
        tracing.rule_budget = max(budget - 1, 0)
        try:
            rule = self.rule if budget else None
            return (
                annotations.with_rule(self.f, rule, args) if on_exprs else self._traced(rule, args)
            )
        finally:
            tracing.rule_budget = outer

    def _traced(self, rule: Callable | None, args: Sequence[Any]) -> Any:
        given = _on_traced(lift, trees.leaves(args))
        moving = [x for x in given if isinstance(x, Traced) and x.dtype.kind == "f"]
        # Marks of its own let differentiation tell these stops from any that the user wrote.
        marks = {id(x): mark(x)[0] for x in moving}
        stopped = _on_traced(lambda x: _frozen(marks.get(id(x), x)), given)
        stopped = [stop_gradient(x) if is_foreign(x) else x for x in stopped]
        result = trees.map_leaves(lift, self.f(*trees.with_leaves(args, stopped)))
        if rule is None:
            sums = [x.sum() for x in moving]
            result = trees.map_leaves(lambda y: elementwise("no_rule", [y, *sums], y.dtype), result)
        else:
            result = self._with_rule(result, rule, args, given, marks)
        for argument, seen in zip(trees.leaves(args), stopped, strict=True):
            if isinstance(seen, Traced) and aliases.is_written(seen):
                aliases.forbid(argument, _OVERWRITTEN)
        return result

    @staticmethod
    def _with_rule(
        result: Any, rule: Callable, args: Sequence[Any], given: list[Any], marks: dict[int, Traced]
    ) -> Any:
        blanks = {id(x): placeholder(x) for x in given if id(x) in marks}
        tangents = [blanks[id(x)] if id(x) in blanks else _zero_like(x) for x in given]
        own = (trees.with_leaves(args, _on_traced(copy, values)) for values in (given, tangents))
        found = trees.leaves_like(result, rule(*own)[1], "the rule's tangent")
        pairs = [(marked, blanks[key]) for key, marked in marks.items()]
        ruled = (
            with_rule(y, broadcast_to(d, y.shape), pairs)
            for y, d in zip(trees.leaves(result), found, strict=True)
        )
        return trees.with_leaves(result, ruled)
