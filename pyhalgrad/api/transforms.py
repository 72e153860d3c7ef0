"""Function transforms, with JAX's signatures."""

import functools
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..errors import NotDifferentiableError
from ..target import memory_limit
from ..tracing import foreign, trees, views
from ..tracing.arrays import one, scale_to_unit
from ..tracing.derivatives import (
    ArgumentName,
    Label,
    mark,
    on_basis,
    placeholder,
    pull_back,
    push_forward,
)
from ..tracing.graph import Graph, Resume, copied
from ..tracing.values import Traced, is_foreign, leaf, lift, traced, tracing
from .operators import Operator

Argnums = int | Sequence[int]


def _call_uncompiled(f: Callable, /, *args: Any, **named: Any) -> Any:
    """Keeps torch.compile from tracing our own tracing."""
    if "torch._dynamo" not in sys.modules:
        return f(*args, **named)
    return foreign.frameworks.under_dynamo().call_uncompiled(f, args, named)


def _uncompiled(f: Callable) -> Callable:
    return functools.wraps(f)(lambda *args, **named: _call_uncompiled(f, *args, **named))


def finish(tree: Any) -> Any:
    """The outermost transform computes its traced results, all in one call."""
    pending = [x for x in trees.leaves(tree) if isinstance(x, Traced)]
    if tracing.depth or not pending:
        return tree
    values = iter(Graph(pending).run())
    return trees.map_leaves(lambda x: next(values) if isinstance(x, Traced) else x, tree)


def _marked(x: Any, name: ArgumentName, extent: traced) -> tuple[Traced, Traced]:
    # Looking a name up takes longer than a small call does, so only a failure does it.
    try:
        value = lift(x, f"argument {name.path[0]}")
    except (TypeError, ValueError):
        value = None
    value = lift(x, f"'{name}'") if value is None else value
    marked, shown = mark(value, Label(name.path[-1], name))
    extent.note_argument(x, value, shown, name)
    return marked, shown


def _present(tree: Any) -> Any:
    """What the outermost function has returned, after its writes in place."""
    if tracing.depth > 1 or not tracing.rewritten:
        return tree
    return trees.map_leaves(lambda x: lift(x) if isinstance(x, Traced) else x, tree)


def _output(y: Any) -> Traced:
    value = lift(y, "the function's result")
    is_rewritten = isinstance(y, Traced) and value is not y
    return views.copy(y) if is_rewritten and tracing.depth > 1 else value


def _positions(argnums: Argnums, count: int) -> tuple[bool, Sequence[int]]:
    """Whether `argnums` is a single number, and the positions that it names."""
    is_one = not isinstance(argnums, (range, tuple, list)) and (
        type(argnums) is int or not np.ndim(argnums)
    )
    given: Any = [argnums] if is_one else argnums
    numbers = [i % count for i in map(operator.index, given) if -count <= i < count]
    if len(set(numbers)) < len(given):
        raise ValueError(
            f"argnums={argnums} must name distinct ones of the {count} positional arguments"
        )
    return is_one, numbers


class _Trace:
    """`f`, called with some of its arguments marked for differentiation."""

    def __init__(
        self,
        f: Callable,
        args: Sequence[Any],
        argnums: Argnums,
        named: dict[str, Any],
        has_aux: bool = False,
    ) -> None:
        is_one, numbers = _positions(argnums, len(args))
        self.primals = args[numbers[0]] if is_one else tuple([args[i] for i in numbers])
        self.marks: list[Traced] = []
        self.aux: Any
        given = list(args)
        with traced(order=1) as extent:
            for i in numbers:
                seen = []
                for path, x in trees.paths(args[i], (i,)):
                    marked, shown = _marked(x, ArgumentName(f, path), extent)
                    self.marks.append(marked)
                    seen.append(shown)
                given[i] = trees.with_leaves(args[i], seen)
            result = f(*given, **named)
            if has_aux and not (isinstance(result, tuple) and len(result) == 2):
                raise TypeError("with has_aux, the function must return a pair (value, aux)")
            result, self.aux = (result[0], _present(result[1])) if has_aux else (result, None)
            self.result = trees.map_leaves(_output, result)
        self.outputs: list[Traced] = trees.leaves(self.result)
        for y in self.outputs:
            if y.dtype.kind != "f":
                names = ", ".join(f"'{m.label.name}'" for m in self.marks)
                raise NotDifferentiableError(
                    f"'{y.label or 'the result'}' is {y.dtype}, so its derivative with respect to "
                    f"{names} is zero everywhere. Return a float, or pass relax=True to "
                    "differentiate through the rounding."
                )

    def pull(self, cotangents: Sequence[Traced]) -> Any:
        return trees.with_leaves(self.primals, pull_back(self.outputs, self.marks, cotangents))


def _matching(model: Any, like: Sequence[Traced], tree: Any, name: str) -> list[Traced]:
    values = [lift(x, name) for x in trees.leaves_like(model, tree, name)]
    for x, other in zip(values, like, strict=True):
        if x.shape != other.shape:
            owner = f" of '{other.label.name}'" if isinstance(other.label, Label) else ""
            raise ValueError(f"{name}{owner} must have shape {other.shape}, not {x.shape}")
    return [scale_to_unit(x) for x in values]


def lift_arguments(tree: Any, extent: traced | None = None) -> Any:
    """Arrays and floats are traced. Integers and other values stay as they are, for Python."""

    def lifted(path: tuple, x: Any) -> Any:
        is_numbers = isinstance(x, list) and (
            any(map(is_foreign, x)) or np.asarray(x).dtype.kind == "f"
        )
        if not (is_numbers or isinstance(x, float | np.ndarray | np.floating) or is_foreign(x)):
            return x
        name = f"argument {path[0]!r}" if path else "an operand"
        value = lift(x, name)
        if extent:
            extent.note_argument(x, value, value, name)
        return value

    return trees.with_leaves(tree, (lifted(*found) for found in trees.paths(tree)))


def jit(f: Callable) -> Callable:
    """`f`, fused into one call."""

    @functools.wraps(f, updated=())
    @_uncompiled
    def fused(*args: Any, **named: Any) -> Any:
        with traced(order=0) as extent:
            result = _present(f(*lift_arguments(args, extent), **lift_arguments(named, extent)))
        return finish(result)

    return fused


def _value_and_grad(
    f: Callable, argnums: Argnums, has_aux: bool, args: tuple, named: dict
) -> tuple[Any, Any, Any]:
    trace = _Trace(f, args, argnums, named, has_aux)
    if not isinstance(trace.result, Traced) or trace.result.shape:
        found = f"shape {trace.result.shape}" if isinstance(trace.result, Traced) else "a container"
        raise TypeError(
            f"a gradient needs a function that returns a scalar, not {found}; see vjp and jacobian"
        )
    return trace.result, trace.aux, trace.pull([one(trace.result.dtype)])


def value_and_grad(f: Callable, argnums: Argnums = 0, has_aux: bool = False) -> Callable:
    """A function that gives `f`'s scalar value and its gradient, from one fused call."""

    @functools.wraps(f, updated=())
    @_uncompiled
    def both(*args: Any, **named: Any) -> Any:
        value, aux, gradient = _value_and_grad(f, argnums, has_aux, args, named)
        return finish(((value, aux) if has_aux else value, gradient))

    return both


def grad(f: Callable, argnums: Argnums = 0, has_aux: bool = False) -> Callable:
    """A function that gives the gradient of the scalar `f`."""

    @functools.wraps(f, updated=())
    @_uncompiled
    def gradient(*args: Any, **named: Any) -> Any:
        _, aux, result = _value_and_grad(f, argnums, has_aux, args, named)
        return finish((result, aux) if has_aux else result)

    return gradient


@_uncompiled
def jvp(f: Callable, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """`f(*primals)`, and its derivative along `tangents`."""
    if not isinstance(primals, tuple | list) or not isinstance(tangents, tuple | list):
        raise TypeError("`primals` and `tangents` must be tuples, with one item for each argument")
    trace = _Trace(f, primals, range(len(primals)), {})
    given = _matching(trace.primals, trace.marks, tuple(tangents), "the tangent")
    found = push_forward(trace.outputs, trace.marks, given)
    return finish((trace.result, trees.with_leaves(trace.result, found)))


class _KnownVjp(NamedTuple):
    """An operator closes over nothing, so for like arguments its `vjp` needs no tracing."""

    call: Any
    sources: list[Any]  # for each leaf: the position of a primal, or its fixed data
    result: Any  # traced values with no data
    unread: list[int]  # the primals that the pullback does not depend on


@_uncompiled
def vjp(f: Callable, *primals: Any) -> tuple[Any, Callable[[Any], tuple]]:
    """`f(*primals)`, and a function from a cotangent of it to a gradient for each of `primals`."""
    inner, named = (f.func, f.keywords) if type(f) is functools.partial and not f.args else (f, {})
    memo: dict[tuple, Any] = {}
    key = None
    if isinstance(inner, Operator) and not tracing.depth:
        memo, key = inner.vjp_memo(primals, named)
    if key is not None and (known := memo.get((key, len(primals)))):
        return _repeated_vjp(f, primals, known)
    trace = _Trace(f, primals, range(len(primals)), {})

    def recompute(cotangent: Any) -> tuple:
        return finish(
            trace.pull(_matching(trace.result, trace.outputs, cotangent, "the cotangent"))
        )

    if tracing.depth:
        return trace.result, functools.partial(_call_uncompiled, recompute)
    blanks = [leaf(None, y.shape, y.dtype) for y in trace.outputs]
    graph = Graph(trace.outputs, pull_back(trace.outputs, trace.marks, blanks))
    call = graph.bind()
    # The pullback works on copies, so that changing a primal afterwards cannot mislead it.
    graph.snapshot(call.unread)
    started = call.start([x.data for x in graph.leaves]) if trace.marks and blanks else None
    if started is None:
        return finish(trace.result), functools.partial(_call_uncompiled, recompute)
    like = trees.with_leaves(trace.result, blanks)
    if key is not None and not call.warns:
        sources = _sources(graph, trace.marks, primals)
        unread = [sources[i] for i in call.unread if type(sources[i]) is int]
        memo[key, len(primals)] = _KnownVjp(call, sources, like, unread)
    return _with_pullback(started, like, trace.primals, recompute)


def _sources(graph: Graph, marks: Sequence[Traced], primals: Sequence[Any]) -> list[Any]:
    positions = {}
    for i, (x, primal) in enumerate(zip(marks, primals, strict=True)):
        while x.inputs:
            x = x.inputs[0]
        if not isinstance(primal, int):  # An integer's value is part of the key.
            positions[x] = i
    return [positions.get(x, x.data) for x in graph.leaves]


def _repeated_vjp(f: Callable, primals: tuple, known: _KnownVjp) -> tuple[Any, Callable]:
    copies = tuple([x if i in known.unread else copied(x) for i, x in enumerate(primals)])
    started = known.call.start([copies[s] if type(s) is int else s for s in known.sources])
    if started is None:
        return vjp(lambda *values: f(*values), *primals)

    def recompute(cotangent: Any) -> tuple:
        with traced(order=0):
            gradients = vjp(f, *copies)[1](cotangent)
        return finish(gradients)

    return _with_pullback(started, known.result, copies, recompute)


def _with_pullback(
    started: tuple[list[Any], Resume], like: Any, primals: tuple, recompute: Callable
) -> tuple[Any, Callable]:
    """`recompute` is for the cotangents that `resume` cannot take, such as traced ones."""
    results, resume = started

    def pullback(cotangent: Any) -> tuple:
        is_ready = type(like) is Traced and type(cotangent) is np.ndarray and cotangent.ndim
        if is_ready and (cotangent.shape, cotangent.dtype) == (like.shape, like.dtype):
            data = [cotangent]
        else:
            data = [x.data for x in _matching(like, trees.leaves(like), cotangent, "the cotangent")]
        found = None if tracing.depth else resume(data)
        return recompute(cotangent) if found is None else trees.with_leaves(primals, found)

    return trees.with_leaves(like, results), functools.partial(_call_uncompiled, pullback)


@_uncompiled
def hvp(f: Callable, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple:
    """The Hessian of the scalar `f` at `primals`, times `tangents`."""
    with traced(order=0):
        result = jvp(grad(f, tuple(range(len(primals)))), primals, tangents)[1]
    return finish(result)


def _block(y: Traced, x: Traced) -> Traced:
    """One output's derivative in one input, in the mode that needs fewer passes."""
    size = y.size * x.size * y.dtype.itemsize
    if size > memory_limit() // 2:
        raise MemoryError(
            f"a dense derivative of shape {y.shape + x.shape} has {y.size * x.size:,} elements and "
            f"needs {size / 1e9:,.1f} GB. Use jvp, vjp or hvp for products with it, or "
            "least_squares."
        )
    if y.size < x.size:
        cotangent = placeholder(y)
        return on_basis(pull_back([y], [x], [cotangent])[0], cotangent)
    tangent = placeholder(x)
    columns = on_basis(push_forward([y], [x], [tangent])[0], tangent)
    return views.transpose(columns, [*range(x.ndim, columns.ndim), *range(x.ndim)])


def jacobian(f: Callable, argnums: Argnums = 0) -> Callable:
    """A function that gives the dense derivative, of shape `output.shape + input.shape`."""

    @functools.wraps(f, updated=())
    @_uncompiled
    def derivative(*args: Any, **named: Any) -> Any:
        trace = _Trace(f, args, argnums, named)
        rows = (
            trees.with_leaves(trace.primals, [_block(y, x) for x in trace.marks])
            for y in trace.outputs
        )
        return finish(trees.with_leaves(trace.result, rows))

    return derivative


def hessian(f: Callable, argnums: Argnums = 0) -> Callable:
    """A function that gives the dense second derivative."""
    return jacobian(jacobian(f, argnums), argnums)
