"""The Halide objects of one kernel, and its expressions in terms of them."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import halide as hl

from ..ir.expr import Expr, var
from ..ir.func import Range
from ..ir.indexing import is_plain
from ..ir.types import Op
from ..schedule.plan import Code, Nest
from .constants import element, halide_type
from .expressions import Translator, pick


class Scope:
    """Its scalar inputs are named p0, p1, ... and its buffers in0, in1, ..."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.params = [hl.Param(halide_type(t), f"p{i}") for i, t in enumerate(code.params)]
        self.inputs = [
            hl.ImageParam(halide_type(type), len(extents), f"in{i}")
            for i, (type, extents, _) in enumerate(code.inputs)
        ]
        self.stages = [hl.Func(f"s{i}") for i in range(len(code.nests))]
        self.vars = [hl.Var(f"x{d}") for d in range(max(len(n.box) for n in code.nests))]
        self.outer, self.lane = hl.Var("outer"), hl.Var("lane")  # over vectors, and within one

    def place(self, nest: Nest, index: Sequence[Any] | None = None) -> tuple[Any, ...]:
        """An index in storage order; by default the pure variables."""
        return tuple((index or self.vars)[d] for d in nest.order)

    def host(self, f: hl.Func, nest: Nest) -> hl.Func:
        """The Func whose loop over vectors computes the stage `f`."""
        return f if nest.reader is None else self.stages[nest.reader]

    def target(self, options: Sequence[Expr], step: Any, translate: Translator, ends: Range) -> Any:
        """Where an update's writes go. That is in no condition, so a promise can stay one."""
        places = [translate(i.args[0] if i.op is Op.PROMISE else i) for i in options]
        index = pick(step, places, True)
        is_seen = len(set(options)) == 1 and is_plain(options[0])
        return index if is_seen else hl.unsafe_promise_clamped(index, *map(translate, ends))

    def translator(
        self, nest: Nest, names: Mapping[Expr, Any] | None = None, own: Any = None
    ) -> Translator:
        def inside(index: Expr, ends: Range) -> hl.Expr:
            return _bounded(translate, index, map(translate, ends))

        def read(e: Expr) -> hl.Expr:
            if e.op is Op.SELF:
                index = list(map(inside, e.args, nest.box))
                return element(own[self.place(nest, index)], len(nest.values), e.attr)
            kind, i, *k = e.func.attr
            if kind == "buffer":
                dims = map(self.inputs[i].dim, range(len(e.args)))
                ranges = ((dim.min(), dim.max()) for dim in dims)
                return self.inputs[i][tuple(map(partial(_bounded, translate), e.args, ranges))]
            source = self.code.nests[i]
            index = list(map(inside, e.args, self.place(source, source.box)))
            return element(self.stages[i][tuple(index)], len(source.values), k[0])

        known = {var(d): v for d, v in enumerate(self.vars)} | dict(names or {})
        translate = Translator(known, self.params, read, None if nest.lanes else nest.vector)
        translate.has_no_conditions = nest.lanes > 0
        return translate


def _bounded(translate: Translator, index: Expr, ends: Iterable[hl.Expr]) -> hl.Expr:
    """Tell Halide that an index stays in the box made for it, where it may not see so itself."""
    if index.op is Op.PROMISE or is_plain(index):
        return translate(index)
    if index.op is Op.SELECT and is_plain(index.args[2]):
        # Inside a boundary condition the index stays plain, so that loads there are dense.
        test, outside, inside = map(translate, index.args)
        return translate.apply(index, [test, hl.clamp(outside, *ends), inside])
    return hl.clamp(translate(index), *ends)
