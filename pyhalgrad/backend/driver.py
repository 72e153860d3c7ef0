"""A plan as C: the glue that works out sizes, holds buffers and calls kernels for each tile.

The driver is `int NAME(phg_call *)`; native/runtime.h describes its argument. Nothing that a user
wrote appears in it but as escaped bytes.
"""

import math
from collections.abc import Callable, Iterable, Sequence

from ..ir.expr import TILED, Expr
from ..ir.func import Box, Kind
from ..ir.program import Requirement
from ..ir.types import BOOL, F32, I32, LIBRARY, Op, Type, whole_limits
from ..ir.walk import postorder
from ..schedule.plan import Buffer, Code, Plan, Step

RELEASE_TAPE = 2  # the phase that frees what phase 0 kept

_TEMPLATES = {
    Op.ADD: "{0} + {1}", Op.SUB: "{0} - {1}", Op.MUL: "{0} * {1}", Op.NEG: "-{0}",
    Op.LT: "{0} < {1}", Op.LE: "{0} <= {1}", Op.EQ: "{0} == {1}", Op.OPAQUE: "{0}",
    Op.WRAP: "(int32_t){0}", Op.ROUNDED: "{0}", Op.WIDEN: "{0}",
    Op.AND: "{0} & {1}", Op.OR: "{0} | {1}", Op.XOR: "{0} ^ {1}", Op.NOT: "~{0}",
    Op.DIV: "phg_div({0}, {1})", Op.MOD: "phg_mod({0}, {1})", Op.ABS: "{0} < 0 ? -{0} : {0}",
    Op.MIN: "{0} < {1} || {0} != {0} ? {0} : {1}", Op.MAX: "{1} < {0} || {0} != {0} ? {0} : {1}",
    Op.SELECT: "{0} ? {1} : {2}", Op.SCRUB: "{0} == 0 ? 0 : {1}",
    Op.IS_NAN: "isnan({0}) != 0", Op.IS_FINITE: "isfinite({0}) != 0",
    Op.SHIFT_LEFT: "PHG_SHIFT({0}, (double){1})", Op.SHIFT_RIGHT: "PHG_SHIFT({0}, -(double){1})",
    Op.POPCOUNT: "__builtin_popcountll({bits})",
    Op.COUNT_LEADING_ZEROS: "{0} ? __builtin_clzll({bits}) - 64 + {width} : {width}",
    Op.COUNT_TRAILING_ZEROS: "{0} ? __builtin_ctzll({bits}) : {width}",
}  # fmt: skip

# To the left, by any count.
_SHIFT = (
    "#define PHG_SHIFT(a, n) (n > 63 ? 0 : n >= 0 ? (uint64_t)(a) << (int)(n) "
    ": n < -63 ? ((a) + 0LL) >> 63 >> 1 : ((a) + 0LL) >> (int)-(n))"
)


def c_type(type: Type) -> str:
    if type.is_float:
        return {16: "_Float16", 32: "float", 64: "double"}[type.bits]
    return "bool" if type == BOOL else f"{'u' * (type.kind == 'u')}int{type.bits}_t"


def _wide(type: Type) -> str:
    """Sizes are worked out in 64 bits, so that one too large is seen rather than wrapped."""
    return "int64_t" if type == I32 else c_type(type)


def type_code(type: Type) -> int:
    return 257 if type == BOOL else "iuf".index(type.kind) * 256 + type.bits


def c_string(text: str) -> str:
    safe = (chr(b) if chr(b).isalnum() and b < 128 else f"\\{b:03o}" for b in text.encode())
    return '"' + "".join(safe) + '"'


def _literal(e: Expr) -> str:
    if not e.type.is_float:
        return f"({e.attr}{'ULL' if e.attr >= 1 << 63 else 'LL'})"
    if math.isfinite(e.attr):
        return f"(({c_type(e.type)}){e.attr.hex()})"
    return "NAN" if math.isnan(e.attr) else f"({'-' * (e.attr < 0)}INFINITY)"


def _formula(e: Expr, args: Sequence[str]) -> str:
    op = e.op
    if op is Op.SIZE:
        return f"call->sizes[{e.attr.slot}]"
    if op is Op.TILE:
        return "task" if e.attr < 0 else f"at[{e.attr}]"
    if op is Op.READ:
        assert e.func.kind is Kind.SCALAR, f"a size depends on an element of '{e.func.name}'"
        slot = e.func.attr
        place = f"&computed[{slot[1]}]" if isinstance(slot, tuple) else f"call->args[{slot}]"
        return f"*({c_type(e.type)} *){place}"
    if op is Op.CAST:
        if e.args[0].type.is_float and e.type.kind in "iu":
            through, low, high = whole_limits(e.args[0].type, e.type)
            return f"({c_type(through)})fmin(fmax({args[0]}, {low.hex()}), {high.hex()})"
        return f"({c_type(e.type)}){args[0]}"
    if op is Op.REINTERPRET:
        return f"((union {{ {c_type(e.args[0].type)} a; {c_type(e.type)} b; }}){{{args[0]}}}).b"
    if op in LIBRARY:
        return f"{'rint' if op is Op.ROUND else op}{'f' * (e.type == F32)}({', '.join(args)})"
    if e.type.is_float and op in (Op.DIV, Op.MOD):
        template = "{0} / {1}" if op is Op.DIV else "{0} - ({t})({1} * ({t})floor({0} / {1}))"
        return template.format(*args, t=c_type(e.type))
    if e.type == Type("u", 64) and op in (Op.DIV, Op.MOD):
        return f"{args[1]} ? {args[0]} {'/' if op is Op.DIV else '%'} {args[1]} : 0"
    if op is Op.NOT and e.type == BOOL:
        return f"!{args[0]}"
    return _TEMPLATES[op].format(*args, bits=f"(uint{e.type.bits}_t){args[0]}", width=e.type.bits)


def all_requirements(plan: Plan) -> list[Requirement]:
    """In the order that the driver numbers them."""
    return (all_requirements(plan.prelude) if plan.prelude else []) + plan.requirements


def all_steps(plan: Plan) -> list[Step]:
    return (all_steps(plan.prelude) if plan.prelude else []) + plan.steps


def write_driver(plan: Plan, name: str, symbol: Callable[[Code], str], large: bool = False) -> str:
    """`symbol` names each kernel's compiled function."""
    lines = ['#include "runtime.h"', _SHIFT]
    for code in dict.fromkeys(step.code for step in all_steps(plan)):
        buffers = len(code.inputs) + sum(
            1 if n.layout is not None else len(n.values) for n in code.nests if n.is_sink
        )
        types = ["void *", "float", *map(c_type, code.params), *["halide_buffer_t *"] * buffers]
        lines.append(f"int {symbol(code)}({', '.join(types)});")
    lines += _Writer(plan, f"{name}_run", symbol).write()
    lines += [
        f"int {name}(phg_call *call) {{",
        f"  call->large = {int(large)};",
        f"  return {name}_run(call, NULL);",
        "}",
    ]
    return "\n".join(lines) + "\n"


class _Writer:
    """Uniform values live in a frame that the tile functions share."""

    def __init__(self, plan: Plan, name: str, symbol: Callable[[Code], str]) -> None:
        self.plan, self.name, self.symbol = plan, name, symbol
        self.names: dict[Expr, str] = {}
        self.fields: list[str] = []
        self.setup: list[str] = []
        self.numbers = {buffer: i for i, buffer in enumerate(plan.buffers)}

    def value(
        self, root: Expr, tile: dict[Expr, str] | None = None, lines: list[str] | None = None
    ) -> str:
        local = {} if tile is None else tile
        for e in postorder([root], lambda e: () if e in self.names or e in local else e.args):
            if e.op is Op.CONST:
                self.names[e] = _literal(e)
            elif e not in self.names and e not in local:
                formula = _formula(e, [local.get(arg) or self.names[arg] for arg in e.args])
                if e.mask & TILED and lines is not None:
                    local[e] = f"t{len(local)}"
                    lines.append(f"  {_wide(e.type)} {local[e]} = {formula};")
                else:
                    self.names[e] = f"f->v{len(self.fields)}"
                    self.fields.append(f"{_wide(e.type)} v{len(self.fields)};")
                    self.setup.append(f"  {self.names[e]} = {formula};")
        return local.get(root) or self.names[root]

    def box(self, box: Box, value: Callable[[Expr], str] | None = None) -> str:
        return _array((value or self.value)(end) for ends in box for end in ends)

    def buffer(self, buffer: Buffer) -> str:
        return f"&f->b[{self.numbers[buffer]}]"

    def write(self) -> list[str]:
        plan, frame = self.plan, f"{self.name}_frame"
        before = (
            _Writer(plan.prelude, f"{self.name}_prelude", self.symbol).write()
            if plan.prelude
            else []
        )
        tiles = [line for i, step in enumerate(plan.steps) for line in self.tile(i, step, frame)]
        checks = []
        first = len(all_requirements(plan)) - len(plan.requirements)
        for i, (condition, _, values, _) in enumerate(plan.requirements, first + 1):
            noted = "".join(f"call->values[{j}] = {self.value(v)}; " for j, v in enumerate(values))
            checks.append(f"  if (!{self.value(condition)}) {{ {noted}status = {i}; goto done; }}")
        phases = [self.phase(phase) for phase in (0, 1)]
        kept = sum(buffer.is_kept for buffer in plan.buffers)
        count = len(plan.buffers)
        return [
            *before,
            f"typedef struct {{ phg_buffer b[{count + 1}]; {' '.join(self.fields)} }} {frame};",
            *tiles,
            f"static int {self.name}(phg_call *call, uint64_t *scalars) {{",
            "  int status = 0;",
            f"  if (call->phase == {RELEASE_TAPE}) {{",
            f"    for (int i = 0; i < {kept}; i++) phg_forget(call, call->tape[i]);",
            "    return 0;",
            "  }",
            *(self.prelude(kept) if plan.prelude else []),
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

    def prelude(self, kept: int) -> list[str]:
        """A pullback finds the prelude's results on the tape, after the `kept` buffers."""
        lines = [
            f"  uint64_t computed[{len(self.plan.computed)}];",
            f"  if (!call->phase && (status = {self.name}_prelude(call, computed))) return status;",
        ]
        if self.plan.has_pullback:
            lines.append(
                f"  if (call->phase) memcpy(computed, call->tape + {kept}, sizeof computed);"
            )
            lines.append(f"  else memcpy(call->tape + {kept}, computed, sizeof computed);")
        return lines

    def phase(self, phase: int) -> list[str]:
        steps = [(i, step) for i, step in enumerate(self.plan.steps) if step.phase == phase]
        uses = {i: dict.fromkeys([*s.inputs, *(b for b, _ in s.outputs)]) for i, s in steps}
        last = {buffer: i for i, buffers in uses.items() for buffer in buffers}
        lines, opened = [], set()

        def attempt(call: str) -> None:
            lines.append(f"    if ((status = {call})) goto done;")

        for i, step in steps:
            for buffer in (b for b in uses[i] if b not in opened):
                opened.add(buffer)
                attempt(self.open(buffer, phase))
                if buffer.is_kept and phase == 0:
                    block = f"({self.buffer(buffer)})->block"
                    lines.append(f"    {self.kept(buffer)} = {block}; {block} = NULL;")
            tiles = " * ".join(map(self.value, step.counts)) or "1"
            tasks = "0" if step.tasks is None else self.value(step.tasks)
            attempt(f"phg_run(call, {self.name}_{i}, f, {tiles}, {tasks}, {self.value(step.work)})")
            for buffer in (b for b in uses[i] if last[b] == i):
                if buffer.is_output:
                    attempt(f"phg_deliver(call, {self.buffer(buffer)})")
                lines.append(f"    phg_release(call, {self.buffer(buffer)});")
        return lines

    def kept(self, buffer: Buffer) -> str:
        return f"call->tape[{[b for b in self.plan.buffers if b.is_kept].index(buffer)}]"

    def open(self, buffer: Buffer, phase: int) -> str:
        described = [
            self.buffer(buffer),
            type_code(buffer.type),
            len(buffer.box),
            self.box(buffer.box),
        ]
        shape = ", ".join(map(str, ["call", *described]))
        if buffer.argument is None:
            kept = self.kept(buffer) if buffer.is_kept and phase else "NULL"
            return f"phg_allocate({shape}, {kept})"
        data, role = (
            f"call->args[{buffer.argument}]",
            "PHG_OUTPUT" if buffer.is_output else "PHG_INPUT",
        )
        if buffer.is_output and self.name.endswith("_prelude"):
            position = buffer.argument - min(
                b.argument or 0 for b in self.plan.buffers if b.is_output
            )
            data, role = f"&scalars[{position}]", "PHG_HOST_OUTPUT"
        return f"phg_borrow({shape}, {_array(map(self.value, buffer.extents))}, {data}, {role})"

    def tile(self, number: int, step: Step, frame: str) -> list[str]:
        lines = [
            f"static int {self.name}_{number}"
            "(void *context, void *frame, int64_t tile, int64_t task) {",
            f"  {frame} *f = frame;",
        ]
        for buffer, start in step.fills:
            first = f"&({c_type(buffer.type)}){{{self.value(start)}}}"
            lines.append(f"  if (tile < 0) phg_fill({self.buffer(buffer)}, task, {first});")
        lines += ["  if (tile < 0) return 0;", f"  int64_t at[{len(step.counts) + 1}];"]
        for axis, count in enumerate(map(self.value, step.counts)):
            lines.append(f"  at[{axis}] = tile % {count}; tile /= {count};")
        local: dict[Expr, str] = {}

        def value(e: Expr) -> str:
            return self.value(e, local, lines)

        args = ["context", "-0.0f", *map(value, step.params)]
        args += [f"&({self.buffer(buffer)})->raw" for buffer in step.inputs]
        args += [
            f"phg_crop(&parts[{i}], {self.buffer(buffer)}, {self.box(box, value)})"
            for i, (buffer, box) in enumerate(step.outputs)
        ]
        lines.append(f"  phg_buffer parts[{len(step.outputs)}];")
        return [*lines, f"  return {self.symbol(step.code)}({', '.join(args)});", "}"]


def _array(items: Iterable[str]) -> str:
    return f"(int64_t[]){{{', '.join(items) or '0'}}}"
