"""Traversals and rewrites. None of them recurses, so depth is no limit."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from .expr import DATA, MEMORY, STATE, VARS, Expr, free_variables, rvar, var, variables
from .func import Func, Kind, Role, define
from .simplify import rebuild
from .types import Op

T = TypeVar("T", bound=Hashable)


def postorder(roots: Iterable[T], children: Callable[[T], Iterable[T]]) -> list[T]:
    """Everything reachable from `roots`, once each, children first."""
    order: list[T] = []
    seen: set[T] = set()
    for root in roots:
        if root in seen:
            continue
        seen.add(root)
        stack = [(root, iter(children(root)))]
        while stack:
            item, pending = stack[-1]
            for child in pending:
                if child not in seen:
                    seen.add(child)
                    stack.append((child, iter(children(child))))
                    break
            else:
                order.append(item)
                stack.pop()
    return order


def nodes(exprs: Iterable[Expr]) -> list[Expr]:
    return postorder(exprs, lambda e: e.args)


def reads_in(exprs: Iterable[Expr]) -> list[Expr]:
    return [e for e in nodes(exprs) if e.op is Op.READ]


def state_reads(exprs: Iterable[Expr]) -> list[Expr]:
    found = postorder(exprs, lambda e: e.args if e.mask & STATE else ())
    return [e for e in found if e.op is Op.SELF]


def reads_of(f: Func) -> tuple[Expr, ...]:
    if f.reads is None:
        f.reads = tuple(reads_in(f.exprs))
    return f.reads


def producers(f: Func) -> list[Func]:
    return list(dict.fromkeys(read.func for read in reads_of(f)))


def funcs(outputs: Iterable[Func]) -> list[Func]:
    """Every Func that `outputs` need, producers first."""
    return postorder(outputs, producers)


def heights(outputs: Iterable[Func]) -> dict[Func, int]:
    """The longest chain of Funcs that leads to each, producers first."""
    height: dict[Func, int] = {}
    for f in funcs(outputs):
        height[f] = 1 + max((height[p] for p in producers(f)), default=0)
    return height


class Rewriter:
    """Rewrites expressions bottom up, remembering each result.

    `rule(old, args)` gives a node's replacement from its rewritten operands, or None to rebuild it.
    Nodes whose mask has nothing of `only` are left alone.
    """

    def __init__(
        self, rule: Callable[[Expr, tuple[Expr, ...]], Expr | None], only: int = 0
    ) -> None:
        self.rule, self.only = rule, only
        self.done: dict[Expr, Expr] = {}

    def __call__(self, root: Expr) -> Expr:
        done, only = self.done, self.only
        stack = [root]
        while stack:
            e = stack[-1]
            if e in done:
                stack.pop()
            elif only and not e.mask & only:
                done[e] = e
            elif pending := [arg for arg in e.args if arg not in done]:
                stack.extend(pending)
            else:
                args = tuple([done[arg] for arg in e.args])
                new = self.rule(e, args)
                done[e] = new if new is not None else e if args == e.args else rebuild(e, args)
        return done[root]


def substitution(mapping: Mapping[Expr, Expr]) -> Rewriter:
    only = 0
    if all(old.op is Op.VAR or old.op is Op.RVAR for old in mapping):
        only = sum(old.mask for old, new in mapping.items() if old is not new) or 1 << 62
    return Rewriter(lambda e, _: mapping.get(e), only)


def substitute(e: Expr, mapping: Mapping[Expr, Expr]) -> Expr:
    return substitution(mapping)(e)


def at(e: Expr, index: Sequence[Expr]) -> Expr:
    """`e` with its pure variables replaced by `index`."""
    return substitute(e, dict(zip(variables(len(index)), index, strict=True)))


def replace_state(change: Callable[[int, tuple[Expr, ...]], Expr]) -> Rewriter:
    """Replaces each read of a loop's own state by `change(component, index)`."""
    return Rewriter(lambda e, args: change(e.attr, args) if e.op is Op.SELF else None, STATE)


def outline(name: str, e: Expr, role: Role | None = None, first: Sequence[Expr] = ()) -> Expr:
    """`e` as a read of a new map over the variables that it uses, led by those of `first`."""
    used = sorted(free_variables(e), key=lambda v: [*first, v].index(v))
    body = substitute(e, {v: var(d) for d, v in enumerate(used)})
    return define(name, len(used), body, role)[used]


def loop_order(f: Func) -> list[Expr]:
    """The variables of `f`'s updates. A scan's follow the dimensions that they run along."""
    loops = [*(var(d) for d in range(f.rank) if f.is_pure(d)), *map(rvar, range(len(f.domain)))]
    along = [v for i in f.writes[0].index for v in free_variables(i)] if f.kind is Kind.SCAN else []
    return sorted(loops, key=[*along, *loops].index)


def is_gather(index: Expr) -> bool:
    """Whether an index varies with the contents of an array."""
    if not index.mask & MEMORY or index.is_uniform:
        return False
    found = postorder([index], lambda e: e.args if e.mask & MEMORY else ())
    return any(e.op is Op.SELF or (e.op is Op.READ and e.mask & (VARS | STATE)) for e in found)


def is_steered(index: Expr) -> bool:
    """Whether an index is rounded from a coordinate that data moves, as a rotation's angle does."""
    moving = postorder([index], lambda e: e.args if e.mask & VARS and e.mask & DATA else ())
    return is_gather(index) or any(
        e.op is Op.CAST and e.args[0].type.is_float and e.mask & VARS and e.mask & DATA
        for e in moving
    )


class Transformer:
    """Rewrites whole pipelines, producers first.

    `on_expr(old, args)` is as for Rewriter; `on_read(func, component, index)` may replace a read of
    a Func already rewritten; `on_func(old, rebuilt)` may replace a Func.
    """

    def __init__(
        self,
        *,
        on_expr: Callable[[Expr, tuple[Expr, ...]], Expr | None] = lambda e, args: None,
        on_read: Callable[[Func, int, tuple[Expr, ...]], Expr | None] = lambda f, k, index: None,
        on_func: Callable[[Func, Func], Func] = lambda old, new: new,
        known: Mapping[Func, Func] | None = None,
    ) -> None:
        self.on_func = on_func
        self.done = dict(known or {})

        def rule(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
            new = on_expr(e, args)
            if new is None and e.op is Op.READ:
                f = self.done[e.func]
                new = on_read(f, e.attr[1], args)
                return f.read(args, e.attr[1]) if new is None else new
            return new

        self.rewriter = Rewriter(rule)

    def func(self, root: Func) -> Func:
        for f in postorder([root], lambda f: () if f in self.done else producers(f)):
            if f not in self.done:
                self.done[f] = self.on_func(f, f.map_exprs(self.rewriter))
        return self.done[root]

    def expr(self, e: Expr) -> Expr:
        for read in reads_in([e]):
            self.func(read.func)
        return self.rewriter(e)


def inlined(f: Func, index: Sequence[Expr]) -> Expr:
    assert f.kind is Kind.MAP
    return at(f.values[0], index)
