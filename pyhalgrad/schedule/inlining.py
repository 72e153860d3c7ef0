"""Carry out placement's inlining, and simplify the reads that it leaves."""

from functools import partial

from ..ir.bounds import as_clamp
from ..ir.expr import DOMAIN_VARS, MEMORY, Expr, const, var
from ..ir.func import Func, Kind, Range, Role
from ..ir.nominal import is_long
from ..ir.simplify import mux, operands, rebuild, select
from ..ir.types import Op
from ..ir.walk import Rewriter, at, postorder, producers, reads_of
from ..passes.packs import is_pack
from .costs import plane_index
from .drafts import DraftKernel, DraftStage

_NARROW = 16


def inlined_stages(kernel: DraftKernel, gpu: bool) -> list[DraftStage]:
    """The stages in order, less those whose last reader inlining has simplified away."""
    stages: list[DraftStage] = []
    read: set[DraftStage | None] = set()
    for stage in postorder(kernel.stages, lambda s: s.consumers):
        if stage.is_sink or stage in read:
            _expand(stage, gpu)
            stages.append(stage)
            read |= {kernel.homes.get(r.func) for r in stage.reads}
    return stages[::-1]


def _expand(stage: DraftStage, gpu: bool) -> None:
    def is_inlined(f: Func) -> bool:
        return stage.kernel.homes.get(f, f) in (None, stage)

    values: dict[Func, Expr] = {}
    expand = Rewriter(
        lambda e, args: at(values[e.func], args) if e.op is Op.READ and e.func in values else None
    )
    roots = [p for f in stage.funcs for p in producers(f)]
    for f in postorder(filter(is_inlined, roots), lambda f: filter(is_inlined, producers(f))):
        values[f] = expand(f.values[0])
    rewriters = [expand]
    if stage.lead.kind is Kind.FOLD and stage.is_pure:
        rewriters.append(Rewriter(_with_centres))
    if (
        stage.vector is not None
        and stage.is_pure
        and stage.lead.role is not Role.BY_PIXEL
        and not gpu
    ):
        rewriters.append(Rewriter(partial(_among_planes, stage.vector), MEMORY))
    if stage.is_pure and stage.vector is var(0) and not gpu:
        rewriters.append(Rewriter(partial(_past_edges, stage)))
    stage.expanded = stage.funcs
    for rewriter in rewriters:
        stage.expanded = [f.map_exprs(rewriter) for f in stage.expanded]
    stage.reads = list(dict.fromkeys(read for f in stage.expanded for read in reads_of(f)))


def _unclamped(index: Expr, test: Expr) -> tuple[Expr, Range | None]:
    """`index` without a clamp that is idle wherever `test` holds, and the ends of that clamp."""
    tests = set(operands(Op.AND, test))
    for atom, count in index.form[0].items():
        inner, low, high = as_clamp(atom) or (atom, None, None)
        if low is not None and high is not None and {low <= inner, inner <= high} <= tests:
            return index + (inner - atom) * count, (low, high)
    return index, None


def _past_edges(stage: DraftStage, e: Expr, args: tuple[Expr, ...]) -> Expr | None:
    """A narrow margin of zeros lets the tile's stages run on, since at a clamp vectors gather."""
    v, kernel = stage.vector, stage.kernel
    if e.op is not Op.SELECT or not args[2].equals(0) or v is None or not args[0].mask & v.mask:
        return None
    rigid = (s for s in kernel.stages if not s.is_pure or is_pack(s.lead))
    barred = {None, *postorder(rigid, lambda s: s.consumers)}

    def plain(index: Expr) -> Expr:
        found, ends = _unclamped(index, args[0])
        terms = dict(found.form[0])
        if ends is None or terms.pop(v, 0) != 1 or any(t.op is not Op.RVAR for t in terms):
            return index
        if terms:  # A window's stage has that margin itself, and costs more than what it reads.
            return index if any(is_long(stage.lead.domain[r.attr]) for r in terms) else found
        margins = (a - b for a, b in zip(ends, stage.whole[v.attr], strict=True))
        return found if all(max(map(abs, n.range)) <= _NARROW for n in margins) else index

    def rule(read: Expr, index: tuple[Expr, ...]) -> Expr | None:
        is_free = read.op is Op.READ and kernel.homes.get(read.func) not in barred
        return rebuild(read, tuple(map(plain, index))) if is_free else None

    return select(args[0], Rewriter(rule, MEMORY)(args[1]), args[2])


def _with_centres(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
    """In a window's transpose, `select(x - r is inside, f[clamp(x - r) + r], 0)` reads `f[x]`."""
    if e.op is not Op.SELECT or not args[2].equals(0) or not args[0].mask & DOMAIN_VARS:
        return None

    def centred(index: Expr) -> Expr:
        plain, _ = _unclamped(index, args[0])
        return index if plain.mask & DOMAIN_VARS else plain

    def rule(read: Expr, index: tuple[Expr, ...]) -> Expr | None:
        return rebuild(read, tuple(map(centred, index))) if read.op is Op.READ else None

    return select(args[0], Rewriter(rule, DOMAIN_VARS)(args[1]), args[2])


def _among_planes(v: Expr, e: Expr, args: tuple[Expr, ...]) -> Expr | None:
    """To load a few planes whole, and select among them, is faster than to gather."""
    if e.op is not Op.READ or (d := plane_index(e.args, v)) is None:
        return None
    low, high = map(int, e.args[d].range)
    planes = [rebuild(e, (*args[:d], const(k), *args[d + 1 :])) for k in range(low, high + 1)]
    return mux(args[d], planes, low)
