"""Show what the compiler makes of a function."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from .ir.expr import Expr
from .ir.func import Kind, extent
from .ir.semantics import compute
from .ir.types import I32, I64, Op
from .ir.walk import nodes
from .runtime import cuda
from .target import chosen_target, host_targets
from .tracing import trees
from .tracing.graph import Graph, plan_for
from .tracing.values import lift, traced
from .transforms import lift_arguments

if TYPE_CHECKING:
    from .schedule.plan import Nest, Plan


def trace_graph(f: Callable, args: tuple, named: Mapping[str, Any]) -> Graph:
    with traced(order=0):
        return Graph(
            [lift(y) for y in trees.leaves(f(*lift_arguments(args), **lift_arguments(named)))]
        )


def explain(f: Callable, *args: Any, **named: Any) -> str:
    """The kernels, stages, schedule and memory of `f(*args)`. Nothing is compiled or run.

    For a gradient, pass the transformed function, as in `explain(grad(loss), sigma)`.
    """
    graph = trace_graph(f, args, named)
    on_gpu = any(
        hasattr(leaf.data, "__cuda_array_interface__") or getattr(leaf.data, "is_cuda", False)
        for leaf in graph.leaves
    )
    target = cuda.target() if on_gpu else chosen_target() or host_targets()[0]
    plan, info = plan_for(graph.structure, target)
    sizes = [graph.nodes[i].shape[axis] for i, axis in info["sizes"]]

    def value(root: Expr) -> int:
        known: dict[Expr, np.ndarray] = {}
        for e in nodes([root]):
            type = I64 if e.type == I32 else e.type
            if e.op is Op.READ:
                slot = e.func.attr
                number = graph.leaves[slot].data if isinstance(slot, int) else 1
            else:
                number = sizes[e.attr.slot] if e.op is Op.SIZE else e.attr
            known[e] = (
                compute(e.op, type, *(known[arg] for arg in e.args))
                if e.args
                else np.asarray(number, type.dtype)
            )
        return int(known[root])

    return "\n".join([f"target {target.name}", *_describe(plan, value, target.device is not None)])


def _schedule(nest: "Nest", on_gpu: bool) -> str:
    what = {Kind.MAP: "map", Kind.SCAN: "scan", Kind.LOOP: "loop"}.get(nest.kind)
    is_plain = all(i.op is Op.VAR for u in nest.updates for w in u.writes for i in w.index)
    what = what or ("reduction" if is_plain else "scatter")
    place = (
        "stored in memory"
        if nest.is_sink
        else "kept in registers"
        if on_gpu or nest.reader is not None
        else "kept in the tile"
    )
    if nest.vector is None:
        return f"{what}, {place}"
    if nest.lanes:
        return f"{what}, {place}, pixel by pixel in vectors of {nest.lanes} channels"
    along = f"{'dimension' if nest.vector.op is Op.VAR else 'its domain'} {nest.vector.attr}"
    return f"{what}, {place}, {'threads' if on_gpu else f'vectors of {nest.width}'} along {along}"


def _describe(plan: "Plan", value: Callable[[Expr], int], on_gpu: bool) -> Iterator[str]:
    if plan.prelude:
        yield "first, other kernels compute scalars that sizes depend on; those count as 1 below"
    size = {
        b: math.prod(value(extent(ends)) for ends in b.box) * b.type.bits // 8 for b in plan.buffers
    }
    last = {b: i for i, step in enumerate(plan.steps) for b in step.inputs}
    live = peak = 0
    for i, step in enumerate(plan.steps):
        tiles = " x ".join(str(value(count)) for count in step.counts) or "1"
        private = "" if step.tasks is None else f", summed in {value(step.tasks)} private copies"
        yield (
            f"kernel {i}: "
            + ("blocks of threads" if on_gpu else f"{tiles} tiles in parallel")
            + private
        )
        for name, nest in zip(step.names, step.code.nests, strict=True):
            yield f"  stage {name}: {_schedule(nest, on_gpu)}"
        live += sum(size[b] for b, _ in step.outputs if b.argument is None)
        peak = max(peak, live)
        live -= sum(size[b] for b in step.inputs if b.argument is None and last[b] == i)
    results = sum(size[b] for b in plan.buffers if b.is_output)
    yield (
        f"memory: {results / 1e6:.3f} MB of results, "
        f"and at most {peak / 1e6:.3f} MB of intermediates"
    )
