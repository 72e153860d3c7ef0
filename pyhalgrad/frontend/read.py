"""Read a serialised Halide pipeline into the IR. Its schedule is ignored."""

import math
import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ..ir.expr import FALSE, STATE, TRUE, ZERO, Expr, const, literal, rvar, var, variables
from ..ir.func import Blank, Func, Kind, Write, array, define, extent, make, state
from ..ir.indexing import unwrapped
from ..ir.integers import wrapped
from ..ir.program import MOST_VALUES, Requirement
from ..ir.simplify import all_of, apply, cast, eq, reinterpret, select
from ..ir.types import BOOL, Op
from ..ir.updates import guard_indices
from ..ir.walk import at
from .flat import Record
from .intrinsics import INTRINSICS, OPERATORS
from .undefined import defined_part, has_undef, undef

# Reading a node asks for the nodes under it by yielding their readers, so nothing recurses.
Reading = Generator[Any, Any, Any]
_IMAGE, _HALIDE = 0, 4
_INLINE = re.compile(r"(sum|product|maximum|minimum|argmax|argmin)(\$\d+)*")
T = TypeVar("T")
_FIELD = re.compile(r"(.+)\.(min|extent|stride)\.(\d+)")

# What Halide calls the Funcs that `hl.sum` and the like make.
_INLINE_REDUCTIONS = {"sum", "product", "maximum", "minimum", "argmax", "argmin"}


@dataclass
class Pipeline:
    output_names: list[str]
    outputs: list[list[Func]] = field(default_factory=list)  # each output's components
    constants: dict[Func, np.ndarray] = field(default_factory=dict)
    requirements: list[Requirement] = field(default_factory=list)
    fixed_extents: dict[tuple[str, int], int] = field(default_factory=dict)
    messages: list[tuple[str, ...]] = field(default_factory=list)  # of each REQUIRE, in parts


def read(data: bytes, inputs: Mapping[str, Func], extents: Sequence[Sequence[Expr]]) -> Pipeline:
    """`inputs` stand for the parameters of those names; `extents` are those of the outputs."""
    return _Reader(Record.root(data), inputs, extents).run()


def _finish(reading: Reading) -> Any:
    stack, result = [reading], None
    while stack:
        try:
            stack.append(stack[-1].send(result))
            result = None
        except StopIteration as stop:
            stack.pop()
            result = stop.value
    return result


def _plain_name(name: str) -> str:
    return re.sub(r"\$\d+", "", name)


def _compacted(extents: Sequence[int], strides: Sequence[int]) -> list[int]:
    """The strides of a Buffer's serialised data, which `Buffer::copy` has made dense.

    It orders the dimensions by their old strides, with these swaps, which are not quite a sort.
    """
    order = list(range(len(extents)))
    for last in reversed(range(len(order))):
        for j in range(last, 0, -1):
            if strides[order[j - 1]] > strides[order[j]]:
                order[j - 1], order[j] = order[j], order[j - 1]
    return [math.prod(extents[e] for e in order[: order.index(d)]) for d in range(len(order))]


@dataclass
class _Scope:
    func: str = ""
    names: dict[str, Expr] = field(default_factory=dict)
    condition: Expr = TRUE  # under which an update happens


class _Reader:
    def __init__(
        self, root: Record, inputs: Mapping[str, Func], extents: Sequence[Sequence[Expr]]
    ) -> None:
        self.root, self.inputs = root, inputs
        self.records = {f.text("name"): f for f in root.records("funcs", "Func")}
        self.buffers = {b.text("name"): b for b in root.records("buffers", "Buffer")}
        self.output_names = root.texts("output_names")
        self.result = Pipeline(self.output_names)
        self.extents = dict(zip(self.output_names, extents, strict=True))
        self.extents |= {name: [extent(ends) for ends in f.domain] for name, f in inputs.items()}
        self.funcs: dict[str, list[Func]] = {}
        self.orders: dict[str, list[int]] = {}
        self.origins: dict[tuple[str, int], Expr] = {}  # of the arrays, where that is not 0
        # The values of each Func that may be undef, and that its readers therefore inline.
        self.partial: dict[str, list[Expr]] = {}

    def run(self) -> Pipeline:
        checks = self.root.records("requirements", "Assert", shift=1)
        for _ in checks:  # One origin may be declared in terms of another.
            for check in checks:
                self._note_bounds(check.expr("condition"))
        for name in self.output_names:
            parts = _finish(self._func(name))
            index = [var(d) + self.origins.get((name, d), 0) for d in range(parts[0].rank)]
            is_moved = index != list(variables(len(index)))
            moved = [define(f.name, f.rank, f[index]) for f in parts]
            self.result.outputs.append(moved if is_moved else parts)
        self.result.requirements += (_finish(self._requirement(check)) for check in checks)
        return self.result

    def _declared(self, condition: Record) -> tuple[str, str, int] | None:
        """The array, the field and the dimension, if `condition` is like `a.min.0 == ...`."""
        is_named = condition.kind == "EQ" and condition.expr(0).kind == "Variable"
        match = _FIELD.fullmatch(condition.expr(0).text("name")) if is_named else None
        return match and (self._array(match[1]), match[2], int(match[3]))

    def _note_bounds(self, condition: Record) -> None:
        if declared := self._declared(condition):
            name, what, d = declared
            value = _finish(self._expr(condition.expr(2), _Scope()))
            if what == "min":
                self.origins[name, d] = value
            elif what == "extent" and value.op is Op.CONST:
                self.result.fixed_extents[name, d] = value.attr

    def _requirement(self, check: Record) -> Reading:
        record = check.expr("condition")
        condition = yield self._expr(record, _Scope())
        if declared := self._declared(record):
            name, what, d = declared
            sides = yield self._all([record.expr(2), record.expr(0)], _Scope())
            head = f"'{_plain_name(name)}' is declared to have the {what} "
            parts = (head, f" in its dimension {d}, but it has ", "")
            return Requirement(condition, parts, tuple(sides))
        head = f"the requirement {condition!r:.200} does not hold"
        return Requirement(condition, *(yield self._message(head, check.expr("message"), _Scope())))

    def _require(self, records: Sequence[Record], scope: _Scope) -> Reading:
        condition, value = yield self._all(records[:2], scope)
        head = f"the hl.require in '{_plain_name(scope.func)}' does not hold"
        parts, values = yield self._message(head, records[2], scope, skipped=1)
        if any(e.mask & STATE for e in (condition, *values)):
            raise ValueError(
                f"'{_plain_name(scope.func)}' has an hl.require on its own earlier values. Put it "
                "in a Func that reads the finished ones."
            )
        self.result.messages.append(parts)
        number = const(len(self.result.messages) - 1)
        return apply(Op.REQUIRE, value, condition | ~scope.condition, number, *values)

    def _message(self, head: str, error: Record, scope: _Scope, skipped: int = 0) -> Reading:
        """The user's text after `head`, in parts, and the values that go between the parts."""
        listed = error.exprs("args")[1]
        pieces = listed.exprs("args")[skipped:] if listed.kind == "Call" else []
        parts, values = [""], list[Expr]()
        for piece in pieces:
            if piece.kind == "StringImm":
                parts[-1] += piece.text("value")
            elif len(values) < MOST_VALUES:
                parts.append("")
                values.append((yield self._expr(piece, scope)))
            else:
                parts[-1] += "..."
        parts[-1] = parts[-1].rstrip()
        parts[0] = f"{head}: {parts[0].lstrip()}" if values or parts[0].strip() else head
        return tuple(parts), tuple(values)

    def _ordered(self, name: str, args: list[T]) -> list[T]:
        return [args[d] for d in self.orders.get(name, range(len(args)))]

    def _func(self, name: str, reader: str = "") -> Reading:
        if name in self.funcs:
            return self.funcs[name]
        record, plain = self.records[name], _plain_name(name)
        if reader and plain in _INLINE_REDUCTIONS:
            plain = f"{_plain_name(reader)}_{plain}"
        if record.text("extern_name"):
            raise ValueError(f"'{plain}' is an extern stage; write it in Halide instead")
        args = self._ordered(name, record.texts("args"))
        rank, pure = len(args), {arg: var(d) for d, arg in enumerate(args)}
        values = yield self._all(
            record.record("init", "Definition").exprs("values"), _Scope(name, pure)
        )
        if not record.records("updates", "Definition") and any(map(has_undef, values)):
            self.partial[name] = values
        parts = [define(plain, rank, select(*defined_part(value), 0)) for value in values]
        if plain.endswith("_im") and unwrapped(parts[0]).is_input:  # an ImageParam's own wrapper
            parts = [unwrapped(parts[0])]
        for update in record.records("updates", "Definition"):
            loop = yield self._update(update, _Scope(name, dict(pure)), parts)
            parts = [define(plain, rank, loop.read(variables(rank), k)) for k in range(len(parts))]
        self.funcs[name] = parts
        return parts

    def _update(self, update: Record, scope: _Scope, before: list[Func]) -> Reading:
        domain = []
        schedule = update.record("schedule", "StageSchedule")
        for d, r in enumerate(schedule.records("rvars", "ReductionVariable")):
            low, count = yield self._all([r.expr("min"), r.expr("extent")], scope)
            domain.append((low, low + count - 1))
            scope.names[r.text("name")] = rvar(d)
        index = yield self._all(self._ordered(scope.func, update.exprs("args")), scope)
        condition = (
            (yield self._expr(update.expr("predicate"), scope)) if update.has("predicate") else TRUE
        )
        places = list(map(defined_part, index))
        scope.condition = condition = condition & all_of(test for test, _ in places)
        index = guard_indices(state(BOOL, [i for _, i in places]), condition, domain).args
        values = []
        for k, record in enumerate(update.exprs("values")):
            is_defined, value = defined_part((yield self._expr(record, scope)))
            kept = state(before[k].type, index, k)
            value = guard_indices(select(is_defined, value, kept), condition, domain)
            values.append(select(condition, value, kept))
        starts = [
            f.values[0] if f.values and f.values[0].op is Op.CONST else f.here for f in before
        ]
        types, write = [f.type for f in before], Write(index, tuple(values))
        return make(Kind.LOOP, before[0].name, len(index), types, starts, domain, [write])

    def _all(self, records: Sequence[Record], scope: _Scope) -> Reading:
        values = []
        for record in records:
            values.append((yield self._expr(record, scope)))
        return values

    def _expr(self, e: Record, scope: _Scope) -> Reading:
        kind = e.kind
        if kind in ("IntImm", "UIntImm", "FloatImm"):
            return literal(e.number("value", f"{kind[0].lower()}64"), e.type())
        if kind in OPERATORS:
            return wrapped(OPERATORS[kind](*(yield self._all([e.expr(0), e.expr(2)], scope))))
        if kind == "Select":
            return select(*(yield self._all([e.expr(0), e.expr(2), e.expr(4)], scope)))
        if kind == "Not":
            return ~(yield self._expr(e.expr(0), scope))
        if kind in ("Cast", "Reinterpret"):
            value = yield self._expr(e.expr("value"), scope)
            if e.type() == BOOL and value.type != BOOL:
                return ~eq(value, 0)
            return (cast if kind == "Cast" else reinterpret)(e.type(), value)
        if kind == "Let":
            name, outer = e.text("name"), scope.names.get(e.text("name"), FALSE)
            scope.names[name] = yield self._expr(e.expr("value"), scope)
            body = yield self._expr(e.expr("body"), scope)
            scope.names[name] = outer
            return body
        if kind == "Variable":
            return self._variable(e.text("name"), scope)
        if kind == "Call":
            return (yield self._call(e, scope))
        raise ValueError(f"'{_plain_name(scope.func)}' holds a {kind}, which is not supported")

    def _input(self, name: str) -> Func:
        if name not in self.inputs:
            raise ValueError(f"the pipeline uses the parameter '{name}', which is not in `inputs`")
        return self.inputs[name]

    def _variable(self, name: str, scope: _Scope) -> Expr:
        if name in scope.names:
            return scope.names[name]
        if not (match := _FIELD.fullmatch(name)):
            return self._input(name)[()]
        owner, what, d = match[1], match[2], int(match[3])
        if what == "stride":
            raise ValueError(
                f"'{_plain_name(scope.func)}' uses a stride of '{owner}', but an array may have "
                "any layout here. Work it out from the extents."
            )
        if owner in self.buffers and owner not in self.inputs:
            dimension = self.buffers[owner].records("dims", "BufferDimension")[d]
            return const(dimension.number(what, "i32"))
        owner = self._array(owner)
        return self.origins.get((owner, d), ZERO) if what == "min" else self.extents[owner][d]

    def _array(self, name: str) -> str:
        """The input or the output that a buffer is of. A Tuple's buffers are numbered."""
        name = name if name in self.extents else re.sub(r"\.\d+$", "", name)
        if name not in self.extents:
            self._input(name)
        return name

    def _call(self, e: Record, scope: _Scope) -> Reading:
        name, kind, records = e.text("name"), e.number("kind", "u8"), e.exprs("args")
        if kind != _HALIDE and name == "require":
            return (yield self._require(records, scope))
        if kind != _HALIDE and name == "return_second":
            return (yield self._expr(records[1], scope))
        if kind != _HALIDE and name == "memoize_expr":
            records = [r for r in records if r.kind != "StringImm"]
        args = yield self._all(records, scope)
        component = e.number("component", "i32")
        if kind == _HALIDE and _INLINE.fullmatch(name) and name not in self.output_names:
            # An inline reduction takes its variables in the order that it met them, which may
            # leave x outside y. The scheduler expects the reader's order.
            if name != scope.func and name not in self.funcs:
                self.orders[name] = sorted(range(len(args)), key=lambda d: args[d].mask)
            args = self._ordered(name, args)
        if kind == _HALIDE and name == scope.func:
            return state(e.type(), args, component)
        if kind == _HALIDE:
            f = (yield self._func(name, scope.func))[component]
            return at(self.partial[name][component], args) if name in self.partial else f[args]
        if kind == _IMAGE and e.text("image"):
            return self._buffer(e.text("image"), args)
        if kind == _IMAGE:
            index = [i - self.origins.get((name, d), 0) for d, i in enumerate(args)]
            return self._input(name)[index]
        if name == "undef":
            return undef(e.type())
        intrinsic = INTRINSICS.get(re.sub(r"_f(16|32|64)$", "", name))
        if intrinsic is None:
            raise ValueError(f"'{_plain_name(scope.func)}' calls {name}, which is not supported")
        return wrapped(intrinsic(e.type(), *args))

    def _buffer(self, name: str, index: Sequence[Expr]) -> Expr:
        """A concrete hl.Buffer becomes an input that the operator supplies itself."""
        record = self.buffers[name]
        dims = record.records("dims", "BufferDimension")
        mins, extents, strides = (
            [d.number(f, "i32") for d in dims] for f in ("min", "extent", "stride")
        )
        known = [f for f in self.result.constants if f.name == name]
        slot = Blank(("constant", len(self.result.constants)))
        f = known[0] if known else array(name, record.type(), [const(n) for n in extents], slot)
        if not known:
            steps = [stride * f.type.dtype.itemsize for stride in _compacted(extents, strides)][
                ::-1
            ]
            view = np.ndarray(extents[::-1], f.type.dtype, record.raw("data"), strides=steps)
            self.result.constants[f] = view.copy()
        return f[[i - low for i, low in zip(index, mins, strict=True)]]
