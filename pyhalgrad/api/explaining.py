"""Show what the compiler makes of a function."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from ..ir.expr import Expr
from ..ir.func import Argument, Kind, extent
from ..ir.semantics import compute
from ..ir.types import I32, I64, Op
from ..ir.walk import nodes
from ..runtime import cuda
from ..schedule.plan import Buffer, Level, Nest, Piece, Plan, Stage
from ..target import chosen_target, host_targets
from ..tracing import trees
from ..tracing.graph import Graph, plan_for
from ..tracing.values import lift, traced
from .transforms import lift_arguments

_LEVELS = {Level.TILE: "in the tile", Level.WINDOW: "in a window", Level.PATCHES: "in patches"}
_PARTS = {
    "interior": "interior",
    "edge": "first and last rows",
    "border": "borders",
    "margin": "margins",
    "start": "starting values",
    "measure": "reach of its writes",
    "patch": "rounded to a patch",
    "patches": "each patch that overlaps",
}


def trace_graph(f: Callable, args: tuple, named: Mapping[str, Any]) -> Graph:
    with traced(order=0):
        return Graph(
            [lift(y) for y in trees.leaves(f(*lift_arguments(args), **lift_arguments(named)))]
        )


def explain(f: Callable, *args: Any, **named: Any) -> str:
    """The loop tree and the memory of `f(*args)`. Nothing is compiled or run.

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
                origin = e.func.origin
                number = graph.leaves[origin.position].data if isinstance(origin, Argument) else 1
            else:
                number = sizes[e.attr.slot] if e.op is Op.SIZE else e.attr
            known[e] = (
                compute(e.op, type, *(known[arg] for arg in e.args))
                if e.args
                else np.asarray(number, type.dtype)
            )
        return int(known[root])

    return "\n".join([f"target {target.name}", *_describe(plan, value, target.device is not None)])


def _loops(nest: Nest, on_gpu: bool) -> str:
    is_plain = all(i.op is Op.VAR for write in nest.writes for i in write.index)
    kind = nest.kind if nest.kind is not Kind.FOLD else "reduction" if is_plain else "scatter"
    words = [str(kind), *["kept in registers"] * (not nest.is_stored)]
    along, width, _, blocks, channels, in_strips = nest.vectors
    if channels:
        words.append(f"pixel by pixel in vectors of {channels} channels")
    elif along is not None:
        lanes = "threads" if on_gpu else "vectors" if width == 1 else f"vectors of {width}"
        words.append(
            f"{lanes} along {'dimension' if along.op is Op.VAR else 'its domain'} {along.attr}"
        )
    words += (f"blocks of {size} along dimension {d}" for d, size in blocks)
    return ", ".join([*words, *["in strips"] * in_strips])


def _piece(piece: Piece, on_gpu: bool) -> str:
    loops = "; ".join(_loops(nest, on_gpu) for nest in piece.code.nests)
    return f"{_PARTS[piece.label]}: {loops}" if piece.label else loops


def _stage(stage: Stage, on_gpu: bool) -> Iterator[str]:
    written, _ = stage.pieces[-1].outputs[0]
    place = _LEVELS.get(written.level, "in memory")
    pieces = list(dict.fromkeys(_piece(piece, on_gpu) for piece in stage.pieces))
    if len(pieces) == 1:
        yield f"  stage {stage.name}, {place}: {pieces[0]}"
    else:
        yield f"  stage {stage.name}, {place}"
        yield from (f"    {piece}" for piece in pieces)


def _describe(plan: Plan, value: Callable[[Expr], int], on_gpu: bool) -> Iterator[str]:
    if plan.prelude:
        yield "first, other kernels compute scalars that sizes depend on; those count as 1 below"
    size = {
        b: math.prod(value(extent(ends)) for ends in b.box) * b.type.bits // 8 for b in plan.buffers
    }
    used = [
        [b for b in k.buffers if b.level in (Level.MEMORY, Level.PATCHES)] for k in plan.kernels
    ]
    last = {b: i for i, buffers in enumerate(used) for b in buffers}
    live, peak = set[Buffer](), 0
    for i, kernel in enumerate(plan.kernels):
        tiles = " x ".join(str(value(count)) for count in kernel.counts) or "1"
        loop = "blocks of threads" if on_gpu else f"{tiles} tiles in parallel"
        if kernel.tasks is not None:
            loop += f", summed in {value(kernel.tasks)} private copies"
        yield f"kernel {i}: {loop}"
        for stage in kernel.stages:
            yield from _stage(stage, on_gpu)
        live = {b for b in (*live, *used[i]) if last[b] >= i}
        peak = max(peak, sum(size[b] for b in live))
    results = sum(size[b] for b in plan.results)
    yield (
        f"memory: {results / 1e6:.3f} MB of results, "
        f"and at most {peak / 1e6:.3f} MB of intermediates"
    )
