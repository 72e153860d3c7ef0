"""Transpose one linear expression: from a cotangent of its value to one for each of its reads."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from ..errors import NotDifferentiableError
from ..ir.expr import DATA, MEMORY, VARYING, Expr
from ..ir.simplify import apply, cast, select, total
from ..ir.types import ANNOTATIONS, Op
from ..ir.walk import nodes


class Cotangent(NamedTuple):
    """Where `gate` is 0 the value must be 0, though it may have met an infinite slope since.

    That is how a branch not taken contributes exactly nothing. With `everywhere` the gate may be 0
    throughout, so even slopes that are the same at every point can be the dead branch's.
    """

    value: Expr
    gate: Expr | None = None
    everywhere: bool = False
    is_clean: bool = True

    def scrubbed(self) -> Expr:
        if self.gate is None or self.is_clean:
            return self.value
        return apply(Op.SCRUB, self.gate, self.value)

    def scaled(self, op: Op, slope: Expr, varying: int) -> "Cotangent":
        is_safe = slope.op is Op.CONST or (op is Op.MUL and _is_finite(slope))
        is_safe = is_safe or not (self.everywhere or slope.mask & varying)
        return self._replace(value=apply(op, self.value, slope), is_clean=self.is_clean and is_safe)


def _is_finite(e: Expr, depth: int = 6) -> bool:
    if e.op is Op.CONST or not e.type.is_float:
        return True
    if e.op is Op.DIV and e.args[1].op is Op.CONST:
        return _is_finite(e.args[0], depth)
    simple = (Op.SELECT, Op.CAST, Op.NEG, Op.ADD, Op.SUB, Op.MUL)
    return depth > 0 and e.op in simple and all(_is_finite(arg, depth - 1) for arg in e.args)


def _merge(parts: Sequence[Cotangent]) -> Cotangent:
    everywhere = any(part.everywhere for part in parts)
    if all(part.gate is parts[0].gate for part in parts):
        is_clean = all(part.is_clean for part in parts)
        return Cotangent(total([part.value for part in parts]), parts[0].gate, everywhere, is_clean)
    value = total([part.scrubbed() for part in parts])
    # One path that is always live means that this node's own value is too.
    is_live = any(part.gate is None for part in parts)
    return Cotangent(value, None if is_live else value, everywhere and not is_live)


def pull(
    name: str,
    seeds: Sequence[tuple[Expr, Cotangent]],
    is_source: Callable[[Expr], bool],
    varying: int = VARYING,
) -> dict[Expr, Cotangent]:
    """The cotangent of each read that `is_source`, for expressions that are linear in those reads.

    `varying` masks the variables along which the seeds' gates can change.
    """
    linear: dict[Expr, list[Cotangent]] = {}
    for e in nodes(root for root, _ in seeds):
        operands = e.args[:1] if e.op in ANNOTATIONS else e.args
        if is_source(e) or any(arg in linear for arg in operands):
            linear[e] = []
    for root, cotangent in seeds:
        linear.get(root, []).append(cotangent)

    found = {}
    for e, parts in reversed(linear.items()):
        if not parts:
            continue
        ct = _merge(parts)
        if is_source(e) and not any(arg in linear for arg in e.args):
            found[e] = ct
            continue
        for operand, share in _shares(name, e, ct, linear.__contains__, varying):
            linear.get(operand, []).append(share)
    return found


def _shares(
    name: str, e: Expr, ct: Cotangent, is_linear: Callable[[Expr], bool], varying: int
) -> list[tuple[Expr, Cotangent]]:
    a, b = e.args[0], e.args[-1]
    if e.op is Op.ADD:
        return [(a, ct), (b, ct)]
    if e.op is Op.SUB or e.op is Op.NEG:
        return [(b, ct._replace(value=-ct.value)), *([(a, ct)] if e.op is Op.SUB else [])]
    if e.op in ANNOTATIONS:
        return [(a, ct)]
    if e.op is Op.CAST and e.type.is_float and a.type.is_float:
        return [(a, ct._replace(value=cast(a.type, ct.value)))]
    if e.op is Op.MUL and is_linear(a) != is_linear(b):
        a, b = (a, b) if is_linear(a) else (b, a)
        return [(a, ct.scaled(Op.MUL, b, varying))]
    if e.op is Op.DIV and not is_linear(b):
        return [(a, ct.scaled(Op.DIV, b, varying))]
    if e.op is Op.SCRUB:
        return [(b, ct)]
    if e.op is Op.SELECT and not is_linear(a):
        arms = select(a, ct.scrubbed(), 0), select(a, 0, ct.scrubbed())
        everywhere = ct.everywhere or bool(a.mask & (DATA | MEMORY))
        return [(arm, Cotangent(v, v, everywhere)) for arm, v in zip(e.args[1:], arms, strict=True)]
    raise nonlinear(name)


def nonlinear(name: str) -> NotDifferentiableError:
    return NotDifferentiableError(
        f"'{name}' is not linear in the tangents, so it has no transpose. A custom_jvp rule may "
        "only add tangents, select among them and multiply them by primal values."
    )
