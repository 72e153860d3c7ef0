"""Read a serialised Halide pipeline into the IR. Its schedule is ignored."""

import re
from collections.abc import Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from ..ir.expr import FALSE, TRUE, ZERO, Expr, const, literal, rvar, var, variables
from ..ir.func import Func, Kind, Write, array, define, extent, make, state
from ..ir.indexing import unwrapped
from ..ir.integers import wrapped
from ..ir.program import Requirement
from ..ir.simplify import cast, eq, reinterpret, select
from ..ir.types import BOOL, Op
from ..ir.updates import guard_indices
from .flat import Record
from .intrinsics import INTRINSICS, OPERATORS

# Reading a node asks for the nodes under it by yielding their readers, so nothing recurses.
Reading = Generator[Any, Any, Any]
_IMAGE, _HALIDE = 0, 4
_INLINE = re.compile(r"(sum|product|maximum|minimum|argmax|argmin)(\$\d+)*")
T = TypeVar("T")
_FIELD = re.compile(r"(.+)\.(min|extent)\.(\d+)")


@dataclass
class Pipeline:
    outputs: list[list[Func]] = field(default_factory=list)  # each output's components
    constants: dict[Func, np.ndarray] = field(default_factory=dict)
    requirements: list[Requirement] = field(default_factory=list)
    fixed_extents: dict[tuple[str, int], int] = field(default_factory=dict)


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


@dataclass
class _Scope:
    func: str = ""
    names: dict[str, Expr] = field(default_factory=dict)
    undefined: Expr | None = None


class _Reader:
    def __init__(
        self, root: Record, inputs: Mapping[str, Func], extents: Sequence[Sequence[Expr]]
    ) -> None:
        self.root, self.inputs, self.result = root, inputs, Pipeline()
        self.records = {f.text("name"): f for f in root.records("funcs", "Func")}
        self.buffers = {b.text("name"): b for b in root.records("buffers", "Buffer")}
        self.output_names = root.texts("output_names")
        self.extents = dict(zip(self.output_names, extents, strict=True))
        self.extents |= {name: [extent(ends) for ends in f.domain] for name, f in inputs.items()}
        self.funcs: dict[str, list[Func]] = {}
        self.orders: dict[str, list[int]] = {}

    def run(self) -> Pipeline:
        self.result.outputs = [_finish(self._func(name)) for name in self.output_names]
        for check in self.root.records("requirements", "Assert", shift=1):
            condition = _finish(self._expr(check.expr("condition"), _Scope()))
            self._require(condition, f"the requirement {condition!r:.200}")
        for parameter in self.root.records("parameters", "Parameter"):
            self._constraints(parameter)
        return self.result

    def _require(self, condition: Expr, what: str) -> None:
        if condition.is_uniform:
            self.result.requirements.append(Requirement(condition, (f"{what} does not hold",)))

    def _constraints(self, parameter: Record) -> None:
        name = parameter.text("name")
        for d, constraint in enumerate(parameter.records("constraints", "BufferConstraint")):
            if constraint.has("extent") and constraint.expr("extent").kind == "IntImm":
                self.result.fixed_extents[name, d] = constraint.expr("extent").number(
                    "value", "i64"
                )

    def _ordered(self, name: str, args: list[T]) -> list[T]:
        return [args[d] for d in self.orders.get(name, range(len(args)))]

    def _func(self, name: str) -> Reading:
        if name in self.funcs:
            return self.funcs[name]
        record, plain = self.records[name], _plain_name(name)
        if record.text("extern_name"):
            raise ValueError(f"'{plain}' is an extern stage; write it in Halide instead")
        args = self._ordered(name, record.texts("args"))
        rank, pure = len(args), {arg: var(d) for d, arg in enumerate(args)}
        values = yield self._all(
            record.record("init", "Definition").exprs("values"), _Scope(name, pure)
        )
        parts = [define(plain, rank, value) for value in values]
        if name.endswith("_im") and unwrapped(parts[0]).is_input:  # an ImageParam's own wrapper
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
        index = guard_indices(state(BOOL, index), condition, domain).args
        values = []
        for k, record in enumerate(update.exprs("values")):
            scope.undefined = kept = state(before[k].type, index, k)
            value = yield self._expr(record, scope)
            values.append(select(condition, guard_indices(value, condition, domain), kept))
        starts = [
            f.values[0] if f.values and f.values[0].op is Op.CONST else f.here for f in before
        ]
        types, write = [f.type for f in before], Write(index, tuple(values))
        return make(Kind.LOOP, _plain_name(scope.func), len(index), types, starts, domain, [write])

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
        if owner in self.buffers and owner not in self.inputs:
            dimension = self.buffers[owner].records("dims", "BufferDimension")[d]
            return const(dimension.number(what, "i32"))
        owner = re.sub(r"\.\d+$", "", owner)  # A Tuple's buffers are numbered.
        if owner not in self.extents:
            self._input(owner)
        return ZERO if what == "min" else self.extents[owner][d]

    def _call(self, e: Record, scope: _Scope) -> Reading:
        name, kind, records = e.text("name"), e.number("kind", "u8"), e.exprs("args")
        if kind != _HALIDE and name in ("require", "return_second"):
            if name == "require":
                condition = yield self._expr(records[0], scope)
                self._require(condition, f"the hl.require in '{_plain_name(scope.func)}'")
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
            return (yield self._func(name))[component][args]
        if kind == _IMAGE:
            return (
                self._buffer(e.text("image"), args) if e.text("image") else self._input(name)[args]
            )
        if name == "undef":
            return const(0, e.type()) if scope.undefined is None else scope.undefined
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
        slot = ("constant", len(self.result.constants))
        f = known[0] if known else array(name, record.type(), [const(n) for n in extents], slot)
        if not known:
            steps = [stride * f.type.dtype.itemsize for stride in reversed(strides)]
            view = np.ndarray(extents[::-1], f.type.dtype, record.raw("data"), strides=steps)
            self.result.constants[f] = view.copy()
        return f[[i - low for i, low in zip(index, mins, strict=True)]]
