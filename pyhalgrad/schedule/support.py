"""The steps of a window's transpose that can have anything but zeros to add.

The transpose of a K x K window gathers over the image and its margins, from a cotangent that is 0
outside the image. Where K is large beside the image, nearly all of those steps add 0. So each row
skips the steps that lie wholly outside: `sum(padded[x, y - r])` runs only where `0 <= y - r < H`.
"""

from functools import reduce

from ..ir.expr import DOMAIN_VARS, MEMORY, TRUE, Expr, rvar, var
from ..ir.func import Kind
from ..ir.nominal import is_long
from ..ir.simplify import all_of, operands, within
from ..ir.types import I32, Op
from ..ir.walk import at, postorder
from ..passes.drift import is_short
from .bodies import Body

_OPENED = 3  # how many Funcs deep a term is searched
_ZERO_IF_ANY = (Op.MUL, Op.SCRUB, Op.NEG, Op.CAST, Op.ROUNDED, Op.WIDEN)

Tests = frozenset[Expr]


def _support(root: Expr, depth: int = _OPENED) -> Tests:
    """Comparisons of positions, each of which holds wherever `root` is not 0."""
    found: dict[Expr, Tests] = {}
    for e in postorder([root], lambda e: [a for a in e.args if a.type.is_float]):
        args = [found[a] for a in e.args if a.type.is_float and not a.is_absent]
        found[e] = frozenset()
        if e.op in _ZERO_IF_ANY or e.op is Op.DIV:
            found[e] = found[e].union(*args[: 1 if e.op is Op.DIV else 2])
        elif e.op in (Op.ADD, Op.SUB, Op.SELECT) and args:
            found[e] = frozenset.intersection(*args)
            if e.op is Op.SELECT and e.args[2].is_absent:
                found[e] |= {test for test in operands(Op.AND, e.args[0]) if _is_limit(test)}
        elif e.op is Op.READ and e.func.kind is Kind.MAP and depth and e.mask & DOMAIN_VARS:
            moved = (at(test, e.args) for test in _support(e.func.values[0], depth - 1))
            found[e] = frozenset(filter(_is_limit, moved))
    return found[root]


def _is_limit(test: Expr) -> bool:
    if test.op is not Op.LE or test.args[1].type != I32 or test.mask & MEMORY:
        return False
    return all(a.is_uniform or a.op in (Op.VAR, Op.RVAR) for a in test.args[1].form[0])


def guard_of(body: Body) -> Expr:
    """A test that is the same for all the points that the stage computes together."""
    stage, v = body.stage, body.stage.vector
    if stage.lead.kind is not Kind.FOLD or not stage.is_pure or v is None or v.op is not Op.VAR:
        return TRUE
    together = v.mask | sum(var(block.dimension).mask for block in body.vectors.blocks)
    steps = sum(rvar(d).mask for d, ends in enumerate(stage.lead.domain) if not is_short([ends]))
    supports = [
        {t for t in _support(f.writes[0].values[0]) if t.mask & steps and not t.mask & together}
        for f in body.funcs
    ]
    if not any(supports):
        return TRUE
    # A sum that shares the loop has no margins of its own, and is not needed in the others'.
    rows = [d for d, ends in enumerate(stage.whole) if is_long(ends) and not var(d).mask & together]
    guards = (
        all_of(sorted(tests, key=lambda test: test.digest))
        if tests
        else all_of(within(var(d), *stage.kernel.boxes[f][d]) for d in rows)
        for f, tests in zip(stage.funcs, supports, strict=True)
    )
    return reduce(Expr.__or__, dict.fromkeys(guards))
