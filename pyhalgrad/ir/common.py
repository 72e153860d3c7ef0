"""An Expr that several Funcs use becomes a Func, so that it is differentiated only once."""

from collections import Counter
from collections.abc import Iterable

from .expr import VARS, Expr
from .func import Func, Kind
from .simplify import rebuild
from .types import LIBRARY, ROUNDINGS, Op
from .walk import Transformer, funcs, outline, postorder

_COSTLY = LIBRARY - ROUNDINGS | {Op.DIV}


def _values(e: Expr) -> tuple[Expr, ...]:
    """Indices are left as they are, since their bounds may depend on how they are written."""
    return e.args if e.op is not Op.READ and e.type.is_float else ()


def outline_common(outputs: Iterable[Func]) -> Transformer:
    maps = [f for f in funcs(outputs) if f.kind is Kind.MAP]
    inside = {f: postorder(f.values, _values) for f in maps}
    users = Counter(e for found in inside.values() for e in found)
    is_costly: dict[Expr, bool] = {}
    names: dict[Expr, str] = {}
    for f, found in inside.items():
        for e in found:
            reads = e.op in _COSTLY and any(a.mask & VARS for a in _values(e)[-1:])
            is_costly[e] = reads or any(is_costly[arg] for arg in _values(e))
            for arg in _values(e):
                if users[arg] > users[e] and is_costly[arg]:
                    names.setdefault(arg, f.name)

    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        return outline(names[e], rebuild(e, args)) if e in names else None

    return Transformer(on_expr=on_expr)
