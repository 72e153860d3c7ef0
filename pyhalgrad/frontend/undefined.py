"""`hl.undef`: a value that has one in it is not stored, unless a select passes it by."""

from ..ir.expr import FALSE, TRUE, Expr, const
from ..ir.func import Blank, scalar
from ..ir.simplify import all_of, rebuild, select
from ..ir.types import Op, Type
from ..ir.walk import nodes

_UNDEF = Blank("undef")


def undef(type: Type) -> Expr:
    return scalar("undef", type, _UNDEF).here


def _is_undef(e: Expr) -> bool:
    return e.op is Op.READ and e.func.origin == _UNDEF


def has_undef(e: Expr) -> bool:
    return any(map(_is_undef, nodes([e])))


def defined_part(root: Expr) -> tuple[Expr, Expr]:
    """Where `root` is defined, and an expression with no undef that has its value there."""
    if not has_undef(root):
        return TRUE, root
    found: dict[Expr, tuple[Expr, Expr]] = {}
    for e in nodes([root]):
        tests, args = ([found[arg][i] for arg in e.args] for i in (0, 1))
        if _is_undef(e):
            found[e] = FALSE, const(0, e.type)
        elif e.op is Op.SELECT:
            is_defined = (args[0] & tests[1]) | (~args[0] & tests[2])
            arms = [arm for arm, test in zip(args[1:], tests[1:], strict=True) if test is not FALSE]
            is_whole = tests[1] is tests[2] is TRUE
            value = arms[0] if len(arms) == 1 else select(*args)
            found[e] = tests[0] if is_whole else tests[0] & is_defined, value
        else:
            found[e] = all_of(tests), rebuild(e, tuple(args)) if args else e
    return found[root]
