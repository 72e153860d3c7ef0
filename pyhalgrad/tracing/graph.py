"""A recorded graph: finding its compiled program, and running it."""

import array
import contextlib
import threading
import warnings
from collections.abc import Callable, Container, Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from ..compile import load, make_plan
from ..errors import ZeroGradientWarning, callers_level
from ..ir.func import Argument
from ..ir.walk import funcs
from ..machine import Machine
from ..runtime import buffers, programs, settings
from ..runtime.executable import Executable, NeedsLargeBuffersError, Tape
from ..runtime.forks import compiler_lock
from ..runtime.settings import Settings
from ..schedule.plan import Plan
from ..target import Target, chosen_target, host_targets
from . import foreign
from .lowering import Lowering, Step, Structure
from .values import FLOAT32, FLOAT64, OWN_DATA, Traced


class _Recording(threading.local):
    structures: list[Structure] | None = None


_recording = _Recording()
UNREAD = np.zeros(())  # in place of an input that only the other phase reads


@contextlib.contextmanager
def recording() -> Iterator[list[Structure]]:
    """Collect the programs that calls would run, instead of running them. The calls give zeros."""
    _recording.structures = []
    try:
        yield _recording.structures
    finally:
        _recording.structures = None


def is_recording() -> bool:
    return _recording.structures is not None


def structure_key(structure: Structure) -> str:
    steps = [
        (getattr(s.rule, "__name__", None), *s[1:4], s.dtype.str, s.links) for s in structure.steps
    ]
    return repr((steps, *structure[1:]))


def plan_for(
    structure: Structure, target: Target, chosen: Settings | None = None
) -> tuple[Plan, dict[str, Any]]:
    """By default with the settings that tuning has stored, if any."""
    chosen = chosen or settings.stored(programs.program_symbol(structure_key(structure), target))
    scale = chosen.tile_width, chosen.tile_height
    machine = Machine(
        target.lanes,
        target.device is not None,
        tile_scale=scale,
        memory_weight=chosen.memory_weight,
        has_float64_atomics=target.device == "cuda",
    )
    lowering = Lowering(structure, scalars_forward=bool(chosen.scalars_forward))
    with compiler_lock:
        choices = [lowering.run()]
        if lowering.has_choice and chosen.scalars_forward is None:
            choices.append(Lowering(structure, scalars_forward=True).run())
        plan = make_plan(choices, machine)
    # Sizes that a prelude computes shape the tape, so then a pullback needs every input again.
    later = [o.func for o in choices[0].outputs if o.phase]
    reread = [f.origin.position for f in funcs(later) if isinstance(f.origin, Argument)]
    unread = [] if plan.prelude else sorted(set(range(choices[0].inputs)).difference(reread))
    return plan, {"sizes": lowering.sizes, "warnings": lowering.warnings, "unread": unread}


def compiled_with(structure: Structure, target: Target | None, chosen: Settings) -> Executable:
    """With no target: for this CPU, and prebuilt if possible."""
    key, is_default = structure_key(structure), chosen == Settings()
    prebuilt = programs.find_prebuilt(key, host_targets()) if is_default and not target else None
    return prebuilt or load(
        key + repr(chosen), lambda t: plan_for(structure, t, chosen), target or host_targets()[0]
    )


@lru_cache(maxsize=4096)
def executable_for(structure: Structure, target: Target | None) -> Executable:
    symbol = programs.program_symbol(structure_key(structure), target or host_targets()[0])
    executable = compiled_with(structure, target, settings.stored(symbol))
    executable.origin = structure, target
    return executable


def copied(data: Any) -> Any:
    """A leaf's data, out of the reach of later changes in place."""
    if isinstance(data, np.ndarray):
        return buffers.copied(data)
    if data is None or isinstance(data, (float, int)):
        return data
    return foreign.frameworks.copied(data)


def _numbered(outputs: Sequence[Traced]) -> dict[Traced, int]:
    """Every node after its inputs, depth first and from the left."""
    number: dict[Traced, int] = {}
    stack: list[tuple[Any, Iterator[Traced]]] = [(None, iter(outputs))]
    while stack:
        for x in stack[-1][1]:
            if x not in number:
                if x.inputs:
                    stack.append((x, iter(x.inputs)))
                    break
                number[x] = len(number)
        else:
            if (node := stack.pop()[0]) is not None:
                number[node] = len(number)
    return number


class Graph:
    """All that `outputs` depend on. `later` are further outputs, which phase 1 computes."""

    def __init__(
        self, outputs: Sequence[Traced], later: Sequence[Traced] = (), in_float64: bool = False
    ) -> None:
        self.outputs = [*outputs, *later]
        number = _numbered(self.outputs)
        self.nodes = list(number)
        self.leaves = [x for x in number if x.rule is None]
        place, new = number.__getitem__, tuple.__new__  # Step's own constructor is thrice as slow.
        steps = [
            new(Step, (x.rule, x.params, tuple(map(place, x.inputs)), x.ndim, x.dtype, x.links))
            for x in number
        ]
        numbers = tuple(map(place, self.outputs))
        self.structure = Structure(tuple(steps), numbers, len(outputs), in_float64)

    @property
    def is_foreign(self) -> bool:
        return not all([x.data is None or isinstance(x.data, OWN_DATA) for x in self.leaves])

    def snapshot(self, but_for: Container[int] = ()) -> None:
        """Make the leaves hold copies, which changing an argument in place does not reach."""
        for i, x in enumerate(self.leaves):
            x.data = x.data if i in but_for else copied(x.data)

    def replay(self, leaves: Sequence[Traced]) -> list[Traced]:
        """The outputs, recorded again on other values of the leaves' shapes and types."""
        new = {id(old): leaf for old, leaf in zip(self.leaves, leaves, strict=True)}
        for node in self.nodes:
            if node.rule is not None:
                inputs = [new[id(i)] for i in node.inputs]
                new[id(node)] = Traced(
                    node.rule, node.params, inputs, node.shape, node.dtype, node.links
                )
                new[id(node)].label = node.label
        return [new[id(node)] for node in self.outputs]

    def sizes(self, executable: Executable) -> array.array:
        return array.array("q", [self.nodes[i].shape[axis] for i, axis in executable.info["sizes"]])

    def result_types(self, phase: int) -> list[tuple[tuple[int, ...], np.dtype]]:
        split, widen = self.structure.first_later, self.structure.in_float64
        return [
            (node.shape, FLOAT64 if widen and node.dtype == FLOAT32 else node.dtype)
            for node in (self.outputs[split:] if phase else self.outputs[:split])
        ]

    def warn(self, executable: Executable) -> None:
        if lost := executable.info["warnings"]:
            labels = [self.nodes[step].label for step, _ in lost]
            places = (
                f"'{label.name}' (in '{where}')"
                for label, (_, where) in zip(labels, lost, strict=True)
            )
            message = (
                f"the gradient is zero for {', '.join(dict.fromkeys(places))}, which reaches the "
                "output only through rounding or comparisons. To differentiate through the "
                "rounding of pixel values, pass relax=True to phg.operator."
            )
            warning = ZeroGradientWarning(message, tuple(label.key for label in labels))
            warnings.warn(warning, stacklevel=callers_level())

    def bind(self) -> Any:
        """A `Call`, or its like for a framework's arrays."""
        if self.is_foreign:
            return foreign.frameworks.ForeignCall(self)
        return Call(self)

    def run(self) -> list[Any]:
        return self.bind().run([leaf.data for leaf in self.leaves])


# A pullback: the gradients for some cotangents, or None if they are not of a kind that it can take.
Resume = Callable[[Sequence[Any]], list[Any] | None]


def filled(arrays: Sequence[Any], values: Sequence[Any]) -> list[Any]:
    """`arrays`, with `values` in place of those that are None."""
    remaining = iter(values)
    return [next(remaining) if x is None else x for x in arrays]


class Call:
    """A graph's program, bound to its sizes, for NumPy arrays. It keeps what a pullback needs."""

    def __init__(self, graph: Graph) -> None:
        self.structure, self.results = (
            graph.structure,
            [graph.result_types(0), graph.result_types(1)],
        )
        self.tape: Tape | None = None
        self.executable: Executable | None = None
        if _recording.structures is not None:
            _recording.structures.append(graph.structure)
            return
        self.target = chosen_target()
        self.executable = executable_for(self.structure, self.target)
        self.sizes = graph.sizes(self.executable)
        graph.warn(self.executable)

    @property
    def warns(self) -> bool:
        return self.executable is not None and bool(self.executable.info["warnings"])

    @property
    def unread(self) -> Sequence[int]:
        """The inputs whose values the pullback does not depend on, as a linear operator's."""
        return self.executable.info["unread"] if self.executable else ()

    def fork(self) -> "Call":
        """The same call, to be given a tape of its own."""
        other = object.__new__(Call)
        other.__dict__.update(self.__dict__)
        return other

    def start(self, inputs: Sequence[Any]) -> tuple[list[Any], Resume]:
        """Phase 0. The inputs that are None are the cotangents of its results."""
        call = self.fork()

        def resume(cotangents: Sequence[Any]) -> list[Any] | None:
            if not all(isinstance(x, OWN_DATA) for x in cotangents):
                return None
            given = [
                np.asarray(x, t) for x, (_, t) in zip(cotangents, self.results[0], strict=True)
            ]
            return call.run(filled(inputs, given), 1)

        return call.run([UNREAD if x is None else x for x in inputs]), resume

    def run(self, inputs: Sequence[Any], phase: int = 0) -> list[Any]:
        """Inputs that only the other phase reads may be anything."""
        if self.executable is None:
            return [np.zeros(*result)[()] for result in self.results[phase]]
        outputs = [buffers.empty(*result) for result in self.results[phase]]
        args = [x if type(x) is float else buffers.dense(x) for x in inputs]
        args += [0] * (phase * len(self.results[0])) + outputs
        if self.results[1] and not phase:
            self.tape = Tape(self.executable)
        try:
            self.executable(args, self.sizes, self.tape, phase)
        except NeedsLargeBuffersError:
            large = (self.target or host_targets()[0]).with_large_buffers()
            self.executable = executable_for(self.structure, large)
            if phase:
                self.run(inputs)
            return self.run(inputs, phase)
        return [output if output.ndim else output[()] for output in outputs]
