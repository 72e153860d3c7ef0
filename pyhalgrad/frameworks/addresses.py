"""Running a program on memory that a framework owns, which is known only by its address."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..runtime import cuda
from ..runtime.executable import NeedsLargeBuffersError, Tape
from ..target import Target, host_targets
from ..tracing.graph import executable_for
from .program import ForeignProgram, Shape

Queue = tuple[int, int]


def common_device(placed: Sequence[tuple[Any, str]]) -> Any:
    """The one device of some arrays, given with their names; None if there are no arrays."""
    for device, name in placed[1:]:
        if device != placed[0][0]:
            raise ValueError(f"{name} is on {device}, but {placed[0][1]} is on {placed[0][0]}")
    return placed[0][0] if placed else None


class MachineCode:
    """A program's machine code for a target; with None, for this CPU."""

    def __init__(self, program: ForeignProgram, target: Target | None) -> None:
        self.program, self.target = program, target
        self.executable = executable_for(program.graph.structure, target)
        self.sizes = program.graph.sizes(self.executable)
        program.graph.warn(self.executable)

    def enlarge(self) -> None:
        large = (self.target or host_targets()[0]).with_large_buffers()
        self.executable = executable_for(self.program.graph.structure, large)

    def launch(self, args: list[Any], queue: Queue, keep: bool = False) -> Tape | None:
        """Phase 0, on inputs and then outputs. With `keep`, gives the tape for phase 1."""
        executable = self.executable
        tape = Tape(executable, queue) if keep else None
        try:
            executable(args, self.sizes, tape, 0, queue)
        except NeedsLargeBuffersError:
            self.enlarge()
            return self.launch(args, queue, keep)
        return tape


def kernel_for(program: ForeignProgram, target: Target | None) -> MachineCode:
    if target not in program.kernels:
        program.kernels[target] = MachineCode(program, target)
    return program.kernels[target]


class CudaCall:
    """What `Call` is for NumPy arrays, for a framework's dense arrays on one device and stream."""

    def __init__(
        self,
        program: ForeignProgram,
        device: int,
        stream: int,
        empty: Callable[[Shape, np.dtype], Any],
        address: Callable[[Any], int],
    ) -> None:
        self.kernel, self.queue = kernel_for(program, cuda.target()), cuda.queue(device, stream)
        self.graph, self.device, self.empty, self.address = program.graph, device, empty, address
        self.tape: Tape | None = None

    def run(self, inputs: Sequence[Any], phase: int = 0) -> list[Any]:
        """Inputs that only the other phase reads may be None."""
        outputs = [self.empty(*result) for result in self.graph.result_types(phase)]
        split = self.graph.structure.first_later
        args = [
            x if type(x) is float else 0 if x is None else self.address(x)
            for x in (*inputs, *[None] * (phase * split), *outputs)
        ]
        if not phase:
            self.tape = self.kernel.launch(args, self.queue, split < len(self.graph.outputs))
            return outputs
        assert self.tape is not None
        try:
            self.tape.executable(args, self.kernel.sizes, self.tape, 1, self.queue)
        except NeedsLargeBuffersError:
            self.kernel.enlarge()
            self.run(inputs)
            return self.run(inputs, 1)
        return outputs
