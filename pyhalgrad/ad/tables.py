"""A few scalars' tangents go forwards through the small tables that they shape.

Reverse mode alone would give each tap of a blur a sum over the whole image. With
`taps_tangent[r] = sigma_tangent * slope[r]` there is one such sum, and it shares its loads with the
image's own gradient.
"""

from collections.abc import Sequence
from functools import cache

from ..ir.bounds import demand
from ..ir.expr import Expr, const
from ..ir.func import Box, Func, Kind, define
from ..ir.indexing import is_view
from ..ir.nominal import is_long
from ..ir.simplify import cast, total
from ..ir.types import Op, Type
from ..ir.walk import Transformer, funcs, producers

FEW_SCALARS = 4  # beyond this, forward mode never wins


def _as(type: Type, seed: Func) -> Expr:
    """A Func of its own, so that its cotangent is added up in that type."""
    return define(f"{seed.name}.tangent", 0, cast(type, seed.here)).here


def through_tables(tangents: Sequence[tuple[Func, Box]], seeds: Sequence[Func]) -> list[Func]:
    """`tangents`, which are linear in `seeds`, with each table's tangent as a sum of multiples."""
    if all(seed.rank for seed in seeds):
        return [f for f, _ in tangents]
    sources = {seed: [seed] for seed in seeds}
    for f in funcs(f for f, _ in tangents):
        if found := [seed for p in producers(f) for seed in sources.get(p, ())]:
            sources[f] = list(dict.fromkeys(found))
    boxes = demand(tangents)
    small = {seed for seed in seeds if not seed.rank}
    tables: set[Func] = set()
    for f in sources:
        is_short = f in boxes and not any(map(is_long, (*boxes[f], *f.domain)))
        is_closed = small.issuperset(p for p in producers(f) if p in sources)
        if not f.is_input and is_short and is_closed and len(sources[f]) <= FEW_SCALARS:
            small.add(f)
            # A scalar that is derived from a table goes the same way, so that they share one sum.
            if len(f.types) == 1 and (f.rank or not tables.isdisjoint(producers(f))):
                tables.add(f)

    @cache
    def slopes(seed: Func) -> Transformer:
        def on_expr(e: Expr, _: tuple[Expr, ...]) -> Expr | None:
            is_known = e.op is Op.READ and (
                e.func is seed or seed not in sources.get(e.func, [seed])
            )
            return const(e.func is seed, e.type) if is_known else None

        return Transformer(on_expr=on_expr)

    def is_table(e: Expr) -> bool:
        return e.op is Op.READ and e.func in tables

    def on_expr(e: Expr, args: tuple[Expr, ...]) -> Expr | None:
        if is_table(e):
            return total([_as(e.type, s) * slopes(s).func(e.func)[args] for s in sources[e.func]])
        if e.op is not Op.MUL or not is_table(e.args[0]) or e.args[1].op is not Op.READ:
            return None
        # The scalar scales the image before the taps do, so the taps' transpose is a stencil too.
        table, image = e.args[0].func, e.args[1].func
        if image.kind is Kind.SCALAR or len(image.types) > 1 or len(sources[table]) > 1:
            return None
        if is_view(image):  # Its sum would run over a boundary condition's margins.
            return None
        [seed] = sources[table]
        value = _as(e.type, seed) * image.here
        scaled = define(f"{image.name}_scaled.tangent", image.rank, value)
        return scaled[e.args[1].args] * slopes(seed).func(table)[e.args[0].args]

    # Within the small Funcs themselves, reverse mode serves all the scalars at once.
    transformer = Transformer(on_expr=on_expr, known={f: f for f in small})
    return [transformer.func(f) if tables else f for f, _ in tangents]
