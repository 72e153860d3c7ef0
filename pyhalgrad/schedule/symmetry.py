"""A window's weight is often the same from either end: w(x, r) = w(x + r, -r).

Its gradient has two sums: for a pixel as the centre, and as a neighbour, of `w(x - r, r)`. Run
backwards, the second meets the weights of the first, and one loop computes them for both.
"""

from functools import lru_cache

from ..ir.bounds import as_clamp
from ..ir.expr import DOMAIN_VARS, Expr, rvar, var
from ..ir.func import Func, Kind
from ..ir.nominal import is_long
from ..ir.simplify import apply, operands, rebuild, select
from ..ir.types import I32, Op
from ..ir.walk import Rewriter, postorder, reads_of, substitute, substitution
from ..ir.work import arithmetic
from .drafts import DraftKernel, DraftStage

_WORTH_MERGING = 15  # operations for each step
_DEPTH = 4  # of the search, in Funcs


def _unsigned(e: Expr, depth: int = 8) -> Expr:
    """Whichever of `e` and `-e` is the canonical one."""
    if e.type == I32:
        return min(e, -e, key=lambda n: n.digest)
    if not depth or not e.type.is_float:
        return e
    if e.op is Op.SUB:
        return apply(Op.SUB, *sorted(e.args, key=lambda n: n.digest))
    if e.op is Op.NEG:
        return _unsigned(e.args[0], depth - 1)
    if e.op in (Op.MUL, Op.DIV, Op.CAST, Op.ROUNDED):
        return rebuild(e, tuple(_unsigned(arg, depth - 1) for arg in e.args))
    return e


def _without_signs(depth: int = _DEPTH) -> Rewriter:
    """Makes equal the expressions that differ only in the sign of an even function's argument."""

    def rule(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op in (Op.ABS, Op.COS) or (e.op is Op.MUL and args[0] is args[1]):
            return rebuild(e, tuple(map(_unsigned, args)))
        if e.op is Op.READ and depth:
            index = (
                _unsigned(i) if i.mask == i.mask & DOMAIN_VARS and _is_even(e.func, d, depth) else i
                for d, i in enumerate(args)
            )
            return rebuild(e, tuple(index))
        return None

    return Rewriter(rule)


@lru_cache(maxsize=1024)
def _is_even(f: Func, d: int, depth: int) -> bool:
    if f.kind is not Kind.MAP:
        return False
    canonical, value = _without_signs(depth - 1), f.values[0]
    forwards, backwards = (substitute(value, {var(d): rvar(0) * sign}) for sign in (1, -1))
    return canonical(forwards) is canonical(backwards)


def _reversed(stage: DraftStage, known: set[Expr]) -> list[Func]:
    """Its sums, backwards. A clamp that a guard makes idle goes, if that gives a `known` read."""
    domain = stage.lead.domain
    backwards = substitution({rvar(d): a + b - rvar(d) for d, (a, b) in enumerate(domain)})

    def guarded(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if e.op is not Op.SELECT or not args[2].equals(0):
            return None
        tests = set(operands(Op.AND, args[0]))

        def unclamped(index: Expr) -> Expr:
            inner, low, high = as_clamp(index) or (index, None, None)
            is_idle = (
                low is not None and high is not None and {low <= inner, inner <= high} <= tests
            )
            return inner if is_idle else index

        def rule(read: Expr, index: tuple[Expr, ...]) -> Expr | None:
            plain = rebuild(read, tuple(map(unclamped, index))) if read.op is Op.READ else None
            return plain if plain in known else None

        return select(args[0], Rewriter(rule, DOMAIN_VARS)(args[1]), args[2])

    return [f.map_exprs(backwards).map_exprs(Rewriter(guarded)) for f in stage.expanded]


def _is_window(stage: DraftStage) -> bool:
    f = stage.lead
    is_sum = f.kind is Kind.FOLD and stage.is_pure and not stage.is_sink
    return is_sum and stage.vector is var(0) and not any(map(is_long, f.domain))


def _needing(stage: DraftStage) -> list[DraftStage]:
    return postorder([stage], lambda s: s.consumers)


def _work(funcs: list[Func]) -> float:
    return arithmetic((e for f in funcs for e in f.exprs), 1)


def _merge(first: DraftStage, second: DraftStage) -> bool:
    """Move the sums of `second` to `first`, if they then have work in common."""
    loops = {
        (s.lead.domain, s.lead.op, s.lead.type, *map(is_long, s.whole)) for s in (first, second)
    }
    if len(loops) > 1 or not first.is_like(second) or not all(f.is_adjoint for f in second.funcs):
        return False
    if second in _needing(first) or first in _needing(second):
        return False
    canonical = _without_signs()
    both = [f.map_exprs(canonical) for f in (*first.expanded, *_reversed(second, {*first.reads}))]
    if _work(both) > _work(first.expanded) + _work(second.expanded) - _WORTH_MERGING:
        return False
    first.funcs, first.expanded = first.funcs + second.funcs, both
    first.reads = list(dict.fromkeys(read for f in both for read in reads_of(f)))
    first.tile = first.hull(second)
    first.consumers |= second.consumers
    kernel = first.kernel
    kernel.homes |= dict.fromkeys(second.funcs, first)
    kernel.stages.remove(second)
    for stage in kernel.stages:
        consumers = (first if s is second else s for s in stage.consumers)
        stage.consumers = {s: None for s in consumers if s in kernel.stages}
    kernel.stages = postorder(kernel.stages[::-1], lambda s: s.consumers)[::-1]
    return True


def merge_mirrored_windows(kernel: DraftKernel) -> None:
    """The kernel's stages must have their inlining done."""
    windows = [s for s in kernel.stages if _is_window(s) and _work(s.expanded) > _WORTH_MERGING]
    while windows:
        first = windows.pop(0)
        windows = [second for second in windows if not _merge(first, second)]
