"""Put reads into the forms that bounds analysis and transposition work best on."""

from .bounds import Intervals, as_clamp, is_clamped, may_escape
from .expr import DATA, MEMORY, VARYING, Expr, free_variables
from .func import Func, Kind
from .simplify import all_of, maximum, minimum, operands, select
from .types import I32, Op
from .walk import Rewriter, Transformer, inlined, is_gather, is_steered, postorder

_PLAIN = {Op.VAR, Op.RVAR, Op.ADD, Op.MIN, Op.MAX, Op.SELECT, Op.LE, Op.EQ, Op.OR, Op.AND}
_ROUNDS = 6  # how many Funcs deep an index is opened in search of its bounds


def is_affine(index: Expr) -> bool:
    """Whether an index is built of sums, and of products, quotients and remainders by numbers."""
    for atom in index.form[0]:
        if atom.is_uniform or atom.op in (Op.VAR, Op.RVAR):
            continue
        divides = atom.op in (Op.DIV, Op.MOD) and atom.args[1].op is Op.CONST
        if not (divides and atom.args[1].attr > 0 and is_affine(atom.args[0])):
            return False
    return True


def is_plain(index: Expr) -> bool:
    """Whether Halide can bound an index. A kernel clamps any other into the box that it reads.

    It may have sums, limits, selections, constant multiples and parts, and clamps of data.
    """
    found = postorder([index], lambda e: e.args if e.mask & VARYING and not _is_held(e) else ())
    return index.op is not Op.INSIDE and all(
        e.op in _PLAIN or (e.op in (Op.MUL, Op.DIV, Op.MOD) and e.args[1].op is Op.CONST)
        for e in found
        if e.mask & VARYING
    )


def _is_held(e: Expr) -> bool:
    """Whether it is a clamp of data, so that its bounds are the clamp's own."""
    return is_clamped(e) and may_escape((as_clamp(e) or [e])[0])


def is_view(f: Func) -> bool:
    """Whether `f` only picks elements of another Func, by position."""
    if f.kind is not Kind.MAP or f.role is not None:
        return False
    value = f.values[0]
    return value.op is Op.READ and not any(map(is_gather, value.args))


def _is_bounded(index: Expr) -> bool:
    return None not in Intervals({v: (v, v) for v in free_variables(index)})(index)


def _opened(index: Expr, memory: bool) -> Expr:
    def rule(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op is not Op.READ or e.func.kind is not Kind.MAP or e.func.role is not None:
            return None
        return inlined(e.func, args) if memory or not e.func.values[0].mask & MEMORY else None

    return Rewriter(rule, MEMORY)(index)


def _with_bounds(index: Expr) -> Expr:
    """Halide bounds an index after inlining the Funcs in it, so do as much of that as helps."""
    index = attempt = _opened(index, memory=False)
    for _ in range(_ROUNDS):
        if _is_bounded(attempt):
            return attempt
        attempt = _opened(attempt, memory=True)
    return index


def _bounded_read(f: Func, component: int, index: tuple[Expr, ...]) -> Expr:
    if any(i.mask & (MEMORY | DATA) for i in index):
        index = tuple(map(_with_bounds, index))
        is_open = f.kind is Kind.MAP and not all(map(_is_bounded, index))
        if is_open or (is_view(f) and any(map(is_steered, index))):
            return Rewriter(
                lambda e, args: _bounded_read(e.func, e.attr[1], args) if e.op is Op.READ else None
            )(inlined(f, index))
    return f.read(index, component)


def bound_gathers() -> Transformer:
    """Inlines a boundary condition into each gather from it, whose index it alone may bound."""
    return Transformer(on_read=_bounded_read)


def _limited(arm: Expr, condition: Expr) -> Expr:
    if arm.is_uniform or not all(a.is_uniform or a.op in (Op.VAR, Op.RVAR) for a in arm.form[0]):
        return arm
    result = arm
    for test in operands(Op.AND, condition):
        if test.op is Op.LE and test.args[1].type == I32:
            low, high = arm - test.args[1], arm + test.args[1]
            result = maximum(result, low) if low.is_uniform else result
            result = minimum(result, high) if high.is_uniform else result
    return result


def bound_selects() -> Transformer:
    """`select(x > 0, x - 1, 0)` gets `max(x - 1, 0)` for its arm, and so the bounds that it has."""

    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op is not Op.SELECT or e.type != I32:
            return None
        test, a, b = args
        otherwise = all_of(~part for part in operands(Op.OR, test))
        return select(test, _limited(a, test), _limited(b, otherwise))

    return Transformer(on_expr=on_expr)


def unwrapped(f: Func) -> Func:
    """The Func that `f` is a plain copy of, or else `f`."""
    if is_view(f):
        source = f.values[0].func
        if len(source.types) == 1 and source.rank == f.rank and f.values[0] is source.here:
            return source
    return f
