"""Which values carry a derivative, and where an input's is lost."""

from collections.abc import Iterable, Sequence

from ..ir.expr import Expr
from ..ir.func import Func, Kind
from ..ir.types import ROUNDINGS, Op
from ..ir.walk import funcs, nodes, postorder


def hidden_floats(e: Expr) -> list[Expr]:
    """The floats whose bit patterns the integer `e` is computed from."""

    def children(item: Expr) -> Iterable[Expr]:
        if item.op is Op.READ:
            return (v for v in item.func.exprs if not v.type.is_float)
        inputs = item.args[1:] if item.op is Op.SELECT else item.args
        return (arg for arg in inputs if not arg.type.is_float)

    found = postorder([e], children)
    return [n.args[0] for n in found if n.op is Op.REINTERPRET and n.args[0].type.is_float]


def smooth_operands(e: Expr) -> Sequence[Expr]:
    """The operands whose tangents decide that of `e`."""
    if not e.type.is_float or e.op in ROUNDINGS or e.op in (Op.READ, Op.SELF):
        return ()
    if e.op in (Op.CAST, Op.REINTERPRET) and not e.args[0].type.is_float:
        return hidden_floats(e.args[0])
    if e.op is Op.CUSTOM:
        return e.args[1::2]
    if e.op is Op.RULE:
        return e.args[::2]
    return e.args[1:] if e.op in (Op.SELECT, Op.SCRUB, Op.NO_RULE) else e.args


def results(f: Func) -> list[Expr]:
    return [*f.values, *(v for write in f.writes for v in write.values)]


def smooth_producers(f: Func) -> list[Func]:
    found = postorder(results(f), smooth_operands)
    return list(dict.fromkeys(e.func for e in found if e.op is Op.READ and e.type.is_float))


def find_lost(outputs: Sequence[Func], inputs: Sequence[Func]) -> dict[int, str]:
    """For each input that reaches `outputs` only through rounding, the Func that rounds it."""
    smooth = {f: 1 << i for i, f in enumerate(inputs)}
    reached = dict(smooth)
    rounded_in: dict[int, str] = {}
    for f in funcs(outputs):
        if f in smooth:
            continue
        bits: dict[Expr, int] = {}
        for e in nodes(f.exprs):
            operands = smooth_operands(e) if e.op in (Op.CUSTOM, Op.RULE) else e.args
            bits[e] = reached[e.func] if e.op is Op.READ else 0
            for operand in operands:
                bits[e] |= bits[operand]
        smooth[f] = reached[f] = 0
        for e in f.exprs if f.kind is not Kind.INPUT else ():
            reached[f] |= bits[e]
        for producer in smooth_producers(f):
            smooth[f] |= smooth[producer]
        for i in range(len(inputs)):
            if (reached[f] & ~smooth[f]) >> i & 1:
                rounded_in.setdefault(i, f.name)
    return {
        i: name
        for i, name in rounded_in.items()
        if any(reached[f] >> i & 1 for f in outputs)
        and not any(smooth[f] >> i & 1 for f in outputs)
    }
