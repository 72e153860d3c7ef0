"""The Halide objects of one piece of code, and its expressions in terms of them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import halide as hl

from ..frontend.constants import halide_type
from ..ir.expr import Expr, var
from ..ir.func import InRegisters, Operand, Range
from ..ir.indexing import is_affine
from ..ir.types import Op
from ..schedule.plan import Code, Nest
from .expressions import Translator, pick
from .idioms import element


class Scope:
    """Its scalar inputs are named p0, p1, ... and its buffers in0, in1, ..."""

    def __init__(self, code: Code) -> None:
        self.code = code
        self.params = [hl.Param(halide_type(t), f"p{i}") for i, t in enumerate(code.params)]
        self.inputs = [
            hl.ImageParam(halide_type(type), len(extents), f"in{i}")
            for i, (type, extents, *_) in enumerate(code.inputs)
        ]
        self.stages = [hl.Func(f"s{i}") for i in range(len(code.nests))]
        self.vars = [hl.Var(f"x{d}") for d in range(max(len(n.box) for n in code.nests))]
        self.outer, self.lane = hl.Var("outer"), hl.Var("lane")  # over vectors, and within one

    def place(self, nest: Nest, index: Sequence[Any] | None = None) -> tuple[Any, ...]:
        """An index in storage order; by default the pure variables."""
        return tuple((index or self.vars)[d] for d in nest.order)

    def host(self, f: hl.Func, nest: Nest) -> hl.Func:
        """The Func whose loop over vectors computes the nest `f`."""
        return f if nest.is_stored else self.stages[-1]

    def target(self, options: Sequence[Expr], step: Any, translate: Translator, ends: Range) -> Any:
        """Where an update's writes go. That is in no condition, so a promise can stay one."""
        places = [translate(i.args[0] if i.op is Op.PROMISE else i) for i in options]
        index = pick(step, places, True)
        is_seen = len(set(options)) == 1 and is_affine(options[0])
        return index if is_seen else hl.unsafe_promise_clamped(index, *map(translate, ends))

    def translator(
        self, nest: Nest, names: Mapping[Expr, Any] | None = None, own: Any = None
    ) -> Translator:
        def inside(index: Expr, ends: Iterable[Any]) -> hl.Expr:
            return hl.clamp(translate(index), *ends) if index.op is Op.INSIDE else translate(index)

        def within(index: Sequence[Expr], box: Sequence[Range]) -> list[hl.Expr]:
            return [inside(i, map(translate, ends)) for i, ends in zip(index, box, strict=True)]

        def read(e: Expr) -> hl.Expr:
            if e.op is Op.SELF:
                return element(
                    own[self.place(nest, within(e.args, nest.box))], len(nest.values), e.attr
                )
            origin = e.func.origin
            if isinstance(origin, Operand):
                buffer = self.inputs[origin.position]
                dims = map(buffer.dim, range(len(e.args)))
                return buffer[tuple(map(inside, e.args, ((d.min(), d.max()) for d in dims)))]
            assert isinstance(origin, InRegisters)
            source = self.code.nests[origin.nest]
            index = tuple(within(e.args, self.place(source, source.box)))
            return element(self.stages[origin.nest][index], len(source.values), origin.component)

        known = {var(d): v for d, v in enumerate(self.vars)} | dict(names or {})
        translate = Translator(known, self.params, read)
        translate.has_no_conditions = nest.vectors.channels > 0
        translate.has_masks = self.code.lanes == 16 and nest.vectors.width >= 16
        return translate
