"""A kernel's code as a Halide pipeline for a GPU.

Each sink is one launch, with a thread for each point. Every other stage serves one sink, and lives
in that thread's registers.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import halide as hl

from ..frontend.constants import as_expr
from ..ir.expr import MEMORY, Expr, rvar, var
from ..ir.func import InRegisters, Kind, Write, extent, identity
from ..ir.types import Op
from ..ir.walk import reads_in
from ..schedule.plan import Code, Nest, Update
from .emit import Emitter
from .expressions import Translator, pick

_BLOCK = (32, 8)
_ROW_BLOCK = 128
_ROWS = 4
_SERIAL_BLOCK = 32  # threads that each run a whole scan are few, so spread them over more blocks


def emit_gpu(code: Code, device: str) -> hl.Pipeline:
    return hl.Pipeline(GpuEmitter(code, device).run())


class GpuEmitter(Emitter):
    def __init__(self, code: Code, device: str) -> None:
        super().__init__(code)
        # For 64 bits, Halide 21 calls the 32-bit atomics of OpenCL, whose compiler refuses them.
        self.atomic_bits = 32 if device == "opencl" else 64
        self.levels: dict[str, Any] = {}

    def run(self) -> list[hl.Func]:
        sinks = super().run()
        owner: dict[int, hl.Func] = {}
        for i, nest in reversed(list(enumerate(self.code.nests))):
            sink = self.stages[i] if nest.is_stored else owner[i]
            if not nest.is_stored:
                self.stages[i].compute_at(sink, self.levels[sink.name()])
            written = (
                v for update in nest.updates for write in update.writes for v in write.values
            )
            for read in reads_in([*nest.values, *written]):
                if isinstance(read.func.origin, InRegisters):
                    owner[read.func.origin.nest] = sink
        return sinks

    def translator(
        self, nest: Nest, names: Mapping[Expr, Any] | None = None, own: Any = None
    ) -> Translator:
        translate = super().translator(nest, names, own)
        translate.on_gpu = True
        return translate

    def host(self, f: hl.Func, nest: Nest) -> hl.Func:
        return f

    def store(self, f: hl.Func, nest: Nest) -> None:
        if nest.is_stored:
            super().store(f, nest)

    def launch(
        self,
        stage: Any,
        inside: Sequence[Any],
        wide: Sequence[Any],
        rest: Sequence[Any],
        row: int = _ROW_BLOCK,
    ) -> Any:
        """Threads for the first two of `wide`, and a grid of blocks for everything else."""
        if not wide and not rest:
            stage.gpu_single_thread()
            return hl.Var.outermost()
        if not wide:
            wide, rest, row = rest[:1], rest[1:], _SERIAL_BLOCK
        sides = _BLOCK if len(wide) > 1 and row == _ROW_BLOCK else (row,)
        threads = [type(v)(f"thread{i}") for i, v in enumerate(wide[: len(sides)])]
        for v, thread, side in zip(wide, threads, sides, strict=False):
            stage.split(v, v, thread, side, hl.TailStrategy.GuardWithIf)
        blocks = [*wide, *rest]
        # Only a grid's first dimension is unlimited. But with more than three loops fused into it,
        # Halide no longer sees that a thread has one point, and would compute whole rows for each.
        fused, others, serial = blocks[:3], blocks[3:5], blocks[5:]
        stage.reorder(*inside, *threads, *serial, *fused, *others)
        stage.gpu_threads(*threads).never_partition_all()
        for other in fused[1:]:
            stage.fuse(blocks[0], other, blocks[0])
        stage.gpu_blocks(blocks[0], *others)
        return threads[0]

    def split_dims(self, nest: Nest, dims: Sequence[int]) -> tuple[list[hl.Var], list[hl.Var]]:
        long = [d for d in dims if var(d) in nest.long]
        return [self.vars[d] for d in long], [self.vars[d] for d in dims if d not in long]

    def vectorise(self, f: hl.Func, nest: Nest, inside: Sequence[hl.Var] = ()) -> Any:
        if not nest.is_stored:
            return self.vars[nest.order[0]] if nest.order else hl.Var.outermost()
        wide, rest = self.split_dims(nest, nest.order)
        if nest.vectors.in_strips:
            # A thread that does several points works out its place in the grid only once.
            fixed = [
                d
                for d in nest.order
                if var(d) not in nest.long and extent(nest.box[d]).op is Op.CONST
            ]
            serial = [self.vars[d] for d in fixed] or [hl.Var("row")]
            if not fixed:
                f.split(wide[1], wide[1], serial[0], _ROWS, hl.TailStrategy.GuardWithIf)
            self.launch(
                f,
                [*inside, *serial],
                *self.split_dims(nest, [d for d in nest.order if d not in fixed]),
            )
            level = serial[0]
        elif wide or rest:
            level = self.launch(f, inside, wide, rest)
        else:
            level = hl.Var("thread")
            f.split(hl.Var.outermost(), hl.Var.outermost(), level, 1)
            f.split(hl.Var.outermost(), hl.Var.outermost(), hl.Var("block"), 1)
            f.gpu_blocks(hl.Var("block")).gpu_threads(level)
        self.levels[f.name()] = level
        return level

    def start(self, f: hl.Func, nest: Nest) -> None:
        self.vectorise(f, nest)

    def restrict(self, nest: Nest, r: Sequence[hl.RVar], write: Write) -> Write:
        """A guard that all of a sum's terms share skips the step, and may shorten the loop."""
        first = write.values[0]
        if first.op is not Op.SELECT or first.args[0].mask & MEMORY or nest.op is None:
            return write
        guard = first.args[0]
        if not all(
            v.op is Op.SELECT and v.args[::2] == (guard, identity(nest.op, v.type))
            for v in write.values
        ):
            return write
        translate = self.translator(nest, {rvar(d): v for d, v in enumerate(r)})
        self.last_domain.where(hl.strict_float(translate(guard)))  # `where` simplifies at once.
        return Write(write.index, tuple(v.args[1] for v in write.values))

    def update(self, f: hl.Func, nest: Nest, update: Update) -> None:
        has_atomics = all(value.type.bits <= self.atomic_bits for value in nest.values)
        if nest.kind is Kind.FOLD and has_atomics and any(v.op is Op.RVAR for v in nest.long):
            self.atomic_update(f, nest, update)
        else:
            super().update(f, nest, update)

    def atomic_update(self, f: hl.Func, nest: Nest, update: Update) -> None:
        """A thread for each point that is scattered.

        The indices and values are worked out in a Func of their own, outside the atomic update.
        Under `strict_float`, Halide 21 makes that update a loop of compare-and-swap for floats.
        """
        pure = [d for d in nest.order if all(w.index[d] is var(d) for w in update.writes)]
        loops = [*map(rvar, range(len(update.domain))), *map(var, pure)]
        r = self.domain(nest, (*update.domain, *(nest.box[d] for d in pure)), [len(update.writes)])
        steps = [hl.Var(f"step{d}") for d in range(len(r))]
        translate = self.translator(nest, dict(zip(loops, steps[1:], strict=True)))
        rows = ([*write.index, *write.values] for write in update.writes)
        work = hl.Func(f"{f.name()}_step")
        work[tuple(steps)] = tuple(
            pick(steps[0], list(map(translate, options))) for options in zip(*rows, strict=True)
        )
        found = [as_expr(work[tuple(r)][k]) for k in range(work.outputs())]
        index = [
            hl.clamp(i, *map(translate, ends)) for i, ends in zip(found, nest.box, strict=False)
        ]
        self.combine(f, self.place(nest, index), nest.op, found[len(index) :])
        work.compute_at(f, r[0]).store_in(hl.MemoryType.Register)
        for step in steps:
            work.bound_extent(step, 1)
        wide = [v for v, loop in zip(r[1:], loops, strict=True) if loop in nest.long]
        inside = [r[0], *(v for v, loop in zip(r[1:], loops, strict=True) if loop not in nest.long)]
        stage = f.update(f.num_update_definitions() - 1).atomic(True).unroll(r[0])
        self.launch(stage.reorder(*inside, *wide), inside, wide, ())

    def update_loops(self, stage: Any, nest: Nest, update: Update, r: Sequence[hl.RVar]) -> None:
        """A thread for each point of the pure dimensions, which runs through the domain."""
        pure = [d for d in nest.order if all(w.index[d] is var(d) for w in update.writes)]
        wide, rest = self.split_dims(nest, pure)
        stage.unroll(r[0])
        is_few = nest.kind is not Kind.FOLD or len(wide) < 2
        self.launch(stage, r, wide, rest, _SERIAL_BLOCK if is_few else _ROW_BLOCK)
