"""The IR, run by NumPy one Func at a time: the unscheduled meaning of a program.

Inside `interpreted()` the whole public interface runs this way, and compiles nothing.
"""

import contextlib
import functools
import itertools
from unittest import mock

import numpy as np

from pyhalgrad.ir.bounds import demand
from pyhalgrad.ir.expr import rvar, var
from pyhalgrad.ir.func import Kind, box_of
from pyhalgrad.ir.program import without_annotations
from pyhalgrad.ir.semantics import compute
from pyhalgrad.ir.types import I32, I64, Op
from pyhalgrad.ir.verify import verify
from pyhalgrad.ir.walk import funcs, postorder, reads_in
from pyhalgrad.tracing.graph import Call
from pyhalgrad.tracing.lowering import Lowering

_COMBINE = {Op.ADD: np.add, Op.MIN: np.minimum, Op.MAX: np.maximum}
_BIT_COUNTS = {Op.POPCOUNT, Op.COUNT_LEADING_ZEROS, Op.COUNT_TRAILING_ZEROS}
_EXACT = {Op.ADD, Op.MUL, Op.DIV, Op.MIN, Op.MAX, Op.SELECT, Op.OPAQUE}


class Interpreter:
    """Each Func is held on the box that bounds analysis gives it, so a read outside is an error."""

    def __init__(self, program):
        self.program = program = program.transform(without_annotations())
        outputs = [(o.func, box_of(o.extents)) for o in program.outputs]
        verify(f for f, _ in outputs)
        conditions = [e for r in program.requirements for e in (r.condition, *r.values)]
        ends = [e for f in funcs(f for f, _ in outputs) for ends in f.domain for e in ends]
        reads = [e for e in postorder(conditions + ends, lambda e: e.args) if e.op is Op.READ]
        self.boxes = demand(outputs + [(e.func, tuple((i, i) for i in e.args)) for e in reads])

    def __call__(self, inputs, sizes):
        run = _Run(self.boxes, inputs, sizes)
        for condition, parts, values, _ in self.program.requirements:
            if not run.value(condition):
                shown = [f"{float(run.value(v)):.10g}" for v in values]
                raise ValueError("".join(itertools.chain(*zip(parts, [*shown, ""], strict=False))))
        for f in funcs(output.func for output in self.program.outputs):
            run.held(f)
        results = []
        for f, extents, *_ in self.program.outputs:
            grid = _grid([(0, int(run.value(n)) - 1) for n in extents])
            results.append(np.array(run.held(f).read(0, grid), f.type.dtype).T.copy())
        return results


def _grid(box):
    return np.ix_(*(np.arange(low, high + 1, dtype=np.int32) for low, high in box))


def _shape(box):
    return [max(high - low + 1, 0) for low, high in box]


class _Held:
    def __init__(self, name, box, parts):
        self.name, self.box, self.parts = name, box, parts

    def place(self, index):
        for i, (low, high) in zip(index, self.box, strict=True):
            assert not i.size or low <= i.min() <= i.max() <= high, f"outside '{self.name}'"
        return tuple(i - low for i, (low, _) in zip(index, self.box, strict=True))

    def read(self, component, index):
        return self.parts[component][self.place(index)]


class _Run:
    def __init__(self, boxes, inputs, sizes):
        self.boxes, self.inputs, self.sizes = boxes, inputs, sizes
        self.funcs, self.uniform = {}, {}

    def value(self, root, known=None, own=None):
        known, uniform = {} if known is None else known, self.uniform
        for e in postorder([root], lambda e: () if e in known or e in uniform else e.args):
            if e not in known and e not in uniform:
                args = [known[a] if a in known else uniform[a] for a in e.args]
                (uniform if e.is_uniform else known)[e] = self._node(e, args, own)
        return known[root] if root in known else uniform[root]

    def _node(self, e, args, own):
        if e.op is Op.CONST:
            return np.asarray(e.attr).astype(np.int64 if e.type == I32 else e.type.dtype)
        if e.op is Op.REINTERPRET or e.op in _BIT_COUNTS:
            args = [np.asarray(args[0]).astype(e.args[0].type.dtype)]
        if e.op is Op.SIZE:
            return np.int64(self.sizes[e.attr.slot])
        if e.op is Op.READ:
            return self.held(e.func).read(e.attr[1], args)
        if e.op is Op.SELF:
            return own.read(e.attr, args)
        is_exact = e.type == I32 and e.op in _EXACT  # Only WRAP wraps.
        return compute(e.op, I64 if is_exact else e.type, *args)

    def _box(self, box):
        """An element that bounds a box may lie in that box, so it is worked out by itself."""
        for e in postorder(itertools.chain(*box), lambda e: () if e in self.uniform else e.args):
            if e.op is Op.READ and e not in self.uniform and e.args:
                alone = demand(
                    [(read.func, tuple((i, i) for i in read.args)) for read in reads_in([e])]
                )
                self.uniform[e] = _Run(alone, self.inputs, self.sizes).value(e)
        return [(int(self.value(low)), int(self.value(high))) for low, high in box]

    def held(self, f):
        if f not in self.funcs:
            self.funcs[f] = self._input(f) if f.is_input else self._computed(f)
        return self.funcs[f]

    def _input(self, f):
        """What lies outside an array is NaN, so no result can depend on it unnoticed."""
        data = np.asarray(self.inputs[f.origin.position], f.type.dtype).T
        needed = zip(self._box(self.boxes.get(f, f.domain)), data.shape, strict=True)
        box = [(min(low, 0), max(high, n - 1)) for (low, high), n in needed]
        held = _Held(
            f.name, box, [np.full(_shape(box), np.nan if f.type.is_float else 0, data.dtype)]
        )
        held.parts[0][held.place(_grid([(0, n - 1) for n in data.shape]))] = data
        return held

    def _computed(self, f):
        box, domain = self._box(self.boxes[f]), self._box(f.domain)
        held = _Held(f.name, box, [np.zeros(_shape(box), t.dtype) for t in f.types])
        if not all(_shape(box)):
            return held
        known = {var(d): i for d, i in enumerate(_grid(box))}
        for part, value in zip(held.parts, f.values, strict=True):
            part[...] = self.value(value, known)
        if f.kind is Kind.MAP or not all(_shape(domain)):
            return held
        pure = {var(d): ends for d, ends in enumerate(box) if f.is_pure(d)}
        if f.kind is Kind.FOLD:
            loops = pure | {rvar(d): ends for d, ends in enumerate(domain)}
            self._fold(f, held, dict(zip(loops, _grid(loops.values()), strict=True)))
            return held
        lanes = dict(zip(pure, _grid(pure.values()), strict=True))
        for point in itertools.product(*(range(a, b + 1) for a, b in reversed(domain))):
            self._step(f, held, lanes | {rvar(d): np.int32(i) for d, i in enumerate(point[::-1])})
        return held

    def _fold(self, f, held, known):
        full = np.broadcast_shapes(*(i.shape for i in known.values()))
        if f.type.is_float:  # Added one by one, a float32 sum would drift.
            held.parts[0] = np.array(held.parts[0], np.float64)
        for index, (value,) in f.writes:
            place = held.place([np.broadcast_to(self.value(i, known), full) for i in index])
            values = np.broadcast_to(self.value(value, known), full).astype(f.type.dtype)
            with np.errstate(all="ignore"):
                if place:
                    _COMBINE[f.op].at(held.parts[0], place, values)
                else:
                    total, dtype = _COMBINE[f.op].reduce, held.parts[0].dtype
                    held.parts[0][()] = total(values, None, dtype, initial=held.parts[0])
        held.parts[0] = held.parts[0].astype(f.type.dtype)

    def _step(self, f, held, names):
        for index, values in f.writes:
            known = dict(names)
            place = held.place([self.value(i, known, held) for i in index])
            results = [self.value(v, known, held) for v in values]
            for part, result in zip(held.parts, results, strict=True):
                part[place] = result


class _Executable:
    """Stands in for compiled code. It computes both phases at each call, and keeps no tape."""

    def __init__(self, structure, scalars_forward):
        lowering = Lowering(structure, scalars_forward)
        self.interpreter = Interpreter(lowering.run())
        self.info = {"sizes": lowering.sizes, "warnings": lowering.warnings, "unread": []}


@contextlib.contextmanager
def interpreted(scalars_forward=False):
    executable = functools.cache(_Executable)

    def bind(call, graph):
        call.split, call.executable = (
            graph.structure.first_later,
            executable(graph.structure, scalars_forward),
        )
        call.sizes, call.shapes = graph.sizes(call.executable), [x.shape for x in graph.leaves]
        call.results = [graph.result_types(0), graph.result_types(1)]
        graph.warn(call.executable)

    def run(call, inputs, phase=0):
        inputs = [np.broadcast_to(x, shape) for x, shape in zip(inputs, call.shapes, strict=True)]
        with np.errstate(all="ignore"):
            results = call.executable.interpreter(inputs, call.sizes)
        return [
            y if y.ndim else y[()]
            for y in (results[call.split :] if phase else results[: call.split])
        ]

    # An operator remembers its calls, which must not outlive the way that they were run.
    with (
        mock.patch.multiple(Call, __init__=bind, run=run),
        mock.patch("pyhalgrad.api.operators.is_recording", lambda: True),
    ):
        yield
