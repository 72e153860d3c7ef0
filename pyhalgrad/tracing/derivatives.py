"""The graph nodes that differentiate.

A transform marks its inputs, traces the function on the marks, and adds a node that differentiates
the outputs with respect to those marks. Each mark is distinct, so transforms nest.
"""

import inspect
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from ..ad import forward, transpose
from ..ad.activity import find_lost
from ..ad.tables import FEW_SCALARS
from ..errors import NotDifferentiableError
from ..ir.batch import batch
from ..ir.expr import ZERO, Expr, const, rvar, var, variables
from ..ir.func import Blank, Func, Mark, array, define, reduce
from ..ir.simplify import all_of, apply, cast, eq, select, total
from ..ir.types import I32, Op
from ..ir.walk import Transformer, funcs, nodes
from .arrays import WHITE, as_integer, astype, scale_to_unit
from .lowering import Lowering, Step
from .values import FLOAT64, OWN, Link, Traced, same_axes


class Label(NamedTuple):
    key: Hashable  # the position of an argument, or its key in a dict
    name: "str | ArgumentName"


class ArgumentName(NamedTuple):
    """What `path` leads to among the arguments of `function`, worked out if a message needs it."""

    function: Callable
    path: tuple

    def __str__(self) -> str:
        if isinstance(self.path[-1], str):
            return self.path[-1]
        try:
            listed = list(inspect.signature(self.function).parameters.values())
        except ValueError:
            listed = []
        names = [p.name for p in listed if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        position, *keys = self.path
        name = names[position] if position < len(names) else f"argument {position}"
        return name + "".join(f"[{key!r}]" for key in keys)


def _mark(lowering: Lowering, step: Step, f: Func) -> Func:
    return define(f.name, f.rank, f.here, Mark(lowering.at))


def _step_of(marked: Func) -> int:
    assert isinstance(marked.role, Mark) and isinstance(marked.role.key, int)
    return marked.role.key


def mark(x: Traced, label: Label | None = None) -> tuple[Traced, Traced]:
    """The mark, and what the function is to be called with. They differ for an integer image."""
    real = astype(x, FLOAT64) if x.is_weak else scale_to_unit(x)
    if real.dtype.kind != "f":
        raise NotDifferentiableError(
            f"'{label and label.name}' is {x.dtype}, which has no derivative. Pass a float "
            "array, or a uint8 or uint16 image; or close over it, so that it is held fixed."
        )
    marked = Traced(_mark, None, [real], x.shape, real.dtype, same_axes(x.ndim))
    marked.is_weak, marked.number, marked.label = x.is_weak, x.number, label
    marked.is_python = x.is_python
    return marked, as_integer(marked, x.dtype, WHITE[x.dtype]) if x.dtype in WHITE else marked


def _pick(lowering: Lowering, step: Step, parts: Sequence[Func], like: Func | None = None) -> Func:
    return parts[step.params]


def pick(parts: Traced, position: int, like: Traced) -> Traced:
    return Traced(_pick, position, [parts, like], like.shape, like.dtype, same_axes(like.ndim, 1))


def _dense(found: Sequence[Func | None], like: Sequence[Func]) -> list[Func]:
    return [d or define("zero", f.rank, const(0, f.type)) for d, f in zip(found, like, strict=True)]


def _note_lost(lowering: Lowering, outputs: Sequence[Func], marks: Sequence[Func]) -> None:
    lost = find_lost(outputs, marks)
    # A derivative is often a step function, and that is no mistake of the user's.
    if lost and not any(f.name.endswith((".tangent", ".cotangent")) for f in funcs(outputs)):
        lowering.warnings += [(_step_of(marks[i]), name) for i, name in lost.items()]


def _jvp(lowering: Lowering, step: Step, *inputs: Func) -> list[Func]:
    n = step.params
    marks, tangents, outputs = inputs[:n], inputs[n : 2 * n], inputs[2 * n :]
    _note_lost(lowering, outputs, marks)
    return _dense(forward.jvp(outputs, dict(zip(marks, tangents, strict=True))), outputs)


def _pairs(values: Sequence[Traced]) -> list[Link]:
    """Ties each of the first inputs to its partner among the next ones."""
    return [link for i, x in enumerate(values) for link in same_axes(x.ndim, i, len(values) + i)]


def push_forward(
    outputs: Sequence[Traced], marks: Sequence[Traced], tangents: Sequence[Traced]
) -> list[Traced]:
    inputs = [*marks, *(astype(t, m.dtype) for t, m in zip(tangents, marks, strict=True)), *outputs]
    node = Traced(_jvp, len(marks), inputs, (), FLOAT64, _pairs(marks))
    return [pick(node, i, output) for i, output in enumerate(outputs)]


def _vjp(lowering: Lowering, step: Step, *inputs: Func) -> list[Func]:
    n = step.params
    outputs, cotangents, marks = inputs[:n], inputs[n : 2 * n], inputs[2 * n :]
    boxes = [lowering.box(i) for i in step.inputs]
    _note_lost(lowering, outputs, marks)
    scalars = [m for m in marks if not m.rank]
    if len(scalars) > FEW_SCALARS:
        scalars = []
    # Once reverse mode runs for an image, the scalars' gradients come almost free with it.
    is_open = bool(scalars) and all(m.rank < 2 for m in marks)
    lowering.has_choice |= is_open and any(f.rank > 1 for f in funcs(outputs))
    found: dict[Func, Func | None] = {}
    for m in scalars if lowering.scalars_forward else ():
        tangents = forward.jvp(outputs, {m: define("one", 0, const(1, m.type))})
        parts = []
        for tangent, ct, box in zip(tangents, cotangents, boxes, strict=False):
            point = [rvar(d) for d in range(ct.rank)]
            if tangent:
                # An element with no cotangent counts for nothing, whatever its tangent is.
                product = apply(Op.SCRUB, ct[point], ct[point] * tangent[point])
                parts.append(
                    cast(m.type, reduce(f"{m.name}.cotangent", Op.ADD, 0, box, product).here)
                )
        found[m] = define(f"{m.name}.cotangent", 0, total(parts)) if parts else None
    rest = [(m, box) for m, box in zip(marks, boxes[2 * n :], strict=True) if m not in found]
    reverse = transpose.vjp(list(zip(outputs, boxes, cotangents, strict=False)), rest)
    found |= zip((m for m, _ in rest), reverse, strict=True)
    return _dense([found[m] for m in marks], marks)


def pull_back(
    outputs: Sequence[Traced], marks: Sequence[Traced], cotangents: Sequence[Traced]
) -> list[Traced]:
    given = [astype(c, y.dtype) for c, y in zip(cotangents, outputs, strict=True)]
    node = Traced(_vjp, len(outputs), [*outputs, *given, *marks], (), FLOAT64, _pairs(outputs))
    return [pick(node, i, m) for i, m in enumerate(marks)]


def _placeholder(lowering: Lowering, step: Step, like: Func) -> Func:
    return array(
        "tangent", like.type, lowering.extents(lowering.at), Blank(("placeholder", lowering.at))
    )


def placeholder(like: Traced) -> Traced:
    """Stands for a tangent or a cotangent that a later node will supply."""
    return Traced(_placeholder, None, [like], like.shape, like.dtype, same_axes(like.ndim))


def _on_basis(lowering: Lowering, step: Step, f: Func, given: Func) -> Func:
    n = given.rank
    is_unit = all_of(eq(var(d), var(n + d)) for d in range(n))
    basis = define("basis", 2 * n, select(is_unit, const(1, given.type), 0))
    for rank in range(n + 1, 2 * n + 1):
        wider = (
            basis
            if rank == 2 * n
            else array("basis", given.type, [ZERO + 1] * rank, Blank((lowering.at, rank)))
        )
        [f], given = batch([f], {given: wider}), wider
    if not n:
        f = Transformer(known={given: basis}).func(f)
    return define(f.name, step.ndim, f.here)


def on_basis(linear: Traced, given: Traced) -> Traced:
    """`linear` for each unit array in place of `given`, stacked along leading axes."""
    links = [*same_axes(given.ndim, 1)]
    links += [((OWN, given.ndim + a), (0, a)) for a in range(linear.ndim)]
    return Traced(_on_basis, None, [linear, given], given.shape + linear.shape, linear.dtype, links)


def _with_rule(lowering: Lowering, step: Step, value: Func, tangent: Func, *pairs: Func) -> Func:
    named = (f[[ZERO] * f.rank] for f in pairs)
    return define(value.name, value.rank, apply(Op.RULE, value.here, tangent.here, *named))


def with_rule(value: Traced, tangent: Traced, pairs: Sequence[tuple[Traced, Traced]]) -> Traced:
    """`value`, whose tangent is `tangent` once each pair's placeholder is its input's tangent."""
    inputs = [value, astype(tangent, value.dtype), *(x for pair in pairs for x in pair)]
    links = same_axes(value.ndim) + same_axes(value.ndim, 1)
    return Traced(_with_rule, None, inputs, value.shape, value.dtype, links)


def _held(lowering: Lowering, step: Step, f: Func, *pairs: Func) -> Func:
    at_base = Transformer(known=dict(zip(pairs[::2], pairs[1::2], strict=True)))
    ends = [end for g in funcs([f]) for ends in g.domain for end in ends]
    radii = {
        e for e in nodes(ends) if e.op is Op.CAST and e.type == I32 and e.args[0].type.is_float
    }

    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        return at_base.expr(e) if e in radii else None

    return define(f.name, f.rank, Transformer(on_expr=on_expr).func(f)[variables(f.rank)])


def with_radii_of(output: Traced, pairs: Sequence[tuple[Traced, Traced]]) -> Traced:
    """`output`, with each extent that is derived from a mark derived from its partner instead."""
    inputs = [output, *(x for pair in pairs for x in pair)]
    links = [*same_axes(output.ndim)]
    links += [
        link for i, (m, _) in enumerate(pairs) for link in same_axes(m.ndim, 2 * i + 1, 2 * i + 2)
    ]
    return Traced(_held, None, inputs, output.shape, output.dtype, links)
