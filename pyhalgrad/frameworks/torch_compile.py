"""Programs as one custom operator, `pyhalgrad::run`, for torch.compile and other tracers."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..api.operators import Operator, live_operators
from ..tracing.graph import Graph
from ..tracing.values import CHANNELS
from . import ForeignCall, in_torch, lift
from .program import ForeignProgram, published


@torch.library.custom_op("pyhalgrad::run", mutates_args=())
def _run(digest: str, numbers: list[float], tensors: list[Tensor]) -> list[Tensor]:
    program = published(digest).resized(tuple(tuple(x.shape) for x in tensors))
    return in_torch.compute(program, numbers, tensors)


@_run.register_fake
def _shapes(digest: str, numbers: list[float], tensors: list[Tensor]) -> list[Tensor]:
    program = published(digest)
    like = next((x for x in tensors if not x.is_cpu), tensors[0])
    shapes = program.shapes_for([x.shape for x in tensors], program.graph.outputs)
    return [
        like.new_empty(shape, dtype=in_torch.TORCH_TYPES[dtype])
        for shape, (_, dtype) in zip(shapes, program.results, strict=True)
    ]


def _keep(ctx: Any, inputs: tuple, output: list[Tensor]) -> None:
    digest, numbers, tensors = inputs
    ctx.job = in_torch.Job(published(digest), numbers)
    ctx.save_for_backward(*tensors)


def _backward(ctx: Any, cotangents: list[Tensor]) -> tuple:
    tensors, needed = ctx.saved_tensors, ctx.needs_input_grad
    # To PyTorch, an empty list is a list of tensors, whose gradients are a list too.
    of_numbers: list | None = [] if isinstance(needed[1], list) else None
    return None, of_numbers, in_torch.gradients(ctx.job, tensors, needed[2], cotangents)


_run.register_autograd(_backward, setup_context=_keep)


def dispatch(
    program: ForeignProgram, numbers: Sequence[float], tensors: Sequence[Tensor]
) -> list[Tensor]:
    return _run(program.publish(), list(numbers), list(tensors))


def call_operator(
    operator: Operator, args: tuple, named: dict[str, Any], channel_axis: int | None
) -> Any:
    """Dynamo traces this in place of the operator's own call."""
    if any(isinstance(value, Tensor) for value in (*args, *named.values())):
        return _call_in_graph(operator.key, args, named, channel_axis)
    return call_uncompiled(operator, args, {**named, "channel_axis": channel_axis})


@torch.compiler.allow_in_graph
def _call_in_graph(key: str, args: tuple, named: dict[str, Any], channel_axis: int | None) -> Any:
    """Dynamo leaves this alone, and the back end runs it on fake tensors."""
    operator: Operator = live_operators[key]
    given = operator.bind(args, named)
    values = {name: _stand_in(value, name) for name, value in given.items()}
    results = operator(**values, channel_axis=channel_axis)
    graph = Graph(results if isinstance(results, tuple) else [results])
    bound = ForeignCall(graph)
    arrays = [x.data for x in graph.leaves if not isinstance(x.data, float)]
    # Whatever the program assumes of a size becomes a guard; the other sizes stay dynamic.
    is_fixed = operator.shape is not None or not bound.program.is_resizable
    shapes = [x.shape for x in arrays]
    assumed = (
        [x.shape for x in bound.program.arrays]
        if is_fixed
        else bound.program.shapes_for(shapes, bound.program.arrays)
    )
    for shape, wanted in zip(shapes, assumed, strict=True):
        for size, other in zip(shape, wanted, strict=True):
            bool(size == other)  # Asking is what adds the guard.
        if len(shape) >= 3:  # Whether it looks channels-last decides how it is read, or an error.
            bool(shape[-1] <= CHANNELS)
    found = bound.run([x.data for x in graph.leaves])
    return tuple(found) if isinstance(results, tuple) else found[0]


def _stand_in(value: Any, name: str) -> Any:
    """A tensor is traced at the sizes it has now, without tying the compiled code to them."""
    if isinstance(value, torch.SymInt):
        return int(value)
    if isinstance(value, torch.SymFloat):  # As a tensor, a new value needs no new graph.
        value = torch.ones((), dtype=torch.float64, device="cpu") * value
    if not isinstance(value, Tensor):
        return value
    shape = [n if isinstance(n, int) else n.node.hint for n in value.shape]
    result = lift(torch.empty(shape, dtype=value.dtype, device="meta"), f"'{name}'")
    result.data = value
    return result


@torch.compiler.disable
def call_uncompiled(f: Callable, args: tuple, named: dict[str, Any]) -> Any:
    return f(*args, **named)
