"""Programs as differentiable functions of PyTorch's tensors."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from ..runtime import buffers
from ..tracing.graph import UNREAD, Call, Resume, filled
from ..tracing.values import FLOAT32, OWN_DATA
from .addresses import CudaCall, common_device
from .program import ARRAY_DTYPES, ArrayType, ForeignProgram, Shape, Storage, inverse

NOUN = "a PyTorch tensor"

TORCH_TYPES = {dtype: getattr(torch, dtype.name) for dtype in ARRAY_DTYPES}
_HALVES = (torch.float16, torch.bfloat16)
_TOO_WIDE_FOR_A_DOUBLE = (torch.int64, torch.uint64)  # which is how a value is passed
_NUMPY_TYPES = {b: a for a, b in TORCH_TYPES.items()}
_COMPUTED_IN = _NUMPY_TYPES | dict.fromkeys(_HALVES, FLOAT32)
_DENSE, _BY_VALUE = Storage(), Storage(by_value=True)


def describe(value: Any, name: str) -> tuple[Shape, np.dtype | None]:
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} must be a dense tensor, not a sparse or nested one")
    return tuple(map(int, value.shape)), _COMPUTED_IN.get(value.dtype)


def copied(tensor: Tensor) -> Tensor:
    """A tensor's version would miss a change through `.data` or NumPy, so it is no substitute."""
    is_like_numpy = tensor.is_cpu and tensor.dtype in _NUMPY_TYPES and tensor.is_contiguous()
    if is_like_numpy and _are_unwatched([tensor]):  # Our pool saves the faults of fresh pages.
        return torch.from_numpy(buffers.copied(tensor.numpy(force=True)))
    return tensor.clone()


def _device(program: ForeignProgram, arrays: Sequence[Any]) -> torch.device:
    """As in PyTorch's own operations, a scalar on the CPU goes with any device."""
    placed = [
        (x.device, known.label)
        for x, known in zip(arrays, program.arrays, strict=True)
        if isinstance(x, Tensor) and (known.shape or not x.is_cpu)
    ]
    device = common_device(placed) or torch.device("cpu")
    if device.type not in ("cpu", "cuda", "meta"):
        raise ValueError(f"{placed[0][1]} must be on the CPU or a CUDA device, not on {device}")
    return device


def _storage(x: Tensor) -> Storage:
    if not x.ndim:
        return _BY_VALUE if x.is_cpu and x.dtype not in _TOO_WIDE_FOR_A_DOUBLE else _DENSE
    if x.is_contiguous():
        return _DENSE
    order = tuple(sorted(range(x.ndim), key=lambda axis: -x.stride(axis)))
    return Storage(order) if x.permute(order).is_contiguous() else _DENSE


def _as_tensor(x: Any, device: torch.device) -> Tensor:
    if isinstance(x, np.ndarray):
        return torch.from_numpy(buffers.copied(x)).to(device, non_blocking=True)
    if x.dtype in _TOO_WIDE_FOR_A_DOUBLE:
        return x.to(device)
    return x.float() if x.dtype in _HALVES else x


def _as_stored(
    program: ForeignProgram, arrays: Sequence[Any], device: torch.device
) -> tuple[ForeignProgram, list[Any], tuple[Storage, ...]]:
    """The program and the tensors with their axes in the order of memory, and the results' orders.

    Each result, and each array that is None as yet, lies like the first argument with as many axes.
    """
    tensors = [None if x is None else _as_tensor(x, device) for x in arrays]
    given = [None if x is None else _storage(x) for x in tensors]
    orders = {x.ndim: s.order for x, s in zip(program.arrays[::-1], given[::-1], strict=True) if s}
    inputs = [s or Storage(orders.get(x.ndim)) for x, s in zip(program.arrays, given, strict=True)]
    outputs = tuple([Storage(orders.get(y.ndim)) for y in program.graph.outputs])
    tensors = [
        x if x is None else _in_memory_order(x, s) for x, s in zip(tensors, inputs, strict=True)
    ]
    return program.stored(tuple(inputs), outputs), tensors, outputs


def _in_memory_order(x: Tensor, storage: Storage) -> Tensor:
    return x.permute(storage.order) if storage.order else x


def _in_own_order(results: Sequence[Tensor], storages: Sequence[Storage]) -> list[Tensor]:
    return [
        y.permute(inverse(s.order)) if s.order else y
        for y, s in zip(results, storages, strict=True)
    ]


def run(program: ForeignProgram, numbers: tuple[float, ...], arrays: Sequence[Any]) -> list[Tensor]:
    stored, tensors, outputs = _as_stored(program, arrays, _device(program, arrays))
    return _in_own_order(apply(stored, numbers, tensors), outputs)


def start(
    program: ForeignProgram, numbers: tuple[float, ...], arrays: Sequence[Any]
) -> tuple[list[Tensor], Resume] | None:
    own = [x for x in arrays if isinstance(x, Tensor)]
    if any(x.requires_grad for x in own) or not _are_unwatched(own):
        return None
    device, split = _device(program, arrays), len(program.results)
    stored, tensors, outputs = _as_stored(program, arrays, device)
    call, stream = _new_call(stored, tensors), _stream(device)

    def resume(cotangents: Sequence[Any]) -> list[Tensor] | None:
        foreign = [x for x in cotangents if not isinstance(x, OWN_DATA)]
        is_here = all(isinstance(x, Tensor) and x.device == device for x in foreign)
        if not is_here or not _are_unwatched(foreign) or _stream(device) != stream:
            return None
        given = [
            _in_memory_order(_as_cotangent(x, TORCH_TYPES[dtype], device), storage)
            for x, (_, dtype), storage in zip(cotangents, program.results, outputs, strict=False)
        ]
        found = _launch(call, stored, numbers, filled(tensors, given), 1)
        return _in_own_order(found, outputs[split:])

    return _in_own_order(_launch(call, stored, numbers, tensors), outputs[:split]), resume


def _as_cotangent(x: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    if isinstance(x, float):
        return torch.full((), x, dtype=dtype, device=device)
    return _as_tensor(x, device).to(dtype)


def _stream(device: torch.device) -> int:
    return torch.cuda.current_stream(device).cuda_stream if device.type == "cuda" else 0


def _new_call(program: ForeignProgram, tensors: Sequence[Tensor | None]) -> Call | CudaCall:
    device = next((x.device for x in tensors if x is not None and not x.is_cpu), None)
    if device is None:
        return program.host_call()
    return CudaCall(
        program,
        device.index,
        _stream(device),
        lambda shape, dtype: torch.empty(shape, dtype=TORCH_TYPES[dtype], device=device),
        Tensor.data_ptr,
    )


def _launch(
    call: Call | CudaCall,
    program: ForeignProgram,
    numbers: Sequence[float],
    tensors: Sequence[Tensor | None],
    phase: int = 0,
) -> list[Tensor]:
    """The one place where tensors become a kernel's arguments. Phase 0 needs no cotangents."""
    tensors = [*tensors, *[None] * (len(program.arrays) - len(tensors))]
    if isinstance(call, CudaCall):
        _check_devices(call, program, tensors)
        dense = [x if x is None else _dense(x) for x in tensors]
        return call.run(program.inputs(numbers, dense, _type_of), phase)
    # Results come from our pool: fresh pages for them can cost as much as the filter.
    given = program.inputs(numbers, tensors, _type_of)
    arrays = [
        x if type(x) is float else UNREAD if x is None else x.numpy(force=True) for x in given
    ]
    return [torch.from_numpy(np.asarray(y)) for y in call.run(arrays, phase)]


def _type_of(x: Tensor) -> ArrayType:
    return x.shape, _NUMPY_TYPES.get(x.dtype, "of another type")


def _check_devices(
    call: CudaCall, program: ForeignProgram, tensors: Sequence[Tensor | None]
) -> None:
    for x, known in zip(tensors, program.arrays, strict=True):
        if x is not None and not known.params and x.get_device() != call.device:
            raise ValueError(
                f"{known.label} is on {x.device}, but this call runs on cuda:{call.device}"
            )


def _dense(x: Tensor) -> Tensor:
    is_ready = x.is_contiguous() and not x.is_neg() and not x.requires_grad
    return x if is_ready else x.detach().resolve_neg().contiguous()


def compute(
    program: ForeignProgram, numbers: Sequence[float], tensors: Sequence[Tensor]
) -> list[Tensor]:
    return _launch(_new_call(program, tensors), program, numbers, tensors)


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    """Whether they have memory of their own, and nothing is recording what is done to it."""
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or any(x.is_meta or torch._C._dispatch_isTensorSubclassLike(x) for x in tensors)
    )


def _are_unwatched(tensors: Sequence[Tensor]) -> bool:
    """Whether no kind of autograd or tracing has to see an operation on them."""
    return not (
        (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
        or any(map(torch._C._functorch.is_legacy_batchedtensor, tensors))
        or _may_have_tangents()
        or torch.jit.is_tracing()
    ) and _are_plain(tensors)


class Job:
    """One application of a program. With `moving`, it keeps intermediates for their gradients."""

    def __init__(
        self, program: ForeignProgram, numbers: Sequence[float], moving: tuple[int, ...] = ()
    ) -> None:
        self.program, self.numbers, self.moving = program, numbers, moving
        self.call: Call | CudaCall | None = None

    def __repr__(self) -> str:
        """`torch.jit.trace` traces twice, and compares the two graphs as text."""
        return f"Job({self.program}, {self.numbers})"

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        phased = self.program.gradients(self.moving, True)
        self.call = _new_call(phased, tensors)
        return _launch(self.call, phased, self.numbers, tensors)

    def backward(
        self, call: Call | CudaCall | None, tensors: Sequence[Tensor], cotangents: Sequence[Tensor]
    ) -> list[Tensor]:
        if call is None:  # Checkpointing and offloading drop what was kept.
            self.forward(tensors)
            call, self.call = self.call, None
        assert call is not None
        phased = self.program.gradients(self.moving, True)
        return _launch(call, phased, self.numbers, [*tensors, *cotangents], 1)


def apply(
    program: ForeignProgram, numbers: Sequence[float], tensors: Sequence[Tensor]
) -> Sequence[Tensor]:
    if any(map(torch._C._functorch.is_legacy_batchedtensor, tensors)):
        return _apply_batched(program, numbers, tensors)
    moving: tuple[int, ...] = ()
    if _are_plain(tensors) and not _may_have_tangents() and not torch.jit.is_tracing():
        if torch.is_grad_enabled() and program.reals:
            moving = tuple([i for i, x in enumerate(tensors) if x.requires_grad])
        if not moving:
            return compute(program, numbers, tensors)
    return _Apply.apply(Job(program, numbers, moving), *tensors)


def _apply_to_each(
    program: ForeignProgram, numbers: Sequence[float], columns: Iterable[Sequence[Tensor]]
) -> tuple[Tensor, ...]:
    rows = [apply(program, numbers, row) for row in zip(*columns, strict=True)]
    return tuple(torch.stack(column) for column in zip(*rows, strict=True))


def _apply_batched(
    program: ForeignProgram, numbers: Sequence[float], tensors: Sequence[Tensor]
) -> list[Tensor]:
    """`is_grads_batched` and `jacobian(vectorize=True)` use an older vmap, which has no hook."""
    torch._C._vmapmode_increment_nesting()
    level = torch._C._vmapmode_decrement_nesting()
    stacks = [torch._remove_batch_dim(x, level, 1, 0) for x in tensors]
    count = max(map(len, stacks))
    columns = (x.expand(count, *x.shape[1:]).unbind() for x in stacks)
    return [torch._add_batch_dim(y, 0, level) for y in _apply_to_each(program, numbers, columns)]


def _may_have_tangents() -> bool:
    return forward_ad._current_level >= 0


def gradients(
    job: Job,
    tensors: Sequence[Tensor],
    needed: Sequence[bool],
    cotangents: Sequence[Tensor | None],
    call: Call | CudaCall | None = None,
) -> list[Tensor | None]:
    program, moving = job.program, tuple(i for i, is_needed in enumerate(needed) if is_needed)
    given = [cotangents[i] for i in program.reals]
    like = next((y for y in given if y is not None), None)
    if like is None:
        return [None] * len(tensors)
    full = [
        like.new_zeros(shape, dtype=TORCH_TYPES[dtype]) if y is None else y
        for y, (shape, dtype) in zip(
            given, (program.results[i] for i in program.reals), strict=True
        )
    ]
    is_last = not torch.is_grad_enabled() and not _may_have_tangents()
    if moving == job.moving and is_last and _are_plain(full):
        found: Sequence[Tensor] = job.backward(call, tensors, full)
    else:
        found = apply(program.gradients(moving), job.numbers, [*tensors, *full])
    # A scalar on the CPU may have been used with tensors on a device.
    placed = {i: g.to(tensors[i].device) for i, g in zip(moving, found, strict=True)}
    return [placed.get(i) for i in range(len(tensors))]


class _Apply(torch.autograd.Function):
    """Its derivatives are applications of other programs, so they can be differentiated in turn."""

    @staticmethod
    def forward(job: Job, *tensors: Tensor) -> tuple[Tensor, ...]:
        if job.moving:
            return tuple(job.forward(tensors))
        if _are_plain(tensors):
            return tuple(compute(job.program, job.numbers, tensors))
        from .torch_compile import dispatch

        return tuple(dispatch(job.program, job.numbers, tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, outputs: tuple[Tensor, ...]) -> None:
        ctx.job, *tensors = inputs
        # The intermediates ride on a saved tensor, so autograd frees them when it frees the rest.
        carrier = None
        if ctx.job.call is not None:
            carrier = torch.empty(0)
            carrier.call, ctx.job.call = ctx.job.call, None  # type: ignore[attr-defined]
        ctx.save_for_backward(carrier, *tensors)
        ctx.save_for_forward(None, *tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        carrier, *tensors = ctx.saved_tensors
        call = getattr(carrier, "call", None)
        return None, *gradients(ctx.job, tensors, ctx.needs_input_grad[1:], cotangents, call)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        program, tensors = ctx.job.program, ctx.saved_tensors[1:]
        given = {i: t for i, t in enumerate(tangents) if t is not None}
        found: Sequence[Tensor] = ()
        if program.reals:
            same = [t.to(tensors[i].dtype) for i, t in given.items()]
            found = apply(program.tangents(tuple(given)), ctx.job.numbers, [*tensors, *same])
        placed = dict(zip(program.reals, found, strict=True))
        return tuple(placed.get(i) for i in range(len(program.results)))

    @staticmethod
    def vmap(info: Any, axes: tuple, job: Job, *tensors: Tensor) -> tuple[tuple[Tensor, ...], int]:
        columns = (
            [x] * info.batch_size if axis is None else x.unbind(axis)
            for x, axis in zip(tensors, axes[1:], strict=True)
        )
        return _apply_to_each(job.program, job.numbers, columns), 0
