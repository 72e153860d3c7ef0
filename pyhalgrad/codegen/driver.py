"""A plan as C: the glue that works out sizes, holds buffers and calls the stages for each tile.

The driver is `int NAME(phg_call *)`; native/runtime.h describes its argument. Nothing that a user
wrote appears in it but as escaped bytes.
"""

from collections.abc import Callable, Iterable, Iterator

from ..ir.expr import TILED, TRUE, Expr
from ..ir.func import Box
from ..ir.types import Op
from ..ir.walk import postorder
from ..schedule.plan import Buffer, Code, Kernel, Level, Piece, Plan
from .c_values import SHIFT, c_type, formula, literal, type_code, wide_type

RELEASE_TAPE = 2  # the phase that frees what phase 0 kept

Symbols = Callable[[Code], str]  # names each piece of compiled code


def write_driver(plan: Plan, name: str, symbol: Symbols, large: bool = False) -> str:
    lines = ['#include "runtime.h"', SHIFT]
    for code in plan.all_code:
        outputs = (1 if n.layout is not None else len(n.values) for n in code.nests if n.is_stored)
        buffers = ["halide_buffer_t *"] * (len(code.inputs) + sum(outputs))
        types = ["void *", "float", *map(c_type, code.params), *buffers]
        lines.append(f"int {symbol(code)}({', '.join(types)});")
    lines += _Writer(plan, f"{name}_run", symbol, is_prelude=False).write()
    lines += [
        f"int {name}(phg_call *call) {{",
        f"  call->large = {int(large)};",
        f"  return {name}_run(call, NULL);",
        "}",
    ]
    return "\n".join(lines) + "\n"


def _array(items: Iterable[str]) -> str:
    return f"(int64_t[]){{{', '.join(items) or '0'}}}"


class _Writer:
    """Of a plan's function. Uniform values live in a frame that its tile functions share."""

    def __init__(self, plan: Plan, name: str, symbol: Symbols, is_prelude: bool) -> None:
        self.plan, self.name, self.symbol, self.is_prelude = plan, name, symbol, is_prelude
        self.names: dict[Expr, str] = {}
        self.fields: list[str] = []
        self.setup: list[str] = []
        self.slots = {buffer: i for i, buffer in enumerate(plan.buffers)}

    def value(self, root: Expr) -> str:
        for e in postorder([root], lambda e: () if e in self.names else e.args):
            if e.op is Op.CONST:
                self.names[e] = literal(e)
            elif e.op is Op.OPAQUE:
                self.names[e] = self.names[e.args[0]]
            elif e not in self.names:
                self.names[e] = f"f->v{len(self.fields)}"
                self.fields.append(f"{wide_type(e.type)} v{len(self.fields)};")
                self.setup.append(
                    f"  {self.names[e]} = {formula(e, [self.names[a] for a in e.args])};"
                )
        return self.names[root]

    def buffer(self, buffer: Buffer) -> str:
        return f"(f->b + {self.slots[buffer]})"

    def write(self) -> list[str]:
        plan, frame, before = self.plan, f"{self.name}_frame", []
        if plan.prelude:
            before = _Writer(plan.prelude, f"{self.name}_prelude", self.symbol, True).write()
        tiles = [
            line
            for i, kernel in enumerate(plan.kernels)
            for line in _TileWriter(self, kernel).write(f"{self.name}_{i}", frame)
        ]
        checks = []
        first = len(plan.all_requirements) - len(plan.requirements)
        for i, (condition, _, values, _) in enumerate(plan.requirements, first + 1):
            noted = "".join(f"call->values[{j}] = {self.value(v)}; " for j, v in enumerate(values))
            checks.append(f"  if (!{self.value(condition)}) {{ {noted}status = {i}; goto done; }}")
        phases = [list(self.phase(phase)) for phase in (0, 1)]
        count, fields = len(plan.buffers), " ".join(self.fields)
        return [
            *before,
            f"typedef struct {{ phg_buffer b[{count + 1}]; bool is_whole; {fields} }} {frame};",
            *tiles,
            f"static int {self.name}(phg_call *call, uint64_t *scalars) {{",
            "  int status = 0;",
            f"  if (call->phase == {RELEASE_TAPE}) {{",
            f"    for (int i = 0; i < {len(plan.kept)}; i++) phg_forget(call, call->tape[i]);",
            "    return 0;",
            "  }",
            *(self.prelude(plan.prelude) if plan.prelude else []),
            f"  {frame} *f = phg_take(sizeof *f);",
            "  if (!f) return PHG_NO_MEMORY;",
            f"  for (int i = 0; i < {count}; i++) f->b[i].block = NULL;",
            *self.setup,
            *checks,
            "  if (call->phase == 0) {",
            *phases[0],
            "  } else {",
            *phases[1],
            "  }",
            "done:",
            f"  for (int i = 0; i < {count}; i++) phg_release(call, &f->b[i]);",
            "  phg_give_back(f);",
            "  return status;",
            "}",
        ]

    def prelude(self, prelude: Plan) -> Iterator[str]:
        """A pullback finds the prelude's results on the tape, after the kept buffers."""
        yield f"  uint64_t computed[{len(prelude.results)}];"
        run = f"{self.name}_prelude(call, computed)"
        yield f"  if (!call->phase && (status = {run})) return status;"
        if self.plan.has_pullback:
            on_tape = f"call->tape + {len(self.plan.kept)}"
            yield f"  if (call->phase) memcpy(computed, {on_tape}, sizeof computed);"
            yield f"  else memcpy({on_tape}, computed, sizeof computed);"

    def phase(self, phase: int) -> Iterator[str]:
        kernels = [(i, k, k.buffers) for i, k in enumerate(self.plan.kernels) if k.phase == phase]
        last = {buffer: i for i, _, buffers in kernels for buffer in buffers}
        opened: set[Buffer] = set()
        for i, kernel, buffers in kernels:
            tiles = " * ".join(map(self.value, kernel.counts)) or "1"
            new = [buffer for buffer in buffers if buffer not in opened]
            opened.update(new)
            for buffer in new:
                yield _attempt(self.open(buffer, kernel, tiles))
                if buffer in self.plan.kept and phase == 0:
                    block = f"{self.buffer(buffer)}->block"
                    yield f"    {self.kept(buffer)} = {block}; {block} = NULL;"
            yield from self.run(i, kernel, tiles, [b for b in new if b.level is Level.PATCHES])
            for buffer in (b for b in buffers if last[b] == i):
                if buffer.level is Level.RESULT:
                    yield _attempt(f"phg_deliver(call, {self.buffer(buffer)})")
                yield f"    phg_release(call, {self.buffer(buffer)});"

    def run(self, number: int, kernel: Kernel, tiles: str, patches: list[Buffer]) -> Iterator[str]:
        """A kernel that scatters tries a patch for each tile, unless whole copies are as good."""
        tasks = "0" if kernel.tasks is None else self.value(kernel.tasks)
        if kernel.copies is not None:
            copies = self.value(kernel.copies)
            fewer = copies if kernel.tasks is None else f"phg_min({copies}, {tasks})"
            tasks = f"f->is_whole ? {fewer} : {tasks}"
            yield f"    f->is_whole = {copies} >= phg_min({tiles}, PHG_ENOUGH_COPIES);"
            yield f"  again_{number}:"
        for buffer, start in kernel.fills:
            first = f"&({c_type(buffer.type)}){{{self.value(start)}}}"
            yield f"    phg_fill({self.buffer(buffer)}, {first});"
        yield from (f"    phg_clear_patches({self.buffer(buffer)});" for buffer in patches)
        position = len(self.plan.all_kernels) - len(self.plan.kernels) + number
        arguments = f"{self.name}_{number}, f, {tiles}, {tasks}, {self.value(kernel.work)}"
        yield f"    status = phg_run(call, {position}, {arguments});"
        if patches:
            yield f"    if (status == PHG_SPREAD) {{ f->is_whole = true; goto again_{number}; }}"
        yield "    if (status) goto done;"
        yield from (f"    phg_index_patches({self.buffer(buffer)});" for buffer in patches)

    def kept(self, buffer: Buffer) -> str:
        return f"call->tape[{self.plan.kept.index(buffer)}]"

    def open(self, buffer: Buffer, kernel: Kernel, tiles: str) -> str:
        box = _array(self.value(end) for ends in buffer.box for end in ends)
        shape = f"call, {self.buffer(buffer)}, {type_code(buffer.type)}, {len(buffer.box)}, {box}"
        if buffer.level is Level.PATCHES:
            assert kernel.copies is not None
            return f"phg_open_patches({shape}, {tiles}, {self.value(kernel.copies)})"
        if buffer.level is Level.MEMORY:
            is_there = kernel.phase and buffer in self.plan.kept
            return f"phg_allocate({shape}, {self.kept(buffer) if is_there else 'NULL'})"
        data, role = f"call->args[{buffer.argument}]", "PHG_INPUT"
        if buffer.level is Level.RESULT and self.is_prelude:
            position = buffer.argument - min(result.argument for result in self.plan.results)
            data, role = f"&scalars[{position}]", "PHG_HOST_OUTPUT"
        elif buffer.level is Level.RESULT:
            role = "PHG_OUTPUT"
        return f"phg_borrow({shape}, {_array(map(self.value, buffer.extents))}, {data}, {role})"


def _attempt(call: str) -> str:
    return f"    if ((status = {call})) goto done;"


class _TileWriter:
    """Of the function that runs one tile of a kernel."""

    def __init__(self, outer: _Writer, kernel: Kernel) -> None:
        self.outer, self.kernel = outer, kernel
        self.names: dict[Expr, str] = {}
        self.lines: list[str] = []
        self.opened: set[Buffer] = set()

    def value(self, root: Expr) -> str:
        names = self.names
        for e in postorder([root], lambda e: e.args if e.mask & TILED and e not in names else ()):
            if e in names:
                continue
            if not e.mask & TILED:
                names[e] = self.outer.value(e)
            elif e.op is Op.OPAQUE:
                names[e] = names[e.args[0]]
            else:
                text, name = formula(e, [names[arg] for arg in e.args]), f"t{len(self.lines)}"
                self.lines.append(f"  {wide_type(e.type)} {name} = {text};")
                names[e] = name
        return names[root]

    def box(self, box: Box) -> str:
        return _array(self.value(end) for ends in box for end in ends)

    def write(self, name: str, frame: str) -> list[str]:
        stages, lines = self.kernel.stages, self.lines
        most = max(len(piece.outputs) for stage in stages for piece in stage.pieces)
        lines += [
            f"static int {name}(",
            "    void *context, void *frame, int64_t tile, int64_t task, bool is_last) {",
            f"  {frame} *f = frame;",
            f"  PHG_VIEW(PHG_MAX_RANK) parts[{most}], patch;",
            f"  int64_t at[{len(self.kernel.counts) + 1}], overlap[2 * PHG_MAX_RANK];",
        ]
        if self.kernel.copies is not None:
            lines.append("  int64_t slot = f->is_whole ? task : tile;")
        for axis, count in enumerate(map(self.value, self.kernel.counts)):
            lines.append(f"  at[{axis}] = tile % {count}; tile /= {count};")
        last = {buffer: i for i, stage in enumerate(stages) for buffer in stage.buffers}
        for i, stage in enumerate(stages):
            for piece in stage.pieces:
                self.piece(piece)
            for buffer in (b for b in dict.fromkeys(stage.buffers) if last[b] == i):
                if buffer.level is Level.TILE:
                    lines.append(f"  halide_free(context, s{buffer.number}.raw.host);")
                elif buffer.patches is not None:
                    close = f"phg_close_window(context, {self.outer.buffer(buffer.patches)}, slot)"
                    lines.append(f"  if (!f->is_whole || is_last) {close};")
            lines.append(f"  phg_end_stage(context, {i});")
        return [*lines, "  return 0;", "}"]

    def raw(self, buffer: Buffer) -> str:
        """Its descriptor. A tile's own storage is taken when it is first named."""
        if buffer.level is not Level.TILE and buffer.level is not Level.WINDOW:
            return f"&{self.outer.buffer(buffer)}->raw"
        raw, rank = f"&s{buffer.number}.raw", len(buffer.box)
        if buffer not in self.opened:
            self.opened.add(buffer)
            shape = f"context, {raw}, {type_code(buffer.type)}, {rank}, {self.box(buffer.box)}"
            if buffer.patches is not None:
                store = self.outer.buffer(buffer.patches)
                call = f"phg_open_window({shape}, {store}, slot, {self.box(buffer.patch)})"
            else:
                row = "0" if buffer.row is None else self.value(buffer.row)
                call = f"phg_take_storage({shape}, {int(bool(buffer.pack))}, {row})"
            self.lines.append(f"  PHG_VIEW({rank}) s{buffer.number}; {call};")
        return raw

    def piece(self, piece: Piece) -> None:
        wholes = [self.raw(buffer) for buffer, _ in piece.outputs]
        boxes = [self.box(box) for _, box in piece.outputs]
        inputs = list(map(self.raw, (*piece.inputs, *piece.fetched)))
        test = "" if piece.condition is TRUE else f"if ({self.value(piece.condition)}) "
        outside = None
        if piece.inputs and piece.inputs[0].level is Level.PATCHES:
            patches = self.outer.buffer(piece.inputs[0])
            step = f"phg_next_patch(&patch.raw, {patches}, i, {boxes[0]}, overlap)"
            self.lines.append(f"  {test}for (int64_t i = 0; (i = {step});) {{")
            test, inputs, boxes, outside = "", ["&patch.raw"], ["overlap"], dict(self.names)
        outputs = [
            f"phg_patch(&patch.raw, {self.outer.buffer(buffer)}, slot)"
            if buffer.level is Level.PATCHES
            else f"phg_crop(&parts[{i}].raw, {whole}, {box})"
            for i, ((buffer, _), whole, box) in enumerate(
                zip(piece.outputs, wholes, boxes, strict=True)
            )
        ]
        args = ", ".join(["context", "-0.0f", *map(self.value, piece.params), *inputs, *outputs])
        self.lines.append(f"  {test}if ({self.outer.symbol(piece.code)}({args})) return 1;")
        if outside is not None:  # The loop's variables end with it.
            self.names = outside
            self.lines.append("  }")
