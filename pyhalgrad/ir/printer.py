"""IR as text."""

from collections import Counter
from collections.abc import Iterable, Sequence

from .expr import Expr
from .func import Func, Kind, Range
from .types import Op
from .walk import nodes

_INFIX = {
    Op.ADD: "+",
    Op.SUB: "-",
    Op.MUL: "*",
    Op.DIV: "/",
    Op.MOD: "%",
    Op.LT: "<",
    Op.LE: "<=",
    Op.EQ: "==",
    Op.AND: "&",
    Op.OR: "|",
}
_LETTERS = {Op.VAR: "x", Op.RVAR: "r", Op.PARAM: "p", Op.TILE: "tile"}


def _text(e: Expr, args: Sequence[str]) -> str:
    if e.op is Op.CONST:
        return f"{e.attr:.7g}" if e.type.is_float else str(e.attr)
    if e.op is Op.SIZE:
        return f"n{e.attr.slot}"
    if e.op in _LETTERS:
        return f"{_LETTERS[e.op]}{e.attr}"
    if e.op is Op.READ:
        component = f".{e.attr[1]}" if len(e.func.types) > 1 else ""
        return e.func.name + component + (f"[{', '.join(args)}]" if args else "")
    if e.op is Op.SELF:
        return f"self.{e.attr}[{', '.join(args)}]"
    if e.op in _INFIX:
        return f"({args[0]} {_INFIX[e.op]} {args[1]})"
    return f"{e.type if e.op is Op.CAST else e.op}({', '.join(args)})"


def show(root: Expr) -> str:
    """One expression; long parts that it uses twice are named after `where`."""
    order = nodes([root])
    uses = Counter(arg for e in order for arg in e.args)
    texts: dict[Expr, str] = {}
    named: list[str] = []
    for e in order:
        texts[e] = _text(e, [texts[arg] for arg in e.args])
        if uses[e] > 1 and len(texts[e]) > 24:
            named.append(f"t{len(named)} = {texts[e]}")
            texts[e] = f"t{len(named) - 1}"
    return texts[root] + (" where " + ", ".join(named) if named else "")


def show_box(box: Iterable[Range]) -> str:
    return " x ".join(f"[{show(low)}, {show(high)}]" for low, high in box)


def show_func(f: Func) -> str:
    if f.is_input:
        return f"{f.kind} {f.name}: {f.type} {show_box(f.domain)}"
    head = f"{f.name}[{', '.join(f'x{d}' for d in range(f.rank))}]"
    lines = [f"{head} = {'; '.join(map(show, f.values))}"]
    if f.kind is not Kind.MAP:
        lines.append(f"  {f.kind} over {show_box(f.domain)}:")
    sign = f"{f.op}=" if f.kind is Kind.FOLD else "="
    for index, values in f.writes:
        lines.append(f"    [{', '.join(map(show, index))}] {sign} {'; '.join(map(show, values))}")
    return "\n".join(lines)
